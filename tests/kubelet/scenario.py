"""Installs the chart on a real node and reconciles one ModelDeployment.

The argument is a directory of image archives, which also receives the logs.
"""

import shutil
import sys
from pathlib import Path

from generators.helm import NAMESPACE
from shardwright.controller.reasons import Reason
from tests.chart.release import build_fake_nvml_values, install_chart, run_helm, wait_for_rollout
from tests.kubelet.node import run_real_node
from tests.sandbox.control_plane import ControlPlane
from tests.sandbox.deployments import EXAMPLES, get_conditions
from tests.sandbox.processes import REPOSITORY
from tests.sandbox.waiting import wait_until

MODELS_DIRECTORY = "/run/models"


def run_scenario(control_plane, node):
    """There is no engine image, so the scenario ends when the kubelet reports the image pull failure."""
    shutil.copytree(REPOSITORY / "benchmarks/models/qwen3-32b", f"{MODELS_DIRECTORY}/qwen")
    gpu_capacity = {"capacity": {"nvidia.com/gpu": "8"}}  # as a device plugin would advertise
    control_plane.api.patch("Node", node, {"status": gpu_capacity}, subresource="status")
    values = {
        "images": {"pullPolicy": "Never"},
        "models": {"hubEndpoint": "", "allowedHostPaths": [MODELS_DIRECTORY]},
        "agent": build_fake_nvml_values(EXAMPLES / "fleets/a4000.yaml", Path("/run/driver")),
    }
    install_chart(control_plane, values)
    wait_for_rollout(control_plane, "deployment/shardwright-operator", "daemonset/shardwright-agent")
    report = wait_until(
        lambda: (control_plane.api.get("GPUNode", node) or {}).get("status"), 60, "the agent's report"
    )
    assert (len(report["gpus"]), report.get("simulated")) == (8, None), report

    engine_spec = {"pod": {"resources": {"requests": {"cpu": "10m", "memory": "10Mi"}}}}
    spec = {"model": {"source": f"file://{MODELS_DIRECTORY}/qwen"}, "engine": engine_spec}
    resource = {"apiVersion": "shardwright.dev/v1alpha1", "kind": "ModelDeployment"}
    control_plane.api.create(resource | {"metadata": {"name": "qwen"}, "spec": spec})

    def get_status_after_pull_failure():
        status = control_plane.api.get("ModelDeployment", "qwen").get("status", {})
        return get_conditions(status).get("Degraded", {}).get("reason") == Reason.IMAGE_PULL_FAILED and status

    status = wait_until(get_status_after_pull_failure, 180, "the engine's pod to reach the kubelet")
    assert get_conditions(status)["Planned"]["status"] == "True"
    assert status["placements"][0]["hosts"][0]["node"] == node
    pods = control_plane.api.list("Pod", namespace=NAMESPACE)
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0, 0]
    print(control_plane.kubectl("get", "gpunodes,smd,pods", "--all-namespaces"))

    run_helm(control_plane, "uninstall", "shardwright")
    wait_until(
        lambda: not control_plane.api.list("Pod", namespace=NAMESPACE),
        25,
        "the pods to exit within their grace period",
    )


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    with (
        ControlPlane(crds=False) as control_plane,
        run_real_node(control_plane, directory.glob("*.tar"), directory) as node,
    ):
        try:
            run_scenario(control_plane, node)
        except Exception:
            print(control_plane.kubectl("get", "pods,events", "--all-namespaces"))
            print(
                control_plane.kubectl(
                    "logs", "-n", NAMESPACE, "-l", "app.kubernetes.io/name", "--ignore-errors"
                )
            )
            raise
