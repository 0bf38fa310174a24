"""Small components that use the public interface as a third party's would."""

import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rslossbench
from rslossbench import Dataset, Recipe, Scene, Source

from helpers import CLASSES, FULL_LABELS, make_block_mask, make_separable_scene

RECIPE = Recipe(model="pixel", weights="none", steps=40, batch_size=4, crop=16, lr=0.1)
SEEN = []
STATES = []


def tiny(root: Path, seed: int = 0, rows: int = 40, columns: int = 48):
    rng = np.random.default_rng(seed)
    sources = [
        Source(
            split,
            split,
            [make_separable_scene(f"{split}{index}", rng, (rows, columns)) for index in range(4)],
            FULL_LABELS,
        )
        for split in ("train", "val", "test")
    ]
    return Dataset(CLASSES, sources, RECIPE, synthetic=True)


def from_files(root: Path):
    sources = [
        Source(split, split, [Scene(split, {"rgb": root / f"{split}.png"}, root / f"{split}-mask.png")], FULL_LABELS)
        for split in ("train", "test")
    ]
    return Dataset(CLASSES, sources, RECIPE)


def fields():
    """Like Trento: one scene, two modalities, 60 training pixels, no background. Each modality has one bit."""
    rng = np.random.default_rng(0)
    truth = make_block_mask(rng, (50, 70), count=4, size=10)
    hsi = ((truth % 2)[..., None] * 3000.0 + rng.integers(500, size=(50, 70, 12))).astype(np.uint16)
    lidar = (truth // 2 * 5 + rng.random((50, 70))).astype(np.float32)
    lidar[20:24, 30:34] = np.nan
    train = np.zeros(truth.size, np.uint8)
    train_indices = rng.choice(np.flatnonzero(np.isfinite(lidar)), 60, replace=False)
    train[train_indices] = truth.ravel()[train_indices] + 1
    classes = ["apples", "vines", "roofs", "woods"]
    labels = {0: "ignore", **dict(enumerate(classes, start=1))}
    sources = [
        Source(split, split, [Scene("field", {"hsi": hsi, "lidar": lidar}, mask)], labels)
        for split, mask in (("train", train.reshape(truth.shape)), ("test", truth + 1))
    ]
    return Dataset(classes, sources, RECIPE, synthetic=True)


class NearestMean:
    """An estimator."""

    def fit(self, data, seed):
        values, labels = data.sample_pixels(5000, seed)
        means = np.stack([values[labels == index].mean(axis=0) for index in range(len(data.classes))])
        self.arrays = {"means": means, "scale": values.std(axis=0)}

    def predict(self, imagery):
        offsets = (imagery[:, :][:, :, None] - self.arrays["means"]) / self.arrays["scale"]
        return (offsets**2).sum(axis=-1).argmin(axis=-1)

    def state(self):
        return self.arrays

    def restore(self, state):
        self.arrays = state


class Spy(nn.Module):
    """A plain torch loss that records its inputs, prints, and consumes random numbers."""

    def __init__(self, draws: int = 0):
        super().__init__()
        torch.rand(draws)

    def forward(self, logits, target):
        print("a line from a plugin")
        SEEN.append((logits.detach().clone(), target.labels))
        return nn.functional.cross_entropy(logits, target.labels)


class Swapping(nn.Module):
    """Swaps the bands that separate buildings from roads, so that the network learns wrong classes."""

    def prepare(self, images, target, state):
        STATES.append((state.step, state.steps, state.fully_labelled))
        return images[..., [0, 2, 1]], target

    def forward(self, logits, target):
        return nn.functional.cross_entropy(logits, target.labels)


class Faulty(nn.Module):
    """Fails at call number `call`, which by default is after the preflight check."""

    def __init__(self, how: str, call: int = 3):
        super().__init__()
        self.how, self.calls = how, 3 - call

    def forward(self, logits, target):
        self.calls += target.num_classes > 0
        if self.calls == 3 and self.how == "interrupt":
            raise KeyboardInterrupt
        if self.calls == 3 and self.how == "raise":
            raise RuntimeError("a bug in the loss")
        if self.calls == 3 and self.how == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.calls == 3 and self.how == "exit":
            sys.exit(0)
        if self.calls == 3 and self.how in ("SIGSEGV", "SIGKILL"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), getattr(signal, self.how))
        return logits.mean() * (float("nan") if self.calls == 3 else 1)


def pixel(bands, classes, hidden: int = 16):
    return nn.Sequential(nn.Conv2d(bands, hidden, 1), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(hidden, classes, 1))


class GraphBreak(nn.Module):
    def __init__(self, bands, classes, hidden: int = 16):
        super().__init__()
        self.first, self.last = nn.Conv2d(bands, hidden, 1), nn.Conv2d(hidden, classes, 1)

    def forward(self, images):
        features = self.first(images)
        torch._dynamo.graph_break()
        return self.last(features)


def patch(bands, classes, crop):
    return nn.Sequential(nn.Flatten(), nn.Linear(bands * crop**2, classes))


@rslossbench.hookimpl
def register_losses(register):
    register("spy", Spy)
    register("swapping", Swapping)
    register("faulty", "toy_plugin:Faulty")


@rslossbench.hookimpl
def register_models(register):
    register("pixel", pixel)
    register("patch", patch)
    register("graph-break", GraphBreak)
    register("unpadded", lambda bands, classes: nn.Conv2d(bands, classes, 5))
    register("strided", lambda bands, classes: nn.Conv2d(bands, classes, 2, stride=2))
    register("nearest-mean", NearestMean)


@rslossbench.hookimpl
def register_datasets(register):
    register("tiny", tiny)
    register("fields", fields)
    register("from-files", from_files)
