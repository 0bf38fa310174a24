"""The progress of a grid on standard error: live bars on a terminal, and log lines for each run."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rslossbench._utils.progress import ProgressReporter, StageReporter
from rslossbench.storage.schema import RunResult

_FORWARD_INTERVAL_SECONDS = 0.25


class GridProgress(ProgressReporter):
    """Adds a bar for the grid, and a bar and log lines for each run.

    Attributes:
        labels: The prefix of each run's lines, such as "[1/4] dubai unet ce seed=0: ".
    """

    def __init__(self, is_enabled: bool = True, show_bars: bool = True) -> None:
        super().__init__(is_enabled, show_bars)
        self._grid_task = self._bars.add_task("", visible=False)
        self.labels: list[str] = []
        self._worker_reporters: dict[str, StageReporter] = {}

    def start_grid(self, run_names: Sequence[str]) -> None:
        """Set `labels`, and reset the grid's bar."""
        self.labels = [f"[{position}/{len(run_names)}] {name}: " for position, name in enumerate(run_names, start=1)]
        self._bars.reset(self._grid_task, total=len(run_names), description="checking", visible=True)

    def create_reporter(self, label: str) -> StageReporter:
        """Return a reporter with a separate bar, whose text starts with `label`."""
        return StageReporter(self._bars, label)

    def handle_message(self, label: str, message: tuple[Any, ...] | str | None) -> None:
        """Display a message of a `WorkerProgress`: the arguments of a bar's update, a line, or None to close it."""
        if isinstance(message, str):
            self.log_message(message)
        elif message:
            if label not in self._worker_reporters:
                self._worker_reporters[label] = self.create_reporter(label)
            self._worker_reporters[label].update(*message)
        elif reporter := self._worker_reporters.pop(label, None):
            reporter.close()

    def start_run(self, index: int, is_locked: bool) -> None:
        """Report that a run has started or, if `is_locked`, that it waits for another command."""
        self._reporter.close()
        self._bars.update(self._grid_task, description="runs")
        if is_locked:
            self.log_message(f"{self.labels[index]}waiting for another command")
        elif self._bars.disable:
            self.log_message(f"{self.labels[index]}started")

    def end_run(self, index: int, result: RunResult) -> None:
        """Advance the grid's bar, and log the status unless the run was cached."""
        self.handle_message(self.labels[index], None)  # the bar of a worker that has crashed
        if result.status == "finished":
            self.log_message(f"{self.labels[index]}finished in {result.seconds:.0f} s")
        elif result.status != "cached":
            self.log_message(f"{self.labels[index]}{result.status}")
        self._bars.advance(self._grid_task)


class WorkerProgress(GridProgress):
    """The progress of a run in a local worker. `send` passes it to `handle_message` of the command's progress."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__(is_enabled=False)
        self._send = send

    def create_reporter(self, label: str) -> StageReporter:
        """Return a reporter whose bar the command draws."""
        return _ForwardingReporter(self._send)

    def log_message(self, text: str) -> None:
        """Make the command print a line."""
        self._send(text)


class _ForwardingReporter(StageReporter):
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send, self._stage, self._send_time = send, None, 0.0

    def update(self, stage: str, completed: int, total: int | None, loss: float | None = None) -> None:
        if stage != self._stage or time.monotonic() - self._send_time >= _FORWARD_INTERVAL_SECONDS:
            self._stage, self._send_time = stage, time.monotonic()
            self._send((stage, completed, total, loss))

    def close(self) -> None:
        self._send(None)
