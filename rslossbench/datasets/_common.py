"""Helpers that several built-in datasets use to find their files and create their sources."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rslossbench._utils.text import fold_name
from rslossbench.data.io.formats import Raster, as_raster_source
from rslossbench.data.io.images import Reading
from rslossbench.data.io.masks import WILDCARD_KEY
from rslossbench.data.spec import IGNORE, Scene, Source, Split
from rslossbench.errors import UserError

# Published color masks have inexact colors, such as (252, 255, 0) for yellow, and users cannot edit built-in labels.
_COLOR_TOLERANCE = 8


def find_file(root: Path, names: Sequence[str]) -> Path | None:
    """Return the file with the first of `names` that exists, ignoring case, in `root` or up to two levels below."""
    paths_by_name: dict[str, Path] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for path in sorted(root.glob(pattern)):
            # Hidden directories contain incomplete downloads.
            if not any(part.startswith(".") for part in path.relative_to(root).parts):
                paths_by_name.setdefault(fold_name(path.name), path)
    return next((paths_by_name[fold_name(name)] for name in names if fold_name(name) in paths_by_name), None)


def make_scene_sources(
    scene_name: str,
    classes: Sequence[str],
    images: Mapping[str, Raster],
    masks: Mapping[Split | None, Raster],
    readings: Mapping[str, Reading] | None = None,
) -> list[Source]:
    """Return one source per mask of a single scene. In each mask, 0 is unlabelled and `classes` start at 1."""
    labels = dict(enumerate([IGNORE, *classes]))
    rasters = {modality: as_raster_source(image) for modality, image in images.items()}
    return [
        Source(split or "labels", split, [Scene(scene_name, rasters, mask, readings=readings or {})], labels)
        for split, mask in masks.items()
    ]


def make_scene(image: Path | str, mask: Path | str, modality: str = "rgb", name: str = "", **fields: Any) -> Scene:
    """Return the scene of an image file and a mask file, or raise `UserError` if either is missing."""
    image, mask = Path(image), Path(mask)
    if not mask.is_file():
        raise UserError(f"{mask} is missing; it is the mask of {image}. Unpack the dataset again.")
    if not image.is_file():
        raise UserError(f"{image} is missing; it is the image of {mask}. Unpack the dataset again.")
    return Scene(name or image.stem, {modality: image}, mask, **fields)


def make_color_labels(colors: Iterable[Sequence[int]], class_names: Iterable[str]) -> dict[str, str]:
    """Return `Source.labels` for RGB masks. Colors that match none of `colors` are ignored."""
    keys = (f"#{bytes(color).hex()}~{_COLOR_TOLERANCE}" for color in colors)
    return {**dict(zip(keys, class_names, strict=True)), WILDCARD_KEY: IGNORE}


def get_checksum(metadata: Mapping[str, Any]) -> str:
    """Return "algorithm:digest" from torchgeo's metadata, which has SHA-256 or MD5 depending on its version."""
    return next(f"{algorithm}:{metadata[algorithm]}" for algorithm in ("sha256", "md5") if metadata.get(algorithm))
