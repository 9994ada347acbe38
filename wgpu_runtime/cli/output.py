"""Printing. Names come from users' files, so nothing is taken for markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(value: object) -> str:
    """A terminal would obey the control characters in a name."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=None, pad_edge=False, show_header=any(header))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe or a file, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
