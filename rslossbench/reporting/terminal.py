"""Prints tables and text with rich. Names from users and plugins are never interpreted as markup."""

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table as RichTable
from rich.text import Text

from rslossbench.reporting.tables import Table

_UNLIMITED_WIDTH = 10_000


def create_console(width: int | None = None) -> Console:
    """Create a console on standard output that prints strings literally."""
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_text(text: str, style: str | None = None) -> None:
    """Print `text` without inserting line breaks, so that paths and commands can be copied."""
    create_console().print(text, style=style, soft_wrap=True)


def print_table(table: Table) -> None:
    """Print a table and its notes. Only a table without numeric columns is wrapped to the terminal's width."""
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for cell, is_numeric in zip(table.header_row, table.numeric, strict=True):
        header = "\n".join([*cell.marks, cell.text])
        rich_table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        # A row with more cells than headers adds a column, so the marks shift no score.
        marks = ", ".join(mark for cell in row for mark in cell.marks)
        texts = (Text(cell.text, "bold" if cell.is_best else "") for cell in row)
        rich_table.add_row(*texts, *([Text(marks, "yellow")] if marks else []))
    console = create_console()
    if any(table.numeric) or not console.is_terminal:
        measurement = Measurement.get(console, console.options.update_width(_UNLIMITED_WIDTH), rich_table)
        console = create_console(measurement.maximum)
    console.print(rich_table)
    if table.footer_lines:
        print_text("\n".join(["", *table.footer_lines]))
