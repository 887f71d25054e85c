"""The exception with which the plugin aborts engine startup.

The patch is the planner's list of remedies: workarounds, such as zero-padding, for model sizes that vLLM
cannot shard or run.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class PluginError(RuntimeError):
    """The patch cannot be applied exactly, so the engine must not serve.

    The launcher, which supervises vLLM in its pod, classifies failures by this class name in vLLM's log.
    """


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, such as a remedy's name, to the message of a `PluginError` raised in the block."""
    try:
        yield
    except PluginError as error:
        error.args = (f"{prefix}: {error}",)
        raise
