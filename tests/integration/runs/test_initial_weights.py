"""Tests torchgeo's weights through its own classes, on generated checkpoints: the published ones are not downloaded."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torchgeo.models import ResNet18_Weights, resnet18

from rslossbench.data.io.gdal import open_gdal_dataset
from rslossbench.models.segmentation.torchgeo_weights import (
    find_torchgeo_weights,
    get_enum_member,
    list_torchgeo_weights,
)

from helpers import read_raster, write_dataset_file, write_separable_source

NAME = "ResNet18_Weights.SENTINEL2_ALL_MOCO"
OPTIONS = "--model light-unet --set model.depth=2 --crop 16 --steps 1 --batch-size 2 --score val --freeze encoder"
FIRST_CONVOLUTION = "network.encoder.model.conv1.weight"


@cache
def create_state_dict():
    return resnet18(in_chans=13, num_classes=0).state_dict()


@pytest.fixture
def cached_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (directory := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    return directory / get_enum_member(NAME).url.rpartition("/")[2]


def write_dataset(band_names, scale):
    def convert(image):
        return (np.resize(image.transpose(2, 0, 1), (len(band_names), 40, 48)).transpose(1, 2, 0) * scale).astype("f4")

    sources = [write_separable_source(split, [seed], split, convert) for seed, split in enumerate(("train", "val"))]
    for path in Path().glob("*/img/*.tif"):
        with open_gdal_dataset(path, "r+") as file:
            file.descriptions = band_names
    return write_dataset_file(*sources)


def test_torchgeo_weights_are_matched_to_named_bands_and_stored_for_predict(cached_path, run_json, cli):
    torch.save(create_state_dict(), cached_path)
    expected = resnet18(ResNet18_Weights.SENTINEL2_ALL_MOCO).conv1.weight.detach()
    dataset = write_dataset(["B08", "B04", "B8A", "height"], scale=10.0)
    [result] = run_json(f"{OPTIONS} --dataset {dataset} --weights {NAME.lower()}")
    assert (result["config"]["encoder"], result["config"]["weights"]) == ("resnet18", NAME)
    weights = load_file(Path(result["path"], "weights.safetensors"))
    assert torch.equal(weights[FIRST_CONVOLUTION][:, :3], expected[:, [7, 3, 8]])
    assert not weights[FIRST_CONVOLUTION][:, 3].any()
    assert (weights["mean"][:3].tolist(), weights["std"][:3].tolist()) == ([0] * 3, [10_000] * 3)
    assert weights["mean"][3] > 100
    assert f"The data lacks 10 of the 13 bands of {NAME}" in " ".join(result["warnings"])
    cached_path.unlink()
    cli("predict", result["path"], "val/img/1.tif", "-o", "prediction.tif")
    assert read_raster("prediction.tif").shape == (40, 48)


def test_torchgeo_weights_are_downloaded_and_converted_to_reflectance(cached_path, server, run_json, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(get_enum_member(NAME).value, "url", f"{server.url}/weights.pth")
    torch.save(create_state_dict(), server.directory / "weights.pth")
    [result] = run_json(f"{OPTIONS} --dataset {write_dataset([''] * 13, scale=0.002)} --weights {NAME}")
    weights = load_file(Path(result["path"], "weights.safetensors"))
    assert torch.equal(weights[FIRST_CONVOLUTION], create_state_dict()["conv1.weight"])
    assert weights["std"].tolist() == [1] * 13


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (f"--weights {NAME}", "RSLOSSBENCH_OFFLINE forbids downloads. Download https://"),
        (f"--weights {NAME} --encoder resnet34", "is for the encoder resnet18, not resnet34"),
        ("--weights ResNet50_Weights.SENTINEL1_GRD_MOCO", "needs the bands VV, VH, and the data's 3 bands are red"),
        ("--weights ResNet18_Weights.SENTINEL2_MOCO", f"'{NAME}'"),
        ("--weights DOFABase16_Weights.DOFA_MAE", "neither timm nor smp"),
    ],
)
def test_unusable_torchgeo_weights_are_rejected_with_reason(options, expected_message, cached_path, cli):
    assert expected_message in cli(f"run {OPTIONS} --dataset tiny {options}", status=1).stderr


def test_torchgeo_statistics_reproduce_its_transforms():
    weights_by_transforms = {
        get_enum_member(weights.name).transforms: weights
        for weights in list_torchgeo_weights()
        if weights.statistics and not weights.name.endswith("RGB_SECO")
    }
    assert len(weights_by_transforms) > 10
    for transforms, weights in weights_by_transforms.items():
        pixels = torch.linspace(10, 200, len(weights.bands))
        output = transforms(pixels[:, None, None].repeat(1, 256, 256))
        mean, std = torch.tensor(weights.statistics).T
        torch.testing.assert_close(output[:, output.shape[1] // 2, output.shape[2] // 2], (pixels - mean) / std)
    seco_statistics = find_torchgeo_weights("ResNet18_Weights.SENTINEL2_RGB_SECO").statistics
    assert seco_statistics[0] == pytest.approx([3 + 85 * 0.485, 85 * 0.229])


def test_list_weights_prints_name_encoder_and_bands(cli):
    assert cli("list weights resnet18*rgb_moco").stdout.split() == [
        *("ResNet18_Weights.SENTINEL2_RGB_MOCO", "resnet18", "B4", "B3", "B2")
    ]


def test_checkpoint_with_sentinel2_band_count_supplies_filters_of_rgb_bands(run_json):
    save_file(state_dict := timm.create_model("test_resnet", in_chans=13).state_dict(), "weights.safetensors")
    [result] = run_json(f"{OPTIONS} --dataset tiny --encoder test_resnet --weights weights.safetensors")
    actual = load_file(Path(result["path"], "weights.safetensors"))["network.encoder.model.conv1.0.weight"]
    assert torch.equal(actual, state_dict["conv1.0.weight"][:, [3, 2, 1]])
