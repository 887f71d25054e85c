from shardwright.fleet.loader import parse_fleet_documents


def build_test_node(*gpus, **fields):
    """Load a one-node fleet file. Each of `gpus` is a product, a (product, count) pair or a full entry."""
    entries = [{"product": gpu[0], "count": gpu[1]} if isinstance(gpu, tuple) else gpu for gpu in gpus]
    return parse_fleet_documents([{"nodes": [{"name": "host", "gpus": entries, **fields}]}]).nodes[0]


def format_topology_matrix(matrix, separator="\t"):
    """Format `matrix` like `nvidia-smi topo -m`."""
    names = [f"GPU{index}" for index in range(len(matrix))]
    rows = [["", *names, "CPU Affinity"], *([names[i], *row, "0-15"] for i, row in enumerate(matrix))]
    return "".join(separator.join(row) + "\n" for row in rows)
