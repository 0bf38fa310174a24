"""The interface of a raster that is read by window, independent of its storage format."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench.data.io.grid import Grid
from rslossbench.errors import UserError
from rslossbench.limits import MAX_BANDS

type PixelWindow = tuple[NDArray[Any], NDArray[np.bool_] | None]
"""Values of shape [H, W, bands], and a validity mask of shape [H, W] or None if there is no mask."""
type WindowReader = Callable[[slice, slice], PixelWindow]
"""A function that reads the window with the given rows and columns."""
type ShapePredicate = Callable[[int, int, int], bool]
"""A function that returns whether a height, width and band count are plausible."""
type OrientationMode = Literal["apply", "ignore"]

NODATA_THRESHOLD = 1e30
"""The magnitude above which a value is nodata. Many tools write ±3.4e38 for nodata without declaring it."""
UPRIGHT = 1
"""The value of an orientation tag for pixels that are stored as they are displayed."""


@dataclass(frozen=True)
class BandMetadata:
    """What a file declares about one band.

    Attributes:
        dtype: NumPy name of the band's own data type.
        nodata: The stored value that marks missing data.
        scale: The factor in `physical value = stored value * scale + offset`.
        offset: The addend in that formula.
        name: The band's description.
        color: The name of a `rasterio.enums.ColorInterp`, such as "red" or "alpha". None for gray or undefined.
    """

    dtype: str
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    name: str | None = None
    color: str | None = None


@dataclass(frozen=True, eq=False)
class RasterMetadata:
    """The properties of a raster that are available without reading its pixels.

    Attributes:
        grid: Size and georeference.
        band_count: Number of stored bands, including an alpha band.
        dtype: NumPy name of the data type of the windows that are read. It can represent the values of every band.
        nodata: The nodata value that the file declares for its first band.
        palette: RGB colors of shape [entries, 3], if the values are palette indices.
        has_alpha: Whether the format declares the last band to be an alpha channel.
        tags: Dataset-level metadata.
        declared_bands: One entry per band, or none if every band has only `dtype` and `nodata`. Read it as `bands`.
        transparent_indices: The entries of `palette` that are transparent.
        has_joint_nodata: Whether the bands' nodata values form one color, as a PNG's transparent color does.
        is_lossy: Whether compression has altered the values of an alpha band.
        has_inferred_crs: Whether the CRS comes from a `.prj` file that GDAL ignores, the path or the user.
        orientation: The orientation tag, 1 to 8, that is applied to `grid` and to the windows that are read.
    """

    grid: Grid
    band_count: int
    dtype: str
    nodata: float | None = None
    palette: NDArray[np.uint8] | None = None
    has_alpha: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    declared_bands: tuple[BandMetadata, ...] = ()
    transparent_indices: tuple[int, ...] = ()
    has_joint_nodata: bool = False
    is_lossy: bool = False
    has_inferred_crs: bool = False
    orientation: int = UPRIGHT

    @classmethod
    def from_bands(cls, grid: Grid, bands: Sequence[BandMetadata], **fields: Any) -> Self:
        """Create the metadata of a raster with one or more `bands`. `fields` are further attributes."""
        dtypes = sorted({band.dtype for band in bands})
        # NumPy has no equivalent of GDAL's complex integers. `RasterSource.metadata` rejects them by name.
        dtype = next((name for name in dtypes if name.startswith("complex")), None) or np.result_type(*dtypes).name
        return cls(grid, len(bands), dtype, bands[0].nodata, declared_bands=tuple(bands), **fields)

    @property
    def bands(self) -> tuple[BandMetadata, ...]:
        """The metadata of each stored band."""
        return self.declared_bands or (BandMetadata(self.dtype, self.nodata),) * self.band_count


class RasterSource(ABC):
    """A lazily read raster. Subclasses implement `_read_metadata`, `_get_identity` and `open`.

    Attributes:
        name: The name of the raster in error messages.
    """

    name: str

    @property
    def exists(self) -> bool:
        """Whether the raster's files are present."""
        return True

    @property
    def content_version(self) -> str | None:
        """Text that changes with the metadata or the pixels and is known without reading them, or else None."""
        return None

    @cached_property
    def metadata(self) -> RasterMetadata:
        """The metadata. Raises `UserError` if the raster is unreadable, empty, too large or not real-valued."""
        metadata = self._read_metadata()
        metadata.grid.validate_size(self.name)
        if metadata.band_count > MAX_BANDS:
            raise UserError(f"{self.name} has {metadata.band_count:,} bands; the limit is {MAX_BANDS:,}.")
        if 0 in (metadata.band_count, *metadata.grid.shape):
            raise UserError(f"{self.name} has no pixels.")
        if not metadata.dtype.startswith(("bool", "int", "uint", "float")):
            raise UserError(f"{self.name} has the data type {metadata.dtype}. Convert its values to real numbers.")
        return metadata

    @cached_property
    def content_hash(self) -> str:
        """A hash of the content that does not depend on the path."""
        return hash_json(self._get_identity())

    def resolve_axis_order(self, is_valid_shape: ShapePredicate) -> "RasterSource":
        """Return the raster with the axis order that satisfies `is_valid_shape`, if its format does not define one."""
        return self

    def with_orientation(self, mode: OrientationMode | None) -> "RasterSource":
        """Return the raster with its orientation tag applied or ignored. None keeps the present behavior."""
        return self

    def without_declarations(self) -> "RasterSource":
        """Return the raster without its per-band metadata, per-band masks and orientation tag."""
        return self

    @abstractmethod
    def open(self) -> AbstractContextManager[WindowReader]:
        """Return a context manager that yields a reader of the stored values."""

    @abstractmethod
    def _read_metadata(self) -> RasterMetadata:
        """Read the metadata, without validating it."""

    @abstractmethod
    def _get_identity(self) -> Any:
        """Return a JSON-serializable value that changes whenever the content does."""


class ArrayRaster(RasterSource):
    """An in-memory array of shape [H, W] or [H, W, bands]."""

    def __init__(self, array: NDArray[Any], name: str) -> None:
        self.array = array
        self.name = name

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        """Yield a reader that returns views of the array."""
        yield make_window_reader(self.array)

    def _read_metadata(self) -> RasterMetadata:
        return get_array_metadata(self.array.shape, self.array.dtype.name, self.name)

    def _get_identity(self) -> Any:
        digest = hashlib.sha256(np.ascontiguousarray(self.array).data).hexdigest()
        return [self.array.shape, self.array.dtype.str, digest]


class MissingRaster(RasterSource):
    """A placeholder for a modality whose files are absent. Only a run that reads it fails, with `error_message`."""

    def __init__(self, error_message: str) -> None:
        self.name = self.error_message = error_message

    @property
    def exists(self) -> bool:
        """Always False."""
        return False

    @property
    def content_version(self) -> str:
        """The error message."""
        return self.error_message

    def _raise_error(self) -> NoReturn:
        raise UserError(self.error_message)

    _read_metadata = _get_identity = open = _raise_error


def get_array_metadata(shape: tuple[int, ...], dtype: str, name: str) -> RasterMetadata:
    """Return the metadata of an array of shape [H, W] or [H, W, bands]. Raise `UserError` for any other rank."""
    if len(shape) not in (2, 3):
        raise UserError(f"{name} has the shape {list(shape)}; expected [rows, columns] or [rows, columns, bands].")
    return RasterMetadata(Grid(shape[0], shape[1]), shape[2] if len(shape) == 3 else 1, dtype)


def make_window_reader(array: NDArray[Any]) -> WindowReader:
    """Return a reader of an array of shape [H, W] or [H, W, bands]."""
    return lambda rows, columns: (np.atleast_3d(np.asarray(array[rows, columns])), None)
