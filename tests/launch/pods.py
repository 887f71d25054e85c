"""Creates engine pods directly, without the operator."""

from shardwright.launch import assignment as protocol
from shardwright.launch.assignment import Assignment, Termination
from tests.sandbox.waiting import wait_until

# The sandbox gives a container no cgroup of its own, so an emptyDir volume replaces it.
_MOUNTS = {"tmp": "/tmp", "shm": "/dev/shm", "cgroup": "/sys/fs/cgroup"}


def start_engine_pods(sandbox, replica, env=None, command=("shardwright", "launch"), **serving_config):
    """Create one pod per node of `replica`, with the node's name."""
    sandbox.kubelet.policy = lambda pod: "run"
    service_spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"app": "engine"}}
    sandbox.api.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "ranks"}, "spec": service_spec}
    )
    for node in reversed(replica.nodes):  # followers first, so that they wait for the leader's DNS record
        leader = f"{replica.nodes[0]}.ranks.{sandbox.namespace}.svc"
        assignment = Assignment(replica=replica, node=node, leader=leader, **{"model": "m"} | serving_config)
        sandbox.api.create(_build_pod(assignment, env or {}, command))


def _build_pod(assignment, env, command):
    container = {
        "name": "engine",
        "image": "engine",
        "command": command,
        "env": [
            *(
                {"name": name, "value": value}
                for name, value in (env | {protocol.ASSIGNMENT_ENV: assignment.encode()}).items()
            ),
            {"name": protocol.POD_IP_ENV, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ],
        "resources": {"limits": {"nvidia.com/gpu": len(assignment.gpus)}},
        "readinessProbe": {
            "httpGet": {"path": protocol.READY_PATH, "port": protocol.PROBE_PORT},
            "periodSeconds": 1,
        },
        "securityContext": {"readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in _MOUNTS.items()],
    }
    shm_volume = {"medium": "Memory", "sizeLimit": assignment.shared_memory_bytes}
    spec = {
        "containers": [container],
        "volumes": [{"name": name, "emptyDir": shm_volume if name == "shm" else {}} for name in _MOUNTS],
        "nodeSelector": {"kubernetes.io/hostname": assignment.node},
        "hostname": assignment.node,
        "subdomain": "ranks",
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": assignment.termination_grace_period_seconds,
    }
    metadata = {"name": assignment.node, "labels": {"app": "engine"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def record_oom_kill(sandbox, name):
    (sandbox.kubelet.get_pod_record(name).directory / "volumes/cgroup/memory.events").write_text(
        "oom 1\noom_kill 1\n"
    )


def _get_container_status(sandbox, name):
    return sandbox.api.get("Pod", name)["status"].get("containerStatuses", [{"state": {}, "ready": False}])[0]


def is_ready(sandbox, name):
    container = _get_container_status(sandbox, name)
    assert "terminated" not in container["state"], container["state"]
    return container["ready"]


def wait_for_termination(sandbox, name, timeout=60):
    terminated_state = wait_until(
        lambda: _get_container_status(sandbox, name)["state"].get("terminated"), timeout
    )
    assert terminated_state["exitCode"] == 1
    return Termination.decode(terminated_state["message"])
