"""Tests of mosaics, polygons, areas, ensembles and test-time augmentation in `predict`."""

import json
import resource
import shutil
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely
import tifffile
from pyproj import Geod
from rasterio import Affine
from rasterio.features import rasterize

import rslossbench
from rslossbench import UserError
from rslossbench.data.io.gdal import open_gdal_dataset

import toy_plugin
from damage_helpers import limit_file_size
from encoder_helpers import register_small_encoders
from helpers import (
    CLASSES,
    UTM,
    make_georeference,
    make_separable_scene,
    read_raster,
    write_dataset_file,
    write_raster,
    write_separable_source,
)

SCENE = make_separable_scene("", np.random.default_rng(99), (45, 70))
IMAGE = SCENE.images["rgb"] + 1
STORED_RUNS = Path(__file__).parents[2] / "storage" / "format-1"
BUDGET = "--steps 20 --batch-size 4 --lr 0.1"
RUN_OPTIONS = {
    "unpadded": f"--model unpadded --crop 20 {BUDGET}",
    "patch": f"--model patch --crop 3 {BUDGET}",
    "per-class": f"--model unpadded --crop 20 --networks per-class {BUDGET}",
    "frozen-vit": (
        "--model frozen-vit --encoder narrowdinov2 --weights none --set model.width=8 --set model.cached_crops=4 "
        "--crop 32 --batch-size 4 --steps 2"
    ),
    "estimator": "--model nearest-mean",
}


@pytest.fixture(scope="module")
def run_cache():
    return {}


@pytest.fixture
def get_run(run_json, run_cache, tmp_path_factory):
    """Return a function from a key of `RUN_OPTIONS` to a run that was trained on 8-bit imagery at 1 m."""

    def invoke(name, classes=tuple(CLASSES)):
        if (name, classes) not in run_cache:
            with chdir(tmp_path_factory.mktemp("run")):
                dataset_file = write_dataset_file(write_separable_source("a", [0], "train"), classes=list(classes))
                [result] = run_json(RUN_OPTIONS[name], "--dataset", dataset_file)
                run_cache[name, classes] = Path(result["path"]).absolute()
        return run_cache[name, classes]

    return invoke


def write_tiles(image, directory="tiles", stride=(16, 25), overlap=0, size=1.0, **profile):
    for top in range(0, image.shape[0], stride[0]):
        for left in range(0, image.shape[1], stride[1]):
            pixels = image[top : top + stride[0] + overlap, left : left + stride[1] + overlap]
            georeference = make_georeference(left * size, top * size, size)
            write_raster(f"{directory}/{top}_{left}.tif", pixels, **georeference, **profile)


def read_polygons(path):
    metadata, _, geometries, fields = pyogrio.raw.read(path)
    return metadata["crs"], shapely.from_wkb(geometries), dict(zip(metadata["fields"], fields, strict=True))


def predict_probabilities(runs, image=IMAGE, **options):
    write_raster("new.tif", image)
    rslossbench.predict(runs, "new.tif", "map.tif", probabilities="p.tif", overwrite=True, **options)
    return read_raster("p.tif")


@pytest.mark.parametrize(("name", "size", "overlap"), [("unpadded", 1, 0), ("patch", 1, 5), ("unpadded", 0.4, 0)])
def test_predict_with_tiles_equals_prediction_of_merged_image(get_run, name, size, overlap):
    image = IMAGE.copy()
    image[16:32, 25:50] = image[3:9, 20:30] = 0
    write_raster("merged.tif", image, nodata=0, **make_georeference(size=size))
    write_tiles(image, overlap=overlap, size=size, nodata=0)
    if not overlap:
        Path("tiles/16_25.tif").unlink()
    for source, prefix in (("merged.tif", "expected"), ("tiles", "mosaic")):
        rslossbench.predict(get_run(name), source, f"{prefix}.tif", probabilities=f"{prefix}-p.tif")
    for suffix in (".tif", "-p.tif"):
        assert np.array_equal(read_raster(f"mosaic{suffix}"), read_raster(f"expected{suffix}"), equal_nan=True)
    assert np.array_equal(read_raster("mosaic.tif") == 255, image[..., 0] == 0)
    with open_gdal_dataset(Path("mosaic.tif")) as file:
        assert (file.crs, file.transform) == (UTM, make_georeference(size=size)["transform"])


@pytest.mark.parametrize("is_expanded_by_shell", [False, True])
def test_predict_with_earlier_outputs_among_tiles_skips_them(get_run, is_expanded_by_shell):
    write_tiles(IMAGE)
    rslossbench.predict(get_run("patch"), "tiles", "tiles/0.tif", probabilities="tiles/0-p.tif")
    expected = read_raster("tiles/0.tif")
    images = sorted(Path("tiles").iterdir()) if is_expanded_by_shell else "tiles"
    for output_path in ("map.tif", "tiles/0.tif"):
        rslossbench.predict(get_run("patch"), images, output_path)
        assert np.array_equal(read_raster(output_path), expected)


def test_predict_with_tiles_of_different_bit_depths_rescales_each(run_json):
    def to_uint16(image):
        return image.astype(np.uint16) * 8 + 300

    sources = write_separable_source("a", [0], "train"), write_separable_source("b", [1], "train", to_uint16)
    [result] = run_json(RUN_OPTIONS["estimator"], "--dataset", write_dataset_file(*sources))
    write_raster("tiles/0.tif", IMAGE[:, :30], **make_georeference())
    write_raster("tiles/1.tif", to_uint16(IMAGE[:, 30:]), **make_georeference(30))
    rslossbench.predict(result["path"], "tiles", "map.tif")
    assert np.array_equal(read_raster("map.tif"), SCENE.mask)


def test_predict_with_modalities_in_different_tiles_writes_one_map(cli, run_json):
    [result] = run_json("--dataset fields --model nearest-mean")
    [scene] = toy_plugin.fields().get_sources("test")[0].scenes
    write_tiles(scene.images["hsi"], "hsi")
    write_tiles(scene.images["lidar"], "lidar", stride=(30, 40))
    cli("predict", result["path"], "hsi=hsi", "lidar=lidar", "-o", "map.tif")
    assert np.array_equal(read_raster("map.tif"), np.where(np.isnan(scene.images["lidar"]), 255, scene.mask - 1))
    write_raster("hsi/far.tif", scene.images["hsi"], **make_georeference(5000))
    assert (
        "No lidar file covers"
        in cli("predict", result["path"], "hsi=hsi", "lidar=lidar", "-o", "x.tif", status=1).stderr
    )


def test_predict_with_more_tiles_than_open_file_limit_succeeds(get_run):
    run_directory = get_run("estimator")
    write_tiles(IMAGE, stride=(5, 7))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 40, limits[1]))
    try:
        rslossbench.predict(run_directory, "tiles", "map.tif")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(read_raster("map.tif"), SCENE.mask)


def test_predict_with_distant_tiles_writes_sparse_cloud_optimized_geotiff(get_run, monkeypatch):
    run_directory, input_shapes, predict = get_run("estimator"), [], toy_plugin.NearestMean.predict
    monkeypatch.setattr(
        toy_plugin.NearestMean,
        "predict",
        lambda self, imagery: input_shapes.append(imagery.shape) or predict(self, imagery),
    )
    write_raster("tiles/0.tif", IMAGE, **make_georeference(0, 1270))
    write_raster("tiles/1.tif", IMAGE, **make_georeference(1500, 0))
    for _ in range(2):  # the second call replaces the map
        rslossbench.predict(run_directory, "tiles", "map.tif")
    assert input_shapes == [SCENE.mask.shape] * 4
    expected = np.full((1315, 1570), 255)
    expected[1270:, :70] = expected[:45, 1500:] = SCENE.mask
    assert np.array_equal(read_raster("map.tif"), expected)
    with open_gdal_dataset(Path("map.tif")) as file:
        assert (file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], file.overviews(1), file.nodata) == ("COG", [2, 4, 8], 255)
        assert (file.colormap(1)[1], file.tags()["class_2"]) == ((230, 159, 0, 255), "road")
    with tifffile.TiffFile("map.tif") as file:
        offsets = [[offset for offset in page.dataoffsets if offset] for page in file.pages]
        assert set(np.unique(file.pages[3].asarray())) == {0, 1, 2, 255}
        assert len(offsets[0]) == 4
        assert max(page.offset for page in file.pages) < min(offsets[-1]) < min(offsets[0])


def test_predict_with_extent_beyond_raster_limit_writes_only_polygons(get_run):
    write_raster("tiles/0.tif", IMAGE, **make_georeference())
    write_raster("tiles/1.tif", IMAGE, **make_georeference(100_000, 900_000))
    with pytest.raises(UserError, match="The tiles span 900,045 rows by 100,070 columns"):
        rslossbench.predict(get_run("estimator"), "tiles", "map.tif")
    rslossbench.predict(get_run("estimator"), "tiles", "map.gpkg", keep_background=True)
    assert read_polygons("map.gpkg")[2]["area_m2"].sum() == 2 * SCENE.mask.size


def test_predict_with_raster_and_geopackage_writes_matching_polygons_and_areas(cli, get_run):
    write_tiles(IMAGE)
    result = json.loads(
        cli("predict", get_run("estimator"), "tiles", "-o", "map.tif", "-o", "map.gpkg", "--json").stdout
    )
    assert result["paths"] == ["map.tif", "map.gpkg"]
    counts = np.bincount(SCENE.mask.ravel())
    assert result["areas"] == [
        {"class": name, "class_index": index, "pixels": count, "area_m2": count, "share": count / counts.sum()}
        for index, (name, count) in enumerate(zip(CLASSES, counts, strict=True))
    ]
    crs, geometries, fields = read_polygons("map.gpkg")
    assert crs == UTM
    assert set(zip(fields["class"], fields["class_index"], strict=True)) == {("building", 1), ("road", 2)}
    shapes = zip(geometries, fields["class_index"], strict=True)
    assert np.array_equal(rasterize(shapes, SCENE.mask.shape, transform=make_georeference()["transform"]), SCENE.mask)
    assert np.array_equal(fields["area_m2"], shapely.area(geometries))
    cli("predict", get_run("estimator"), "tiles", "-o", "map.gpkg", "--min-area-m2", "32")
    assert sorted(read_polygons("map.gpkg")[2]["area_m2"]) == sorted(fields["area_m2"][fields["area_m2"] >= 32])


def test_predict_prints_area_by_georeference_or_pixel_size(cli, get_run):
    def get_road_row(*options):
        stdout = cli(
            "predict", get_run("estimator"), "new.tif", "-o", "map.tif", "--overwrite", "--no-resample", *options
        ).stdout
        return stdout, next(line.split()[1:] for line in stdout.splitlines() if "road" in line)

    count = int((SCENE.mask == 2).sum())
    write_raster("new.tif", IMAGE)
    assert get_road_row()[1] == [f"{count:,}", f"{count / SCENE.mask.size:.2%}"]
    for size, unit, unit_m2 in ((2, "m²", 1), (30, "ha", 1e4), (1000, "km²", 1e6)):
        stdout, row = get_road_row("--pixel-size-m", size)
        assert (f"area ({unit})" in stdout, row[1]) == (True, f"{count * size**2 / unit_m2:,.2f}")
    write_raster("new.tif", IMAGE, crs="EPSG:4326", transform=Affine(1e-5, 0, 10, 0, -1e-5, 60))
    areas = rslossbench.predict(get_run("estimator"), "new.tif", "degrees.tif", resample=False).areas
    total_m2, _ = Geod(ellps="WGS84").geometry_area_perimeter(shapely.box(10, 60 - 45e-5, 10 + 70e-5, 60))
    assert areas[2]["area_m2"] == pytest.approx(total_m2 * count / SCENE.mask.size, rel=1e-4)


@pytest.mark.parametrize("statement", ["DELETE FROM classes WHERE fid = 1", "ALTER TABLE classes ADD note TEXT"])
def test_predict_with_edited_geopackage_requires_overwrite(cli, get_run, statement):
    write_tiles(IMAGE)
    arguments = ["predict", get_run("estimator"), "tiles", "-o", "map.gpkg"]
    cli(*arguments)
    with closing(sqlite3.connect("map.gpkg", autocommit=True)) as database:
        database.execute(statement)
    assert "map.gpkg was not overwritten: it was modified" in cli(*arguments, status=1).stderr
    cli(*arguments, "--overwrite")
    cli(*arguments)
    assert "another run" in cli("predict", get_run("patch"), "tiles", "-o", "map.gpkg", status=1).stderr


def test_predict_to_geopackage_with_other_layers_keeps_it_and_names_them(cli, get_run):
    write_tiles(IMAGE)
    geometries = shapely.to_wkb([shapely.box(0, 0, 1, 1)])
    for layer in ("parcels", "roads"):
        pyogrio.raw.write("city.gpkg", geometries, [], [], layer=layer, geometry_type="Polygon", crs="EPSG:4326")
    content = Path("city.gpkg").read_bytes()
    result = cli("predict", get_run("estimator"), "tiles", "-o", "city.gpkg", status=1)
    assert "deletes these layers: parcels, roads." in result.stderr
    assert Path("city.gpkg").read_bytes() == content


def test_predict_with_failed_geopackage_write_keeps_earlier_output(get_run):
    write_raster("new.tif", np.tile(IMAGE, (3, 3, 1)), **make_georeference())
    rslossbench.predict(get_run("estimator"), "new.tif", "map.gpkg")
    expected_files = {path: path.read_bytes() for path in Path().glob("*.*")}
    file_size = Path("map.gpkg").stat().st_size
    for max_bytes in (0, file_size // 2, file_size - 30_000, file_size - 1):
        with pytest.raises(UserError, match="Cannot write"), limit_file_size(max_bytes):
            rslossbench.predict(get_run("estimator"), "new.tif", "map.gpkg", progress=False)
        assert {path: path.read_bytes() for path in Path().glob("*.*")} == expected_files


def test_predict_with_several_runs_averages_probabilities_by_class_name(cli, get_run):
    runs = [get_run("unpadded"), get_run("patch", ("road", "background", "building")), get_run("estimator")]
    image = IMAGE.astype(np.float32)
    image[:5, :9] = np.nan
    votes = np.eye(3)[SCENE.mask].transpose(2, 0, 1)
    expected = (predict_probabilities(runs[0], image) + predict_probabilities(runs[1], image)[[1, 2, 0]] + votes) / 3
    cli("predict", *runs, runs[0], "new.tif", "-o", "mean.tif", "--probabilities", "mean-p.tif")
    np.testing.assert_allclose(read_raster("mean-p.tif"), expected, atol=1e-6)
    assert np.array_equal(read_raster("mean.tif"), np.where(np.isnan(image[..., 0]), 255, expected.argmax(axis=0)))


def test_predict_with_method_selects_seeds_by_validation_score(cli, run_json):
    results = run_json("--dataset tiny --model pixel,unpadded --seed 0,1 --loss ce --steps 20")
    paths = {
        model: [run["path"] for run in results if run["config"]["model"] == model] for model in ("pixel", "unpadded")
    }
    for path in paths["pixel"]:  # the test scores must not count
        metrics = json.loads(Path(path, "metrics.json").read_text())
        metrics["test"]["miou"], metrics["val"]["miou"] = 0.0, 1.0
        Path(path, "metrics.json").write_text(json.dumps(metrics))
    write_raster("new.tif", IMAGE)
    for method, model in (("best", "pixel"), ("unpadded ce", "unpadded")):
        result = rslossbench.predict("runs", "new.tif", f"{model}.tif", method=method)
        assert list(map(str, result.runs)) == paths[model]
    assert list(map(str, rslossbench.predict("runs/*unpadded*", "new.tif", "unpadded.tif").runs)) == paths["unpadded"]
    assert "pixel · ce" in cli("predict runs new.tif -o map.tif --method pixl", status=1).stderr
    shutil.copytree(STORED_RUNS / "light-unet", "runs/other")
    assert "different data" in cli("predict runs new.tif -o map.tif --method best", status=1).stderr


@pytest.mark.parametrize("name", ["unpadded", "patch", "per-class", "frozen-vit", "light-unet"])
def test_predict_with_tta_commutes_with_flips_and_rotations(get_run, name):
    register_small_encoders()
    run_directory = get_run(name) if name in RUN_OPTIONS else STORED_RUNS / name
    image = IMAGE[:21, :38]
    expected = predict_probabilities(run_directory, image, tta=True)
    assert abs(predict_probabilities(run_directory, image) - expected).max() > 1e-3
    rotated = predict_probabilities(run_directory, np.rot90(image), tta=True)
    np.testing.assert_allclose(rotated, np.rot90(expected, axes=(1, 2)), atol=1e-4)
    np.testing.assert_allclose(
        predict_probabilities(run_directory, image[::-1], tta=True), expected[:, ::-1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plain.png tiles -o m.tif", "plain.png has no georeference"),
        ("plain.png -o m.gpkg", "plain.png has no georeference"),
        ("tiles -o m!.gpkg", "contains '!'"),
        ("tiles -o m.shp", "For polygons, use .gpkg"),
        ("tiles -o m.tif -o n.tif", "-o names both m.tif and n.tif"),
        ("tiles -o maps -o m.gpkg", "m.gpkg is one file for all 2 images"),
        ("tiles -o m.tif --min-area-m2 5", "applies only to polygons"),
        ("tiles -o m.gpkg --min-area-m2 nan", "--min-area-m2 takes a number"),
        ("tiles -o m.tif --tta", "--tta needs a neural network"),
        ("{} tiles -o m.tif", "Only runs with the same classes"),
    ],
)
def test_predict_rejects_invalid_combinations_before_writing(cli, get_run, arguments, message):
    write_tiles(IMAGE, stride=(45, 35))
    write_raster("plain.png", IMAGE)
    arguments = arguments.format(STORED_RUNS / "svm")
    assert message in cli("predict", get_run("estimator"), *arguments.split(), status=1).stderr
    assert not list(Path().glob("m*"))
