"""Confusion counts against label sets, from which every built-in score is computed, and the metric plugin contract."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.labels.table import (
    compute_ambiguous_mask,
    compute_labelled_mask,
    compute_negative_mask,
    compute_positive_mask,
)

MetricName = Literal["miou", "oa"]
"""The metrics by which methods can be ranked."""

NO_PREDICTION = 255
"""The value of a class map's pixel that has no predicted class."""

_PIXELS_PER_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class ConfusionCounts:
    """Pixel counts for C classes. They are summed over scenes, so that a score is never a mean of scene scores.

    Attributes:
        confusion: Shape [C, C + 1]. The exactly labelled pixels by true and predicted class. The last column counts
            `NO_PREDICTION`.
        intersection: Shape [C]. The pixels that are certainly the class and were predicted as it.
        false_positives: Shape [C]. The pixels that were predicted as the class although their label excludes it.
        ambiguous_count: The number of pixels whose label allows several classes.
        predicted: Shape [C]. The labelled pixels that the class map assigns to the class.
        allowed: Shape [C]. The pixels whose label allows the class.
    """

    confusion: NDArray[np.int64]
    intersection: NDArray[np.int64]
    false_positives: NDArray[np.int64]
    ambiguous_count: int
    predicted: NDArray[np.int64]
    allowed: NDArray[np.int64]

    @classmethod
    def empty(cls, num_classes: int) -> Self:
        """Return the counts of no pixels."""
        zeros = np.zeros(num_classes, np.int64)
        return cls(np.zeros((num_classes, num_classes + 1), np.int64), zeros, zeros, 0, zeros, zeros)

    @classmethod
    def from_prediction(
        cls,
        members: NDArray[np.bool_],
        codes: NDArray[Any],
        prediction: NDArray[np.uint8],
        masks: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Compute the counts of a class map.

        Args:
            members: The label sets, of shape [K, C].
            codes: Each pixel's index into `members`, of any shape.
            prediction: Class indices or `NO_PREDICTION`, with the shape of `codes`.
            masks: One binary prediction per class, of shape [C, *codes.shape]. If given, they replace `prediction` in
                the intersections and unions.

        Raises:
            ValueError: If `prediction` and `codes` differ in shape.
        """
        if codes.shape != prediction.shape:
            raise ValueError(f"prediction has shape {prediction.shape}, but codes has shape {codes.shape}.")
        code_count, num_classes = members.shape
        column_count = num_classes + 1
        flat_codes, flat_prediction = codes.reshape(-1), prediction.reshape(-1)
        counts = np.zeros(code_count * column_count, np.int64)
        for start in range(0, codes.size, _PIXELS_PER_CHUNK):
            chunk = slice(start, start + _PIXELS_PER_CHUNK)
            pairs = flat_codes[chunk].astype(np.intp) * column_count + np.minimum(flat_prediction[chunk], num_classes)
            counts += np.bincount(pairs, minlength=counts.size)
        mask_counts = None
        if masks is not None:
            mask_counts = np.stack([np.bincount(codes[mask], minlength=code_count) for mask in masks], axis=1)
        return cls.from_counts(members, counts.reshape(code_count, column_count), mask_counts)

    @classmethod
    def from_counts(
        cls, members: NDArray[np.bool_], counts: NDArray[np.int64], mask_counts: NDArray[np.int64] | None = None
    ) -> Self:
        """Reduce counts by label code to counts by class.

        Args:
            members: The label sets, of shape [K, C].
            counts: Pixels by code and predicted class, of shape [K, C + 1]. The last column counts `NO_PREDICTION`.
            mask_counts: Pixels by code in each class's binary prediction, of shape [K, C]. If given, they replace
                `counts` in the intersections and unions.
        """
        positive = compute_positive_mask(members)
        predicted_counts = counts[:, :-1] if mask_counts is None else mask_counts
        return cls(
            confusion=positive.T.astype(np.int64) @ counts,
            intersection=(predicted_counts * positive).sum(axis=0),
            false_positives=(predicted_counts * compute_negative_mask(members)).sum(axis=0),
            ambiguous_count=int(counts[compute_ambiguous_mask(members)].sum()),
            predicted=counts[compute_labelled_mask(members), :-1].sum(axis=0),
            allowed=counts.sum(axis=1) @ members,
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.confusion + other.confusion,
            self.intersection + other.intersection,
            self.false_positives + other.false_positives,
            self.ambiguous_count + other.ambiguous_count,
            self.predicted + other.predicted,
            self.allowed + other.allowed,
        )

    @property
    def positives(self) -> NDArray[np.int64]:
        """The number of pixels that are certainly each class."""
        return np.asarray(self.confusion.sum(axis=1))

    @property
    def true_positives(self) -> NDArray[np.int64]:
        """The diagonal of `confusion`. It equals `intersection` unless binary masks were counted."""
        return self.confusion.diagonal()

    @property
    def union(self) -> NDArray[np.int64]:
        """The denominator of each class's IoU."""
        return self.positives + self.false_positives

    def compute_metrics(self, classes: Sequence[str], background: int | None) -> dict[str, Any]:
        """Return the scores that docs/guide/scoring.md defines, as a JSON object. An undefined score is None."""
        # Python integers, since the products in kappa overflow int64.
        positives, true_positives, union = self.positives.tolist(), self.true_positives.tolist(), self.union.tolist()
        predicted_counts = self.confusion[:, :-1].sum(axis=0).tolist()
        present_classes = [index for index, count in enumerate(positives) if count]
        iou = {index: int(self.intersection[index]) / union[index] for index in present_classes}
        recall = {index: true_positives[index] / positives[index] for index in present_classes}
        exact_count, correct_count = sum(positives), sum(true_positives)
        chance_agreement = math.sumprod(positives, predicted_counts)
        return {
            "miou": compute_foreground_mean(map(iou.get, range(len(classes))), background),
            "iou": {name: iou.get(index) for index, name in enumerate(classes)},
            "oa": compute_ratio(correct_count, exact_count),
            "aa": compute_mean(recall.values()),
            "kappa": compute_ratio(exact_count * correct_count - chance_agreement, exact_count**2 - chance_agreement),
            "accuracy": {name: recall.get(index) for index, name in enumerate(classes)},
            "pixels": exact_count + self.ambiguous_count,
            "exact_share": compute_ratio(exact_count, exact_count + self.ambiguous_count),
            "confusion": self.confusion.tolist(),
            **compute_f1_scores(classes, background, np.array([self.positives, self.intersection, self.union])),
        }


def get_score_terms(counts: NDArray[np.int64]) -> dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Return the numerators and denominators of each class score, from [3, C] positives, intersections and unions."""
    positives, intersection, union = counts
    return {
        "iou": (intersection, union),
        "precision": (intersection, intersection + union - positives),
        "recall": (intersection, positives),
        "f1": (2 * intersection, intersection + union),
    }


def compute_f1_scores(classes: Sequence[str], background: int | None, counts: NDArray[np.int64]) -> dict[str, Any]:
    """Return precision, recall and F1 by class, and their means, from [3, C] positives, intersections and unions.

    A class without positives has no scores. Any other class that is never predicted has precision 0.
    """
    scores: dict[str, Any] = {}
    for key in ("precision", "recall", "f1"):
        numerators, denominators = get_score_terms(counts)[key]
        ratios = (numerators / np.maximum(denominators, 1)).tolist()
        values = [ratio if positive_count else None for ratio, positive_count in zip(ratios, counts[0], strict=True)]
        scores[key] = dict(zip(classes, values, strict=True))
        scores[f"mean_{key}"] = compute_foreground_mean(values, background)
    return scores


class ParameterCounts(NamedTuple):
    """The number of a model's parameters, and of those that fitting changes."""

    total: int
    trainable: int


@dataclass(frozen=True)
class SourceScores:
    """The scores and class fractions of one source in one split. The fields are JSON keys, and must not change.

    Attributes:
        source: The source's name.
        split: "val", "test", or "train" for a sample of the training imagery, which has no `miou` or `iou`.
        pixels: The number of labelled pixels, which is the denominator of each fraction.
        miou: The mIoU on the source's own labels.
        iou: The IoU of each class on the source's own labels.
        predicted: The fraction that is predicted as each class.
        labelled: The fraction that is certainly each class, or None if the source does not annotate the class.
        allowed: The fraction whose label allows each class.
        unchecked: The foreground classes that no label can check in this source.
        labelled_overall: The values of `labelled` in the entire source. They differ only for a sample.
        labelled_peak: The 99th percentile of `labelled` over windows, if the collapse rule needs it.
    """

    source: str
    split: str
    pixels: int
    miou: float | None
    iou: dict[str, float | None]
    predicted: dict[str, float]
    labelled: dict[str, float | None]
    allowed: dict[str, float]
    unchecked: list[str]
    labelled_overall: dict[str, float | None] = field(default_factory=dict)
    labelled_peak: dict[str, float | None] = field(default_factory=dict)


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if `denominator` is 0."""
    return numerator / denominator if denominator else None


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values other than None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return compute_ratio(sum(defined_values), len(defined_values))


def compute_foreground_mean(class_values: Iterable[float | None], background: int | None) -> float | None:
    """Return the mean of the defined values, without that at the index `background`."""
    return compute_mean(value for index, value in enumerate(class_values) if index != background)


@dataclass(frozen=True, eq=False)
class Truth:
    """The ground truth of one image, which a metric plugin receives in `add(prediction, truth)`.

    Each pixel has a label set: the classes that it may be. For a given class, a pixel is positive if its set holds
    only that class, and negative if its set is not empty and excludes that class. Otherwise the label does not decide
    the class, and a metric should ignore the pixel.

    Attributes:
        members: The K label sets over C classes, as a boolean array of shape [K, C].
        codes: Each pixel's row in `members`, as an integer array of shape [H, W].

    Examples:
        The pixels below are unlabelled, class 1, and either class 0 or class 2.

        >>> members = np.array([[False, False, False], [False, True, False], [True, False, True]])
        >>> truth = Truth(members, codes=np.array([[0, 1, 2]]))
        >>> truth.positive(1)
        array([[False,  True, False]])
        >>> truth.negative(1)
        array([[False, False,  True]])
    """

    members: NDArray[np.bool_]
    codes: NDArray[Any]

    @property
    def labelled(self) -> NDArray[np.bool_]:
        """A boolean mask of shape [H, W] that is true where the label set is not empty."""
        return np.asarray(compute_labelled_mask(self.members).take(self.codes))

    def positive(self, index: int) -> NDArray[np.bool_]:
        """Return the pixels that are certainly a class.

        Args:
            index: The class index, from 0 to C - 1 in the order of the dataset's classes.

        Returns:
            A boolean mask of shape [H, W] that is true where the label set holds only this class.

        Raises:
            IndexError: If `index` is C or more.
        """
        return np.asarray(compute_positive_mask(self.members)[:, index].take(self.codes))

    def negative(self, index: int) -> NDArray[np.bool_]:
        """Return the pixels that are certainly not a class.

        This is not the complement of `positive`: unlabelled pixels are in neither mask, and nor are pixels whose label
        set holds this class among others.

        Args:
            index: The class index, from 0 to C - 1 in the order of the dataset's classes.

        Returns:
            A boolean mask of shape [H, W] that is true where the label set is not empty and excludes this class.

        Raises:
            IndexError: If `index` is C or more.
        """
        return np.asarray(compute_negative_mask(self.members)[:, index].take(self.codes))


class Metric(Protocol):
    """A metric plugin. Each split of each run gets a new instance."""

    def add(self, prediction: NDArray[np.uint8], truth: Truth) -> None:
        """Accumulate one full image. `prediction` is [H, W] class indices, with 255 where it has no label or data."""

    def value(self) -> float | None:
        """Return the score over all images, or None if it is undefined."""
