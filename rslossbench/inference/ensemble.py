"""Checks that the runs of one prediction can be averaged."""

from collections.abc import Sequence

from rslossbench.errors import UserError
from rslossbench.storage.record import RunRecord


def validate_runs(records: Sequence[RunRecord], tta: bool) -> None:
    """Raise `UserError` if the runs cannot be averaged, or an estimator is given `tta`."""
    first = records[0]
    for record in records:
        metadata = record.metadata
        for noun, names, first_names in (
            ("classes", metadata.classes, first.metadata.classes),
            ("modalities", metadata.bands, first.metadata.bands),
        ):
            if set(names) != set(first_names):
                raise UserError(
                    f"{record.path} has the {noun} {', '.join(names)}, but {first.path} has {', '.join(first_names)}. "
                    f"Only runs with the same {noun} can be averaged."
                )
        if tta and not metadata.config.is_network:
            raise UserError(
                f"--tta needs a neural network, but {record.path} is of {metadata.config.model!r}. Omit --tta."
            )
