"""`NodeFilters`: eligible nodes, pod resources, exclusive nodes and preferred nodes."""

from dataclasses import replace

import pytest

import shardwright as sw
from shardwright.fleet.types import Fleet
from shardwright.planner.schema.node_filters import InsufficientResourcesError, NodeFilters
from shardwright.planner.schema.plan import PlacedGPU
from shardwright.utils.units import GIB
from tests.planner.search.builders import add_device_plugin, build_fleet, build_node, build_plan

DISK = "ephemeral-storage"
TWO_NODES = build_fleet(build_node("RTX 4090", 3), build_node("RTX 4090", 3))
MIXED_NODE = build_fleet(build_node("RTX 4090", 1, "RTX 3090", 1))
DISABLED_GPU = PlacedGPU(node="a", index=7, product="RTX 4090")


def get_node_names(plan):
    return sorted(name for replica in plan.replicas for name in replica.nodes)


def limit_disk(**available_gib):
    return NodeFilters(
        allocatable={name: {DISK: size * GIB} for name, size in available_gib.items()},
        get_pod_requests=lambda shape: {DISK: shape.checkpoint_bytes},
        resource_hints={DISK: "set model.cache"},
    )


def test_eligible_nodes_restrict_only_their_product():
    filters = NodeFilters(eligible_nodes={("both", "RTX 4090"): ()})
    assert build_plan("llama-3.1-8b", MIXED_NODE).replicas[0].products == ("RTX 4090",)
    assert build_plan("llama-3.1-8b", MIXED_NODE, filters=filters).replicas[0].products == ("RTX 3090",)


def test_eligible_nodes_exclude_device_plugin_node_with_ineligible_product():
    filters = NodeFilters(eligible_nodes={("both", "RTX 4090"): ()})
    with pytest.raises(sw.NoPlanError, match="exclude node a for replicas that use RTX 4090"):
        build_plan("llama-3.1-8b", add_device_plugin(MIXED_NODE), filters=filters)


def test_eligible_nodes_restrict_only_their_role():
    filters = NodeFilters(eligible_nodes={("prefill", "RTX 4090"): {"b"}})
    prefill, decode = build_plan("llama-3.1-8b", TWO_NODES, filters=filters, disaggregation={}).replicas
    assert (prefill.nodes, decode.nodes) == (("b",), ("a",))


def test_eligible_nodes_apply_to_every_node_of_mixed_replica():
    fleet = build_fleet(build_node("RTX 3090", 1), build_node("L4", 1), build_node("RTX 4090", 1))
    request = {"parallelism": {"pipeline": 2}}
    assert get_node_names(build_plan("qwen3-14b", fleet, **request)) == ["a", "c"]
    filters = NodeFilters(eligible_nodes={("both", "RTX 3090"): {"a"}})
    assert get_node_names(build_plan("qwen3-14b", fleet, filters=filters, **request)) == ["b", "c"]


def test_allocatable_limits_pods_per_node():
    plan = build_plan("llama-3.1-8b", TWO_NODES, filters=limit_disk(a=20, b=40), replicas=5, partial=True)
    assert (get_node_names(plan), plan.missing_replicas) == (["a", "b", "b"], 2)
    assert any(note.startswith("On nodes a, b, a pod requests 15.0 GiB") for note in plan.notes)


def test_allocatable_shortage_raises_error_with_amounts_and_hint():
    with pytest.raises(InsufficientResourcesError) as raised:
        build_plan("llama-3.1-8b", TWO_NODES, filters=limit_disk(a=1, b=2))
    assert raised.value.reasons == (
        f"On nodes a, b, a pod requests 15.0 GiB of {DISK}, "
        "but at most 2.0 GiB is available; set model.cache.",
    )


def test_allocatable_is_not_reported_when_gpus_are_too_few():
    with pytest.raises(sw.NoPlanError) as raised:
        build_plan("llama-3.1-405b", TWO_NODES, filters=limit_disk(a=1, b=2))
    assert DISK not in str(raised.value)


def test_allocatable_selects_layout_whose_pod_fits():
    fleet = build_fleet(build_node("H100 SXM", 8))
    filters = NodeFilters(
        allocatable={"a": {"cpu": 4}}, get_pod_requests=lambda shape: {"cpu": shape.gpu_count}
    )
    assert build_plan("qwen3-32b", fleet, objective="latency").replicas[0].gpu_count() == 8
    assert build_plan("qwen3-32b", fleet, filters=filters, objective="latency").replicas[0].gpu_count() == 4


def test_allocatable_applies_to_multi_node_replica():
    fleet = build_fleet(*[build_node("RTX 4090", 1)] * 3)
    assert get_node_names(build_plan("qwen3-14b", fleet, filters=limit_disk(a=20, b=40, c=40))) == ["b", "c"]


def test_allocatable_is_shared_by_prefill_and_decode():
    plan = build_plan("llama-3.1-8b", TWO_NODES, filters=limit_disk(a=20, b=20), disaggregation={})
    assert get_node_names(plan) == ["a", "b"]


def test_exclusive_node_holds_one_replica_with_all_gpus():
    fleet, filters = Fleet(TWO_NODES.nodes[:1]), NodeFilters(exclusive_nodes={"a": [DISABLED_GPU]})
    plan = build_plan("llama-3.1-8b", fleet, filters=filters, replicas=2, partial=True)
    (replica,) = plan.replicas
    assert (replica.gpu_count("a"), plan.missing_replicas) == (4, 1)
    assert DISABLED_GPU in replica.spare_gpus and all(gpu.exact for gpu in replica.gpus)


def test_exclusive_node_counts_unusable_gpus_against_gpus_max():
    fleet, filters = Fleet(TWO_NODES.nodes[:1]), NodeFilters(exclusive_nodes={"a": [DISABLED_GPU]})
    with pytest.raises(sw.NoPlanError, match=r"with a higher gpus\.max"):
        build_plan("llama-3.1-8b", fleet, filters=filters, gpus={"max": 3})


def test_preferred_node_outranks_node_with_more_host_memory():
    first, second = TWO_NODES.nodes
    fleet = Fleet((replace(first, host_memory_bytes=512 * GIB), replace(second, host_memory_bytes=64 * GIB)))
    assert get_node_names(build_plan("llama-3.1-8b", fleet)) == ["a"]
    assert get_node_names(build_plan("llama-3.1-8b", fleet, filters=NodeFilters(preferred_nodes={"b"}))) == [
        "b"
    ]


def test_preferred_node_is_chosen_if_one_pod_fits_it():
    filters = replace(limit_disk(a=500, b=20), preferred_nodes={"b"})
    assert get_node_names(build_plan("llama-3.1-8b", TWO_NODES, filters=filters)) == ["b"]
    filters = replace(limit_disk(a=500, b=10), preferred_nodes={"b"})
    assert get_node_names(build_plan("llama-3.1-8b", TWO_NODES, filters=filters)) == ["a"]
