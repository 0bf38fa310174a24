"""Stops a tuning trial whose validation curve is below thresholds that travel with its job."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import write_bytes_durably
from rslossbench._utils.hashing import hash_json
from rslossbench.runs.events import EventDispatcher
from rslossbench.runs.planner import PlannedRun

_PRUNED_DIRECTORY = "pruned"


class TrialPrunedError(Exception):
    """Ends the training of a trial. The message is the `reason` of its result."""


@dataclass(frozen=True)
class Pruner:
    """The pruning rule of one trial.

    Attributes:
        thresholds: For each validation step, the lowest best-so-far mIoU with which training continues. The steps
            before pruning starts have 0.
    """

    thresholds: Mapping[int, float]

    def find_reason(self, curve: Iterable[tuple[int, float]]) -> str | None:
        """Return why a trial with these (step, mIoU) points is pruned, or None if it is not."""
        best_miou = 0.0
        for step, miou in curve:
            if (best_miou := max(best_miou, miou)) < self.thresholds.get(step, 0):
                threshold = self.thresholds[step]
                return f"Pruned at step {step}: the mIoU on validation crops is {best_miou:.3f}, below {threshold:.3f}."
        return None

    def read_reason(self, run: PlannedRun) -> str | None:
        """Return the reason for which an earlier command pruned `run` under the same thresholds, if one did."""
        with suppress(OSError, ValueError):
            return self._get_path(run).read_text(encoding="utf-8")
        return None

    def write_reason(self, run: PlannedRun, reason: str) -> None:
        """Record that `run` was pruned, so that a command that is interrupted later in the round need not repeat it."""
        with suppress(OSError):
            write_bytes_durably(self._get_path(run), reason.encode())

    def _get_path(self, run: PlannedRun) -> Path:
        return run.request.output_directory / _PRUNED_DIRECTORY / f"{run.id}_{hash_json(self.thresholds)[:16]}.txt"


class PruningDispatcher(EventDispatcher):
    """Also raises `TrialPrunedError` from the `validated` event, and thereby from the training loop."""

    def __init__(self, run: PlannedRun, run_name: str, log_message: Callable[[str], None], pruner: Pruner) -> None:
        super().__init__(run, run_name, log_message)
        self._pruner = pruner
        self._curve: dict[int, float] = {}

    def send(self, event: str, **arguments: Any) -> None:
        """Call the hook named `event`, and then apply the pruning rule."""
        super().send(event, **arguments)
        if event == "validated":
            self._curve[arguments["step"]] = arguments["miou"]
            # A resumed run lacks its earlier points. It finishes, and the rule is then applied to its stored curve.
            has_all_points = min(self._pruner.thresholds) in self._curve
            if has_all_points and (reason := self._pruner.find_reason(self._curve.items())):
                raise TrialPrunedError(reason)
