"""Predicting class maps with finished runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import format_count

if TYPE_CHECKING:
    from rslossbench.inference.predict import PredictionResult


def predict(
    run: Path | str | Iterable[Path | str],
    images: Path | str | Iterable[Path | str] | Mapping[str, Path | str],
    out: Path | str | Iterable[Path | str],
    *,
    method: str | None = None,
    tta: bool = False,
    smoothing: str | None = None,
    model: Any = None,
    probabilities: Path | str | None = None,
    cog: bool | None = None,
    min_area_m2: float = 0,
    keep_background: bool = False,
    bands: Iterable[int | str] | str | Mapping[str, Any] | None = None,
    nodata: float | Mapping[str, float] | None = None,
    scale: float | Mapping[str, float] | None = None,
    offset: float | Mapping[str, float] | None = None,
    orientation: str | Mapping[str, str] | None = None,
    alpha: bool | None = None,
    like: str | None = None,
    bands_first: bool | None = None,
    tile_scheme: Literal["xyz", "tms", "none"] | None = None,
    pixel_size_m: float | None = None,
    resample: bool | None = None,
    check_values: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    progress: bool = True,
) -> "PredictionResult":
    """Predict class maps or polygons for images of any size, as `rslossbench predict` does.

    A class map is a one-band uint8 GeoTIFF on its image's grid, with 255 where the image has no data.
    Images are read as the run's dataset was, unless an argument overrides that. For a run with several modalities,
    `images`, `bands`, `nodata`, `scale`, `offset` and `orientation` are mappings by modality.

    Args:
        run: The run directory. The probabilities of several directories, or of a glob's matches, are averaged.
        images: Files, directories or globs.
        out: A .tif file for a class map, a .gpkg file for polygons, or a list of both. Several images form one mosaic.
            A directory receives one class map per image.
        method: The name of a method, or "best" for the highest validation score. `run` is then a directory of runs,
            and all seeds of that method are averaged.
        tta: Whether to average the eight flips and rotations of the imagery. Networks only.
        smoothing: "none", "gaussian:R" or "guided:R", instead of the smoothing of each run.
        model: The run's own model: FILE.py:NAME, MODULE:NAME or the object that `run` received, or a list for several
            runs. It is needed if the code has moved or changed, or was an object in another session.
        probabilities: The file or directory for a float32 GeoTIFF with one band for each class.
        cog: Whether to write Cloud Optimized GeoTIFFs. By default, only a mosaic is one.
        min_area_m2: The area in square meters below which a polygon is omitted.
        keep_background: Whether the background class gets polygons too.
        bands: The bands to use, by name or numbered from 1.
        nodata: The value that marks missing data.
        scale: The factor that converts the stored values to the units of the training imagery.
        offset: The number that is added after scaling, instead of the offset that the file declares.
        orientation: "apply" or "ignore" the image's orientation tag.
        alpha: Whether the last band is transparency.
        like: The source of the run's dataset whose read settings to use.
        bands_first: The axis order of an array whose shape is ambiguous.
        tile_scheme: The scheme of z/x/y map tiles. By default, it is detected.
        pixel_size_m: The pixel size in meters, for an image without a georeference.
        resample: True resamples every image to the pixel size of the training imagery, and False none. By default an
            image of another pixel size is resampled, and one that is over 4 times as coarse is rejected.
        check_values: Whether to reject an image whose values appear to be in other units than the training imagery's.
        overwrite: Whether to replace existing files that are not this run's unchanged output for the same image.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for the fastest.
        progress: Whether to report progress on standard error.

    Returns:
        A list of the paths of the class maps and polygons. Its attribute `areas` has a dictionary for each class, with
        the keys "class", "class_index", "pixels", "area_m2" and "share". Its attribute `runs` has the run directories.

    Raises:
        UserError: If the run cannot be opened, an image does not suit it, or an output cannot be written or
            may not be replaced.
    """
    from rslossbench._utils.progress import ProgressReporter
    from rslossbench.inference.map_writer import PolygonOptions
    from rslossbench.inference.predict import predict_files

    readings = {"bands": bands, "nodata": nodata, "scale": scale, "offset": offset, "orientation": orientation}
    with ProgressReporter(progress) as reporter:
        runs = _format_arguments(run)
        if method is not None:
            from rslossbench.analysis.method_runs import find_method_runs

            name, run_directories = find_method_runs(list(map(expand_user, runs)), method)
            reporter.log_message(f"Predicting with {format_count(len(run_directories), 'run')} of {name}.")
            runs = _format_arguments(run_directories)
        return predict_files(
            runs,
            _format_arguments(images),
            list(map(Path, _format_arguments(out))),
            reporter,
            probabilities=None if probabilities is None else Path(probabilities),
            polygon_options=PolygonOptions(min_area_m2, keep_background),
            cog=cog,
            tta=tta,
            smoothing=smoothing,
            model=model,
            readings={name: _format_arguments(value) for name, value in readings.items()},
            alpha=alpha,
            like=like,
            bands_first=bands_first,
            tile_scheme=tile_scheme,
            pixel_size_m=pixel_size_m,
            resample=resample,
            check_values=check_values,
            overwrite=overwrite,
            device=device,
        )


def _format_arguments(value: Any) -> list[str]:
    """Return `value` as command-line arguments, with MODALITY= before those of a mapping."""
    if isinstance(value, Mapping):
        return [f"{modality}={text}" for modality, item in value.items() for text in _format_arguments(item)]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(str, value))
    return [] if value is None else [str(value)]
