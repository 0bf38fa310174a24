"""Losses on the total probability of each pixel's label set."""

import torch
from torch import Tensor

from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import LabelSetLoss, compute_exclusion_bias, safe_divide, validate_minimum

_MIN_EXPONENT = -50  # a smaller term is lost in a sum with 1, and a CPU's exp is many times slower when it underflows


class Marginal(LabelSetLoss):
    """The negative log of the total probability of the pixel's label set.

    Shi et al. 2021; also published as target-adaptive loss, NLL+ and unbiased cross-entropy. It supports coarse
    labels, and does not depend on how the probability is distributed within a set.
    """

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the labelled pixels."""
        return safe_divide(compute_set_nll(logits, target).sum(), target.labelled.count_nonzero())


class Focal(LabelSetLoss):
    """`marginal`, with each pixel weighted by (1 − P)^`gamma`, where P is the probability of its label set.

    The softmax form of Lin et al. 2017. It differs from smp's focal loss, which applies a sigmoid per class.

    Args:
        gamma: The focusing parameter. With 0, the loss equals `marginal`.
    """

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        self.gamma = validate_minimum("gamma", gamma, 0)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the mean over the labelled pixels."""
        nll = compute_set_nll(logits, target)
        # For gamma < 1, the derivative of the power is infinite at 0.
        one_minus_p = (1 - torch.exp(-nll)).clamp(min=torch.finfo(nll.dtype).eps)
        return safe_divide((one_minus_p**self.gamma * nll).sum(), target.labelled.count_nonzero())


def compute_set_nll(logits: Tensor, target: LabelSets) -> Tensor:
    """Compute the negative log-likelihood of each pixel's label set.

    Args:
        logits: Unnormalized class scores of shape `[N, C, H, W]`.
        target: The label sets of the batch.

    Returns:
        A tensor of shape `[N, H, W]`, which is 0 at unlabelled pixels.
    """
    logits = logits.contiguous()
    masked_logits = logits + target.lookup(compute_exclusion_bias(target.members, logits.dtype))
    # This is logsumexp(logits) - logsumexp(masked_logits). torch.logsumexp is slower, and adds the maximum back before
    # the subtraction, which loses the precision of the value and the gradient for large logits.
    maximum, exp_sum = _compute_shifted_exp_sum(logits)
    set_maximum, set_exp_sum = _compute_shifted_exp_sum(masked_logits)
    return torch.where(target.labelled, (maximum - set_maximum) + (exp_sum / set_exp_sum).log(), 0)


def _compute_shifted_exp_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum over the classes, as a constant, and the sum of `exp(logits - maximum)`."""
    maximum = logits.detach().amax(dim=1)
    exponents = logits - maximum[:, None]
    with torch.no_grad():  # a clamped term's gradient is negligible, so it needs no mask
        exponents.clamp_min_(_MIN_EXPONENT)
    return maximum, exponents.exp_().sum(dim=1)
