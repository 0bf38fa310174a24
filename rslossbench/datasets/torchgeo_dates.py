"""Selects the dates of a torchgeo sample that has a time axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rslossbench.errors import UserError
from rslossbench.limits import MAX_BANDS

type DateSelection = int | list[int] | Literal["all"]


@dataclass(frozen=True)
class LayerSelection:
    """The dates of an image, and the layer of a mask, that are read.

    Attributes:
        dates: A number of evenly spaced dates, the indices of the dates, or "all".
        mask_layer: An index into the leading axis of a mask, or None for the entire mask.
        dates_option: The name of `dates` in error messages.
    """

    dates: int | Sequence[int] | Literal["all"] = "all"
    mask_layer: int | None = None
    dates_option: str = "date_selection"

    def __post_init__(self) -> None:
        count = self.dates if isinstance(self.dates, int) else len(self.dates)
        if not 1 <= count <= MAX_BANDS or (isinstance(self.dates, str) and self.dates != "all"):
            raise UserError(
                f"{self.dates_option} takes a number of dates from 1 to {MAX_BANDS:,}, a list of indices such as "
                f"[0,-1], or 'all', not {self.dates!r}."
            )

    def select_dates(self, date_count: int) -> list[int]:
        """Return the selected indices of a series. A series that is shorter than `dates` repeats some."""
        if isinstance(self.dates, str):
            return list(range(date_count))
        if not isinstance(self.dates, int):
            return [_resolve_index(index, date_count, self.dates_option, "dates") for index in self.dates]
        if self.dates == 1:
            return [date_count // 2]
        return [int(step * (date_count - 1) / (self.dates - 1) + 0.5) for step in range(self.dates)]

    def select_mask_layers(self, layer_count: int) -> list[int]:
        """Return the selected indices of a mask's leading axis."""
        if self.mask_layer is None:
            return list(range(layer_count))
        return [_resolve_index(self.mask_layer, layer_count, "mask_layer", "mask layers")]


def _resolve_index(index: int, length: int, option: str, noun: str) -> int:
    if not -length <= index < length:
        raise UserError(f"{option} has the index {index}, but a sample has only {length} {noun}, counted from 0.")
    return index % length
