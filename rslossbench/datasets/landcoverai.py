"""The LandCover.ai dataset, version 1."""

from collections.abc import Sequence
from pathlib import Path

from torchgeo.datasets import DatasetNotFoundError, LandCoverAI, LandCoverAI100

from rslossbench.data.spec import BACKGROUND, SPLITS, Dataset, Source
from rslossbench.datasets._common import get_checksum, make_scene
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError

_CLASSES = (BACKGROUND, "building", "woodland", "water", "road")


def landcoverai(root: Path) -> Dataset:
    """LandCover.ai (Boguszewski et al. 2021): rural Poland in RGB tiles at 0.25 and 0.5 m, with the official split."""
    split_files = [
        Download(info["filename"], LandCoverAI.url.replace(LandCoverAI.filename, info["filename"]), get_checksum(info))
        for info in LandCoverAI.metadata.values()
    ]
    return _create_dataset(LandCoverAI, root, split_files)


def landcoverai100(root: Path) -> Dataset:
    """A subset of 100 tiles of LandCover.ai, for quick experiments."""
    return _create_dataset(LandCoverAI100, root, [])


def _create_dataset(dataset_class: type[LandCoverAI], root: Path, split_files: Sequence[Download]) -> Dataset:
    tile_directory = root / "output"

    def is_present() -> bool:
        return tile_directory.is_dir() and all((root / download.name).exists() for download in split_files)

    archive = Download(dataset_class.filename, dataset_class.url, get_checksum(vars(dataset_class)))
    ensure_downloaded(root, is_present, split_files if tile_directory.is_dir() else [archive, *split_files])
    sources = []
    for split in SPLITS:
        try:
            names = [name.strip() for name in dataset_class(root, split, checksum=False).ids if name.strip()]
        except DatasetNotFoundError as error:
            raise UserError(
                f"{root} must contain train.txt, val.txt, test.txt and a mask for each tile in output/. "
                "Unpack the dataset again."
            ) from error
        scenes = [make_scene(tile_directory / f"{name}.jpg", tile_directory / f"{name}_m.png") for name in names]
        sources.append(Source(split, split, scenes, dict(enumerate(_CLASSES))))
    return Dataset(_CLASSES, sources)
