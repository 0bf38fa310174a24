"""The table of `run` that pools the folds of `--split kfold`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.evaluation.averaging import compute_std
from rslossbench.metrics import compute_mean
from rslossbench.reporting.tables import Table
from rslossbench.reporting.terminal import print_table, print_text
from rslossbench.split_spec import get_fold, strip_fold

SUMMARY_TITLES = {"miou": "mIoU", "oa": "OA", "aa": "AA", "kappa": "kappa", "mean_f1": "mF1"}


def format_mean_and_std(values: Iterable[float | None], score_format: ScoreFormat | None = None) -> str:
    """Return "MEAN ± SD", or the mean alone with fewer than two defined values."""
    values = list(values)
    std, format_score = compute_std(values), (score_format or ScoreFormat()).format
    return format_score(compute_mean(values)) + ("" if std is None else f" ± {format_score(std)}")


def print_fold_summary(
    runs: Iterable[tuple[str, str, Mapping[str, Any]]], score_format: ScoreFormat | None = None
) -> None:
    """Print a row for each method and k-fold split. Each of `runs` is a method's name, a split and its scores."""
    scores_by_name = defaultdict(list)
    for name, split, scores in runs:
        if scores and get_fold(split):
            scores_by_name[name, strip_fold(split)].append(scores)
    rows = [
        (
            *names,
            str(len(group)),
            *(format_mean_and_std((scores[key] for scores in group), score_format) for key in SUMMARY_TITLES),
        )
        for names, group in scores_by_name.items()
    ]
    if rows:
        print_text("\nMean ± standard deviation over folds and seeds\n")
        print_table(
            Table.from_text(["method", "split", "runs", *SUMMARY_TITLES.values()], rows, first_numeric_column=2)
        )
