"""Resampling of a scene's rasters to a common grid, one window at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import Grid, format_extent
from rslossbench.errors import UserError

type ArrayReader = Callable[[slice, slice], NDArray[Any]]

_RESOLUTION_TOLERANCE = 0.02  # below this relative difference, resampling blurs more than it corrects
_OFFSET_TOLERANCE_PIXELS = 0.01
_KERNEL_RADIUS_PIXELS = 2
_MAX_BILINEAR_AREA_RATIO = 1.5


@dataclass(frozen=True)
class GridPair:
    """The grids of a scene.

    Attributes:
        native: The grid of the scene's first image.
        grid: The grid that methods receive: `native`, or the same extent at the dataset's resolution.
    """

    native: Grid
    grid: Grid

    @classmethod
    def from_native_grid(
        cls, native: Grid, resolution_m: float | None, pixel_size_m: float | None, raster_name: str
    ) -> Self:
        """Compute the grid at a target resolution.

        Args:
            native: The grid of the scene's first image.
            resolution_m: The target pixel size in meters, or None to keep `native`.
            pixel_size_m: The pixel size of `native`, used if it has no georeference.
            raster_name: The name of the image, for error messages.

        Returns:
            The native grid and the target grid.

        Raises:
            UserError: If the pixel size is unknown or the target grid is too large.
        """
        if resolution_m is None:
            return cls(native, native)
        if native.pixel_size_m:
            y_scale, x_scale = (size / resolution_m for size in native.pixel_size_m)
        elif pixel_size_m:
            y_scale = x_scale = pixel_size_m / resolution_m
        else:
            raise UserError(
                f"{raster_name} has no georeference, so it cannot be resampled to {resolution_m:g} m. "
                "Set pixel_size_m in its source, or pass --pixel-size-m to predict."
            )
        if max(abs(y_scale - 1), abs(x_scale - 1)) <= _RESOLUTION_TOLERANCE:
            return cls(native, native)
        grid = native.resize(max(1, round(native.height * y_scale)), max(1, round(native.width * x_scale)))
        grid.validate_size(f"At {resolution_m:g} m, {raster_name}")
        return cls(native, grid)

    def align_grid(self, raster_grid: Grid, raster_name: str) -> Grid:
        """Return the grid from which to warp another raster of the scene.

        Args:
            raster_grid: The raster's grid.
            raster_name: The raster's name, for error messages.

        Returns:
            `native` if the pixels coincide with it, and otherwise `raster_grid`.

        Raises:
            UserError: If the grids differ and either has no transform, or if they do not overlap.
        """
        if raster_grid.matches(self.native):
            return self.native
        if raster_grid.transform is None or self.native.transform is None:
            raise UserError(
                f"{raster_name} is {raster_grid}, but its image is {self.native}, and they cannot be aligned unless "
                "both are georeferenced. Save them at the same size."
            )
        if get_covering_window(raster_grid, self.native) is None:
            raster_extent, image_extent = (
                format_extent(grid.to_map(grid.get_boundary_points(), raster_grid.crs))
                for grid in (raster_grid, self.native)
            )
            raise UserError(
                f"{raster_name} covers {raster_extent}, but its image covers {image_extent}. "
                "Check the file pairing and the CRS of both files."
            )
        return raster_grid

    def estimate_read_cost(self, source_grid: Grid) -> float:
        """Return the approximate number of pixels of `source_grid` that are read per pixel of `grid`, at least 1."""
        return 1.0 if source_grid == self.grid else max(1.0, _compute_area_ratio(source_grid, self.grid))


def get_covering_window(source: Grid, target: Grid, padding: int = 0) -> tuple[slice, slice] | None:
    """Return the rows and columns of `source` that cover `target` plus `padding` pixels, or None without overlap."""
    points = target.transform_pixels(target.get_boundary_points(), source)
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return None
    size = (source.width, source.height)
    left, top = np.floor(points.min(axis=0) - padding).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(points.max(axis=0) + padding).clip(0, size).astype(int).tolist()
    return (slice(top, bottom), slice(left, right)) if top < bottom and left < right else None


def warp_codes(read_window: ArrayReader, source: Grid, target: Grid, rows: slice, fill: int = 0) -> NDArray[np.uint8]:
    """Resample label codes by nearest neighbor.

    Args:
        read_window: A function that returns the [H, W] codes of a window of `source`.
        source: The grid of the codes.
        target: The output grid.
        rows: The rows of `target` to compute.
        fill: The code of pixels outside `source`.

    Returns:
        Codes of shape [rows, target.width].
    """
    if source == target:
        return read_window(rows, slice(None))
    target = target.get_window(rows)
    codes = np.full(target.shape, fill, dtype=np.uint8)
    _warp_into(codes[None], lambda *window: read_window(*window)[None], source, target, "nearest")
    return codes


def _get_integer_offset(source: Grid, target: Grid) -> list[int] | None:
    """Return the (x, y) of the origin of `target` in `source`, if the grids differ only by whole pixels."""
    if source.crs != target.crs or not np.array_equal(source.matrix[:2, :2], target.matrix[:2, :2]):
        return None
    [offset] = target.transform_pixels([(0, 0)], source)
    return list(map(round, offset)) if abs(offset - offset.round()).max() < _OFFSET_TOLERANCE_PIXELS else None


def warp_values(read_window: ArrayReader, band_count: int, source: Grid, target: Grid) -> NDArray[np.float32]:
    """Resample imagery, by averaging when downsampling and by bilinear interpolation otherwise.

    Args:
        read_window: A function that returns the float32 [H, W, bands] values of a window of `source`, NaN for nodata.
        band_count: The number of bands that `read_window` returns.
        source: The grid of the imagery.
        target: The output grid.

    Returns:
        Values of shape [target.height, target.width, bands], NaN for nodata.
    """
    values = np.full((band_count, *target.shape), np.nan, dtype=np.float32)
    resampling = "average" if _compute_area_ratio(source, target) > _MAX_BILINEAR_AREA_RATIO else "bilinear"
    _warp_into(values, lambda *window: read_window(*window).transpose(2, 0, 1), source, target, resampling, np.nan)
    return values.transpose(1, 2, 0)


def _compute_area_ratio(source: Grid, target: Grid) -> float:
    """Return the area of one `target` pixel, measured in `source` pixels."""
    points = target.transform_pixels([(0, 0), (1, 0), (0, 1)], source)
    return float(np.nan_to_num(abs(np.linalg.det(points[1:] - points[0])), nan=1, posinf=1))


def _warp_into(
    output: NDArray[Any],
    read_window: ArrayReader,
    source: Grid,
    target: Grid,
    resampling: str,
    nodata: float | None = None,
) -> None:
    """Overwrite the pixels of `output`, of shape [bands, H, W], that `source` covers."""
    # For chips of one image, slicing is about ten times faster than a warp.
    if (offset := _get_integer_offset(source, target)) is not None:
        left, top = offset
        rows = slice(max(top, 0), min(top + target.height, source.height))
        columns = slice(max(left, 0), min(left + target.width, source.width))
        if rows.start < rows.stop and columns.start < columns.stop:
            values = read_window(rows, columns)
            output[:, max(-top, 0) :, max(-left, 0) :][:, : values.shape[1], : values.shape[2]] = values
        return
    # Not WarpedVRT: it warps the stored values of GDAL files, whereas this warps decoded values of any format.
    from affine import Affine
    from rasterio.warp import Resampling, reproject

    if (window := get_covering_window(source, target, _KERNEL_RADIUS_PIXELS)) is None:
        return
    source_matrix, target_matrix = source.get_window(*window).matrix, target.matrix
    source_crs, target_crs = source.crs, target.crs
    if source_crs is None or target_crs is None or source_crs == target_crs:
        # Any planar CRS works. The scale and offset avoid the identity transform, which rasterio treats as missing.
        to_plane = np.array([(2, 0, 1000), (0, -2, 1000), (0, 0, 1)]) @ np.linalg.inv(target_matrix)
        source_matrix, target_matrix = to_plane @ source_matrix, to_plane @ target_matrix
        source_crs = target_crs = "EPSG:3857"
    reproject(
        np.ascontiguousarray(read_window(*window)),
        output,
        src_transform=Affine(*source_matrix[:2].ravel()),
        src_crs=source_crs,
        src_nodata=nodata,
        dst_transform=Affine(*target_matrix[:2].ravel()),
        dst_crs=target_crs,
        dst_nodata=nodata,
        resampling=Resampling[resampling],
        init_dest_nodata=False,
        XSCALE=1,  # otherwise GDAL derives the kernel size from the shape of each window
        YSCALE=1,
    )
