"""A replacement for toy_plugin in tests that start processes. It imports torch only when a run needs it."""

import atexit
import multiprocessing
import os
import resource
import signal
import sys
import time
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

import rslossbench
from rslossbench import Dataset, Recipe, Scene, Source
from rslossbench.registry.registry import get_registry

CLASSES = ["background", "building", "road"]
ESTIMATOR_OPTIONS = "--dataset tiny --model stub"


def install_process_plugin():
    """Point the entry point of the current test's toy-plugin distribution to this module."""
    from helpers import write_distribution

    write_distribution(Path(distribution("toy-plugin").locate_file("")), "toy-plugin", __name__)
    get_registry.cache_clear()


def get_statuses(results):
    return [result["status"] for result in results]


def make_tiny_dataset(rows: int = 20, columns: int = 24, load_fault: str = "ok"):
    """Return one scene per split, in which each class is bright in one band. `load_fault` applies only in a worker."""
    if multiprocessing.parent_process():
        trigger_fault(load_fault)
    rng = np.random.default_rng(0)
    sources = []
    for split in ("train", "val", "test"):
        mask = rng.integers(3, size=(rows // 4, columns // 4), dtype=np.uint8).repeat(4, axis=0).repeat(4, axis=1)
        image = (np.eye(3)[mask] * 150 + rng.integers(60, size=(*mask.shape, 3))).astype(np.uint8)
        sources.append(Source(split, split, [Scene(split, {"rgb": image}, mask)], dict(enumerate(CLASSES))))
    recipe = Recipe(model="pixel", weights="none", steps=40, batch_size=4, crop=16, lr=0.1)
    return Dataset(CLASSES, sources, recipe, synthetic=True)


def make_pixel_network(bands, classes):
    from torch import nn

    return nn.Sequential(nn.Conv2d(bands, 16, 1), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(16, classes, 1))


def trigger_fault(fault):
    if fault == "raise":
        raise RuntimeError("a bug in the model")
    if fault == "invalid":
        raise rslossbench.UserError("an invalid option")
    if fault == "memory":
        np.empty(2**60, np.uint8)
    if fault == "exit":
        sys.exit(0)
    if fault.startswith("SIG"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), getattr(signal, fault))


class FitBarrier:
    """Blocks `StubEstimator.fit` until `release`, in processes whose environment has FIT_BARRIER_DIRECTORY."""

    def __init__(self, directory):
        self.directory = Path(directory)

    @classmethod
    def install(cls, monkeypatch):
        """Return a barrier that applies to this process and to the processes that it starts afterwards."""
        barrier = cls(Path("fit-barrier").absolute())
        barrier.directory.mkdir()
        monkeypatch.setenv("FIT_BARRIER_DIRECTORY", str(barrier.directory))
        return barrier

    def wait_for_release(self):
        (self.directory / f"{os.getpid()}.pid").touch()
        while not (self.directory / "released").exists():
            time.sleep(0.02)

    def get_blocked_pids(self):
        return {int(path.stem) for path in self.directory.glob("*.pid")}

    def release(self):
        (self.directory / "released").touch()


class StubEstimator:
    """A nearest-mean classifier that prints, sleeps, and triggers `fault` in the preflight check or in `fit`."""

    def __init__(self, fault: str = "ok", stage: str = "fit", fit_seconds: float = 0):
        self.fault, self.fit_seconds = fault, fit_seconds
        if stage == "preflight":
            trigger_fault(fault)

    def fit(self, data, seed):
        print("a line from a plugin")
        trigger_fault(self.fault)
        if barrier_directory := os.environ.get("FIT_BARRIER_DIRECTORY"):
            FitBarrier(barrier_directory).wait_for_release()
        time.sleep(self.fit_seconds)
        values, labels = data.sample_pixels(100, seed)
        self.means = np.stack([values[labels == index].mean(axis=0) for index in range(len(data.classes))])

    def predict(self, imagery):
        return ((imagery[:, :][:, :, None] - self.means) ** 2).sum(axis=-1).argmin(axis=-1)

    def state(self):
        return {"means": self.means}

    def restore(self, state):
        self.means = state["means"]


class PauseOnce:
    """A listener that blocks the first attempt of each run at step 20, after it creates paused-LOSS."""

    @rslossbench.hookimpl
    def step_finished(self, run, step):
        marker_path = Path(f"paused-{run.config['loss']}")
        if step >= 20 and not marker_path.exists():
            marker_path.touch()
            time.sleep(600)


class CleanupRecorder:
    """A listener that creates the file `started`, and the file `cleaned` if its process exits normally."""

    @rslossbench.hookimpl
    def run_started(self):
        atexit.register(Path("cleaned").touch)
        Path("started").touch()


@rslossbench.hookimpl
def register_datasets(register):
    register("tiny", make_tiny_dataset)


@rslossbench.hookimpl
def register_losses(register):
    register("faulty", "toy_plugin:Faulty")


@rslossbench.hookimpl
def register_models(register):
    register("pixel", make_pixel_network)
    register("stub", StubEstimator)


@rslossbench.hookimpl
def register_listeners(register):
    register("pause-once", PauseOnce)
    register("cleanup-recorder", CleanupRecorder)
