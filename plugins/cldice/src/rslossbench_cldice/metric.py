"""The clDice metric."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from skimage.morphology import skeletonize

from rslossbench import Truth
from rslossbench_cldice.options import get_class_index


class ClDice:
    """The harmonic mean of the topology precision and the topology recall of one class.

    Precision is the fraction of the predicted skeleton that lies in the true mask, and recall is the fraction of the
    true skeleton that lies in the predicted mask. Pixels are counted over all images, at the known positives and
    negatives of the class.

    Args:
        class_names: The dataset's classes, which rslossbench injects.
        of: The name of the class.
    """

    def __init__(self, class_names: Sequence[str], of: str = "road") -> None:
        self._class_index = get_class_index(of, class_names, "metric")
        self._predicted_length = 0
        self._correct_length = 0
        self._true_length = 0
        self._recalled_length = 0

    def add(self, prediction: NDArray[np.uint8], truth: Truth) -> None:
        """Accumulate the skeleton lengths of one image, whose `prediction` has class indices of shape `[H, W]`."""
        predicted_mask = prediction == self._class_index
        true_mask = truth.positive(self._class_index)
        valid_mask = true_mask | truth.negative(self._class_index)
        predicted_skeleton = skeletonize(predicted_mask) & valid_mask
        true_skeleton = skeletonize(true_mask)
        self._predicted_length += int(predicted_skeleton.sum())
        self._correct_length += int((predicted_skeleton & true_mask).sum())
        self._true_length += int(true_skeleton.sum())
        self._recalled_length += int((true_skeleton & predicted_mask).sum())

    def value(self) -> float | None:
        """Return the score from 0 to 1, or None if no image contains the class."""
        if not self._true_length:
            return None
        if not (self._correct_length and self._recalled_length):
            return 0.0
        precision = self._correct_length / self._predicted_length
        recall = self._recalled_length / self._true_length
        return 2 * precision * recall / (precision + recall)
