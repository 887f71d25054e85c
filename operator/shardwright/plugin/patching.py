"""The only way in which the plugin patches vLLM: through a `PatchTarget` whose signature has been verified.

A target is verified when it is first used, which is during engine startup. So a vLLM patch release that
changes a target disables only the remedies that use it.

A remedy is a workaround, such as zero-padding, for a model size that vLLM cannot shard or run.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib.metadata import version
from typing import Any

from shardwright.plugin.errors import PluginError
from shardwright.vllm_compat.patch_targets import PatchTarget
from shardwright.vllm_compat.version import VLLM_SERIES, VLLM_VERSION, is_supported_version

Arguments = Mapping[str, Any]
ArgumentOverride = Callable[[Arguments], Arguments]


@cache
def get_installed_version() -> str:
    return version("vllm")


def check_installed_version() -> None:
    """Raise `PluginError` unless the installed vLLM is a release of the supported series."""
    if not is_supported_version(get_installed_version()):
        raise PluginError(
            f"vLLM {get_installed_version()} is installed, but the plugin supports only the {VLLM_SERIES}.x "
            f"releases; use vLLM {VLLM_VERSION}, or a layout that needs no plugin remedy"
        )


@cache  # also because a target that has been replaced may not have the original signature
def verify_target(target: PatchTarget) -> None:
    """Raise `PluginError` unless `target` is a `PatchTarget` and has its expected signature."""
    if not isinstance(target, PatchTarget):
        raise PluginError(f"cannot patch {target!r}: it is not a member of vllm_compat's PatchTarget")
    if (actual := target.inspect_signature()) != target.expected_signature:
        raise PluginError(
            f"patch target {target.value} changed in vLLM {get_installed_version()}: expected "
            f"{target.expected_signature}, found {actual}; "
            f"use vLLM {VLLM_VERSION}, or a layout that needs no plugin remedy"
        )


def import_owner(target: PatchTarget) -> Any:
    """Verify `target`, and return the module or class that defines it."""
    verify_target(target)
    return target.import_owner()


def import_target(target: PatchTarget) -> Any:
    """Verify `target`, and return its current value."""
    return getattr(import_owner(target), target.attribute_name)


def replace_target(target: PatchTarget, value: Any, *, instance: Any = None) -> None:
    """Verify `target`, and set it to `value` on `instance` or, by default, on its module or class."""
    owner = import_owner(target)
    setattr(owner if instance is None else instance, target.attribute_name, value)


def override_arguments(constructor: PatchTarget, override: ArgumentOverride) -> None:
    """Patch `constructor` to replace the arguments that `override` returns, given all arguments by name.

    vLLM's `register_oot` cannot do this: it matches the exact class name, so it misses subclasses, and it
    covers only pluggable layers.
    """
    replace_target(constructor, wrap_constructor(import_target(constructor), override))


def wrap_constructor(constructor: Callable[..., None], override: ArgumentOverride) -> Callable[..., None]:
    """Return a function that calls `constructor` with its arguments updated by `override`."""
    signature = inspect.signature(constructor, annotation_format=Format.FORWARDREF)

    @wraps(constructor)
    def call_with_overrides(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        overrides = override(call.arguments)
        if unknown_names := overrides.keys() - call.arguments.keys():
            raise PluginError(f"{constructor.__qualname__} has no parameter {min(unknown_names)!r}")
        call.arguments.update(overrides)
        constructor(*call.args, **call.kwargs)

    return call_with_overrides
