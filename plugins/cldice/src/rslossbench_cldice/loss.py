"""The soft clDice loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench import LabelSetLoss, LabelSets, Unsuitable, UserError
from rslossbench_cldice.options import get_class_index


class SoftClDice(LabelSetLoss):
    """One minus the soft clDice of one class, over the samples whose source annotates that class.

    It constrains only the skeleton of that class, so add it to another loss: `--loss marginal+0.5*cldice`.

    Args:
        of: The name or index of the class.
        iterations: The number of erosions. Use at least half the width of the widest road, in pixels.
        class_names: The dataset's classes, which rslossbench injects. In a custom training loop, pass them or use an
            index for `of`.
    """

    # compute never reads a tensor on the host or changes an attribute, so a CUDA graph can replay it.
    capturable = True

    def __init__(self, of: int | str = "road", iterations: int = 10, class_names: Sequence[str] = ()) -> None:
        super().__init__()
        if iterations < 1:
            raise UserError(f"The cldice option iterations must be 1 or more, not {iterations}.")
        self.class_index = of if isinstance(of, int) else get_class_index(of, class_names, "loss")
        self.iterations = iterations

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the loss of the entire batch, from the class's known positives and negatives."""
        index = self.class_index
        if not 0 <= index < target.num_classes:
            raise Unsuitable(f"The cldice option of must be from 0 to {target.num_classes - 1}, not {index}.")
        is_positive = target.labels == index
        is_negative = target.labelled & ~target.mask[:, index]
        valid_mask = (is_positive | is_negative) & target.annotated[:, index, None, None]

        predicted_mask = logits.softmax(dim=1)[:, index] * valid_mask
        true_mask = is_positive.to(logits.dtype)
        predicted_skeleton = compute_soft_skeleton(predicted_mask, self.iterations)
        true_skeleton = compute_soft_skeleton(true_mask, self.iterations)
        # Adding 1 makes the loss 0 for a batch without valid pixels.
        precision = ((predicted_skeleton * true_mask).sum() + 1) / (predicted_skeleton.sum() + 1)
        recall = ((true_skeleton * predicted_mask).sum() + 1) / (true_skeleton.sum() + 1)
        return 1 - 2 * precision * recall / (precision + recall)


def compute_soft_skeleton(masks: Tensor, iterations: int) -> Tensor:
    """Compute a differentiable morphological skeleton: the union of what an opening removes after each erosion.

    Args:
        masks: Probabilities of shape `[N, H, W]`.
        iterations: The number of erosions.

    Returns:
        Values from 0 to 1, of shape `[N, H, W]`.
    """
    skeleton = torch.zeros_like(masks)
    for _ in range(iterations + 1):
        eroded = _erode_masks(masks)
        residual = (masks - _dilate_masks(eroded)).relu()
        skeleton = skeleton + residual * (1 - skeleton)
        masks = eroded
    return skeleton


def _erode_masks(masks: Tensor) -> Tensor:
    """Return the minimum over a 3×3 cross, as in the paper."""
    padded = F.pad(masks, (1, 1, 1, 1), mode="replicate")
    vertical = torch.minimum(padded[:, :-2, 1:-1], padded[:, 2:, 1:-1])
    horizontal = torch.minimum(padded[:, 1:-1, :-2], padded[:, 1:-1, 2:])
    return torch.minimum(torch.minimum(vertical, horizontal), masks)


def _dilate_masks(masks: Tensor) -> Tensor:
    """Return the maximum over a 3×3 square, as in the paper."""
    padded = F.pad(masks, (1, 1, 1, 1), mode="replicate")
    vertical = torch.maximum(torch.maximum(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
    return torch.maximum(torch.maximum(vertical[..., :-2], vertical[..., 1:-1]), vertical[..., 2:])
