"""Finds the runs of all seeds of one method, for `predict --method`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rslossbench._utils.text import fold_name
from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.leaderboard import LeaderboardRow, build_leaderboards
from rslossbench.analysis.partitions import get_partition
from rslossbench.analysis.selection import Selection, select_winners
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.metrics import MetricName
from rslossbench.split_spec import strip_fold
from rslossbench.storage.collection import read_run_directories

_BEST_METHOD = "best"


def find_method_runs(directories: Sequence[Path], method: str) -> tuple[str, list[Path]]:
    """Select a method among stored runs. Only each partition's winner counts. Test scores are never compared.

    Args:
        directories: The directories in and below which to find runs.
        method: A name in the report of `directories`, or "best" for the highest mean validation score.

    Returns:
        The names of the selected methods, and the directory of each of their runs.

    Raises:
        UserError: If no method has the name, or the candidates have no comparable validation scores.
    """
    rows = [row for leaderboard in build_leaderboards(read_run_directories(directories)) for row in leaderboard.rows]
    names = list(dict.fromkeys(row.name for row in rows))
    location = " and ".join(map(str, directories))
    if not rows:
        raise UserError(f"There are no finished runs in {location}.")
    if matching_rows := [row for row in rows if _normalize_name(row.name) == _normalize_name(method)]:
        rows, hint = matching_rows, "Pass the run directories instead of --method."
    elif method == _BEST_METHOD:
        hint = f"Pass the run directories, or --method with one of: {', '.join(names)}."
    else:
        raise make_unknown_name_error("method", method, [_BEST_METHOD, *names])
    if len(set(map(_get_validation_key, rows))) > 1:
        raise UserError(
            f"--method {method} matches runs in {location} that were validated on different data or labels. {hint}"
        )
    sweeps = defaultdict(list)
    for row in rows:
        sweeps[row.seed_group.sweep_key].append(row)
    # In two stages, since a rejected candidate with one seed would reduce every comparison to that seed.
    names_by_group = {
        _select_groups([row.seed_group for row in sweep], sweep[0].metric, hint).pooled_winners: sweep[0].name
        for sweep in sweeps.values()
    }
    selection = _select_groups(list(names_by_group), rows[0].metric, hint)
    selected_names = dict.fromkeys(names_by_group[group] for group in selection.winners.values())
    return " and ".join(selected_names), [run.path for run in selection.pooled_winners.runs]


def _normalize_name(name: str) -> list[str]:
    """Allow "unet ce" for "unet · ce"."""
    return fold_name(name).replace("·", " ").split()


def _get_validation_key(row: LeaderboardRow) -> tuple[str, ...]:
    metadata = row.seed_group.runs[0].metadata
    config = metadata.config
    return str(metadata.provenance.get("data")), strip_fold(config.split), config.labels, config.holdout


def _select_groups(groups: Sequence[SeedGroup], metric: MetricName, hint: str) -> Selection:
    """Select by validation score. A single group needs none."""
    if len(groups) == 1:
        return Selection({}, {get_partition(run.metadata.config): groups[0] for run in groups[0].runs})
    if not (selection := select_winners(groups, metric)).winners:
        raise UserError(f"--method selects by validation score, and these runs have none to compare. {hint}")
    return selection
