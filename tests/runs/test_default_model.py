import tomllib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from rslossbench.data.spec import PIXEL_RECIPE
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest
from rslossbench.suites.planning import plan_rows
from rslossbench.suites.suite import Suite

from dataset_helpers import write_houston_tables
from helpers import write_dataset_file, write_separable_source
from scene_helpers import generate_scene, write_trento
from split_helpers import SCENE_CLASSES, SCENE_LABELS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"unet"}),
        ({"preset": "fast"}, {"light-unet"}),
        ({"labels": "disjoint"}, {"frozen-vit"}),
        ({"labels": "disjoint", "steps": 300, "crop": 64, "loss": "ca"}, {"frozen-vit"}),
        ({"labels": "disjoint", "preset": "fast"}, {"light-frozen-vit"}),
        ({"labels": "full,disjoint"}, {"frozen-vit"}),
        ({"labels": "disjoint", "encoder": "resnet34"}, {"unet"}),
        ({"labels": "disjoint", "weights": "none"}, {"unet"}),
        ({"labels": "disjoint", "encoder_lr": 1e-4}, {"unet"}),
        ({"labels": "disjoint", "weights": "none", "preset": "fast"}, {"light-unet"}),
        ({"dataset": "toytown"}, {"unet"}),
        ({"dataset": "toytown", "preset": "fast"}, {"light-unet"}),
    ],
)
def test_default_model_is_frozen_only_for_partial_labels_without_encoder_options(options, expected):
    dataset = write_dataset_file(write_separable_source("train", range(4), "train"))
    runs = Planner(lambda *_: None).plan_runs(GridRequest.parse(**{"dataset": str(dataset), **options}))
    assert {run.config.model for run in runs} == expected


@pytest.mark.parametrize(
    ("first_method", "second_method", "expected"),
    [
        ('labels = "full"', 'labels = "disjoint"', ["frozen-vit", "frozen-vit"]),
        ('labels = "disjoint"', 'labels = "disjoint", weights = "none"', ["unet", "unet"]),
        ('labels = "full"', 'labels = "disjoint", model = "unet"', ["unet", "unet"]),
        ('labels = "disjoint"', 'labels = "disjoint", model = "fpn", weights = "none"', ["frozen-vit", "fpn"]),
        ('labels = "disjoint"', 'dataset = "toytown", weights = "none"', ["frozen-vit", "unet"]),
    ],
)
def test_default_model_in_a_suite_is_shared_by_methods_that_name_none(first_method, second_method, expected):
    dataset = write_dataset_file(write_separable_source("train", range(8)))
    methods = f'{{name = "a", {first_method}}}, {{name = "b", {second_method}}}'
    Path("suite.toml").write_text(f"dataset = '{dataset}'\nmethod = [{methods}]")
    suites = (Suite.open("suite.toml", method=name, seed=0, score="val") for name in "ab")
    assert [plan_rows(suite, lambda *_: None)[0].initial_runs[0].config.model for suite in suites] == expected


@pytest.mark.parametrize(
    ("options", "expected_model", "expected_smoothing"),
    [
        ({}, PIXEL_RECIPE.model, PIXEL_RECIPE.smoothing),
        ({"smoothing": "none"}, PIXEL_RECIPE.model, "none"),
        ({"model": "profile-net"}, "profile-net", "none"),
        ({"crop": "1"}, "profile-net", "none"),
        ({"dataset": "houston2013-pixels"}, "profile-net", "none"),
        ({"encoder": "resnet34"}, "unet", "none"),
    ],
)
def test_default_model_on_single_scene_is_smoothed_ensemble_if_it_has_context(
    options, expected_model, expected_smoothing
):
    write_trento(bands=4)
    write_houston_tables("data/houston2013-pixels")
    [run] = Planner(lambda *_: None).plan_runs(GridRequest.parse(**{"dataset": "trento", **options}))
    assert (run.config.model, run.config.smoothing) == (expected_model, expected_smoothing)


@pytest.mark.parametrize("suite", ["trento", "indian-pines"])
def test_default_row_of_built_in_suite_matches_recipe(suite):
    methods = tomllib.loads(files("rslossbench.suites").joinpath(f"builtin/{suite}.toml").read_text())["method"]
    assert {"name": "default", "model": PIXEL_RECIPE.model, "smoothing": PIXEL_RECIPE.smoothing} in methods


@pytest.mark.parametrize(
    ("modality", "band_count", "dtype", "side", "mask_key", "expected_model"),
    [
        ("image", 17, "uint16", 40, "all", PIXEL_RECIPE.model),
        ("image", 3, "uint8", 40, "train", PIXEL_RECIPE.model),
        ("image", 3, "float32", 40, "all", "unet"),
        ("image", 1, "uint8", 40, "all", "unet"),
        ("image", 1, "float32", 40, "all", PIXEL_RECIPE.model),
        ("DSM", 2, "uint16", 40, "all", PIXEL_RECIPE.model),
        ("lidar", 1, "float32", 500, "all", "unet"),
    ],
)
def test_default_model_of_dataset_file_depends_on_bands_size_and_label_density(
    modality, band_count, dtype, side, mask_key, expected_model
):
    scene = generate_scene((side, side), band_count, classes=5)
    np.save("image.npy", (scene["hsi"] / 20).astype(dtype))
    np.save("mask.npy", scene[mask_key])
    source = {"images": {modality: "image.npy"}, "masks": "mask.npy", "labels": SCENE_LABELS}
    request = GridRequest.parse(dataset=write_dataset_file(source, classes=SCENE_CLASSES))
    [run] = Planner(lambda *_: None).plan_runs(request)
    assert run.config.model == expected_model


@pytest.mark.parametrize(
    ("first_label", "options", "expected_sampling"),
    [
        ("background", {}, "balanced"),
        ("background", {"sampling": "uniform"}, "uniform"),
        ("background", {"model": "svm"}, "uniform"),
        ("ignore", {}, "uniform"),
    ],
)
def test_default_sampling_of_small_height_scene_is_balanced_with_background(first_label, options, expected_sampling):
    rng = np.random.default_rng(0)
    np.save("height.npy", rng.random((40, 40), np.float32))
    np.save("mask.npy", rng.integers(3, size=(40, 40), dtype=np.uint8))
    labels = {0: first_label, 1: "building", 2: "tree"}
    source = {"images": {"lidar": "height.npy"}, "masks": "mask.npy", "labels": labels}
    dataset = write_dataset_file(source, classes=[name for name in labels.values() if name != "ignore"])
    [run] = Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset=dataset, **options))
    assert run.config.sampling == expected_sampling
