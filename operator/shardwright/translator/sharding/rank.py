"""The settings that determine how a layer is sharded onto one rank.

A sublayer is one block of a decoder layer, such as its attention or its MLP.
"""

from typing import NamedTuple

from shardwright.fleet.types import GPUSpec
from shardwright.model.layers import MLP, RoutedExperts, Sublayer
from shardwright.translator.constraint import Context
from shardwright.translator.gpu_capabilities import QUANTIZED_KV_ELEMENT_BYTES


class RankConfig(NamedTuple):
    """Together with a layer, this determines its `LayerShard`, so it serves as a cache key."""

    hidden_size: int
    tp_size: int
    dp_size: int
    is_expert_parallel: bool
    replicates_shared_experts: bool
    gpu_spec: GPUSpec
    dtype: str
    kv_cache_dtype: str

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def kv_element_bytes(self) -> float:
        unquantized_bytes = self.dtype_bytes if self.kv_cache_dtype == "auto" else 2
        return QUANTIZED_KV_ELEMENT_BYTES.get(self.kv_cache_dtype, unquantized_bytes)

    def get_shard_count(self, sublayer: Sublayer) -> int:
        """Return the number of ranks that each weight matrix of `sublayer` is split across."""
        if isinstance(sublayer, RoutedExperts):
            return 1 if self.is_expert_parallel else self.tp_size * self.dp_size
        return 1 if self.replicates_shared_experts and is_shared_expert(sublayer) else self.tp_size


def get_rank_config(context: Context, gpu_spec: GPUSpec) -> RankConfig:
    model, layout = context.model, context.layout
    replicates_shared_experts = model.traits.replicates_shared_experts and layout.expert and layout.data > 1
    return RankConfig(
        model.hidden_size,
        layout.tensor,
        layout.data,
        layout.expert,
        replicates_shared_experts,
        gpu_spec,
        context.dtype,
        context.kv_cache_dtype,
    )


def is_shared_expert(sublayer: Sublayer) -> bool:
    return isinstance(sublayer, MLP) and sublayer.shared
