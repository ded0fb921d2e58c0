"""Prints tables whose cells stay whole."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from .display import plain

_WIDEST_TABLE = 200


def print_whole_table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose cells are not cut, even if it is wider than the terminal. Names are there to be copied."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(plain(heading))
    for row in rows:
        table.add_row(*map(plain, row))
    table.width = console.measure(table, options=console.options.update_width(_WIDEST_TABLE)).maximum
    console.print(table, crop=False)
