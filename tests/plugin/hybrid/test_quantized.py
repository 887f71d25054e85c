"""Quantized checkpoints of these families dequantize, on every rank, to the padded weights."""

from functools import partial

import pytest

from tests.plugin.hybrid import checkpoints
from tests.plugin.hybrid.configs import TINY_CONFIGS
from tests.plugin.hybrid.patches import build_minimal_patch

pytestmark = pytest.mark.engine

BLOCK = 128
ROUNDING_TOLERANCE = 2**-8  # the reference is stored in bfloat16
# Published head sizes, and MLP sizes that are multiples of the quantization block.
BLOCK_ALIGNED_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 256,
    "moe_latent_size": 128,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_routed_experts": 4,
    "num_experts": 4,
}
SIZES_BY_ARCHITECTURE = {
    "GlmMoeDsaForCausalLM": {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "NemotronHForCausalLM": {"head_dim": 128, "mamba_num_heads": 40},
    "Qwen3NextForCausalLM": {"head_dim": 128},
    "Qwen3_5MoeForCausalLM": {
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
}
LATENT = {"q_b_proj", "kv_b_proj", "o_proj", "gate_up_proj", "down_proj", "w13", "w2"}
DELTA = {"in_proj_qkvz", "out_proj", "qkv_proj", "o_proj", "gate_up_proj", "down_proj", "w13", "w2"}
MAMBA = {"in_proj", "out_proj", "qkv_proj", "o_proj", "up_proj", "down_proj", "w13", "w2"}
V4 = {"wq_b", "wo_a", "wo_b", "gate_up_proj", "down_proj", "w13", "w2"}

slow = partial(pytest.param, marks=pytest.mark.slow)
CASES = [
    ("DeepseekV3ForCausalLM", "fp8-block", LATENT),
    slow("DeepseekV3ForCausalLM", "modelopt-nvfp4", LATENT),
    slow("DeepseekV3ForCausalLM", "compressed-int4", LATENT),
    slow("GlmMoeDsaForCausalLM", "fp8-block", LATENT),
    slow("GlmMoeDsaForCausalLM", "modelopt-nvfp4", LATENT),
    slow("DeepseekV4ForCausalLM", "deepseek-v4", V4),
    slow("Qwen3NextForCausalLM", "fp8-block", DELTA),
    slow("Qwen3_5MoeForCausalLM", "fp8-block", DELTA),
    slow("Qwen3_5MoeForCausalLM", "modelopt-fp8", DELTA),
    slow("Qwen3_5MoeForCausalLM", "modelopt-nvfp4", DELTA),
    slow("Qwen3_5MoeForCausalLM", "compressed-int4", DELTA),
    slow("NemotronHForCausalLM", "modelopt-fp8", MAMBA),
    ("NemotronHForCausalLM", "modelopt-nvfp4", MAMBA),
]


def compute_errors(reference, architecture, weight_format, inject_fault=False):
    from tests.plugin.hybrid import quantized

    config = {name: BLOCK_ALIGNED_SIZES.get(name, size) for name, size in TINY_CONFIGS[architecture].items()}
    config |= SIZES_BY_ARCHITECTURE.get(architecture, {})
    checkpoints.write_checkpoint(reference, architecture, config)
    patch = build_minimal_patch(architecture, config, 3, block=BLOCK)
    return quantized.compute_layer_errors(
        reference, weight_format, patch, quantized.misplace_scales if inject_fault else None
    )


@pytest.mark.parametrize(("architecture", "weight_format", "layers"), CASES)
def test_each_rank_dequantizes_to_padded_weights(h100_engines, tmp_path, architecture, weight_format, layers):
    errors = h100_engines.call_in_fork(compute_errors, tmp_path / "reference", architecture, weight_format)
    assert layers <= {name.rpartition(".")[2] for name in errors}
    assert {name: error for name, error in errors.items() if not error <= ROUNDING_TOLERANCE} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "weight_format", "layer"),
    [
        ("DeepseekV3ForCausalLM", "fp8-block", "self_attn.kv_b_proj"),
        ("Qwen3_5MoeForCausalLM", "fp8-block", "linear_attn.in_proj_qkvz"),
        ("NemotronHForCausalLM", "modelopt-nvfp4", "mixer.in_proj"),
    ],
)
def test_misplaced_scales_are_detected(h100_engines, tmp_path, architecture, weight_format, layer):
    errors = h100_engines.call_in_fork(
        compute_errors, tmp_path / "reference", architecture, weight_format, inject_fault=True
    )
    assert errors[f"model.layers.0.{layer}"] > 10 * ROUNDING_TOLERANCE
