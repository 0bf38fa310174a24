"""Reading imagery from a raster: band selection, nodata masking, calibration, and resampling to the scene's grid."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.alpha import decide_alpha_mask, find_alpha_index, get_visible_mask
from rslossbench.data.io.band_names import BandNames, find_band_index, get_band_names
from rslossbench.data.io.calibration import Calibration, select_unit
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import NODATA_THRESHOLD, BandMetadata, OrientationMode, PixelWindow, RasterSource
from rslossbench.data.io.warp import GridPair, warp_values
from rslossbench.errors import UserError

_DECODED_DTYPES = {"float64": "float32", "float16": "float32", "bool": "uint8"}
_PALETTE_BANDS = tuple(BandMetadata("uint8", color=color) for color in ("red", "green", "blue"))
_MAX_LISTED_NAMES = 16
_SAMPLED_ROW_COUNT = 32
_SAMPLED_PIXELS_PER_ROW = 256


@dataclass(frozen=True)
class Reading:
    """Options for reading imagery, which supplement or override the metadata of its file.

    Args:
        bands: The bands to read, in output order, by name or counted from 1. None reads all bands except an alpha mask,
            in the order of the other imagery if both name their bands.
        nodata: The nodata value, as stored. None uses the values that the file declares.
        alpha: Whether the last band is an alpha channel. None means true for a band that is tagged as alpha, unless its
            values are those of imagery.
        scale: A factor that converts the stored values to the units of the other imagery. It replaces the scale that
            the file declares.
        offset: A number that is added after scaling. It replaces the offset that the file declares.
        orientation: Whether to "apply" or "ignore" the orientation tags of the image and, for a scene's first modality,
            of the mask. None applies them, but rejects a tagged JPEG.
    """

    bands: tuple[int | str, ...] | None = None
    nodata: float | None = None
    alpha: bool | None = None
    scale: float | None = None
    offset: float | None = None
    orientation: OrientationMode | None = None


@dataclass(frozen=True, eq=False)
class ImageReader:
    """Reads one modality of a scene by rows of `grid_pair.grid`.

    The optional attributes hold decisions that depend on the other imagery of a dataset or a run. By default, they are
    derived from `raster` alone.

    Attributes:
        raster: The stored imagery, on any grid that can be aligned with the scene's.
        reading: The read options. `reading.scale` is not applied here, but during normalization, and
            `reading.orientation` must already be applied to `raster`.
        grid_pair: The scene's grids.
        has_alpha_mask: Whether the band that is tagged as alpha is a mask, unless `reading` decides that.
        matched_indices: The zero-based indices of the bands to read, which replace `reading.bands`.
        matched_calibration: The conversion of the selected bands, which replaces the declared one.
    """

    raster: RasterSource
    reading: Reading
    grid_pair: GridPair
    has_alpha_mask: bool | None = None
    matched_indices: tuple[int, ...] | None = None
    matched_calibration: Calibration | None = None

    @property
    def identity(self) -> list[Any]:
        """A JSON-serializable value that determines the decoded imagery."""
        # Omitting unset options keeps the hashes stable when a field is added to Reading.
        options = {name: value for name, value in vars(self.reading).items() if value is not None}
        if self.alpha_index is not None:
            options["alpha_band"] = [self.alpha_index, self.raster.metadata.is_lossy]
        if self.matched_indices is not None:
            options["matched_indices"] = self.matched_indices
        if not self.calibration.is_identity:
            options["calibration"] = astuple(self.calibration)
        return [self.raster.content_hash, options, self._source_grid.identity, self.grid_pair.grid.identity]

    @cached_property
    def content_key(self) -> str:
        """The hash of `identity`."""
        return hash_json(self.identity)

    @cached_property
    def undecided_alpha_index(self) -> int | None:
        """The index of the band that is tagged as alpha, unless `reading` decides whether it is a mask."""
        return find_undecided_alpha_index(self.raster, self.reading)

    @cached_property
    def alpha_index(self) -> int | None:
        """The zero-based index of the band that is read as a mask, if any."""
        metadata = self.raster.metadata
        if self.reading.alpha:
            return metadata.band_count - 1 if metadata.band_count > 1 else None
        if self.undecided_alpha_index is None:
            return None
        is_mask = decide_alpha_mask([self.raster]) if self.has_alpha_mask is None else self.has_alpha_mask
        return self.undecided_alpha_index if is_mask or (is_mask is None and metadata.has_alpha) else None

    @cached_property
    def band_indices(self) -> tuple[int, ...]:
        """The zero-based indices of the selected bands, in output order."""
        if self.matched_indices is not None:
            return self.matched_indices
        available_indices = [index for index in range(len(self._bands)) if index != self.alpha_index]
        if not self.reading.bands:
            return tuple(available_indices)
        indices = _find_band_indices(self.raster, self.reading.bands)
        for band, index in zip(self.reading.bands, indices, strict=True):
            if index == self.alpha_index or not 0 <= index < len(self._bands):
                raise UserError(f"{self.raster.name} has no band {band}: its bands are 1 to {len(available_indices)}.")
        return indices

    @property
    def band_count(self) -> int:
        """The number of selected bands."""
        return len(self.band_indices)

    @property
    def stored_band_names(self) -> BandNames:
        """The names of all bands."""
        return get_band_names(self._bands)

    @cached_property
    def band_names(self) -> BandNames:
        """The names of the selected bands."""
        return self.stored_band_names.select(self.band_indices)

    @cached_property
    def declared_calibration(self) -> Calibration:
        """The scale and offset that the file declares for the selected bands."""
        return Calibration.from_bands([self._bands[index] for index in self.band_indices])

    @cached_property
    def calibration(self) -> Calibration:
        """The conversion from stored to decoded values, which `reading.scale` then multiplies."""
        scale, offset = self.reading.scale, self.reading.offset
        calibration = self.matched_calibration or self.declared_calibration
        if scale is not None and self.matched_calibration is None:
            calibration = calibration.divide(select_unit([calibration], scale))
        return calibration if offset is None else calibration.replace_offset(offset / (scale or 1))

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        """The data type of the selected bands before calibration."""
        return _get_decoded_dtype(frozenset(self._bands[index].dtype for index in self.band_indices))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The data type of the decoded values."""
        return self.stored_dtype if self.calibration.is_identity else np.dtype(np.float32)

    @property
    def range_dtype(self) -> np.dtype[Any]:
        """The data type whose value range the decoded values have. An offset does not change the range."""
        return self.dtype if self.calibration.has_scale else self.stored_dtype

    @property
    def scale_unit(self) -> float:
        """The decoded value of one stored step, which converts a factor for decoded values to a `reading.scale`."""
        return select_unit([self.calibration])

    @property
    def values_per_row(self) -> float:
        """The approximate number of stored values that are read per output row."""
        read_cost = self.grid_pair.estimate_read_cost(self._source_grid)
        return self.grid_pair.grid.width * self.raster.metadata.band_count * read_cost

    @contextmanager
    def open(self) -> Iterator[Callable[[slice], PixelWindow]]:
        """Open the raster.

        Yields:
            A function from a slice of rows to the values, of shape [rows, W, bands], and the validity mask, of shape
            [rows, W]. The mask is None, for every slice, if no pixel of the raster can be nodata.
        """
        with self.raster.open() as read_window:

            def read_rows(rows: slice) -> PixelWindow:
                return self._decode_window(*read_window(rows, slice(None)))

            def read_float_window(rows: slice, columns: slice) -> NDArray[np.float32]:
                values, valid_mask = self._decode_window(*read_window(rows, columns))
                values = values.astype(np.float32)
                if valid_mask is not None:
                    values[~valid_mask] = np.nan
                return values

            def read_resampled_rows(rows: slice) -> PixelWindow:
                target_grid = self.grid_pair.grid.get_window(rows)
                values = warp_values(read_float_window, self.band_count, self._source_grid, target_grid)
                valid_mask = _is_true_in_all_bands(~np.isnan(values))
                np.nan_to_num(values, copy=False)
                return (values if self.dtype.kind == "f" else values.round()).astype(self.dtype, order="C"), valid_mask

            yield read_rows if self._source_grid == self.grid_pair.grid else read_resampled_rows

    def sample_stored_values(self) -> NDArray[np.float64]:
        """Return the [N, bands] values of evenly spaced valid pixels, before calibration and resampling."""
        grid = self.raster.metadata.grid
        reader = replace(
            self,
            reading=replace(self.reading, offset=None),
            grid_pair=GridPair(grid, grid),
            matched_calibration=Calibration.make_identity(self.band_count),
        )
        samples = []
        with reader.open() as read_rows:
            for row in get_evenly_spaced_indices(grid.height, _SAMPLED_ROW_COUNT):
                pixels, valid_mask = read_rows(slice(row, row + 1))
                valid_pixels = pixels[0] if valid_mask is None else pixels[valid_mask]
                samples.append(valid_pixels[get_evenly_spaced_indices(len(valid_pixels), _SAMPLED_PIXELS_PER_ROW)])
        values = np.concatenate(samples, dtype=np.float64)
        return values[values.any(axis=1)]  # undeclared fill is usually zero

    @cached_property
    def _source_grid(self) -> Grid:
        return self.grid_pair.align_grid(self.raster.metadata.grid, self.raster.name)

    @cached_property
    def _bands(self) -> tuple[BandMetadata, ...]:
        return _get_selectable_bands(self.raster)

    @cached_property
    def _band_selector(self) -> list[int] | slice:
        """`band_indices` as a NumPy index. It is a slice if possible, which avoids a copy."""
        return slice(self.band_count) if self.band_indices == tuple(range(self.band_count)) else [*self.band_indices]

    def _decode_window(self, raw_values: NDArray[Any], file_mask: NDArray[np.bool_] | None) -> PixelWindow:
        """Select and calibrate the bands, and combine all sources of nodata into one validity mask."""
        metadata = self.raster.metadata
        valid_masks = [] if file_mask is None else [file_mask]
        if self.alpha_index is not None:
            valid_masks.append(get_visible_mask(raw_values[..., self.alpha_index], metadata))
        values = raw_values[..., :1] if metadata.palette is not None else raw_values[..., self._band_selector]
        if values.dtype.kind == "f":
            max_magnitude = min(NODATA_THRESHOLD, float(np.finfo(values.dtype).max))
            valid_masks.append(_is_true_in_all_bands(abs(values) <= max_magnitude))
        valid_masks += self._iter_nodata_masks(raw_values, values)
        if metadata.palette is not None:
            values = metadata.palette.take(values[..., 0], axis=0, mode="clip")[..., self._band_selector]
        with np.errstate(over="ignore", invalid="ignore"):
            if not self.calibration.is_identity:
                values = self.calibration.apply(values)
            return values.astype(self.dtype, copy=False), np.logical_and.reduce(valid_masks) if valid_masks else None

    def _iter_nodata_masks(self, raw_values: NDArray[Any], values: NDArray[Any]) -> Iterator[NDArray[np.bool_]]:
        """Yield a validity mask for each nodata value. `values` are the selected bands of `raw_values`."""
        metadata = self.raster.metadata
        bands = metadata.bands
        if self.reading.nodata is None and metadata.transparent_indices:
            yield ~np.isin(raw_values[..., 0], metadata.transparent_indices)
        if self.reading.nodata is None and metadata.has_joint_nodata:
            yield ~_is_true_in_all_bands(raw_values == [band.nodata for band in bands])
            return
        positions_by_nodata: dict[float, list[int]] = defaultdict(list)
        for position, index in enumerate([0] if metadata.palette is not None else self.band_indices):
            nodata = bands[index].nodata if self.reading.nodata is None else self.reading.nodata
            if nodata is not None and abs(nodata) < NODATA_THRESHOLD:
                # `values` may have a wider data type than the band.
                is_float32 = bands[index].dtype == "float32"
                positions_by_nodata[float(np.float32(nodata)) if is_float32 else nodata].append(position)
        for nodata, positions in positions_by_nodata.items():
            band_values = values if len(positions) == values.shape[2] else values[..., positions]
            if nodata in (0, 255):  # unlike -9999, these values also occur in single bands of valid pixels
                yield ~_is_true_in_all_bands(band_values == nodata)
            else:
                yield _is_true_in_all_bands(band_values != nodata)


def find_undecided_alpha_index(raster: RasterSource, reading: Reading) -> int | None:
    """Return the index of the band that is tagged as alpha, unless `reading` sets `alpha` or selects that band."""
    index = None if reading.alpha is not None else find_alpha_index(raster.metadata)
    return None if index is None or index in _find_band_indices(raster, reading.bands or ()) else index


@cache
def _get_decoded_dtype(stored_dtypes: frozenset[str]) -> np.dtype[Any]:
    name = np.result_type(*stored_dtypes).name
    return np.dtype(_DECODED_DTYPES.get(name, name))


def _get_selectable_bands(raster: RasterSource) -> tuple[BandMetadata, ...]:
    return raster.metadata.bands if raster.metadata.palette is None else _PALETTE_BANDS


def _find_band_indices(raster: RasterSource, selection: Sequence[int | str]) -> tuple[int, ...]:
    """Return the zero-based index of each band number or name."""
    bands = _get_selectable_bands(raster)
    indices = []
    for band in selection:
        index = find_band_index(bands, band) if isinstance(band, str) else band - 1
        if index is None:
            names = [name for band_metadata in bands if (name := band_metadata.name or band_metadata.color)]
            declared = f"its band names are {', '.join(names[:_MAX_LISTED_NAMES])}" if names else "it names no band"
            raise UserError(
                f"{raster.name} has no band {band!r}: {declared}. Give band numbers in bands (predict: --bands)."
            )
        indices.append(index)
    return tuple(indices)


def _is_true_in_all_bands(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    # NumPy reduces a short last axis slowly.
    return np.asarray(flags.all(axis=2) if flags.shape[2] > 16 else np.moveaxis(flags, 2, 0).copy().all(axis=0))
