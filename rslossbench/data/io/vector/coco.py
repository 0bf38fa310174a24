"""Reading COCO's JSON files, each of which annotates many images with polygons or run-length encoded (RLE) masks."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, FiniteFloat

from rslossbench.data.io.vector.annotations import (
    BOUNDING_BOX,
    ID_FIELD,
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
from rslossbench.errors import UserError
from rslossbench.limits import MAX_PIXELS

_MIN_POLYGON_COORDINATES = 6
_MAX_COUNT_BITS = 2 * MAX_PIXELS.bit_length()


class _Model(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # an id is a number or a string


class _Image(_Model):
    id: str
    file_name: str
    height: int | None = None
    width: int | None = None


class _Category(_Model):
    id: str
    name: str
    supercategory: Any = None


class _Rle(_Model):
    size: tuple[int, int]
    counts: list[int] | str


class _Annotation(_Model):
    image_id: str
    category_id: str
    # Writers also use {} and "" for a missing segmentation.
    segmentation: Annotated[list[Any] | _Rle | None, BeforeValidator(lambda value: value or None)] = None
    bbox: list[FiniteFloat] | None = None
    iscrowd: int | None = None


class _Document(_Model):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def is_coco_document(document: dict[str, Any]) -> bool:
    """Return whether a JSON object has the structure of a COCO file."""
    return isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list)


def parse_coco(document: dict[str, Any], path: Path) -> AnnotationFile:
    """Parse the JSON object of the COCO file at `path`.

    Raises:
        UserError: If the file is malformed, or has no annotation with a segmentation.
    """
    if any(isinstance(entry, dict) and "segments_info" in entry for entry in document["annotations"][:1]):
        raise UserError(f"{path} is a COCO panoptic file. Convert its PNG files to class masks, and set masks.")
    content = validate_document(document, _Document, path)
    if not any(map(_has_segmentation, content.annotations)):
        description = "only bounding boxes" if content.annotations else "no annotations"
        raise UserError(f"{path} has {description}. Export it with a segmentation (polygons or RLE) for each object.")
    shapes = {
        image.id: (image.height, image.width) if image.height and image.width else None for image in content.images
    }
    if len(shapes) < len({(image.id, image.file_name) for image in content.images}):
        raise UserError(f"In {path}, different images have the same id. Export the file again.")
    categories = {category.id: category for category in content.categories}
    annotations: dict[str, list[Annotation]] = defaultdict(list)
    for entry in content.annotations:
        if entry.image_id not in shapes:
            continue  # subsets are often made by filtering only the list of images
        category = categories.get(entry.category_id) or _Category(id=entry.category_id, name=entry.category_id)
        attributes = {
            NAME_FIELD: category.name,
            ID_FIELD: category.id,
            "supercategory": category.supercategory,
            "iscrowd": entry.iscrowd or 0,
        }
        geometry_type = "Polygon" if _has_segmentation(entry) else BOUNDING_BOX
        build_geometry = partial(_build_geometry, entry, shapes[entry.image_id])
        annotations[entry.image_id].append(Annotation(attributes, geometry_type, build_geometry))
    if not annotations:
        raise UserError(f"In {path}, no image_id of an annotation is the id of an image. Export the file again.")
    images = [
        AnnotatedImage(
            path, [resolve_image_path(path, image.file_name)], shapes[image.id], annotations[image.id], image.id
        )
        for image in content.images
    ]
    return AnnotationFile(path, "COCO", images)


def _get_polygon_parts(segmentation: list[Any]) -> list[list[Any]]:
    """Return the coordinate lists of the parts that have an area. Some writers omit the outer list of a single part."""
    parts = segmentation if all(isinstance(part, list) for part in segmentation) else [segmentation]
    if all(len(part) == 2 for part in parts):  # a list of [x, y] pairs
        parts = [parts]
    return [
        part for part in parts if len(part) >= (3 if part and isinstance(part[0], list) else _MIN_POLYGON_COORDINATES)
    ]


def _has_segmentation(entry: _Annotation) -> bool:
    return isinstance(entry.segmentation, _Rle) or bool(_get_polygon_parts(entry.segmentation or []))


def _build_geometry(entry: _Annotation, image_shape: tuple[int, int] | None) -> Geometry:
    import shapely

    if isinstance(entry.segmentation, _Rle):
        if image_shape not in (None, entry.segmentation.size):
            raise ValueError(f"an RLE has the size {entry.segmentation.size}, but its image has {image_shape}")
        return _polygonize_rle(entry.segmentation)
    if parts := _get_polygon_parts(entry.segmentation or []):
        vertices = [np.array(part, dtype=np.float64).reshape(-1, 2) for part in parts]
        if not all(np.isfinite(points).all() for points in vertices):
            raise ValueError("a polygon has a coordinate that is not a finite number")
        return shapely.GeometryCollection(list(map(make_polygon, vertices)))
    left, top, width, height = entry.bbox or (0, 0, 0, 0)
    return shapely.box(left, top, left + width, top + height)


def _polygonize_rle(rle: _Rle) -> Geometry:
    """Decode only the object's bounding box. pycocotools would allocate the whole image for each object."""
    height, width = rle.size
    counts = _decompress_counts(rle.counts) if isinstance(rle.counts, str) else rle.counts
    if min(counts, default=0) < 0 or not 0 < sum(counts) == height * width <= MAX_PIXELS:
        raise ValueError(f"the run lengths of an RLE do not add up to its size {rle.size}")
    # The runs are in column-major order, and alternate between background and object.
    boundaries = np.cumsum(counts)
    starts, stops = boundaries[:-1:2], boundaries[1::2]
    starts, lengths = starts[stops > starts], (stops - starts)[stops > starts]
    if not lengths.size:
        return make_polygon(np.empty((0, 2)))
    left, right = starts[0] // height, (starts[-1] + lengths[-1] - 1) // height + 1
    top, bottom = int((starts % height).min()), int((starts % height + lengths).max())
    if bottom > height:  # a run continues in the next column
        top, bottom = 0, height
    mask = np.zeros((right - left) * (bottom - top), dtype=np.bool_)
    offsets = (starts // height - left) * (bottom - top) + starts % height - top
    for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
        mask[offset : offset + length] = True
    return polygonize_mask(np.ascontiguousarray(mask.reshape(right - left, -1).T), int(left), top)


def _decompress_counts(text: str) -> list[int]:
    """Decode signed integers in little-endian groups of 5 bits, each with a continuation bit and an offset of 48."""
    counts: list[int] = []
    value = shift = 0
    for byte in text.encode("ascii"):
        has_continuation, bits = divmod(byte - 48, 32)
        value |= bits << shift
        shift += 5
        if shift > _MAX_COUNT_BITS:
            raise ValueError("an RLE has invalid counts")
        if not has_continuation:
            value -= (bits >= 16) << shift
            # From the fourth run, the value is the difference from the previous run of the same parity.
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
    return counts
