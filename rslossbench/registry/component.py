"""A registered loss, model, augmentation, dataset, metric, listener or executor."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import EntryPoint, version
from numbers import Number
from typing import Any, Self

from rslossbench._utils.hashing import get_or_compute, hash_code, hash_source
from rslossbench.errors import UserError, format_error, make_unknown_name_error
from rslossbench.registry.option import ComponentOption
from rslossbench.registry.result_versions import COMPONENT_VERSIONS, get_raised_versions

# The runner passes these to a factory that has a parameter of that name. They are not options.
_INJECTED_ARGUMENTS = {
    "loss": ("class_names",),
    "model": ("encoder", "weights", "crop", "modalities"),
    "augment": ("band_mean", "band_std", "modalities"),
    "dataset": ("root", "wanted_modalities"),
    "metric": ("class_names",),
    "executor": ("device", "out"),
}


def get_type_noun(component_type: str) -> str:
    """Return the word for a component type in messages. The type itself is the name of its option."""
    return "augmentation" if component_type == "augment" else component_type


@dataclass(frozen=True)
class PackageInfo:
    """The distribution that provides a component, and the module that registers it."""

    package: str
    version: str
    module: str

    @classmethod
    def from_entry_point(cls, entry_point: EntryPoint) -> Self:
        """Describe the distribution of `entry_point`."""
        if entry_point.dist is None:
            return cls(entry_point.name, "unknown", entry_point.module)
        return cls(entry_point.dist.name, entry_point.dist.version, entry_point.module)

    @property
    def is_built_in(self) -> bool:
        """Whether the distribution is rslossbench itself."""
        return self.package == "rslossbench"


@dataclass(frozen=True, eq=False)
class Component:
    """A factory with its options. `target`, `registered_summary` and `libraries` come from `Register`."""

    component_type: str
    name: str
    target: Callable[..., Any] | str
    package_info: PackageInfo
    registered_summary: str = ""
    libraries: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{get_type_noun(self.component_type)} {self.name!r}"

    @cached_property
    def factory(self) -> Callable[..., Any]:
        """The target, imported if it is a string."""
        if not isinstance(self.target, str):
            return self.target
        try:
            factory: Callable[..., Any] = pkgutil.resolve_name(self.target)
        except Exception as error:
            raise UserError(
                f"The {self} of {self.package_info.package} cannot be imported from {self.target}: "
                f"{format_error(error)}"
            ) from error
        return factory

    @property
    def description(self) -> str:
        """The factory's docstring."""
        return inspect.cleandoc(self.factory.__doc__ or "")

    @property
    def summary(self) -> str:
        """The line that `rslossbench list` prints."""
        return self.registered_summary or self.description.partition("\n")[0]

    @property
    def is_built_in(self) -> bool:
        """Whether all of the component's code is part of rslossbench."""
        return self.package_info.is_built_in

    @property
    def is_declared_capturable(self) -> bool:
        """Whether the loss or network allows a CUDA graph to replay it, as all built-in ones do."""
        return self.is_built_in or bool(getattr(self.factory, "capturable", False))

    def _inspect_factory(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Cache a built-in component's `compute()` on disk, so that planning a finished grid imports no torch."""
        # A plugin's result may depend on anything.
        if self.component_type not in ("loss", "model", "augment") or not self.is_built_in:
            return compute()
        return get_or_compute([str(self), hash_source("rslossbench"), self.identity, key], compute)

    @cached_property
    def is_network(self) -> bool:
        """Whether this is a model that the trainer trains, rather than an estimator that fits itself."""
        return self.component_type == "model" and not self._inspect_factory(
            "is_estimator", lambda: hasattr(self.factory, "fit") and hasattr(self.factory, "predict")
        )

    @cached_property
    def recommended_options(self) -> Mapping[str, Any]:
        """A model's `budget`: training options that override the dataset's recipe."""
        return dict(self._inspect_factory("budget", lambda: dict(getattr(self.factory, "budget", {}))))

    @cached_property
    def _parameter_names(self) -> list[str]:
        return list(self._inspect_factory("parameters", lambda: list(inspect.signature(self.factory).parameters)))

    def accepts_argument(self, name: str) -> bool:
        """Return whether the factory has a parameter `name`."""
        return name in self._parameter_names

    @property
    def _injected_names(self) -> tuple[str, ...]:
        return _INJECTED_ARGUMENTS.get(self.component_type, ())

    @property
    def _infers_option_types(self) -> bool:
        # The stored options of the other types are parsed again when a run is loaded.
        return self.component_type in ("loss", "augment")

    def _get_fresh_factory(self) -> Callable[..., Any]:
        """Return the factory to call for a new instance."""
        return self.factory

    @cached_property
    def _is_batch_function(self) -> bool:
        """Whether the target is an augmentation itself, `function(images, target, **options)`, and not its factory."""
        if self.component_type != "augment" or inspect.isclass(self.factory):
            return False
        signature = inspect.signature(getattr(self.factory, "forward", self.factory))
        return any(
            parameter.default is parameter.empty
            and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            and name not in _INJECTED_ARGUMENTS["augment"]
            for name, parameter in signature.parameters.items()
        )

    @cached_property
    def options(self) -> dict[str, ComponentOption]:
        """The keyword parameters of the factory, or of the function that its `get_options_source()` returns."""
        function = getattr(self.factory, "get_options_source", lambda: self.factory)()
        parameters = list(inspect.signature(function).parameters.values())
        if (self.is_network and function is self.factory) or self._is_batch_function:
            parameters = parameters[2:]  # the band and class counts, or the images and the target
        excluded = (*self._injected_names, *getattr(self.factory, "excluded_options", ()))
        options = [
            ComponentOption.from_parameter(parameter, function)
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and parameter.name not in excluded
        ]
        return {option.name: option.infer_annotation() if self._infers_option_types else option for option in options}

    @cached_property
    def option_names(self) -> list[str]:
        """The keys of `options`, which for a built-in component need no import."""
        return list(self._inspect_factory("options", lambda: list(self.options)))

    def get_option(self, name: str) -> ComponentOption:
        """Return the option `name`, or raise `UserError`."""
        if name not in self.options:
            raise make_unknown_name_error(f"option of the {self},", name, self.options)
        return self.options[name]

    def resolve_option_names(self, key: str) -> list[str]:
        """Return the options that a `--set` key refers to. The key may start with the component's name."""
        name = key.removeprefix(f"{self.name}.")
        return [name] if name in self.option_names else []

    def serialize_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `options`, and return as JSON those that differ from their defaults."""

        def serialize() -> dict[str, Any]:
            values = {name: self.options[name].serialize(value) for name, value in options.items()}
            return {name: value for name, value in values.items() if not self.options[name].is_default(value)}

        return dict(self._inspect_factory(list(options.items()), serialize)) if options else {}

    def parse_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Convert options, with keys as in `--set`, to the declared types. Arrays and tensors are left unchanged.

        Raises:
            UserError: If a key is unknown, or a value does not have the option's type.
        """
        parsed_options = {}
        for key, value in sorted(options.items(), key=lambda item: "." in item[0]):  # qualified keys override
            is_array = hasattr(value, "shape") and not isinstance(value, Number)
            for name in self.resolve_option_names(key) or [self.get_option(key).name]:
                parsed_options[name] = value if is_array else self.options[name].parse(value)
        return parsed_options

    def create(self, *arguments: Any, options: Mapping[str, Any], **injected_arguments: Any) -> Any:
        """Call the factory with `arguments`, `options`, and those of `injected_arguments` that it accepts.

        Raises:
            UserError: If an option is unknown, or a required one is missing.
        """
        for name in options:
            self.get_option(name)
        for option in self.options.values():
            if option.is_required and option.name not in options:
                raise UserError(f"The {self} needs a value: --set {self.component_type}.{option.name}=VALUE.")
        accepted = {name: value for name, value in injected_arguments.items() if self.accepts_argument(name)}
        if self._is_batch_function:
            return partial(self.factory, **options, **accepted)
        return self._get_fresh_factory()(*arguments, **options, **accepted)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """A JSON value that changes when the component's results can: a result version, or a hash of its code."""
        libraries = {library: version(library) for library in self.libraries}
        if self.is_built_in:
            result_version = COMPONENT_VERSIONS[self.component_type][self.name]
            return {"package": "rslossbench", "result_version": result_version, "libraries": libraries}
        if isinstance(self.target, str):
            module = self.target.partition(":")[0]
        else:
            module = getattr(self.target, "__module__", self.package_info.module)
        package = self.package_info.module.partition(".")[0]
        modules = [package] if module.partition(".")[0] == package else [package, module]
        return {
            "package": self.package_info.package,
            "version": self.package_info.version,
            "source": hash_code(*modules),
            "libraries": libraries,
            "built_in_versions": get_raised_versions(self.component_type),
        }

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the component's part of the run id, given its serialized non-default `options`."""
        return [self.name, self.identity, options]
