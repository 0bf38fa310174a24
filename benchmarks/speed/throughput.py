"""Times the training steps of one network on the same batches, including data loading."""

import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from benchmarks.records import Cell, Table
from benchmarks.speed import baseline, baseline_data, synthetic
from benchmarks.speed.timing import BenchmarkContext
from rslossbench.training.device import DeviceConfig

# By device: the steps per timed interval, the number of warmup intervals, and the number of measured intervals.
_SCHEDULES = {"cpu": (1, 2, 4), "cuda": (10, 2, 5)}


def _measure_case(context: BenchmarkContext, title: str, dataset: object, encoder: str, is_main: bool) -> list[Cell]:
    """Return a row. Only the main case is timed twice, and with the baseline that takes a minute to compile."""
    interval_steps, warmup_count, interval_count = _SCHEDULES[context.device]
    steps = interval_steps * (warmup_count + interval_count)
    run = context.plan_run(dataset=dataset, encoder=encoder, weights="none", loss="ce", steps=steps)
    data = replace(run.data.loaded.training_data, val=[])
    crops = baseline.CropDataset(
        baseline_data.sample_training_crops(data, 0, steps), baseline_data.compute_band_statistics(data)
    )
    task_options = {
        "backbone": f"tu-{encoder}",
        "weights": None,
        "num_classes": len(data.classes),
        "in_channels": sum(data.bands.values()),
    }
    timestamps: list[float] = []

    def record_rslossbench_step(*_: Any) -> None:
        timestamps.append(time.perf_counter())  # on CUDA, called whenever the device has finished ten more steps

    def record_baseline_step(trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % interval_steps == 0:
            timestamps.append(context.read_clock())

    def time_steps(variant: str) -> list[float]:
        timestamps.clear()
        if variant == "rslossbench":
            replace(context.build_method(run), on_step=record_rslossbench_step).fit(data, seed=0)
        else:
            callbacks = [LambdaCallback(on_train_batch_end=record_baseline_step)]
            task, trainer = baseline.create_task_and_trainer(
                variant, context.directory, context.device, task_options, callbacks=callbacks, **baseline.QUIET_OPTIONS
            )
            task.monitor = "train_loss"  # for the default scheduler, since there is no validation
            trainer.fit(task, DataLoader(crops, baseline.BATCH_SIZE))
        return list(np.diff(timestamps[warmup_count - 1 :]) / interval_steps)

    variants = ["rslossbench", "defaults", "tuned", *(["compiled"] if is_main else [])]
    rounds = [[time_steps(variant) for variant in variants] for _ in range(2 if is_main else 1)]
    step_ms, *baselines = (1000 * statistics.median(np.concatenate(samples)) for samples in zip(*rounds, strict=True))
    cells = [f"{baseline_ms:,.1f} ({baseline_ms / step_ms:.2f}×)" for baseline_ms in baselines]
    precision = DeviceConfig.select(context.device).precision
    return [title, encoder, precision, f"{step_ms:,.1f}", *cells, *([] if is_main else ["not measured"])]


def measure_step_time(context: BenchmarkContext) -> list[Table]:
    """Return the milliseconds per training step of rslossbench and of each baseline."""
    rows = [_measure_case(context, "Dubai", "dubai", "resnet18", is_main=True)]
    if context.device == "cpu":
        dataset = synthetic.ensure_dataset(context.directory, 10, 512, band_count=13, num_classes=20)
        cases = [("Dubai", "dubai", "mobilenetv3_large_100"), ("Synthetic, 13 bands, 20 classes", dataset, "resnet18")]
        rows += [_measure_case(context, *case, is_main=False) for case in cases]
    baseline_columns = ["torchgeo's defaults (ms)", "Hand-tuned (ms)", "Compiled (ms)"]
    return [Table(["Data", "Encoder", "Precision", "rslossbench (ms)", *baseline_columns], rows)]
