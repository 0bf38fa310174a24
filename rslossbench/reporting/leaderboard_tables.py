"""The tables of a report: each leaderboard's ranking, classes and sweeps, and the runs without a result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.analysis.aggregation import SeedGroup, get_run_key
from rslossbench.analysis.area_ratios import compute_area_ratios
from rslossbench.analysis.baselines import format_unique_name
from rslossbench.analysis.config_diff import (
    flatten_config,
    format_dataset_name,
    format_settings,
    get_distinguishing_keys,
)
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.analysis.partitions import format_partitions, get_partition
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.reporting.commands import format_run_command
from rslossbench.reporting.marks import get_marks, iter_mark_notes, make_marked_cell
from rslossbench.reporting.row_columns import (
    has_mixed_hardware,
    iter_baseline_notes,
    make_name_cell,
    make_plugin_columns,
    make_selected_columns,
)
from rslossbench.reporting.score_columns import (
    ScoreColumns,
    format_interval_units,
    format_sample_units,
    get_class_metric,
    has_class_rows,
    iter_boundary_notes,
    list_column_keys,
)
from rslossbench.reporting.source_tables import (
    NamedSources,
    build_source_table,
    has_distinct_sources,
    iter_unchecked_notes,
)
from rslossbench.reporting.tables import (
    AREA_RATIO_NOTE,
    METRIC_TITLES,
    PERCENT_NOTE,
    Column,
    Table,
    TableCell,
    build_table,
    format_omitted_classes,
    format_optional,
    get_score_format,
    make_area_ratio_cell,
    make_columns,
    make_numeric_cell,
)
from rslossbench.reporting.tuning_tables import get_leaderboard_tunings, iter_tuning_notes
from rslossbench.split_spec import get_fold
from rslossbench.storage.schema import PendingRunRecord
from rslossbench.storage.table_options import CLASS_METRIC_TITLES, COST_COLUMNS
from rslossbench.storage.trainings import format_kept_steps


def _make_name_columns(leaderboard: Leaderboard) -> list[Column[LeaderboardRow]]:
    return [
        ("#", lambda row: TableCell(format_optional(row.rank), row.rank)),
        ("Method", lambda row: make_name_cell(row, leaderboard.table_options)),
    ]


def build_ranking_table(leaderboard: Leaderboard) -> Table:
    """Build a leaderboard's main table, with notes on what limits the comparison."""
    rows, metric, score_format = leaderboard.rows, leaderboard.metric, get_score_format(leaderboard)
    scores = ScoreColumns(score_format, missing_text="")
    default_keys = [*(["aa", "kappa"] if metric == "oa" else ["oa", "aa"]), *COST_COLUMNS]
    keys = list_column_keys(metric, leaderboard.table_options, default_keys)[1:]
    columns: list[Column[LeaderboardRow]] = [
        *_make_name_columns(leaderboard),
        replace(scores, shows_deviations=True).make_summary_column(metric),
        ("95% interval", partial(_make_interval_cell, score_format)),
        ("Standing", lambda row: row.significance_label),
        ("Behind best", partial(_make_difference_cell, score_format)),
        ("Against baseline", partial(_make_baseline_cell, score_format)),
        *make_selected_columns((key for key in keys if key not in COST_COLUMNS), rows, scores),
        *make_plugin_columns([leaderboard], scores),
        ("Seeds", lambda row: make_numeric_cell(len(row.seeds), "d")),
        ("Folds", lambda row: make_numeric_cell(len(row.folds) or None, "d")),
        *make_selected_columns((key for key in keys if key in COST_COLUMNS), rows, scores),
        ("Kept/stop step", _format_kept_steps),
        ("Batch", _make_batch_cell),
    ]
    if any(row.within_reach for row in rows):
        columns.append(("In reach", lambda row: make_numeric_cell(row.within_reach, ".0%")))
    columns.append(("Settings", lambda row: format_settings(row.distinguishing_settings)))
    notes = [
        *iter_mark_notes((format_unique_name(row), row) for row in rows),
        *iter_unchecked_notes(_get_named_sources(leaderboard)),
        *_iter_column_notes(leaderboard),
        *iter_tuning_notes(get_leaderboard_tunings(leaderboard)),
        *_iter_ranking_notes(leaderboard),
    ]
    return build_table(columns, rows, notes, warnings=leaderboard.warnings, get_group=lambda row: leaderboard)


def _get_named_sources(leaderboard: Leaderboard) -> NamedSources:
    return [
        (make_marked_cell(f"{row.rank}. {row.name}" if row.rank else format_unique_name(row), row), row.sources)
        for row in leaderboard.rows
    ]


def _make_interval_cell(score_format: ScoreFormat, row: LeaderboardRow) -> TableCell:
    if row.interval is None:
        return TableCell("")
    return TableCell(" to ".join(map(score_format.format, row.interval)), row.interval[0])


def _make_difference_cell(score_format: ScoreFormat, row: LeaderboardRow) -> TableCell:
    difference = row.difference_from_best
    if difference is None:
        return TableCell("", 0)
    text = score_format.format(difference.mean, "+")
    if difference.high is not None:
        text += f" ± {score_format.format(difference.high - difference.mean)}"
    return TableCell(text, difference.mean)


def _make_baseline_cell(score_format: ScoreFormat, row: LeaderboardRow) -> TableCell:
    if difference := row.difference_from_baseline:
        return TableCell(score_format.format_difference(difference), difference.mean)
    return TableCell("baseline", 0) if row.baseline is row else TableCell("")


def _format_kept_steps(row: LeaderboardRow) -> str:
    """Separate the runs by semicolons."""
    return "; ".join(format_kept_steps(map(vars, run.metadata.trainings)) for run in row.runs if run.metadata.trainings)


def _make_batch_cell(row: LeaderboardRow) -> TableCell:
    batch_size, crop = row.seed_group.settings["batch_size"], row.seed_group.settings["crop"]
    if isinstance(batch_size, int) and isinstance(crop, int):
        return TableCell(f"{batch_size} × {crop}²", batch_size * crop**2)
    return TableCell(next((value for value in (batch_size, crop) if isinstance(value, str)), ""))  # as in "per fold"


def _iter_column_notes(leaderboard: Leaderboard) -> Iterator[str]:
    rows = leaderboard.rows
    if get_score_format(leaderboard).is_percent:
        yield PERCENT_NOTE
    if any(len(row.runs) > 1 for row in rows):
        units = format_sample_units(bool(rows[0].folds))
        yield f"{METRIC_TITLES[leaderboard.metric]}: mean ± standard deviation over {units}."
    if any(row.difference_from_baseline for row in rows):
        yield "Against baseline: the paired difference, with its 95% confidence interval in brackets."
    if rows[0].folds:
        yield f"The intervals are over {format_interval_units(True, rows[0].image_count)}."
    yield from iter_baseline_notes(rows)
    yield from iter_boundary_notes(rows, get_class_metric(leaderboard.metric, leaderboard.table_options))


def _iter_ranking_notes(leaderboard: Leaderboard) -> Iterator[str]:
    rows = leaderboard.rows
    runs = [run for row in rows for run in row.runs]
    if leaderboard.shared_settings:
        yield f"Shared settings, where applicable: {format_settings(leaderboard.shared_settings)}."
    if len({(row.total_steps, _make_batch_cell(row)) for row in rows if row.total_steps}) > 1:
        yield "The rows differ in training steps, batch size or crop size: see Steps and Batch."
    if len({hash_json(run.metadata.provenance.get("runner")) for run in runs}) > 1:
        yield "The rows come from different versions of rslossbench."
    if has_mixed_hardware(rows):
        yield "The rows ran on different hardware or thread counts, so their seconds are not comparable."
    if rows[0].image_count == 1 and not rows[0].folds:
        yield "With one image, the intervals cover only the variance over seeds, and do not apply to other images."
    if leaderboard.split == "val" and any(run.metrics.test for run in runs):
        yield "Some candidates have test scores, which are not shown because the winner of their sweep has none."
    if any(row.score > previous_row.score for previous_row, row in pairwise(row for row in rows if row.rank)):
        yield "A rejected candidate ranks below its sweep's winner, which is better on the seeds that they share."
    for row in rows:
        scored_partitions = {get_partition(run.metadata.config) for run in row.runs}
        if row.selection and (partitions := [name for name in row.selection.rankings if name not in scored_partitions]):
            yield f"{row.name}: the row excludes {format_partitions(partitions)}, where no winner has a score."
    omitted_classes = {get_run_key(run): run.metadata.left_out for run in runs if run.metadata.left_out}
    for run_key, names in sorted(omitted_classes.items()):
        yield format_omitted_classes(names, str(run_key))


def format_class_title(leaderboard: Leaderboard) -> str:
    """Return the title of `build_class_table`, such as "IoU by class (%)"."""
    key = get_class_metric(leaderboard.metric, leaderboard.table_options)
    return f"{CLASS_METRIC_TITLES[key]} by class{get_score_format(leaderboard).unit}"


def build_class_table(leaderboard: Leaderboard, may_transpose: bool = False) -> Table:
    """Build the table of each row's score by class. With `may_transpose`, the classes are rows if there are many."""
    rows, classes, options = leaderboard.rows, leaderboard.classes, leaderboard.table_options
    scores = ScoreColumns(get_score_format(leaderboard), missing_text="")
    columns = _make_name_columns(leaderboard)
    columns += scores.make_class_columns(get_class_metric(leaderboard.metric, options), classes, rows)
    table = build_table(columns, rows, keep_empty_columns=True, get_group=lambda row: leaderboard)
    if not (may_transpose and has_class_rows(options, len(classes), len(rows))):
        return table
    names = [make_name_cell(row, options) for row in rows]
    if len({row.name for row in rows}) < len(rows):
        names = [name for name, _ in _get_named_sources(leaderboard)]
    return table.transpose("Class", names, 2)


def build_area_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each row's area ratio by class. It has no rows for a single, fully labelled source."""
    ratios = {
        row: [compute_area_ratios(scores.sources) for scores in row.scores]
        for row in leaderboard.rows
        if has_distinct_sources(row.sources)
    }
    class_columns: list[Column[LeaderboardRow]] = make_columns(
        leaderboard.classes, lambda name, row: make_area_ratio_cell(name, ratios[row])
    )
    columns = _make_name_columns(leaderboard) + class_columns
    return build_table(columns, list(ratios), [AREA_RATIO_NOTE], first_numeric_column=2)


def build_leaderboard_source_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each row's scores and class fractions by source, as means over seeds."""
    background_class = leaderboard.metadata.background_class
    return build_source_table(_get_named_sources(leaderboard), background_class, get_score_format(leaderboard))


def build_tuning_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each sweep's candidates and the validation scores that were compared."""
    score_format = get_score_format(leaderboard)
    rows, named_candidates = [], []
    for row in leaderboard.rows:
        rankings = row.selection.rankings if row.selection else {}
        for partition, ranking in rankings.items():
            name_cell = make_name_cell(row, leaderboard.table_options)
            for index, (candidate, val_row) in enumerate(ranking.items()):
                settings = format_settings(_get_swept_settings(candidate, row))
                settings = f"{partition}: {settings}" if len(rankings) > 1 else settings
                outcome = "shown, but not selected" if val_row.collapse else "selected"
                named_candidates.append((f"{row.name}, {settings}", val_row))
                rows.append(
                    [
                        replace(name_cell, marks=get_marks(val_row)),
                        TableCell(settings),
                        TableCell(score_format.format(val_row.score), val_row.score),
                        TableCell("" if index else outcome),
                    ]
                )
    headers = ["Method", "Settings", f"Validation {METRIC_TITLES[leaderboard.metric]}{score_format.unit}", "Outcome"]
    return Table(headers, rows, list(iter_mark_notes(named_candidates)))


def _get_swept_settings(candidate: SeedGroup, winner: LeaderboardRow) -> dict[str, Any]:
    return {
        key: candidate.settings.get(key)
        for key, value in winner.seed_group.settings.items()
        if any(repr(other.settings.get(key)) != repr(value) for other in winner.candidates)
    }


@dataclass(frozen=True)
class MissingResult:
    """The seeds of one configuration that have no result, for the same reason. `record` is that of one of them."""

    record: PendingRunRecord
    seeds: list[int]

    @property
    def command(self) -> str:
        """The command that retries the runs. Like `data` and `method`, it is empty for an unreadable directory."""
        return format_run_command(self.record.config, None, self.seeds) if self.record.config else ""

    @property
    def data(self) -> str:
        """The dataset, modalities, labels and fold."""
        config = self.record.config
        if config is None:
            return ""
        parts = [format_dataset_name(Path(config.dataset).name, self.record.synthetic), "+".join(config.modalities)]
        if config.labels != "full":
            parts.append(f"{config.labels} labels")
        if get_fold(config.split):
            parts.append(f"fold {get_fold(config.split)}")
        return ", ".join(parts)

    @property
    def method(self) -> str:
        """The model and loss."""
        config = self.record.config
        return " · ".join(filter(None, (config.model, config.loss))) if config else ""

    @property
    def settings(self) -> dict[str, Any]:
        """The flattened configuration."""
        return flatten_config(self.record.config.model_dump()) if self.record.config else {}


def group_pending_records(records: Iterable[PendingRunRecord]) -> list[MissingResult]:
    """Merge the records that differ only in their seed."""
    groups = defaultdict(list)
    for record in records:
        groups[hash_json(record.model_dump(exclude={"config": {"seed"}, "id": True}))].append(record)
    return [
        MissingResult(group[0], sorted(record.config.seed for record in group if record.config))
        for group in groups.values()
    ]


def build_missing_table(missing: Sequence[MissingResult]) -> Table:
    """Build the table of failed, skipped, unfinished and unreadable runs."""
    keys = get_distinguishing_keys([result.settings for result in missing if result.record.config])
    keys = [key for key in keys if key not in ("dataset", "labels", "modalities", "model", "loss", "seed")]

    def format_distinguishing_settings(result: MissingResult) -> str:
        settings = result.settings
        return format_settings({key: settings[key] for key in keys if settings.get(key) is not None})

    columns: list[Column[MissingResult]] = [
        ("Status", lambda result: result.record.status),
        ("Method", lambda result: result.method),
        ("Data", lambda result: result.data),
        ("Seeds", lambda result: ", ".join(map(str, result.seeds))),
        ("Settings", format_distinguishing_settings),
        ("Reason", lambda result: result.record.reason),
    ]
    return build_table(columns, missing)
