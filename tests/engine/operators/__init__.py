"""Reference implementations of vLLM's CPU operators. The CPU plugin calls each module's `install()`."""

import sys


def replace_operators(*functions):
    """Replace the operator that has each function's name, in every vLLM module that imported it."""
    from vllm import _cpu_ops

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.")]
    for function in functions:
        original = getattr(_cpu_ops, function.__name__)
        for module in modules:
            if getattr(module, "__dict__", {}).get(function.__name__) is original:
                setattr(module, function.__name__, function)


def iter_requests(states, query_starts):
    """Yield each request's batch row, its row in the model runner's state, and its token slice."""
    starts = query_starts.tolist()
    for row, state in enumerate(states.tolist()):
        yield row, state, slice(starts[row], starts[row + 1])
