"""The device under test: a real NVIDIA GPU, or CPU ranks behind a stand-in NVML."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from shardwright.fleet.node_report import GPUReport, NodeReport
from shardwright.utils.units import GIB, MIB
from tests.agent import fake_nvml
from tests.engine.environment import REPOSITORY, get_engine_environment
from tests.gpu.vllm_plugin import SHARED_GPU_ENV

NODE_NAME = "test-node"
_SCAN_SCRIPT = "from shardwright.agent.scanner import scan_host; print(scan_host().model_dump_json())"
_PLUGIN_DIRECTORY = Path(__file__).with_name("site")
_COMMON_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}
# Every all-reduce implementation other than NCCL over sockets needs one GPU per rank.
_SHARED_GPU_ENV = {
    SHARED_GPU_ENV: "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_SHARED_GPU_ARGS = (
    "--disable-custom-all-reduce",
    "--compilation-config.pass_config.fuse_allreduce_rms=false",
    "--gpu-memory-utilization=0.02",
)
_SMALL_BATCH_ARGS = (
    "--max-num-seqs=4",
    "--max-num-batched-tokens=1024",
    f"--kv-cache-memory-bytes={256 * MIB}",
)
_GPU_BYTES_PER_SERVER, _HOST_BYTES_PER_SERVER = 6 * GIB, 8 * GIB


class NoDeviceError(Exception):
    """This node has no usable NVIDIA GPU."""


@dataclass(frozen=True)
class Device:
    gpu: GPUReport  # as the agent reports it
    env: dict  # for every subprocess
    is_real: bool

    @property
    def max_server_count(self):
        """How many servers with truncated models can run at once."""
        limits = (
            os.cpu_count() * 3 // 4,
            self.gpu.memory_bytes // _GPU_BYTES_PER_SERVER,
            psutil.virtual_memory().total // _HOST_BYTES_PER_SERVER,
        )
        return max(1, min(limits))

    def get_vllm_overrides(self, is_shared):
        """Return the variables and arguments to add to a planned `vllm serve` command.

        `is_shared` is true if other ranks or servers use the GPU at the same time.
        """
        if not self.is_real:
            return {}, ("--dtype=float32", "--enforce-eager", *_SMALL_BATCH_ARGS)
        env = {"CUDA_VISIBLE_DEVICES": self.gpu.uuid}
        if is_shared:
            return env | _SHARED_GPU_ENV, (*_SHARED_GPU_ARGS, *_SMALL_BATCH_ARGS)
        return env, ()

    def write_fleet(self, directory, gpu_count):
        """Write a GPUNode with `gpu_count` copies of the GPU, and return its path."""
        report = NodeReport(gpus=tuple(replicate_gpu(self.gpu, gpu_count)))
        status = report.model_dump(mode="json", exclude_none=True)
        path = directory / f"gpunode-{gpu_count}.json"
        path.write_text(json.dumps({"kind": "GPUNode", "metadata": {"name": NODE_NAME}, "status": status}))
        return path


def replicate_gpu(gpu, count):
    unlinked = {"pci_address": None, "links": None, "peer_access": None}
    return [
        gpu.model_copy(update=unlinked | {"index": index, "uuid": gpu.uuid + (f"-{index}" if index else "")})
        for index in range(count)
    ]


def find_real_device():
    """Return the first GPU in CUDA_VISIBLE_DEVICES, or the first usable one if that is unset."""
    env = _build_env({})
    report = _scan_node(env)
    gpus = [gpu for gpu in report.gpus if gpu.is_usable and gpu.vendor == "nvidia"]
    if (selector := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        first_selector = selector.partition(",")[0]
        gpus = [gpu for gpu in gpus if first_selector in (str(gpu.index), gpu.uuid)]
    if not gpus:
        selection = "" if selector is None else f" in CUDA_VISIBLE_DEVICES={selector}"
        raise NoDeviceError("; ".join([f"NVML shows no usable NVIDIA GPU{selection}", *report.faults]))
    return Device(gpus[0], env | {"CUDA_VISIBLE_DEVICES": gpus[0].uuid}, is_real=True)


def create_cpu_device(directory):
    gpu = GPUReport(index=0, product="NVIDIA RTX A4000", uuid="GPU-0", pci_address="0000:01:00.0", links="X")
    env = _build_env(get_engine_environment() | fake_nvml.write_nvml_environment([gpu], directory))
    return Device(_scan_node(env).gpus[0], env, is_real=False)


def _build_env(overrides):
    env = os.environ | _COMMON_ENV | overrides
    import_paths = [_PLUGIN_DIRECTORY, REPOSITORY, overrides.get("PYTHONPATH"), os.getenv("PYTHONPATH")]
    return env | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in import_paths if path),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]]),  # for ninja
    }


def _scan_node(env):
    return NodeReport.model_validate_json(
        subprocess.check_output([sys.executable, "-c", _SCAN_SCRIPT], env=env)
    )
