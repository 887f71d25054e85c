"""Node, pod and hub faults. None may allocate a GPU twice, restart a healthy pod or leave an orphan."""

import time

import pytest

from tests.controller.harness import (
    LARGE_MODEL,
    MEDIUM_MODEL,
    build_fleet,
    get_assignment,
    get_label,
    get_name,
    get_uids,
    publish_model,
)
from tests.sandbox.waiting import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def unaffected_deployment(harness):
    """A healthy deployment whose pod must survive every fault. The harness checks for double allocations."""
    harness.add_nodes(build_fleet(("unrelated", 1)))
    harness.create_deployment("unrelated")
    pods = harness.wait_until_ready("unrelated")
    yield
    assert get_uids(harness.list_pods("unrelated")) == get_uids(pods)
    harness.assert_no_orphans()


def partition_by_node(pods, node):
    pods_on_node = [pod for pod in pods if pod["spec"]["nodeName"] == node]
    return pods_on_node, [pod for pod in pods if pod not in pods_on_node]


@pytest.mark.parametrize("status", [503, 429], ids=["down", "rate-limiting"])
def test_hub_outage_delays_only_uncached_models(harness, status):
    harness.add_nodes(build_fleet(("a", 2)))
    publish_model(harness.hub, harness.directory / f"new{status}", f"test/new{status}")
    harness.hub.failure_status = status
    harness.create_deployment(source=f"test/new{status}")
    assert str(status) in harness.wait_for_condition("Planned", "HubUnavailable")["message"]
    harness.create_deployment("known")
    harness.wait_until_ready("known")
    harness.hub.failure_status = None
    harness.wait_until_ready()


def test_node_loss_relocates_replica_once_gpus_are_free(harness):
    harness.add_nodes(build_fleet(("a", 1), ("b", 1)))
    harness.create_deployment(replicas=2)
    (lost,), healthy = partition_by_node(harness.wait_until_ready(), "a")
    harness.disconnect_node("a")
    assert "cannot be relocated" in harness.wait_for_condition("Degraded", "NodeLost")["message"]
    assert harness.get_status()["readyReplicas"] == 1
    harness.add_nodes(build_fleet(("c", 1)))
    harness.wait_for_condition("Ready", "Serving")
    wait_until(lambda: get_name(lost) not in map(get_name, harness.list_pods()))
    harness.reconnect_node("a")
    assert get_uids(healthy) < get_uids(harness.wait_until_ready())


def test_node_loss_replaces_every_pod_of_multi_node_replica(harness):
    harness.add_nodes(build_fleet(("a", 2), ("b", 2)))
    harness.create_deployment(source=LARGE_MODEL)
    old = harness.wait_until_ready()
    harness.add_nodes(build_fleet(("c", 2)))
    harness.disconnect_node("b")
    assert sorted(get_assignment(pod).node for pod in harness.wait_for_new_pods(old, 2)) == ["a", "c"]
    harness.reconnect_node("b")
    harness.wait_until_ready()


def test_stale_agent_blocks_only_new_replicas(harness):
    harness.add_nodes(build_fleet(("a", 2)))
    harness.create_deployment()
    running = harness.wait_until_ready()
    harness.api.patch(
        "GPUNode", "a", {"status": {"heartbeatTime": "2020-01-01T00:00:00Z"}}, subresource="status"
    )
    time.sleep(0.2)
    harness.patch_spec(replicas=2)
    assert "a: no agent heartbeat" in harness.wait_for_condition("Planned", "NoFreeGPUs")["message"]
    harness.assert_pods_unchanged(running)
    harness.report("a")
    assert get_uids(running) < get_uids(harness.wait_until_ready())


def test_gpu_loss_replaces_only_its_replica(harness):
    harness.add_nodes(build_fleet(("a", 3)), dra=True)
    harness.create_deployment(replicas=2)
    victim, healthy = harness.wait_until_ready()
    (lost_gpu,) = get_assignment(victim).gpus
    gpus = harness.api.get("GPUNode", "a")["status"]["gpus"]
    gpus[lost_gpu.index]["fault"] = "Xid 79"
    harness.api.patch("GPUNode", "a", {"status": {"gpus": gpus}}, subresource="status")
    (new,) = harness.wait_for_new_pods([victim, healthy])
    assert get_uids(harness.wait_until_ready()) == get_uids([healthy, new])
    assert get_assignment(new).gpus[0].index != lost_gpu.index


def test_agent_driver_loss_relocates_no_replica(harness):
    harness.add_nodes(build_fleet(("a", 1)), dra=True)
    harness.create_deployment()
    pods = harness.wait_until_ready()
    harness.add_nodes(build_fleet(("b", 1)))
    harness.api.patch(
        "GPUNode", "a", {"status": {"gpus": [], "faults": ["NVML: Unknown Error"]}}, subresource="status"
    )
    harness.assert_pods_unchanged(pods)


def test_follower_crash_replaces_replica_with_root_cause(harness):
    harness.add_nodes(build_fleet(("a", 2), ("b", 2)))
    harness.create_deployment(source=LARGE_MODEL)
    old = leader, follower = sorted(harness.wait_until_ready(), key=get_name)
    harness.fail_pod(leader, "Other", "lost a peer", secondary=True)
    wait_until(lambda: harness.get_status()["readyReplicas"] == 0)
    harness.fail_pod(follower, "Other", "worker died")
    new = harness.wait_for_new_pods(old, 2)
    assert get_uids(harness.wait_until_ready()) == get_uids(new)
    assert len({get_label(pod, "replica") for pod in new}) == 1
    assert [(attempt["message"], attempt["nodes"]) for attempt in harness.get_status()["attempts"]] == [
        ("worker died", [follower["spec"]["nodeName"]])
    ]


@pytest.mark.parametrize("dra", [False, True])
def test_pod_deletion_replaces_replica_without_failed_attempt(harness, dra):
    harness.add_nodes(build_fleet(("a", 2), ("b", 2)), dra=dra)
    harness.create_deployment(source=LARGE_MODEL)
    old = harness.wait_until_ready()
    harness.api.delete("Pod", get_name(old[1]), force=dra)
    assert get_uids(harness.wait_for_new_pods(old, 2)) == get_uids(harness.wait_until_ready())
    assert not harness.get_status()["attempts"]


def test_cleared_status_is_rebuilt_from_pods(harness):
    harness.add_nodes(build_fleet(("a", 4)))
    harness.create_deployment(source=MEDIUM_MODEL, replicas=2)
    pods, before = harness.wait_until_ready(), harness.get_status()
    harness.api.patch("ModelDeployment", "demo", {"status": None}, subresource="status")
    assert get_uids(harness.wait_until_ready()) == get_uids(pods)
    assert all(
        harness.get_status()[key] == before[key] for key in ("placements", "model", "revision", "gpus")
    )


@pytest.mark.parametrize("dra", [False, True])
def test_concurrent_deployments_do_not_share_last_gpus(harness, dra):
    names = [f"concurrent-{index}" for index in range(6)]
    for name in names:
        harness.create_deployment(name, MEDIUM_MODEL)
    harness.add_nodes(build_fleet(("a", 2)), dra=dra)

    def get_final_reasons():
        reason_by_name = {
            name: harness.get_status(name).get("conditions", [{}, {}])[1].get("reason") for name in names
        }
        return (
            sorted(map(str, reason_by_name.values())) == ["NoFreeGPUs"] * (len(names) - 1) + ["Serving"]
            and reason_by_name
        )

    winner = next(name for name, reason in wait_until(get_final_reasons).items() if reason == "Serving")
    assert len(harness.api.list("Pod")) == 2
    harness.api.delete("ModelDeployment", winner)
    names.remove(winner)
    wait_until(get_final_reasons)
