"""Recovers the pixels without data, which the samples of a torchgeo dataset do not mark."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numpy as np
import rasterio.merge
import torch
from numpy.typing import NDArray
from rasterio.vrt import WarpedVRT
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torchgeo.datasets import RasterDataset, UnionDataset, merge_samples

from rslossbench.datasets.torchgeo_dates import LayerSelection
from rslossbench.datasets.torchgeo_transforms import (
    SAMPLE_KEYS,
    CheckedTransform,
    Sample,
    ValidMasks,
    flatten_bands,
    resize_valid_mask,
)

_AMBIGUOUS_NODATA_VALUES = (0, 255)  # unlike -9999, these values also occur in single bands of valid pixels
_DEFAULT_NODATA_VALUES = (-9999, -32768)  # a `NonGeoDataset` does not pass on the value that its files declare


class NodataTracker:
    """A proxy for a dataset and those nested in it, which sets `valid_masks` at each read. It is not thread-safe.

    Args:
        dataset: A torchgeo dataset, or a wrapper such as `Subset`. It is not modified.
        nodata: A value that marks missing data in the imagery before its transforms, besides what the files declare.
        is_label: Returns whether `labels` names a mask value. That value is a label even if a file declares it nodata.
        selection: The dates and the mask layer that are read. A pixel is valid if it has data in all of them.
    """

    def __init__(
        self, dataset: Any, nodata: float | None, is_label: Callable[[float], bool], selection: LayerSelection
    ) -> None:
        self._dataset = copy.copy(dataset)
        self._nodata, self._is_label, self._selection = nodata, is_label, selection
        self._original_transform = getattr(dataset, "transforms", None)
        self._children: list[NodataTracker] = []
        self._query: Any = None
        self.valid_masks: ValidMasks | None = None
        for name, value in getattr(dataset, "__dict__", {}).items():
            if isinstance(value, TorchDataset):
                vars(self._dataset)[name] = self._add_child(value)
            elif isinstance(value, list | tuple) and value and isinstance(value[0], TorchDataset):
                vars(self._dataset)[name] = list(map(self._add_child, value))
        if callable(self._original_transform):
            self._transform = CheckedTransform(self._original_transform, type(dataset).__name__)
            vars(self._dataset)["transforms"] = self._transform_sample
        if isinstance(dataset, RasterDataset):
            self._dataset._load_warp_file = partial(_open_mergeable_file, dataset._load_warp_file)
        if isinstance(dataset, UnionDataset) and dataset.collate_fn is merge_samples:
            self._dataset.collate_fn = self._merge_valid_pixels

    def _add_child(self, dataset: Any) -> "NodataTracker":
        self._children.append(NodataTracker(dataset, self._nodata, self._is_label, self._selection))
        return self._children[-1]

    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):  # pickle looks these up on an empty instance
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, query: Any) -> Sample:
        self._query = query
        for tracker in (self, *self._children):
            tracker.valid_masks = None
        sample: Sample = self._dataset[query]
        valid_masks = self._find_valid_masks(sample) if self.valid_masks is None else self.valid_masks
        self.valid_masks = {
            key: resize_valid_mask(mask, sample[key]) for key, mask in valid_masks.items() if key in sample
        }
        return sample

    def iter_code(self) -> Iterator[Any]:
        """Yield the class and the transform of each dataset."""
        yield from (type(self._dataset), self._original_transform)
        for child in self._children:
            yield from child.iter_code()

    def _transform_sample(self, sample: Sample) -> Sample:
        sample, self.valid_masks = self._transform.transform_sample(sample, self._find_valid_masks(sample))
        return sample

    def _find_valid_masks(self, sample: Sample) -> ValidMasks:
        """Return the valid pixels of a sample to which this dataset's own transform has not been applied."""
        parts = [child.valid_masks for child in self._children if child.valid_masks is not None]
        if not parts:
            parts = [self._read_file_masks(), self._find_value_masks(sample)]
        combine = torch.logical_or if isinstance(self._dataset, UnionDataset) else torch.logical_and
        valid_masks = {}
        for key in sample.keys() & SAMPLE_KEYS:
            if masks := [resize_valid_mask(part[key], sample[key]) for part in parts if key in part]:
                valid_masks[key] = reduce(combine, masks)
        return valid_masks

    def _find_value_masks(self, sample: Sample) -> ValidMasks:
        """Return the pixels that are finite and differ from `nodata`, for each key that the sample has."""
        valid_masks = {}
        for key in sample.keys() & SAMPLE_KEYS:
            values = torch.as_tensor(sample[key])
            bands, date_count = flatten_bands(values).numpy(), 1
            if key == "mask":
                bands = bands[self._selection.select_mask_layers(len(bands))]
            elif values.ndim == 4:
                date_indices = self._selection.select_dates(len(values))
                bands, date_count = flatten_bands(values[date_indices]).numpy(), len(date_indices)
            valid_mask = np.isfinite(bands).all(axis=0) | (key == "mask" and self._is_label(np.nan))
            if key == "image" and self._nodata is not None:
                for date_bands in np.split(bands, date_count):
                    valid_mask &= _combine_bands(date_bands != self._nodata, self._nodata)
            else:
                nodata_values = [
                    value for value in _DEFAULT_NODATA_VALUES if key == "image" or not self._is_label(value)
                ]
                valid_mask &= ~np.isin(bands, nodata_values).any(axis=0)
            valid_masks[key] = torch.from_numpy(valid_mask)
        return valid_masks

    def _read_file_masks(self) -> ValidMasks:
        dataset = self._dataset
        if not isinstance(dataset, RasterDataset) or "filepath" not in dataset.index:
            return {}
        x, y, _ = dataset._disambiguate_slice(self._query)
        paths = list(dataset.index.cx[x.start : x.stop, y.start : y.stop].filepath)
        path_groups = [paths]
        if dataset.time_series:  # each file is a date, and not a part of a mosaic
            select = self._selection.select_dates if dataset.is_image else self._selection.select_mask_layers
            path_groups = [[paths[index]] for index in select(len(paths))]
        valid_masks = (_read_valid_mask(dataset, group, x, y, self._is_label) for group in path_groups)
        return {"image" if dataset.is_image else "mask": reduce(torch.logical_and, valid_masks)}

    def _merge_valid_pixels(self, samples: Sequence[Sample]) -> Sample:
        """Call torchgeo's `merge_samples`, whose maximum would otherwise prefer a large fill value to the data."""
        child_masks = [child.valid_masks for child in self._children if child.valid_masks is not None]
        samples = [dict(sample) for sample in samples]
        for key in SAMPLE_KEYS:
            pairs = [(sample, masks[key]) for sample, masks in zip(samples, child_masks, strict=True) if key in masks]
            for sample, valid_mask in pairs:
                for other_sample, other_valid_mask in pairs:
                    sample[key] = torch.where(other_valid_mask & ~valid_mask, other_sample[key], sample[key])
        return merge_samples(samples)


def _combine_bands(is_valid: NDArray[np.bool_], nodata: float | None) -> NDArray[np.bool_]:
    """Reduce the validity of each band, of shape [bands, H, W], to that of each pixel."""
    return np.asarray(is_valid.any(axis=0) if nodata in _AMBIGUOUS_NODATA_VALUES else is_valid.all(axis=0))


def _open_mergeable_file(open_file: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Open a file, with NaN in place of a nodata value such as -3.4e38, for which `merge` returns only zeros."""
    file = open_file(*arguments, **keywords)
    if file.dtypes[0] == "float32" and file.nodata and np.min_scalar_type(file.nodata) == np.float64:
        return WarpedVRT(file, nodata=np.nan)
    return file


def _read_valid_mask(dataset: Any, paths: list[str], x: slice, y: slice, is_label: Callable[[float], bool]) -> Tensor:
    """Return the pixels of a `RasterDataset` query that one of `paths` covers with data.

    The files are opened and resampled as torchgeo does it, so that the result matches the sample pixel by pixel.
    """
    band_paths = [paths]
    if dataset.separate_files:
        band_paths = [[dataset._update_filepath(band, path) for path in paths] for band in dataset.bands]
    band_masks, nodata = [], None
    for paths in band_paths:
        with ExitStack() as stack:
            files = [stack.enter_context(dataset._load_warp_file(path, dataset.crs)) for path in paths]
            nodata = files[0].nodata
            sources = [_open_with_footprint(file, None if dataset.is_image else is_label, stack) for file in files]
            values, _ = rasterio.merge.merge(
                sources,
                bounds=(x.start, y.start, x.stop, y.stop),
                res=(x.step, y.step),
                indexes=None if dataset.separate_files else dataset.band_indexes,
                resampling=dataset.resampling,
                nodata=np.nan,
                dtype="float32",
            )
        band_masks.append(~np.isnan(values))
    return torch.from_numpy(_combine_bands(np.concatenate(band_masks), nodata))


def _open_with_footprint(file: Any, is_label: Callable[[float], bool] | None, stack: ExitStack) -> Any:
    """Return `file` if its nodata value marks the missing pixels, or else a view that is NaN outside its footprint.

    A reprojection fills the corners with the nodata value, which may be a label, or with zeros if there is none.
    """
    ignores_nodata = file.nodata is not None and is_label is not None and is_label(file.nodata)
    is_warped = isinstance(file, WarpedVRT)
    if not (ignores_nodata or (is_warped and file.nodata is None)):
        return file
    source = stack.enter_context(rasterio.open(file.src_dataset.name)) if is_warped else file
    grid = {"crs": file.crs, "transform": file.transform, "width": file.width, "height": file.height}
    georeference = {"src_crs": file.src_crs, "src_transform": file.src_transform} if is_warped else {}
    view = WarpedVRT(source, src_nodata=None, nodata=np.nan, dtype="float32", **grid, **georeference)
    return stack.enter_context(view)
