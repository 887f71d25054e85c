"""A test-only vLLM plugin that implements in plain torch the CPU operators that the CUDA wheel lacks.

Configs, model code, weight loading, the scheduler, the executors and the HTTP server are unmodified vLLM.
"""

import importlib
import os
import pkgutil

import torch

from tests.engine import operators

DEFAULT_CACHE_BYTES = 128 << 20
# Imported before the engine forks, so that its processes share the import time and memory.
WORKER_MODULES = (
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
)


def register():
    select_portable_runner()
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}").install()
    patch_device_count()
    reduce_startup_cost()


def select_portable_runner():
    """Report an unknown CPU architecture: on x86, vLLM requires triton-cpu and its C++ GEMMs."""
    from vllm.platforms.interface import CpuArchEnum, Platform

    Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.ops._C.gelu_quick = None  # looked up when its layer is built, but never called here
    torch.ops._C.init_cpu_memory_env = lambda memory_nodes: None


def patch_device_count():
    """Count `CUDA_VISIBLE_DEVICES`. vLLM uses the count to determine which ranks share a node."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.device_count = classmethod(lambda cls: len(os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")))


def reduce_startup_cost():
    """Fork where vLLM would spawn, and default to a small KV cache, not a share of host memory."""
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import system_utils

    update_config = CpuPlatform.check_and_update_config

    def update_for_forking(cls, config):
        update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        if config.cache_config.kv_cache_memory_bytes is None:
            config.cache_config.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES
        if config.kv_transfer_config is not None:
            config.kv_transfer_config.kv_buffer_device = "cpu"
        for name in WORKER_MODULES:
            importlib.import_module(name)

    CpuPlatform.check_and_update_config = classmethod(update_for_forking)
    system_utils.cuda_is_in_bad_fork = lambda: False
    registry._run_in_subprocess = lambda inspect: inspect()
