"""Color and wrapping with Rich. `console` imports this module only if stdout is a terminal."""

import os
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_MIN_WRAPPED_COLUMN_WIDTH = 30
_COLUMN_GAP = 2

_console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")


def get_terminal_width() -> int:
    return _console.width


def print_styled_text(spans: Sequence[tuple[str, str]]) -> None:
    """Print (text, style) spans on one line. The text is not parsed as Rich markup."""
    _console.print(Text.assemble(*spans))


def print_wrapped_table(rows: Sequence[Sequence[Sequence[tuple[str, str]]]]) -> None:
    """Print a table whose last column wraps, or moves below the other columns on a narrow terminal."""
    text_rows = [[Text.assemble(*spans) for spans in row] for row in rows]
    *leading_widths, last_width = (
        max(cell.cell_len for cell in column) for column in zip(*text_rows, strict=True)
    )
    remaining_width = _console.width - _COLUMN_GAP - sum(width + _COLUMN_GAP for width in leading_widths)
    if remaining_width >= min(_MIN_WRAPPED_COLUMN_WIDTH, last_width):
        _print_grid(text_rows, leading_widths, has_wrapped_column=True)
        return
    for *leading_cells, last_cell in text_rows:
        if any(leading_cells):
            _print_grid([leading_cells], leading_widths, has_wrapped_column=False)
        _console.print(Padding.indent(last_cell, 2 * _COLUMN_GAP))


def _print_grid(
    rows: Sequence[Sequence[Text]], fixed_widths: Sequence[int], has_wrapped_column: bool
) -> None:
    grid = Table.grid(padding=(0, _COLUMN_GAP))
    for width in fixed_widths:
        grid.add_column(min_width=width, no_wrap=True)
    if has_wrapped_column:
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    _console.print(Padding.indent(grid, _COLUMN_GAP))
