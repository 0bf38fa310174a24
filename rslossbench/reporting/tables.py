"""The table builder. The terminal and every export render its tables; the `*_tables` modules define their columns."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from rslossbench._utils.text import fold_name
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.evaluation.proximity import compute_unknown_fraction
from rslossbench.storage.table_options import SCORE_TITLES, TableOptions

if TYPE_CHECKING:
    from rslossbench.analysis.leaderboard import Leaderboard

METRIC_TITLES = {key: SCORE_TITLES[key] for key in ("miou", "oa", "aa", "kappa")}
PERCENT_NOTE = "Scores in percent."
AREA_RATIO_NOTE = "Area: predicted / true area in the sources that label the class, as the mean and range over seeds."
MAX_CLASS_COLUMNS = 6
"""The number of per-class columns that fit in a terminal."""


@dataclass(frozen=True)
class TableCell:
    """A cell in no particular output format.

    Attributes:
        text: Plain text, which each format escapes.
        value: The number by which its column is sorted.
        marks: The marks of its row, such as "collapsed".
        merit: The number that is shown, negated if lower is better. It is None if the cell cannot be the best.
        is_best: Whether no comparable row has a higher `merit`. `build_table` sets it.
        latex: The code that LaTeX output has instead of `text`.
    """

    text: str
    value: float | None = None
    marks: tuple[str, ...] = ()
    merit: float | None = None
    is_best: bool = False
    latex: str | None = None

    @property
    def marked_text(self) -> str:
        """The text and the marks, for a format without styles."""
        return f"{self.text} ({', '.join(self.marks)})" if self.marks else self.text


type Column[Item] = tuple[str, Callable[[Item], TableCell | str]]
"""A header, and the function that returns an item's cell."""


@dataclass(frozen=True)
class Table:
    """A table in no particular output format.

    Attributes:
        headers: The header of each column.
        rows: The cells of each row.
        notes: Lines to show below the table.
        first_numeric_column: The index from which all columns are right-aligned. By default, those with values are.
        warnings: What limits the meaning of the scores. Every output format shows these next to the table.
        header_cells: The headers with their marks and LaTeX labels, in a transposed table.
    """

    headers: list[str]
    rows: list[list[TableCell]]
    notes: list[str] = field(default_factory=list)
    first_numeric_column: int | None = None
    warnings: Sequence[str] = ()
    header_cells: Sequence[TableCell] = ()

    @classmethod
    def from_text(
        cls, headers: Sequence[str], rows: Iterable[Sequence[str]], first_numeric_column: int | None = None
    ) -> Self:
        """Create a table from rows that are already formatted."""
        return cls(list(headers), [list(map(TableCell, row)) for row in rows], [], first_numeric_column)

    def transpose(self, corner: str, names: Sequence[TableCell], first_column: int) -> "Table":
        """Return a table with a row for each column from `first_column` on, and a column for each row.

        Args:
            corner: The header above the former headers.
            names: The header of each former row.
            first_column: The index of the first column to keep.
        """
        columns = zip(map(TableCell, self.headers), *self.rows, strict=True)
        header_cells = [TableCell(corner), *names]
        headers = [cell.text for cell in header_cells]
        return Table(headers, list(map(list, columns))[first_column:], self.notes, 1, self.warnings, header_cells)

    @property
    def header_row(self) -> list[TableCell]:
        """The headers as cells."""
        return list(self.header_cells or map(TableCell, self.headers))

    @property
    def footer_lines(self) -> list[str]:
        """The warnings and the notes, for a format without styles."""
        return [*(f"Warning: {warning}" for warning in self.warnings), *self.notes]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column is right-aligned."""
        indices = range(len(self.headers))
        if self.first_numeric_column is not None:
            return [index >= self.first_numeric_column for index in indices]
        return [any(row[index].value is not None for row in self.rows) for index in indices]


def build_table[Item](
    columns: Iterable[Column[Item]],
    items: Sequence[Item],
    notes: Iterable[str] = (),
    *,
    warnings: Sequence[str] = (),
    first_numeric_column: int | None = None,
    keep_empty_columns: bool = False,
    get_group: Callable[[Item], Hashable] = lambda item: None,
) -> Table:
    """Build a table with one row for each item.

    Args:
        columns: The column definitions.
        items: The objects that the rows show.
        notes: Lines to show below the table.
        warnings: See `Table`.
        first_numeric_column: See `Table`. The columns before it must not be empty.
        keep_empty_columns: Whether to keep the columns in which no cell has text.
        get_group: Returns a key that is equal for comparable items, among which each column's best cells are marked,
            or None for an item that is compared with none. An item that has a `collapse` is never the best.

    Returns:
        The table.
    """
    headers, cells_by_column, groups = [], [], list(map(get_group, items))
    is_eligible = [not getattr(item, "collapse", None) for item in items]
    for header, get_cell in columns:
        cells = [TableCell(cell) if isinstance(cell, str) else cell for cell in map(get_cell, items)]
        if keep_empty_columns or any(cell.text for cell in cells):
            headers.append(header)
            cells_by_column.append(_mark_best_cells(cells, groups, is_eligible))
    rows = [list(row) for row in zip(*cells_by_column, strict=True)]
    return Table(headers, rows, list(notes), first_numeric_column, warnings)


def _mark_best_cells(
    cells: Sequence[TableCell], groups: Sequence[Hashable], is_eligible: Sequence[bool]
) -> list[TableCell]:
    """Set `is_best` of the eligible cells that have the highest merit in their group, unless a cell is alone in it."""
    merits_by_group: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for index, (cell, group) in enumerate(zip(cells, groups, strict=True)):
        if group is not None and cell.merit is not None:
            merits_by_group[group][index] = cell.merit
    best_indices: set[int] = set()
    for merits in merits_by_group.values():
        if len(merits) > 1:
            best_merit = max((merit for index, merit in merits.items() if is_eligible[index]), default=None)
            best_indices.update(index for index, merit in merits.items() if is_eligible[index] and merit == best_merit)
    return [replace(cell, is_best=True) if index in best_indices else cell for index, cell in enumerate(cells)]


def make_columns[Item](
    keys: Iterable[str], get_cell: Callable[[str, Item], TableCell | str], headers: Mapping[str, str] | None = None
) -> list[Column[Item]]:
    """Define a column for each key, such as a class or metric name. The header is the key unless `headers` is given."""
    return [(headers[key] if headers else key, partial(get_cell, key)) for key in keys]


def make_numeric_cell(value: float | None, format_spec: str = ".3f") -> TableCell:
    """Return a sortable cell, which is empty if `value` is None."""
    return TableCell("" if value is None else format(value, format_spec), value)


def get_score_format(leaderboard: "Leaderboard") -> ScoreFormat:
    """Return the format of a leaderboard's scores."""
    return ScoreFormat.for_metric(leaderboard.metric, leaderboard.table_options.percent)


def find_latex_label(name: str, options: TableOptions) -> str | None:
    """Return the LaTeX label of a method, model or loss. `name` is case-insensitive."""
    return {fold_name(key): label for key, label in options.latex.items()}.get(fold_name(name))


def format_optional(value: object, format_spec: str = "") -> str:
    """Format a value for the terminal, where None is a dash."""
    return "-" if value is None else format(value, format_spec)


def format_score(value: float | None) -> str:
    """Format a score as a fraction."""
    return format_optional(value, ".3f")


def format_percent(value: float | None, digits: int = 2) -> str:
    """Format a fraction in percent, without the percent sign."""
    return format_optional(None if value is None else 100 * value, f".{digits}f")


def list_area_ratios(name: str, seed_ratios: Iterable[Mapping[str, float | None]]) -> list[float]:
    """Return the defined area ratios of the class `name`, given each seed's ratios by class."""
    return [value for ratios in seed_ratios if (value := ratios.get(name)) is not None]


def make_area_ratio_cell(name: str, seed_ratios: Iterable[Mapping[str, float | None]]) -> TableCell:
    """Return the mean and range of `list_area_ratios`."""
    values = list_area_ratios(name, seed_ratios)
    if not values:
        return TableCell("-")
    value_range = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return TableCell(f"{fmean(values):.2f}{value_range}", fmean(values))


def format_omitted_classes(names: Iterable[str], context: str) -> str:
    """Return the note on the classes that a random split left without training or test pixels."""
    return f"Classes omitted for lack of training or test pixels ({context}): {', '.join(names)}."


def format_miou_note(background_class: str | None) -> str:
    """Return the note on which classes mIoU averages."""
    return "mIoU covers all classes." if background_class is None else f"mIoU excludes {background_class}."


def iter_unknown_distance_notes(split: str, proximities: Iterable[Mapping[str, Any] | None]) -> Iterator[str]:
    """Yield a note if the distance from some scored pixels to the training pixels is unknown."""
    if fraction := max(map(compute_unknown_fraction, filter(None, proximities)), default=0):
        yield (
            f"The distance to the training pixels is unknown for {math.ceil(100 * fraction)}% of the {split} pixels: "
            "the positions of their images relative to the training images were not established."
        )


def format_within_reach_note(split: str) -> str:
    """Return the note that defines the "in reach" column."""
    return f"In reach: the fraction of {split} pixels that have a training pixel in their receptive field."
