"""Turns a user's dataset, or a class or function that creates one, into a dataset factory."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.signatures import list_parameters, set_signature
from rslossbench.data.spec import SPLITS, Dataset
from rslossbench.datasets.samples import from_samples
from rslossbench.errors import UserError, format_error


def make_dataset_factory(target: Any) -> Callable[..., Dataset]:
    """Wrap a dataset in a factory whose signature lists the options that `--set` can pass.

    Args:
        target: A `Dataset`, a map-style torch dataset, a mapping from splits to those, or a callable that returns one.

    Raises:
        UserError: If `target` is none of these.
    """
    is_factory = inspect.isclass(target) or (callable(target) and not _has_samples(target))
    if not is_factory:
        _validate_dataset(target)
    parameters = list_parameters(target) if is_factory else []
    takes_text = any(p.name == "root" and (p.annotation in (str, "str") or type(p.default) is str) for p in parameters)
    root_type = str if takes_text else Path

    def create_dataset(**options: Any) -> Dataset:
        if options.get("root"):
            options["root"] = root_type(expand_user(options["root"]))
        try:
            dataset = target(**options) if is_factory else target
        except UserError:
            raise
        except Exception as error:
            name = getattr(target, "__name__", type(target).__name__)
            raise UserError(f"The dataset {name} cannot be created: {format_error(error)}") from error
        _validate_dataset(dataset)
        if isinstance(dataset, Dataset):
            fresh_dataset: Dataset = _copy_without_cached_values(dataset, {})
            return fresh_dataset
        return from_samples(dataset if _is_split_mapping(dataset) else {None: dataset})

    set_signature(create_dataset, target, parameters)
    vars(create_dataset)["injected_names"] = ["wanted_modalities"]  # `root` is an option, since data may be anywhere
    return create_dataset


def _has_samples(value: Any) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, str | Mapping | tuple)


def _is_split_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and value.keys() <= set(SPLITS)


def _validate_dataset(value: Any) -> None:
    parts = list(value.values()) if _is_split_mapping(value) else [value]
    if any(base.__name__ == "GeoDataset" for part in parts for base in type(part).__mro__):
        raise UserError("A torchgeo GeoDataset does not name its classes. Wrap it in rslossbench.from_torchgeo.")
    if not (isinstance(value, Dataset) or all(map(_has_samples, parts))):
        raise UserError(
            "A dataset must be a rslossbench.Dataset, a torch dataset with __len__ and __getitem__, or a mapping from "
            f"train, val and test to torch datasets, not a {type(value).__name__}."
        )


def _copy_without_cached_values(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the parts of a `Dataset` that cache hashes and metadata, since its arrays and files may have changed.

    Args:
        value: The dataset or a part of it. Arrays are not copied.
        copies: The objects that have been copied, by the id of the original.
    """
    if type(value) in (list, tuple):
        return type(value)(_copy_without_cached_values(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copy_without_cached_values(item, copies) for key, item in value.items()}
    if not (cached_names := _list_cached_names(value.__class__)):
        return value
    if id(value) not in copies:
        copies[id(value)] = copy.copy(value)
        attributes = vars(copies[id(value)])
        for name in list(attributes):
            if name in cached_names:
                del attributes[name]
            else:
                attributes[name] = _copy_without_cached_values(attributes[name], copies)
    return copies[id(value)]


@cache
def _list_cached_names(cls: type) -> frozenset[str]:
    if not cls.__module__.startswith("rslossbench."):
        return frozenset()
    return frozenset(name for name in dir(cls) if isinstance(inspect.getattr_static(cls, name), cached_property))
