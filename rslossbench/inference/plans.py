"""Divides the images into maps, and each map into the regions that the runs predict separately."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.text import format_count
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import ImageReader, Reading
from rslossbench.data.io.mosaic import Mosaic, MosaicTile
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.warp import GridPair
from rslossbench.errors import UserError
from rslossbench.inference.job import PredictionJob
from rslossbench.inference.pixel_size import PixelSizePolicy
from rslossbench.inference.preprocessing import Preprocessor, ReadOverrides
from rslossbench.storage.schema import RunMetadata


@dataclass(frozen=True, eq=False)
class Region:
    """A window of a map that is predicted as one image, with the job of each run."""

    top: int
    left: int
    jobs: Sequence[PredictionJob]

    @property
    def grid(self) -> Grid:
        """The grid of the window."""
        return self.jobs[0].native_grid


@dataclass(frozen=True, eq=False)
class MapPlan:
    """The grid of one map, and its regions. An image is a single region."""

    grid: Grid
    regions: Sequence[Region]


class _ModalityMosaic(NamedTuple):
    mosaic: Mosaic
    rescaling: NDArray[np.float32]
    pixel_size_m: float | None
    warnings: list[str]


@dataclass(frozen=True)
class MapPlanner:
    """Plans maps for one run. Its methods raise `UserError` if the run cannot read an image.

    Attributes:
        metadata: The config.json of the run.
        overrides: The user's read options.
        size_policy: Selects the grid that the method receives.
    """

    metadata: RunMetadata
    overrides: ReadOverrides
    size_policy: PixelSizePolicy

    def plan_image(self, rasters: Mapping[str, RasterSource]) -> MapPlan:
        """Plan the map of an image, which has one raster for each modality."""
        job = PredictionJob.from_rasters(self.metadata, rasters, self.overrides, self.size_policy)
        return MapPlan(job.native_grid, [Region(0, 0, [job])])

    def plan_mosaic(self, rasters: Mapping[str, Sequence[RasterSource]]) -> MapPlan:
        """Plan one map of the tiles of the first modality. Each modality may be divided into tiles differently."""
        inputs = {modality: self._create_mosaic(modality, rasters[modality]) for modality in self.metadata.bands}
        (first_modality, first_input), *other_inputs = inputs.items()
        rescalings = [modality_input.rescaling for modality_input in inputs.values()]
        warnings = [warning for modality_input in inputs.values() for warning in modality_input.warnings]
        regions = []
        for (top, left), mosaic in first_input.mosaic.split_regions():
            grids, note = self.size_policy.select_grids(mosaic, first_input.pixel_size_m)
            readers = {first_modality: ImageReader(mosaic, Reading(), grids)}
            for modality, modality_input in other_inputs:
                if (cropped := modality_input.mosaic.crop_to(mosaic.grid)) is None:
                    raise UserError(
                        f"No {modality} file covers {mosaic.tiles[0].reader.raster.name}. Add one, or omit that tile."
                    )
                readers[modality] = ImageReader(cropped, Reading(), grids)
            regions.append(Region(top, left, [PredictionJob(self.metadata, readers, rescalings, note, warnings)]))
        return MapPlan(first_input.mosaic.grid, regions)

    def _create_mosaic(self, modality: str, rasters: Sequence[RasterSource]) -> _ModalityMosaic:
        """Each tile is matched to the run separately, since tiles may declare different bands and units."""
        preprocessors = [Preprocessor(self.metadata, modality, raster, self.overrides) for raster in rasters]
        readers = []
        for preprocessor in preprocessors:
            raster, grid = preprocessor.raster, preprocessor.raster.metadata.grid
            if not grid.is_georeferenced:
                raise UserError(
                    f"{raster.name} has no georeference, so it has no position in a mosaic. For one map per image, "
                    "-o must be a directory."
                )
            grids = GridPair(grid, grid)
            if modality == next(iter(self.metadata.bands)):
                grids, _ = self.size_policy.select_grids(raster, preprocessor.pixel_size_m)
            readers.append(preprocessor.create_reader(grids))
        rescalings = _compute_rescalings(preprocessors, readers)
        # A common rescaling is applied after resampling, as for a single image.
        if (rescalings == rescalings[0]).all():
            tiles, rescaling = list(map(MosaicTile, readers)), rescalings[0]
        else:
            tiles, rescaling = list(map(MosaicTile, readers, rescalings)), np.zeros_like(rescalings[0])
            rescaling[0] = 1
        mosaic, warped_tiles = Mosaic.from_tiles(tiles)
        warnings = [warning for preprocessor in preprocessors for warning in preprocessor.warnings][:1]
        if warped_tiles:
            warnings.append(
                f"Warping {format_count(len(warped_tiles), 'tile')} with another CRS, pixel size or grid offset, such "
                f"as {warped_tiles[0].reader.raster.name}, to the grid of {mosaic.tiles[0].reader.raster.name}."
            )
        return _ModalityMosaic(mosaic, rescaling, preprocessors[0].pixel_size_m, warnings)


def _compute_rescalings(preprocessors: Sequence[Preprocessor], readers: Sequence[ImageReader]) -> NDArray[np.float32]:
    """Return the [N, 2, bands] gains and offsets. Tiles with the same encoding share theirs, which avoids seams."""
    indices_by_encoding = defaultdict(list)
    for index, reader in enumerate(readers):
        indices_by_encoding[preprocessors[index].get_encoding(reader)].append(index)
    rescalings = np.empty((len(readers), 2, readers[0].band_count), dtype=np.float32)
    for indices in indices_by_encoding.values():
        rescalings[indices] = preprocessors[indices[0]].compute_rescaling([readers[index] for index in indices])
    return rescalings


def merge_plans(plans: Sequence[MapPlan]) -> MapPlan:
    """Combine the plans that several runs have for one map.

    Raises:
        UserError: If the runs read the image on different grids.
    """
    layouts = [[(region.top, region.left, region.grid) for region in plan.regions] for plan in plans]
    first_job = plans[0].regions[0].jobs[0]
    for plan, layout in zip(plans, layouts, strict=True):
        if layout != layouts[0]:
            raise UserError(
                f"The runs {first_job.metadata.id} and {plan.regions[0].jobs[0].metadata.id} read "
                f"{first_job.reference.raster.name} on different grids, since they differ in their first modality or "
                "in its orientation. Predict with each run separately."
            )
    regions = [
        Region(run_regions[0].top, run_regions[0].left, [job for region in run_regions for job in region.jobs])
        for run_regions in zip(*(plan.regions for plan in plans), strict=True)
    ]
    return MapPlan(plans[0].grid, regions)
