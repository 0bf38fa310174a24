"""The building and road dataset of Bradbury et al. 2016, doi:10.6084/m9.figshare.c.3290519."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_file
from rslossbench._utils.text import normalize_text
from rslossbench.data.io.discovery import find_files
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import Reading
from rslossbench.data.io.vector.shapes import Geometries, Shapes, explode_geometries, make_valid_polygons
from rslossbench.data.spec import BACKGROUND, SPLITS, Dataset, Scene, Source
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.datasets.local_archives import iter_archived_files
from rslossbench.errors import UserError, make_unknown_name_error

URL = "https://ndownloader.figshare.com/articles/{article}/versions/1"
_ARTICLE_IDS = {
    "Arlington": 3485204,
    "Atlanta": 3504308,
    "Austin": 3504317,
    "DC": 3504320,
    "NewHaven": 3504323,
    "NewYork": 3504326,
    "Norfolk": 3504347,
    "SanFrancisco": 3504350,
    "Seekonk": 3504359,
}
_HEADER_PATTERN = re.compile(r'\W*Image_Name"? *(?P<delimiter>[,;\t])', re.IGNORECASE)
_METADATA_COLUMN_COUNT = 3  # the image name, the shape id, and the vertex count, which is often wrong
_FILE_SUFFIXES = (".tif", "_buildingCoord.csv", "_roadCoord.csv")

type _PointSequence = list[tuple[float, float]]
type _Files = dict[str, Path]
"""Paths by the result of `_normalize_file_name`."""


def duke(root: Path, city: str = "Arlington", road_width_px: float = 15.0) -> Dataset:
    """The Duke building and road dataset (Bradbury et al. 2016), which Kong et al. 2019 use.

    In Arlington, tile 01 is for training, 02 for validation and 03 for testing. The tiles of other cities are split
    automatically. Roads are center lines, which are rasterized `road_width_px` wide. Buildings overwrite roads.
    """
    names_by_lowercase = {name.lower(): name for name in _ARTICLE_IDS}
    if not (city_name := names_by_lowercase.get(city.lower().replace(" ", ""))):
        raise make_unknown_name_error("city", city, _ARTICLE_IDS)
    if road_width_px <= 0:
        raise UserError(f"road_width_px must be above 0, not {road_width_px}.")

    files = _fetch_files(root, city_name)
    pixel_size_m = 0.3 if city_name == "Arlington" else None
    scenes = [_create_scene(files, tile, road_width_px, pixel_size_m) for tile in _list_tiles(files, city_name)]
    labels = {0: BACKGROUND}
    if city_name == "Arlington":
        sources = [Source(split, split, [scene], labels) for split, scene in zip(SPLITS, scenes, strict=True)]
    else:
        sources = [Source("all", None, scenes, labels)]
    return Dataset([BACKGROUND, "building", "road"], sources)


def _fetch_files(root: Path, city: str) -> _Files:
    """Return a city's files, and download them if necessary. An error names all missing files."""
    archive = Download(f"{city}.zip", URL.format(article=_ARTICLE_IDS[city]))

    def list_missing_names() -> list[str]:
        return _list_missing_names(_find_files(root, city), city)

    try:
        ensure_downloaded(root, lambda: not list_missing_names(), [archive], description=f"Duke's archive of {city}")
    except UserError as error:
        missing_names = list_missing_names()
        summary = f"Missing from {root}: {', '.join(missing_names)}.\n" if missing_names else ""
        raise UserError(f"{summary}{error}") from error
    return _find_files(root, city)


def _find_files(root: Path, city: str) -> _Files:
    """Return a city's files in and below `root`. ZIP files are read only if that leaves a tile incomplete."""
    files: _Files = {}
    for path in (file.path for suffix in ("tif", "csv") for file in find_files(f"**/*.{suffix}", root)):
        name = _normalize_file_name(path.name, city)
        if name and files.setdefault(name, path) != path and hash_file(files[name]) != hash_file(path):
            raise UserError(f"{files[name]} and {path} differ. Remove one of them.")
    if _list_missing_names(files, city):
        for path in iter_archived_files(root, lambda name: _normalize_file_name(name, city) not in ("", *files)):
            files[_normalize_file_name(path.name, city)] = path
    return files


def _normalize_file_name(name: str, city: str) -> str:
    """Return Arlington's spelling of the name of one of `city`'s files, or an empty string for any other file."""
    if match := re.fullmatch(rf"{city}_(\d+)(?:\.tif|_?(building|road)Coords?\.csv)", name, re.IGNORECASE):
        return f"{city}_{match[1]}" + (f"_{match[2].lower()}Coord.csv" if match[2] else ".tif")
    return ""


def _list_tiles(files: _Files, city: str) -> list[str]:
    """Return the stems of the required tiles. Only Arlington's number of tiles is known."""
    if city == "Arlington":
        return [f"{city}_01", f"{city}_02", f"{city}_03"]
    return sorted(name.removesuffix(".tif") for name in files if name.endswith(".tif")) or [f"{city}_01"]


def _list_missing_names(files: _Files, city: str) -> list[str]:
    names = (f"{tile}{suffix}" for tile in _list_tiles(files, city) for suffix in _FILE_SUFFIXES)
    return [name for name in names if name not in files]


def _create_scene(files: _Files, tile: str, road_width_px: float, pixel_size_m: float | None) -> Scene:
    image, buildings, roads = (files[f"{tile}{suffix}"] for suffix in _FILE_SUFFIXES)
    shapes = [_CoordinateTable(roads, "road", road_width_px), _CoordinateTable(buildings, "building")]
    readings = {"rgb": Reading(bands=(1, 2, 3))}
    return Scene(image.stem, {"rgb": image}, shapes=shapes, readings=readings, pixel_size_m=pixel_size_m)


class _CoordinateTable(Shapes):
    """A CSV file with one shape per row, in pixel coordinates: polygons, or lines if `width_px` is set."""

    def __init__(self, path: Path, label: str, width_px: float | None = None) -> None:
        self.labels = [label]
        self._path, self._width_px = path, width_px

    def get_identity(self) -> Any:
        return [hash_file(self._path), self._width_px]

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        import shapely

        geometries = []
        for parts in self._iter_shapes():
            if self._width_px:
                lines = [shapely.LineString(points) for points in parts if len(points) >= 2]
                geometries += list(shapely.buffer(lines, self._width_px / 2))
            elif rings := [shapely.Polygon(points) for points in parts if len(points) >= 3]:
                # The symmetric difference turns inner rings into holes.
                geometries.append(reduce(shapely.symmetric_difference, make_valid_polygons(np.array(rings))))
        polygons, _ = explode_geometries(np.array(geometries, dtype=object))
        return polygons, np.zeros(len(polygons), dtype=np.intp)

    def _iter_shapes(self) -> Iterator[list[_PointSequence]]:
        text = normalize_text(self._path.read_text(encoding="utf-8", errors="replace"))
        if "\0" in text:
            raise UserError(f"{self._path} is UTF-16 or damaged. Save it as UTF-8, or unpack the city's archive again.")
        lines = text.splitlines()
        header = next(filter(None, map(_HEADER_PATTERN.match, lines)), None)
        if header is None:
            raise UserError(f"{self._path} has no header that starts with Image_Name. Unpack the city's archive again.")
        header_line_number = lines.index(header.string) + 1
        rows = csv.reader(lines[header_line_number:], delimiter=header["delimiter"], skipinitialspace=True)
        image_names = set()
        for line_number, row in enumerate(rows, start=header_line_number + 1):
            if not any(coordinates := row[_METADATA_COLUMN_COUNT:]):
                continue
            image_names.add(row[0].strip().casefold())
            try:
                if len(image_names) > 1:
                    raise ValueError(f"the image name {row[0]!r} differs from that of the previous rows")
                yield _parse_parts(coordinates)
            except ValueError as error:
                raise UserError(
                    f"{self._path}, line {line_number}: {error}. Unpack the city's archive again."
                ) from error


def _parse_parts(coordinates: Sequence[str]) -> list[_PointSequence]:
    """Parse alternating x and y values into the parts of a shape, which NaN separates."""
    # In the file, the first pixel's center is at 1. In a Grid, it is at 0.5.
    values = [float(text.replace(",", ".").strip() or "nan") - 0.5 for text in coordinates]
    points = list(zip(values[::2], values[1::2], strict=False))
    # Only the last point may lack a coordinate, which happens in truncated rows.
    last_index = max((index for index, point in enumerate(points) if any(map(math.isfinite, point))), default=0)
    if any(math.isfinite(x) != math.isfinite(y) for x, y in points[:last_index]):
        raise ValueError("a point has only one coordinate")
    return [list(part) for is_finite, part in groupby(points, lambda point: math.isfinite(sum(point))) if is_finite]
