"""Cluster constraints that `plan()` applies before it scores candidates, like kube-scheduler's filters.

A candidate is one layout (the TP, PP, DP and EP settings) on one set of GPUs.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from shardwright.errors import NoPlanError
from shardwright.fleet.types import Node, Vendor
from shardwright.planner.schema.plan import Estimate, PlacedGPU, Replica, Role
from shardwright.translator.layout import Layout


class AllocationMode(StrEnum):
    """How a pod obtains GPUs on a node."""

    EXACT = "exact"  # it selects individual GPUs, as with DRA
    COUNT = "count"  # it requests a number of GPUs, and a device plugin selects them
    EXCLUSIVE = "exclusive"  # it must request every GPU of the node, and its entrypoint selects among them


class PodShape(NamedTuple):
    """The properties of a replica's pod that determine its resource requests."""

    role: Role
    vendor: Vendor
    products: tuple[str, ...]  # the distinct GPU products of the whole replica
    gpu_count: int  # GPUs that run a rank on this node
    host_memory_bytes: int
    checkpoint_bytes: int

    @classmethod
    def from_replica(cls, replica: Replica, node_name: str) -> PodShape:
        """Return the shape of the pod that `replica` runs on the node `node_name`."""
        return cls(
            replica.role,
            replica.vendor,
            tuple(dict.fromkeys(replica.products)),
            sum(gpu.node == node_name for gpu in replica.gpus),
            replica.host_memory_bytes(node_name),
            estimate_checkpoint_bytes(replica.layout, replica.estimate),
        )


@dataclass(frozen=True)
class NodeFilters:
    """Constraints on nodes, other than free GPUs and host memory. The default constrains nothing."""

    # (role, GPU product) -> the nodes on which any pod of a replica that uses the product may run.
    # An absent key allows every node.
    eligible_nodes: Mapping[tuple[Role, str], Collection[str]] = field(default_factory=dict)
    # Node -> resource -> the amount not yet requested. An absent node is unconstrained; a listed node has
    # none of a resource that it does not list.
    allocatable: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # Returns a pod's requests other than GPUs, in the units of `allocatable`.
    get_pod_requests: Callable[[PodShape], Mapping[str, float]] | None = None
    # Resource -> advice that is appended to the message about its shortage.
    resource_hints: Mapping[str, str] = field(default_factory=dict)
    # An exclusive node is one on which a pod must request every GPU (`AllocationMode.EXCLUSIVE`).
    # Node name -> the unusable GPUs that the pod requests besides `Node.gpus`.
    exclusive_nodes: Mapping[str, Sequence[PlacedGPU]] = field(default_factory=dict)
    # Chosen first among otherwise equivalent nodes, for example because their model cache is warm.
    preferred_nodes: Collection[str] = frozenset()

    def get_allocation_mode(self, node: Node) -> AllocationMode:
        if node.name in self.exclusive_nodes:
            return AllocationMode.EXCLUSIVE
        return AllocationMode.EXACT if node.device_plugin_free_count is None else AllocationMode.COUNT


class InsufficientResourcesError(NoPlanError):
    """The free GPUs could hold more replicas, but their pods exceed `NodeFilters.allocatable`."""


def estimate_checkpoint_bytes(layout: Layout, estimate: Estimate) -> int:
    """Return an upper bound on the checkpoint size: weights replicated across ranks count once per rank."""
    shard_count = layout.tensor * (layout.data if layout.expert else 1)
    return shard_count * sum(stage.weight_bytes for stage in estimate.stages)
