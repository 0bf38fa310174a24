"""Generated scenes in the layouts of the hyperspectral datasets."""

from pathlib import Path

import numpy as np
from scipy.io import savemat

from helpers import make_block_mask


def generate_scene(shape=(40, 56), bands=63, classes=6, seed=0):
    """Return fields of 8×8 pixels. The cube separates odd classes from even ones, and the heights the pairs."""
    rng = np.random.default_rng(seed)
    fields = np.resize(np.arange(classes), (-(-shape[0] // 8), -(-shape[1] // 8)))
    fields = rng.permuted(fields.ravel()).reshape(fields.shape)
    truth = (fields.repeat(8, axis=0).repeat(8, axis=1)[: shape[0], : shape[1]] + 1).astype(np.uint8)
    hsi = rng.random((2, bands))[truth % 2] * 2000 + rng.normal(500, 50, (*shape, bands))
    lidar = (truth - 1) // 2 * 5 + rng.random(shape)
    train = truth * (make_block_mask(rng, shape, count=4, size=2) == 0)
    return {"hsi": hsi.astype(np.float32), "lidar": lidar.astype(np.float32), "all": truth, "train": train}


def write_mat(path, variable, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {variable: array})


def write_trento(directory="data/trento", **options):
    """Write a generated scene in the layout of the Trento download."""
    scene = generate_scene(**options)
    write_mat(f"{directory}/Italy_hsi.mat", "data", scene["hsi"])
    write_mat(f"{directory}/Italy_lidar.mat", "data", np.dstack([scene["lidar"], scene["all"]]))
    write_mat(f"{directory}/TRLabel.mat", "TRLabel", scene["train"])
    write_mat(f"{directory}/TSLabel.mat", "TSLabel", scene["all"] * (scene["train"] == 0))
    return scene
