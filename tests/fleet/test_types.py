from dataclasses import replace

import pytest

from shardwright.fleet.catalog.catalog import get_gpu_spec
from shardwright.fleet.types import (
    GPU,
    MeasuredAllReduce,
    Network,
    get_node_hardware,
    group_equivalent_nodes,
    is_same_gpu,
)
from tests.fleet.builders import build_test_node

L4 = get_gpu_spec("L4")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (GPU(1, L4, "0000:02:00.0", "GPU-a"), True),
        (GPU(0, L4, "0000:01:00.0", "GPU-b"), False),
        (GPU(1, L4, "0000:01:00.0"), True),
        (GPU(0, L4, "0000:02:00.0"), False),
        (GPU(0, L4), True),
        (GPU(1, L4), False),
    ],
)
def test_is_same_gpu_compares_uuid_then_pci_address_then_index(other, expected):
    assert is_same_gpu(GPU(0, L4, "0000:01:00.0", "GPU-a"), other) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"gpus": build_test_node(("T4", 2)).gpus},
        {"links": build_test_node(("L4", 2), link={"width": 4}).links},
        {"network": Network(100)},
        {"all_reduces": (MeasuredAllReduce(2, 9, 1e9),)},
        {"device_plugin_free_count": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_nodes_with_different_hardware_are_not_equivalent(changes):
    node = build_test_node(("L4", 2))
    other = replace(node, **changes)
    assert get_node_hardware(node) != get_node_hardware(other)
    assert group_equivalent_nodes([node, other]) == [[node], [other]]


def test_group_equivalent_nodes_compares_host_memory_unless_disabled():
    small, large = (build_test_node(("L4", 2), hostMemory=size) for size in ("64Gi", "128Gi"))
    assert group_equivalent_nodes([small, large]) == [[small], [large]]
    assert group_equivalent_nodes([small, large], compare_host_memory=False) == [[small, large]]
