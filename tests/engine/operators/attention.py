"""Paged attention with sliding windows, soft caps and sinks. A cache is [block, head, slot, channel]."""

import torch

from tests.engine.operators import replace_operators


def cpu_attn_get_scheduler_metadata(**shapes):
    """The reference kernel needs no schedule."""


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **scales):
    is_valid = slots >= 0
    block_size = key_cache.shape[2]
    blocks, offsets = slots[is_valid] // block_size, slots[is_valid] % block_size
    for cache, states in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, offsets] = states[: len(slots)][is_valid].to(cache.dtype)


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, alibi_slopes,
    sliding_window, block_table, softcap, s_aux, **remainder,
):  # fmt: skip
    if alibi_slopes is not None:
        raise NotImplementedError("the reference kernel does not implement ALiBi")
    block_size = key_cache.shape[2]
    queries_per_key = query.shape[1] // key_cache.shape[1]
    starts = query_start_loc.tolist()
    for first, end, blocks, sequence_length in zip(
        starts, starts[1:], block_table, seq_lens.tolist(), strict=False
    ):
        history = torch.arange(sequence_length)
        pages = blocks[history // block_size].long()
        keys, values = (
            cache[pages, :, history % block_size].float().repeat_interleave(queries_per_key, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhc,khc->hqk", query[first:end].float(), keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = history[sequence_length - (end - first) :, None] - history
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if sliding_window > 0:
            scores.masked_fill_(distance.abs() >= sliding_window, -torch.inf)
        if s_aux is not None:  # an attention sink has a logit but no value vector
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - first, 1)], dim=-1)
        output[first:end] = torch.einsum("hqk,khc->qhc", scores.softmax(-1)[..., :sequence_length], values)


def install():
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    replace_operators(
        cpu_attn_get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache
    )
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
