"""Measures the cost of verifying the scene cache, on a synthetic scene."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import BenchmarkContext
from rslossbench.data.cache import ArrayCache, ArrayChunks
from rslossbench.data.scenes import Array

SCENE_SIZE = 8000
CHUNK_ROWS = 256
CROP_SIZE = 128
CROP_COUNT = 2000


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def write_scene(path: Path) -> None:
    """Write a 3-band uint8 GeoTIFF of noise, with deflate compression."""
    profile = {"height": SCENE_SIZE, "width": SCENE_SIZE, "count": 3, "dtype": "uint8", "compress": "deflate"}
    with rasterio.open(path, "w", transform=rasterio.Affine.scale(2), tiled=True, **profile) as file:
        file.write(np.random.default_rng(0).integers(64, size=(3, SCENE_SIZE, SCENE_SIZE), dtype=np.uint8))


def open_scene(path: Path) -> Array:
    """Return the scene from the cache, as a new command would."""

    def iter_chunks() -> ArrayChunks:
        with rasterio.open(path) as file:
            for top in range(0, SCENE_SIZE, CHUNK_ROWS):
                yield {"values": np.moveaxis(file.read(window=((top, top + CHUNK_ROWS), (0, SCENE_SIZE))), 0, -1)}

    return ArrayCache().get_or_create("scene", SCENE_SIZE, iter_chunks, on_disk=True)["values"]


def read_crops(array: Array) -> None:
    """Read `CROP_COUNT` random crops."""
    for top, left in np.random.default_rng(0).integers(SCENE_SIZE - CROP_SIZE, size=(CROP_COUNT, 2)):
        array[top : top + CROP_SIZE, left : left + CROP_SIZE]


def measure_scene_cache(context: BenchmarkContext) -> list[Table]:
    """Return the CPU seconds of each operation."""
    with tempfile.TemporaryDirectory(dir=context.directory) as directory:
        os.environ["RSLOSSBENCH_CACHE"] = directory
        write_scene(path := Path(directory, "scene.tif"))
        decoding_seconds = measure_cpu_seconds(lambda: open_scene(path))
        rows: list[list[Cell]] = [["Decode the scene and write it with checksums", decoding_seconds]]
        array = open_scene(path)
        for title in (
            f"Read {CROP_COUNT:,} crops of {CROP_SIZE}², which verifies nearly all blocks",
            "Read them again",
        ):
            rows.append([title, measure_cpu_seconds(lambda: read_crops(array))])
    return [Table(["Operation", "CPU seconds"], rows)]
