"""The component `torchgeo:ClassName`, whose options are the arguments of the class's constructor."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.hashing import get_or_compute, hash_source
from rslossbench.datasets.torchgeo_catalog.entries import ENTRIES, UNSUPPORTED_REASONS
from rslossbench.datasets.torchgeo_catalog.entry import CatalogEntry, SplitArguments, map_splits
from rslossbench.datasets.torchgeo_catalog.request import PREFIX, DatasetRequest, format_arguments
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.registry.component import Component, PackageInfo
from rslossbench.registry.import_path import TORCHGEO_FILE_OPTIONS
from rslossbench.registry.option import ComponentOption

if TYPE_CHECKING:
    from rslossbench.data.spec import Dataset

# The samples and the class names are hashed, so this covers only how they become a dataset.
_RESULT_VERSION = 1
# The first argument is the directory. Georeferenced files are read on their own grids, one scene at a time.
_HIDDEN_ARGUMENTS = ("root", "paths", "transforms", "download", "crs", "res", "cache", "time_series")
_OPTION_HELP = """Options:
    root: The dataset's directory, in place of torchgeo/CLASS in the data directory.
    download: Whether torchgeo downloads missing files, as for `rslossbench data fetch`.
    classes: A class name or "ignore" for each mask value from 0, or by value.
    max_samples: The number of evenly spaced samples to keep of each split.
    dates: For time series: a number of evenly spaced dates, a list of indices, or "all".
    nodata: A value that marks missing imagery.
    The other options are torchgeo's, as is `classes` if its type is a list of integers."""


@cache
def get_torchgeo_component(name: str) -> Component:
    """Return the dataset "torchgeo:ClassName", in any letter case.

    Raises:
        UserError: If torchgeo has no such class, or it is not a dataset for semantic segmentation.
    """
    class_name = next((key for key in ENTRIES if (PREFIX + key).lower() == name.lower()), None)
    class_name, entry = (class_name, ENTRIES[class_name]) if class_name else _inspect_unlisted_class(name)
    package_info = PackageInfo("rslossbench", version("rslossbench"), __name__)
    target = f"torchgeo.datasets:{class_name}"
    return TorchgeoComponent("dataset", PREFIX + class_name, target, package_info, entry=entry)


def list_torchgeo_names() -> list[str]:
    """Return the values of `--dataset` for the classes whose labels and splits are known."""
    return [PREFIX + name for name in ENTRIES]


def _inspect_unlisted_class(name: str) -> tuple[str, CatalogEntry]:
    """Return the entry of a class that a later torchgeo has added, or raise `UserError` for any other name."""
    import torchgeo.datasets
    from torch.utils.data import Dataset as TorchDataset

    members = inspect.getmembers(torchgeo.datasets, inspect.isclass)
    classes = {(PREFIX + key).lower(): (key, value) for key, value in members if issubclass(value, TorchDataset)}
    if name.lower() not in classes:
        raise make_unknown_name_error(
            "torchgeo dataset", name[len(PREFIX) :], ENTRIES, "`rslossbench list torchgeo` prints the names."
        )
    class_name, dataset_class = classes[name.lower()]
    reason = UNSUPPORTED_REASONS.get(class_name)
    if not reason and (inspect.isabstract(dataset_class) or class_name.endswith(("Base", "Dataset"))):
        reason = "it is a base class"
    if not reason and not issubclass(dataset_class, torchgeo.datasets.NonGeoDataset):
        reason = "it does not pair imagery with masks. List its files in a dataset file, or use `from_torchgeo`"
    if not reason and not re.search(r"""['"]mask['"]""", inspect.getsource(dataset_class.__getitem__)):
        reason = "its samples have no mask"
    if reason:
        raise UserError(f"{PREFIX}{class_name} is not a supported dataset for semantic segmentation: {reason}.")
    split = inspect.signature(dataset_class).parameters.get("split")
    if split is None:
        return class_name, CatalogEntry(classes=None)
    split_names = get_args(split.annotation)
    val, test = (next((name for name in split_names if name.startswith(key)), None) for key in ("val", "test"))
    return class_name, CatalogEntry(map_splits(val=test and val, test=test or val), classes=None)


class _ListOption(ComponentOption):
    """An option that takes a list, or one item in place of it."""

    def parse(self, value: Any) -> Any:
        return super().parse([value] if isinstance(value, str | int) else value)


def _convert_parameter(parameter: inspect.Parameter, function: Callable[..., Any]) -> ComponentOption:
    """Return the option of a parameter, with a list for any collection, since a run stores its options as JSON."""
    option = ComponentOption.from_parameter(parameter, function)
    is_union = get_origin(option.annotation) in (Union, UnionType)
    for member in get_args(option.annotation) if is_union else [option.annotation]:
        if inspect.isclass(origin := get_origin(member)) and issubclass(origin, Iterable):
            default = sorted(option.default) if isinstance(option.default, frozenset) else option.default
            list_type: Any = list
            return _ListOption(option.name, list_type[get_args(member)[0]], default and list(default))
    return option


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchgeoComponent(Component):
    """A torchgeo dataset class. Its options are cached on disk, so that a finished grid imports no torch."""

    entry: CatalogEntry

    @property
    def description(self) -> str:
        """The first paragraph of torchgeo's docstring, how the splits are mapped, and the options."""
        splits = "; ".join(
            f"{split or 'automatic'}: {format_arguments(arguments) or 'all samples'}"
            for split, arguments in self._get_splits({}).items()
        )
        details = f"Splits: {splits}. {self.entry.note}"
        if self.entry.named_dataset:
            details = f"It is read as the dataset {self.entry.named_dataset.partition(':')[2]} is."
        return "\n\n".join([super().description.partition("\n\n")[0], details, _OPTION_HELP])

    def _inspect_factory(self, key: Any, compute: Callable[[], Any]) -> Any:
        return get_or_compute([str(self), hash_source("rslossbench"), self.identity, key], compute)

    def accepts_argument(self, name: str) -> bool:
        """Return whether `create` uses the injected argument `name`."""
        return name == "root"

    @cached_property
    def _split_option_names(self) -> list[str]:
        return list(inspect.signature(self.entry.splits).parameters) if callable(self.entry.splits) else []

    def _get_splits(self, options: Mapping[str, Any]) -> SplitArguments:
        return self.entry.splits(**options) if callable(self.entry.splits) else self.entry.splits

    @cached_property
    def _constructor_options(self) -> dict[str, ComponentOption]:
        entry = self.entry
        split_arguments = (name for arguments in self._get_splits({}).values() for name in arguments)
        hidden_names = {*_HIDDEN_ARGUMENTS, *entry.fixed_arguments, *split_arguments}
        options = {
            name: _convert_parameter(parameter, self.factory)
            for name, parameter in inspect.signature(self.factory).parameters.items()
            if name not in hidden_names and not entry.named_dataset
        }
        return options | {name: replace(options[name], default=value) for name, value in entry.defaults.items()}

    @cached_property
    def options(self) -> dict[str, ComponentOption]:
        """The options that all classes have, those that select the splits, and the constructor's arguments."""
        entry = self.entry
        options = [ComponentOption("root", str | Path, None), ComponentOption("download", bool, False)]
        if not entry.named_dataset:
            options.append(ComponentOption("classes", list[str] | dict[int, str], None))
            options.append(ComponentOption("max_samples", int, None))
        if not entry.named_dataset and not entry.list_scenes:
            options.append(ComponentOption("dates", int | list[int] | Literal["all"], entry.dates))
            options.append(ComponentOption("nodata", float, None))
        if callable(entry.splits):
            parameters = inspect.signature(entry.splits).parameters.values()
            options += (_convert_parameter(parameter, entry.splits) for parameter in parameters)
        return {option.name: option for option in options} | self._constructor_options

    def parse_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `options`, and return them as JSON without those that have their defaults."""
        for name in options.keys() - self.option_names:
            self.get_option(name)
        return self.serialize_options(options)

    def create(self, *arguments: Any, options: Mapping[str, Any], **injected_arguments: Any) -> "Dataset":
        """Return the dataset. The injected `root` is a directory in the data directory."""
        from rslossbench.datasets.torchgeo_catalog.builder import build_dataset

        entry, class_name = self.entry, self.name.removeprefix(PREFIX)
        for name, values in entry.rejected_values.items():
            if options.get(name) in values:
                raise UserError(
                    f"dataset.{name}={options[name]} does not give {self.name} fixed class labels for each pixel. "
                    "Use another value."
                )
        if (max_samples := options.get("max_samples")) is not None and max_samples < 1:
            raise UserError(f"dataset.max_samples must be 1 or more, not {max_samples}.")
        argument_names = self._inspect_factory("arguments", lambda: list(self._constructor_options))
        root = injected_arguments["root"].parent / "torchgeo" / class_name
        request = DatasetRequest(
            class_name,
            entry,
            expand_user(options.get("root") or root).absolute(),
            self._get_splits({name: options[name] for name in self._split_option_names if name in options}),
            {name: value for name, value in options.items() if name in argument_names},
            options.get("dates", entry.dates),
            options.get("nodata"),
            max_samples,
            options.get("download", False),
        )
        classes = None if "classes" in argument_names else options.get("classes")
        if isinstance(classes, Mapping):
            classes = {int(value): name for value, name in classes.items()}  # the keys of JSON are text
        return build_dataset(request, classes)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The result version, and the version of torchgeo."""
        libraries = {"torchgeo": version("torchgeo")}
        return {"package": "rslossbench", "result_version": _RESULT_VERSION, "libraries": libraries}

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the result key, without the options that only say where the files come from."""
        return super().get_result_key({key: options[key] for key in options.keys() - TORCHGEO_FILE_OPTIONS})
