"""Describes the fields of a pydantic model as command-line options, and parses their values."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from rslossbench.errors import UserError, make_unknown_name_error


@dataclass(frozen=True)
class Help:
    """The help of an option, given as `Annotated` metadata.

    Attributes:
        text: The description.
        metavar: The placeholder for the value. By default the choices of a `Literal` or `bool`, or else "N".
        default: The text that describes the default, where the field's own default would mislead.
    """

    text: str
    metavar: str | None = None
    default: str | None = None


@dataclass(frozen=True)
class Option:
    """A model field that has `Help` metadata."""

    name: str
    field: FieldInfo
    help: Help

    @property
    def flag(self) -> str:
        """The command-line flag, such as "--batch-size"."""
        return f"--{self.name.replace('_', '-')}"

    @cached_property
    def value_type(self) -> Any:
        """The field's type, without `None`."""
        annotation = self.field.annotation
        if get_origin(annotation) in (Union, UnionType) and NoneType in get_args(annotation):
            return next(member for member in get_args(annotation) if member is not NoneType)
        return annotation

    @property
    def choices(self) -> tuple[str, ...]:
        """The values of a `Literal` field. Other fields have none."""
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def metavar(self) -> str:
        """The placeholder for the value in the help."""
        return self.help.metavar or "|".join(self.choices) or ("true|false" if self.value_type is bool else "N")

    def format_help(self, with_default: bool = True) -> str:
        """Return the help text, followed by the default if `with_default` is set and there is one."""
        default = self.help.default or self.field.default
        return self.help.text + (f" Default: {default}." if with_default and default not in (None, ()) else "")

    def parse(self, text: str) -> Any:
        """Convert `text` to the field's type.

        Raises:
            UserError: If the value has the wrong type or is out of bounds.
        """
        if self.choices:
            if text.lower() not in self.choices:
                raise make_unknown_name_error(self.flag, text, self.choices)
            return text.lower()
        value: str | float = text
        if self.value_type is int:
            with suppress(ValueError):
                value = float(text)  # accepts 1e4
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            details = error.errors()[0]
            if isinstance(cause := details.get("ctx", {}).get("error"), UserError):
                raise cause from None
            raise UserError(f"{self.flag} takes {self._format_domain()}, not {text!r}.") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        annotation: Any = Annotated[self.value_type, *self.field.metadata]
        return TypeAdapter(annotation, config={"allow_inf_nan": False})

    def _format_domain(self) -> str:
        schema = self._adapter.json_schema()
        if "anyOf" in schema:
            number_schema, word_schema = schema["anyOf"]
            return f"{self._format_schema(number_schema)}, or {word_schema['const']}"
        return self._format_schema(schema)

    def _format_schema(self, schema: dict[str, Any]) -> str:
        noun = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}.get(schema["type"])
        if {"minimum", "maximum"} <= schema.keys():
            return f"{noun} from {schema['minimum']:,} to {schema['maximum']:,}"
        phrases = {
            "minimum": "of {:,} or more",
            "exclusiveMinimum": "above {:,}",
            "maximum": "up to {:,}",
            "exclusiveMaximum": "below {:,}",
        }
        bounds = " and ".join(phrase.format(schema[key]) for key, phrase in phrases.items() if key in schema)
        return f"{noun or self.metavar} {bounds}".strip()


def collect_options(model: type[BaseModel]) -> dict[str, Option]:
    """Return the fields of `model` that have `Help` metadata, by name."""
    return {
        name: Option(name, field, metadata)
        for name, field in model.model_fields.items()
        for metadata in field.metadata
        if isinstance(metadata, Help)
    }
