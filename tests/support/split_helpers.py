"""Labels and tile writers for the tests of splits."""

import numpy as np

from helpers import EAST, FULL_LABELS, NORTH, UTM, make_georeference, write_raster

BUILDING_LABELS = {0: "background", 1: "building", 2: "background"}
ROAD_LABELS = {0: "background", 1: "background", 2: "road"}
SCENE_CLASSES = list("abcde")
SCENE_LABELS = dict(enumerate(["ignore", *SCENE_CLASSES]))


def make_noise_image(seed, size=200):
    return np.random.default_rng(seed).integers(256, size=(size, size), dtype=np.uint8)


def write_tiles(name, image, corners, tile_size, **source_keys):
    """Write fully labelled, georeferenced tiles of `image`, and return their entry for a dataset file."""
    for top, left in corners:
        tile = image[top : top + tile_size, left : left + tile_size]
        write_raster(f"{name}/{top}_{left}.tif", tile, **make_georeference(left, top))
        write_raster(f"{name}/{top}_{left}.png", np.ones((tile_size, tile_size), np.uint8))
    return {"name": name, "images": f"{name}/*.tif", "masks": f"{name}/*.png", "labels": FULL_LABELS, **source_keys}


def get_scene_names(data, split):
    """Return the names of the scenes that have labelled pixels in `split`."""
    scenes = data.get_decoded_scenes(split)
    return {decoder.scene.name for decoder, scene in scenes.items() if scene.labelled_count_by_row.any()}


def compute_coverage(data, split, shape):
    """Return how many labelled pixels of `split` have their center in each square meter."""
    counts = np.zeros(shape, int)
    for decoder, scene in data.get_decoded_scenes(split).items():
        east, north = decoder.grid_pair.grid.to_map(np.argwhere(scene.codes[:, :])[:, ::-1] + 0.5, UTM).T
        np.add.at(counts, ((NORTH - north).astype(int), (east - EAST).astype(int)), 1)
    return counts
