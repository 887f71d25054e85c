"""containerd and a real kubelet, registered with a control plane. Must run under contained.sh."""

import contextlib
import functools
import json
import os
import resource
import socket
import subprocess
from pathlib import Path

from tests.sandbox.control_plane import API_SERVICE_IP, SERVICE_RANGE
from tests.sandbox.network import GATEWAY, Relay
from tests.sandbox.processes import Process, find_tool
from tests.sandbox.waiting import wait_until

NODE_NAME = "contained"
PAUSE_IMAGE = "localhost/base/pause"
CNI_PLUGINS = Path("/usr/lib/cni")

_CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
_CONTAINERD_CONFIG = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{CNI_PLUGINS}"
conf_dir = "/run/cni"
"""
_IPAM_CONFIG = {
    "type": "host-local",
    "subnet": "198.18.0.0/24",
    "routes": [{"dst": SERVICE_RANGE, "gw": GATEWAY}],
}
_CNI_CONFIG = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "bridge", "bridge": "pods", "ipam": _IPAM_CONFIG}],
}
_KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},  # ignores the sysctls that it cannot set
    "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
    "cgroupDriver": "cgroupfs",
    "address": GATEWAY,
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    # Nothing outside this network namespace can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


@contextlib.contextmanager
def run_real_node(control_plane, archives, log_directory):
    if socket.gethostname() != NODE_NAME or os.access("/proc/sys/vm/overcommit_memory", os.W_OK):
        raise RuntimeError("a kubelet may run only under contained.sh")
    for command in (
        "link add name pods type bridge",
        f"address add {GATEWAY}/24 dev pods",
        "link set pods up",
        f"address add {API_SERVICE_IP}/32 dev lo",  # there is no kube-proxy
    ):
        subprocess.run([find_tool("ip"), *command.split()], check=True)
    Path("/run/cni").mkdir()
    Path("/run/cni/pods.conflist").write_text(json.dumps(_CNI_CONFIG))
    Path("/run/containerd.toml").write_text(_CONTAINERD_CONFIG)
    Path("/run/kubelet.json").write_text(json.dumps(_KUBELET_CONFIG))
    connect_to_api_server = functools.partial(socket.create_connection, ("127.0.0.1", control_plane.port))
    kubelet = [find_tool("kubelet"), "--config=/run/kubelet.json", f"--kubeconfig={control_plane.kubeconfig}"]
    with (
        contextlib.closing(Relay(socket.create_server((API_SERVICE_IP, 443)), connect_to_api_server)),
        Process(["containerd", "--config=/run/containerd.toml"], log_directory / "containerd.log"),
    ):
        wait_until(_CONTAINERD_SOCKET.exists, description="containerd")
        for archive in archives:
            subprocess.run(["ctr", "--namespace=k8s.io", "images", "import", archive], check=True)
        with Process([*kubelet, f"--node-ip={GATEWAY}"], log_directory / "kubelet.log") as process:
            wait_until(lambda: process.check() or control_plane.api.get("Node", NODE_NAME), 60, "the kubelet")
            control_plane.kubectl("wait", f"node/{NODE_NAME}", "--for=condition=Ready", "--timeout=60s")
            # No node lifecycle controller runs to remove the initial not-ready taint.
            control_plane.api.patch("Node", NODE_NAME, {"spec": {"taints": None}})
            yield NODE_NAME
