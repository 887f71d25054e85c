"""Unquantized routed experts."""

import torch
from torch.nn import functional

from tests.engine.operators import replace_operators


def make_gated_activation(activation):
    def apply_gate(projected):
        gate, up = projected.chunk(2, dim=-1)
        return activation(gate) * up

    return apply_gate


def apply_clamped_swiglu(projected):
    """gpt-oss interleaves its gate and up rows."""
    gate, up = projected[:, ::2].clamp(max=7), projected[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


ACTIVATIONS = {
    "silu": make_gated_activation(functional.silu),
    "gelu": make_gated_activation(functional.gelu),
    "gelu_tanh": make_gated_activation(lambda gate: functional.gelu(gate, approximate="tanh")),
    "swigluoai": apply_clamped_swiglu,
    "relu2_no_mul": lambda projected: projected.relu().square(),
}


def cpu_prepack_moe_weight(weight, isa):
    return weight


def cpu_fused_moe(
    out, states, up, down, up_bias, down_bias, weights, topk_ids, act, isa, skip_weighted=False
):
    total = torch.zeros_like(out)
    for expert in range(len(up)):
        tokens, choice = torch.where(topk_ids == expert)
        if not len(tokens):
            continue
        projected = functional.linear(
            states[tokens], up[expert], None if up_bias is None else up_bias[expert]
        )
        result = functional.linear(
            ACTIVATIONS[act](projected), down[expert], None if down_bias is None else down_bias[expert]
        )
        total[tokens] += result if skip_weighted else result * weights[tokens, choice, None].to(result.dtype)
    out[:] = total


def install():
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    replace_operators(cpu_prepack_moe_weight, cpu_fused_moe)
    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, **call):
        """Map global expert ids to local ones, which vLLM's CPU path omits under expert parallelism."""
        if call["expert_map"] is not None:
            call["topk_ids"] = call["expert_map"][call["topk_ids"].long()]
        return apply(self, **call)

    CPUUnquantizedExperts.apply = apply_local_experts
