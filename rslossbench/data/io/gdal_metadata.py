"""Converts the header of an open GDAL dataset to `RasterMetadata`, and selects the parts that are hashed."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rslossbench.data.io.band_names import get_declared_names
from rslossbench.data.io.calibration import Calibration
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.orientation import parse_orientation, read_orientation
from rslossbench.data.io.raster import UPRIGHT, BandMetadata, RasterMetadata

EXIF_ORIENTATION_TAG = "EXIF_Orientation"


def read_gdal_metadata(dataset: Any) -> RasterMetadata:
    """Return the metadata of a rasterio dataset, in its stored orientation."""
    bands = _read_bands(dataset)
    if dataset.driver == "ENVI":
        bands = _apply_envi_header(bands, dataset.tags(ns="ENVI"))
    palette = None
    transparent_indices: tuple[int, ...] = ()
    if bands[0].color == "palette":
        colors = np.array([color for _, color in sorted(dataset.colormap(1).items())], dtype=np.uint8)
        palette, transparent_indices = colors[:, :3], tuple(np.flatnonzero(colors[:, 3] == 0).tolist())
    tags = dataset.tags()
    return RasterMetadata.from_bands(
        _read_grid(dataset),
        bands,
        palette=palette,
        # GDAL marks the fourth band of any 8-bit TIFF as alpha, but in remote sensing it is usually near infrared.
        has_alpha=dataset.driver != "GTiff" and len(bands) > 1 and bands[-1].color == "alpha",
        tags=tags,
        transparent_indices=transparent_indices,
        has_joint_nodata="NODATA_VALUES" in tags and all(band.nodata is not None for band in bands),
        is_lossy=dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "").endswith("JPEG"),
    )


def read_gdal_orientation(dataset: Any, metadata: RasterMetadata) -> int:
    """Return the orientation tag, unless the dataset has a georeference, which refers to the stored pixels."""
    if metadata.grid.transform is not None:
        return UPRIGHT
    if EXIF_ORIENTATION_TAG in metadata.tags:
        orientation = parse_orientation(metadata.tags[EXIF_ORIENTATION_TAG])
    else:
        orientation = read_orientation(Path(dataset.name), dataset.driver)
    return UPRIGHT if orientation == UPRIGHT or dataset.gcps[0] or dataset.rpcs else orientation


def _read_grid(dataset: Any) -> Grid:
    transform = None if dataset.transform.is_identity or dataset.transform.is_degenerate else dataset.transform[:6]
    has_crs = transform and dataset.crs and (dataset.crs.is_geographic or dataset.crs.is_projected)
    return Grid(dataset.height, dataset.width, transform, dataset.crs.to_wkt() if has_crs else None)


def _read_bands(dataset: Any) -> list[BandMetadata]:
    columns = dataset.dtypes, dataset.nodatavals, dataset.scales, dataset.offsets, dataset.descriptions
    return [
        BandMetadata(
            dtype,
            nodata,
            scale if scale and math.isfinite(scale) else 1.0,  # some writers store 0 or NaN for "not set"
            offset if math.isfinite(offset) else 0.0,
            name,
            None if color.name in ("undefined", "gray") else color.name,
        )
        for dtype, nodata, scale, offset, name, color in zip(*columns, dataset.colorinterp, strict=True)
    ]


def _apply_envi_header(bands: list[BandMetadata], header: Mapping[str, str]) -> list[BandMetadata]:
    if len(bands) > 3:  # GDAL derives color tags from "default bands", which selects any three bands for display
        bands = [replace(band, color=None) for band in bands]
    with suppress(ValueError):
        divisor = float(header.get("reflectance_scale_factor", 1))
        if 1 < divisor < math.inf and Calibration.from_bands(bands).is_identity and "int" in bands[0].dtype:
            return [replace(band, scale=1 / divisor) for band in bands]
    return bands


def get_metadata_identity(metadata: RasterMetadata) -> list[Any]:
    """Return the JSON-serializable metadata that affects decoding, which excludes the tags."""
    palette = None if metadata.palette is None else metadata.palette.tobytes().hex()
    grid = metadata.grid
    grid_identity = [grid.height, grid.width, grid.transform, grid.crs]
    identity = [grid_identity, metadata.band_count, metadata.dtype, metadata.nodata, palette, metadata.has_alpha]
    declarations = _get_declarations(metadata)
    return [*identity, declarations] if declarations else identity


def _get_declarations(metadata: RasterMetadata) -> dict[str, Any]:
    """Return the declarations that differ from their defaults. Omitting the others keeps existing hashes stable."""
    bands = metadata.bands
    encodings = [[band.dtype, repr(band.nodata), band.scale, band.offset] for band in bands]
    default_encoding = [metadata.dtype, repr(metadata.nodata), 1, 0]
    declarations = {
        "encodings": encodings != [default_encoding] * len(bands) and encodings,
        "names": get_declared_names(bands),
        "alpha": len(bands) == 2 and not metadata.has_alpha and bands[1].color == "alpha",
        "joint_nodata": metadata.has_joint_nodata,
        "orientation": metadata.orientation != UPRIGHT and metadata.orientation,
    }
    return {name: value for name, value in declarations.items() if value}
