"""Measures the commands on many synthetic tiles: how they scale, and against the released version."""

import compileall
import os
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.records import ROOT, Cell, Table
from benchmarks.speed import synthetic
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext, measure_peak_memory, run_command

# The (image count, image size) of the small and of the large dataset.
_DATASET_SIZES = {
    "200 and 2,000 tiles of 64²": [(200, 64), (2000, 64)],
    "One scene, 2 and 21 Mpx": [(1, 1456), (1, 4608)],
}
_CHIP_COUNTS = (1000, 5000)
_CHIP_SIZE = 64
_COMPARED_TILE_COUNT = 2000
_RELEASED_COMMIT = "c75ab34"
_CACHED_RUN_ROUNDS = 3


def _make_environment(directory: Path) -> dict[str, str]:
    return os.environ | {"RSLOSSBENCH_CACHE": str(directory / "cache")}


def _get_inspect_args(dataset: Path, directory: Path) -> list[object]:
    return ["data", "inspect", dataset, "--sheet", directory / "sheet.png"]


def _get_run_args(dataset: Path, directory: Path, device: str) -> list[object]:
    return ["run", "--dataset", dataset, "--preset=fast", "--steps=10", "--out", directory / "runs", "--device", device]


def _measure_command(directory: Path, *args: object) -> str:
    """Return the formatted time and peak memory of a command whose cache is in `directory`."""
    start_time = time.perf_counter()
    gigabytes = measure_peak_memory(*CLI_COMMAND, *args, environment=_make_environment(directory))
    return f"{time.perf_counter() - start_time:.1f} s, {gigabytes:.2f} GB"


def _measure_dataset(context: BenchmarkContext, image_count: int, size: int) -> dict[str, str]:
    dataset = synthetic.ensure_dataset(context.directory, image_count, size)
    directory = context.make_empty_directory()
    measure, predictions = partial(_measure_command, directory), directory / "predictions"
    results = {
        "`data inspect`": measure(*_get_inspect_args(dataset, directory)),
        "`run`, 10 steps": measure(*_get_run_args(dataset, directory, context.device)),
        "`run`, cached": measure(*_get_run_args(dataset, directory, context.device)),
    }
    [config_path] = directory.glob("runs/*/config.json")
    images = dataset.with_name("images").iterdir()
    predict_args = ["predict", config_path.parent, *images, "-o", f"{predictions}/", "--device", context.device]
    results["`predict`, all images"] = measure(*predict_args)
    results["`evaluate`"] = measure("evaluate", "--dataset", dataset, "--predictions", predictions)
    return results


def measure_scaling(context: BenchmarkContext) -> list[Table]:
    """Return each command's time and peak memory on the small and on the large datasets."""
    rows = []
    for title, sizes in _DATASET_SIZES.items():
        small, large = (_measure_dataset(context, *size) for size in sizes)
        rows += [[title, command, small[command], large[command]] for command in small]
    return [Table(["Data", "Command", "Small", "Ten times"], rows)]


def measure_chip_scaling(context: BenchmarkContext) -> list[Table]:
    """Return the time and peak memory of `data inspect` on adjacent and on overlapping chips of one scene."""

    def measure_inspection(chip_count: int, stride: int, chip_format: str) -> str:
        dataset = synthetic.ensure_chip_dataset(context.directory, chip_count, _CHIP_SIZE, stride, chip_format)
        directory = context.make_empty_directory()
        return _measure_command(directory, *_get_inspect_args(dataset, directory))

    rows: list[list[Cell]] = [
        [chip_format, stride, *(measure_inspection(count, stride, chip_format) for count in _CHIP_COUNTS)]
        for chip_format in ("TIFF", "GeoTIFF")
        for stride in (_CHIP_SIZE, _CHIP_SIZE // 2)
    ]
    return [Table(["Format", "Stride", *(f"{count:,} chips" for count in _CHIP_COUNTS)], rows)]


def _extract_released_code(context: BenchmarkContext) -> Path:
    directory = context.make_empty_directory()
    run_command("git", "archive", "-o", directory / "code.tar", _RELEASED_COMMIT, "rslossbench", directory=ROOT)
    run_command("tar", "-xf", "code.tar", directory=directory)
    return directory


def _time_command(code_directory: Path, directory: Path, *args: object) -> float:
    """Return the seconds of a command of the package in `code_directory`, whose cache is in `directory`."""
    environment = _make_environment(directory) | {"PYTHONPATH": str(code_directory)}
    start_time = time.perf_counter()
    run_command(*CLI_COMMAND, *args, environment=environment, directory=code_directory)
    return time.perf_counter() - start_time


def compare_with_release(context: BenchmarkContext) -> list[Table]:
    """Return the seconds of a first `data inspect` and of a cached `run`, with the released and the present code."""
    released_directory = _extract_released_code(context)
    for code_directory in (released_directory, ROOT):
        compileall.compile_dir(code_directory / "rslossbench", quiet=1)

    def time_inspection(code_directory: Path, dataset: Path) -> float:
        directory = context.make_empty_directory()
        return _time_command(code_directory, directory, *_get_inspect_args(dataset, directory))

    def time_cached_run(code_directory: Path, dataset: Path) -> list[Cell]:
        directory = context.make_empty_directory()
        run = partial(_time_command, code_directory, directory, *_get_run_args(dataset, directory, context.device))
        import_torch = partial(run_command, sys.executable, "-c", "import torch")
        # The warmup round trains.
        seconds, torch_seconds = context.time_interleaved([run, import_torch], _CACHED_RUN_ROUNDS)
        return [seconds, torch_seconds, seconds / torch_seconds]

    datasets = {"GeoTIFF": synthetic.ensure_dataset(context.directory, _COMPARED_TILE_COUNT, _CHIP_SIZE)} | {
        name: synthetic.ensure_chip_dataset(context.directory, _COMPARED_TILE_COUNT, _CHIP_SIZE, _CHIP_SIZE, name)
        for name in ("TIFF", "PNG", "JPEG")
    }
    inspection_rows: list[list[Cell]] = []
    for name, dataset in datasets.items():
        for path in dataset.parent.glob("*/*"):
            path.read_bytes()  # otherwise only the first version would wait for the disk
        released_seconds, seconds = time_inspection(released_directory, dataset), time_inspection(ROOT, dataset)
        inspection_rows.append([name, released_seconds, seconds, f"{released_seconds / seconds:.1f}×"])
    run_rows = [
        ["GeoTIFF", _RELEASED_COMMIT, *time_cached_run(released_directory, datasets["GeoTIFF"])],
        *([name, "present", *time_cached_run(ROOT, datasets[name])] for name in ("GeoTIFF", "JPEG")),
    ]
    return [
        Table(["Tiles", f"{_RELEASED_COMMIT} (s)", "Present (s)", "Speedup"], inspection_rows),
        Table(["Tiles", "Code", "Cached `run` (s)", "`import torch` (s)", "Ratio"], run_rows),
    ]
