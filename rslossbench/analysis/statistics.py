"""Confidence intervals over seeds and images or folds, for a score or for the paired difference between two scores."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from rslossbench.metrics import get_score_terms
from rslossbench.storage.schema import SceneCounts

type ImageCounts = dict[tuple[str, str], NDArray[np.int64]]
"""The pixel counts of each image.

For a mean over classes, the shape is [3, C]: the positives, numerator and denominator of each foreground class. For OA
it is [3, 1]: the exactly labelled pixels, the correct pixels, and the former again, so that the same formula applies.
"""
type _Estimate = tuple[float, list[tuple[float, int]]]
"""A mean, and the components of its variance with their degrees of freedom."""

_CONFIDENCE_LEVEL = 0.95
_ZERO_VARIANCE_TOLERANCE = 1e-24  # rounding in the mean of equal values leaves a tiny variance


class RunKey(NamedTuple):
    """Identifies a run within a row. `fold` is 0 unless the split is k-fold."""

    seed: int
    fold: int = 0

    def __str__(self) -> str:
        return f"seed {self.seed}, fold {self.fold}" if self.fold else f"seed {self.seed}"


@dataclass(frozen=True)
class Difference:
    """A paired difference in score, with the bounds of its confidence interval if that is defined.

    With one seed and several images, `image_interval` has the bounds over images only. It omits the variation between
    training runs, and so supports no verdict.
    """

    mean: float
    low: float | None
    high: float | None
    verdict: Literal["better", "worse", "no clear difference", "needs 2 seeds", "no spread to judge by"]
    image_interval: tuple[float, float] | None = None


def get_image_counts(scenes: Iterable[SceneCounts], split: str, metric: str, background: int | None) -> ImageCounts:
    """Convert a run's stored scene counts for "oa", or for "miou" or a "mean_" score, which omit `background`."""
    image_counts: ImageCounts = {}
    for scene in scenes:
        if metric == "oa":
            pixel_count, correct_count = sum(scene.positives), sum(scene.hits or scene.intersection)
            counts = np.array([[pixel_count], [correct_count], [pixel_count]])
        else:
            class_key = "iou" if metric == "miou" else metric.removeprefix("mean_")
            counts = np.array([scene.positives, *get_score_terms(np.array(scene.class_counts))[class_key]])
            if background is not None:
                counts = np.delete(counts, background, axis=1)
        # Sources that label the same validation image each have an entry for it.
        key = (scene.source, scene.scene) if split == "test" else ("", str(scene.image))
        image_counts[key] = image_counts.get(key, 0) + counts
    return image_counts


def compute_paired_difference(
    candidate: Mapping[RunKey, ImageCounts], baseline: Mapping[RunKey, ImageCounts]
) -> Difference | None:
    """Compute the candidate's score minus the baseline's, paired by seed, fold and image.

    Args:
        candidate: The counts of each run.
        baseline: The counts of each run.

    Returns:
        The difference on the common keys, or None if there are none.
    """
    keys = sorted(candidate.keys() & baseline.keys())
    if not keys:
        return None
    mean, half_width = _compute_mean_and_half_width([candidate, baseline], keys)
    if half_width is None or len(keys) < 2:
        image_interval = (mean - half_width, mean + half_width) if half_width else None
        return Difference(mean, None, None, "needs 2 seeds", image_interval)
    if mean and not half_width:  # for example, two deterministic methods on one image
        return Difference(mean, None, None, "no spread to judge by")
    low, high = mean - half_width, mean + half_width
    if low <= 0 <= high:
        return Difference(mean, low, high, "no clear difference")
    return Difference(mean, low, high, "better" if low > 0 else "worse")


def compute_score_interval(counts: Mapping[RunKey, ImageCounts]) -> tuple[float, float] | None:
    """Return the confidence interval of a score, or None with one run or with zero variance."""
    mean, half_width = _compute_mean_and_half_width([counts], sorted(counts))
    return (max(0, mean - half_width), min(1, mean + half_width)) if half_width and len(counts) > 1 else None


def _compute_mean_and_half_width(
    methods: Sequence[Mapping[RunKey, ImageCounts]], keys: Sequence[RunKey]
) -> tuple[float, float | None]:
    """Estimate one method's score, or the first method's minus the second's.

    The variance is a sum of components, with Welch-Satterthwaite degrees of freedom. A bootstrap interval over three
    seeds would be far too narrow.
    """
    has_folds = len({key.fold for key in keys}) > 1
    mean, components = (_estimate_over_folds if has_folds else _estimate_over_images)(methods, keys)
    if not components:
        return mean, None
    total_variance = sum(variance for variance, _ in components)
    if total_variance <= _ZERO_VARIANCE_TOLERANCE:
        return mean, 0.0
    degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / degrees for variance, degrees in components)
    return mean, float(stdtrit(degrees_of_freedom, (1 + _CONFIDENCE_LEVEL) / 2) * total_variance**0.5)


def _estimate_over_images(methods: Sequence[Mapping[RunKey, ImageCounts]], keys: Sequence[RunKey]) -> _Estimate:
    """The components are the variance of the mean over seeds, and the jackknife variance over images."""
    images = sorted({image for method in methods for key in keys for image in method[key]})
    zeros = np.zeros_like(next(iter(methods[0][keys[0]].values())))
    # [method, seed, image, 3, C]
    counts = np.array([[[method[key].get(image, zeros) for image in images] for key in keys] for method in methods])
    totals = counts.sum(axis=2, keepdims=True)
    seed_scores = np.subtract.reduce(_compute_miou(totals))[:, 0]
    mean = float(seed_scores.mean())
    components = [(seed_scores.var(ddof=1) / len(keys), len(keys) - 1)] if len(keys) > 1 else []
    jackknife_scores = np.subtract.reduce(_compute_miou(totals - counts)).mean(axis=0)
    jackknife_scores = jackknife_scores[np.isfinite(jackknife_scores)]
    if len(jackknife_scores) > 1:
        components.append((jackknife_scores.var() * (len(jackknife_scores) - 1), len(jackknife_scores) - 1))
    return mean, components


def _estimate_over_folds(methods: Sequence[Mapping[RunKey, ImageCounts]], keys: Sequence[RunKey]) -> _Estimate:
    """The components are the variance of the mean over folds, and that of the mean over seeds.

    The folds share training data, so the first has the correction of Nadeau and Bengio (2003). Seeds repeat the same
    folds, so they are averaged within each fold, and do not count as further samples of the data.
    """
    scores_by_fold: dict[int, dict[int, float]] = defaultdict(dict)
    for key in keys:
        totals = np.array([np.sum(list(method[key].values()), axis=0) for method in methods])
        scores_by_fold[key.fold][key.seed] = float(np.subtract.reduce(_compute_miou(totals)))
    fold_scores = [np.mean(list(scores.values())) for scores in scores_by_fold.values()]
    fold_count = len(fold_scores)
    components = [(float(np.var(fold_scores, ddof=1)) * (1 / fold_count + 1 / (fold_count - 1)), fold_count - 1)]
    residuals_by_seed = defaultdict(list)
    for fold_score, scores in zip(fold_scores, scores_by_fold.values(), strict=True):
        for seed, score in scores.items():
            residuals_by_seed[seed].append(score - fold_score)
    if (seed_count := len(residuals_by_seed)) > 1:
        seed_effects = [np.mean(residuals) for residuals in residuals_by_seed.values()]
        components.append((float(np.var(seed_effects, ddof=1)) / seed_count, seed_count - 1))
    return float(np.mean(fold_scores)), components


def _compute_miou(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Reduce [..., 3, C] to [...]. The result is NaN where no class has a positive pixel."""
    positives, intersection, union = np.moveaxis(counts, -2, 0)
    with np.errstate(invalid="ignore"):
        miou: NDArray[np.float64] = (intersection / np.maximum(union, 1)).sum(axis=-1) / (positives > 0).sum(axis=-1)
    return miou
