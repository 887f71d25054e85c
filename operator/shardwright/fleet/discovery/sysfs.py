"""Reading of PCI devices and their attributes from sysfs."""

import re
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

_PCI_ADDRESS_PATTERN = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_PCIE_GENERATIONS_BY_GT_PER_S = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6, 128: 7}
_GPU_CLASS_PREFIXES = ("0x03", "0x12")  # display controllers and processing accelerators


def read_attribute(path: Path) -> str:
    """Return an attribute's text, or '' on any error: a driver fails reads that a device does not support."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> float | None:
    """Return the leading number of an attribute such as `16.0 GT/s PCIe`, or None if absent or negative."""
    match = re.match(r"\d+(\.\d+)?", read_attribute(path))
    return float(match[0]) if match else None


def read_positive_int(path: Path, divisor: int = 1) -> int | None:
    """Return an attribute's value divided by `divisor` and rounded down, or None unless that is positive."""
    return int(read_number(path) or 0) // divisor or None


@dataclass(frozen=True, slots=True)
class PciDevice:
    """A PCI device, whose attributes are read from its sysfs directory on each access."""

    path: Path  # under /sys/devices, where the directory tree mirrors the bridge hierarchy

    @property
    def address(self) -> str:
        return self.path.name

    @property
    def vendor(self) -> str:
        return read_attribute(self.path / "vendor")

    @property
    def driver(self) -> str | None:
        symlink = self.path / "driver"
        return symlink.readlink().name if symlink.is_symlink() else None

    @property
    def numa_node(self) -> int | None:
        node = read_number(self.path / "numa_node")
        return None if node is None else int(node)

    @property
    def bridge_chain(self) -> list[Path]:
        """The PCI devices from the root port down to the one in the GPU's slot.

        Radeon and Arc boards contain a PCIe switch. The devices behind it are omitted, because their link
        does not reflect the slot's.
        """
        paths = (*reversed(self.path.parents), self.path)
        chain = [path for path in paths if _PCI_ADDRESS_PATTERN.fullmatch(path.name)]
        has_onboard_switch = (
            len(chain) > 3 and len({read_attribute(path / "vendor") for path in chain[-3:]}) == 1
        )
        return chain[:-2] if has_onboard_switch else chain

    def read_pcie_link(self) -> dict[str, int | None]:
        """Return the PCIe fields of `GPUReport`.

        The generation is the highest that both the GPU and its slot support, as an idle GPU lowers its speed.
        """
        chain = self.bridge_chain
        speeds = [speed for path in chain[-2:] if (speed := read_number(path / "max_link_speed"))]
        width, max_width = (
            read_positive_int(chain[-1] / f"{kind}_link_width") for kind in ("current", "max")
        )
        return {
            "pcie_generation": _PCIE_GENERATIONS_BY_GT_PER_S.get(min(speeds, default=0)),
            "pcie_width": width if width and width <= 32 else None,  # a virtual function reports 63 or 255
            "pcie_max_width": max_width if max_width and max_width <= 32 else None,
        }


def list_pci_gpus(root: Path) -> list[PciDevice]:
    """Return the GPUs in PCI order, without virtual functions whose physical function is visible."""
    return [
        PciDevice(path.resolve())
        for path in sorted((root / "sys/bus/pci/devices").glob("*"))
        if read_attribute(path / "class").startswith(_GPU_CLASS_PREFIXES) and not (path / "physfn").exists()
    ]


def get_pcie_labels(devices: list[PciDevice]) -> dict[tuple[int, int], str]:
    """Return the `nvidia-smi topo -m` label of each ordered pair of positions in `devices`."""
    chains = [device.bridge_chain for device in devices]
    numa_nodes = [device.numa_node for device in devices]
    labels = {}
    for (i, source), (j, target) in permutations(enumerate(chains), 2):
        if source[0] == target[0]:
            labels[i, j] = "PIX" if source[:-2] == target[:-2] else "PXB"
        elif source[0].parent == target[0].parent:
            labels[i, j] = "PHB"
        else:
            labels[i, j] = "NODE" if numa_nodes[i] == numa_nodes[j] else "SYS"
    return labels
