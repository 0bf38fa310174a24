"""Samples the training pixels of a per-pixel classifier, and assigns them to cross-validation folds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from rslossbench.data.scenes import LabelledScene, TrainingData
from rslossbench.limits import MAX_IMAGE_SIZE

type PixelPosition = tuple[LabelledScene, int, int]

FOLD_COUNT = 4
_OVERSAMPLING_FACTOR = 16
_CODES_PER_SOURCE = 256
_ADJACENCY_RADIUS = 1.5  # includes the diagonal neighbors
_MAX_ADJACENCY_RADIUS = 8.0


@dataclass(frozen=True, eq=False)
class PixelSample:
    """A sample of n labelled training pixels.

    Attributes:
        positions: The scene, row and column of each pixel.
        members: [n, C], the label set of each pixel.
        folds: [n], the cross-validation fold of each pixel.
    """

    positions: list[PixelPosition]
    members: NDArray[np.bool_]
    folds: NDArray[np.intp]

    @classmethod
    def from_training_data(cls, data: TrainingData, max_pixels: int, rng: Generator) -> Self:
        """Sample up to `max_pixels` pixels, each label in proportion to the square root of its pixel count."""
        candidates: list[PixelPosition] = []
        members, labels, weights = [], [], []
        max_candidates = _OVERSAMPLING_FACTOR * max_pixels // len(data.train) + 1
        for source_index, source in enumerate(data.train):
            pixel_count = source.labelled_pixel_count
            ranks = np.sort(rng.choice(pixel_count, min(pixel_count, max_candidates), replace=False))
            source_positions = source.get_positions(ranks)
            codes = np.array([scene.codes[row, column] for scene, row, column in source_positions], dtype=np.intp)
            balancing_weights = np.bincount(codes)[codes] ** -0.5
            candidates += source_positions
            members.append(source.label_table.members[codes])
            labels.append(_CODES_PER_SOURCE * source_index + codes)
            weights.append(source.weight * balancing_weights / balancing_weights.sum())

        probabilities = np.concatenate(weights)
        probabilities /= probabilities.sum()
        sample_size = min(max_pixels, len(candidates))
        indices = np.sort(rng.choice(len(candidates), sample_size, replace=False, p=probabilities))
        positions = [candidates[index] for index in indices]

        # The radius grows with the spacing of the sample, so that the pixels of one region stay connected.
        subsampling_ratio = sum(source.labelled_pixel_count for source in data.train) / sample_size
        radius = min(_ADJACENCY_RADIUS * subsampling_ratio**0.5, _MAX_ADJACENCY_RADIUS)
        folds = _assign_folds(positions, np.concatenate(labels)[indices], radius, rng)
        return cls(positions, np.concatenate(members)[indices], folds)


def _assign_folds(
    positions: list[PixelPosition], labels: NDArray[np.intp], radius: float, rng: Generator
) -> NDArray[np.intp]:
    """Assign each connected region of a label to one fold. A label with a single region is split by rows instead."""
    scenes = dict.fromkeys(scene for scene, _, _ in positions)
    scene_offsets = {scene: index * MAX_IMAGE_SIZE for index, scene in enumerate(scenes)}
    points = np.array([(scene_offsets[scene], row, column) for scene, row, column in positions])
    folds, fold_sizes = np.zeros(len(labels), dtype=np.intp), np.zeros(FOLD_COUNT)
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        pairs = KDTree(points[indices]).query_pairs(radius, output_type="ndarray")
        adjacency = coo_array((np.ones(len(pairs)), pairs.T), (len(indices), len(indices)))
        region_count, regions = connected_components(adjacency, directed=False)
        if region_count == 1:
            region_count, regions = FOLD_COUNT, np.arange(len(indices)) * FOLD_COUNT // len(indices)
        folds_by_size = np.argsort(fold_sizes, kind="stable")
        folds[indices] = folds_by_size[rng.permutation(region_count) % FOLD_COUNT][regions]
        fold_sizes += np.bincount(folds[indices], minlength=FOLD_COUNT)
    return folds
