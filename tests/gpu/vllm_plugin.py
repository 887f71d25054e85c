"""A test-only vLLM plugin. It does nothing unless one of its environment variables is set."""

import os

SHARED_GPU_ENV = "SHARDWRIGHT_TEST_SHARED_GPU"
MISPLACED_REMEDY_ENV = "SHARDWRIGHT_TEST_MISPLACED_REMEDY"
MAX_RANK_COUNT = 8


def register():
    if os.environ.get(SHARED_GPU_ENV):
        map_all_ranks_to_first_gpu()
    if remedy_name := os.environ.pop(MISPLACED_REMEDY_ENV, None):  # forked workers inherit the patch
        from tests.engine.exactness import misplace_columns

        misplace_columns(remedy_name)


def map_all_ranks_to_first_gpu():
    """Run every rank on device 0. Outputs are unaffected, but timings are meaningless."""
    import torch
    from vllm.platforms import current_platform

    platform_class = type(current_platform)
    platform_class.device_count = classmethod(lambda _: MAX_RANK_COUNT)
    torch.accelerator.device_count = lambda: MAX_RANK_COUNT
    platform_class.logical_device_id_to_visible_device_id = classmethod(lambda _, device_id: 0)
    to_physical_id = platform_class.device_id_to_physical_device_id
    platform_class.device_id_to_physical_device_id = classmethod(lambda _, device_id: to_physical_id(0))

    # NCCL rejects two ranks with the same host id and GPU, so each process takes its own host id and
    # NCCL connects them through loopback sockets.
    def set_host_id():
        os.environ["NCCL_HOSTID"] = f"rank-{os.getpid()}"

    set_host_id()
    os.register_at_fork(after_in_child=set_host_id)
