"""Ranking finished runs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rslossbench._utils.filesystem import expand_user

if TYPE_CHECKING:
    import pandas as pd


def report(
    folders: Path | str | Iterable[Path | str] = "runs",
    out: Path | str | None = None,
    *,
    rank_by: str | None = None,
    title: str | None = None,
    overwrite: bool = False,
    baseline: str | Sequence[str] | None = None,
    percent: bool | None = None,
    columns: str | Sequence[str] | None = None,
    class_metric: str | None = None,
    class_layout: str | None = None,
    latex: Mapping[str, str] | None = None,
) -> "pd.DataFrame":
    """Rank finished runs, as `rslossbench report` does.

    The options from `baseline` to `latex` override those of the runs' suite.

    Args:
        folders: The directories in and below which to find runs.
        out: The directory to write the report to. By default nothing is written.
        rank_by: "miou" or "oa". By default OA for one scene without a background class, and otherwise mIoU.
        title: The heading of the report, and the start of the LaTeX captions.
        overwrite: Whether to replace files in `out` that were edited, or belong to a report of other runs.
        baseline: The method, model or loss from which each row's difference is shown. Of several, the first present.
        percent: Whether the tables show scores in percent. By default only if they rank by OA. The CSV file and the
            DataFrame always have fractions.
        columns: The columns beside the ranking metric: "miou", "oa", "aa", "kappa", "mean_precision", "mean_recall",
            "mean_f1", "parameters", "steps" or "seconds".
        class_metric: The score of each class: "iou", "accuracy", "precision", "recall", "f1" or "boundary_iou".
        class_layout: Whether classes are "rows" or "columns", or "none" to omit them. By default "auto".
        latex: The LaTeX code that replaces the name of a method, model or loss in the LaTeX tables, by that name.

    Returns:
        The rows of leaderboard.csv.

    Raises:
        UserError: If an option is invalid, there are no runs, or the report cannot be written.
    """
    import pandas as pd

    from rslossbench.reporting.report import Report
    from rslossbench.storage.collection import read_run_directories
    from rslossbench.storage.table_options import TableOptions

    layout = {"columns": columns, "class_metric": class_metric, "class_layout": class_layout}
    options = TableOptions.pop_from({"baseline": baseline, "percent": percent, "latex": latex, **layout})
    directories = [folders] if isinstance(folders, Path | str) else folders
    content = Report.from_collection(read_run_directories([*map(expand_user, directories)]), rank_by, title, options)
    if out is not None:
        content.write(expand_user(out), overwrite)
    return pd.DataFrame(content.get_records())
