"""Measures the CPU time of loading a Dubai batch with each augmentation, and that of a training step."""

import time
from collections.abc import Callable

import torch

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import BenchmarkContext
from rslossbench.training.trainer import Trainer

AUGMENTATIONS = ["flips", "scale", "rotation", "color", "cutmix", "flips+scale+rotation+color+cutmix"]


def measure_milliseconds(function: Callable[[int], object], call_count: int) -> float:
    """Return the mean CPU time of `function(step)`, after one warm-up call."""
    function(0)
    start_time = time.process_time()
    for step in range(call_count):
        function(step)
    return 1000 * (time.process_time() - start_time) / call_count


def measure_augmentations(context: BenchmarkContext) -> list[Table]:
    """Return one row for each augmentation, and one for the step."""
    torch.set_num_threads(1)
    options = {"dataset": "dubai", "model": "light-unet", "weights": "none", "loss": "ce", "batch_size": 12, "crop": 96}
    rows: list[list[Cell]] = []
    for run in context.plan_runs(**options, augment=AUGMENTATIONS):
        data, method = run.data.loaded.training_data, context.build_method(run)
        method.build_network(seed=0, for_training=False)
        loader = method.create_batch_loader(data, seed=0)
        rows.append([f"Load with `{run.config.augment}`", round(measure_milliseconds(loader.__getitem__, 40))])
    trainer = Trainer(method.network.train(), method.make_loss(data.classes), method.device_config, method.config)
    batch = loader[0]
    rows.append(["A `light-unet` step", round(measure_milliseconds(lambda _: trainer.step(*batch), 5))])
    return [Table(["Batch of 12 × 96² pixels", "CPU milliseconds on one thread"], rows)]
