"""Checks that a patch gives the logprobs of an unpadded single rank, and that an injected fault does not."""

import math
from functools import partial

from shardwright.translator.patch import Patch, Remedy
from tests.engine import runner

TOLERANCE = 1e-4
MIN_FAULT_DIFFERENCE = 1e-2


def make_remedy(name, before=None, after=None):
    return Remedy(name=name, kind="plugin", summary=name, before=before or {}, after=after or {})


def make_patch(architecture, tp_size, *remedies):
    return Patch(architecture=architecture, tensor=tp_size, remedies=remedies)


def get_max_difference(expected, actual):
    """Return the largest absolute difference between logprobs, over the tokens that both list.

    With a large vocabulary the least likely listed tokens may differ. Returns infinity if fewer than 90% of a
    position's tokens are shared, or if a logprob is NaN.
    """
    differences = []
    for expected_row, actual_row in zip(expected, actual, strict=True):
        shared_tokens = expected_row.keys() & actual_row.keys()
        if len(shared_tokens) < 0.9 * len(expected_row):
            return math.inf
        differences += [abs(expected_row[token] - actual_row[token]) for token in shared_tokens]
    return math.inf if any(map(math.isnan, differences)) else max(differences)


def misplace_columns(remedy_name):
    """Fault injection that shifts the columns of a remedy's output projections, like a wrong index map."""
    from shardwright.plugin.weights import transform

    pad_weight = transform.WeightPadder.pad_weight

    def pad_and_shift(self, tensor_name, tensor):
        padded = pad_weight(self, tensor_name, tensor)
        layer, local_name = self.resolved_patch.split_layer_prefix(tensor_name)
        for remedy, change in self.resolved_patch.changes:
            if remedy.name == remedy_name and layer is not None and change.covers_layer(layer):
                column_rules = tuple(rule for rule in change.rules if getattr(rule, "columns", None))
                padded_shape = transform.apply_rules(
                    type(change)(rules=column_rules), local_name, tensor
                ).shape
                for dim, (size, padded_size) in enumerate(zip(tensor.shape, padded_shape, strict=True)):
                    if size != padded_size:
                        return padded.roll(padded_size - size, dim)
        return padded

    transform.WeightPadder.pad_weight = pad_and_shift


def misplace_vocabulary():
    """Fault injection that loads each rank's rows of the embedding tables shifted by one row."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    load = VocabParallelEmbedding.weight_loader
    VocabParallelEmbedding.weight_loader = lambda self, target, rows: load(self, target, rows.roll(1, 0))


def get_padding_fault(name):
    return misplace_vocabulary if name == "pad-vocabulary" else partial(misplace_columns, name)


def assert_logprobs_match(
    engines, directory, patch, faults=None, inspect=runner.compute_logprobs, **vllm_args
):
    """Assert that `patch` reproduces the logprobs of one rank, and return the largest difference.

    Each of `faults` must break the match. The default is one fault for each padding remedy.
    """
    single_rank_args = {name: value for name, value in vllm_args.items() if name != "enable_expert_parallel"}
    expected = engines.run_engine(directory, inspect, **single_rank_args)[0]

    def measure_difference(inject_fault=None):
        return get_max_difference(
            expected,
            engines.run_engine(directory, inspect, patch.tensor, patch, inject_fault, **vllm_args)[0],
        )

    difference = measure_difference()
    assert difference < TOLERANCE
    if faults is None:
        names = dict.fromkeys(remedy.name for remedy in patch.remedies if remedy.name.startswith("pad-"))
        faults = [get_padding_fault(name) for name in names]
    for fault in faults:
        assert measure_difference(fault) > MIN_FAULT_DIFFERENCE, f"{fault} did not change the logprobs"
    return difference
