"""Generates and dequantizes random layers in each quantized format. This module imports torch and vLLM.

Packing and unpacking use vLLM, compressed-tensors and Transformers, never the plugin's code.
"""

from dataclasses import dataclass

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

from shardwright.plugin.axis import Axis
from shardwright.plugin.change import Linear
from shardwright.plugin.weights import quantization

UNQUANTIZED = ["lm_head", "model.layers.1.mlp.gate"]


def broadcast_groups(grouped, rows, columns, row_step=None):
    """Expand per-tensor, per-row, per-group or per-block values to one value per weight."""
    grouped = grouped.float()
    if grouped.ndim < 2:
        return grouped.flatten()[0]  # a fused layer has one scale per shard, all equal here
    by_row = grouped.repeat_interleave(row_step or rows // len(grouped), 0)[:rows]
    return by_row.repeat_interleave(columns // grouped.shape[1], 1)


def make_random_scales(*shape, dtype=torch.float16):
    return (0.5 + torch.rand(shape)).bfloat16().to(dtype)  # so that no dtype here rounds them


def make_compressed_tensors_config(format_name, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "config_groups": {"group_0": group},
        "ignore": UNQUANTIZED,
    }


@dataclass
class EightBitFormat:
    """FP8 or INT8, with a scale for each tensor, channel or block."""

    config: dict
    strategy: str
    scale: str = "weight_scale"
    dtype: torch.dtype = torch.float8_e4m3fn

    def make_random_layer(self, rows, columns):
        shapes = {"channel": (rows, 1), "block": (-(-rows // 128), columns // 128)}
        parts = {"weight": (torch.randn(rows, columns) * 4).to(self.dtype)}
        if self.strategy == "tensor":
            return parts | {self.scale: torch.tensor(0.5), "input_scale": torch.tensor(1.0)}
        return parts | {self.scale: make_random_scales(*shapes[self.strategy], dtype=torch.float32)}

    def dequantize(self, parts):
        weight = parts["weight"].float()
        return weight * broadcast_groups(
            parts[self.scale], *weight.shape, 128 if self.strategy == "block" else None
        )


@dataclass
class GptqFormat:
    bits: int
    group: int

    @property
    def config(self):
        sizes = {
            "bits": self.bits,
            "group_size": self.group,
            "modules_in_block_to_quantize": ["_proj", "experts"],
        }
        return {"quant_method": "gptq", "sym": True, "desc_act": False, **sizes}

    def make_random_layer(self, rows, columns):
        groups = 1 if self.group < 0 else columns // self.group
        zero_points = torch.full((groups, rows), 2 ** (self.bits - 1) - 1)
        return {
            "qweight": quant_utils.gptq_pack(
                torch.randint(2**self.bits, (columns, rows)), self.bits, columns, rows
            ),
            "qzeros": quant_utils.pack_cols(zero_points, self.bits, groups, rows),
            "scales": make_random_scales(groups, rows),
            "g_idx": (torch.arange(columns) // (columns // groups)).int(),
        }

    def dequantize(self, parts):
        words = parts["qweight"].T.contiguous()
        rows, columns = len(words), words.shape[1] * 32 // self.bits
        codes = quant_utils.unpack_cols(words, self.bits, rows, columns)
        return (codes - 2 ** (self.bits - 1)) * broadcast_groups(parts["scales"].T, rows, columns)


@dataclass
class AwqFormat:
    group: int

    @property
    def config(self):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group,
            "zero_point": True,
            "version": "gemm",
        }

    def make_random_layer(self, rows, columns):
        groups = 1 if self.group < 0 else columns // self.group
        return {
            "qweight": quant_utils.awq_pack(torch.randint(16, (columns, rows)), 4, columns, rows),
            "qzeros": quant_utils.awq_pack(torch.randint(16, (groups, rows)), 4, groups, rows),
            "scales": make_random_scales(groups, rows),
        }

    def dequantize(self, parts):
        def unpack_codes(words):
            codes = quant_utils.unpack_cols(words.contiguous(), 4, len(words), words.shape[1] * 8)
            return codes.unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1).T

        codes = unpack_codes(parts["qweight"])
        return (codes - broadcast_groups(unpack_codes(parts["qzeros"]), *codes.shape)) * broadcast_groups(
            parts["scales"].T, *codes.shape
        )


@dataclass
class PackedIntegerFormat:
    """compressed-tensors' W4A16 and W8A16."""

    bits: int
    group: int | None
    symmetric: bool = True

    @property
    def config(self):
        strategy = {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        weights = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric, **strategy}
        return make_compressed_tensors_config("pack-quantized", weights)

    def make_random_layer(self, rows, columns):
        def make_codes(*shape):
            return torch.randint(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1), shape, dtype=torch.int8)

        groups = columns // (self.group or columns)
        parts = {
            "weight_packed": pack_to_int32(make_codes(rows, columns), self.bits),
            "weight_scale": make_random_scales(rows, groups),
            "weight_shape": torch.tensor([rows, columns]),
        }
        if not self.symmetric:
            parts["weight_zero_point"] = pack_to_int32(make_codes(rows, groups), self.bits, packed_dim=0)
        return parts

    def dequantize(self, parts):
        words, scales = parts["weight_packed"].contiguous(), parts["weight_scale"]
        shape = torch.Size([len(words), words.shape[1] * 32 // self.bits])
        codes = unpack_from_int32(words, self.bits, shape).float()
        if not self.symmetric:
            zero_points = unpack_from_int32(parts["weight_zero_point"], self.bits, scales.shape, packed_dim=0)
            codes -= broadcast_groups(zero_points, *shape)
        return codes * broadcast_groups(scales, *shape)


@dataclass
class Fp4Format:
    """NVFP4 has an FP8 scale for each 16 inputs, and MXFP4 a power of two for each 32."""

    config: dict
    weight: str
    per_tensor_scales: tuple = ()
    group: int = 16

    def make_random_layer(self, rows, columns):
        shape = rows, columns // self.group
        powers = torch.randint(125, 129, shape, dtype=torch.uint8)
        return {
            self.weight: torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
            "weight_scale": powers
            if self.group == 32
            else make_random_scales(*shape, dtype=torch.float8_e4m3fn),
            **{name: torch.ones(()) for name in self.per_tensor_scales},
        }

    def dequantize(self, parts):
        weight = break_fp4_bytes(parts[self.weight].contiguous(), torch.float32)
        scales = parts["weight_scale"].float()
        return weight * broadcast_groups(2 ** (scales - 127) if self.group == 32 else scales, *weight.shape)


def make_modelopt_config(algorithm, **extra_fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": UNQUANTIZED, **extra_fields}


def make_eight_bit_config(kind, strategy, **extra_fields):
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": strategy, **extra_fields}
    activation_strategy = (
        {"strategy": "group", "group_size": 128} if strategy == "block" else {"strategy": "token"}
    )
    return make_compressed_tensors_config(
        f"{kind}-quantized", weights, {"num_bits": 8, "type": kind, "dynamic": True, **activation_strategy}
    )


FP4 = {"num_bits": 4, "type": "float", "symmetric": True}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16}
FORMATS = {
    "fp8-block": EightBitFormat(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "block",
        "weight_scale_inv",
    ),
    "fp8-tensor": EightBitFormat({"quant_method": "fp8", "activation_scheme": "static"}, "tensor"),
    "modelopt-fp8": EightBitFormat(make_modelopt_config("FP8"), "tensor"),
    "modelopt-nvfp4": Fp4Format(
        make_modelopt_config("NVFP4", group_size=16), "weight", ("weight_scale_2", "input_scale")
    ),
    "awq": AwqFormat(128),
    "gptq-4": GptqFormat(4, 128),
    "gptq-8": GptqFormat(8, 64),
    "gptq-channel": GptqFormat(4, -1),
    "compressed-fp8-channel": EightBitFormat(make_eight_bit_config("float", "channel"), "channel"),
    "compressed-fp8-block": EightBitFormat(
        make_eight_bit_config("float", "block", block_structure=[128, 128]), "block"
    ),
    "compressed-int8": EightBitFormat(make_eight_bit_config("int", "channel"), "channel", dtype=torch.int8),
    "compressed-int4": PackedIntegerFormat(4, 32),
    "compressed-int4-asymmetric": PackedIntegerFormat(4, 128, symmetric=False),
    "compressed-int8-channel": PackedIntegerFormat(8, None),
    "compressed-nvfp4": Fp4Format(
        make_compressed_tensors_config("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
        "weight_packed",
        ("weight_global_scale", "input_global_scale"),
    ),
    "compressed-mxfp4": Fp4Format(
        make_compressed_tensors_config("mxfp4-pack-quantized", FP4 | {"strategy": "group", "group_size": 32}),
        "weight_packed",
        group=32,
    ),
}


def compute_padding_error(weight_format, block_size=128):
    """Pad a layer's rows and columns, and return the error against padding its dequantized weights."""
    torch.manual_seed(0)
    order = (0, None, 0, 2, 1, None)
    axis = Axis(3, order) * block_size
    parts = weight_format.make_random_layer(axis.before, axis.before)
    rule = Linear("layer", rows=axis, columns=axis)
    padded = {name: quantization.pad_linear_parameter(rule, name, part) for name, part in parts.items()}
    if "weight_shape" in padded:
        assert padded["weight_shape"].tolist() == [axis.after, axis.after]
    blocks = weight_format.dequantize(parts).view(3, block_size, 3, block_size)
    zero = torch.zeros(block_size, block_size)
    expected = torch.cat(
        [
            torch.cat([zero if None in (row, column) else blocks[row, :, column] for column in order], 1)
            for row in order
        ]
    )
    return (weight_format.dequantize(padded) - expected).abs().max().item()


def pad_inside_group(weight_format):
    """Insert half a group of zeros into the middle of the first input group."""
    rule = Linear("layer", columns=Axis.padded(64, 128) + Axis.padded(192, 256))
    for name, part in weight_format.make_random_layer(128, 256).items():
        quantization.pad_linear_parameter(rule, name, part)
