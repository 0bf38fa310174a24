"""Gives the overlapping scenes of a dataset their recovered positions."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import get_or_compute, hash_source
from rslossbench.data.dataset_cache import get_or_compute_for_dataset
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.warp import GridPair
from rslossbench.data.loading import ProgressCallback
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.data.splits.overlap.features import CELL_SIZE
from rslossbench.data.splits.overlap.luminance import SearchImage, read_luminance
from rslossbench.data.splits.overlap.mosaics import find_mosaics
from rslossbench.data.splits.placement import Placement, transform_grid
from rslossbench.data.splits.spatial_index import get_content_key, get_reference_modality, group_indices

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jp2", ".j2k", ".webp")
_MAX_SEARCHED_PIXELS = 2**26  # of one image, which the search holds in memory with four bytes per pixel

type _Member = tuple[int, list[list[int]]]
"""The index of an image in a mosaic, and the 3x3 matrix from its pixel coordinates to the mosaic's."""


def locate_scenes(dataset: Dataset, on_progress: ProgressCallback) -> Dataset:
    """Set the `placement` of each scene whose pixels overlap those of another scene.

    Nothing is read unless a scene lacks a transform and is not from a built-in dataset. The result is cached on disk.

    Args:
        dataset: The dataset.
        on_progress: Called after each step of the search.

    Returns:
        The dataset, in which each source with such scenes is replaced by a copy that has the same `root`.
    """
    scenes = [scene for source in dataset.sources for scene in source.scenes]

    def compute_records() -> list[Any]:
        placements = _find_placements(scenes, dataset.modalities, on_progress)
        return [[index, *astuple(placements[scene])] for index, scene in enumerate(scenes) if scene in placements]

    placements = {
        scenes[index]: Placement(frame, Grid(height, width, tuple(transform), crs), mosaic)
        for index, frame, (height, width, transform, crs), mosaic in get_or_compute_for_dataset(
            "placements", dataset, compute_records
        )
    }
    if not placements:
        return dataset
    return replace(dataset, sources=[_apply_placements(source, placements) for source in dataset.sources])


def _find_placements(
    all_scenes: Sequence[Scene], modalities: Sequence[str], on_progress: ProgressCallback
) -> dict[Scene, Placement]:
    if not (modalities and any(map(_needs_search, all_scenes))):
        return {}
    scenes = list(filter(_is_searchable, all_scenes))
    content_keys: list[Hashable] = [get_content_key(scene, modalities) for scene in scenes]
    copies = [[scenes[index] for index in indices] for indices in group_indices(content_keys).values()]
    if len(copies) < 2:
        return {}
    placements: dict[Scene, Placement] = {}
    mosaics = _find_cached_mosaics([group[0] for group in copies], modalities, on_progress)
    for mosaic_index, members in enumerate(mosaics):
        grids = [copies[index][0].first_image.metadata.grid for index, _ in members]
        matrices = [np.array(matrix) for _, matrix in members]
        for (index, _), placement in zip(members, _create_placements(mosaic_index, grids, matrices), strict=True):
            placements |= dict.fromkeys(copies[index], placement)
    return placements


def _needs_search(scene: Scene) -> bool:
    return not scene.is_built_in and scene.first_image.metadata.grid.transform is None


def _is_searchable(scene: Scene) -> bool:
    shape = scene.first_image.metadata.grid.shape
    return min(shape) >= CELL_SIZE and math.prod(shape) <= _MAX_SEARCHED_PIXELS


def _find_cached_mosaics(
    scenes: Sequence[Scene], modalities: Sequence[str], on_progress: ProgressCallback
) -> list[list[_Member]]:
    images, identities = [], []
    for scene in scenes:
        modality, grid = get_reference_modality(scene, modalities), scene.first_image.metadata.grid
        reader = ImageReader(scene.rasters[modality], scene.get_reading(modality), GridPair(grid, grid))
        is_8_bit = reader.raster.metadata.dtype == "uint8"
        is_lossy = reader.raster.metadata.is_lossy or reader.raster.name.lower().endswith(_LOSSY_SUFFIXES)
        read_image = partial(read_luminance, reader)
        images.append(SearchImage(read_image, grid.shape, is_8_bit, is_lossy, _needs_search(scene)))
        identities.append([reader.identity, is_lossy, _needs_search(scene)])

    def compute_mosaics() -> list[list[_Member]]:
        mosaics = find_mosaics(images, on_progress)
        return [[(index, matrix.tolist()) for index, matrix in mosaic.items()] for mosaic in mosaics]

    return list(get_or_compute(["mosaics", hash_source("rslossbench.data"), identities], compute_mosaics))


def _create_placements(
    mosaic_index: int, grids: Sequence[Grid], matrices: Sequence[NDArray[np.int64]]
) -> list[Placement]:
    """Return the placement of each image of a mosaic. If one has a transform, the others are placed in its frame."""
    declared = [Placement.from_grid(grid) for grid in grids]
    anchor_index = max(range(len(grids)), key=lambda index: (grids[index].is_georeferenced, bool(declared[index])))
    anchor = declared[anchor_index] or Placement(f"mosaic {mosaic_index}", grids[anchor_index])
    to_anchor = np.linalg.inv(matrices[anchor_index]).round()
    return [
        replace(placement, mosaic=mosaic_index)
        if placement and placement.frame == anchor.frame
        else Placement(anchor.frame, transform_grid(anchor.grid, to_anchor @ matrix, grid.shape), mosaic_index)
        for placement, grid, matrix in zip(declared, grids, matrices, strict=True)
    ]


def _apply_placements(source: Source, placements: dict[Scene, Placement]) -> Source:
    if not any(scene in placements for scene in source.scenes):
        return source
    scenes = [scene.copy_with(placement=placements[scene]) if scene in placements else scene for scene in source.scenes]
    return replace(source, scenes=scenes, origin=source.root)
