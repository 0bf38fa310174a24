"""The two ISPRS 2D semantic labeling datasets, which have the same classes and mask colors."""

from collections.abc import Callable
from pathlib import Path

from torchgeo.datasets import Potsdam2D, Vaihingen2D

from rslossbench.data.spec import BACKGROUND, Dataset, Source
from rslossbench.datasets._common import make_color_labels, make_scene
from rslossbench.datasets.download import Download, ensure_downloaded

_REGISTRATION_URL = "https://www.isprs.org/resources/datasets/benchmarks/UrbanSemLab/"
_CLASSES = ("clutter", "impervious", "building", "low-vegetation", "tree", "car")
_SPANS = {"impervious": ("road", BACKGROUND), "car": ("road", BACKGROUND)}
_MD5_LENGTH = 32


def potsdam(root: Path) -> Dataset:
    """ISPRS Potsdam: six classes on red, green, blue and infrared at 0.05 m.

    The official test tiles are the test set, and the training tiles are split automatically.
    """
    return _create_dataset(Potsdam2D, root, "rgbir", 0.05, lambda name: (f"{name}_RGBIR.tif", f"{name}_label.tif"))


def vaihingen(root: Path) -> Dataset:
    """ISPRS Vaihingen: six classes on infrared, red and green at 0.09 m.

    The official test tiles are the test set, and the training tiles are split automatically.
    """
    return _create_dataset(Vaihingen2D, root, "irrg", 0.09, lambda name: (name, name))


def _create_dataset(
    dataset_class: type[Potsdam2D | Vaihingen2D],
    root: Path,
    modality: str,
    pixel_size_m: float,
    get_file_names: Callable[[str], tuple[str, str]],
) -> Dataset:
    """`get_file_names` maps the name of a tile to the file names of its image and mask."""
    # torchgeo's checksum of Potsdam's labels is truncated, so no file can match it.
    archives = [
        Download(name, checksum=f"md5:{md5}" if len(md5) == _MD5_LENGTH else None)
        for name, md5 in zip(dataset_class.filenames, dataset_class.md5s, strict=True)
    ]
    ensure_downloaded(root, (root / dataset_class.image_root).is_dir, archives, _REGISTRATION_URL)
    dataset = dataset_class(root, checksum=False)
    labels = make_color_labels(dataset.colormap, _CLASSES)
    sources = []
    for official_split, tile_names in dataset.splits.items():
        scenes = []
        # torchgeo's file list silently skips a tile whose mask is missing.
        for image_name, mask_name in map(get_file_names, tile_names):
            image, mask = root / dataset.image_root / image_name, root / mask_name
            if image.exists() or mask.exists():
                scenes.append(make_scene(image, mask, modality, pixel_size_m=pixel_size_m))
        sources.append(Source(official_split, "test" if official_split == "test" else None, scenes, labels))
    return Dataset(_CLASSES, sources, spans=_SPANS)
