"""The position of a scene relative to other scenes, from its transform or from its pixels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import Grid


@dataclass(frozen=True)
class Placement:
    """The position of an image in a coordinate frame.

    Attributes:
        frame: Names the coordinate frame. Only the grids of one frame are comparable.
        grid: The image's grid, with a transform into the frame.
        mosaic: The index of the set of images that overlapping pixels connect, or None if the image is in none.
    """

    frame: str
    grid: Grid
    mosaic: int | None = None

    @classmethod
    def from_grid(cls, grid: Grid) -> "Placement | None":
        """Return the placement that the transform of `grid` declares, or None if it has no transform."""
        # Transforms without a CRS, such as those of world files, are comparable only with each other.
        return cls("crs" if grid.crs else "transform", grid) if grid.transform else None

    def convert_grid(self, other: "Placement", native_grid: Grid) -> Grid:
        """Return the grid of `other` in the coordinates of `native_grid`, the declared grid of this image."""
        if self.grid == native_grid:
            return other.grid
        height, width = other.grid.shape
        origin, right, bottom = other.grid.transform_pixels([(0, 0), (width, 0), (0, height)], self.grid)
        to_pixels = np.column_stack([(right - origin) / width, (bottom - origin) / height, origin])
        return transform_grid(native_grid, np.vstack([to_pixels.round(9), (0, 0, 1)]), other.grid.shape)


def transform_grid(grid: Grid, to_pixels: NDArray[Any], shape: tuple[int, int]) -> Grid:
    """Return a grid of `shape` whose pixel coordinates the 3x3 matrix `to_pixels` maps to those of `grid`."""
    transform = tuple((grid.matrix @ to_pixels)[:2].ravel().tolist())
    return replace(grid, height=shape[0], width=shape[1], transform=transform)
