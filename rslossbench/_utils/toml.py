"""Reads user-written TOML files into pydantic models, with errors that name the key."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rslossbench._utils.text import normalize_text
from rslossbench.errors import UserError, make_unknown_name_error

_TYPOGRAPHIC_CHARACTER = re.compile(
    r"[\u00a0\u2000-\u200b\u2018-\u201e\u202f\u3000]"
)  # from web pages and word processors
_ENCODING_HINT = "Save it as UTF-8: Notepad and PowerShell may write UTF-16 or Windows-1252 (ANSI) instead."


def _normalize_name(value: Any) -> Any:
    return normalize_text(value) if isinstance(value, str) else value


def _normalize_table_keys(raw_table: dict[str, Any]) -> dict[str, Any]:
    table = {}
    for raw_key, value in raw_table.items():
        if (key := normalize_text(raw_key)) in table:
            raise UserError(f"The key {key!r} is given twice, in different Unicode forms.")
        table[key] = value
    return table


NonEmptyString = Annotated[str, Field(min_length=1)]
"""A string that is kept as written, as a path must be."""
Name = Annotated[NonEmptyString, BeforeValidator(_normalize_name)]
"""A string in the form of `normalize_text`."""
type ByName[T] = Annotated[dict[str, T], AfterValidator(_normalize_table_keys)]
"""A table whose keys are in the form of `normalize_text`."""


def ensure_list(value: Any) -> list[Any]:
    """Wrap `value` in a list unless it is one."""
    return value if isinstance(value, list) else [value]


class TomlModel(BaseModel):
    """A TOML table whose keys may have any letter case, and hyphens for underscores. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, raw_table: Any) -> Any:
        if not isinstance(raw_table, dict):
            return raw_table
        table = {normalize_text(key).lower().replace("-", "_"): value for key, value in raw_table.items()}
        if len(table) < len(raw_table):
            raise UserError("A key is given twice, in different letter case.")
        if unknown_keys := table.keys() - cls.model_fields.keys():
            raise make_unknown_name_error("key", min(unknown_keys), cls.model_fields)
        return table


def _get_syntax_hint(text: str, message: str) -> str:
    if re.search(r"\\|hex", message):
        return " Write paths with / or within 'single quotes'."
    line_match = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(line_match[1]) - 1] if line_match else ""
    if match := _TYPOGRAPHIC_CHARACTER.search(line):
        return f" The line has the character {unicodedata.name(match[0])}. Replace it with an ASCII space or quote."
    return ""


def read_toml[Model: TomlModel](path: Path, model: type[Model]) -> Model:
    """Read `path` as an instance of `model`.

    Raises:
        UserError: If the file is unreadable or invalid. The caller adds the path to the message.
    """
    try:
        text = path.read_text(encoding="utf-8")
        if "\0" in text:  # UTF-16 without a byte order mark can be valid UTF-8
            raise UserError(f"The file is not UTF-8 text: it contains null bytes. {_ENCODING_HINT}")
        # A file that was concatenated from several has a byte order mark at the start of each part.
        return model.model_validate(tomllib.loads(re.sub(r"(?m)^\ufeff+", "", text)))
    except OSError as error:
        raise UserError(f"Cannot read the file: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line_number} has the byte 0x{error.object[error.start]:02X}"
        raise UserError(f"The file is not UTF-8 text: {cause}. {_ENCODING_HINT}") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The file is not valid TOML: {error}.{_get_syntax_hint(text, str(error))}") from error
    except ValidationError as error:
        details = error.errors()[0]
        location = " ".join(str(part + 1) if isinstance(part, int) else part for part in details["loc"]).strip()
        cause = details.get("ctx", {}).get("error") or f"{details['msg']}."
        raise UserError(f"{location}: {cause}" if location else str(cause)) from error
