"""Labels from annotations in pixel coordinates, each of which belongs to one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_file
from rslossbench._utils.text import fold_name
from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.vector.annotations import (
    BOUNDING_BOX,
    ID_FIELD,
    NAME_FIELD,
    AnnotatedImage,
    Annotation,
    AnnotationFile,
)
from rslossbench.data.io.vector.label_selection import LabelSelector
from rslossbench.data.io.vector.labelme import BACKGROUND_NAME, IGNORE_NAME
from rslossbench.data.io.vector.name_pairing import pair_annotations
from rslossbench.data.io.vector.shapes import (
    Geometries,
    Shapes,
    Survey,
    explode_geometries,
    format_count_warnings,
    make_image_box,
    make_valid_polygons,
)
from rslossbench.data.io.vector.vector_file import VectorFile, normalize_attribute_value
from rslossbench.errors import UserError, make_unknown_name_error

_FIELD_ALIASES = {"name": NAME_FIELD, "category": NAME_FIELD, "category_name": NAME_FIELD}


@dataclass(eq=False)
class AnnotationLayer:
    """The files and options of a `Vectors` in pixel coordinates. `Vectors` describes the attributes."""

    name: str
    files: Sequence[AnnotationFile]
    selector: LabelSelector
    width_m: float | None
    width_px: float | None
    rescale: bool
    encoding: str | None

    @cached_property
    def file_hashes(self) -> dict[Path, str]:
        """The hash of each file, which all images of a COCO file share."""
        return {file.path: hash_file(file.path) for file in self.files}

    def survey_images(self, images: Sequence[tuple[str, Grid]], is_all_surveyed: bool) -> Survey:
        """Pair the annotations with the images. An image without an entry is unsurveyed, unless `is_all_surveyed`.

        Raises:
            UserError: If no image has an entry, an entry has another size than its image, a value has no label, or
                a width is missing.
        """
        import shapely

        entries_by_image = pair_annotations(self.files, [Path(name) for name, _ in images])
        entries = [entry for image_entries in entries_by_image for entry in image_entries]
        if not entries:
            raise UserError(
                f"No image has annotations in {self.name}. They are paired by file name, and names such as "
                f"{self.files[0].images[0].image_paths[-1].name!r} and {Path(images[0][0]).name!r} differ."
            )
        annotations = [annotation for entry in entries for annotation in entry.annotations]
        label_indices, warnings = self._select_labels(annotations)
        shapes, start = [], 0
        for (image_name, grid), image_entries in zip(images, entries_by_image, strict=True):
            stop = start + sum(len(entry.annotations) for entry in image_entries)
            shapes.append(_ImageAnnotations(self, image_entries, label_indices[start:stop]))
            shapes[-1].validate(image_name, grid)
            start = stop
        counts = {
            "entries skipped because they match no image": sum(len(file.images) for file in self.files) - len(entries),
            "objects with only a bounding box, which is ignored": sum(
                annotation.geometry_type == BOUNDING_BOX for annotation in annotations
            ),
        }
        zones = [
            make_image_box(grid) if image_entries or is_all_surveyed else shapely.Polygon()
            for (_, grid), image_entries in zip(images, entries_by_image, strict=True)
        ]
        warnings += format_count_warnings(self.short_name, counts)
        return Survey(shapes, zones, warnings, f"the annotations of {self.short_name}")

    @property
    def short_name(self) -> str:
        """`name` without the directory."""
        return Path(self.name).name

    def _select_labels(self, annotations: Sequence[Annotation]) -> tuple[NDArray[np.intp], list[str]]:
        """Return the indices in `_ImageAnnotations.labels`, with -1 for a shape to skip, and warnings."""
        selector, label_count = self.selector, len(self.selector.labels)
        names = [normalize_attribute_value(annotation.attributes.get(NAME_FIELD)) for annotation in annotations]
        reserved_indices = {IGNORE_NAME: label_count, BACKGROUND_NAME: -1}
        reserved_indices = {name: index for name, index in reserved_indices.items() if name not in selector.keys}
        is_regular = np.array([name not in reserved_indices for name in names], dtype=np.bool_)
        values = np.array(self._get_values(annotations, names), dtype=object)[is_regular].tolist()
        indices = np.array([reserved_indices.get(name, 0) for name in names], dtype=np.intp)
        indices[is_regular] = selector.get_label_indices(values)
        indices[[annotation.geometry_type == BOUNDING_BOX for annotation in annotations]] = label_count + 1
        return indices, selector.validate_encoding(values, self.encoding, is_unicode=True)

    def _get_values(self, annotations: Sequence[Annotation], names: list[str]) -> list[str]:
        """Return the value of `field`, or by default the name, or the category id if a key refers to that."""
        if self.selector.field and annotations:
            field_name = fold_name(self.selector.field)
            field_name = _FIELD_ALIASES.get(field_name, field_name)
            if self.files[0].format == "pixel":
                field_name = NAME_FIELD
            if field_name not in annotations[0].attributes:
                raise make_unknown_name_error(f"field of {self.name},", self.selector.field, annotations[0].attributes)
            return [normalize_attribute_value(annotation.attributes.get(field_name)) for annotation in annotations]
        keys = set(self.selector.keys)
        id_keys = keys - set(names)
        category_ids = [annotation.attributes.get(ID_FIELD) for annotation in annotations]
        return [
            category_id if name not in keys and category_id in id_keys else name
            for name, category_id in zip(names, category_ids, strict=True)
        ]


class _ImageAnnotations(Shapes):
    """The annotations of one image. `labels` ends with two empty labels, for ignored shapes and for bounding boxes."""

    def __init__(
        self, layer: AnnotationLayer, entries: Sequence[AnnotatedImage], label_indices: NDArray[np.intp]
    ) -> None:
        self.labels = [*layer.selector.labels, (), ()]
        self.fallback_indices = [*layer.selector.wildcard_indices, len(self.labels) - 1]
        self.has_constant_label = layer.selector.is_constant
        self._layer, self._entries, self._label_indices = layer, entries, label_indices

    def get_identity(self) -> Any:
        layer = self._layer
        entries = [[layer.file_hashes[entry.path], entry.image_id] for entry in self._entries]
        return [entries, self._label_indices.tolist(), layer.width_m, layer.width_px]

    def validate(self, image_name: str, grid: Grid) -> None:
        """Raise `UserError` if the annotated size differs from the image's, or a width is missing."""
        for entry in self._entries:
            if entry.shape not in (None, grid.shape) and not self._layer.rescale:
                raise UserError(
                    f"{image_name} is {grid}, but {entry.path} annotates {Grid(*entry.shape or (0, 0))}. If the image "
                    "was resized after it was annotated, set rescale = true; otherwise use the original image."
                )
            has_lines = any(annotation.geometry_type in ("LineString", "Point") for annotation in entry.annotations)
            if has_lines and self._get_line_width(grid) is None:
                raise UserError(
                    f"{entry.path} contains lines or points. Set their width in pixels, as in width_px = 10."
                )

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        import shapely

        geometries = [geometry for entry in self._entries for geometry in _build_geometries(entry, grid)]
        is_selected = self._label_indices >= 0
        parts, indices = explode_geometries(np.array(geometries, dtype=object)[is_selected])
        is_polygon = shapely.get_dimensions(parts) == 2
        is_invalid = is_polygon & ~shapely.is_valid(parts)
        parts[is_invalid] = make_valid_polygons(parts[is_invalid])
        parts[~is_polygon] = shapely.buffer(parts[~is_polygon], (self._get_line_width(grid) or 0) / 2, quad_segs=16)
        return parts, self._label_indices[is_selected][indices]

    def _get_line_width(self, grid: Grid) -> float | None:
        if self._layer.width_m and grid.pixel_size_m:
            return self._layer.width_m / float(np.mean(grid.pixel_size_m))
        return self._layer.width_px


def read_pixel_features(file: VectorFile, field_name: str | None) -> AnnotationFile:
    """Read a vector file whose coordinates are the columns and rows of the image with the same name."""
    import shapely

    features, values = file.read_features(field_name)
    geometries, indices = explode_geometries(features)
    # A GIS displays an image without a georeference below the x axis, so that y is the negative row.
    if len(geometries) and shapely.total_bounds(geometries)[1::2].sum() < 0:
        geometries = shapely.transform(geometries, lambda points: points * (1, -1))
    annotations = [
        Annotation({NAME_FIELD: value}, geometry.geom_type, partial(shapely.force_2d, geometry))
        for geometry, value in zip(geometries, values[indices], strict=True)
    ]
    entry = AnnotatedImage(file.path, [file.path], None, annotations, file.layer)
    return AnnotationFile(file.path, "pixel", [entry])


def _build_geometries(entry: AnnotatedImage, grid: Grid) -> Geometries:
    import shapely

    with translate_errors(entry.path, ValueError, TypeError, OverflowError, OSError):
        geometries = np.array([annotation.build_geometry() for annotation in entry.annotations], dtype=object)
    scale = np.divide(grid.shape, entry.shape or grid.shape)[::-1]
    return np.asarray(shapely.transform(geometries, lambda points: points * scale))
