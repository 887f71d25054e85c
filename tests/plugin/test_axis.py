import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.plugin.axis import Axis, get_aligned_block_axis, get_block_axis
from shardwright.plugin.errors import PluginError

small_integers = st.integers(1, 6)


@given(
    groups=small_integers,
    group_size=small_integers,
    copies=small_integers,
    spare_slots=st.integers(0, 2),
    spare_groups=st.integers(0, 3),
)
def test_distribute_heads_keeps_each_query_with_its_kv_head(
    groups, group_size, copies, spare_slots, spare_groups
):
    slots = -(-group_size // copies) + spare_slots
    padded_group_count = groups * copies + spare_groups
    keys = Axis.repeat_indices(groups, copies, padded_group_count)
    queries = Axis.distribute_heads(
        groups * group_size, groups, copies, slots * padded_group_count, padded_group_count
    )
    unpadded = [(index, head) for index, head in enumerate(queries.sources) if head is not None]
    assert [head for _, head in unpadded] == list(range(groups * group_size))
    assert all(keys.sources[index // slots] == head // group_size for index, head in unpadded)


@given(st.lists(st.none() | st.integers(0, 4), min_size=1, max_size=12), small_integers)
def test_runs_reproduce_sources(sources, size):
    axis = Axis(5, tuple(sources)) * size + Axis.padded(2, 3)
    copied = [None] * axis.after
    for source, target, length in axis.runs:
        copied[target : target + length] = range(source, source + length)
    assert tuple(copied) == axis.sources


def test_block_axis_keeps_scale_of_partial_block():
    assert get_block_axis(Axis.padded(192, 512), 128).sources == (0, 1, None, None)


def test_aligned_block_axis_rejects_split_word():
    with pytest.raises(PluginError, match="from 12 to 16 would split a block of 8"):
        get_aligned_block_axis(Axis.padded(12, 16), 8)


@pytest.mark.parametrize(
    "build_axis",
    [
        lambda: Axis.padded(8, 6),
        lambda: Axis.repeat_indices(3, 2, 5),
        lambda: Axis.repeat_indices(3, 0, 5),
        lambda: Axis.distribute_heads(9, 3, 1, 8, 4),  # three heads do not fit in two slots
        lambda: Axis.distribute_heads(9, 3, 1, 13, 4),
        lambda: Axis.distribute_heads(9, 3, 2, 12, 4),
    ],
)
def test_axis_rejects_shape_that_drops_a_head(build_axis):
    with pytest.raises(PluginError):
        build_axis()
