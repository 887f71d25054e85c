"""Model configs for the GPU tier. Head counts and widths are those of the published checkpoints."""

import json

from tests.engine.environment import REPOSITORY
from tests.plugin.ling.model import CONFIG as TINY_LING

VOCABULARY_SIZE = 8192
EXPERT_COUNT = 8


def build_config(architecture, model_type, hidden_size, head_counts, **fields):
    """Return a two-layer config with a small vocabulary. `head_counts` is (query heads, KV heads)."""
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "hidden_size": hidden_size,
        "num_attention_heads": head_counts[0],
        "num_key_value_heads": head_counts[1],
        "num_hidden_layers": 2,
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **fields,
    }


def load_benchmark_config(name):
    config = json.loads((REPOSITORY / "benchmarks/models" / name / "config.json").read_text())
    return config | {"torch_dtype": "bfloat16"}


_SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
_LOCAL_EXPERTS = {"num_local_experts": EXPERT_COUNT, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": EXPERT_COUNT, "num_experts_per_tok": 2, "norm_topk_prob": True}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": EXPERT_COUNT, "num_experts_per_tok": 2, "n_shared_experts": 1, "n_group": 1,
    "topk_group": 1, "norm_topk_prob": True, "topk_method": "noaux_tc", "scoring_func": "sigmoid",
    "first_k_dense_replace": 1, "routed_scaling_factor": 1.0,
}  # fmt: skip
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 256, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}  # fmt: skip

SMOLLM2_135M = build_config(
    "LlamaForCausalLM", "llama", 576, (9, 3), intermediate_size=1536, vocab_size=49152
)
# fmt: off
QWEN3_32B = build_config("Qwen3ForCausalLM", "qwen3", 5120, (64, 8), head_dim=128, intermediate_size=25600)
MISTRAL_NEMO = build_config(
    "MistralForCausalLM", "mistral", 5120, (32, 8), head_dim=128, intermediate_size=14336, sliding_window=None
)
PHI4 = build_config("Phi3ForCausalLM", "phi3", 5120, (40, 10), intermediate_size=17920)
OLMO2_7B = build_config("Olmo2ForCausalLM", "olmo2", 4096, (32, 32), intermediate_size=11008)
# Transformers has no ChatGLM class, so its checkpoint is converted from a GLM of the same shape.
CHATGLM3_AS_GLM = build_config("GlmForCausalLM", "glm", 4096, (32, 2), head_dim=128, intermediate_size=13696)
CHATGLM3_6B = {
    "architectures": ["ChatGLMModel"], "model_type": "chatglm", "dtype": "bfloat16", "hidden_size": 4096,
    "num_attention_heads": 32, "multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 128,
    "ffn_hidden_size": 13696, "num_layers": 2, "padded_vocab_size": VOCABULARY_SIZE, "add_qkv_bias": True,
    "original_rope": True, "seq_length": 8192, "tie_word_embeddings": False,
}
GEMMA4_26B = build_config(
    "Gemma4ForCausalLM", "gemma4_text", 2816, (16, 8), **_SLIDING_THEN_FULL, head_dim=256,
    global_head_dim=512, num_global_key_value_heads=2, attention_k_eq_v=True, intermediate_size=2112,
    enable_moe_block=True, num_experts=EXPERT_COUNT, top_k_experts=2, moe_intermediate_size=704,
    hidden_size_per_layer_input=0,
)
MIXTRAL_8X7B = build_config(
    "MixtralForCausalLM", "mixtral", 4096, (32, 8), intermediate_size=14336, num_local_experts=4,
    num_experts_per_tok=2,
)
LLAMA3_8B = build_config("LlamaForCausalLM", "llama", 4096, (32, 8), intermediate_size=14336)
QWEN2_5_7B = build_config("Qwen2ForCausalLM", "qwen2", 3584, (28, 4), intermediate_size=18944)
QWEN2_57B = build_config(
    "Qwen2MoeForCausalLM", "qwen2_moe", 3584, (28, 4), **_QWEN_EXPERTS, intermediate_size=18944,
    moe_intermediate_size=2560, shared_expert_intermediate_size=20480, mlp_only_layers=[0],
)
# Qwen3-MoE's layers with the widths of Qwen2-57B, each of which needs padding at TP 3 and splits into whole
# quantization groups at TP 2. Layer 0 is dense, so one checkpoint covers linear and expert kernels.
QWEN3_MOE = build_config(
    "Qwen3MoeForCausalLM", "qwen3_moe", 3584, (28, 4), **_QWEN_EXPERTS, head_dim=128, intermediate_size=18944,
    moe_intermediate_size=2560, mlp_only_layers=[0],
)
GLM4_5_AIR = build_config(
    "Glm4MoeForCausalLM", "glm4_moe", 4096, (96, 8), **_DEEPSEEK_EXPERTS, head_dim=128, attention_bias=True,
    intermediate_size=10944, moe_intermediate_size=1408, use_qk_norm=False, partial_rotary_factor=0.5,
)
GPT_OSS_20B = build_config(
    "GptOssForCausalLM", "gpt_oss", 2880, (64, 8), **_SLIDING_THEN_FULL, head_dim=64, intermediate_size=2880,
    num_local_experts=EXPERT_COUNT, num_experts_per_tok=4, attention_bias=True,
)
MINIMAX_M2 = build_config(
    "MiniMaxM2ForCausalLM", "minimax_m2", 3072, (48, 8), **_LOCAL_EXPERTS, head_dim=128, rotary_dim=64,
    intermediate_size=1536, scoring_func="sigmoid", use_routing_bias=True,
)
LLAMA4_SCOUT = build_config(
    "Llama4ForCausalLM", "llama4_text", 5120, (40, 8), head_dim=128, intermediate_size=8192,
    intermediate_size_mlp=16384, num_local_experts=4, num_experts_per_tok=1, interleave_moe_layer_step=2,
    no_rope_layers=[1, 0], attention_chunk_size=8192,
)
GLM4_7_FLASH = build_config(
    "Glm4MoeLiteForCausalLM", "glm4_moe_lite", 2048, (20, 20), **_DEEPSEEK_EXPERTS, q_lora_rank=768,
    **_MLA | {"qk_nope_head_dim": 192, "v_head_dim": 256}, intermediate_size=10240,
    moe_intermediate_size=1536,
)
DEEPSEEK_V3 = build_config(
    "DeepseekV3ForCausalLM", "deepseek_v3", 7168, (128, 128), **_DEEPSEEK_EXPERTS, **_MLA, q_lora_rank=1536,
    intermediate_size=18432, moe_intermediate_size=2048,
)
DEEPSEEK_V3_2 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_topk": 2048,
    "index_n_heads": 64, "index_head_dim": 128,
}
DEEPSEEK_V4_FLASH = build_config(
    "DeepseekV4ForCausalLM", "deepseek_v4", 4096, (64, 1), n_routed_experts=EXPERT_COUNT, n_shared_experts=1,
    num_experts_per_tok=6, moe_intermediate_size=2048, norm_topk_prob=True, topk_method="noaux_tc",
    scoring_func="sqrtsoftplus", expert_dtype="fp4", compress_ratios=[0, 4], num_hash_layers=1, hc_mult=4,
    head_dim=512, qk_rope_head_dim=64, q_lora_rank=1024, o_groups=8, o_lora_rank=1024, sliding_window=128,
    index_topk=512, index_n_heads=64, index_head_dim=128,
)
MINICPM3_4B = build_config(
    "MiniCPM3ForCausalLM", "minicpm3", 2560, (40, 40), intermediate_size=6400, q_lora_rank=768,
    kv_lora_rank=256, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64, dim_model_base=2560,
)
QWEN3_5_35B = build_config(
    "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", 2048, (16, 2), **_GATED_DELTA, **_QWEN_EXPERTS,
    moe_intermediate_size=512, shared_expert_intermediate_size=512,
)
NEMOTRON3_NANO = build_config(
    "NemotronHForCausalLM", "nemotron_h", 2688, (32, 2), **_DEEPSEEK_EXPERTS, num_hidden_layers=3,
    hybrid_override_pattern="M*E", head_dim=128, mamba_num_heads=64, mamba_head_dim=64, n_groups=8,
    ssm_state_size=128, chunk_size=128, conv_kernel=4, intermediate_size=1856, moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
)
LING2_6_FLASH = TINY_LING | build_config(
    "BailingMoeV2_5ForCausalLM", "bailing_hybrid", 4096, (32, 32), **_MLA, q_lora_rank=1536, head_dim=128,
    layer_group_size=2, group_norm_size=4, use_qkv_bias=False, intermediate_size=9216,
    moe_intermediate_size=1024, moe_shared_expert_intermediate_size=1024,
)

# All layers, experts and vocabulary entries.
WHOLE_MODELS = {
    "qwen3-0.6b": build_config(
        "Qwen3ForCausalLM", "qwen3", 1024, (16, 8), head_dim=128, intermediate_size=3072,
        num_hidden_layers=28, vocab_size=151936, max_position_embeddings=40960, tie_word_embeddings=True,
    ),
    "qwen3.5-9b": build_config(
        "Qwen3_5ForCausalLM", "qwen3_5_text", 4096, (16, 4), intermediate_size=12288, num_hidden_layers=32,
        **_GATED_DELTA | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8},
        vocab_size=248320, max_position_embeddings=262144,
    ),
    **{
        name: load_benchmark_config(name)
        for name in ("llama-3.1-8b", "qwen3-32b", "qwen3-32b-awq", "qwen3-30b-a3b")
    },
}
# fmt: on
