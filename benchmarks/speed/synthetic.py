"""Synthetic GeoTIFFs and datasets of any size, for timing only."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import Image

CHIP_SUFFIXES = {"GeoTIFF": ("tif", "tif"), "TIFF": ("tif", "tif"), "PNG": ("png", "png"), "JPEG": ("jpg", "png")}
"""The suffixes of the images and of the masks, by format."""
_BLOCK_SIZE = 16


def write_raster(path: Path, bands: NDArray[Any], index: int = 0) -> None:
    """Write [bands, H, W] as a tiled GeoTIFF. Rasters of equal size with different `index` do not overlap."""
    band_count, height, width = bands.shape
    row, column = divmod(index, 100)
    transform = rasterio.Affine(1, 0, 300_000 + 2 * width * column, 0, -1, 3e6 + 2 * height * row)
    profile = {"width": width, "height": height, "count": band_count, "dtype": bands.dtype, "tiled": True}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", crs="EPSG:32640", transform=transform, **profile) as file:
        file.write(bands)


def generate_scene(
    size: int, band_count: int, num_classes: int, seed: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a [band_count, size, size] image of noisy class colors, and its [1, size, size] mask of square blocks."""
    rng = np.random.default_rng(seed)
    block_classes = rng.integers(num_classes, size=(size // _BLOCK_SIZE,) * 2, dtype=np.uint8)
    mask = block_classes.repeat(_BLOCK_SIZE, 0).repeat(_BLOCK_SIZE, 1)
    colors = np.random.default_rng(0).integers(1, 190, size=(band_count, num_classes), dtype=np.uint8)
    return colors[:, mask] + rng.integers(64, size=(band_count, size, size), dtype=np.uint8), mask[None]


def ensure_dataset(directory: Path, image_count: int, size: int, band_count: int = 3, num_classes: int = 3) -> Path:
    """Write a dataset under `directory` unless it exists, and return the path of its dataset file."""
    path = directory / f"{image_count}x{size}-{band_count}-{num_classes}" / "dataset.toml"
    if path.exists():
        return path
    for index in range(image_count):
        image, mask = generate_scene(size, band_count, num_classes, seed=index)
        write_raster(path.with_name("images") / f"{index}.tif", image, index)
        write_raster(path.with_name("masks") / f"{index}.tif", mask, index)
    _write_dataset_file(path, num_classes)
    return path


def ensure_chip_dataset(directory: Path, chip_count: int, size: int, stride: int, chip_format: str) -> Path:
    """Write chips of one scene in one of `CHIP_SUFFIXES` unless they exist, and return their dataset file."""
    path = directory / f"chips-{chip_count}x{size}-{stride}-{chip_format}" / "dataset.toml"
    if path.exists():
        return path
    column_count = math.ceil(math.sqrt(chip_count))
    image, mask = generate_scene(column_count * stride + size, 3, 3, seed=0)
    for index in range(chip_count):
        top, left = (stride * position for position in divmod(index, column_count))
        transform = rasterio.Affine(1, 0, 300_000 + left, 0, -1, 3e6 - top)
        for name, bands, suffix in zip(("images", "masks"), (image, mask), CHIP_SUFFIXES[chip_format], strict=True):
            chip_path, chip = path.with_name(name) / f"{index}.{suffix}", bands[:, top : top + size, left : left + size]
            chip_path.parent.mkdir(parents=True, exist_ok=True)
            if chip_format == "GeoTIFF":
                with rasterio.open(
                    chip_path, "w", "GTiff", size, size, len(chip), "EPSG:32640", transform, chip.dtype
                ) as file:
                    file.write(chip)
            else:
                Image.fromarray(chip.transpose(1, 2, 0).squeeze()).save(chip_path)
    _write_dataset_file(path, 3, *CHIP_SUFFIXES[chip_format])
    return path


def _write_dataset_file(path: Path, num_classes: int, image_suffix: str = "tif", mask_suffix: str = "tif") -> None:
    class_names = ["background", *(f"class-{index}" for index in range(1, num_classes))]
    labels = ", ".join(f"{index} = {name!r}" for index, name in enumerate(class_names))
    path.write_text(
        f"classes = {class_names}\n[[source]]\nname = 'all'\n"
        f"images = 'images/*.{image_suffix}'\nmasks = 'masks/*.{mask_suffix}'\nlabels = {{ {labels} }}\n"
    )
