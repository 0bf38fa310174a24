"""The table of published results, in which each method's measured scores follow its published ones."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rslossbench._utils.text import fold_name
from rslossbench.analysis.comparison import ComparisonRow, parse_modalities
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.reporting.marks import make_marked_cell
from rslossbench.reporting.score_columns import ScoreColumns
from rslossbench.reporting.tables import METRIC_TITLES, PERCENT_NOTE, Column, Table, TableCell, build_table
from rslossbench.split_spec import STANDARD_SPLIT
from rslossbench.storage.published import PublishedRow, PublishedTable

type MeasuredRows = Mapping[str, Sequence[ComparisonRow]]
"""The rows of each measured table, by the result of `format_measurement`."""


class _Entry(NamedTuple):
    """One table row. `scores` is `published` itself, or the measured row that matches it."""

    published: PublishedRow
    origin: TableCell
    scores: PublishedRow | ComparisonRow


def format_measurement(dataset: str, split_option: str, scored_split: str) -> str:
    """Return text such as "measured on trento, random:4 split"."""
    split_text = "" if split_option == STANDARD_SPLIT else f", {split_option} split"
    return f"measured on {dataset}{split_text}{', validation' if scored_split == 'val' else ''}"


def build_published_table(published: PublishedTable, measured: MeasuredRows, percent: bool | None = None) -> Table:
    """Build a table with a column for each score that some published row has."""
    score_format = ScoreFormat.for_metric("oa" if any(row.oa for row in published.rows) else "miou", percent)
    scores = ScoreColumns(score_format, shows_deviations=True, missing_text="")

    def define_column(header: str, key: str, name: str | None = None) -> Column[_Entry]:
        return header, lambda entry: scores.make_score_cell(entry.scores, key, name)

    name_columns: list[Column[_Entry]] = [
        ("Method", lambda entry: entry.published.method),
        ("Labels", lambda entry: entry.published.labels or ""),
        ("Inputs", lambda entry: entry.published.modalities or ""),
        ("Source", lambda entry: entry.origin),
    ]
    columns = [
        define_column(name, key, name)
        for key in ("iou", "accuracy")
        for name in dict.fromkeys(name for row in published.rows for name in getattr(row, key))
    ]
    columns += [
        define_column(title, key)
        for key, title in METRIC_TITLES.items()
        if any(getattr(row, key) is not None for row in published.rows)
    ]
    notes = [*[PERCENT_NOTE] * score_format.is_percent, *published.notes]
    entries = _list_entries(published.rows, measured)
    if measured and all(entry.scores is entry.published for entry in entries):
        notes.append("None of these rows has a measured result.")
    table = build_table(name_columns + columns, entries, notes)
    return replace(table, first_numeric_column=len(table.headers) - len(columns))


def _list_entries(published_rows: Sequence[PublishedRow], measured: MeasuredRows) -> list[_Entry]:
    groups: dict[Hashable, list[_Entry]] = defaultdict(list)
    for row in published_rows:
        key = (fold_name(row.method), row.labels, frozenset(parse_modalities(row.modalities or "")))
        groups[key].append(_Entry(row, TableCell(row.source or "published"), row))
    for entries in groups.values():
        for description, rows in measured.items():
            if match := _find_measured_row(entries[0].published, rows):
                entries.append(_Entry(entries[0].published, make_marked_cell(description, match), match))
    return [entry for entries in groups.values() for entry in entries]


def _find_measured_row(published_row: PublishedRow, rows: Sequence[ComparisonRow]) -> ComparisonRow | None:
    """Return the matching row, if exactly one matches and it has scores. Omitted labels or modalities match any."""
    modalities = parse_modalities(published_row.modalities) if published_row.modalities else None
    matches = [
        row
        for row in rows
        if fold_name(row.method) == fold_name(published_row.method)
        and published_row.labels in (None, row.labels)
        and modalities in (None, parse_modalities(row.modalities))
    ]
    return matches[0] if len(matches) == 1 and matches[0].runs else None
