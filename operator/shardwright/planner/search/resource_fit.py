"""Groups nodes by the pods that fit in their host memory and `NodeFilters.allocatable`.

A replica has one pod on each of its nodes: the leader serves the API, and the others are followers.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from math import inf

from shardwright.fleet.types import Node
from shardwright.planner.cost.memory import estimate_host_memory_bytes
from shardwright.planner.schema.node_filters import PodShape
from shardwright.planner.search.evaluator import CandidateEvaluator
from shardwright.planner.search.fleet_snapshot import FleetSnapshot, find_insufficient_resource
from shardwright.planner.search.node_classes import NodeClass
from shardwright.planner.search.single_node import NodeCapacity, SingleNodeOptions
from shardwright.utils.units import GIB

_HOST_MEMORY = "host memory"  # `Node.host_memory_bytes`; not a valid Kubernetes resource name

type _Limits = tuple[tuple[str, float], ...]  # (resource, available amount)


def group_nodes_by_capacity(
    fleet: FleetSnapshot, nodes: Sequence[Node], options: SingleNodeOptions, max_node_count: int
) -> list[tuple[NodeCapacity, list[Node]]]:
    """Group up to `max_node_count` of a `NodeGroup`'s `nodes` by the resources that can run out on them.

    The least constrained nodes are selected. Up to as many preferred nodes are added before them, since the
    knapsack solver breaks ties by order. A node that fits none of `options` is omitted.
    """
    first_nodes = list(nodes[:max_node_count])
    if not fleet.filters.get_pod_requests and all(node.host_memory_bytes is None for node in first_nodes):
        return [(NodeCapacity(), first_nodes)]
    pod_requests = [
        {_HOST_MEMORY: shape.host_memory_bytes, **fleet.get_pod_requests(shape)}
        for shape in options.pod_shapes
    ]
    peak_usage: dict[str, float] = {}  # an upper bound, for any set of replicas on one node
    for shape, requests in zip(options.pod_shapes, pod_requests, strict=True):
        for resource, amount in requests.items():
            usage = amount * options.node_class.usable_gpu_count / shape.gpu_count
            peak_usage[resource] = max(usage, peak_usage.get(resource, 0))
    preferred_count = bisect_left(
        nodes, True, key=lambda node: node.name not in fleet.filters.preferred_nodes
    )
    return [
        group
        for subset in (nodes[:preferred_count], nodes[preferred_count:])
        for group in _select_least_constrained(fleet, subset, pod_requests, peak_usage, max_node_count)
    ]


def group_nodes_by_max_ranks(
    fleet: FleetSnapshot, evaluator: CandidateEvaluator, node_class: NodeClass, nodes: Sequence[Node]
) -> dict[int, list[Node]]:
    """Group `nodes` by an upper bound on the ranks in one pod of a multi-node replica, omitting 0 ranks."""
    groups: dict[int, list[Node]] = {}
    for rank_count in range(node_class.usable_gpu_count, 0, -1):
        if not nodes:
            break
        leader_bytes = estimate_host_memory_bytes(evaluator.inputs, rank_count, is_leader=True)
        follower_bytes = estimate_host_memory_bytes(evaluator.inputs, rank_count, is_leader=False)
        fitting = [node for node in nodes if (node.host_memory_bytes or inf) >= leader_bytes]
        if fleet.filters.get_pod_requests:
            role, insufficient = evaluator.context.role, fitting
            for spec in node_class.multi_node_groups.gpu_specs:
                weight_bytes = evaluator.get_min_weight_bytes(spec)
                shape = PodShape(role, spec.vendor, (spec.product,), rank_count, follower_bytes, weight_bytes)
                insufficient = _select_insufficient(fleet, insufficient, fleet.get_pod_requests(shape))
            fitting = _exclude_nodes(fitting, insufficient)
        if fitting:
            groups[rank_count] = fitting
        nodes = _exclude_nodes(nodes, fitting)
    return groups


def _select_insufficient(
    fleet: FleetSnapshot, nodes: Sequence[Node], requests: Mapping[str, float]
) -> list[Node]:
    """Return the nodes that have less than `requests` of some resource."""
    allocatable = fleet.filters.allocatable
    return [node for node in nodes if find_insufficient_resource(requests, allocatable.get(node.name))]


def _exclude_nodes(nodes: Sequence[Node], subset: Sequence[Node]) -> list[Node]:
    if len(subset) == len(nodes):
        return []
    names = {node.name for node in subset}
    return [node for node in nodes if node.name not in names]


def _select_least_constrained(
    fleet: FleetSnapshot,
    nodes: Sequence[Node],
    pod_requests: Sequence[Mapping[str, float]],
    peak_usage: Mapping[str, float],
    max_node_count: int,
) -> Iterator[tuple[NodeCapacity, list[Node]]]:
    nodes_by_limits: dict[_Limits, list[Node]] = {}
    for node in nodes:
        nodes_by_limits.setdefault(_find_binding_limits(fleet, node, peak_usage), []).append(node)
        if len(nodes_by_limits.get((), ())) == max_node_count:
            break

    def compute_headroom(limits: _Limits) -> float:
        return min((amount / peak_usage[resource] for resource, amount in limits), default=inf)

    for limits in sorted(nodes_by_limits, key=compute_headroom, reverse=True):
        pod_usage = tuple(tuple(requests.get(name, 0) for name, _ in limits) for requests in pod_requests)
        capacity = NodeCapacity(tuple(amount for _, amount in limits), pod_usage if limits else ())
        if any(map(capacity.allows_usage, pod_usage)):
            yield capacity, nodes_by_limits[limits][:max_node_count]
            max_node_count -= len(nodes_by_limits[limits])
            if max_node_count <= 0:
                return


def _find_binding_limits(fleet: FleetSnapshot, node: Node, peak_usage: Mapping[str, float]) -> _Limits:
    """Return the resources of which `node` has less than `peak_usage`."""
    limits: list[tuple[str, float]] = []
    if node.host_memory_bytes is not None and node.host_memory_bytes < peak_usage[_HOST_MEMORY]:
        limits.append((_HOST_MEMORY, node.host_memory_bytes // GIB * GIB))  # rounded, so that nodes group
    if (allocatable := fleet.filters.allocatable.get(node.name)) is not None:
        limits += [
            (resource, amount)
            for resource, peak in peak_usage.items()
            if resource != _HOST_MEMORY and (amount := max(0, allocatable.get(resource, 0))) < peak
        ]
    return tuple(limits)
