"""Checks the Kubernetes behavior that other tests rely on the sandbox to reproduce."""

import contextlib
import json
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.sandbox.pod_inputs import expand_variables
from tests.sandbox.processes import REPOSITORY, is_alive
from tests.sandbox.waiting import wait_until

pytestmark = pytest.mark.cluster

SERVE_HOSTNAME_SCRIPT = "cd /tmp; echo $HOSTNAME > index.html; exec python -m http.server 8000"


def build_pod(name, script="", spec=None, **container):
    container = {"name": "main", "image": "any", "command": ["sh", "-c", script], **container}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": "test"}},
        "spec": {"restartPolicy": "Never", "containers": [container], **(spec or {})},
    }


def get_pod_status(sandbox, name):
    return sandbox.api.get("Pod", name)["status"]


def wait_for_container_state(sandbox, name, kind):
    return wait_until(
        lambda: get_pod_status(sandbox, name).get("containerStatuses", [{}])[0].get("state", {}).get(kind)
    )


def is_ready(sandbox, name):
    conditions = get_pod_status(sandbox, name).get("conditions", ())
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


@pytest.fixture
def running_sandbox(sandbox):
    sandbox.kubelet.policy = lambda pod: "run"
    sandbox.add_nodes("2xA4000")
    return sandbox


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$(A)-$(B)", "1-$(B)"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$1"),
        ("$A $( $", "$A $( $"),
        ("$(A$(A))", "$(A$(A))"),
    ],
)
def test_expand_variables_matches_kubernetes(text, expected):
    assert expand_variables(text, {"A": "1"}) == expected


def test_scheduler_counts_gpus_and_kubelet_reports_finished_pod(sandbox):
    sandbox.add_nodes("2xA4000")
    two_gpus = {"limits": {"nvidia.com/gpu": 2}}
    sandbox.api.create(build_pod("first", resources=two_gpus))
    wait_until(lambda: is_ready(sandbox, "first"))
    sandbox.api.create(build_pod("second", resources=two_gpus))
    wait_until(lambda: "Insufficient nvidia.com/gpu" in json.dumps(get_pod_status(sandbox, "second")))

    sandbox.kubelet.finish_pod("first", 3, "failure message", log="final log line")
    assert get_pod_status(sandbox, "first")["phase"] == "Failed"
    assert wait_for_container_state(sandbox, "first", "terminated")["message"] == "failure message"
    assert sandbox.kubectl("logs", "first") == "final log line"
    wait_until(lambda: is_ready(sandbox, "second"))


def test_kubelet_reconnects_after_api_server_restart(sandbox):
    sandbox.add_nodes("A4000")
    sandbox.control_plane.stop_api_server()
    sandbox.control_plane.start_api_server()
    sandbox.api.create(build_pod("late", spec={"nodeName": "node0"}))
    wait_until(lambda: is_ready(sandbox, "late"))
    sandbox.api.delete("Pod", "late")
    wait_until(lambda: not sandbox.api.get("Pod", "late"))


def test_pod_gets_environment_volumes_and_termination_message(running_sandbox):
    env = [
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "secret", "key": "key"}}},
        {"name": "BOTH", "value": "$(KEY)@$(IP)"},
    ]
    script = "echo $BOTH; cat /keys/key; touch /tmp/x || echo -n locked > /dev/termination-log; exit 7"
    volumes = {"volumes": [{"name": "keys", "secret": {"secretName": "secret", "optional": True}}]}
    mounts = [{"name": "keys", "mountPath": "/keys"}]
    security_context = {"readOnlyRootFilesystem": True}
    running_sandbox.api.create(
        build_pod("job", script, volumes, env=env, volumeMounts=mounts, securityContext=security_context)
    )
    wait_until(
        lambda: (
            wait_for_container_state(running_sandbox, "job", "waiting")["reason"]
            == "CreateContainerConfigError"
        )
    )

    running_sandbox.kubectl("create", "secret", "generic", "secret", "--from-literal=key=s3cret")
    terminated_state = wait_for_container_state(running_sandbox, "job", "terminated")
    assert (terminated_state["exitCode"], terminated_state["message"]) == (7, "locked")
    assert running_sandbox.api.log("job").startswith(
        f"s3cret@{get_pod_status(running_sandbox, 'job')['podIP']}\ns3cret"
    )


def test_pods_have_separate_networks_and_reach_services(running_sandbox):
    probe = {"httpGet": {"path": "/", "port": 8000}, "periodSeconds": 1}
    for name in "ab":
        running_sandbox.api.create(
            build_pod(
                name, SERVE_HOSTNAME_SCRIPT, {"hostname": name, "subdomain": "peers"}, readinessProbe=probe
            )
        )
    for name, extra in (("web", {}), ("peers", {"clusterIP": "None"})):
        spec = {"selector": {"app": "test"}, "ports": [{"port": 80, "targetPort": 8000}], **extra}
        running_sandbox.api.create(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
        )
    url = running_sandbox.forward("service/web", 80)
    responses = set()

    def have_both_pods_responded():
        with contextlib.suppress(OSError):
            responses.add(urllib.request.urlopen(url).read())
        return responses == {b"a\n", b"b\n"}

    wait_until(have_both_pods_responded)
    fetch_script = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], timeout=5).read().decode())"
    container = running_sandbox.kubelet.container("a")
    pod_url = f"http://b.peers.{running_sandbox.namespace}.svc:8000"
    assert (
        wait_until(lambda: container.execute(["python", "-c", fetch_script, pod_url]).stdout.strip()) == "b"
    )
    assert container.execute(["python", "-c", fetch_script, "http://web"]).stdout.strip() in ("a", "b")
    assert "default" not in container.execute(["cut", "-f2", "/proc/net/route"]).stdout.replace(
        "00000000", "default"
    )


def test_deletion_runs_prestop_hook_then_sigterm_then_sigkill(running_sandbox):
    script = "trap 'echo term' TERM; echo up; while :; do sleep 0.1; done"
    hook = {"preStop": {"exec": {"command": ["sh", "-c", "echo hook >> /proc/1/fd/1"]}}}
    running_sandbox.api.create(
        build_pod("ignores-sigterm", script, {"terminationGracePeriodSeconds": 2}, lifecycle=hook)
    )
    process = running_sandbox.kubelet.container("ignores-sigterm").process
    wait_until(process.log)
    started = time.monotonic()
    running_sandbox.api.delete("Pod", "ignores-sigterm")
    wait_until(lambda: not running_sandbox.api.get("Pod", "ignores-sigterm"))
    assert process.log().split() == ["up", "hook", "term"]
    assert process.wait() == 137
    assert time.monotonic() - started >= 2


def test_failed_liveness_probe_restarts_container(running_sandbox):
    probe = {"tcpSocket": {"port": 1}, "failureThreshold": 1, "initialDelaySeconds": 1}
    script = "trap exit TERM; while :; do sleep 0.1; done"
    running_sandbox.api.create(
        build_pod("unhealthy", script, {"restartPolicy": "Always"}, livenessProbe=probe)
    )
    wait_until(
        lambda: (
            get_pod_status(running_sandbox, "unhealthy").get("containerStatuses", [{}])[0].get("restartCount")
        )
    )


OWNER_SCRIPT = """
import signal, time
from tests.sandbox.control_plane import ControlPlane
from tests.sandbox.sandbox import Sandbox
from tests.sandbox.test_sandbox import build_pod
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
with ControlPlane(crds=False) as plane, Sandbox(plane) as sandbox:
    sandbox.kubelet.policy = lambda pod: "run"
    sandbox.add_nodes("A4000", report=False)
    sandbox.api.create(build_pod("daemon", "setsid sleep 600 & sleep 600"))
    sandbox.kubelet.container("daemon")
    time.sleep(0.5)
    print(plane.directory, sandbox.directory, flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_sandbox_cleans_up_when_owner_is_signaled(signal_number):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER_SCRIPT], cwd=REPOSITORY, stdout=subprocess.PIPE
    ) as owner:
        directories = owner.stdout.readline().decode().split()
        descendants = psutil.Process(owner.pid).children(recursive=True)
        names = {process.name() for process in descendants}
        owner.send_signal(signal_number)
    assert {"etcd", "kube-apiserver", "sleep"} <= names
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert [directory for directory in directories if Path(directory).exists()] == []
