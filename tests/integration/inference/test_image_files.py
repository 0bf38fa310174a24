import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from pyproj import CRS

from rslossbench.data.io.gdal import open_gdal_dataset

from format_helpers import write_safe_product
from helpers import (
    FULL_LABELS,
    UTM,
    make_georeference,
    make_separable_scene,
    read_raster,
    write_dataset_file,
    write_raster,
    write_separable_source,
)

SCENES = [make_separable_scene("", np.random.default_rng(seed)) for seed in range(3)]
IMAGE, MASK = SCENES[2].images["rgb"], SCENES[2].mask
BANDS = ("B04", "B8A", "B02")


@pytest.fixture
def train_run(run_json):
    def invoke(source):
        dataset_file = write_dataset_file({"labels": FULL_LABELS, "split": "train", **source})
        return run_json("--model nearest-mean --dataset", dataset_file)[0]["path"]

    return invoke


def write_band_files(directory, image, scene_index=0):
    for index, name in enumerate(BANDS):
        write_raster(
            f"{directory}/{name}.tif",
            image[..., index] + np.uint16(1),
            **make_georeference(1000 * scene_index, size=10),
        )


def test_predict_selects_band_files_by_name_in_run_order(cli, train_run):
    for index, scene in enumerate(SCENES):
        directory = f"train/s{index}" if index < 2 else "new"
        write_band_files(directory, scene.images["rgb"], index)
        write_raster(f"{directory}/mask.png", scene.mask)
    run_directory = train_run({"images": [f"train/*/{name}.tif" for name in BANDS], "masks": "train/*/mask.png"})
    write_raster("new/B03.tif", MASK, **make_georeference(2000, size=10))
    layers = {f"{name}_10m": IMAGE[..., index] + np.uint16(1001) for index, name in enumerate(BANDS)}
    write_safe_product("S2B.SAFE", layers, offset=-1000)
    arguments = [["new"], ["new/*.tif"], sorted(Path("new").glob("B*")), ["new/B02.tif,new/B04.tif,new/B8A.tif"]]
    for index, images in enumerate([*arguments, ["S2B.SAFE"]]):
        cli("predict", run_directory, *images, "-o", f"{index}.tif")
        assert np.array_equal(read_raster(f"{index}.tif"), MASK)
    cli("predict", run_directory, "train/*/*.tif", "-o", "maps")
    assert np.array_equal(read_raster("maps/s1.tif"), SCENES[1].mask)
    source = {"images": "train/*/B*.tif", "masks": "train/*/mask.png", "labels": FULL_LABELS, "split": "test"}
    assert (
        json.loads(cli("evaluate --json --predictions maps --dataset", write_dataset_file(source)).stdout)["miou"] == 1
    )
    Path("new/B8A.tif").unlink()
    assert "the run needs B04, B8A, B02" in cli("predict", run_directory, "new", "-o", "a.tif", status=1).stderr


def test_predict_without_band_names_requires_list_and_reads_hdf5_and_world_file(cli, train_run):
    run_directory = train_run(write_separable_source("a", [0, 1]))
    for index, name in enumerate(BANDS):
        write_raster(f"new/{name}.tif", IMAGE[..., index])
        write_raster(f"colors/{('red', 'green', 'blue')[index]}.tif", IMAGE[..., index])
    assert "separated by commas" in cli("predict", run_directory, "new", "-o", "a.tif", status=1).stderr
    with h5py.File("a.h5", "w") as file:
        file.update(img=IMAGE.transpose(2, 0, 1), mask=MASK)
    write_raster("a.png", IMAGE)
    Path("a.pgw").write_text("1\n0\n0\n-1\n500000.5\n4999999.5\n")
    Path("a.prj").write_text(CRS(UTM).to_wkt("WKT1_ESRI"))
    for images in (",".join(f"new/{name}.tif" for name in BANDS), "colors", "a.h5:img", "a.png"):
        cli("predict --overwrite -o map.tif", run_directory, images)
        assert np.array_equal(read_raster("map.tif"), MASK)
    with open_gdal_dataset(Path("map.tif")) as file:
        assert {"crs": file.crs, "transform": file.transform} == make_georeference()


def test_predict_writes_georeferenced_map_for_each_tile(cli, train_run):
    names = ["17/70406/88084", "17/70407/88084", "16/35203/44042"]
    for seed, name in enumerate(names):
        scene = make_separable_scene("", np.random.default_rng(seed), (64, 64))
        write_raster(f"tiles/{name}.png", scene.images["rgb"])
        write_raster(f"masks/{name}.png", scene.mask)
    run_directory = train_run({"images": "tiles", "masks": "masks", "tile_scheme": "tms"})
    paths = [f"tiles/{name}.png" for name in names]
    assert "--tile-scheme tms" in cli("predict -o maps", run_directory, *paths, status=1).stderr
    cli("predict -o maps --tile-scheme tms", run_directory, *paths)
    for name in names:
        assert np.array_equal(read_raster(f"maps/{name}.tif"), read_raster(f"masks/{name}.png"))
    with open_gdal_dataset(Path(f"maps/{names[0]}.tif")) as file:
        assert file.crs == "EPSG:3857"
        assert file.lnglat() == pytest.approx((13.377, 52.517), abs=0.002)
