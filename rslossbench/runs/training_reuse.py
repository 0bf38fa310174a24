"""Finds a stored run that differs from a planned run only in `--smoothing`, and therefore has its weights."""

import re
from dataclasses import replace

from rslossbench.config import NO_SMOOTHING
from rslossbench.runs.planner import PlannedRun
from rslossbench.storage.directory import RunDirectory

_SLUG_SMOOTHING = re.compile(r"_(gaussian|guided)-([0-9]+)_seed")


def find_reusable_training(run: PlannedRun) -> RunDirectory | None:
    """Return such a run with intact training files in the output directory of `run`, if there is one."""
    names = " ".join(path.name for path in run.request.output_directory.glob("*_g*_seed*"))
    smoothings = {NO_SMOOTHING, *map(":".join, _SLUG_SMOOTHING.findall(names))} - {run.config.smoothing}
    configs = (run.config.model_copy(update={"smoothing": smoothing}) for smoothing in sorted(smoothings))
    return next(filter(RunDirectory.is_trained, (replace(run, config=config).directory for config in configs)), None)
