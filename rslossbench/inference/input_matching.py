"""Matches what a new image declares (alpha band, band names, units and orientation) to the imagery of a run."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.alpha import AlphaContent, classify_alpha_band, find_alpha_index
from rslossbench.data.io.band_names import (
    BandConflictError,
    BandNames,
    contradicts_default_tags,
    get_band_names,
    match_band_order,
)
from rslossbench.data.io.calibration import (
    REFLECTANCE_UNIT,
    Calibration,
    compute_log_ratio,
    compute_magnitude,
    excludes_offset,
    get_low_values,
    may_be_reflectance,
    select_unit,
)
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.warp import GridPair
from rslossbench.data.normalization import ValueRange
from rslossbench.errors import UserError
from rslossbench.storage.inputs import CalibrationSpec
from rslossbench.storage.schema import RunMetadata

_MAX_SAME_UNITS_LOG_RATIO = math.log(50)
_MIN_DISTANCE_RATIO = 2  # by which an assumed offset must bring the band means closer to those of the training imagery


class MatchedInput:
    """One modality of a new image, and how a run reads it.

    Args:
        metadata: The config.json of the run.
        modality: The modality of `raster`.
        raster: The image.
        options: The fields of `Reading` that the user sets.
        like: The name of the source whose read options apply, or None for all sources.
        overridden_fields: The keys of `options`, and "pixel_size_m" if the user sets it.

    Attributes:
        raster: The image in the orientation in which it is read.
        spec: How the run's dataset read similar files.
        warnings: The assumptions that `create_reader` has made.
    """

    def __init__(
        self,
        metadata: RunMetadata,
        modality: str,
        raster: RasterSource,
        options: Mapping[str, Any],
        like: str | None,
        overridden_fields: Collection[str],
    ) -> None:
        inputs = metadata.inputs
        self._uses_declarations, self._options = inputs.uses_declarations, options
        self._band_count, self._ranges = metadata.bands[modality], inputs.value_ranges[modality]
        self._specs, self._band_names = inputs.get_specs(modality, like), inputs.band_names.get(modality, BandNames())
        self.warnings: list[str] = []
        if not inputs.uses_declarations:
            raster = raster.without_declarations()
        orientation = options.get("orientation") or inputs.resolve_orientation(modality, raster, like)
        self.raster = raster.with_orientation(orientation)
        stored_names = get_band_names(self.raster.metadata.bands)
        self._named_indices = None if "bands" in options else stored_names.find_indices(self._band_names)
        fields = [*overridden_fields, "bands"] if self._named_indices else overridden_fields
        self.spec = inputs.resolve_read_spec(modality, self.raster, like, fields)

    def create_reader(self, grid_pair: GridPair) -> ImageReader:
        """Return a reader that yields the run's bands in its order and units. The caller validates the band count.

        Raises:
            UserError: If the image's declarations conflict with those of the training imagery, or are ambiguous.
        """
        reading = replace(self.spec.reading, **self._options)
        if self._named_indices:
            reading = replace(reading, bands=tuple(index + 1 for index in self._named_indices))
        reader = ImageReader(self.raster, reading, grid_pair)
        if not self._uses_declarations:
            return replace(reader, has_alpha_mask=True)  # only a format's own alpha band is still tagged
        reader = self._match_alpha(reader)
        if reader.band_count != self._band_count:
            return reader
        if "bands" not in self._options and not self._named_indices:
            reader = self._match_band_order(reader)
        return reader if "scale" in self._options else replace(reader, matched_calibration=self._match_units(reader))

    def _match_alpha(self, reader: ImageReader) -> ImageReader:
        metadata = self.raster.metadata
        alpha_index = find_alpha_index(metadata)
        if alpha_index is None or reader.reading.alpha is not None:
            return reader
        content = classify_alpha_band([self.raster])
        data_reader = replace(reader, has_alpha_mask=False)
        if alpha_index in data_reader.band_indices and data_reader.band_count == self._band_count:
            if content == AlphaContent.MASK and "bands" not in self._options:
                raise UserError(
                    f"Band {alpha_index + 1} of {self.raster.name} is an alpha mask, but the run needs it as imagery. "
                    "Use an image with the bands of the training imagery, or pass --no-alpha if that band is imagery."
                )
            return data_reader
        was_imagery = any(spec.file_bands == metadata.band_count and not spec.has_alpha_mask for spec in self._specs)
        is_mask = content == AlphaContent.MASK or (content != AlphaContent.IMAGERY and not was_imagery)
        if not reader.reading.bands and content != AlphaContent.IMAGERY:
            is_mask = True  # the run has no use for the band as imagery
        return replace(reader, has_alpha_mask=is_mask)

    def _match_band_order(self, reader: ImageReader) -> ImageReader:
        names = reader.band_names
        if names.standard_names and any(names.standard_names == spec.selected_names for spec in self._specs):
            return reader
        conflict_error = UserError(
            f"{self.raster.name} has the bands {names}, but the run was trained on {self._band_names}. "
            "Pass --bands with the numbers of the corresponding bands, in that order."
        )
        try:
            order = match_band_order(names, self._band_names)
        except BandConflictError:
            raise conflict_error from None
        if contradicts_default_tags(names, self._band_names):
            if not names.is_default:
                raise conflict_error
            self.warnings.append(
                f"{self.raster.name} has the bands {names}, and the run was trained on {self._band_names}. They are "
                "matched by position. Pass --bands to confirm or change that."
            )
        return (
            replace(reader, matched_indices=tuple(reader.band_indices[index] for index in order)) if order else reader
        )

    def _match_units(self, reader: ImageReader) -> Calibration | None:
        """Return the conversion to the units of the training imagery, or None for the declared one."""
        declared = reader.declared_calibration
        if not declared.is_identity:
            declared_specs = [
                spec.calibration for spec in self._specs if spec.calibration and spec.declares_calibration
            ]
            return declared.divide(declared_specs[0].unit) if declared_specs else self._select_unit(reader)
        specs = [spec for spec in self._specs if _has_similar_dtype(spec.dtype, self.raster.metadata.dtype)]
        if undeclared_specs := [spec for spec in specs if not spec.declares_calibration]:
            if not all(spec.calibration for spec in undeclared_specs):
                return None
            specs = undeclared_specs
        scale = reader.reading.scale
        calibration_specs = [spec.calibration for spec in specs if spec.calibration and spec.reading.scale == scale]
        return self._infer_calibration(reader, calibration_specs) if calibration_specs else None

    def _select_unit(self, reader: ImageReader) -> Calibration:
        """Decode a file with a calibration, in physical or stored units, for a run whose files declared none."""
        declared, scale = reader.declared_calibration, reader.reading.scale or 1
        values = reader.sample_stored_values()
        unit = select_unit([declared])
        physical, stored = declared.divide(scale), declared.divide(unit)
        has_stated_units = any(spec.reading.scale or spec.reading.offset for spec in self._specs)
        candidates = [physical, stored]
        if not has_stated_units and may_be_reflectance(declared, values):
            candidates.append(declared.divide(REFLECTANCE_UNIT))
        calibration = self._select_nearest(candidates, values, scale)
        if calibration is physical or has_stated_units or not len(values):
            return calibration
        converted_values = calibration.apply(values)
        distances = sorted(self._compute_distance(other.apply(values)) for other in set(candidates) - {physical})
        if len(distances) > 1 and distances[1] - distances[0] < math.log(_MIN_DISTANCE_RATIO):
            raise UserError(
                f"{self.raster.name} declares the scale {unit:g}, but the training imagery declared none. Pass "
                f"--scale 1 if it had the same scale, or --scale {unit / REFLECTANCE_UNIT:g} if it was reflectance "
                "times 10,000."
            )
        training_low = self._find_range(converted_values).profile.low
        if not (
            excludes_offset(training_low, calibration.offsets, get_low_values(converted_values))
            or self._is_offset_confirmed(reader, calibration, values)
        ):
            raise UserError(
                f"{self.raster.name} declares an offset of {stored.offsets[0]:g} in its stored units, but the training "
                "imagery declared none, and the values do not show whether it was shifted in the same way. Pass "
                f"--offset 0 if it was, or --scale {select_unit([calibration]):g} to apply the offset."
            )
        return calibration

    def _infer_calibration(self, reader: ImageReader, specs: Sequence[CalibrationSpec]) -> Calibration | None:
        """Decode a file without a calibration like the training files, unless its values are already converted."""
        calibration, scale = specs[0].first, reader.reading.scale or 1
        values = reader.sample_stored_values()
        identity = Calibration.make_identity(reader.band_count)
        unshifted = calibration.replace_offset(0)
        if self._select_nearest([unshifted, identity], values, scale) is not unshifted:
            return None
        if len(values) and self._compute_distance(unshifted.apply(values) * scale) > _MAX_SAME_UNITS_LOG_RATIO:
            return None  # the caller's check of the value range reports the other units
        is_uniform = all(spec.first.scales == calibration.scales for spec in specs)
        if "offset" not in self._options:
            if is_uniform and len(values) and all(spec.is_uniform for spec in specs):
                unshifted_values = unshifted.apply(values)
                training_low = self._find_range(unshifted_values * scale).profile.low / scale
                if excludes_offset(get_low_values(unshifted_values), calibration.offsets, training_low):
                    return unshifted
            is_uniform = all(spec.is_uniform and spec.first == calibration for spec in specs)
        if is_uniform and self._is_offset_confirmed(reader, calibration, values):
            return calibration
        factor, offset = select_unit([calibration]) * scale, calibration.offsets[0] * scale
        raise UserError(
            f"{self.raster.name} declares no scale or offset, but training files declared some, such as the scale "
            f"{factor:g} and the offset {offset:g}. State its own, as in --scale {factor:g} --offset 0."
        )

    def _select_nearest(
        self, calibrations: Sequence[Calibration], values: NDArray[np.float64], scale: float
    ) -> Calibration:
        """Return the calibration that gives `values` the magnitude of a training range. The first one wins a tie."""
        return min(calibrations, key=lambda calibration: self._compute_distance(calibration.apply(values) * scale))

    def _compute_distance(self, values: NDArray[np.float64]) -> float:
        return compute_log_ratio(compute_magnitude(values), self._find_range(values).magnitude)

    def _find_range(self, values: NDArray[np.float64]) -> ValueRange:
        magnitude = compute_magnitude(values)
        return min(self._ranges, key=lambda value_range: compute_log_ratio(magnitude, value_range.magnitude))

    def _is_offset_confirmed(self, reader: ImageReader, calibration: Calibration, values: NDArray[np.float64]) -> bool:
        """Return whether the offsets are zero or stated, or bring `values` clearly closer to the training imagery."""
        if not any(calibration.offsets) or reader.reading.offset is not None or not len(values):
            return True
        scale = reader.reading.scale or 1
        mean = values.mean(axis=0)
        training_mean = self._find_range(calibration.apply(values) * scale).mean
        distance, distance_without_offset = (
            np.linalg.norm(candidate.apply(mean) * scale - training_mean)
            for candidate in (calibration, calibration.replace_offset(0))
        )
        return bool(distance * _MIN_DISTANCE_RATIO < distance_without_offset)


def _has_similar_dtype(dtype: str, other_dtype: str) -> bool:
    """Return whether two data types commonly store the same values, as int16 and uint16 do."""
    return dtype == other_dtype or not any(name.endswith("int8") for name in (dtype, other_dtype))
