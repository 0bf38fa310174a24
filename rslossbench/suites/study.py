"""The search of one row in one partition: its trials, their stored record, and the thresholds for pruning."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.analysis.tuning import find_winner, summarize_trials
from rslossbench.metrics import MetricName
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.pruning import Pruner
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.reader import DamagedFileError
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import RunResult
from rslossbench.storage.tuning import TRIALS_DIRECTORY, StudyRecord, Trial, Tuning
from rslossbench.suites.sampling import count_combinations
from rslossbench.suites.search_space import SearchSpace
from rslossbench.suites.suite import Suite

_STUDIES_DIRECTORY = "studies"
_DIVERGENCE_PREFIX = "Training diverged"  # of `DivergenceError`, whose module imports torch
_MIN_REFERENCE_TRIALS = 3
_PRUNING_START_FRACTION = 0.5
_CURVE_OPTIONS = (
    *("model", "loss", "networks", "steps", "schedule", "warmup", "start"),
    *("batch_size", "crop", "validation_interval", "keep_checkpoint", "early_stopping"),
)
"""The options that shift a learning curve in time, or change its validation crops. `start` is that of a loss."""


class Study:
    """The trials of one row in one partition.

    Attributes:
        space: The row's ranges.
        trial_count: The budget, or the number of combinations if that is lower.
        trials: The stored trials. After a command with a larger budget, there are more than `trial_count`.
    """

    def __init__(self, space: SearchSpace, suite: Suite) -> None:
        self.space = space
        self.trial_count = int(min(suite.trials, count_combinations(space.ranges)))
        self._budget, self._prunes = suite.trials, suite.prunes
        self._metric: MetricName = suite.config.rank_by
        self._trials_directory = space.request.output_directory / TRIALS_DIRECTORY
        self._studies_directory = RunDirectory(self._trials_directory / _STUDIES_DIRECTORY)
        self.extreme_runs = [self._convert_to_trial(run) for run in space.plan_extreme_runs()]
        run_ids = [run.id for run in (*self.extreme_runs, self.plan_trial_run(space.middle))]
        key = hash_json([run_ids, repr(space.ranges), self._metric, self._prunes])
        self._filename = f"{self.extreme_runs[0].slug}_{key[:16]}.json"
        self.trials: list[Trial] = []
        with suppress(DamagedFileError):  # a missing or damaged record is rebuilt from the trials' run directories
            self.trials = self._studies_directory.read_json(self._filename, StudyRecord).trials

    def needs_execution(self, index: int) -> bool:
        """Return whether trial `index` is new, or failed with an error, which may not recur."""
        return index >= len(self.trials) or self.trials[index].status == "failed"

    @property
    def is_finished(self) -> bool:
        """Whether no trial of the budget needs execution."""
        return not any(map(self.needs_execution, range(self.trial_count)))

    def plan_trial_run(self, settings: Mapping[str, Any]) -> PlannedRun:
        """Return the run of a trial, which has the partition's first seed."""
        return self._convert_to_trial(self.space.plan_runs(settings)[0])

    def _convert_to_trial(self, run: PlannedRun) -> PlannedRun:
        names = {key: value for key, value in run.request.auxiliary_names.items() if key != "metric"}
        request = replace(run.request, output_directory=self._trials_directory, auxiliary_names=names)
        return replace(run, request=request).copy_with_splits(("val",))

    def create_pruner(self, settings: Mapping[str, Any], history_length: int) -> Pruner | None:
        """Return the rule for a trial, from the completed ones among the first `history_length` trials."""
        keys = [key for key in settings if key.rpartition(".")[2] in _CURVE_OPTIONS]
        curves = [
            trial.curve
            for trial in self.trials[:history_length]
            if trial.curve and not trial.collapsed and all(trial.settings[key] == settings[key] for key in keys)
        ]
        if not self._prunes or len(curves) < _MIN_REFERENCE_TRIALS:
            return None
        return Pruner(compute_thresholds(curves, self.plan_trial_run(settings).config.steps))

    def make_trial(self, settings: dict[str, Any], result: RunResult, pruner: Pruner | None) -> Trial:
        """Return the outcome of a trial, given the result of its run."""
        if result.status in ("pruned", "skipped"):
            return Trial(settings, "pruned" if result.status == "pruned" else "skipped", reason=result.reason)
        curve = _read_curve(result)
        # A run that was cached or resumed is judged as if it had just been trained, so that the outcome is the same.
        if pruner and (reason := pruner.find_reason(curve.items())):
            return Trial(settings, "pruned", reason=reason)
        if reason := result.reason:
            return Trial(settings, "diverged" if reason.startswith(_DIVERGENCE_PREFIX) else "failed", reason=reason)
        if (score := (result.val_metrics or {}).get(self._metric)) is None:
            return Trial(settings, "skipped", reason="The validation split has no foreground pixels.")
        return Trial(settings, "completed", score, bool(result.collapse), curve=curve)

    def record_trials(self, trials: Mapping[int, Trial], round_end: int) -> None:
        """Store the trials of the round that ends before index `round_end`, by index.

        Raises:
            UserError: If the record cannot be written.
        """
        for index, trial in trials.items():
            if index < len(self.trials) and trial.status != "failed":
                del self.trials[round_end:]  # they were proposed without this result
            self.trials[index : index + 1] = [trial]
        self._studies_directory.write_json(self._filename, StudyRecord(trials=self.trials))

    def summarize_trials(self) -> Tuning:
        """Return the summary of the trials within the budget."""
        return summarize_trials(self.trials[: self.trial_count], self._budget, self.space.ranges, self._metric)

    @property
    def winner(self) -> Trial | None:
        """The best trial within the budget, if one has completed."""
        return find_winner(self.trials[: self.trial_count])

    def plan_winner_runs(self) -> list[PlannedRun]:
        """Return the winner's runs on all seeds. Without a winner, return a run whose failure the row can show."""
        if self.winner:
            return self.space.plan_runs(self.winner.settings)
        return self.space.plan_runs(self.trials[0].settings)[:1]


def compute_thresholds(curves: Sequence[Mapping[int, float]], last_step: int) -> dict[int, float]:
    """Return the lowest mIoU with which a trial continues at each step, given the curves of completed trials.

    A trial is pruned only in the second half of its training, if it is below the median, and if even the largest
    gain that any trial has made from that step on would leave it below the best final value. So a method whose
    curves cross late, as under a one-cycle schedule, is rarely pruned.
    """
    best_miou = max(max(curve.values()) for curve in curves)
    thresholds = {}
    for step in sorted({step for curve in curves for step in curve}):
        thresholds[step] = 0.0
        if _PRUNING_START_FRACTION * last_step <= step < last_step:
            largest_gain = max(max(curve.values()) - curve[step] for curve in curves if step in curve)
            median_miou = median(curve[step] for curve in curves if step in curve)
            thresholds[step] = min(median_miou, best_miou - largest_gain)
    return thresholds


def _read_curve(result: RunResult) -> dict[int, float]:
    """Return the best-so-far validation curve, or an empty one if the run trains several stages or networks."""
    points = RunRecord(Path(result.path)).read_curve() if result.path else []
    if any("stage" in point or "class" in point for point in points):
        return {}
    mious = {int(point["step"]): float(point["val_crops_miou"]) for point in points if point["val_crops_miou"]}
    return dict(zip(mious, accumulate(mious.values(), max), strict=True))
