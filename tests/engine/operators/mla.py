"""The decode kernel of vLLM's CPU backend for MLA."""

import torch

from tests.engine.operators import replace_operators


def compute_mla_attention(query, latents, scale, width):
    """Attend with all heads to `latents`, whose first `width` columns are the values."""
    return torch.softmax(query @ latents.T * scale, -1) @ latents[:, :width]


def gather_cached_rows(cache, blocks, length):
    return cache[blocks[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def mla_decode_kvcache_cpu(out, query, cache, scale, block_tables, lengths):
    for request, length in enumerate(lengths.tolist()):
        latents = gather_cached_rows(cache, block_tables[request], length)
        out[request] = compute_mla_attention(query[request], latents, scale, out.shape[-1])


def install():
    replace_operators(mla_decode_kvcache_cpu)
