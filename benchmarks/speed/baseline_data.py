"""Precomputes the baseline's data, outside its measured time: the crops that `run` samples by default, with flips."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.speed.baseline import BATCH_SIZE, IGNORE_INDEX
from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import TrainingData
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig

_CROP_SIZE = 128
_MAX_TILE_SIZE = 512
_NETWORK_STRIDE = 32


def compute_band_statistics(data: TrainingData) -> NDArray[np.float32]:
    """Return the [2, bands] mean and standard deviation of a sample of the training pixels."""
    values, _ = data.sample_pixels(2**17, run_length=32)
    return np.stack([values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)]).astype(np.float32)


def sample_training_crops(data: TrainingData, seed: int, steps: int) -> NDArray[np.uint8]:
    """Return the [steps * BATCH_SIZE, H, W, bands + 1] crops of a training run. The last band is the mask."""
    sampler = CropSampler(data.train, BATCH_SIZE, _CROP_SIZE, 0, seed)
    loader = BatchLoader(sampler, data.background, DeviceConfig.select("cpu"))
    batches = []
    for images, target in loader.iter_batches(range(steps)):
        masks = target.labels.where(target.labels >= 0, IGNORE_INDEX)
        batches.append(torch.cat([images.byte(), masks.byte()[..., None]], dim=3).numpy())
    return np.concatenate(batches)


def write_training_crops(data: TrainingData, directory: Path, steps: int, seed: int) -> None:
    """Write the crops of `seed`. Those of a shorter training are a prefix of them."""
    np.save(directory / f"train-{seed}.npy", sample_training_crops(data, seed, steps))


def write_validation_data(data: TrainingData, directory: Path) -> None:
    """Write the band statistics, and large tiles without overlap, which maximize context per computed pixel."""
    np.save(directory / "statistics.npy", compute_band_statistics(data))
    tiles = []
    for source in data.val:
        labels = np.where(source.label_table.plain < 0, IGNORE_INDEX, source.label_table.plain)
        for scene in source.scenes:
            height, width = scene.codes.shape
            tile_height, tile_width = _get_tile_size(height), _get_tile_size(width)
            mask = np.pad(labels[scene.codes[:]], ((0, tile_height), (0, tile_width)), constant_values=IGNORE_INDEX)
            for top, left in itertools.product(range(0, height, tile_height), range(0, width, tile_width)):
                image = scene.imagery.read_window(top, left, tile_height, tile_width)
                tile_mask = mask[top : top + tile_height, left : left + tile_width]
                tiles.append(np.dstack([image, tile_mask]).astype(np.uint8))
    np.savez(directory / "val.npz", *tiles)


def _get_tile_size(length: int) -> int:
    """Return the smallest multiple of the network's stride that covers `length` with the fewest tiles."""
    tile_count = math.ceil(length / _MAX_TILE_SIZE)
    return _NETWORK_STRIDE * math.ceil(length / tile_count / _NETWORK_STRIDE)
