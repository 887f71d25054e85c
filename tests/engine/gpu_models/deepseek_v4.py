"""Reference float32 kernels for DeepSeek-V4's attention and hyper-connections.

The attention layer keeps vLLM's constructor and weights. It caches its input hidden states, and recomputes
the sliding window, the compressed rows and the indexer's top-k for each token.
"""

from unittest.mock import Mock

import torch
from torch.nn.functional import pad, rms_norm, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.models.deepseek_v4.nvidia import model
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from tests.engine.gpu_models.paged import PagedBackend, select_top_rows, write_cache


class ReferenceAttention(DeepseekV4Attention):
    backend_cls = PagedBackend
    use_fp8_ds_mla_layout = False
    forward_mqa = None

    def __init__(self, vllm_config, prefix, **kwargs):
        super().__init__(vllm_config, prefix, **kwargs)
        caches = vllm_config.compilation_config.static_forward_context
        for name in [name for name in caches if name.startswith(f"{prefix}.")]:
            del caches[name]

    @classmethod
    def get_padded_num_q_heads(cls, num_heads):
        return 64  # as FlashMLA does

    def get_kv_cache_config(self, vllm_config):
        size = vllm_config.cache_config.block_size
        spec = MLAAttentionSpec(
            block_size=size, num_kv_heads=1, head_size=self.hidden_size, dtype=torch.float32
        )
        return FullAttentionManager.layer_config(spec)

    def forward(self, positions, hidden_states, _scaling=None):
        out = hidden_states.new_zeros(len(positions), self.n_local_heads, self.head_dim)
        if batch := (get_forward_context().attn_metadata or {}).get(self.prefix):
            write_cache(self.kv_cache, batch.slot_mapping, hidden_states)
            for token, history in batch.iter_histories(self.kv_cache):
                out[token] = self.attend_last_token(history)
        return self._o_proj(out, positions)

    def attend_last_token(self, history):
        positions = torch.arange(len(history))
        queries, rows = self.fused_wqa_wkv(history)[0].split([self.q_lora_rank, self.head_dim], -1)
        latent = self.q_norm(queries[-1:])
        query = rms_norm(self.wq_b(latent).view(1, -1, self.head_dim), [self.head_dim], eps=self.eps)
        rows = self.apply_rotary_embedding(self.kv_norm(rows)[:, None], positions)[-self.window_size :, 0]
        if self.compressor and len(history) >= self.compress_ratio:
            rows = torch.cat(
                [
                    rows,
                    self.compress_history(self.compressor, history)[
                        self.select_compressed_rows(history, latent)
                    ],
                ]
            )
        scores = self.apply_rotary_embedding(query, positions[-1:])[0] @ rows.T * self.scale
        return torch.cat([scores, self.attn_sink[: len(scores), None]], -1).softmax(-1)[:, :-1] @ rows

    def select_compressed_rows(self, history, latent):
        if not (indexer := self.indexer):
            return slice(None)
        queries = indexer.wq_b(latent)[0].view(1, indexer.n_head, -1)
        queries = self.apply_rotary_embedding(queries, torch.tensor([len(history) - 1]))[0]
        weights = indexer.weights_proj(history[-1:])[0][0]
        return select_top_rows(
            queries, weights, self.compress_history(indexer.compressor, history), indexer.topk_tokens
        )

    def compress_history(self, compressor, history):
        ratio, width = self.compress_ratio, compressor.head_dim
        spans = len(history) // ratio
        rows, gates = compressor.fused_wkv_wgate(history[: spans * ratio]).view(spans, ratio, -1).chunk(2, -1)
        gates = gates + compressor.ape
        if compressor.overlap:  # a span also pools the first halves of the span before it
            rows, gates = (
                torch.cat([pad(part[:-1, :, :width], (0, 0, 0, 0, 1, 0), value=fill), part[..., width:]], 1)
                for part, fill in ((rows, 0), (gates, -torch.inf))
            )
        pooled = compressor.norm((rows * gates.softmax(1)).sum(1))
        return self.apply_rotary_embedding(pooled[:, None], torch.arange(spans) * ratio)[:, 0]

    def apply_rotary_embedding(self, x, positions, inverse=False):
        return self.rotary_emb.forward_native(positions, x, inverse=inverse)[0]

    def _o_proj(self, out, positions):
        groups = self.apply_rotary_embedding(out, positions, inverse=True).view(
            len(out), self.n_local_groups, -1
        )
        all_pairs = self.wo_a(groups).view(*groups.shape[:2], self.n_local_groups, -1)
        return self.wo_b(all_pairs.diagonal(dim1=1, dim2=2).transpose(1, 2).flatten(1))


def project_streams(streams, weight, rms_eps):
    flat = streams.flatten(1)
    return rms_norm(flat, flat.shape[-1:], eps=rms_eps) @ weight.T


def merge_streams(streams, weight, scale, base, rms_eps, eps):
    stream_weights = torch.sigmoid(project_streams(streams, weight, rms_eps) * scale + base) + eps
    return (stream_weights[..., None] * streams).sum(1)


def mix_before_layer(streams, weight, scale, base, rms_eps, eps, sinkhorn_eps, gain, rounds, **norm):
    count = streams.shape[1]
    x = merge_streams(streams, weight[:count], scale[0], base[:count], rms_eps, eps)
    post, mixing = project_streams(streams, weight[count:], rms_eps).split([count, count**2], -1)
    post = gain * torch.sigmoid(post * scale[1] + base[count : 2 * count])
    mixing = (mixing * scale[2] + base[2 * count :]).view(-1, count, count).softmax(-1) + sinkhorn_eps
    for axis in [-2, *[-1, -2] * (rounds - 1)]:
        mixing = mixing / (mixing.sum(axis, keepdim=True) + sinkhorn_eps)
    return post[..., None], mixing, rms_norm(x, x.shape[-1:], norm["norm_weight"], norm["norm_eps"])


def mix_before_first_layer(x, weight, *args, **norm):
    streams = x[:, None].repeat(1, weight.shape[1] // x.shape[1], 1)
    return streams, *mix_before_layer(streams, weight, *args, **norm)


def mix_between_layers(x, streams, post, mixing, *args, **norm):
    streams = mhc_post_torch(x, streams, post, mixing)
    return streams, *mix_before_layer(streams, *args, **norm)


def route_by_hash(logits, topk_ids, _count, _scoring, _shared, _experts, gain):
    weights = softplus(logits).sqrt().gather(1, topk_ids.long())
    return gain * weights / weights.sum(-1, keepdim=True), topk_ids.int()


def route_by_score(_states, logits, bias, count, _renormalize, scoring, shared, gain, _on_output):
    topk_ids = (softplus(logits).sqrt() + bias).topk(count).indices
    return route_by_hash(logits, topk_ids, count, scoring, shared, len(bias), gain)


cpu_router.hash_topk_cpu = route_by_hash
cpu_router.biased_topk_cpu = route_by_score
torch.cuda.Stream = torch.cuda.Event = Mock  # the constructors create them; nothing here uses them
model._select_dsv4_attn_cls = lambda vllm_config: ReferenceAttention
model.mhc_pre_broadcast_tilelang = mix_before_first_layer
model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = mix_between_layers
model.mhc_post_tilelang = mhc_post_torch
model.hc_head_fused_kernel_tilelang = merge_streams

DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM
