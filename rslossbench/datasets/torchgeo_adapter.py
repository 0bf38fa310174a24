"""Adapts a torchgeo segmentation dataset to a `Dataset`."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torchgeo.datasets import DatasetNotFoundError, GeoDataset

from rslossbench._utils.hashing import get_or_compute, hash_file, hash_json
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import ArrayRaster, BandMetadata, RasterMetadata, RasterSource, WindowReader
from rslossbench.data.io.vector.shapes import Label
from rslossbench.data.spec import BACKGROUND, Dataset, Scene, Source, Split
from rslossbench.datasets.object_hash import hash_object
from rslossbench.datasets.torchgeo_dates import LayerSelection
from rslossbench.datasets.torchgeo_samples import SampleArrays, SampleReader
from rslossbench.datasets.torchgeo_transforms import SAMPLE_KEYS, validate_equal_samples
from rslossbench.errors import UserError

_GEO_TILE_SIZE = 1024
_CACHED_SAMPLE_COUNT = 8


def from_torchgeo(
    make: Callable[..., Any],
    root: Path,
    classes: Sequence[str],
    labels: Mapping[Any, Label],
    splits: Mapping[str, Split | None] | None = None,
    *,
    nodata: float | None = None,
    background_class: str | None = BACKGROUND,
    date_selection: int | Sequence[int] | Literal["all"] = "all",
    mask_layer: int | None = None,
    **arguments: Any,
) -> Dataset:
    """Adapt a torchgeo dataset whose samples have an "image" and a "mask".

    Each sample of a `NonGeoDataset` becomes one scene. A `GeoDataset` is divided into georeferenced tiles of 1,024
    pixels. Pixels are read through the dataset's `__getitem__`, so its transforms apply and must be deterministic.
    Pixels that are NaN, that a `RasterDataset`'s files declare as nodata, or that no file covers, are ignored.
    An image of shape [dates, bands, H, W] is stacked as bands, date by date, with names such as "B04@t1".

    Args:
        make: A torchgeo dataset class, or a function that builds a dataset, such as `imagery & masks`. It is called as
            `make(root, split=name, **arguments)` for each key of `splits`, or else as `make(root, **arguments)`.
        root: The directory that contains all of the dataset's files. The run id depends on every file in it.
        classes: The class names of the result.
        labels: Maps the values of the samples' masks to a class name, a list of class names, or "ignore", as
            `Source.labels` does.
        splits: Maps each torchgeo split to "train", "val", "test", or None for automatic splitting. Omit it if the
            dataset has no splits; all samples are then split automatically.
        nodata: A value that marks missing data in the imagery, before any transform, in place of -9999 and -32768.
            Set it for a `NonGeoDataset`, or for files that do not declare theirs.
        background_class: As for `Dataset`.
        date_selection: The dates of each series: a number of evenly spaced ones from its first to its last, a list of
            indices such as `[0, -1]`, or "all", which requires series of equal length.
        mask_layer: The index of the layer to predict, for masks of shape [layers, H, W] such as one per date.
        **arguments: Additional keyword arguments for `make`.

    Returns:
        A dataset with one source per torchgeo split, and one modality, named "image".

    Raises:
        UserError: If torchgeo does not find the dataset in `root`, or a label names an unknown class. A random
            transform, or a series or mask that needs a selection, raises it when the samples are read.
    """
    selection = LayerSelection(date_selection, mask_layer)
    sources = []
    for torchgeo_split, split in (splits or {"": None}).items():
        split_arguments = {**arguments, "split": torchgeo_split} if torchgeo_split else arguments
        try:
            dataset = make(root, **split_arguments)
        except DatasetNotFoundError as error:
            raise UserError(
                f"The dataset is not in {root}. See torchgeo's documentation for how to obtain it."
            ) from error
        tiles = list(_iter_tile_queries(dataset)) if isinstance(dataset, GeoDataset) else None
        queries = range(len(dataset)) if tiles is None else [query for query, _ in tiles]
        reader = SampleReader(dataset, type(dataset).__name__, queries, labels, nodata, selection)
        code = [make, sorted(split_arguments.items()), nodata, list(reader.tracker.iter_code())]
        # Before the first read, which may change the state of a transform.
        identity: list[Any] = [hash_object(code, root), sorted(key.text for key in reader.mask_keys)]
        if selection != LayerSelection():
            identity.append(hash_object([date_selection, mask_layer], root))
        samples = _Samples(reader, root, identity, code)
        scenes = []
        for index in range(len(queries)):
            name, grid = f"{torchgeo_split or 'sample'}-{index}", tiles[index][1] if tiles else None
            image, mask = (_SampleRaster(samples, index, key, name, grid) for key in SAMPLE_KEYS)
            scenes.append(Scene(name, {"image": image}, mask))
        sources.append(Source(torchgeo_split or "all", split, scenes, labels))
    return Dataset(classes, sources, background_class=background_class)


class _Samples:
    """Thread-safe access by index to the samples of a torchgeo dataset. `identity` starts with the hash of `code`."""

    def __init__(self, reader: SampleReader, root: Path, identity: list[Any], code: Any = None) -> None:
        self.reader, self._root, self._identity, self._code = reader, root, identity, code
        self._lock = threading.Lock()
        # A sample's image and mask are read separately.
        self._read_cached_arrays = lru_cache(maxsize=_CACHED_SAMPLE_COUNT)(reader.read_arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the lock and the caches, and add changes to `code`, such as an array that was modified in place."""
        identity = self._identity
        if self._code is not None and (code_hash := hash_object(self._code, self._root)) != identity[0]:
            identity = [*identity, code_hash]
        return type(self), (self.reader, self._root, identity)

    def __getitem__(self, index: int) -> SampleArrays:
        with self._lock:
            return self._read_cached_arrays(index)

    @cached_property
    def content_hash(self) -> str:
        """A hash of all files under the root, because samples do not identify their files."""
        reader, paths = self.reader, sorted(path for path in self._root.rglob("*") if path.is_file())
        file_hashes = [(path.relative_to(self._root).as_posix(), hash_file(path)) for path in paths]
        with self._lock:
            sample = reader.read_sample(0)
            validate_equal_samples(sample, reader.read_sample(0), reader.name)
        # The first sample represents what the code does not show, such as files outside the root.
        sample_hashes = [ArrayRaster(sample[key].numpy(), reader.name).content_hash for key in SAMPLE_KEYS]
        return hash_json([self._identity, version("torchgeo"), len(reader.queries), file_hashes, sample_hashes])


def _iter_tile_queries(dataset: Any) -> Iterator[tuple[Any, Grid]]:
    """Yield (query, grid) for the tiles that cover each distinct footprint of a GeoDataset."""
    x_resolution, y_resolution = dataset.res
    crs = dataset.crs.to_wkt()
    for west, south, east, north in dataset.index.geometry.bounds.drop_duplicates().to_numpy().tolist():
        height, width = round((north - south) / y_resolution), round((east - west) / x_resolution)
        footprint_grid = Grid(height, width, (x_resolution, 0, west, 0, -y_resolution, north), crs)
        for top, left in itertools.product(range(0, height, _GEO_TILE_SIZE), range(0, width, _GEO_TILE_SIZE)):
            grid = footprint_grid.get_window(slice(top, top + _GEO_TILE_SIZE), slice(left, left + _GEO_TILE_SIZE))
            (min_x, max_y), (max_x, min_y) = grid.to_map([(0, 0), (grid.width, grid.height)], crs).tolist()
            yield (slice(min_x, max_x, x_resolution), slice(min_y, max_y, y_resolution)), grid


class _SampleRaster(RasterSource):
    """The image or the mask of one sample, as `key` selects. `grid` is that of a GeoDataset's tile."""

    def __init__(self, samples: _Samples, index: int, key: str, scene_name: str, grid: Grid | None) -> None:
        self.name = f"the {key} of {samples.reader.name}'s {scene_name}"
        self._samples, self._index, self._key, self._grid = samples, index, key, grid

    def _get_identity(self) -> Any:
        return [self._samples.content_hash, self._index, self._key]

    def _read_metadata(self) -> RasterMetadata:
        def read_array_metadata() -> list[Any]:
            sample = self._samples[self._index]
            metadata = ArrayRaster(sample.values[self._key], self.name).metadata
            has_names = self._key == "image" and sample.date_count
            band_names = sample.name_bands(getattr(self._samples.reader.tracker, "bands", None)) if has_names else []
            return [metadata.grid.shape, metadata.band_count, metadata.dtype, band_names]

        shape, band_count, dtype, band_names = get_or_compute(["metadata", self.content_hash], read_array_metadata)
        grid = self._grid.resize(*shape) if self._grid else Grid(*shape)
        bands = tuple(BandMetadata(dtype, name=name) for name in band_names)
        return RasterMetadata(grid, band_count, dtype, declared_bands=bands)

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        sample = self._samples[self._index]
        values, valid_mask = sample.values[self._key], sample.valid_masks[self._key]
        yield lambda rows, columns: (np.atleast_3d(values[rows, columns]), valid_mask[rows, columns])
