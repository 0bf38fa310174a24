"""Executes a suite: its runs, the selection of each sweep's winners, the comparison and the report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.ownership import PngOutput
from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.claims import evaluate_claim
from rslossbench.analysis.comparison import (
    Comparison,
    DatasetComparison,
    SuiteRow,
    UnfinishedRun,
    compare_rows,
    get_shared_settings,
)
from rslossbench.analysis.config_diff import flatten_config
from rslossbench.analysis.partitions import get_partition, merge_settings
from rslossbench.errors import UserError, format_error
from rslossbench.reporting.marks import get_marks
from rslossbench.reporting.report import Report
from rslossbench.reporting.tables import find_latex_label
from rslossbench.runs.executor_session import reuse_workers
from rslossbench.runs.isolation import stop_isolation_worker
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.progress import GridProgress
from rslossbench.runs.runner import execute_runs
from rslossbench.runs.sweeps import is_stored, read_runs
from rslossbench.split_spec import get_fold, strip_fold
from rslossbench.storage.collection import RunCollection
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.layout import SUITE_FILE
from rslossbench.storage.record import RunRecord
from rslossbench.suites.class_maps import write_class_maps
from rslossbench.suites.planning import PlannedRow, plan_rows
from rslossbench.suites.suite import Suite
from rslossbench.suites.tuning import tune_rows
from rslossbench.suites.winners import Results, RowOutcome, build_suite_record, select_row_winners
from rslossbench.visualization.content import Label

_HARDWARE_KEYS = ("device_name", "threads", "precision", "libraries")


def run_suite(suite: Suite, show_progress: bool = True, overwrite: bool = False) -> Comparison:
    """Execute the suite's unfinished runs, compare its methods, and write its report.

    Args:
        suite: The suite.
        show_progress: Whether to report progress on standard error.
        overwrite: Whether to replace report files and figures that are not the unchanged output of this suite.

    Returns:
        The comparison, which lists failed and skipped runs instead of raising for them.

    Raises:
        UserError: If the suite is invalid, or all its runs are skipped.
    """
    with GridProgress(show_progress) as progress:
        planned_rows = plan_rows(suite, progress.update_stage)
        _log_skipped_rows(planned_rows, progress)
        with reuse_workers():
            planned_rows = tune_rows(planned_rows, suite, progress)
            initial_runs = [run for row in planned_rows for run in row.initial_runs]
            results = _execute_in_seed_order(initial_runs, progress)
            outcomes = {row: select_row_winners(row, results, suite.config.rank_by) for row in planned_rows}
            # A failed seed is not retried: if it succeeded, the report would select on other seeds than `bench` did.
            winner_runs = [run for row in planned_rows if row.is_sweep for run in outcomes[row].runs if is_stored(run)]
            if winner_runs and suite.split == "test":
                results |= _execute_in_seed_order(winner_runs, progress)
        stop_isolation_worker()

        collection = read_runs(initial_runs)
        if suite.split == "val":
            collection.hide_test_scores()
        rows = {row: _aggregate_row(row, outcomes[row], results, collection, suite) for row in planned_rows}
        tables = [
            _build_dataset_comparison({row: rows[row] for row in table_rows}, index, suite, overwrite, progress)
            for index, table_rows in enumerate(_group_by_table(planned_rows))
        ]
        map_paths = [Path(table.maps) for table in tables if table.maps]
        report_path = _try_write(partial(_write_report, suite, collection, outcomes, map_paths, overwrite), progress)
    hardware = [{key: run.environment.get(key) for key in _HARDWARE_KEYS} for row in rows.values() for run in row.runs]
    return Comparison(
        title=suite.title,
        split=suite.split,
        hardware=list({hash_json(device): device for device in hardware if device["device_name"]}.values()),
        tables=tables,
        published=suite.config.published.model_dump() if suite.config.published else None,
        rank_by=suite.config.rank_by,
        report=report_path,
    )


def _log_skipped_rows(rows: Sequence[PlannedRow], progress: GridProgress) -> None:
    """Report missing files before the other rows train. If no row can run, the preflight check raises them instead."""
    row_counts = Counter(row.data.skip_reason for row in rows)
    if row_counts.pop(None, 0):
        for reason, row_count in row_counts.items():
            progress.log_message(f"Skipping {row_count} of {len(rows)} rows: {reason}")


def _execute_in_seed_order(runs: Iterable[PlannedRun], progress: GridProgress) -> Results:
    """Execute runs seed by seed, so that an interrupted suite has complete tables for its first seeds."""
    runs = sorted(runs, key=lambda run: run.config.seed)
    return {repr(run.config): result for run, result in zip(runs, execute_runs(runs, progress), strict=True)}


def _aggregate_row(
    row: PlannedRow, outcome: RowOutcome, results: Results, collection: RunCollection, suite: Suite
) -> SuiteRow:
    metric = suite.config.rank_by
    shown_runs = [run for run in outcome.runs if results[repr(run.config)].path]
    # The collection omits a damaged directory. Loading it again raises the error that names the file.
    records = [collection.runs.get(run.id) or RunRecord(run.directory.path).load() for run in shown_runs]
    settings_by_partition: dict[str, dict[str, Any]] = {}
    for run in shown_runs or (outcome.runs or row.candidates[0])[:1]:
        settings = flatten_config(results[repr(run.config)].config) | {"split": strip_fold(run.config.split)}
        del settings["seed"]
        settings_by_partition.setdefault(get_partition(run.config), settings)
    unfinished = []
    for runs, swept_settings in zip(row.candidates, outcome.swept_settings, strict=True):
        for run in runs:
            result = results[repr(run.config)]
            fold = get_fold(run.config.split)
            if result.reason:
                unfinished.append(UnfinishedRun(run.config.seed, swept_settings, result.status, result.reason, fold))
            elif (result.metrics or result.val_metrics or {}).get(metric) is None:
                reason = "The scored split has no foreground pixels."
                unfinished.append(UnfinishedRun(run.config.seed, swept_settings, "skipped", reason, fold))
    seed_group = SeedGroup(records, merge_settings(settings_by_partition))
    return SuiteRow(
        seed_group, suite.split, metric, row.method, row.labels, outcome.candidates, unfinished, outcome.tuning
    )


def _group_by_table(rows: Iterable[PlannedRow]) -> list[list[PlannedRow]]:
    """Group rows by dataset and split. Within a table, rows with the same labels and modalities are adjacent."""
    blocks = defaultdict(list)
    for row in rows:
        blocks[row.data.block_key].append(row)
    tables: dict[str, list[PlannedRow]] = defaultdict(list)
    for block in blocks.values():
        tables[block[0].data.table_key] += block
    return list(tables.values())


def _build_dataset_comparison(
    rows_by_plan: Mapping[PlannedRow, SuiteRow], table_index: int, suite: Suite, overwrite: bool, progress: GridProgress
) -> DatasetComparison:
    """Compare the rows of one table, and write its class maps if the suite ranks by OA."""
    rows, data = list(rows_by_plan.values()), next(iter(rows_by_plan)).data
    maps_path = None
    if suite.config.rank_by == "oa":
        suffix = f"-{table_index + 1}" if table_index else ""
        path = suite.command_request.output_directory / f"{suite.name}-maps{suffix}.png"
        panels = [_get_map_panel(planned_row, row, suite) for planned_row, row in rows_by_plan.items() if row.runs]
        if panels:
            output = PngOutput(path, {"suite": suite.name})
            write_maps = partial(write_class_maps, panels, suite.split, output, overwrite, progress)
            maps_path = _try_write(write_maps, progress)
    options = ", ".join(f"{name}={value}" for name, value in data.options.items())
    metric_plugins = [component.name for component in suite.methods[0].request.get_components("metric")]
    return DatasetComparison(
        dataset=f"{data.name} ({options})" if options else data.name,
        synthetic=data.loaded.dataset.synthetic,
        images=max(row.image_count for row in rows),
        settings=get_shared_settings(rows),
        rows=compare_rows(rows, suite.config.baseline, data.loaded.dataset.classes, metric_plugins),
        findings=[
            finding for claim in suite.config.claim for finding in evaluate_claim(claim, rows, suite.config.percent)
        ],
        maps=maps_path,
    )


def _get_map_panel(planned_row: PlannedRow, row: SuiteRow, suite: Suite) -> tuple[Label, PlannedRun]:
    """Return the title of the row's class map, and its first finished run."""
    stored_runs = {run.id: run for runs in planned_row.candidates for run in runs if is_stored(run)}
    suffix, latex = f" ({row.used_modalities}), {row.run_keys[0]}", find_latex_label(row.method, suite.table_options)
    return Label(row.method + suffix, get_marks(row), latex=latex and latex + suffix), stored_runs[
        row.runs[0].metadata.id
    ]


def _write_report(
    suite: Suite,
    collection: RunCollection,
    outcomes: Mapping[PlannedRow, RowOutcome],
    map_paths: Sequence[Path],
    overwrite: bool,
) -> Path:
    """Also write suite.json, from which a later `report` reads the names and how to show the results."""
    directory = suite.command_request.output_directory / "report" / suite.name
    record = build_suite_record(suite, outcomes, RunDirectory(directory))
    collection.suites.append(record)
    RunDirectory(directory).write_json(SUITE_FILE, record)  # first, since the report may not be replaceable
    return Report.from_collection(collection, title=suite.title).write(directory, overwrite, suite.name, map_paths)


def _try_write(write: Callable[[], Path | None], progress: GridProgress) -> str | None:
    """Return the written path, or log the error, so that a finished suite in a read-only directory still prints."""
    try:
        path = write()
    except (UserError, OSError) as error:
        progress.log_message(format_error(error))
        return None
    return str(path) if path else None
