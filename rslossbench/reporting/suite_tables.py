"""The tables that `bench` prints. A suite that ranks by OA shows percentages, as the hyperspectral literature does."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rslossbench._utils.text import format_count
from rslossbench.analysis.comparison import Comparison, ComparisonRow, DatasetComparison
from rslossbench.analysis.config_diff import format_dataset_name, format_seeds, format_settings
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.metrics import MetricName
from rslossbench.reporting.marks import MAX_TERMINAL_REASONS, iter_mark_notes, make_marked_cell
from rslossbench.reporting.published_tables import build_published_table, format_measurement
from rslossbench.reporting.score_columns import (
    ScoreColumns,
    get_class_metric,
    has_class_rows,
    list_column_keys,
    make_parameter_column,
)
from rslossbench.reporting.source_tables import NamedSources, iter_unchecked_notes, print_source_table
from rslossbench.reporting.suite_notes import format_row_name, iter_column_notes, iter_row_notes, list_folds
from rslossbench.reporting.tables import (
    AREA_RATIO_NOTE,
    MAX_CLASS_COLUMNS,
    Column,
    Table,
    TableCell,
    build_table,
    format_optional,
    make_area_ratio_cell,
    make_columns,
)
from rslossbench.reporting.terminal import print_table, print_text
from rslossbench.reporting.tuning_tables import NamedTunings, build_block_search_table, iter_tuning_notes
from rslossbench.storage.published import PublishedTable
from rslossbench.storage.schema import merge_warnings
from rslossbench.storage.table_options import CLASS_METRIC_TITLES, COST_COLUMNS, SCORE_TITLES, TableOptions

_HEADING_KEYS = ("split", "model", "encoder", "weights", "batch_size", "crop", "lr")

type _Columns = list[Column[ComparisonRow]]


def print_comparison(
    comparison: Comparison, shows_area_ratios: bool = False, options: TableOptions | None = None, compact: bool = False
) -> None:
    """Print each dataset's tables and the outcomes of the suite's claims.

    Args:
        comparison: The results.
        shows_area_ratios: Whether to add each class's predicted / true area.
        options: What the tables show.
        compact: Whether to omit the tables by class, by source and by distance.
    """
    options = options or TableOptions()
    print_text(comparison.title, style="bold")
    for dataset in comparison.tables:
        score_table = _build_score_table(dataset, comparison, shows_area_ratios, options)
        _print_section(_format_heading(dataset, comparison.split), score_table)
        if any(row.tuning and row.tuning.all_trials for row in dataset.rows):
            blocks = _group_by_block(dataset.rows).items()
            tunings = {name: [(row.method, row.tuning) for row in rows] for name, rows in blocks}
            _print_section("Tuned on validation data", build_block_search_table(tunings))
        if not compact:
            _print_breakdowns(dataset, comparison, shows_area_ratios, options)
        if comparison.published:
            published = PublishedTable.model_validate(comparison.published)
            name = format_dataset_name(dataset.dataset, dataset.synthetic)
            measured = {format_measurement(name, dataset.settings["split"], comparison.split): dataset.rows}
            published_table = build_published_table(published, measured, options.percent)
            _print_section(f"Published and measured: {published.source}", published_table)
        if dataset.maps:
            print_text(f"\nMaps: {dataset.maps}")
        for finding in dataset.findings:
            print_text(f"\n{finding}")
    if comparison.report:
        print_text(f"\nReport: {comparison.report}")


def _print_breakdowns(
    dataset: DatasetComparison, comparison: Comparison, shows_area_ratios: bool, options: TableOptions
) -> None:
    metric, rows = comparison.rank_by, [row for row in dataset.rows if row.runs]
    score_format = ScoreFormat.for_metric(metric, options.percent)
    if rows and options.class_layout != "none" and not _get_class_column_names(rows, metric, options):
        title = CLASS_METRIC_TITLES[get_class_metric(metric, options)]
        title = f"{title[0].upper()}{title[1:]}{' and area ratio' * shows_area_ratios} by class"
        _print_section(title, _build_class_table(rows, metric, shows_area_ratios, options))
    print_source_table(_get_named_sources(rows), _get_background_class(dataset.rows[0]), score_format)
    if metric == "oa" and (distance_table := _build_distance_table(rows, comparison.split, score_format)):
        _print_section("OA by distance from the nearest training pixel", distance_table)


def _print_section(heading: str, table: Table) -> None:
    print_text(f"\n{heading}\n")
    print_table(table)


def _format_heading(dataset: DatasetComparison, split: str) -> str:
    heading = f"Measured on {format_dataset_name(dataset.dataset, dataset.synthetic)}: "
    folds = list_folds(dataset.rows)
    heading += format_count(len(folds), f"{split} fold") if folds else format_count(dataset.images, f"{split} image")
    if seeds := sorted({run["seed"] for row in dataset.rows for run in row.runs}):
        heading += f", {format_seeds(seeds)}"
    if settings := {key: dataset.settings[key] for key in _HEADING_KEYS if dataset.settings.get(key) is not None}:
        heading += f"\n{format_settings(settings)}"
    return heading


def _make_name_columns(rows: Sequence[ComparisonRow], metric: MetricName) -> _Columns:
    columns: _Columns = []
    if metric == "oa" or len({row.modalities for row in rows}) > 1:
        columns.append(("inputs" if metric == "oa" else "modalities", lambda row: row.modalities))
    if any(row.labels != "full" for row in rows):
        columns.append(("labels", lambda row: row.labels))
    return [*columns, ("method", lambda row: make_marked_cell(row.method, row))]


def _get_named_sources(rows: Sequence[ComparisonRow]) -> NamedSources:
    has_unique_methods = len({row.method for row in rows}) == len(rows)
    return [
        (make_marked_cell(row.method if has_unique_methods else format_row_name(row), row), row.sources) for row in rows
    ]


def _get_tunings(rows: Sequence[ComparisonRow]) -> NamedTunings:
    return [(format_row_name(row), row.tuning) for row in rows if row.runs or row.tuning]


def _group_by_block(rows: Sequence[ComparisonRow]) -> dict[str, list[ComparisonRow]]:
    """Group rows by their labels and modalities. A key names those of the two that vary."""
    has_several_labels = len({row.labels for row in rows}) > 1
    blocks = defaultdict(list)
    for row in rows:
        parts = [row.settings.get("modalities"), f"{row.labels} labels" if has_several_labels else None]
        blocks[", ".join(filter(None, parts))].append(row)
    return blocks


def _get_background_class(row: ComparisonRow) -> str | None:
    return next((name for name in row.accuracy if name not in row.iou), None)


def _get_class_column_names(rows: Sequence[ComparisonRow], metric: MetricName, options: TableOptions) -> list[str]:
    """Return the classes that have a column in the main table. Otherwise they have a table of their own."""
    fits = metric == "miou" and len(rows[0].iou) <= MAX_CLASS_COLUMNS
    return list(rows[0].iou) if fits and options.class_layout not in ("rows", "none") else []


def _get_comparison_group(split: str, row: ComparisonRow) -> Hashable:
    """Rows are comparable if they would share a leaderboard."""
    return row.labels, row.settings.get("modalities"), row.settings.get("holdout") if split == "val" else None


def _make_area_cell(name: str, row: ComparisonRow) -> TableCell:
    return make_area_ratio_cell(name, (run["area_ratio"] for run in row.runs))


def _build_score_table(
    dataset: DatasetComparison, comparison: Comparison, shows_area_ratios: bool, options: TableOptions
) -> Table:
    rows, metric = dataset.rows, comparison.rank_by
    scores = ScoreColumns(ScoreFormat.for_metric(metric, options.percent))
    name_columns, classes = _make_name_columns(rows, metric), _get_class_column_names(rows, metric, options)
    columns = name_columns + scores.make_class_columns(get_class_metric(metric, options), classes, rows)
    columns += _make_summary_columns(rows, metric, options, scores)
    if shows_area_ratios:
        columns += make_columns(classes, _make_area_cell, {name: f"{name} area" for name in classes})
    if any(row.difference for row in rows):
        columns += [
            (
                "against baseline",
                lambda row: scores.score_format.format_difference(row.difference) if row.difference else "",
            ),
            ("verdict", lambda row: row.verdict),
        ]
    notes = [
        *iter_column_notes(dataset, comparison, options, bool(classes)),
        *([AREA_RATIO_NOTE] if shows_area_ratios else []),
        *iter_unchecked_notes(_get_named_sources(rows)),
        *iter_mark_notes(((format_row_name(row), row) for row in rows), MAX_TERMINAL_REASONS),
        *iter_row_notes(dataset, metric),
        *iter_tuning_notes(_get_tunings(rows)),
    ]
    warnings = merge_warnings(row.warnings for row in rows)
    get_group = partial(_get_comparison_group, comparison.split)
    shown_rows = _merge_skipped_rows(rows)
    return build_table(
        columns, shown_rows, notes, warnings=warnings, first_numeric_column=len(name_columns), get_group=get_group
    )


def _merge_skipped_rows(rows: Sequence[ComparisonRow]) -> list[ComparisonRow]:
    """Replace a block in which every method was skipped, as for a missing modality, with one row."""
    shown_rows = []
    for block in _group_by_block(rows).values():
        is_skipped = all(not row.runs and {run.status for run in row.unfinished} == {"skipped"} for row in block)
        shown_rows += [replace(block[0], method="all")] if is_skipped and len(block) > 1 else block
    return shown_rows


def _make_summary_columns(
    rows: Sequence[ComparisonRow], metric: MetricName, options: TableOptions, scores: ScoreColumns
) -> _Columns:
    keys = list_column_keys(metric, options, [*(["aa", "kappa"] if metric == "oa" else []), *COST_COLUMNS])
    other_scores: _Columns = [scores.make_summary_column(key) for key in keys[1:] if key in SCORE_TITLES]
    other_scores += scores.make_plugin_columns(rows[0].extra)
    columns_by_key: dict[str, Column[ComparisonRow]] = {
        "parameters": make_parameter_column("parameters", rows),
        "steps": ("steps", lambda row: format_optional(row.steps)),
        "seconds": ("seconds", lambda row: format_optional(row.seconds, ".1f" if metric == "oa" else ".0f")),
    }
    costs = [columns_by_key[key] for key in keys if key in COST_COLUMNS]
    if metric == "oa":
        return [
            ("OA", partial(_make_oa_cell, scores)),
            *other_scores,
            ("reach", lambda row: format_optional(_get_proximity(row, "reach"))),
            ("in reach", lambda row: _format_coarsely(scores.score_format, _get_proximity(row, "within_reach"))),
            *costs,
        ]
    columns = [*other_scores, replace(scores, shows_deviations=True).make_summary_column("miou"), *costs]
    if any(_get_proximity(row, "within_reach") for row in rows):
        columns.append(("in reach", lambda row: scores.score_format.format(_get_proximity(row, "within_reach"))))
    return [*columns, ("of full", lambda row: "" if row.of_full is None else f"{row.of_full:.1%}")]


def _make_oa_cell(scores: ScoreColumns, row: ComparisonRow) -> TableCell:
    if row.oa is None:
        return TableCell("failed" if any(run.status == "failed" for run in row.unfinished) else "not run")
    return replace(scores, shows_deviations=True).make_cell(row.oa, row.oa_sd)


def _format_coarsely(score_format: ScoreFormat, value: float | None) -> str:
    return replace(score_format, fraction_digits=3).format(value)


def _get_proximity(row: ComparisonRow, key: str) -> Any:
    return row.proximity[key] if row.proximity else None


def _build_class_table(
    rows: Sequence[ComparisonRow], metric: MetricName, shows_area_ratios: bool, options: TableOptions
) -> Table:
    scores, key = ScoreColumns(ScoreFormat.for_metric(metric, options.percent)), get_class_metric(metric, options)

    def make_cell(name: str, row: ComparisonRow) -> TableCell:
        cell = scores.make_score_cell(row, key, name)
        return replace(cell, text=f"{cell.text}, {_make_area_cell(name, row).text}") if shows_area_ratios else cell

    name_columns, classes = _make_name_columns(rows, metric), list(rows[0].accuracy if metric == "oa" else rows[0].iou)
    table = build_table(name_columns + make_columns(classes, make_cell), rows, first_numeric_column=len(name_columns))
    if not has_class_rows(options, len(classes), len(rows)):
        return table
    # Name each column by the values that distinguish its row.
    names = [[row[index].text for row in table.rows] for index in range(len(name_columns))]
    varying_names = [values for values in names if len(set(values)) > 1] or names[-1:]
    headers = [make_marked_cell("\n".join(name), row) for row, *name in zip(rows, *varying_names, strict=True)]
    return table.transpose("class", headers, len(name_columns))


def _build_distance_table(rows: Sequence[ComparisonRow], split: str, score_format: ScoreFormat) -> Table | None:
    """Return None if all pixels are far from the training pixels, or at an unknown distance."""
    if not any(distance_bin["pixels"] for row in rows for distance_bin in _get_proximity(row, "by_distance")[:-1]):
        return None

    def format_bin_oa(index: int, row: ComparisonRow) -> str:
        return _format_coarsely(score_format, _get_proximity(row, "by_distance")[index]["oa"])

    name_columns, bins = _make_name_columns(rows, "oa"), _get_proximity(rows[0], "by_distance")
    columns, pixel_count = list(name_columns), sum(distance_bin["pixels"] for distance_bin in bins)
    pixel_count += _get_proximity(rows[0], "unknown")["pixels"]
    for index, distance_bin in enumerate(bins):
        if distance_bin["pixels"]:
            start, end = distance_bin["from"], distance_bin["to"]
            distances = f"{start}+" if end is None else f"{start}-{end}"
            columns.append((f"{distances}\n{distance_bin['pixels'] / pixel_count:.0%}", partial(format_bin_oa, index)))
    note = f"Headers: the distance in pixels, and the fraction of the first row's {split} pixels at that distance."
    return build_table(columns, rows, [note], first_numeric_column=len(name_columns))
