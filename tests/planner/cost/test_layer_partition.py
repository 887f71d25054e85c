"""The min-max partition algorithm, against exhaustive search."""

from itertools import accumulate, combinations, combinations_with_replacement

from hypothesis import given
from hypothesis import strategies as st

from shardwright.planner.cost.layer_partition import (
    get_max_stage_cost,
    may_partition_within,
    minimize_max_stage_cost,
)


@given(
    layers=st.lists(st.integers(5, 30), min_size=8, max_size=16),
    stages=st.lists(st.tuples(st.integers(2, 5), st.integers(0, 40)), min_size=1, max_size=4),
)
def test_minimize_max_stage_cost_matches_brute_force(layers, stages):
    prefix_sums = list(accumulate(layers, initial=0))
    costs = [
        lambda start, end, cost_factor=cost_factor, fixed=fixed: (
            fixed + cost_factor * (prefix_sums[end] - prefix_sums[start])
        )
        for cost_factor, fixed in stages
    ]
    all_partitions = [
        (0, *cuts, len(layers)) for cuts in combinations(range(1, len(layers)), len(stages) - 1)
    ]

    result = minimize_max_stage_cost(costs, all_partitions[0], range(len(layers)))

    assert result in all_partitions
    best = min(get_max_stage_cost(costs, boundaries) for boundaries in all_partitions)
    max_layer_cost = max(cost(start, start + 1) for cost in costs for start in range(len(layers)))
    assert best <= get_max_stage_cost(costs, result) <= max(best, max_layer_cost)


@given(
    layers=st.lists(st.integers(5, 30), min_size=1, max_size=10),
    capacities=st.lists(st.integers(1, 90), min_size=1, max_size=4),
)
def test_may_partition_within_matches_brute_force(layers, capacities):
    prefix_sums, layer_count = list(accumulate(layers, initial=0)), len(layers)
    costs = [
        lambda start, end, capacity=capacity: (prefix_sums[end] - prefix_sums[start]) / capacity
        for capacity in capacities
    ]
    cuts = combinations_with_replacement(range(layer_count + 1), len(capacities) - 1)

    assert may_partition_within(costs, layer_count, 1) == any(
        get_max_stage_cost(costs, (0, *cut, layer_count)) <= 1 for cut in cuts
    )


def test_minimize_max_stage_cost_keeps_required_layer_on_each_stage():
    costs = [lambda start, end: end - start] * 3
    assert minimize_max_stage_cost(costs, (0, 1, 2, 12), range(12)) == (0, 4, 8, 12)
    assert minimize_max_stage_cost(costs, (0, 1, 2, 12), [0, 1, 5]) == (0, 1, 5, 12)
