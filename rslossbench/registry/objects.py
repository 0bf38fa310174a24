"""Turns the losses, models and datasets that `rslossbench.run` receives as Python objects into named components."""

import inspect
import logging
import os
import pkgutil
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from rslossbench.errors import UserError, format_error, prefix_errors
from rslossbench.registry.component import PackageInfo
from rslossbench.registry.option import is_literal
from rslossbench.registry.own_component import OwnComponent, adapt_target
from rslossbench.registry.result_versions import get_raised_versions

if TYPE_CHECKING:
    from rslossbench.registry.snapshot import Snapshot

OBJECT_TYPES = ("loss", "model", "dataset")
OBJECT_PACKAGE = "Python object"
"""The `package` in the identity of an object."""

_HASH_FUNCTION = "rslossbench.datasets.strict_hash:hash_object_strictly"
_SPLITS = {"train", "val", "test"}
_MAX_ARGUMENT_LENGTH = 30
_MAX_ARGUMENT_COUNT = 4

_logger = logging.getLogger("rslossbench")


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectComponent(OwnComponent):
    """A component that is given as an object. It can be pickled, and its name is not part of the run id."""

    snapshot: "Snapshot"

    @cached_property
    def factory(self) -> Callable[..., Any]:
        """The factory from which the options are read."""
        return self._get_fresh_factory()

    def _get_fresh_factory(self) -> Callable[..., Any]:
        # A dataset may be large, and is only read.
        value = self.snapshot.value if self.component_type == "dataset" else self.snapshot.create_copy()
        with prefix_errors(f"{self.component_type}={self.name}"):
            return adapt_target(self.component_type, value)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The hash of the object's code and state. A dataset has none, since the run id covers its content."""
        versions = get_raised_versions(self.component_type)
        return {"package": OBJECT_PACKAGE, "source": self.source_hash, "built_in_versions": versions}

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the result key, without the name."""
        return [self.identity, *self._identify_options(options)]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def list_items(value: Any) -> list[Any]:
    """Return the items of a collection of option values, or `[value]`. Some models and datasets are iterable."""
    is_dataset = any(base.__name__ == "Dataset" for base in type(value).__mro__)
    is_single = isinstance(value, str | Mapping) or callable(value) or hasattr(value, "fit") or is_dataset
    return list(value) if isinstance(value, Iterable) and not is_single else [value]


def convert_objects(component_type: str, value: Any, taken_names: Collection[str]) -> list[str | ObjectComponent]:
    """Return the items of an option's value, with a component for each one that is not a string or a path.

    Args:
        component_type: One of `OBJECT_TYPES`.
        value: A name, an object, a mapping from row names to objects, or a collection of these.
        taken_names: The registered names of that type, in lowercase.

    Raises:
        UserError: If a name is invalid, or an object cannot be a component of that type.
    """
    items = [item for entry in list_items(value) for item in _iter_converted_items(component_type, entry)]
    for index, item in enumerate(items):
        if isinstance(item, ObjectComponent) and item.name.lower() in taken_names:
            items[index] = replace(item, name=f"{item.name}()")
    counts = Counter(item.name.lower() for item in items if isinstance(item, ObjectComponent))
    numbers: Counter[str] = Counter()
    for index, item in enumerate(items):
        if isinstance(item, ObjectComponent) and counts[key := item.name.lower()] > 1:
            numbers[key] += 1
            items[index] = replace(item, name=f"{item.name} #{numbers[key]}")
    return items


def _iter_converted_items(component_type: str, item: Any) -> Iterator[str | ObjectComponent]:
    if isinstance(item, str | os.PathLike):
        yield str(item)
    elif isinstance(item, Mapping) and not (component_type == "dataset" and item and item.keys() <= _SPLITS):
        for name, value in item.items():
            if not (isinstance(name, str) and _is_valid_name(name)) or isinstance(value, str | os.PathLike):
                raise UserError(
                    f"A mapping in {component_type} takes names without ':', '/' or '.toml' as keys and objects as "
                    f"values, unlike {name!r}: {type(value).__name__}."
                )
            yield _create_component(component_type, name, value)
    else:
        yield _create_component(component_type, _format_name(item), item)


def _is_valid_name(text: str) -> bool:
    """Return whether `text` can be printed, and cannot be mistaken for a path."""
    return bool(text.strip()) and text.isprintable() and not any(part in text.lower() for part in (":", "/", ".toml"))


def _create_component(component_type: str, name: str, value: Any) -> ObjectComponent:
    from rslossbench.registry.snapshot import Snapshot

    snapshot, package_info = Snapshot(value, f"{component_type} {name!r}"), PackageInfo(OBJECT_PACKAGE, "", "")
    component = ObjectComponent(component_type, name, "", package_info, snapshot=snapshot)
    _ = component.factory  # rejects an unsuitable object, and records the state that is hashed
    if component_type == "dataset":
        return component
    try:
        source_hash = pkgutil.resolve_name(_HASH_FUNCTION)(value)
    except Exception as error:
        _logger.warning(f"Changes to the {component} cannot be detected, so it always trains: {format_error(error)}")
        source_hash = uuid.uuid4().hex
    return replace(component, source_hash=source_hash)


def _format_name(value: Any) -> str:
    """Return a name such as "Focal(gamma=2)", with the short arguments that differ from their defaults."""
    name, arguments = _describe_call(value)
    texts = [
        f"{key}={argument!r}" for key, argument in arguments.items() if argument is not None and is_literal(argument)
    ]
    texts = [text for text in texts if len(text) <= _MAX_ARGUMENT_LENGTH and _is_valid_name(text)]
    return f"{name}({', '.join(texts[:_MAX_ARGUMENT_COUNT])})" if texts else name


def _describe_call(value: Any) -> tuple[str, Mapping[str, Any]]:
    """Return the name of the class or function behind `value`, and the arguments that are bound to it."""
    if isinstance(value, partial):
        name, arguments = _describe_call(value.func)
        return name, {**arguments, **value.keywords}
    if isinstance(value, Mapping):
        return _describe_call(next(iter(value.values())))[0], {}
    if inspect.isfunction(value):
        return _describe_function(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__, {}
    parameters: Sequence[inspect.Parameter] = ()
    with suppress(ValueError, TypeError, NameError):
        parameters = list(inspect.signature(type(value)).parameters.values())
    defaults = {parameter.name: parameter.default for parameter in parameters if parameter.name != "classes"}
    arguments = {name: argument for name in defaults if is_literal(argument := getattr(value, name, None))}
    return type(value).__name__, {name: item for name, item in arguments.items() if repr(item) != repr(defaults[name])}


def _describe_function(function: Any) -> tuple[str, Mapping[str, Any]]:
    """Name a function with its closure. A lambda is named after the first class or function that it uses."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has not been assigned
            variables[name] = cell.cell_contents
    if function.__name__ != "<lambda>":
        return function.__name__, variables
    scope = function.__globals__ | variables
    for name in (*variables, *function.__code__.co_names):
        if callable(value := scope.get(name)):
            return name, variables
        if inspect.ismodule(value):
            scope = scope | vars(value)  # the next name may be its attribute
    return "lambda", variables
