"""An attention backend that only locates each token's history in the paged KV cache."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

from tests.engine.operators.mla import gather_cached_rows


@dataclass
class PagedMetadata:
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    requests: list[tuple[range, int, torch.Tensor]]  # (scheduled tokens, sequence length, block table)
    prefill = shardq = None

    def iter_histories(self, cache):
        """Yield each token's index and its request's cached rows up to and including that token."""
        for tokens, length, blocks in self.requests:
            rows = gather_cached_rows(cache, blocks, length)
            for token in tokens:
                yield token, rows[: length - (tokens.stop - 1 - token)]


class PagedMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        spans = [range(*span) for span in pairwise(common.query_start_loc.tolist())]
        requests = zip(spans, common.seq_lens.tolist(), common.block_table_tensor, strict=False)
        return PagedMetadata(common.num_actual_tokens, common.slot_mapping, list(requests))


class PagedBackend(CPUMLABackend):
    @staticmethod
    def get_builder_cls():
        return PagedMetadataBuilder


def write_cache(cache, slots, rows):
    if cache is not None and slots is not None:
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows[: len(slots)]


def apply_rotary_embedding(x, positions, table, interleaved=True):
    """Rotate the leading channels of `x`, whose shape is [tokens, ..., width]."""
    cos, sin = table[positions].view(len(x), *[1] * (x.ndim - 2), -1).chunk(2, -1)
    rotated, remainder = x[..., : table.shape[-1]], x[..., table.shape[-1] :]
    first, second = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([torch.stack(halves, -1 if interleaved else -2).flatten(-2), remainder], -1)


def select_top_rows(queries, weights, keys, count):
    """Return the lightning indexer's top `count` rows for one token. Ties go to the earlier row."""
    scores = weights @ torch.relu(queries @ keys.T)
    return scores.argsort(descending=True, stable=True)[:count]
