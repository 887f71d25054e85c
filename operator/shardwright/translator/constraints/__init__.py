"""The built-in constraints, in the order in which they run. Each sees the remedies chosen before it.

A constraint checks one rule of vLLM about tensor shapes or kernels. A remedy is a vLLM flag or a plugin
change, such as zero padding, that satisfies a violated vLLM constraint.
"""

from shardwright.translator.constraint import Constraint
from shardwright.translator.constraints import (
    architecture,
    dimensions,
    hardware,
    heads,
    lightning_attention,
    moe,
    quantization,
)

BUILT_IN_CONSTRAINTS: tuple[Constraint, ...] = (
    architecture.check_architecture,
    hardware.check_compute_capability,
    hardware.check_dtype,
    quantization.check_quantization_support,
    hardware.check_kv_cache_dtype,
    hardware.check_attention_backend,
    architecture.check_pipeline,
    moe.check_expert_parallel,
    heads.check_query_heads,
    heads.check_kv_heads,
    heads.check_mamba_groups,
    moe.check_expert_width,
    moe.check_expert_blocks,
    dimensions.check_feed_forward_width,
    quantization.check_quantization_blocks,
    heads.check_linear_attention_heads,
    lightning_attention.check_grouped_norm,
    lightning_attention.check_lightning_kernel,
    dimensions.check_vocabulary,
    dimensions.check_encoder_dimensions,
)
