"""Transfers each class to the sources that do not annotate it, by self-training a linear probe on frozen features.

A network that teaches itself can fit its own errors, so its area for a class drifts until the class floods a source or
vanishes. A ridge regression cannot: it converges to a direction in which the source's features have a cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.labels.label_sets import LabelSets

_MAX_TOKEN_COUNT = 2**17
_MIN_TOKEN_COUNT = 16
_RIDGE = 0.05  # relative to a feature's variance
_LABELLED_WEIGHT = 0.4
_ROUND_COUNT = 20
_FIXED_AREA_ROUND_COUNT = 3
# The threshold's position between the mean scores of the two sides. At 0.5 a minority class keeps growing.
_THRESHOLD_POSITION = 0.62
# The bounds on a class's area, relative to the area that the labels alone predict.
_MIN_AREA_RATIO, _MAX_AREA_RATIO = 0.5, 1.3
_MAX_INITIAL_FRACTION = 0.7
_ABSENT_SCORE = -1.0


@dataclass(frozen=True, eq=False)
class LinearProbes:
    """A linear score for each class in each group of sources that annotate the same classes.

    A score is 0 at the class's threshold, and about 1 higher inside the class than outside. Background scores 0.

    Attributes:
        annotated: Boolean tensor of shape `[G, C]`: the classes that each group annotates.
        weights: Tensor of shape `[G, features, C]`.
        biases: Tensor of shape `[G, C]`.
    """

    annotated: Tensor
    weights: Tensor
    biases: Tensor

    @classmethod
    def fit(cls, batches: Sequence[tuple[Tensor, LabelSets]]) -> Self:
        """Fit the probes on a random sample of the tokens, which torch's generator selects.

        Args:
            batches: [N, rows, columns, features] tokens, and the label sets of their pixels.
        """
        features, positive, ambiguous, annotated = _sample_tokens(batches)
        tokens, target = batches[0]
        if not len(features):  # augmentation can remove all sparse labels from the crops
            zeros = torch.zeros(1, features.shape[1], target.num_classes, device=tokens.device)
            return cls(target.annotated[:1], zeros, zeros[:, 0])
        mean, std = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-6)
        features.sub_(mean).div_(std)
        patterns, group_indices = annotated.unique(dim=0, return_inverse=True)
        masks = [group_indices == index for index in range(len(patterns))]
        groups = [_Tokens(features[mask]) for mask in masks]
        weights = torch.zeros(len(groups), features.shape[1], target.num_classes)
        biases = torch.zeros(len(groups), target.num_classes)
        for class_index in set(range(target.num_classes)) - {target.background}:
            biases[:, class_index] = _ABSENT_SCORE
            fractions, is_free = positive[:, class_index], ambiguous[:, class_index] > 0.5
            is_labelled = annotated[:, class_index] & ~is_free
            if not (is_free.any() and fractions[is_labelled].any()):
                continue
            labelled = _LabelledTokens(features[is_labelled], fractions[is_labelled])
            for index, (group, mask) in enumerate(zip(groups, masks, strict=True)):
                if is_free[mask].sum() >= _MIN_TOKEN_COUNT and (
                    probe := _adapt_probe(labelled, group, fractions[mask], is_free[mask])
                ):
                    weight, bias = probe
                    weights[index, :, class_index] = weight / std
                    biases[index, class_index] = bias - (mean / std) @ weight
        return cls(*(tensor.to(tokens.device) for tensor in (patterns, weights, biases)))

    def predict_scores(self, tokens: Tensor, target: LabelSets) -> Tensor:
        """Return [N, C, H, W] scores for the pixels of `target`, from the first channels of its tokens."""
        groups = (target.annotated[:, None] == self.annotated).sum(dim=2).argmax(dim=1)
        with torch.autocast(tokens.device.type, enabled=False):
            scores = tokens[..., : self.weights.shape[1]].flatten(1, 2) @ self.weights[groups]
        scores = (scores + self.biases[groups, None]).mT.unflatten(2, tokens.shape[1:3]).contiguous()
        return F.interpolate(scores, target.codes.shape[1:], mode="bilinear")


class _Tokens:
    """Features that are centered on their own mean, which removes the offset between two sources."""

    def __init__(self, features: Tensor) -> None:
        self.mean = features.mean(dim=0)
        self.centered = features - self.mean

    @cached_property
    def covariance(self) -> Tensor:
        """The covariance matrix, with the ridge penalty."""
        return self.centered.T @ self.centered / len(self.centered) + _RIDGE * torch.eye(len(self.mean))

    def compute_cross_covariance(self, fractions: Tensor) -> Tensor:
        """Return each feature's covariance with the tokens' class `fractions`."""
        return fractions @ self.centered / len(fractions)


class _LabelledTokens(_Tokens):
    """The tokens in which a class is annotated, with the probe and the threshold that they alone give."""

    def __init__(self, features: Tensor, fractions: Tensor) -> None:
        super().__init__(features)
        self.cross_covariance = self.compute_cross_covariance(fractions)
        self.weight = torch.linalg.solve(self.covariance, self.cross_covariance)
        scores = self.centered @ self.weight
        self.threshold = (_average(scores, fractions) + _average(scores, 1 - fractions)) / 2


def _average(scores: Tensor, weights: Tensor) -> Tensor:
    return (scores * weights).sum() / weights.sum().clamp(min=1e-6)


def _adapt_probe(
    labelled: _LabelledTokens, group: _Tokens, fractions: Tensor, is_free: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return the weight and bias of a class in `group`, or None if the labels give no sign of it there.

    Args:
        labelled: The tokens in which the class is annotated.
        group: The tokens of the sources that receive the class.
        fractions: The fraction of each of those tokens that is labelled as the class.
        is_free: Whether a token's label allows both the class and another one.
    """
    weight, free_count = labelled.weight, int(is_free.sum())
    scores = group.centered @ weight
    initial_count = int((scores[is_free] + (group.mean - labelled.mean) @ weight > labelled.threshold).sum())
    count = initial_count = min(initial_count, int(_MAX_INITIAL_FRACTION * free_count))
    if not initial_count:
        return None
    min_count, max_count = max(1, int(_MIN_AREA_RATIO * initial_count)), int(_MAX_AREA_RATIO * initial_count)
    inverse = torch.linalg.inv(torch.lerp(group.covariance, labelled.covariance, _LABELLED_WEIGHT))
    ranked = scores[is_free].sort(descending=True).values
    for round_index in range(_ROUND_COUNT):
        pseudo_labels = torch.where(is_free, (scores > ranked[count]).float(), fractions)
        cross_covariance = group.compute_cross_covariance(pseudo_labels)
        weight = inverse @ torch.lerp(cross_covariance, labelled.cross_covariance, _LABELLED_WEIGHT)
        scores = group.centered @ weight
        ranked = scores[is_free].sort(descending=True).values
        if round_index >= _FIXED_AREA_ROUND_COUNT:
            threshold = torch.lerp(ranked[count:].mean(), ranked[:count].mean(), _THRESHOLD_POSITION)
            count = min(max(int((ranked > threshold).sum()), min_count), max_count)
    contrast = (ranked[:count].mean() - ranked[count:].mean()).clamp(min=1e-6)
    return weight / contrast, -(ranked[count] + group.mean @ weight) / contrast


def _sample_tokens(batches: Sequence[tuple[Tensor, LabelSets]]) -> list[Tensor]:
    """Return, for a sample of the labelled tokens and on the CPU, four tensors with one row for each token.

    They hold its features, the fraction of its pixels that are labelled as each class, the fraction whose label allows
    each class among others, and the classes that its source annotates.
    """
    samples = []
    for tokens, stored_target in batches:
        target = LabelSets(
            stored_target.codes.long(), stored_target.members, stored_target.plain, stored_target.annotated, None
        )
        labelled, positive, ambiguous = (
            F.adaptive_avg_pool2d(target.lookup(table).float(), tokens.shape[1]).permute(0, 2, 3, 1).flatten(0, 2)
            for table in (target.members.any(dim=2, keepdim=True), target.positive, target.members & ~target.positive)
        )
        candidates = labelled[:, 0].nonzero()[:, 0]
        indices = candidates[torch.randperm(len(candidates))[: max(1, _MAX_TOKEN_COUNT // len(batches))]]
        rows = (
            tokens.flatten(0, 2)[indices].float(),
            *(fractions[indices] / labelled[indices] for fractions in (positive, ambiguous)),
            target.annotated[indices // tokens.shape[1] ** 2],
        )
        samples.append([tensor.cpu() for tensor in rows])
    return [torch.cat(tensors) for tensors in zip(*samples, strict=True)]
