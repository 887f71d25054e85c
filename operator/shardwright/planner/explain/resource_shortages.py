"""Explains replicas that are missing because their pods exceed `NodeFilters.allocatable`.

That field holds each node's unrequested CPU, memory and other resources. A pod's shape (`PodShape`) is the
properties that determine its resource requests, such as its GPU count.
"""

from collections.abc import Collection
from dataclasses import replace

from shardwright.planner.search.fleet_snapshot import count_free_gpus
from shardwright.planner.search.problem import PlanningProblem
from shardwright.planner.search.solver import Solution, solve_problem
from shardwright.utils.units import format_bytes

_MAX_LISTED_NODES = 3
_MAX_SHORTAGES = 4
_BYTE_RESOURCE_PREFIXES = ("memory", "ephemeral-storage", "hugepages-")


def explain_resource_shortages(problem: PlanningProblem, solution: Solution) -> list[str]:
    """Return a sentence for each resource that is short on nodes with free GPUs.

    The result is empty unless more replicas would be placed if pods requested nothing but GPUs.
    """
    fleet = problem.fleet
    if not fleet.filters.get_pod_requests:
        return []
    unconstrained_fleet = replace(fleet, filters=replace(fleet.filters, get_pod_requests=None))
    unconstrained = solve_problem(replace(problem, fleet=unconstrained_fleet))
    if unconstrained.missing_replica_count >= solution.missing_replica_count:
        return []
    shapes = {
        shape for placement in unconstrained.placements for shape in placement.get_pod_shapes().values()
    }
    remaining = fleet.subtract_placements(solution.placements)
    # (resource, requested amount) -> node name -> available amount
    shortages: dict[tuple[str, float], dict[str, float]] = {}
    for shape in sorted(shapes, key=lambda shape: (shape.gpu_count, shape)):
        explained_names = {name for available in shortages.values() for name in available}
        for node in remaining.filter_for_role(shape.role).nodes:
            has_gpus = count_free_gpus(node) and any(gpu.spec.product in shape.products for gpu in node.gpus)
            resource = remaining.find_insufficient_resource(node.name, shape) if has_gpus else None
            if resource and node.name not in explained_names:
                available = shortages.setdefault((resource, fleet.get_pod_requests(shape)[resource]), {})
                available[node.name] = max(0, remaining.filters.allocatable[node.name].get(resource, 0))
    sentences = []
    for (resource, requested), available in sorted(shortages.items(), key=lambda item: item[0]):
        hint = fleet.filters.resource_hints.get(resource)
        sentences.append(
            f"On {describe_nodes(available)}, a pod requests {_format_amount(resource, requested)} of "
            f"{resource}, but {'at most ' if len(available) > 1 else ''}"
            f"{_format_amount(resource, max(available.values()))} is available{f'; {hint}' if hint else ''}."
        )
    return sentences[:_MAX_SHORTAGES]


def describe_nodes(names: Collection[str]) -> str:
    """Return text such as `node a` or `nodes a, b, c and 2 more`."""
    listed = ", ".join(sorted(names)[:_MAX_LISTED_NODES])
    suffix = f" and {len(names) - _MAX_LISTED_NODES:,} more" if len(names) > _MAX_LISTED_NODES else ""
    return f"node{'s' if len(names) > 1 else ''} {listed}{suffix}"


def _format_amount(resource: str, amount: float) -> str:
    return format_bytes(int(amount)) if resource.startswith(_BYTE_RESOURCE_PREFIXES) else f"{amount:g}"
