"""The rows of the DataFrames and of leaderboard.csv. Their keys are public, and must not change."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rslossbench.analysis.area_ratios import compute_area_ratios
from rslossbench.analysis.config_diff import flatten_config
from rslossbench.metrics import SourceScores
from rslossbench.reporting.commands import format_row_command
from rslossbench.reporting.marks import MarkedRow
from rslossbench.reporting.source_tables import format_unchecked_pairs, get_result_sources, has_distinct_sources
from rslossbench.reporting.tables import list_area_ratios
from rslossbench.reporting.tuning_tables import build_tuning_fields
from rslossbench.split_spec import get_fold

if TYPE_CHECKING:
    from rslossbench.analysis.comparison import ComparisonRow, DatasetComparison
    from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
    from rslossbench.reporting.leaderboard_tables import MissingResult
    from rslossbench.storage.schema import RunResult

_SCALAR_KEYS = ("miou", "oa", "aa", "kappa")
_MEAN_KEYS = ("mean_precision", "mean_recall", "mean_f1")
_CLASS_KEYS = ("precision", "recall", "f1", "boundary_iou")


def build_run_record(result: "RunResult") -> dict[str, Any]:
    """Return a row of the DataFrame of `rslossbench.run`."""
    record = {"id": result.id, **flatten_config(result.config), "synthetic": result.synthetic}
    for prefix, metrics in (("", result.metrics or {}), ("val_", result.val_metrics or {})):
        scores = {name: metrics.get(name) for name in (*_SCALAR_KEYS, *_MEAN_KEYS)}
        for key in ("iou", *_CLASS_KEYS):
            scores |= {f"{key}_{name}": value for name, value in metrics.get(key, {}).items()}
        scores |= {f"metric_{name}": value for name, value in metrics.get("extra", {}).items()}
        record |= {prefix + name: math.nan if value is None else value for name, value in scores.items()}
    if fold := get_fold(result.config["split"]):
        record["fold"] = fold
    if distance := (result.metrics or result.val_metrics or {}).get("boundary_distance"):
        record["boundary_distance"] = distance
    return record | {
        **_build_parameter_fields(result),
        "within_reach": (result.proximity or {}).get("within_reach"),
        "seconds": result.seconds,
        "status": result.status,
        "reason": result.reason,
        "warnings": " ".join(result.warnings),
        "path": result.path,
        **_build_diagnostic_fields(result, get_result_sources(result)),
        **build_tuning_fields(result.tuning),
    }


def build_comparison_record(table: "DatasetComparison", row: "ComparisonRow") -> dict[str, Any]:
    """Return a row of the DataFrame of `rslossbench.bench`."""
    return {
        "method": row.method,
        **table.settings,
        **row.settings,
        "labels": row.labels,
        "synthetic": table.synthetic,
        "seeds": len({run["seed"] for run in row.runs}),
        **{key: getattr(row, key) for key in ("miou", "miou_sd", "oa", "oa_sd", "aa", "kappa")},
        **{key: getattr(row, key) for key in ("steps", "seconds", "of_full", "baseline")},
        **{f"metric_{name}": value for name, value in row.extra.items()},
        "within_reach": (row.proximity or {}).get("within_reach"),
        **{f"accuracy_{name}": value for name, value in row.accuracy.items()},
        **{f"iou_{name}": value for name, value in row.iou.items()},
        "difference": row.difference.mean if row.difference else None,
        **{key: getattr(row.difference, key, None) for key in ("low", "high", "verdict")},
        "reason": row.unfinished[0].reason if row.unfinished else None,
        "warnings": " ".join(row.warnings),
        **_build_diagnostic_fields(row, row.sources),
        **_build_area_fields([run["area_ratio"] for run in row.runs], row.iou, row.sources),
        **{key: getattr(row, key) for key in (*_MEAN_KEYS, "mean_f1_sd")},
        **{f"{key}_{name}": value for key in _CLASS_KEYS for name, value in getattr(row, key).items()},
        **_build_parameter_fields(row),
        **_build_optional_fields(row),
        **build_tuning_fields(row.tuning),
    }


def build_leaderboard_record(leaderboard: "Leaderboard", row: "LeaderboardRow") -> dict[str, Any]:
    """Return a ranked row of leaderboard.csv and of the DataFrame of `rslossbench.report`."""
    metadata, difference = leaderboard.metadata, row.difference_from_best
    low, high = row.interval or (None, None)
    return {
        "board": leaderboard.title,
        "rank": row.rank,
        "method": row.name,
        "dataset": metadata.config.dataset,
        "synthetic": metadata.synthetic,
        "modalities": "+".join(metadata.config.modalities),
        "labels": metadata.config.labels,
        "split": row.split_option,
        "scored_on": leaderboard.split,
        "ranked_by": leaderboard.metric,
        **{key: row.compute_mean(key) for key in _SCALAR_KEYS},
        "low": low,
        "high": high,
        "standing": row.significance_label,
        "difference": difference.mean if difference else None,
        "difference_low": difference.low if difference else None,
        "difference_high": difference.high if difference else None,
        **{f"metric_{header}": scores[row] for header, scores in leaderboard.plugin_scores.items() if row in scores},
        **{f"{key}_{name}": row.compute_mean(key, name) for key in ("iou", "accuracy") for name in metadata.classes},
        "seeds": len(row.seeds),
        "total_steps": row.total_steps,
        "seconds": row.seconds,
        "within_reach": row.within_reach,
        **row.seed_group.settings,
        "status": "finished",
        "reason": None,
        "warnings": " ".join(row.warnings),
        "command": format_row_command(row),
        **_build_diagnostic_fields(row, row.sources),
        **_build_area_fields(
            [compute_area_ratios(scores.sources) for scores in row.scores], leaderboard.classes, row.sources
        ),
        **{key: row.compute_mean(key) for key in _MEAN_KEYS},
        **{
            f"{key}_{name}": row.compute_mean(key, name)
            for key in _CLASS_KEYS
            for name in metadata.classes
            if key != "boundary_iou" or row.boundary_distance
        },
        **_build_parameter_fields(row),
        **_build_optional_fields(row),
        **build_tuning_fields(row.tuning),
    }


def _build_parameter_fields(row: MarkedRow) -> dict[str, int | None]:
    return {key: getattr(row, key) for key in ("parameter_count", "trainable_parameter_count")}


def _build_optional_fields(row: "ComparisonRow | LeaderboardRow") -> dict[str, int]:
    """Return the columns that only k-fold and boundary IoU have."""
    fields = {"folds": len(row.folds), "boundary_distance": row.boundary_distance}
    return {key: value for key, value in fields.items() if value}


def _build_diagnostic_fields(row: MarkedRow, sources: Sequence[SourceScores]) -> dict[str, Any]:
    """Return the marks, and the values of each source under the keys SPLIT/SOURCE/NAME."""
    fields: dict[str, Any] = {
        "collapsed": bool(row.collapse),
        "collapse": " ".join(row.collapse),
        "literal_background": row.literal_background,
    }
    if not has_distinct_sources(sources):
        return fields
    fields["unchecked"] = format_unchecked_pairs(sources)
    for source in sources:
        values = {"miou": source.miou}
        for key in ("iou", "predicted", "labelled"):
            values |= {f"{key}_{name}": value for name, value in getattr(source, key).items()}
        fields |= {f"{source.split}/{source.source}/{key}": value for key, value in values.items() if value is not None}
    return fields


def _build_area_fields(
    seed_ratios: Sequence[Mapping[str, float | None]], classes: Iterable[str], sources: Sequence[SourceScores]
) -> dict[str, float]:
    fields: dict[str, float] = {}
    for name in classes if has_distinct_sources(sources) else ():
        if values := list_area_ratios(name, seed_ratios):
            fields |= {
                f"area_ratio_{name}": fmean(values),
                f"min_area_ratio_{name}": min(values),
                f"max_area_ratio_{name}": max(values),
            }
    return fields


def build_missing_record(result: "MissingResult") -> dict[str, Any]:
    """Return a row of leaderboard.csv for runs without a result."""
    return {
        "board": result.data,
        "method": result.method,
        "synthetic": result.record.synthetic,
        "status": result.record.status,
        "reason": result.record.reason,
        "command": result.command,
    }
