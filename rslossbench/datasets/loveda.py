"""The LoveDA land cover dataset."""

from pathlib import Path

from torchgeo.datasets import LoveDA

from rslossbench.data.spec import BACKGROUND, IGNORE, Dataset, Source, Split
from rslossbench.datasets._common import get_checksum, make_scene
from rslossbench.datasets.download import Download, ensure_downloaded

# In the masks, 0 is no data and these classes start at 1. torchgeo's class list omits that offset.
_CLASSES = (BACKGROUND, "building", "road", "water", "barren", "forest", "agriculture")


def loveda(root: Path) -> Dataset:
    """LoveDA (Wang et al. 2021): land cover of urban and rural China, RGB at 0.3 m.

    The official test set has no labels, so the official validation set is the test set here, and the training set is
    split automatically. Unlike the official score, mIoU excludes background.
    """
    return Dataset(_CLASSES, [_create_source(root, "train", None), _create_source(root, "val", "test")])


def _create_source(root: Path, official_split: Split, split: Split | None) -> Source:
    info, directory = LoveDA.info_dict[official_split], root / official_split.capitalize()
    archive = Download(info["filename"], info["url"], get_checksum(info))
    ensure_downloaded(root, lambda: (directory / "Urban").is_dir() and (directory / "Rural").is_dir(), [archive])
    scenes = []
    for files in LoveDA(root, official_split, checksum=False).files:
        image = Path(files["image"])
        domain_directory = image.parents[1]
        mask = domain_directory / "masks_png" / image.name
        scenes.append(make_scene(image, mask, name=f"{domain_directory.name}/{image.stem}", pixel_size_m=0.3))
    return Source(official_split, split, scenes, dict(enumerate((IGNORE, *_CLASSES))))
