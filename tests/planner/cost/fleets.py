"""Fleet builders for the cost model's tests."""

from shardwright.fleet.loader import parse_fleet_documents
from shardwright.planner.schema.device import DeviceRef


def build_uniform_fleet(product, gpu_count=1, *, node_count=1, network=None, **node_fields):
    """Return `node_count` nodes with `gpu_count` GPUs each."""
    node = {
        "name": "node",
        "count": node_count,
        "gpus": [{"product": product, "count": gpu_count}],
        **node_fields,
    }
    return parse_fleet_documents([{"nodes": [node], **({"network": network} if network else {})}])


def build_pcie_link(generation, width=16, peer_to_peer=True):
    return {"kind": "pcie", "generation": generation, "width": width, "peerToPeer": peer_to_peer}


def list_devices(fleet):
    return [DeviceRef(node, position) for node in fleet.nodes for position in range(len(node.gpus))]
