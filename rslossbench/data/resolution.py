"""Rejects a dataset whose images have very different pixel sizes and that does not set `resolution_m`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rslossbench.data.io.grid import Grid
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.errors import UserError

_MAX_PIXEL_SIZE_RATIO = 2.1  # a factor of 2, as between 10 m and 20 m, plus the scale error of a projection
_MIN_OVERVIEW_RATIO = 1.5
_MIN_COVERED_FRACTION = 0.5
_ZOOM_STEP_TOLERANCE = 0.01


class _SizedScene(NamedTuple):
    pixel_size_m: float
    source: Source
    scene: Scene

    @property
    def grid(self) -> Grid:
        return self.scene.first_image.metadata.grid

    def __str__(self) -> str:
        return f"{self.scene.first_image.name} in the source {self.source.name!r} has {self.pixel_size_m:.3g} m pixels"


def validate_pixel_sizes(dataset: Dataset) -> None:
    """Compare the pixel sizes of all images, except those that are coarser copies of finer images of their source.

    Raises:
        UserError: If the sizes differ by more than a factor of 2, and the dataset neither sets `resolution_m` nor
            `keeps_native_resolution`.
    """
    if dataset.resolution_m or dataset.keeps_native_resolution:
        return
    scenes = []
    for source in dict.fromkeys(source.root for source in dataset.sources):
        scenes += _exclude_coarser_copies(
            [_SizedScene(size, source, scene) for scene in source.scenes if (size := _get_pixel_size_m(scene))]
        )
    scenes.sort(key=lambda scene: scene.pixel_size_m)
    if scenes and scenes[-1].pixel_size_m > _MAX_PIXEL_SIZE_RATIO * scenes[0].pixel_size_m:
        raise UserError(
            f"{scenes[0]}, but {scenes[-1]}. Set resolution_m at the top of the dataset file to resample all images to "
            f'one size, such as resolution_m = {scenes[-1].pixel_size_m:.3g}, or set resolution_m = "native" to keep '
            "the different sizes."
        )


def _get_pixel_size_m(scene: Scene) -> float | None:
    """Return the side of a square with the area of a pixel, which is not square in a geographic CRS."""
    sizes = scene.first_image.metadata.grid.pixel_size_m
    return math.sqrt(math.prod(sizes)) if sizes else scene.pixel_size_m


def _exclude_coarser_copies(scenes: Sequence[_SizedScene]) -> list[_SizedScene]:
    """Return the scenes of one source without the overviews and lower zoom levels of its finest scenes."""
    sizes = [scene.pixel_size_m for scene in scenes]
    if not scenes or max(sizes) <= _MIN_OVERVIEW_RATIO * min(sizes):
        return list(scenes)
    georeferenced_scenes = [scene for scene in scenes if scene.grid.is_georeferenced]
    if not georeferenced_scenes:
        return list(scenes)
    import shapely

    crs = georeferenced_scenes[0].grid.crs
    boundaries = np.array([scene.grid.to_map(scene.grid.get_boundary_points(), crs) for scene in georeferenced_scenes])
    # A footprint outside the domain of `crs` becomes a point, which covers nothing.
    boundaries[~np.isfinite(boundaries).all(axis=(1, 2))] = 0
    footprints = shapely.make_valid(shapely.polygons(boundaries))
    georeferenced_sizes = np.array([scene.pixel_size_m for scene in georeferenced_scenes])
    tree, copies = shapely.STRtree(footprints), set()
    for scene, footprint in zip(georeferenced_scenes, footprints, strict=True):
        indices = tree.query(footprint)
        indices = indices[_MIN_OVERVIEW_RATIO * georeferenced_sizes[indices] < scene.pixel_size_m]
        areas = shapely.area(shapely.intersection(footprints[indices], footprint))
        # A tile at a low zoom level extends far beyond the ground that the pyramid was made from.
        contained_indices = indices[areas > _MIN_COVERED_FRACTION * shapely.area(footprints[indices])]
        if any(_is_lower_zoom_level(scene.grid, georeferenced_scenes[index].grid) for index in contained_indices) or (
            areas.sum() > _MIN_COVERED_FRACTION * footprint.area
        ):
            copies.add(scene.scene)
    return [scene for scene in scenes if scene.scene not in copies]


def _is_lower_zoom_level(coarse_grid: Grid, fine_grid: Grid) -> bool:
    """Return whether the grids have the same CRS and their pixel sizes differ by a power of 2."""
    area_ratio = abs(np.linalg.det(coarse_grid.matrix) / np.linalg.det(fine_grid.matrix))
    zoom_steps = math.log2(area_ratio) / 2
    return coarse_grid.crs == fine_grid.crs and abs(zoom_steps - round(zoom_steps)) < _ZOOM_STEP_TOLERANCE
