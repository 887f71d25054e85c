"""The tuning of `max_num_batched_tokens` for a pipeline."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import shardwright as sw
from benchmarks.token_budget import compare_token_budgets
from shardwright.planner.cost.engine_limits import EngineLimits, iter_smaller_token_budgets
from shardwright.planner.cost.inputs import EstimatorInputs
from tests.model.configs import VISION, build_test_model
from tests.planner.cost.models import CONFIGS
from tests.planner.search.builders import build_fleet, build_node, load_test_model

FOUR_GPUS = build_fleet(build_node("RTX A6000", 4))
DENSE = CONFIGS["qwen-32b"]
BUSY_WORKLOAD = {"concurrency": 64, "maxContext": 8192}


def plan_replica(
    model=None, fleet=FOUR_GPUS, pipeline=4, workload=BUSY_WORKLOAD, args=(), targets=None, **engine
):
    request = {
        "parallelism": {"tensor": 4 // pipeline, "pipeline": pipeline},
        "workload": workload,
        "targets": targets or {},
        "engine": {"args": args, **engine},
    }
    return sw.plan(
        model or load_test_model("qwen3-32b"), fleet, sw.PlanRequest.model_validate(request)
    ).replicas[0]


def plan_token_budget(*args, **kwargs):
    return plan_replica(*args, **kwargs).engine.max_num_batched_tokens


def test_plan_reduces_token_budget_only_for_pipelines():
    tuned, default = plan_replica(), plan_replica(args=["--max-num-batched-tokens", "2048"])
    assert (tuned.engine.max_num_batched_tokens, default.engine.max_num_batched_tokens) == (256, 2048)
    assert tuned.estimate.output_tokens_per_s > 1.3 * default.estimate.output_tokens_per_s
    assert plan_token_budget(pipeline=1) == 2048


@pytest.mark.parametrize("speculative_tokens", [4, 300])
def test_token_budget_covers_all_sequences_with_speculative_tokens(speculative_tokens):
    inputs = EstimatorInputs(
        load_test_model("qwen3-32b"),
        sw.Workload(),
        sw.EngineSettings(args=[f"--spec-tokens={speculative_tokens}"]),
    )
    shard = sw.check(inputs.model, sw.Layout(), "H100 SXM").shard
    options = list(iter_smaller_token_budgets(inputs, shard, EngineLimits(20_000, 64, 0.9, 64), 64))
    assert options and all(
        (1 + speculative_tokens) * limits.max_num_seqs <= limits.max_num_batched_tokens for limits in options
    )


def test_token_budget_covers_explicit_max_num_seqs():
    assert plan_token_budget(maxNumSeqs=300) == 512


def test_token_budget_preserves_moe_prefill_throughput():
    assert (
        plan_token_budget(
            load_test_model("qwen3-30b-a3b"),
            build_fleet(build_node("RTX 4090", 4)),
            workload={"concurrency": 16},
        )
        >= 1024
    )


@pytest.mark.parametrize(
    ("flag", "tokens"),
    [
        ("--disable-chunked-mm-input", 2048),
        ("--max-num-scheduled-tokens=1024", 2048),
        ("--max-num-active-seqs=200", 2048),
        ("--no-enable-chunked-prefill", 8192),
    ],
)
def test_token_budget_is_not_tuned_with_scheduler_overrides(flag, tokens):
    assert plan_token_budget(args=[flag]) == tokens


def test_token_budget_covers_context_without_chunked_prefill():
    unchunked = "--no-enable-chunked-prefill"
    engine = plan_replica(workload={}, args=[unchunked]).engine
    assert 4096 <= engine.max_context <= engine.max_num_batched_tokens
    with pytest.raises(sw.InputError, match=r"less than the context length \(8,192 tokens\)"):
        plan_replica(args=[unchunked, "--max-num-batched-tokens=4096"])


@pytest.mark.parametrize(
    ("architecture", "args", "is_unchunked"),
    [
        ("Qwen2_5_VLForConditionalGeneration", [], False),
        ("Gemma3ForConditionalGeneration", [], True),
        ("Gemma3ForConditionalGeneration", ["--language-model-only"], False),
        ("NewVisionModel", [], True),
    ],
)
def test_token_budget_covers_image_for_unchunked_architectures(architecture, args, is_unchunked):
    vision_config = VISION["vision_config"] | {"num_hidden_layers": 2, "num_attention_heads": 12}
    model = build_test_model(DENSE, architectures=[architecture], vision_config=vision_config)
    assert (plan_token_budget(model, args=args) >= 4096) == is_unchunked


@pytest.mark.parametrize(("block", "tokens"), [(576, [512, 256]), (448, [1024, 256]), (64, [1024, 512, 256])])
def test_token_budget_never_holds_exactly_one_hybrid_block(block, tokens):
    inputs = EstimatorInputs(load_test_model("qwen3-32b"), sw.Workload(), sw.EngineSettings())
    shard = sw.check(inputs.model, sw.Layout(), "H100 SXM").shard
    assert [
        limits.max_num_batched_tokens
        for limits in iter_smaller_token_budgets(inputs, shard, EngineLimits(2048, 64, 0.9, 64), block)
    ] == tokens


def test_latency_target_takes_priority_over_throughput():
    workload = {"concurrency": 128, "inputTokens": 256, "outputTokens": 16}
    fleet = build_fleet(build_node("H100 SXM", 4))
    fastest = plan_replica(fleet=fleet, workload=workload)
    target_ms = 0.9 * fastest.estimate.time_per_output_token_ms
    constrained = plan_replica(fleet=fleet, workload=workload, targets={"timePerOutputTokenMs": target_ms})
    assert constrained.engine.max_num_batched_tokens < fastest.engine.max_num_batched_tokens
    assert constrained.estimate.time_per_output_token_ms <= target_ms


@pytest.mark.engine
def test_predicted_gain_matches_vllm_scheduler_replay():
    workload = sw.Workload(input_tokens=1024, output_tokens=64, concurrency=16)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:  # the replay installs a fake CUDA platform
        result = executor.submit(compare_token_budgets, "qwen3-32b", "6x4090", 1, workload).result()
    assert result.tuned_tokens_per_s > 1.5 * result.default_tokens_per_s
    assert result.predicted_tokens_per_s == pytest.approx(result.tuned_tokens_per_s, rel=0.15)
