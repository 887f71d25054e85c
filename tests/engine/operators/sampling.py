"""Token sampling and logit bias."""

import torch

from tests.engine.operators import replace_operators


def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, divide, is_drafting, use_fp64):
    def sample_token(scores, state, position):
        temperature = float(temperatures[state])
        if temperature == 0:
            return scores.argmax()
        generator = torch.Generator().manual_seed((int(seeds[state]) * 1_000_003 + position) % 2**63)
        probabilities = (scores.double() / (temperature if divide else 1)).softmax(-1)
        return torch.multinomial(probabilities, 1, generator=generator)[0]

    return torch.stack(
        [sample_token(*row) for row in zip(logits, states.tolist(), positions.tolist(), strict=False)]
    )


def apply_logit_bias_cpu(
    logits, states, positions, allowed_counts, allowed, bias_counts, biased, biases, min_lengths, stop_counts,
    restore_when_all_masked, stops, check_all_masked,
):  # fmt: skip
    for scores, state, position in zip(logits, states.tolist(), positions.tolist(), strict=False):
        if allowed_counts[state]:
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed[state, : int(allowed_counts[state])].long()] = False
            scores[banned] = -torch.inf
        used = slice(int(bias_counts[state]))
        scores.index_add_(0, biased[state, used].long(), biases[state, used].to(scores.dtype))
        if position + 1 < min_lengths[state]:
            scores[stops[state, : int(stop_counts[state])].long()] = -torch.inf


def install():
    replace_operators(gumbel_sample_cpu, apply_logit_bias_cpu)
