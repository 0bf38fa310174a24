"""The common representation of labelme and COCO annotations, whose geometries are in pixel coordinates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from rslossbench.data.io.vector.shapes import Geometry
from rslossbench.errors import UserError

type AnnotationFormat = Literal["labelme", "COCO", "pixel"]
"""The format "pixel" is any vector file with `crs = "pixel"`."""

NAME_FIELD = "label"
"""The attribute that holds the label of a labelme shape, or the category name of a COCO annotation."""
ID_FIELD = "category_id"
BOUNDING_BOX = "BoundingBox"
"""The geometry type of an object whose outline is unknown."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """One object in an image.

    Attributes:
        attributes: The values by lowercase field name.
        geometry_type: "Polygon", "LineString", "Point" or `BOUNDING_BOX`.
        build_geometry: Returns the geometry. It is deferred so that masks are decoded one image at a time.
    """

    attributes: Mapping[str, Any]
    geometry_type: str
    build_geometry: Callable[[], Geometry]


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    """The annotations of one image.

    Attributes:
        path: The annotation file.
        image_paths: Paths that resemble the image's, in decreasing order of reliability. They need not exist.
        shape: The height and width of the image that was annotated, if the file states them.
        annotations: The objects. An image without any is background throughout.
        image_id: Distinguishes the entries of one file.
    """

    path: Path
    image_paths: Sequence[Path]
    shape: tuple[int, int] | None
    annotations: Sequence[Annotation]
    image_id: str | None = None


@dataclass(frozen=True, eq=False)
class AnnotationFile:
    """The parsed content of a file of annotations."""

    path: Path
    format: AnnotationFormat
    images: Sequence[AnnotatedImage]


def validate_document[Model: BaseModel](document: Any, model: type[Model], path: Path) -> Model:
    """Return a parsed JSON document as an instance of `model`. Raises `UserError` with the location of an error."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"]))
        raise UserError(f"Cannot read {path}: {location}: {details['msg']}. Export the file again.") from error


def resolve_image_path(annotation_path: Path, image_path: str) -> Path:
    """Return a path from an annotation file, written with either separator, relative to the file's directory."""
    return annotation_path.parent / image_path.replace("\\", "/")


def make_polygon(points: NDArray[np.float64]) -> Geometry:
    """Return the polygon with the [N, 2] vertices, which is empty if there are fewer than three."""
    import shapely

    return shapely.Polygon(points if len(points) >= 3 else None)


def polygonize_mask(mask: NDArray[np.bool_], left: int, top: int) -> Geometry:
    """Return the outline of the true pixels of an [H, W] mask, whose first pixel is at column `left` and row `top`."""
    import shapely
    from affine import Affine
    from rasterio.features import shapes

    if not mask.any():
        return shapely.Polygon()
    outlines = shapes(mask.view(np.uint8), mask, transform=Affine.translation(left, top))
    return shapely.MultiPolygon([shapely.geometry.shape(outline) for outline, _ in outlines])
