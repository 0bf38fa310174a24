"""Conversion of the I/O libraries' exceptions to `UserError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rslossbench.errors import UserError


@contextmanager
def translate_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise an exception of `error_types` as a `UserError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except error_types as error:
        # rasterio attaches GDAL's message as the cause.
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(f"Cannot read {path}: {reason}. Copy or export the file again.") from error
