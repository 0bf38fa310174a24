"""Streams the prediction of one map to its raster and polygon files."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from rslossbench.data.io.geopackage import open_geopackage_writer
from rslossbench.data.io.geotiff_output import RUN_TAG
from rslossbench.data.io.geotiff_writer import BlockWriter, open_geotiff_writer, read_grid_profile
from rslossbench.errors import UserError
from rslossbench.inference.outputs import OutputKind, PredictionOutputs
from rslossbench.inference.plans import MapPlan, Region
from rslossbench.limits import MAX_IMAGE_SIZE, MAX_PIXELS
from rslossbench.methods.base import PredictionChunk, compute_probabilities
from rslossbench.metrics import NO_PREDICTION
from rslossbench.visualization.colors import get_class_colors

type ChunkWriter = Callable[[PredictionChunk], None]


@dataclass(frozen=True)
class PolygonOptions:
    """Which polygons to write.

    Attributes:
        min_area_m2: The area below which a polygon is omitted.
        keep_background: Whether the background class gets polygons too.
    """

    min_area_m2: float
    keep_background: bool


def validate_map(plan: MapPlan, outputs: PredictionOutputs) -> None:
    """Raise `UserError` if the map cannot be stored in the formats of `outputs`."""
    grid = plan.grid
    if polygons := outputs.files.get("polygons"):
        if not grid.is_georeferenced:
            name = plan.regions[0].jobs[0].reference.raster.name
            raise UserError(f"{name} has no georeference, which {polygons.path} needs. Write a .tif file.")
        if "!" in str(path := polygons.path.resolve()):
            raise UserError(f"{path} contains '!', which pyogrio reads as a path in an archive. Choose another path.")
    if outputs.files.keys() != {"polygons"} and (
        math.prod(grid.shape) > MAX_PIXELS or max(grid.shape) > MAX_IMAGE_SIZE
    ):
        raise UserError(
            f"The tiles span {grid}, which exceeds the limit for a raster of {MAX_PIXELS:,} pixels in total and "
            f"{MAX_IMAGE_SIZE:,} per dimension. Predict distant areas separately, or write only a .gpkg file."
        )


@contextmanager
def open_map_writer(
    plan: MapPlan, outputs: PredictionOutputs, options: PolygonOptions, is_cog: bool, log_message: Callable[[str], None]
) -> Iterator[Callable[[Region], ChunkWriter]]:
    """Create the files of a map. They replace the existing ones only if the block and all writes succeed.

    Yields:
        A function that starts a region, and returns the function that writes its chunks from top to bottom.

    Raises:
        UserError: If a write fails, or an existing file has changed since it was validated.
    """
    jobs = plan.regions[0].jobs
    classes, background = jobs[0].metadata.classes, jobs[0].metadata.background
    tags = {RUN_TAG: ",".join(job.metadata.id for job in jobs)}
    tags |= {f"class_{index}": name for index, name in enumerate(classes)}
    grid_profile = read_grid_profile(plan.grid, jobs[0].reference.raster)
    with outputs.replace_files() as paths, ExitStack() as stack:
        open_writer = partial(open_geotiff_writer, tags=tags, is_sparse=len(plan.regions) > 1, is_cog=is_cog)
        rasters: dict[OutputKind, BlockWriter] = {}
        write_polygons = None
        for kind, path in paths.items():
            owner = outputs.files[kind].owner
            if kind == "polygons":
                write_polygons = stack.enter_context(open_geopackage_writer(path, owner, plan.grid.crs, classes))
            elif kind == "probabilities":
                profile = grid_profile | {"dtype": "float32", "nodata": math.nan}
                rasters[kind] = stack.enter_context(open_writer(path, owner, profile, classes))
            else:
                profile = grid_profile | {"dtype": "uint8", "nodata": NO_PREDICTION}
                palette = get_class_colors(len(classes), background)
                rasters[kind] = stack.enter_context(open_writer(path, owner, profile, ["class"], palette=palette))

        def start_region(region: Region) -> ChunkWriter:
            appenders = {
                kind: writer.start_region(region.top, region.left, region.grid.shape)
                for kind, writer in rasters.items()
            }
            if write_polygons:
                from rslossbench.inference.polygons import Polygonizer

                indices = [index for index in range(len(classes)) if options.keep_background or index != background]
                polygonizer = Polygonizer(region.grid, indices, options.min_area_m2, write_polygons, log_message)
                appenders["polygons"] = lambda bands: polygonizer.append_rows(bands[0])

            def write_chunk(chunk: PredictionChunk) -> None:
                for kind, append in appenders.items():
                    append(
                        compute_probabilities(chunk, len(classes)) if kind == "probabilities" else chunk.classes[None]
                    )

            return write_chunk

        yield start_region
