"""Losses on the overlap between each class's predicted probabilities and its labelled pixels."""

import torch
from torch import Tensor

from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import LabelSetLoss, compute_probabilities, safe_divide, sum_by_code, validate_minimum

_EPSILON = 1e-7


def compute_soft_counts(logits: Tensor, target: LabelSets, negative: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the soft confusion counts of each class over a batch.

    Args:
        logits: Unnormalized class scores of shape `[N, C, H, W]`.
        target: The label sets of the batch.
        negative: Boolean table of shape `[N, K, C]` that selects the label codes at which a class can have false
            positives.

    Returns:
        The true positives, the false positives and the number of positive pixels, each of shape `[C]`.
    """
    probability_sums = sum_by_code(compute_probabilities(logits), target)
    true_positives = (probability_sums * target.positive).sum(dim=(0, 1))
    false_positives = (probability_sums * negative).sum(dim=(0, 1))
    return true_positives, false_positives, target.count(target.positive).sum(dim=0)


class Tversky(LabelSetLoss):
    """One minus the soft Tversky index of the batch, averaged over classes (Salehi et al. 2017).

    Each class is evaluated on its known positives and negatives only. A class without a positive pixel contributes 0.
    On full labels it equals smp's Tversky loss.

    Args:
        alpha: The weight of false positives.
        beta: The weight of false negatives.
        smooth: A constant that is added to the numerator and the denominator.
    """

    def __init__(self, alpha: float = 0.3, beta: float = 0.7, smooth: float = 0.0) -> None:
        super().__init__()
        self.alpha = validate_minimum("alpha", alpha, 0)
        self.beta = validate_minimum("beta", beta, 0)
        self.smooth = validate_minimum("smooth", smooth, 0)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over all classes."""
        true_positives, false_positives, positive_counts = compute_soft_counts(logits, target, target.negative)
        denominator = (
            true_positives + self.alpha * false_positives + self.beta * (positive_counts - true_positives) + self.smooth
        )
        scores = (true_positives + self.smooth) / denominator.clamp(min=_EPSILON)
        return ((1 - scores) * (positive_counts > 0)).mean()


class Dice(Tversky):
    """One minus the soft Dice score of the batch, averaged over classes.

    Each class is evaluated on its known positives and negatives only. A class without a positive pixel contributes 0.
    On full labels it equals smp's Dice loss.

    Args:
        smooth: A constant that is added to the numerator and the denominator, as in `tversky`.
    """

    def __init__(self, smooth: float = 0.0) -> None:
        super().__init__(alpha=0.5, beta=0.5, smooth=smooth)


class LeafDice(LabelSetLoss):
    """The Leaf-Dice loss of Fidon et al. 2021: one minus the mean Dice score of each sample and class.

    Only pixels labelled with exactly that class are positives, and all labelled pixels count in the denominator.
    A class that is absent from a sample therefore has no gradient from that sample.

    Args:
        power: The exponent of the probabilities in the denominator.
    """

    def __init__(self, power: float = 2.0) -> None:
        super().__init__()
        self.power = validate_minimum("power", power, 1)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the samples that have a labelled pixel."""
        probabilities = compute_probabilities(logits)
        is_labelled = target.members.any(dim=2, keepdim=True)
        true_positives = (sum_by_code(probabilities, target) * target.positive).sum(dim=1)
        power_sums = (sum_by_code(probabilities**self.power, target) * is_labelled).sum(dim=1)
        denominator = target.count(target.positive) + power_sums
        sample_losses = 1 - (2 * true_positives / denominator.clamp(min=_EPSILON)).mean(dim=1)
        has_labels = target.count(is_labelled)[:, 0] > 0
        return safe_divide((sample_losses * has_labels).sum(), has_labels.sum())


class Exclusion(LabelSetLoss):
    """The exclusion loss of Shi et al. 2021, a penalty on the classes outside a pixel's label set.

    It is the mean over pixels of Σ log(1 + p) over those classes, plus the mean over classes of the Dice overlap
    between a class and its known negatives. The paper adds it to its marginal losses, approximately as in
    "marginal+dice+2*exclusion".
    """

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the sum of the logarithmic term and the Dice term."""
        probabilities = compute_probabilities(logits)
        log_sum = (sum_by_code(torch.log1p(probabilities), target) * target.negative).sum()
        log_term = safe_divide(log_sum, target.labelled.count_nonzero())

        is_labelled = target.members.any(dim=2, keepdim=True)
        probability_sums = sum_by_code(probabilities, target)
        false_positives = (probability_sums * target.negative).sum(dim=(0, 1))
        denominator = target.count(target.negative).sum(dim=0) + (probability_sums * is_labelled).sum(dim=(0, 1))
        return log_term + (2 * false_positives / denominator.clamp(min=_EPSILON)).mean()
