import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.utils.units import GIB, parse_memory_size


@pytest.mark.parametrize("size", ["24GB", "24Gi", "24 GiB", "24g", "24576MiB", 24 * GIB])
def test_parse_memory_size_treats_all_units_as_binary(size):
    assert parse_memory_size(size) == 24 * GIB


@given(st.text("0123456789.,e- GgiB", max_size=12) | st.just("9" * 400 + "GB"))
def test_parse_memory_size_raises_only_value_error(text):
    try:
        assert type(parse_memory_size(text)) is int
    except ValueError as error:
        assert "is not a size" in str(error)
