"""Resolves `--weights` for a run's data: the file, its bands, its input statistics and the warnings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from safetensors import safe_open

from rslossbench.config import NAMED_WEIGHTS, RunConfig, is_torchgeo_name
from rslossbench.data.harmonization import merge_band_names
from rslossbench.data.io.band_names import BandNames, Names
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.normalization import ValueRange
from rslossbench.errors import Unsuitable
from rslossbench.models.segmentation.band_matching import (
    SENTINEL2_BANDS,
    convert_statistics,
    get_band_labels,
    has_same_units,
    match_sensor_bands,
)
from rslossbench.models.segmentation.initial_weights import BandIndices, InitialWeights, SourceNetwork, WeightsFile
from rslossbench.models.segmentation.torchgeo_weights import fetch_torchgeo_weights, find_torchgeo_weights
from rslossbench.registry.registry import get_registry
from rslossbench.runs.data_views import DataView
from rslossbench.runs.source_run import SourceRun

_MAX_LISTED_BANDS = 15
# Level 2A products lack the cirrus band.
_SENTINEL2_LAYOUTS = (SENTINEL2_BANDS, tuple(band for band in SENTINEL2_BANDS if band != "b10"))


def resolve_initial_weights(config: RunConfig, view: DataView, data_dir: Path | None) -> InitialWeights:
    """Return what the network of a run starts from. This downloads torchgeo's weights if they are not cached.

    Raises:
        Unsuitable: If the weights are for another encoder or for other bands.
        UserError: If the weights cannot be fetched or read.
    """
    if config.weights is None or config.weights in NAMED_WEIGHTS or not config.is_network:
        return InitialWeights(config.weights)
    data = view.loaded
    names = {name: merge_band_names(decoder.readers[name] for decoder in data.decoders) for name in data.modalities}
    labels = _label_bands(data.training_data.bands, names, data.normalizer.ranges)
    if source := SourceRun.find(config.weights):
        return _resolve_source_run(
            source, config, data, labels, [*source.iter_leakage_warnings(config, view, data_dir)]
        )
    all_labels = _concatenate_labels(labels)
    if is_torchgeo_name(config.weights):
        return _resolve_torchgeo_weights(config.weights, config, data, all_labels)
    matches = {len(bands): match_sensor_bands(all_labels, bands) for bands in _SENTINEL2_LAYOUTS}
    matches = {count: indices for count, indices in matches.items() if count > len(indices) and None not in indices}
    return InitialWeights(WeightsFile.create(Path(config.weights), matches))


def _label_bands(
    bands: Mapping[str, int], names: Mapping[str, BandNames], ranges: Mapping[str, Sequence[ValueRange]]
) -> dict[str, Names]:
    return {
        modality: get_band_labels(names.get(modality, BandNames()), count, "uint8" in ranges[modality][0].dtypes)
        for modality, count in bands.items()
    }


def _concatenate_labels(labels: Mapping[str, Names]) -> Names:
    return tuple(label for modality_labels in labels.values() for label in modality_labels)


def _validate_encoder(config: RunConfig, expected_encoder: str | None) -> None:
    """Raise `Unsuitable` unless the run's encoder is `expected_encoder`, with any pretrained tag."""
    if config.encoder and expected_encoder and config.encoder.partition(".")[0] != expected_encoder.partition(".")[0]:
        raise Unsuitable(
            f"--weights {config.weights} is for the encoder {expected_encoder}, not {config.encoder}. Omit --encoder."
        )


def _resolve_torchgeo_weights(name: str, config: RunConfig, data: LoadedDataset, labels: Names) -> InitialWeights:
    weights, warnings = find_torchgeo_weights(name), []
    _validate_encoder(config, weights.encoder)
    indices = match_sensor_bands(labels, weights.bands, name)
    if not any(labels) and len(labels) == len(weights.bands):
        indices = range(len(labels))
        warnings.append(
            f"The data's bands have no names, and are assumed to be those of {name}, in order: "
            f"{', '.join(weights.bands)}."
        )
    if set(indices) == {None}:
        raise Unsuitable(
            f"--weights {name} needs the bands {', '.join(weights.bands)}, and the data's {len(labels)} bands are "
            f"{_format_labels(labels) if any(labels) else 'unnamed'}. Name the bands in the files, select the same "
            "bands with `bands` in the dataset file, or see `rslossbench list weights`."
        )
    warnings += _iter_band_warnings(name, labels, weights.bands, indices)
    pairs = [(mean, std) for mean, std in weights.statistics]
    remaining = [pairs[index] if pairs and index is not None else None for index in indices]
    statistics: list[tuple[float, float] | None] = []
    for modality, band_count in data.training_data.bands.items():
        expected, remaining = remaining[:band_count], remaining[band_count:]
        converted, full_scale = convert_statistics(expected, data.normalizer.ranges[modality][0])
        statistics += converted
        if full_scale:
            warnings.append(
                f"{name} expects other units than {modality!r} has, so its statistics are scaled "
                f"to values from 0 to {full_scale:,.0f}."
            )
        elif any(expected) and not any(converted):
            warnings.append(
                f"Only one of {name} and {modality!r} is in decibels, so the data's own statistics are used."
            )
    file = WeightsFile.create(fetch_torchgeo_weights(weights), {len(weights.bands): indices})
    return InitialWeights(file, statistics, warnings=warnings)


def _iter_band_warnings(
    name: str, labels: Names, weights_labels: Sequence[str | None], indices: BandIndices
) -> Iterator[str]:
    if missing := [label for index, label in enumerate(weights_labels) if index not in indices]:
        yield f"The data lacks {len(missing)} of the {len(weights_labels)} bands of {name}: {_format_labels(missing)}."
    if extra := [label for label, index in zip(labels, indices, strict=True) if index is None]:
        yield f"{name} lacks {len(extra)} of the data's bands, whose filters start at zero: {_format_labels(extra)}."


def _format_labels(labels: Sequence[str | None]) -> str:
    text = ", ".join(label or "unnamed" for label in labels[:_MAX_LISTED_BANDS])
    return f"{text}, ..." if len(labels) > _MAX_LISTED_BANDS else text


def _resolve_source_run(
    source: SourceRun, config: RunConfig, data: LoadedDataset, labels: Mapping[str, Names], warnings: list[str]
) -> InitialWeights:
    metadata, name = source.metadata, f"the run {source.path.name}"
    has_same_model = source.has_model(get_registry().get("model", config.model))
    if not has_same_model and not (config.encoder and metadata.config.encoder):
        raise Unsuitable(
            f"--weights {source.path} has the model {metadata.config.model}, which shares no encoder with "
            f"{config.model}. Omit --model."
        )
    _validate_encoder(config, metadata.config.encoder)
    source_labels = _label_bands(metadata.bands, metadata.inputs.band_names, metadata.inputs.value_ranges)
    source_band_count, indices = sum(metadata.bands.values()), _match_modalities(labels, source_labels)
    statistics: list[tuple[float, float] | None] = []
    if indices:
        warnings += _iter_band_warnings(name, _concatenate_labels(labels), _concatenate_labels(source_labels), indices)
        statistics = _select_run_statistics(source, data, indices)
        if count := statistics.count(None) - list(indices).count(None):
            warnings.append(
                f"{count} bands appear to have other units than in {name}, so their own statistics are used."
            )
    else:
        warnings.append(f"The data's bands cannot be matched to the {source_band_count} bands of {name} by name.")
    network = None
    if has_same_model:
        classes = data.dataset.classes if config.networks == "one" else [None, None]
        class_indices = [metadata.classes.index(name) if name in metadata.classes else None for name in classes]
        network = SourceNetwork(source.weights_path, source_band_count, indices, len(metadata.classes), class_indices)
    file = WeightsFile.create(source.weights_path, {source_band_count: indices} if indices else {}, True)
    return InitialWeights(file, statistics, network, warnings)


def _match_modalities(labels: Mapping[str, Names], source_labels: Mapping[str, Names]) -> BandIndices | None:
    """Match the bands of each modality by name, or else by position if their counts are equal."""
    if len(labels) == len(source_labels) == 1:
        labels = dict(zip(source_labels, labels.values(), strict=True))  # the names of the modalities may differ
    offsets = dict(zip(source_labels, accumulate(map(len, source_labels.values()), initial=0), strict=False))
    indices: list[int | None] = []
    for modality, own in labels.items():
        other = source_labels.get(modality, ())
        matches = match_sensor_bands(own, [label or "" for label in other])
        if len(own) == len(other) and (own == other or set(matches) == {None}):
            matches = range(len(own))
        indices += [None if index is None else offsets[modality] + index for index in matches]
    return None if set(indices) == {None} else indices


def _select_run_statistics(
    source: SourceRun, data: LoadedDataset, indices: BandIndices
) -> list[tuple[float, float] | None]:
    """Return the source run's statistics for each band that it has in the same units."""
    with safe_open(source.weights_path, "numpy") as file:
        pairs = list(zip(file.get_tensor("mean").tolist(), file.get_tensor("std").tolist(), strict=True))
    ranges = [data.normalizer.ranges[modality][0] for modality in data.modalities]
    moments = [moment for value_range in ranges for moment in zip(value_range.mean, value_range.std, strict=True)]
    return [
        pairs[index] if index is not None and has_same_units(pairs[index], *moment) else None
        for index, moment in zip(indices, moments, strict=True)
    ]
