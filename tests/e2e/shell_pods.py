"""Runs shell commands in a pod without the operator. The pod has a private network and vLLM on the CPU."""

import contextlib

from tests.sandbox.client import fetch_text
from tests.sandbox.deployments import START_TIMEOUT_SECONDS
from tests.sandbox.waiting import wait_until


def run_script(sandbox, name, script, *args):
    sandbox.kubelet.policy = lambda pod: "run"
    (node,) = sandbox.add_nodes({"nodes": [{"name": name, "gpus": [{"product": "A4000"}]}]}, report=False)
    container = {
        "name": "shell",
        "image": "engine",
        "command": ["bash", "-c", script.replace("$", "$$"), "-", *args],
        "env": [{"name": "VLLM_HOST_IP", "value": "127.0.0.1"}],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    spec = {"nodeName": node, "restartPolicy": "Never", "containers": [container]}
    spec["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    sandbox.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    return sandbox.kubelet.container(name).process


def wait_until_serving(sandbox, name, port=8000):
    """Return the pod's URL once /health responds."""
    url, process = sandbox.forward(f"pod/{name}", port), sandbox.kubelet.container(name).process

    def is_healthy():
        process.check()
        with contextlib.suppress(OSError):
            return fetch_text(f"{url}/health") is not None

    wait_until(is_healthy, START_TIMEOUT_SECONDS, f"{name} to serve")
    return url


def build_stock_vllm_command(model, tp_size):
    """Return a `vllm serve` command that does not load the Shardwright plugin."""
    flags = "--dtype float32 --enforce-eager --max-model-len 512"
    return f"VLLM_PLUGINS=cpu_plugin exec vllm serve {model} -tp {tp_size} {flags}"
