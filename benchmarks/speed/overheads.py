"""Measures the time that commands spend outside fitting and predicting, and the gain from dividing the cores."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext, run_command

_IMPORT_TORCH_COMMAND: list[object] = [sys.executable, "-c", "import torch"]
_TIMED_ROUND_COUNT = 3
_SINGLE_RUN_OPTIONS = "--loss ca --model unet --dataset dubai --labels disjoint"
_GRID_OPTIONS = (
    "--dataset trento --modalities lidar --model profile-net --loss ce,pl,ca,marginal,dice --steps 10 "
    f"--set executor.streams=1 --seed {','.join(map(str, range(10)))}"
)
_CACHED_RUN_OPTIONS = {
    "Dubai, with `--set`": "--dataset dubai --preset fast --steps 1 --score val --set loss.dice=2",
    "Trento's LiDAR": "--dataset trento --modalities lidar --model svm,cocnn,profile-net --steps 1",
}
_CORE_GRIDS = {
    ("4 `cocnn` on Trento's LiDAR", "CLI"): "dataset=trento modalities=lidar model=cocnn seed=0,1,2,3",
    ("10 `elm` on Indian Pines", "CLI"): "dataset=indian-pines model=elm seed=0,1,2,3,4,5,6,7,8,9",
    ("4 `light-unet` on toytown (synthetic), 200 steps of 4 crops of 64²", "Python"): (
        "dataset=toytown model=light-unet loss=ce steps=200 batch_size=4 crop=64 score=val seed=0,1,2,3"
    ),
}


def _make_run_command(context: BenchmarkContext, options: str) -> list[object]:
    return [*CLI_COMMAND, "run", *options.split(), "--device", context.device, "--out", context.make_empty_directory()]


def _time_runs(command: list[object]) -> tuple[float, list[dict[str, Any]]]:
    """Return the seconds and the results of a `run` command."""
    start_time = time.perf_counter()
    runs = json.loads(run_command(*command, "--json"))
    return time.perf_counter() - start_time, runs


def _compare_with_torch_import(context: BenchmarkContext, commands: dict[str, list[object]]) -> Table:
    functions = [partial(run_command, *command) for command in (_IMPORT_TORCH_COMMAND, *commands.values())]
    import_seconds, *durations = context.time_interleaved(functions, _TIMED_ROUND_COUNT)
    rows = [(title, seconds, seconds / import_seconds) for title, seconds in zip(commands, durations, strict=True)]
    return Table(["Command", "Seconds", "Fraction of `import torch`"], rows)


def measure_command(context: BenchmarkContext) -> list[Table]:
    """Time one U-Net run on Dubai, from the start of the process to its exit."""
    import_seconds = context.time_call(partial(run_command, *_IMPORT_TORCH_COMMAND))
    total_seconds, [run] = _time_runs(_make_run_command(context, _SINGLE_RUN_OPTIONS))
    seconds = json.loads(Path(run["path"], "metrics.json").read_text())["seconds"]
    miou = f"{run['metrics']['miou']:.3f}"
    row = [total_seconds, import_seconds, seconds["fit"], seconds["val"] + seconds["test"], miou]
    return [Table(["Seconds", "`import torch` alone", "Fitting", "Scoring", "Test mIoU"], [row])]


def measure_startup(context: BenchmarkContext) -> list[Table]:
    """Time the commands that do not train. The warmup round fills the cache."""
    commands: dict[str, list[object]] = {f"`{arg}`": [*CLI_COMMAND, arg] for arg in ("--help", "list")}
    for title, options in _CACHED_RUN_OPTIONS.items():
        commands[f"Cached: {title}"] = _make_run_command(context, options)
    return [_compare_with_torch_import(context, commands)]


def measure_grid_overhead(context: BenchmarkContext) -> list[Table]:
    """Measure the overhead of a sequential grid of short runs, and the time of the same command once it is cached."""
    command = _make_run_command(context, _GRID_OPTIONS)
    total_seconds, runs = _time_runs(command)
    overhead = total_seconds - sum(run["seconds"] for run in runs)
    row = [len(runs), total_seconds, overhead, overhead / len(runs)]
    return [
        Table(["Runs", "Seconds", "Outside fitting and scoring, with startup", "Per run"], [row]),
        _compare_with_torch_import(context, {f"Cached: the same {len(runs)} runs": command}),
    ]


def _time_grid(context: BenchmarkContext, interface: str, options_text: str) -> tuple[float, int]:
    """Return the seconds of a new process that executes a grid, and the peak number of concurrent runs."""
    directory = context.make_empty_directory()
    options = dict(item.split("=", 1) for item in options_text.split()) | {"device": "cpu", "out": str(directory)}
    command = [*CLI_COMMAND, "run", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    if interface == "Python":
        command = [sys.executable, "-c", f"import rslossbench; rslossbench.run(**{options!r})"]
    seconds = context.time_call(partial(run_command, *command))
    environments = [json.loads(path.read_text()) for path in directory.glob("*/environment.json")]
    return seconds, max(environment["overlapped_cells"] for environment in environments)


def measure_core_division(context: BenchmarkContext) -> list[Table]:
    """Time CPU grids with the default workers, and one run at a time on all cores.

    The baseline is `executor.streams=1`, since `--jobs 1` would add the startup of a worker to it.
    """
    rows: list[list[Cell]] = []
    for (title, interface), options in _CORE_GRIDS.items():
        seconds, worker_count = _time_grid(context, interface, options)
        sequential_seconds, _ = _time_grid(context, interface, f"{options} set=executor.streams=1")
        rows.append([title, interface, worker_count, seconds, sequential_seconds, sequential_seconds / seconds])
    return [Table(["Grid", "Interface", "Concurrent runs", "Seconds", "One run at a time", "Speedup"], rows)]
