"""The trials of the time-to-accuracy benchmark, and the file from which an interrupted part resumes."""

import json
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from rslossbench._utils.filesystem import atomic_path

SEEDS = (0, 1, 2)
PRESET_VARIANT = "rslossbench"
VARIANT_TITLES = {"defaults": "torchgeo, default", "tuned": "torchgeo, hand-tuned", PRESET_VARIANT: "rslossbench"}
_PEER_LIBRARIES = ("torch", "torchgeo", "lightning", "segmentation-models-pytorch", "timm")


class Setting(NamedTuple):
    """A key of `VARIANT_TITLES`, a step count and a peak learning rate."""

    variant: str
    steps: int
    lr: float


type Trial = tuple[Setting, int]
"""A setting and a seed."""
type TrialFunction = Callable[[Setting, int], dict[str, float]]


def describe_peer_libraries() -> str:
    """Return the versions of the libraries that determine the peer's results."""
    return "_".join(f"{library}-{version(library)}" for library in _PEER_LIBRARIES)


class TrialStore:
    """Runs each trial once, and stores its result when it finishes.

    Args:
        directory: Holds the file. It must differ for each device and each version of the code that is measured.
        run_trial: Returns the `val_miou` of a trial, and any other measurements.
        map_unordered: Applies a function to trials, and yields the results in any order.
    """

    def __init__(
        self, directory: Path, run_trial: TrialFunction, map_unordered: Callable[..., Iterable[Any]] = map
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path, self._run_trial, self._map_unordered = directory / "trials.json", run_trial, map_unordered
        self.records: list[dict[str, Any]] = json.loads(self._path.read_text()) if self._path.exists() else []

    def run_missing(self, trials: Iterable[Trial]) -> None:
        """Run those of `trials` that have no stored result."""
        missing_trials = [trial for trial in trials if trial[1] not in self.get_values(trial[0])]
        for record in self._map_unordered(partial(_create_record, self._run_trial), missing_trials):
            self.records.append(record)
            with atomic_path(self._path) as path:
                path.write_text(json.dumps(self.records, indent=1) + "\n")
            print(record, file=sys.stderr, flush=True)

    def get_values(self, setting: Setting, field: str = "val_miou") -> dict[int, float]:
        """Return `field` of the stored trials of `setting`, by ascending seed."""
        records = (record for record in self.records if setting._asdict().items() <= record.items())
        return dict(sorted((record["seed"], record[field]) for record in records))

    def get_median(self, setting: Setting, field: str = "val_miou") -> float:
        """Return the median of `field` over the stored trials of `setting`."""
        return statistics.median(self.get_values(setting, field).values())

    def format_scores(self, setting: Setting) -> str:
        """Return the mIoU of each stored trial of `setting`."""
        return ", ".join(f"{miou:.3f}" for miou in self.get_values(setting).values())


def _create_record(run_trial: TrialFunction, trial: Trial) -> dict[str, Any]:
    setting, seed = trial
    return {**setting._asdict(), "seed": seed, **run_trial(setting, seed)}
