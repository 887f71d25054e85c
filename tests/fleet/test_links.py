import pytest

from shardwright.errors import InputError
from shardwright.fleet.types import Link
from tests.fleet.builders import build_test_node, format_topology_matrix


def get_link_kinds(node, row=0):
    return [link and link.kind for link in node.links[row]]


def test_default_links_use_board_interconnect():
    assert set(build_test_node(("H100", 8)).links[0]) == {None, Link("nvswitch", 450e9, True)}
    assert build_test_node(("A100 80GB", 2)).links[0][1] == Link("nvswitch", 300e9, True)
    assert set(build_test_node(("MI300X", 8)).links[0]) == {None, Link("xgmi", 64e9, True)}
    assert get_link_kinds(build_test_node(("H100", 2), link={"kind": "pcie"})) == [None, "pcie"]


def test_default_links_bridge_adjacent_gpus_only_when_requested():
    assert get_link_kinds(build_test_node(("RTX 3090", 3))) == [None, "pcie", "pcie"]
    assert get_link_kinds(build_test_node(("RTX 3090", 4), link="NVLink"), row=2) == [
        "pcie",
        "pcie",
        None,
        "nvlink",
    ]
    assert build_test_node(("H200 NVL", 4), link="nvlink").links[0][3] == Link("nvlink", 150e9, True)


def test_default_links_connect_v100_as_cube_mesh():
    for row in build_test_node(("V100 32GB", 8)).links:
        assert sorted(link.bytes_per_s for link in row if link and link.kind == "nvlink") == [
            25e9,
            25e9,
            50e9,
            50e9,
        ]
    assert build_test_node(("V100 32GB", 16), link="nvswitch").links[0][15] == Link("nvswitch", 150e9, True)


@pytest.mark.parametrize(
    ("product", "kind"), [("RTX 4090", "nvlink"), ("H100", "xgmi"), ("RTX 3090", "nvswitch")]
)
def test_default_links_reject_unsupported_link_kind(product, kind):
    with pytest.raises(InputError, match=f"{kind}, which {product}"):
        build_test_node((product, 2), link=kind)


@pytest.mark.parametrize(
    ("label", "kind", "bytes_per_s"), [("NV6", "nvlink", 150e9), ("NV17", "nvswitch", 425e9)]
)
def test_link_matrix_distinguishes_nvswitch_from_mesh_by_port_count(label, kind, bytes_per_s):
    matrix = [["X" if i == j else label for j in range(4)] for i in range(4)]
    assert build_test_node(("H100", 4), topology=format_topology_matrix(matrix)).links[1][3] == Link(
        kind, bytes_per_s, True
    )


def test_link_matrix_limits_pcie_bandwidth_to_slower_slot():
    links = build_test_node(("RTX 5090", 2), {"product": "RTX 4090", "pcieWidth": "x4"}).links
    assert links[0][1].bytes_per_s == pytest.approx(63e9, rel=0.01)
    assert links[0][2] == links[2][0]
    assert links[0][2].bytes_per_s == pytest.approx(7.88e9, rel=0.01)


def test_link_matrix_uses_catalog_peer_access_unless_specified():
    assert not build_test_node(("RTX 4090", 2)).links[0][1].peer_to_peer
    assert build_test_node(("L40S", 2)).links[0][1].peer_to_peer
    link = {"generation": "Gen2", "width": 4, "peerToPeer": True, "path": "switch"}
    assert build_test_node(("RTX 4090", 2), link=link).links[0][1] == Link("pcie", 2e9, True, "switch")
