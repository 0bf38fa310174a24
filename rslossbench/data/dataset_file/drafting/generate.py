"""`data init`: writes the sources that were detected in a directory as a dataset file for the user to complete."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, Comment, Item, Table

from rslossbench._utils.text import find_stored_path, fold_name, format_count, replace_unprintable
from rslossbench.data.dataset_file.drafting.file_tree import FileTree, Pattern
from rslossbench.data.dataset_file.drafting.label_table import MaskValues
from rslossbench.data.dataset_file.drafting.scan import scan_directory
from rslossbench.data.dataset_file.drafting.source_options import (
    Option,
    draft_resolution,
    draft_source_options,
    infer_source_names,
)
from rslossbench.data.dataset_file.drafting.sources import DetectedLayer, DetectedSource
from rslossbench.data.dataset_file.schema import PLACEHOLDER
from rslossbench.data.io.masks import WILDCARD_KEY
from rslossbench.data.io.vector.annotations import NAME_FIELD
from rslossbench.data.io.vector.labelme import BACKGROUND_NAME, IGNORE_NAME
from rslossbench.data.spec import BACKGROUND, IGNORE
from rslossbench.errors import UserError
from rslossbench.limits import MAX_CLASSES

_MAX_LISTED_FIELDS = 5
_MAX_LISTED_FIELD_VALUES = 12
_MAX_LISTED_REMARKS = 8
_CLASS_FIELDS = ("class", "classname", "label", "category", "classid", "landcover", "landuse", "crop", "croptype")
_LABELS_BY_RESERVED_VALUE = {BACKGROUND_NAME: BACKGROUND, BACKGROUND: BACKGROUND, IGNORE_NAME: IGNORE}
_BACKGROUND_COMMENT = "background = false  # if no class means 'everything else'; or the name of the class that does"


def generate_dataset_file(directory: Path, output_path: Path) -> str:
    """Scan a directory and write a dataset file with placeholders for its labels.

    Args:
        directory: The root of the images, masks and vectors.
        output_path: The file to create.

    Returns:
        The content of the file.

    Raises:
        UserError: If `directory` contains no labelled images, or `output_path` exists or cannot be written.
    """
    directory, output_path = find_stored_path(directory), find_stored_path(output_path)
    if not directory.is_dir():
        raise UserError(f"The directory {directory} does not exist.")
    if output_path.exists():
        raise UserError(f"{output_path} already exists. Delete it, or choose another file with -o.")
    if not output_path.parent.is_dir():
        raise UserError(f"The directory {output_path.parent} does not exist. Choose another file with -o.")
    tree, sources = scan_directory(directory.resolve(), output_path.parent.resolve())
    options_by_source = draft_source_options(tree, sources) if sources else {}
    if not options_by_source:
        summary = f"Found no images with masks or vectors in {directory}."
        raise UserError(" ".join([summary, *map(replace_unprintable, tree.format_remarks()[:_MAX_LISTED_REMARKS])]))
    text = _make_document(tree, options_by_source).as_string()
    try:
        with output_path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if output_path.is_file() and not isinstance(error, FileExistsError):
            output_path.unlink()
        raise UserError(f"Cannot write {output_path}: {error.strerror}. Choose another file with -o.") from error
    return text


def _make_document(tree: FileTree, options_by_source: dict[DetectedSource, dict[str, Option]]) -> tomlkit.TOMLDocument:
    sources = list(options_by_source)
    document = tomlkit.document()
    document.add(_make_comment(f"Replace each {PLACEHOLDER!r} with a class or 'ignore', and list the classes here."))
    document["classes"] = [BACKGROUND]
    mask_entries = (source.mask_values.draft_entries() for source in sources if source.mask_values)
    if any(all(entry.label != BACKGROUND for entry in entries) for entries in mask_entries):
        document.add(_make_comment(_BACKGROUND_COMMENT))
    if resolution := draft_resolution(sources):
        document["resolution_m"] = _make_item(*resolution)
    tables = []
    names_by_images: dict[tuple[Pattern, Option | None], str] = {}
    for source, name in zip(sources, infer_source_names(tree, sources), strict=True):
        table = tomlkit.table()
        table["name"] = name
        images_key = source.images.pattern, options_by_source[source].get("split")
        if source.masks and (first_name := names_by_images.setdefault(images_key, name)) != name:
            table.add(_make_comment(f"The images of {first_name!r}. Keep both sources only if their labels differ."))
        table["images"] = _make_item(source.images.pattern, _summarize_images(source))
        for key, option in options_by_source[source].items():
            table[key] = _make_item(*option)
        if resolution and not all(info.grid.pixel_size_m for info in source.infos) and "crs" not in table:
            table["pixel_size_m"] = _make_item(resolution.value, "a guess: the images have no georeference")
        _add_labels(table, tree, source)
        tables.append(table)
    document["source"] = _make_table_array(tables)
    if remarks := tree.format_remarks():
        document.add(tomlkit.nl())
    for remark in remarks:
        document.add(_make_comment(remark))
    return document


def _make_comment(text: str) -> Comment:
    """Return a comment line. File names and attribute values may contain control characters, which TOML forbids."""
    return tomlkit.comment(replace_unprintable(text))


def _make_item(value: Any, comment: str | None = None) -> Item:
    item: Item = tomlkit.item(list(value) if isinstance(value, tuple) else value)
    if comment:
        item.comment(comment).trivia.comment_ws = "  "
    return item


def _make_table_array(tables: Iterable[Table]) -> AoT:
    """Return an array of tables. tomlkit's conversion of a plain list would drop their comment lines."""
    array = tomlkit.aot()
    array.extend(tables)
    return array


def _summarize_images(source: DetectedSource) -> str:
    infos = source.infos
    band_counts = " or ".join(map(str, sorted(source.band_counts)))
    noun = "files" if isinstance(source.images.pattern, str) else "scenes"
    alpha_note = ", and an alpha band that marks the pixels without data" if source.has_alpha_mask else ""
    return f"{noun}: {len(infos):,}, bands: {band_counts}, {infos[0].dtype}{alpha_note}"


def _add_labels(table: Table, tree: FileTree, source: DetectedSource) -> None:
    if source.masks:
        table["masks"] = source.masks.pattern
    if excluded_paths := sorted({path for selection in source.selections for path in selection.excluded_paths}):
        table["exclude"] = tomlkit.item(list(map(tree.format_path, excluded_paths))).multiline(len(excluded_paths) > 1)
    if source.mask_values:
        table["labels"] = _make_mask_labels(source.mask_values)
    if source.layers:
        table["vectors"] = _make_table_array(map(_make_vectors_table, source.layers))


def _make_mask_labels(values: MaskValues) -> Table:
    table = tomlkit.table()
    if values.has_soft_values:
        table.add(_make_comment("Too many different values to list, as compression or soft edges give."))
    total = values.counts.total() + values.transparent_count
    for entry in values.draft_entries():
        count = entry.pixel_count
        table[entry.key] = _make_item(entry.label, f"{count:,} pixels, {count / total:.1%}" if count else None)
    return table


def _make_vectors_table(layer: DetectedLayer) -> Table:
    table = tomlkit.table()
    table["path"] = layer.selection.pattern
    if layer.name:
        table["layer"] = layer.name
    field = _find_class_field(layer)
    if field and layer.is_georeferenced:
        table["field"] = field
    elif not field:
        table["label"] = _make_item(PLACEHOLDER, f"features: {layer.feature_count:,}")
    if layer.crs:
        table["crs"] = _make_item(layer.crs, "the layer declares no valid CRS, and overlaps the images in theirs")
    if layer.surveyed:
        table["surveyed"] = _make_item(layer.surveyed, "a guess: pixels outside this area are unlabelled")
    for key, width in layer.width_option.items():
        table[key] = _make_item(width, "a guess: how wide its lines and points are")
    if field:
        table["labels"] = _make_field_labels(layer, field)
        return table
    max_value_count = min(_MAX_LISTED_FIELD_VALUES, layer.feature_count / 2)
    if fields := [field for field, counts in layer.value_counts.items() if 1 < len(counts) <= max_value_count]:
        table.add(_make_comment("Or replace label with field and labels, to label by one of these attributes:"))
    for field in fields[:_MAX_LISTED_FIELDS]:
        values = ", ".join(tomlkit.item(value).as_string() for value in sorted(layer.value_counts[field]))
        table.add(_make_comment(f"  {field}: {values}"))
    return table


def _find_class_field(layer: DetectedLayer) -> str | None:
    """Return the attribute whose name says that it holds the class, if there is one."""
    if not layer.is_georeferenced:
        return NAME_FIELD if len(layer.value_counts.get(NAME_FIELD, ())) in range(1, MAX_CLASSES) else None
    fields = {
        fold_name(field).replace("_", ""): field
        for field, counts in layer.value_counts.items()
        if 1 < len(counts) < MAX_CLASSES
    }
    return next((fields[name] for name in _CLASS_FIELDS if name in fields), None)


def _make_field_labels(layer: DetectedLayer, field: str) -> Table:
    table = tomlkit.table()
    counts = layer.value_counts[field]
    if layer.selection.files[0].path.suffix.lower() in (".shp", ".zip") and not "".join(counts).isascii():
        table.add(_make_comment("If these keys are garbled, set the layer's encoding, such as 'gbk', and retype them."))
    for value in sorted(counts):
        label = _LABELS_BY_RESERVED_VALUE.get(value, PLACEHOLDER)
        table[value] = _make_item(label, format_count(counts[value], "feature"))
    if counts.total() < layer.feature_count and WILDCARD_KEY not in counts:
        table[WILDCARD_KEY] = _make_item(IGNORE, "any other value: not all features were counted")
    return table
