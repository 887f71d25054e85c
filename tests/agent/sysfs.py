"""Builds a fake /sys with the directory layout of Linux."""

_DEFAULT_LINK = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16, "current_link_width": 16}
_BRIDGE_VENDOR = "0x1000"


def write_attributes(directory, attributes):
    for name, value in attributes.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{value}\n")


def add_gpu(root, pci_path, vendor, driver, attributes, upstream_link=None):
    """Add a PCI device. `pci_path` is its root complex, its bridges and its address, joined by slashes.

    With `upstream_link`, the last two bridges are a PCIe switch on the GPU's board, and the first of them has
    those link attributes.
    """
    root_complex, *addresses = pci_path.split("/")
    path = root / "sys/devices" / root_complex
    for offset, address in enumerate(addresses, 1 - len(addresses)):  # the GPU is at offset 0
        path /= f"0000:{address}"
        is_on_board = offset == 0 or (upstream_link and offset >= -2)
        write_attributes(path, {"vendor": vendor if is_on_board else _BRIDGE_VENDOR, "class": "0x060400"})
        write_attributes(path, _DEFAULT_LINK | (upstream_link if upstream_link and offset == -2 else {}))
    write_attributes(path, {"class": "0x030000", "numa_node": 0} | attributes)
    (path / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / path.name).symlink_to(path)
