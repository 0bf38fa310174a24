"""Reads one modality of a new image as a run's dataset was read, and validates a sample of its values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.mosaic import format_mosaic_name
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.warp import GridPair
from rslossbench.data.normalization import compute_rescaling, select_range
from rslossbench.data.value_checks import ALL_RULES, IMAGE_RULES, ValueRule, find_value_mismatch
from rslossbench.data.value_profile import MAX_SPECKLE_BANDS
from rslossbench.data.value_sampling import PixelValueSample, make_value_sample
from rslossbench.errors import UserError
from rslossbench.inference.input_matching import MatchedInput
from rslossbench.storage.schema import RunMetadata

_SAMPLED_ROW_COUNT = 32
_SAMPLED_PIXEL_COUNT = 8192
_MIN_PIXELS_PER_TILE = 8
_MAX_VALUES_IN_SINGLE_READ = 2**20  # up to this size, one read is faster than one per sampled row


@dataclass(frozen=True)
class ReadOverrides:
    """The user's options that override how the run's dataset read its imagery.

    Attributes:
        readings: The fields of `Reading`, by modality.
        pixel_size_m: The pixel size of images without a georeference.
        like: The name of the source whose read options apply.
        check_values: Whether to reject values that appear to be in other units than the training imagery's.
    """

    readings: Mapping[str, Mapping[str, Any]]
    pixel_size_m: float | None
    like: str | None
    check_values: bool


class Preprocessor:
    """Matches one raster to the training imagery of a run.

    Args:
        metadata: The config.json of the run.
        modality: The modality of `raster`.
        raster: The image.
        overrides: The user's read options.

    Attributes:
        raster: The image, in the axis order and orientation in which it is read.
        pixel_size_m: Its pixel size according to the user or the run's dataset, used if it has no georeference.
        warnings: The assumptions that `create_reader` has made about its bands.
    """

    def __init__(self, metadata: RunMetadata, modality: str, raster: RasterSource, overrides: ReadOverrides) -> None:
        self._metadata, self._modality, self._overrides = metadata, modality, overrides
        band_counts = {metadata.bands[modality], *(spec.file_bands for spec in metadata.inputs.kinds[modality])}
        raster = raster.resolve_axis_order(lambda height, width, band_count: band_count in band_counts)
        options = overrides.readings.get(modality, {})
        overridden_fields = [*options, "pixel_size_m"] if overrides.pixel_size_m else list(options)
        self._input = MatchedInput(metadata, modality, raster, options, overrides.like, overridden_fields)
        self.raster, self.warnings = self._input.raster, self._input.warnings
        self.pixel_size_m = overrides.pixel_size_m or self._input.spec.pixel_size_m

    def create_reader(self, grids: GridPair) -> ImageReader:
        """Return a reader of the run's bands on `grids.grid`. Raise `UserError` if the image lacks them."""
        reader = self._input.create_reader(grids)
        _validate_band_count(reader, self._metadata.bands[self._modality])
        return reader

    def compute_rescaling(self, readers: Sequence[ImageReader]) -> NDArray[np.float32]:
        """Return the [2, bands] gain and offset for results of `create_reader`.

        Args:
            readers: The reader of `raster`, and those of any other tiles with the same `get_encoding`.

        Raises:
            UserError: If a file is truncated, or the values are in other units than the training imagery's.
        """
        reader, range_index = readers[0], self._input.spec.value_range
        ranges, scale = self._metadata.inputs.value_ranges[self._modality], reader.reading.scale
        is_8_bit = reader.dtype == np.uint8 and scale is None
        if range_index is not None and (
            not self._checks_values or (is_8_bit and "uint8" in ranges[range_index].dtypes)
        ):
            for tile_reader in readers:
                _read_last_row(get_native_reader(tile_reader))
            return compute_rescaling(ranges, range_index, scale)
        if len(readers) == 1:
            sample = _make_sample(reader.raster.name, reader, _sample_values(get_native_reader(reader)))
        else:
            sample = self._sample_tiles(readers)
        return compute_rescaling(ranges, self._select_range(sample, scale, ALL_RULES), scale)

    def get_encoding(self, reader: ImageReader) -> Hashable:
        """Return a value that is equal for tiles whose values are presumed to have the same units."""
        return self._input.spec.value_range, reader.dtype, reader.reading.scale, reader.calibration

    @property
    def _checks_values(self) -> bool:
        # --scale 1 states that the units are the same.
        return self._overrides.check_values and self._overrides.readings.get(self._modality, {}).get("scale") != 1

    def _sample_tiles(self, readers: Sequence[ImageReader]) -> PixelValueSample:
        """Pool the tiles. One tile may show a single land cover, so only `IMAGE_RULES` apply to it."""
        parts, part_size = [], max(_MIN_PIXELS_PER_TILE, _SAMPLED_PIXEL_COUNT // len(readers))
        for reader in readers:
            values = _sample_values(get_native_reader(reader))
            self._select_range(_make_sample(reader.raster.name, reader, values), reader.reading.scale, IMAGE_RULES)
            parts.append(values[:, get_evenly_spaced_indices(values.shape[1], part_size)])
        name = format_mosaic_name([reader.raster for reader in readers])
        return _make_sample(name, readers[0], np.concatenate(parts, axis=1))

    def _select_range(self, sample: PixelValueSample, scale: float | None, rules: Sequence[ValueRule]) -> int:
        """Return the index of the value range of `sample`, and raise `UserError` if it violates one of `rules`."""
        ranges, range_index = self._metadata.inputs.value_ranges[self._modality], self._input.spec.value_range
        if range_index is None:
            range_index = select_range(ranges, sample)
        expected = ranges[range_index].profile
        if self._checks_values and (mismatch := find_value_mismatch(sample.profile, expected, rules)):
            name = sample.name if scale is None else f"{sample.name}, multiplied by {scale:g},"
            imagery = f"{self._modality} imagery" if len(self._metadata.bands) > 1 else "imagery"
            expected_name, override = f"the run's training {imagery}", "pass --no-check-values"
            raise UserError(mismatch.format_message(name, expected_name, "--scale", sample.scale, override))
        return range_index


def get_native_reader(reader: ImageReader) -> ImageReader:
    """Return `reader` without the resampling to the trained pixel size."""
    return replace(reader, grid_pair=GridPair(reader.grid_pair.native, reader.grid_pair.native))


def _validate_band_count(reader: ImageReader, expected_count: int) -> None:
    if reader.band_count == expected_count:
        return
    if reader.band_count > expected_count:
        hint = "Select them with --bands, or pass --alpha if the last band is transparency."
    else:
        hint = "Use an image with the bands of the training imagery, or stack several, as in before.tif,after.tif."
    raise UserError(f"{reader.raster.name} has {reader.band_count} bands, but the run needs {expected_count}. {hint}")


def _read_last_row(reader: ImageReader) -> None:
    """Raise `UserError` for a truncated file now, before any map is written."""
    height = reader.grid_pair.grid.height
    with reader.open() as read_rows:
        read_rows(slice(height - 1, height))


def _make_sample(name: str, reader: ImageReader, values: NDArray[np.float32]) -> PixelValueSample:
    """Create a sample from a result of `_sample_values`."""
    # Speckle depends on the pixel size, so that of the native grid is not comparable with the training imagery's.
    has_speckle = reader.band_count <= MAX_SPECKLE_BANDS and reader.grid_pair.grid == reader.grid_pair.native
    return make_value_sample(name, reader, values[0], values[1] if has_speckle else None)


def _sample_values(reader: ImageReader) -> NDArray[np.float32]:
    """Return evenly spaced valid pixels and the next valid pixel of each, as an array of shape [2, N, bands]."""
    height = reader.grid_pair.grid.height
    with reader.open() as read_rows:

        def sample_rows(rows: slice, max_count: int) -> NDArray[np.float32]:
            pixels, valid_mask = read_rows(rows)
            valid_pixels = pixels.reshape(-1, reader.band_count) if valid_mask is None else pixels[valid_mask]
            indices = np.array(get_evenly_spaced_indices(len(valid_pixels), max_count), dtype=np.intp)
            return np.array([valid_pixels[indices], valid_pixels.take(indices + 1, 0, mode="wrap")], dtype=np.float32)

        samples = []
        if height * reader.values_per_row > _MAX_VALUES_IN_SINGLE_READ:
            for row in get_evenly_spaced_indices(height, _SAMPLED_ROW_COUNT):
                samples.append(sample_rows(slice(row, row + 1), _SAMPLED_PIXEL_COUNT // _SAMPLED_ROW_COUNT))
        # The data of a nearly empty image may lie between the sampled rows.
        for rows in iter_row_slices(height, reader.values_per_row):
            if any(sample.size for sample in samples):
                break
            samples.append(sample_rows(rows, _SAMPLED_PIXEL_COUNT))
    return np.concatenate(samples, axis=1)
