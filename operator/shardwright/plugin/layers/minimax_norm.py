"""MiniMax-M2's QK norm, which computes one RMS over all query heads and one over all key heads.

vLLM divides the sum of squares by the channels on the ranks, which include padding. The replacement divides
by the unpadded channel counts, and needs the same single all-reduce.
"""

from typing import Any

import torch

from shardwright.plugin.patching import import_target, replace_target
from shardwright.vllm_compat.patch_targets import PatchTarget


def install_unpadded_qk_norm(query_channels: int, key_channels: int) -> None:
    """Replace `forward_qkv` with a version that averages over the given channel counts.

    `key_channels` includes the KV head copies that head padding adds, but not those that vLLM makes when
    there are more ranks than KV heads.
    """

    all_reduce_variance = import_target(PatchTarget.MINIMAX_ALL_REDUCE_VARIANCE)

    def forward_qkv(
        query_norm: Any, key_norm: Any, qkv: torch.Tensor, query_size: int, key_size: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        query, key, value = qkv.split([query_size, key_size, key_size], dim=-1)
        query, key = query.float(), key.float()
        replica_count = key_norm.tp_world // key_norm.weight_shard_world
        partial_means = [
            query.square().sum(-1) / query_channels,
            key.square().sum(-1) / (key_channels * replica_count),
        ]
        means = all_reduce_variance(torch.stack(partial_means, dim=-1))
        factors = torch.rsqrt(means + query_norm.variance_epsilon)
        query = query * factors[:, :1] * query_norm.weight
        key = key * factors[:, 1:] * key_norm.weight
        return query.to(qkv.dtype), key.to(qkv.dtype), value

    replace_target(PatchTarget.MINIMAX_FORWARD_QKV, staticmethod(forward_qkv))
    replace_target(PatchTarget.MINIMAX_FUSED_NORM, None)  # unused, so vLLM need not allocate its workspace
