"""Reads a torchgeo dataset once, and describes it as JSON, so that later commands need not import torchgeo."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import ArrayRaster
from rslossbench.data.spec import IGNORE
from rslossbench.datasets.torchgeo_catalog.entry import get_names_by_value
from rslossbench.datasets.torchgeo_catalog.instances import SplitInstance, translate_errors
from rslossbench.datasets.torchgeo_catalog.request import DatasetRequest, format_arguments
from rslossbench.datasets.torchgeo_transforms import SAMPLE_KEYS
from rslossbench.errors import UserError
from rslossbench.limits import MAX_MASK_KEYS, MAX_TORCHGEO_SAMPLES

_MIN_ANNOUNCED_SAMPLE_COUNT = 200
# torchgeo converts all imagery to float32, which would multiply the size of the decoded cache.
_DTYPES = ("uint8", "uint16", "int16", "float32")


def build_index(request: DatasetRequest) -> dict[str, Any]:
    """Return the index of a dataset.

    Returns:
        "labels" has (mask value, class name) pairs. "splits" has (split, scenes) pairs, where a scene is `SceneFiles`
        or else describes a sample. "band_count", "band_names", "mask_values" and "dtypes", the exact types
        from the smallest, cover all samples.

    Raises:
        UserError: If the dataset cannot be read, or a split is empty or too large.
    """
    instances = {split: SplitInstance(request, arguments) for split, arguments in request.splits.items()}
    first_dataset = next(iter(instances.values())).dataset
    index: dict[str, Any] = {"labels": _list_labels(request, first_dataset), "splits": []}
    all_items = {}
    for split, instance in instances.items():  # all splits are validated before the first is read
        with translate_errors(request):
            if request.entry.list_scenes:
                items: list[Any] = sorted(request.entry.list_scenes(instance.dataset), key=lambda scene: scene["name"])
            else:
                items = list(instance.indices_by_name)
        if not items:
            selection = format_arguments(request.splits[split])
            raise UserError(
                f"{request} has no samples in {request.root}{f' for {selection}' if selection else ''}. "
                "Check its options, and that the dataset's files are complete."
            )
        all_items[split] = _limit_samples(request, items)
    if request.entry.list_scenes:
        return index | {"splits": list(all_items.items())}
    if (sample_count := sum(map(len, all_items.values()))) >= _MIN_ANNOUNCED_SAMPLE_COUNT:
        print(f"Indexing {sample_count:,} samples of {request}. The index is cached.", file=sys.stderr)
    index |= {"dtypes": dict.fromkeys(SAMPLE_KEYS, _DTYPES), "mask_values": []}
    for split, names in all_items.items():
        index["splits"].append((split, [_index_sample(request, instances[split], name, index) for name in names]))
    return index


def _list_labels(request: DatasetRequest, dataset: Any) -> list[tuple[int, str]]:
    entry = request.entry
    if entry.classes is None:
        return []
    names = entry.classes(dataset) if callable(entry.classes) else entry.classes
    labels = {
        value: re.sub(r"[\W_]+", "-", name.lower()).strip("-") for value, name in get_names_by_value(names).items()
    }
    return list((labels | dict.fromkeys(entry.ignored_values, IGNORE)).items())


def _limit_samples[T](request: DatasetRequest, items: Sequence[T]) -> list[T]:
    count = min(len(items), request.max_samples or len(items))
    if count > MAX_TORCHGEO_SAMPLES:
        raise UserError(
            f"A split of {request} has {count:,} samples; the limit is {MAX_TORCHGEO_SAMPLES:,}. Use evenly spaced "
            "ones, as with --set dataset.max_samples=10000."
        )
    return [items[position * len(items) // count] for position in range(count)]


def _index_sample(request: DatasetRequest, instance: SplitInstance, name: str, index: dict[str, Any]) -> dict[str, Any]:
    """Return the description of a sample, and update the values of `index` that cover all samples."""
    sample, subject = instance.read_arrays(name), f"The sample {name} of {request}"
    image, mask = (np.atleast_3d(sample.values[key]) for key in SAMPLE_KEYS)
    if mask.shape != (*image.shape[:2], 1):
        raise UserError(f"{subject} has an image of shape {list(image.shape)} and a mask of shape {list(mask.shape)}.")
    if "band_count" not in index:
        band_names = request.entry.band_names
        band_names = band_names(instance.dataset) if callable(band_names) else band_names
        index |= {"band_count": image.shape[2], "band_names": sample.name_bands(band_names)}
    if image.shape[2] != index["band_count"]:
        raise UserError(
            f"{subject} has {image.shape[2]} bands, and the first has {index['band_count']}. If the series differ in "
            "length, select a number of dates with --set dataset.dates=N."
        )
    mask_values = np.unique(mask[sample.valid_masks["mask"]]).tolist()
    index["mask_values"] = sorted({*index["mask_values"], *mask_values})[:MAX_MASK_KEYS]
    hashes = {}
    for key, values in sample.values.items():
        index["dtypes"][key] = _select_exact_dtypes(values, index["dtypes"][key])
        hashes[key] = hash_json([ArrayRaster(array, name).content_hash for array in (values, sample.valid_masks[key])])
    grid = Grid(*image.shape[:2])
    if request.entry.is_georeferenced:
        path = Path(instance.identifiers[instance.indices_by_name[name]])
        grid = as_raster_source(path).metadata.grid
    return {"name": name, "hashes": hashes, "grid": asdict(grid)}


def _select_exact_dtypes(values: NDArray[Any], dtypes: Sequence[str]) -> list[str]:
    """Return those of `dtypes` that hold `values`, and always the last."""
    with np.errstate(invalid="ignore"):
        return [*(dtype for dtype in dtypes[:-1] if (values.astype(dtype) == values).all()), dtypes[-1]]
