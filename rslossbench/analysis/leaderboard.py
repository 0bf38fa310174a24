"""Ranks methods, with one leaderboard for each set of runs that were scored on the same pixels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rslossbench._utils.hashing import hash_json
from rslossbench.analysis.aggregation import SHORT_HASH_LENGTH, AggregatedRow, SeedGroup
from rslossbench.analysis.config_diff import (
    format_dataset_name,
    format_seeds,
    get_varying_keys,
    get_varying_keys_by_group,
    is_component_option,
)
from rslossbench.analysis.selection import Selection, select_winners
from rslossbench.analysis.statistics import Difference
from rslossbench.analysis.suite_groups import find_stored_tuning, group_suite_runs
from rslossbench.analysis.tuning import summarize_sweep
from rslossbench.config import NO_SMOOTHING
from rslossbench.metrics import MetricName
from rslossbench.split_spec import NO_HOLDOUT, is_random_split, strip_fold
from rslossbench.storage.collection import RunCollection
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import merge_warnings
from rslossbench.storage.table_options import TableOptions
from rslossbench.storage.tuning import Tuning

_COLUMN_KEYS = ("model", "loss", "steps", "batch_size", "crop")
"""The settings that appear in a row's name or have a column."""
_ALWAYS_LISTED_KEYS = ("encoder", "weights", "holdout", "smoothing")
"""The settings that are listed even if they vary only between models."""
_OMITTED_DEFAULTS = (
    ("networks", "one"),
    ("holdout", NO_HOLDOUT),
    ("freeze", "none"),
    ("encoder_lr", "same"),
    ("smoothing", NO_SMOOTHING),
)


@dataclass(eq=False)
class LeaderboardRow(AggregatedRow):
    """One seed group on the split that its leaderboard ranks.

    Attributes:
        selection: The outcome of the sweep, if this row has its winners and there were other candidates.
        rank: The position, starting at 1. Equal scores have the same rank. None if a seed has collapsed.
        difference_from_best: None for the top row, and for all rows if every one has collapsed.
        distinguishing_settings: The settings without a column in which it differs from the other rows.
        tuning: How its hyperparameters were selected, if they were tuned or swept.
        baseline: The row that `assign_baselines` compares it with. A baseline refers to itself.
        difference_from_baseline: None for a baseline, and without one.
    """

    selection: Selection | None = None
    rank: int | None = None
    difference_from_best: Difference | None = None
    distinguishing_settings: dict[str, Any] = field(default_factory=dict)
    tuning: Tuning | None = None
    baseline: "LeaderboardRow | None" = field(default=None, repr=False)
    difference_from_baseline: Difference | None = None

    @property
    def candidates(self) -> list[SeedGroup]:
        """The candidates that `selection` ranks."""
        rankings = self.selection.rankings.values() if self.selection else ()
        return list(dict.fromkeys(group for ranking in rankings for group in ranking))

    @property
    def name(self) -> str:
        """The method's name in its suite, or else its model, loss and smoothing."""
        if self.seed_group.name:
            return self.seed_group.name.method
        settings = self.seed_group.settings
        parts = [settings["model"], settings["loss"], "per class" if settings["networks"] == "per-class" else None]
        parts.append(settings["smoothing"] != NO_SMOOTHING and settings["smoothing"])
        return " · ".join(filter(None, parts))

    @property
    def significance_label(self) -> str:
        """The outcome of the paired comparison with the top row."""
        if self.collapsed_seeds:
            return "collapsed"
        if self.difference_from_best is None:
            return "best"
        if self.difference_from_best.low is None:
            return "undecided"
        labels = {"worse": "worse", "better": "better on shared seeds"}
        return labels.get(self.difference_from_best.verdict, "tied with best")

    @cached_property
    def plugin_metrics(self) -> dict[str, dict[str, Any]]:
        """The code and options of each metric plugin, by name, if all runs agree on them."""
        first, *others = (run.metrics.extra_basis.get(self.split, {}) for run in self.runs)
        return {name: basis for name, basis in first.items() if all(other.get(name) == basis for other in others)}

    @property
    def within_reach(self) -> float | None:
        """The mean fraction of scored pixels that have a training pixel in their receptive field."""
        fractions: list[Any] = [run.metrics.proximity.get(self.split, {}).get("within_reach") for run in self.runs]
        return None if None in fractions else fmean(fractions)


@dataclass(eq=False)
class Leaderboard:
    """Rows that were scored on the same pixels. Construction sorts and ranks them, the best first."""

    rows: list[LeaderboardRow]
    title: str = ""
    table_options: TableOptions = field(default_factory=TableOptions)

    def __post_init__(self) -> None:
        _rank_rows(self.rows)
        _set_distinguishing_settings(self.rows)
        best = self.rows[0]
        self.metadata, self.split, self.metric = best.runs[0].metadata, best.split, best.metric

    @property
    def classes(self) -> list[str]:
        """The classes that count towards `metric`."""
        return [name for name in self.metadata.classes if name != self.metadata.background_class or self.metric == "oa"]

    @property
    def warnings(self) -> list[str]:
        """The distinct warnings of all rows."""
        return merge_warnings(row.warnings for row in self.rows)

    @cached_property
    def shared_settings(self) -> dict[str, Any]:
        """The settings without a column that have one value in all rows to which they apply."""
        settings = [row.seed_group.settings for row in self.rows]
        excluded_keys = {*get_varying_keys(settings), *_COLUMN_KEYS, "code"}
        return {
            key: value
            for row_settings in settings
            for key, value in row_settings.items()
            if key not in excluded_keys and not is_component_option(key) and _is_informative(key, value)
        }

    @cached_property
    def plugin_scores(self) -> dict[str, dict[LeaderboardRow, float | None]]:
        """The rows' means of each metric plugin, by column header. Other code or options form another column."""
        scores: dict[tuple[str, str], dict[LeaderboardRow, float | None]] = defaultdict(dict)
        for row in self.rows:
            for name, basis in row.plugin_metrics.items():
                scores[name, hash_json([name, basis])][row] = row.compute_mean("extra", name)
        name_counts = Counter(name for name, _ in scores)
        return {
            name if name_counts[name] == 1 else f"{name} ({basis_hash[:SHORT_HASH_LENGTH]})": row_scores
            for (name, basis_hash), row_scores in scores.items()
        }


class _ScoredPixels(NamedTuple):
    """Identifies the pixels of one dataset that a row was scored on. `seeds` is empty unless the split is random."""

    split: str
    holdout: str
    seeds: tuple[int, ...]
    split_option: str


def build_leaderboards(collection: RunCollection, rank_by: MetricName | None = None) -> list[Leaderboard]:
    """Aggregate and rank stored runs.

    Args:
        collection: The runs, and the records of the suites that name them.
        rank_by: The ranking metric. The default is that of the runs' suite, or else depends on the dataset.

    Returns:
        The leaderboards, with real data before synthetic data and test scores before validation scores.
    """
    suite_metrics = {run_id: suite.rank_by for suite in collection.suites for run_id in suite.names}
    runs_by_data: dict[str, list[RunRecord]] = defaultdict(list)
    for run in collection.runs.values():
        config = run.metadata.config
        data_key = hash_json([run.metadata.provenance.get("data"), strip_fold(config.split), config.labels])
        runs_by_data[data_key].append(run)
    leaderboards: list[Leaderboard] = []
    for runs in runs_by_data.values():
        suite_metric = next((suite_metrics[run.metadata.id] for run in runs if run.metadata.id in suite_metrics), None)
        metric = rank_by or suite_metric or _get_default_metric(runs[0])
        rows_by_pixels: dict[_ScoredPixels, list[LeaderboardRow]] = defaultdict(list)
        for row in _iter_rows(group_suite_runs(runs, collection.suites), metric, collection):
            if row.runs:
                rows_by_pixels[_get_scored_pixels(row)].append(row)
        leaderboards += map(Leaderboard, rows_by_pixels.values())
    _set_titles(leaderboards)
    return sorted(
        leaderboards,
        key=lambda leaderboard: (leaderboard.metadata.synthetic, leaderboard.split != "test", leaderboard.title),
    )


def _get_default_metric(run: RunRecord) -> MetricName:
    """Use OA for a single scene without a background class, as the hyperspectral literature does."""
    images = {scene.image for scenes in run.scenes.values() for scene in scenes}
    return "oa" if len(images) == 1 and run.metadata.background is None else "miou"


def _iter_rows(groups: Iterable[SeedGroup], metric: MetricName, collection: RunCollection) -> Iterator[LeaderboardRow]:
    """Yield the test row of each sweep's winners, or else the validation rows of all its candidates."""
    sweeps = defaultdict(list)
    for group in groups:
        sweeps[group.sweep_key].append(group)
    for candidates in sweeps.values():
        selection = select_winners(candidates, metric)
        if not selection.winners:
            for group in candidates:
                test_row = LeaderboardRow(group, "test", metric)
                yield test_row if test_row.runs else LeaderboardRow(group, "val", metric)
            continue
        winner = selection.pooled_winners
        stored_tuning = find_stored_tuning(winner, collection.suites)
        tuning = stored_tuning or summarize_sweep(selection, collection.pending_records)
        make_row = partial(LeaderboardRow, metric=metric, tuning=tuning)
        is_sweep = any(len(ranking) > 1 for ranking in selection.rankings.values())
        test_row = make_row(winner, "test", selection=selection if is_sweep else None)
        if test_row.runs:
            yield test_row
            continue
        # A rejected candidate's test score must not replace the winner's.
        if winner.name or not is_sweep:  # `bench` prints the winners of a suite's sweep, so they need a row here too
            yield make_row(winner, "val", selection=test_row.selection)
        elif winner in candidates:
            yield make_row(winner, "val")
        yield from (make_row(group, "val") for group in test_row.candidates if group is not winner)


def _rank_rows(rows: list[LeaderboardRow]) -> None:
    """Sort `rows` in place, and set their ranks and differences."""
    # A rejected candidate stays below its winner, even if a seed that only one of them has gives it the higher mean.
    winner_scores = {group: row.score for row in rows for group in row.candidates}
    rows.sort(key=lambda row: (-min(row.score, winner_scores.get(row.seed_group, row.score)), row.name))
    rows.sort(key=lambda row: bool(row.collapsed_seeds))
    best = rows[0]
    if best.collapsed_seeds:
        return
    best.rank = 1
    for index, row in enumerate(rows[1:], start=1):
        previous_row = rows[index - 1]
        if not row.collapsed_seeds:
            row.rank = previous_row.rank if row.score == previous_row.score else index + 1
        unpaired_difference = Difference(row.score - best.score, None, None, "needs 2 seeds")
        row.difference_from_best = row.compute_difference(best) or unpaired_difference


def _set_distinguishing_settings(rows: Sequence[LeaderboardRow]) -> None:
    """Omit the settings that only follow from a row's model or loss, such as their defaults."""
    all_settings = [row.seed_group.settings for row in rows]
    varying_keys = [key for key in get_varying_keys(all_settings) if key not in (*_COLUMN_KEYS, "code", "networks")]
    keys_by_component = {
        component_type: get_varying_keys_by_group(all_settings, (settings[component_type] for settings in all_settings))
        for component_type in ("model", "loss", "augment")
    }
    code_hashes = defaultdict(set)
    for settings in all_settings:
        code_hashes[settings["model"], settings["loss"], settings["augment"]].add(settings["code"])
    for row, settings in zip(rows, all_settings, strict=True):
        for key in varying_keys:
            component_type = key.partition(".")[0] if key.startswith(("loss.", "augment.")) else "model"
            group_keys = keys_by_component[component_type][settings[component_type]]
            if (key in group_keys or key in _ALWAYS_LISTED_KEYS) and _is_informative(key, settings.get(key)):
                row.distinguishing_settings[key] = settings[key]
        if not row.seed_group.name:
            row.distinguishing_settings.pop("smoothing", None)  # the name has it
        for key in ("model", "loss", "smoothing"):  # a suite's method name does not show which of these won its sweep
            if row.seed_group.name and any(group.settings[key] != settings[key] for group in row.candidates):
                row.distinguishing_settings[key] = settings[key]
        if len(code_hashes[settings["model"], settings["loss"], settings["augment"]]) > 1:
            date = str(row.runs[-1].environment.get("date"))[:19]  # without the UTC offset
            row.distinguishing_settings["code"] = f"{settings['code']} of {date}"


def _is_informative(key: str, value: Any) -> bool:
    return value is not None and (key, value) not in _OMITTED_DEFAULTS


def _get_scored_pixels(row: LeaderboardRow) -> _ScoredPixels:
    config = row.runs[0].metadata.config
    holdout = config.holdout if row.split == "val" else NO_HOLDOUT
    seeds = tuple(row.seeds) if is_random_split(config.split, holdout) else ()
    return _ScoredPixels(row.split, holdout, seeds, row.split_option)


def _set_titles(leaderboards: Sequence[Leaderboard]) -> None:
    """Give each leaderboard a unique title."""
    titles = [_format_title(leaderboard) for leaderboard in leaderboards]
    title_counts = Counter(titles)
    for leaderboard, title in zip(leaderboards, titles, strict=True):
        data_hash = str(leaderboard.metadata.provenance.get("data"))[:SHORT_HASH_LENGTH]
        leaderboard.title = title if title_counts[title] == 1 else f"{title}, data {data_hash}"


def _format_title(leaderboard: Leaderboard) -> str:
    metadata, config = leaderboard.metadata, leaderboard.metadata.config
    split, holdout, seeds, split_option = _get_scored_pixels(leaderboard.rows[0])
    parts = [format_dataset_name(Path(config.dataset).name, metadata.synthetic)]
    parts += [f"{key}={value}" for key, value in metadata.dataset_title_options.items()]
    parts.append("+".join(config.modalities))
    if config.labels != "full":
        parts.append(f"{config.labels} labels")
    parts.append(f"{split_option} split")
    if holdout != NO_HOLDOUT:
        parts.append(f"holdout {holdout}")
    if seeds:
        parts.append(format_seeds(seeds))
    if split == "val":
        parts.append("validation only")
    return ", ".join(parts)
