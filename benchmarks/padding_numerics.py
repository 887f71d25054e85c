"""Measures whether padding increases the 16-bit logprob error. Needs a GPU and Transformers, but not vLLM.

    python -m benchmarks.padding_numerics

Each model has a published shape, four layers and random weights. Its 16-bit logprobs are compared with
float32, unpadded and padded by the plugin's rules.
"""

import copy

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from shardwright.plugin.config_override import merge_config_overrides
from shardwright.plugin.patch_loader import resolve_patch
from shardwright.plugin.weights.transform import WeightPadder
from shardwright.translator.patch import Patch, Remedy

# Hidden size and ranks; heads, KV heads and width before and after; copies of each KV head.
SHAPES = {
    "SmolLM2-135M, TP 2": (576, 2, (9, 12), (3, 4), (1536, 1536), 1),
    "Qwen2.5-7B, TP 8": (3584, 8, (28, 32), (4, 8), (18944, 18944), 2),
    "Llama-3.1-8B, TP 3": (4096, 3, (32, 36), (8, 9), (14336, 14400), 1),
    "Llama-3.1-70B, TP 5": (8192, 5, (64, 80), (8, 10), (28672, 28800), 1),
}


def build_patch(hidden, tp_size, heads, kv_heads, width, copies):
    def make_remedy(name, before, after):
        return Remedy(name=name, kind="plugin", summary=name, before=before, after=after)

    before = {"heads": heads[0], "kv_heads": kv_heads[0], "head_dim": hidden // heads[0]}
    remedies = (
        make_remedy("pad-heads", before, {"heads": heads[1], "kv_heads": kv_heads[1], "kv_copies": copies}),
        make_remedy("pad-feed-forward", {"width": width[0]}, {"width": width[1]}),
    )
    return Patch(architecture="Qwen2ForCausalLM", tensor=tp_size, remedies=remedies)


def compute_logprobs(config, weights, tokens, dtype):
    model = Qwen2ForCausalLM(config)
    model.load_state_dict(weights)
    for parameter in model.parameters():  # the rotary tables stay in float32
        parameter.data = parameter.data.to(dtype)
    return model(tokens).logits.float().log_softmax(-1)


def print_errors(name, shape):
    hidden, _, heads, kv_heads, width, _ = shape
    sizes = {
        "num_attention_heads": heads[0],
        "num_key_value_heads": kv_heads[0],
        "intermediate_size": width[0],
    }
    config = Qwen2Config(hidden_size=hidden, num_hidden_layers=4, vocab_size=8192, **sizes)
    config.initializer_range = hidden**-0.5
    weights = {key: value.bfloat16().float() for key, value in Qwen2ForCausalLM(config).state_dict().items()}
    resolved_patch = resolve_patch(build_patch(*shape), config)
    padded_config = copy.deepcopy(config)
    padded_config.update(merge_config_overrides(resolved_patch))
    padded = dict(WeightPadder(resolved_patch).pad_weights(weights.items()))
    tokens = torch.randint(config.vocab_size, (4, 256))
    reference = compute_logprobs(config, weights, tokens, torch.float32)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        unpadded_error, padded_error = (
            (compute_logprobs(*model, tokens, dtype) - reference).abs().mean().item()
            for model in ((config, weights), (padded_config, padded))
        )
        ratio = f"{padded_error / unpadded_error:.3f}" if unpadded_error else "-"
        print(
            f"{name:22} {dtype!s:15} mean error {unpadded_error:.2e}, "
            f"padded {padded_error:.2e}, ratio {ratio}"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    with torch.no_grad(), torch.device("cuda"):
        for name, shape in SHAPES.items():
            print_errors(name, shape)
