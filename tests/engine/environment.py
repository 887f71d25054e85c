"""The environment in which the official vLLM wheel runs on a CPU."""

import os
from pathlib import Path

ENGINE_TEST_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY = ENGINE_TEST_DIRECTORY.parent.parent


def get_engine_environment() -> dict[str, str]:
    """Return the environment variables with which vLLM runs on loopback and loads the CPU plugin."""
    return {
        "PYTHONPATH": os.pathsep.join([str(ENGINE_TEST_DIRECTORY / "site"), str(REPOSITORY)]),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        "AWS_EC2_METADATA_DISABLED": "true",  # keeps the AWS SDK in NIXL from querying a metadata server
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
