"""The names of the files in a run directory, and of those beside it."""

import re

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
ENVIRONMENT_FILE = "environment.json"
METRICS_FILE = "metrics.json"
SCENES_FILE = "scenes-{split}.json"
CURVES_FILE = "curves.csv"
WEIGHTS_FILE = "weights.safetensors"
CLASS_MAP_FILE = "pictures/map.png"
SUITE_FILE = "suite.json"
PENDING_DIRECTORY = "unfinished"
"""Beside the run directories. It holds the records, locks and checkpoints of runs that have no result."""
DAMAGED_DIRECTORY = "damaged"
"""In a run directory. It holds the files that a repair has replaced."""

TRAINING_FILES = (CONFIG_FILE, ENVIRONMENT_FILE, CURVES_FILE, WEIGHTS_FILE)
_SPLIT_FILE_PATTERN = re.compile(
    r"scenes-(val|test)\.json|pictures/(train|val|test)-\d+\.png|pictures/panels/(train|val|test)-\d+-[a-z]+\.png"
)


def get_scored_split(name: str) -> str | None:
    """Return the split whose scoring writes the file `name`, if there is one."""
    match = _SPLIT_FILE_PATTERN.fullmatch(name)
    return match and next(filter(None, match.groups()))


def is_run_file(name: str) -> bool:
    """Return whether `name` is a file that rslossbench writes, and not one that the user has added."""
    return name in (*TRAINING_FILES, METRICS_FILE, CLASS_MAP_FILE) or get_scored_split(name) is not None
