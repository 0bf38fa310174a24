"""The cells, columns and notes of leaderboard rows that the report's tables and the paper tables share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rslossbench.analysis.baselines import NAME_SEPARATOR, format_unique_name, list_name_parts, normalize_row_name
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.latex_text import escape_latex
from rslossbench.reporting.marks import make_marked_cell
from rslossbench.reporting.score_columns import ScoreColumns, make_parameter_column
from rslossbench.reporting.tables import Column, TableCell, make_columns, make_numeric_cell
from rslossbench.storage.table_options import SCORE_TITLES, TableOptions

_HARDWARE_KEYS = ("system", "cores", "device_name", "threads")


def make_name_cell(row: LeaderboardRow, options: TableOptions) -> TableCell:
    """Return the row's name with its marks. In LaTeX, a label replaces the name, or the model or loss in it."""
    labels_by_name = {normalize_row_name(name, row): label for name, label in options.latex.items()}
    parts = list_name_parts(row)
    labels = [labels_by_name.get(normalize_row_name(part, row)) for part in parts]
    row_names = (normalize_row_name(name, row) for name in (format_unique_name(row), row.name))
    label = next(filter(None, map(labels_by_name.get, row_names)), None)
    if label is None and any(labels):
        codes = (part_label or escape_latex(part) for part, part_label in zip(parts, labels, strict=True))
        label = f" {escape_latex(NAME_SEPARATOR)} ".join(codes)
    return replace(make_marked_cell(row.name, row), latex=label)


def has_mixed_hardware(rows: Iterable[LeaderboardRow]) -> bool:
    """Return whether the rows' training times were measured on different machines, or with different CPU threads."""
    environments = [dict(run.environment) for row in rows for run in row.runs]
    for environment in environments:
        if str(environment.get("device")).startswith("cuda"):
            environment.pop("threads", None)
    return any(len({str(values[key]) for values in environments if key in values}) > 1 for key in _HARDWARE_KEYS)


def make_selected_columns(
    keys: Iterable[str], rows: Sequence[LeaderboardRow], scores: ScoreColumns
) -> list[Column[Any]]:
    """Define the columns of keys of `SCORE_TITLES` and `COST_COLUMNS`. A published row has no costs."""
    has_comparable_seconds = not has_mixed_hardware(rows)

    def make_seconds_cell(row: Any) -> TableCell:
        seconds = getattr(row, "seconds", None)
        if seconds is None:
            return TableCell("")
        digits = 1 if seconds < 10 else 0
        merit = -round(seconds, digits) if has_comparable_seconds else None
        return replace(make_numeric_cell(seconds, f",.{digits}f"), merit=merit)

    cost_columns: dict[str, Column[Any]] = {
        "parameters": make_parameter_column("Parameters", rows),
        "steps": ("Steps", lambda row: make_numeric_cell(getattr(row, "total_steps", None), ",d")),
        "seconds": ("Seconds", make_seconds_cell),
    }
    return [scores.make_summary_column(key) if key in SCORE_TITLES else cost_columns[key] for key in keys]


def make_plugin_columns(leaderboards: Iterable[Leaderboard], scores: ScoreColumns) -> list[Column[Any]]:
    """Define a column for each metric plugin that some row has."""
    means: dict[str, dict[int, float | None]] = {}
    for leaderboard in leaderboards:
        for header, row_means in leaderboard.plugin_scores.items():
            means.setdefault(header, {}).update({id(row): mean for row, mean in row_means.items()})
    return make_columns(means, lambda header, row: scores.make_plugin_cell(header, means[header].get(id(row))))


def iter_baseline_notes(rows: Sequence[LeaderboardRow]) -> Iterator[str]:
    """Yield a note if the rows of one leaderboard have several baselines."""
    baselines = [row for row in rows if row.baseline is row]
    if len(baselines) > 1 and len(baselines) < len(rows):
        yield (
            f"A row's baseline is the one closest to it in settings, if there is a single one, among: "
            f"{'; '.join(map(format_unique_name, baselines))}."
        )
