"""Serialization of node reports as a fleet file that loads to the same `Fleet`.

A fleet file is a YAML description of GPU nodes, from which the CLI plans without a cluster.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from shardwright.fleet.catalog.resolver import resolve_gpu
from shardwright.fleet.node_report import GPUProperties, GPUReport, NodeReport
from shardwright.fleet.topology.links import NO_PEER, PCIE, PEER, SELF, is_link_label
from shardwright.fleet.topology.parser import LabelMatrix
from shardwright.utils.units import GIB, MIB
from shardwright.utils.yaml_io import dump_yaml


def format_fleet_file(reports: Mapping[str, NodeReport]) -> str:
    """Return the YAML text of a fleet file. `reports` is keyed by node name."""
    nodes_yaml = "".join(_format_node_entry(name, report) for name, report in reports.items())
    return f"nodes:\n{nodes_yaml}" if nodes_yaml else "nodes: []\n"


def _format_node_entry(name: str, report: NodeReport) -> str:
    runs = [(entry, len(list(run))) for entry, run in groupby(map(_build_gpu_entry, report.gpus))]
    node: dict[str, Any] = {
        "name": name,
        "gpus": [entry | ({"count": count} if count > 1 else {}) for entry, count in runs],
    }
    if report.host_memory_bytes:
        node["hostMemory"] = _format_exact_size(report.host_memory_bytes)
    node |= report.model_dump(mode="json", include={"network", "all_reduces"}, exclude_defaults=True)
    text = dump_yaml([node])
    if len(report.gpus) > 1:  # a literal block keeps the matrix readable and editable
        lines = _format_topology(report.gpus)
        text += "  topology: |\n" + "".join(f"    {line}".rstrip() + "\n" for line in lines)
    return text


def _build_gpu_entry(gpu: GPUReport) -> dict[str, Any]:
    entry = gpu.model_dump(mode="json", include=set(GPUProperties.model_fields), exclude_defaults=True)
    if gpu.memory_bytes:
        entry["memory"] = _format_exact_size(gpu.memory_bytes)
    if gpu.is_usable and resolve_gpu(gpu.attributes) is None:
        entry["fault"] = "not in the catalog, and its architecture or memory size is unknown"
    return entry


def _format_exact_size(size_bytes: int) -> str | int:
    if size_bytes % MIB:
        return size_bytes
    return f"{size_bytes // MIB}Mi" if size_bytes % GIB else f"{size_bytes // GIB}Gi"


def _format_topology(gpus: Sequence[GPUReport]) -> list[str]:
    """Return the lines of the link matrix, followed by those of the peer access matrix if there is one."""

    def split_row(row: str | None) -> list[str]:
        """Return exactly one cell per GPU."""
        return [*(row or "").split(), *[""] * len(gpus)][: len(gpus)]

    links = [[cell if is_link_label(cell) else PCIE for cell in split_row(gpu.links)] for gpu in gpus]
    lines = _format_matrix(links)
    if any(gpu.peer_access for gpu in gpus):
        peer_access = [
            [PEER if cell == PEER else NO_PEER for cell in split_row(gpu.peer_access)] for gpu in gpus
        ]
        lines += ["", *_format_matrix(peer_access)]
    return lines


def _format_matrix(matrix: LabelMatrix) -> list[str]:
    names = [f"GPU{index}" for index in range(len(matrix))]
    rows = [[names[index], *row[:index], SELF, *row[index + 1 :]] for index, row in enumerate(matrix)]
    # YAML infers a block's indentation from its first line, so the top left cell is "." instead of blank.
    return ["".join(f"{cell:<7}" for cell in row) for row in [[".", *names], *rows]]
