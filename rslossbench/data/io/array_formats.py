"""Access to the arrays of NumPy and MATLAB files, and the interface that other array formats implement."""

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rslossbench.data.io.raster import BandMetadata, RasterMetadata
from rslossbench.errors import UserError
from rslossbench.limits import MAX_IN_MEMORY_ARRAY_BYTES

_NUMERIC_KINDS = "biufc"
_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "bool"}


@dataclass(frozen=True)
class ArrayHeader:
    """What a file declares about one array.

    Attributes:
        variable: The array's name, which is empty in a format that holds one array.
        shape: The stored shape.
        band: The data type, nodata value, scale and offset of every band.
        band_values: The values of each band, by field of `BandMetadata`. They replace those of `band`.
        spatial_axes: The indices of the row axis and the column axis, if the file names its axes.
        usual_bands_first: The axis order by the format's convention, which applies unless only the other is valid.
        is_bottom_up: Whether the rows are stored from south to north. They are read in reverse.
        transform: The affine coefficients of the raster as it is read.
        crs: The CRS of `transform`.
    """

    variable: str
    shape: tuple[int, ...]
    band: BandMetadata
    band_values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    spatial_axes: tuple[int, int] | None = None
    usual_bands_first: bool | None = None
    is_bottom_up: bool = False
    transform: tuple[float, ...] | None = None
    crs: str | None = None

    def get_bands(self, band_count: int) -> list[BandMetadata]:
        """Return the metadata of each band. An entry of `band_values` with another length is ignored."""
        columns = {name: values for name, values in self.band_values.items() if len(values) == band_count}
        return [
            replace(self.band, **{name: values[index] for name, values in columns.items()})
            for index in range(band_count)
        ]


class ArrayFormat(ABC):
    """The arrays of one file. Methods raise the exceptions of the format's library."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def read_headers(self) -> list[ArrayHeader]:
        """Return the header of each array that can be a raster."""

    @abstractmethod
    def open_array(self, header: ArrayHeader) -> AbstractContextManager[Any]:
        """Return a context manager that yields an object that is indexed by one integer or slice per stored axis."""

    def complete_metadata(self, metadata: RasterMetadata) -> RasterMetadata:
        """Return `metadata` with the properties that are available only once the axis order is known."""
        return metadata

    def _validate_in_memory_size(self, header: ArrayHeader) -> None:
        if math.prod(header.shape) * np.dtype(header.band.dtype).itemsize > MAX_IN_MEMORY_ARRAY_BYTES:
            raise UserError(
                f"{self.path} has the shape {list(header.shape)}, which exceeds the limit of "
                f"{MAX_IN_MEMORY_ARRAY_BYTES // 2**30} GiB for a file that is loaded in full. "
                "Save it as GeoTIFF, ENVI or .npy."
            )


def is_raster_array(shape: Sequence[int], dtype: np.dtype[Any]) -> bool:
    """Return whether an array is numeric and has at least two axes longer than 1."""
    return dtype.kind in _NUMERIC_KINDS and sum(length > 1 for length in shape) >= 2


@dataclass(frozen=True)
class MappedArray:
    """A contiguous array in a file. It is mapped for each read: a persistent map would keep every page resident."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    is_fortran_order: bool = False

    def __getitem__(self, index: Any) -> Any:
        array = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F" if self.is_fortran_order else "C")
        return np.array(array[index])


class NpyFormat(ArrayFormat):
    """A `.npy` file, which is memory-mapped."""

    def read_headers(self) -> list[ArrayHeader]:
        """Return the header of the only array."""
        array = np.load(self.path, mmap_mode="r")
        is_numeric = array.dtype.kind in _NUMERIC_KINDS
        return [ArrayHeader("", array.shape, BandMetadata(array.dtype.name))] if is_numeric else []

    @contextmanager
    def open_array(self, header: ArrayHeader) -> Iterator[Any]:
        """Yield the mapped array."""
        array = np.load(self.path, mmap_mode="r")
        yield MappedArray(self.path, array.dtype, array.offset, array.shape, array.flags.fnc)


class NpzFormat(ArrayFormat):
    """A `.npz` file, whose arrays are loaded in full."""

    def read_headers(self) -> list[ArrayHeader]:
        """Return the headers without decompressing the values."""
        headers = []
        with zipfile.ZipFile(self.path) as archive:
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as member:
                    if np.lib.format.read_magic(member) == (1, 0):
                        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                    else:
                        shape, _, dtype = np.lib.format.read_array_header_2_0(member)
                if is_raster_array(shape, dtype):
                    headers.append(ArrayHeader(name.removesuffix(".npy"), shape, BandMetadata(dtype.name)))
        return headers

    @contextmanager
    def open_array(self, header: ArrayHeader) -> Iterator[Any]:
        """Yield the loaded array."""
        self._validate_in_memory_size(header)
        with np.load(self.path) as archive:
            yield archive[header.variable]


class MatlabFormat(ArrayFormat):
    """A MAT file of version 5 or 7.3, whose arrays are loaded in full."""

    def read_headers(self) -> list[ArrayHeader]:
        """Return the headers of the numeric variables."""
        from pymatreader import whosmat

        return [
            ArrayHeader(variable, tuple(map(int, shape)), BandMetadata(_MATLAB_DTYPES.get(matlab_type, matlab_type)))
            for variable, shape, matlab_type in whosmat(self.path)
            if sum(length > 1 for length in shape) >= 2 and (matlab_type in _MATLAB_DTYPES or "int" in matlab_type)
        ]

    @contextmanager
    def open_array(self, header: ArrayHeader) -> Iterator[Any]:
        """Yield the loaded array."""
        from pymatreader import read_mat

        self._validate_in_memory_size(header)
        yield read_mat(self.path, [header.variable])[header.variable].reshape(header.shape)
