"""Synthetic terrain, and chips without a georeference whose true positions are known."""

import itertools

import numpy as np
from scipy import ndimage

from helpers import FULL_LABELS, write_raster


def make_terrain(seed, size=160):
    """Return an RGB image with spatially correlated texture, so that adjacent chips resemble each other."""
    rng = np.random.default_rng(seed)
    layers = [ndimage.gaussian_filter(rng.normal(size=(size, size)), sigma) for sigma in (0.8, 2, 6)]
    luminance = sum(layer / layer.std() for layer in layers)
    return (128 + 18 * luminance[..., None] + rng.normal(0, 2, (size, size, 3))).clip(0, 255).astype(np.uint8)


def make_grid_boxes(size, chip_size, stride):
    """Return (top, left, height, width) boxes. The last row and column are shifted to end at the image's edge."""
    starts = sorted({*range(0, size - chip_size, stride), size - chip_size})
    return [(top, left, chip_size, chip_size) for top, left in itertools.product(starts, repeat=2)]


class ChipWriter:
    """Writes fully labelled chips under random names, and records the index of each pixel in its parent image."""

    def __init__(self):
        self.pixel_indices = {}
        self._rng = np.random.default_rng(0)

    def write_source(self, name, image, boxes, suffix="png", augment=False, convert=lambda chip: chip, **options):
        """Return the source's entry for a dataset file. `options` go to the image writer."""
        indices = np.arange(image.shape[0] * image.shape[1]).reshape(image.shape[:2])
        for top, left, height, width in boxes:
            arrays = [array[top : top + height, left : left + width] for array in (image, indices)]
            if augment:
                turn_count, step = self._rng.integers(4), self._rng.choice([1, -1])
                arrays = [np.rot90(array, turn_count)[::step] for array in arrays]
            stem = self._rng.bytes(4).hex()
            chip, self.pixel_indices[stem] = convert(arrays[0].copy()), arrays[1]
            write_raster(f"{name}/gt/{stem}.png", np.ones(chip.shape[:2], np.uint8))
            if suffix == "npy":
                np.save(f"{name}/{stem}.npy", chip)
            else:
                write_raster(f"{name}/{stem}.{suffix}", chip, **options)
        return {"name": name, "images": f"{name}/*.{suffix}", "masks": f"{name}/gt/*.png", "labels": FULL_LABELS}

    def compute_coverage(self, data, split, size=160):
        """Return how often `split` labels each pixel of the parent image."""
        counts = np.zeros(size * size, int)
        for decoder, scene in data.get_decoded_scenes(split).items():
            np.add.at(counts, self.pixel_indices[decoder.scene.name][scene.codes[:, :] > 0], 1)
        return counts.reshape(size, size)
