"""The model runner's input preparation: the tokens, positions and KV cache slots of each step."""

import torch

from tests.engine.operators import iter_requests, replace_operators


def get_length(span):
    return span.stop - span.start


def make_range(first, span):
    """Return consecutive integers from `first`, one for each token of `span`."""
    return int(first) + torch.arange(get_length(span))


def gather_block_table_cpu(block_table, output, states, block_counts, padded_rows):
    for row, state in enumerate(states.tolist()):
        used = slice(int(block_counts[state]))
        output[row, used] = block_table[state, used]
    output[len(states) : padded_rows] = 0


def compute_slot_mapping_cpu(block_table, slots, states, starts, positions, block_size, enabled, no_slot):
    slots[:] = no_slot
    if not enabled:
        return
    for _, state, span in iter_requests(states, starts):
        blocks = block_table[state, positions[span] // block_size].long()
        slots[span] = blocks * block_size + positions[span] % block_size


def compute_encoder_slot_mapping(starts, positions, block_table, slots, block_size):
    rows = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(block_table, slots, rows, starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(input_ids, next_tokens, states, starts, all_tokens, prompt_lengths, computed):
    next_tokens = next_tokens.view(-1, next_tokens.shape[-1])
    for _, state, span in iter_requests(states, starts):
        remainder = all_tokens[state, int(computed[state]) : int(prompt_lengths[state])]
        if len(remainder):
            input_ids[span] = remainder[: get_length(span)]
            lookahead = remainder[get_length(span) :][: len(next_tokens)]
            next_tokens[:, state] = 0
            next_tokens[: len(lookahead), state] = lookahead


def get_prompt_logprobs_token_ids_cpu(token_count, starts, states, computed, all_tokens):
    targets = torch.zeros(token_count, dtype=torch.long)
    for _, state, span in iter_requests(states, starts):
        targets[span] = all_tokens[
            state, make_range(computed[state] + 1, span).clamp(max=all_tokens.shape[1] - 1)
        ]
    return targets


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, sequence_lengths):
    sequence_lengths[len(states) :] = 0
    for row, state, span in iter_requests(states, starts):
        positions[span] = make_range(computed[state], span)
        sequence_lengths[row] = computed[state] + get_length(span)


def prepare_mrope_positions_cpu(
    positions, prompt_positions, shifts, states, starts, prompt_lengths, computed
):
    axes = len(positions)
    for _, state, span in iter_requests(states, starts):
        tokens = make_range(computed[state], span)
        if computed[state] < prompt_lengths[state]:
            positions[:, span] = prompt_positions[axes * state : axes * (state + 1), tokens]
        else:
            positions[:, span] = tokens + shifts[state]


def combine_sampled_and_draft_tokens_cpu(
    input_ids,
    states,
    last_sampled,
    starts,
    sequence_lengths,
    prompt_lengths,
    drafts,
    logit_starts,
    total,
    new_token_count,
):
    scored_tokens = torch.empty(total, dtype=torch.long)
    for (row, state, span), (_, _, logits) in zip(
        iter_requests(states, starts), iter_requests(states, logit_starts), strict=True
    ):
        first = span.stop - get_length(logits)
        scored_tokens[logits] = make_range(first, logits)
        generated = int(sequence_lengths[row] - prompt_lengths[state])
        if generated <= 0:
            continue
        if new_token_count and generated >= get_length(logits):
            input_ids[first] = last_sampled.flatten()[state]
        if draft_count := get_length(logits) - new_token_count:
            input_ids[first + new_token_count : span.stop] = drafts[state, :draft_count]
    return scored_tokens


def post_update_cpu(
    states, computed, last_sampled, counts, sampled, sampled_counts, rejected, starts, all_tokens, lengths
):
    for row, state in enumerate(states.tolist()):
        if state < 0:
            continue
        for token in sampled[row, : int(sampled_counts[row])].tolist():
            last_sampled[state] = token
            all_tokens[state, int(lengths[state])] = token
            lengths[state] += 1
            if counts is not None:
                counts[state, token] += 1
        if starts is not None:
            computed[state] += starts[row + 1] - starts[row]
        computed[state] -= rejected[row]


def install():
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_encoder_slot_mapping
    replace_operators(
        gather_block_table_cpu,
        compute_slot_mapping_cpu,
        prepare_prefill_inputs_cpu,
        get_prompt_logprobs_token_ids_cpu,
        prepare_pos_seq_lens_cpu,
        prepare_mrope_positions_cpu,
        combine_sampled_and_draft_tokens_cpu,
        post_update_cpu,
    )
