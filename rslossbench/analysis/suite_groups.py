"""Assigns stored runs to the methods that the records of their suites name."""

from collections import defaultdict
from collections.abc import Sequence

from rslossbench.analysis.aggregation import SeedGroup, SuiteMethodName, group_by_seed
from rslossbench.analysis.partitions import get_partition
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import SuiteRecord
from rslossbench.storage.tuning import Tuning


def group_suite_runs(runs: Sequence[RunRecord], suites: Sequence[SuiteRecord]) -> list[SeedGroup]:
    """Group runs with the same data, split and labels. The earlier winners of a tuned method are omitted."""
    names = {
        run_id: SuiteMethodName(suite.title, name) for suite in reversed(suites) for run_id, name in suite.names.items()
    }
    runs_by_id = {run.metadata.id: run for run in runs}
    ids_by_name: dict[SuiteMethodName, set[str]] = defaultdict(set)
    omitted_ids = set()
    for suite in suites:
        for record in suite.selections:
            if not (run_ids := runs_by_id.keys() & record.run_ids):
                continue
            # Further seeds count too, but a tuned winner counts only in the partition that selected it.
            keys = {_get_candidate_key(runs_by_id[run_id], bool(record.tuning)) for run_id in run_ids}
            run_ids |= {
                run_id
                for run_id in runs_by_id.keys() - names.keys()
                if _get_candidate_key(runs_by_id[run_id], bool(record.tuning)) in keys
            }
            ids_by_name[SuiteMethodName(suite.title, record.method)] |= run_ids
            omitted_ids |= run_ids | {key for key, name in suite.earlier_winners.items() if name == record.method}
    other_runs = (
        run
        for run_id, run in runs_by_id.items()
        if (names[run_id] not in ids_by_name if run_id in names else run_id not in omitted_ids)
    )
    groups = group_by_seed(other_runs, names)
    for name, run_ids in ids_by_name.items():
        groups += group_by_seed((runs_by_id[run_id] for run_id in run_ids), dict.fromkeys(run_ids, name))
    return groups


def _get_candidate_key(run: RunRecord, includes_partition: bool) -> tuple[str | None, str]:
    return run.metadata.method_id, get_partition(run.metadata.config) if includes_partition else ""


def find_stored_tuning(group: SeedGroup, suites: Sequence[SuiteRecord]) -> Tuning | None:
    """Return the outcome of the tuning that selected the runs of `group`, if there was one."""
    run_ids = {run.metadata.id for run in group.runs}
    for suite in suites:
        for record in suite.selections:
            if group.name == (suite.title, record.method) and not run_ids.isdisjoint(record.run_ids):
                return record.tuning
    return None
