"""Selects the winners of a suite's sweeps, and records which runs belong to each method for a later `report`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rslossbench.analysis.aggregation import SuiteMethodName, group_by_seed
from rslossbench.analysis.comparison import Candidate
from rslossbench.analysis.config_diff import flatten_config, get_varying_keys
from rslossbench.analysis.partitions import get_partition
from rslossbench.analysis.selection import select_winners
from rslossbench.analysis.tuning import summarize_sweep
from rslossbench.metrics import MetricName
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.sweeps import is_stored, read_runs
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.layout import SUITE_FILE
from rslossbench.storage.reader import RunDirectoryError
from rslossbench.storage.schema import RunResult, SuiteRecord
from rslossbench.storage.tuning import SelectionRecord, Tuning
from rslossbench.suites.planning import PlannedRow
from rslossbench.suites.suite import Suite

type Results = dict[str, RunResult]
"""The latest result of each run, by the `repr` of its configuration. A skipped run may have no id."""


@dataclass(frozen=True)
class RowOutcome:
    """The outcome of a row's sweep.

    Attributes:
        runs: The runs of each partition's winner, or of the only candidate. It is empty if a sweep has no winner.
        swept_settings: The swept settings of each of the row's candidates.
        candidates: The summary of each candidate in each partition. It is empty if the row is not a sweep.
        tuning: The summary of the sweep or of the row's tuning.
    """

    runs: Sequence[PlannedRun]
    swept_settings: list[dict[str, Any]]
    candidates: list[Candidate]
    tuning: Tuning | None


def select_row_winners(row: PlannedRow, results: Results, metric: MetricName) -> RowOutcome:
    """Select on the stored runs, which are what the report sees, and which include those whose metric plugin failed."""
    if not row.is_sweep:
        return RowOutcome(row.candidates[0], [{}], [], row.tuning)
    collection = read_runs(row.initial_runs)
    names = dict.fromkeys(collection.runs, SuiteMethodName("", row.method))  # any setting may be swept under a name
    stored_groups = group_by_seed(collection.runs.values(), names)
    selection = select_winners(stored_groups, metric)
    groups_by_run_id = {run.metadata.id: group for group in stored_groups for run in group.runs}
    groups = [
        next((groups_by_run_id[run.id] for run in runs if is_stored(run) and run.id in groups_by_run_id), None)
        for runs in row.candidates
    ]
    all_settings = [flatten_config(results[repr(runs[0].config)].config) for runs in row.candidates]
    swept_keys = [key for key in get_varying_keys(all_settings) if key not in ("seed", "split")]
    swept_settings = [{key: settings[key] for key in swept_keys if key in settings} for settings in all_settings]
    winner_runs, candidates = [], []
    for partition in row.partition_rows:
        ranking = selection.rankings.get(partition, {})
        winner_index = groups.index(selection.winners[partition]) if partition in selection.winners else None
        if winner_index is not None:
            winner_runs += [run for run in row.candidates[winner_index] if get_partition(run.config) == partition]
        for index, (settings, group) in enumerate(zip(swept_settings, groups, strict=True)):
            val_row = ranking.get(group) if group else None
            val_miou, val_oa = (val_row.compute_mean(key) if val_row else None for key in ("miou", "oa"))
            is_collapsed = bool(val_row and val_row.collapse)
            is_chosen = index == winner_index and not is_collapsed
            name = partition if len(row.partition_rows) > 1 else None
            candidates.append(Candidate(settings, val_miou, is_chosen, val_oa, is_collapsed, name))
    return RowOutcome(winner_runs, swept_settings, candidates, summarize_sweep(selection, collection.pending_records))


def build_suite_record(suite: Suite, outcomes: Mapping[PlannedRow, RowOutcome], directory: RunDirectory) -> SuiteRecord:
    """Return the content of suite.json. `directory` may hold that of an earlier command."""
    selections = {
        row: SelectionRecord(
            method=row.method, run_ids=[run.id for run in filter(is_stored, row.initial_runs)], tuning=row.tuning
        )
        for row in outcomes
        if row.tuning or (row.is_sweep and len(row.partition_rows) > 1)
    }
    names = {run_id: record.method for record in selections.values() for run_id in record.run_ids}
    names |= _get_method_names({row: outcome for row, outcome in outcomes.items() if row not in selections})
    # The paper tables list their rows in the order of `names`.
    shown_ids = (run.id for outcome in outcomes.values() for run in filter(is_stored, outcome.runs))
    names = {run_id: names[run_id] for run_id in shown_ids} | names
    earlier_winners = {}
    with suppress(RunDirectoryError):
        earlier = directory.read_json(SUITE_FILE, SuiteRecord)
        earlier_winners = earlier.earlier_winners | {
            run_id: record.method for record in earlier.selections if record.tuning for run_id in record.run_ids
        }
    return SuiteRecord(
        title=suite.title,
        names=names,
        selections=list(selections.values()),
        earlier_winners={run_id: name for run_id, name in earlier_winners.items() if run_id not in names},
        rank_by=suite.config.rank_by,
        published=suite.config.published,
        name=suite.name,
        table_options=suite.table_options,
        claims=suite.config.claim,
    )


def _get_method_names(outcomes: Mapping[PlannedRow, RowOutcome]) -> dict[str, str]:
    """Return the method name of each stored run, by run id. The report treats runs with one name as one sweep.

    A run can belong to several methods but has one name, that of the first method whose row shows it. Rejected
    candidates take their winner's name, so that the report never ranks them as a sweep without its winner.
    """
    names: dict[str, str] = {}
    for row, outcome in outcomes.items():
        for run in filter(is_stored, outcome.runs):
            names.setdefault(run.id, row.method)
    for row, outcome in outcomes.items():
        name = next((names[run.id] for run in filter(is_stored, outcome.runs)), row.method)
        for run in filter(is_stored, row.initial_runs):
            names.setdefault(run.id, name)
    return names
