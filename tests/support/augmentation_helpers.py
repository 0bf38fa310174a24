"""Batch loaders with augmentations."""

from functools import partial

from rslossbench.config import RunConfig
from rslossbench.data.sampling import CropSampler
from rslossbench.training.augmenter import Augmenter
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig

FULL_CHAIN = "flips+scale+rotation+color+cutmix"


def create_loader(data, augment, options=None, *, crop=16, margin=0, batch_size=8, seed=0, device="cpu"):
    config = RunConfig(augment=augment, crop=crop, batch_size=batch_size, options={"augment": options or {}})
    device_config = DeviceConfig.select(device)
    augmenter = Augmenter.from_config(config, data.bands, partial(data.sample_training_pixels, 4096), device_config)
    sampler = CropSampler(data.train, batch_size, crop, margin, seed)
    return BatchLoader(sampler, data.background, device_config, augmenter)
