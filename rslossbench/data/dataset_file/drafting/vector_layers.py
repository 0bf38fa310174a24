"""Groups vector and annotation files into layers, and finds the images that each layer labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rslossbench.data.dataset_file.drafting.file_tree import (
    MAX_INDIVIDUAL_FILES,
    Files,
    FileTree,
    ImageInfo,
    partition_items,
)
from rslossbench.data.dataset_file.drafting.mask_pairing import get_similarity, may_pair, rank_image
from rslossbench.data.dataset_file.drafting.name_hints import is_area_name
from rslossbench.data.dataset_file.drafting.sources import (
    COLOR_BAND_COUNT,
    DetectedLayer,
    DetectedSource,
    list_selections,
    select_compatible_images,
)
from rslossbench.data.io.discovery import FileMatch
from rslossbench.data.io.grid import Grid, reproject
from rslossbench.data.io.vector.annotations import AnnotationFile
from rslossbench.data.io.vector.name_pairing import (
    get_path_key,
    pair_annotations,
    pair_by_similar_name,
    pair_by_trailing_numbers,
)
from rslossbench.data.io.vector.vector_file import VectorFile
from rslossbench.data.io.vector.vector_formats import LayerSummary, open_vector_file, summarize_vector_file
from rslossbench.data.io.vector.vectors import Vectors
from rslossbench.data.io.warp import get_covering_window
from rslossbench.errors import UserError

type _Infos = dict[FileMatch, ImageInfo]
type _Labels = dict[FileMatch, object]
"""The file or annotation that labels each image."""

_FULL_COVERAGE_FRACTION = 0.7
_MAX_TILE_OVERLAP = 2


def make_vector_sources(tree: FileTree, files: Files, image_groups: Sequence[Files]) -> list[DetectedSource]:
    """Return one source per set of images that layers label, because a source's layers label all its images."""
    layers_by_images: dict[tuple[FileMatch, ...], list[DetectedLayer]] = defaultdict(list)
    layers = list(_iter_layers(tree, files))
    area_layers = (
        [layer for layer in layers if _is_surveyed_area(layer)] if not all(map(_is_surveyed_area, layers)) else []
    )
    for layer in (layer for layer in layers if layer not in area_layers):
        groups = [images for images in image_groups if may_pair(tree, layer.selection.files, images)]
        try:
            matches = list(_iter_matches(tree, layer, groups))
        except UserError as error:
            tree.add_error(error)
            continue
        if not matches:
            reason = "No georeferenced image overlaps" if layer.is_georeferenced else "No image pairs with"
            tree.add_remark(reason, layer.selection.files)
        for infos, matched_layer in matches:
            surveyed = _find_surveyed_area(area_layers, matched_layer, infos)
            layers_by_images[tuple(infos)].append(replace(matched_layer, surveyed=surveyed))
    return [
        DetectedSource(selections[0], list(_inspect_images(tree, images).values()), layers=layers)
        for images, layers in layers_by_images.items()
        if (selections := list_selections(tree, images))
    ]


def _is_surveyed_area(layer: DetectedLayer) -> bool:
    file, *other_files = layer.selection.files
    is_one_polygon_layer = layer.is_georeferenced and not (layer.has_lines or layer.name or other_files)
    return is_one_polygon_layer and is_area_name(file.path.stem)


def _find_surveyed_area(area_layers: Sequence[DetectedLayer], layer: DetectedLayer, infos: _Infos) -> str | None:
    """Return the path of the only area that overlaps the images, if there is one."""
    paths = [
        str(area.selection.pattern)
        for area in area_layers
        if (extent := _compute_extent(area.selection.files, None))
        and any(info.grid.is_georeferenced and _intersects(info.grid, extent) for info in infos.values())
    ]
    return paths[0] if len(paths) == 1 and layer.is_georeferenced and not layer.crs else None


def _iter_layers(tree: FileTree, files: Files) -> Iterator[DetectedLayer]:
    summaries: dict[FileMatch, list[LayerSummary]] = {}
    for file in files:
        try:
            summaries[file] = summarize_vector_file(file.path)
        except UserError as error:
            tree.add_error(error)
    tree.add_remark("Neither rasters nor vector labels:", (file for file in summaries if not summaries[file]))

    def get_key(file: FileMatch) -> tuple[object, ...]:
        return file.path.suffix.lower(), summaries[file][0].format, *(summary.layer for summary in summaries[file])

    for directory_files in tree.partition_by_directory([file for file in summaries if summaries[file]]):
        for similar_files in partition_items(directory_files, get_key):
            for layer_files in _partition_into_layers(similar_files, summaries[similar_files[0]][0]):
                for layer_summaries in zip(*(summaries[file] for file in layer_files), strict=True):
                    if not any(summary.feature_count for summary in layer_summaries):
                        tree.add_remark("There are no features in a layer of", layer_files)
                    elif selections := list_selections(tree, layer_files):
                        yield DetectedLayer.from_summaries(selections[0], layer_summaries)


def _partition_into_layers(files: list[FileMatch], summary: LayerSummary) -> list[list[FileMatch]]:
    """Files form one layer if each is about one image or tile: their names differ only in numbers, or they are many."""
    if summary.format == "COCO" and len(files) <= MAX_INDIVIDUAL_FILES:
        return [[file] for file in files]
    if summary.format != "GIS":
        return [files]
    partitions = partition_items(files, lambda file: re.sub(r"\d+", "*", file.path.stem))
    if len(partitions) <= MAX_INDIVIDUAL_FILES:
        return partitions
    extents = [extent for file in files if (extent := VectorFile(file.path, summary.layer).extent) is not None]
    if not extents:
        return [files]
    total_area = np.ptp(extents, axis=1).prod(axis=1).sum()
    return [files] if total_area <= _MAX_TILE_OVERLAP * np.ptp(extents, axis=(0, 1)).prod() else partitions


def _inspect_images(tree: FileTree, images: Files) -> _Infos:
    return {image: info for image in images if (info := tree.inspect_image(image))}


def _iter_matches(
    tree: FileTree, layer: DetectedLayer, image_groups: Sequence[Files]
) -> Iterator[tuple[_Infos, DetectedLayer]]:
    """Yield each set of images that `layer` labels. Raise `UserError` if the loader would reject the layer."""
    files = layer.selection.files
    if not layer.is_georeferenced:
        annotations = [
            file for file in (open_vector_file(file.path) for file in files) if isinstance(file, AnnotationFile)
        ]
        matches = _match_by_name(tree, files, image_groups, partial(_pair_annotations, annotations))
    else:
        matches = _match_by_name(tree, files, image_groups, partial(_pair_tiles, layer)) if len(files) > 1 else []
        if not matches:
            matches, layer = _match_by_extent(tree, layer, image_groups)
    for infos in matches:
        compatible_infos = select_compatible_images(tree, infos)
        _validate_layer(layer, compatible_infos)
        yield compatible_infos, layer


def _match_by_name(
    tree: FileTree, files: Files, image_groups: Sequence[Files], pair_images: Callable[[_Infos], _Labels]
) -> list[_Infos]:
    """Give each file or annotation to an image of the most similar groups that pair with any."""
    similarities = [get_similarity(tree, files, images) for images in image_groups]
    for similarity in sorted(set(similarities), reverse=True):
        groups = [images for images, value in zip(image_groups, similarities, strict=True) if value == similarity]
        matches = []
        used_labels: set[object] = set()
        for images in sorted(groups, key=lambda images: rank_image(tree, images[0]), reverse=True):
            infos = _inspect_images(tree, images)
            labels = pair_images(infos) if infos else {}
            if labelled_infos := {image: infos[image] for image, label in labels.items() if label not in used_labels}:
                matches.append(labelled_infos)
                used_labels.update(labels.values())
        if matches:
            return matches
    return []


def _pair_annotations(files: Sequence[AnnotationFile], infos: _Infos) -> _Labels:
    entries_by_image = zip(infos, pair_annotations(files, [image.path for image in infos]), strict=True)
    return {
        image: entries[0]
        for image, entries in entries_by_image
        if entries and all(entry.shape in (None, infos[image].grid.shape) for entry in entries)
    }


def _pair_tiles(layer: DetectedLayer, infos: _Infos) -> _Labels:
    """Pair by name, since an empty file has no extent. The extents of other files must confirm the pairs."""
    images, files = [image for image in infos if infos[image].grid.is_georeferenced], layer.selection.files
    if not images:
        return {}
    keys = [[get_path_key(file.path) for file in side] for side in (images, files)]
    pairs = max(pair_by_similar_name(*keys), pair_by_trailing_numbers(*keys), key=len)
    votes: Counter[bool] = Counter()
    for image_index, file_index in sorted(pairs.items()):
        if votes.total() < MAX_INDIVIDUAL_FILES and (extent := _compute_extent([files[file_index]], layer.name)):
            votes[_intersects(infos[images[image_index]].grid, extent)] += 1
    is_confirmed = votes[True] > votes[False]
    return {images[image_index]: files[index] for image_index, index in sorted(pairs.items())} if is_confirmed else {}


def _match_by_extent(
    tree: FileTree, layer: DetectedLayer, image_groups: Sequence[Files]
) -> tuple[list[_Infos], DetectedLayer]:
    """Return the covered images. If either the layer or the images lack a CRS, they get that of the other."""
    from pyproj import CRS

    if not (extent := _compute_extent(layer.selection.files, layer.name)):
        return [], layer

    def select_matches(extent: Grid, default_crs: str | None = None) -> list[_Infos]:
        groups = (
            {
                image: replace(info, grid=replace(info.grid, crs=info.grid.crs or default_crs))
                for image, info in _inspect_images(tree, images).items()
                if info.grid.transform and (info.grid.crs or default_crs)
            }
            for images in image_groups
        )
        return [infos for group in groups if (infos := _select_covered_images(group, extent))]

    matches = select_matches(extent) if extent.crs else []
    if not matches and _has_valid_crs(extent):
        layer = replace(layer, image_crs=CRS(extent.crs).to_string())
        matches = select_matches(extent, extent.crs)
    elif not matches:
        matches = select_matches(replace(extent, crs=None))
        crs_values = {info.grid.crs for infos in matches for info in infos.values()}
        if len(crs_values) != 1:
            return [], layer
        layer = replace(layer, crs=CRS(crs_values.pop()).to_string())
    # An elevation model or a panchromatic band covers the same ground as the color imagery.
    color_matches = [infos for infos in matches if any(info.band_count >= COLOR_BAND_COUNT for info in infos.values())]
    return color_matches or matches, layer


def _has_valid_crs(extent: Grid) -> bool:
    """Return False without a CRS, or for meters in a GeoJSON file, which is in degrees unless it declares otherwise."""
    from pyproj import CRS

    return bool(extent.crs) and not (CRS(extent.crs).is_geographic and abs(np.array(extent.transform)).max() > 360)


def _select_covered_images(infos: _Infos, extent: Grid) -> _Infos:
    covered_infos = {image: info for image, info in infos.items() if _intersects(info.grid, extent)}
    # The loader leaves the tiles outside the extent unlabelled, so they need not be listed in exclude.
    are_tiles = len(infos) > MAX_INDIVIDUAL_FILES or len(covered_infos) > _FULL_COVERAGE_FRACTION * len(infos)
    return infos if covered_infos and are_tiles else covered_infos


def _intersects(grid: Grid, extent: Grid) -> bool:
    return get_covering_window(grid, extent, padding=1) is not None


def _compute_extent(files: Files, layer_name: str | None) -> Grid | None:
    """Return the bounding box of all features as a grid of one pixel, or None if there are no features."""
    vector_files = (VectorFile(file.path, layer_name) for file in files)
    extents = [(file.extent, file.info["crs"]) for file in vector_files if file.extent is not None]
    if not extents:
        return None
    crs = extents[0][1]
    corners = [reproject(extent, file_crs, crs) for extent, file_crs in extents]
    (west, south), (east, north) = np.min(corners, axis=(0, 1)), np.max(corners, axis=(0, 1))
    return Grid(1, 1, (east - west, 0, west, 0, south - north, north), crs)


def _validate_layer(layer: DetectedLayer, infos: _Infos) -> None:
    """Read the layer as the loader will."""
    paths = [file.path for file in layer.selection.files]
    vectors = Vectors(paths, "feature", layer=layer.name, crs=layer.crs, **layer.width_option)
    vectors.survey_images([(info.raster.name, info.grid) for info in infos.values()])
