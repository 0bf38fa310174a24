import math
from pathlib import Path

import numpy as np
import pytest
import shapely

from rslossbench import UserError
from rslossbench.data.io.discovery import find_files
from rslossbench.data.io.tiles import TileFile, georeference_tiles
from rslossbench.data.resolve import open_dataset

from format_helpers import read_pixels
from helpers import FULL_LABELS, load_single_scene, write_dataset_file, write_raster, write_vectors

ZOOM, X, Y = 17, 70_406, 42_987  # Berlin
TILE = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)


def get_longitude_latitude(x, y):
    """Convert tile coordinates by the formula of the OpenStreetMap wiki."""
    return x / 2**ZOOM * 360 - 180, math.degrees(math.atan(math.sinh(math.pi * (1 - 2 * y / 2**ZOOM))))


def open_scenes(images, **options):
    path = write_dataset_file({"images": images, "masks": "masks", "labels": FULL_LABELS, **options})
    return open_dataset(path, {}, None).sources[0].scenes


@pytest.mark.parametrize(
    ("filename", "scale", "options"),
    [(f"{Y}.png", 1, {}), (f"{Y}@2x.jpg", 2, {}), (f"{2**ZOOM - 1 - Y}.png", 1, {"tile_scheme": "tms"})],
)
def test_tile_is_labelled_by_vectors_in_longitude_and_latitude(filename, scale, options):
    write_raster(f"tiles/{ZOOM}/{X}/{filename}", np.tile(TILE, (scale, scale, 1)))
    roof = shapely.box(*get_longitude_latitude(X + 0.5, Y + 0.25), *get_longitude_latitude(X + 1, Y))
    write_vectors("roofs.geojson", [roof], crs="EPSG:4326")
    vectors = [{"path": "roofs.geojson", "label": "building"}]
    _, labels = load_single_scene({"images": "tiles", "vectors": vectors, **options})
    assert (labels[: 64 * scale, 128 * scale :] == 1).all()
    assert (labels == 1).sum() == 64 * 128 * scale**2


def test_tiles_pair_with_mask_tree_and_have_ground_pixel_size():
    for value, name in enumerate([f"{ZOOM}/{X}/{Y}", f"{ZOOM}/{X + 1}/{Y}"]):
        write_raster(f"tiles/{name}@2x.png", np.zeros((512, 512), np.uint8))
        write_raster(f"masks/{name}.png", np.full((256, 256), value, np.uint8))
    scenes = open_scenes(f"tiles/{ZOOM}/*/*.png")
    assert [(scene.name, read_pixels(scene.mask_raster).max()) for scene in scenes] == [
        (f"{ZOOM}/{X}/{Y}", 0),
        (f"{ZOOM}/{X + 1}/{Y}", 1),
    ]
    expected_size = 40_075_017 / 2**ZOOM / 512 * math.cos(math.radians(get_longitude_latitude(X, Y)[1]))
    assert scenes[0].first_image.metadata.grid.pixel_size_m == pytest.approx((expected_size,) * 2, rel=0.005)


@pytest.mark.parametrize("name", ["2021/05/17", "1/2/3", "3/1/2", "21/5/17", "12/1000/100", "17/070406/42987"])
def test_numeric_path_that_is_implausible_as_tile_is_not_georeferenced(name):
    write_raster(f"{name}.png", TILE[..., 0])
    [file] = georeference_tiles(find_files("*/*/*.png", Path()))
    assert not isinstance(file, TileFile)


def test_tms_tiles_are_rejected_by_their_seams_unless_declared():
    gradient = np.arange(512).repeat(256).reshape(512, 256) // 2
    for offset, half in enumerate(np.split(gradient.astype(np.uint8), 2)):
        write_raster(f"xyz/{ZOOM}/{X}/{Y + offset}.png", half + 1 - offset * 2)
        write_raster(f"tms/{ZOOM}/{X}/{2**ZOOM - 1 - Y - offset}.png", half + 1 - offset * 2)

    def get_grids(directory):
        return {file.raster.metadata.grid for file in georeference_tiles(find_files(f"{directory}/**/*.png", Path()))}

    with pytest.raises(UserError, match='tile_scheme = "tms"'):
        get_grids("tms")
    Path("tms/tilemapresource.xml").write_text('<TileMap><TileSets profile="mercator"/></TileMap>')
    assert get_grids("tms") == get_grids("xyz")
