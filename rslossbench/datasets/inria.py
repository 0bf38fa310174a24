"""The Inria Aerial Image Labeling dataset."""

import re
from pathlib import Path

from torchgeo.datasets import InriaAerialImageLabeling

from rslossbench.data.io.discovery import find_files, pair_files
from rslossbench.data.spec import BACKGROUND, Dataset, Scene, Source, Split
from rslossbench.datasets._common import get_checksum, make_scene
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError

_REGISTRATION_URL = "https://project.inria.fr/aerialimagelabeling/"
_LAST_TEST_TILE = 5


def inria(root: Path) -> Dataset:
    """Inria Aerial Image Labeling (Maggiori et al. 2017): buildings in five cities, RGB at 0.3 m.

    The official test set has no labels. Tiles 1 to 5 of each city, which the authors suggest for validation, are the
    test set here. The other tiles are split automatically.
    """
    archive = Download(InriaAerialImageLabeling.filename, checksum=get_checksum(vars(InriaAerialImageLabeling)))
    ensure_downloaded(root, (root / InriaAerialImageLabeling.directory).is_dir, [archive], _REGISTRATION_URL)
    # torchgeo's file list pairs images and masks by index, and before 0.10 splits them by any digit in their path.
    dataset = InriaAerialImageLabeling(root, checksum=False)
    directory = Path(dataset.root, dataset.directory, "train")
    images, masks = find_files("images/*.tif", directory), find_files("gt/*.tif", directory)
    if not (images and masks):
        raise UserError(f"{directory} must contain images/*.tif and gt/*.tif. Unpack the dataset again.")
    scenes_by_split: dict[Split | None, list[Scene]] = {}
    for image, mask in zip(images, pair_files(images, masks, "mask"), strict=True):
        if not (match := re.fullmatch(r"(?P<city>\D+)(?P<tile>\d+)", image.name)):
            raise UserError(f"{image.path} is not named like an Inria tile, such as austin1.tif. Move it elsewhere.")
        split: Split | None = "test" if int(match["tile"]) <= _LAST_TEST_TILE else None
        scene = make_scene(image.path, mask.path, group=match["city"], pixel_size_m=0.3)
        scenes_by_split.setdefault(split, []).append(scene)
    labels = {0: BACKGROUND, "1-255": "building"}
    sources = [Source(split or "train", split, scenes, labels) for split, scenes in scenes_by_split.items()]
    return Dataset([BACKGROUND, "building"], sources)
