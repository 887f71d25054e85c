"""Nodes on which a device plugin selects the GPUs of a pod."""

import pytest

import shardwright as sw
from tests.planner.search.builders import (
    add_device_plugin,
    build_fleet,
    build_node,
    build_plan,
    format_bridged_topology,
    get_gpu_indices,
)

BRIDGED_PAIRS = build_fleet(build_node("RTX 3090", 4, topology=format_bridged_topology(4, (0, 2), (1, 3))))
MIXED_NODE = build_fleet(build_node("RTX 5090", 2, "RTX 4090", 1))
TP2 = {"parallelism": {"tensor": 2, "pipeline": 1}}


def test_shared_node_is_estimated_with_worst_links():
    (replica,) = build_plan("qwen3-32b-awq", add_device_plugin(BRIDGED_PAIRS), **TP2).replicas
    (unbridged,) = build_plan(
        "qwen3-32b-awq", build_fleet(build_node("RTX 3090", 2, topology=format_bridged_topology(2))), **TP2
    ).replicas
    assert replica.estimate == unbridged.estimate
    assert [(gpu.exact, gpu.uuid, gpu.pci_address) for gpu in replica.gpus] == [(False, None, None)] * 2


def test_exclusive_replica_uses_nvlink_bridges():
    (replica,) = build_plan("qwen3-32b", add_device_plugin(BRIDGED_PAIRS), parallelism={"tensor": 2}).replicas
    assert sorted(get_gpu_indices(replica)) == [[0, 2], [1, 3]]
    assert all(gpu.exact and gpu.uuid for gpu in replica.gpus)


def test_spare_gpus_are_reported_and_count_against_gpus_max():
    plan = build_plan("qwen3-32b-awq", add_device_plugin(BRIDGED_PAIRS), objective="latency", **TP2)
    assert (plan.replicas[0].gpu_count("a"), len(plan.replicas[0].spare_gpus)) == (4, 2)
    assert any("every GPU of node a" in note for note in plan.notes)
    capped = build_plan(
        "qwen3-32b-awq", add_device_plugin(BRIDGED_PAIRS), objective="latency", gpus={"max": 3}, **TP2
    )
    assert capped.replicas[0].gpu_count() == 2


def test_plan_respects_device_plugin_free_count():
    assert (
        len(
            build_plan("llama-3.1-8b", add_device_plugin(BRIDGED_PAIRS, 3), replicas=4, partial=True).replicas
        )
        == 3
    )


def test_single_gpu_replica_on_mixed_node_is_sized_for_smallest_product():
    plan = build_plan("llama-3.1-8b", add_device_plugin(MIXED_NODE), replicas=3)
    assert [(replica.gpus[0].product, replica.gpus[0].exact) for replica in plan.replicas] == [
        ("RTX 4090", False)
    ] * 3


def test_replica_that_fits_only_some_products_takes_node_exclusively():
    (replica,) = build_plan(
        "qwen3-14b", add_device_plugin(MIXED_NODE), parallelism={"tensor": 1, "pipeline": 1}
    ).replicas
    assert (replica.products, replica.gpu_count(), replica.gpus[0].exact) == (("RTX 5090",), 3, True)


def test_excluded_product_forces_exclusive_allocation():
    (replica,) = build_plan(
        "llama-3.1-8b", add_device_plugin(MIXED_NODE), gpus={"products": ["RTX 5090"]}
    ).replicas
    assert replica.gpu_count() == 3 and set(replica.products) == {"RTX 5090"}


def test_plan_rejects_multi_gpu_replica_on_partly_free_mixed_node():
    with pytest.raises(sw.NoPlanError, match="device plugin"):
        build_plan("qwen3-14b", add_device_plugin(MIXED_NODE, 2))
