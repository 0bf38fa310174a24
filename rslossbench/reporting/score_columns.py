"""The columns of scores and costs, which the tables of `run`, `bench` and `report` share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.evaluation.requested_metrics import BOUNDARY_METRIC
from rslossbench.metrics import MetricName
from rslossbench.reporting.tables import MAX_CLASS_COLUMNS, Column, TableCell, make_columns
from rslossbench.storage.table_options import SCORE_TITLES, TableOptions

_COUNT_UNITS = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


def get_class_metric(metric: MetricName, options: TableOptions) -> str:
    """Return the key of `CLASS_METRIC_TITLES` that a table which ranks by `metric` shows for each class."""
    return options.class_metric or ("accuracy" if metric == "oa" else "iou")


def has_class_rows(options: TableOptions, class_count: int, method_count: int) -> bool:
    """Return whether the classes are the rows of a table, and the methods its columns."""
    if options.class_layout in ("rows", "columns"):
        return options.class_layout == "rows"
    return class_count > MAX_CLASS_COLUMNS and class_count >= method_count


def list_column_keys(metric: MetricName, options: TableOptions, default_keys: Iterable[str]) -> list[str]:
    """Return the ranking metric, followed by the columns that `options` selects, or else by `default_keys`."""
    return list(dict.fromkeys([metric, *(default_keys if options.columns is None else options.columns)]))


@dataclass(frozen=True)
class ScoreColumns:
    """Defines columns of scores, for rows of any type that `make_score_cell` accepts.

    Attributes:
        score_format: The format of all scores but those of metric plugins, which have an unknown unit.
        shows_deviations: Whether a mean is followed by ± and its standard deviation.
        missing_text: The text of an undefined score. `build_table` omits a column that has only empty text.
    """

    score_format: ScoreFormat
    shows_deviations: bool = False
    missing_text: str = "-"

    def make_cell(self, mean: float | None, deviation: float | None = None) -> TableCell:
        """Return a cell for a score of which higher is better."""
        if mean is None:
            return TableCell(self.missing_text)
        text = self.score_format.format(mean)
        suffix = f" ± {self.score_format.format(deviation)}" if self.shows_deviations and deviation is not None else ""
        return TableCell(text + suffix, mean, merit=float(text))

    def make_score_cell(self, row: Any, key: str, name: str | None = None) -> TableCell:
        """Return the cell of one score.

        Args:
            row: An `AggregatedRow`, or an object that may have the attributes `key` and `key`_sd.
            key: A field of `SplitScores`.
            name: The class, if that field is a dictionary.
        """
        if hasattr(row, "compute_mean"):
            deviation = row.compute_std(key, name) if self.shows_deviations else None
            return self.make_cell(row.compute_mean(key, name), deviation)
        if name is None:
            return self.make_cell(getattr(row, key, None), getattr(row, f"{key}_sd", None))
        return self.make_cell((getattr(row, key, None) or {}).get(name))

    def make_summary_column(self, key: str) -> Column[Any]:
        """Define the column of a key of `SCORE_TITLES`."""
        return SCORE_TITLES[key], lambda row: self.make_score_cell(row, key)

    def make_class_columns(self, key: str, classes: Iterable[str], rows: Sequence[Any]) -> list[Column[Any]]:
        """Define a column for each class, with the score `key` of `CLASS_METRIC_TITLES`."""
        is_comparable = key != "boundary_iou" or len(_list_boundary_distances(rows)) < 2

        def make_class_cell(name: str, row: Any) -> TableCell:
            cell = self.make_score_cell(row, key, name)
            return cell if is_comparable else replace(cell, merit=None)

        return make_columns(classes, make_class_cell)

    def make_plugin_cell(self, header: str, mean: float | None) -> TableCell:
        """Return the cell of a metric plugin. It is never the best, since a plugin declares no direction."""
        if header.partition(" ")[0] == BOUNDARY_METRIC:
            return self.make_cell(mean)
        return replace(replace(self, score_format=ScoreFormat()).make_cell(mean), merit=None)

    def make_plugin_columns(self, names: Iterable[str]) -> list[Column[Any]]:
        """Define a column for each metric plugin, for rows that have its value in `extra`."""
        return make_columns(names, lambda name, row: self.make_plugin_cell(name, (row.extra or {}).get(name)))


def make_parameter_column(header: str, rows: Sequence[Any]) -> Column[Any]:
    """Define the column of parameter counts, such as 11.2M. It is empty unless one of `rows` has a count."""
    counts = {getattr(row, "parameter_count", None) for row in rows} - {None}
    return header, partial(_make_parameter_cell, len(counts))


def _make_parameter_cell(distinct_count: int, row: Any) -> TableCell:
    count = getattr(row, "parameter_count", None)
    if count is None:
        return TableCell("-" if distinct_count else "")
    rounded_count = float(f"{count:.3g}")
    factor, suffix = next((unit for unit in _COUNT_UNITS if unit[0] <= rounded_count), (1, ""))
    return TableCell(f"{rounded_count / factor:g}{suffix}", count, merit=-rounded_count if distinct_count > 1 else None)


def _list_boundary_distances(rows: Iterable[Any]) -> list[int]:
    return sorted({distance for row in rows if (distance := getattr(row, "boundary_distance", None)) is not None})


def iter_boundary_notes(rows: Iterable[Any], class_metric: str) -> Iterator[str]:
    """Yield the distance of the rows' boundary IoU, or how to compute it if `class_metric` needs it."""
    if distances := _list_boundary_distances(rows):
        text = f"Boundary IoU: within {' or '.join(map(str, distances))} px of a class's boundary."
        yield text + " Values at different distances are not comparable." * (len(distances) > 1)
    elif class_metric == "boundary_iou":
        yield f"Boundary IoU was not computed. Add --metric {BOUNDARY_METRIC} to the command that runs the methods."


def format_sample_units(has_folds: bool) -> str:
    """Return what a row's mean and standard deviation are computed over."""
    return "folds and seeds" if has_folds else "seeds"


def format_interval_units(has_folds: bool, image_count: int) -> str:
    """Return what the confidence interval of a row covers."""
    if has_folds:
        return "folds and seeds, corrected for the folds' shared training data"
    return "seeds and images" if image_count > 1 else "seeds only"
