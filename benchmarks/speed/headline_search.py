"""Finds the fewest steps with which hand-tuned torchgeo reaches the validation mIoU of torchgeo's defaults."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.records import Table, read_record
from benchmarks.speed import baseline, baseline_data
from benchmarks.speed.headline_trials import (
    SEEDS,
    VARIANT_TITLES,
    Setting,
    TrialFunction,
    TrialStore,
    describe_peer_libraries,
)
from benchmarks.speed.timing import BenchmarkContext, silence_baseline_logs

STEP_COUNTS = (100, 150, 200, 250, 300, 400, 500, 600, 800)
LR_FACTORS = (0.5, 1, 2, 4)
REFERENCE_SETTING = Setting("defaults", 800, baseline.DEFAULT_LR)
_PART_NAME = "headline-search"
_INITIAL_STEPS = 300
_MAX_GPU_WORKERS = 6


def list_settings(variant: str, steps: int) -> list[Setting]:
    """Return the setting of each of `LR_FACTORS`."""
    return [Setting(variant, steps, factor * baseline.DEFAULT_LR) for factor in LR_FACTORS]


def find_cheapest_setting(trials: TrialStore, target_miou: float) -> Setting | None:
    """Return the best setting of the smallest step count whose median mIoU reaches `target_miou`, if any does.

    The search moves from `_INITIAL_STEPS` to adjacent step counts, so it assumes that more steps do not score less.
    """

    def find_best_setting(steps: int) -> Setting | None:
        settings = list_settings("tuned", steps)
        trials.run_missing(product(settings, SEEDS))
        best = max(settings, key=trials.get_median)
        return best if trials.get_median(best) >= target_miou else None

    index = STEP_COUNTS.index(_INITIAL_STEPS)
    if not (selected := find_best_setting(_INITIAL_STEPS)):
        return next(filter(None, map(find_best_setting, STEP_COUNTS[index + 1 :])), None)
    while index > 0 and (cheaper := find_best_setting(STEP_COUNTS[index - 1])):
        index, selected = index - 1, cheaper
    return selected


def read_search_result() -> tuple[float, Setting]:
    """Return the target mIoU and the selected setting that `search_peer_settings` stored."""
    record = read_record(_PART_NAME)
    if record is None or not isinstance(record.result, list):
        raise SystemExit(f"The part {_PART_NAME} has no result. Run `python -m benchmarks {_PART_NAME}` first.")
    data = record.result[0].data
    if data["selected"] is None:
        raise SystemExit(f"No setting of the part {_PART_NAME} reaches the target mIoU of {data['target_miou']}.")
    return data["target_miou"], Setting(**data["selected"])


def search_peer_settings(context: BenchmarkContext) -> list[Table]:
    """Measure the target mIoU, and search the settings of hand-tuned torchgeo."""
    directory = context.directory / _PART_NAME / context.device / describe_peer_libraries()
    with _start_workers(directory, context.device, partial(_run_peer_trial, directory, context.device)) as trials:
        data = context.plan_run(dataset="dubai").data.loaded.training_data
        baseline_data.write_validation_data(data, directory)
        with ThreadPoolExecutor() as threads:
            list(threads.map(partial(baseline_data.write_training_crops, data, directory, max(STEP_COUNTS)), SEEDS))
        # The first trials of the search occupy the workers that the long reference trials leave idle.
        initial_settings = list_settings("tuned", _INITIAL_STEPS)
        trials.run_missing(product([REFERENCE_SETTING, *initial_settings], SEEDS))
        target_miou = trials.get_median(REFERENCE_SETTING)
        selected = find_cheapest_setting(trials, target_miou)
    for path in directory.glob("train-*.npy"):
        path.unlink()
    return [_create_table(trials, target_miou, selected)]


@contextmanager
def _start_workers(directory: Path, device: str, run_trial: TrialFunction) -> Iterator[TrialStore]:
    """Yield a store whose trials run in worker processes. One process cannot occupy a GPU."""
    thread_count = 1 if device == "cuda" else torch.get_num_threads()
    worker_count = min(_MAX_GPU_WORKERS, os.cpu_count() or 1) if device == "cuda" else 1
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize, (thread_count,)) as pool:

        def map_unordered(function: Callable[[Any], Any], values: Iterable[Any]) -> Iterator[Any]:
            return (future.result() for future in as_completed([pool.submit(function, value) for value in values]))

        for _ in range(worker_count):
            pool.submit(int)  # starts a worker, whose imports then overlap the preparation of the data
        yield TrialStore(directory, run_trial, map_unordered)


def _initialize(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    silence_baseline_logs()


def _run_peer_trial(directory: Path, device: str, setting: Setting, seed: int) -> dict[str, float]:
    variant, steps, lr = setting
    miou = baseline.train_and_validate(variant, directory, seed, steps, lr, device, is_timed=False)
    return {"val_miou": round(miou, 4)}


def _create_table(trials: TrialStore, target_miou: float, selected: Setting | None) -> Table:
    """Return the mIoU of each seed by step count and learning rate, with the selected setting in bold."""

    def format_cell(setting: Setting) -> str:
        return f"**{trials.format_scores(setting)}**" if setting == selected else trials.format_scores(setting)

    rows: list[list[str | int]] = [
        [VARIANT_TITLES[variant], steps, *map(format_cell, list_settings(variant, steps))]
        for variant, steps in sorted({(record["variant"], record["steps"]) for record in trials.records})
    ]
    columns = [
        f"Target mIoU {target_miou:.3f}",
        "Steps",
        *(f"lr {factor * baseline.DEFAULT_LR:g}" for factor in LR_FACTORS),
    ]
    data = {"target_miou": target_miou, "selected": selected and selected._asdict(), "trials": trials.records}
    return Table(columns, rows, data | {"libraries": describe_peer_libraries()})
