"""The ground area of a grid's pixels."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import LONGITUDE_LATITUDE, Grid, get_ellipsoid

_SAMPLE_COUNT = 17
_MAX_AREA_DISTORTION = 0.005  # UTM stays below 0.2% within its zone, and Web Mercator is never below 0.6%


class PixelAreas:
    """Areas in square meters: in the plane of a projection that nearly preserves them, and otherwise on the ellipsoid.

    Args:
        grid: The grid.
        pixel_size_m: The pixel size, used if `grid` has no georeference.

    Attributes:
        constant_m2: The area of every pixel, or NaN if it is unknown. None if it varies.
    """

    def __init__(self, grid: Grid, pixel_size_m: float | None = None) -> None:
        self._grid = grid
        self._columns = np.linspace(0, grid.width - 1, min(grid.width, _SAMPLE_COUNT))
        self.constant_m2 = self._find_planar_area() if grid.is_georeferenced else (pixel_size_m or np.nan) ** 2

    def compute_rows(self, rows: slice) -> NDArray[np.float64]:
        """Return the [rows, W] area of each pixel."""
        row_indices = np.arange(rows.start, rows.stop)
        if self.constant_m2 is not None:
            return np.broadcast_to(self.constant_m2, (len(row_indices), self._grid.width))
        columns = np.arange(self._grid.width, dtype=np.float64)
        return np.array([np.interp(columns, self._columns, areas) for areas in self._sample_areas(row_indices)])

    def _find_planar_area(self) -> float | None:
        if (unit_m := _get_projected_unit_m(self._grid.crs)) is None:
            return None
        (a, b), (d, e) = self._grid.matrix[:2, :2].tolist()
        area = float(abs(a * e - b * d) * unit_m**2)
        ground_areas = self._sample_areas(np.linspace(0, self._grid.height - 1, 3))
        return area if abs(ground_areas / area - 1).max() <= _MAX_AREA_DISTORTION else None

    def _sample_areas(self, rows: NDArray[np.number]) -> NDArray[np.float64]:
        """Return the ellipsoidal areas in `rows` and the sampled columns, with 0 outside the domain of the CRS."""
        centers = np.stack(np.meshgrid(self._columns, rows), axis=-1).reshape(-1, 2) + 0.5
        # Short steps, since a parallel is not a geodesic.
        step = 0.05
        origin, *neighbors = (
            self._grid.to_map(centers + offset, LONGITUDE_LATITUDE).T for offset in ((0, 0), (step, 0), (0, step))
        )
        (x_azimuth, _, width), (y_azimuth, _, height) = (get_ellipsoid().inv(*origin, *end) for end in neighbors)
        areas: NDArray[np.float64] = width * height * abs(np.sin(np.radians(x_azimuth - y_azimuth))) / step**2
        return np.nan_to_num(areas).reshape(len(rows), -1)


@lru_cache(maxsize=64)
def _get_projected_unit_m(text: str) -> float | None:
    """Return the length of one unit of a projected CRS, or None for a geographic one."""
    from pyproj import CRS

    crs = CRS(text)
    return float(crs.axis_info[0].unit_conversion_factor) if crs.is_projected else None
