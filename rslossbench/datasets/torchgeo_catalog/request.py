"""A torchgeo dataset class with the values of its options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rslossbench.datasets.torchgeo_catalog.entry import CatalogEntry, SplitArguments
from rslossbench.datasets.torchgeo_dates import DateSelection

PREFIX = "torchgeo:"


def format_arguments(arguments: Mapping[str, Any], prefix: str = "") -> str:
    """Return "name=value, ..." with `prefix` before each name."""
    return ", ".join(f"{prefix}{name}={value}" for name, value in arguments.items())


@dataclass(frozen=True)
class DatasetRequest:
    """Everything that determines the samples, apart from the files.

    Attributes:
        class_name: The name in `torchgeo.datasets`.
        entry: The facts about the class.
        root: The absolute path of the dataset's directory.
        splits: The constructor arguments of each split.
        arguments: The other constructor arguments that the user has set.
        dates: The dates of each series.
        nodata: As for `from_torchgeo`.
        max_samples: The number of samples to keep of each split, or None for all.
        download: Whether to download missing files.
    """

    class_name: str
    entry: CatalogEntry
    root: Path
    splits: SplitArguments
    arguments: Mapping[str, Any]
    dates: DateSelection
    nodata: float | None
    max_samples: int | None
    download: bool

    def __str__(self) -> str:
        return PREFIX + self.class_name

    @property
    def cache_key(self) -> list[Any]:
        """The JSON value of the fields on which the index of the samples depends."""
        return [self.class_name, list(self.splits.items()), self.arguments, self.dates, self.nodata, self.max_samples]
