"""Times the complete commands that reach the validation mIoU of torchgeo's defaults."""

import json
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.records import Cell, Table
from benchmarks.speed import baseline, baseline_data
from benchmarks.speed.headline_search import STEP_COUNTS, read_search_result
from benchmarks.speed.headline_trials import (
    PRESET_VARIANT,
    SEEDS,
    VARIANT_TITLES,
    Setting,
    TrialStore,
    describe_peer_libraries,
)
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext, run_command
from rslossbench.config import PRESETS

_PRESET_OPTIONS: dict[str, object] = {"dataset": "dubai", "preset": "fast", "score": "val"}
_COLUMNS = ("Configuration", "Steps", "Learning rate", "mIoU by seed", "Median mIoU", "Seconds by seed", "Median (s)")


def measure_time_to_accuracy(context: BenchmarkContext) -> list[Table]:
    """Time the peer's selected setting, and `--preset fast` with ever more steps until it reaches the target mIoU."""
    target_miou, peer_setting = read_search_result()
    trials = TrialStore(context.get_run_directory("headline"), partial(_time_preset_command, context))
    settings = []
    for steps in STEP_COUNTS:
        settings.append(Setting(PRESET_VARIANT, steps, PRESETS["fast"]["lr"]))
        trials.run_missing(product(settings, SEEDS))
        if trials.get_median(settings[-1]) >= target_miou:
            break
    # The peer's trial does not depend on the commit, nor its time on the seed. The search has its other seeds.
    peer_directory = context.directory / "headline-peer" / context.device / describe_peer_libraries()
    peer_trials = TrialStore(peer_directory, partial(_time_peer_command, context))
    peer_trials.run_missing([(peer_setting, SEEDS[0])])
    seconds = trials.get_median(settings[-1], "seconds")
    rows = [
        [*_create_row(store, setting, target_miou), f"{store.get_median(setting, 'seconds') / seconds:.1f}"]
        for store, setting in [*((trials, setting) for setting in settings), (peer_trials, peer_setting)]
    ]
    return [Table([*_COLUMNS, "Relative time"], rows, peer_trials.records + trials.records)]


def _time_peer_command(context: BenchmarkContext, setting: Setting, seed: int) -> dict[str, float]:
    data = context.plan_run(dataset="dubai").data.loaded.training_data
    with TemporaryDirectory(dir=context.directory) as directory_name:
        directory = Path(directory_name)
        baseline_data.write_validation_data(data, directory)
        baseline_data.write_training_crops(data, directory, setting.steps, seed)
        arguments = [setting.variant, directory, seed, setting.steps, setting.lr, context.device]
        seconds = context.time_call(partial(run_command, sys.executable, "-m", baseline.__name__, *arguments))
        miou = json.loads((directory / "score.json").read_text())
    return {"val_miou": round(miou, 4), "seconds": round(seconds, 1)}


def _time_preset_command(context: BenchmarkContext, setting: Setting, seed: int) -> dict[str, float]:
    options = _PRESET_OPTIONS | {"steps": setting.steps, "lr": setting.lr, "seed": seed, "device": context.device}
    arguments = [*(f"--{name}={value}" for name, value in options.items()), "--out", context.make_empty_directory()]
    start_time = time.perf_counter()
    [run] = json.loads(run_command(*CLI_COMMAND, "run", *arguments, "--json"))
    return {"val_miou": round(run["val_metrics"]["miou"], 4), "seconds": round(time.perf_counter() - start_time, 1)}


def _create_row(trials: TrialStore, setting: Setting, target_miou: float) -> list[Cell]:
    miou = trials.get_median(setting)
    return [
        VARIANT_TITLES[setting.variant],
        setting.steps,
        f"{setting.lr:g}",
        trials.format_scores(setting),
        f"{miou:.3f}" if miou >= target_miou else f"{miou:.3f}, below the target of {target_miou:.3f}",
        ", ".join(f"{seconds:.0f}" for seconds in trials.get_values(setting, "seconds").values()),
        round(trials.get_median(setting, "seconds")),
    ]
