"""Finds the scenes that cover the same ground."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.text import fold_name
from rslossbench.data.io.grid import LONGITUDE_LATITUDE, Grid, reproject
from rslossbench.data.spec import Scene
from rslossbench.data.splits.placement import Placement

# Rounding makes adjacent tiles overlap slightly. An overlap below this inset contains no pixel center.
_FOOTPRINT_INSET_PIXELS = 0.25


class SpatialIndex:
    """Finds the scenes that cover the same spatial extent, by content, by name or by position.

    Scenes are identified by their index in `scenes`. The result of each query includes the queried scene.
    """

    def __init__(self, scenes: Sequence[Scene], modalities: Sequence[str]) -> None:
        self._grids = [scene.first_image.metadata.grid for scene in scenes]
        self._placements = [scene.known_placement for scene in scenes]
        self._content_keys = [get_content_key(scene, modalities) for scene in scenes]
        self._name_keys = list(map(get_name_key, scenes))
        self._indices_by_placement = group_indices(self._placements)
        self._indices_by_content = group_indices(self._content_keys)
        self._indices_by_name = group_indices(self._name_keys)

    def find_copies(self, index: int) -> list[int]:
        """Return the scenes whose image has the same content."""
        return self._indices_by_content[self._content_keys[index]]

    def find_same_name_scenes(self, index: int) -> list[int]:
        """Return the possible re-encoded copies: scenes with the same name and shape, unless all are georeferenced."""
        indices = self._indices_by_name[self._name_keys[index]]
        return [index] if all(self._grids[other_index].is_georeferenced for other_index in indices) else indices

    def find_intersecting_scenes(self, index: int) -> list[int]:
        """Return the scenes whose footprints intersect this scene's, according to their placements."""
        placement_groups = self._intersecting_indices.get(self._placements[index], [[index]])
        return [other_index for indices in placement_groups for other_index in indices]

    def find_spatial_groups(self) -> list[list[int]]:
        """Return the connected components of the graph that the three queries define."""
        groups = list(self._indices_by_content.values())
        groups += [self.find_same_name_scenes(indices[0]) for indices in self._indices_by_name.values()]
        for placement, placement_groups in self._intersecting_indices.items():
            groups.append([*self._indices_by_placement[placement], *(indices[0] for indices in placement_groups)])
        return find_connected_groups(groups, len(self._grids))

    @cached_property
    def _intersecting_indices(self) -> dict[Placement | None, list[list[int]]]:
        """For each distinct placement, the scenes of each placement that intersects it."""
        intersecting_indices: dict[Placement | None, list[list[int]]] = defaultdict(list)
        placements = list(filter(None, self._indices_by_placement))
        scene_indices = [self._indices_by_placement[placement] for placement in placements]
        for indices in group_indices([placement.frame for placement in placements]).values():
            import shapely

            footprints = _compute_footprints([placements[index].grid for index in indices])
            pairs = np.take(indices, shapely.STRtree(footprints).query(footprints, "intersects"))
            for index, other_index in pairs.T.tolist():
                intersecting_indices[placements[index]].append(scene_indices[other_index])
        return intersecting_indices


def find_connected_groups(groups: Sequence[Sequence[int]], index_count: int) -> list[list[int]]:
    """Merge the `groups` of indices below `index_count` that share an index, directly or transitively."""
    # Union-find. Importing SciPy's graph routines takes longer than this does for 20,000 scenes.
    parents = list(range(index_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for group in groups:
        for index in group[1:]:
            parents[find_root(index)] = find_root(group[0])
    return list(group_indices(list(map(find_root, range(index_count)))).values())


def group_indices[Key: Hashable](keys: Sequence[Key]) -> dict[Key, list[int]]:
    """Return the indices of each distinct key, in the order of their first occurrence."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return dict(indices_by_key)


def get_reference_modality(scene: Scene, modalities: Sequence[str]) -> str:
    """Return the first of `modalities` that exists, regardless of the scene's own order. It identifies the image."""
    names = [*modalities, *scene.rasters]
    return next((name for name in names if scene.rasters[name].exists), next(iter(scene.rasters)))


def get_name_key(scene: Scene) -> Hashable:
    """Return a key that is equal for scenes with the same name and shape."""
    return fold_name(scene.name), scene.first_image.metadata.grid.shape


def get_content_key(scene: Scene, modalities: Sequence[str]) -> Hashable:
    """Return a key that is equal for scenes with the same image."""
    raster = scene.rasters[get_reference_modality(scene, modalities)]
    grid = scene.first_image.metadata.grid
    # Many scenes may be windows of one mosaic.
    return raster.content_hash if raster.metadata.grid.matches(grid) else (raster.content_hash, grid)


def compute_footprint(grid: Grid) -> Any:
    """Return the shapely polygon of `grid` in its frame, which is longitude and latitude if it has a CRS."""
    return _compute_footprints([grid])[0]


def _compute_footprints(grids: Sequence[Grid]) -> NDArray[np.object_]:
    import shapely

    footprints = np.full(len(grids), shapely.Polygon())
    for (shape, crs), indices in group_indices([(grid.shape, grid.crs) for grid in grids]).items():
        scales = 1 - 2 * _FOOTPRINT_INSET_PIXELS / np.array(shape[::-1])
        inset_points = Grid(*shape).get_boundary_points() * scales + _FOOTPRINT_INSET_PIXELS
        matrices = np.array([grids[index].matrix[:2].T for index in indices])
        points = inset_points @ matrices[:, :2] + matrices[:, 2:]
        coordinates = reproject(points.reshape(-1, 2), crs, LONGITUDE_LATITUDE).reshape(points.shape)
        is_finite = np.isfinite(coordinates).all(axis=(1, 2))
        footprints[np.array(indices)[is_finite]] = shapely.make_valid(shapely.polygons(coordinates[is_finite]))
    return footprints
