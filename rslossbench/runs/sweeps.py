"""Reads the stored runs of a grid back, and summarizes its sweeps as a report would."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rslossbench._utils.hashing import hash_json
from rslossbench.config import DATA_OPTIONS
from rslossbench.runs.pending import get_pending_record_path
from rslossbench.runs.planner import PlannedRun
from rslossbench.storage.collection import RunCollection
from rslossbench.storage.schema import RunResult


def is_stored(run: PlannedRun) -> bool:
    """Return whether `run` has a directory."""
    return not run.data.skip_reason and run.directory.path.exists()


def read_runs(runs: Iterable[PlannedRun]) -> RunCollection:
    """Read the directories and pending records of `runs`, as `report` would."""
    collection = RunCollection()
    for run in runs:
        if is_stored(run):
            collection.add(run.directory.path)
        if (path := get_pending_record_path(run)).exists():
            collection.add(path)
    return collection


def add_sweep_summaries(results: list[RunResult], runs: Sequence[PlannedRun]) -> list[RunResult]:
    """Return `results`, with `tuning` set for the candidates of each sweep."""
    candidates = defaultdict(set)
    for run in runs:
        candidate_key = hash_json(run.config.model_dump(exclude={"seed", *DATA_OPTIONS}))
        candidates[run.data.block_key, run.config.model, run.config.loss].add(candidate_key)
    if all(len(keys) == 1 for keys in candidates.values()):
        return results
    from rslossbench.analysis.leaderboard import build_leaderboards  # it imports scipy, which most grids do not need

    tunings = {
        run.metadata.id: row.tuning
        for leaderboard in build_leaderboards(read_runs(runs))
        for row in leaderboard.rows
        for group in (row.seed_group, *row.candidates)
        for run in group.runs
    }
    return [replace(result, tuning=tunings.get(result.id or "")) for result in results]
