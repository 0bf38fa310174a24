"""Groups the runs that differ only in their seed and fold, and aggregates their scores for `bench` and `report`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rslossbench._utils.hashing import hash_json
from rslossbench.analysis.config_diff import flatten_config
from rslossbench.analysis.statistics import (
    Difference,
    ImageCounts,
    RunKey,
    compute_paired_difference,
    compute_score_interval,
    get_image_counts,
)
from rslossbench.config import NAMED_WEIGHTS, parse_smoothing
from rslossbench.evaluation.averaging import average_sources, compute_std
from rslossbench.evaluation.collapse import find_collapse_reasons
from rslossbench.metrics import MetricName, SourceScores, compute_mean
from rslossbench.split_spec import expand_folds, get_fold, strip_fold
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import RunMetadata, SplitScores, merge_warnings

_COMPONENT_KEYS = ("model", "loss", "augment")
METHOD_KEYS = (*_COMPONENT_KEYS, "encoder", "weights", "networks", "steps", "batch_size", "crop", "holdout", "code")
"""The settings that define a method. Groups that differ only in other settings are the candidates of one sweep."""
_DATA_KEYS = ("dataset", "labels", "modalities", "split", "seed")
_FILE_PREFIX = re.compile(r"[^+*]*\.py:", re.IGNORECASE)
"""The path in FILE.py:NAME, which may be a term of a loss expression."""
SHORT_HASH_LENGTH = 6


class SuiteMethodName(NamedTuple):
    """The name that a suite assigns to a run."""

    suite_title: str
    method: str


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs on the same data that differ only in their seed and fold.

    Attributes:
        runs: One run for each seed and fold.
        settings: Their flattened configuration.
        name: Their name in a suite, if they belong to one.
    """

    runs: Sequence[RunRecord]
    settings: dict[str, Any]
    name: SuiteMethodName | None = None

    @property
    def sweep_key(self) -> str:
        """Equal for the candidates of one sweep. Under one name, a suite may sweep any setting, even the loss."""
        if self.name:
            return hash_json(self.name)
        values = {key: self.settings.get(key) for key in METHOD_KEYS}
        metadata = self.runs[0].metadata
        values["smoothing"], _ = parse_smoothing(metadata.config.smoothing)  # only the radius is swept
        if metadata.method_id:  # `code` and the provenance identify files by content, so their paths do not count
            values |= {key: _FILE_PREFIX.sub("", values[key] or "") for key in _COMPONENT_KEYS}
            values["weights"] = metadata.provenance.get("weights")
        return hash_json(values)


def group_by_seed(runs: Iterable[RunRecord], names: Mapping[str, SuiteMethodName]) -> list[SeedGroup]:
    """Group runs by `method_id`, or by their settings if they were stored without one.

    Args:
        runs: Runs with the same data, split and labels, apart from the fold.
        names: The names that suites assign, by run id.

    Returns:
        The groups, each with its runs in seed order.
    """
    runs_by_method: dict[str, dict[RunKey, RunRecord]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (get_run_key(run), run.metrics.test is not None, run.metadata.id)):
        key = run.metadata.method_id or hash_json(_get_settings(run.metadata))
        # A seed that is stored under two ids counts once. By the sort order, a run with a test score is preferred.
        runs_by_method[key][get_run_key(run)] = run
    groups = []
    for runs_by_key in runs_by_method.values():
        seed_runs = list(runs_by_key.values())
        name = next((names[run.metadata.id] for run in seed_runs if run.metadata.id in names), None)
        groups.append(SeedGroup(seed_runs, _get_settings(seed_runs[0].metadata), name))
    return groups


def _get_settings(metadata: RunMetadata) -> dict[str, Any]:
    """Return the flattened configuration without the data and the seed, and with a hash of the code as `code`."""
    settings: dict[str, Any] = {"model": None, "holdout": None}  # this fixes the order of the exported columns
    for key, value in flatten_config(metadata.config.model_dump()).items():
        if key not in _DATA_KEYS and not key.startswith("dataset."):
            settings[key] = value
    if settings["weights"] not in (None, *NAMED_WEIGHTS):
        weights_hash = str(metadata.provenance.get("weights"))[:SHORT_HASH_LENGTH]
        settings["weights"] = f"{Path(settings['weights']).name} ({weights_hash})"
    runner, model, loss, augment = (metadata.provenance.get(key) for key in ("runner", *_COMPONENT_KEYS))
    identities = [runner, _strip_term_paths(model), _strip_term_paths(loss) if metadata.method_id else loss]
    if augment:
        identities.append(_strip_term_paths(augment))
    return settings | {"code": hash_json(identities)[:SHORT_HASH_LENGTH]}


def _strip_term_paths(provenance: Any) -> Any:
    """The provenance of an expression is keyed by term, and a term's name contains the path of its file."""
    if provenance and any(map(_FILE_PREFIX.search, provenance)):
        return [(_FILE_PREFIX.sub("", term), identity) for term, identity in provenance.items()]
    return provenance


@dataclass(eq=False)
class AggregatedRow:
    """The scores of a seed group on one split. Runs that have no value of `metric` there are excluded."""

    seed_group: SeedGroup
    split: str
    metric: MetricName

    @cached_property
    def runs(self) -> list[RunRecord]:
        """The runs that are aggregated."""
        return [run for run in self.seed_group.runs if has_score(run, self.split, self.metric)]

    @cached_property
    def run_keys(self) -> list[RunKey]:
        """The seed and the fold of each of `runs`."""
        return list(map(get_run_key, self.runs))

    @property
    def seeds(self) -> list[int]:
        """The distinct seeds of `runs`."""
        return list(dict.fromkeys(key.seed for key in self.run_keys))

    @property
    def folds(self) -> list[int]:
        """The distinct folds of `runs`. It is empty unless the split is k-fold."""
        return sorted({key.fold for key in self.run_keys} - {0})

    @property
    def split_option(self) -> str:
        """The value of `--split` that selects exactly the folds of `runs`."""
        split = strip_fold(self.runs[0].metadata.config.split)
        splits = {run.metadata.config.split for run in self.runs}
        return split if splits == {*expand_folds(split)} else ",".join(filter(splits.__contains__, expand_folds(split)))

    @property
    def warnings(self) -> list[str]:
        """The distinct warnings about the data of `runs`."""
        return merge_warnings(run.warnings for run in self.runs)

    @property
    def literal_background(self) -> bool:
        """Whether the method treated the background label of a partially labelled source as exact."""
        return any(run.metadata.literal_background for run in self.runs)

    @cached_property
    def collapse_by_run(self) -> dict[RunRecord, list[str]]:
        """The reasons for each run whose map has collapsed. A validation row uses no test data to decide this."""
        return {
            run: reasons
            for run in self.runs
            if (reasons := find_collapse_reasons(run.list_collapse_evidence(self.split), run.metadata.background_class))
        }

    @property
    def collapsed_seeds(self) -> list[int]:
        """The seed of each run whose map has collapsed."""
        return [run.metadata.config.seed for run in self.collapse_by_run]

    @property
    def collapse(self) -> list[str]:
        """The reasons for each of `collapsed_seeds`."""
        return [
            f"{str(get_run_key(run)).capitalize()}: {reason}"
            for run, reasons in self.collapse_by_run.items()
            for reason in reasons
        ]

    @cached_property
    def sources(self) -> list[SourceScores]:
        """The mean over runs of each source of `split` and of the earlier splits."""
        return average_sources(scores for run in self.runs for scores in run.list_sources(self.split))

    @cached_property
    def scores(self) -> list[SplitScores]:
        """The scores of `runs`."""
        return [scores for run in self.runs if (scores := run.get_scores(self.split))]

    @cached_property
    def score(self) -> float:
        """The mean of `metric`, or 0 without runs."""
        return self.compute_mean(self.metric) or 0

    @cached_property
    def counts(self) -> dict[RunKey, ImageCounts]:
        """The pixel counts of each image, by run."""
        return self._get_counts(self.metric)

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval of `score`, if it is defined."""
        return compute_score_interval(self.counts)

    @property
    def image_count(self) -> int:
        """The largest number of images that a run was scored on, or the number that the folds cover together."""
        if self.folds and self.split == "test":  # validation images are numbered within each run
            return len({image for counts in self.counts.values() for image in counts})
        return max(map(len, self.counts.values()), default=0)

    @property
    def seconds(self) -> float:
        """The mean time to fit one run."""
        return fmean(run.metrics.seconds.get("fit", 0) for run in self.runs)

    @property
    def total_steps(self) -> int | None:
        """The training steps of one run, summed over its stages and networks. It is the mean if the runs differ."""
        return _round_mean(run.metadata.total_steps for run in self.runs)

    @property
    def parameter_count(self) -> int | None:
        """The mean number of parameters, over the runs that store one. That of an SVM depends on its data."""
        return _round_mean(run.metadata.parameter_count for run in self.runs)

    @property
    def trainable_parameter_count(self) -> int | None:
        """The mean number of parameters that fitting changes."""
        return _round_mean(run.metadata.trainable_parameter_count for run in self.runs)

    @property
    def boundary_distance(self) -> int | None:
        """The distance of `boundary_iou`, if all runs have the same one."""
        distances = {scores.boundary_distance for scores in self.scores}
        return distances.pop() if len(distances) == 1 else None

    def compute_mean(self, key: str, name: str | None = None) -> float | None:
        """Average the field `key` of `SplitScores` over runs. `name` selects a class or a metric plugin in it.

        Every fold has the same weight, even if it lacks a seed.
        """
        values_by_fold = defaultdict(list)
        for run_key, value in self._get_values(key, name).items():
            values_by_fold[run_key.fold].append(value)
        return fmean(map(fmean, values_by_fold.values())) if values_by_fold else None

    def compute_std(self, key: str, name: str | None = None) -> float | None:
        """Return the sample standard deviation of the field `key` over runs, or None with fewer than two."""
        return compute_std(self._get_values(key, name).values())

    def compute_difference(self, baseline: "AggregatedRow", metric: str | None = None) -> Difference | None:
        """Return this row's score minus that of `baseline`, or None if they have no seed and fold in common.

        `metric` replaces the row's own, with any that `get_image_counts` accepts.
        """
        if metric is None:
            return compute_paired_difference(self.counts, baseline.counts)
        return compute_paired_difference(self._get_counts(metric), baseline._get_counts(metric))

    def _get_counts(self, metric: str) -> dict[RunKey, ImageCounts]:
        return {
            get_run_key(run): get_image_counts(run.scenes[self.split], self.split, metric, run.metadata.background)
            for run in self.runs
            if has_score(run, self.split, metric)
        }

    def _get_values(self, key: str, name: str | None) -> dict[RunKey, float]:
        if key == "boundary_iou" and self.boundary_distance is None:
            return {}
        values = [getattr(scores, key) for scores in self.scores]
        if name is not None:
            values = [values_by_name.get(name) for values_by_name in values]
        return {run_key: value for run_key, value in zip(self.run_keys, values, strict=True) if value is not None}


def _round_mean(counts: Iterable[int | None]) -> int | None:
    return None if (mean := compute_mean(counts)) is None else round(mean)


def get_run_key(run: RunRecord) -> RunKey:
    """Return the seed and the fold of `run`."""
    return RunKey(run.metadata.config.seed, get_fold(run.metadata.config.split) or 0)


def has_score(run: RunRecord, split: str, metric: str) -> bool:
    """Return whether `run` has been scored on `split`, and `metric` is defined there."""
    return getattr(run.get_scores(split), metric, None) is not None
