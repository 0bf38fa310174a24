import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from rasterio import Affine

import rslossbench
from rslossbench.data.io.gdal import open_gdal_dataset

import toy_plugin
from helpers import (
    FAST_RUN_OPTIONS,
    make_georeference,
    make_separable_scene,
    read_raster,
    write_dataset_file,
    write_raster,
    write_separable_source,
)

SCENE = make_separable_scene("", np.random.default_rng(99), (300, 101))
IMAGE = SCENE.images["rgb"]
ESTIMATOR_OPTIONS = "--model nearest-mean"


@pytest.fixture(scope="module")
def run_cache():
    """The directory of each run on the default source, by options."""
    return {}


@pytest.fixture
def train_run(run_json, run_cache, tmp_path_factory):
    """Return a function that writes a dataset file and a run on it, and returns the run's directory."""

    def invoke(*sources, options=FAST_RUN_OPTIONS, **keys):
        dataset_file = write_dataset_file(*(sources or [write_separable_source("a", [0, 1], "train")]), **keys)
        if sources or keys:
            return run_json(options, "--dataset", dataset_file)[0]["path"]
        if options not in run_cache:
            [result] = run_json(options, "--dataset", dataset_file, "--out", tmp_path_factory.mktemp("runs"))
            run_cache[options] = result["path"]
        return shutil.copytree(run_cache[options], "runs/copy")

    return invoke


@pytest.mark.parametrize("options", [FAST_RUN_OPTIONS, ESTIMATOR_OPTIONS])
def test_predict_in_chunks_writes_georeferenced_map_with_nodata(cli, train_run, options, monkeypatch):
    run_directory = train_run(options=options)
    Path("d.toml").unlink()
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 5000)
    monkeypatch.setattr("rslossbench.inference.streaming.VALUES_PER_CHUNK", 2000)
    image = IMAGE.astype(np.float32)
    image[40:110, :70] = image[0, 0, 1] = np.nan
    georeference = {"crs": "EPSG:2263", "transform": Affine(3, 0.4, 987_000, 0.4, -3, 200_000)}
    write_raster("new.tif", image, **georeference)
    cli("predict", run_directory, "new.tif", "-o", "map.tif")
    assert np.array_equal(read_raster("map.tif"), np.where(np.isnan(image).any(axis=2), 255, SCENE.mask))
    with open_gdal_dataset(Path("map.tif")) as file:
        assert (file.crs, file.transform, file.nodata) == (georeference["crs"], georeference["transform"], 255)
        assert (file.profile["tiled"], file.profile["compress"]) == (True, "deflate")
        assert (file.colormap(1)[1], file.tags()["class_1"]) == ((230, 159, 0, 255), "building")


@pytest.mark.parametrize("options", [FAST_RUN_OPTIONS, f"{FAST_RUN_OPTIONS} --networks per-class", ESTIMATOR_OPTIONS])
def test_predict_with_batched_images_writes_correct_map_for_each(cli, train_run, options):
    expected = {}
    for index in range(40):
        scene = make_separable_scene("", np.random.default_rng(index), (20, 24 if index == 36 else 30))
        image = scene.images["rgb"].astype(np.float32)
        image[: 10 * (index % 3)] = np.nan  # 0, 10 or all 20 rows
        write_raster(f"tiles/{index:02}.tif", image, **make_georeference())
        expected[f"maps/{index:02}.tif"] = np.where(np.isnan(image[..., 0]), 255, scene.mask)
    cli("predict", train_run(options=options), "tiles/*.tif", "-o", "maps")
    for path, classes in expected.items():
        assert np.array_equal(read_raster(path), classes), path


def test_predict_with_probabilities_writes_distribution_that_matches_map(cli, train_run):
    image = IMAGE.copy()
    image[:50] = 0
    write_raster("new.tif", image, nodata=0, **make_georeference())
    cli("predict", train_run(), "new.tif", "-o", "map.tif", "--probabilities", "p.tif")
    probabilities = read_raster("p.tif")
    assert np.isnan(probabilities[:, :50]).all()
    assert np.allclose(probabilities[:, 50:].sum(axis=0), 1, atol=1e-5)
    assert np.array_equal(probabilities.argmax(axis=0)[50:], read_raster("map.tif")[50:])


@pytest.mark.parametrize("shape", [(1, 1), (37, 101), (5, 300)])
def test_predict_without_georeference_accepts_any_shape(train_run, shape):
    scene = make_separable_scene("", np.random.default_rng(1), shape)
    write_raster("new.png", scene.images["rgb"])
    assert rslossbench.predict(train_run(), Path("new.png"), "map.tif") == [Path("map.tif")]
    assert np.array_equal(read_raster("map.tif"), scene.mask.squeeze())


def test_predict_with_run_resolution_resamples_and_writes_on_input_grid(cli, train_run):
    run_directory = train_run(resolution_m=1)
    upsampled_image = IMAGE[:, :30].repeat(3, axis=0).repeat(3, axis=1)  # 300 resampled rows exceed a 256-row chunk
    upsampled_image[7, 7] = 0
    write_raster("new.tif", upsampled_image, nodata=0, **make_georeference(size=1 / 3))
    cli("predict", run_directory, "new.tif", "-o", "map.tif", "--probabilities", "p.tif")
    expected = SCENE.mask[:, :30].repeat(3, axis=0).repeat(3, axis=1)
    expected[7, 7] = 255
    assert np.array_equal(read_raster("map.tif"), expected)
    assert read_raster("p.tif").shape == (3, *expected.shape)
    write_raster("new.png", upsampled_image)
    assert "--pixel-size-m" in cli("predict", run_directory, "new.png", "-o", "map.tif", status=1).stderr


def test_predict_selects_bands_as_dataset_did_unless_overridden(cli, train_run):
    def reorder_bands(image):
        return image[..., [2, 1, 0, 0]]

    run_directory = train_run({**write_separable_source("a", [0, 1], "train", reorder_bands), "bands": [3, 2, 1]})
    for image, options in ((reorder_bands(IMAGE), []), (IMAGE[..., [1, 1, 0, 2, 2]], ["--bands", "3,2,4"])):
        write_raster("new.tif", image)
        cli("predict", run_directory, "new.tif", "-o", "map.tif", *options)
        assert np.array_equal(read_raster("map.tif"), SCENE.mask)
    stderr = cli("predict", run_directory, "new.tif", "-o", "map.tif", status=1).stderr
    assert "has 5 bands, but the run needs 3" in stderr


def test_predict_with_sources_that_select_different_bands_fails(cli, train_run):
    run_directory = train_run(
        write_separable_source("a", [0], "train"), {**write_separable_source("b", [1], "train"), "bands": [3, 2, 1]}
    )
    assert "differ in the bands" in cli("predict", run_directory, "a/img/0.tif", "-o", "map.tif", status=1).stderr


@pytest.mark.parametrize(
    ("convert", "keys"),
    [
        (lambda image: image * 8, {"scale": 0.125}),
        (lambda image: image * 200, {}),
        (lambda image: image, {"nodata": 0}),
    ],
)
def test_predict_with_sources_read_differently_requires_and_follows_like(cli, train_run, convert, keys):
    first_source = write_separable_source("a", [0], "train", lambda image: image.astype(np.uint16))
    second_source = write_separable_source("b", [1], "train", lambda image: convert(image.astype(np.uint16)))
    run_directory = train_run(first_source, {**second_source, **keys}, options=ESTIMATOR_OPTIONS)
    assert "--like" in cli("predict", run_directory, "b/img/1.tif", "-o", "map.tif", status=1).stderr
    for source_name, seed in (("a", 0), ("b", 1)):
        cli("predict", run_directory, f"{source_name}/img/{seed}.tif", "-o", f"{seed}.tif", "--like", source_name)
        assert np.array_equal(read_raster(f"{seed}.tif"), read_raster(f"{source_name}/gt/{seed}.png"))


def test_predict_with_alpha_writes_nodata_for_transparent_pixels(cli, train_run):
    write_raster("new.tif", np.dstack([IMAGE, np.tri(300, 101, dtype=np.uint8) * 255]))
    cli("predict", train_run(), "new.tif", "-o", "map.tif", "--alpha")
    assert np.array_equal(read_raster("map.tif"), np.where(np.tri(300, 101), SCENE.mask, 255))


def test_evaluate_with_other_class_order_follows_tags_of_predicted_map(cli, train_run):
    test_source = write_separable_source("b", [2], "test")
    cli("predict", train_run(), "b/img", "-o", "maps")
    dataset_file = write_dataset_file(test_source, classes=["road", "background", "building"])
    assert rslossbench.evaluate(dataset_file, "maps")["miou"] == 1


def test_predict_selects_value_range_by_bit_depth(cli, train_run):
    def to_uint16(image):
        return image.astype(np.uint16) * 8 + 300

    run_directory = train_run(
        write_separable_source("a", [0], "train"),
        write_separable_source("b", [1], "train", to_uint16),
        options=ESTIMATOR_OPTIONS,
    )
    for image, options in ((IMAGE, []), (to_uint16(IMAGE), []), (IMAGE / 255, ["--scale", 255])):
        write_raster("new.tif", image)
        cli("predict", run_directory, "new.tif", "-o", "map.tif", *options)
        assert np.array_equal(read_raster("map.tif"), SCENE.mask)
    assert "--scale" in cli("predict", run_directory, "new.tif", "-o", "map.tif", status=1).stderr


def test_predict_with_two_modalities_requires_prefixed_file_for_each(cli, run_json):
    [result] = run_json("--dataset fields")
    [scene] = toy_plugin.fields().get_sources("test")[0].scenes
    np.save("hsi.npy", scene.images["hsi"].transpose(2, 0, 1))
    write_raster("lidar.tif", scene.images["lidar"])
    cli("predict", result["path"], "lidar=lidar.tif", "hsi=hsi.npy", "-o", "map.tif")
    assert np.array_equal(read_raster("map.tif"), np.where(np.isnan(scene.images["lidar"]), 255, scene.mask - 1))
    assert "hsi=FILE lidar=FILE" in cli("predict", result["path"], "hsi.npy", "-o", "x.tif", status=1).stderr
    assert "also needs lidar=FILE" in cli("predict", result["path"], "hsi=hsi.npy", "-o", "x.tif", status=1).stderr


@pytest.mark.parametrize("image_count", [1, 10])
def test_predict_then_evaluate_reproduces_confusion_of_run(cli, run_json, image_count):
    dataset_file = write_dataset_file(
        write_separable_source("a", range(image_count), convert=lambda image: image[..., :1], shape=(100, 120))
    )
    options = FAST_RUN_OPTIONS.replace("--model pixel", "--model unpadded")
    [result] = run_json(f"{options} --precision float32 --dataset", dataset_file)
    cli("predict", result["path"], "a/img", "-o", "maps")
    metrics = json.loads(cli("evaluate --json --predictions maps --dataset", dataset_file).stdout)
    assert 0 < metrics["miou"] < 1
    assert metrics["confusion"] == result["metrics"]["confusion"]


def test_predict_on_error_leaves_existing_files_unchanged(cli, train_run):
    run_directory = train_run()
    for target, message in (("a/img/0.tif", "one of the images"), ("a/img/1.tif", "not written by this command")):
        original_bytes = Path(target).read_bytes()
        assert message in cli("predict", run_directory, "a/img/0.tif", "-o", target, status=1).stderr
        assert Path(target).read_bytes() == original_bytes
    cli("predict", run_directory, "a/img/0.tif", "-o", "out/map.tif")
    original_bytes = Path("out/map.tif").read_bytes()
    write_raster("truncated.tif", IMAGE)
    Path("truncated.tif").write_bytes(Path("truncated.tif").read_bytes()[:-5000])
    stderr = cli("predict", run_directory, "truncated.tif", "-o", "out/map.tif", status=1).stderr
    assert "Cannot read truncated.tif" in stderr
    assert [file.read_bytes() for file in Path("out").iterdir()] == [original_bytes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs a/img/0.tif -o m.tif", "Name one of the 1 runs"),
        ("runs a/img/0.tif -o m.tif", "Or pass --method best"),
        ("{} missing.tif -o m.tif", "No image matches missing.tif"),
        ("{} a/gt -o m.tif", "must be a directory"),
        ("{} a/img/0.tif -o m.png", "must end in .tif"),
        ("{} a/img/0.tif -o m.tif --probabilities m.tif", "would both be"),
        ("{} a/img/0.tif -o d.toml/m.tif", "Cannot write"),
        ("{} a/img/0.tif -o m.tif --scale x", "--scale takes a number"),
    ],
)
def test_predict_rejects_invalid_arguments(cli, train_run, arguments, message):
    assert message in cli(f"predict {arguments.format(train_run())}", status=1).stderr


@pytest.mark.parametrize("filename", ["config.json", "weights.safetensors"])
def test_predict_with_damaged_run_names_file(cli, train_run, filename):
    run_directory = train_run()
    Path(run_directory, filename).write_text('{"format": 1}')
    assert f"{filename} is damaged" in cli("predict", run_directory, "a/img/0.tif", "-o", "m.tif", status=1).stderr


def test_predict_with_uninstalled_dataset_and_loss_succeeds(cli, run_json):
    [result] = run_json("--dataset tiny --loss spy")
    config_path = Path(result["path"], "config.json")
    config = json.loads(config_path.read_text().replace('"tiny"', '"uninstalled"').replace('"spy"', '"uninstalled"'))
    del config["checksums"]
    config_path.write_text(json.dumps(config))
    write_raster("new.png", IMAGE)
    cli("predict", result["path"], "new.png", "-o", "map.tif")
    assert (read_raster("map.tif") == SCENE.mask).mean() > 0.99
