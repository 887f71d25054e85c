"""Constraints on head counts, which the TP sizes of a replica and its prefill/decode peer must divide.

The peer is the replica at the other end of a KV cache transfer; `context.head_tp_sizes` has both TP sizes.
Lightning attention is the linear attention of the Ling models.
"""

from collections.abc import Iterator

from shardwright.model.layers import (
    Attention,
    CompressedAttention,
    DeltaNet,
    LatentAttention,
    LightningAttention,
    Mamba2,
)
from shardwright.translator.constraint import Context, Violation
from shardwright.translator.remedies.head_shapes import can_shard_kv_heads
from shardwright.translator.remedies.padding import get_padding_fixes


def check_query_heads(context: Context) -> Iterator[Violation]:
    for attention in context.model.sublayers:
        if not isinstance(attention, Attention | LatentAttention | CompressedAttention):
            continue
        for tp_size in context.head_tp_sizes:
            if attention.heads % tp_size:
                subject = f"{attention.heads} attention heads"
            elif isinstance(attention, CompressedAttention) and attention.groups % tp_size:
                subject = f"{attention.groups} groups of attention heads (o_groups)"
            else:
                continue
            message = f"{subject} are not divisible by TP {tp_size}"
            yield Violation("query-heads", message, get_padding_fixes(context, attention))


def check_kv_heads(context: Context) -> Iterator[Violation]:
    """The TP size must divide the KV head count, or be a multiple of it if vLLM replicates KV heads."""
    model = context.model
    for attention in model.get_sublayers(Attention):
        kv_heads = attention.kv_heads
        for tp_size in context.head_tp_sizes:
            if can_shard_kv_heads(kv_heads, tp_size, replicates_kv_heads=model.traits.replicates_kv_heads):
                continue
            if tp_size % kv_heads == 0:
                message = f"{model.architecture} cannot replicate its {kv_heads} KV heads over TP {tp_size}"
            elif tp_size > kv_heads:
                message = f"TP {tp_size} is not a multiple of the {kv_heads} KV heads"
            else:
                message = f"{kv_heads} KV heads are not divisible by TP {tp_size}"
            yield Violation("kv-heads", message, get_padding_fixes(context, attention))


def check_mamba_groups(context: Context) -> Iterator[Violation]:
    """The TP size must divide Mamba2's heads, and its groups unless there is only one."""
    for mamba in context.model.get_sublayers(Mamba2):
        for tp_size in context.head_tp_sizes:
            if mamba.heads % tp_size or (mamba.groups % tp_size and mamba.groups > 1):
                message = (
                    f"{mamba.heads} Mamba heads in {mamba.groups} groups (n_groups) "
                    f"are not divisible by TP {tp_size}"
                )
                yield Violation("mamba-groups", message, get_padding_fixes(context, mamba))


def check_linear_attention_heads(context: Context) -> Iterator[Violation]:
    """The TP size must divide the heads of Gated DeltaNet and of lightning attention."""
    model = context.model
    for tp_size in context.head_tp_sizes:
        for delta_net in model.get_sublayers(DeltaNet):
            # vLLM validates only the value heads, and would silently drop the remainder of the key heads.
            if delta_net.key_heads % tp_size:
                message = (
                    f"the {delta_net.key_heads} key and {delta_net.value_heads} value heads of linear "
                    f"attention are not both divisible by TP {tp_size}"
                )
                yield Violation("linear-attention-heads", message, get_padding_fixes(context, delta_net))
        for lightning in model.get_sublayers(LightningAttention):
            mla_heads = max((mla.heads for mla in model.get_sublayers(LatentAttention)), default=0)
            if lightning.heads % tp_size:
                reason = f"are not divisible by TP {tp_size}"
            elif mla_heads > lightning.heads:  # the config has one head count for both
                reason = f"must match the {mla_heads} padded MLA heads"
            else:
                continue
            message = f"{lightning.heads} lightning attention heads {reason}"
            yield Violation("linear-attention-heads", message, get_padding_fixes(context, lightning))
