"""A raster whose georeference comes from its path or from a key of its source, and not from its file."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from rslossbench.data.io.raster import OrientationMode, RasterMetadata, RasterSource, ShapePredicate, WindowReader


class GeoreferencedRaster(RasterSource):
    """Completes the georeference of a raster. One that has both a transform and a CRS keeps them.

    Args:
        raster: The raster.
        crs: The CRS. It applies only if there is a transform, or `bounds`.
        bounds: The west, south, east and north edge, which replace the raster's transform.
        is_tms: Whether `bounds` come from the path of a TMS tile.
    """

    def __init__(
        self,
        raster: RasterSource,
        crs: str,
        bounds: tuple[float, float, float, float] | None = None,
        is_tms: bool = False,
    ) -> None:
        self.raster = raster
        self.crs = crs
        self.bounds = bounds
        self.is_tms = is_tms
        self.name = raster.name

    @property
    def exists(self) -> bool:
        """Whether the raster's files are present."""
        return self.raster.exists

    @property
    def content_version(self) -> str | None:
        """The version of the wrapped raster, and the georeference."""
        return (version := self.raster.content_version) and f"{version}{self.crs, self.bounds, self.is_tms}"

    def resolve_axis_order(self, is_valid_shape: ShapePredicate) -> RasterSource:
        """Resolve the axis order of the wrapped raster."""
        return self._wrap(self.raster.resolve_axis_order(is_valid_shape))

    def with_orientation(self, mode: OrientationMode | None) -> RasterSource:
        """Set the orientation mode of the wrapped raster."""
        return self._wrap(self.raster.with_orientation(mode))

    def without_declarations(self) -> RasterSource:
        """Remove the declarations of the wrapped raster."""
        return self._wrap(self.raster.without_declarations())

    def _wrap(self, raster: RasterSource) -> RasterSource:
        return self if raster is self.raster else GeoreferencedRaster(raster, self.crs, self.bounds, self.is_tms)

    def open(self) -> AbstractContextManager[WindowReader]:
        """Open the wrapped raster."""
        return self.raster.open()

    def _read_metadata(self) -> RasterMetadata:
        metadata = self.raster.metadata
        grid = metadata.grid
        if grid.is_georeferenced:
            return metadata
        if self.bounds:
            west, south, east, north = self.bounds
            grid = replace(
                grid, transform=((east - west) / grid.width, 0, west, 0, (south - north) / grid.height, north)
            )
        if grid.transform is None:
            return metadata
        return replace(metadata, grid=replace(grid, crs=self.crs), has_inferred_crs=True)

    def _get_identity(self) -> Any:
        return [self.raster.content_hash, self.metadata.grid.transform, self.metadata.grid.crs]
