"""The results of a suite. The fields of the frozen dataclasses are the keys of `bench --json`, and must not change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rslossbench._utils.text import fold_name
from rslossbench.analysis.aggregation import AggregatedRow
from rslossbench.analysis.area_ratios import compute_area_ratios
from rslossbench.analysis.statistics import Difference
from rslossbench.data.spec import BACKGROUND
from rslossbench.evaluation.proximity import pool_proximity
from rslossbench.evaluation.requested_metrics import BOUNDARY_METRIC
from rslossbench.metrics import MetricName, SourceScores
from rslossbench.split_spec import get_fold
from rslossbench.storage.schema import Proximity
from rslossbench.storage.tuning import Tuning


@dataclass(frozen=True)
class Candidate:
    """One combination of a sweep's settings.

    Its validation scores are the means that `rank_candidates` compared, or None if it was not compared. A
    candidate that has `collapsed` on training or validation data is never `chosen`. If several folds, or seeds of a
    random split, each select a winner, there is an entry for each of them, which `partition` names.
    """

    settings: dict[str, Any]
    val_miou: float | None
    chosen: bool
    val_oa: float | None = None
    collapsed: bool = False
    partition: str | None = None


@dataclass(frozen=True)
class UnfinishedRun:
    """A run that failed or was skipped. `candidate` holds its swept settings."""

    seed: int
    candidate: dict[str, Any]
    status: str
    reason: str
    fold: int | None = None


@dataclass(frozen=True)
class ComparisonRow:
    """The scores of one method, as means over seeds.

    Attributes:
        seconds: The time to fit one seed.
        of_full: The score relative to the best score on full labels.
        difference: The score minus that of the method `baseline`.
        settings: The settings that are not shared by all rows of the table.
        proximity: The distances to training pixels, pooled over seeds.
        extra: The scores of metric plugins.
        warnings: The warnings about the data of the row's runs.
        sources: The scores and class fractions of each source.
        collapsed_seeds: The seeds whose map has collapsed.
        collapse: The reasons for each of `collapsed_seeds`.
        literal_background: Whether the method treated the background label of a partially labelled source as exact.
        tuning: How the method's hyperparameters were selected, if they were tuned or swept.
    """

    method: str
    labels: str
    modalities: str
    miou: float | None
    miou_sd: float | None
    iou: dict[str, float | None]
    steps: int | None
    seconds: float | None
    of_full: float | None
    baseline: str | None
    difference: Difference | None
    settings: dict[str, Any]
    candidates: list[Candidate]
    runs: list[dict[str, Any]]
    unfinished: list[UnfinishedRun]
    oa: float | None = None
    oa_sd: float | None = None
    aa: float | None = None
    kappa: float | None = None
    accuracy: dict[str, float | None] = field(default_factory=dict)
    proximity: Proximity | None = None
    extra: dict[str, float | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    sources: list[SourceScores] = field(default_factory=list)
    collapsed_seeds: list[int] = field(default_factory=list)
    collapse: list[str] = field(default_factory=list)
    literal_background: bool = False
    precision: dict[str, float | None] = field(default_factory=dict)
    recall: dict[str, float | None] = field(default_factory=dict)
    f1: dict[str, float | None] = field(default_factory=dict)
    mean_precision: float | None = None
    mean_recall: float | None = None
    mean_f1: float | None = None
    mean_f1_sd: float | None = None
    boundary_iou: dict[str, float | None] = field(default_factory=dict)
    boundary_distance: int | None = None
    parameter_count: int | None = None
    trainable_parameter_count: int | None = None
    folds: list[int] = field(default_factory=list)
    tuning: Tuning | None = None

    @property
    def verdict(self) -> str:
        """The outcome of the comparison with the baseline."""
        if self.collapsed_seeds:
            return "collapsed"
        if self.difference:
            return self.difference.verdict
        return "baseline" if self.baseline == self.method else ""


@dataclass(frozen=True)
class DatasetComparison:
    """The table of one dataset and split.

    Attributes:
        images: The number of scored images.
        settings: The settings that all rows share.
        findings: The outcomes of the suite's claims.
        maps: The path of the figure of class maps, if one was written.
    """

    dataset: str
    synthetic: bool
    images: int
    settings: dict[str, Any]
    rows: list[ComparisonRow]
    findings: list[str]
    maps: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The results of a suite. `published` is a serialized `PublishedTable`, and `report` the HTML report's path."""

    title: str
    split: str
    hardware: list[dict[str, Any]]
    tables: list[DatasetComparison]
    published: dict[str, Any] | None
    rank_by: MetricName = "miou"
    report: str | None = None

    @property
    def failures(self) -> list[str]:
        """The reason for each failed run or trial. A trial that diverged has not failed."""
        rows = [row for table in self.tables for row in table.rows]
        trials = [trial for row in rows if row.tuning for trial in row.tuning.all_trials]
        runs = [run for row in rows for run in row.unfinished]
        return [run.reason for run in runs if run.status == "failed"] + [
            str(trial.reason) for trial in trials if trial.status == "failed"
        ]


@dataclass(frozen=True)
class RunEstimate:
    """One run of `bench --dry-run`.

    Attributes:
        status: "waiting", "cached" or "skipped".
        seconds: The estimated duration, or None if the model is not a network.
        trial: The number of the tuning trial, from 1, or None for a run that is not a trial.
    """

    method: str
    settings: dict[str, Any]
    status: str
    reason: str | None
    seconds: float | None
    trial: int | None = None


@dataclass(eq=False)
class SuiteRow(AggregatedRow):
    """The runs of one method of a suite, or of its sweep's winners, before they are compared with other rows."""

    method: str
    labels: str
    candidates: list[Candidate] = field(default_factory=list)
    unfinished: list[UnfinishedRun] = field(default_factory=list)
    tuning: Tuning | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The flattened configuration, without the seed."""
        return self.seed_group.settings

    @property
    def proximity(self) -> dict[str, Any] | None:
        """The distances to training pixels, pooled over seeds."""
        proximities = [run.metrics.proximity[self.split] for run in self.runs if self.split in run.metrics.proximity]
        return pool_proximity(proximities) if proximities else None

    @property
    def used_modalities(self) -> str:
        """The modalities, or "none" for a model that propagates labels across the scene and reads no pixel value."""
        proximity = self.proximity
        return "none" if proximity and proximity["reach"] is None else self.settings["modalities"]


def find_row(rows: Iterable[SuiteRow], method: str, labels: str, modalities: str) -> SuiteRow | None:
    """Return the first matching row that has scores. `method` and `modalities` are case-insensitive."""
    key = (fold_name(method), labels, parse_modalities(modalities))
    for row in rows:
        if row.runs and (fold_name(row.method), row.labels, parse_modalities(row.settings["modalities"])) == key:
            return row
    return None


def parse_modalities(text: str) -> set[str]:
    """Return the names in text such as "hsi+lidar", for comparisons that ignore their case and order."""
    return set(fold_name(text).split("+"))


def get_shared_settings(rows: Sequence[SuiteRow]) -> dict[str, Any]:
    """Return the settings that have the same value in all rows."""
    return dict(item for item in rows[0].settings.items() if all(item in row.settings.items() for row in rows))


def compare_rows(
    rows: Sequence[SuiteRow], baseline_names: Sequence[str], classes: Sequence[str], metric_plugins: Sequence[str]
) -> list[ComparisonRow]:
    """Summarize the rows of one table, and compare each with its baseline.

    Args:
        rows: Rows on the same dataset and split.
        baseline_names: A row's baseline is the first of these methods that has scores on its labels and modalities.
        classes: The dataset's class names.
        metric_plugins: The names of the requested metric plugins.

    Returns:
        One summary for each of `rows`.
    """
    shared_settings = get_shared_settings(rows)
    background_class = next((run.metadata.background_class for row in rows for run in row.runs), BACKGROUND)
    summaries = []
    for row in rows:
        baseline = _find_baseline(row, rows, baseline_names)
        boundary_classes = classes if BOUNDARY_METRIC in metric_plugins else []  # a stored value may be stale
        summary = ComparisonRow(
            method=row.method,
            labels=row.labels,
            modalities=row.used_modalities,
            miou=row.compute_mean("miou"),
            miou_sd=row.compute_std("miou"),
            iou={name: row.compute_mean("iou", name) for name in classes if name != background_class},
            steps=row.total_steps,
            seconds=row.seconds if row.runs else None,
            of_full=_compute_fraction_of_full(row, rows),
            baseline=baseline.method if baseline else None,
            difference=row.compute_difference(baseline) if baseline and baseline is not row else None,
            settings={key: value for key, value in row.settings.items() if key not in shared_settings},
            candidates=row.candidates,
            runs=_summarize_runs(row),
            unfinished=row.unfinished,
            oa=row.compute_mean("oa"),
            oa_sd=row.compute_std("oa"),
            aa=row.compute_mean("aa"),
            kappa=row.compute_mean("kappa"),
            accuracy={name: row.compute_mean("accuracy", name) for name in classes},
            proximity=row.proximity,
            extra={name: row.compute_mean("extra", name) for name in metric_plugins},
            warnings=row.warnings,
            sources=row.sources,
            collapsed_seeds=row.collapsed_seeds,
            collapse=row.collapse,
            literal_background=row.literal_background,
            precision={name: row.compute_mean("precision", name) for name in classes},
            recall={name: row.compute_mean("recall", name) for name in classes},
            f1={name: row.compute_mean("f1", name) for name in classes},
            mean_precision=row.compute_mean("mean_precision"),
            mean_recall=row.compute_mean("mean_recall"),
            mean_f1=row.compute_mean("mean_f1"),
            mean_f1_sd=row.compute_std("mean_f1"),
            boundary_iou={name: row.compute_mean("boundary_iou", name) for name in boundary_classes},
            boundary_distance=row.boundary_distance if boundary_classes else None,
            parameter_count=row.parameter_count,
            trainable_parameter_count=row.trainable_parameter_count,
            folds=row.folds,
            tuning=row.tuning,
        )
        summaries.append(summary)
    return summaries


def _find_baseline(row: SuiteRow, rows: Sequence[SuiteRow], names: Iterable[str]) -> SuiteRow | None:
    if row.split == "val":  # another holdout has other validation pixels
        rows = [other for other in rows if other.settings["holdout"] == row.settings["holdout"]]
    matches = (find_row(rows, name, row.labels, row.settings["modalities"]) for name in names)
    return next(filter(None, matches), None)


def _compute_fraction_of_full(row: SuiteRow, rows: Iterable[SuiteRow]) -> float | None:
    """Divide the test score of a row on partial labels by the best one on full labels and the same modalities."""
    if not row.runs or row.labels == "full" or row.split != "test":
        return None
    key = ("full", row.settings["modalities"])
    full_rows = (other for other in rows if (other.labels, other.settings["modalities"]) == key)
    best_score = max((other.score for other in full_rows if not other.collapsed_seeds), default=0)
    return row.score / best_score if best_score else None


def _summarize_runs(row: SuiteRow) -> list[dict[str, Any]]:
    return [
        {
            "id": run.metadata.id,
            "seed": run.metadata.config.seed,
            "fold": get_fold(run.metadata.config.split),
            "seconds": run.metrics.seconds["fit"],
            "miou": scores.miou,
            "iou": scores.iou,
            "oa": scores.oa,
            "mean_f1": scores.mean_f1,
            "left_out": run.metadata.left_out,
            "area_ratio": compute_area_ratios(scores.sources),
        }
        for run, scores in zip(row.runs, row.scores, strict=True)
    ]
