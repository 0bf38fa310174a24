"""Pixel grids and coordinate transforms.

A point in pixel coordinates is (column, row), and (0, 0) is the outer corner of the first pixel.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rslossbench.errors import UserError
from rslossbench.limits import MAX_IMAGE_SIZE, MAX_PIXELS

if TYPE_CHECKING:
    from pyproj import Geod, Transformer

type Points = NDArray[np.float64]
"""An array of shape [N, 2]."""

LONGITUDE_LATITUDE = "EPSG:4326"
VALUES_PER_CHUNK = 2**22
_MATCH_TOLERANCE_PIXELS = 0.1
_POINTS_PER_EDGE = 8


@dataclass(frozen=True)
class Grid:
    """The size and georeference of a raster.

    Attributes:
        height: Number of rows.
        width: Number of columns.
        transform: The six affine coefficients from pixel to map coordinates, in rasterio's order.
        crs: A geographic or projected CRS. A local (engineering) CRS is stored as None.
    """

    height: int
    width: int
    transform: tuple[float, ...] | None = None
    crs: str | None = None

    def __str__(self) -> str:
        return f"{self.height:,} rows by {self.width:,} columns"

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width."""
        return self.height, self.width

    @property
    def identity(self) -> tuple[Any, ...]:
        """The fields, as `dataclasses.astuple` returns them in twenty times the time."""
        return self.height, self.width, self.transform, self.crs

    @property
    def is_georeferenced(self) -> bool:
        """Whether the grid has both a transform and a CRS."""
        return self.transform is not None and self.crs is not None

    @property
    def matrix(self) -> NDArray[np.float64]:
        """The transform as a 3x3 matrix, or the identity if there is none."""
        # Not affine.Affine: its products and inverse round differently, which changes windows and fingerprints.
        return np.eye(3) if self.transform is None else np.array([*self.transform, 0, 0, 1]).reshape(3, 3)

    @cached_property
    def pixel_size_m(self) -> tuple[float, float] | None:
        """The geodesic height and width of the center pixel in meters, or None without a georeference."""
        if not self.is_georeferenced:
            return None
        x, y = self.width / 2, self.height / 2
        center, *neighbors = self.to_map([(x, y), (x, y + 1), (x + 1, y)], LONGITUDE_LATITUDE).tolist()
        y_size, x_size = (get_ellipsoid().inv(*center, *neighbor)[2] for neighbor in neighbors)
        return (y_size, x_size) if 0 < y_size * x_size < np.inf else None

    def validate_size(self, raster_name: str) -> None:
        """Raise `UserError` if the grid exceeds `MAX_PIXELS` or `MAX_IMAGE_SIZE`."""
        if self.height * self.width > MAX_PIXELS or max(self.shape) > MAX_IMAGE_SIZE:
            raise UserError(
                f"{raster_name} is {self}, which exceeds the limit of {MAX_PIXELS:,} pixels in total and "
                f"{MAX_IMAGE_SIZE:,} per dimension. If that size is correct, split the raster into tiles."
            )

    def get_boundary_points(self) -> Points:
        """Return points along the boundary in pixel coordinates, several per edge because reprojection bends edges."""
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], dtype=float) * (self.width, self.height)
        return np.linspace(corners[:-1], corners[1:], _POINTS_PER_EDGE, endpoint=False, axis=1).reshape(-1, 2)

    def to_map(self, points: ArrayLike, crs: str | None) -> Points:
        """Convert pixel coordinates to map coordinates in `crs`."""
        return reproject(_apply_matrix(self.matrix, points), self.crs, crs)

    def to_pixels(self, coordinates: ArrayLike, crs: str | None) -> Points:
        """Convert map coordinates in `crs` to pixel coordinates."""
        return _apply_matrix(np.linalg.inv(self.matrix), reproject(coordinates, crs, self.crs))

    def transform_pixels(self, points: ArrayLike, other: "Grid") -> Points:
        """Convert pixel coordinates of this grid to pixel coordinates of `other`."""
        return other.to_pixels(self.to_map(points, self.crs), self.crs)

    def matches(self, other: "Grid") -> bool:
        """Return whether the pixels of both grids coincide. If either has no transform, only the shapes count."""
        if self.shape != other.shape:
            return False
        if self == other or self.transform is None or other.transform is None:
            return True
        boundary = self.get_boundary_points()
        return bool(abs(self.transform_pixels(boundary, other) - boundary).max() <= _MATCH_TOLERANCE_PIXELS)

    def get_window(self, rows: slice, columns: slice = slice(None)) -> Self:
        """Return the grid of a window of this grid."""
        (top, bottom, _), (left, right, _) = rows.indices(self.height), columns.indices(self.width)
        return self._derive_grid(bottom - top, right - left, [(1, 0, left), (0, 1, top), (0, 0, 1)])

    def resize(self, height: int, width: int) -> Self:
        """Return a grid with the same extent and another shape."""
        return self._derive_grid(height, width, np.diag([self.width / width, self.height / height, 1]))

    def _derive_grid(self, height: int, width: int, to_parent_pixels: ArrayLike) -> Self:
        transform = tuple((self.matrix @ np.asarray(to_parent_pixels))[:2].ravel().tolist())
        return replace(self, height=height, width=width, transform=transform)


def iter_row_slices(height: int, values_per_row: float, min_rows: int = 1) -> Iterator[slice]:
    """Split `height` rows into consecutive slices of about `VALUES_PER_CHUNK` values, with at least `min_rows` rows."""
    step = max(1, min_rows, int(VALUES_PER_CHUNK // values_per_row))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def reproject(coordinates: ArrayLike, source_crs: str | None, target_crs: str | None) -> Points:
    """Convert (x, y) coordinates between two CRSs. They are returned unchanged if either CRS is None."""
    points = np.asarray(coordinates, dtype=np.float64)
    if source_crs is None or target_crs is None or source_crs == target_crs:
        return points
    return np.column_stack(_get_transformer(source_crs, target_crs).transform(points[:, 0], points[:, 1]))


def format_extent(coordinates: Points) -> str:
    """Format the bounding box of `coordinates` for an error message."""
    (west, south), (east, north) = coordinates.min(axis=0), coordinates.max(axis=0)
    return f"x {west:.9g} to {east:.9g}, y {south:.9g} to {north:.9g}"


@lru_cache(maxsize=256)
def _get_transformer(source_crs: str, target_crs: str) -> "Transformer":
    from pyproj import Transformer

    return Transformer.from_crs(source_crs, target_crs, always_xy=True)


@cache
def get_ellipsoid() -> "Geod":
    """Return the WGS 84 ellipsoid."""
    from pyproj import Geod

    return Geod(ellps="WGS84")


def _apply_matrix(matrix: NDArray[np.floating[Any]], points: ArrayLike) -> Points:
    with np.errstate(invalid="ignore"):  # pyproj returns infinity for a point outside the domain of a CRS
        transformed: Points = np.asarray(points, dtype=np.float64) @ matrix[:2, :2].T + matrix[:2, 2]
    return transformed
