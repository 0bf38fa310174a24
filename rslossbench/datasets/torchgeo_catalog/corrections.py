"""Corrects the datasets whose samples are mispaired, random, mislabelled, or stored under other keys."""

import copy
from pathlib import Path
from typing import Any

from rslossbench.data.io.discovery import find_files, pair_files
from rslossbench.errors import UserError

_SEASONS = ("spring", "summer", "fall", "winter", "snow")


def _pair_by_name(directory: Path, patterns: dict[str, str]) -> list[dict[str, str]]:
    """Pair the files of several globs. torchgeo pairs by position, so that one missing file shifts all later pairs."""
    images, *others = (find_files(pattern, directory) for pattern in patterns.values())
    descriptions = [f"file {pattern}" for pattern in patterns.values()][1:]
    columns = [images, *(pair_files(images, *pair) for pair in zip(others, descriptions, strict=True))]
    return [dict(zip(patterns, (str(file.path) for file in row), strict=True)) for row in zip(*columns, strict=True)]


def pair_levir_files(dataset: Any) -> None:
    """Pair the files of LEVIRCD by name."""
    directories = {"image1": "A", "image2": "B", "mask": "label"}
    patterns = {key: f"{directory}/{dataset.split}*.png" for key, directory in directories.items()}
    dataset.files = _pair_by_name(Path(dataset.root), patterns)


def pair_etci_files(dataset: Any) -> None:
    """Pair the files of ETCI2021 by name. In sorted order, y-10_vv precedes y-1_vv, but y-10 follows y-1."""
    directories = {"vv": "vv", "vh": "vh", "water_mask": "water_body_label", "flood_mask": "flood_label"}
    patterns = {key: f"{directory}/*.png" for key, directory in directories.items()}
    regions = sorted(Path(dataset.root, dataset.metadata[dataset.split]["directory"]).glob("*/tiles"))
    dataset.files = [files for region in regions for files in _pair_by_name(region, patterns)]


def pair_solar_plant_files(dataset: Any) -> None:
    """Pair the files of SolarPlantsBrazil by name."""
    pairs = _pair_by_name(Path(dataset.dataset_path), {"image": "input/img*.tif", "mask": "labels/target*.tif"})
    dataset.image_paths, dataset.mask_paths = ([pair[key] for pair in pairs] for key in ("image", "mask"))


def select_whole_tiles(dataset: Any) -> None:
    """Replace overlapping chips, which would leak between splits and each read a whole tile, with the tiles."""
    dataset.chip_size = max(dataset.tile_height, dataset.tile_width)
    dataset.chips_metadata = [chip for chip in dataset.chips_metadata if chip[-2:] == (0, 0)]


def read_seasonet_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Read the first `concat_seasons` seasons of a location, where torchgeo draws them at random."""
    import pandas as pd
    import torch

    paths = sorted(dataset.files.iloc[index], key=lambda path: _SEASONS.index(_get_season(dataset, path)))
    seasons = copy.copy(dataset)
    seasons.files, seasons.concat_seasons = pd.Series([[path] for path in paths]), 1
    samples = [seasons[position] for position in range(dataset.concat_seasons)]
    return {"image": torch.cat([sample["image"] for sample in samples]), "mask": samples[0]["mask"]}


def _get_season(dataset: Any, path: str) -> str:
    return Path(path).relative_to(dataset.root).parts[0].lower()


def read_xbd_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Use the post-disaster mask. torchgeo subtracts the building mask from it, which shifts every class by one."""
    return {"image": dataset[index]["image"], "mask": dataset._load_target(dataset.files[index]["mask2"])}


def read_etci_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Use the flood mask, which follows the mask of permanent water."""
    sample = dataset[index]
    return {"image": sample["image"], "mask": sample["mask"][1]}


def read_field_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Restore the time axis of FieldsOfTheWorld."""
    sample = dataset[index]
    return {"image": sample["image"].unflatten(0, (2, -1)), "mask": sample["mask"]}


def read_geonrw_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Restore the values of the files, which `predict` receives, from torchgeo's range of 0 to 1."""
    sample = dataset[index]
    return {"image": (sample["image"] * 255).round(), "mask": sample["mask"]}


def read_caffe_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Use the zones, and not the calving fronts."""
    sample = dataset[index]
    return {"image": sample["image"], "mask": sample["mask_zones"]}


def read_glacier_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Use the glacier mask of DL4GAMAlps, and append its extra features to the bands."""
    import torch

    sample = dataset[index]
    features = [sample[name][None] for name in dataset.extra_features or ()]
    return {"image": torch.cat([sample["image"], *features]), "mask": sample["mask_glacier"].long()}


def read_instance_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Merge disjoint instance masks into a mask of their labels."""
    sample = dataset[index]
    return {"image": sample["image"], "mask": (sample["mask"] * sample["label"][:, None, None]).sum(dim=0)}


def read_multimodal_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Concatenate the images of a sample, which has one key for each sensor."""
    import torch

    sample = dataset[index]
    images = {key: value for key, value in sample.items() if key.startswith("image")}
    if not images or any(image.shape[1:] != sample["mask"].shape[-2:] for image in images.values()):
        shapes = ", ".join(f"{key} {list(image.shape)}" for key, image in images.items())
        raise UserError(f"dataset.bands must select single-date images on the grid of the mask, unlike {shapes}.")
    return {"image": torch.cat(list(images.values())), "mask": sample["mask"]}


def read_resized_sample(dataset: Any, index: int) -> dict[str, Any]:
    """Resample an image, by nearest neighbor, to the finer grid of its mask."""
    from torch.nn import functional as F

    sample = dataset[index]
    image, shape = sample["image"], sample["mask"].shape
    resized = F.interpolate(image.reshape(1, -1, *image.shape[-2:]), shape, mode="nearest-exact")
    return {"image": resized.reshape(*image.shape[:-2], *shape), "mask": sample["mask"]}
