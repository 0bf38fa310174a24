"""Makes the readers of a dataset agree on what their files declare: alpha bands, band order, units and orientation."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench._utils.text import format_count
from rslossbench.data.io.alpha import decide_alpha_mask
from rslossbench.data.io.band_names import BandConflictError, BandNames, contradicts_default_tags, match_band_order
from rslossbench.data.io.calibration import (
    Calibration,
    compute_log_ratio,
    compute_magnitude,
    excludes_offset,
    get_low_values,
    select_unit,
)
from rslossbench.data.io.images import ImageReader, find_undecided_alpha_index
from rslossbench.data.io.orientation import TRANSPOSING_ORIENTATIONS
from rslossbench.data.io.raster import UPRIGHT, RasterSource
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.errors import UserError

type _AlphaGroup = tuple[Source, int, str]
"""The source as declared, and the band count and data type of its files."""

_MAX_SAMPLED_FILES = 8
_MAX_SAME_UNITS_LOG_RATIO = math.log(4)


def harmonize_readers(
    dataset: Dataset, scene_readers: Sequence[dict[str, ImageReader]]
) -> tuple[list[dict[str, ImageReader]], list[str]]:
    """Add to each reader the decisions that depend on the other files.

    Args:
        dataset: The dataset.
        scene_readers: The readers by modality, for each scene of each source in order.

    Returns:
        The new readers, and warnings.

    Raises:
        UserError: If the files' declarations conflict or are ambiguous.
    """
    scenes = [(source.root, scene) for source in dataset.sources for scene in source.scenes]
    sources = [source for source, _ in scenes]
    warnings = list(_iter_orientation_warnings(scenes))
    readers_by_modality = {}
    for modality in scene_readers[0]:
        readers = [readers[modality] for readers in scene_readers]
        readers = _assign_alpha_masks(_decide_alpha_masks(dataset, modality), sources, readers)
        if len({reader.band_count for reader in readers}) == 1:  # otherwise the caller reports the band counts
            readers = _match_units(sources, _match_band_orders(sources, readers, warnings))
        readers_by_modality[modality] = readers
    rows = zip(*readers_by_modality.values(), strict=True)
    return [dict(zip(readers_by_modality, row, strict=True)) for row in rows], warnings


def get_alpha_identity(dataset: Dataset, modalities: Sequence[str]) -> dict[str, list[list[object]]]:
    """Return, as JSON values, the alpha decisions that differ from the default of their files' format."""
    source_indices = {source.root: index for index, source in enumerate(dataset.sources)}
    decisions: list[list[object]] = [
        [modality, source_indices[source], band_count, dtype, is_mask]
        for modality in modalities
        for (source, band_count, dtype), (is_mask, is_default) in _decide_alpha_masks(dataset, modality).items()
        if not is_default
    ]
    return {"alpha_masks": decisions} if decisions else {}


def merge_band_names(readers: Iterable[ImageReader]) -> BandNames:
    """Return the names of the bands of readers whose band orders have been matched."""
    merged_names = BandNames()
    for reader in readers:
        merged_names = merged_names.merge(reader.band_names)
    return merged_names


def _get_alpha_group(source: Source, raster: RasterSource) -> _AlphaGroup:
    return source, raster.metadata.band_count, raster.metadata.dtype


def _decide_alpha_masks(dataset: Dataset, modality: str) -> dict[_AlphaGroup, tuple[bool, bool]]:
    """Return for each group whether its tagged band is a mask, and whether that is the default of its format."""
    rasters_by_group: dict[_AlphaGroup, list[RasterSource]] = defaultdict(list)
    for source in dict.fromkeys(source.root for source in dataset.sources):
        for scene in source.scenes:
            raster = scene.rasters[modality]
            if find_undecided_alpha_index(raster, scene.get_reading(modality)) is not None:
                rasters_by_group[_get_alpha_group(source, raster)].append(raster)
    decisions = {group: decide_alpha_mask(rasters) for group, rasters in rasters_by_group.items()}
    # A source whose band is empty follows another source with similar files.
    fallbacks = {group[1:]: is_mask for group, is_mask in reversed(decisions.items()) if is_mask is not None}
    results = {}
    for group, decision in decisions.items():
        default = rasters_by_group[group][0].metadata.has_alpha
        is_mask = fallbacks.get(group[1:], default) if decision is None else decision
        results[group] = is_mask, is_mask == default
    return results


def _assign_alpha_masks(
    decisions: dict[_AlphaGroup, tuple[bool, bool]], sources: Sequence[Source], readers: Sequence[ImageReader]
) -> list[ImageReader]:
    groups = [_get_alpha_group(source, reader.raster) for source, reader in zip(sources, readers, strict=True)]
    return [
        replace(reader, has_alpha_mask=decisions[group][0]) if group in decisions else reader
        for group, reader in zip(groups, readers, strict=True)
    ]


def _match_band_orders(
    sources: Sequence[Source], readers: Sequence[ImageReader], warnings: list[str]
) -> list[ImageReader]:
    """Put the bands into the order of the sources that set `bands`, or else of the first file that names them."""
    reference = merge_band_names(reader for reader in readers if reader.reading.bands)
    # Listing all bands in stored order only serves to accept conflicting names, so it binds no other source.
    binding_reference = merge_band_names(reader for reader in readers if _changes_bands(reader))
    matched_readers, warnings_by_source = [], {}
    for source, stored_reader in zip(sources, readers, strict=True):
        reader, names = stored_reader, stored_reader.band_names
        if names and not reader.reading.bands:
            order = _find_band_order(source, reader, reference, binding_reference)
            if order and order != sorted(order):
                reader = replace(reader, matched_indices=tuple(reader.band_indices[index] for index in order))
            elif contradicts_default_tags(names, binding_reference):
                warnings_by_source[source] = (
                    f"The source {source.name!r} has the bands {names}, and other imagery has {binding_reference}. "
                    "They are matched by position. Set bands in the source to confirm or change that."
                )
            reference, binding_reference = (other.merge(reader.band_names) for other in (reference, binding_reference))
        matched_readers.append(reader)
    warnings += warnings_by_source.values()
    return matched_readers


def _changes_bands(reader: ImageReader) -> bool:
    """Return whether `reader.reading.bands` omits or reorders bands."""
    image_band_count = reader.raster.metadata.band_count - (reader.alpha_index is not None)
    return bool(reader.reading.bands) and reader.band_indices != tuple(range(image_band_count))


def _find_band_order(source: Source, reader: ImageReader, *references: BandNames) -> list[int] | None:
    """Return the band order for the first of `references` that does not conflict with the names of `reader`."""
    for reference in references:
        with suppress(BandConflictError):
            return None if reader.band_names == reference else match_band_order(reader.band_names, reference)
    raise UserError(
        f"{reader.raster.name} has the bands {reader.band_names}, but other imagery of the dataset has "
        f"{references[-1]}. Set bands in the source {source.name!r} to the numbers of the corresponding bands, in "
        "that order."
    )


def _match_units(sources: Sequence[Source], stored_readers: Sequence[ImageReader]) -> list[ImageReader]:
    """Relate the scales that files declare to the `scale` of their source, and to the files that declare none."""
    readers = list(stored_readers)
    scaled_indices = [index for index, reader in enumerate(readers) if reader.declared_calibration.has_scale]
    if not scaled_indices:
        return readers
    indices_by_source = _group_indices(scaled_indices, sources.__getitem__)
    for indices in sorted(indices_by_source.values(), key=lambda indices: readers[indices[0]].reading.scale is None):
        unit = _select_source_unit([readers[index] for index in indices], readers)
        for index in indices:
            reader = readers[index]
            readers[index] = replace(reader, matched_calibration=reader.declared_calibration.divide(unit))
    undeclared_indices = [
        index
        for index, reader in enumerate(readers)
        if reader.declared_calibration.is_identity and reader.reading.scale is None
    ]
    groups = _group_indices(undeclared_indices, lambda index: (sources[index], readers[index].stored_dtype))
    for (source, dtype), indices in groups.items():
        peer_indices = [
            index
            for index in scaled_indices
            if readers[index].stored_dtype == dtype and readers[index].calibration.has_scale
        ]
        sibling_indices = [index for index in peer_indices if sources[index] is source]
        peers = [readers[index] for index in sibling_indices or peer_indices]
        if calibration := _infer_calibration([readers[index] for index in indices], peers, bool(sibling_indices)):
            for index in indices:
                readers[index] = replace(readers[index], matched_calibration=calibration)
    return readers


def _select_source_unit(source_readers: Sequence[ImageReader], all_readers: Sequence[ImageReader]) -> float:
    """Return the physical value that is decoded as 1, for files of one source that declare a scale."""
    scale = source_readers[0].reading.scale
    stored_unit = select_unit((reader.declared_calibration for reader in source_readers), scale)
    if scale is not None:
        return stored_unit
    # The `scale` of another source converts it to either the physical or the stored units of these files.
    scaled_readers = [reader for reader in all_readers if reader.reading.scale is not None]
    if scaled_readers and (target := compute_magnitude(_sample_values(scaled_readers))):
        magnitude = compute_magnitude(_sample_values(source_readers))
        return min((1.0, stored_unit), key=lambda unit: compute_log_ratio(magnitude / abs(unit), target))
    return 1.0


def _infer_calibration(
    readers: Sequence[ImageReader], peers: Sequence[ImageReader], is_same_source: bool
) -> Calibration | None:
    """Return the calibration of `peers` for files that declare none, if their stored values are in the same units."""
    if not peers:
        return None
    values, peer_values = _sample_values(readers, is_stored=True), _sample_values(peers)
    magnitude = compute_magnitude(values)
    stored_log_ratio = compute_log_ratio(magnitude, compute_magnitude(_sample_values(peers, is_stored=True)))
    if stored_log_ratio > min(_MAX_SAME_UNITS_LOG_RATIO, compute_log_ratio(magnitude, compute_magnitude(peer_values))):
        return None
    calibrations = {peer.calibration for peer in peers}
    has_known_offset = readers[0].reading.offset is not None or not any(peers[0].calibration.offsets)
    if len(calibrations) == 1 and has_known_offset:
        return peers[0].calibration
    peer = next((peer for peer in peers if any(peer.calibration.offsets)), peers[0])
    unshifted = peer.calibration.replace_offset(0)
    if len({calibration.scales for calibration in calibrations}) == 1 and len(values) and len(peer_values):
        low, peer_low = get_low_values(unshifted.apply(values)), get_low_values(peer_values)
        if peer.reading.scale is None and excludes_offset(low, peer.calibration.offsets, peer_low):
            return unshifted
    if not is_same_source:
        return None  # normalization matches their statistics, and warns
    raise UserError(
        f"{readers[0].raster.name} declares no scale or offset, but {peer.raster.name} in the same source declares the "
        f"scale {peer.scale_unit:g} and the offset {peer.calibration.offsets[0]:g}. Set scale = {peer.scale_unit:g} in "
        "the source, and also offset if the files that declare none have one."
    )


def _sample_values(readers: Sequence[ImageReader], is_stored: bool = False) -> NDArray[np.float64]:
    """Return [N, bands] values of one or more readers, either as stored or as normalization receives it."""
    samples = []
    for index in get_evenly_spaced_indices(len(readers), _MAX_SAMPLED_FILES):
        reader = readers[index]
        values = reader.sample_stored_values()
        samples.append(values if is_stored else reader.calibration.apply(values) * (reader.reading.scale or 1))
    return np.concatenate(samples)


def _group_indices[K: Hashable](indices: Iterable[int], get_key: Callable[[int], K]) -> dict[K, list[int]]:
    groups: dict[K, list[int]] = defaultdict(list)
    for index in indices:
        groups[get_key(index)].append(index)
    return groups


def _iter_orientation_warnings(scenes: Sequence[tuple[Source, Scene]]) -> Iterator[str]:
    """Yield a warning for each source whose images and labels differ in their orientation tags."""
    names_by_source: dict[Source, set[str]] = defaultdict(set)
    for source, scene in scenes:
        image, mask = scene.first_image, scene.mask_raster
        if image.metadata.orientation != (mask.metadata.orientation if mask else UPRIGHT):
            if mask:
                _validate_oriented_shapes(image, mask)
            if not any(reading.orientation for reading in scene.readings.values()):
                names_by_source[source].add(scene.name)
    for source, names in names_by_source.items():
        yield (
            f"In the source {source.name!r}, the image and the labels of {format_count(len(names), 'scene')}, such as "
            f"{min(names)!r}, differ in their orientation tag. The tags are applied, as image viewers do. Set "
            "orientation = 'ignore' in the source if the labels match the stored pixels, or 'apply' to confirm."
        )


def _validate_oriented_shapes(image: RasterSource, mask: RasterSource) -> None:
    image_grid, mask_grid = image.metadata.grid, mask.metadata.grid
    transposed = [raster for raster in (image, mask) if raster.metadata.orientation in TRANSPOSING_ORIENTATIONS]
    if len(transposed) == 1 and image_grid.shape != mask_grid.shape and image_grid.shape == mask_grid.shape[::-1]:
        raise UserError(
            f"{mask.name} is {mask_grid}, which fits {image.name} only without the orientation tag of "
            f"{transposed[0].name}. Set orientation = 'ignore' in its source."
        )
