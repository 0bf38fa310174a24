"""Implements `data inspect`: summarizes a dataset's imagery, labels and splits, before any label is hidden."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rslossbench.data.cache import ArrayCache
from rslossbench.data.loading import LoadedDataset, NoLabelsError, ProgressCallback
from rslossbench.data.resolution import validate_pixel_sizes
from rslossbench.data.scenes import LabelledScene
from rslossbench.data.spec import IGNORE, SPLITS, Dataset, Source
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.split_spec import STANDARD_SPLIT, get_fold_count
from rslossbench.visualization.figures import draw_contact_sheet

_PIXEL_SIZE_WARNING_RATIO = 1.5


def inspect_dataset(
    dataset: Dataset, modalities: Sequence[str], on_progress: ProgressCallback
) -> tuple[dict[str, Any], bytes]:
    """Decode all scenes of a dataset and summarize them.

    Args:
        dataset: The dataset, before automatic splitting.
        modalities: The modalities to decode.
        on_progress: Called as scenes are decoded.

    Returns:
        The summary that `data inspect --json` prints, and the contact sheet in PNG format.

    Raises:
        UserError: If a file is unreadable, or inconsistent with the dataset's specification.
    """
    validate_pixel_sizes(dataset)
    cache = ArrayCache()
    data = LoadedDataset(dataset, modalities, cache, on_progress)
    scenes_by_source: dict[Source, list[LabelledScene]] = defaultdict(list)
    for decoder, scene in zip(data.decoders, data.decode_scenes(data.decoders, "reading"), strict=True):
        scenes_by_source[decoder.source].append(scene)
    summaries = {source: _summarize_source(data, source, scenes) for source, scenes in scenes_by_source.items()}

    splitter = DatasetSplitter(dataset, on_progress)
    warnings = [dataset.lacks_standard_split] if dataset.lacks_standard_split else []
    if get_fold_count(splitter.default_split):
        warnings.append(f"By default, each fold has its own split: --split {splitter.default_split}.")
    elif splitter.default_split != STANDARD_SPLIT:
        warnings.append(f"By default, each seed has its own random split: --split {splitter.default_split}.")
    elif not dataset.lacks_standard_split:
        split_data = LoadedDataset(splitter.split_dataset(), modalities, cache, on_progress)
        warnings += _add_split_summaries(split_data, summaries)
    source_summaries = list(summaries.values())
    summary = {
        "classes": list(dataset.classes),
        "background_class": None if dataset.background is None else dataset.background_class,
        "synthetic": dataset.synthetic,
        "sources": source_summaries,
        "notes": [*warnings, *_iter_dataset_warnings(dataset, source_summaries)],
    }
    return summary, draw_contact_sheet(dataset, scenes_by_source)


def _summarize_source(data: LoadedDataset, source: Source, scenes: Sequence[LabelledScene]) -> dict[str, Any]:
    classes, table = data.dataset.classes, data.dataset.get_label_table(source)
    label_names = [IGNORE, *("+".join(name for name in classes if name in label) for label in source.distinct_labels)]
    pixel_counts = np.array([scene.pixel_count_by_code for scene in scenes])
    # Single classes in class order, then coarse labels, then unlabelled pixels.
    codes = [*sorted(range(1, len(label_names)), key=lambda code: (table.plain[code] < 0, table.plain[code])), 0]
    decoders = [decoder for decoder in data.decoders if decoder.source is source]
    pixel_sizes = [
        float(np.mean(pixel_size))
        for decoder in decoders
        if (pixel_size := decoder.grid_pair.native.pixel_size_m or decoder.scene.pixel_size_m)
    ]
    is_foreground = (np.arange(len(label_names)) > 0) & (table.plain != data.dataset.background)
    return {
        "name": source.name,
        "images": len(scenes),
        "bands": sum(scenes[0].imagery.bands.values()),
        "annotates": [name for name, is_annotated in zip(classes, table.annotated, strict=True) if is_annotated],
        "pixels": {label_names[code]: int(pixel_counts[:, code].sum()) for code in codes},
        "modalities": scenes[0].imagery.bands,
        "dtypes": sorted({reader.raster.metadata.dtype for decoder in decoders for reader in decoder.readers.values()}),
        "pixel_size_m": round(float(np.median(pixel_sizes)), 4) if pixel_sizes else None,
        "images_without_foreground": int((~pixel_counts[:, is_foreground].any(axis=1)).sum()),
        "splits": {},
    }


def _add_split_summaries(data: LoadedDataset, summaries: Mapping[Source, dict[str, Any]]) -> list[str]:
    """Fill in `splits` in each source's summary, and return the warnings about the splits."""
    errors = []
    for split in SPLITS:
        try:
            for decoder, scene in data.get_decoded_scenes(split).items():
                if pixel_count := int(scene.labelled_count_by_row.sum()):
                    splits = summaries[decoder.source.root]["splits"]
                    summary = splits.setdefault(split, {"images": [], "pixels": 0, "in_blocks": False})
                    summary["images"].append(decoder.scene.name)
                    summary["pixels"] += pixel_count
                    summary["in_blocks"] |= decoder.scene.zone is not None and not decoder.source.root.split
            if data.dataset.get_sources("train"):
                data.get_normalized_scenes(split)  # collects the warnings about value ranges
        except NoLabelsError as error:
            errors.append(f"The dataset cannot be used for training. {error}")
    return [*dict.fromkeys(errors), *data.warnings]


def _iter_dataset_warnings(dataset: Dataset, summaries: Sequence[dict[str, Any]]) -> Iterator[str]:
    present_labels = {name for summary in summaries for name, count in summary["pixels"].items() if count}
    if missing_classes := [repr(name) for name in dataset.classes if name not in present_labels]:
        yield f"No pixel is labelled {' or '.join(missing_classes)}."
    pixel_sizes = [summary["pixel_size_m"] for summary in summaries if summary["pixel_size_m"]]
    if dataset.resolution_m:
        yield f"Pixels are counted after resampling to {dataset.resolution_m:g} m."
    elif (
        pixel_sizes
        and not dataset.keeps_native_resolution
        and max(pixel_sizes) > _PIXEL_SIZE_WARNING_RATIO * min(pixel_sizes)
    ):
        yield (
            f"Pixel sizes range from {min(pixel_sizes):.2g} to {max(pixel_sizes):.2g} m. "
            "Set resolution_m to resample all scenes to one size."
        )
