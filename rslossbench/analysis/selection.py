"""The rule that selects the winners of a sweep, for every command. docs/guide/suites.md states it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rslossbench.analysis.aggregation import METHOD_KEYS, AggregatedRow, SeedGroup, get_run_key
from rslossbench.analysis.partitions import get_partition, merge_settings
from rslossbench.metrics import MetricName
from rslossbench.split_spec import is_random_split

type Ranking = dict[SeedGroup, AggregatedRow]
"""The candidates of one partition, the winner first, each with the validation scores that were compared."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The outcome of a sweep.

    Attributes:
        rankings: The ranking in each partition. It is empty if the candidates cannot be compared there.
        winners: The winner of each partition that has one.
    """

    rankings: dict[str, Ranking]
    winners: dict[str, SeedGroup]

    @cached_property
    def pooled_winners(self) -> SeedGroup:
        """The runs of each partition's winner in that partition. `winners` must not be empty."""
        runs = [
            run
            for partition, winner in self.winners.items()
            for run in winner.runs
            if get_partition(run.metadata.config) == partition
        ]
        first = next(iter(self.winners.values()))
        if {*runs} == {*first.runs}:
            return first
        settings = merge_settings({partition: winner.settings for partition, winner in self.winners.items()})
        if not first.name:  # these settings can differ only in the path of a file
            settings |= {key: first.settings[key] for key in METHOD_KEYS if key in first.settings}
        return SeedGroup(sorted(runs, key=get_run_key), settings, first.name)


def select_winners(candidates: Sequence[SeedGroup], metric: MetricName) -> Selection:
    """Select a winner in each partition, from the runs of that partition alone."""
    candidates_by_partition: dict[str, dict[SeedGroup, SeedGroup]] = defaultdict(dict)
    for run in sorted((run for candidate in candidates for run in candidate.runs), key=get_run_key):
        candidates_by_partition[get_partition(run.metadata.config)] = {}
    for candidate in candidates:
        runs_by_partition = defaultdict(list)
        for run in candidate.runs:
            runs_by_partition[get_partition(run.metadata.config)].append(run)
        for partition, runs in runs_by_partition.items():
            candidates_by_partition[partition][replace(candidate, runs=runs)] = candidate
    rankings, winners = {}, {}
    for partition, originals in candidates_by_partition.items():
        rankings[partition] = {originals[group]: row for group, row in rank_candidates([*originals], metric).items()}
        if rankings[partition] or len(originals) == 1:
            winners[partition] = next(iter(rankings[partition] or originals.values()))
    return Selection(rankings, winners if any(rankings.values()) else {})


def rank_candidates(candidates: Sequence[SeedGroup], metric: MetricName) -> Ranking:
    """Rank the candidates of one partition by their mean validation score on the seeds that all of them have.

    Without a common seed, each candidate's mean is over its own seeds, provided that the validation pixels do not
    depend on the seed. Test scores are never compared. A candidate whose map has collapsed on a compared seed comes
    after all others. If it is still the first, it represents the method in tables, but has not won.

    Args:
        candidates: The candidates that have at least one stored run.
        metric: The metric to compare.

    Returns:
        The ranking. It is empty if there is no winner: a candidate has no validation score, or the holdout is random
        and there is no common seed.
    """
    rows = {candidate: AggregatedRow(candidate, "val", metric) for candidate in candidates}
    if not rows or not all(row.runs for row in rows.values()):
        return {}
    common_keys = set.intersection(*(set(row.run_keys) for row in rows.values()))
    config = candidates[0].runs[0].metadata.config
    if common_keys:
        for candidate in candidates:
            runs = [run for run in candidate.runs if get_run_key(run) in common_keys]
            rows[candidate] = AggregatedRow(replace(candidate, runs=runs), "val", metric)
    elif is_random_split(config.split, config.holdout):
        return {}
    ranking = sorted(
        candidates,
        key=lambda candidate: (
            bool(rows[candidate].collapsed_seeds),
            -rows[candidate].score,
            _get_tie_breaker(candidate),
        ),
    )
    return {candidate: rows[candidate] for candidate in ranking}


def _get_tie_breaker(candidate: SeedGroup) -> tuple[bool, int, str]:
    """Prefer a candidate that has been scored on the test split, so that scoring the winner cannot change the order."""
    # Unlike `metrics.test`, `scenes` is unaffected by `hide_test_scores`, so `--score val` has the same winner.
    is_untested = not any("test" in run.scenes for run in candidate.runs)
    metadata = candidate.runs[0].metadata
    return is_untested, metadata.config.seed, metadata.id
