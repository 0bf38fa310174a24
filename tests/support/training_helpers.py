"""Small inputs for the tests of the training loop."""

from pathlib import Path

import numpy as np

from rslossbench.data.loading import LoadedDataset
from rslossbench.data.sampling import CropSampler
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig

from helpers import make_block_mask, make_training_data
from toy_plugin import tiny


def load_train_sources(dataset=None):
    """Return the training sources of `dataset`, which defaults to `tiny`."""
    dataset = dataset or tiny(Path())
    return LoadedDataset(dataset, dataset.modalities).training_data.train


def make_mask_loader(margin=0):
    """Return a loader of 8×8 crops whose only band equals the label, so that a misaligned label is detectable."""
    mask = make_block_mask(np.random.default_rng(0), (8, 8), size=1)
    sampler = CropSampler(make_training_data(mask, mask).train, 64, 8, margin, seed=0)
    return BatchLoader(sampler, 0, DeviceConfig.select("cpu"))
