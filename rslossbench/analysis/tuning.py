"""Summarizes a hyperparameter search, and finds the chosen values that lie at an edge of their range."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.config_diff import flatten_config, get_varying_keys, is_component_option
from rslossbench.analysis.partitions import get_partition
from rslossbench.analysis.selection import Ranking, Selection
from rslossbench.config import RUN_OPTIONS, RunConfig
from rslossbench.metrics import MetricName
from rslossbench.storage.schema import PendingRunRecord
from rslossbench.storage.tuning import Edge, SearchRange, Trial, Tuning

_EDGE_FRACTION = 0.1
_UNEXPLORED_EDGE_FRACTION = 0.3  # applies if no trial lies beyond the chosen value

COMPONENT_BOUNDS: Mapping[tuple[str, Edge], float] = {
    ("loss.boost", "lower"): 1,
    ("loss.power", "lower"): 1,
    ("loss.start", "upper"): 1,
    ("model.depth", "lower"): 2,
    ("model.depth", "upper"): 5,
    ("augment.contrast", "lower"): 1,
    ("augment.desaturation", "upper"): 1,
    ("augment.probability", "upper"): 1,
    ("augment.area", "upper"): 1,
    ("augment.degrees", "upper"): 180,
}
"""The bounds of built-in components' options, other than 0. A report cannot import a component to find them."""


def find_winner(trials: Sequence[Trial]) -> Trial | None:
    """Return the earliest trial with the best validation score. A collapsed one is returned only if all are."""
    completed_trials = (trial for trial in trials if trial.status == "completed")
    return max(completed_trials, key=lambda trial: (not trial.collapsed, trial.score), default=None)


def summarize_trials(
    trials: Sequence[Trial], budget: int, ranges: Mapping[str, SearchRange], metric: MetricName
) -> Tuning:
    """Return the summary of Optuna's `trials` in one partition."""
    winner = find_winner(trials)
    chosen = winner.settings if winner and not winner.collapsed else {}
    tied = [trial.settings for trial in trials if winner and (trial.score, trial.collapsed) == (winner.score, False)]
    completed, pruned = (sum(trial.status == status for trial in trials) for status in ("completed", "pruned"))
    return Tuning(
        budget=budget,
        completed=completed,
        pruned=pruned,
        failed=len(trials) - completed - pruned,
        ranges=dict(ranges),
        chosen=chosen,
        edges=_find_edges(chosen, ranges, [trial.settings for trial in trials], tied),
        trials=list(trials),
        metric=metric,
    )


def merge_searches(searches: Mapping[str, Tuning]) -> Tuning:
    """Return the summary of the searches of one method, given by partition. They have the same ranges."""
    first, *others = searches.values()
    if not others:
        return first
    return Tuning(
        budget=max(search.budget for search in searches.values()),
        completed=sum(search.completed for search in searches.values()),
        pruned=sum(search.pruned for search in searches.values()),
        failed=sum(search.failed for search in searches.values()),
        ranges=first.ranges,
        chosen=dict(item for item in first.chosen.items() if all(item in other.chosen.items() for other in others)),
        edges={},
        metric=first.metric,
        partitions=dict(searches),
    )


def summarize_sweep(selection: Selection, pending_records: Iterable[PendingRunRecord]) -> Tuning | None:
    """Return the summary of a sweep, or None if it has no winner or only one candidate.

    Args:
        selection: The sweep's outcome.
        pending_records: Runs without a result. One that failed with another value of a swept option is a candidate,
            so that a winner next to a diverged run is not at an edge.
    """
    failed_configs = [record.config for record in pending_records if record.status == "failed" and record.config]
    rankings = {partition: ranking for partition, ranking in selection.rankings.items() if ranking}
    candidates = {partition: [group.settings for group in ranking] for partition, ranking in rankings.items()}
    for partition, ranking in rankings.items():
        configs = [config for config in failed_configs if get_partition(config) == partition]
        for settings in _iter_failed_candidates((row.seed_group for row in ranking.values()), configs):
            if settings not in candidates[partition]:
                candidates[partition].append(settings)
    all_candidates = [settings for partition_candidates in candidates.values() for settings in partition_candidates]
    if all(settings == all_candidates[0] for settings in all_candidates):
        return None
    keys = [key for key in get_varying_keys(all_candidates) if key != "code"]
    ranges = {key: SearchRange(choices=_sort_values(settings.get(key) for settings in all_candidates)) for key in keys}
    return merge_searches({name: _summarize_ranking(rankings[name], candidates[name], ranges) for name in rankings})


def _summarize_ranking(
    ranking: Ranking, candidates: Sequence[dict[str, Any]], ranges: dict[str, SearchRange]
) -> Tuning:
    """`candidates` has the settings of the ranked and of the failed candidates."""
    winner = next(iter(ranking))
    chosen = {} if ranking[winner].collapse else {key: winner.settings.get(key) for key in ranges}
    # A number that only follows from another choice, as the default lr does from the optimizer, was not swept.
    names = {key: value for key, value in chosen.items() if isinstance(value, str)}
    swept_keys = get_varying_keys([settings for settings in candidates if names.items() <= settings.items()])
    tied = [group.settings for group, row in ranking.items() if row.score == ranking[winner].score and not row.collapse]
    return Tuning(
        budget=len(candidates),
        completed=len(ranking),
        pruned=0,
        failed=len(candidates) - len(ranking),
        ranges=ranges,
        chosen=chosen,
        edges=_find_edges({key: chosen[key] for key in chosen if key in swept_keys}, ranges, candidates, tied),
        metric=ranking[winner].metric,
    )


def _iter_failed_candidates(
    groups: Iterable[SeedGroup], failed_configs: Sequence[RunConfig]
) -> Iterator[dict[str, Any]]:
    """Yield the settings of each failed run that differs from one of `groups` in one numeric option of a sweep."""
    for group in groups if failed_configs else ():
        metadata = group.runs[0].metadata
        given = flatten_config(metadata.config.model_dump() | {"options": metadata.given_options or {}})
        for config in failed_configs:
            settings = flatten_config(config.model_dump() | {"seed": metadata.config.seed})
            keys = [key for key in given | settings if given.get(key) != settings.get(key)]
            if len(keys) == 1 and keys[0] in group.settings and _is_number(value := settings.get(keys[0])):
                candidate = SeedGroup(group.runs, group.settings | {keys[0]: value}, group.name)
                if candidate.sweep_key == group.sweep_key:
                    yield candidate.settings


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _sort_values(values: Iterable[Any]) -> list[Any]:
    distinct_values = {repr(value): value for value in values}.values()
    return sorted(distinct_values, key=lambda value: (0, value) if _is_number(value) else (1, str(value)))


def _find_edges(
    chosen: Mapping[str, Any],
    ranges: Mapping[str, SearchRange],
    tried: Sequence[Mapping[str, Any]],
    tied: Sequence[Mapping[str, Any]],
) -> dict[str, Edge]:
    """An option is at an edge if it is there in all of `tied`, the settings that have the winner's score."""
    edges = {}
    for key in chosen:
        bounds, tried_values = sorted(filter(_is_number, ranges[key].extremes)), [other.get(key) for other in tried]
        edge, *other_edges = {_find_edge(settings.get(key), ranges[key], tried_values) for settings in tied}
        if edge and not other_edges and not _is_natural_bound(key, edge, bounds[0 if edge == "lower" else -1]):
            edges[key] = edge
    return edges


def _find_edge(value: Any, search_range: SearchRange, tried_values: Sequence[Any]) -> Edge | None:
    numbers = list(filter(_is_number, search_range.extremes))
    if not _is_number(value) or len(numbers) < 2:
        return None
    if search_range.choices:
        return "lower" if value == min(numbers) else "upper" if value == max(numbers) else None
    position = search_range.get_position(value)
    is_lower = position < 0.5
    is_outermost = value == (min if is_lower else max)(tried_values)
    if min(position, 1 - position) > (_UNEXPLORED_EDGE_FRACTION if is_outermost else _EDGE_FRACTION):
        return None
    return "lower" if is_lower else "upper"


def _is_natural_bound(key: str, edge: Edge, bound: float) -> bool:
    """Return whether the option `key` has no valid value beyond `bound`."""
    if edge == "lower" and (bound == 0 or (bound == 1 and isinstance(bound, int))):  # a weight, or a count
        return True
    if is_component_option(key):
        return COMPONENT_BOUNDS.get((f"{key.partition('.')[0]}.{key.rpartition('.')[2]}", edge)) == bound
    attribute = "ge" if edge == "lower" else "le"
    constraints = RUN_OPTIONS[key].field.metadata if key in RUN_OPTIONS else []
    return any(getattr(constraint, attribute, None) == bound for constraint in constraints)
