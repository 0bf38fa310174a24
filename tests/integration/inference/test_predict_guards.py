"""Tests of what `predict` refuses: other units, other pixel sizes, and files that it may not replace."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from rasterio import Affine

import rslossbench
from rslossbench import UserError
from rslossbench.data.io.gdal import open_gdal_dataset

from damage_helpers import limit_file_size
from helpers import (
    FAST_RUN_OPTIONS,
    make_georeference,
    make_separable_scene,
    read_raster,
    write_dataset_file,
    write_raster,
    write_separable_source,
)

SCENE = make_separable_scene("", np.random.default_rng(99), (40, 48))
IMAGE = SCENE.images["rgb"]
STORED_RUN = Path(__file__).parents[2] / "storage" / "format-1" / "light-unet"
PER_PIXEL_OPTIONS = "--model nearest-mean"


@pytest.fixture(scope="module")
def network_runs():
    return []


@pytest.fixture
def network_run(run_json, network_runs, tmp_path_factory):
    """A network that was trained on 8-bit imagery at 1 m. The working directory has new.tif at that size."""
    if not network_runs:
        with chdir(tmp_path_factory.mktemp("network")):
            [result] = run_json(
                FAST_RUN_OPTIONS, "--dataset", write_dataset_file(write_separable_source("a", [0], "train"))
            )
            network_runs.append(Path(result["path"]).absolute())
    write_raster("new.tif", IMAGE, **make_georeference())
    return network_runs[0]


@pytest.fixture
def train_per_pixel_run(run_json):
    def invoke(*sources, **keys):
        return run_json(PER_PIXEL_OPTIONS, "--dataset", write_dataset_file(*sources, **keys))[0]["path"]

    return invoke


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).glob("*.tif*")}


def test_predict_with_one_linear_tile_after_decibels_writes_nothing(cli, train_per_pixel_run):
    run_directory = train_per_pixel_run(write_separable_source("a", [0], "train", lambda image: image / 10 - 25))
    decibels = IMAGE / 10 - 25
    write_raster("tiles/0.tif", decibels, **make_georeference())
    write_raster("tiles/1.tif", 10 ** (decibels / 10), **make_georeference(48))
    stderr = cli("predict", run_directory, "tiles", "-o", "maps", status=1).stderr
    assert "1.tif has values of 0.00316 to 0.372, but the run's training imagery has -25 to -4.2" in stderr
    assert "--no-check-values" in stderr
    assert not Path("maps").exists()
    assert "1.tif has values of 0.00316" in cli("predict", run_directory, "tiles", "-o", "m.tif", status=1).stderr
    assert len(rslossbench.predict(run_directory, "tiles", "maps", check_values=False)) == 2
    assert np.array_equal(read_raster("maps/0.tif"), SCENE.mask)


def test_predict_with_bright_dark_and_empty_16_bit_tiles_maps_all(train_per_pixel_run):
    source = write_separable_source("a", [0], "train", lambda image: image.astype(np.uint16) * 8 + 300)
    noise = IMAGE.astype(np.uint16) % 30
    for name, image in {"snow": noise + 9500, "water": noise + 40, "empty": noise * 0}.items():
        write_raster(f"tiles/{name}.tif", image)
    assert len(rslossbench.predict(train_per_pixel_run(source), "tiles", "maps")) == 3


def test_predict_with_data_only_between_sampled_rows_checks_values(network_run, monkeypatch):
    monkeypatch.setattr("rslossbench.inference.preprocessing._MAX_VALUES_IN_SINGLE_READ", 0)
    image = np.full((640, 48, 3), np.nan, dtype=np.float32)
    image[:4] = IMAGE[:4] / 255
    write_raster("new.tif", image)
    with pytest.raises(UserError, match="units or bit depths differ"):
        rslossbench.predict(network_run, "new.tif", "map.tif")


def test_predict_with_stored_run_checks_values_and_pixel_size():
    image = read_raster(STORED_RUN.parent / "image.tif").transpose(1, 2, 0)
    write_raster("decibels.tif", np.float32(image) / 10 - 30)
    with pytest.raises(UserError, match="may be in decibels"):
        rslossbench.predict(STORED_RUN, "decibels.tif", "map.tif")
    write_raster("coarse.tif", image, **make_georeference(size=100))
    with pytest.raises(UserError, match="pixels of 100 m"):
        rslossbench.predict(STORED_RUN, "coarse.tif", "map.tif")


@pytest.mark.parametrize(
    ("georeference", "options"),
    [
        (make_georeference(size=0.25), []),
        ({"crs": "EPSG:4326", "transform": Affine(0.25 / 111_319, 0, 10, 0, -0.25 / 110_574, 0)}, []),
        ({"crs": "EPSG:2263", "transform": Affine(0.8202, 0, 987_000, 0, -0.8202, 200_000)}, []),
        ({}, ["--pixel-size-m", 0.25]),
    ],
)
def test_predict_with_finer_imagery_averages_to_trained_size(cli, network_run, georeference, options):
    # Detail that averages to 0 at 1 m, and changes the class of single pixels.
    detail = np.tile(np.array([[1, -1], [-1, 1]])[..., None] * [150, -150, 0], (80, 96, 1))
    write_raster("new.tif", IMAGE.repeat(4, axis=0).repeat(4, axis=1) + np.float32(detail), **georeference)
    options = [*options, "--no-check-values"]
    expected = SCENE.mask.repeat(4, axis=0).repeat(4, axis=1)
    assert "is resampled to 1 m" in cli("predict", network_run, "new.tif", "-o", "map.tif", *options).stderr
    assert np.array_equal(read_raster("map.tif"), expected)
    cli("predict", network_run, "new.tif", "-o", "map.tif", "--no-resample", *options)
    assert (read_raster("map.tif") == expected).mean() < 0.9


def test_predict_with_coarser_imagery_upsamples_or_refuses(cli, network_run):
    write_raster("new.tif", IMAGE, **make_georeference(size=3))
    assert "is resampled to 1 m" in cli("predict", network_run, "new.tif", "-o", "3.tif").stderr
    assert np.array_equal(read_raster("3.tif"), SCENE.mask)
    write_raster("new.tif", IMAGE[:8, :8], **make_georeference(size=9))
    stderr = cli("predict", network_run, "new.tif", "-o", "9.tif", status=1).stderr
    assert "pixels of 9 m, but the run was trained on 1 m" in stderr
    rslossbench.predict(network_run, "new.tif", "9.tif", resample=True)
    assert np.array_equal(read_raster("9.tif"), SCENE.mask[:8, :8])


def test_predict_with_per_pixel_model_and_source_pixel_size_never_upsamples(cli, train_per_pixel_run):
    source = write_separable_source("a", [0], "train", crs=None, transform=None)
    run_directory = train_per_pixel_run({**source, "pixel_size_m": 0.5})
    write_raster("new.png", IMAGE)
    assert "not upsampled" in cli("predict", run_directory, "new.png", "-o", "map.tif", "--pixel-size-m", 1).stderr
    assert np.array_equal(read_raster("map.tif"), SCENE.mask)
    stderr = cli("predict", run_directory, "new.png", "-o", "map.tif", "--pixel-size-m", 10, status=1).stderr
    assert "trained on 0.5 m" in stderr


def test_predict_with_run_resolution_accepts_only_trained_upsampling(cli, train_per_pixel_run):
    source = write_separable_source("a", [0], "train", shape=(12, 12), **make_georeference(size=5))
    run_directory = train_per_pixel_run(source, resolution_m=1)
    cli("predict", run_directory, "a/img/0.tif", "-o", "map.tif")
    write_raster("new.tif", IMAGE, **make_georeference(size=30))
    assert "--resample" in cli("predict", run_directory, "new.tif", "-o", "new-map.tif", status=1).stderr


def edit_in_place(edit):
    def invoke():
        with open_gdal_dataset(Path("map.tif"), "r+") as file:
            edit(file)

    return invoke


def write_sidecar(element):
    xml = f'<PAMDataset><PAMRasterBand band="1">{element}</PAMRasterBand></PAMDataset>'
    Path("map.tif.aux.xml").write_text(xml)


@pytest.mark.parametrize(
    "edit",
    [
        edit_in_place(lambda file: file.write(np.full((1, 1, 1), 7, np.uint8), window=((39, 40), (47, 48)))),
        edit_in_place(lambda file: file.write_colormap(1, {0: (1, 2, 3, 255)})),
        edit_in_place(lambda file: setattr(file, "transform", make_georeference(5)["transform"])),
        edit_in_place(lambda file: setattr(file, "crs", "EPSG:32634")),
        edit_in_place(lambda file: file.update_tags(class_1="house")),
        lambda: write_sidecar("<CategoryNames><Category>field</Category></CategoryNames>"),
    ],
)
def test_predict_with_edited_map_writes_nothing_unless_overwrite(cli, network_run, edit):
    arguments = ["predict", network_run, "new.tif", "-o", "map.tif"]
    cli(*arguments)
    expected_files = read_files()
    edit()
    edited_files = read_files()
    assert (
        "map.tif was not overwritten: it was modified" in cli(*arguments, "--probabilities", "p.tif", status=1).stderr
    )
    assert read_files() == edited_files
    cli(*arguments, "--overwrite")
    assert read_files() == expected_files


def test_predict_with_statistics_and_overviews_replaces_map_and_deletes_sidecars(cli, network_run):
    arguments = ["predict", network_run, "new.tif", "-o", "map.tif", "--probabilities", "p.tif"]
    cli(*arguments)
    expected_files = read_files()
    edit_in_place(lambda file: file.build_overviews([2]))()
    write_raster("p.tif.ovr", np.zeros((20, 24, 3), np.float32))
    with open_gdal_dataset(Path("map.tif")) as file:
        file.stats()
    assert Path("map.tif.aux.xml").exists()
    cli(*arguments)
    assert read_files() == expected_files


def test_predict_with_output_of_other_run_image_or_kind_refuses(network_run):
    rslossbench.predict(network_run, "new.tif", "map.tif", probabilities="p.tif")
    shutil.copy("new.tif", "other.tif")
    shutil.copy(STORED_RUN.parent / "image.tif", "stored.tif")
    write_raster("released.tif", SCENE.mask)
    with open_gdal_dataset(Path("released.tif"), "r+") as file:
        file.update_tags(rslossbench_run=json.loads((network_run / "config.json").read_text())["id"])
    expected_files = read_files()
    for run_directory, image, output, cause in [
        (STORED_RUN, "stored.tif", "map.tif", "another run"),
        (network_run, "other.tif", "map.tif", "another image"),
        (network_run, "new.tif", "p.tif", "another kind of output"),
        (network_run, "new.tif", "released.tif", "stored no checksum"),
    ]:
        with pytest.raises(UserError, match=f"{cause}.*--overwrite"):
            rslossbench.predict(run_directory, image, output)
    assert read_files() == expected_files


def test_predict_with_conflict_in_last_target_writes_no_map(cli, network_run):
    for name in "ab":
        write_raster(f"tiles/{name}.tif", IMAGE)
    write_raster("maps/b.tif", SCENE.mask)
    cli("predict", network_run, "tiles", "-o", "maps", status=1)
    assert list(Path("maps").iterdir()) == [Path("maps/b.tif")]


@pytest.mark.parametrize(("image", "output"), [("new.tif", "new.tif"), ("new.tif", "link.tif"), ("new.vrt", "new.tif")])
def test_predict_with_overwrite_never_replaces_input(cli, network_run, image, output):
    Path("link.tif").symlink_to("new.tif")
    rasterio.shutil.copy("new.tif", "new.vrt", driver="VRT")
    expected_files = read_files()
    assert "one of the images" in cli("predict", network_run, image, "-o", output, "--overwrite", status=1).stderr
    assert read_files() == expected_files


def test_predict_with_failed_write_at_any_size_keeps_earlier_output(network_run):
    rslossbench.predict(network_run, "new.tif", "map.tif", probabilities="p.tif")
    expected_files, expected_paths = read_files(), set(Path().iterdir())
    file_size = Path("p.tif").stat().st_size
    for max_bytes in (0, 300, 2000, file_size // 2, file_size - 1200, file_size - 1):
        with pytest.raises(UserError, match="Cannot write"), limit_file_size(max_bytes):
            rslossbench.predict(network_run, "new.tif", "map.tif", probabilities="p.tif", progress=False)
        assert (read_files(), set(Path().iterdir())) == (expected_files, expected_paths)
