"""Finds the cheapest padded shape of grouped-query attention that a set of TP sizes can shard.

The cost of a shape is the sum, over the TP sizes, of query heads per rank + 6 * KV heads per rank.
"""

from functools import lru_cache
from math import ceil, lcm
from typing import NamedTuple

# Relative to a query head: a KV head has weights too, and every step also reads its KV cache.
_KV_HEAD_COST = 6
# The TensorRT-LLM decode kernels support up to this many query heads per KV head, or a multiple of it.
_QUERY_TILE_SIZE = 16


class KVHeadGrouping(NamedTuple):
    """The KV head count of some attention layers, and the heads that share a quantization block or group."""

    kv_heads: int
    query_alignment: int = 1
    kv_alignment: int = 1


class HeadShape(NamedTuple):
    """The query and KV head counts of an unsharded attention layer after padding."""

    heads: int
    kv_heads: int
    kv_copies: int  # how often each original KV head occurs among `kv_heads`


def can_shard_kv_heads(kv_heads: int, tp_size: int, *, replicates_kv_heads: bool) -> bool:
    return kv_heads % tp_size == 0 or (replicates_kv_heads and tp_size % kv_heads == 0)


@lru_cache(maxsize=1024)
def find_padded_head_shapes(
    heads: int, groupings: tuple[KVHeadGrouping, ...], tp_sizes: tuple[int, ...], replicates_kv_heads: bool
) -> tuple[HeadShape, ...]:
    """Return one shape per grouping, or an empty tuple if there is no solution.

    All shapes have the same query head count, because a config has only one. `replicates_kv_heads` says
    whether vLLM itself replicates KV heads when the TP size exceeds their count.
    """
    alignment = lcm(*tp_sizes) * lcm(*(grouping.query_alignment for grouping in groupings))
    # The query head count if whole groups of zeros are appended. Twice that bounds the search.
    whole_group_heads = max(
        ceil(kv_heads / alignment / kv_alignment) * alignment * kv_alignment * heads // kv_heads
        for kv_heads, _, kv_alignment in groupings
    )
    best_cost: int | None = None
    best_shapes: tuple[HeadShape, ...] = ()
    for padded_heads in range(ceil(heads / alignment) * alignment, 2 * whole_group_heads + 1, alignment):
        query_cost = len(groupings) * sum(padded_heads // tp_size for tp_size in tp_sizes)
        if best_cost is not None and query_cost >= best_cost:
            break
        shapes = [
            shape
            for grouping in groupings
            if (shape := _find_kv_shape(heads, padded_heads, grouping, tp_sizes, replicates_kv_heads))
        ]
        rank_kv_heads = sum(max(shape.kv_heads // tp_size, 1) for shape in shapes for tp_size in tp_sizes)
        cost = query_cost + _KV_HEAD_COST * rank_kv_heads
        if len(shapes) == len(groupings) and (best_cost is None or cost < best_cost):
            best_cost, best_shapes = cost, tuple(shapes)
    return best_shapes


def _find_kv_shape(
    heads: int,
    padded_heads: int,
    grouping: KVHeadGrouping,
    tp_sizes: tuple[int, ...],
    replicates_kv_heads: bool,
) -> HeadShape | None:
    """Return the shape with the fewest KV heads whose `padded_heads` query heads hold all original ones."""
    group_size, query_alignment = heads // grouping.kv_heads, grouping.query_alignment
    for kv_heads in range(grouping.kv_heads, padded_heads + 1):
        if padded_heads % kv_heads or not all(
            can_shard_kv_heads(kv_heads, tp_size, replicates_kv_heads=replicates_kv_heads)
            for tp_size in tp_sizes
        ):
            continue
        padded_group_size = padded_heads // kv_heads
        kv_copies = ceil(group_size / padded_group_size)
        if kv_copies * grouping.kv_heads > kv_heads:
            continue
        # No quantization block or group may be split, across ranks or across KV head copies.
        rank_kv_heads = [max(kv_heads // tp_size, 1) for tp_size in tp_sizes]
        if grouping.kv_alignment > 1 and (
            kv_copies > 1 or any(count % grouping.kv_alignment for count in rank_kv_heads)
        ):
            continue
        if padded_group_size != group_size and (
            padded_group_size % query_alignment or group_size % query_alignment
        ):
            continue
        ratios = [
            padded_heads // tp_size // count for tp_size, count in zip(tp_sizes, rank_kv_heads, strict=True)
        ]
        if all(
            ratio <= _QUERY_TILE_SIZE or ratio % _QUERY_TILE_SIZE == 0 or ratio == group_size
            for ratio in ratios
        ):
            return HeadShape(padded_heads, kv_heads, kv_copies)
    return None
