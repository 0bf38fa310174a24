"""Samples tiles of a split so that every label occurs, with weights that estimate the pixel counts of the split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.label_index import PixelPosition, get_label_index
from rslossbench.data.scenes import LabelledSource


@dataclass(frozen=True, eq=False)
class TileSample:
    """Disjoint square tiles of one source.

    Attributes:
        corners: The scene, top row and left column of each of N tiles.
        codes: The [N, size, size] label codes. Pixels beyond a scene's edges are unlabelled.
        weights: [N]. The inverse of each tile's probability of being in the sample (Horvitz-Thompson weights).
    """

    corners: list[PixelPosition]
    codes: NDArray[np.uint8]
    weights: NDArray[np.float64]


def sample_tiles(sources: Sequence[LabelledSource], size: int, tile_count: int, seed: int = 0) -> list[TileSample]:
    """Draw equally many pixels of each label set of each source, and return the tiles of a grid that contain them.

    Args:
        sources: The sources of a split. Their sampling weights are ignored, as in scoring.
        size: The side of a tile.
        tile_count: The number of draws, which is rounded up to a multiple of the number of label sets. Draws in the
            same tile yield it once.
        seed: Seeds the draws.

    Returns:
        One sample for each source.
    """
    rng = np.random.default_rng(seed)
    stratum_count = sum(len(get_label_index(source).pixel_counts) for source in sources)
    return [_sample_source(source, size, math.ceil(tile_count / stratum_count), rng) for source in sources]


def _sample_source(source: LabelledSource, size: int, draws_per_stratum: int, rng: np.random.Generator) -> TileSample:
    label_index = get_label_index(source)
    draw_counts = np.minimum(label_index.pixel_counts, draws_per_stratum)
    pixels = (
        label_index.find_pixel(stratum, rank)
        for stratum, draw_count in enumerate(draw_counts)
        for rank in rng.choice(label_index.pixel_counts[stratum], draw_count, replace=False)
    )
    corners = list(dict.fromkeys((scene, row - row % size, column - column % size) for scene, row, column in pixels))
    codes = np.zeros((len(corners), size, size), dtype=np.uint8)
    for tile, (scene, top, left) in zip(codes, corners, strict=True):
        window = scene.codes[top : top + size, left : left + size]
        tile[: window.shape[0], : window.shape[1]] = window
    code_counts = np.stack([np.bincount(tile.ravel(), minlength=len(source.label_table.plain)) for tile in codes])
    miss_probabilities = np.ones(len(corners))
    for tile_counts, pixel_count, draw_count in zip(
        label_index.code_masks @ code_counts.T, label_index.pixel_counts, draw_counts, strict=True
    ):
        # The hypergeometric probability that no draw from this stratum is in the tile.
        unique_counts, inverse = np.unique(tile_counts, return_inverse=True)
        factors = 1 - unique_counts[:, None] / (pixel_count - np.arange(draw_count))
        miss_probabilities *= factors.clip(min=0).prod(axis=1)[inverse]
    return TileSample(corners, codes, 1 / (1 - miss_probabilities))
