"""The default link matrix of a node whose fleet file entry has no `topology`.

A fleet file describes GPU nodes in YAML. A link matrix has a label for each pair of GPUs, as in `nvidia-smi
topo -m`: NV4, for example, means four NVLinks.
"""

from collections.abc import Sequence
from itertools import groupby, permutations

from shardwright.errors import InputError
from shardwright.fleet.catalog.catalog import CatalogEntry
from shardwright.fleet.topology.links import SELF, XGMI
from shardwright.fleet.topology.parser import LabelMatrix

# The NVLink count between each pair of the eight V100s in a DGX-1, and on boards of the same design.
_CUBE_MESH = ("01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120")


def build_default_links(
    entries: Sequence[CatalogEntry | None], link_kind: str | None, pcie_label: str
) -> LabelMatrix:
    """Connect each run of adjacent GPUs of one product by its interconnect, and other pairs by `pcie_label`.

    If `link_kind` is None, a baseboard's built-in interconnect is assumed, but optional bridges are not.
    """
    indices = range(len(entries))
    links = [[SELF if i == j else pcie_label for j in indices] for i in indices]
    if link_kind == "pcie":
        return links
    if link_kind and len(entries) > 1:
        _check_link_kind_supported([entry for entry in entries if entry], link_kind)
    products = [entry and entry.spec.product for entry in entries]
    for _, run in groupby(indices, key=products.__getitem__):
        positions = list(run)
        entry = entries[positions[0]]
        if not entry or not entry.interconnect or (entry.interconnect.kind == "bridge" and link_kind is None):
            continue
        group_size = (
            len(positions) if link_kind == "nvswitch" else entry.interconnect.group_size or len(positions)
        )
        for start in range(0, len(positions), group_size):
            group = positions[start : start + group_size]
            for (i, row), (j, column) in permutations(enumerate(group), 2):
                if label := _get_interconnect_label(entry, link_kind, len(group), i, j):
                    links[row][column] = label
    return links


def _get_interconnect_label(
    entry: CatalogEntry, link_kind: str | None, group_size: int, i: int, j: int
) -> str | None:
    """Return the label between GPUs `i` and `j` of one interconnect group, or None if they have no link."""
    assert entry.interconnect
    if entry.spec.vendor == "amd":
        return XGMI
    if entry.interconnect.kind == "switch" or link_kind == "nvswitch":
        link_count = entry.interconnect.link_count
    elif entry.interconnect.kind == "cube":
        link_count = int(_CUBE_MESH[i][j])
    else:
        link_count = entry.interconnect.link_count // (group_size - 1)
    return f"NV{link_count}" if link_count else None


def _check_link_kind_supported(entries: Sequence[CatalogEntry], link_kind: str) -> None:
    vendor = "amd" if link_kind == "xgmi" else "nvidia"
    kinds = {
        entry.interconnect.kind for entry in entries if entry.interconnect and entry.spec.vendor == vendor
    }
    if not kinds or (link_kind == "nvswitch" and kinds == {"bridge"}):
        products = ", ".join(dict.fromkeys(entry.spec.product for entry in entries))
        raise InputError(
            f"link.kind is {link_kind}, which {products} does not support; change it or paste a topology"
        )
