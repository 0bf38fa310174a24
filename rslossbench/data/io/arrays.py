"""Rasters in array files, which need not specify which variable is the raster or which axis is the band axis."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_file
from rslossbench._utils.text import normalize_text
from rslossbench.data.io.array_formats import ArrayFormat, ArrayHeader, MatlabFormat, NpyFormat, NpzFormat
from rslossbench.data.io.band_tokens import get_band_key, is_auxiliary_name, is_band_name
from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.gdal import GdalFile
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.hdf5 import Hdf5Format
from rslossbench.data.io.raster import (
    BandMetadata,
    PixelWindow,
    RasterMetadata,
    RasterSource,
    ShapePredicate,
    WindowReader,
)
from rslossbench.data.io.tiff_pages import TiffPagesFormat
from rslossbench.errors import UserError, make_unknown_name_error

CONTAINER_FORMATS: dict[str, type[ArrayFormat]] = {
    ".mat": MatlabFormat,
    ".npz": NpzFormat,
    **dict.fromkeys((".h5", ".hdf5", ".he5", ".nc", ".nc4"), Hdf5Format),
}
"""The formats whose files contain named arrays, by suffix."""
_FORMATS: dict[str, type[ArrayFormat]] = {".npy": NpyFormat, **CONTAINER_FORMATS}
ARRAY_SUFFIXES = tuple(_FORMATS)

_READ_ERROR = Exception  # the libraries have no common exception type for a corrupt file
_MAX_LISTED_VARIABLES = 20
_MAX_MULTISPECTRAL_BANDS = 32


def list_arrays(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each raster in a file of `CONTAINER_FORMATS`, by variable. Any other file has none."""
    if (format_class := CONTAINER_FORMATS.get(path.suffix.lower())) is None:
        return {}
    with translate_errors(path, _READ_ERROR):
        return {header.variable: header.shape for header in format_class(path).read_headers()}


class ArrayFile(RasterSource):
    """A raster in a NumPy, MATLAB, HDF5 or NetCDF file, or in the pages of a TIFF.

    Args:
        path: The file.
        variable: The variable, or comma-separated variables whose bands are stacked. It is required if the file
            contains several rasters, unless they are named like bands.
        bands_first: Whether a 3D array is [bands, H, W]. None leaves the choice to `resolve_axis_order`.
    """

    def __init__(self, path: Path, variable: str | None = None, bands_first: bool | None = None) -> None:
        self.path = path
        self.variable = variable
        self.bands_first = bands_first
        self.name = f"{path}:{variable}" if variable else str(path)
        self._format = _FORMATS.get(path.suffix.lower(), TiffPagesFormat)(path)

    @property
    def exists(self) -> bool:
        """Whether the file is present."""
        return self.path.exists()

    @property
    def is_bottom_up(self) -> bool:
        """Whether the rows are read in the reverse of their stored order."""
        return self._headers[0].is_bottom_up

    def resolve_axis_order(self, is_valid_shape: ShapePredicate) -> RasterSource:
        """Return the raster with the axis order that satisfies `is_valid_shape`. Raise `UserError` if both do."""
        header = self._headers[0]
        shape = [header.shape[axis] for axis in _get_unsqueezed_axes(header.shape)]
        if self.bands_first is not None or header.spatial_axes or len(shape) != 3:
            return self
        bands_first = is_valid_shape(shape[1], shape[2], shape[0])
        if bands_first != is_valid_shape(*shape):
            raster = copy(self)  # shares the headers
            raster.bands_first = bands_first
            for name in ("metadata", "content_hash"):
                vars(raster).pop(name, None)
            return raster
        if bands_first and header.usual_bands_first is None:
            raise UserError(
                f"{self.name} has the shape {shape}, so its band axis could be the first or the last. "
                "Set bands_first = true or false in its source, or pass --bands-first or --bands-last to predict."
            )
        return self

    def without_declarations(self) -> RasterSource:
        """Return an HDF5 or NetCDF file as GDAL reads it, if GDAL finds as many bands. Its row order may differ."""
        if isinstance(self._format, Hdf5Format) and not self.variable:
            raster, band_count = GdalFile(self.path).without_declarations(), self.metadata.band_count
            with suppress(UserError):
                if raster.metadata.band_count == band_count:
                    return raster
        return self

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        """Yield a window reader."""
        dtype = self.metadata.dtype
        with ExitStack() as stack:
            with translate_errors(self.path, _READ_ERROR):
                arrays = [(header, stack.enter_context(self._format.open_array(header))) for header in self._headers]

            def read_window(rows: slice, columns: slice) -> PixelWindow:
                with translate_errors(self.path, _READ_ERROR):
                    parts = [self._read_bands(header, array, rows, columns) for header, array in arrays]
                return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2, dtype=dtype), None

            yield read_window

    def _read_bands(self, header: ArrayHeader, array: Any, rows: slice, columns: slice) -> NDArray[Any]:
        axes = self._get_axes(header)
        if header.is_bottom_up:
            height = header.shape[axes[0]]
            top, bottom, _ = rows.indices(height)
            rows = slice(height - bottom, height - top)
        slices = dict(zip(axes, (rows, columns, slice(None)), strict=False))
        values = array[tuple(slices.get(axis, 0) for axis in range(len(header.shape)))]
        values = np.atleast_3d(np.transpose(values, [sorted(axes).index(axis) for axis in axes]))
        # MATLAB stores a double array of integer values in a smaller type, and classic NetCDF has no unsigned types.
        return np.asarray(values[::-1] if header.is_bottom_up else values).astype(header.band.dtype, copy=False)

    @cached_property
    def _headers(self) -> list[ArrayHeader]:
        """The headers of the selected variables."""
        with translate_errors(self.path, _READ_ERROR):
            headers = {normalize_text(header.variable): header for header in self._format.read_headers()}
        if self.variable:
            names = [name.strip().strip("/") for name in normalize_text(self.variable).replace("\\", "/").split(",")]
            if unknown_names := [name for name in names if name not in headers]:
                raise make_unknown_name_error(f"raster in {self.path},", unknown_names[0], headers)
            return [headers[name] for name in names]
        if not headers:
            raise UserError(f"{self.path} contains no numeric array with two or three dimensions.")
        if len(headers) == 1:
            return list(headers.values())
        # Any other variable may hold the labels, which must not become a band.
        bands = [header for name, header in headers.items() if not is_auxiliary_name(name)]
        if bands and all(is_band_name(_get_base_name(header)) for header in bands):
            return sorted(bands, key=lambda header: get_band_key(_get_base_name(header)))
        raise self._make_selection_error(list(headers.values()))

    def _make_selection_error(self, headers: Sequence[ArrayHeader]) -> UserError:
        choices = ", ".join(f"{header.variable} {list(header.shape)}" for header in headers[:_MAX_LISTED_VARIABLES])
        first, second, *_ = headers
        stack_hint = f", or several as bands, as in {self.path.name}:{first.variable},{second.variable}"
        return UserError(
            f"{self.path} contains several rasters: {choices}. "
            f"Select one, as in {self.path.name}:{first.variable}{stack_hint if first.shape == second.shape else ''}."
        )

    def _get_axes(self, header: ArrayHeader) -> tuple[int, ...]:
        """Return the stored axes of the rows, the columns and, if there is one, the bands."""
        shape = header.shape
        if header.spatial_axes:
            band_axes = [axis for axis, length in enumerate(shape) if length > 1 and axis not in header.spatial_axes]
            axes = [*header.spatial_axes, *band_axes]
        else:
            axes = _get_unsqueezed_axes(shape)
        if len(axes) not in (2, 3):
            hint = " Save each image as a separate file." if len(axes) > 3 else ""
            raise UserError(
                f"{self.name} has the shape {list(shape)}; expected one image with rows, columns and optionally "
                f"bands.{hint}"
            )
        if header.spatial_axes or len(axes) == 2:
            return tuple(axes)
        bands_first = header.usual_bands_first if self.bands_first is None else self.bands_first
        if bands_first is None:
            bands_first = _infer_bands_first(*(shape[axis] for axis in axes))
        return (*axes[1:], axes[0]) if bands_first else tuple(axes)

    def _read_metadata(self) -> RasterMetadata:
        grids: list[Grid] = []
        bands: list[BandMetadata] = []
        for header in self._headers:
            height, width, band_count, *_ = *(header.shape[axis] for axis in self._get_axes(header)), 1
            grids.append(Grid(height, width, header.transform, header.crs))
            if grids[-1] != grids[0]:
                raise UserError(
                    f"The variables {self._headers[0].variable} and {header.variable} of {self.path} have different "
                    f'grids. List them separately, as in images = ["{self.path.name}:{header.variable}", ...].'
                )
            if band_count == 1 and len(self._headers) > 1:
                bands.append(replace(header.band, name=header.band.name or _get_base_name(header)))
            else:
                bands += header.get_bands(band_count)
        if not bands:
            raise UserError(f"{self.name} has no pixels.")
        with translate_errors(self.path, _READ_ERROR):
            return self._format.complete_metadata(RasterMetadata.from_bands(grids[0], bands))

    def _get_identity(self) -> Any:
        grid, variables = self.metadata.grid, [[header.variable, self._get_axes(header)] for header in self._headers]
        return [hash_file(self.path), variables, grid.transform, grid.crs]


def _get_base_name(header: ArrayHeader) -> str:
    return header.variable.rpartition("/")[2]


def _get_unsqueezed_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes that remain after removing singleton axes, from the first, until at most three are left."""
    removed_axes = [axis for axis, length in enumerate(shape) if length == 1][: max(0, len(shape) - 3)]
    return [axis for axis in range(len(shape)) if axis not in removed_axes]


def _infer_bands_first(first: int, middle: int, last: int) -> bool:
    """Infer the axis order of an array for which neither a mask nor a run determines it."""
    if last == 1 or first == 1:
        return first == 1 and last > 1
    if middle in (first, last):  # the image is square
        return middle != first
    return first < min(last, _MAX_MULTISPECTRAL_BANDS)
