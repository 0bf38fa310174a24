"""The sources that `data init` detects, and the globs and exclusions that select their files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

from rslossbench.data.dataset_file.drafting.file_tree import Files, FileTree, ImageInfo, Pattern, get_file_key
from rslossbench.data.dataset_file.drafting.label_table import MaskValues, count_mask_values
from rslossbench.data.dataset_file.drafting.mask_pairing import Pairs
from rslossbench.data.io.alpha import decide_alpha_mask
from rslossbench.data.io.band_names import BandConflictError, BandNames, match_band_order
from rslossbench.data.io.discovery import FileMatch, pair_files
from rslossbench.data.io.vector.vector_formats import LayerSummary
from rslossbench.data.value_checks import IMAGE_RULES, find_value_mismatch
from rslossbench.errors import UserError

COLOR_BAND_COUNT = 3


@dataclass(frozen=True)
class Selection:
    """A value of `images`, `masks` or `path`, the files that it should select, and the others that it matches."""

    pattern: Pattern
    files: Files
    excluded_paths: frozenset[Path]


@dataclass(frozen=True, eq=False)
class DetectedLayer:
    """Vector or annotation files that form one layer.

    Attributes:
        selection: The files.
        name: The layer name, if the files have several layers.
        is_georeferenced: Whether the coordinates are on a map, rather than in pixels.
        feature_count: The number of features in all files.
        has_lines: Whether there are lines or points, which need a width.
        value_counts: The number of features with each value, by attribute. A large layer is only sampled.
        crs: The CRS of the images, if the layer overlaps them only in that.
        image_crs: The CRS of the layer, if the images have a transform but no CRS.
        surveyed: The path of a file that outlines the surveyed area.
    """

    selection: Selection
    name: str | None
    is_georeferenced: bool
    feature_count: int
    has_lines: bool
    value_counts: dict[str, Counter[str]]
    crs: str | None = None
    image_crs: str | None = None
    surveyed: str | None = None

    @classmethod
    def from_summaries(cls, selection: Selection, summaries: Sequence[LayerSummary]) -> Self:
        """Combine the summaries of the layer in each file."""
        value_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for summary in summaries:
            for name, counts in summary.value_counts.items():
                value_counts[name].update(counts)
        # The loader requires `field` in every file that has features.
        common_fields = set(value_counts).intersection(
            *(summary.value_counts for summary in summaries if summary.feature_count)
        )
        return cls(
            selection,
            summaries[0].layer,
            is_georeferenced=summaries[0].format == "GIS",
            feature_count=sum(summary.feature_count for summary in summaries),
            has_lines=any(not summary.geometry_types.isdisjoint(("LineString", "Point")) for summary in summaries),
            value_counts={name: counts for name, counts in value_counts.items() if name in common_fields},
        )

    @property
    def width_option(self) -> dict[str, Any]:
        """A guess of the key that gives lines and points their width, if there are any."""
        if not self.has_lines:
            return {}
        return {"width_m": 6} if self.is_georeferenced else {"width_px": 5}


@dataclass(eq=False)
class DetectedSource:
    """Images, one `ImageInfo` for each, and the masks or vector layers that label them.

    `pairs` has the image and the mask of each item of `infos`, unless the labels are vectors.
    """

    images: Selection
    infos: Sequence[ImageInfo]
    masks: Selection | None = None
    mask_values: MaskValues | None = None
    layers: Sequence[DetectedLayer] = field(default_factory=list)
    pairs: Pairs = field(default_factory=list)

    @cached_property
    def has_alpha_mask(self) -> bool | None:
        """Whether the loader reads a band that is tagged as alpha as a mask, or None if it would ask."""
        if not (rasters := [info.raster for info in self.infos if info.has_alpha_tag]):
            return False
        try:
            is_mask = decide_alpha_mask(rasters)
        except UserError:
            return None
        return rasters[0].metadata.has_alpha if is_mask is None else is_mask

    @property
    def band_counts(self) -> set[int]:
        """The distinct band counts of the images, without an alpha mask."""
        return {info.band_count - bool(info.has_alpha_tag and self.has_alpha_mask) for info in self.infos}

    @property
    def band_names(self) -> list[BandNames]:
        """The distinct band names of the images."""
        return list(dict.fromkeys(info.band_names for info in self.infos))

    @property
    def selections(self) -> list[Selection]:
        """The selections of the images, the masks and the layers."""
        return [self.images, *filter(None, [self.masks]), *(layer.selection for layer in self.layers)]


def list_selections(tree: FileTree, files: Files) -> list[Selection]:
    """Return selections of `files`: those with the fewest exclusions first, and of these the simplest."""
    paths = {path for file in files for path in file.paths}
    selections = [
        Selection(pattern, matches, frozenset(tree.find_paths(pattern) - paths))
        for pattern in dict.fromkeys(tree.list_patterns(files))
        if len(matches := tree.select_matches(pattern, files)) == len(files)
    ]
    return sorted(selections, key=lambda selection: len(selection.excluded_paths))


def have_conflicting_names(names: BandNames, other_names: BandNames) -> bool:
    """Return whether the loader would reject imagery with both names, unless `bands` is set."""
    try:
        match_band_order(names, other_names)
    except BandConflictError:
        return True
    return False


def select_compatible_images(tree: FileTree, infos: dict[FileMatch, ImageInfo]) -> dict[FileMatch, ImageInfo]:
    """Keep the most common kind of image, since a source's `bands` and `scale` apply to all its images."""
    name_counts = Counter(info.band_names for info in infos.values())
    common_names = max(name_counts, key=lambda names: (bool(names), name_counts[names]), default=BandNames())
    conflicts = {names for names in name_counts if have_conflicting_names(names, common_names)}
    profiles = sorted(filter(None, (info.profile for info in infos.values())), key=lambda profile: profile.mean.mean())

    def has_other_units(info: ImageInfo) -> bool:
        median_profile = profiles[len(profiles) // 2] if info.profile else None
        is_comparable = median_profile and median_profile.band_count == info.band_count
        return bool(is_comparable and find_value_mismatch(info.profile, median_profile, IMAGE_RULES))

    kinds = {
        image: (
            min(info.band_count, COLOR_BAND_COUNT),
            info.dtype,
            not (info.band_names in conflicts or has_other_units(info)),
        )
        for image, info in infos.items()
    }
    counts = Counter(kinds.values())
    common_kind = max(counts, key=lambda kind: (counts[kind], kind), default=None)
    reason = "The bands, data type or units differ from those of the other images in"
    tree.add_remark(reason, (image for image in infos if kinds[image] != common_kind))
    return {image: info for image, info in infos.items() if kinds[image] == common_kind}


def make_mask_sources(tree: FileTree, pairs: Pairs) -> list[DetectedSource]:
    """Return one source for the usable pairs, or one per pair if no globs select and pair them."""
    infos = {image: info for image, mask in pairs if (info := tree.inspect_image(image, mask))}
    infos = select_compatible_images(tree, infos)
    values = count_mask_values(list(dict.fromkeys(tree.get_raster(mask) for image, mask in pairs if image in infos)))
    for error in values.errors.values():
        tree.add_error(error)
    pairs = [(image, mask) for image, mask in pairs if image in infos and tree.get_raster(mask) not in values.errors]
    if pairs and (selections := _select_pairs(tree, pairs)):
        return [DetectedSource(selections[0], [infos[image] for image, _ in pairs], selections[1], values, pairs=pairs)]
    return [
        DetectedSource(selections[0], [infos[image]], selections[1], values, pairs=[(image, mask)])
        for image, mask in pairs
        if (selections := _select_pairs(tree, [(image, mask)]))
    ]


def _select_pairs(tree: FileTree, pairs: Pairs) -> tuple[Selection, Selection] | None:
    """Return the selections of images and masks with which the loader forms exactly `pairs`, if there are any."""
    image_files, mask_files = (list(dict.fromkeys(files)) for files in zip(*pairs, strict=True))
    image_paths, mask_paths = ({path for file in files for path in file.paths} for files in (image_files, mask_files))
    expected_keys = {get_file_key(image): get_file_key(mask) for image, mask in pairs}
    # The loader excludes a source's masks from its images, so the image glob may match them.
    image_selections = [
        Selection(selection.pattern, selection.files, selection.excluded_paths - mask_paths)
        for selection in list_selections(tree, image_files)
    ]
    mask_selections = [masks for masks in list_selections(tree, mask_files) if not masks.excluded_paths & image_paths]
    for images, masks in sorted(
        product(image_selections, mask_selections),
        key=lambda pair: len(pair[0].excluded_paths | pair[1].excluded_paths),
    ):
        if len(mask_files) == 1:
            if len(pairs) == 1 or not any(character in masks.pattern for character in "*?["):
                return images, masks
            continue
        try:
            paired_masks = pair_files(images.files, masks.files, "mask")
        except UserError:
            continue
        if dict(zip(map(get_file_key, images.files), map(get_file_key, paired_masks), strict=True)) == expected_keys:
            return images, masks
    return None
