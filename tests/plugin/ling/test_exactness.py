"""Ling with more ranks than norm groups, using the translator's patches on real vLLM."""

import pytest

import shardwright as sw
from shardwright.translator.patch import Mitigations
from shardwright.translator.remedies.support_matrix import VERIFIED_REMEDIES
from tests.engine import runner
from tests.engine.exactness import TOLERANCE, assert_logprobs_match, get_max_difference, get_padding_fault
from tests.engine.fork_server import EngineFailure
from tests.plugin.ling import model

pytestmark = pytest.mark.engine

ENGINE_OPTIONS = {
    "setup": model.use_reference_kernels,
    "trust_remote_code": True,
    "enable_prefix_caching": False,
}


@pytest.fixture(scope="module")
def directory(engines, tmp_path_factory):
    return engines.call_in_fork(model.write_checkpoint, tmp_path_factory.mktemp("ling"))


def get_translator_patch(directory, tp_size):
    settings = {"mitigations": Mitigations(max_overhead_percent=1000), "keep_layout": True}
    verdict = sw.check(sw.load_model(str(directory)), sw.Layout(tensor=tp_size), "H100", **settings)
    assert verdict.status == "mitigated"
    return verdict.patch


def normalize_on_each_rank():
    """Fault injection that normalizes per rank, as overriding `group_norm_size` alone would."""
    from torch.nn.functional import rms_norm

    from shardwright.plugin.layers.grouped_rms_norm import GroupedRMSNorm

    GroupedRMSNorm.forward = lambda self, x, gate: (
        rms_norm(x, x.shape[1:], self.weight, self.eps) * gate.sigmoid()
    )


def derive_slopes_from_padded_heads():
    from shardwright.plugin.layers import lightning_attention

    lightning_attention.preserve_decay_slopes = lambda heads: None


def compute_long_prompt_logprobs(llm):
    """Cover both paths of the norm: the prompt is too long to fuse, and decode steps are fused."""
    return runner.compute_logprobs(llm, {"prompt_token_ids": [(7 * n) % 256 for n in range(200)]})


LONG_PROMPT_OPTIONS = {
    "inspect": compute_long_prompt_logprobs,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
}


def test_support_matrix_lists_exactly_the_tested_remedies(directory):
    used = {remedy.name for tp_size in (3, 4) for remedy in get_translator_patch(directory, tp_size).remedies}
    assert used | {"lightning-block"} == VERIFIED_REMEDIES[model.ARCHITECTURE]


def test_grouped_norm_is_exact_with_more_ranks_than_groups(engines, directory):
    assert_logprobs_match(
        engines,
        directory,
        get_translator_patch(directory, 4),
        [normalize_on_each_rank],
        **ENGINE_OPTIONS,
        **LONG_PROMPT_OPTIONS,
    )


def test_grouped_norm_weights_are_reloaded(engines, tmp_path):
    # vLLM cannot reload narrower experts on a CPU, where it pads them as it starts.
    directory = engines.call_in_fork(model.write_checkpoint, tmp_path, moe_intermediate_size=128)
    ranks = 4, get_translator_patch(directory, 4), runner.enable_layerwise_reload
    [actual, *_] = engines.run_engine(
        directory, runner.compute_logprobs_after_reload, *ranks, **ENGINE_OPTIONS
    )
    assert get_max_difference(engines.compute_logprobs(directory, **ENGINE_OPTIONS), actual) < TOLERANCE


def test_head_padding_preserves_slopes_and_groups(engines, tmp_path):
    # From 7 heads to 9, every slope would change. Just above a power of two, none does.
    directory = engines.call_in_fork(
        model.write_checkpoint, tmp_path, num_attention_heads=7, num_key_value_heads=7, group_norm_size=4
    )
    faults = [derive_slopes_from_padded_heads, normalize_on_each_rank]
    assert_logprobs_match(engines, directory, get_translator_patch(directory, 3), faults, **ENGINE_OPTIONS)


@pytest.mark.slow
def test_unpatched_vllm_rejects_more_ranks_than_groups(engines, directory):
    with pytest.raises(EngineFailure, match="group_norm_size"):
        engines.compute_logprobs(directory, 4, **ENGINE_OPTIONS)


@pytest.mark.slow
def test_every_padding_fault_is_detected(engines, directory):
    patch = get_translator_patch(directory, 3)
    faults = [get_padding_fault(remedy.name) for remedy in patch.remedies if remedy.name.startswith("pad-")]
    assert_logprobs_match(engines, directory, patch, faults, **ENGINE_OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp_size", "changes"),
    [
        *((tp_size, {}) for tp_size in (5, 6, 7)),
        (8, {"group_norm_size": 4}),
        (2, {"group_norm_size": 1}),
        (4, {"use_bias": True, "use_qk_norm": False, "first_k_dense_replace": 3}),
    ],
)
def test_remedies_are_exact_for_other_tp_sizes_and_configs(engines, tmp_path, tp_size, changes):
    directory = engines.call_in_fork(model.write_checkpoint, tmp_path, **changes)
    assert_logprobs_match(
        engines,
        directory,
        get_translator_patch(directory, tp_size),
        [normalize_on_each_rank],
        **ENGINE_OPTIONS,
        **LONG_PROMPT_OPTIONS,
    )
