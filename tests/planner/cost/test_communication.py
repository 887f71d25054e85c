"""All-reduce costs from links and from measurements, and replica topologies."""

from dataclasses import replace

import pytest

from shardwright.fleet.types import Fleet
from shardwright.planner.cost.communication import estimate_all_reduce
from shardwright.planner.cost.topology import build_replica_topology
from shardwright.translator.layout import Layout
from tests.planner.cost.fleets import build_pcie_link, build_uniform_fleet, list_devices

PRO_6000 = "RTX PRO 6000 Blackwell Server Edition"
NVLINK = {"kind": "nvlink"}


def list_same_socket_devices(fleet):
    """Return the devices with every PCIe path set to one socket, since `link` alone leaves it unknown."""
    node = fleet.nodes[0]
    links = tuple(
        tuple(replace(link, path="socket") if link and link.kind == "pcie" else link for link in row)
        for row in node.links
    )
    return list_devices(Fleet((replace(node, links=links),)))


# Microseconds for 8 KiB and for 32 MiB, from the vLLM all-reduce tables of aiconfigurator-core 0.12.0.
@pytest.mark.parametrize(
    ("product", "link", "ranks", "small_us", "large_us"),
    [
        ("H200 SXM", NVLINK, 2, 4.6, 145),
        ("H200 SXM", NVLINK, 4, 4.8, 180),
        ("H200 SXM", NVLINK, 8, 5.1, 166),
        ("A100 SXM 80GB", NVLINK, 2, 5.3, 222),
        ("A100 SXM 80GB", NVLINK, 8, 6.3, 364),
        (PRO_6000, build_pcie_link(5), 2, 4.5, 933),
        (PRO_6000, build_pcie_link(5), 4, 13.7, 1792),
        (PRO_6000, build_pcie_link(5), 8, 26.6, 2547),
        ("L40S", build_pcie_link(4), 2, 5.7, 1777),
    ],
)
def test_all_reduce_time_matches_published_measurements(product, link, ranks, small_us, large_us):
    cost = estimate_all_reduce(list_same_socket_devices(build_uniform_fleet(product, ranks, link=link)))
    assert cost.estimate_seconds(2**13) * 1e6 == pytest.approx(small_us, rel=0.35)
    assert cost.estimate_seconds(2**25) * 1e6 == pytest.approx(large_us, rel=0.2)


@pytest.mark.parametrize(
    ("fleet", "gigabytes_per_s"),
    [
        (build_uniform_fleet("MI300X", 2), 47.7),  # a pair uses one link of the mesh
        (build_uniform_fleet("MI300X", 8), 312.9),
        (build_uniform_fleet("CMP 170HX 64GB", 4, link=build_pcie_link(2, 4, peer_to_peer=False)), 1.0),
        (build_uniform_fleet("A100 PCIe 80GB", 4, link=NVLINK), 23.7),  # two bridged pairs
    ],
)
def test_all_reduce_bus_bandwidth_matches_published_measurements(fleet, gigabytes_per_s):
    assert estimate_all_reduce(list_same_socket_devices(fleet)).bus_bytes_per_s / 1e9 == pytest.approx(
        gigabytes_per_s, rel=0.35
    )


def test_all_reduce_on_unknown_pcie_topology_lies_between_published_extremes():
    worst, best = 3.7 / 31.5, 18.3 / 31.5  # four L40S and four B60, as fractions of the link bandwidth
    assert (
        worst
        < estimate_all_reduce(
            list_devices(build_uniform_fleet("L40S", 4, link=build_pcie_link(4)))
        ).bus_bytes_per_s
        / 31.5e9
        < best
    )


def test_all_reduce_across_nodes_is_limited_by_network():
    tcp, rdma = (
        estimate_all_reduce(
            list_devices(
                build_uniform_fleet("H100 SXM", 2, node_count=2, network={"gbps": 100, "rdma": rdma})
            )
        )
        for rdma in (False, True)
    )
    assert tcp.bus_bytes_per_s < rdma.bus_bytes_per_s < 100e9 / 8
    assert tcp.latency_s > 4 * rdma.latency_s


def test_measured_all_reduce_overrides_links_and_scales_to_other_sizes():
    measurements = [{"ranks": 4, "latencyUs": 14, "busGBps": 3.7}]
    modelled, measured = (
        list_devices(build_uniform_fleet("L40S", 8, link=build_pcie_link(4), allReduces=entries))
        for entries in ([], measurements)
    )

    four = estimate_all_reduce(measured[:4])
    assert (four.latency_s, four.bus_bytes_per_s, four.is_measured) == (14e-6, 3.7e9, True)
    assert (
        estimate_all_reduce(measured).bus_bytes_per_s < 3.7e9 < estimate_all_reduce(modelled).bus_bytes_per_s
    )


def test_measured_nvlink_pair_does_not_apply_to_pcie_groups():
    measurements = [{"ranks": 2, "latencyUs": 6, "busGBps": 40}]
    devices = list_devices(build_uniform_fleet("RTX 3090", 4, link=NVLINK, allReduces=measurements))
    assert estimate_all_reduce(devices[:2]).is_measured
    assert not estimate_all_reduce(devices[1:3]).is_measured
    assert not estimate_all_reduce(devices).is_measured


def test_equivalent_placements_have_equal_topologies():
    devices = list_devices(build_uniform_fleet("H100 SXM", 4, node_count=2, hostMemory="1Ti"))
    layout = Layout(tensor=2, pipeline=2)
    first_node, second_node, cross_node = (
        build_replica_topology(layout, [devices[a : a + 2], devices[b : b + 2]])
        for a, b in ((0, 2), (6, 4), (0, 4))
    )
    assert len({first_node, second_node, cross_node}) == 2
    assert first_node == second_node
