"""Builds one rank's model as vLLM does for a real GPU. Call it in a harness that has a `gpu_product`."""

from contextlib import contextmanager
from functools import partial

from tests.engine.runner import build_engine_arguments
from tests.oracle import fake_cuda


@contextmanager
def build_rank_model(directory, tp_size, patch, rank):
    """Yield the model, and a function that loads its weights without repacking them for a kernel."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    from shardwright.plugin.worker import WorkerExtension

    options = {"dtype": "bfloat16", "distributed_executor_backend": "mp"}
    worker = WorkerExtension()
    no_device = fake_cuda.redirect_cuda_to_meta()
    config = EngineArgs(
        **build_engine_arguments(str(directory), tp_size, patch, options)
    ).create_engine_config()
    worker.vllm_config = config
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=tp_size)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        with no_device:
            parallel_state.init_distributed_environment(tp_size, rank, local_rank=0, backend="fake")
            parallel_state.initialize_model_parallel(tp_size, 1, backend="fake")
            worker.init_worker_extension()
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, config.model_config)
        yield model, partial(loader.load_weights, model, config.model_config)
