import json

import numpy as np
import pytest

import rslossbench

from helpers import (
    FULL_LABELS,
    make_georeference,
    read_raster,
    write_dataset_file,
    write_raster,
    write_separable_source,
)


@pytest.fixture
def run_evaluate(cli):
    """Return a function that scores ./maps, and returns the metrics, or stderr if `status` is not 0."""

    def invoke(*sources, status=0, **keys):
        dataset_file = write_dataset_file(*sources, **keys)
        result = cli("evaluate --json --predictions maps --dataset", dataset_file, status=status)
        return result.stderr if status else json.loads(result.stdout)

    return invoke


def test_evaluate_from_cli_and_python_matches_hand_computed_metrics(run_evaluate, cli):
    write_raster("a.png", np.ones((2, 2), np.uint8))
    write_raster("m.png", np.array([[0, 0], [1, 1]], np.uint8))
    write_raster("maps/a.tif", np.zeros((2, 2), np.uint8), nodata=0)
    source = {"images": "a.png", "masks": "m.png", "labels": dict(enumerate("abcd")), "split": "test"}
    metrics = run_evaluate(source, classes=list("abcd"))
    assert (metrics["miou"], metrics["iou"]) == (0.25, {"a": 0.5, "b": 0, "c": None, "d": None})
    assert rslossbench.evaluate("d.toml", "maps") == metrics
    assert "mIoU 0.250, OA 0.500" in cli("evaluate --predictions maps --dataset d.toml").stdout


@pytest.mark.parametrize("path", ["maps/1.tif", "maps/1.PNG", "maps/b/1.png", "maps/1.npy"])
def test_evaluate_reads_any_raster_format(run_evaluate, path):
    source = write_separable_source("b", [1], "test")
    write_raster("maps/unrelated.tif", np.ones((2, 2), np.uint8))
    (np.save if path.endswith("npy") else write_raster)(path, read_raster("b/gt/1.png"))
    assert run_evaluate(source)["miou"] == 1


def test_evaluate_aligns_other_grid_and_counts_uncovered_pixels_as_errors(run_evaluate):
    source = write_separable_source("b", [1], "test")
    truth = read_raster("b/gt/1.png")
    write_raster("maps/1.tif", truth[:20:2, ::2], **make_georeference(1000, size=2))
    assert run_evaluate(source)["oa"] == 0.5
    write_raster("maps/1.tif", np.where(np.arange(48) < 12, -1, truth.astype(np.int16)), nodata=-1)
    assert run_evaluate(source)["oa"] == 0.75


def test_evaluate_with_duplicate_filenames_matches_by_path(run_evaluate):
    for tile in (1, 2):
        write_raster(f"t{tile}/img/a.png", np.full((4, 4), tile, np.uint8))
        write_raster(f"t{tile}/gt/a.png", np.full((4, 4), tile, np.uint8))
    source = {"images": "t*/img/*.png", "masks": "t*/gt/*.png", "labels": FULL_LABELS, "split": "test"}
    write_raster("maps/a.tif", read_raster("t1/gt/a.png"))
    assert "Name its prediction t1/img/a.tif" in run_evaluate(source, status=1)
    for tile in (1, 2):
        write_raster(f"maps/t{tile}/img/a.tif", read_raster(f"t{tile}/gt/a.png"))
    assert run_evaluate(source)["miou"] == 1


@pytest.mark.parametrize(
    ("path", "pixels", "message"),
    [
        ("maps/2.tif", np.zeros((40, 48), np.uint8), "no prediction for 1 of the images"),
        ("maps/1.tif", np.full((40, 48), 7, np.uint8), "holds 7 (1,920 pixels)"),
        ("maps/1.tif", np.full((40, 48), 0.5), "class indices"),
        ("maps/1.tif", np.random.default_rng(0).random((40, 48, 3)), "one band"),
        ("maps/1.tif", np.zeros((48, 40), np.uint8), "cannot be aligned"),
    ],
)
def test_evaluate_rejects_missing_or_invalid_class_map(run_evaluate, path, pixels, message):
    write_raster(path, pixels)
    assert message in run_evaluate(write_separable_source("b", [1], "test"), status=1)


def test_evaluate_with_missing_map_does_not_use_map_of_other_source(run_evaluate):
    sources = write_separable_source("a", [1], "test"), write_separable_source("b", [1], "train", np.flipud)
    write_raster("maps/b/1.tif", read_raster("b/gt/1.png"))
    assert "no prediction" in run_evaluate(*sources, status=1)


def test_evaluate_with_binary_0_255_map_warns(cli):
    dataset_file = write_dataset_file(write_separable_source("b", [1], "test"))
    write_raster("maps/1.png", (read_raster("b/gt/1.png") == 1) * np.uint8(255))
    assert "have no prediction (255" in cli("evaluate --predictions maps --dataset", dataset_file).stderr


def test_evaluate_with_map_without_background_reports_collapse_despite_perfect_score(run_evaluate):
    mask = np.zeros((10, 10), np.uint8)
    mask[:2] = 1
    sources = []
    for index, name in enumerate(["building", "road"], start=1):
        write_raster(f"{name}.png", np.random.default_rng(index).integers(256, size=(10, 10), dtype=np.uint8))
        write_raster(f"{name}_mask.png", mask)
        write_raster(f"maps/{name}.png", np.where(mask, index, 3 - index).astype(np.uint8))
        files = {"images": f"{name}.png", "masks": f"{name}_mask.png"}
        sources.append({"name": f"{name}s", "split": "test", "labels": {0: "background", 1: name}, **files})

    metrics = run_evaluate(*sources)

    assert metrics["miou"] == 1
    assert [(source["source"], source["predicted"]["road"], source["unchecked"]) for source in metrics["sources"]] == [
        ("buildings", 0.8, ["road"]),
        ("roads", 0.2, ["building"]),
    ]
    assert metrics["collapse"][0] == (
        "The map has almost no 'background': it is predicted on 0.0% of the source 'buildings' (test), "
        "but about 60% is expected."
    )


def test_evaluate_with_boundary_metric_uses_given_distance(cli):
    columns = np.tile(np.arange(20), (4, 1))
    write_raster("a.png", np.ones((4, 20), np.uint8))
    write_raster("m.png", (columns >= 10).astype(np.uint8))
    write_raster("maps/a.png", (columns >= 11).astype(np.uint8))
    write_dataset_file({"images": "a.png", "masks": "m.png", "labels": FULL_LABELS, "split": "test"})

    metrics = rslossbench.evaluate("d.toml", "maps", metric="boundary-iou", set={"metric.distance": 4})

    assert metrics["boundary_iou"] == {"background": 3 / 5, "building": 3 / 5, "road": None}
    assert (metrics["boundary_distance"], metrics["extra"]) == (4, {"boundary-iou": 3 / 5})
    assert (metrics["precision"]["building"], metrics["recall"]["building"]) == (1, 0.9)
    command = "evaluate --predictions maps --dataset d.toml"
    assert "boundary-iou 0.500" in cli(f"{command} --metric boundary-iou").stdout
    assert "option of --metric 'distance'" in cli(f"{command} --set metric.distance=2", status=1).stderr


@pytest.mark.parametrize("has_fold_directories", [False, True])
def test_evaluate_with_kfold_averages_folds(cli, has_fold_directories):
    write_dataset_file(write_separable_source("a", range(3), shape=(12, 12)))
    accuracies = []
    for index in range(3):
        mask = read_raster(f"a/gt/{index}.png")
        prediction = np.where(np.arange(12) < 3 * index, np.uint8(255), mask)
        accuracies.append((prediction == mask).mean())
        for directory in ("maps/fold1", "maps/fold2", "maps/fold3") if has_fold_directories else ["maps"]:
            write_raster(f"{directory}/{index}.png", prediction)

    metrics = rslossbench.evaluate("d.toml", "maps", split="kfold:3")

    assert sorted(fold["oa"] for fold in metrics["folds"]) == sorted(accuracies)
    assert (metrics["oa"], metrics["sd"]["oa"], metrics["pixels"], metrics["split"]) == (0.75, 0.25, 432, "kfold:3")
    assert rslossbench.evaluate("d.toml", "maps", split="kfold:3:2") == metrics["folds"][1]
    assert "OA 0.750 ± 0.250" in cli("evaluate --predictions maps --dataset d.toml --split kfold:3").stdout


def test_evaluate_with_missing_fold_directory_does_not_use_maps_of_other_fold(cli):
    write_dataset_file(write_separable_source("a", range(3), shape=(12, 12)))
    for index in range(3):
        write_raster(f"maps/fold1/{index}.png", read_raster(f"a/gt/{index}.png"))
    result = cli("evaluate --predictions maps --dataset d.toml --split kfold:3:2", status=1)
    assert "fold2 is not a directory" in result.stderr
