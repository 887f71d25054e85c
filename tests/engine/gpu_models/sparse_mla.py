"""Reference kernels for DeepSeek-V3.2 and GLM-5: the indexer and top-k MLA, in float32 in place of FP8."""

from functools import partial

import torch
from torch.nn.functional import layer_norm, rms_norm
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia import model
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

from tests.engine.gpu_models.paged import PagedBackend, apply_rotary_embedding, select_top_rows, write_cache
from tests.engine.operators.mla import compute_mla_attention


class SparseAttention(CPUMLAImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, *, topk_indices_buffer, **kwargs):
        super().__init__(**kwargs)
        self.topk_indices = topk_indices_buffer

    def prepare_for_batch(self, batch):
        pass

    def record_logical_topk_ready(self):
        pass

    def forward_mqa(self, q, cache, batch, layer):
        q = torch.cat(q, -1)
        out = q.new_zeros(*q.shape[:2], self.kv_lora_rank)
        for token, latents in batch.iter_histories(cache):
            topk_indices = self.topk_indices[token, : len(latents)].long()
            out[token] = compute_mla_attention(q[token], latents[topk_indices], self.scale, self.kv_lora_rank)
        return out, None


class SparseBackend(PagedBackend):
    @staticmethod
    def get_impl_cls():
        return SparseAttention


class IndexCache(DeepseekV32IndexerCache):
    def __init__(self, head_dim, dtype, **kwargs):
        # vLLM asks for FP8 keys with a four-byte scale for every 128.
        super().__init__(head_dim - head_dim // 132 * 4, torch.float32, **kwargs)

    def get_attn_backend(self):
        return PagedBackend


def normalize_and_cache(positions, q, q_scale, q_eps, kv, kv_scale, kv_eps, k_pe, table, *index, **caches):
    latents = torch.cat(
        [rms_norm(kv, kv_scale.shape, kv_scale, kv_eps), apply_rotary_embedding(k_pe, positions, table)], -1
    )
    write_cache(caches["mla_kv_cache"], caches["slot_mapping"], latents)
    if caches["has_indexer"]:
        keys, scale, bias, eps, index_table, _chosen = index
        keys = layer_norm(keys, scale.shape, scale, bias, eps)
        keys = apply_rotary_embedding(keys, positions, index_table, caches["index_rope_interleave"])
        write_cache(caches["indexer_k_cache"], caches["indexer_slot_mapping"], keys)
    return rms_norm(q, q_scale.shape, q_scale, q_eps)


def rotate_queries(positions, q_pe, table, index_q, index_table, _nope, _scale, weights, *_, **options):
    if options["has_indexer"]:
        index_q = apply_rotary_embedding(index_q, positions, index_table, options["index_rope_interleave"])
    return index_q, weights, apply_rotary_embedding(q_pe, positions, table)


def select_top_indices(_hidden, name, cache, queries, _scale, _keys, weights, *sizes, **_):
    topk_indices = sizes[-1]
    if batch := (get_forward_context().attn_metadata or {}).get(name):
        for token, keys in batch.iter_histories(cache):
            top_rows = select_top_rows(queries[token], weights[token], keys, topk_indices.shape[1])
            topk_indices[token, : len(top_rows)] = top_rows


attention.fused_norm_rope = normalize_and_cache
attention.fused_q = rotate_queries
attention.sparse_attn_indexer = select_top_indices
attention.DeepseekV32Indexer.indexer_cache_cls = IndexCache
model.has_full_vocab_on_rank = lambda table: False  # avoids the Triton embedding kernel at TP 1
model.DeepseekV32Attention = partial(attention.DeepseekV32Attention, attn_backend=SparseBackend)

DeepseekV32ForCausalLM = GlmMoeDsaForCausalLM = model.DeepseekV32ForCausalLM
