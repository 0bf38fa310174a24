"""Categorical and binary cross-entropy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.errors import Unsuitable, UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import IGNORE_INDEX
from rslossbench.losses.base import LabelSetLoss, safe_divide


class CrossEntropy(LabelSetLoss):
    """Standard cross-entropy, which treats background as an exact label and ignores coarse pixels.

    On partial labels this is the naive baseline: the network learns that unannotated roads are background.

    Args:
        class_weights: One weight per class. The loss is then a weighted mean, as in torch.
    """

    class_weights: Tensor | None

    def __init__(self, class_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        weights = None
        if class_weights is not None:
            values = [float(weight) for weight in class_weights]
            if not any(values) or not all(0 <= weight < math.inf for weight in values):
                raise UserError(f"class_weights must be finite numbers of 0 or more, and not all 0; got {values}.")
            weights = torch.tensor(values)
        self.register_buffer("class_weights", weights)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the pixels that have a class index, weighted by `class_weights`."""
        if self.class_weights is None:
            return compute_mean_cross_entropy(logits, target.labels)
        if len(self.class_weights) != target.num_classes:
            raise Unsuitable(
                f"class_weights has {len(self.class_weights)} values for {target.num_classes} classes. "
                "Specify one per class, including background."
            )
        weights = self.class_weights.to(logits)
        code_weights = weights[target.plain.clamp(min=0)] * (target.plain != IGNORE_INDEX)
        total = F.cross_entropy(logits, target.labels, weights, reduction="sum")
        return safe_divide(total, target.lookup(code_weights).sum())


def compute_mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `F.cross_entropy(logits, labels)`, but 0 instead of NaN if all labels are ignored."""
    return safe_divide(F.cross_entropy(logits, labels, reduction="sum"), (labels != IGNORE_INDEX).count_nonzero())


class MaskedBinary(LabelSetLoss):
    """Binary cross-entropy per class, over the pixels that are known positives or negatives of that class.

    On full labels it equals torch's binary cross-entropy with one-hot targets. A partially labelled source has no
    known positives of background, so background would never be predicted. For such a source, the background logit is
    subtracted from the others, which makes the argmax equivalent to the usual threshold of 0.5.
    """

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the known positives and negatives of all classes."""
        is_valid = target.positive | target.negative
        if (background := target.background) is not None:
            allows_background = target.members[:, :, background].any(dim=1)
            is_partial = allows_background & ~target.positive[:, :, background].any(dim=1)
            is_valid[:, :, background] &= ~is_partial[:, None]
            logits = logits - logits[:, background, None] * is_partial.view(-1, *[1] * (logits.ndim - 1))
        binary_targets = target.lookup(target.positive.to(logits.dtype))
        valid_mask = target.lookup(is_valid.to(logits.dtype))
        total = F.binary_cross_entropy_with_logits(logits.contiguous(), binary_targets, valid_mask, reduction="sum")
        return safe_divide(total, target.count(is_valid).sum())
