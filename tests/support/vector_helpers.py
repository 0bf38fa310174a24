import json
from pathlib import Path

import numpy as np

from helpers import make_georeference, write_raster

TILE_SIZE = 16
TILE_PIXELS = TILE_SIZE**2


def write_tiles(count, pattern="img/t{}.tif"):
    """Write a row of adjacent georeferenced tiles with 1 m pixels."""
    rng = np.random.default_rng(0)
    for index in range(count):
        pixels = rng.integers(1, 255, (TILE_SIZE, TILE_SIZE), np.uint8)
        write_raster(pattern.format(index), pixels, **make_georeference(TILE_SIZE * index))


def write_json(path, document, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)


def make_layered_source(*layers, images="img/*.tif", **keys):
    return {"split": "train", "images": images, "vectors": list(layers), **keys}


def get_pixel_counts(report):
    """Return the nonzero pixel counts of the only source in the JSON of `data inspect`."""
    [source] = report["sources"]
    return {label: count for label, count in source["pixels"].items() if count}
