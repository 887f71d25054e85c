"""A tiny config for each architecture, with sizes that most TP sizes do not divide."""

from tests.plugin import encoders

COMMON = {
    "hidden_size": 160,
    "intermediate_size": 46,
    "vocab_size": 250,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DELTA = COMMON | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 15,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
QWEN3_5 = DELTA | {
    "rope_parameters": DELTA["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
}
QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
}
QWEN_ENCODER = encoders.QWEN3 | {"out_hidden_size": COMMON["hidden_size"], "deepstack_visual_indexes": []}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
LATENT = COMMON | {
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,  # vLLM's backends take only a latent of 576
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}
DEEPSEEK = LATENT | DEEPSEEK_EXPERTS | {"first_k_dense_replace": 1}
SPARSE = DEEPSEEK | {"index_topk": 6, "index_n_heads": 5, "index_head_dim": 128}
NEMOTRON = COMMON | {
    "hybrid_override_pattern": "M*-E",
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 15,
    "mamba_head_dim": 8,
    "n_groups": 5,
    "ssm_state_size": 16,
    "chunk_size": 8,
    "moe_shared_expert_intermediate_size": 26,
    "moe_latent_size": 32,
}


def make_multimodal_config(model_type, text, vision):
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": False,
    }


TINY_CONFIGS = {
    "Qwen3NextForCausalLM": DELTA | QWEN_EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [0]},
    "Qwen3_5ForCausalLM": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "Qwen3_5MoeForCausalLM": QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "Qwen3_5ForConditionalGeneration": make_multimodal_config("qwen3_5", QWEN3_5, QWEN_ENCODER),
    "Qwen3_5MoeForConditionalGeneration": make_multimodal_config(
        "qwen3_5_moe", QWEN3_5 | QWEN_EXPERTS, QWEN_ENCODER
    ),
    "DeepseekV2ForCausalLM": DEEPSEEK
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    },
    "DeepseekV3ForCausalLM": DEEPSEEK | {"model_type": "deepseek_v3"},
    "Glm4MoeLiteForCausalLM": DEEPSEEK | {"model_type": "glm4_moe_lite"},
    "KimiK25ForConditionalGeneration": make_multimodal_config(
        "kimi_k25",
        DEEPSEEK | {"model_type": "kimi_k2"},
        {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1},
    ),
    "MiniCPM3ForCausalLM": LATENT
    | {"model_type": "minicpm3", "kv_lora_rank": 24, "qk_rope_head_dim": 32, "tie_word_embeddings": True},
    "DeepseekV32ForCausalLM": SPARSE | {"model_type": "deepseek_v32"},
    "GlmMoeDsaForCausalLM": SPARSE
    | {
        "model_type": "glm_moe_dsa",
        "indexer_rope_interleave": True,
        "index_topk_freq": 2,  # the second layer reuses the first one's top-k
        "index_skip_topk_offset": 1,
    },
    "NemotronHForCausalLM": NEMOTRON | DEEPSEEK_EXPERTS | {"model_type": "nemotron_h", "n_shared_experts": 1},
    "DeepseekV4ForCausalLM": COMMON
    | DEEPSEEK_EXPERTS
    | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 2,
        "compress_ratios": [0, 4],
        "num_hash_layers": 1,
        "hc_mult": 4,
        "scoring_func": "sqrtsoftplus",
        "n_shared_experts": 1,
        "intermediate_size": 22,  # transformers' name for the experts' width
        "num_attention_heads": 10,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 48,
        "o_groups": 5,
        "o_lora_rank": 8,
        "sliding_window": 6,
        "index_topk": 2,
        "index_n_heads": 5,
        "index_head_dim": 128,
    },
}
