"""Prints text, tables and data. A terminal gets color and wrapping; a pipe gets plain, unwrapped lines."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from shardwright.utils.yaml_io import dump_yaml

type StyledText = list[tuple[str, str]]  # (text, Rich style) spans
type TableCell = str | StyledText

_CONTROL_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_data(data: Any, output_format: str) -> None:
    """Print `data` as JSON if `output_format` is "json", and otherwise as YAML."""
    print(json.dumps(data, indent=2) if output_format == "json" else dump_yaml(data).rstrip())


def print_warning(text: str) -> None:
    print(_strip_control_sequences(text), file=sys.stderr)


def print_line(text: str = "", style: str = "") -> None:
    if sys.stdout.isatty():
        from shardwright.cli import rich_console

        rich_console.print_styled_text([(_strip_control_sequences(text), style)])
    else:
        print(_strip_control_sequences(text))


def print_heading(text: str) -> None:
    print_line(f"\n{text}", "bold")


def print_table(rows: Iterable[Sequence[TableCell]], header: Sequence[str] = ()) -> None:
    styled_rows = [
        [[(_strip_control_sequences(cell), "")] if isinstance(cell, str) else cell for cell in row]
        for row in rows
    ]
    if header:
        styled_rows.insert(0, [[(title, "dim")] for title in header])
    if styled_rows and sys.stdout.isatty():
        from shardwright.cli import rich_console

        rich_console.print_wrapped_table(styled_rows)
        return
    plain_rows = [["".join(text for text, _ in cell) for cell in row] for row in styled_rows]
    column_widths = [max(map(len, column)) for column in zip(*plain_rows, strict=True)]
    for row in plain_rows:
        print("  ".join(["", *map(str.ljust, row, column_widths, strict=False)]).rstrip())


def is_terminal_narrower_than(column_count: int) -> bool:
    """Return False if stdout is not a terminal."""
    if not sys.stdout.isatty():
        return False
    from shardwright.cli import rich_console

    return rich_console.get_terminal_width() < column_count


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(items: Sequence[str], max_items: int = 6, separator: str = ", ") -> str:
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return separator.join(items[:max_items]) + suffix


def _strip_control_sequences(text: str) -> str:
    """Names and messages from the Hugging Face Hub or a pod are untrusted, so remove terminal escapes."""
    return _CONTROL_SEQUENCE_PATTERN.sub("", text)
