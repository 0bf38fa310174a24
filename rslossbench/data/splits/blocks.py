"""Divides a spatial group into buffered blocks, each of which belongs to one split."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import Grid
from rslossbench.data.layers import get_labelled_boundary
from rslossbench.data.spec import Scene, Split
from rslossbench.data.splits.placement import transform_grid
from rslossbench.data.splits.seeding import get_permutation
from rslossbench.data.splits.spatial_index import get_content_key, get_name_key, group_indices

HELD_OUT_SPLITS: tuple[Split, ...] = ("test", "val")
TARGET_BLOCK_COUNT = 25
_BLOCK_PATTERN_PERIOD = 5
_MAX_BUFFER_PIXELS = 32
_ZONE_PRECISION_PIXELS = 1 / 64

type Assignment = dict[Split, bytes | None]
"""The splits of a scene, each with its zone as WKB, or None for the entire scene."""
type _Layout = dict[int, Grid]
"""Comparable grids, by scene index."""


@dataclass(frozen=True, eq=False)
class BlockGrid:
    """Almost square blocks that cover a rectangle. `block_size` is their shorter side, in pixels."""

    x_edges: NDArray[np.float64]
    y_edges: NDArray[np.float64]
    block_size: float

    @classmethod
    def from_bounds(cls, bounds: NDArray[np.float64], target_count: int) -> Self:
        """Divide the rectangle between two (x, y) corners into about `target_count` blocks."""
        min_corner, max_corner = bounds
        extent = max_corner - min_corner
        target_size = math.sqrt(np.prod(extent) / target_count)
        block_counts = np.round(extent / target_size).clip(1, target_count).astype(int)
        block_size = float((extent / block_counts).min())
        x_edges, y_edges = (
            np.linspace(start, stop, count + 1).round()
            for start, stop, count in zip(min_corner, max_corner, block_counts, strict=True)
        )
        for edges in (x_edges, y_edges):
            edges[[0, -1]] += (-block_size - 1, block_size + 1)  # the outer boundary needs no buffer
        return cls(x_edges, y_edges, block_size)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of blocks."""
        return len(self.y_edges) - 1, len(self.x_edges) - 1

    @property
    def half_buffer(self) -> int:
        """Half the distance between the zones of two splits, in pixels."""
        return int(min(_MAX_BUFFER_PIXELS, self.block_size / 6) / 2 + 0.5)

    def merge_blocks(self, block_splits: NDArray[Any]) -> dict[Split, Any]:
        """Return the shapely geometry of each split's blocks, given the [rows, columns] names of their splits."""
        import shapely

        boxes: dict[Split, list[Any]] = defaultdict(list)
        for (row, column), split in np.ndenumerate(block_splits):
            (left, right), (top, bottom) = self.x_edges[column : column + 2], self.y_edges[row : row + 2]
            boxes[split.item()].append(shapely.box(left, top, right, bottom))
        return {split: shapely.union_all(split_boxes) for split, split_boxes in boxes.items()}

    def segmentize(self, zone: Any) -> Any:
        """Add vertices to `zone`, so that reprojection can bend its edges."""
        return zone.segmentize(max(self.block_size / 4, 1))


def assign_blocks(
    scenes: Sequence[Scene], modalities: Sequence[str], create_zones: Callable[[NDArray[np.float64]], dict[Split, Any]]
) -> list[Assignment]:
    """Divide a spatial group into buffered blocks.

    Args:
        scenes: The scenes of the group.
        modalities: The dataset's modalities.
        create_zones: Maps the two (x, y) corners of the group's bounding box to the shapely geometry of each split.

    Returns:
        Each scene's zones, in its pixel coordinates.
    """
    assignments: dict[int, Assignment] = {}
    for layout in _iter_layouts(scenes, modalities):
        unique_grids = dict.fromkeys(layout.values())
        reference_grid = max(unique_grids, key=lambda grid: math.prod(grid.shape))
        points = np.concatenate(
            [
                grid.transform_pixels(get_labelled_boundary(scenes[index]), reference_grid)
                for index, grid in layout.items()
            ]
        )
        zones = create_zones(np.stack([points.min(axis=0), points.max(axis=0)]))
        grid_assignments = {grid: _clip_zones(zones, reference_grid, grid) for grid in unique_grids}
        assignments |= {index: grid_assignments[grid] for index, grid in layout.items()}
    return [assignments[index] for index in range(len(scenes))]


def _iter_layouts(scenes: Sequence[Scene], modalities: Sequence[str]) -> Iterator[_Layout]:
    """Merge the scenes' frames, assuming that scenes with the same content or name have the same extent.

    Two frames stay in separate layouts if these links contradict each other, as with unrelated chips numbered from 1.
    """
    placements = [scene.known_placement for scene in scenes]
    grids = [
        (placement or scene.first_image.metadata).grid for scene, placement in zip(scenes, placements, strict=True)
    ]
    frames = [placement.frame if placement else index for index, placement in enumerate(placements)]
    pending_frames = group_indices(frames)
    keys = [(get_content_key(scene, modalities), get_name_key(scene)) for scene in scenes]
    indices_by_key = defaultdict(list)
    for index, scene_keys in enumerate(keys):
        for key in scene_keys:
            indices_by_key[key].append(index)

    def merge_linked_frames(queue: list[int]) -> _Layout:
        layout = {index: grids[index] for index in queue}
        grids_by_key = {key: grids[index] for index in queue for key in keys[index]}
        visited_keys: set[Hashable] = set()
        visited_frames = set()
        for index in queue:
            linked_indices = [
                linked for key in keys[index] if key not in visited_keys for linked in indices_by_key[key]
            ]
            visited_keys.update(keys[index])
            for linked in linked_indices:
                if (frame := frames[linked]) in visited_frames or frame not in pending_frames:
                    continue
                visited_frames.add(frame)
                to_pixels = np.linalg.inv(grids[linked].matrix)
                moved = {
                    member: transform_grid(layout[index], to_pixels @ grids[member].matrix, grids[member].shape)
                    for member in pending_frames[frame]
                }
                links = [(key, grid) for member, grid in moved.items() for key in keys[member]]
                if len(moved) == 1 or all(grid.matches(grids_by_key.get(key, grid)) for key, grid in links):
                    layout |= moved
                    grids_by_key.update(links)
                    queue += pending_frames.pop(frame)
        return layout

    # A frame with a CRS is never moved, since its grids may have different CRSs.
    for index in sorted(range(len(scenes)), key=lambda index: (not grids[index].crs, not placements[index])):
        if frames[index] in pending_frames:
            yield merge_linked_frames(pending_frames.pop(frames[index]))


def create_standard_zones(
    held_out_splits: Collection[Split], seed: int, bounds: NDArray[np.float64]
) -> dict[Split, Any]:
    """Return the blocks of training and of `held_out_splits`, eroded by half the buffer. `seed` selects the blocks."""
    grid = BlockGrid.from_bounds(bounds, TARGET_BLOCK_COUNT)
    splits = [split if split in held_out_splits else "train" for split in HELD_OUT_SPLITS]
    splits += ["train"] * (_BLOCK_PATTERN_PERIOD - len(splits))
    zones = grid.merge_blocks(np.array(splits)[_compute_phases(*grid.shape, seed)])
    return {split: grid.segmentize(zone.buffer(-grid.half_buffer, join_style="mitre")) for split, zone in zones.items()}


def _compute_phases(row_count: int, column_count: int, seed: int) -> NDArray[np.int64]:
    """Return the [rows, columns] phases of a Latin square, which has each phase equally often in every row and column.

    Five consecutive seeds shift the phases, and further seeds permute the longer axis and then the shorter one.
    """
    rank, shift = divmod(seed, _BLOCK_PATTERN_PERIOD)
    indices = {}
    for axis, count in sorted([("columns", column_count), ("rows", row_count)], key=lambda item: -item[1]):
        # The first index is fixed, because moving it can be equivalent to a shift.
        indices[axis] = np.array([0, *get_permutation(range(1, count), rank)])
        rank //= math.factorial(count - 1)
    return np.asarray((2 * indices["rows"][:, None] + indices["columns"] + shift) % _BLOCK_PATTERN_PERIOD)


def _clip_zones(zones: dict[Split, Any], reference_grid: Grid, grid: Grid) -> Assignment:
    """Transform `zones` from the pixels of `reference_grid` to those of `grid`, and return the parts within it."""
    import shapely

    assignment: Assignment = {}
    for split, reference_zone in zones.items():
        zone = shapely.transform(reference_zone, lambda points: reference_grid.transform_pixels(points, grid))
        zone = shapely.clip_by_rect(zone, 0, 0, grid.width, grid.height)
        # Rounding keeps the floating-point error of a reprojection out of the run id.
        zone = shapely.set_precision(zone, _ZONE_PRECISION_PIXELS)
        if zone.area:
            assignment[split] = shapely.to_wkb(zone)
    return assignment
