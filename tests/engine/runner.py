"""The jobs that the harness runs in its forks: starting an engine on gloo ranks and computing logprobs."""

import os
import socket
from functools import partial

from shardwright.translator.patch import PATCH_KEY, WORKER_EXTENSION
from tests.engine.fork_server import run_forked

PROMPT_LENGTH = 21
DECODE_TOKEN_COUNT = 3
MAX_LOGPROBS = 256  # per position; covers a tiny model's whole vocabulary
ENGINE_DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
    "max_logprobs": MAX_LOGPROBS,
    "kv_cache_memory_bytes": 32 << 20,
    "distributed_executor_backend": "external_launcher",
    "use_tqdm_on_load": False,
    "seed": 0,
}


def run_on_ranks(count, function):
    import torch.distributed

    # Binding here and not in rank 0 keeps the store on loopback and avoids a race for the port.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ.update(
        WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    stores = []

    def run_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        if rank == 0:
            store_options = {
                "is_master": True,
                "wait_for_workers": False,
                "master_listen_fd": listener.fileno(),
            }
            stores.append(torch.distributed.TCPStore("127.0.0.1", port, **store_options))
        return function()

    with listener:
        return run_forked([partial(run_rank, rank) for rank in range(count)])


def build_engine_arguments(directory, tp_size, patch, vllm_args):
    arguments = ENGINE_DEFAULTS | {"model": directory, "tensor_parallel_size": tp_size}
    if patch is not None:
        arguments["additional_config"] = {PATCH_KEY: patch.model_dump(mode="json")}
        arguments["worker_extension_cls"] = WORKER_EXTENSION
    return arguments | vllm_args


def run_engine(directory, inspect, tp_size, patch, setup_steps, vllm_args):
    from vllm import LLM, EngineArgs
    from vllm.model_executor.model_loader import get_model_cls

    for step in setup_steps:
        step()
    arguments = build_engine_arguments(directory, tp_size, patch, vllm_args)
    if tp_size > 1:  # import the model's code once, not on every rank
        get_model_cls(EngineArgs(**arguments).create_model_config())
    engines = []  # referenced until the fork exits, which is faster than a shutdown

    def start_and_inspect():
        engines.append(LLM(**arguments))
        return inspect(engines[0])

    return run_on_ranks(tp_size, start_and_inspect)


def enable_layerwise_reload():
    """Select the reload mode that vLLM uses for models that it cannot reload directly."""
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def compute_logprobs_after_reload(llm):
    """Overwrite the weights, as sleep level 2 discards them, then reload and compute logprobs."""
    llm.apply_model(lambda model: [parameter.data.fill_(1) for parameter in model.parameters()] and None)
    llm.collective_rpc("reload_weights")
    return compute_logprobs(llm)


def make_prompt_tokens(vocab_size):
    return [(37 * index + 11) % vocab_size for index in range(PROMPT_LENGTH)]


def compute_logprobs(llm, prompt=None):
    """Return `{token: logprob}` for each prompt position and each of a few decode steps."""
    from vllm import SamplingParams

    vocab_size = llm.llm_engine.model_config.get_vocab_size()
    count = min(vocab_size, MAX_LOGPROBS)
    prompt = prompt or {"prompt_token_ids": make_prompt_tokens(count)}
    sampling = SamplingParams(
        temperature=0,
        max_tokens=DECODE_TOKEN_COUNT,
        ignore_eos=True,
        logprobs=count,
        prompt_logprobs=count,
        detokenize=False,
    )
    [result] = llm.generate(prompt, sampling, use_tqdm=False)
    positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [{token: entry.logprob for token, entry in position.items()} for position in positions]
