"""Timing and run planning helpers that the benchmarks share."""

import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rslossbench.methods.factory import build_network_method
from rslossbench.methods.network import NetworkMethod
from rslossbench.runs.acceleration import select_acceleration
from rslossbench.runs.planner import PlannedRun, Planner
from rslossbench.runs.request import GridRequest

CLI_COMMAND = [sys.executable, "-m", "rslossbench"]
# A child's peak memory starts at that of its parent, so a small intermediate process starts the command.
_PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass(frozen=True)
class BenchmarkContext:
    """The persistent scratch directory, the device and the package's commit of a benchmark."""

    directory: Path
    device: str
    commit: str = ""

    def get_run_directory(self, key: str) -> Path:
        """Return an output directory from which the same `key` resumes, with the same commit and device only."""
        return self.directory / self.commit / self.device / re.sub(r"\W+", "-", key)

    def read_clock(self) -> float:
        """Return the time in seconds, once the device has finished its queued work."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def time_call(self, function: Callable[[], object]) -> float:
        """Return the duration of `function()` in seconds."""
        start_time = self.read_clock()
        function()
        return self.read_clock() - start_time

    def time_interleaved(
        self, functions: Sequence[Callable[[], object]], rounds: int, warmup_rounds: int = 1
    ) -> list[float]:
        """Return each function's median seconds. Calls are interleaved, so that drifting machine speed favors none."""
        durations = [[self.time_call(function) for function in functions] for _ in range(warmup_rounds + rounds)]
        return [statistics.median(samples) for samples in zip(*durations[warmup_rounds:], strict=True)]

    def make_empty_directory(self) -> Path:
        """Create a uniquely named subdirectory of the scratch directory."""
        return Path(tempfile.mkdtemp(dir=self.directory))

    def plan_runs(self, **options: Any) -> list[PlannedRun]:
        """Plan the grid that `rslossbench.run(**options)` would execute."""
        return Planner(lambda *_: None).plan_runs(GridRequest.parse(device=self.device, out=self.directory, **options))

    def plan_run(self, **options: Any) -> PlannedRun:
        """Plan a grid of exactly one run."""
        [run] = self.plan_runs(**options)
        return run

    def build_method(self, run: PlannedRun) -> NetworkMethod:
        """Return the method of `run`, configured as `rslossbench run` would train it."""
        data = run.data.loaded.training_data
        method = build_network_method(run.config, data.bands, len(data.classes), self.device)
        return replace(method, **select_acceleration(run, self.device))


def silence_baseline_logs() -> None:
    """Hide the messages that Lightning prints for every trainer."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning|torchmetrics")


def run_command(*args: object, environment: Mapping[str, str] | None = None, directory: Path | None = None) -> str:
    """Run a subprocess and return its stdout. Exit with its stderr if it fails."""
    command = [str(arg) for arg in args]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    return process.stdout


def measure_peak_memory(*args: object, **options: Any) -> float:
    """Run a command with the `options` of `run_command`, and return the peak resident GB of its largest process."""
    return 1024 * int(run_command(sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *args, **options)) / 1e9
