"""Builders of models, fleets and plans for the planner's tests."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import shardwright as sw
from shardwright.fleet.loader import parse_fleet_documents
from shardwright.fleet.types import Fleet
from shardwright.planner.search.cache import PlannerCache
from tests.planner.search.invariants import assert_plan_is_valid

MODELS_DIRECTORY = Path(__file__).parents[3] / "benchmarks" / "models"
# Shared by all tests, as by all deployments of an operator.
SHARED_CACHE = PlannerCache()


@cache
def load_test_model(name):
    return sw.load_model(str(MODELS_DIRECTORY / name))


def build_node(*products_and_counts, **fields):
    """Return a fleet file's node: `build_node("RTX 5090", 2, "RTX 4090", 3, count=2)`."""
    pairs = zip(products_and_counts[::2], products_and_counts[1::2], strict=True)
    return {"gpus": [{"product": product, "count": count} for product, count in pairs], **fields}


def build_fleet(*nodes, **fields):
    """Return a fleet whose nodes are named a, b, c and so on; a-0, a-1 and so on if they have a `count`."""
    named_nodes = [{"name": "abcdefgh"[index], **node} for index, node in enumerate(nodes)]
    return parse_fleet_documents([{"nodes": named_nodes, **fields}])


def format_topology(gpu_count, get_label):
    """Return `nvidia-smi topo -m` output in which `get_label(first, second)` links GPUs first < second."""
    indices = range(gpu_count)
    rows = [
        [f"GPU{row}", *("X" if row == column else get_label(*sorted((row, column))) for column in indices)]
        for row in indices
    ]
    return "\n".join("\t".join(row) for row in [["", *(f"GPU{index}" for index in indices)], *rows])


def format_bridged_topology(gpu_count, *nvlink_pairs):
    return format_topology(gpu_count, lambda *pair: "NV4" if pair in nvlink_pairs else "PHB")


def add_device_plugin(fleet, free_count=None):
    """Return the one-node `fleet` with its GPUs allocated by a device plugin."""
    (node,) = fleet.nodes
    gpus = tuple(replace(gpu, uuid=f"GPU-{gpu.index}") for gpu in node.gpus)
    return Fleet((replace(node, gpus=gpus, device_plugin_free_count=free_count or len(gpus)),))


def remove_gpus(fleet, removed):
    """Return `fleet` without the GPUs whose (node name, index) is in `removed`."""
    return Fleet(
        tuple(
            node.select_gpus(gpu.index for gpu in node.gpus if (node.name, gpu.index) not in removed)
            for node in fleet.nodes
        )
    )


def subtract_replicas(fleet, replicas):
    return remove_gpus(fleet, {(gpu.node, gpu.index) for replica in replicas for gpu in replica.gpus})


def build_plan(
    model_name,
    fleet,
    running=(),
    failures=(),
    partial=False,
    filters=None,
    cache=SHARED_CACHE,
    **request_fields,
):
    """Call `sw.plan`, and assert the invariants of every plan on its result."""
    model, request = load_test_model(model_name), sw.PlanRequest.model_validate(request_fields)
    plan = sw.plan(
        model,
        fleet,
        request,
        running=running,
        failures=failures,
        partial=partial,
        filters=filters,
        cache=cache,
    )
    assert_plan_is_valid(model, fleet, request, plan, running, failures, filters)
    return plan


def get_layout_names(plan):
    return [str(replica.layout) for replica in plan.replicas]


def get_gpu_indices(replica):
    return [[gpu.index for gpu in stage.gpus] for stage in replica.stages]


def count_gpus(plan):
    return sum(replica.gpu_count() for replica in plan.replicas)
