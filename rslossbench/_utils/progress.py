"""Progress on standard error: live bars on a terminal or in a notebook, and periodic log lines elsewhere."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 15.0


def _supports_bars(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter


class StageReporter:
    """Reports the current stage of one task, as a bar in `bars` or as log lines. `label` prefixes the stage name."""

    def __init__(self, bars: Progress, label: str = "") -> None:
        self._bars, self._label = bars, label
        self._task: TaskID | None = None
        self._stage: str | None = None
        self._last_log_time = time.monotonic()
        self._rate_origin: tuple[float, int] | None = None

    def update(self, stage: str, completed: int, total: int | None, loss: float | None = None) -> None:
        """Report `completed` of `total` items. In training, the items are steps and `loss` is the latest mean."""
        self._bars.start()  # not earlier, since a download draws a separate bar
        if stage != self._stage or not completed or self._task is None:
            self.close()
            self._stage, self._rate_origin = stage, None
            self._task = self._bars.add_task(f"{self._label}{stage}", total=total)
        self._bars.update(self._task, completed=completed, total=total)
        if completed and not _supports_bars(self._bars.console):
            self._log_if_due(completed, total, loss)

    def _log_if_due(self, completed: int, total: int | None, loss: float | None) -> None:
        now = time.monotonic()
        # Measured from the first update, since setup time and the steps of a checkpoint would distort the rate.
        if self._rate_origin is None:
            self._rate_origin = now, completed
        origin_time, origin_count = self._rate_origin
        if now - self._last_log_time < _LOG_INTERVAL_SECONDS or completed <= origin_count:
            return
        is_training = self._stage == "training"
        count_text = f"{completed:,}/{total:,}" if total else f"{completed:,}"
        parts = [f"step {count_text}" if is_training else count_text]
        if loss is not None:
            parts.append(f"loss {loss:.4g}")
        if total:
            remaining_seconds = (total - completed) * (now - origin_time) / (completed - origin_count)
            parts.append(f"{timedelta(seconds=round(remaining_seconds))} remaining")
        self._bars.console.print(f"{self._label}{self._stage}: {', '.join(parts)}", soft_wrap=True)
        self._last_log_time = now
        # The step rate changes between training stages, whereas scenes vary in size and need the overall mean.
        if is_training:
            self._rate_origin = now, completed

    def close(self) -> None:
        """Remove the bar."""
        if self._task is not None:
            self._bars.remove_task(self._task)
            self._task = None


class ProgressReporter:
    """A context manager that displays the current stage of a command.

    Args:
        is_enabled: Whether to print anything.
        show_bars: Whether to draw bars where the console supports them.
    """

    def __init__(self, is_enabled: bool = True, show_bars: bool = True) -> None:
        self.is_enabled = is_enabled
        self._console = Console(stderr=True, quiet=not is_enabled, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (is_enabled and show_bars and _supports_bars(self._console)),
        )
        self._reporter = StageReporter(self._bars)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Erase the bars. The next update draws them again."""
        self._reporter.close()
        if self._bars.live.is_started:
            self._bars.stop()

    def update_stage(self, name: str, completed: int, total: int | None) -> None:
        """Report `completed` of `total` items of the stage `name`."""
        self._reporter.update(name, completed, total)

    def log_message(self, text: str) -> None:
        """Print a line above the bars."""
        self._console.print(text, soft_wrap=True)
