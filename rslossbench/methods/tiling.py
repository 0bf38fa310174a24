"""Predicts entire scenes from overlapping tiles, which are blended to avoid seams."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import batched, product, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rslossbench.data.scenes import Imagery
from rslossbench.methods.base import PredictionInput
from rslossbench.training.device_cache import DeviceSceneCache

type TileClassifier = Callable[[Tensor], Tensor]
"""Maps [N, H, W, bands] pixel values to [N, C, rows, columns] probabilities."""


class _TilePosition(NamedTuple):
    scene_index: int
    top: int
    left: int


def get_balanced_tile_size(length: int, max_size: int, overlap: int = 0) -> int:
    """Return the smallest tile size that covers `length` with as few tiles as `max_size` does."""
    tile_count = max(1, math.ceil((length - overlap) / (max_size - overlap)))
    return math.ceil((length + (tile_count - 1) * overlap) / tile_count)


@dataclass(frozen=True)
class Tiling:
    """A sliding window over scenes.

    Attributes:
        tile_shape: The rows and columns that one tile predicts.
        margin: The additional input pixels that a tile needs at each edge.
        overlap: The output pixels that adjacent tiles share. 0 if a pixel's scores do not depend on the tile.
        batch_size: The tiles per forward pass.
        num_classes: The number of score channels.
        device: The device on which scores are blended.
        pads_batches: Whether to fill the last batch with repeated tiles, since cuDNN plans for each new batch size.
        tta: Whether to average the eight flips and rotations of each tile. The tiles then lie symmetrically about the
            center of the scene, so that the prediction of a flipped scene is the flipped prediction.
    """

    tile_shape: tuple[int, int]
    margin: int
    overlap: int
    batch_size: int
    num_classes: int
    device: torch.device
    pads_batches: bool = False
    tta: bool = False

    def read_tile(self, imagery: Imagery, top: int, left: int) -> NDArray[np.float32]:
        """Return the [H, W, bands] input, with margins, of the tile whose output starts at `top` and `left`."""
        height, width = (size + 2 * self.margin for size in self.tile_shape)
        return imagery.read_window(top - self.margin, left - self.margin, height, width)

    def count_input_pixels(self, shape: tuple[int, int]) -> int:
        """Return the total input size of the tiles that cover a scene of `shape`."""
        tops, lefts = self._get_offsets(shape)
        return len(tops) * len(lefts) * math.prod(size + 2 * self.margin for size in self.tile_shape)

    def blend_tiles(
        self,
        scenes: Sequence[PredictionInput],
        classify: TileClassifier,
        scene_cache: DeviceSceneCache | None = None,
    ) -> Iterator[tuple[Imagery, int, Tensor]]:
        """Classify and blend the tiles of `scenes`. Memory use depends on their width, not on their height.

        Args:
            scenes: Scenes of equal shape. A tile is skipped if its scene's filter excludes all its pixels.
            classify: Predicts a batch of tiles, which may span several scenes.
            scene_cache: The pixels of `scenes` on the device. Without it, tiles are read on the host.

        Yields:
            The imagery, the top row and the [C, rows, W] scores of consecutive blocks of each scene. The scores of a
            pixel that needs a prediction are proportional to its blended probabilities.
        """
        height, width = scenes[0][0].shape
        tile_height, tile_width = self.tile_shape
        tops, lefts = self._get_offsets((height, width))
        positions = (
            _TilePosition(scene_index, top, left)
            for (scene_index, (_, needs_prediction)), top, left in product(enumerate(scenes), tops, lefts)
            if needs_prediction(slice(max(top, 0), top + tile_height), slice(max(left, 0), left + tile_width))
        )
        scores_width, columns = lefts[-1] + tile_width - lefts[0], slice(-lefts[0], width - lefts[0])
        tiles = self._iter_weighted_tiles(scenes, classify, positions, scene_cache)
        next_tile = next(tiles, None)
        for scene_index, (imagery, _) in enumerate(scenes):
            overlap_scores: Tensor | None = None
            for top, next_top in zip(tops, [*tops[1:], height], strict=True):
                scores = torch.zeros(self.num_classes, tile_height, scores_width, device=self.device)
                while next_tile is not None:
                    position, tile_scores = next_tile
                    if (position.scene_index, position.top) != (scene_index, top):
                        break
                    scores.narrow(2, position.left - lefts[0], tile_width).add_(tile_scores)
                    next_tile = next(tiles, None)
                if overlap_scores is not None:
                    scores[:, : overlap_scores.shape[1]] += overlap_scores
                overlap_scores = scores[:, next_top - top :]
                if next_top > 0:
                    yield imagery, max(top, 0), scores[:, max(-top, 0) : next_top - top, columns]

    def _iter_weighted_tiles(
        self,
        scenes: Sequence[PredictionInput],
        classify: TileClassifier,
        positions: Iterator[_TilePosition],
        scene_cache: DeviceSceneCache | None,
    ) -> Iterator[tuple[_TilePosition, Tensor]]:
        for batch in batched(positions, self.batch_size):
            padded_batch = batch + batch[-1:] * (self.batch_size - len(batch)) if self.pads_batches else batch
            if scene_cache:
                pixels = scene_cache.read_windows(padded_batch, *self.tile_shape, self.margin)
            else:
                windows = [self.read_tile(scenes[index][0], top, left) for index, top, left in padded_batch]
                pixels = torch.from_numpy(np.stack(windows))
            probabilities = _average_flips(classify, pixels) if self.tta else classify(pixels)
            yield from zip(batch, probabilities * self._blend_weights, strict=False)

    @cached_property
    def _blend_weights(self) -> Tensor:
        """[rows, columns] weights that decrease toward a tile's edges, where the network lacks context."""
        ramps = [torch.arange(1, size + 1, device=self.device).div(self.overlap + 1) for size in self.tile_shape]
        return torch.outer(*(torch.minimum(ramp, ramp.flip(0)).clamp(max=1) for ramp in ramps))

    def _get_offsets(self, shape: tuple[int, int]) -> list[list[int]]:
        """Return the top rows of the tiles, and their left columns."""
        offsets = []
        for length, size in zip(shape, self.tile_shape, strict=True):
            stride, last_offset = size - self.overlap, max(0, length - size)
            if self.tta:
                offsets.append(_get_symmetric_offsets(length - size, stride))
            else:
                offsets.append([*range(0, last_offset, stride), last_offset])
        return offsets


def _get_symmetric_offsets(last_offset: int, max_stride: int) -> list[int]:
    """Return offsets that a flip maps to each other. A tile that is larger than the scene is centered on it."""
    if last_offset <= 0:
        return sorted({last_offset // 2, last_offset - last_offset // 2})
    stride_count = math.ceil(last_offset / max_stride)
    if last_offset % 2 and stride_count % 2 == 0:
        stride_count += 1  # no tile can lie exactly in the middle
    # Rounding toward the middle keeps every stride within `max_stride`.
    first_half = [math.ceil(index * last_offset / stride_count) for index in range(stride_count // 2 + 1)]
    return sorted({*first_half, *(last_offset - offset for offset in first_half)})


def _average_flips(classify: TileClassifier, pixels: Tensor) -> Tensor:
    """Return the mean probabilities of the eight flips and rotations of `pixels`, in the original orientation."""

    def classify_flipped(is_transposed: bool, axes: tuple[int, ...]) -> Tensor:
        flipped = pixels.flip(axes)
        probabilities = classify((flipped.transpose(1, 2) if is_transposed else flipped).contiguous())
        return (probabilities.transpose(2, 3) if is_transposed else probabilities).flip([axis + 1 for axis in axes])

    variants = list(product((False, True), ((), (1,), (2,), (1, 2))))
    return reduce(torch.add, starmap(classify_flipped, variants)) / len(variants)
