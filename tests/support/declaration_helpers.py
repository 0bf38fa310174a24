from pathlib import Path

import numpy as np
from PIL import Image
from rasterio.enums import ColorInterp

from rslossbench.data.io.gdal import open_gdal_dataset

from helpers import FULL_LABELS, write_raster


def make_image_source(images, shape=(20, 20), **options):
    """Write a mask of ones, and return the entry of a dataset file that pairs it with `images`."""
    write_raster("m.png", np.ones(shape, np.uint8))
    return {"images": images, "masks": "m.png", "labels": FULL_LABELS, **options}


def write_tagged_raster(path, pixels, attributes=None, **profile):
    """Save [H, W, bands] with rasterio's per-band `attributes`, such as scales. Colors are given by name."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    planes = pixels.transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), planes.shape, strict=True))
    with open_gdal_dataset(Path(path), "w", driver="GTiff", dtype=planes.dtype, **shape, **profile) as file:
        for name, values in (attributes or {}).items():
            setattr(file, name, [ColorInterp[color] for color in values] if name == "colorinterp" else values)
        file.write(planes)


def make_calibration_tags(scale, offset=0, band_count=3):
    return {"scales": [scale] * band_count, "offsets": [offset] * band_count}


def write_oriented_image(path, stored_pixels, orientation, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(stored_pixels).save(path, exif=exif, lossless=True, **options)
