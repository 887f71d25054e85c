"""Loads a quantized checkpoint and its dequantized reference into the layers that vLLM builds for a GPU.

test_exactness.py covers the path that the reference takes. So the quantized checkpoint is exact if each layer
on each rank dequantizes to the reference. This module imports torch and vLLM.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from shardwright.plugin.weights import quantization as formats
from tests.plugin.quantized import FORMATS, EightBitFormat, Fp4Format
from tests.plugin.quantized_loading import get_layer_parameters, get_relative_error, load_ranks, write_config

PROJECTIONS = re.compile(
    r"layers\.\d+\..*(_proj|_mqa|_qkvz?|in_proj_z|\.w[123]|\.wq_[ab]|attn\.wkv|\.wo_[ab])\.weight"
)
NEVER_QUANTIZED = re.compile("latent_proj|weights_proj|indexer.wk")


class ExponentScaleFormat(EightBitFormat):
    """DeepSeek-V4's block FP8, whose scales are powers of two (E8M0)."""

    def make_random_layer(self, rows, columns):
        weight, scales = super().make_random_layer(rows, columns).values()
        return {
            "weight": weight,
            self.scale: torch.exp2(torch.randint(-3, 3, scales.shape)).to(torch.float8_e8m0fnu),
        }


V4_CONFIG = FORMATS["fp8-block"].config | {"scale_fmt": "ue8m0"}
V4_DENSE = ExponentScaleFormat(V4_CONFIG, "block", "weight_scale_inv")
V4_EXPERTS = Fp4Format(V4_CONFIG, "weight", group=32)


def get_weight_format(name, layer):
    if name == "deepseek-v4":
        return V4_EXPERTS if ".experts." in layer else V4_DENSE
    return FORMATS[name]


def convert_to_deepseek_v4_storage(parts):
    weight, scales = parts.values()
    if weight.dtype == torch.uint8:
        weight, scales = weight.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    return {"weight": weight, "scale": scales}


def write_quantized_and_reference(reference, directory, name):
    """Write random quantized layers to `directory`, and their dequantized values to `reference`."""
    torch.manual_seed(0)
    unquantized, quantized, skipped = load_file(reference / "model.safetensors"), {}, []
    for key, tensor in unquantized.items():
        layer = key.removesuffix(".weight")
        if PROJECTIONS.search(key) and not NEVER_QUANTIZED.search(key):
            weight_format = get_weight_format(name, layer)
            parts = weight_format.make_random_layer(*tensor.shape)
            unquantized[key] = weight_format.dequantize(parts).float().contiguous()
            stored = convert_to_deepseek_v4_storage(parts) if name == "deepseek-v4" else parts
            quantized |= {f"{layer}.{part}": value.contiguous() for part, value in stored.items()}
        else:
            quantized[key] = tensor
            skipped += [layer] * (tensor.ndim > 1)
    save_file(unquantized, reference / "model.safetensors")
    directory.mkdir()
    save_file(quantized, directory / "model.safetensors")
    quantization = get_weight_format(name, "").config
    ignore_key = "ignore" if "ignore" in quantization else "modules_to_not_convert"
    ignored = {} if name == "deepseek-v4" else {ignore_key: skipped}
    write_config(directory, json.loads((reference / "config.json").read_text()), quantization | ignored)


def misplace_scales():
    """Fault injection that shifts the scales by one block and leaves the values unchanged."""
    pad_parameter = formats.pad_linear_parameter

    def pad_and_shift(rule, part, tensor):
        padded = pad_parameter(rule, part, tensor)
        return padded.roll(1, 0 if rule.rows else 1) if "scale" in part and padded.ndim == 2 else padded

    formats.pad_linear_parameter = pad_and_shift


def compute_layer_errors(reference, name, patch, inject_fault=None):
    """Return each quantized layer's relative error against the reference, on the worst rank."""
    directory = reference.with_name("quantized")
    write_quantized_and_reference(reference, directory, name)
    reference_ranks = load_ranks(reference, patch)
    if inject_fault:
        inject_fault()
    errors = {}
    for unquantized, loaded in zip(reference_ranks, load_ranks(directory, patch), strict=True):
        for key, expected in unquantized.items():
            prefix = key.removesuffix("weight")
            parts = {
                part: tensor
                for part, tensor in get_layer_parameters(loaded, prefix).items()
                if tensor.numel()
            }
            if prefix == key or not any("scale" in part for part in parts):
                continue
            if expected.ndim == 3:  # all the experts
                parts, expected = {part: tensor[1] for part, tensor in parts.items()}, expected[1]
            actual = get_weight_format(name, key).dequantize(parts)
            error = (
                get_relative_error(actual, expected.float()) if expected.any() else actual.abs().max().item()
            )
            errors[prefix[:-1]] = max(error, errors.get(prefix[:-1], 0))
    return errors
