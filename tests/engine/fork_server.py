"""A process that imports vLLM once and forks for each job: the import is slower than running a tiny model.

Run it as `python -m tests.engine.fork_server [GPU_PRODUCT]`. It reads one pickled job's path per line.
"""

import ctypes
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

PR_SET_PDEATHSIG = 1
COMMON_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.layers.quantization.fp8",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.v1.executor.uniproc_executor",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
)
GPU_MODULES = (
    "vllm.engine.arg_utils",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.v1.attention.backends.flashinfer",
    "vllm.v1.attention.backends.flex_attention",
)


class EngineFailure(Exception):
    """A job raised an exception or its process died. The message is the traceback."""


def set_parent_death_signal():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def run_forked(jobs):
    """Run `jobs` concurrently in forked processes and return their results. A failure kills the rest."""

    def run_job(job, results):
        set_parent_death_signal()
        try:
            results.send((True, job()))
        except BaseException:
            results.send((False, traceback.format_exc()))
        sys.stdout.flush()
        os._exit(0)  # skips vLLM's slow shutdown

    context = multiprocessing.get_context("fork")
    processes, pending, results = [], {}, {}
    try:
        for index, job in enumerate(jobs):
            receiver, sender = context.Pipe(duplex=False)
            processes.append(context.Process(target=run_job, args=(job, sender)))
            processes[-1].start()
            sender.close()
            pending[receiver] = index
        while pending:
            for receiver in multiprocessing.connection.wait(pending):
                index = pending.pop(receiver)
                try:
                    succeeded, results[index] = receiver.recv()
                except EOFError:
                    raise EngineFailure(f"process {index} died") from None
                if not succeeded:
                    raise EngineFailure(results[index])
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[index] for index in range(len(processes))]


def warm_caches():
    """Fill the caches that every forked engine would otherwise fill again."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from vllm.model_executor.layers.quantization import get_quantization_config

    get_checkpoint_conversion_mapping("llama")
    get_quantization_config("fp8")


def import_cpu_modules():
    from vllm.plugins import load_general_plugins

    from tests.engine.cpu_plugin import WORKER_MODULES

    load_general_plugins()
    for name in (*WORKER_MODULES, *COMMON_MODULES):
        importlib.import_module(name)


def import_gpu_modules(product):
    """Import vLLM on a fake GPU `product`. It selects kernels and builds layers, but cannot run them."""
    from shardwright.fleet.catalog.catalog import get_gpu_spec
    from tests.oracle import fake_cuda

    fake_cuda.install(get_gpu_spec(product))
    for name in GPU_MODULES:
        importlib.import_module(name)


def serve_jobs(gpu_product=None):
    set_parent_death_signal()
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if gpu_product:
        import_gpu_modules(gpu_product)
    else:
        import_cpu_modules()
    warm_caches()
    gc.freeze()  # otherwise garbage collection in a fork copies every heap page
    for line in sys.stdin:
        path = Path(line.rstrip("\n"))
        try:
            outcome = run_forked([lambda path=path: pickle.loads(path.read_bytes())()])[0]
        except EngineFailure as failure:
            outcome = str(failure)
            path.with_suffix(".error").write_text(outcome)
        else:
            path.with_suffix(".result").write_bytes(pickle.dumps(outcome))
        print("done", file=replies)


if __name__ == "__main__":
    # Imported by name, so that jobs and the server share one EngineFailure class.
    importlib.import_module("tests.engine.fork_server").serve_jobs(*sys.argv[1:])
