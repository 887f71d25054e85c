"""Code that depends on a pod's service account files and network namespace."""

import pytest

from tests.sandbox.waiting import wait_until

pytestmark = pytest.mark.cluster

NAMESPACE_SCRIPT = """
import os
from shardwright.k8s.client import get_current_namespace
print(get_current_namespace())
os.environ["POD_NAMESPACE"] = "from-env"
print(get_current_namespace())
"""
PROBE_SCRIPT = """
from shardwright.controller.manager import http_server
from shardwright.controller.settings import ListenSettings
from shardwright.launch.probes import get_http_status
port = http_server.start_http_server(ListenSettings(), {"/healthz": lambda: True})
print(*(get_http_status(host, port, "/healthz") for host in ("127.0.0.1", "::1")))
"""


def run_script_in_pod(sandbox, script, **spec):
    sandbox.add_nodes("1x4090")
    sandbox.kubelet.policy = lambda pod: "run"
    container = {"name": "main", "image": "any", "command": ["python3", "-c", script]}
    spec |= {"containers": [container], "restartPolicy": "Never"}
    sandbox.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "script"}, "spec": spec})
    wait_until(lambda: sandbox.api.get("Pod", "script")["status"]["phase"] in ("Succeeded", "Failed"))
    return sandbox.api.log("script").split()


@pytest.mark.parametrize("mounted", [True, False], ids=["token mounted", "token not mounted"])
def test_get_current_namespace_matches_kubectl_in_pod(sandbox, mounted):
    default_namespace = sandbox.namespace if mounted else "default"
    assert run_script_in_pod(sandbox, NAMESPACE_SCRIPT, automountServiceAccountToken=mounted) == [
        default_namespace,
        "from-env",
    ]


def test_http_server_serves_probes_on_ipv4_and_ipv6(sandbox):
    assert run_script_in_pod(sandbox, PROBE_SCRIPT) == ["200", "200"]
