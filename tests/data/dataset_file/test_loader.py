from pathlib import Path

import numpy as np
import pytest

from helpers import (
    FULL_LABELS,
    load_dataset,
    make_georeference,
    write_raster,
    write_separable_source,
)

DATASET_TOML = """classes = ["background", "building", "road"]

[[source]]
name = "a"
images = "a/img/*.tif"
masks = "a/gt/*.png"
split = "val"
labels = { 0 = "background", 1 = "building", 2 = ["road", "background"] }
"""


@pytest.mark.parametrize(
    "rewrite_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"a/img/*.tif"', r"'a\img\*.TIF'"),
        lambda text: text.replace('1 = "building"', '1 = " Building "').replace('["background"', '["Background"'),
        lambda text: text.replace('"val"', '"Validation"').replace("images", "Images"),
        lambda text: text.replace("[[source]]", "[source]"),
        lambda text: text.replace('"a/', f'"{Path.cwd()}/a/'),
    ],
)
def test_dataset_file_spelling_variants_load_identically(cli, rewrite_text):
    write_separable_source("a", [0, 1])
    reports = []
    for text in (DATASET_TOML, rewrite_text(DATASET_TOML)):
        Path("d.toml").write_bytes(text.encode())
        reports.append(cli("data inspect d.toml --json").stdout)
    assert reports[0] == reports[1]
    assert '"background+road"' in reports[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("masks =", "mask =", "source 1: Unknown key 'mask'. Did you mean 'masks'"),
        ('1 = "building"', '1 = "buidling"', "in the source 'a': Unknown class 'buidling'. Did you mean 'building'?"),
        ('1 = "building"', '1 = "?"', "Replace each '?'"),
        ('["road", "background"] }', '["road", "ignore"] }', "mixes 'ignore'"),
        ("a/gt", "a/truth", "masks = 'a/truth/*.png' matches no file"),
        ("a/img", "a/imgs", "images = 'a/imgs/*.tif' matches no file"),
        ('"a/img/*.tif"', r'"a\img\*.tif"', "Write paths with /"),
        ('"val"', '"holdout"', "source 1 split: Input should be"),
        ('name = "a"', "weight = -1", "source 1 weight: Input should be greater than 0"),
        ("labels =", "# labels =", "masks and labels must be specified together"),
        ("classes =", "# classes =", "classes: Field required"),
        ('"road"]\n', '"road", "Road"]\n', "class 'road' is used twice"),
        ('name = "a"', 'dataset = "toytown"', "either images or dataset"),
        ('name = "a"', "bands = { sar = [1] }", "Unknown modality"),
    ],
)
def test_dataset_file_error_names_file_and_key(cli, old, new, message):
    write_separable_source("a", [0, 1])
    Path("d.toml").write_text(DATASET_TOML.replace(old, new))
    error = cli("run --dataset d.toml", status=1).stderr
    assert error.startswith("Error: d.toml: ")
    assert message in error


def test_masks_may_share_image_directory_or_be_one_mosaic(inspect):
    for left in (0, 10):
        write_raster(f"x{left}.tif", np.full((10, 10), left, np.uint8), **make_georeference(left))
        write_raster(f"x{left}_mask.tif", np.ones((10, 10), np.uint8))
    write_raster(
        "all/mosaic.tif", np.repeat([[1, 2]], 10, axis=1).repeat(10, axis=0).astype(np.uint8), **make_georeference()
    )
    per_tile, mosaic = inspect(
        {"images": "*.tif", "masks": "*_mask.tif", "labels": FULL_LABELS},
        {"images": "x*0.tif", "masks": "all/mosaic.tif", "labels": FULL_LABELS},
    )["sources"]
    assert (per_tile["images"], per_tile["pixels"]["building"]) == (2, 200)
    assert (mosaic["pixels"]["building"], mosaic["pixels"]["road"]) == (100, 100)


def test_source_weights_are_passed_to_training_data():
    data = load_dataset(
        write_separable_source("a", [0], "train"), {**write_separable_source("b", range(1, 6)), "weight": 3}
    )
    assert [source.weight for source in data.training_data.train] == [1, 3]


def test_named_dataset_source_maps_classes_and_splits(inspect):
    source_config = {"dataset": "tiny", "options": {"rows": 8, "columns": 8}}
    report = inspect({**source_config, "labels": {"building": "roof"}}, classes=["background", "roof", "water"])
    assert report["synthetic"]
    assert [source["name"] for source in report["sources"]] == ["tiny/train", "tiny/val", "tiny/test"]
    assert report["sources"][0]["annotates"] == ["background", "roof"]
    assert sum(report["sources"][0]["pixels"].values()) == 4 * 64
    [reassigned] = inspect({**source_config, "only": "val", "split": "train"})["sources"]
    assert list(reassigned["splits"]) == ["train"]
    assert "None of the classes of tiny" in inspect(source_config, classes=["background", "water"], status=1)
