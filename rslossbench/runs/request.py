"""The validated options of a grid, from the command line or from `rslossbench.run`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import find_stored_path
from rslossbench.config import GRID_AXES, NAMED_WEIGHTS, OPTIONS, CommandConfig, is_torchgeo_name, normalize_weights
from rslossbench.data.resolve import open_dataset, resolve_dataset_name, select_modalities
from rslossbench.data.spec import Dataset, Split
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.models.segmentation.torchgeo_weights import find_torchgeo_weights
from rslossbench.registry.component import Component
from rslossbench.registry.import_path import is_single_file_target
from rslossbench.registry.objects import OBJECT_TYPES, ObjectComponent, list_items
from rslossbench.registry.registry import PLURAL_BY_COMPONENT_TYPE, get_registry
from rslossbench.runs.settings import AUXILIARY_TYPES, Settings, parse_settings

_DEFAULT_EXECUTOR = "local"


@dataclass(frozen=True)
class GridRequest:
    """The options of one command.

    Attributes:
        axes: The values of each of `GRID_AXES`, or `[None]` if the user omitted the option.
        settings: The values of `--set`.
        auxiliary_names: The component names that were given for each of `AUXILIARY_TYPES`.
        splits: The splits to score, where the dataset has them.
        output_directory: The parent of the run directories.
        command: The options that have one value.
        objects: The losses, models and datasets that were given as objects. `axes` has their names.
    """

    axes: Mapping[str, list[Any]]
    settings: Settings
    auxiliary_names: Mapping[str, Sequence[str]]
    splits: tuple[Split, ...]
    output_directory: Path
    command: CommandConfig
    objects: tuple[ObjectComponent, ...] = ()

    @classmethod
    def parse(cls, **options: Any) -> Self:
        """Validate the options of `run`. An option whose value is None counts as omitted.

        Raises:
            UserError: If an option or a value is invalid.
        """
        if unknown_names := options.keys() - OPTIONS.keys():
            raise make_unknown_name_error("option", min(unknown_names), OPTIONS)
        get_registry().clear_import_path_cache()
        items = {name: _list_option_items(name, options.pop(name, None)) for name in (*GRID_AXES, *AUXILIARY_TYPES)}
        objects = tuple(item for name in OBJECT_TYPES for item in items[name] if isinstance(item, ObjectComponent))
        values = {name: _parse_values(name, items[name]) for name in items}
        get_registry().add_objects(objects)
        if len(values["executor"]) > 1:
            raise UserError("--executor takes one name.")
        settings = parse_settings(options.pop("set", None) or ())
        command = CommandConfig(
            **{name: OPTIONS[name].parse(str(value)) for name, value in options.items() if value is not None}
        )
        return cls(
            {name: values[name] for name in GRID_AXES},
            settings | ({("executor", "jobs"): [command.jobs]} if command.jobs else {}),
            {name: values[name] for name in AUXILIARY_TYPES if values[name] != [None]},
            ("val", "test") if command.score == "test" else ("val",),
            expand_user(command.out),
            command,
            objects,
        )

    @property
    def explicit_options(self) -> set[str]:
        """The names of the crossed options that the user gave, with each `--set` key as TYPE.OPTION."""
        names = {name for name, values in self.axes.items() if values != [None]}
        return names | {f"{component_type}.{key.rpartition('.')[2]}" for component_type, key in self.settings}

    @property
    def local_device(self) -> str:
        """The device for work in the command's own process, which may be on a login node without the workers' GPU."""
        return self.command.device if self.get_components("executor")[0].name == _DEFAULT_EXECUTOR else "cpu"

    def get_components(self, component_type: str) -> list[Component]:
        """Return the components of one of `AUXILIARY_TYPES`."""
        default_names = [_DEFAULT_EXECUTOR] if component_type == "executor" else []
        names = self.auxiliary_names.get(component_type, default_names)
        return [get_registry().get(component_type, name) for name in names]

    def get_component_options(self, component: Component) -> dict[str, Any]:
        """Return the serialized `--set` values of an auxiliary component."""
        return component.serialize_options(
            {
                option_name: values[0]
                for (component_type, name), values in self.settings.items()
                if component_type == component.component_type
                for option_name in component.resolve_option_names(name)
            }
        )

    def create_components(self, component_type: str, **injected_arguments: Any) -> list[Any]:
        """Instantiate the components of one of `AUXILIARY_TYPES`."""
        return [
            component.create(
                options=component.parse_options(self.get_component_options(component)), **injected_arguments
            )
            for component in self.get_components(component_type)
        ]

    def open_single_dataset(self) -> tuple[Dataset, tuple[str, ...]]:
        """Return the dataset and its selected modalities, for a command that has no grid.

        Raises:
            UserError: If an option has several values, or `--set` names another component type.
        """
        if any(len(values) > 1 for values in (*self.axes.values(), *self.settings.values())):
            raise UserError("This command takes one dataset, and one value for each option. Write a list as '[a,b]'.")
        if any(component_type != "dataset" for component_type, _ in self.settings):
            raise UserError("This command takes only --set dataset.OPTION=VALUE.")
        options = {name: value for (_, name), [value] in self.settings.items()}
        [dataset_name], [modalities] = self.axes["dataset"], self.axes["modalities"]
        dataset = open_dataset(dataset_name, options, self.command.data_dir, modalities)
        return dataset, select_modalities(dataset, modalities)


def _list_option_items(name: str, raw_value: Any) -> list[Any]:
    if raw_value is None:
        return []
    return get_registry().convert_objects(name, raw_value) if name in OBJECT_TYPES else list_items(raw_value)


def _parse_values(name: str, items: Sequence[Any]) -> list[Any]:
    """Return the distinct values in scalars and comma-separated strings, with the name of each object."""
    values: list[Any] = []
    for item in items:
        if isinstance(item, ObjectComponent):
            values.append(item.name)
            continue
        if callable(item):
            raise UserError(f"{name} does not take a Python object; only {', '.join(OBJECT_TYPES)} do.")
        # A filename may contain commas. Path.exists would raise on a long list.
        is_path = name in ("weights", "dataset") and os.path.exists(str(item))  # noqa: PTH110
        is_path |= name in OBJECT_TYPES and is_single_file_target(str(item))
        texts = [str(item)] if is_path else [text.strip() for text in str(item).split(",") if text.strip()]
        if not texts:
            raise UserError(f"{OPTIONS[name].flag} was given an empty value.")
        values += (_resolve_value(name, text) for text in texts)
    return list(dict.fromkeys(values)) or [None]


def _resolve_value(name: str, text: str) -> Any:
    """Parse one value, and check a name against the registry or the filesystem."""
    if get_registry().has_object(name, text):
        raise UserError(f"{text!r} is the name of an object in an earlier call. Pass the object itself as {name}.")
    if name == "dataset":
        return resolve_dataset_name(text)
    if name in PLURAL_BY_COMPONENT_TYPE:
        return get_registry().get(name, text).name
    if name != "weights":
        return OPTIONS[name].parse(text)
    if normalize_weights(text) in NAMED_WEIGHTS:
        return normalize_weights(text)
    if (path := find_stored_path(expand_user(text))).exists():
        return str(path.absolute())
    if is_torchgeo_name(text):
        return find_torchgeo_weights(text).name
    raise UserError(
        f"--weights takes pretrained, none, a name from `rslossbench list weights`, a file or a run directory, and "
        f"there is no file {text}."
    )
