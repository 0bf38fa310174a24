"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

_MAX_LISTED_NAMES = 30


class UserError(ValueError):
    """An option or a file is invalid. The message names it, and says how to fix it."""


class Unsuitable(UserError):
    """Components that are each valid cannot be combined. A grid skips that run, with the message as the reason."""


def make_unknown_name_error(description: str, name: str, valid_names: Iterable[str], hint: str = "") -> UserError:
    """Return the error "Unknown DESCRIPTION 'NAME'", with the closest of `valid_names` and then `hint`."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in sorted(valid_names)}
    sentences = [f"Unknown {description} {name!r}."]
    if matches := get_close_matches(name.lower(), by_lowercase, n=3, cutoff=0.5):
        sentences.append(f"Did you mean {' or '.join(repr(by_lowercase[match]) for match in matches)}?")
    if len(by_lowercase) <= _MAX_LISTED_NAMES:
        sentences.append(f"Available: {', '.join(by_lowercase.values()) or 'none'}.")
    return UserError(" ".join([*sentences, hint]).strip())


def format_error(error: BaseException) -> str:
    """Return the message of a `UserError`, or else the error's type and the first line of its message."""
    if isinstance(error, UserError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


@contextmanager
def prefix_errors(context: str) -> Iterator[None]:
    """Prefix "CONTEXT: " to the message of a `UserError` that is raised within the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{context}: {error}") from error


def require_extra(module: str, extra: str) -> None:
    """Raise `UserError` unless `module`, which the package's `extra` provides, is installed."""
    if find_spec(module) is None:
        raise UserError(f"The module {module} is not installed: pip install 'rslossbench[{extra}]'.")
