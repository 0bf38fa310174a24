"""Web map tiles, whose path z/x/y.png determines their extent in Web Mercator."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.discovery import FileMatch, RasterOpener
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.georeference import GeoreferencedRaster
from rslossbench.data.io.raster import RasterSource
from rslossbench.errors import UserError

TileScheme = Literal["xyz", "tms", "none"]
"""Whether y counts from the north or from the south, or whether the paths are not those of map tiles."""

WEB_MERCATOR = "EPSG:3857"
SCHEME_HINT = 'Set tile_scheme = "tms" or "xyz" in the source, or pass --tile-scheme to predict.'

_WORLD_SIZE = 2 * math.pi * 6_378_137
_MAX_ZOOM = 26
_TILE_SIZES = (256, 512, 768, 1024)
_PATH_PATTERN = re.compile(r"(0|[1-9][0-9]?)/(0|[1-9][0-9]{0,7})/(0|[1-9][0-9]{0,7})(?:@[1-4]x)?")
_MIN_UNAMBIGUOUS_ZOOM = 14  # from here, y exceeds 1,024, which is evidence enough for tiles of any size
_MAX_DAY_OF_MONTH = 31
_POLAR_FRACTION = 1 / 16  # of the rows of tiles, which are beyond 82.7 degrees of latitude
_SAMPLED_PAIR_COUNT = 8


class TileIndex(NamedTuple):
    """The numbers in the path of a tile."""

    zoom: int
    x: int
    y: int

    def get_bounds(self, is_tms: bool) -> tuple[float, float, float, float]:
        """Return the west, south, east and north edge in Web Mercator."""
        size = _WORLD_SIZE / 2**self.zoom
        row = 2**self.zoom - 1 - self.y if is_tms else self.y
        west, north = self.x * size - _WORLD_SIZE / 2, _WORLD_SIZE / 2 - row * size
        return west, north - size, west + size, north


@dataclass(frozen=True)
class TileFile(FileMatch):
    """A map tile, whose name ends in z/x/y.

    Attributes:
        index: The numbers in its path.
        is_tms: Whether y counts from the south.
    """

    index: TileIndex = field(kw_only=True)
    is_tms: bool = field(kw_only=True)

    @property
    def raster(self) -> RasterSource:
        """A new georeferenced raster."""
        return self.create_raster()

    def create_raster(self, open_raster: RasterOpener = as_raster_source) -> RasterSource:
        """Return the georeferenced raster."""
        bounds = self.index.get_bounds(self.is_tms)
        return GeoreferencedRaster(super().create_raster(open_raster), WEB_MERCATOR, bounds, self.is_tms)


def is_tms_tile(raster: RasterSource) -> bool:
    """Return whether a raster is georeferenced from a path whose y counts from the south."""
    return isinstance(raster, GeoreferencedRaster) and raster.is_tms


def validate_tile_scheme(file: FileMatch, scheme: TileScheme | None) -> None:
    """Raise `UserError` if the user has set a `scheme`, but `georeference_tiles` has not made `file` a tile."""
    if scheme in ("xyz", "tms") and not isinstance(file, TileFile):
        raise UserError(
            f"The tile scheme {scheme!r} requires that every image has a path such as 18/140823/87165.png, in which x "
            "and y are less than 2 to the power of the zoom level. Narrow the glob, or omit the scheme."
        )


def georeference_tiles(files: Sequence[FileMatch], scheme: TileScheme | None = None) -> list[FileMatch]:
    """Return a `TileFile` for each file if all of them are map tiles, and otherwise the files unchanged.

    Args:
        files: The images or the masks of one source.
        scheme: The scheme. None detects it, and rejects paths that may be dates or other numbers.

    Raises:
        UserError: If `scheme` is None, and the pixels at the edges of the tiles indicate TMS.
    """
    if scheme == "none" or not files or _parse_index(files[0]) is None:
        return list(files)
    indices = [index for file in files if (index := _parse_index(file))]
    if len(indices) < len(files):
        return list(files)
    if scheme is None and (scheme := _detect_scheme(files, indices)) == "none":
        return list(files)
    tiles: list[FileMatch] = []
    for file, index in zip(files, indices, strict=True):
        name = "/".join([*file.name.split("/")[:-3], *map(str, index)])
        tiles.append(TileFile(file.path, name, file.wildcard_text, file.variable, index=index, is_tms=scheme == "tms"))
    return tiles


def _parse_index(file: FileMatch) -> TileIndex | None:
    if len(file.paths) > 1 or not file.path.stem[:1].isdigit():
        return None
    directories = file.path.absolute().parts[-3:-1]
    if not (match := _PATH_PATTERN.fullmatch("/".join([*directories, file.path.stem]))):
        return None
    index = TileIndex(*map(int, match.groups()))
    return index if index.zoom <= _MAX_ZOOM and max(index.x, index.y) < 2**index.zoom else None


def _detect_scheme(files: Sequence[FileMatch], indices: Sequence[TileIndex]) -> TileScheme:
    # gdal2tiles writes this file only for TMS, which is its default.
    if (description_path := Path(files[0].path.absolute().parents[2], "tilemapresource.xml")).is_file():
        return "none" if re.search(rb'profile="(geodetic|raster)"', description_path.read_bytes()) else "tms"
    max_zoom = max(index.zoom for index in indices)
    min_y = min(index.y for index in indices if index.zoom == max_zoom)
    if min_y <= max(_MAX_DAY_OF_MONTH, 2**max_zoom * _POLAR_FRACTION):
        return "none"
    grid = files[0].create_raster().metadata.grid
    if grid.height != grid.width or (grid.width not in _TILE_SIZES and max_zoom < _MIN_UNAMBIGUOUS_ZOOM):
        return "none"
    if _has_tms_seams(dict(zip(indices, files, strict=True))):
        raise UserError(
            f"The edges of the tiles such as {files[0].path} fit together only if y counts from the south, as in "
            f"TMS. {SCHEME_HINT}"
        )
    return "xyz"


def _has_tms_seams(files: dict[TileIndex, FileMatch]) -> bool:
    """Return whether, in most sampled pairs, the tile y + 1 continues the top row of the tile y, and not its bottom."""
    pairs = [(file, files[other]) for index, file in files.items() if (other := index._replace(y=index.y + 1)) in files]
    votes = []
    for pair_index in get_evenly_spaced_indices(len(pairs), _SAMPLED_PAIR_COUNT):
        first, second = (_read_edge_rows(file.create_raster()) for file in pairs[pair_index])
        if first.shape == second.shape:
            xyz_error, tms_error = abs(first[1] - second[0]).mean(), abs(first[0] - second[1]).mean()
            votes.append(0 < 2 * tms_error < xyz_error)
    return sum(votes) > len(votes) / 2


def _read_edge_rows(raster: RasterSource) -> NDArray[np.float32]:
    """Return the top and the bottom row, as an array of shape [2, W, bands]."""
    height = raster.metadata.grid.height
    with raster.open() as read_window:
        rows = [read_window(slice(row, row + 1), slice(None))[0] for row in (0, height - 1)]
    return np.concatenate(rows, dtype=np.float32)
