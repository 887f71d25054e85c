"""Discovery of Intel GPUs from the sysfs attributes of the xe and i915 drivers, by PCI device ID.

The catalog is the built-in table of GPU products (models, such as `H100 SXM`) and their specifications.
"""

from shardwright.fleet.catalog.catalog import find_catalog_entry
from shardwright.fleet.discovery.sysfs import PciDevice, get_pcie_labels, read_attribute, read_positive_int
from shardwright.fleet.discovery.types import UNRESOLVED_GPU_FAULT, DiscoveryResult
from shardwright.fleet.node_report import GPUReport

_INTEGRATED_GPU_ADDRESS = "0000:00:02.0"
_ARCHITECTURES_BY_PCI_ID_PREFIX = {"0xe2": "battlemage", "0x56": "alchemist"}
_USABLE_MEMORY_FRACTION = 0.945  # memory that the runtime reports / physical size, for catalog products


def discover_intel_gpus(pci_gpus: list[PciDevice]) -> DiscoveryResult:
    devices = [
        device
        for device in pci_gpus
        if device.driver in ("xe", "i915") and device.address != _INTEGRATED_GPU_ADDRESS
    ]
    gpus = [_read_gpu_report(index, device) for index, device in enumerate(devices)]
    return DiscoveryResult(gpus, get_pcie_labels(devices))


def _read_gpu_report(index: int, device: PciDevice) -> GPUReport:
    pci_id = read_attribute(device.path / "device")
    entry = find_catalog_entry(pci_id)
    memory_bytes, architecture, fault = None, None, None
    if entry:
        memory_bytes = entry.spec.memory_bytes
    else:
        memory_bytes = _read_usable_memory_bytes(device)
        architecture = _ARCHITECTURES_BY_PCI_ID_PREFIX.get(pci_id[:4])
        if not (memory_bytes and architecture):
            fault = UNRESOLVED_GPU_FAULT
    hwmon = next((device.path / "hwmon").glob("hwmon*"), device.path)
    return GPUReport.model_validate(
        {
            "index": index,
            "vendor": "intel",
            "product": entry.spec.product if entry else f"Intel Graphics [{pci_id}]",
            "pci_address": device.address,
            "memory_bytes": memory_bytes,
            "architecture": architecture,
            "numa_node": device.numa_node,
            "power_limit_watts": read_positive_int(hwmon / "power1_max", 10**6),
            "partitioned": bool(read_positive_int(device.path / "sriov_numvfs")),
            "fault": fault,
            **device.read_pcie_link(),
        }
    )


def _read_usable_memory_bytes(device: PciDevice) -> int | None:
    """Estimate the memory that the runtime reports from the physical size, which only some kernels expose."""
    physical_bytes = read_positive_int(device.path / "tile0/physical_vram_size_bytes")
    return physical_bytes and int(physical_bytes * _USABLE_MEMORY_FRACTION)
