"""Chooses the pixel size at which a finished run predicts an image."""

import math
from dataclasses import dataclass, replace

from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.warp import GridPair
from rslossbench.errors import UserError
from rslossbench.storage.inputs import InputSpec

_MAX_UNRESAMPLED_RATIO = 1.5
_MAX_UPSAMPLING_RATIO = 4.1  # two zoom levels, plus the scale error of a projection
_MAX_SINGLE_SIZE_RATIO = 2.1  # the sides of one pixel differ this much in a geographic CRS at 60 degrees


@dataclass(frozen=True)
class PixelSizePolicy:
    """Compares images with the pixel size of a run's training imagery.

    Attributes:
        inputs: The imagery of the run.
        is_per_pixel: Whether the model classifies each pixel without its neighbors.
        resample: True to resample however coarse an image is, False never to resample, None to decide by its size.
    """

    inputs: InputSpec
    is_per_pixel: bool
    resample: bool | None

    def select_grids(self, raster: RasterSource, pixel_size_m: float | None) -> tuple[GridPair, str | None]:
        """Return the grids of an image, and a note for the user if it is resampled or differs from the training size.

        Args:
            raster: The image.
            pixel_size_m: The pixel size of `raster`, used if it has no georeference.

        Raises:
            UserError: If the image is too coarse, or the run sets `resolution_m` and the pixel size is unknown.
        """
        grid = raster.metadata.grid
        has_stated_size = bool(pixel_size_m or self._get_stated_sizes())
        if raster.metadata.has_inferred_crs and has_stated_size and not self.inputs.uses_declarations:
            # When the run was trained, such a file had no CRS, so the stated size applied.
            grids, note = self._select_grids(replace(grid, crs=None), pixel_size_m, raster.name)
            return GridPair(grid, replace(grids.grid, crs=grid.crs)), note
        return self._select_grids(grid, pixel_size_m, raster.name)

    def _select_grids(self, grid: Grid, pixel_size_m: float | None, raster_name: str) -> tuple[GridPair, str | None]:
        if self.resample is False:
            return GridPair(grid, grid), None
        resolution_m, trained_sizes = self.inputs.resolution_m, self._get_trained_sizes()
        sizes = grid.pixel_size_m or (pixel_size_m and (pixel_size_m, pixel_size_m))
        if not (sizes and trained_sizes):
            return GridPair.from_native_grid(grid, resolution_m, pixel_size_m, raster_name), None
        min_size, max_size = min(trained_sizes), max(trained_sizes)
        size = math.sqrt(math.prod(sizes))
        comparison = (
            f"{raster_name} has pixels of {_format_sizes(min(sizes), max(sizes))}, but the run was trained on "
            f"{_format_sizes(min_size, max_size)}"
        )
        # A run with `resolution_m` may have been trained on imagery that was upsampled further.
        max_native_size = self.inputs.max_native_pixel_size_m or 0
        max_input_size = max(_MAX_UPSAMPLING_RATIO * max_size, _MAX_UNRESAMPLED_RATIO * max_native_size)
        if size > max_input_size and not self.resample:
            raise UserError(
                f"{comparison}, and upsampling cannot restore the detail. Use finer imagery, or pass --resample to "
                "upsample anyway, or --no-resample to predict at the image's own pixel size."
            )
        is_similar = max(min_size / min(sizes), max(sizes) / max_size) <= _MAX_UNRESAMPLED_RATIO
        if resolution_m is None and (self.resample or not is_similar):
            if self.is_per_pixel and size > max_size and not self.resample:
                # Interpolation would only add mixtures of spectra. Averaging finer pixels does reproduce a sensor.
                return GridPair(grid, grid), f"{comparison}. It is not upsampled, since the model is per-pixel."
            is_single_size = max_size / min_size <= _MAX_SINGLE_SIZE_RATIO
            resolution_m = math.sqrt(min_size * max_size) if is_single_size else min(max(size, min_size), max_size)
        grids = GridPair.from_native_grid(grid, resolution_m, pixel_size_m, raster_name)
        if grids.grid == grid:
            return grids, None
        return grids, f"{comparison}. It is resampled to {resolution_m:.3g} m, and its map is written on its own grid."

    def _get_trained_sizes(self) -> list[float]:
        if self.inputs.resolution_m:
            return [self.inputs.resolution_m]
        # Older runs have the size of imagery without a georeference only in their read specs.
        return list(self.inputs.trained_pixel_sizes_m) or self._get_stated_sizes()

    def _get_stated_sizes(self) -> list[float]:
        return [spec.pixel_size_m for specs in self.inputs.kinds.values() for spec in specs if spec.pixel_size_m]


def _format_sizes(min_size: float, max_size: float) -> str:
    return " to ".join(dict.fromkeys(f"{float(f'{size:.3g}'):g}" for size in (min_size, max_size))) + " m"
