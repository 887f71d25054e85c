"""Runs the launcher with real vLLM on random checkpoints, for layouts and failures that need other shapes."""

import shutil

import pytest

from tests.e2e.logprobs import assert_logprobs_close, fetch_logprobs
from tests.e2e.shell_pods import (
    START_TIMEOUT_SECONDS,
    build_stock_vllm_command,
    run_script,
    wait_until_serving,
)
from tests.launch import pods
from tests.launch.replicas import DENSE_CONFIG, MOE_CONFIG, build_replica
from tests.sandbox.hub import download_small_model
from tests.sandbox.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.engine, pytest.mark.slow]

TINY_MODEL = "sandbox/tiny"
FLOAT32_ENGINE = {"dtype": "float32", "eager": True}
TWO_NODE_FLEET = {"nodes": [{"name": name, "gpus": [{"product": "RTX A4000", "count": 2}]} for name in "ab"]}


def publish_random_model(sandbox, directory, config):
    from tests.engine.checkpoints import write_random_checkpoint

    write_random_checkpoint(directory, config | {"torch_dtype": "float32"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(download_small_model() / name, directory / name)
    sandbox.hub.add(TINY_MODEL, directory)


def test_multi_node_data_parallel_moe_matches_single_rank(sandbox, tmp_path):
    publish_random_model(sandbox, tmp_path, MOE_CONFIG)
    sandbox.add_nodes(TWO_NODE_FLEET)
    pods.start_engine_pods(
        sandbox,
        build_replica("ab", data=2, expert=True, engine=FLOAT32_ENGINE, exact=False),
        model=TINY_MODEL,
    )
    run_script(sandbox, "stock", build_stock_vllm_command(TINY_MODEL, 1))
    wait_until(lambda: pods.is_ready(sandbox, "a") and pods.is_ready(sandbox, "b"), START_TIMEOUT_SECONDS)
    assert_logprobs_close(
        fetch_logprobs(sandbox.forward("pod/a", 8000), TINY_MODEL),
        fetch_logprobs(wait_until_serving(sandbox, "stock"), TINY_MODEL),
    )


@pytest.mark.parametrize(
    ("replica", "config", "expected_cause", "expected_message"),
    [
        (
            build_replica("aa", engine=FLOAT32_ENGINE),
            {"num_attention_heads": 3, "num_key_value_heads": 3},
            "RefusedShape",
            "heads (3)",
        ),
        (
            build_replica("aa", engine=FLOAT32_ENGINE),
            {"num_attention_heads": 6, "num_key_value_heads": 3},
            "RefusedShape",
            "kv_heads %",
        ),
        (
            build_replica("a", engine=FLOAT32_ENGINE | {"max_context": 65536}, exact=False),
            {"max_position_embeddings": 65536},
            "CacheTooSmall",
            "65536",
        ),
    ],
    ids=["config validation", "worker assertion", "context too long"],
)
def test_launcher_classifies_real_vllm_failure(
    sandbox, tmp_path, replica, config, expected_cause, expected_message
):
    publish_random_model(sandbox, tmp_path, DENSE_CONFIG | config)
    sandbox.add_nodes(TWO_NODE_FLEET)
    pods.start_engine_pods(sandbox, replica, model=TINY_MODEL)
    failure = pods.wait_for_termination(sandbox, "a", START_TIMEOUT_SECONDS)
    assert (failure.cause, expected_message in failure.message) == (expected_cause, True), failure


def test_launcher_fails_follower_pod_when_worker_is_killed(sandbox, tmp_path):
    publish_random_model(sandbox, tmp_path, DENSE_CONFIG)
    sandbox.add_nodes(TWO_NODE_FLEET)
    pods.start_engine_pods(
        sandbox, build_replica("a", "b", engine=FLOAT32_ENGINE, exact=False), model=TINY_MODEL
    )
    wait_until(lambda: pods.is_ready(sandbox, "b"), START_TIMEOUT_SECONDS)
    descendants = sandbox.kubelet.container("b").find_init_process().children(recursive=True)
    (worker,) = [process for process in descendants if process.name().startswith("VLLM::Worker")]
    pods.record_oom_kill(sandbox, "b")
    worker.kill()
    failure = pods.wait_for_termination(sandbox, "b")
    assert (failure.cause, failure.secondary) == ("HostMemory", False)
