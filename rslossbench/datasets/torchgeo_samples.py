"""Reads the samples of a torchgeo dataset as channels-last arrays, with their dates stacked as bands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.band_names import format_dated_name
from rslossbench.data.io.masks import parse_mask_keys
from rslossbench.datasets.torchgeo_dates import LayerSelection
from rslossbench.datasets.torchgeo_nodata import NodataTracker
from rslossbench.datasets.torchgeo_transforms import SAMPLE_KEYS, Sample
from rslossbench.errors import UserError

_SERIES_RANK = 4  # [dates, bands, H, W]


@dataclass(frozen=True)
class SampleArrays:
    """One sample.

    Attributes:
        values: For "image" and "mask", an array of shape [H, W] or [H, W, bands].
        valid_masks: For the same keys, the [H, W] mask of the pixels that have data.
        date_count: The number of stacked dates, or None if the image has no time axis.
    """

    values: dict[str, NDArray[Any]]
    valid_masks: dict[str, NDArray[np.bool_]]
    date_count: int | None

    def name_bands(self, band_names: Any) -> list[str]:
        """Return a name for each stacked band, given those of one date. The list is empty if there is none to give."""
        date_count = self.date_count or 1
        band_count = np.atleast_3d(self.values["image"]).shape[2] // date_count
        if not isinstance(band_names, list | tuple) or len(band_names) != band_count:
            band_names = [f"band{number}" for number in range(1, band_count + 1)] if date_count > 1 else []
        if date_count == 1:
            return list(map(str, band_names))
        return [format_dated_name(name, date) for date in range(1, date_count + 1) for name in band_names]


class SampleReader:
    """Reads the samples of a dataset. It is not thread-safe.

    Args:
        dataset: A torchgeo dataset, or a wrapper of one.
        name: The dataset's name in error messages.
        queries: The argument of `dataset[...]` for each sample.
        labels: The mask keys, as in `Source.labels`.
        nodata: As for `from_torchgeo`.
        selection: The dates and the mask layer.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        queries: Sequence[Any],
        labels: Mapping[Any, Any],
        nodata: float | None,
        selection: LayerSelection,
    ) -> None:
        self.name, self.queries, self._selection = name, queries, selection
        self.mask_keys = parse_mask_keys(labels, "from_torchgeo")
        self.tracker = NodataTracker(dataset, nodata, self._is_label, selection)

    def _is_label(self, value: float) -> bool:
        # Not a range such as ">0", which includes a nodata value by accident.
        return any(np.array_equal(key.ranges, [(value, value)], equal_nan=True) for key in self.mask_keys)

    def read_sample(self, index: int) -> Sample:
        """Return a sample as the dataset does."""
        sample = self.tracker[self.queries[index]]
        if not {"image", "mask"} <= sample.keys():
            raise UserError(
                f"The samples of {self.name} must have the keys image and mask, but have {', '.join(sample)}. "
                "Omit unlabelled splits from `splits`."
            )
        return sample

    def read_arrays(self, index: int) -> SampleArrays:
        """Return a sample with the selected dates and mask layer."""
        sample, valid_masks = self.read_sample(index), self.tracker.valid_masks or {}
        image, mask = (sample[key].numpy() for key in SAMPLE_KEYS)
        date_count = None
        if image.ndim > _SERIES_RANK:
            raise UserError(f"{self.name} has an image of shape {list(image.shape)}; expected [dates, bands, H, W].")
        if mask.ndim > 2:
            mask = self._select_mask_layer(mask.reshape(-1, *mask.shape[-2:]), image.ndim == _SERIES_RANK)
        if image.ndim == _SERIES_RANK:
            date_indices = self._select_dates(len(image))
            image, date_count = image[date_indices].reshape(-1, *image.shape[-2:]), len(date_indices)
        elif self._selection.dates != "all":
            raise UserError(f"The images of {self.name} have no time axis. Omit {self._selection.dates_option}.")
        arrays = dict(zip(SAMPLE_KEYS, (image, mask), strict=True))
        return SampleArrays(
            {key: np.moveaxis(array, 0, -1) if array.ndim == 3 else array for key, array in arrays.items()},
            {
                key: valid_masks[key].numpy() if key in valid_masks else np.ones(array.shape[-2:], np.bool_)
                for key, array in arrays.items()
            },
            date_count,
        )

    @cached_property
    def _first_date_count(self) -> int:
        return len(self.read_sample(0)["image"])

    def _select_dates(self, date_count: int) -> list[int]:
        if self._selection.dates == "all" and date_count != self._first_date_count:
            raise UserError(
                f"The series of {self.name} differ in length ({self._first_date_count} and {date_count} dates). "
                f"Select a number of evenly spaced dates, as in {self._selection.dates_option}="
                f"{min(self._first_date_count, date_count)}."
            )
        return self._selection.select_dates(date_count)

    def _select_mask_layer(self, layers: NDArray[Any], has_dates: bool) -> NDArray[Any]:
        layers = layers[self._selection.select_mask_layers(len(layers))]
        if not has_dates or any(key.text.startswith("#") for key in self.mask_keys):
            return layers  # the mask decoder reads colors
        if (layers[1:] != layers[:1]).any():
            raise UserError(
                f"A mask of {self.name} has {len(layers)} different layers, such as one per date. Select the one to "
                "predict, as in mask_layer=-1 for the last."
            )
        return layers[:1]
