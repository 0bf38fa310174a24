"""Finds the training pixels in and around a scored image."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.warp import warp_codes
from rslossbench.data.normalization import DecodedScenes
from rslossbench.data.scenes import Array
from rslossbench.data.splits.placement import transform_grid
from rslossbench.data.splits.spatial_index import compute_footprint
from rslossbench.labels.table import UNLABELLED


@dataclass(frozen=True, eq=False)
class _TrainingScene:
    imagery_key: str
    grid: Grid
    codes: Array


class _Frame:
    """An R-tree of the training scenes of one coordinate frame."""

    def __init__(self, scenes: list[_TrainingScene]) -> None:
        import shapely

        self._scenes = scenes
        self._tree: Any = shapely.STRtree([compute_footprint(scene.grid) for scene in scenes])

    def find_scenes(self, grid: Grid) -> list[_TrainingScene]:
        return [self._scenes[index] for index in self._tree.query(compute_footprint(grid))]


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """The training pixels whose position relative to one image is known.

    Attributes:
        own_codes: The [H, W] label codes of each training source that labels the image itself.
        grid: The image's decoded grid, in the coordinates of `frame` if there is one.
        is_complete: Whether the relative position of every training image is known.
        imagery_key: Identifies the image.
        frame: The training scenes in the image's coordinate frame, or None if there are none.
    """

    own_codes: list[Array]
    grid: Grid
    is_complete: bool = True
    imagery_key: str = ""
    frame: _Frame | None = None

    def has_training_pixels(self, max_distance: int) -> bool:
        """Return whether a training image is within `max_distance` pixels of the image."""
        return bool(self.own_codes or self._find_neighbors(self._pad_grid(0, self.grid.height, max_distance)))

    def read_mask(self, top: int, bottom: int, margin: int) -> tuple[NDArray[np.bool_], tuple[slice, slice]]:
        """Return a mask of the training pixels within `margin` of the image's rows, and the window of those rows."""
        height, width = self.grid.shape
        bottom = min(bottom, height)
        own_rows = slice(max(0, top - margin), min(height, bottom + margin))
        padded_grid = self._pad_grid(top, bottom, margin)
        neighbors = self._find_neighbors(padded_grid)
        mask_top, left = (top - margin, margin) if neighbors else (own_rows.start, 0)
        mask = np.zeros(padded_grid.shape if neighbors else (own_rows.stop - own_rows.start, width), dtype=np.bool_)
        columns = slice(left, left + width)
        for codes in self.own_codes:
            mask[own_rows.start - mask_top : own_rows.stop - mask_top, columns] |= codes[own_rows] != UNLABELLED
        for scene in neighbors:
            mask |= _warp_labelled_mask(scene, padded_grid)
        return mask, (slice(top - mask_top, bottom - mask_top), columns)

    def _pad_grid(self, top: int, bottom: int, margin: int) -> Grid:
        to_pixels = np.array([(1, 0, -margin), (0, 1, top - margin), (0, 0, 1)])
        return transform_grid(self.grid, to_pixels, (bottom - top + 2 * margin, self.grid.width + 2 * margin))

    def _find_neighbors(self, grid: Grid) -> list[_TrainingScene]:
        scenes = self.frame.find_scenes(grid) if self.frame else []
        return [scene for scene in scenes if scene.imagery_key != self.imagery_key]


def _warp_labelled_mask(scene: _TrainingScene, grid: Grid) -> NDArray[np.bool_]:
    return np.asarray(warp_codes(lambda *window: scene.codes[window], scene.grid, grid, slice(None)) != UNLABELLED)


class TrainingIndex:
    """Indexes the labelled training scenes by image and by position."""

    def __init__(self, scenes: DecodedScenes) -> None:
        self._codes_by_image: dict[str, list[Array]] = defaultdict(list)
        scenes_by_frame = defaultdict(list)
        for decoder, scene in scenes.items():
            if scene.labelled_count_by_row.any():
                self._codes_by_image[decoder.imagery_key].append(scene.codes)
                if placement := decoder.scene.known_placement:
                    grid = placement.grid.resize(*decoder.grid_pair.grid.shape)
                    scenes_by_frame[placement.frame].append(_TrainingScene(decoder.imagery_key, grid, scene.codes))
        self._frames = {name: _Frame(frame_scenes) for name, frame_scenes in scenes_by_frame.items()}
        self._image_counts = {
            name: len({scene.imagery_key for scene in frame_scenes}) for name, frame_scenes in scenes_by_frame.items()
        }

    def find_neighborhood(self, decoder: SceneDecoder) -> Neighborhood:
        """Return the training pixels around the image of `decoder`."""
        key, placement = decoder.imagery_key, decoder.scene.known_placement
        own_codes = self._codes_by_image.get(key, [])
        if placement is None or placement.frame not in self._frames:
            return Neighborhood(own_codes, decoder.grid_pair.grid, len(self._codes_by_image) == bool(own_codes))
        is_complete = self._image_counts[placement.frame] == len(self._codes_by_image)
        grid = placement.grid.resize(*decoder.grid_pair.grid.shape)
        return Neighborhood(own_codes, grid, is_complete, key, self._frames[placement.frame])
