"""The `nearest-label` model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.scenes import Imagery, TrainingData
from rslossbench.errors import UserError


class NearestLabel:
    """Assigns each pixel the class of the nearest training pixel in the same scene, without using the imagery.

    This model is a control: its score measures how much the split leaks through position alone.
    """

    reach = math.inf

    def fit(self, data: TrainingData, seed: int) -> None:
        """Compute the class map of the training scene."""
        from scipy.ndimage import distance_transform_edt

        source_labels = [
            source.label_table.plain.astype(np.int16)[scene.codes[:]]
            for source in data.train
            for scene in source.scenes
        ]
        labels = np.maximum.reduce(source_labels)  # negative where no source has an exact label
        rows, columns = distance_transform_edt(labels < 0, return_distances=False, return_indices=True)
        self._class_map = labels[rows, columns].astype(np.uint8)

    def predict(self, imagery: Imagery) -> NDArray[np.uint8]:
        """Return the rows of the class map that `imagery` covers."""
        prediction: NDArray[np.uint8] = self._class_map[imagery.top : imagery.top + imagery.shape[0]]
        if prediction.shape != imagery.shape:
            height, width = self._class_map.shape
            raise UserError(
                f"nearest-label can predict only the scene that it was trained on ({height}×{width} pixels), "
                "and this image has another size."
            )
        return prediction

    def state(self) -> dict[str, NDArray[Any]]:
        """Return the class map."""
        return {"classes": self._class_map}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the class map that `state()` returned."""
        self._class_map = state["classes"]
