"""Equivalence classes of nodes. Candidates are generated once per class, not once per node.

A candidate is one parallel layout (TP, PP and DP sizes) evaluated on one set of GPUs. A product is a GPU
model, such as H100 SXM. The allocation mode is how a pod obtains GPUs: it selects them (EXACT), a device
plugin selects them (COUNT), or it must request all of them (EXCLUSIVE).
"""

from dataclasses import replace
from itertools import combinations

from shardwright.fleet.types import GPU, GPUSpec, LinkMatrix, Node, NodeHardware
from shardwright.planner.schema.node_filters import AllocationMode
from shardwright.planner.search.gpu_groups import GPUGroupEnumerator, estimate_probe_seconds


class NodeClass:
    """Nodes with equal GPUs, links, network and allocation mode. Names and host memory may differ.

    `shared_groups` enumerates the GPUs that several replicas can divide among themselves. In COUNT mode the
    device plugin selects them, so every link counts as the node's worst. `exclusive_groups` enumerates the
    GPUs, with their real links, for one replica that requests all of them. Either is None where it is
    impossible or gains nothing.
    """

    def __init__(self, hardware: NodeHardware, mode: AllocationMode, free_gpu_count: int) -> None:
        """In EXCLUSIVE mode, `free_gpu_count` includes the unusable GPUs that the pod must request."""
        gpu_specs, links, network, all_reduces, _ = hardware
        self.gpu_specs = gpu_specs
        self.mode = mode
        self.free_gpu_count = free_gpu_count
        self.usable_gpu_count = min(free_gpu_count, len(gpu_specs))
        gpus = tuple(GPU(index, spec) for index, spec in enumerate(gpu_specs))
        is_counted = mode is AllocationMode.COUNT
        self.template = Node(
            "", gpus, links, network, None, all_reduces, free_gpu_count if is_counted else None
        )
        # Independent of the names and the order of the nodes, so that plans are too.
        self.sort_key = free_gpu_count, repr(self.template), mode
        self.has_mixed_products = len(set(gpu_specs)) > 1
        # If so, a pod that shares the node may get any mix of products, so it can use only one GPU.
        self.has_unpredictable_products = is_counted and self.has_mixed_products
        self._shared_links = _get_worst_case_links(self.template) if is_counted else links
        # The last GPUs, so that successive replicas get distinct GPU indices in the plan in COUNT mode.
        positions = range(len(gpus) - self.usable_gpu_count, len(gpus))
        self.shared_groups = self.exclusive_groups = None
        if mode is not AllocationMode.EXCLUSIVE:
            shared_view = self.build_view(self.template, exclusive=False)
            if self.has_unpredictable_products:
                shared_view = replace(shared_view, gpus=(gpus[0],) * len(gpus))
            self.shared_groups = GPUGroupEnumerator(shared_view, positions)
        benefits_from_selection = self.has_unpredictable_products or self._shared_links != links
        if self.shared_groups and not (benefits_from_selection and free_gpu_count == len(gpus)):
            self.multi_node_groups = self.shared_groups
        else:
            exclusive_view = self.build_view(self.template, exclusive=True)
            self.multi_node_groups = self.exclusive_groups = GPUGroupEnumerator(exclusive_view, positions)

    def __hash__(self) -> int:
        return hash(self.sort_key[1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeClass) and self.sort_key == other.sort_key

    def count_free_gpus(self, spec: GPUSpec) -> int:
        return min(self.usable_gpu_count, self.gpu_specs.count(spec))

    def build_view(self, node: Node, exclusive: bool) -> Node:
        """Return `node` with the links that a replica can rely on, and without a host memory limit.

        The allocator enforces host memory, so that candidates do not depend on it.
        """
        links = node.links if exclusive else self._shared_links
        free_count = None if exclusive else node.device_plugin_free_count
        return Node(node.name, node.gpus, links, node.network, None, node.all_reduces, free_count)

    def build_multi_node_view(self, node: Node) -> Node:
        return self.build_view(node, exclusive=self.exclusive_groups is not None)


def _get_worst_case_links(node: Node) -> LinkMatrix:
    """Return a link matrix in which every pair of GPUs has the slowest link of `node`."""
    positions = range(len(node.gpus))
    if not (pairs := list(combinations(positions, 2))):
        return node.links
    unmeasured = replace(node, all_reduces=())
    first, second = max(
        pairs, key=lambda pair: (estimate_probe_seconds(unmeasured, pair), _bypasses_pcie_switch(node, *pair))
    )
    worst_link = node.links[first][second]
    return tuple(tuple(None if row == column else worst_link for column in positions) for row in positions)


def _bypasses_pcie_switch(node: Node, first: int, second: int) -> bool:
    """A tie-break: a path through the CPU is as fast as a switch for two GPUs, but slower for more."""
    link = node.links[first][second]
    return link is not None and link.path not in ("switch", "switches")
