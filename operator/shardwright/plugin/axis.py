"""The index map that pads or reorders one dimension of a tensor."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from shardwright.plugin.errors import PluginError


class IndexRun(NamedTuple):
    """`length` consecutive indices that are copied from offset `source` to offset `target`."""

    source: int
    target: int
    length: int


@dataclass(frozen=True, eq=False)  # hashed by identity, which keeps the `lru_cache` lookups O(1)
class Axis:
    """Maps each index of a padded dimension to an index of the original dimension, or to padding.

    `before` is the original size and `after` the padded size.
    """

    before: int
    sources: tuple[int | None, ...]  # the original index of each result index; None for padding

    @property
    def after(self) -> int:
        return len(self.sources)

    @property
    def unpadded_count(self) -> int:
        """The number of indices in the result that have a source."""
        return self.after - self.sources.count(None)

    @classmethod
    def create_identity(cls, size: int) -> Axis:
        return cls.padded(size, size)

    @classmethod
    def padded(cls, before: int, after: int) -> Axis:
        """Return the axis that keeps `before` indices and appends zeros up to the size `after`."""
        return cls.repeat_indices(before, 1, after)

    @classmethod
    def repeat_indices(cls, count: int, copy_count: int, after: int) -> Axis:
        """Return the axis that repeats each of `count` indices `copy_count` times, then pads to `after`."""
        if not 0 < count * copy_count <= after:
            raise PluginError(f"{count} x {copy_count} entries do not fit in {after}")
        sources = [index for index in range(count) for _ in range(copy_count)]
        return cls(count, (*sources, *[None] * (after - len(sources))))

    @classmethod
    def distribute_heads(
        cls, count: int, group_count: int, copy_count: int, after: int, padded_group_count: int
    ) -> Axis:
        """Return the axis of `count` query heads whose `group_count` KV heads are each repeated.

        Each group's heads are distributed in order over the `copy_count` copies of its KV head. The result
        has `after` heads in `padded_group_count` equal groups, with zeros in the unused slots.
        """
        if count % group_count or after % padded_group_count or group_count * copy_count > padded_group_count:
            raise PluginError(
                f"{count} heads in {group_count} groups, copied {copy_count} times, "
                f"cannot become {after} heads in {padded_group_count} equal groups"
            )
        group_axis = cls.padded(count // group_count, copy_count * after // padded_group_count)
        distributed = sum([group_axis] * (group_count - 1), start=group_axis)
        return cls(count, (*distributed.sources, *[None] * (after - distributed.after)))

    def __add__(self, other: Axis) -> Axis:
        """Concatenate the two axes, as in a fused projection."""
        shifted = (None if source is None else self.before + source for source in other.sources)
        return Axis(self.before + other.before, (*self.sources, *shifted))

    def __mul__(self, size: int) -> Axis:
        """Expand each index to `size` consecutive indices, such as a head to its channels."""
        sources = (
            None if source is None else source * size + offset
            for source in self.sources
            for offset in range(size)
        )
        return Axis(self.before * size, tuple(sources))

    @cached_property
    def runs(self) -> tuple[IndexRun, ...]:
        """The maximal ranges of indices that are contiguous in both the source and the result."""
        runs: list[IndexRun] = []
        for target, source in enumerate(self.sources):
            if source is None:
                continue
            last = runs[-1] if runs else None
            if last and (last.source + last.length, last.target + last.length) == (source, target):
                runs[-1] = last._replace(length=last.length + 1)
            else:
                runs.append(IndexRun(source, target, 1))
        return tuple(runs)

    def get_runs_between(self, start: int, stop: int) -> list[IndexRun]:
        """Return the runs clipped to the result indices `[start, stop)`, with targets relative to `start`."""
        return [
            IndexRun(run.source + first - run.target, first - start, last - first)
            for run in self.runs
            if (first := max(run.target, start)) < (last := min(run.target + run.length, stop))
        ]


@lru_cache(maxsize=256)
def get_block_axis(axis: Axis, size: int) -> Axis:
    """Return the axis of a tensor that has one entry, such as a scale, per `size` indices of `axis`.

    Raises `PluginError` if a block of the result has sources in more than one original block.
    """
    blocks: list[int | None] = []
    for start in range(0, axis.after, size):
        source_blocks = {
            source // size for source in axis.sources[start : start + size] if source is not None
        }
        if len(source_blocks) > 1:
            raise PluginError(
                f"the block of {size} at index {start} would mix the source blocks {sorted(source_blocks)}"
            )
        blocks.append(source_blocks.pop() if source_blocks else None)
    return Axis(-(-axis.before // size), tuple(blocks))


@lru_cache(maxsize=256)
def get_aligned_block_axis(axis: Axis, size: int) -> Axis:
    """Return `get_block_axis(axis, size)` for blocks that must move intact, such as packed integers."""
    if any(value % size for run in axis.runs for value in run) or axis.after % size:
        raise PluginError(f"padding from {axis.before} to {axis.after} would split a block of {size}")
    return get_block_axis(axis, size)
