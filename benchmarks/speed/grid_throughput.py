"""Times a grid of U-Nets on Dubai with the default parallelism, against sequential runs of the baseline."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Subset

import rslossbench
from benchmarks.records import Cell, Table
from benchmarks.speed import baseline, baseline_data
from benchmarks.speed.timing import BenchmarkContext
from rslossbench.runs.executor_session import reuse_workers

_STEPS = 400
_GRID_OPTIONS: dict[str, Any] = {"dataset": "dubai", "model": "unet", "score": "val"}
_LOSSES = ("ce", "ca", "marginal", "dice")
_SEEDS_BY_ROUND = (range(3), range(3, 7))
_BASELINE_WARMUP_STEPS = 10


def _time_round(context: BenchmarkContext, seeds: range) -> float:
    """Return the seconds of one call of `rslossbench.run`, which also validates and writes the run directories."""
    start_time = context.read_clock()
    results = rslossbench.run(
        **_GRID_OPTIONS,
        loss=_LOSSES,
        seed=seeds,
        steps=_STEPS,
        device=context.device,
        out=context.make_empty_directory(),
        progress=False,
    )
    if set(results.status) != {"finished"}:
        raise SystemExit(f"A run failed: {set(results.reason)}")
    return context.read_clock() - start_time


def _run_baseline(context: BenchmarkContext, variant: str, crops: baseline.CropDataset, steps: int) -> None:
    task, trainer = baseline.create_task_and_trainer(
        variant, context.directory, context.device, **baseline.QUIET_OPTIONS
    )
    loader = DataLoader(Subset(crops, range(steps * baseline.BATCH_SIZE)), baseline.BATCH_SIZE)
    trainer.fit(task, loader, baseline.create_validation_loader(context.directory))


def measure_grid_throughput(context: BenchmarkContext) -> list[Table]:
    """Return the seconds per run of two rounds that share their workers, as the rounds of a tuned suite do.

    Each baseline's time is that of one run after a warm-up, so it excludes compilation and autotuning.
    """
    with reuse_workers():
        round_seconds = [_time_round(context, seeds) for seeds in _SEEDS_BY_ROUND]
    run_counts = [len(_LOSSES) * len(seeds) for seeds in _SEEDS_BY_ROUND]

    context = replace(context, directory=context.make_empty_directory())
    data = context.plan_run(**_GRID_OPTIONS).data.loaded.training_data
    baseline_data.write_validation_data(data, context.directory)
    crops = baseline.CropDataset(
        baseline_data.sample_training_crops(data, 0, _STEPS), baseline_data.compute_band_statistics(data)
    )
    baseline_seconds = []
    for variant in ("tuned", "compiled"):
        _run_baseline(context, variant, crops, _BASELINE_WARMUP_STEPS)
        baseline_seconds.append(context.time_call(partial(_run_baseline, context, variant, crops, _STEPS)))

    def make_row(title: str, seconds: float) -> list[Cell]:
        comparisons = [f"{other_seconds:.2f} ({other_seconds / seconds:.1f}×)" for other_seconds in baseline_seconds]
        return [title, seconds, 1000 * seconds / _STEPS, *comparisons]

    columns = [f"Runs of {_STEPS} steps, with validation", "Seconds per run", "ms per step", "Hand-tuned", "Compiled"]
    rows = [
        make_row(f"All {sum(run_counts)}, including the workers' startup", sum(round_seconds) / sum(run_counts)),
        make_row(f"The last {run_counts[-1]}, on started workers", round_seconds[-1] / run_counts[-1]),
    ]
    return [Table(columns, rows)]
