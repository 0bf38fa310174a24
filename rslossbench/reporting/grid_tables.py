"""The tables with one row for each run: the results of `run`, and the estimates of `bench --dry-run`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rslossbench._utils.text import format_count
from rslossbench.analysis.config_diff import (
    flatten_config,
    format_dataset_name,
    format_seeds,
    format_settings,
    get_distinguishing_keys,
    get_varying_keys,
    get_varying_keys_by_group,
    is_component_option,
)
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.config import NO_SMOOTHING, TRAINING_OPTIONS
from rslossbench.reporting.fold_summary import print_fold_summary
from rslossbench.reporting.marks import MAX_TERMINAL_REASONS, iter_mark_notes, make_marked_cell
from rslossbench.reporting.score_columns import (
    ScoreColumns,
    get_class_metric,
    iter_boundary_notes,
    list_column_keys,
    make_parameter_column,
)
from rslossbench.reporting.source_tables import get_result_sources, iter_unchecked_notes, print_source_table
from rslossbench.reporting.tables import (
    MAX_CLASS_COLUMNS,
    PERCENT_NOTE,
    Column,
    build_table,
    format_miou_note,
    format_omitted_classes,
    format_optional,
    format_within_reach_note,
    iter_unknown_distance_notes,
    make_columns,
)
from rslossbench.reporting.terminal import print_table, print_text
from rslossbench.reporting.tuning_tables import format_trial_count, get_result_tunings, iter_tuning_notes
from rslossbench.split_spec import NO_HOLDOUT
from rslossbench.storage.schema import RunResult, SplitScores, merge_warnings
from rslossbench.storage.table_options import CLASS_METRIC_TITLES, SCORE_TITLES, TableOptions
from rslossbench.storage.trainings import format_kept_steps

if TYPE_CHECKING:  # importing it loads scipy, which `run` does not need
    from rslossbench.analysis.comparison import RunEstimate

_HEADING_KEYS = (
    "split",
    "holdout",
    "labels",
    "encoder",
    "weights",
    "steps",
    "batch_size",
    "crop",
    "lr",
    "smoothing",
    "seed",
)
_OMITTED_DEFAULTS = (("holdout", NO_HOLDOUT), ("labels", "full"), ("smoothing", NO_SMOOTHING))
_EXPLICIT_HEADING_KEYS = [key for key in TRAINING_OPTIONS if key not in (*_HEADING_KEYS, "precision")]
"""They appear in the heading only if the user gave them."""


@dataclass(frozen=True)
class _ResultRow:
    """A result with its flattened configuration, and its scores on the table's split, which may be empty."""

    result: RunResult
    settings: Mapping[str, Any]
    scores: Mapping[str, Any]

    def __getattr__(self, key: str) -> Any:
        """Give the scores as attributes, which is how `ScoreColumns` reads them."""
        return self.scores.get(key) if key in SplitScores.model_fields else getattr(self.result, key)


def print_results(
    results: Sequence[RunResult], output_directory: Path, explicit_options: Collection[str], options: TableOptions
) -> None:
    """Print one table for each dataset, since scores on different data are not comparable.

    Args:
        results: The results of a grid.
        output_directory: The parent of the run directories.
        explicit_options: The value of `GridRequest.explicit_options`.
        options: The scores to show, and their unit.
    """
    for dataset in dict.fromkeys(result.config["dataset"] for result in results):
        _print_dataset([result for result in results if result.config["dataset"] == dataset], explicit_options, options)
    cached_count = sum(result.status == "cached" for result in results)
    suffix = f" ({cached_count} of {len(results)} cached)" if cached_count else ""
    print_text(f"Run directories: {output_directory}{suffix}")


def _print_dataset(results: Sequence[RunResult], explicit_options: Collection[str], options: TableOptions) -> None:
    score_format, class_metric = ScoreFormat(bool(options.percent)), get_class_metric("miou", options)
    split = "test" if any(result.metrics for result in results) else "val"
    rows = [
        _ResultRow(
            result, flatten_config(result.config), (result.metrics if split == "test" else result.val_metrics) or {}
        )
        for result in results
    ]
    settings = [row.settings for row in rows]
    keys = ["model", "loss"]
    for key in get_distinguishing_keys(settings):
        if key not in keys and (not is_component_option(key) or _is_explicit_option(key, explicit_options)):
            keys.append(key)
    background_class = next((row.result.background_class for row in rows if row.scores), None)
    classes = list(
        dict.fromkeys(name for row in rows for name in row.scores.get("iou", {}) if name != background_class)
    )
    if len(classes) > MAX_CLASS_COLUMNS and not options.class_metric:
        classes = []
    columns: list[Column[_ResultRow]] = [
        ("model", lambda row: make_marked_cell(row.settings["model"], row.result)),
        *_make_setting_columns(keys[1:]),
        *_make_score_columns(rows, split, classes, options),
    ]
    subject = "Class IoUs, OA and AA are" if classes else "OA and AA are"
    if options.class_metric or options.columns is not None:
        subject = f"Class {CLASS_METRIC_TITLES[class_metric]} and the other scores are" if classes else "The scores are"
    scope = f"{subject} on the {split} split."
    notes = [f"{scope} {format_miou_note(background_class)}"] if any(row.scores for row in rows) else []
    notes += [PERCENT_NOTE] if score_format.is_percent else []
    notes += [*iter_boundary_notes(rows, class_metric), *_iter_notes(rows, split, keys)]
    notes += iter_tuning_notes(get_result_tunings(results))
    named_results = [(_format_name(row, keys), row.result) for row in rows if row.scores]
    varying_keys = [key for key in keys if len({repr(run_settings.get(key)) for run_settings in settings}) > 1]
    named_sources = [
        (make_marked_cell(_format_name(row, varying_keys), row.result), get_result_sources(row.result))
        for row in rows
        if row.scores
    ]
    notes += [*iter_unchecked_notes(named_sources), *iter_mark_notes(named_results, MAX_TERMINAL_REASONS)]
    warnings = merge_warnings(result.warnings for result in results)
    print_text(f"\n{format_dataset_name(results[0].config['dataset'], results[0].synthetic)}", style="bold")
    print_text(f"{_format_shared_settings(settings, keys, explicit_options)}\n")
    print_table(build_table(columns, rows, notes, warnings=warnings, first_numeric_column=len(keys)))
    pooled_keys = [key for key in keys if key not in ("split", "seed")]
    fold_runs = ((_format_name(row, pooled_keys), row.settings["split"], row.scores) for row in rows)
    print_fold_summary(fold_runs, score_format)
    print_source_table(named_sources, background_class, score_format)


def _format_name(row: _ResultRow, keys: Sequence[str]) -> str:
    values = {key: row.settings[key] for key in keys if row.settings.get(key) is not None}
    return " ".join(
        str(value) if isinstance(value, str) else format_settings({key: value}) for key, value in values.items()
    )


def _is_explicit_option(key: str, explicit_options: Collection[str]) -> bool:
    component_type, *_, name = key.split(".")  # the term of a loss expression is between them
    return f"{component_type}.{name}" in explicit_options


def _format_shared_settings(
    settings: Sequence[Mapping[str, Any]], column_keys: Collection[str], explicit_options: Collection[str]
) -> str:
    values = {key: value for run_settings in settings for key, value in run_settings.items() if value is not None}
    values |= {key: "by model" for key in get_varying_keys(settings) if not is_component_option(key)}
    keys = [*_HEADING_KEYS, *(key for key in _EXPLICIT_HEADING_KEYS if key in explicit_options)]
    keys += [key for key in values if is_component_option(key) and _is_explicit_option(key, explicit_options)]
    keys = [key for key in keys if key in values and key not in column_keys]
    return format_settings({key: values[key] for key in keys if (key, values[key]) not in _OMITTED_DEFAULTS})


def _make_setting_columns(keys: Sequence[str]) -> list[Column[_ResultRow]]:
    return make_columns(keys, lambda key, row: format_optional(row.settings.get(key)))


def _make_score_columns(
    rows: Sequence[_ResultRow], split: str, classes: Sequence[str], options: TableOptions
) -> list[Column[_ResultRow]]:
    scores = ScoreColumns(ScoreFormat(bool(options.percent)))
    format_score, is_nearby = scores.score_format.format, _has_nearby_training_pixels(rows)
    keys = list_column_keys("miou", options, ["oa", "aa", *(["kappa"] if is_nearby else []), "parameters"])[1:]

    def format_seconds(row: _ResultRow) -> str:
        return row.result.status if row.result.seconds is None else f"{row.result.seconds:.0f}"

    columns: list[Column[_ResultRow]] = []
    if split == "val" or any(row.result.val_metrics for row in rows):
        columns.append(("val mIoU", lambda row: format_score((row.result.val_metrics or {}).get("miou"))))
    if split == "test":
        columns.append(("test mIoU", lambda row: format_score(row.scores.get("miou"))))
    columns += scores.make_class_columns(get_class_metric("miou", options), classes, rows)
    columns += [scores.make_summary_column(key) for key in keys if key in SCORE_TITLES]
    columns += scores.make_plugin_columns(dict.fromkeys(name for row in rows for name in row.scores.get("extra", {})))
    if is_nearby:
        columns.append(("in reach", lambda row: format_score((row.result.proximity or {}).get("within_reach"))))
    if any(row.result.trainings for row in rows):
        columns.append(("kept/stop step", lambda row: format_kept_steps(row.result.trainings)))
    if "parameters" in keys:
        columns.append(make_parameter_column("parameters", rows))
    if "steps" in keys:
        columns += _make_setting_columns(["steps"])
    return [*columns, ("seconds", format_seconds)]  # it also shows why a run has no scores


def _has_nearby_training_pixels(rows: Sequence[_ResultRow]) -> bool:
    return any(
        proximity["within_reach"] or any(distance_bin["pixels"] for distance_bin in proximity["by_distance"][:-1])
        for row in rows
        if (proximity := row.result.proximity)
    )


def _iter_notes(rows: Sequence[_ResultRow], split: str, keys: Sequence[str]) -> Iterator[str]:
    if any((row.result.val_metrics or {}).get("exact_share", 1) < 1 for row in rows):
        yield "Validation scores on partial labels are not comparable with scores on full labels."
    exact_fraction = min(row.scores.get("exact_share", 1) for row in rows)
    if exact_fraction < 1:
        yield f"OA counts only the pixels that are labelled with exactly one class: as few as {exact_fraction:.0%}."
    proximities = [row.result.proximity for row in rows if row.scores]
    if _has_nearby_training_pixels(rows):
        yield format_within_reach_note(split)
    elif proximities and all(proximity and proximity["within_reach"] == 0 for proximity in proximities):
        yield f"No {split} pixel has a training pixel in its receptive field."
    yield from iter_unknown_distance_notes(split, proximities)
    omitted_classes = {
        f"split {row.settings['split']}, seed {row.settings['seed']}": row.result.left_out
        for row in rows
        if row.result.left_out
    }
    for context, names in omitted_classes.items():
        yield format_omitted_classes(names, context)
    for row in rows:
        if row.result.reason:
            name = " ".join(str(row.settings[key]) for key in keys if row.settings.get(key) is not None)
            yield f"{row.result.status.capitalize()} {name}: {row.result.reason}"


def print_plan(estimates: Sequence["RunEstimate"]) -> None:
    """Print the status or estimated duration of the trials and of the seeds of each row of a suite, and the total."""
    settings = [estimate.settings for estimate in estimates]
    # A method's name already identifies the settings that are constant within it.
    keys_by_method = get_varying_keys_by_group(settings, (estimate.method for estimate in estimates))
    visible_keys = {"labels", "modalities", "steps"}.union(*keys_by_method.values())
    keys = [key for key in get_varying_keys(settings) if key in visible_keys and key != "seed"]
    groups = defaultdict(list)
    for estimate in estimates:
        values = [estimate.settings.get(key) for key in keys]
        groups[repr([estimate.method, values, estimate.status, estimate.trial is None])].append(estimate)
    columns: list[Column[Sequence[RunEstimate]]] = [
        ("method", lambda group: group[0].method),
        *make_columns(keys, _format_planned_setting),
        ("runs", _format_planned_runs),
        ("time", _format_planned_time),
    ]
    notes = [f"Skipped: {reason}" for reason in dict.fromkeys(estimate.reason for estimate in estimates) if reason]
    notes += filter(None, [format_trial_count(estimates), _format_total(estimates)])
    print_table(build_table(columns, list(groups.values()), notes, first_numeric_column=len(keys) + 2))


def _format_planned_setting(key: str, group: Sequence[RunEstimate]) -> str:
    return format_optional(group[0].settings.get(key))


def _format_planned_runs(group: Sequence["RunEstimate"]) -> str:
    if group[0].trial:
        return format_count(len(group), "trial")
    return format_seeds(sorted({estimate.settings["seed"] for estimate in group}))


def _format_planned_time(group: Sequence["RunEstimate"]) -> str:
    if group[0].status != "waiting":
        return group[0].status
    return _format_duration(None if group[0].seconds is None else sum(estimate.seconds or 0 for estimate in group))


def _format_total(estimates: Sequence["RunEstimate"]) -> str:
    durations = [estimate.seconds for estimate in estimates if estimate.status == "waiting"]
    network_durations = [seconds for seconds in durations if seconds is not None]
    text = f"{len(durations)} of {len(estimates)} runs to execute"
    if network_durations:
        text += f": about {_format_duration(sum(network_durations))}, from a few steps timed on this machine"
        if any(estimate.settings.get("early_stopping") for estimate in estimates if estimate.status == "waiting"):
            text += ", or less if runs stop early"
    if None in durations:
        text += f". No estimate for the {durations.count(None)} that are not networks"
    return f"{text}."


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
