"""A multiple-choice knapsack: one packing per node, for the best score within a replica and GPU budget.

Small instances are solved exactly by dynamic programming. In a large one, a greedy pass over each class's
convex hull assigns all but the last few nodes, so the time depends on the class count, not the node count.

A packing is a set of replicas that fit on one node together. A class is a set of interchangeable nodes. The
exact pass is the dynamic programming. A GPU price is the Lagrange multiplier of the GPU limit.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from operator import add, attrgetter, le, sub
from typing import Any, NamedTuple

from shardwright.planner.search.scoring import ScoreVector, add_scores

_MIN_EXACT_BUDGET = 16  # at least this many replicas, or GPUs, are left to the exact pass
# The GPU prices that are tried on each score element: 2**-10 to 2**50, in 256 steps per doubling.
_MIN_PRICE_EXPONENT, _PRICE_DOUBLINGS, _PRICES_PER_DOUBLING = -10, 60, 256
_PRICES_PER_ELEMENT = _PRICE_DOUBLINGS * _PRICES_PER_DOUBLING


@dataclass(slots=True, eq=False)
class NodePacking:
    """A set of replicas that fit on one node together. A cost that has no limit may be left at 0."""

    replica_count: int = 0
    gpu_count: int = 0
    score: ScoreVector = ()
    items: tuple[Any, ...] = ()  # one per replica
    resource_usage: tuple[float, ...] = ()  # of each resource that can run out on the node

    def merge_with(self, other: NodePacking) -> NodePacking:
        if not other.items:
            return self
        return NodePacking(
            self.replica_count + other.replica_count,
            self.gpu_count + other.gpu_count,
            tuple(map(add, self.score, other.score, strict=True)),
            self.items + other.items,
            self.resource_usage and tuple(map(add, self.resource_usage, other.resource_usage, strict=True)),
        )


EMPTY_PACKING = NodePacking()


class KnapsackClass(NamedTuple):
    """`node_count` interchangeable nodes, each of which takes at most one of `packings`."""

    packings: Sequence[NodePacking]
    node_count: int


class ResourceBudget(NamedTuple):
    """Upper bounds on replicas and GPUs. None is unlimited."""

    replica_count: int | None = None
    gpu_count: int | None = None

    @property
    def is_exhausted(self) -> bool:
        return any(limit is not None and limit <= 0 for limit in self)

    def allows_packing(self, packing: NodePacking) -> bool:
        return (self.replica_count is None or packing.replica_count <= self.replica_count) and (
            self.gpu_count is None or packing.gpu_count <= self.gpu_count
        )


type _Assignment = list[dict[NodePacking, int]]  # for each class, the number of nodes with each packing
type _GetCost = Callable[[NodePacking], int]
type _GetValue = Callable[[NodePacking], tuple[float, ...]]
# A linked list of (the class's node counts, the old packing, the new packing, the earlier changes).
type _Changes = tuple[dict[NodePacking, int], NodePacking, NodePacking, _Changes] | None
# (added replicas, added GPUs) -> the best score gain, and the changes that achieve it.
type _States = dict[tuple[int, int], tuple[ScoreVector, _Changes]]

_get_replica_count: _GetCost = attrgetter("replica_count")
_get_gpu_count: _GetCost = attrgetter("gpu_count")
_get_score: _GetValue = attrgetter("score")


def get_pareto_frontier(packings: Iterable[NodePacking]) -> list[NodePacking]:
    """Omit each packing for which another has as many replicas, no higher cost and no lower score."""
    ordered = sorted(packings, key=attrgetter("resource_usage"))
    ordered.sort(key=_get_score, reverse=True)
    ordered.sort(key=attrgetter("replica_count", "gpu_count"))
    frontiers: dict[int, list[NodePacking]] = {}
    for packing in ordered:
        frontier = frontiers.setdefault(packing.replica_count, [])
        for other in reversed(frontier):
            if other.score >= packing.score and all(
                map(le, other.resource_usage, packing.resource_usage, strict=False)
            ):
                break
        else:
            frontier.append(packing)
    return [packing for frontier in frontiers.values() for packing in frontier]


def solve_knapsack(classes: Sequence[KnapsackClass], budget: ResourceBudget) -> list[list[NodePacking]]:
    """Return, for each of `classes`, the packing of each node that gets one, highest score first."""
    max_replicas, max_gpus = budget
    costs = (max(item.replica_count, item.gpu_count) for packings, _ in classes for item in packings)
    exact_budget = max(_MIN_EXACT_BUDGET, 2 * max(costs, default=0))
    if max_replicas is not None:
        assignment = _assign_greedily(classes, _get_replica_count, max_replicas - exact_budget)
    elif max_gpus is not None:
        assignment = _assign_greedily(classes, _get_gpu_count, max_gpus - exact_budget)
    else:
        assignment = _assign_greedily(classes, lambda packing: int(bool(packing.items)), None)
    # With two limits, the GPU limit is relaxed first: it often does not bind, and one dimension is cheaper.
    _improve_exactly(classes, assignment, budget if max_replicas is None else ResourceBudget(max_replicas))
    if max_replicas is not None and max_gpus is not None and _sum_cost(assignment, _get_gpu_count) > max_gpus:
        assignment = _assign_with_gpu_price(classes, max_replicas, max_gpus, exact_budget)
        _improve_exactly(classes, assignment, budget)
    return [
        sorted(
            (packing for packing, count in node_counts.items() if packing.items for _ in range(count)),
            key=_get_score,
            reverse=True,
        )
        for node_counts in assignment
    ]


def _assign_greedily(
    classes: Sequence[KnapsackClass],
    get_cost: _GetCost,
    budget: int | None,
    get_value: _GetValue = _get_score,
) -> _Assignment:
    """Move nodes along each class's convex hull, steepest segment first, until `budget` is spent."""
    assignment: _Assignment = [{EMPTY_PACKING: node_count} for _, node_count in classes]
    if budget is not None and budget <= 0:
        return assignment
    segments = [
        (end.slope, node_counts, start.packing, end.packing)
        for (packings, _), node_counts in zip(classes, assignment, strict=True)
        for start, end in pairwise(_build_upper_hull(packings, get_cost, get_value))
    ]
    for _, node_counts, old, new in sorted(segments, key=lambda segment: segment[0], reverse=True):
        added_cost = get_cost(new) - get_cost(old)
        node_counts[new] = node_counts[old] if budget is None else min(node_counts[old], budget // added_cost)
        node_counts[old] -= node_counts[new]
        if node_counts[old]:
            break
        budget = None if budget is None else budget - node_counts[new] * added_cost
    return assignment


class _HullVertex(NamedTuple):
    packing: NodePacking
    value: tuple[float, ...]
    slope: tuple[float, ...]  # value per cost, from the previous vertex


def _build_upper_hull(
    packings: Iterable[NodePacking], get_cost: _GetCost, get_value: _GetValue
) -> list[_HullVertex]:
    hull = [_HullVertex(EMPTY_PACKING, (), (inf,))]
    for packing in sorted(sorted(packings, key=get_value, reverse=True), key=get_cost):
        if (value := get_value(packing)) <= hull[-1].value:
            continue
        while True:
            added_cost = get_cost(packing) - get_cost(hull[-1].packing)
            slope = tuple(gain / added_cost for gain in _subtract_scores(value, hull[-1].value))
            if slope < hull[-1].slope:
                break
            hull.pop()
        hull.append(_HullVertex(packing, value, slope))
    return hull


def _assign_with_gpu_price(
    classes: Sequence[KnapsackClass], max_replicas: int, max_gpus: int, exact_budget: int
) -> _Assignment:
    """Apply a Lagrangian relaxation to the GPU limit.

    Bisects for the lowest GPU price at which the greedy assignment is within budget, and interpolates between
    that assignment and the one at the next lower price. Prices rise through the least significant score
    element first.
    """
    greedy_replicas = max(0, max_replicas - exact_budget)
    greedy_gpus = max_gpus * greedy_replicas // max_replicas
    element_count = max(len(packing.score) for packings, _ in classes for packing in packings)

    def assign_at_price(price_index: int) -> _Assignment:
        significance, step = divmod(price_index, _PRICES_PER_ELEMENT)
        exponent, fraction = divmod(step, _PRICES_PER_DOUBLING)
        price = (1 + fraction / _PRICES_PER_DOUBLING) * 2.0 ** (_MIN_PRICE_EXPONENT + exponent)

        def get_priced_value(packing: NodePacking) -> tuple[float, ...]:
            value: list[float] = [packing.replica_count, *packing.score]  # so that no price drops a replica
            value[-1 - significance] -= price * packing.gpu_count
            return tuple(value)

        return _assign_greedily(classes, _get_replica_count, greedy_replicas, get_priced_value)

    def count_gpus(price_index: int) -> int:
        return _sum_cost(assign_at_price(price_index), _get_gpu_count)

    price_indices = range(element_count * _PRICES_PER_ELEMENT)
    price_index = bisect_left(price_indices, True, key=lambda index: count_gpus(index) <= greedy_gpus)
    if price_index == len(price_indices):  # even the smallest replicas exceed the GPU budget
        gpu_budget = min(max_gpus - exact_budget, count_gpus(price_index - 1))
        return _assign_greedily(classes, _get_gpu_count, gpu_budget)
    under_budget, over_budget = assign_at_price(price_index), assign_at_price(max(0, price_index - 1))
    used_gpus = _sum_cost(under_budget, _get_gpu_count)
    slack, gap = greedy_gpus - used_gpus, _sum_cost(over_budget, _get_gpu_count) - used_gpus
    if gap <= slack:
        return under_budget
    interpolated: _Assignment = [
        {
            item: (under.get(item, 0) * (gap - slack) + over.get(item, 0) * slack) // gap
            for item in under | over
        }
        for under, over in zip(under_budget, over_budget, strict=True)
    ]
    for (_, node_count), node_counts in zip(classes, interpolated, strict=True):
        node_counts[EMPTY_PACKING] += node_count - sum(node_counts.values())
    return interpolated


def _improve_exactly(
    classes: Sequence[KnapsackClass], assignment: _Assignment, budget: ResourceBudget
) -> None:
    """Spend the rest of `budget` optimally by changing the packings of single nodes in `assignment`."""
    max_replicas, max_gpus = budget
    remaining_replicas = (
        inf if max_replicas is None else max_replicas - _sum_cost(assignment, _get_replica_count)
    )
    remaining_gpus = inf if max_gpus is None else max_gpus - _sum_cost(assignment, _get_gpu_count)
    states: _States = {(0, 0): ((), None)}
    for (packings, _), node_counts in zip(classes, assignment, strict=True):
        for old, node_count in node_counts.items():
            upgrades = [
                (
                    new.replica_count - old.replica_count,
                    0 if max_gpus is None else new.gpu_count - old.gpu_count,
                    _subtract_scores(new.score, old.score),
                    new,
                )
                for new in packings
                if new.score > old.score
            ]
            # Each further node can extend only the states that the previous node improved.
            improved = states = _remove_dominated_states(states)
            for _ in range(node_count):
                previous, improved = list(improved.items()), {}
                for (replica_count, gpu_count), (score, changes) in previous:
                    for added_replicas, added_gpus, gain, new in upgrades:
                        key = replica_count + added_replicas, gpu_count + added_gpus
                        if key[0] > remaining_replicas or key[1] > remaining_gpus:
                            continue
                        new_score = add_scores(score, gain)
                        if key not in states or states[key][0] < new_score:
                            states[key] = improved[key] = new_score, (node_counts, old, new, changes)
                if not improved:
                    break
    _, changes = max(states.values(), key=lambda state: state[0])
    while changes:
        node_counts, old, new, changes = changes
        node_counts[old] -= 1
        node_counts[new] = node_counts.get(new, 0) + 1


def _remove_dominated_states(states: _States) -> _States:
    """Omit each state for which another has as many replicas, fewer GPUs and no lower score."""
    frontier: _States = {}
    best_scores: dict[int, ScoreVector] = {}
    for (replica_count, gpu_count), state in sorted(states.items(), key=lambda item: item[0]):
        if replica_count not in best_scores or state[0] > best_scores[replica_count]:
            frontier[replica_count, gpu_count], best_scores[replica_count] = state, state[0]
    return frontier


def _subtract_scores[T: (int, float)](first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(map(sub, first, second, strict=True)) if second else first


def _sum_cost(assignment: _Assignment, get_cost: _GetCost) -> int:
    return sum(get_cost(packing) * count for counts in assignment for packing, count in counts.items())
