"""An immutable view of the free GPUs and pod resources that a search can still allocate.

The fleet is the nodes and GPUs that the planner may use. A replica's role is `prefill`, `decode` or `both`. A
product is a GPU model, such as H100 SXM. In COUNT mode a device plugin selects a pod's GPUs; in EXCLUSIVE
mode a pod must request every GPU of its node.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import inf
from typing import NamedTuple

from shardwright.fleet.types import GPU, Node, get_node_hardware, group_equivalent_nodes
from shardwright.planner.schema.node_filters import AllocationMode, NodeFilters, PodShape
from shardwright.planner.schema.plan import Role
from shardwright.planner.search.cache import PlannerCache
from shardwright.planner.search.node_classes import NodeClass
from shardwright.planner.search.placement import Placement


class NodeGroup(NamedTuple):
    """The nodes of one `NodeClass`: they have equal free GPUs, links, network and allocation mode."""

    node_class: NodeClass
    nodes: Sequence[Node]  # preferred nodes first, then by decreasing host memory, then by name


@dataclass(frozen=True, eq=False)
class FleetSnapshot:
    """The nodes with their free GPUs, and the filters that restrict which pods may run on them."""

    nodes: Sequence[Node]
    cache: PlannerCache
    filters: NodeFilters = field(default_factory=NodeFilters)
    role_nodes: Mapping[Role, Collection[str]] = field(default_factory=dict)  # allowed node names
    # For each node in EXCLUSIVE mode, the GPUs that its pod requests, including any filtered out of `nodes`.
    exclusive_gpu_counts: Mapping[str, int] = field(default_factory=dict)
    _role_views: dict[Role, FleetSnapshot] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_nodes(
        cls,
        nodes: Sequence[Node],
        cache: PlannerCache,
        filters: NodeFilters,
        role_nodes: Mapping[Role, Collection[str]],
    ) -> FleetSnapshot:
        exclusive_gpu_counts = {
            node.name: len(node.gpus) + len(filters.exclusive_nodes[node.name])
            for node in (nodes if filters.exclusive_nodes else ())
            if node.name in filters.exclusive_nodes
        }
        return cls(nodes, cache, _memoize_pod_requests(filters), role_nodes, exclusive_gpu_counts)

    @cached_property
    def free_gpu_count(self) -> int:
        return sum(map(count_free_gpus, self.nodes))

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def node_groups(self) -> list[NodeGroup]:
        """The nodes that have free GPUs, by class. The order does not depend on the order of `nodes`."""
        preferred_names, exclusive_names = self.filters.preferred_nodes, self.exclusive_gpu_counts
        members, unclassified = self.cache.group_by_recorded_class(
            [node for node in self.nodes if node.name not in exclusive_names]
            if exclusive_names
            else self.nodes
        )
        for batch in group_equivalent_nodes(unclassified, compare_host_memory=False):
            if count_free_gpus(batch[0]):
                node_class = self._get_node_class(batch[0])
                members.setdefault(node_class, []).extend(batch)
                self.cache.record_node_class(batch, node_class)
        for node in self.nodes if exclusive_names else ():
            if node.name in exclusive_names and node.gpus:
                members.setdefault(self._get_node_class(node), []).append(node)
        for nodes in members.values():
            nodes.sort(key=lambda node: (-(node.host_memory_bytes or inf), node.name))
            if preferred_names:
                nodes.sort(key=lambda node: node.name not in preferred_names)
        return sorted(map(NodeGroup._make, members.items()), key=lambda group: group.node_class.sort_key)

    def filter_for_role(self, role: Role) -> FleetSnapshot:
        """Return the snapshot with only the nodes and GPUs that a replica of `role` may use."""
        eligible_nodes = self.get_eligible_nodes(role)
        if role not in self.role_nodes and not eligible_nodes:
            return self
        if role not in self._role_views:
            view = self
            if (names := self.role_nodes.get(role)) is not None:
                view = replace(view, nodes=[node for node in view.nodes if node.name in names])
            if eligible_nodes:
                view = view.remove_gpus(
                    lambda node, gpu: node.name not in eligible_nodes.get(gpu.spec.product, (node.name,))
                )
            self._role_views[role] = view
        return self._role_views[role]

    def get_eligible_nodes(self, role: Role) -> dict[str, Collection[str]]:
        """Return the node names that `role` may use, for each GPU product that has a restriction."""
        entries = self.filters.eligible_nodes.items()
        return {product: names for (entry_role, product), names in entries if entry_role == role}

    def remove_gpus(self, should_remove: Callable[[Node, GPU], bool]) -> FleetSnapshot:
        """A node in COUNT mode that loses a GPU is removed, since its device plugin could select that GPU."""
        nodes = []
        for node in self.nodes:
            kept_indices = [gpu.index for gpu in node.gpus if not should_remove(node, gpu)]
            if len(kept_indices) == len(node.gpus):
                nodes.append(node)
            elif kept_indices and self.filters.get_allocation_mode(node) is not AllocationMode.COUNT:
                nodes.append(node.select_gpus(kept_indices))
        return replace(self, nodes=nodes)

    def get_pod_requests(self, shape: PodShape) -> Mapping[str, float]:
        return self.filters.get_pod_requests(shape) if self.filters.get_pod_requests else {}

    def find_insufficient_resource(self, node_name: str, shape: PodShape) -> str | None:
        """Return the first resource of which a pod of `shape` requests more than the node has, or None."""
        return find_insufficient_resource(
            self.get_pod_requests(shape), self.filters.allocatable.get(node_name)
        )

    def subtract_placements(self, placements: Sequence[Placement]) -> FleetSnapshot:
        """Return the snapshot without the GPUs, host memory and pod resources that `placements` use."""
        if not placements:
            return self
        reserved_names = {name for placement in placements for name in placement.exclusive_nodes}
        usage: defaultdict[str, dict[int, int]] = defaultdict(dict)  # node -> GPU index -> host memory bytes
        for placement in placements:
            for devices, stage in zip(placement.stages, placement.candidate.estimate.stages, strict=True):
                for node, position in devices:
                    usage[node.name][node.gpus[position].index] = stage.host_memory_bytes
        nodes = [
            _subtract_usage(node, usage[node.name]) if node.name in usage else node
            for node in self.nodes
            if node.name not in reserved_names
        ]
        return replace(self, nodes=nodes, filters=self._subtract_pod_requests(placements))

    def _subtract_pod_requests(self, placements: Iterable[Placement]) -> NodeFilters:
        if not self.filters.get_pod_requests:
            return self.filters
        allocatable = dict(self.filters.allocatable)
        for placement in placements:
            for name, shape in placement.get_pod_shapes().items():
                if name in allocatable:
                    requests = self.get_pod_requests(shape)
                    allocatable[name] = {
                        resource: amount - requests.get(resource, 0)
                        for resource, amount in allocatable[name].items()
                    }
        return replace(self.filters, allocatable=allocatable)

    def _get_node_class(self, node: Node) -> NodeClass:
        return self.cache.get_node_class(
            get_node_hardware(node),
            self.filters.get_allocation_mode(node),
            self.exclusive_gpu_counts.get(node.name) or count_free_gpus(node),
        )


def count_free_gpus(node: Node) -> int:
    free_count = node.device_plugin_free_count
    return len(node.gpus) if free_count is None else min(free_count, len(node.gpus))


def find_insufficient_resource(
    requests: Mapping[str, float], allocatable: Mapping[str, float] | None
) -> str | None:
    """Return the first resource whose request exceeds `allocatable`, which is unlimited if None."""
    if allocatable is not None:
        for resource, amount in requests.items():
            if amount > allocatable.get(resource, 0):
                return resource
    return None


def _memoize_pod_requests(filters: NodeFilters) -> NodeFilters:
    if filters.get_pod_requests is None:
        return filters
    return replace(filters, get_pod_requests=cache(filters.get_pod_requests))


def _subtract_usage(node: Node, host_memory_by_gpu_index: Mapping[int, int]) -> Node:
    if node.host_memory_bytes is not None:
        remaining_bytes = node.host_memory_bytes - sum(host_memory_by_gpu_index.values())
        node = replace(node, host_memory_bytes=max(1, remaining_bytes))
    if node.device_plugin_free_count is not None:
        return replace(node, device_plugin_free_count=count_free_gpus(node) - len(host_memory_by_gpu_index))
    return node.select_gpus(gpu.index for gpu in node.gpus if gpu.index not in host_memory_by_gpu_index)
