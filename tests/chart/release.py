"""Installs the chart in a sandbox: either the whole release, or only its ServiceAccounts and RBAC."""

import json
import os
import subprocess

import yaml

from generators.helm import CHART, NAMESPACE, run_helm_template
from shardwright.fleet.loader import load_node_reports
from tests.agent import fake_nvml
from tests.sandbox.api import Api, ApiError
from tests.sandbox.processes import REPOSITORY, find_tool
from tests.sandbox.waiting import wait_until

_NAMESPACED_ACCESS_KINDS = ("ServiceAccount", "Role", "RoleBinding")
_CLUSTER_ACCESS_KINDS = (
    "ClusterRole",
    "ClusterRoleBinding",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
)


def render_chart(values=None, namespace=NAMESPACE):
    """Return the chart's objects other than the CRDs, by (kind, name)."""
    text = run_helm_template({"crds": {"install": False}} | (values or {}), namespace)
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(body["kind"], body["metadata"]["name"]): body for body in objects}


class ServiceAccounts:
    """Installs the chart's ServiceAccounts, roles and admission policies for the lifetime of a sandbox.

    `models` is the chart's `models` section, which determines the host paths that the operator may mount.
    """

    def __init__(self, sandbox, **models):
        self._sandbox, self._control_plane = sandbox, sandbox.control_plane
        for (kind, name), body in render_chart({"models": models}, sandbox.namespace).items():
            if kind in _NAMESPACED_ACCESS_KINDS + _CLUSTER_ACCESS_KINDS:
                sandbox.api.apply(body)
            if kind in _CLUSTER_ACCESS_KINDS:
                sandbox.callback(sandbox.api.delete, kind, name)
        self.operator = self._control_plane.create_kubeconfig(sandbox.namespace, "shardwright-operator")
        service_account = {"kind": "ServiceAccount", "metadata": {"name": "probe"}}
        gpu_node = {
            "apiVersion": "shardwright.dev/v1alpha1",
            "kind": "GPUNode",
            "metadata": {"name": "probe"},
        }
        for account, body in (("operator", service_account), ("agent", gpu_node)):
            api = self.create_client(
                self._control_plane.create_token(sandbox.namespace, f"shardwright-{account}")
            )
            wait_until(
                lambda api=api, body=body: _is_denied_by_policy(api, body),
                description=f"the {account}'s policy",
            )

    def write_agent_kubeconfig(self, node):
        return self._control_plane.write_kubeconfig(
            f"{self._sandbox.namespace}-{node}", self.create_agent_token(node)
        )

    def create_agent_token(self, node):
        """Return a token bound to the Node. Like the token of an agent pod, it carries the node's name."""
        api = self._sandbox.api
        spec = {
            "expirationSeconds": 86_400,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node},
        }
        path = api.path("ServiceAccount", "shardwright-agent", subresource="token")
        return api.call("POST", path, {"spec": spec})["status"]["token"]

    def create_client(self, token):
        return Api(self._control_plane.url, token, self._control_plane.ca_file, self._sandbox.namespace)


def _is_denied_by_policy(api, body):
    try:
        api.create(body, dryRun="All")
    except ApiError as error:
        return "ValidatingAdmissionPolicy" in error.message
    return False


def run_helm(control_plane, *args, values=None):
    result = subprocess.run(
        [find_tool("helm"), f"--namespace={NAMESPACE}", *map(str, args), *(["--values=-"] if values else [])],
        env=os.environ | {"KUBECONFIG": str(control_plane.kubeconfig), "HOME": str(control_plane.directory)},
        input=json.dumps(values),
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise RuntimeError(f"helm {args[0]}: {result.stderr.strip()}")
    return result.stdout


def install_chart(control_plane, values, chart=REPOSITORY / CHART):
    """Install the release, or upgrade it if it exists."""
    return run_helm(
        control_plane, "upgrade", "--install", "--create-namespace", "shardwright", chart, values=values
    )


def wait_for_rollout(control_plane, *workloads):
    for workload in workloads:
        control_plane.kubectl("rollout", "status", f"--namespace={NAMESPACE}", workload, "--timeout=180s")


def build_fake_nvml_values(fleet, directory):
    """Return `agent` values that mount the fake NVML library from the host, like a real driver."""
    (report,) = load_node_reports(fleet).values()
    env = fake_nvml.write_nvml_environment(report.gpus, directory)
    return {
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumes": [{"name": "driver", "hostPath": {"path": str(directory)}}],
        "volumeMounts": [{"name": "driver", "mountPath": str(directory), "readOnly": True}],
    }
