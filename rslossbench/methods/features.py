"""Precomputes a network's fixed features for the labelled pixels, so that a training step runs only its head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.scenes import Imagery, LabelledScene, LabelledSource, TrainingData

type FeatureFunction = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""Maps [h + 2 margin, w + 2 margin, bands] pixel values to [h, w, features]."""

_BLOCK_SIZE = 64
_MAX_BLOCKS_PER_SOURCE = 512
_MAX_PIXELS_PER_SOURCE = 2**17


def extract_features(data: TrainingData, compute_features: FeatureFunction, margin: int, seed: int) -> TrainingData:
    """Return `data` with the scenes of each source replaced by one [pixels, 1, features] scene.

    Args:
        data: The training and validation sources.
        compute_features: The fixed part of the network.
        margin: The pixels of context that `compute_features` needs at each edge.
        seed: Seeds the subsampling of a source that has too many labelled pixels.
    """

    def convert_sources(sources: Sequence[LabelledSource]) -> list[LabelledSource]:
        rng = np.random.default_rng(seed)
        return [
            replace(source, scenes=[_make_feature_scene(source, compute_features, margin, rng)]) for source in sources
        ]

    return replace(data, train=convert_sources(data.train), val=convert_sources(data.val))


def _find_labelled_blocks(source: LabelledSource) -> list[tuple[LabelledScene, int, int]]:
    """Return the scene, top and left of each square block that has a labelled pixel."""
    blocks = []
    for scene in source.scenes:
        for top in range(0, scene.codes.shape[0], _BLOCK_SIZE):
            rows = slice(top, top + _BLOCK_SIZE)
            if scene.labelled_count_by_row[rows].any():
                block_columns = np.unique(np.flatnonzero(scene.codes[rows].any(axis=0)) // _BLOCK_SIZE)
                blocks += [(scene, top, _BLOCK_SIZE * int(column)) for column in block_columns]
    return blocks


def _make_feature_scene(
    source: LabelledSource, compute_features: FeatureFunction, margin: int, rng: np.random.Generator
) -> LabelledScene:
    blocks = _find_labelled_blocks(source)
    block_indices = np.sort(rng.permutation(len(blocks))[:_MAX_BLOCKS_PER_SOURCE])
    pixel_fraction = _MAX_PIXELS_PER_SOURCE / (source.labelled_pixel_count * len(block_indices) / len(blocks))
    feature_chunks, code_chunks = [], []
    for scene, top, left in (blocks[index] for index in block_indices):
        block_codes = scene.codes[top : top + _BLOCK_SIZE, left : left + _BLOCK_SIZE]
        positions = np.argwhere(block_codes)
        if pixel_fraction < 1:
            positions = rng.choice(positions, max(1, round(pixel_fraction * len(positions))), replace=False)
        # Read only the bounding box of the selected pixels.
        origin = positions.min(axis=0)
        row, column = origin.tolist()
        height, width = (np.ptp(positions, axis=0) + 1 + 2 * margin).tolist()
        window = scene.imagery.read_window(top + row - margin, left + column - margin, height, width)
        feature_chunks.append(compute_features(window)[tuple((positions - origin).T)])
        code_chunks.append(block_codes[tuple(positions.T)])
    codes = np.concatenate(code_chunks)
    return LabelledScene(
        Imagery({"features": np.concatenate(feature_chunks)[:, None]}),
        codes[:, None],
        np.ones(len(codes), dtype=np.int32),
        np.bincount(codes, minlength=len(source.label_table.plain)),
    )
