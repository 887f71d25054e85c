"""Minimal config.json contents with the dimensions of published models."""

import json
import tempfile
from functools import cache
from pathlib import Path

import shardwright as sw


def _build_config(architecture, layers, hidden, heads, kv_heads, width, vocabulary, context, **overrides):
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        **overrides,
    }


CONFIGS = {
    "llama-8b": _build_config("LlamaForCausalLM", 32, 4096, 32, 8, 14336, 128256, 131072, model_type="llama"),
    "qwen-32b": _build_config("Qwen3ForCausalLM", 64, 5120, 64, 8, 25600, 151936, 40960, model_type="qwen3"),
    "qwen-30b-moe": _build_config(
        "Qwen3MoeForCausalLM", 48, 2048, 32, 4, 6144, 151936, 40960,
        model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "gemma-9b-sliding-window": _build_config(
        "Gemma2ForCausalLM", 42, 3584, 16, 8, 14336, 256000, 8192,
        model_type="gemma2", head_dim=256, sliding_window=4096, tie_word_embeddings=True,
    ),
    "qwen-80b-hybrid": _build_config(
        "Qwen3NextForCausalLM", 48, 2048, 16, 2, 5120, 151936, 262144,
        model_type="qwen3_next", head_dim=256, partial_rotary_factor=0.25, full_attention_interval=4,
        linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128, linear_num_key_heads=16,
        linear_num_value_heads=32, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
}  # fmt: skip
CONFIGS["qwen-30b-dense-start"] = CONFIGS["qwen-30b-moe"] | {"mlp_only_layers": [0, 1, 2]}


@cache
def load_named_model(name):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(CONFIGS[name]))
        return sw.load_model(directory)
