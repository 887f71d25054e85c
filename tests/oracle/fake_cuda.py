"""Fakes a GPU and its process groups, so that the CUDA build of vLLM can construct a model."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

DRIVER_CALLS = (
    "cuGetProcAddress_v2",
    "cuPointerGetAttribute",
    "cuTensorMapEncodeTiled",
    "cuDriverGetVersion",
)
CUDA_ERROR_NO_DEVICE = 100


def install(gpu_spec):
    """Fake a GPU of `gpu_spec`. Call before importing vLLM, which reads the compute capability once."""
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps real Triton, which hybrid models import
    _load_stub_driver()
    _fake_device_properties(gpu_spec)
    _select_cuda_platform()
    _fake_process_groups()


def _load_stub_driver():
    source = "\n".join(f"int {call}() {{ return {CUDA_ERROR_NO_DEVICE}; }}" for call in DRIVER_CALLS)
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "libcuda.so.1")
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
        subprocess.run(build, input=source, text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _fake_device_properties(gpu_spec):
    import torch

    major, minor = divmod(gpu_spec.capability, 10)
    properties = SimpleNamespace(
        name=gpu_spec.product,
        major=major,
        minor=minor,
        total_memory=gpu_spec.memory_bytes,
        shared_memory_per_block_optin=gpu_spec.shared_memory_bytes,
        multi_processor_count=128,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.get_device_name = lambda *_, **__: gpu_spec.product


def _select_cuda_platform():
    from vllm.utils import import_utils

    # These need a real driver even to import.
    has_module = import_utils._has_module
    import_utils._has_module = lambda name: name not in ("humming", "nixl_ep") and has_module(name)

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    assert platforms.current_platform.is_cuda()
    type(platforms.current_platform).device_count = classmethod(lambda _: 1024)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a subprocess would not have the fake GPU


def _fake_process_groups():
    import torch
    from vllm.distributed import parallel_state

    new_group, init = torch.distributed.new_group, parallel_state.GroupCoordinator.__init__
    no_communicators = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
    torch.distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    parallel_state.GroupCoordinator.__init__ = lambda *args, **kwargs: init(
        *args, **kwargs | no_communicators
    )
    parallel_state._node_count = lambda _: 1


class _NoOpStream:
    """A CUDA stream or event whose methods do nothing."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _name):
        return lambda *_, **__: None


def redirect_cuda_to_meta():
    """Return a context manager that redirects CUDA allocations to the meta device. Call in a fork."""
    import torch

    torch.cuda.Stream = torch.cuda.Event = _NoOpStream
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0

    def redirect_device(device):
        return "meta" if isinstance(device, str | torch.device) and "cuda" in str(device) else device

    class CudaToMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if (device := kwargs.get("device")) is not None:
                kwargs["device"] = "meta" if isinstance(device, int) else redirect_device(device)
            return function(*(map(redirect_device, args) if function is torch.Tensor.to else args), **kwargs)

    return CudaToMeta()
