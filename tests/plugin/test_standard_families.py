"""The remedies of each dense and MoE family on real vLLM: three ranks against one."""

from collections import defaultdict

import pytest

from shardwright.translator.remedies.support_matrix import STANDARD_ARCHITECTURES
from tests.engine.exactness import assert_logprobs_match, make_patch, make_remedy
from tests.engine.fork_server import EngineFailure
from tests.plugin.standard_cases import (
    ATTENTION,
    CASES,
    CASES_BY_NAME,
    REPLICATE_ENCODER,
    VOCABULARY,
    WIDE_EXPERTS,
    make_width_remedy,
)

# Together these cover every weight rule. The other cases differ in names and in vLLM's model code.
DEFAULT_SUITE_CASES = {
    "ChatGLMModel",
    "Glm4MoeForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForConditionalGeneration",
    "LlamaForCausalLM",
    "MiniMaxM2ForCausalLM",
    "Mistral3ForConditionalGeneration-consolidated",
    "Phi3ForCausalLM",
    "Qwen2_5OmniModel",
    "Qwen3MoeForCausalLM-stacked",
}


def make_parameter(case):
    return pytest.param(
        case, id=case.name, marks=() if case.name in DEFAULT_SUITE_CASES else pytest.mark.slow
    )


def test_support_matrix_lists_exactly_the_tested_remedies():
    tested = defaultdict(set)
    for case in CASES:
        tested[case.patch.architecture] |= {remedy.name for remedy in case.patch.remedies}
    assert tested == STANDARD_ARCHITECTURES
    assert CASES_BY_NAME.keys() >= DEFAULT_SUITE_CASES


@pytest.mark.engine
@pytest.mark.parametrize("case", [make_parameter(case) for case in CASES])
def test_remedies_are_exact_and_faults_are_detected(engines, tmp_path, case):
    assert_logprobs_match(
        engines,
        case.write_checkpoint(engines, tmp_path),
        case.patch,
        inspect=case.inspect,
        **case.engine_options,
    )


@pytest.mark.engine
@pytest.mark.parametrize(
    "case", [make_parameter(case) for case in CASES if REPLICATE_ENCODER in case.patch.remedies]
)
def test_encoder_tp_mode_flag_alone_does_not_replicate_encoder(engines, tmp_path, case):
    other_remedies = [remedy for remedy in case.patch.remedies if remedy != REPLICATE_ENCODER]
    patch = make_patch(case.patch.architecture, 3, *other_remedies)
    with pytest.raises(EngineFailure, match=r"divisible"):
        engines.compute_logprobs(
            case.write_checkpoint(engines, tmp_path),
            3,
            patch,
            mm_encoder_tp_mode="data",
            **case.engine_options,
        )


def disable_minimax_norm_patch():
    from shardwright.plugin.layers import minimax_norm

    minimax_norm.install_unpadded_qk_norm = lambda *channels: None


@pytest.mark.engine
def test_minimax_norm_counts_each_unpadded_channel_once(engines, tmp_path):
    """Here vLLM itself copies each of the two KV heads to two of the four ranks."""
    before = ATTENTION[0].before
    heads = make_remedy("pad-heads", before, before | {"heads": 12, "kv_copies": 1})
    patch = make_patch("MiniMaxM2ForCausalLM", 4, heads)
    directory = CASES_BY_NAME["MiniMaxM2ForCausalLM"].write_checkpoint(engines, tmp_path)
    assert_logprobs_match(engines, directory, patch, faults=[disable_minimax_norm_patch])


@pytest.mark.engine
@pytest.mark.slow
def test_head_padding_is_exact_with_transformers_backend(engines, tmp_path):
    before = ATTENTION[0].before
    heads = make_remedy("pad-heads", before, before | {"heads": 12, "kv_copies": 1})
    directory = CASES_BY_NAME["Starcoder2ForCausalLM"].write_checkpoint(engines, tmp_path)
    assert_logprobs_match(engines, directory, make_patch("Starcoder2ForCausalLM", 4, heads))


def disable_olmo_norm_compensation():
    from shardwright.plugin.models import olmo

    olmo.compensate_norm_for_padding = lambda *_: None


@pytest.mark.engine
def test_olmo_norm_excludes_padding(engines, tmp_path):
    case = CASES_BY_NAME["Olmo2ForCausalLM"]
    assert_logprobs_match(
        engines,
        case.write_checkpoint(engines, tmp_path),
        case.patch,
        faults=[disable_olmo_norm_compensation],
    )


@pytest.mark.engine
def test_routed_expert_padding_preserves_shared_experts(engines, tmp_path):
    directory = CASES_BY_NAME["Glm4MoeForCausalLM"].write_checkpoint(engines, tmp_path)
    assert_logprobs_match(
        engines,
        directory,
        make_patch("Glm4MoeForCausalLM", 2, make_width_remedy("pad-experts", 56, 64)),
        faults=[],
    )


@pytest.mark.engine
def test_single_rank_is_exact_when_padded_for_peer(engines, tmp_path):
    directory = CASES_BY_NAME["MixtralForCausalLM"].write_checkpoint(engines, tmp_path)
    patch = make_patch("MixtralForCausalLM", 1, ATTENTION[0], VOCABULARY, WIDE_EXPERTS)
    assert_logprobs_match(engines, directory, patch, faults=[])
