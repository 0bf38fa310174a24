"""Recognizes the format of a vector or annotation file, and summarizes its content for `data init`."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.vector.annotations import AnnotationFile
from rslossbench.data.io.vector.coco import is_coco_document, parse_coco
from rslossbench.data.io.vector.labelme import is_labelme_document, parse_labelme
from rslossbench.data.io.vector.shapes import explode_geometries
from rslossbench.data.io.vector.vector_file import (
    GDAL_SUFFIXES,
    VectorFile,
    find_archive_members,
    is_empty_geojson,
    normalize_attribute_value,
    read_json,
)

_HEADER_BYTES = 4096
_GEOJSON_TYPES = ("FeatureCollection", "Feature", "GeometryCollection", "Polygon", "MultiPolygon", "Topology")
_MAX_SUMMARIZED_FEATURES = 10_000
_MAX_SUMMARIZED_FIELDS = 100


def has_vector_suffix(path: Path) -> bool:
    """Return whether the suffix is that of a supported format. A ZIP archive must also contain a vector file."""
    suffix = path.suffix.lower()
    return bool(find_archive_members(path)) if suffix == ".zip" else suffix in (*GDAL_SUFFIXES, ".json")


def open_vector_file(
    path: Path, layer: str | None = None, crs: str | None = None, encoding: str | None = None
) -> VectorFile | AnnotationFile | None:
    """Return the reader for the format of a file.

    Args:
        path: The file. Only a .json file is read here, because its suffix does not determine its format.
        layer: See `VectorFile`.
        crs: A CRS that overrides the file's.
        encoding: A text encoding that overrides the file's.

    Returns:
        An `AnnotationFile` for labelme and COCO, None for an unrelated JSON file, and otherwise a `VectorFile`.

    Raises:
        UserError: If a .json file is malformed.
    """
    vector_file = VectorFile(path, layer, crs, encoding)
    if path.suffix.lower() != ".json":
        return vector_file
    with translate_errors(path, OSError), path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    # A feature collection may be too large to parse twice.
    if re.search(rb'\A[^{]*\{\s*"type"\s*:\s*"FeatureCollection"', header) and b'"stac_version"' not in header:
        return vector_file
    if is_empty_geojson(path):
        return vector_file
    if not isinstance(document := read_json(path, encoding), dict):
        return None
    if is_labelme_document(document):
        return parse_labelme(document, path)
    if is_coco_document(document):
        return parse_coco(document, path)
    has_features = document.get("type") in _GEOJSON_TYPES or isinstance(document.get("features"), list)
    # A STAC item is a GeoJSON feature, whose geometry is the footprint of an image.
    return vector_file if has_features and "stac_version" not in document else None


@dataclass(frozen=True)
class LayerSummary:
    """The content of one layer of a file.

    Attributes:
        format: "labelme", "COCO", or "GIS" for a file in map coordinates.
        layer: The layer name, if the file has several layers.
        feature_count: The number of features or annotations.
        geometry_types: A subset of "Polygon", "LineString", "Point" and, for COCO, "BoundingBox".
        value_counts: The count of each normalized value, by field. A large GIS layer is sampled.
    """

    format: str
    layer: str | None
    feature_count: int
    geometry_types: frozenset[str]
    value_counts: dict[str, Counter[str]]


def summarize_vector_file(path: Path, encoding: str | None = None) -> list[LayerSummary]:
    """Return a summary of each layer, or none for an unrelated JSON file. Raises `UserError` if it is unreadable."""
    file = open_vector_file(path, encoding=encoding)
    if not isinstance(file, VectorFile):
        return [_summarize_annotations(file)] if file else []
    names = file.layer_names if len(file.layer_names) > 1 else [None]
    return [_summarize_layer(VectorFile(path, name, encoding=encoding)) for name in names]


def _summarize_annotations(file: AnnotationFile) -> LayerSummary:
    annotations = [annotation for image in file.images for annotation in image.annotations]
    value_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for annotation in annotations:
        for field, value in annotation.attributes.items():
            value_counts[field][normalize_attribute_value(value)] += 1
    geometry_types = frozenset(annotation.geometry_type for annotation in annotations)
    return LayerSummary(file.format, None, len(annotations), geometry_types, dict(value_counts))


def _summarize_layer(file: VectorFile) -> LayerSummary:
    dtypes = zip(file.info["fields"], file.info["dtypes"], strict=True)
    fields = [field for field, dtype in dtypes if "float" not in dtype][:_MAX_SUMMARIZED_FIELDS]
    geometries, values_by_field = file.read_columns(fields, max_features=_MAX_SUMMARIZED_FEATURES)
    geometry_types = frozenset(geometry.geom_type for geometry in explode_geometries(geometries)[0])
    value_counts = {field: Counter(values) for field, values in values_by_field.items()}
    return LayerSummary("GIS", file.layer, file.info["features"], geometry_types, value_counts)
