"""The marks of rows with a collapsed map or a literal background, and the notes that explain them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rslossbench.reporting.tables import TableCell

if TYPE_CHECKING:
    from rslossbench.analysis.aggregation import AggregatedRow
    from rslossbench.analysis.comparison import ComparisonRow
    from rslossbench.storage.schema import RunResult

type MarkedRow = AggregatedRow | ComparisonRow | RunResult

COLLAPSED_MARK = "collapsed"
LITERAL_MARK = "literal background"
MAX_TERMINAL_REASONS = 5
_LITERAL_NOTE = (
    "Literal background: the loss or model takes background literally, so it learns the classes that a source does "
    "not annotate as background. Losses on label sets, such as infill, do not."
)


def get_marks(row: MarkedRow) -> tuple[str, ...]:
    """Return the marks of a run, or of a row of seeds, such as "collapsed 2/5"."""
    marks = []
    if row.collapse:
        seed_count = len(getattr(row, "runs", ()))
        suffix = f" {len(getattr(row, 'collapsed_seeds', ()))}/{seed_count}" if seed_count > 1 else ""
        marks.append(COLLAPSED_MARK + suffix)
    if row.literal_background:
        marks.append(LITERAL_MARK)
    return tuple(marks)


def make_marked_cell(text: str, row: MarkedRow | None) -> TableCell:
    """Return a cell that carries the marks of `row`."""
    return TableCell(text, marks=get_marks(row) if row else ())


def is_collapsed_row(cells: Iterable[TableCell]) -> bool:
    """Return whether a row of a table has the mark of a collapse."""
    return any(mark.startswith(COLLAPSED_MARK) for cell in cells for mark in cell.marks)


def iter_mark_notes(named_rows: Iterable[tuple[str, MarkedRow]], max_reasons: int | None = None) -> Iterator[str]:
    """Yield the first reason of up to `max_reasons` collapsed rows, and the meaning of `LITERAL_MARK`."""
    named_rows = list(named_rows)
    collapsed_rows = [(name, row) for name, row in named_rows if row.collapse]
    for name, row in collapsed_rows[:max_reasons]:
        yield f"Collapsed: {name}. {_format_reasons(row.collapse)}"
    if max_reasons is not None and len(collapsed_rows) > max_reasons:
        yield f"The report and --json give the reasons for all {len(collapsed_rows)} collapsed rows."
    if any(row.literal_background for _, row in named_rows):
        yield _LITERAL_NOTE


def _format_reasons(reasons: Sequence[str]) -> str:
    return reasons[0] + (f" ({len(reasons) - 1} more in the CSV and JSON output.)" if len(reasons) > 1 else "")
