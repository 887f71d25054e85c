"""Whether a prefill replica can send its KV cache to a decode replica. vLLM checks at the first transfer."""

from collections.abc import Iterator
from math import ceil

from shardwright.errors import InputError
from shardwright.model.layers import Attention
from shardwright.model.spec import Model
from shardwright.translator.result import Finding, Shard, Verdict
from shardwright.translator.sharding.kv_cache import get_hybrid_block_size
from shardwright.vllm_compat.kv_connectors import CONNECTORS, ConnectorSpec

# The remedies (workarounds for vLLM's constraints) that pad a head count so that the TP size divides it.
_HEAD_REMEDIES = (
    "pad-heads",
    "pad-latent-heads",
    "pad-delta-heads",
    "pad-mamba-heads",
    "pad-lightning-heads",
)


def check_pair(model: Model, connector: str, prefill: Verdict, decode: Verdict) -> tuple[Finding, ...]:
    """Return the violated constraints; none if the pair is valid.

    `prefill` and `decode` are results of `checker.check`. Call it for each with the other's TP size as
    `peer_tensor`, so that both get the same padded shape.

    Raises:
        InputError: `connector` is unknown.
    """
    spec = next((spec for name, spec in CONNECTORS.items() if name == connector.lower()), None)
    if spec is None:
        raise InputError(f"unknown connector {connector!r}; use {', '.join(CONNECTORS)}")
    messages_by_constraint = {
        "pair-tensor": _check_tp_sizes(spec, prefill.layout.tensor, decode.layout.tensor),
        "pair-pipeline": _check_pp_sizes(model, spec, prefill, decode),
        "pair-cache": _check_kv_caches(model, spec, prefill, decode),
    }
    return tuple(
        Finding(constraint=constraint, message=message)
        for constraint, messages in messages_by_constraint.items()
        for message in messages
    )


def _check_tp_sizes(connector: ConnectorSpec, prefill_size: int, decode_size: int) -> Iterator[str]:
    """KV heads need no rule here: `check` has already verified that both TP sizes can shard them."""
    smaller, larger = sorted((prefill_size, decode_size))
    if larger % smaller:
        divisor = max(size for size in range(1, smaller) if larger % size == 0)
        yield (
            f"{connector.display_name} needs one TP size to be a multiple of the other, but prefill has "
            f"{prefill_size} and decode has {decode_size}; try {larger} and {divisor}, "
            f"or {ceil(larger / smaller) * smaller} and {smaller}"
        )


def _check_pp_sizes(
    model: Model, connector: ConnectorSpec, prefill: Verdict, decode: Verdict
) -> Iterator[str]:
    name, prefill_size, decode_size = connector.display_name, prefill.layout.pipeline, decode.layout.pipeline
    if connector.supports_decode_pipeline:
        if prefill_size != decode_size and model.uses_sparse_attention:
            yield (
                f"{name} needs equal pipeline sizes for the packed KV cache of sparse MLA, "
                f"but prefill has {prefill_size} stages and decode has {decode_size}"
            )
    elif decode_size > 1:
        yield f"{name} supports a pipeline only on the prefill side, but decode has {decode_size} stages"
    elif prefill_size > 1 and model.uses_mla and (model.is_hybrid or model.uses_sparse_attention):
        yield f"{name} cannot send the KV cache of a hybrid or sparse MLA model from {prefill_size} stages"
    elif prefill_size > 1 and model.is_hybrid:
        layer_count = sum(layer.kv_bytes_per_token > 0 for layer in prefill.shard.layers)
        if prefill_size > layer_count:
            yield (
                f"{name} needs an attention layer in each of {prefill_size} prefill stages, "
                f"but the model has {layer_count}"
            )


def _check_kv_caches(
    model: Model, connector: ConnectorSpec, prefill: Verdict, decode: Verdict
) -> Iterator[str]:
    name, source, target = connector.display_name, prefill.shard, decode.shard
    if source.dtype != target.dtype:
        yield f"the dtypes must match, but prefill has {source.dtype} and decode has {target.dtype}"
    if source.kv_cache_dtype != target.kv_cache_dtype:
        yield (
            f"the KV cache dtypes must match, but prefill has {source.kv_cache_dtype} "
            f"and decode has {target.kv_cache_dtype}"
        )
    prefill_heads, decode_heads = _describe_head_shapes(prefill), _describe_head_shapes(decode)
    if prefill_heads != decode_heads:
        yield f"the head shapes must match, but prefill has {prefill_heads} and decode has {decode_heads}"
    if model.is_hybrid and _get_block_size(source) != _get_block_size(target):
        yield (
            f"{name} needs equal KV cache block sizes, which vLLM enlarges to cover the recurrent state: "
            f"TP {prefill.layout.tensor} gives {_get_block_size(source)} tokens and "
            f"TP {decode.layout.tensor} gives {_get_block_size(target)}"
        )
    windows = [
        attention.sliding_window for attention in model.get_sublayers(Attention) if attention.sliding_window
    ]
    if windows and not connector.supports_sliding_window:
        yield f"{name} does not support layers with a sliding window ({windows[0]} tokens); use NIXL"


def _describe_head_shapes(verdict: Verdict) -> str:
    shapes = [
        ", ".join(f"{size} {dimension}" for dimension, size in remedy.after.items())
        for remedy in verdict.patch.remedies
        if remedy.name in _HEAD_REMEDIES
    ]
    return "; ".join(sorted(shapes)) or "unpadded heads"


def _get_block_size(shard: Shard) -> int:
    return get_hybrid_block_size(
        shard.block_size,
        max(layer.kv_bytes_per_token for layer in shard.layers),
        max(layer.state_bytes for layer in shard.layers),
    )
