"""A raster whose bands are stored in separate files, possibly at different resolutions."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.alpha import find_alpha_index, get_visible_mask
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import (
    BandMetadata,
    OrientationMode,
    PixelWindow,
    RasterMetadata,
    RasterSource,
    WindowReader,
)
from rslossbench.errors import UserError

type _Indices = tuple[NDArray[np.intp], NDArray[np.intp]]

_ALIGNMENT_TOLERANCE_PIXELS = 0.1


class BandStack(RasterSource):
    """The bands of several rasters, on the finest of their grids.

    Other grids are resampled by nearest neighbor, which preserves each band's stored values and nodata value.

    Args:
        rasters: The rasters in band order, by band name. A raster with several bands keeps their own names.
    """

    def __init__(self, rasters: Mapping[str, RasterSource]) -> None:
        self.rasters = dict(rasters)
        self.name = f"{next(iter(rasters.values())).name} (stacked as {', '.join(rasters)})"

    @property
    def exists(self) -> bool:
        """Whether all files are present."""
        return all(raster.exists for raster in self.rasters.values())

    @cached_property
    def reference(self) -> RasterSource:
        """The first raster with the smallest pixels, which defines the grid."""
        rasters = self.rasters.values()
        if all(raster.metadata.grid.transform for raster in rasters):
            return min(rasters, key=lambda raster: float(f"{abs(np.linalg.det(raster.metadata.grid.matrix)):.3g}"))
        return max(rasters, key=lambda raster: (raster.metadata.grid.width, bool(raster.metadata.grid.transform)))

    def with_orientation(self, mode: OrientationMode | None) -> RasterSource:
        """Set the orientation mode of every raster."""
        if mode is None:
            return self
        return BandStack({name: raster.with_orientation(mode) for name, raster in self.rasters.items()})

    def without_declarations(self) -> RasterSource:
        """Remove the declarations of every raster, except for the band names."""
        return BandStack({name: raster.without_declarations() for name, raster in self.rasters.items()})

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        """Yield a window reader. A pixel is valid if every file covers it and none masks it."""
        metadata = self.metadata
        with ExitStack() as stack:
            readers = [
                _make_aligned_reader(stack.enter_context(raster.open()), raster, self._compute_indices(raster))
                for raster in self.rasters.values()
            ]

            def read_window(rows: slice, columns: slice) -> PixelWindow:
                parts, masks = zip(*(read(rows, columns) for read in readers), strict=True)
                valid_masks = [mask for mask in masks if mask is not None]
                values = np.concatenate(parts, axis=2, dtype=metadata.dtype)
                return values, np.logical_and.reduce(valid_masks) if valid_masks else None

            yield read_window

    def _compute_indices(self, raster: RasterSource) -> _Indices | None:
        """Return the row and column of `raster` for each of the stack's, or None if the grids coincide."""
        source, target = raster.metadata.grid, self.reference.metadata.grid
        if source.matches(target):
            return None
        if (mapping := find_axis_mapping(source, target)) is None:
            raise UserError(
                f"{raster.name} ({source}) cannot be stacked with {self.reference.name} ({target}), because they "
                "differ in extent, CRS or rotation. A list in images stacks the bands of one scene: use separate "
                "sources for other scenes, or a table of modalities for files that need reprojection."
            )
        (x_scale, y_scale), (left, top) = mapping
        rows, columns = (np.arange(length) + 0.5 for length in target.shape)
        return np.floor(rows * y_scale + top).astype(np.intp), np.floor(columns * x_scale + left).astype(np.intp)

    def _read_metadata(self) -> RasterMetadata:
        bands: list[BandMetadata] = []
        for name, raster in self.rasters.items():
            self._compute_indices(raster)  # validates the grid before any pixel is read
            own_bands = raster.metadata.bands[: -1 if _ends_with_alpha_mask(raster.metadata) else None]
            bands += [replace(own_bands[0], name=name, color=None)] if len(own_bands) == 1 else own_bands
        return RasterMetadata.from_bands(self.reference.metadata.grid, bands)

    def _get_identity(self) -> Any:
        return [[raster.content_hash for raster in self.rasters.values()], [band.name for band in self.metadata.bands]]


def get_stacked_names(raster: RasterSource) -> tuple[str, ...]:
    """Return the band name of each file of a `BandStack`, and none for another raster."""
    return tuple(raster.rasters) if isinstance(raster, BandStack) else ()


def find_axis_mapping(source: Grid, target: Grid) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
    """Return the scale and offset, each as (x, y), from pixel coordinates of `target` to those of `source`.

    Grids without a transform are assumed to have the same extent if they have the same aspect ratio.

    Returns:
        None if the axes are not parallel, or if `source` does not contain the center of `target`.
    """
    source_size, target_size = (np.array([grid.width, grid.height], dtype=np.float64) for grid in (source, target))
    if source.transform is None or target.transform is None:
        scale = source_size / target_size
        return (scale, np.zeros(2)) if abs(target.height * scale[0] - source.height) <= 1 else None
    points = np.array([(0, 0), (1, 1), (1, 0), (0, 1), (0.5, 0.5)]) * target_size
    source_points = target.transform_pixels(points, source)
    if not np.isfinite(source_points).all():
        return None
    scale, offset = (source_points[1] - source_points[0]) / target_size, source_points[0]
    is_parallel = abs(points * scale + offset - source_points).max() <= _ALIGNMENT_TOLERANCE_PIXELS
    contains_center = (source_points[-1] > 0).all() and (source_points[-1] < source_size).all()
    return (scale, offset) if is_parallel and contains_center else None


def _ends_with_alpha_mask(metadata: RasterMetadata) -> bool:
    """Return whether the last band is certainly a mask. `ImageReader` classifies the fourth band of a TIFF."""
    return metadata.has_alpha or (metadata.band_count == 2 and find_alpha_index(metadata) is not None)


def _make_aligned_reader(read_window: WindowReader, raster: RasterSource, indices: _Indices | None) -> WindowReader:
    """Return a reader on the stack's grid, in which the alpha band of `raster` is part of the validity mask."""

    def read_without_alpha(rows: slice, columns: slice) -> PixelWindow:
        values, valid_mask = read_window(rows, columns)
        if not _ends_with_alpha_mask(raster.metadata):
            return values, valid_mask
        visible_mask = get_visible_mask(values[..., -1], raster.metadata)
        return values[..., :-1], visible_mask if valid_mask is None else visible_mask & valid_mask

    if indices is None:
        return read_without_alpha
    height, width = raster.metadata.grid.shape
    all_rows, all_columns = indices[0].clip(0, height - 1), indices[1].clip(0, width - 1)
    covered_rows, covered_columns = all_rows == indices[0], all_columns == indices[1]
    covers_stack = covered_rows.all() and covered_columns.all()

    def read_resampled(rows: slice, columns: slice) -> PixelWindow:
        row_indices, column_indices = all_rows[rows], all_columns[columns]
        top, left = int(row_indices.min()), int(column_indices.min())
        window = slice(top, int(row_indices.max()) + 1), slice(left, int(column_indices.max()) + 1)
        values, valid_mask = (
            None if array is None else array.take(row_indices - top, axis=0).take(column_indices - left, axis=1)
            for array in read_without_alpha(*window)
        )
        assert values is not None
        if not covers_stack:
            coverage_mask = np.outer(covered_rows[rows], covered_columns[columns])
            valid_mask = coverage_mask if valid_mask is None else valid_mask & coverage_mask
        return values, valid_mask

    return read_resampled
