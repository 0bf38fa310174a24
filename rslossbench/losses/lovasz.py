"""The Lovász-softmax loss."""

import torch
from torch import Tensor

from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import LabelSetLoss, compute_probabilities, safe_divide

_BIN_COUNT = 2**15
_MIN_HISTOGRAM_PIXELS = 2 * _BIN_COUNT  # for fewer pixels, sorting is as fast


class Lovasz(LabelSetLoss):
    """The Lovász-softmax loss of Berman et al. 2018, a convex surrogate for one minus the IoU of the batch.

    Each class is evaluated on its known positives and negatives only. On full labels it equals smp's Lovász loss.
    For a large float32 batch on a CPU, errors that differ by less than 0.00003 may be treated as tied.
    """

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the classes that have a positive pixel."""
        if logits.is_cpu and logits.dtype == torch.float32 and target.codes.numel() >= _MIN_HISTOGRAM_PIXELS:
            return _compute_from_histograms(compute_probabilities(logits), target)
        positive, negative = target.positive.to(logits.dtype), target.negative.to(logits.dtype)
        positive_mask = target.lookup(positive)
        # A pixel that is neither positive nor negative has error 0, so it sorts last and affects no other weight.
        errors = positive_mask + compute_probabilities(logits) * target.lookup(negative - positive)
        errors, positive_mask = (tensor.transpose(0, 1).flatten(1) for tensor in (errors, positive_mask))
        weights = torch.stack([_compute_weights(*row) for row in zip(errors.detach(), positive_mask, strict=True)])
        is_present = positive_mask.amax(dim=1)
        return safe_divide(((errors * weights).sum(dim=1) * is_present).sum(), is_present.sum())


def _compute_weights(errors: Tensor, positive_mask: Tensor) -> Tensor:
    """Return the IoU that each pixel's misclassification costs, given that all larger errors are misclassified."""
    # Nonnegative floats have the same order as their bit patterns, and torch sorts integers several times faster.
    bit_patterns = errors.view(torch.int64 if errors.dtype == torch.float64 else torch.int32)
    order = bit_patterns.neg().sort(stable=True).indices
    is_positive = positive_mask.index_select(0, order)
    false_negatives = is_positive.cumsum(dim=0)
    positive_count = false_negatives[-1].clamp(min=1)
    intersection = positive_count - false_negatives
    union = positive_count + (1 - is_positive).cumsum(dim=0)
    # The increments of the Jaccard loss in closed form, because subtracting consecutive values loses precision.
    increments = torch.lerp(intersection / (union - 1).clamp(min=1), is_positive, is_positive) / union
    return torch.empty_like(errors).scatter_(0, order, increments)


def _compute_from_histograms(probabilities: Tensor, target: LabelSets) -> Tensor:
    """Return the loss with the ranks of the errors counted in bins, which takes a fraction of the time of sorting."""
    # Each class has three histograms of probabilities: of its positives, its negatives and the other pixels.
    offsets = torch.where(target.positive, 0, torch.where(target.negative, 1, 2)) * _BIN_COUNT
    pixel_offsets = target.lookup(offsets.to(probabilities.dtype) + 0.5)  # the half rounds to the nearest bin
    # The loss is piecewise linear in the probabilities.
    constant, slopes = probabilities.new_zeros(()), []
    for values, class_offsets in zip(probabilities.detach().unbind(1), pixel_offsets.unbind(1), strict=True):
        # NaN has no bin, but reaches the result through the final product.
        bins = values.nan_to_num().mul_(_BIN_COUNT - 1).add_(class_offsets).int().flatten()
        positives, negatives, others = bins.bincount(minlength=3 * _BIN_COUNT).view(3, -1).to(probabilities.dtype)
        # In descending order of the error, with each bin's positives before its negatives.
        negatives, positive_count = negatives.flip(0), positives.sum()
        intersection = positive_count - positives.cumsum(dim=0)
        union = positive_count.clamp(min=1) + negatives.cumsum(dim=0)
        positive_weights = 1 / (union - negatives)
        negative_weights = intersection / union * positive_weights
        table = torch.cat([-positive_weights, negative_weights.flip(0), torch.zeros_like(others)])
        slopes.append(table.index_select(0, bins).view_as(values))
        constant = constant + (positives * positive_weights).sum()
    present_count = target.count(target.positive).sum(dim=0).count_nonzero()
    return safe_divide(constant + (probabilities * torch.stack(slopes, dim=1)).sum(), present_count)
