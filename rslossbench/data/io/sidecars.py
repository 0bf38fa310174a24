"""Metadata in sidecar files that GDAL does not apply: `.prj` files, some world files, and Sentinel-2's offsets."""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from rslossbench._utils.text import fold_name
from rslossbench.data.io.band_tokens import find_band_token
from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.raster import RasterMetadata
from rslossbench.errors import UserError

_SENTINEL_2_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")


def apply_georeference_sidecars(metadata: RasterMetadata, path: Path) -> RasterMetadata:
    """Return `metadata` completed from the sidecars of the raster `path`. What the raster declares takes precedence."""
    grid, suffix = metadata.grid, path.suffix.lower()
    if grid.transform is None and (
        world_path := _find_sidecar(path, f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    ):
        grid = replace(grid, transform=_read_world_file(world_path))
    if grid.transform is not None and grid.crs is None and (projection_path := _find_sidecar(path, ".prj")):
        grid = replace(grid, crs=_read_projection_file(projection_path))
    if grid is not metadata.grid:
        metadata = replace(metadata, grid=grid, has_inferred_crs=grid.crs is not None)
    return metadata


def _find_sidecar(path: Path, *suffixes: str) -> Path | None:
    """Return a.prj or a.jpg.prj for a.jpg and ".prj", in any letter case and Unicode form."""
    directory = path.absolute().parent
    try:
        filenames = _index_sidecars(directory, directory.stat().st_mtime_ns)
    except OSError:
        return None
    keys = (fold_name(name + suffix) for suffix in suffixes for name in (path.stem, path.name))
    return next((path.with_name(filenames[key]) for key in keys if key in filenames), None) if filenames else None


@lru_cache(maxsize=256)
def _index_sidecars(directory: Path, modification_time_ns: int) -> dict[str, str]:
    """List a directory once per modification, because listing it for each file would take quadratic time."""
    filenames = sorted(os.listdir(directory))  # noqa: PTH208
    return {fold_name(name): name for name in filenames if name.lower().endswith(("w", ".wld", ".prj"))}


def _read_world_file(path: Path) -> tuple[float, ...] | None:
    from affine import loadsw

    with translate_errors(path, OSError, ValueError):
        transform = loadsw(path.read_text(encoding="utf-8-sig").replace(",", "."))
    return None if transform.is_identity or transform.is_degenerate else tuple(transform[:6])


def _read_projection_file(path: Path) -> str | None:
    from pyproj.exceptions import CRSError

    try:
        with translate_errors(path, OSError):
            # Only names can be non-ASCII, and they do not affect the projection.
            text = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        return parse_crs(text) if text else None
    except CRSError:
        raise UserError(
            f"{path} does not contain a CRS in WKT. Export it again, or delete it and set crs in the source."
        ) from None


@lru_cache(maxsize=64)
def parse_crs(text: str) -> str | None:
    """Return the WKT of a geographic or projected CRS, with its EPSG code if it has one, or None for a local CRS.

    Raises:
        pyproj.exceptions.CRSError: If `text` is not a CRS.
    """
    from pyproj import CRS

    crs = CRS(text)
    if not (crs.is_geographic or crs.is_projected):
        return None
    return (CRS.from_epsg(code) if (code := crs.to_epsg(min_confidence=90)) else crs).to_wkt()


def apply_sentinel_2_product(metadata: RasterMetadata, path: Path) -> RasterMetadata:
    """Apply the offset that products since 2022 add to their values, and their nodata value of 0."""
    if path.suffix.lower() != ".jp2":
        return metadata
    product_directory = next((parent.parent for parent in path.parents if parent.name == "GRANULE"), None)
    token, (band, *other_bands) = find_band_token(path.stem), metadata.bands
    if not product_directory or "IMG_DATA" not in path.parts or token not in _SENTINEL_2_BANDS or other_bands:
        return metadata
    offsets = {}
    for product_path in product_directory.glob("MTD_MSIL*.xml"):
        with translate_errors(product_path, OSError, ValueError, ElementTree.ParseError):
            for element in ElementTree.parse(product_path).iter():
                if element.tag.endswith(("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")):
                    offsets[element.get("band_id")] = float(element.text or "")
    offset = band.offset or offsets.get(str(_SENTINEL_2_BANDS.index(token)), 0.0) * band.scale
    band = replace(band, offset=offset, nodata=band.nodata or 0.0)
    return replace(metadata, nodata=band.nodata, declared_bands=(band,))
