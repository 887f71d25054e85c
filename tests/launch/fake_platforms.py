"""Fakes a GPU of any vendor in the CUDA build of vLLM, sufficiently to validate an engine config."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

from tests.oracle import fake_cuda

_PLATFORM_CLASSES = {
    "amd": "vllm.platforms.rocm.RocmPlatform",
    "intel": "vllm.platforms.xpu.NonZesXPUPlatform",
}


def install_fake_platform(gpu_spec):
    """Call before vLLM is imported."""
    if gpu_spec.vendor == "nvidia":
        return fake_cuda.install(gpu_spec)
    os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps real Triton
    import torch

    properties = SimpleNamespace(
        name=gpu_spec.product, gcnArchName=gpu_spec.architecture, total_memory=gpu_spec.memory_bytes
    )
    torch.cuda.get_device_properties = torch.xpu.get_device_properties = lambda *_, **__: properties
    if gpu_spec.vendor == "intel":
        kernel_modules = (
            "",
            "._C",
            "._moe_C",
            "._xpu_C",
            ".flash_attn_interface",
            ".rotary",
            ".fused_moe_interface",
            ".moe_shared_fused_interface",
        )
        sys.modules |= {f"vllm_xpu_kernels{name}": mock.MagicMock() for name in kernel_modules}

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: _PLATFORM_CLASSES[gpu_spec.vendor]
    platform = type(platforms.current_platform)
    platform.device_count = classmethod(lambda _: 1024)
    platform.get_device_name = classmethod(lambda *_, **__: gpu_spec.product)
    platform.get_device_total_memory = classmethod(lambda *_, **__: gpu_spec.memory_bytes)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a subprocess would not have these patches
    return None
