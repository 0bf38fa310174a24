"""The interface of labels that are stored as geometries, and their rasterization."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench.data.io.grid import Grid

type Label = str | Sequence[str]
"""A class name, several class names (a coarse label), or "ignore"."""
type Geometry = Any
"""A shapely geometry."""
type Geometries = NDArray[np.object_]
"""A one-dimensional array of shapely geometries."""
type Rasterizer = Callable[[NDArray[np.uint8], slice], None]
"""Writes label codes into an array of shape [rows, W], given the slice of the grid's rows that the array holds."""


@dataclass(frozen=True, eq=False)
class Survey:
    """How one layer applies to each of its images.

    Attributes:
        shapes: The geometries for each image.
        zones: The surveyed part of each image, in its pixel coordinates.
        warnings: Warnings about the layer's files.
        coverage_name: What the zones were inferred from, such as "the extent of roads.shp". None if they were
            specified, in which case they also clip the geometries.
        load: Reads the geometries if that was deferred, so that the threads that decode scenes do not each do it.
    """

    shapes: Sequence["Shapes"]
    zones: Sequence[Geometry]
    warnings: list[str]
    coverage_name: str | None = None
    load: Callable[[], object] | None = None


class Shapes(ABC):
    """Labelled geometries in any storage format.

    Attributes:
        labels: The labels that the geometries can have.
        fallback_indices: The indices of the labels for geometries that are not understood, as with the key "*".
        has_constant_label: Whether the label is independent of the geometries' attributes.
    """

    labels: Sequence[Label]
    fallback_indices: Sequence[int] = ()
    has_constant_label: bool = True

    @property
    def is_uniform(self) -> bool:
        """Whether there is one label and all images are surveyed, so that `survey_images` need not be called."""
        return len(self.labels) == 1

    @cached_property
    def content_hash(self) -> str:
        """A hash of `get_identity()`."""
        return hash_json(self.get_identity())

    @abstractmethod
    def get_identity(self) -> Any:
        """Return a JSON-serializable value that changes whenever the geometries do."""

    def prepare(self, images: Sequence[tuple[str, Grid]]) -> list[str]:
        """Validate the geometries against the (name, grid) of every image that they label, and return warnings."""
        return []

    def survey_images(self, images: Sequence[tuple[str, Grid]]) -> Survey:
        """Call `prepare`, and return the geometries and the surveyed zone of each image."""
        return Survey([self] * len(images), [make_image_box(grid) for _, grid in images], self.prepare(images))

    @abstractmethod
    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        """Return the polygons in pixel coordinates of `grid`, and their `labels` indices."""

    def make_rasterizer(self, get_code: Callable[[Label], int], native_grid: Grid, target_grid: Grid) -> Rasterizer:
        """Return the rasterizer for an image with `native_grid`, on a grid with the same extent."""
        polygons, label_indices = self.get_pixel_polygons(native_grid)
        label_codes = np.array(list(map(get_code, self.labels)))
        return make_rasterizer(polygons, label_codes[label_indices], native_grid, target_grid)


def make_rasterizer(polygons: Geometries, codes: NDArray[Any], native_grid: Grid, target_grid: Grid) -> Rasterizer:
    """Return a function that rasterizes polygons in place. A polygon labels the pixels whose centers it contains.

    Args:
        polygons: Polygons in pixel coordinates of `native_grid`. Later polygons overwrite earlier ones.
        codes: The code of each polygon.
        native_grid: The grid of the polygons.
        target_grid: A grid with the same extent.
    """
    import shapely
    from affine import Affine
    from rasterio.features import rasterize

    _, tops, _, bottoms = shapely.bounds(polygons).T
    y_scale, x_scale = native_grid.height / target_grid.height, native_grid.width / target_grid.width

    def rasterize_rows(output: NDArray[np.uint8], rows: slice) -> None:
        indices = np.flatnonzero((tops <= rows.stop * y_scale) & (bottoms >= rows.start * y_scale))
        if indices.size:
            transform = Affine(x_scale, 0, 0, 0, y_scale, y_scale * rows.start)
            rasterize(zip(polygons[indices], codes[indices].tolist(), strict=True), out=output, transform=transform)

    return rasterize_rows


def explode_geometries(geometries: Geometries) -> tuple[Geometries, NDArray[np.intp]]:
    """Flatten collections recursively into non-empty points, lines and polygons, with the input index of each."""
    import shapely

    input_indices = np.arange(len(geometries))
    while True:
        geometries, parent_indices = shapely.get_parts(geometries, return_index=True)
        input_indices = input_indices[parent_indices]
        if not (shapely.get_type_id(geometries) > shapely.GeometryType.POLYGON).any():
            is_nonempty = ~shapely.is_empty(geometries)
            return geometries[is_nonempty], input_indices[is_nonempty]


def make_valid_polygons(polygons: Geometries) -> Geometries:
    """Repair invalid polygons, preserving the area that they cover and dropping parts without area."""
    import shapely

    return np.asarray(shapely.make_valid(polygons, method="structure", keep_collapsed=False))


def explode_polygons(geometries: Geometries) -> tuple[Geometries, NDArray[np.intp]]:
    """Call `explode_geometries`, and drop the lines and points."""
    import shapely

    parts, input_indices = explode_geometries(geometries)
    is_polygon = shapely.get_dimensions(parts) == 2
    return parts[is_polygon], input_indices[is_polygon]


def make_image_box(grid: Grid) -> Geometry:
    """Return the outline of an image in its pixel coordinates."""
    import shapely

    return shapely.box(0, 0, grid.width, grid.height)


def format_count_warnings(name: str, counts: Mapping[str, int]) -> list[str]:
    """Return a warning about the layer `name` for each description whose count is not zero."""
    return [f"{name}: {description}: {count:,}." for description, count in counts.items() if count]
