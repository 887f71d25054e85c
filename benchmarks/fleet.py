"""The CPU time and peak memory of loading a fleet, by node count and file format.

python -m benchmarks.fleet
"""

import gc
import json
import tempfile
import time
from pathlib import Path

from benchmarks.interfaces.inputs import (
    NODE_CLASS_COUNT,
    build_agent_reports,
    build_gpu_node_list,
    write_fleet,
)
from benchmarks.interfaces.processes import measure_usage
from shardwright.fleet.fleet_file_writer import format_fleet_file
from shardwright.fleet.loader import load_fleet
from shardwright.fleet.types import group_equivalent_nodes
from shardwright.utils.yaml_io import dump_yaml

NODE_COUNTS = (1_000, 10_000)


def iter_fleet_formats(path, node_count):
    reports = build_agent_reports(write_fleet(path, node_count))
    yield "fleet file with counts", path.read_text()
    yield "fleet file, node by node", format_fleet_file(reports)
    yield "GPUNodes as YAML", dump_yaml(gpu_node_list := build_gpu_node_list(reports))
    yield "GPUNodes as JSON", json.dumps(gpu_node_list, indent=4)


def measure_load(path):
    """Return the file size in MiB, the CPU time in ms and the peak memory in MiB."""
    gc.collect()  # keeps this benchmark's own garbage out of the measurement
    start = time.process_time()
    groups = group_equivalent_nodes(load_fleet(path).nodes)
    seconds = time.process_time() - start
    assert len(groups) == NODE_CLASS_COUNT
    peak_bytes = measure_usage(["-m", "shardwright", "fleet", "--fleet", path]).peak_bytes
    return path.stat().st_size / 2**20, seconds * 1e3, peak_bytes / 2**20


def main():
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "fleet"
        for node_count in (NODE_CLASS_COUNT, *NODE_COUNTS):  # the first round builds the validators
            for format_name, text in iter_fleet_formats(path, node_count):
                path.write_text(text)
                results.setdefault(format_name, {})[node_count] = measure_load(path)
    print(f"Load and group {NODE_CLASS_COUNT} node classes: {NODE_COUNTS[0]:,} and {NODE_COUNTS[1]:,} nodes")
    print("Peak memory is that of the whole `shardwright fleet` command.")
    print(f"{'':26}{'file MiB':>16}{'CPU ms':>16}{'peak MiB':>16}")
    for format_name, by_node_count in results.items():
        pairs = zip(*(by_node_count[node_count] for node_count in NODE_COUNTS), strict=True)
        print(f"{format_name:26}" + "".join(f"{small:8,.0f}{large:8,.0f}" for small, large in pairs))


if __name__ == "__main__":
    main()
