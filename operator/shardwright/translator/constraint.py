"""The input and the output of a constraint function. `registry.py` exports these types to third parties.

A constraint checks one rule of vLLM about tensor shapes or kernels. A remedy is a vLLM flag or a plugin
change, such as zero padding, that satisfies a violated vLLM constraint. The patch is the list of chosen
remedies.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from shardwright.fleet.types import GPUSpec, Link
from shardwright.model.spec import Model
from shardwright.translator.layout import Layout
from shardwright.translator.patch import Cost


class Context(NamedTuple):
    """A model, a layout and hardware, with the remedies chosen so far applied."""

    model: Model
    layout: Layout
    cards: tuple[GPUSpec, ...]  # every GPU product that must run the same patch, by ascending bandwidth
    dtype: str  # never "auto"
    kv_cache_dtype: str  # "auto" for a KV cache in `dtype`
    link: Link | None = None  # the slowest link within a TP group, if known
    batch: int = 16  # the decode batch size at which remedies are compared
    attention_backend: str | None = None  # set only if the user chose one
    is_kv_cache_dtype_fixed: bool = False  # set by the user, not by the checkpoint
    is_layout_fixed: bool = False  # no remedy may enable expert parallelism
    peer_tensor: int | None = None  # the TP size of the other role in a prefill/decode pair
    padded_vocab_size: int | None = None  # set by the pad-vocabulary remedy
    replicates_encoders: bool = False
    applied_remedies: frozenset[str] = frozenset()

    @property
    def card(self) -> GPUSpec:
        """The GPU product with the lowest memory bandwidth."""
        return self.cards[0]

    @property
    def capability(self) -> int:
        return self.card.capability

    @property
    def tensor(self) -> int:
        return self.layout.tensor

    @property
    def head_tp_sizes(self) -> tuple[int, ...]:
        """The TP sizes that must divide the heads: prefill and decode need the same KV cache shape."""
        return tuple(sorted({self.tensor, self.peer_tensor or self.tensor}))


class Fix(NamedTuple):
    """A candidate remedy. Without `cost`, its cost is derived from the effect of `rewrite` on each rank."""

    name: str
    kind: Literal["flag", "plugin"]
    summary: str
    rewrite: Callable[[Context], Context] | None = None
    cost: Callable[[Context], Cost] | None = None
    args: tuple[str, ...] = ()
    before: Mapping[str, int] = {}
    after: Mapping[str, int] = {}
    dependent_fixes: tuple[Fix, ...] = ()  # applied with this one, for layers whose sizes must match


class Violation(NamedTuple):
    """A constraint that the `Context` does not satisfy, and the fixes that would satisfy it."""

    constraint: str
    message: str  # names the conflicting parameters and their values
    fixes: tuple[Fix, ...] = ()  # alternatives; with none, the layout is refused


Constraint = Callable[[Context], Iterable[Violation]]
