"""Runs whose names are markup in one of the report's formats."""

from report_helpers import SPECIAL_CHARACTER_NAMES, write_fake_run


def write_special_character_runs(dataset):
    """Write a run for each of `SPECIAL_CHARACTER_NAMES`, which are also the classes, ranked in that order."""
    for index, name in enumerate(SPECIAL_CHARACTER_NAMES):
        write_fake_run(model=name, loss=None, dataset=dataset, classes=SPECIAL_CHARACTER_NAMES, test=0.9 - index / 10)
