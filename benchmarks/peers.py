"""The layouts that KAITO's and GPUStack's published rules select. Neither product is run.

KAITO: pkg/workspace/estimator/nodesestimator/estimator.go and pkg/model/interface.go, after release 0.12.
GPUStack 2.2: policies/candidate_selectors/vllm_resource_fit_selector.py and policies/utils.py.
"""

from math import ceil, floor
from typing import NamedTuple

from shardwright.planner.schema.device import DeviceRef
from shardwright.utils.units import GIB


class CheckpointInfo(NamedTuple):
    name: str
    config: dict
    weight_bytes: int


class PeerReplica(NamedTuple):
    stages: list[list[DeviceRef]]
    enable_expert_parallel: bool = False


def list_devices(node):
    return [DeviceRef(node, position) for position in range(len(node.gpus))]


def apply_kaito_rule(checkpoint, nodes, max_context):
    """Return the vLLM engines of one KAITO replica, or [] if its rule rejects `nodes`."""
    if len({tuple(gpu.spec for gpu in node.gpus) for node in nodes}) != 1:
        return []
    spec, gpus_per_node = nodes[0].gpus[0].spec, len(nodes[0].gpus)
    if any(gpu.spec != spec for gpu in nodes[0].gpus):
        return []
    config = checkpoint.config
    if "kv_lora_rank" in config:
        kv_elements_per_token = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        kv_elements_per_token = 2 * config["num_key_value_heads"] * config["head_dim"]
    kv_cache_bytes = max_context * 2 * config["num_hidden_layers"] * kv_elements_per_token
    utilization, reserved_gib = (0.82, 1.5) if spec.product == "A10" else (0.92, 2.3)
    available_bytes = (
        utilization * spec.memory_bytes - reserved_gib * GIB - kv_cache_bytes / gpus_per_node
    ) / 1.05
    node_count = ceil((floor(1.02 * checkpoint.weight_bytes / available_bytes) + 1) / gpus_per_node)
    if available_bytes <= 0 or node_count > len(nodes):
        return []
    if node_count == 1 and gpus_per_node > 1 and checkpoint.weight_bytes < spec.memory_bytes / 2:
        return [PeerReplica([[device]]) for device in list_devices(nodes[0])]
    stages = [list_devices(node) for node in nodes[:node_count]]
    return [PeerReplica(stages, enable_expert_parallel=checkpoint.name.startswith("minimax-m2"))]


def apply_gpustack_rule(checkpoint, nodes, max_context):
    """Return one GPUStack replica, or [] if its rule rejects `nodes`. The rule ignores `max_context`."""
    required_bytes = 1.2 * checkpoint.weight_bytes + 2 * GIB

    def sum_usable_bytes(devices):
        return sum(0.9 * node.gpus[position].spec.memory_bytes for node, position in devices)

    def is_valid_tp_size(size):
        return checkpoint.config["num_attention_heads"] % size == checkpoint.config["vocab_size"] % size == 0

    tp_groups = []
    for node in nodes:
        devices = sorted(list_devices(node), key=lambda device: -sum_usable_bytes([device]))
        prefixes = (devices[:size] for size in range(1, len(devices) + 1) if is_valid_tp_size(size))
        tp_groups += [prefix for prefix in prefixes if sum_usable_bytes(prefix) >= required_bytes][:1]
    if tp_groups:
        return [PeerReplica([min(tp_groups, key=len)])]
    for tp_size in sorted(filter(is_valid_tp_size, {len(node.gpus) for node in nodes}), reverse=True):
        stages = [list_devices(node) for node in nodes if len(node.gpus) == tp_size]
        for pp_size in range(2, len(stages) + 1):
            if sum(map(sum_usable_bytes, stages[:pp_size])) >= required_bytes:
                return [PeerReplica(stages[:pp_size])]
    return []
