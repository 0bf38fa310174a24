"""Samples random crops. They depend only on the seed and the data, so every loss and model gets the same crops."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.label_index import PixelPosition, get_label_index
from rslossbench.data.scenes import LabelledScene, LabelledSource

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SYMMETRY_COUNT = 8


@dataclass(frozen=True, eq=False)
class CropBatch:
    """The crops of one training step, before augmentation."""

    images: NDArray[np.float32]
    """[N, crop, crop, bands], with NaN for no data. Both arrays extend by the sampler's `context` at each edge."""
    codes: NDArray[np.uint8]
    """[N, output_size, output_size]: the label codes of the center of each crop, which the network predicts."""
    sources: NDArray[np.intp]
    """[N]: indices into the sampler's `sources`."""
    symmetries: NDArray[np.int64]
    """[N]: the index of the dihedral transform to apply, from 0 to 7."""


@dataclass(frozen=True, eq=False)
class CropPositions:
    """The positions of the crops of one step. `sources` and `symmetries` are as in `CropBatch`."""

    corners: list[PixelPosition]
    """The scene, and the top row and left column of the network's output window."""
    sources: NDArray[np.intp]
    symmetries: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class CropSampler:
    """Samples crops that each contain a random labelled pixel, at a uniformly sampled offset.

    Attributes:
        sources: The sources, which contribute crops in proportion to their weights.
        batch_size: The number of crops per step.
        crop: The height and width of an input crop.
        margin: The number of context pixels on each edge that the network's output excludes.
        seed: Together with the step, determines the crops.
        alternating: Whether all crops of a batch come from one source.
        applies_symmetries: Whether to sample a dihedral transform for each crop.
        context: The additional pixels to read at each edge of a crop, for resampling. They do not change its position.
        is_balanced: Whether each label set of a source is equally likely, instead of each labelled pixel.
    """

    sources: Sequence[LabelledSource]
    batch_size: int
    crop: int
    margin: int
    seed: int
    alternating: bool = False
    applies_symmetries: bool = True
    context: int = 0
    is_balanced: bool = False

    @property
    def output_size(self) -> int:
        """The height and width of the network's output."""
        return self.crop - 2 * self.margin

    def get_positions(self, step: int) -> CropPositions:
        """Return the crop positions for `step`. They depend only on `seed` and `step`, not on earlier calls."""
        rng = np.random.default_rng([self.seed, step])
        source_indices = self._get_source_indices(step)
        sample_pixels = self._sample_balanced_pixels if self.is_balanced else self._sample_uniform_pixels
        pixels = sample_pixels(source_indices, rng)
        offsets = rng.integers(self.output_size, size=(self.batch_size, 2)).tolist()
        symmetries = rng.integers(_SYMMETRY_COUNT if self.applies_symmetries else 1, size=self.batch_size)
        corners = [
            (scene, *self._clamp_corner(scene, row - row_offset, column - column_offset))
            for (scene, row, column), (row_offset, column_offset) in zip(pixels, offsets, strict=True)
        ]
        return CropPositions(corners, source_indices, symmetries)

    def sample_crops(self, step: int) -> CropBatch:
        """Read the crops for `step`. Beyond the edges of a scene, imagery is mirrored and pixels are unlabelled."""
        positions = self.get_positions(step)
        image_size, code_size = self.crop + 2 * self.context, self.output_size + 2 * self.context
        images, codes = [], np.zeros((self.batch_size, code_size, code_size), dtype=np.uint8)
        for index, (scene, output_top, output_left) in enumerate(positions.corners):
            top, left = output_top - self.context, output_left - self.context
            images.append(scene.imagery.read_window(top - self.margin, left - self.margin, image_size, image_size))
            window_codes = scene.codes[max(top, 0) : top + code_size, max(left, 0) : left + code_size]
            row, column = max(-top, 0), max(-left, 0)
            codes[index, row : row + window_codes.shape[0], column : column + window_codes.shape[1]] = window_codes
        return CropBatch(np.stack(images), codes, positions.sources, positions.symmetries)

    def _sample_uniform_pixels(self, source_indices: NDArray[np.intp], rng: np.random.Generator) -> list[PixelPosition]:
        ranks = rng.integers([self.sources[index].labelled_pixel_count for index in source_indices])
        pixels = []
        for index in np.unique(source_indices).tolist():  # source_indices is sorted, so this is the batch order
            pixels += self.sources[index].get_positions(ranks[source_indices == index])
        return pixels

    def _sample_balanced_pixels(
        self, source_indices: NDArray[np.intp], rng: np.random.Generator
    ) -> list[PixelPosition]:
        pixels: list[PixelPosition] = []
        for index, crop_count in Counter(source_indices.tolist()).items():
            label_index = get_label_index(self.sources[index])
            strata = rng.integers(len(label_index.pixel_counts), size=crop_count)
            ranks = rng.integers(label_index.pixel_counts[strata])
            pixels += map(label_index.find_pixel, strata.tolist(), ranks.tolist())
        return pixels

    def _get_source_indices(self, step: int) -> NDArray[np.intp]:
        if not self.alternating:
            return self._allocate_slots(self.batch_size, step)
        cycle, slot = divmod(step, len(self.sources))
        return np.full(self.batch_size, self._allocate_slots(len(self.sources), cycle)[slot])

    def _allocate_slots(self, slot_count: int, cycle: int) -> NDArray[np.intp]:
        """Return a sorted source index for each slot, by systematic sampling in proportion to the weights."""
        cumulative_weights = np.cumsum([source.weight for source in self.sources])
        # A low-discrepancy offset averages out the rounding errors over cycles.
        offset = (0.5 + cycle * _INVERSE_GOLDEN_RATIO) % 1
        quantiles = (np.arange(slot_count) + offset) / slot_count
        return np.searchsorted(cumulative_weights[:-1] / cumulative_weights[-1], quantiles, side="right")

    def _clamp_corner(self, scene: LabelledScene, top: int, left: int) -> tuple[int, int]:
        height, width = scene.codes.shape
        return max(0, min(int(top), height - self.output_size)), max(0, min(int(left), width - self.output_size))
