"""Parsing and formatting of byte sizes."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE_PATTERN = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)
_BYTES_BY_PREFIX = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}


def parse_memory_size(size: object) -> object:
    """Convert a size string to bytes, and leave other types for pydantic to validate.

    Every unit is binary, because memory is specified in powers of two: '24GB', '24Gi' and '24 GiB' are equal.
    A bare number below 1 MiB is assumed to lack its unit, and raises ValueError.
    """
    if not isinstance(size, str):
        if isinstance(size, int | float) and size < MIB:
            raise ValueError(f"{size} has no unit; write it like 24Gi or 24576Mi")
        return size
    if not (match := _SIZE_PATTERN.fullmatch(size.strip())):
        raise ValueError(f"{size[:40]!r} is not a size; write it like 24Gi or 24GB")
    return round(float(match[1]) * _BYTES_BY_PREFIX[match[2].lower()])


MemorySize = Annotated[int, BeforeValidator(parse_memory_size), Field(gt=0, lt=2**60)]


def format_bytes(size: float) -> str:
    """Format a byte count in KiB, MiB or GiB, with one decimal."""
    if abs(size) >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:,.1f} MiB" if abs(size) >= MIB else f"{size / KIB:,.1f} KiB"
