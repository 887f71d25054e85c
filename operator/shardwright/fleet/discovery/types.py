"""The result and error types of per-vendor GPU discovery.

A link label is a connection type as in `nvidia-smi topo -m`, XGMI for AMD's interconnect, or PCIE for an
unknown path. The catalog is the built-in table of GPU models.
"""

from dataclasses import dataclass, field

from shardwright.fleet.node_report import GPUReport
from shardwright.fleet.topology.links import PCIE

# The `fault` of a GPU that `resolve_gpu` cannot resolve.
UNRESOLVED_GPU_FAULT = "not in the catalog, and its architecture or memory size cannot be read"


class DiscoveryError(Exception):
    """None of a vendor's GPUs can be queried."""


@dataclass(frozen=True, slots=True)
class DiscoveryResult:
    """One vendor's GPUs, in PCI order. Pairs are (source, target) positions in `gpus`."""

    gpus: list[GPUReport]
    links: dict[tuple[int, int], str] = field(default_factory=dict)  # labels; an unknown pair is absent
    peers: set[tuple[int, int]] = field(default_factory=set)  # the pairs with peer-to-peer access

    def get_link_label(self, source: int, target: int) -> str:
        """Return the label that both directions report, or PCIE if they differ or are unknown."""
        label = self.links.get((source, target), PCIE)
        return label if label == self.links.get((target, source)) else PCIE
