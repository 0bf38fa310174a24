"""Detects non-finite network outputs."""

import torch
from torch import Tensor

from rslossbench.errors import UserError


class DivergenceError(UserError):
    """The loss or the network's output is not finite."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Training diverged: {reason}. Try a lower --lr.")


def find_best_classes(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the uint8 index of the highest score along `dim`, and whether any score is NaN."""
    max_scores, classes = scores.max(dim)  # several times faster than argmax on a CPU
    return classes.to(torch.uint8), max_scores.isnan().any()


def check_output(has_nan: Tensor) -> None:
    """Raise `DivergenceError` if the flag from `find_best_classes` is set."""
    if has_nan:
        raise DivergenceError("the network's output is not finite")
