"""Labels from vector files and from annotation files."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import get_or_compute, hash_json, hash_source
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.vector.annotation_layer import AnnotationLayer, read_pixel_features
from rslossbench.data.io.vector.annotations import AnnotationFile
from rslossbench.data.io.vector.feature_layer import FeatureLayer
from rslossbench.data.io.vector.label_selection import LabelSelector
from rslossbench.data.io.vector.shapes import Geometries, Label, Shapes, Survey
from rslossbench.data.io.vector.survey import SurveyedArea, compute_surveyed_zones, get_area_identity
from rslossbench.data.io.vector.vector_file import VectorFile, is_empty_geojson
from rslossbench.data.io.vector.vector_formats import open_vector_file
from rslossbench.errors import UserError

_PIXEL_CRS = "pixel"


class Vectors(Shapes):
    """Labels from vector files, labelme files or COCO files, for the `shapes` of a `Scene`.

    A geometry labels the pixels whose centers it contains, regardless of the order of the features. Specify either
    `label`, or `field` and `labels`.

    Args:
        path: A file, or several files that together form one layer.
        label: The label of every feature: a class name, several class names (a coarse label), or "ignore".
        field: The attribute whose value selects the label of a feature. For labelme and COCO, the default is the
            shape's label and the category's name or id.
        labels: The label for each value of `field`. The key "*" matches all other values.
        width_m: The width of lines and the diameter of points, in meters. This or `width_px` is required if there
            are any.
        layer: The layer name, for a file with several layers.
        crs: A CRS that overrides that of the files, such as "EPSG:32616". With "pixel", the coordinates are the
            columns and rows of the image with the same name.
        may_be_empty: Whether to accept files without geometries, as is necessary with one file per tile. It makes
            "all" the default of `surveyed`.
        surveyed: The area outside of which the layer labels nothing: "all" for every image, a file of polygons, or
            (west, south, east, north) in the layer's CRS. The default is the images in the extents of the files.
        encoding: The text encoding of a shapefile or JSON file, such as "gbk".
        width_px: The width of lines and the diameter of points, in pixels of the image.
        rescale: Whether to scale labelme and COCO annotations to an image whose size differs from the annotated size.

    Raises:
        UserError: Unless exactly one of `label` and `labels` is specified, or if an option is invalid.
    """

    def __init__(
        self,
        path: Path | Sequence[Path],
        label: Label | None = None,
        *,
        field: str | None = None,
        labels: Mapping[Any, Label] | None = None,
        width_m: float | None = None,
        layer: str | None = None,
        crs: str | None = None,
        may_be_empty: bool = False,
        surveyed: SurveyedArea | None = None,
        encoding: str | None = None,
        width_px: float | None = None,
        rescale: bool = False,
    ) -> None:
        paths = [path] if isinstance(path, Path) else path
        self.name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} (and {len(paths) - 1:,} more files)"
        if width_m and width_px:
            raise UserError(f"For {self.name}, specify either width_m or width_px.")
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise UserError(f"encoding = {encoding!r} is not a text encoding, such as 'gbk' or 'cp1252'.") from error
        self._selector = LabelSelector(label, field, labels, self.name)
        self.labels = self._selector.labels
        self.fallback_indices = self._selector.wildcard_indices
        self.has_constant_label = self._selector.is_constant
        self._files = [VectorFile(file_path, layer, crs, encoding) for file_path in paths]
        self._has_pixel_crs = (crs or "").lower() == _PIXEL_CRS
        self._width_m, self._width_px, self._rescale = width_m, width_px, rescale
        self._may_be_empty = may_be_empty
        self._surveyed = "all" if surveyed is None and may_be_empty else surveyed
        self._features: FeatureLayer | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether there is one label, all images are surveyed, and the files are known to be in map coordinates."""
        has_json_files = any(file.path.suffix.lower() == ".json" for file in self._files)
        return super().is_uniform and self._surveyed == "all" and not (has_json_files or self._has_pixel_crs)

    def get_identity(self) -> Any:
        """Return a JSON-serializable value that changes with the files' content and the options that apply to it."""
        file_identities = sorted((file.identity for file in self._files), key=hash_json)
        return [file_identities, self._selector.field, self._selector.keys, self._width_m, self._width_px]

    def survey_images(self, images: Sequence[tuple[str, Grid]]) -> Survey:
        """Read the files, and return the geometries and the surveyed zone of each image.

        Args:
            images: The name and grid of every image that the layer labels.

        Raises:
            UserError: If a file is unreadable, or does not fit the images or the options.
        """
        if annotation_files := self._open_files():
            if self._surveyed not in (None, "all"):
                raise UserError(f"{self.name} is in pixel coordinates, so surveyed can only be 'all'.")
            layer = AnnotationLayer(
                self.name,
                annotation_files,
                self._selector,
                self._width_m,
                self._width_px,
                self._rescale,
                self._files[0].encoding,
            )
            return layer.survey_images(images, is_all_surveyed=self._surveyed == "all")
        return self._survey_features(images)

    def prepare(self, images: Sequence[tuple[str, Grid]]) -> list[str]:
        """Read the features of files in map coordinates, and return warnings. Later calls reuse the first result."""
        self._features = self._features or self._read_features(images)
        return self._features.warnings

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        """Return the polygons near an image in its pixel coordinates, and their indices in `labels`."""
        return (self._features or self._read_features([("the image", grid)])).get_pixel_polygons(grid)

    def _survey_features(self, images: Sequence[tuple[str, Grid]]) -> Survey:
        """Cache the zones on disk, so that computing the id of a finished run does not parse the files."""
        import shapely

        shapes = _IndexedFeatures(self, images)

        def compute_survey() -> tuple[list[str], list[str]]:
            features = shapes.load_features()
            if self._surveyed is None:
                zones = features.infer_zones()
            else:
                zones = compute_surveyed_zones(self._surveyed, features.crs, [grid for _, grid in images])
            return shapely.to_wkb(zones, hex=True).tolist(), features.warnings

        options = [self.content_hash, get_area_identity(self._surveyed), self._may_be_empty]
        files = [[str(file.path.absolute()), file.layer, file.identity] for file in self._files]
        grids = [[str(Path(name).absolute()), astuple(grid)] for name, grid in images]
        key = ["survey", hash_source("rslossbench.data.io"), options, files, grids]
        zones, warnings = get_or_compute(key, compute_survey)
        coverage_name = f"the extent of {Path(self.name).name}" if self._surveyed is None else None
        return Survey([shapes] * len(images), shapely.from_wkb(zones), warnings, coverage_name, shapes.load_features)

    def _read_features(self, images: Sequence[tuple[str, Grid]]) -> FeatureLayer:
        self._validate_has_field()
        return FeatureLayer(
            self.name, self._files, self._selector, self._width_m, self._width_px, self._may_be_empty, images
        )

    def _validate_has_field(self) -> None:
        if not (self._selector.is_constant or self._selector.field):
            raise UserError(f"For {self.name}, specify either label, or field and labels.")

    def _open_files(self) -> list[AnnotationFile]:
        """Drop the unrelated JSON files, and return the files in pixel coordinates if the layer consists of those."""
        readers = {file: open_vector_file(file.path, encoding=file.encoding) for file in self._files}
        annotation_files = [reader for reader in readers.values() if isinstance(reader, AnnotationFile)]
        vector_files = [file for file, reader in readers.items() if isinstance(reader, VectorFile)]
        if not annotation_files and not vector_files:
            raise UserError(f"{self.name} is not a GeoJSON, labelme or COCO file.")
        if not annotation_files:
            self._files = vector_files
            if self._has_pixel_crs:
                self._validate_has_field()
                return [read_pixel_features(file, self._selector.field) for file in vector_files]
            return []
        formats = {file.format: file.path for file in annotation_files}
        other_paths = [*formats.values(), *(file.path for file in vector_files if not is_empty_geojson(file.path))]
        if len(other_paths) > 1:
            raise UserError(
                f"{other_paths[0]} and {other_paths[1]} have different formats. Narrow path to one of them, or list "
                "the other in exclude."
            )
        return annotation_files


class _IndexedFeatures(Shapes):
    """The features of a `Vectors` for the images of one source. Sources may share a `Vectors`."""

    def __init__(self, vectors: Vectors, images: Sequence[tuple[str, Grid]]) -> None:
        self.labels, self.fallback_indices = vectors.labels, vectors.fallback_indices
        self.has_constant_label = vectors.has_constant_label
        self._vectors, self._images = vectors, images
        self._features: FeatureLayer | None = None

    def load_features(self) -> FeatureLayer:
        self._features = self._features or self._vectors._read_features(self._images)
        return self._features

    def get_identity(self) -> Any:
        return self._vectors.content_hash

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        return self.load_features().get_pixel_polygons(grid)
