"""Running a suite."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def bench(
    suite: Path | str | None = None,
    *,
    profile: str | None = None,
    method: str | Iterable[str] | None = None,
    rank_by: str | None = None,
    tune: Mapping[str, Any] | Sequence[str] | str | None = None,
    trials: int | None = None,
    prune: bool | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> "pd.DataFrame":
    """Run a suite and compare its methods, as `rslossbench bench` does.

    Args:
        suite: The name of a built-in suite, or the path of a suite file. Without one, each combination of
            `model`, `encoder`, `weights`, `loss`, `augment` and `networks` is a method.
        profile: One of the suite's profiles.
        method: The names of the methods to run. By default all.
        rank_by: "miou" or "oa": the metric to tune and compare by. By default the suite's, or else mIoU.
        tune: The ranges in which to tune every method on validation data: the command's strings, or a mapping such as
            `{"lr": (1e-4, 1e-2, "log"), "loss.weight": (0, 3), "batch_size": [8, 16]}`. A list holds choices.
        trials: The number of trials for each tuned method. By default the suite's, or else 20.
        prune: Whether to stop unpromising trials early. By default the suite's choice, or else True.
        dry_run: Whether to list the runs with a time estimate, and train none.
        overwrite: Whether to replace report files and figures that were edited. Finished runs are not repeated.
        progress: Whether to report progress on standard error.
        **options: Options of `run`, and the table options of `report` from `baseline` to `latex`. They override the
            suite's top-level keys. `loss`, `model` and `dataset` may be objects, as for `run`.

    Returns:
        One row for each method, with the outcome of the suite's claims in `attrs["findings"]`. With `dry_run`, one
        row for each run.

    Raises:
        UserError: If the suite, an option or the data is invalid.
    """
    import pandas as pd

    from rslossbench.reporting.records import build_comparison_record
    from rslossbench.suites.estimates import estimate_runs
    from rslossbench.suites.runner import run_suite
    from rslossbench.suites.suite import Suite

    resolved_suite = Suite.open(suite, profile, method, rank_by, tune=tune, trials=trials, prune=prune, **options)
    if dry_run:
        records = map(asdict, estimate_runs(resolved_suite, progress))
        return pd.DataFrame([{"method": record["method"], **record.pop("settings"), **record} for record in records])
    tables = run_suite(resolved_suite, progress, overwrite).tables
    dataframe = pd.DataFrame([build_comparison_record(table, row) for table in tables for row in table.rows])
    dataframe.attrs["findings"] = [finding for table in tables for finding in table.findings]
    return dataframe
