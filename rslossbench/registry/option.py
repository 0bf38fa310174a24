"""A component's option: a keyword parameter of its factory."""

import builtins
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from rslossbench.errors import UserError


@dataclass(frozen=True)
class ComponentOption:
    """An option that `--set` can give, with its type annotation and default.

    If `is_inferred` is set, `annotation` is the type of the default, which does not rule out None, a list, or a
    fraction in place of an integer.
    """

    name: str
    annotation: Any
    default: Any
    is_inferred: bool = False

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter, function: Callable[..., Any]) -> Self:
        """Describe a parameter of `function`. An annotation that cannot be resolved counts as `Any`."""
        if parameter.annotation is parameter.empty:
            return cls(parameter.name, Any, parameter.default)
        # One at a time: another parameter's annotation may name something that is imported for type checkers only.
        annotated = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
        module = sys.modules.get(function.__module__, builtins)  # a worker lacks the module of a pickled object
        try:
            hints = get_type_hints(annotated, vars(module), include_extras=True)
        except NameError:
            return cls(parameter.name, Any, parameter.default)
        return cls(parameter.name, hints[parameter.name], parameter.default)

    def infer_annotation(self) -> Self:
        """Return the option with the type of its default, if that is a boolean or a number and it has no annotation."""
        if self.annotation is Any and type(self.default) in (bool, int, float):
            return replace(self, annotation=type(self.default), is_inferred=True)
        return self

    @property
    def is_required(self) -> bool:
        """Whether the option has no default."""
        return self.default is inspect.Parameter.empty

    @property
    def has_literal_default(self) -> bool:
        """Whether JSON can represent the default."""
        return is_literal(self.default)

    @property
    def type_name(self) -> str:
        """The annotation as text."""
        return inspect.formatannotation(self.annotation).replace("collections.abc.", "")

    @property
    def serialized_default(self) -> Any:
        """The default as JSON, or its repr if JSON cannot represent it."""
        return to_jsonable_python(self.default, fallback=repr)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)
        return TypeAdapter(self.annotation, config=config)

    def parse(self, value: Any) -> Any:
        """Convert `value` to the annotated type, or raise `UserError`."""
        if value is None and self.default is None:  # also for `alpha: float = None`
            return None
        if self.is_inferred:
            if value is None or isinstance(value, list | tuple | dict):
                return value
            if self.annotation is int and not (number := replace(self, annotation=float).parse(value)).is_integer():
                return number
        try:
            parsed_value = self._adapter.validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
        else:
            if _count_booleans(parsed_value) >= _count_booleans(value):  # pydantic converts true to 1
                return parsed_value
            cause = "Input should be a number, not a boolean"
        raise UserError(f"Option {self.name!r} ({self.type_name}) cannot be {value!r}: {cause}.")

    def serialize(self, value: Any) -> Any:
        """Validate `value`, and return the canonical JSON form that a run stores."""
        try:
            return to_jsonable_python(self.parse(value))
        except PydanticSerializationError:
            raise UserError(
                f"Option {self.name!r} is stored with the run, so it must be numbers, text or lists of them, "
                f"not a {type(value).__name__}."
            ) from None

    def is_default(self, serialized_value: Any) -> bool:
        """Return whether a value from `serialize` equals the default."""
        return not self.is_required and bool(serialized_value == self.serialized_default)


def is_literal(value: Any) -> bool:
    """Return whether `value` is None, a boolean, a number, a string, or a list or tuple of these."""
    if isinstance(value, list | tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _count_booleans(value: Any) -> int:
    return sum(map(_count_booleans, value)) if isinstance(value, list | tuple | set) else isinstance(value, bool)
