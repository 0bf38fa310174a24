"""Resolves the value of `--dataset`, a name, an import path or the path of a dataset file, to a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import expand_user, get_data_directory
from rslossbench._utils.text import find_stored_path, fold_name, normalize_text
from rslossbench.data.background import find_background_candidates
from rslossbench.data.layers import stack_layers
from rslossbench.data.spec import Dataset
from rslossbench.errors import Unsuitable, UserError, make_unknown_name_error
from rslossbench.registry.component import Component
from rslossbench.registry.import_path import is_import_path, is_python_file
from rslossbench.registry.own_component import OwnComponent, get_short_name
from rslossbench.registry.registry import get_registry


def is_dataset_file(name: str) -> bool:
    """Return whether `name` is the path of a dataset file rather than a registered name."""
    return name.lower().endswith(".toml")


def resolve_dataset_name(name: str) -> str:
    """Return the registered spelling of a dataset name. The path of a dataset file is returned unchanged."""
    if is_dataset_file(name):
        return name
    if (":" in name and not expand_user(name).is_dir()) or is_python_file(name):
        return get_registry().get("dataset", name).name
    try:
        return get_registry().get("dataset", name).name
    except UserError as error:
        if expand_user(name).is_dir():
            raise UserError(
                f"{name} is a directory. `rslossbench data init` generates a dataset file for it."
            ) from None
        hint = "A dataset file's name ends in .toml, and a torchgeo class is named as in torchgeo:PASTIS."
        raise UserError(f"{error} {hint}") from None


def open_dataset(
    name: str,
    options: Mapping[str, Any],
    data_dir: Path | str | None,
    requested_modalities: Sequence[str] | None = None,
) -> Dataset:
    """Create a dataset's specification, and download the files of a named dataset if they are missing.

    Args:
        name: A name that the registry resolves, or the path of a dataset file.
        options: The `--set dataset.*` values.
        data_dir: The directory with one subdirectory per named dataset. None selects the default.
        requested_modalities: The modalities that will be used. A named dataset may skip the files of the others.

    Returns:
        The dataset, before automatic splitting.

    Raises:
        UserError: If the name, an option or the dataset file is invalid, or if a download fails.
    """

    def open_named_dataset(name: str, options: Mapping[str, Any]) -> Dataset:
        component = get_registry().get("dataset", name)
        dataset = component.create(
            options=component.parse_options(options),
            root=_find_directory(get_data_directory(data_dir), _get_directory_name(component)),
            wanted_modalities=requested_modalities and [normalize_text(name).lower() for name in requested_modalities],
        )
        if not isinstance(dataset, Dataset):
            raise UserError(f"The {component} must return a rslossbench.Dataset, not {type(dataset).__name__}.")
        dataset = replace(
            dataset, sources=[stack_layers(source, dataset.background_class) for source in dataset.sources]
        )
        return _mark_built_in_scenes(dataset) if component.is_built_in else dataset

    def open_source_dataset(name: str, options: Mapping[str, Any]) -> Dataset:
        if is_import_path("dataset", name):  # dataset files are shared with the data, and runs name them
            raise UserError(f"A dataset file does not execute code, so it cannot use {name}. Pass that to --dataset.")
        return open_named_dataset(name, options)

    if not is_dataset_file(name):
        dataset = open_named_dataset(name, options)
        if candidates := find_background_candidates(dataset):
            raise UserError(
                f"In the dataset {name!r}, it is ambiguous whether {candidates[0]!r} stands for everything that a "
                f"source does not label. Pass background_class={candidates[0]!r} or background_class=None to Dataset."
            )
        return dataset
    if options:
        raise UserError(f"A dataset file accepts no --set options. Write them in {name}.")
    from rslossbench.data.dataset_file.loader import load_dataset_file

    return load_dataset_file(find_stored_path(expand_user(name)), open_source_dataset)


def _find_directory(parent: Path, name: str) -> Path:
    """Return `parent / name`, unless only a directory with that name in another letter case exists."""
    matches = (path for path in sorted(parent.glob("*/")) if fold_name(path.name) == fold_name(name))
    return parent / name if (parent / name).exists() else next(matches, parent / name)


def _get_directory_name(component: Component) -> str:
    """Return a dataset's subdirectory of the data directory: "valley" for valley.py:build."""
    if not isinstance(component, OwnComponent):
        return component.name
    location = component.name.rpartition(":")[0]
    return Path(location).stem if is_python_file(location) else get_short_name(component.name)


def _mark_built_in_scenes(dataset: Dataset) -> Dataset:
    sources = [
        replace(source, scenes=[replace(scene, is_built_in=True) for scene in source.scenes])
        for source in dataset.sources
    ]
    return replace(dataset, sources=sources)


def select_modalities(dataset: Dataset, requested_modalities: Sequence[str] | None) -> tuple[str, ...]:
    """Return the requested modalities, or all, in dataset order, so that lidar+hsi and hsi+lidar are the same run.

    Raises:
        Unsuitable: If the dataset lacks a requested modality.
        UserError: If no modality is common to all scenes.
    """
    if not dataset.modalities:
        summary = "; ".join(f"{source.name} has {', '.join(source.scenes[0].images)}" for source in dataset.sources)
        raise UserError(
            f"The sources have no modality in common ({summary}). Use the same name for the same bands; for a named "
            "dataset, select bands that match the other sources, such as bands = [1, 2, 3]."
        )
    if not requested_modalities:
        return dataset.modalities
    for name in requested_modalities:
        if fold_name(name) not in map(fold_name, dataset.modalities):
            raise Unsuitable(str(make_unknown_name_error("modality", name, dataset.modalities)))
    return tuple(name for name in dataset.modalities if fold_name(name) in map(fold_name, requested_modalities))
