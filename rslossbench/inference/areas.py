"""The area of each class in predicted maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rslossbench.data.io.pixel_areas import PixelAreas
from rslossbench.methods.base import PredictionChunk
from rslossbench.metrics import NO_PREDICTION


class ClassAreas:
    """Sums the pixels and the ground area of each of `classes`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._pixel_counts, self._areas_m2 = np.zeros(len(classes), np.int64), np.zeros(len(classes))

    def add_chunk(self, chunk: PredictionChunk, pixel_areas: PixelAreas) -> None:
        """Add the pixels of `chunk` that have a class. `pixel_areas` are those of its scene."""
        indices, class_count = chunk.classes.ravel(), len(self._classes)
        counts = np.bincount(indices, minlength=NO_PREDICTION)[:class_count]
        self._pixel_counts += counts
        if pixel_areas.constant_m2 is None:
            weights = pixel_areas.compute_rows(chunk.rows).ravel()
            self._areas_m2 += np.bincount(indices, weights, minlength=NO_PREDICTION)[:class_count]
        else:
            self._areas_m2 += counts * pixel_areas.constant_m2

    def get_records(self) -> list[dict[str, Any]]:
        """Return a JSON object for each class. If a map has no known pixel size, the shares are those of the pixels."""
        has_areas = not math.isnan(self._areas_m2.sum())
        sizes = self._areas_m2 if has_areas else self._pixel_counts
        return [
            {
                "class": name,
                "class_index": index,
                "pixels": int(self._pixel_counts[index]),
                "area_m2": float(self._areas_m2[index]) if has_areas else None,
                "share": float(sizes[index] / (sizes.sum() or 1)),
            }
            for index, name in enumerate(self._classes)
        ]
