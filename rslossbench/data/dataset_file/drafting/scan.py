"""Detects the images, masks and vectors in a directory tree, and groups them into sources."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rslossbench.data.dataset_file.drafting.file_tree import UNDECODABLE_BYTE, Files, FileTree
from rslossbench.data.dataset_file.drafting.mask_pairing import pair_masks
from rslossbench.data.dataset_file.drafting.name_hints import is_derived_file
from rslossbench.data.dataset_file.drafting.raster_roles import get_role_hint, group_rasters
from rslossbench.data.dataset_file.drafting.source_options import infer_source_split
from rslossbench.data.dataset_file.drafting.sources import DetectedSource, make_mask_sources
from rslossbench.data.dataset_file.drafting.vector_layers import make_vector_sources
from rslossbench.data.io.arrays import list_arrays
from rslossbench.data.io.band_files import group_band_files
from rslossbench.data.io.band_tokens import get_band_key, is_auxiliary_name, is_band_name
from rslossbench.data.io.discovery import FileMatch
from rslossbench.data.io.formats import is_raster_file
from rslossbench.data.io.gdal import open_gdal_dataset
from rslossbench.data.io.tiles import TileFile, georeference_tiles
from rslossbench.data.io.vector.annotations import NAME_FIELD
from rslossbench.data.io.vector.vector_formats import has_vector_suffix
from rslossbench.errors import UserError

_SIDECAR_SUFFIXES = (
    *(".aux.xml", ".ovr", ".msk", ".hdr", ".sta", ".prj", ".wld", ".tfw", ".tifw", ".pgw", ".pngw", ".jgw", ".j2w"),
    *(".shx", ".dbf", ".cpg", ".qix", ".qmd", ".qml", ".sbn", ".sbx", ".gfs", ".xsd", "-wal", "-shm"),
    *("-sheet.png", ".toml", ".md", "thumbs.db"),
)


def scan_directory(directory: Path, base_directory: Path) -> tuple[FileTree, list[DetectedSource]]:
    """Detect the sources in a directory tree.

    Args:
        directory: The resolved root of the tree.
        base_directory: The resolved directory that the globs of the sources start from.

    Returns:
        The tree, which has remarks about the files that are not part of any source, and the sources.
    """
    tree = FileTree(directory, base_directory)
    files = [file for file in tree.list_files() if not file.path.name.lower().endswith(_SIDECAR_SUFFIXES)]
    # The cloud and detector masks of a Sentinel-2 product are no labels.
    files = [file for file in files if "QI_DATA" not in tree.get_relative_path(file.path).parts]
    derived_paths = {file.path for file in files if is_derived_file(tree.get_relative_path(file.path))}
    derived_paths.update(path for file in files for path in _list_vrt_sources(file.path))
    sources = _detect_sources(tree, [file for file in files if file.path not in derived_paths])
    if derived_files := [file for file in files if file.path in derived_paths]:
        tree.add_remark("Skipped as previews, predictions or parts of a VRT:", derived_files)
        if not sources:  # the whole dataset may be in a directory such as "preview"
            tree = FileTree(directory, base_directory)
            sources = _detect_sources(tree, files)
    return tree, sources


def _list_vrt_sources(path: Path) -> list[Path]:
    from rasterio.errors import RasterioError

    if path.suffix.lower() == ".vrt":
        with suppress(RasterioError, UnicodeError), open_gdal_dataset(path) as dataset:
            return [Path(os.path.normpath(name)) for name in dataset.files[1:]]
    return []


def _detect_sources(tree: FileTree, files: Files) -> list[DetectedSource]:
    raster_files: list[FileMatch] = []
    vector_files: list[FileMatch] = []
    other_files: list[FileMatch] = []
    for file in files:
        if UNDECODABLE_BYTE.search(str(file.path)):
            tree.add_remark("Rename these files, whose paths are not UTF-8:", [file])
        elif is_raster_file(file.path):
            raster_files.append(file)
        else:
            (vector_files if has_vector_suffix(file.path) else other_files).append(file)
    groups = group_rasters(tree, _group_bands(tree, raster_files))
    image_groups = [_georeference_tiles(tree, images) for images in groups["image"]]
    mask_groups = [_georeference_tiles(tree, masks) for masks in groups["mask"]]
    pairs_by_source = pair_masks(tree, mask_groups, image_groups)
    sources = [source for pairs in pairs_by_source for source in make_mask_sources(tree, pairs)]
    sources += make_vector_sources(tree, vector_files, image_groups)
    sources = _remove_duplicates(tree, sources)
    labelled_paths = {file.path for source in sources for file in source.images.files}
    for images in image_groups:
        tree.add_remark(
            "No labels were found for",
            (file for file in tree.select_unmentioned(images) if file.path not in labelled_paths),
        )
    tree.add_remark("Neither rasters nor vector labels:", other_files)
    return sources


def _remove_duplicates(tree: FileTree, sources: list[DetectedSource]) -> list[DetectedSource]:
    """Drop the union of training and held-out labels, and an excerpt of another annotation file."""
    splits = {source: infer_source_split(tree, source) for source in sources}
    paths = {source: {file.path for file in source.images.files} for source in sources}
    split_paths = set().union(*(paths[source] for source in sources if splits[source]))
    has_splits = "train" in splits.values() and not {"val", "test"}.isdisjoint(splits.values())
    values = {source: _get_annotation_values(source) for source in sources if source.layers}
    kept_sources = []
    for source in sources:
        is_union = has_splits and splits[source] is None and paths[source] <= split_paths
        is_excerpt = values.get(source) and any(
            splits[other] == splits[source] and paths[source] < paths[other] and values[source] <= values[other]
            for other in values
        )
        if is_union or is_excerpt:
            tree.add_remark("Other labels cover the same images as", source.selections[1].files)
        else:
            kept_sources.append(source)
    return kept_sources


def _get_annotation_values(source: DetectedSource) -> set[str]:
    layers = (layer for layer in source.layers if not layer.is_georeferenced)
    return {value for layer in layers for value in layer.value_counts.get(NAME_FIELD, ())}


def _group_bands(tree: FileTree, files: Files) -> list[FileMatch]:
    """Return one entry per raster: a file, a variable of a file that has several, or the band files of a scene."""
    rasters = [raster for file in files for raster in _iter_variables(tree, file)]
    candidates = [file for file in rasters if not file.variable and get_role_hint(tree, file) != "mask"]
    scenes, other_files = group_band_files(candidates)
    grouped_files = set(candidates).difference(other_files)
    band_paths = {path for scene in scenes for path in scene.paths}
    unused_files = (file for file in candidates if file in grouped_files and file.path not in band_paths)
    tree.add_remark("Skipped as quality layers or coarser copies of bands:", unused_files)
    return [*scenes, *(file for file in rasters if file not in grouped_files)]


def _iter_variables(tree: FileTree, file: FileMatch) -> Iterator[FileMatch]:
    try:
        names = list(list_arrays(file.path))
    except UserError as error:
        tree.add_error(error)
        return
    if len(names) < 2:
        yield file
        return
    base_names = {name: name.rpartition("/")[2] for name in names}
    band_names = [name for name in names if is_band_name(base_names[name])]
    if band_names:
        yield replace(file, variable=",".join(sorted(band_names, key=lambda name: get_band_key(base_names[name]))))
    for name in names:
        variable = replace(file, variable=name)
        if name not in band_names and (get_role_hint(tree, variable) == "mask" or not is_auxiliary_name(name)):
            yield variable


def _georeference_tiles(tree: FileTree, files: Files) -> Files:
    """If `files` are map tiles, return those of the highest zoom level, since the others show the same ground."""
    try:
        files = georeference_tiles(files)
    except UserError:  # raised if the pixels indicate TMS
        files = georeference_tiles(files, "tms")
    if not (tiles := [file for file in files if isinstance(file, TileFile)]):
        return files
    zoom = max(tile.index.zoom for tile in tiles)
    tree.add_remark("Skipped as tiles of a lower zoom level:", (tile for tile in tiles if tile.index.zoom < zoom))
    return [tile for tile in tiles if tile.index.zoom == zoom]
