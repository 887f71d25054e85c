"""The declarative description of what a remedy changes in a model. This module does not import torch.

A remedy is a workaround, such as zero-padding, for a model size that vLLM cannot shard or run. The front end
is the vLLM process that builds the config and starts the workers.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwright.plugin.axis import Axis
from shardwright.plugin.errors import PluginError
from shardwright.translator.patch import Remedy

# The prefix of names in a decoder layer. It excludes the layers of multimodal encoders.
DECODER_LAYER_PATTERN = r"(?:(?:model|language_model|thinker|backbone)\.)*layers\.(?P<layer>\d+)\."


@dataclass(frozen=True)
class Linear:
    """A linear layer, by its name without `.weight`. Its bias, scales and zero points are padded too."""

    pattern: str
    rows: Axis | None = None  # output features
    columns: Axis | None = None  # input features


@dataclass(frozen=True)
class Stacked:
    """One projection of all of a layer's experts in one tensor, with suffixes as in `down_proj_bias`."""

    pattern: str
    rows: Axis | None = None
    columns: Axis | None = None
    transposed: bool = False  # stored as [expert, input, output]
    separable: bool = False  # the model also loads `3.gate_proj.weight`, `3.up_proj.weight` and so on


@dataclass(frozen=True)
class Plain:
    """Any other tensor, by its full name. `axis` applies to dimension `dim`, and padding is `fill`."""

    pattern: str
    axis: Axis
    dim: int = 0
    fill: float = 0.0


@dataclass(frozen=True)
class Keep:
    """A tensor that the remedy does not affect."""

    pattern: str


WeightRule = Linear | Stacked | Plain | Keep


@dataclass(frozen=True)
class Built:
    """A size that the modules matching `modules` must have after construction, in `attribute`.

    The fraction `1 - before / after` of those modules' parameters is reported as the remedy's extra bytes.
    """

    modules: str
    attribute: str  # may be dotted
    before: int
    after: int | Callable[[int], int]  # or a function of the tensor-parallel size


@dataclass(frozen=True)
class Change:
    """The effect of one remedy on one model.

    Patterns are regular expressions for the part of a name after its decoder layer's prefix. Those in `rules`
    and `built` must match all of it, and `scope` its start.
    """

    config: Mapping[str, Any] = field(default_factory=dict)  # values to set in the text config
    scope: str | None = None  # every tensor that matches must also match a rule
    rules: tuple[WeightRule, ...] = ()
    layers: Container[int] | None = None  # decoder layer indices; None for all
    built: tuple[Built, ...] = ()
    configure: Callable[[Any], None] | None = None  # called with the VllmConfig, in the front end
    install: Callable[[], None] | None = None  # called in each worker, before the model is built
    finish: Callable[[Any], None] | None = None  # called with the built model, before weights load
    collective: Callable[[], object] | None = None  # runs one added collective, for timing

    def covers_layer(self, layer: int) -> bool:
        return self.layers is None or layer in self.layers


# Returns the change for a remedy, given the unpadded text config.
RemedyHandler = Callable[[Remedy, Any], Change]
# Returns decoder layer indices, given the unpadded text config.
LayerSelector = Callable[[Any], Container[int]]


@dataclass(frozen=True)
class ModelFamily:
    """The remedy handlers, by remedy name, of architectures that share their module names."""

    handlers: Mapping[str, RemedyHandler]
    layer_pattern: str = DECODER_LAYER_PATTERN
    aliases: tuple[str, ...] = ()  # the names that vLLM may substitute for the architecture


def require(remedy: Remedy, **sizes: int) -> None:
    """Raise `PluginError` unless each of the model's `sizes` equals its entry in `remedy.before`."""
    for name, size in sizes.items():
        if remedy.before.get(name) != size:
            raise PluginError(
                f"{remedy.name} was planned for {name} = {remedy.before.get(name)}, "
                f"but this model has {size}; plan again for this model and revision"
            )
