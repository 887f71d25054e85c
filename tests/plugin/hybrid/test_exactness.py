"""Each padded hybrid or MLA model gives the logprobs of one rank, on real vLLM with its weight loader."""

from functools import partial

import pytest

from shardwright.model.loader import load_model
from shardwright.translator.checker import check
from shardwright.translator.layout import Layout
from shardwright.translator.patch import Mitigations
from shardwright.translator.remedies.support_matrix import HYBRID_ARCHITECTURES
from tests.engine.exactness import TOLERANCE, assert_logprobs_match, get_max_difference, get_padding_fault
from tests.plugin import encoders
from tests.plugin.hybrid import checkpoints
from tests.plugin.hybrid.configs import TINY_CONFIGS
from tests.plugin.hybrid.patches import build_minimal_patch

pytestmark = pytest.mark.engine

NEMOTRON = "NemotronHForCausalLM"
# One per vLLM implementation. The other architectures differ only in names or wrappers.
REPRESENTATIVE_ARCHITECTURES = (
    "Qwen3NextForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "DeepseekV4ForCausalLM",
    NEMOTRON,
)
HEAD_REMEDIES = {"pad-delta-heads", "pad-latent-heads", "pad-mamba-heads"}


@pytest.fixture(scope="module")
def checkpoint(engines, tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrid")

    def get_directory(architecture):
        directory = root / architecture
        return (
            directory
            if directory.exists()
            else engines.call_in_fork(checkpoints.write_checkpoint, directory, architecture)
        )

    return get_directory


def get_engine_options(architecture):
    if architecture == checkpoints.KIMI:
        return {"language_model_only": True}
    if "vision_config" in TINY_CONFIGS[architecture]:
        return {"inspect": encoders.run_qwen, "setup": encoders.skip_processors, "mm_encoder_tp_mode": "data"}
    return {}


def assert_padding_is_exact(engines, directory, tp_size, faults=None, expert_parallel=False):
    patch = build_minimal_patch(directory.name, TINY_CONFIGS[directory.name], tp_size, expert_parallel)
    flags = get_engine_options(directory.name) | {"enable_expert_parallel": expert_parallel}
    difference = assert_logprobs_match(engines, directory, patch, faults, **flags)
    print(f"largest difference in logprobs: {difference:.1e}")


def merge_norm_groups():
    """Fault injection that computes one RMS over all of a rank's heads, ignoring the groups."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

    normalize = Mixer2RMSNormGated.forward_native

    def normalize_as_one_group(self, x, gate):
        self.group_size = self.per_rank_hidden_size
        return normalize(self, x, gate)

    Mixer2RMSNormGated.forward_native = normalize_as_one_group


def test_support_matrix_lists_exactly_the_tested_remedies():
    tested = {
        name: {remedy.name for remedy in build_minimal_patch(name, TINY_CONFIGS[name], 3).remedies}
        for name in TINY_CONFIGS
    }
    assert tested == HYBRID_ARCHITECTURES


@pytest.mark.parametrize("architecture", REPRESENTATIVE_ARCHITECTURES)
def test_padding_is_exact_at_tp3(engines, checkpoint, architecture):
    [head_remedy] = HYBRID_ARCHITECTURES[architecture] & HEAD_REMEDIES
    fault = merge_norm_groups if architecture == NEMOTRON else get_padding_fault(head_remedy)
    assert_padding_is_exact(engines, checkpoint(architecture), 3, [fault])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_CONFIGS)
def test_every_remedy_is_exact_and_its_fault_is_detected(engines, checkpoint, architecture):
    assert_padding_is_exact(engines, checkpoint(architecture), 3)


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [2, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("architecture", [*REPRESENTATIVE_ARCHITECTURES, "MiniCPM3ForCausalLM"])
def test_padding_is_exact_at_other_tp_sizes(engines, checkpoint, architecture, tp_size):
    assert_padding_is_exact(engines, checkpoint(architecture), tp_size, faults=[])


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [name for name in TINY_CONFIGS if "pad-experts" in HYBRID_ARCHITECTURES[name]]
)
def test_shared_expert_padding_is_exact_with_expert_parallelism(engines, checkpoint, architecture):
    assert_padding_is_exact(
        engines, checkpoint(architecture), 3, [get_padding_fault("pad-shared-experts")], expert_parallel=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", REPRESENTATIVE_ARCHITECTURES)
def test_translator_patch_is_exact(engines, checkpoint, architecture):
    directory, mitigations = checkpoint(architecture), Mitigations(max_overhead_percent=1e6)
    verdict = check(
        load_model(directory), Layout(tensor=6), "B200", dtype="bfloat16", mitigations=mitigations
    )
    assert verdict.status == "mitigated", verdict.findings
    flags = get_engine_options(architecture) | {"enable_expert_parallel": verdict.layout.expert}
    assert_logprobs_match(engines, directory, verdict.patch, faults=[], **flags)


@pytest.mark.slow
def test_stacked_expert_padding_is_exact(engines, tmp_path):
    architecture = "Qwen3_5MoeForConditionalGeneration"
    directory = engines.call_in_fork(
        checkpoints.write_checkpoint, tmp_path / architecture, architecture, original_format=False
    )
    assert_padding_is_exact(engines, directory, 3, [get_padding_fault("pad-experts")])


@pytest.mark.slow
def test_mamba_padding_is_exact_with_split_projection(engines, tmp_path):
    directory = engines.call_in_fork(checkpoints.write_checkpoint, tmp_path / NEMOTRON, NEMOTRON)
    engines.call_in_fork(checkpoints.split_mamba_input, directory)
    assert_padding_is_exact(engines, directory, 3, [get_padding_fault("pad-mamba-heads")])


def compare_with_transformers(architecture, directory, llm):
    import torch
    from vllm import SamplingParams

    prompt, rows = list(range(5, 25)), TINY_CONFIGS[architecture]["vocab_size"]
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=rows, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs
    model = checkpoints.load_transformers_model(directory, architecture)
    logits = model(torch.tensor([[*prompt, *output.token_ids]]), use_cache=False).logits[
        0, len(prompt) - 1 : -1
    ]
    actual = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    return get_max_difference([dict(enumerate(row)) for row in logits.log_softmax(-1).tolist()], actual)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [name for name in TINY_CONFIGS if "vision_config" not in TINY_CONFIGS[name]]
)
def test_reference_kernels_match_transformers(engines, checkpoint, architecture):
    """Without this, the other tests could pass on kernels that ignore the padded dimensions."""
    directory = checkpoint(architecture)
    [difference] = engines.run_engine(directory, partial(compare_with_transformers, architecture, directory))
    assert difference < TOLERANCE
