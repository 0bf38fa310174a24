"""Caches values that depend on all files of a dataset, so that a later command opens none of them."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from rslossbench._utils.hashing import get_or_compute, hash_source
from rslossbench.data.io.images import Reading
from rslossbench.data.spec import Dataset, Scene, Source

# Importing rasterio sets the paths of its own data files.
_LIBRARY_VARIABLE_PATTERN = re.compile("(GDAL|GTIFF|OSR|PROJ)_(?!DATA|LIB|CURL).*")


def _make_field_getter(cls: Any, *excluded_names: str) -> Callable[[Any], Any]:
    return attrgetter(*(field.name for field in fields(cls) if field.name not in excluded_names))


_get_dataset_fields = _make_field_getter(Dataset, "sources", "disjoint_groups")
_get_source_fields = _make_field_getter(Source, "scenes", "origin")
_get_scene_fields = _make_field_getter(Scene, "images", "mask", "shapes", "readings")
_get_reading_fields = _make_field_getter(Reading)


def get_or_compute_for_dataset(key: Any, dataset: Dataset, compute: Callable[[], Any]) -> Any:
    """Return the JSON value of `compute()`, cached on disk until the dataset or one of its files changes.

    Nothing is cached for a dataset with vector labels, or with a raster that has no `content_version`.
    """
    # On Windows, ctime is the time of creation, so an edit that restores the modification time would go unnoticed.
    dataset_version = None if os.name == "nt" else _hash_version(dataset)
    if dataset_version is None:
        return compute()
    variables = {name: value for name, value in os.environ.items() if _LIBRARY_VARIABLE_PATTERN.fullmatch(name)}
    cache_key = [key, dataset_version, _get_code_version(), variables]
    return get_or_compute(cache_key, compute, lambda: _hash_version(dataset) == dataset_version)


@cache
def _get_code_version() -> list[str]:
    return [hash_source("rslossbench.data", "rslossbench._utils"), *map(version, ("rasterio", "pyproj", "shapely"))]


def _hash_version(dataset: Dataset) -> str | None:
    # A derived source also depends on the scenes of its root that are in no split.
    sources = list(dict.fromkeys([*dataset.sources, *(source.root for source in dataset.sources)]))
    groups = {name: sorted(groups) for name, groups in dataset.disjoint_groups.items()}
    values: list[Any] = [_get_dataset_fields(dataset), groups, len(dataset.sources)]
    scene_indices: dict[Scene, int] = {}
    for source in sources:
        indices = [scene_indices.setdefault(scene, len(scene_indices)) for scene in source.scenes]
        values.append((_get_source_fields(source), sources.index(source.root), indices))
    for scene in scene_indices:
        versions = [raster.content_version for raster in (*scene.rasters.values(), scene.mask_raster) if raster]
        if scene.shapes or None in versions:
            return None
        readings = [_get_reading_fields(scene.get_reading(name)) for name in scene.images]
        values.append((_get_scene_fields(scene), *scene.images, *readings, *versions))
    return hashlib.sha256(ascii(values).encode()).hexdigest()
