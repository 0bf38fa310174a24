"""Writers of small datasets in their publishers' directory layouts."""

import json
import zlib
from pathlib import Path

import numpy as np
import shapely

from rslossbench.data.loading import LoadedDataset
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.datasets.trento import trento

from helpers import EAST, NORTH, make_box, make_georeference, write_raster, write_vectors
from scene_helpers import generate_scene, write_mat

TILE_SIZE = 16


def write_random_image(path, band_count=3, dtype=np.uint8, **profile):
    """Write a tile without zeros. Each path gets different pixels, so that leakage filtering finds no copies."""
    rng = np.random.default_rng(zlib.crc32(str(path).encode()))
    pixels = rng.integers(1, 256 if dtype == np.uint8 else 2048, size=(TILE_SIZE, TILE_SIZE, band_count))
    write_raster(path, pixels.astype(dtype), **profile)


def make_striped_mask(values):
    """Return a tile in which the first value has 1 row, the second 2 rows, and so on. The last has all other rows."""
    row_counts = list(range(1, len(values)))
    rows = np.repeat(np.array(values, np.uint8), [*row_counts, TILE_SIZE - sum(row_counts)], axis=0)
    return rows[:, None].repeat(TILE_SIZE, axis=1)


def summarize_dataset(cli, *args):
    """Return the last source's mean row count by label, and (image count, splits) by source, from `data inspect`."""
    sources = json.loads(cli("data inspect --json", *args).stdout)["sources"]
    pixel_counts, image_count = sources[-1]["pixels"], sources[-1]["images"]
    row_counts = {label: count / TILE_SIZE / image_count for label, count in pixel_counts.items() if count}
    return row_counts, {source["name"]: (source["images"], list(source["splits"])) for source in sources}


def write_inria(root):
    directory = f"{root}/AerialImageDataset/train"
    for index, name in enumerate(["austin1", "tyrol-w5", *(f"austin{tile}" for tile in range(6, 11))]):
        write_random_image(f"{directory}/images/{name}.tif", **make_georeference(9000 + 100 * index, size=0.3))
        write_raster(f"{directory}/gt/{name}.tif", make_striped_mask([255, 0]))


def write_spacenet_area(directory, image_prefix, label_prefix, chip_prefix="img", chip_count=5):
    """Write chips with one road if "road" is in `label_prefix`, and otherwise with one building."""
    Path(directory, label_prefix).parent.mkdir(parents=True, exist_ok=True)
    for index in range(1, chip_count + 1):
        left, suffix = 100 * index, f"_{chip_prefix}{index}"
        write_random_image(f"{directory}/{image_prefix}{suffix}.tif", dtype=np.uint16, **make_georeference(left))
        road = shapely.LineString([(EAST + left - 9, NORTH - 8), (EAST + left + 30, NORTH - 8)])
        geometry = road if "road" in label_prefix else make_box(left, 0, left + TILE_SIZE, 3)
        write_vectors(f"{directory}/{label_prefix}{suffix}.geojson", [geometry])


def write_spacenet_roads(root):
    prefix = "SN3_roads_train_AOI_2_Vegas"
    directory = f"{root}/SN3_roads/train/AOI_2_Vegas"
    write_spacenet_area(directory, f"PS-RGB/{prefix}_PS-RGB", f"geojson_roads/{prefix}_geojson_roads")


def write_landcoverai(root):
    for split in ("train", "val", "test"):
        write_random_image(f"{root}/output/M-33_{split}.jpg")
        write_raster(f"{root}/output/M-33_{split}_m.png", make_striped_mask([1, 4, 2, 0]))
        Path(root, f"{split}.txt").write_text(f"M-33_{split}\n")


_DUKE_TABLES = {
    "building": """Image_Name,Polygon_ID,Number_Vertices,,,,,,,,,,,,,,,,,,,,
{0},1,10,0.5,0.5,10.5,0.5,10.5,20.5,0.5,20.5,NaN,NaN,2.5,2.5,2.5,4.5,4.5,4.5,4.5,2.5,NaN,NaN
{0},2,9,50.5,0.5,55.5,0.5,55.5,2.5,50.5,2.5,50.5,,,,,,,,,,,
{0},3,3,7,7,8,8,NaN,NaN,,,,,,,,,,,,,,
""",
    "road": "Image_Name,Polyline_ID,Number_Vertices,,,,,,\n{0},1,3,-50,40,150,40,NaN,NaN\n",
}


def write_duke(directory, city="Arlington", edit_table=lambda text: text, table_name_format="{}_{}Coord.csv"):
    for tile in (1, 2, 3):
        stem = f"{city}_{tile:02d}"
        image = np.random.default_rng(tile).integers(256, size=(60, 70, 4), dtype=np.uint8)
        write_raster(f"{directory}/{stem}.tif", image)
        for label, text in _DUKE_TABLES.items():
            Path(directory, table_name_format.format(stem, label)).write_bytes(edit_table(text.format(stem)).encode())


def write_houston_tables(directory):
    """Write the files of houston2013-pixels, and return the scene that they are sampled from."""
    scene = generate_scene(bands=20, shape=(24, 32))
    is_labelled = scene["train"] > 0
    write_mat(f"{directory}/HSI_TrSet.mat", "HSI_TrSet", scene["hsi"][is_labelled].astype(float))
    write_mat(f"{directory}/LiDAR_TrSet.mat", "LiDAR_TrSet", scene["lidar"][is_labelled, None] * [1, 2])
    write_mat(f"{directory}/mask_TRLabel.mat", "TRLabel", scene["train"])
    return scene


def assert_trento_matches_generated_scene(root):
    scene = generate_scene()
    data = LoadedDataset(DatasetSplitter(trento(root)).split_dataset(), ["hsi", "lidar"])
    [train], [test] = (data.get_labelled_sources(split) for split in ("train", "test"))
    assert np.array_equal(train.scenes[0].imagery[:, :], np.dstack([scene["hsi"], scene["lidar"]]))
    for source, expected in ((train, scene["train"]), (test, scene["all"] - scene["train"])):
        assert np.array_equal((source.label_table.plain[source.scenes[0].codes[:]] + 1).clip(0), expected)
