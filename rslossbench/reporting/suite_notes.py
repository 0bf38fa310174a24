"""The notes below the main table of `bench`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rslossbench.analysis.comparison import Comparison, ComparisonRow, DatasetComparison
from rslossbench.analysis.config_diff import format_seeds, format_settings
from rslossbench.analysis.partitions import format_by_partition
from rslossbench.analysis.score_format import IMAGE_INTERVAL_NOTE, ScoreFormat
from rslossbench.analysis.statistics import RunKey
from rslossbench.metrics import MetricName
from rslossbench.reporting.score_columns import (
    format_interval_units,
    format_sample_units,
    get_class_metric,
    iter_boundary_notes,
)
from rslossbench.reporting.tables import (
    format_omitted_classes,
    format_within_reach_note,
    iter_unknown_distance_notes,
)
from rslossbench.storage.table_options import CLASS_METRIC_TITLES, TableOptions


def format_row_name(row: ComparisonRow) -> str:
    """Return the method, with its labels and modalities where they may differ from those of other rows."""
    name = row.method if row.labels == "full" else f"{row.method} ({row.labels})"
    return f"{name} on {row.modalities}" if "modalities" in row.settings else name


def list_folds(rows: Sequence[ComparisonRow]) -> list[int]:
    """Return the folds that any of `rows` pools. The list is empty unless the split is k-fold."""
    return sorted({fold for row in rows for fold in row.folds})


def iter_column_notes(
    dataset: DatasetComparison, comparison: Comparison, options: TableOptions, has_class_columns: bool
) -> Iterator[str]:
    """Define the columns of the main table."""
    rows, class_metric = dataset.rows, get_class_metric(comparison.rank_by, options)
    subject = "IoU" if class_metric == "iou" and comparison.rank_by == "miou" else "Scores"
    unit = " in percent" if ScoreFormat.for_metric(comparison.rank_by, options.percent).is_percent else ""
    yield from iter_unknown_distance_notes(comparison.split, [row.proximity for row in rows])
    has_folds = bool(list_folds(rows))
    statistic = f"mean ± standard deviation over {format_sample_units(has_folds)}"
    if max(len(row.runs) for row in rows) == 1:
        statistic = "from a single run of each method"
    yield f"{subject}{unit}: {statistic}. Seconds: the time to fit one {'fold' if has_folds else 'seed'}."
    yield from iter_boundary_notes(rows, class_metric)
    if any((row.settings | dataset.settings).get("early_stopping") for row in rows):
        yield "Steps: the maximum. The report has the step at which each run stopped."
    if class_metric != "iou" and has_class_columns:
        yield f"Class columns: {CLASS_METRIC_TITLES[class_metric]}."
    if comparison.rank_by == "oa":
        yield f"Reach: the receptive-field radius in pixels. {format_within_reach_note(comparison.split)}"
        runs = (run for row in rows for run in row.runs if run["left_out"])
        omitted_classes = {RunKey(run["seed"], run.get("fold") or 0): run["left_out"] for run in runs}
        for run_key, names in sorted(omitted_classes.items()):
            yield format_omitted_classes(names, str(run_key))
    elif any(row.of_full for row in rows):
        yield "Of full: mIoU relative to the best mIoU on full labels."
    if any(row.difference and row.difference.low is not None for row in rows):
        yield f"Brackets: the paired 95% confidence interval over {format_interval_units(has_folds, dataset.images)}."
    if any(row.difference and row.difference.image_interval for row in rows):
        yield IMAGE_INTERVAL_NOTE
    if comparison.split == "val" and len({row.labels for row in rows}) > 1:
        yield "Validation scores under different labels are not comparable."
    if comparison.split == "val" and any("holdout" in row.settings for row in rows):
        yield "Validation scores under different holdouts are not comparable."


def iter_row_notes(dataset: DatasetComparison, metric: MetricName) -> Iterator[str]:
    """Describe each sweep's outcome, and the failed and skipped runs."""
    rows_by_reason = defaultdict(list)
    for row in filter(_is_skipped_for_one_reason, dataset.rows):
        rows_by_reason[row.unfinished[0].reason].append(row)
    # One missing modality, or labels that do not suit the dataset, skip many rows.
    skipped_rows = {reason: group for reason, group in rows_by_reason.items() if metric == "oa" or len(group) > 1}
    for row in dataset.rows:
        name = format_row_name(row)
        if row.candidates and row.candidates[0].partition:
            yield f"{name}: {_format_partition_selections(row, metric)}"
        elif row.candidates:
            yield f"{name}: {_format_selection(row, dataset.settings, metric)}"
        seeds_by_error = defaultdict(list)
        for run in row.unfinished:
            subject = f"{run.status.capitalize()} {name}"
            if run.candidate:
                subject += f" with {format_settings(run.candidate)}"
            if run.fold:
                subject += f", fold {run.fold}"
            seeds_by_error[subject, run.reason].append(run.seed)
        if _is_skipped_for_one_reason(row) and row.unfinished[0].reason in skipped_rows:
            continue
        for (subject, reason), seeds in seeds_by_error.items():
            yield f"{subject}, {format_seeds(seeds)}: {reason}"
    for reason, group in skipped_rows.items():
        subject = group[0].method if len(group) == 1 else f"{len(group)} rows"
        blocks = dict.fromkeys(row.modalities if metric == "oa" else f"{row.labels} labels" for row in group)
        yield f"Not run ({subject} on {' and '.join(blocks)}): {reason}"


def _is_skipped_for_one_reason(row: ComparisonRow) -> bool:
    causes = {(run.status, run.reason, format_settings(run.candidate)) for run in row.unfinished}
    return not row.runs and len(causes) == 1 and row.unfinished[0].status == "skipped"


def _format_partition_selections(row: ComparisonRow, metric: MetricName) -> str:
    candidates_by_partition = defaultdict(list)
    for candidate in row.candidates:
        candidates_by_partition[str(candidate.partition)].append(candidate)
    outcomes, excluded = {}, {}
    for partition, candidates in candidates_by_partition.items():
        collapsed = [format_settings(candidate.settings) for candidate in candidates if candidate.collapsed]
        if winner := next((candidate for candidate in candidates if candidate.chosen), None):
            outcomes[partition] = format_settings(winner.settings)
            if collapsed:
                excluded[partition] = " and ".join(collapsed)
        elif collapsed:
            best = max(candidates, key=lambda candidate: getattr(candidate, f"val_{metric}") or 0)
            outcomes[partition] = f"{format_settings(best.settings)}, shown but not selected, because all collapsed"
        else:
            outcomes[partition] = "none, for lack of validation scores"
    text = f"{format_by_partition(outcomes)}."
    return text + (f" Excluded as collapsed: {format_by_partition(excluded)}." if excluded else "")


def _format_selection(row: ComparisonRow, shared_settings: Mapping[str, Any], metric: MetricName) -> str:
    compared = [candidate for candidate in row.candidates if getattr(candidate, f"val_{metric}") is not None]
    # If all candidates have collapsed, none is chosen, and only the row's settings identify the one that it shows.
    settings = {**shared_settings, **row.settings}
    shown = (
        candidate for candidate in compared if all(item in settings.items() for item in candidate.settings.items())
    )
    winner = next((candidate for candidate in compared if candidate.chosen), None) or next(shown, None)
    if winner is None:
        return "no candidate was selected, because the candidates have no validation scores on the same pixels."
    text = f"{format_settings(winner.settings)}, the best of {len(compared)} on validation"
    text += "." if winner.chosen else ", is shown but not selected, because all collapsed."
    if winner.chosen and (excluded := [format_settings(other.settings) for other in compared if other.collapsed]):
        text += f" Excluded as collapsed: {'; '.join(excluded)}."
    if seeds := sorted({run.seed for run in row.unfinished if run.candidate == winner.settings}):
        runs = f"{'some folds of ' if row.folds else ''}{format_seeds(seeds)}"
        text += f" This candidate has no result for {runs}, which its row excludes."
    return text
