"""The table of scores and class fractions by source, which `run`, `bench`, `evaluate` and `report` share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.metrics import SourceScores
from rslossbench.reporting.tables import (
    MAX_CLASS_COLUMNS,
    Column,
    Table,
    TableCell,
    build_table,
    format_percent,
    make_columns,
)
from rslossbench.reporting.terminal import print_table, print_text

if TYPE_CHECKING:
    from rslossbench.storage.schema import RunResult

type NamedSources = Sequence[tuple[TableCell, Sequence[SourceScores]]]
"""The name of each run or method, with its scores by source."""
type _SourceRow = tuple[TableCell, SourceScores]

_MAX_TERMINAL_METHODS = 6
_MAX_TERMINAL_ROWS = 50
_MAX_LISTED_SOURCES = 6


def parse_sources(entries: Iterable[Mapping[str, Any]]) -> list[SourceScores]:
    """Convert the JSON objects of `sources`."""
    return [SourceScores(**entry) for entry in entries]


def get_result_sources(result: "RunResult") -> list[SourceScores]:
    """Return a run's sources in the test, validation and training split."""
    test_entries, val_entries = ((metrics or {}).get("sources", ()) for metrics in (result.metrics, result.val_metrics))
    return parse_sources([*test_entries, *val_entries, *result.training_sources])


def has_distinct_sources(sources: Sequence[SourceScores]) -> bool:
    """Return whether a split has several sources or a partially labelled one."""
    source_counts = Counter(source.split for source in sources)
    return max(source_counts.values(), default=0) > 1 or any(source.unchecked for source in sources)


def build_source_table(
    named_sources: NamedSources, background_class: str | None, score_format: ScoreFormat, max_classes: int | None = None
) -> Table:
    """Build a table with a row for each method and source. It has no rows if the overall scores say as much.

    Args:
        named_sources: The methods. The name column is omitted if no name has text.
        background_class: The class without an IoU column.
        score_format: The format of the IoUs.
        max_classes: The number of foreground classes above which the columns of the classes are omitted.

    Returns:
        The table.
    """

    def make_iou_cell(name: str, row: _SourceRow) -> TableCell:
        return TableCell(score_format.format(row[1].iou.get(name)), row[1].iou.get(name))

    rows = [(name, source) for name, sources in named_sources if has_distinct_sources(sources) for source in sources]
    classes = list(dict.fromkeys(name for _, source in rows for name in source.predicted))
    foreground_classes = [name for name in classes if name != background_class]
    notes = [
        "%: predicted / labelled, of the source's labelled pixels. "
        "-: no exact label. ?: no label can check the class in that source."
    ]
    if max_classes is not None and len(foreground_classes) > max_classes:
        classes, foreground_classes, notes = [], [], ["The JSON output and the report have each class's fractions."]
    if any(source.split == "train" for _, source in rows):
        notes.append("Train: a sample of the training imagery, which is not scored.")
    name_columns: list[Column[_SourceRow]] = [("split", lambda row: row[1].split)]
    if any(name.text for name, _ in rows):
        name_columns[:0] = [("method", lambda row: row[0]), ("source", lambda row: row[1].source)]
    else:
        name_columns[:0] = [("source", lambda row: replace(row[0], text=row[1].source))]
    columns: list[Column[_SourceRow]] = [
        *name_columns,
        ("mIoU", lambda row: TableCell(score_format.format(row[1].miou), row[1].miou)),
        *make_columns(foreground_classes, make_iou_cell, {name: f"{name} IoU" for name in foreground_classes}),
        *make_columns(classes, _make_fraction_cell, {name: f"{name} %" for name in classes}),
    ]
    return build_table(columns, rows, notes, first_numeric_column=len(name_columns))


def _make_fraction_cell(name: str, row: _SourceRow) -> TableCell:
    source = row[1]
    labelled = "?" if name in source.unchecked else format_percent(source.labelled.get(name), 1)
    return TableCell(f"{format_percent(source.predicted.get(name), 1)} / {labelled}", source.predicted.get(name))


def format_unchecked_pairs(sources: Iterable[SourceScores], max_sources: int | None = None) -> str:
    """Return text such as "road in roofs; building in streets", which is empty if every pair can be checked."""
    pairs = list(
        dict.fromkeys(f"{', '.join(source.unchecked)} in {source.source}" for source in sources if source.unchecked)
    )
    if max_sources is not None and len(pairs) > max_sources:
        pairs[max_sources:] = [f"and others in {len(pairs) - max_sources} more sources"]
    return "; ".join(pairs)


def iter_unchecked_notes(named_sources: NamedSources) -> Iterator[str]:
    """Yield a note that lists the pairs of class and source that no label can check, if there are any."""
    all_sources = (source for _, sources in named_sources for source in sources)
    if pairs := format_unchecked_pairs(all_sources, _MAX_LISTED_SOURCES):
        yield f"No label can check these classes, so their errors there barely affect any score: {pairs}."


def print_source_table(
    named_sources: NamedSources, background_class: str | None, score_format: ScoreFormat | None = None
) -> None:
    """Print the table by source, or where to find it if it is too long for a terminal."""
    table = build_source_table(named_sources, background_class, score_format or ScoreFormat(), MAX_CLASS_COLUMNS)
    if not table.rows:
        return
    if len(named_sources) > 1 and (len(named_sources) > _MAX_TERMINAL_METHODS or len(table.rows) > _MAX_TERMINAL_ROWS):
        print_text("The report and --json have the scores and class fractions by source.")
    else:
        print_text("\nBy source\n")
        print_table(table)
