"""The multiple-choice knapsack, on synthetic packings whose score is (replica count, throughput)."""

from itertools import combinations_with_replacement, product
from math import inf
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.planner.search.knapsack import (
    EMPTY_PACKING,
    KnapsackClass,
    NodePacking,
    ResourceBudget,
    solve_knapsack,
)


class Totals(NamedTuple):
    replica_count: int
    throughput: int
    gpu_count: int

    def is_within(self, budget):
        return self.replica_count <= (budget.replica_count or inf) and self.gpu_count <= (
            budget.gpu_count or inf
        )


def build_packing(replica_count, gpu_count, throughput):
    return NodePacking(replica_count, gpu_count, (replica_count, throughput), ("replica",) * replica_count)


def sum_packings(packings_by_class):
    packings = [packing for packings in packings_by_class for packing in packings if packing.items]
    return Totals(
        sum(packing.replica_count for packing in packings),
        sum(packing.score[1] for packing in packings),
        sum(packing.gpu_count for packing in packings),
    )


def solve_and_sum(classes, budget):
    solution = solve_knapsack(classes, budget)
    assert all(
        len(packings) <= node_count for packings, (_, node_count) in zip(solution, classes, strict=True)
    )
    return sum_packings(solution)


PACKINGS = st.builds(
    lambda replica_count, extra_gpus, throughput: build_packing(
        replica_count, replica_count + extra_gpus, throughput
    ),
    st.integers(1, 3),
    st.integers(0, 5),
    st.integers(1, 1000),
)


def draw_classes(max_node_count):
    one_class = st.builds(
        KnapsackClass, st.lists(PACKINGS, min_size=1, max_size=3), st.integers(1, max_node_count)
    )
    return st.lists(one_class, min_size=1, max_size=3)


@settings(max_examples=150)
@given(draw_classes(3), st.none() | st.integers(1, 12), st.none() | st.integers(1, 16))
def test_solve_knapsack_small_instance_matches_brute_force(classes, max_replicas, max_gpus):
    budget = ResourceBudget(max_replicas, max_gpus)
    choices = (
        combinations_with_replacement([EMPTY_PACKING, *packings], count) for packings, count in classes
    )
    expected = max(totals for totals in map(sum_packings, product(*choices)) if totals.is_within(budget))
    actual = solve_and_sum(classes, budget)
    assert actual.is_within(budget)
    assert (actual.replica_count, actual.throughput) == (expected.replica_count, expected.throughput)


@given(draw_classes(500), st.none() | st.integers(1, 2000), st.none() | st.integers(1, 5000))
def test_solve_knapsack_large_instance_respects_budget(classes, max_replicas, max_gpus):
    budget = ResourceBudget(max_replicas, max_gpus)
    assert solve_and_sum(classes, budget).is_within(budget)


@pytest.mark.parametrize(("max_gpus", "large_replica_count"), [(1000, 0), (2500, 500), (4000, 1000)])
def test_solve_knapsack_spends_remaining_gpus_on_larger_replicas(max_gpus, large_replica_count):
    classes = [KnapsackClass([build_packing(1, 1, 100), build_packing(1, 4, 300)], 5000)]
    expected = Totals(1000, 1000 * 100 + 200 * large_replica_count, max_gpus)
    assert solve_and_sum(classes, ResourceBudget(1000, max_gpus)) == expected


def test_solve_knapsack_maximizes_replica_count_when_gpus_are_short():
    classes = [KnapsackClass([build_packing(1, 2, 100), build_packing(1, 4, 300)], 5000)]
    totals = solve_and_sum(classes, ResourceBudget(1000, 301))
    assert (totals.replica_count, totals.gpu_count) == (150, 300)
