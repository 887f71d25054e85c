"""Measures the agent's CPU time and NVML calls for one scan of a node.

    python -m benchmarks.agent

The scanner and pynvml are real. NVML and /sys are the tests' fakes, which add no latency. A real driver adds
latency to each call, so the call count is also reported.
"""

import ctypes
import os
import tempfile
import time
from pathlib import Path

import pynvml

from shardwright.agent.main import SCAN_INTERVAL_SECONDS
from shardwright.agent.scanner import scan_host
from shardwright.fleet.loader import load_node_report
from tests.agent.fake_nvml import LIBRARY, RESULTS_ENV, write_nvml_environment
from tests.agent.sysfs import add_gpu

GPU_COUNTS = (1, 8, 16)
OTHER_PCI_DEVICE_COUNT = 200  # typical of a two-socket server
RUN_COUNT = 10
# Product -> (PCI vendor ID, kernel driver, sysfs attributes).
PCI_DEVICES = {
    "H100": ("0x10de", "nvidia", {}),
    "RTX 4090": ("0x10de", "nvidia", {}),
    "MI300X": ("0x1002", "amdgpu", {"device": "0x74a1", "xgmi_hive_info/xgmi_hive_id": 7}),
    "Arc Pro B70": ("0x8086", "xe", {"device": "0xe223"}),
}


def simulate_node(root, product, gpu_count):
    vendor, driver, attributes = PCI_DEVICES[product]
    for bus in range(1, gpu_count + 1):
        add_gpu(root, f"pci0000:00/00:{bus:02x}.1/{bus:02x}:00.0", vendor, driver, attributes)
    for index in range(OTHER_PCI_DEVICE_COUNT):
        add_gpu(
            root, f"pci0000:ff/ff:{index // 8:02x}.{index % 8}", "0x8086", "uncore", {"class": "0x088000"}
        )
    os.environ.pop(RESULTS_ENV, None)
    if driver == "nvidia":
        (root / "fleet.yaml").write_text(f"nodes: [{{gpus: {gpu_count} x {product}}}]")
        gpus = load_node_report(root / "fleet.yaml", "node").gpus
        os.environ[RESULTS_ENV] = write_nvml_environment(gpus, root)[RESULTS_ENV]


def measure_scan(root, expected_gpu_count):
    """Return the CPU seconds and the NVML call count of one scan."""
    start_call_count, start_seconds = pynvml.nvmlLib.fakeGetCallCount(), time.process_time()
    report = scan_host(root)
    cpu_seconds = time.process_time() - start_seconds
    assert sum(gpu.is_usable for gpu in report.gpus) == expected_gpu_count, report
    return cpu_seconds, pynvml.nvmlLib.fakeGetCallCount() - start_call_count


def main():
    print(f"One scan, repeated every {SCAN_INTERVAL_SECONDS} s, with fake NVML and /sys: CPU ms (NVML calls)")
    print(f"{'GPUs':12}" + "".join(f"{gpu_count:>15}" for gpu_count in GPU_COUNTS))
    with tempfile.TemporaryDirectory() as directory:
        write_nvml_environment([], Path(directory))
        pynvml.nvmlLib = ctypes.CDLL(Path(directory) / LIBRARY)
        for product in PCI_DEVICES:
            cells = []
            for gpu_count in GPU_COUNTS:
                root = Path(directory) / f"{gpu_count} x {product}"
                simulate_node(root, product, gpu_count)
                cpu_seconds, call_count = min(measure_scan(root, gpu_count) for _ in range(RUN_COUNT))
                cells.append(f"{cpu_seconds * 1e3:.1f} ({call_count:,})")
            print(f"{product:12}" + "".join(f"{cell:>15}" for cell in cells))


if __name__ == "__main__":
    main()
