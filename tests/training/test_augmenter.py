import random
from pathlib import Path

import numpy as np
import pytest
import torch

from rslossbench import Unsuitable, UserError
from rslossbench.augmentations.color import Color
from rslossbench.augmentations.geometric import Scale
from rslossbench.augmentations.mixing import CutMix
from rslossbench.augmentations.resampling import resample_windows
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.sampling import CropSampler
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig

from augmentation_helpers import FULL_CHAIN, create_loader
from helpers import parametrize_devices
from toy_plugin import fields

USER_SOURCE = """
import random, numpy, torch

def add_noise(images, target):
    return images + torch.randn_like(images) + numpy.random.rand() + random.random(), target

def standardize(images, target, band_mean, band_std, gain=1.0):
    return gain * (images - band_mean) / band_std, target

def drop_target(images, target):
    return images
"""


@pytest.fixture
def data():
    Path("user.py").write_text(USER_SOURCE)
    return LoadedDataset(fields(), ["hsi", "lidar"]).training_data


def assert_equal_batches(actual, expected):
    tensors = [[images, *target.get_tensors().values()] for images, target in (actual, expected)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True)


@parametrize_devices
@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize(("crop", "margin"), [(16, 0), (9, 4), (64, 2)])
def test_augmented_batch_depends_only_on_seed_and_step(data, device, is_cached, crop, margin, monkeypatch):
    monkeypatch.setattr(DeviceConfig, "has_free_memory", lambda self, byte_count: is_cached)
    chain, steps = f"{FULL_CHAIN}+user.py:add_noise", range(2, 5)
    loader, other_loader = (
        create_loader(data, chain, crop=crop, margin=margin, batch_size=3, device=device) for _ in range(2)
    )
    for step, batch in reversed(list(zip(steps, loader.iter_batches(steps), strict=True))):
        for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
            seed_generator(step)
        assert_equal_batches(batch, other_loader[step])


def test_augmenter_restores_global_generators(data):
    def sample_numbers(action):
        for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
            seed_generator(0)
        action()
        return torch.rand(()).item(), np.random.rand(), random.random()

    loader = create_loader(data, f"{FULL_CHAIN}+user.py:add_noise")
    assert sample_numbers(lambda: loader[0]) == sample_numbers(lambda: None)


def test_random_numbers_differ_between_steps_and_seeds(data):
    offsets = [
        (create_loader(data, "user.py:add_noise", seed=seed)[step][0] - create_loader(data, "none", seed=seed)[step][0])
        for seed, step in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len({round(offset.nanmean().item(), 3) for offset in offsets}) == 3


@pytest.mark.parametrize("augment", ["flips", "none"])
def test_flips_and_none_equal_the_sampler_alone(data, augment):
    sampler = CropSampler(data.train, 8, 16, 0, 0, applies_symmetries=augment == "flips")
    assert_equal_batches(create_loader(data, augment)[3], BatchLoader(sampler, None, DeviceConfig.select("cpu"))[3])


def test_adding_an_augmentation_keeps_the_random_numbers_of_the_others(data):
    (images, target), (chain_images, chain_target) = (
        create_loader(data, chain)[1] for chain in ("flips+scale+rotation", FULL_CHAIN)
    )
    assert torch.equal(chain_target.codes, target.codes)
    torch.testing.assert_close(chain_images[..., -1], images[..., -1], rtol=0, atol=0, equal_nan=True)  # lidar


def test_function_receives_training_statistics_and_options(data):
    values, _ = data.sample_pixels(4096)
    expected = 2 * (create_loader(data, "none")[0][0].numpy() - values.mean(axis=0)) / values.std(axis=0)
    images, _ = create_loader(data, "user.py:standardize", {"gain": 2})[0]
    np.testing.assert_allclose(images, expected, atol=1e-4)


def test_built_in_augmentations_read_no_device_value_on_the_host():
    """Meta tensors have no values, so an operation that would synchronize with a GPU raises an exception."""
    windows, ones = torch.empty(4, 24, 24, 3, device="meta"), torch.ones(3, device="meta")
    images, codes = resample_windows(windows, windows[..., 0].byte(), Scale().sample_matrices(4), context=4)
    images, _ = Color(ones, ones, {"rgb": 3})(images, None)
    assert all(tensor.is_meta for tensor in (images, codes, CutMix().sample_origins(images, None)))


@pytest.mark.parametrize(
    ("augment", "options", "error", "message"),
    [
        ("color+rotation", {"crop": 1}, Unsuitable, "'rotation' needs a --crop above 1"),
        ("cutmix", {"batch_size": 1}, Unsuitable, "'cutmix' needs a --batch-size above 1"),
        ("scale", {"options": {"minimum": 2}}, UserError, "scale.maximum must be from 2 to 4, not 1.55"),
        ("user.py:drop_target", {}, UserError, r"must return \(images, target\) .* not float32 \[8, 16, 16, 13\]"),
    ],
)
def test_augmenter_rejects_invalid_configuration(data, augment, options, error, message):
    with pytest.raises(error, match=message):
        create_loader(data, augment, **options)[0]
