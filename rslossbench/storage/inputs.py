"""The `inputs` object of config.json: how a run read its imagery, so that new imagery can be read in the same way.

Field names are JSON keys, and must not change.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rslossbench._utils.text import fold_name
from rslossbench.data.harmonization import merge_band_names
from rslossbench.data.io.alpha import AlphaContent, classify_alpha_band, find_alpha_index
from rslossbench.data.io.band_names import BandNames
from rslossbench.data.io.band_stack import get_stacked_names
from rslossbench.data.io.calibration import Calibration
from rslossbench.data.io.images import ImageReader, Reading
from rslossbench.data.io.raster import UPRIGHT, OrientationMode, RasterSource
from rslossbench.data.io.tiles import is_tms_tile
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.normalization import ValueRange
from rslossbench.errors import UserError, make_unknown_name_error


@dataclass(frozen=True)
class CalibrationSpec:
    """How the stored values of some files were converted.

    Attributes:
        is_declared: Whether the files declare a scale or an offset.
        unit: The physical value that was decoded as 1.
        first: The conversion of the first file.
        is_uniform: Whether all files had that conversion.
    """

    is_declared: bool
    unit: float
    first: Calibration
    is_uniform: bool

    @classmethod
    def from_readers(cls, readers: Sequence[ImageReader]) -> Self | None:
        """Describe `readers`, or return None if they decode the stored values and their files declare nothing."""
        first, declared = readers[0].calibration, readers[0].declared_calibration
        if first.is_identity and declared.is_identity:
            return None
        scale_pairs = zip(declared.scales, first.scales, strict=True)
        unit = next((declared_scale / scale for declared_scale, scale in scale_pairs if declared_scale != 1), 1.0)
        return cls(not declared.is_identity, unit, first, all(reader.calibration == first for reader in readers))


@dataclass(frozen=True)
class SourceReadSpec:
    """How one source read its files of one band count and data type.

    Attributes:
        value_range: An index into the modality's value ranges, or None if the run has not read these files' values.
        has_alpha_mask: Whether one of the `file_bands` was read as a mask.
        selected_names: The standard names of the bands that were read, in order.
        stacked_files: The band name of each file, if the source stacks band files.
        is_tms: Whether the files are map tiles whose y counts from the south.
    """

    source: str
    file_bands: int
    dtype: str
    reading: Reading
    pixel_size_m: float | None
    value_range: int | None
    has_alpha_mask: bool = False
    selected_names: tuple[str | None, ...] = ()
    calibration: CalibrationSpec | None = None
    stacked_files: tuple[str, ...] = ()
    is_tms: bool = False

    @property
    def declares_calibration(self) -> bool:
        """Whether the files declare a scale or an offset."""
        return self.calibration is not None and self.calibration.is_declared


@dataclass(frozen=True)
class InputSpec:
    """The imagery of a run.

    Attributes:
        resolution_m: The pixel size to which the dataset resamples, if any.
        trained_pixel_sizes_m: The minimum and maximum over the training imagery of known size, after resampling.
        kinds: The distinct read specs of each modality.
        value_ranges: The value ranges of each modality.
        max_native_pixel_size_m: The maximum over the training imagery before resampling, if it is known.
        uses_declarations: Whether the run honored the scale, offset, per-band metadata, TIFF alpha band and orientation
            that its files declare. New imagery is read in the same way.
        band_names: The band names of each modality that has any.
    """

    resolution_m: float | None
    trained_pixel_sizes_m: Sequence[float]
    kinds: Mapping[str, Sequence[SourceReadSpec]]
    value_ranges: Mapping[str, Sequence[ValueRange]]
    max_native_pixel_size_m: float | None = None
    uses_declarations: bool = False
    band_names: Mapping[str, BandNames] = field(default_factory=dict)

    @classmethod
    def from_dataset(cls, data: LoadedDataset) -> Self:
        """Describe the imagery of every scene of `data`."""
        specs = {modality: _make_read_specs(data, modality) for modality in data.modalities}
        band_names = {
            modality: merge_band_names(decoder.readers[modality] for decoder in data.decoders)
            for modality in data.modalities
        }
        pixel_sizes: list[float] = []
        native_sizes: list[float] = []
        for decoder in data.get_decoded_scenes("train"):
            if sizes := decoder.grid_pair.native.pixel_size_m:
                native_sizes += sizes
                pixel_sizes += decoder.grid_pair.grid.pixel_size_m or ()
            elif size := decoder.scene.pixel_size_m:
                native_sizes.append(size)
                pixel_sizes.append(data.dataset.resolution_m or size)
        return cls(
            data.dataset.resolution_m,
            [min(pixel_sizes), max(pixel_sizes)] if pixel_sizes else [],
            specs,
            data.normalizer.ranges,
            max_native_pixel_size_m=max(native_sizes, default=None),
            uses_declarations=True,
            band_names={modality: names for modality, names in band_names.items() if names},
        )

    def resolve_read_spec(
        self, modality: str, raster: RasterSource, like: str | None, overridden_fields: Collection[str]
    ) -> SourceReadSpec:
        """Return how the run's dataset read files with the band count and data type of `raster`.

        Args:
            modality: The modality of `raster`.
            raster: A new image.
            like: The name of the only source to consider, or None for all sources.
            overridden_fields: The fields of `Reading`, and "pixel_size_m", that the user sets. They resolve to None.

        Raises:
            UserError: If `like` is unknown, or the sources differ in a field that is not overridden.
        """
        metadata = raster.metadata
        specs = self.get_specs(modality, like)
        same_band_count = [spec for spec in specs if spec.file_bands == metadata.band_count]
        differs_in_alpha = self.uses_declarations and not same_band_count
        if differs_in_alpha:
            image_band_count = metadata.band_count - (find_alpha_index(metadata) is not None)
            same_band_count = [spec for spec in specs if spec.file_bands - spec.has_alpha_mask == image_band_count]
        same_dtype = [spec for spec in same_band_count if spec.dtype == metadata.dtype]
        declares_calibration = not Calibration.from_bands(metadata.bands).is_identity
        same_units = [spec for spec in same_dtype if spec.declares_calibration == declares_calibration]

        def resolve_reading_field(name: str, candidates: Sequence[SourceReadSpec], default: Any) -> Any:
            """Treat an unset field as equal to `default`, the value that `raster` implies."""
            if name in overridden_fields:
                return None
            values = {spec.source: getattr(spec.reading, name) for spec in candidates}
            effective_values = {source: default if value is None else value for source, value in values.items()}
            common_value = _get_common_value(effective_values, name, raster)
            return common_value if common_value in values.values() else None

        file_nodata = None if metadata.nodata is None or math.isnan(metadata.nodata) else metadata.nodata
        reading = Reading(
            resolve_reading_field("bands", same_dtype or same_band_count, tuple(range(1, metadata.band_count + 1))),
            resolve_reading_field("nodata", same_dtype, file_nodata),
            None if differs_in_alpha else resolve_reading_field("alpha", same_dtype, metadata.has_alpha),
            resolve_reading_field("scale", same_units or same_dtype, 1.0),
            resolve_reading_field("offset", same_units if declares_calibration else same_units or same_dtype, 0.0),
        )
        pixel_size_m = range_index = None
        ignores_crs = metadata.has_inferred_crs and not self.uses_declarations
        needs_pixel_size = self.resolution_m is not None and (ignores_crs or metadata.grid.pixel_size_m is None)
        if needs_pixel_size and "pixel_size_m" not in overridden_fields:
            pixel_sizes = {spec.source: spec.pixel_size_m for spec in same_dtype if spec.pixel_size_m}
            pixel_size_m = _get_common_value(pixel_sizes, "pixel size", raster)
        if "scale" not in overridden_fields:
            range_indices = {spec.source: spec.value_range for spec in same_units if spec.value_range is not None}
            range_index = _get_common_value(range_indices, "value range", raster)
        return replace(specs[0], reading=reading, pixel_size_m=pixel_size_m, value_range=range_index)

    def resolve_orientation(self, modality: str, raster: RasterSource, like: str | None) -> OrientationMode | None:
        """Return the `orientation` of the sources that set it.

        Raises:
            UserError: If they differ, and `raster` has an orientation tag.
        """
        specs = self.get_specs(modality, like)
        modes = {spec.source: spec.reading.orientation for spec in specs if spec.reading.orientation}
        if len(set(modes.values())) > 1 and raster.with_orientation("apply").metadata.orientation == UPRIGHT:
            return None
        return _get_common_value(modes, "orientation", raster)

    def get_specs(self, modality: str, source_name: str | None) -> Sequence[SourceReadSpec]:
        """Return the read specs of one source, or of all sources if `source_name` is None."""
        specs = self.kinds[modality]
        if source_name is None:
            return specs
        if source_specs := [spec for spec in specs if fold_name(spec.source) == fold_name(source_name)]:
            return source_specs
        raise make_unknown_name_error("source of this run,", source_name, (spec.source for spec in specs))


def _make_read_specs(data: LoadedDataset, modality: str) -> list[SourceReadSpec]:
    readers_by_kind: dict[tuple[SourceReadSpec, bool], list[ImageReader]] = defaultdict(list)
    for decoder in data.decoders:
        reader = decoder.readers[modality]
        spec = SourceReadSpec(
            source=decoder.source.root.name,
            file_bands=reader.raster.metadata.band_count,
            dtype=reader.raster.metadata.dtype,
            reading=reader.reading,
            pixel_size_m=decoder.scene.pixel_size_m,
            value_range=data.normalizer.get_range_index(decoder, modality),
            has_alpha_mask=reader.alpha_index is not None,
            selected_names=reader.band_names.standard_names,
            stacked_files=get_stacked_names(reader.raster),
            is_tms=is_tms_tile(reader.raster),
        )
        readers_by_kind[spec, reader.declared_calibration.is_identity].append(reader)
    return [
        replace(spec, reading=_get_stored_reading(readers), calibration=CalibrationSpec.from_readers(readers))
        for (spec, _), readers in readers_by_kind.items()
    ]


def _get_stored_reading(readers: Sequence[ImageReader]) -> Reading:
    """Return the readers' `Reading`, with `alpha` false if its `bands` select a band that has the values of a mask."""
    reading = readers[0].reading
    if not reading.bands or reading.alpha is not None:
        return reading
    rasters = [reader.raster for reader in readers if find_alpha_index(reader.raster.metadata) in reader.band_indices]
    return replace(reading, alpha=False) if rasters and classify_alpha_band(rasters) == AlphaContent.MASK else reading


def _get_common_value[T](values_by_source: Mapping[str, T], description: str, raster: RasterSource) -> T | None:
    """Return the value that all sources share, or None if there are no sources."""
    sources_by_value = {value: source for source, value in values_by_source.items()}
    if len(sources_by_value) > 1:
        first_source, second_source, *_ = sources_by_value.values()
        raise UserError(
            f"The run's sources {first_source!r} and {second_source!r} differ in the {description} of files such as "
            f"{raster.name}. Select one with --like, as in --like {first_source!r}."
        )
    return next(iter(sources_by_value), None)
