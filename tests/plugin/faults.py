"""Helpers that alter vLLM in a harness fork, to test how the plugin reacts."""

from pkgutil import resolve_name

import pytest

from shardwright.plugin.hooks.config import PadConfigMixin
from shardwright.plugin.patching import wrap_constructor
from tests.engine.fork_server import EngineFailure


def raises_plugin_error(pattern):
    return pytest.raises(EngineFailure, match=f"PluginError: .*{pattern}")


def unload_plugin():
    """Remove the config hooks, as if vLLM had skipped the plugin's entry point."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    for architecture, hook in list(MODELS_CONFIG_MAP.items()):
        if issubclass(hook, PadConfigMixin):
            MODELS_CONFIG_MAP[architecture] = hook.__bases__[1]


def override_constructor(class_path, override):
    """Override constructor arguments of any `module:Class`, as vLLM or another package could."""
    layer_class = resolve_name(class_path)
    layer_class.__init__ = wrap_constructor(layer_class.__init__, override)
