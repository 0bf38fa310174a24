"""Averages the scores of several seeds or folds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from rslossbench.metrics import SourceScores, compute_mean

_SOURCE_CLASS_KEYS = ("iou", "predicted", "labelled", "allowed", "labelled_overall", "labelled_peak")


def compute_std(values: Iterable[float | None]) -> float | None:
    """Return the sample standard deviation of the values other than None, or None with fewer than two."""
    defined_values = [value for value in values if value is not None]
    return stdev(defined_values) if len(defined_values) > 1 else None


def average_by_name(mappings: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Return the mean of the defined values of each key of the first mapping."""
    return {name: compute_mean(mapping.get(name) for mapping in mappings) for name in mappings[0]}


def average_sources(sources: Iterable[SourceScores]) -> list[SourceScores]:
    """Return one mean for each split and source name."""
    groups = defaultdict(list)
    for scores in sources:
        groups[scores.split, scores.source].append(scores)
    return list(map(_average_source, groups.values()))


def _average_source(group: Sequence[SourceScores]) -> SourceScores:
    means: dict[str, Any] = {
        key: average_by_name([getattr(scores, key) for scores in group]) for key in _SOURCE_CLASS_KEYS
    }
    pixel_count = round(fmean(scores.pixels for scores in group))
    return replace(group[0], pixels=pixel_count, miou=compute_mean(scores.miou for scores in group), **means)
