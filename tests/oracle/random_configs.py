"""Seeded random configs of real architectures, with sizes that no published model has."""

import json
import random


def _make_dense_config(choose):
    kv_heads = choose([1, 2, 3, 4, 5, 6, 8, 12])
    return {
        "num_hidden_layers": choose([2, 3, 5]),
        "hidden_size": 128 * choose([4, 6, 8, 12]),
        "num_attention_heads": kv_heads * choose([1, 2, 3, 4, 7]),
        "num_key_value_heads": kv_heads,
        "head_dim": choose([64, 128]),
        "intermediate_size": 128 * choose([8, 9, 12, 14, 15, 21, 32]),
        "vocab_size": choose([1000, 1536, 4099, 6720]),
        "tie_word_embeddings": choose([False, True]),
        "max_position_embeddings": 4096,
        "dtype": "bfloat16",
    }


def _make_derived_head_dim_config(choose):
    """Return a config with `hidden_size = num_attention_heads * head_dim`, which some families require."""
    fields = _make_dense_config(choose) | {"head_dim": 128}
    return fields | {"hidden_size": fields["num_attention_heads"] * 128}


def _choose_expert_width(choose):
    return 128 * choose([2, 3, 4, 6, 8, 11, 12])


def _make_mixtral_config(choose):
    return _make_dense_config(choose) | {"num_local_experts": choose([8, 10, 16]), "num_experts_per_tok": 2}


def _make_qwen_moe_config(choose):
    experts = {"num_experts": choose([8, 12, 20]), "num_experts_per_tok": 2}
    return _make_dense_config(choose) | experts | {"moe_intermediate_size": _choose_expert_width(choose)}


def _make_deepseek_config(choose):
    heads = choose([8, 12, 16, 20, 32])
    fields = {key: value for key, value in _make_dense_config(choose).items() if key != "head_dim"}
    return fields | {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "tie_word_embeddings": False,
        "q_lora_rank": choose([256, 768]),
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": choose([16, 32]),
        "n_shared_experts": choose([1, 2]),
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "first_k_dense_replace": 1,
        "moe_intermediate_size": _choose_expert_width(choose),
    }


def _make_qwen_next_config(choose):
    key_heads = choose([2, 4, 6, 8, 16])
    return _make_qwen_moe_config(choose) | {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "tie_word_embeddings": False,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * choose([1, 2, 3]),
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "shared_expert_intermediate_size": _choose_expert_width(choose),
    }


def _make_nemotron_config(choose):
    groups = choose([1, 2, 4, 6, 8])
    return _make_dense_config(choose) | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-M*",
        "tie_word_embeddings": False,
        "n_groups": groups,
        "mamba_num_heads": groups * choose([4, 6, 8]),
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "conv_kernel": 4,
    }


def _make_shared_experts_config(choose):
    return (
        _make_qwen_moe_config(choose)
        | _make_derived_head_dim_config(choose)
        | {"shared_expert_intermediate_size": _choose_expert_width(choose)}
    )


def _make_glm_moe_config(choose):
    experts = {
        "n_routed_experts": choose([8, 16]),
        "n_shared_experts": choose([1, 2]),
        "num_experts_per_tok": 2,
    }
    fields = {
        "first_k_dense_replace": 1,
        "moe_intermediate_size": _choose_expert_width(choose),
        "use_qk_norm": True,
    }
    return _make_dense_config(choose) | experts | fields | {"tie_word_embeddings": False}


def _make_gpt_oss_config(choose):
    fields = {"head_dim": 64, "num_hidden_layers": 2, "intermediate_size": 96 * choose([8, 10, 15])}
    return (
        _make_mixtral_config(choose)
        | fields
        | {"tie_word_embeddings": False, "quantization_config": {"quant_method": "mxfp4"}}
    )


FAMILIES = {
    "LlamaForCausalLM": ("llama", _make_derived_head_dim_config),
    "MistralForCausalLM": ("mistral", _make_dense_config),
    "Qwen2ForCausalLM": ("qwen2", _make_derived_head_dim_config),
    "Qwen3ForCausalLM": ("qwen3", _make_dense_config),
    "Gemma3ForCausalLM": (
        "gemma3_text",
        lambda choose: _make_derived_head_dim_config(choose) | {"tie_word_embeddings": True},
    ),
    "MixtralForCausalLM": ("mixtral", _make_mixtral_config),
    "Qwen3MoeForCausalLM": ("qwen3_moe", _make_qwen_moe_config),
    "DeepseekV3ForCausalLM": ("deepseek_v3", _make_deepseek_config),
    "Qwen3NextForCausalLM": ("qwen3_next", _make_qwen_next_config),
    "NemotronHForCausalLM": ("nemotron_h", _make_nemotron_config),
    "Phi3ForCausalLM": ("phi3", lambda choose: _make_derived_head_dim_config(choose) | {"pad_token_id": 0}),
    "Olmo2ForCausalLM": ("olmo2", _make_derived_head_dim_config),
    "Qwen2MoeForCausalLM": ("qwen2_moe", _make_shared_experts_config),
    "Glm4MoeForCausalLM": ("glm4_moe", _make_glm_moe_config),
    "GptOssForCausalLM": ("gpt_oss", _make_gpt_oss_config),
}

_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*\\.gate$"],
    },
}
# Their published quantized checkpoints leave the narrow recurrent projections in 16 bits.
NEVER_QUANTIZED = {"Qwen3NextForCausalLM", "NemotronHForCausalLM"}


def write_random_configs(root, count, seed):
    """Write `count` model directories under `root`, cycling through FAMILIES, and return their paths."""
    choose = random.Random(seed).choice
    directories = []
    for index in range(count):
        architecture, (model_type, fields) = list(FAMILIES.items())[index % len(FAMILIES)]
        config = {"architectures": [architecture], "model_type": model_type, **fields(choose)}
        quantization = choose([None, None, None, *QUANTIZATIONS])
        if quantization and architecture not in NEVER_QUANTIZED and "quantization_config" not in config:
            config["quantization_config"] = QUANTIZATIONS[quantization]
            model_type += f"-{quantization}"
        directory = root / f"{seed}-{index}-{model_type}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config, indent=1))
        directories.append(directory)
    return directories
