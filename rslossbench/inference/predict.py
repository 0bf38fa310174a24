"""`predict`: validates the user's arguments, and writes a map for each image or one for all."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rslossbench._utils.allocator import defer_malloc_trim
from rslossbench._utils.progress import ProgressReporter
from rslossbench._utils.text import format_count
from rslossbench.config import normalize_smoothing
from rslossbench.data.io.discovery import FileMatch, pair_files
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.pixel_areas import PixelAreas
from rslossbench.data.io.tiles import TileScheme
from rslossbench.errors import UserError
from rslossbench.inference.areas import ClassAreas
from rslossbench.inference.arguments import (
    find_images_by_modality,
    is_directory_output,
    open_runs,
    parse_output_paths,
    parse_readings,
)
from rslossbench.inference.ensemble import validate_runs
from rslossbench.inference.image_files import find_image_files
from rslossbench.inference.loading import load_method
from rslossbench.inference.map_writer import PolygonOptions, open_map_writer, validate_map
from rslossbench.inference.outputs import OutputPaths, PredictionOutputs, validate_outputs
from rslossbench.inference.pixel_size import PixelSizePolicy
from rslossbench.inference.plans import MapPlan, MapPlanner, Region, merge_plans
from rslossbench.inference.preprocessing import ReadOverrides
from rslossbench.methods.base import PredictionChunk, ScenePredictor, batch_by_shape, predict_scenes
from rslossbench.methods.ensemble import average_chunks
from rslossbench.methods.smoothing import SmoothedPredictor
from rslossbench.storage.schema import merge_warnings


class PredictionResult(list[Path]):
    """The paths of the class maps and polygons.

    Attributes:
        runs: The directories of the runs that were averaged.
        areas: The result of `ClassAreas.get_records` for all maps together.
    """

    def __init__(self, paths: Iterable[Path], runs: list[Path], areas: list[dict[str, Any]]) -> None:
        super().__init__(paths)
        self.runs, self.areas = runs, areas


class _MapRequest(NamedTuple):
    """The images of one map by modality, and its files."""

    images: Mapping[str, Sequence[FileMatch]]
    paths: OutputPaths

    @property
    def is_mosaic(self) -> bool:
        """Whether a modality has several images."""
        return any(len(files) > 1 for files in self.images.values())


@defer_malloc_trim()
def predict_files(
    runs: Sequence[str],
    images: Sequence[str],
    output_paths: Sequence[Path],
    reporter: ProgressReporter,
    *,
    probabilities: Path | None,
    polygon_options: PolygonOptions,
    cog: bool | None,
    tta: bool,
    smoothing: str | None,
    model: Any,
    readings: Mapping[str, Sequence[str]],
    alpha: bool | None,
    like: str | None,
    bands_first: bool | None,
    tile_scheme: TileScheme | None,
    pixel_size_m: float | None,
    resample: bool | None,
    check_values: bool,
    overwrite: bool,
    device: str,
) -> PredictionResult:
    """Predict images with finished runs. All images and paths are validated before any file is written.

    Args:
        runs: The directories of the runs to average, or globs.
        images: Files, directories or globs, each with the prefix "MODALITY=" if the runs have several modalities.
        output_paths: A GeoTIFF or a directory for the class maps, a GeoPackage for the polygons, or both.
        reporter: Receives the progress and warnings.
        probabilities: The GeoTIFF or directory for the class probabilities.
        polygon_options: Which polygons to write.
        cog: Whether rasters are Cloud Optimized GeoTIFFs. With None, only those of a mosaic are.
        tta: Whether to average the eight flips and rotations.
        smoothing: The value of `--smoothing` for all runs, or None for each run's own.
        model: The code of the runs' own models, as `load_method` takes it.
        readings: The unparsed values of the fields of `Reading` other than "alpha", prefixed like `images`.
        alpha: Whether the last band of the first modality is transparency.
        like: The name of the source whose read options apply.
        bands_first: The axis order of arrays, if their shape is ambiguous.
        tile_scheme: The scheme of z/x/y map tiles, or None to detect it.
        pixel_size_m: The pixel size of images without a georeference.
        resample: True to resample to the trained pixel size in any case, False never to, None to decide for each image.
        check_values: Whether to reject values that appear to be in other units than the training imagery's.
        overwrite: Whether to replace existing files that are not the unchanged output for the same runs and images.
        device: A value of `--device`.

    Returns:
        The written class maps and polygons, with the area of each class.

    Raises:
        UserError: If an argument is invalid, or a file cannot be read or written.
    """
    records = open_runs(runs)
    validate_runs(records, tta)
    smoothing = None if smoothing is None else normalize_smoothing(smoothing)
    paths = parse_output_paths(output_paths, probabilities)
    _validate_polygon_options(polygon_options, paths)
    metadata, modalities = records[0].metadata, list(records[0].metadata.bands)
    find_images = partial(find_image_files, inputs=metadata.inputs, like=like, tile_scheme=tile_scheme)
    files = find_images_by_modality(images, modalities, find_images)
    requests = _create_requests(files, paths)
    overrides = ReadOverrides(parse_readings(readings, alpha, modalities), pixel_size_m, like, check_values)
    methods = [load_method(record, device, model, smoothing) for record in records]
    if probabilities is not None and len(methods) == 1 and not methods[0].has_probabilities:
        raise UserError(f"The model {metadata.config.model!r} does not output probabilities. Omit --probabilities.")
    planners = [
        MapPlanner(
            record.metadata, overrides, PixelSizePolicy(record.metadata.inputs, method.receptive_radius == 0, resample)
        )
        for record, method in zip(records, methods, strict=True)
    ]
    run_ids = [record.metadata.id for record in records]
    maps = {}
    for request in requests:
        plan = _plan_map(request, planners, bands_first)
        map_images = [image for modality_images in request.images.values() for image in modality_images]
        maps[plan] = PredictionOutputs.create(run_ids, map_images, plan.grid, request.paths)
        validate_map(plan, maps[plan])
    input_paths = [path for modality_files in files.values() for file in modality_files for path in file.paths]
    validate_outputs(list(maps.values()), input_paths, overwrite)
    regions = [(plan, region) for plan in maps for region in plan.regions]
    _log_assumptions([region for _, region in regions], reporter)

    areas, is_cog = ClassAreas(metadata.classes), requests[0].is_mosaic if cog is None else cog
    predictions = _predict_regions([region for _, region in regions], methods, tta, probabilities is not None)
    # A map is closed before the next images are opened, since rasterio's environments must be nested.
    with closing(predictions), ExitStack() as map_stack:
        for number, ((plan, region), chunks) in enumerate(zip(regions, predictions, strict=True), start=1):
            if region is plan.regions[0]:
                start_region = map_stack.enter_context(
                    open_map_writer(plan, maps[plan], polygon_options, is_cog, reporter.log_message)
                )
            write_chunk, pixel_areas = start_region(region), PixelAreas(region.grid, pixel_size_m)
            stage = f"{next(iter(maps[plan])).path.name} ({number} of {len(regions)})"
            for chunk in chunks:
                write_chunk(chunk)
                areas.add_chunk(chunk, pixel_areas)
                reporter.update_stage(stage, chunk.rows.stop, region.grid.height)
            if region is plan.regions[-1]:
                map_stack.close()
    model_names = [record.metadata.config.model for record in records]
    for warning in merge_warnings(map(SmoothedPredictor.list_warnings, methods, model_names)):
        reporter.log_message(warning)
    written_paths = (path for request in requests for kind, path in request.paths.items() if kind != "probabilities")
    return PredictionResult(written_paths, [record.path for record in records], areas.get_records())


def _validate_polygon_options(options: PolygonOptions, paths: OutputPaths) -> None:
    if not 0 <= options.min_area_m2 < math.inf:
        raise UserError(f"--min-area-m2 takes a number of at least 0, not {options.min_area_m2}.")
    if "polygons" not in paths and (options.min_area_m2 or options.keep_background):
        option = "--min-area-m2" if options.min_area_m2 else "--keep-background"
        raise UserError(f"{option} applies only to polygons. Add -o FILE.gpkg, or omit {option}.")


def _create_requests(files: Mapping[str, Sequence[FileMatch]], paths: OutputPaths) -> list[_MapRequest]:
    """Return one request for all images if `paths` are files, and one for each image if they are directories."""
    (first_modality, first_files), *other_files = files.items()
    directories = {kind: path for kind, path in paths.items() if is_directory_output(kind, path, len(first_files))}
    if not directories:
        return [_MapRequest(files, paths)]
    if len(first_files) > 1 and (file_paths := [path for kind, path in paths.items() if kind not in directories]):
        raise UserError(
            f"{file_paths[0]} is one file for all {len(first_files)} images, but {next(iter(directories.values()))} is "
            "a directory for one file per image. Pass only files for a mosaic, or only directories."
        )
    paired_files = {first_modality: first_files}
    paired_files |= {modality: pair_files(first_files, others, f"{modality} file") for modality, others in other_files}
    return [
        _MapRequest(
            {modality: [modality_files[index]] for modality, modality_files in paired_files.items()},
            {**paths, **{kind: directory / f"{file.name}.tif" for kind, directory in directories.items()}},
        )
        for index, file in enumerate(first_files)
    ]


def _plan_map(request: _MapRequest, planners: Sequence[MapPlanner], bands_first: bool | None) -> MapPlan:
    open_raster = partial(as_raster_source, bands_first=bands_first)
    rasters = {name: [file.create_raster(open_raster) for file in files] for name, files in request.images.items()}
    if request.is_mosaic:
        return merge_plans([planner.plan_mosaic(rasters) for planner in planners])
    return merge_plans(
        [planner.plan_image({name: tiles[0] for name, tiles in rasters.items()}) for planner in planners]
    )


def _log_assumptions(regions: Sequence[Region], reporter: ProgressReporter) -> None:
    """Log the first resampling note and the warnings of the first job that has any."""
    region_notes = ([job.resampling_note for job in region.jobs if job.resampling_note] for region in regions)
    if notes := [job_notes[0] for job_notes in region_notes if job_notes]:
        suffix = f" The pixel size of {format_count(len(notes) - 1, 'more image')} also differs." if notes[1:] else ""
        reporter.log_message(notes[0] + suffix)
    for warning in next((job.warnings for region in regions for job in region.jobs if job.warnings), ()):
        reporter.log_message(warning)


def _predict_regions(
    regions: Sequence[Region], methods: Sequence[ScenePredictor], tta: bool, with_scores: bool
) -> Generator[Iterator[PredictionChunk]]:
    """Yield the chunks of each region on its own grid. They must be exhausted before the next region is requested."""
    is_ensemble = len(methods) > 1
    band_count = sum(regions[0].jobs[0].metadata.bands.values())
    # Each run opens the files of a batch, and may resample them to another shape.
    batches = (
        ([region] for region in regions)
        if is_ensemble
        else batch_by_shape(regions, lambda region: region.jobs[0].shape, band_count)
    )
    for batch in batches:
        with ExitStack() as batch_stack:
            run_predictions = [
                predict_scenes(
                    method, [batch_stack.enter_context(region.jobs[index].open_input()) for region in batch], tta
                )
                for index, method in enumerate(methods)
            ]
            for region, *run_chunks in zip(batch, *run_predictions, strict=True):
                streams = [
                    batch_stack.enter_context(closing(job.resample_chunks(chunks, with_scores or is_ensemble)))
                    for job, chunks in zip(region.jobs, run_chunks, strict=True)
                ]
                class_lists = [job.metadata.classes for job in region.jobs]
                yield average_chunks(streams, class_lists) if is_ensemble else streams[0]
