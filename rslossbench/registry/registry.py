"""Finds the installed plugins and the components that they register."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from rslossbench import hookspecs
from rslossbench.errors import UserError, format_error, make_unknown_name_error
from rslossbench.registry.augmentation_chain import parse_augmentation_chain
from rslossbench.registry.component import Component, PackageInfo, get_type_noun
from rslossbench.registry.import_path import (
    IMPORT_PATH_TYPES,
    is_import_path,
    is_single_file_target,
    is_torchgeo_dataset,
    load_component,
)
from rslossbench.registry.known_code import (
    RECORDED_TYPES,
    get_source_hash,
    is_own_code,
    is_same_component,
    iter_known_components,
    record_location,
)
from rslossbench.registry.loss_expression import parse_loss_expression
from rslossbench.registry.model_ensemble import parse_model_ensemble
from rslossbench.registry.objects import ObjectComponent, convert_objects
from rslossbench.registry.own_component import OwnComponent

PLURAL_BY_COMPONENT_TYPE = {
    "loss": "losses",
    "model": "models",
    "augment": "augmentations",
    "dataset": "datasets",
    "metric": "metrics",
    "listener": "listeners",
    "executor": "executors",
}
TYPE_BY_NAME = {
    name: component_type
    for component_type, plural in PLURAL_BY_COMPONENT_TYPE.items()
    for name in (component_type, get_type_noun(component_type), plural)
}
"""The component type that each word in `list WORD` or `--set WORD.OPTION` denotes."""

_TORCHGEO_LOOKUP = "rslossbench.datasets.torchgeo_catalog.component:get_torchgeo_component"  # of a higher layer
# Names become parts of directory names and of comma-separated lists.
_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.-]*", re.IGNORECASE)


@dataclass
class Plugin:
    """An installed package that has an entry point in the group "rslossbench"."""

    package_info: PackageInfo
    components: list[Component] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    hooks: pluggy.PluginManager | None = None

    @property
    def events(self) -> list[str]:
        """The events that the plugin receives in every run."""
        return [name for name in hookspecs.EVENTS if self.hooks and getattr(self.hooks.hook, name).get_hookimpls()]


def create_plugin_manager(implementation: object) -> pluggy.PluginManager:
    """Return a manager for one plugin alone, so that an exception in it cannot stop the others."""
    manager = pluggy.PluginManager("rslossbench")
    manager.add_hookspecs(hookspecs)
    manager.register(implementation)
    return manager


class Registry:
    """The components of the given entry points. A plugin that fails to load records the error in `Plugin.errors`."""

    def __init__(self, plugin_entry_points: Sequence[EntryPoint]) -> None:
        self._import_path_cache: dict[tuple[str, str], OwnComponent] = {}
        self._objects: dict[tuple[str, str], ObjectComponent] = {}
        self._components: dict[str, dict[str, Component]] = {key: {} for key in PLURAL_BY_COMPONENT_TYPE}
        pairs = [(Plugin(PackageInfo.from_entry_point(point)), point) for point in plugin_entry_points]
        # The built-ins go first, so that installing a package never changes what their names mean.
        pairs.sort(key=lambda pair: (not pair[0].package_info.is_built_in, pair[0].package_info.package))
        self.plugins = [plugin for plugin, _ in pairs]
        for plugin, entry_point in pairs:
            try:
                self._load_plugin(plugin, entry_point)
            except (Exception, SystemExit) as error:
                plugin.errors.append(f"failed to load: {format_error(error)}")

    def _load_plugin(self, plugin: Plugin, entry_point: EntryPoint) -> None:
        manager = create_plugin_manager(entry_point.load())
        for component_type, plural in PLURAL_BY_COMPONENT_TYPE.items():
            getattr(manager.hook, f"register_{plural}")(register=partial(self._register, plugin, component_type))
        manager.check_pending()
        plugin.hooks = manager

    def _register(
        self,
        plugin: Plugin,
        component_type: str,
        name: str,
        target: Callable[..., Any] | str,
        *,
        summary: str = "",
        libraries: Sequence[str] = (),
    ) -> None:
        if not _NAME_PATTERN.fullmatch(name):
            plugin.errors.append(f"{component_type} name {name!r} may contain only letters, digits, '-', '_' and '.'")
        elif existing := self._components[component_type].get(name.lower()):
            plugin.errors.append(f"{component_type} name {name!r} is already taken by {existing.package_info.package}")
        else:
            component = Component(component_type, name, target, plugin.package_info, summary, tuple(libraries))
            self._components[component_type][name.lower()] = component
            plugin.components.append(component)

    def clear_import_path_cache(self) -> None:
        """Make each FILE.py:NAME load again. Never call it within a command, whose run ids hash the code as loaded."""
        self._import_path_cache.clear()

    def convert_objects(self, component_type: str, value: Any) -> list[str | ObjectComponent]:
        """Return the items of an option's value, with a component for each object. `add_objects` registers these."""
        return convert_objects(component_type, value, self._components[component_type])

    def add_objects(self, components: Iterable[ObjectComponent]) -> None:
        """Make `get` return these components, in place of earlier objects of the same names."""
        self._objects |= {(component.component_type, component.name): component for component in components}

    def has_object(self, component_type: str, name: str) -> bool:
        """Return whether `get` resolves `name` to an object."""
        return (component_type, name) in self._objects

    def resolve_stored_name(self, component_type: str, name: str, identity: Any) -> str:
        """Return the name for `get` of a stored run's component. Own code must be code that the user has named before.

        Args:
            component_type: One of `RECORDED_TYPES`.
            name: The name that the run stores, which is never imported.
            identity: The entry of the run's provenance.

        Raises:
            UserError: If the code is not known, or has moved or changed. The message has no advice.
        """
        if not is_own_code(component_type, name, identity):
            return name
        source_hash, reasons = get_source_hash(identity), []
        for (key, loaded_name), loaded in (*self._objects.items(), *self._import_path_cache.items()):
            has_same_code = source_hash and (key, loaded.source_hash) == (component_type, source_hash)
            if has_same_code and is_same_component(loaded, name, identity):
                return loaded_name
        if not is_import_path(component_type, name):
            reasons.append("it was a Python object, which a run does not store")
        for component in iter_known_components(component_type, name, source_hash):
            if not isinstance(component, str):
                self._import_path_cache[component_type, component.name] = component
                return component.name
            reasons.append(component)
        reason = reasons[0] if reasons else "it has not been used on this machine, and code is imported only on request"
        raise UserError(f"The run's {component_type} {name} is not available: {reason}.")

    def list_components(self, component_type: str) -> list[Component]:
        """Return the registered components of one type."""
        return list(self._components[component_type].values())

    def get(self, component_type: str, name: str) -> Component:
        """Return a component.

        Args:
            component_type: A key of `PLURAL_BY_COMPONENT_TYPE`.
            name: A registered name in any letter case. It may also be an import path for one of `IMPORT_PATH_TYPES`,
                the name of an added object, a sum of losses, an ensemble of models, or a chain of augmentations.

        Raises:
            UserError: If `name` is unknown, or cannot be imported.
        """
        noun = get_type_noun(component_type)
        if self.has_object(component_type, name):
            return self._objects[component_type, name]
        if {"+", "*"} & set(name) and not is_single_file_target(name):
            if component_type == "loss":
                return parse_loss_expression(name, partial(self.get, component_type))
            if component_type == "model":
                return parse_model_ensemble(name, partial(self.get, component_type))
            if component_type == "augment" and "+" in name:
                return parse_augmentation_chain(name, partial(self.get, component_type))
        if is_torchgeo_dataset(component_type, name):
            torchgeo_component: Component = pkgutil.resolve_name(_TORCHGEO_LOOKUP)(name)
            return torchgeo_component
        if is_import_path(component_type, name):
            if (component_type, name) not in self._import_path_cache:
                self._import_path_cache[component_type, name] = loaded = load_component(component_type, name)
                if component_type in RECORDED_TYPES:
                    record_location(loaded)
            return self._import_path_cache[component_type, name]
        if component_type in IMPORT_PATH_TYPES and name.lower().endswith(".py"):
            raise UserError(f"Name the class or function of {name} that is the {noun}, as in {name}:MyName.")
        if component := self._components[component_type].get(name.lower()):
            return component
        broken = ", ".join(plugin.package_info.package for plugin in self.plugins if plugin.errors)
        hint = f"The name may belong to a plugin that has errors ({broken}): see `rslossbench plugins`."
        valid_names = (component.name for component in self.list_components(component_type))
        raise make_unknown_name_error(noun, name, valid_names, hint if broken else "")


@cache
def get_registry() -> Registry:
    """Return the registry of the installed plugins."""
    return Registry(list(entry_points(group="rslossbench")))
