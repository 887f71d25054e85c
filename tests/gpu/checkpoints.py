"""Writes a random checkpoint. Run as `python -m tests.gpu.checkpoints DIRECTORY CONFIG_JSON [FORMAT]`."""

import json
import math
import sys
from pathlib import Path

import torch

from tests.gpu.models import CHATGLM3_AS_GLM
from tests.plugin import layouts
from tests.plugin.hybrid import checkpoints as hybrid_checkpoints
from tests.plugin.ling import model as ling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SCALE_NAMES = ("weight_scale_2", "weight_scale", "weight_scale_inv", "scales")


def write_checkpoint(directory, config, format_name=None):
    directory.mkdir(parents=True, exist_ok=True)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE):
        write_unquantized(directory, config)
    torch.set_default_dtype(torch.float32)
    if format_name:
        config = config | {"quantization_config": quantize_checkpoint(directory, format_name)}
    (directory / "config.json").write_text(json.dumps(config))


def write_unquantized(directory, config):
    (architecture,) = config["architectures"]
    if architecture == ling.ARCHITECTURE:
        ling.write_checkpoint(directory, **config)
    elif architecture == "ChatGLMModel":
        hybrid_checkpoints.write_checkpoint(directory, "GlmForCausalLM", CHATGLM3_AS_GLM)
        layouts.convert_to_chatglm(directory, config)
    else:
        hybrid_checkpoints.write_checkpoint(directory, architecture, config)


def quantize_checkpoint(directory, format_name):
    """Replace the projections with random quantized tensors, and return the `quantization_config`."""
    from tests.plugin.hybrid import quantized

    if format_name == "gpt-oss-mxfp4":
        layouts.rewrite_tensors(directory, quantize_stacked_experts)
        unquantized = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        return {"quant_method": "mxfp4", "modules_to_not_convert": unquantized}

    def quantize_projections(tensors):
        for name in list(tensors):
            if quantized.PROJECTIONS.search(name) and not quantized.NEVER_QUANTIZED.search(name):
                layer_name = name.removesuffix(".weight")
                weight_format = quantized.get_weight_format(format_name, layer_name)
                parts = generate_quantized_layer(weight_format, *tensors.pop(name).shape)
                if format_name == "deepseek-v4":
                    parts = quantized.convert_to_deepseek_v4_storage(parts)
                tensors |= {f"{layer_name}.{part_name}": part for part_name, part in parts.items()}
        return tensors

    layouts.rewrite_tensors(directory, quantize_projections)
    return quantized.get_weight_format(format_name, "").config


def quantize_stacked_experts(tensors):
    """Store each layer's experts as gpt-oss does: MXFP4, indexed by expert, output and block of inputs."""
    from tests.plugin.quantized import Fp4Format

    mxfp4 = Fp4Format({}, "weight", group=32)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        expert_count, column_count, row_count = tensors.pop(name).shape
        parts = generate_quantized_layer(mxfp4, expert_count * row_count, column_count)
        tensors[f"{name}_blocks"] = parts["weight"].view(expert_count, row_count, -1, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"].view(expert_count, row_count, -1)
    return tensors


def generate_quantized_layer(weight_format, row_count, column_count):
    """Return a layer's random tensors, scaled so that its outputs have about the variance of its inputs."""
    weight_rms = (
        weight_format.dequantize(weight_format.make_random_layer(128, 128)).square().mean().sqrt().item()
    )
    exponent = round(math.log2(column_count**-0.5 / weight_rms))  # a power of two is exact in every dtype
    with torch.device(DEVICE):
        parts = weight_format.make_random_layer(row_count, column_count)
    parts = {name: part.cpu() for name, part in parts.items()}
    if "weight_global_scale" in parts:  # compressed-tensors stores the reciprocal
        parts["weight_global_scale"] *= 2.0**-exponent
        return parts
    name = next(name for name in _SCALE_NAMES if name in parts)
    scales = parts[name]
    scaled = scales.int() + exponent if scales.dtype == torch.uint8 else scales.float() * 2.0**exponent
    return parts | {name: scaled.to(scales.dtype)}


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), json.loads(sys.argv[2]), *sys.argv[3:])
