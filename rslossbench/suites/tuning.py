"""Tunes the rows of a suite in synchronous rounds, so that the outcome does not depend on the executor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rslossbench.analysis.config_diff import format_settings
from rslossbench.analysis.tuning import merge_searches
from rslossbench.errors import prefix_errors
from rslossbench.runs.execution import RunExecution
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.progress import GridProgress
from rslossbench.runs.pruning import Pruner
from rslossbench.runs.runner import execute_runs, resolve_completed_runs
from rslossbench.suites.planning import PlannedRow
from rslossbench.suites.sampling import propose_settings
from rslossbench.suites.study import Study
from rslossbench.suites.suite import Suite

_MIN_ROUND_SIZE = 4
_ROUND_GROWTH = 0.25  # a round is this fraction of the earlier trials, so that a large budget needs few rounds


@dataclass(frozen=True)
class _PlannedTrial:
    study: Study
    index: int
    settings: dict[str, Any]
    run: PlannedRun
    pruner: Pruner | None


def open_studies(rows: Sequence[PlannedRow], suite: Suite) -> dict[PlannedRow, Study | None]:
    """Return each partition of a row that has ranges with its study, and each other row with None."""
    parts = (part for row in rows for part in (row.partition_rows.values() if row.space else [row]))
    return {part: Study(part.space, suite) if part.space else None for part in parts}


def tune_rows(rows: Sequence[PlannedRow], suite: Suite, progress: GridProgress) -> list[PlannedRow]:
    """Execute the unfinished trials, and replace each row that has ranges with the row of its winners.

    Raises:
        UserError: If a bound, a choice or an option of any row is invalid. This is checked before the first trial.
    """
    parts = open_studies(rows, suite)
    studies = {part: study for part, study in parts.items() if study}
    if not all(study.is_finished for study in studies.values()):
        runs = [run for part, study in parts.items() for run in list_next_runs(part, study)]
        resolve_completed_runs([RunExecution(run, progress) for run in runs])
        for indices in iter_rounds(suite.trials):
            _execute_round(studies, indices, suite.trials, progress)
    for study in studies.values():
        if study.winner:
            _copy_runs([study.plan_trial_run(study.winner.settings)], study.plan_winner_runs())
    return [_make_winner_row(row, studies) if row.space else row for row in rows]


def list_next_runs(row: PlannedRow, study: Study | None) -> Sequence[PlannedRun]:
    """Return the runs to check before anything is trained. The extremes of its ranges stand for an unfinished study."""
    if study is None:
        return row.initial_runs
    # A trial reads no test data, and a damaged test file must be reported before the search.
    return study.plan_winner_runs() if study.is_finished else [*study.extreme_runs, row.candidates[0][0]]


def _make_winner_row(row: PlannedRow, studies: Mapping[PlannedRow, Study]) -> PlannedRow:
    """Return `row` with one candidate, which has the runs of each partition's winner."""
    row_studies = {partition: studies[part] for partition, part in row.partition_rows.items()}
    runs = [run for study in row_studies.values() for run in study.plan_winner_runs()]
    tuning = merge_searches({partition: study.summarize_trials() for partition, study in row_studies.items()})
    return replace(row, candidates=[runs], space=None, tuning=tuning)


def iter_rounds(budget: int) -> Iterator[range]:
    """Yield the trial indices of each round. They do not depend on `budget`, which the last round may exceed."""
    start = 0
    while start < budget:
        yield (indices := range(start, start + max(_MIN_ROUND_SIZE, int(start * _ROUND_GROWTH))))
        start = indices.stop


def _execute_round(studies: Mapping[PlannedRow, Study], indices: range, budget: int, progress: GridProgress) -> None:
    """Execute one round of all studies together, and store it."""
    planned_trials = [trial for study in studies.values() for trial in _plan_round(study, indices)]
    if not planned_trials:
        return
    progress.log_message(f"Tuning: trials {indices.start + 1} to {min(indices.stop, budget)} of {budget}.")
    runs, pruners = [trial.run for trial in planned_trials], [trial.pruner for trial in planned_trials]
    results = execute_runs(runs, progress, pruners)
    for row, study in studies.items():
        trials = {
            trial.index: study.make_trial(trial.settings, result, trial.pruner)
            for trial, result in zip(planned_trials, results, strict=True)
            if trial.study is study
        }
        if trials:
            study.record_trials(trials, indices.stop)
        name = ", ".join(filter(None, [row.method, study.space.partition]))
        for index, trial in trials.items():
            outcome = trial.reason or f"{trial.score:.4f} on validation{', collapsed' if trial.collapsed else ''}"
            progress.log_message(f"{name}, trial {index + 1} ({format_settings(trial.settings)}): {outcome}")


def _plan_round(study: Study, indices: range) -> Iterator[_PlannedTrial]:
    """Yield the trials of the round that need execution."""
    indices = range(indices.start, min(indices.stop, study.trial_count))
    all_settings = [trial.settings for trial in study.trials[indices.start : indices.stop]]
    if (new_count := len(indices) - len(all_settings)) > 0:
        all_settings += propose_settings(study.space.ranges, study.trials[: indices.start], all_settings, new_count)
    for index, settings in zip(indices, all_settings, strict=True):
        if study.needs_execution(index):
            with prefix_errors(f"Trial with {format_settings(settings)}"):
                run = study.plan_trial_run(settings)
            _copy_runs(study.space.plan_runs(settings), [run])
            yield _PlannedTrial(study, index, settings, run, study.create_pruner(settings, indices.start))


def _copy_runs(sources: Sequence[PlannedRun], destinations: Sequence[PlannedRun]) -> None:
    """Reuse trained runs between the output directory and its directory of trials."""
    sources_by_id = {run.id: run for run in sources}
    for run in destinations:
        source = sources_by_id.get(run.id)
        if source and not run.directory.path.exists() and source.directory.is_trained():
            run.directory.install_files(source.directory.read_files())
