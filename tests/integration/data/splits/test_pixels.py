import json

import numpy as np
import pytest

from helpers import make_block_mask, make_box, make_georeference, write_dataset_file, write_raster, write_vectors
from scene_helpers import generate_scene, write_trento
from split_helpers import SCENE_CLASSES, SCENE_LABELS


def test_random_split_depends_on_seed_but_not_on_modality_or_command(run_json, cli):
    write_trento()
    options = "--dataset trento --split RANDOM:5 --seed 0,1 --model nearest-label --modalities hsi,lidar"
    hsi_seed_0, hsi_seed_1, lidar_seed_0, _ = run_json(options)
    assert hsi_seed_0["config"]["split"] == "random:5"
    assert hsi_seed_0["metrics"] == lidar_seed_0["metrics"] != hsi_seed_1["metrics"]
    assert hsi_seed_0["metrics"]["pixels"] == 40 * 56 - 6 * 5

    cli("predict", hsi_seed_1["path"], "data/trento/Italy_hsi.mat", "-o", "predictions/")
    command = "evaluate --dataset trento --split random:5 --predictions predictions"
    assert "Give the --seed" in cli(command, status=1).stderr
    assert json.loads(cli(f"{command} --seed 1 --json").stdout)["confusion"] == hsi_seed_1["metrics"]["confusion"]


def test_block_split_supports_resampled_scene_with_vector_labels(run_json):
    write_raster("cube.tif", generate_scene(bands=20)["hsi"], **make_georeference())
    write_vectors("labels.geojson", [make_box(0, 0, 20, 20), make_box(30, 20, 50, 40)], category=["a", "b"])
    vectors = {"path": "labels.geojson", "field": "category", "labels": {"a": "a", "b": "b"}}
    dataset_file = write_dataset_file({"images": "cube.tif", "vectors": [vectors]}, classes=["a", "b"], resolution_m=2)
    [result] = run_json(f"--dataset {dataset_file} --split blocks:10:0.5:0 --model nearest-label")
    assert result["metrics"]["oa"] > 0.9
    assert result["metrics"]["pixels"] % 25 == 0


@pytest.mark.parametrize(
    ("dataset", "options", "expected_message"),
    [
        ("trento", "--split block", "Did you mean 'blocks'"),
        ("trento", "--split random:0", "N is a whole number from 1"),
        ("trento", "--split blocks:16:25", "SHARE is the training fraction"),
        ("trento", "--split regions:0.5:3", "too many numbers"),
        ("trento", "--split blocks:1000", "fewer than two classes"),
        ("trento", "--split random:1 --holdout half", "no class has enough training pixels"),
        ("trento", "--batch-size 1", "does not work with"),
        ("tiny", "--split blocks", "several images"),
        ("tiny", "--model nearest-label", "works within one scene"),
    ],
)
def test_run_rejects_invalid_single_scene_options(dataset, options, expected_message, cli):
    write_trento()
    assert expected_message in cli(f"run --dataset {dataset} {options}", status=1).stderr


def test_holdout_rejects_sources_with_different_imagery(cli):
    scene = generate_scene(classes=5, bands=4)
    for name, array in {**scene, "flipped_hsi": scene["hsi"][::-1]}.items():
        np.save(f"{name}.npy", array)
    sources = [
        {"split": split, "images": {"lidar": "lidar.npy", "hsi": cube}, "masks": mask, "labels": SCENE_LABELS}
        for split, cube, mask in (("train", "hsi.npy", "train.npy"), ("test", "flipped_hsi.npy", "all.npy"))
    ]
    dataset_file = write_dataset_file(*sources, classes=SCENE_CLASSES)
    assert "several images" in cli(f"run --dataset {dataset_file} --holdout regions", status=1).stderr


def test_random_split_samples_class_that_another_source_labels_background(run_json):
    mask = make_block_mask(np.random.default_rng(0), (60, 60), count=30).clip(max=3) % 3
    np.save("image.npy", np.eye(3, dtype=np.float32)[mask])
    sources = []
    for index, name in ((1, "building"), (2, "road")):
        np.save(f"{name}.npy", (mask == index).astype(np.uint8))
        sources.append({"images": "image.npy", "masks": f"{name}.npy", "labels": {0: "background", 1: name}})
    options = "--split random:20 --model elm,nearest-label --set model.hidden=32"
    elm, nearest_label = run_json(f"--dataset {write_dataset_file(*sources)} {options}")
    assert np.sum(elm["metrics"]["confusion"], axis=1).tolist() == (np.bincount(mask.ravel()) - 20).tolist()
    assert (elm["metrics"]["miou"], nearest_label["status"]) == (1, "skipped")


def test_explicit_encoder_overrides_pixel_recipe_model(run_json):
    write_trento(bands=4)
    [result] = run_json("--dataset trento --encoder test_resnet --weights none --crop 32 --steps 1 --batch-size 2")
    assert result["config"]["model"] == "unet"


def test_run_warns_when_scored_split_is_empty(cli):
    assert "--holdout regions creates one" in cli("run --dataset fields --steps 1 --score val").stderr
