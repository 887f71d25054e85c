"""Runs vLLM's Triton kernels, in bfloat16 on a GPU, at the head counts that padding leaves on a rank.

    python -m tests.plugin.hybrid.gpu_kernels [delta] [mamba] [latent]

Each is compared with a float32 reference. The last head or group is padding, and must not contribute.
"""

import sys
from itertools import product

import torch
from torch.nn.functional import normalize, softplus

from tests.engine.operators.mamba import advance_ssm_state
from tests.engine.operators.mla import compute_mla_attention

PROMPT_LENGTH = 150  # more than one chunk; one more token is then decoded
WIDTH = 128
TOLERANCE = 0.02  # relative to the largest value; allows a few bfloat16 roundings


def make_random_tensor(*shape):
    return torch.randn(*shape).bfloat16()


def make_int_tensor(*values):
    return torch.tensor(values, dtype=torch.int32)


def run_delta_kernels(keys, values_per_key):
    from vllm.third_party.flash_linear_attention import ops

    heads = keys * values_per_key
    q, k, v = (make_random_tensor(PROMPT_LENGTH + 1, count, WIDTH) for count in (keys, keys, heads))
    b, a = make_random_tensor(PROMPT_LENGTH + 1, 2 * heads).chunk(2, -1)
    log_decay, dt_bias = torch.randn(heads) - 2, make_random_tensor(heads)
    q[:, -1] = k[:, -1] = 0
    for per_head in (v.transpose(0, 1), a.T, b.T, log_decay, dt_bias):
        per_head[-values_per_key:] = 0
    mixed = torch.cat([q, k, v], 1).flatten(1)

    prepared = ops.fused_post_conv_prep(mixed[:-1], a[:-1], b[:-1], log_decay, dt_bias, keys, WIDTH, WIDTH)
    prefilled, state = ops.chunk_gated_delta_rule(
        *(part[None] for part in prepared),
        initial_state=torch.zeros(1, heads, WIDTH, WIDTH),
        output_final_state=True,
        cu_seqlens=make_int_tensor(0, PROMPT_LENGTH),
    )
    decoded = make_random_tensor(1, 1, heads, WIDTH)
    ops.fused_recurrent_gated_delta_rule_packed_decode(
        *(mixed[-1:], a[-1:], b[-1:], log_decay, dt_bias),
        scale=WIDTH**-0.5,
        initial_state=state.repeat(2, 1, 1, 1),
        out=decoded,
        ssm_state_indices=make_int_tensor(1),
        use_qk_l2norm_in_kernel=True,
    )
    out = torch.cat([prefilled[0], decoded[0]])
    assert not out[:, -values_per_key:].any()

    q, k = (
        normalize(part.float(), dim=-1).repeat_interleave(values_per_key, 1)[:, :, None] for part in (q, k)
    )
    decay = torch.exp(-log_decay.exp() * softplus(a.float() + dt_bias))
    state, expected = torch.zeros(heads, WIDTH, WIDTH), []
    for t in range(PROMPT_LENGTH + 1):
        state *= decay[t, :, None, None]
        state += (b[t, :, None].float().sigmoid() * (v[t] - (state * k[t]).sum(-1)))[..., None] * k[t]
        expected.append((state * q[t]).sum(-1) * WIDTH**-0.5)
    return out, torch.stack(expected)


def run_mamba_kernels(groups, heads_per_group):
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    heads, head_dim = groups * heads_per_group, 64
    x, dt, out = (
        make_random_tensor(PROMPT_LENGTH + 1, heads, head_dim),
        make_random_tensor(PROMPT_LENGTH + 1, heads),
        make_random_tensor(PROMPT_LENGTH + 1, heads, head_dim),
    )
    b, c = make_random_tensor(2, PROMPT_LENGTH + 1, groups, WIDTH)
    log_decay, skip, dt_bias = torch.randn(3, heads) - 1
    b[:, -1] = c[:, -1] = 0
    for per_head in (x.transpose(0, 1), dt.T, log_decay, skip, dt_bias):
        per_head[-heads_per_group:] = 0
    decay = -log_decay.exp()

    state = mamba_chunk_scan_combined_varlen(
        *(x[:-1], dt[:-1], decay, b[:-1], c[:-1]),
        chunk_size=128,
        cu_seqlens=make_int_tensor(0, PROMPT_LENGTH),
        cu_chunk_seqlens=make_int_tensor(0, 128, PROMPT_LENGTH),
        last_chunk_indices=make_int_tensor(1),
        seq_idx=make_int_tensor(0, 0),
        out=out[:-1],
        D=skip,
        dt_bias=dt_bias,
        dt_softplus=True,
        state_dtype=torch.float32,
    )
    step, step_skip, step_bias = (part[:, None].expand(-1, head_dim) for part in (dt[-1], skip, dt_bias))
    selective_state_update(
        *(state, x[-1:], step[None], decay[:, None, None].expand(-1, head_dim, WIDTH), b[-1:], c[-1:]),
        D=step_skip,
        dt_bias=step_bias,
        dt_softplus=True,
        out=out[-1:],
    )
    assert not out[:, -heads_per_group:].any()

    state, steps = torch.zeros(heads, head_dim, WIDTH), softplus(dt + dt_bias)[..., None]
    tokens = zip(x.float(), steps, b.float(), c.float(), strict=True)
    expected = [
        advance_ssm_state(state, x, dt, decay[:, None, None], b, c, skip[:, None]) for x, dt, b, c in tokens
    ]
    return out, torch.stack(expected)


def run_mla_kernel(heads):
    """A padded head's query is zero; its value projection, outside this kernel, then discards the result."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    rank, page, splits, scale, lengths = 512, 64, 4, 192**-0.5, (PROMPT_LENGTH, 70)
    query, cache, out = (
        make_random_tensor(2, heads, rank + 64),
        make_random_tensor(6, page, 1, rank + 64),
        make_random_tensor(2, heads, rank),
    )
    query[:, -1] = 0
    decode_attention_fwd(
        *(query, cache, cache[..., :rank], out, torch.empty(2, heads)),
        *(
            make_int_tensor(*range(6)).view(2, 3),
            make_int_tensor(*lengths),
            torch.empty(2, heads, splits, rank + 1),
        ),
        *(splits, scale, page),
        k_scale=torch.tensor(1.0),
        v_scale=torch.tensor(1.0),
        is_mla=True,
    )
    requests = zip(query.float(), cache.float().view(2, 3 * page, -1), lengths, strict=True)
    return out, torch.stack(
        [
            compute_mla_attention(request_query, rows[:length], scale, rank)
            for request_query, rows, length in requests
        ]
    )


# The per-rank sizes of published models at TP 3, 5, 6 and 7, except those that also occur without padding.
SHAPES = {
    "delta": (run_delta_kernels, product((3, 6), (2, 3, 4))),
    "mamba": (run_mamba_kernels, product((3,), (8, 16, 32))),
    "latent": (run_mla_kernel, product((3, 6, 7, 10, 11, 13, 14, 19, 20, 22, 26, 43, 44))),
}


def main(names):
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for name, (run_kernel, shapes) in SHAPES.items():
        for shape in shapes if name in names or not names else ():
            out, expected = run_kernel(*shape)
            error = float((out - expected).abs().max() / expected.abs().max())
            print(f"{name} {shape}: {error:.4f}", flush=True)
            assert error < TOLERANCE


if __name__ == "__main__":
    main(sys.argv[1:])
