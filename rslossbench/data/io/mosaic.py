"""Georeferenced tiles that are read as one raster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.text import format_count
from rslossbench.data.io.grid import Grid, iter_row_slices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.raster import PixelWindow, RasterMetadata, RasterSource, WindowReader
from rslossbench.data.io.warp import GridPair, get_covering_window
from rslossbench.errors import UserError

MAX_GAP_PIXELS = 1024
"""Tiles that are further apart belong to separate regions."""
_ALIGNMENT_TOLERANCE_PIXELS = 0.1
_WARP_PADDING_PIXELS = 4
_CACHED_VALUES = 2**25


@dataclass(frozen=True, eq=False)
class MosaicTile:
    """One tile.

    Attributes:
        reader: Decodes the tile.
        rescaling: The [2, bands] gain and offset that convert its values to the units of the mosaic, if they differ.
    """

    reader: ImageReader
    rescaling: NDArray[np.float32] | None = None

    @property
    def grid(self) -> Grid:
        """The grid of the tile's file."""
        return self.reader.raster.metadata.grid


class Mosaic(RasterSource):
    """The decoded values of tiles on one grid. A pixel comes from the first tile that has data there.

    Args:
        tiles: The tiles, with the same bands.
        grid: The grid of the mosaic.
        bounds: The [N, 4] left, top, right and bottom of each tile in pixels of `grid`, which may lie outside it.
    """

    def __init__(self, tiles: Sequence[MosaicTile], grid: Grid, bounds: NDArray[np.int64]) -> None:
        self.tiles, self.grid, self._bounds = tiles, grid, bounds
        self.name = format_mosaic_name([tile.reader.raster for tile in tiles])

    @classmethod
    def from_tiles(cls, tiles: Sequence[MosaicTile]) -> tuple[Self, list[MosaicTile]]:
        """Combine georeferenced tiles on the pixel grid that most of their pixels have.

        Returns:
            The mosaic, and the tiles that are warped. They rank after all others where tiles overlap.

        Raises:
            UserError: If a tile has no coordinates in the CRS of the mosaic.
        """
        keys = [_get_alignment_key(tile.grid) for tile in tiles]
        pixel_counts = Counter[Any]()
        for key, tile in zip(keys, tiles, strict=True):
            pixel_counts[key] += tile.grid.height * tile.grid.width
        reference = tiles[keys.index(pixel_counts.most_common(1)[0][0])].grid
        bounds = np.array([_compute_bounds(tile, reference) for tile in tiles])
        is_warped = [not tile.grid.matches(_crop_grid(reference, box)) for tile, box in zip(tiles, bounds, strict=True)]
        _, mosaic = cls(tiles, reference, bounds)._select_tiles(np.argsort(is_warped, kind="stable"))
        return mosaic, list(mosaic.tiles[is_warped.count(False) :])

    def split_regions(self) -> list[tuple[tuple[int, int], Self]]:
        """Return the top row, the left column and the mosaic of each group of tiles within `MAX_GAP_PIXELS`."""
        import shapely

        boxes = shapely.box(*(self._bounds + np.array([-1, -1, 1, 1]) * (MAX_GAP_PIXELS / 2 + 0.25)).T)
        regions = shapely.get_parts(shapely.union_all(boxes))
        tree = shapely.STRtree(shapely.centroid(boxes))
        tile_indices = sorted((np.sort(tree.query(region, "contains")) for region in regions), key=min)
        return list(map(self._select_tiles, tile_indices))

    def crop_to(self, grid: Grid) -> Self | None:
        """Return the part of the mosaic that is needed to warp it to `grid`, or None if no tile lies there."""
        if (window := get_covering_window(self.grid, grid, _WARP_PADDING_PIXELS)) is None:
            return None
        rows, columns = window
        if not len(indices := self._find_tiles(rows, columns)):
            return None
        return self._crop(indices, np.array([columns.start, rows.start, columns.stop, rows.stop]))

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        """Yield a window reader for use from top to bottom. It keeps no file open between calls."""
        min_row_count = _CACHED_VALUES // (self.grid.width * self.metadata.band_count)
        cached_rows, cached_window = range(0), None

        def read_window(rows: slice, columns: slice) -> PixelWindow:
            nonlocal cached_rows, cached_window
            top, bottom, _ = rows.indices(self.grid.height)
            if cached_window is None or top < cached_rows.start or bottom > cached_rows.stop:
                # Reading ahead opens each file only a few times, however short the windows are.
                cached_rows, cached_window = range(top, min(max(bottom, top + min_row_count), self.grid.height)), None
                cached_window = self._read_rows(cached_rows)
            values, valid_mask = cached_window
            index = slice(top - cached_rows.start, bottom - cached_rows.start), columns
            return values[index].copy(), valid_mask[index].copy()

        yield read_window

    def _read_rows(self, rows: range) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        values = np.zeros((len(rows), self.grid.width, self.metadata.band_count), dtype=self.metadata.dtype)
        valid_mask = np.zeros(values.shape[:2], dtype=np.bool_)
        for index in self._find_tiles(slice(rows.start, rows.stop), slice(0, self.grid.width)):
            box = self._bounds[index].clip(0, (self.grid.width, self.grid.height) * 2)
            left, top, right, bottom = box.tolist()
            first_row, last_row = max(top, rows.start), min(bottom, rows.stop)
            window = slice(first_row - rows.start, last_row - rows.start), slice(left, right)
            tile, grid = self.tiles[index], _crop_grid(self.grid, box)
            if not valid_mask[window].all() and get_covering_window(tile.grid, grid):
                _fill_from_tile(values[window], valid_mask[window], tile, grid, first_row - top)
        return values, valid_mask

    def _find_tiles(self, rows: slice, columns: slice) -> NDArray[np.intp]:
        left, top, right, bottom = self._bounds.T
        return np.flatnonzero(
            (top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)
        )

    def _select_tiles(self, indices: NDArray[np.intp]) -> tuple[tuple[int, int], Self]:
        """Return the top row, the left column and the mosaic of the smallest window that has the given tiles."""
        bounds = self._bounds[indices]
        box = np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])
        return (int(box[1]), int(box[0])), self._crop(indices, box)

    def _crop(self, indices: NDArray[np.intp], box: NDArray[np.int64]) -> Self:
        tiles = [self.tiles[index] for index in indices]
        return type(self)(tiles, _crop_grid(self.grid, box), self._bounds[indices] - np.tile(box[:2], 2))

    def _read_metadata(self) -> RasterMetadata:
        reader = self.tiles[0].reader
        dtype = np.result_type(*{tile.reader.dtype if tile.rescaling is None else np.float32 for tile in self.tiles})
        has_inferred_crs = reader.raster.metadata.has_inferred_crs
        return RasterMetadata(self.grid, reader.band_count, dtype.name, has_inferred_crs=has_inferred_crs)

    def _get_identity(self) -> Any:
        raise NotImplementedError("A mosaic is not part of a dataset, so it has no content hash.")


def format_mosaic_name(rasters: Sequence[RasterSource]) -> str:
    """Return the subject of a message about all `rasters`."""
    name = rasters[0].name
    return f"The mosaic of {name} and {format_count(len(rasters) - 1, 'more tile')}" if rasters[1:] else name


def _fill_from_tile(
    values: NDArray[Any], valid_mask: NDArray[np.bool_], tile: MosaicTile, grid: Grid, first_row: int
) -> None:
    """Fill the pixels of `values` that are not valid yet. They are the rows of `grid` from `first_row`."""
    reader = replace(tile.reader, grid_pair=GridPair(grid, grid))
    with reader.open() as read_rows:
        for rows in iter_row_slices(len(values), reader.values_per_row):
            tile_values, tile_mask = read_rows(slice(first_row + rows.start, first_row + rows.stop))
            if tile.rescaling is not None:
                tile_values = tile_values.astype(np.float32) * tile.rescaling[0] + tile.rescaling[1]
            is_filled = ~valid_mask[rows] if tile_mask is None else tile_mask & ~valid_mask[rows]
            np.copyto(values[rows], tile_values, where=True if is_filled.all() else is_filled[..., None])
            valid_mask[rows] |= is_filled


def _get_alignment_key(grid: Grid) -> tuple[Any, ...]:
    """Return a value that is equal for grids which differ by whole pixels."""
    pixel_axes, origin = grid.matrix[:2, :2], grid.matrix[:2, 2]
    phase = np.round(np.linalg.solve(pixel_axes, origin) % 1, 1) % 1
    return grid.crs, *(f"{value + 0:.6g}" for value in pixel_axes.flat), *phase.tolist()


def _compute_bounds(tile: MosaicTile, reference: Grid) -> NDArray[np.int64]:
    """Return the left, top, right and bottom of the pixels of `reference` that `tile` covers."""
    points = tile.grid.transform_pixels(tile.grid.get_boundary_points(), reference)
    if not np.isfinite(points).all():
        raise UserError(
            f"{tile.reader.raster.name} lies outside the area of the other tiles' CRS. Predict it separately, or pass "
            "a directory to -o for one map per image."
        )
    start = np.floor(points.min(axis=0) + _ALIGNMENT_TOLERANCE_PIXELS)
    stop = np.maximum(start + 1, np.ceil(points.max(axis=0) - _ALIGNMENT_TOLERANCE_PIXELS))
    return np.concatenate([start, stop]).astype(np.int64)


def _crop_grid(grid: Grid, box: NDArray[np.int64]) -> Grid:
    """Return the window with the left, top, right and bottom of `box`, which may extend beyond `grid`."""
    left, top, right, bottom = box.tolist()
    transform = grid.matrix @ np.array([(1, 0, left), (0, 1, top), (0, 0, 1)])
    return Grid(bottom - top, right - left, tuple(transform[:2].ravel().tolist()), grid.crs)
