"""A coarse model of a decode step, which orders remedies without knowing the replica's topology.

    layer = max(weight bytes read / bandwidth, FLOPs / peak FLOP/s) + KV cache bytes read / bandwidth
            + 20 us of kernel time + all-reduces * (10 us, or 50 us without peer-to-peer access)

It gives `Cost.time_factor` and `Verdict.overhead_percent`. The planner computes a replica's overhead with its
own cost model, against the baseline that `build_overhead_baseline` returns.

A remedy is a vLLM flag or a plugin change, such as zero padding, that satisfies a violated vLLM constraint.
Its overhead is the time per output token (TPOT) that it adds. The baseline is the model without remedies,
split evenly across the ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.fleet.types import GPUSpec
from shardwright.model.layers import LightningAttention
from shardwright.translator.constraint import Context
from shardwright.translator.layout import get_single_stage_layout
from shardwright.translator.patch import Cost, Remedy
from shardwright.translator.result import OverheadBaseline
from shardwright.translator.sharding.weights import (
    get_embedding_and_head_bytes,
    get_encoder_bytes,
    get_layer_shards,
    get_shard,
)

GROUPED_NORM_KERNEL_S = 23e-6  # per layer, excluding the all-reduce; measured in a CUDA graph on an H100

_CONTEXT_TOKENS = 1024  # cached tokens per sequence
_LAYER_KERNEL_S = 20e-6  # the fixed time of a layer's kernels in a CUDA graph
# The latency of a small all-reduce: vLLM's custom kernel, or NCCL through host memory (8 x RTX A4000).
_PEER_TO_PEER_LATENCY_S = 10e-6
_HOST_STAGED_LATENCY_S = 50e-6


class RankLoad(NamedTuple):
    """The totals of one rank over all layers."""

    weight_bytes: float
    kv_bytes_per_token: float
    step_s: float


def get_collective_latency_s(context: Context) -> float:
    if context.tensor == 1:
        return 0
    is_host_staged = context.link is not None and not context.link.peer_to_peer
    return _HOST_STAGED_LATENCY_S if is_host_staged else _PEER_TO_PEER_LATENCY_S


def estimate_rank_load(context: Context) -> RankLoad:
    model, gpu_spec, batch_size = context.model, context.card, context.batch
    bytes_per_s, latency_s = gpu_spec.memory_bytes_per_s, get_collective_latency_s(context)
    embedding_bytes, lm_head_bytes = get_embedding_and_head_bytes(context)
    weight_bytes = get_encoder_bytes(context) + (
        max(embedding_bytes, lm_head_bytes) if model.tie_word_embeddings else embedding_bytes + lm_head_bytes
    )
    kv_bytes_per_token, step_s = 0.0, lm_head_bytes / bytes_per_s
    for count, layer in zip(model.layer_type_counts, get_layer_shards(context, gpu_spec), strict=True):
        selected_fraction = layer.experts_per_token / layer.expert_count if layer.expert_count else 0
        cached_tokens = min(_CONTEXT_TOKENS, layer.sliding_window or _CONTEXT_TOKENS)
        read_bytes = layer.dense_bytes + layer.expert_bytes * (1 - (1 - selected_fraction) ** batch_size)
        kv_bytes = batch_size * (cached_tokens * layer.kv_bytes_per_token + 2 * layer.state_bytes)
        flops = 2 * batch_size * (layer.dense_parameters + layer.expert_parameters * selected_fraction)
        layer_s = max(read_bytes / bytes_per_s, flops / gpu_spec.flops_16) + kv_bytes / bytes_per_s
        step_s += count * (layer_s + _LAYER_KERNEL_S + layer.all_reduce_count * latency_s)
        weight_bytes += count * (layer.dense_bytes + layer.expert_bytes)
        kv_bytes_per_token += count * layer.kv_bytes_per_token
    return RankLoad(weight_bytes, kv_bytes_per_token, step_s)


def estimate_rewrite_cost(before: Context, after: Context) -> Cost:
    """Return what `after` adds to each rank. Byte counts are averages over the pipeline stages."""
    old, new, pp_size = estimate_rank_load(before), estimate_rank_load(after), before.layout.pipeline
    return Cost(
        extra_bytes=max(round((new.weight_bytes - old.weight_bytes) / pp_size), 0),
        extra_cache_bytes_per_token=max(
            round((new.kv_bytes_per_token - old.kv_bytes_per_token) / pp_size), 0
        ),
        time_factor=max(round(new.step_s / old.step_s, 4), 1),
        reason="each rank reads and multiplies the padding like any other weight",
    )


def build_overhead_baseline(
    context: Context, gpu_spec: GPUSpec, remedies: Sequence[Remedy], declared_time_factor: float
) -> OverheadBaseline:
    """Return the baseline for `remedies`, given the `context` before they were applied."""
    norm_count = sum(remedy.cost.extra_collectives for remedy in remedies if remedy.name == "grouped-norm")
    if norm_count:  # with one norm group per rank, the baseline has no all-reduce in the norm
        tp_size = context.tensor
        model = context.model.replace_sublayers(
            LightningAttention, lambda layer: layer._replace(norm_groups=tp_size)
        )
        context = context._replace(model=model)
    return OverheadBaseline(
        get_single_stage_layout(context.layout),
        get_shard(context, gpu_spec),
        norm_count * GROUPED_NORM_KERNEL_S,
        declared_time_factor,
    )
