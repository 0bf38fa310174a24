from pathlib import Path

import numpy as np
import pytest
import torch

from rslossbench.data.sampling import CropSampler
from rslossbench.training.batches import BatchLoader, prefetch_crops
from rslossbench.training.device import DeviceConfig

from helpers import parametrize_devices
from toy_plugin import fields, tiny
from training_helpers import load_train_sources, make_mask_loader


@pytest.mark.parametrize("margin", [0, 2])
def test_batch_loader_transforms_labels_with_images(margin):
    images, target = make_mask_loader(margin)[0]
    assert torch.equal(images[:, margin : 8 - margin, margin : 8 - margin, 0].long(), target.labels)


def test_batch_loader_applies_all_eight_symmetries():
    images, _ = make_mask_loader()[0]
    assert len(images.unique(dim=0)) == 8


@parametrize_devices
@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize(("crop", "margin"), [(16, 0), (9, 4), (1, 0), (200, 30)])
def test_iter_batches_equals_indexed_batches(device, is_cached, crop, margin, monkeypatch):
    monkeypatch.setattr(DeviceConfig, "has_free_memory", lambda self, byte_count: is_cached)
    steps = range(2, 8)
    for dataset in (fields(), tiny(Path())):
        sampler = CropSampler(load_train_sources(dataset), 5, crop, margin, 3)
        loader = BatchLoader(sampler, dataset.background, DeviceConfig.select(device))
        for step, (images, target) in zip(steps, loader.iter_batches(steps), strict=True):
            expected_images, expected_target = loader[step]
            assert np.array_equal(images.cpu(), expected_images.cpu(), equal_nan=True)
            assert images.dtype == expected_images.dtype
            assert images.device == expected_images.device
            assert torch.equal(target.mask, expected_target.mask)


@pytest.mark.parametrize("steps", [range(0), range(2), range(4, 11)])
def test_prefetch_crops_preserves_step_order(steps):
    sampler = CropSampler(load_train_sources(), 2, 8, 0, 0)
    for step, crops in zip(steps, prefetch_crops(sampler, steps), strict=True):
        assert np.array_equal(crops.images, sampler.sample_crops(step).images)
