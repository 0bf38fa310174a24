import json
from pathlib import Path

import numpy as np
import pytest

from rslossbench import Dataset, Scene, Source, UserError
from rslossbench.data.background import find_background_candidates

from helpers import make_box, make_georeference, write_dataset_file, write_raster, write_separable_source, write_vectors

ELM_OPTIONS = "--model elm --set model.pixels=200 --dataset"


def write_partial_dataset(catch_all, classes=None, **keys):
    sources = [
        write_separable_source("roofs", [0, 1], "train") | {"labels": {0: catch_all, 1: "building", 2: catch_all}},
        write_separable_source("streets", [2, 3], "train") | {"labels": {0: catch_all, 1: catch_all, 2: "road"}},
        write_separable_source("check", [4], "test") | {"labels": {0: catch_all, 1: "building", 2: "road"}},
    ]
    return write_dataset_file(*sources, classes=classes or [catch_all, "building", "road"], **keys)


def make_dataset(classes, *label_lists, **fields):
    scene = Scene("a", {"rgb": np.zeros((4, 4), np.uint8)}, np.zeros((4, 4), np.uint8))
    sources = [Source(str(labels), "train", [scene], dict(enumerate(labels))) for labels in label_lists]
    return Dataset(classes, sources, **fields)


@pytest.mark.parametrize("classes", [["land", "building", "road"], ["building", "road", "land"]])
def test_background_key_with_any_name_scores_as_background(run_json, classes):
    renamed_classes = ["background" if name == "land" else name for name in classes]
    [expected] = run_json(ELM_OPTIONS, write_partial_dataset("background", renamed_classes))
    [actual] = run_json(ELM_OPTIONS, write_partial_dataset("land", classes, background="LAND"))
    assert actual["metrics"]["miou"] == expected["metrics"]["miou"] > 0.9
    assert actual["metrics"]["confusion"] == expected["metrics"]["confusion"]
    assert actual["background_class"] == "land"


def test_background_key_is_stored_and_excluded_from_tables(cli):
    output = cli(f"run {ELM_OPTIONS}", write_partial_dataset("other", background="other")).stdout
    assert "mIoU excludes other." in output
    assert output.partition("mIoU excludes")[0].count("other") == 0  # only the table by source, below, has it
    [config_path] = Path("runs").glob("*/config.json")
    assert json.loads(config_path.read_text())["background_class"] == "other"
    cli("report")
    assert "| Method | building | road |" in Path("report/leaderboard.md").read_text()


def test_background_false_scores_every_class_in_another_run(run_json):
    source = write_separable_source("town", range(5))
    [default] = run_json(ELM_OPTIONS, write_dataset_file(source))
    [result] = run_json(ELM_OPTIONS, write_dataset_file(source, background=False))
    assert result["id"] != default["id"]
    assert result["background_class"] is None
    assert result["metrics"]["miou"] == pytest.approx(np.mean(list(result["metrics"]["iou"].values())))


@pytest.mark.parametrize("catch_all", ["bg", "Other", "land"])
def test_undeclared_catch_all_class_asks_for_the_key(cli, catch_all):
    message = cli(f"run {ELM_OPTIONS}", write_partial_dataset(catch_all), status=1).stderr
    assert f"background = {catch_all!r}" in message
    assert "background = false" in message
    cli("data inspect", write_partial_dataset(catch_all, background=False))


def test_background_key_labels_pixels_outside_vectors(inspect):
    write_raster("a.tif", np.ones((16, 16), np.uint8), **make_georeference())
    write_vectors("roofs.gpkg", [make_box(0, 0, 4, 4)])
    source = {"images": "a.tif", "split": "train", "vectors": [{"path": "roofs.gpkg", "label": "building"}]}
    assert "background = 'land'" in inspect(source, classes=["land", "building"], status=1)
    report = inspect(source, classes=["land", "building"], background="land")
    assert report["sources"][0]["pixels"] == {"land": 240, "building": 16, "ignore": 0}


def test_label_modes_use_the_declared_background(run_json):
    source = write_separable_source("town", range(5)) | {"labels": {0: "land", 1: "building", 2: "road"}}
    path = write_dataset_file(source, classes=["land", "building", "road"], background="land")
    [result] = run_json(f"--labels shared {ELM_OPTIONS}", path)
    assert result["metrics"]["miou"] > 0.9


@pytest.mark.parametrize(("value", "expected"), [("lnad", "'land'"), (True, "class name"), ("ignore", "false")])
def test_background_key_rejects_invalid_values(cli, value, expected):
    assert expected in cli("data inspect", write_partial_dataset("land", background=value), status=1).stderr


@pytest.mark.parametrize(
    ("classes", "label_lists", "expected"),
    [
        ("abc", ["abc"], []),
        ("abc", ["abc", "cba"], []),
        ("abc", ["ab"], []),
        ("ab", ["a", "b"], []),
        ("abcd", ["ab", "cd"], []),
        ("abc", [[["a", "c"], "b"], [["a", "b"], "c"]], []),
        ("abc", ["ab", "ac"], ["a"]),
        ("abcde", ["ab", "ac", "de"], ["a"]),
        ("abc", ["ab", "abc"], ["a", "b"]),
        (["a", "b", "other"], [["a", "other"], ["a", "b", "other"]], ["other", "a"]),
        (["a", "b", "no a", "no b"], [["a", "no a"], ["b", "no b"]], ["no a", "no b"]),
    ],
)
def test_candidates_depend_on_the_classes_that_sources_omit(classes, label_lists, expected):
    assert find_background_candidates(make_dataset(list(classes), *label_lists)) == expected
    assert find_background_candidates(make_dataset(list(classes), *label_lists, background_class=None)) == []


def test_dataset_rejects_unknown_background_class():
    with pytest.raises(UserError, match="background class"):
        make_dataset(["a", "b"], "ab", background_class="c")
