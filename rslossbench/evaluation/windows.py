"""Samples square windows that are spread evenly over the labelled pixels of a source."""

import numpy as np

from rslossbench.data.scenes import LabelledScene, LabelledSource
from rslossbench.visualization.rendering import Window

WINDOW_SIZE = 256
_SAMPLE_SIZE = 256


def sample_windows(source: LabelledSource) -> list[tuple[LabelledScene, Window]]:
    """Return the distinct grid cells that contain a stratified sample of the labelled pixels.

    The sample depends only on the labels. A cell at an edge of its scene is shifted inward.
    """
    quantiles = (np.arange(_SAMPLE_SIZE) + np.random.default_rng(0).random(_SAMPLE_SIZE)) / _SAMPLE_SIZE
    positions = source.get_positions((quantiles * source.labelled_pixel_count).astype(np.int64))
    cells = dict.fromkeys((scene, row // WINDOW_SIZE, column // WINDOW_SIZE) for scene, row, column in positions)
    return [
        (scene, (_get_cell_slice(row, scene.imagery.shape[0]), _get_cell_slice(column, scene.imagery.shape[1])))
        for scene, row, column in cells
    ]


def _get_cell_slice(index: int, length: int) -> slice:
    start = max(0, min(index * WINDOW_SIZE, length - WINDOW_SIZE))
    return slice(start, start + WINDOW_SIZE)
