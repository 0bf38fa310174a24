"""What the dates of a stack mean for pretrained weights and for augmentations."""

from functools import wraps
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file

from rslossbench.augmentations.color import Color

from torchgeo_helpers import write_levir


def test_run_on_two_dates_shares_pretrained_filters_and_jitters_each_date_apart(run_json, monkeypatch):
    groupings, initialize = [], Color.__init__

    def record_modalities(self, band_mean, band_std, modalities):
        groupings.append(modalities)
        initialize(self, band_mean, band_std, modalities)

    monkeypatch.setattr(Color, "__init__", wraps(initialize)(record_modalities))
    write_levir("data/torchgeo/LEVIRCD")
    save_file(state_dict := timm.create_model("test_resnet", in_chans=13).state_dict(), "weights.safetensors")
    [result] = run_json(
        "--dataset torchgeo:LEVIRCD --model light-unet --set model.depth=2 --crop 16 --steps 1 --batch-size 2 "
        "--freeze encoder --encoder test_resnet --weights weights.safetensors --augment color"
    )
    actual = load_file(Path(result["path"], "weights.safetensors"))["network.encoder.model.conv1.0.weight"]
    assert torch.equal(actual, state_dict["conv1.0.weight"][:, [3, 2, 1, 3, 2, 1]] / 2)
    assert groupings[-1] == {"image@t1": 3, "image@t2": 3}
