"""The remedy handlers of each architecture, built-in and from other packages.

A remedy is a workaround, such as zero-padding, for a model size that vLLM cannot shard or run. Its handler
returns the changes to make to the model. A family is a set of architectures that share module names.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from shardwright.plugin.change import ModelFamily, RemedyHandler
from shardwright.plugin.models import (
    chatglm,
    dense,
    gemma4,
    ling,
    mistral,
    mla,
    moe,
    nemotron_h,
    olmo,
    qwen3_next,
)

_families: dict[str, ModelFamily] = {
    architecture: family
    for module in (chatglm, dense, gemma4, ling, mistral, mla, moe, nemotron_h, olmo, qwen3_next)
    for architecture, family in module.FAMILIES.items()
}
_watchers: list[Callable[[str], None]] = []


def get_model_families() -> Mapping[str, ModelFamily]:
    """Return the family of each architecture that has a remedy handler."""
    return _families


def watch_architectures(watcher: Callable[[str], None]) -> None:
    """Call `watcher` with each registered architecture and alias, and with each that is registered later.

    vLLM loads plugins in no defined order, so `register_remedy` may run before or after this plugin loads.
    """
    _watchers.append(watcher)
    for architecture, family in _families.items():
        for name in (architecture, *family.aliases):
            watcher(name)


def register_remedy(architecture: str, name: str, handler: RemedyHandler) -> None:
    """Register `handler` for the remedy `name` of `architecture`.

    Call it from your package's `vllm.general_plugins` entry point. Raises `ValueError` if the remedy already
    has a different handler.
    """
    family = _families.get(architecture, ModelFamily({}))
    if family.handlers.get(name, handler) is not handler:
        raise ValueError(f"{architecture} already has a remedy called {name}")
    _families[architecture] = replace(family, handlers={**family.handlers, name: handler})
    for watcher in _watchers:
        watcher(architecture)
