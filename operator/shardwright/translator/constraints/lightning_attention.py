"""Constraints on lightning attention, the linear attention of the Ling models.

`context.cards` holds the GPU products (models, such as T4) that the replica uses. Each `Fix` is a candidate
remedy: a vLLM flag or a plugin change that resolves the `Violation`.
"""

from collections.abc import Iterator

from shardwright.model.layers import LightningAttention
from shardwright.translator.constraint import Context, Fix, Violation
from shardwright.translator.gpu_capabilities import describe_gpu, is_nvidia
from shardwright.translator.patch import Cost
from shardwright.translator.remedies.overhead import (
    GROUPED_NORM_KERNEL_S,
    estimate_rank_load,
    get_collective_latency_s,
)

_DEFAULT_BLOCK_SIZE = 64  # tokens per block of vLLM's prefill kernel
_SMALLER_BLOCK_SIZES = (32, 16)
_SMALLER_BLOCK_COST = Cost(reason="only prefill uses the kernel, with more iterations over smaller blocks")


def check_grouped_norm(context: Context) -> Iterator[Violation]:
    """The output norm is computed per group, and vLLM needs each group on one rank."""
    for attention in context.model.get_sublayers(LightningAttention):
        group_count, tp_size = attention.norm_groups, context.tensor
        if group_count % tp_size == 0:
            continue
        relation = "exceeds" if tp_size > group_count else "does not divide"
        message = f"TP {tp_size} {relation} group_norm_size {group_count}, so a norm group would span ranks"
        sizes = {"groups": group_count}
        summary = "all-reduce each norm group's sum of squares across the ranks"
        fix = Fix(
            "grouped-norm", "plugin", summary, cost=_estimate_grouped_norm_cost, before=sizes, after=sizes
        )
        yield Violation("grouped-norm", message, (fix,))


def check_lightning_kernel(context: Context) -> Iterator[Violation]:
    """The prefill kernel needs SM 80, and its block must fit in the GPU's shared memory."""
    for attention in context.model.get_sublayers(LightningAttention):
        for gpu_spec in context.cards:
            if is_nvidia(gpu_spec, below=80):
                message = f"lightning attention needs SM 80 or later, and the GPU is {describe_gpu(gpu_spec)}"
                yield Violation("lightning-kernel", message)
        gpu_spec = min(context.cards, key=lambda spec: spec.shared_memory_bytes)
        required_bytes = get_shared_memory_bytes(_DEFAULT_BLOCK_SIZE, attention.head_dim)
        if required_bytes <= gpu_spec.shared_memory_bytes:
            continue
        message = (
            f"lightning attention needs {required_bytes:,} bytes of shared memory, "
            f"and {gpu_spec.product} has {gpu_spec.shared_memory_bytes:,}"
        )
        fixes = tuple(
            _build_block_size_fix(block_size)
            for block_size in _SMALLER_BLOCK_SIZES
            if get_shared_memory_bytes(block_size, attention.head_dim) <= gpu_spec.shared_memory_bytes
        )
        yield Violation("lightning-kernel", message, fixes[:1])


def get_shared_memory_bytes(block_size: int, head_dim: int) -> int:
    """Return the size of double-buffered float32 keys, values and decays.

    Triton reports the same 131,584 bytes for `block_size=64` and `head_dim=128`.
    """
    return block_size * 2 * (2 * head_dim + 1) * 4


def _estimate_grouped_norm_cost(context: Context) -> Cost:
    layer_count = sum(
        isinstance(sublayer, LightningAttention)
        for layer in context.model.layers
        for sublayer in layer.sublayers
    )
    added_s = layer_count * (get_collective_latency_s(context) + GROUPED_NORM_KERNEL_S)
    return Cost(
        time_factor=round(1 + added_s / estimate_rank_load(context).step_s, 4),
        extra_collectives=layer_count,
        reason="one more small all-reduce in each lightning attention layer",
    )


def _build_block_size_fix(block_size: int) -> Fix:
    return Fix(
        "lightning-block",
        "plugin",
        f"run the kernel in blocks of {block_size} tokens",
        cost=lambda _: _SMALLER_BLOCK_COST,
        before={"block": _DEFAULT_BLOCK_SIZE},
        after={"block": block_size},
    )
