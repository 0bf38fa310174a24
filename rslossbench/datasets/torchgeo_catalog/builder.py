"""Creates the `Dataset` of a torchgeo class from its cached index. Only reading a sample imports torchgeo."""

import pkgutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rslossbench._utils.hashing import get_or_compute_for_files, hash_source
from rslossbench.data.io.band_stack import BandStack
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import Reading
from rslossbench.data.io.raster import BandMetadata, RasterMetadata, RasterSource, WindowReader
from rslossbench.data.io.vector.vectors import Vectors
from rslossbench.data.spec import IGNORE, Dataset, Scene, Source, Split
from rslossbench.datasets.torchgeo_catalog.entry import ClassNames, SceneFiles, get_names_by_value
from rslossbench.datasets.torchgeo_catalog.request import DatasetRequest
from rslossbench.errors import UserError

if TYPE_CHECKING:
    from rslossbench.datasets.torchgeo_catalog.instances import SplitInstance
    from rslossbench.datasets.torchgeo_samples import SampleArrays

_MODALITY = "image"
_MAX_LISTED_VALUES = 20


def build_dataset(request: DatasetRequest, classes: ClassNames | None) -> Dataset:
    """Return the dataset that `request` describes, with `classes` in place of the known names of its mask values.

    Raises:
        UserError: If the dataset cannot be read, or a mask value has no name.
    """
    if request.entry.named_dataset:
        named_dataset: Dataset = pkgutil.resolve_name(f"rslossbench.datasets.{request.entry.named_dataset}")(
            request.root
        )
        return named_dataset
    index = _load_index(request)
    labels = dict(index["labels"]) if classes is None else get_names_by_value(classes)
    if unnamed_values := [value for value in index.get("mask_values", ()) if value not in labels]:
        raise UserError(
            f"The masks of {request} have values without a class name: "
            f"{', '.join(f'{value:g}' for value in unnamed_values[:_MAX_LISTED_VALUES])}. Name all values from 0, as "
            "in --set 'dataset.classes=[ignore,water,forest]', or by value, as in "
            '--set \'dataset.classes={1:"water",2:"forest",255:"ignore"}\'.'
        )
    reader, sources = _SplitReader(request), []
    for split, descriptions in index["splits"]:
        name = request.splits[split].get("split", split or "all")
        scenes = [
            _create_file_scene(name, description, labels)
            if request.entry.list_scenes
            else _create_sample_scene(name, description, reader, split, index)
            for description in descriptions
        ]
        sources.append(Source(name, split, scenes, labels))
    class_names = [name for name in dict.fromkeys(labels[value] for value in sorted(labels)) if name != IGNORE]
    background = next((name for name in (request.entry.background, "background") if name in class_names), None)
    return Dataset(class_names, sources, background_class=background)


def _load_index(request: DatasetRequest) -> Any:
    def build() -> dict[str, Any]:
        from rslossbench.datasets.torchgeo_catalog.index import build_index

        return build_index(request)

    paths = (directory / name for directory, _, names in request.root.walk(follow_symlinks=True) for name in names)
    key = ["torchgeo", version("torchgeo"), hash_source("rslossbench.datasets"), request.cache_key]
    return get_or_compute_for_files(key, filter(Path.is_file, paths), build)


def _create_file_scene(source_name: str, files: SceneFiles, labels: Mapping[int, str]) -> Scene:
    rasters = {band: as_raster_source(Path(path)) for band, path in files["images"].items()}
    images = {_MODALITY: BandStack(rasters) if len(rasters) > 1 else next(iter(rasters.values()))}
    reading = files.get("reading", {})
    readings = {_MODALITY: Reading(tuple(reading.get("bands", ())) or None, reading.get("nodata"))}
    name, labels_path = f"{source_name}/{files['name']}", Path(files["labels"])
    if "width_m" not in files:
        return Scene(name, images, labels_path, readings=readings)
    vectors = Vectors(labels_path, labels.get(1, IGNORE), width_m=files["width_m"], may_be_empty=True)
    return Scene(name, images, shapes=[vectors], readings=readings)


def _create_sample_scene(
    source_name: str, description: Mapping[str, Any], reader: "_SplitReader", split: Split | None, index: Any
) -> Scene:
    fields = description["grid"]
    grid = Grid(**{**fields, "transform": fields["transform"] and tuple(fields["transform"])})
    image, mask = (_SampleRaster(reader, split, description, key, grid, index) for key in ("image", "mask"))
    # With the source's name, because scenes of two splits that have the same name count as copies.
    return Scene(f"{source_name}/{description['name']}", {_MODALITY: image}, mask)


class _SplitReader:
    """Thread-safe access to the samples, which creates a split's torchgeo dataset at its first read."""

    def __init__(self, request: DatasetRequest) -> None:
        self.request = request
        self._lock = threading.Lock()
        self._instances: dict[Split | None, SplitInstance] = {}
        self._read_cached_arrays = lru_cache(maxsize=2)(self._read_arrays)  # the image and the mask are read separately

    def read_arrays(self, split: Split | None, name: str) -> "SampleArrays":
        with self._lock:
            return self._read_cached_arrays(split, name)

    def _read_arrays(self, split: Split | None, name: str) -> "SampleArrays":
        from rslossbench.datasets.torchgeo_catalog.instances import SplitInstance

        if split not in self._instances:
            self._instances[split] = SplitInstance(self.request, self.request.splits[split])
        return self._instances[split].read_arrays(name)


class _SampleRaster(RasterSource):
    """The image or the mask of one sample, as `key` selects."""

    def __init__(
        self, reader: _SplitReader, split: Split | None, description: Any, key: str, grid: Grid, index: Any
    ) -> None:
        self.name = f"the {key} of {reader.request}'s {description['name']}"
        self._reader, self._split, self._description, self._key, self._grid = reader, split, description, key, grid
        self._dtype = index["dtypes"][key][0]
        self._band_count: int = index["band_count"] if key == "image" else 1
        self._band_names: list[str] = index["band_names"] if key == "image" else []

    def _get_identity(self) -> Any:
        return [self._description["hashes"][self._key], self._dtype, self._band_names]

    def _read_metadata(self) -> RasterMetadata:
        bands = _describe_bands(self._dtype, tuple(self._band_names))
        return RasterMetadata(self._grid, self._band_count, self._dtype, declared_bands=bands)

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        sample = self._reader.read_arrays(self._split, self._description["name"])
        values, valid_mask = np.atleast_3d(sample.values[self._key]), sample.valid_masks[self._key]
        yield lambda rows, columns: (values[rows, columns].astype(self._dtype), valid_mask[rows, columns])


@lru_cache(maxsize=8)  # all scenes share the tuple
def _describe_bands(dtype: str, names: tuple[str, ...]) -> tuple[BandMetadata, ...]:
    return tuple(BandMetadata(dtype, name=name) for name in names)
