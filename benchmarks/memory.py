"""Measures the peak memory of training and prediction on synthetic imagery. It needs Linux and 16 GB of disk space."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import rasterio
import torch
from torch import nn

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext, measure_peak_memory
from rslossbench.datasets.toytown import toytown_full

TOYTOWN_SCENES = toytown_full().sources[0].scenes
TRAINING_SCENE_SIZE = 10_000
TRAINING_SCENE_COUNTS = (2, 20)
PREDICTION_SCENE_SIZES = (3_000, 10_000)
MOSAIC_SIZES = (4_000, 12_000)
MOSAIC_TILE_SIZE = 500
ROWS_PER_WRITE = 500
DATASET_FILE = """classes = ["background", "building", "road"]
[[source]]
split = "train"
images = "scenes/images/*.tif"
masks = "scenes/masks/*.tif"
labels = { 0 = "background", 1 = "building", 2 = "road" }
"""


def write_scene(directory: Path, index: int, size: int) -> None:
    """Write a tiled toytown image and its mask. Location and content depend on `index`, so no scene is a duplicate."""
    scene = TOYTOWN_SCENES[index % len(TOYTOWN_SCENES)]
    transform = rasterio.Affine(0.3, 0, 300_000 + 4000 * index, 0, -0.3, 5e6)
    profile = {"height": size, "width": size, "dtype": "uint8", "crs": "EPSG:32633", "transform": transform}
    for name, pixels, options in (("images", scene.images["rgb"], {}), ("masks", scene.mask, {"compress": "lzw"})):
        bands = np.atleast_3d(np.asarray(pixels)).transpose(2, 0, 1)
        full_width_bands = bands[:, :, (np.arange(size) + index) % bands.shape[2]]
        (directory / name).mkdir(parents=True, exist_ok=True)
        with rasterio.open(directory / name / f"{index}.tif", "w", count=len(bands), **profile, **options) as file:
            for top in range(0, size, ROWS_PER_WRITE):
                rows = np.arange(top, top + ROWS_PER_WRITE) % bands.shape[1]
                file.write(full_width_bands[:, rows], window=((top, top + ROWS_PER_WRITE), (0, size)))


def write_tiles(directory: Path, size: int) -> None:
    """Write a mosaic of `size` pixels per side that repeats toytown. Each pixel's class is its brightest band."""
    mask = np.asarray(TOYTOWN_SCENES[0].mask)
    directory.mkdir()
    for top, left in product(range(0, size, MOSAIC_TILE_SIZE), repeat=2):
        rows, columns = (np.arange(start, start + MOSAIC_TILE_SIZE) for start in (top, left))
        classes = mask.take(rows, axis=0, mode="wrap").take(columns, axis=1, mode="wrap")
        transform = rasterio.Affine(0.3, 0, 300_000 + 0.3 * left, 0, -0.3, 5e6 - 0.3 * top)
        profile = {"height": len(rows), "width": len(columns), "crs": "EPSG:32633", "transform": transform}
        with rasterio.open(directory / f"{top}_{left}.tif", "w", count=3, dtype="uint8", **profile) as file:
            file.write((np.arange(3)[:, None, None] == classes) * np.uint8(255))


class BrightestBand(nn.Module):
    """A per-pixel network that predicts the index of the brightest band."""

    def __init__(self, bands: int, classes: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the scaled bands as logits."""
        return images * self.gain


def measure_command(title: str, directory: Path, *args: str) -> list[Cell]:
    """Run the CLI with `args` in `directory`, and return a table row with its peak memory and time."""
    start_time = time.perf_counter()
    environment = os.environ | {"RSLOSSBENCH_CACHE": str(directory / "cache")}
    gigabytes = measure_peak_memory(*CLI_COMMAND, *args, environment=environment, directory=directory)
    return [title, gigabytes, round(time.perf_counter() - start_time)]


def iter_mosaic_rows(directory: Path) -> Iterator[list[Cell]]:
    """Measure the raster and the polygons of many tiles, with a model that costs almost nothing."""
    write_scene(directory / "scenes", 0, ROWS_PER_WRITE)
    model = f"{Path(__file__).absolute()}:BrightestBand"
    measure_command("", directory, "run", "--dataset", "data.toml", "--model", model, "--steps", "1")
    run_directory = next((directory / "runs").iterdir())
    for size in MOSAIC_SIZES:
        write_tiles(directory / f"tiles-{size}", size)
        for suffix, name in ((".tif", "GeoTIFF"), (".gpkg", "GeoPackage")):
            args = ["predict", str(run_directory), f"tiles-{size}", "-o", f"{size}{suffix}"]
            yield measure_command(f"Mosaic of {size:,}² pixels to a {name}", directory, *args)


def iter_scene_rows(directory: Path) -> Iterator[list[Cell]]:
    """Measure training on ten times the data, and the prediction of ten times the pixels."""
    train_args = ["run", "--dataset", "data.toml", "--preset", "fast", "--steps", "50", "--weights", "none"]
    for first_index, scene_count in pairwise((0, *TRAINING_SCENE_COUNTS)):
        for index in range(first_index, scene_count):
            write_scene(directory / "scenes", index, TRAINING_SCENE_SIZE)
        shutil.rmtree(directory / "cache", ignore_errors=True)
        gigabytes = 3 * scene_count * TRAINING_SCENE_SIZE**2 / 1e9
        yield measure_command(f"Train on {gigabytes:.1f} GB", directory, *train_args)
    yield measure_command("The same with another seed, from the cache", directory, *train_args, "--seed", "1")
    run_directory = next((directory / "runs").iterdir())
    for size in PREDICTION_SCENE_SIZES:
        write_scene(directory / str(size), 0, size)
        args = ["predict", str(run_directory), f"{size}/images/0.tif", "-o", f"{size}.tif"]
        yield measure_command(f"Predict {size:,}² pixels", directory, *args)


def measure_memory(context: BenchmarkContext) -> list[Table]:
    """Return the peak memory and the time of each job."""
    rows: list[list[Cell]] = []
    for iter_rows in (iter_scene_rows, iter_mosaic_rows):
        with tempfile.TemporaryDirectory(dir=context.directory) as directory:
            Path(directory, "data.toml").write_text(DATASET_FILE)
            rows += iter_rows(Path(directory))
    return [Table(["Job", "Peak resident memory (GB)", "Seconds"], rows)]
