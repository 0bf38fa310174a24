"""Reading labelme's JSON files, each of which annotates one image."""

import base64
import io
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from rslossbench.data.io.vector.annotations import (
    NAME_FIELD,
    AnnotatedImage,
    Annotation,
    AnnotationFile,
    make_polygon,
    polygonize_mask,
    resolve_image_path,
    validate_document,
)
from rslossbench.data.io.vector.shapes import Geometry
from rslossbench.errors import make_unknown_name_error

IGNORE_NAME = "__ignore__"
BACKGROUND_NAME = "_background_"

_GEOMETRY_TYPES = {
    **dict.fromkeys(("polygon", "rectangle", "oriented_rectangle", "rotation", "circle", "mask"), "Polygon"),
    **dict.fromkeys(("line", "linestrip"), "LineString"),
    **dict.fromkeys(("point", "points"), "Point"),
}


class _Shape(BaseModel):
    label: str | int | None
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    group_id: Any = None
    description: Any = None
    mask: str | None = None


class _Document(BaseModel):
    shapes: list[_Shape]
    image_path: str | None = Field(None, alias="imagePath")
    height: int | None = Field(None, alias="imageHeight")
    width: int | None = Field(None, alias="imageWidth")


def is_labelme_document(document: dict[str, Any]) -> bool:
    """Return whether a JSON object has the structure of a labelme file."""
    if not isinstance(shapes := document.get("shapes"), list):
        return False
    has_points = any(isinstance(shape, dict) and "points" in shape for shape in shapes)
    return has_points or not document.keys().isdisjoint(("imagePath", "imageData", "imageHeight"))


def parse_labelme(document: dict[str, Any], path: Path) -> AnnotationFile:
    """Parse the JSON object of the labelme file at `path`. Raises `UserError` if it is malformed."""
    content = validate_document(document, _Document, path)
    annotations = []
    for shape in content.shapes:
        shape_type = shape.shape_type or "polygon"  # the only type of early versions
        if shape_type not in _GEOMETRY_TYPES:
            raise make_unknown_name_error(f"shape_type in {path},", shape_type, _GEOMETRY_TYPES)
        attributes = {NAME_FIELD: shape.label, "group_id": shape.group_id, "description": shape.description}
        annotations.append(Annotation(attributes, _GEOMETRY_TYPES[shape_type], partial(_build_geometry, shape)))
    # imagePath is stale once the image and its file have been renamed, so the file's own name takes precedence.
    image_paths = [path, resolve_image_path(path, content.image_path or path.name)]
    image_shape = (content.height, content.width) if content.height and content.width else None
    return AnnotationFile(path, "labelme", [AnnotatedImage(path, image_paths, image_shape, annotations)])


def _build_geometry(shape: _Shape) -> Geometry:
    import shapely

    points = np.reshape(shape.points, (-1, 2))
    match shape.shape_type:
        case "point" | "points":
            return shapely.MultiPoint(points)
        case "line" | "linestrip":
            return shapely.LineString(points) if len(points) > 1 else shapely.MultiPoint(points)
        case "rectangle" if len(points) == 2:
            return shapely.box(*points.min(axis=0), *points.max(axis=0))
        case "circle":
            center, rim_point = points
            return shapely.Point(center).buffer(math.dist(center, rim_point), quad_segs=64)
        case "mask":
            return _decode_mask(shape.mask or "", *points.min(axis=0).round().astype(int).tolist())
        case _:
            return make_polygon(points)


def _decode_mask(encoded_png: str, left: int, top: int) -> Geometry:
    from PIL import Image

    with Image.open(io.BytesIO(base64.b64decode(encoded_png))) as image:
        return polygonize_mask(np.asarray(image.convert("L")) > 0, left, top)
