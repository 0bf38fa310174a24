"""HDF5 and NetCDF files, with the CF attributes that declare their axes, georeference, nodata value and scale.

GDAL is not used: it requires the band axis to be the first, and flips a NetCDF array that has no coordinates.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from rslossbench.data.io.array_formats import ArrayFormat, ArrayHeader, is_raster_array
from rslossbench.data.io.band_tokens import is_band_name
from rslossbench.data.io.grid import LONGITUDE_LATITUDE
from rslossbench.data.io.raster import BandMetadata
from rslossbench.errors import UserError

_X_NAMES = {"x", "lon", "long", "longitude", "easting", "projection_x_coordinate", "xdim", "width", "col", "column"}
_Y_NAMES = {"y", "lat", "latitude", "northing", "projection_y_coordinate", "ydim", "height", "row"}
_KILOMETER_UNITS = {"km", "kilometer", "kilometers", "kilometre", "kilometres"}
_NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "NoData", "nodatavals", "Data_Ignore_Value")
_MAX_PIXEL_INDEX = 50_000  # projected coordinates in meters are usually larger
_MAX_COORDINATE_ERROR_PIXELS = 0.5  # float32 coordinates are rounded
_NO_COORDINATES_PREFIX = "This is a netCDF dimension but not a netCDF variable"


@dataclass(frozen=True)
class _Variable:
    """A variable of an open file. `dimensions` has the name of each axis, which is empty if it has none."""

    data: Any
    attributes: Mapping[str, Any]
    dimensions: tuple[str, ...]

    def get_text(self, attribute: str) -> str:
        return " ".join(_decode_strings(self.attributes.get(attribute, ())))

    def get_numbers(self, *attributes: str) -> list[float]:
        """Return the values of the first of `attributes` that is numeric."""
        arrays = (np.ravel(self.attributes.get(attribute, ())) for attribute in attributes)
        return next((list(map(float, array)) for array in arrays if array.size and array.dtype.kind in "iuf"), [])


class Hdf5Format(ArrayFormat):
    """An HDF5 file, or a NetCDF file in the HDF5-based or the classic format. All are read by window."""

    def read_headers(self) -> list[ArrayHeader]:
        """Return the headers of the data variables in all groups."""
        with self._open_variables() as variables:
            coordinate_names = {
                name
                for variable in variables.values()
                for attribute in ("coordinates", "bounds")
                for name in variable.get_text(attribute).split()
            }
            return [
                _read_header(name, variables)
                for name, variable in variables.items()
                if is_raster_array(variable.data.shape or (), variable.data.dtype) and name not in coordinate_names
            ]

    @contextmanager
    def open_array(self, header: ArrayHeader) -> Iterator[Any]:
        """Yield the variable."""
        with self._open_variables() as variables:
            yield variables[header.variable].data

    @contextmanager
    def _open_variables(self) -> Iterator[dict[str, _Variable]]:
        with self.path.open("rb") as file:
            signature = file.read(4)
        if signature == b"CDF\x05":
            raise UserError(f"{self.path} has the unsupported NetCDF format CDF-5. Save it as NetCDF-4.")
        with self._open_classic_netcdf() if signature.startswith(b"CDF") else self._open_hdf5() as variables:
            yield variables

    @contextmanager
    def _open_hdf5(self) -> Iterator[dict[str, _Variable]]:
        import h5py

        variables = {}

        def add_variable(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                dimensions = tuple(axis[0].name.lstrip("/") if len(axis) else axis.label for axis in item.dims)
                variables[name] = _Variable(item, item.attrs, dimensions)

        with h5py.File(self.path, "r", locking=False) as file:  # network file systems often cannot lock
            file.visititems(add_variable)
            yield variables

    @contextmanager
    def _open_classic_netcdf(self) -> Iterator[dict[str, _Variable]]:
        from scipy.io import netcdf_file

        # Unlike netcdf_file.close, closing the stream is valid while arrays refer to the memory map.
        with self.path.open("rb") as stream:
            file = netcdf_file(stream, mmap=True)
            yield {
                name: _Variable(item.data, item._attributes, item.dimensions) for name, item in file.variables.items()
            }


def _decode_strings(value: Any) -> list[str]:
    """Return the strings of an attribute or a coordinate array, and none if it is numeric."""
    array = np.asarray(value)
    if array.ndim == 2 and array.dtype == "S1":  # classic NetCDF stores strings as rows of characters
        array = np.array([b"".join(row) for row in array.tolist()])
    items = (item for item in array.ravel().tolist() if isinstance(item, str | bytes))
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _read_header(name: str, variables: Mapping[str, _Variable]) -> ArrayHeader:
    variable = variables[name]
    header = ArrayHeader(
        name, tuple(variable.data.shape), _read_band_metadata(variable), _read_band_values(variable, variables)
    )
    row_axis, column_axis = (_find_axis(variable, variables, names) for names in (_Y_NAMES, _X_NAMES))
    if row_axis is None or column_axis is None:
        return header
    header = replace(header, spatial_axes=(row_axis, column_axis))
    x_spacing, y_spacing = (_read_spacing(variables.get(variable.dimensions[axis])) for axis in (column_axis, row_axis))
    if x_spacing is None or y_spacing is None:
        # GDAL writes its rows from the bottom up even without coordinates.
        return replace(header, is_bottom_up=variable.get_text("long_name").startswith("GDAL Band Number"))
    (first_x, x_step), (first_y, y_step) = x_spacing, y_spacing
    crs = _read_crs(name, variables, variable.dimensions[column_axis])
    if crs is None and x_step == y_step == 1 and max(abs(first_x), abs(first_y)) <= _MAX_PIXEL_INDEX:
        return header
    top_y = max(first_y, first_y + y_step * (header.shape[row_axis] - 1))
    transform = (x_step, 0.0, first_x - x_step / 2, 0.0, -abs(y_step), top_y + abs(y_step) / 2)
    return replace(header, is_bottom_up=y_step > 0, transform=transform, crs=crs)


def _read_band_metadata(variable: _Variable) -> BandMetadata:
    dtype, nodata = variable.data.dtype, next(iter(variable.get_numbers(*_NODATA_ATTRIBUTES)), None)
    if dtype.kind == "i" and variable.get_text("_Unsigned").lower() == "true":
        dtype = np.dtype(f"u{dtype.itemsize}")
        nodata = nodata and nodata % 2 ** (8 * dtype.itemsize)
    scale, offset = (next(iter(variable.get_numbers(name)), 0.0) for name in ("scale_factor", "add_offset"))
    # rioxarray calls a variable band_1, and stores its description in long_name.
    name = variable.get_text("long_name")
    return BandMetadata(dtype.name, nodata, scale or 1.0, offset, name if is_band_name(name) else None)


def _read_band_values(variable: _Variable, variables: Mapping[str, _Variable]) -> dict[str, Sequence[Any]]:
    """Return the attributes that may have one value per band. The plural names are those of rioxarray."""
    return {
        "name": _read_band_names(variable, variables),
        "scale": [scale or 1.0 for scale in variable.get_numbers("scales", "scale_factor")],
        "offset": variable.get_numbers("offsets", "add_offset"),
    }


def _get_axis_names(dimension: str, variables: Mapping[str, _Variable]) -> set[str]:
    """Return the lowercase name of a dimension, with the `axis` and `standard_name` of its coordinates."""
    names = [dimension.rpartition("/")[2]]
    if coordinates := variables.get(dimension):
        names += map(coordinates.get_text, ("axis", "standard_name"))
    return set(map(str.lower, names))


def _find_axis(variable: _Variable, variables: Mapping[str, _Variable], names: set[str]) -> int | None:
    axes = [axis for axis, dimension in enumerate(variable.dimensions) if names & _get_axis_names(dimension, variables)]
    return axes[-1] if axes else None


def _read_band_names(variable: _Variable, variables: Mapping[str, _Variable]) -> tuple[str, ...]:
    """Return the string coordinates of an axis, or else a list in `long_name` or `band_names`."""
    candidates = [_decode_strings(variables[name].data[...]) for name in variable.dimensions if name in variables]
    candidates += [_decode_strings(variable.attributes.get(name, ())) for name in ("long_name", "band_names")]
    return next((tuple(names) for names in candidates if len(names) > 1), ())


def _read_spacing(coordinates: _Variable | None) -> tuple[float, float] | None:
    """Return the first value and the step of evenly spaced coordinates, or None if an axis has none."""
    if coordinates is None or coordinates.get_text("NAME").startswith(_NO_COORDINATES_PREFIX):
        return None
    if coordinates.data.dtype.kind not in "iuf" or coordinates.data.ndim != 1 or len(coordinates.data) < 2:
        return None
    packing = _read_band_metadata(coordinates)
    values = np.asarray(coordinates.data[...], dtype=np.float64) * packing.scale + packing.offset
    if coordinates.get_text("units").lower() in _KILOMETER_UNITS:
        values *= 1000
    expected_values, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    is_even = abs(values - expected_values).max() < _MAX_COORDINATE_ERROR_PIXELS * abs(step)
    return (float(values[0]), float(step)) if is_even else None


def _read_crs(name: str, variables: Mapping[str, _Variable], x_dimension: str) -> str | None:
    group = name[: name.rfind("/") + 1]
    # xarray drops the grid_mapping attribute in arithmetic, but keeps rioxarray's spatial_ref variable.
    mapping_name = variables[name].get_text("grid_mapping") or "spatial_ref"
    if mapping := variables.get(group + mapping_name) or variables.get(mapping_name):
        attributes = {key: mapping.get_text(key) or np.ravel(mapping.attributes[key]) for key in mapping.attributes}
        items = [(key, value if isinstance(value, str) else tuple(value.tolist())) for key, value in attributes.items()]
        if crs := _parse_grid_mapping(tuple(items)):
            return crs
    is_longitude = _get_axis_names(x_dimension, variables) & {"lon", "long", "longitude"}
    return LONGITUDE_LATITUDE if is_longitude else None


@lru_cache(maxsize=64)
def _parse_grid_mapping(attributes: tuple[tuple[str, Any], ...]) -> str | None:
    from pyproj import CRS

    values = {key: value[0] if isinstance(value, tuple) and len(value) == 1 else value for key, value in attributes}
    if values.keys().isdisjoint({"crs_wkt", "spatial_ref", "grid_mapping_name"}):
        return None
    crs = CRS.from_cf(values)
    return crs.to_wkt() if crs.is_geographic or crs.is_projected else None
