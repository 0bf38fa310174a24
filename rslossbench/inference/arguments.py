"""Parses the arguments of `predict` that name runs, images, outputs and read options."""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import fold_name
from rslossbench.data.dataset_file.schema import parse_band_numbers
from rslossbench.data.io.discovery import FileMatch
from rslossbench.data.io.geotiff_output import GEOTIFF_SUFFIXES
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.inference.outputs import OutputKind, OutputPaths
from rslossbench.storage.layout import CONFIG_FILE
from rslossbench.storage.record import RunRecord

_GEOPACKAGE_SUFFIX = ".gpkg"
_UNSUPPORTED_SUFFIXES = (".shp", ".geojson", ".json", ".kml", ".fgb", ".parquet", ".png", ".jpg", ".vrt")


def open_runs(arguments: Sequence[str]) -> list[RunRecord]:
    """Return the distinct runs of `arguments`, which are directories, globs or comma-separated lists of them.

    Raises:
        UserError: If an argument is not a run directory.
    """
    records: dict[str, RunRecord] = {}
    for argument in arguments:
        patterns = [argument] if expand_user(argument).exists() else filter(None, argument.split(","))
        for path in map(expand_user, patterns):
            matches = [] if path.exists() else sorted(glob.glob(str(path)))  # noqa: PTH207 (the pattern may be absolute)
            for record in map(_open_run, list(map(Path, matches)) or [path]):
                records.setdefault(record.metadata.id, record)
    if not records:
        raise UserError("No run was given. Pass at least one run directory.")
    return list(records.values())


def _open_run(path: Path) -> RunRecord:
    try:
        return RunRecord.open(path)
    except UserError as error:
        if any(path.glob(f"*/{CONFIG_FILE}")):
            raise UserError(f"{error} Or pass --method best to average the seeds of the best method.") from None
        raise


def _group_by_modality(arguments: Sequence[str], modalities: Sequence[str], metavar: str) -> dict[str, list[str]]:
    """Group arguments of the form MODALITY=VALUE. With one modality, the prefix is optional."""
    modality_by_prefix = {fold_name(modality): modality for modality in modalities}
    values = defaultdict(list)
    for argument in arguments:
        prefix, _, value = argument.partition("=")
        has_prefix = bool(value) and not Path(argument).exists()  # a filename may contain "="
        if has_prefix and fold_name(prefix) in modality_by_prefix:
            values[modality_by_prefix[fold_name(prefix)]].append(value)
        elif len(modalities) == 1:
            values[modalities[0]].append(argument)
        elif has_prefix and prefix.isidentifier():
            raise make_unknown_name_error("modality of this run,", prefix, modalities)
        else:
            usage = " ".join(f"{modality}={metavar}" for modality in modalities)
            raise UserError(f"This run has several modalities, so {argument!r} needs a prefix. Pass {usage}.")
    return values


def find_images_by_modality(
    images: Sequence[str], modalities: Sequence[str], find_images: Callable[..., list[FileMatch]]
) -> dict[str, list[FileMatch]]:
    """Return the result of `find_images` for the arguments of each modality."""
    patterns = _group_by_modality(images, modalities, "FILE")
    if missing := [modality for modality in modalities if modality not in patterns]:
        raise UserError(f"This run also needs {missing[0]}=FILE.")
    return {modality: find_images(patterns[modality], modality=modality) for modality in modalities}


def parse_output_paths(output_paths: Sequence[Path], probabilities: Path | None) -> OutputPaths:
    """Return the file or directory of each kind of output.

    Raises:
        UserError: If `output_paths` is empty, or has two paths of one kind.
    """
    paths: dict[OutputKind, Path] = {}
    for path in output_paths:
        kind: OutputKind = "polygons" if path.suffix.lower() == _GEOPACKAGE_SUFFIX else "class map"
        if paths.setdefault(kind, path) is not path:
            raise UserError(f"-o names both {paths[kind]} and {path}. Pass one raster output, and one .gpkg file.")
    if not paths:
        raise UserError("No output was given. Pass a .tif file, a .gpkg file or a directory.")
    return {**paths, "probabilities": probabilities} if probabilities else paths


def is_directory_output(kind: OutputKind, path: Path, image_count: int) -> bool:
    """Return whether `path` is a directory for one file per image.

    Raises:
        UserError: If it names a file of another format.
    """
    suffix = path.suffix.lower()
    if kind == "polygons" or (suffix in GEOTIFF_SUFFIXES and not path.is_dir()):
        return False
    if suffix and not path.is_dir() and (image_count == 1 or suffix in (_GEOPACKAGE_SUFFIX, *_UNSUPPORTED_SUFFIXES)):
        polygons_hint = " For polygons, use .gpkg." if kind == "class map" else ""
        raise UserError(f"The output is a GeoTIFF, so {path} must end in .tif or be a directory.{polygons_hint}")
    return True


def parse_readings(
    raw_values: Mapping[str, Sequence[str]], alpha: bool | None, modalities: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return the fields of `Reading` that the user set, by modality."""
    parsers: dict[str, Callable[[str], Any]] = {
        "bands": parse_band_numbers,
        "nodata": _parse_nodata,
        "scale": _parse_scale,
        "offset": _parse_offset,
        "orientation": _parse_orientation,
    }
    readings: dict[str, dict[str, Any]] = {modality: {} for modality in modalities}
    for field, arguments in raw_values.items():
        for modality, values in _group_by_modality(arguments, modalities, "VALUE").items():
            readings[modality][field] = parsers[field](",".join(values))
    if alpha is not None:
        readings[modalities[0]]["alpha"] = alpha
    return readings


def _parse_nodata(text: str) -> float:
    if text.lower() in ("nan", "none"):
        return math.nan
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise UserError(f"--nodata takes a number, not {text!r}.")


def _parse_offset(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise UserError(f"--offset takes a number, not {text!r}.")


def _parse_orientation(text: str) -> str:
    if text not in ("apply", "ignore"):
        raise UserError(f"--orientation takes apply or ignore, not {text!r}.")
    return text


def _parse_scale(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise UserError(f"--scale takes a number above 0, not {text!r}.")
