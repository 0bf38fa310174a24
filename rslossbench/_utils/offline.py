"""The environment variables that forbid downloads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

OFFLINE_VARIABLE = "RSLOSSBENCH_OFFLINE"


def is_offline(variable: str = OFFLINE_VARIABLE) -> bool:
    """Return whether the environment variable `variable` forbids downloads."""
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@contextmanager
def forbid_downloads() -> Iterator[None]:
    """Set RSLOSSBENCH_OFFLINE within the block."""
    previous_value = os.environ.get(OFFLINE_VARIABLE, "")
    os.environ[OFFLINE_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ[OFFLINE_VARIABLE] = previous_value
