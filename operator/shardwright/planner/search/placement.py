"""A feasible candidate bound to GPUs of named nodes.

A candidate is one parallel layout (TP, PP and DP sizes) evaluated on one set of GPUs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.planner.schema.device import DeviceRef
from shardwright.planner.schema.node_filters import PodShape
from shardwright.planner.search.candidate import FeasibleCandidate
from shardwright.planner.search.knapsack import ResourceBudget


@dataclass(frozen=True, slots=True)
class Placement:
    """One planned replica: its candidate, and the GPUs of each pipeline stage in rank order."""

    candidate: FeasibleCandidate
    stages: tuple[tuple[DeviceRef, ...], ...]
    gpu_count: int  # includes the unused GPUs of `exclusive_nodes`
    exclusive_nodes: tuple[str, ...] = ()  # the nodes on which its pod requests every GPU

    @property
    def rank_devices(self) -> list[DeviceRef]:
        return [device for stage in self.stages for device in stage]

    def get_pod_shapes(self) -> dict[str, PodShape]:
        """Return the properties that determine its pod's resource requests on each node, by node name."""
        return self.candidate.get_pod_shapes([node.name for node, _ in stage] for stage in self.stages)


def get_remaining_budget(budget: ResourceBudget, placements: Sequence[Placement]) -> ResourceBudget:
    max_replicas, max_gpus = budget
    return ResourceBudget(
        None if max_replicas is None else max_replicas - len(placements),
        None if max_gpus is None else max_gpus - sum(placement.gpu_count for placement in placements),
    )
