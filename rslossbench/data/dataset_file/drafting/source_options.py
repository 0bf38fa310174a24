"""Drafts the names of detected sources, and the keys without which they could not be loaded together."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rslossbench._utils.text import fold_name, replace_unprintable
from rslossbench.data.dataset_file.drafting.band_selection import Bands, draft_bands
from rslossbench.data.dataset_file.drafting.file_tree import FileTree
from rslossbench.data.dataset_file.drafting.name_hints import get_name_role, get_name_split, infer_split
from rslossbench.data.dataset_file.drafting.orientation_mode import infer_orientation_mode
from rslossbench.data.dataset_file.drafting.sources import COLOR_BAND_COUNT, DetectedSource
from rslossbench.data.dataset_file.drafting.unit_conversion import draft_scale, sample_values
from rslossbench.data.io.band_names import BandConflictError, BandNames, match_band_order
from rslossbench.data.io.images import ImageReader, Reading
from rslossbench.data.io.raster import UPRIGHT
from rslossbench.data.io.warp import GridPair
from rslossbench.data.spec import Split
from rslossbench.data.value_sampling import PixelValueSample
from rslossbench.errors import UserError

_MAX_PIXEL_SIZE_RATIO = 2.05  # the loader accepts 2.1
_POSITION_COMMENT = "a guess: all images must have the same bands, in the same order"


class Option(NamedTuple):
    """The drafted value of a key, and its comment."""

    value: Any
    comment: str | None = None


def infer_source_names(tree: FileTree, sources: Sequence[DetectedSource]) -> list[str]:
    """Return a unique name for each source, from the directories that its images share."""
    names: dict[str, str] = {}
    name_counts: Counter[str] = Counter()
    for source in sources:
        paths = [tree.get_relative_path(file.path) for file in source.images.files]
        directories = os.path.commonprefix([path.parent.parts for path in paths])
        # A Sentinel-2 product has long directory names below GRANULE.
        directories = directories[: directories.index("GRANULE")] if "GRANULE" in directories else directories
        parts = [part for part in directories if get_name_role(part) != "image" or get_name_split(part)]
        text = "-".join(parts) or (paths[0].stem if len(paths) == 1 else "")
        name = base_name = " ".join(replace_unprintable(text).split()) or "images"
        while fold_name(name) in names:
            name_counts[base_name] += 1
            name = f"{base_name}-{name_counts[base_name] + 1}"
        names[fold_name(name)] = name
    return list(names.values())


def draft_resolution(sources: Sequence[DetectedSource]) -> Option | None:
    """Return `resolution_m` if the loader requires it. It is the largest size, so that no image grows."""
    sizes = [
        math.sqrt(math.prod(size)) for source in sources for info in source.infos if (size := info.grid.pixel_size_m)
    ]
    if not sizes or max(sizes) <= _MAX_PIXEL_SIZE_RATIO * min(sizes):
        return None
    return Option(float(f"{max(sizes):.3g}"), f"pixel sizes range from {min(sizes):.3g} to {max(sizes):.3g} m")


def draft_source_options(tree: FileTree, sources: Sequence[DetectedSource]) -> dict[DetectedSource, dict[str, Option]]:
    """Return each source's `split` and read options. A source that no option makes compatible gets a remark instead."""
    splits = dict(zip(sources, _draft_splits(tree, sources), strict=True))
    bands = dict(zip(sources, draft_bands(sources), strict=True))
    options_by_source = {source: _draft_read_options(tree, source, splits[source], bands[source]) for source in sources}
    held_out_sources = {source for source, split in splits.items() if split and split.value != "train"}
    ordered_sources = sorted(sources, key=held_out_sources.__contains__)
    compares_values = len(sources) > 1 and any(source.infos[0].dtype != "uint8" for source in sources)
    reference_names = BandNames()
    training_samples: list[PixelValueSample] = []
    for source in ordered_sources:
        options = options_by_source[source]
        try:
            readers = _create_readers(source, bands[source], options, reference_names)
            reference_names = reference_names.merge(readers[0].band_names)
            if compares_values:
                sample = sample_values(readers)
                if scale := draft_scale(sample, training_samples, source in held_out_sources):
                    options["scale"] = Option(scale, "a guess: the factor to the units of the first training source")
                elif source not in held_out_sources:
                    training_samples.append(sample)
        except (BandConflictError, UserError) as error:
            cause = str(error) or "Their band names differ."
            tree.add_remark(f"Some images cannot be combined with the others. {cause} Not used:", source.images.files)
            return (
                draft_source_options(tree, [other for other in sources if other is not source])
                if len(sources) > 1
                else {}
            )
    return options_by_source


def _draft_read_options(
    tree: FileTree, source: DetectedSource, split: Option | None, bands: Bands | None
) -> dict[str, Option]:
    options = {"split": split} if split else {}
    if bands and isinstance(bands[0], str):
        options["bands"] = Option(bands, "all images must have the same bands, in the same order")
    elif bands:
        is_range = bands[-1] == len(bands) > COLOR_BAND_COUNT
        options["bands"] = Option(f"1-{len(bands)}" if is_range else bands, _POSITION_COMMENT)
    if fill_value := next((info.fill_value for info in source.infos if info.fill_value), None):
        options["nodata"] = Option(fill_value, "the images have this value, and declare no nodata value")
    if source.has_alpha_mask is None:
        options["alpha"] = Option(False, "a guess: the alpha band is mostly semitransparent, so it may be infrared")
    if orientation := _draft_orientation(tree, source):
        options["orientation"] = orientation
    if image_crs := next((layer.image_crs for layer in source.layers if layer.image_crs), None):
        options["crs"] = Option(image_crs, "the images have no CRS, and overlap the vectors in this one")
    if source.infos[0].is_tms:
        options["tile_scheme"] = Option("tms", "y counts from the south")
    return options


def _draft_orientation(tree: FileTree, source: DetectedSource) -> Option | None:
    """Return None where the loader's default applies, since a key would silence its warning about differing tags."""
    pairs = [
        (info.raster.with_orientation("apply"), tree.get_raster(mask))
        for info, (_, mask) in zip(source.infos, source.pairs, strict=False)
    ]
    differing_pairs = [pair for pair in pairs if pair[0].metadata.orientation != pair[1].metadata.orientation]
    if differing_pairs and (mode := infer_orientation_mode(differing_pairs)):
        return Option(mode, f"the masks fit the images as {'displayed' if mode == 'apply' else 'stored'}")
    rasters = [*(info.raster for info in source.infos), *(mask for _, mask in pairs)]
    tagged_names = [raster.name.lower() for raster in rasters if raster.metadata.orientation != UPRIGHT]
    if any(name.endswith((".jpg", ".jpeg")) for name in tagged_names):
        return Option("apply", "a guess: 'ignore' if the labels fit the pixels as they are stored")
    return None


def _create_readers(
    source: DetectedSource, bands: Bands | None, options: dict[str, Option], reference_names: BandNames
) -> list[ImageReader]:
    """Return readers whose bands are in the order of `reference_names`, or raise `BandConflictError`."""
    reading = Reading(bands, options["nodata"].value if "nodata" in options else None)
    readers = []
    for info in source.infos:
        reader = ImageReader(info.raster, reading, GridPair(info.grid, info.grid), bool(source.has_alpha_mask))
        if not bands and (order := match_band_order(reader.band_names, reference_names)):
            reader = replace(reader, matched_indices=tuple(reader.band_indices[index] for index in order))
        readers.append(reader)
    return readers


def infer_source_split(tree: FileTree, source: DetectedSource) -> Split | None:
    """Return the split that the path of the images names, or else that of the labels."""
    paths = (tree.get_relative_path(selection.files[0].path) for selection in source.selections)
    return next(filter(None, map(infer_split, paths)), None)


def _draft_splits(tree: FileTree, sources: Sequence[DetectedSource]) -> list[Option | None]:
    splits = [infer_source_split(tree, source) for source in sources]
    if {"val", "test"}.isdisjoint(splits) or {"train", None}.isdisjoint(splits):
        return [None] * len(sources)  # without both training and held-out images, all are split automatically
    if set(splits) == {"train", "val"}:
        held_out_patterns = {
            source.images.pattern for source, split in zip(sources, splits, strict=True) if split == "val"
        }
        # An automatic split would lose the training labels of a scene that also has test labels.
        return [
            Option("test", "the validation images, since there are no test labels")
            if split == "val"
            else (Option("train") if source.images.pattern in held_out_patterns else None)
            for source, split in zip(sources, splits, strict=True)
        ]
    return [Option(split) if split else None for split in splits]
