"""Normalizes names and paths, and formats text for messages."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFC, without byte order marks, so that equal text compares equal."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def fold_name(name: str) -> str:
    """Return a key under which names are equal regardless of their Unicode form and letter case."""
    return normalize_text(normalize_text(name).casefold())


def normalize_option_value(value: Any) -> Any:
    """Apply `normalize_text` to the strings in a value, list or table, except to paths, whose form is significant."""
    if isinstance(value, list):
        return list(map(normalize_option_value, value))
    if isinstance(value, dict):
        return {normalize_option_value(key): normalize_option_value(item) for key, item in value.items()}
    if not isinstance(value, str) or value.isascii() or re.search(r"[/\\]", value) or os.path.lexists(value):
        return value
    return normalize_text(value)


def find_stored_path(path: Path) -> Path:
    """Return `path` in the Unicode form in which its components are stored. Missing components stay unchanged.

    Linux and Windows compare file names by code point, while files from macOS often have decomposed accents.
    """
    if str(path).isascii() or os.path.lexists(path):
        return path
    stored_path = Path()
    for name in path.parts:
        stored_path /= name
        if not name.isascii() and not os.path.lexists(stored_path):
            with suppress(OSError, ValueError):
                siblings = stored_path.parent.iterdir()
                matches = (sibling for sibling in siblings if normalize_text(sibling.name) == normalize_text(name))
                stored_path = min(matches, default=stored_path)
    return stored_path


def replace_unprintable(text: str) -> str:
    """Replace control characters, line breaks and undecodable bytes with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
