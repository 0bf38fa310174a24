"""Adapts map-style torch datasets, whose samples are an image and a mask, to a `Dataset`."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.raster import ArrayRaster, RasterMetadata, RasterSource, WindowReader, make_window_reader
from rslossbench.data.spec import BACKGROUND, IGNORE, Dataset, Scene, Source, Split
from rslossbench.datasets.torchgeo_catalog.entries import ENTRIES
from rslossbench.datasets.torchgeo_catalog.entry import CatalogEntry, get_names_by_value
from rslossbench.errors import UserError, format_error

_IGNORED_VALUES = (255, -1, -100)
_CLASS_ATTRIBUTES = ("classes", "class_names", "CLASSES")
_MASK_KEYS = ("mask", "label", "target")
_CACHED_SAMPLE_COUNT = 8


def from_samples(datasets: Mapping[Split | None, Any]) -> Dataset:
    """Return a dataset with one scene for each sample, and one modality, named "image".

    Args:
        datasets: A torch dataset for each split, where None is split automatically. They name their classes in an
            attribute `classes`. A sample is `(image, mask)`, or a mapping with those keys.

    Raises:
        UserError: If the classes are not named. An invalid or random sample raises it when it is read.
    """
    names_by_value, *others = [names for dataset in datasets.values() if (names := _find_class_names(dataset))] or [{}]
    if not names_by_value or any(names != names_by_value for names in others):
        raise UserError(
            f"The dataset {type(next(iter(datasets.values()))).__name__} needs an attribute `classes`, the same for "
            'each split, with the name of each mask value from 0: classes = ["background", "building"].'
        )
    labels = dict.fromkeys(_IGNORED_VALUES, IGNORE) | names_by_value
    readers = {split: _SampleReader(dataset) for split, dataset in datasets.items()}
    if names_by_value.keys() == {0, 1}:
        _validate_binary_masks(list(readers.values()))
    sources = []
    for split, reader in readers.items():
        scenes = []
        for index in range(len(reader)):
            name = f"{split or 'sample'}-{index}"
            image, mask = (_SampleRaster(reader, index, key, name) for key in ("image", "mask"))
            scenes.append(Scene(name, {"image": image}, mask))
        sources.append(Source(split or "all", split, scenes, labels))
    classes = [name for name in dict.fromkeys(names_by_value.values()) if name != IGNORE]
    background_class = next((name for name in classes if name.lower() == BACKGROUND), None)
    return Dataset(classes, sources, background_class=background_class)


def _validate_binary_masks(readers: list["_SampleReader"]) -> None:
    """Reject masks that store the second class as 255, which would be ignored. It stops at the first value 1."""
    has_255 = False
    for mask in (mask for reader in readers for mask in reader.iter_masks()):
        if (mask == 1).any():
            return
        has_255 |= bool((mask == 255).any())
    if has_255:
        raise UserError(f"The masks of {readers[0].name} have no value 1, and 255 is ignored. Return `mask // 255`.")


def _find_class_names(dataset: Any) -> dict[int, str]:
    """Return the name of each mask value of `dataset`, or of the dataset inside a `Subset` or a `ConcatDataset`."""
    for cls in type(dataset).__mro__:
        if cls.__module__.startswith("torchgeo.datasets.") and cls.__module__ != "torchgeo.datasets.geo":
            return _find_torchgeo_names(cls.__name__, dataset)
        if not vars(cls).keys().isdisjoint(_CLASS_ATTRIBUTES):
            break
    for attribute in _CLASS_ATTRIBUTES:
        if isinstance(names := getattr(dataset, attribute, None), list | tuple):
            return dict(enumerate(map(str, names)))
    attributes = getattr(dataset, "__dict__", {})
    inner = attributes.get("dataset", next(iter(attributes.get("datasets", ())), None))
    return {} if inner is None else _find_class_names(inner)


def _find_torchgeo_names(class_name: str, dataset: Any) -> dict[int, str]:
    """Consult the catalog, because torchgeo's `classes` is not always in the order of the mask values."""
    entry, defaults = ENTRIES.get(class_name), CatalogEntry()
    corrections = ("prepare", "read_sample", "list_scenes", "named_dataset")
    if not (entry and entry.classes) or any(getattr(entry, key) is not getattr(defaults, key) for key in corrections):
        raise UserError(
            f"An instance of torchgeo's {class_name} cannot be used as it is. Name it as torchgeo:{class_name}, or "
            "give its labels to rslossbench.from_torchgeo."
        )
    names = get_names_by_value(entry.classes(dataset) if callable(entry.classes) else entry.classes)
    names = {value: BACKGROUND if name.lower() == entry.background else name for value, name in names.items()}
    return dict(sorted((names | dict.fromkeys(entry.ignored_values, IGNORE)).items()))


class _SampleReader:
    """Thread-safe access to the samples of a dataset, which verifies that every read gives the same values."""

    def __init__(self, dataset: Any) -> None:
        self.name, self._dataset, self._lock = type(dataset).__name__, dataset, threading.Lock()
        self._summaries: dict[int, dict[str, tuple[str, RasterMetadata]]] = {}
        self._read_cached_sample = lru_cache(maxsize=_CACHED_SAMPLE_COUNT)(self._read_sample)

    def __len__(self) -> int:
        return len(self._dataset)

    def iter_masks(self) -> Iterator[NDArray[Any]]:
        """Yield each mask. It is not thread-safe."""
        return (self._read_sample(index)["mask"] for index in range(len(self)))

    def get_summary(self, index: int, key: str) -> tuple[str, RasterMetadata]:
        """Return the content hash and the metadata of a sample's "image" or "mask"."""
        with self._lock:
            if index not in self._summaries:
                self._read_sample(index)  # not cached, so that the pixels come from a second read
            return self._summaries[index][key]

    def read_array(self, index: int, key: str) -> NDArray[Any]:
        """Return a sample's [H, W, bands] "image" or [H, W] "mask"."""
        with self._lock:
            return self._read_cached_sample(index)[key]

    def _read_sample(self, index: int) -> dict[str, NDArray[Any]]:
        subject = f"Sample {index} of {self.name}"
        try:
            arrays = _convert_sample(self._dataset[index])
        except Exception as error:
            raise UserError(f"{subject} cannot be read: {format_error(error)}") from error
        rasters = {key: ArrayRaster(array, f"{subject}'s {key}") for key, array in arrays.items()}
        summary = {key: (raster.content_hash, raster.metadata) for key, raster in rasters.items()}
        first_summary = self._summaries.setdefault(index, summary)
        if any(first_summary[key][0] != raster.content_hash for key, raster in rasters.items()):
            raise UserError(
                f"{subject} differs between two reads, so equal run ids would have different data. Remove the "
                "random transforms. Training augments the crops."
            )
        return arrays


def _convert_sample(sample: Any) -> dict[str, NDArray[Any]]:
    """Return the channels-last image and the mask. The leading axes of a channels-first image become bands."""
    if isinstance(sample, Mapping):
        sample = [sample[key] for key in ("image", *_MASK_KEYS) if key in sample]
    if not isinstance(sample, list | tuple) or len(sample) < 2:
        raise UserError("expected (image, mask), or a mapping with those keys.")
    image, mask = (np.asarray(item.numpy(force=True) if hasattr(item, "numpy") else item) for item in sample[:2])
    if mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
        mask = mask.squeeze(0 if mask.shape[0] == 1 else 2)
    is_channels_last = image.ndim == 3 and image.shape[:2] == mask.shape
    is_channels_first = mask.ndim == 2 and image.shape[-2:] == mask.shape
    if is_channels_first and (hasattr(sample[0], "numpy") or not is_channels_last):
        image = np.moveaxis(image.reshape(-1, *mask.shape), 0, -1)
    elif not is_channels_last:
        raise UserError(
            "expected a [bands, H, W] or [H, W, bands] image and an [H, W] mask of class indices, not "
            f"{list(image.shape)} and {list(mask.shape)}."
        )
    return {"image": image, "mask": mask}


class _SampleRaster(RasterSource):
    """The image or the mask of one sample, as `key` selects."""

    def __init__(self, reader: _SampleReader, index: int, key: str, scene_name: str) -> None:
        self.name = f"the {key} of {reader.name}'s {scene_name}"
        self._reader, self._index, self._key = reader, index, key

    def _get_identity(self) -> Any:
        return self._reader.get_summary(self._index, self._key)[0]

    def _read_metadata(self) -> RasterMetadata:
        return self._reader.get_summary(self._index, self._key)[1]

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        yield make_window_reader(self._reader.read_array(self._index, self._key))
