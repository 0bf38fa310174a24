"""The contract of datasets, checked on their own data."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rslossbench.contracts import Checks
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset, select_modalities
from rslossbench.data.spec import SPLITS, Dataset
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.errors import UserError
from rslossbench.registry.component import Component


def build_dataset_checks(component: Component, options: Mapping[str, Any]) -> Checks:
    """Return the checks of a dataset that is created with `options`, in the default data directory."""
    create_dataset = partial(open_dataset, component.name, options, None)
    return {
        "readable": partial(_check_readable, create_dataset),
        "deterministic": partial(_check_deterministic, create_dataset),
    }


def _check_readable(create_dataset: Callable[[], Dataset]) -> None:
    """Split and decode the dataset as a run does."""
    dataset = DatasetSplitter(create_dataset()).split_dataset()
    loaded_dataset = LoadedDataset(dataset, select_modalities(dataset, None))
    _ = loaded_dataset.training_data
    for split in SPLITS:
        loaded_dataset.get_labelled_sources(split)


def _check_deterministic(create_dataset: Callable[[], Dataset]) -> None:
    if len({hash_dataset(dataset, dataset.modalities) for dataset in (create_dataset(), create_dataset())}) > 1:
        raise UserError("The dataset differs each time it is created, so no run can be reused. Seed its generators.")
