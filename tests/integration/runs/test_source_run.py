"""Tests `--weights RUN_DIR`. A learning rate near 0 keeps a run's parameters at their initial values."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import CLASSES, write_dataset_file, write_separable_source

STORED_RUNS = Path(__file__).parents[2] / "storage" / "format-1"
OPTIONS = "--steps 1 --batch-size 2 --lr 1e-12 --score val --precision float32 --loss ce"


def read_weights(path):
    return load_file(Path(path, "weights.safetensors"))


def write_dataset(classes=CLASSES, train_seed=0, val_seed=1, **options):
    sources = [
        write_separable_source(f"{split}{seed}", [seed], split, **options)
        for split, seed in (("train", train_seed), ("val", val_seed))
    ]
    return write_dataset_file(*sources, classes=list(classes))


@pytest.mark.parametrize("name", ["light-unet", "linknet", "unet-unpadded"])
def test_stored_run_supplies_model_options_parameters_and_statistics(name, run_json):
    [result] = run_json(f"{OPTIONS} --dataset tiny --weights", STORED_RUNS / name)
    assert result["config"]["model"] == name
    actual, expected = read_weights(result["path"]), read_weights(STORED_RUNS / name)
    keys = [key for key in expected if "running" not in key and "num_batches" not in key]
    torch.testing.assert_close({key: actual[key] for key in keys}, {key: expected[key] for key in keys})
    assert "it is unknown whether it saw this run's test images" in " ".join(result["warnings"])


def test_source_run_of_patch_network_keeps_its_calibrated_transforms(run_json):
    options = OPTIONS.replace("val", "test") + " --dataset fields --set model.components=4 --set model.hidden=8"
    [source] = run_json(f"{options} --model profile-net")
    [result] = run_json(f"{options} --split random:8 --weights", source["path"])
    actual, expected = read_weights(result["path"]), read_weights(source["path"])
    keys = [key for key in expected if "running" not in key and "num_batches" not in key]
    torch.testing.assert_close({key: actual[key] for key in keys}, {key: expected[key] for key in keys})
    assert "trained on images of this run's test data" in " ".join(result["warnings"])


def test_source_run_with_other_classes_supplies_head_rows_by_name(run_json):
    dataset = write_dataset(["road", "water", "background", "building"])
    [result] = run_json(f"{OPTIONS} --dataset {dataset} --weights", STORED_RUNS / "light-unet")
    actual, expected = (
        read_weights(path)["network.head.weight"] for path in (result["path"], STORED_RUNS / "light-unet")
    )
    torch.testing.assert_close(actual[[2, 3, 0]], expected)


def test_source_run_with_other_decoder_supplies_its_encoder(run_json):
    [result] = run_json(f"{OPTIONS} --dataset tiny --model light-unet --weights", STORED_RUNS / "unet")
    actual, expected = read_weights(result["path"]), read_weights(STORED_RUNS / "unet")
    for key in ("network.encoder.model.layer1.0.conv1.weight", "mean"):
        torch.testing.assert_close(actual[key], expected[key])


def test_source_run_with_other_units_does_not_supply_statistics(run_json):
    dataset = write_dataset(convert=lambda image: image.astype("uint16") * 40)
    [result] = run_json(f"{OPTIONS} --dataset {dataset} --weights", STORED_RUNS / "light-unet")
    assert read_weights(result["path"])["mean"].min() > 1000
    assert "3 bands appear to have other units" in " ".join(result["warnings"])


def test_run_id_depends_on_content_of_source_run_and_not_on_its_path(run_json):
    options = f"{OPTIONS} --dataset tiny --model pixel"
    first_source, second_source = run_json(f"{options} --seed 0,1")
    shutil.copytree(first_source["path"], "renamed")
    [first], [second] = (run_json(f"{options} --weights", source["path"]) for source in (first_source, second_source))
    [renamed] = run_json(f"{options} --weights renamed")
    assert (renamed["status"], renamed["id"], first["warnings"]) == ("cached", first["id"], first_source["warnings"])
    assert len({first["id"], second["id"], first_source["id"]}) == 3


def test_source_run_that_trained_on_validation_images_gives_warning(run_json):
    Path(write_dataset()).rename("source.toml")
    [source] = run_json(f"{OPTIONS} --dataset source.toml --model pixel --crop 16")
    for val_seed, expects_warning in ((0, True), (3, False)):
        dataset = write_dataset(train_seed=2, val_seed=val_seed)
        [result] = run_json(f"{OPTIONS} --dataset {dataset} --weights", source["path"])
        assert ("trained on images of this run's val data" in " ".join(result["warnings"])) == expects_warning


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("svm", "", "has the model svm"),
        ("per-class", "", "a network for each class"),
        ("", "", "is not a run directory"),
        ("unet", "--encoder resnet18", "is for the encoder test_resnet, not resnet18"),
        ("unet", "--model pixel", "shares no encoder with pixel"),
        ("unet-unpadded", "--set model.width=2", "differs from this one"),
    ],
)
def test_unusable_source_run_is_rejected_with_reason(name, options, expected_message, cli):
    assert (
        expected_message
        in cli(f"run {OPTIONS} --dataset tiny {options} --weights", STORED_RUNS / name, status=1).stderr
    )
