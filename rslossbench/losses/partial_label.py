"""The partial-label and class-asymmetric losses.

Kong et al., "Training a single multi-class convolutional segmentation network using multiple datasets with
heterogeneous labels", IGARSS 2019.
"""

from torch import Tensor

from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import IGNORE_INDEX
from rslossbench.losses.base import LabelSetLoss, compute_exclusion_bias, safe_divide, validate_minimum
from rslossbench.losses.cross_entropy import compute_mean_cross_entropy


class PartialLabel(LabelSetLoss):
    """Cross-entropy with the softmax restricted to the classes that the sample's source annotates.

    Equation 2 of Kong et al. 2019. Coarse pixels are ignored.
    """

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the pixels that have a class index."""
        bias = compute_exclusion_bias(target.annotated, logits.dtype)
        masked_logits = logits.contiguous() + bias.view(*bias.shape, *[1] * (logits.ndim - 2))
        return compute_mean_cross_entropy(masked_logits, target.labels)


class ClassAsymmetric(PartialLabel):
    """`pl`, plus a penalty on the sigmoid of each unannotated class's logit at foreground pixels.

    Equations 3 and 4 of Kong et al. 2019: a pixel labelled as road is not a building, even if its source does not
    annotate buildings. The paper prints the term with a minus sign, which would reward that error; this
    implementation adds it. Coarse pixels are ignored.

    Args:
        weight: The weight of the penalty.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = validate_minimum("weight", weight, 0)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean of both terms over the pixels that have a class index."""
        logits = logits.contiguous()
        return super().compute(logits, target) + self.weight * _compute_penalty(logits, target)


def _compute_penalty(logits: Tensor, target: LabelSets) -> Tensor:
    is_foreground = target.plain != IGNORE_INDEX
    if target.background is not None:
        is_foreground &= target.plain != target.background
    foreground_mask = target.lookup(is_foreground.to(logits.dtype))
    class_sums = (logits.sigmoid() * foreground_mask[:, None]).reshape(*logits.shape[:2], -1).sum(dim=2)
    return safe_divide((class_sums * ~target.annotated).sum(), (target.labels != IGNORE_INDEX).count_nonzero())
