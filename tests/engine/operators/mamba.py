"""Mamba2's three C++ kernels, implemented as a token-by-token recurrence."""

from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus

from tests.engine.operators import replace_operators


def advance_ssm_state(state, x, dt, decay, b, c, skip):
    """Process one token, updating `state` [heads, head_dim, state] in place. `b`, `c` are per group."""
    heads_per_group = len(x) // len(b)
    b, c = (part.repeat_interleave(heads_per_group, 0)[:, None] for part in (b, c))
    state.mul_(torch.exp(dt[..., None] * decay)).add_((dt * x)[..., None] * b)
    return (state * c).sum(-1) + skip * x


def mamba_chunk_scan_fwd_cpu(
    out, states, x, dt, decay, b, c, skip, z, starts, chunk_states=None, _chunk_starts=None
):
    assert z is None and chunk_states is None, "not implemented by the reference kernel"
    for state, span in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(*span):
            out[t] = advance_ssm_state(
                state, x[t], dt[t, :, None], decay[:, None, None], b[t], c[t], skip[:, None]
            )


def selective_state_update_cpu(
    states, x, dt, decay, b, c, skip, z, dt_bias, soft, sources, targets, _null, out, accepted, _starts
):
    assert z is None and soft and accepted is None, "not implemented by the reference kernel"
    targets = sources if targets is None else targets
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state = states[source].float().clone()
        out[t] = advance_ssm_state(state, x[t], softplus(dt[t] + dt_bias), decay, b[t], c[t], skip)
        states[target] = state


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, _starts, _pad_slot):
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return silu(out) if activation else out


def install():
    replace_operators(mamba_chunk_scan_fwd_cpu, selective_state_update_cpu, causal_conv1d_update_cpu_vec)
