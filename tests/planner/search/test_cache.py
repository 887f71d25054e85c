"""`PlannerCache`: what is reused between plans. test_properties.py shows that it changes no result."""

import pytest

import shardwright as sw
from shardwright.api.model_deployment import ModelDeploymentSpec
from shardwright.planner.search import evaluator
from shardwright.planner.search.cache import PlannerCache
from tests.planner.search.builders import MODELS_DIRECTORY, build_fleet, build_node, build_plan


@pytest.fixture
def count_estimates(monkeypatch):
    """A function that plans on a newly loaded model and fleet, and returns the `estimate_replica` calls."""
    calls, estimate_replica = [], evaluator.estimate_replica

    def record_call(*args, **kwargs):
        calls.append(args)
        return estimate_replica(*args, **kwargs)

    def plan_and_count(cache, node_count=1, **spec_fields):
        calls.clear()
        spec = ModelDeploymentSpec.model_validate({"model": {"source": "org/name"}, **spec_fields})
        fleet = build_fleet(build_node("L40S", 2, count=node_count))
        sw.plan(sw.load_model(str(MODELS_DIRECTORY / "llama-3.1-8b")), fleet, spec, cache=cache)
        return len(calls)

    monkeypatch.setattr(evaluator, "estimate_replica", record_call)
    return plan_and_count


def test_cache_is_reused_for_equal_planning_inputs(count_estimates):
    cache = PlannerCache()
    assert count_estimates(cache) > 0
    pod_fields = {"engine": {"image": "vllm:test"}, "gpus": {"nodeSelector": {"pool": "a"}}}
    assert count_estimates(cache, node_count=5, **pod_fields) == 0


def test_cache_is_not_reused_for_another_workload(count_estimates):
    cache = PlannerCache()
    assert count_estimates(cache) == count_estimates(cache, workload={"concurrency": 2}) > 0


def test_plan_without_cache_keeps_no_candidates(count_estimates):
    assert count_estimates(None) == count_estimates(None) > 0


def test_cache_reclassifies_node_whose_gpus_changed():
    cache = PlannerCache()
    for product in ("L40S", "H100 SXM"):
        plan = build_plan("llama-3.1-8b", build_fleet(build_node(product, 2)), cache=cache)
        assert plan == build_plan("llama-3.1-8b", build_fleet(build_node(product, 2)), cache=None)
