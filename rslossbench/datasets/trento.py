"""The Trento scene, in each of its common distributions."""

from collections.abc import Sequence
from pathlib import Path

from rslossbench._utils.offline import is_offline
from rslossbench._utils.text import fold_name
from rslossbench.data.io.formats import Raster
from rslossbench.data.io.images import Reading
from rslossbench.data.io.raster import MissingRaster
from rslossbench.data.spec import PIXEL_RECIPE, Dataset, Split
from rslossbench.datasets._common import find_file, make_scene_sources
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.datasets.local_archives import iter_archived_files
from rslossbench.errors import UserError

CLASSES = ("apple-trees", "buildings", "ground", "woods", "vineyard", "roads")

_IMAGE_URL = "https://raw.githubusercontent.com/tyust-dayu/Trento/b4afc449ce5d6936ddc04fe267d86f9f35536afd"
_MASK_URL = (
    "https://raw.githubusercontent.com/weiweisong415/MGMNet/4446e7eee96c5319bb138192320e12062de99d40/data/Trento"
)

DOWNLOADS = {
    role: Download(name, f"{base_url}/{name}", f"sha256:{checksum}")
    for role, base_url, name, checksum in [
        ("hsi", _IMAGE_URL, "Italy_hsi.mat", "7b965fd405314b5c91451042e547a1923be6f5a38c6da83969032cff79729280"),
        ("lidar", _IMAGE_URL, "Italy_lidar.mat", "a04dc90368d6a7b4f9d3936024ba9fef4105456c090daa14fff31b8b79e94ab1"),
        ("train", _MASK_URL, "TRLabel.mat", "593976a1bef4edf06ec543926811509f997454557aa9313ed6165b3012c26e07"),
        ("test", _MASK_URL, "TSLabel.mat", "629ae33464907098cacf58549996711bf7079f036946f9208fde8a67842ab499"),
    ]
}
_ALTERNATIVE_FILE_NAMES = {
    "hsi": ("HSI.mat", "HSI_Trento.mat", "Trento-HSI.mat", "hyper_Italy.tif"),
    "lidar": ("LiDAR.mat", "Lidar_Trento.mat", "Lidar1_Trento.mat", "Trento-Lidar.mat", "LiDAR_Italy.tif"),
    "train": ("TNsecSUBS_Train.mat",),
    # These masks include the training pixels, which leakage filtering removes from any test mask.
    "test": ("allgrd.mat", "GT_Trento.mat", "Trento-GT.mat", "TNsecSUBS_Test.mat"),
}
_DESCRIPTIONS = {"hsi": "hyperspectral cube", "lidar": "LiDAR", "train": "training mask", "test": "test mask"}
_MODALITIES = ("hsi", "lidar")


def trento(root: Path, wanted_modalities: Sequence[str] | None = None) -> Dataset:
    """Farmland south of Trento, Italy: 166×600 pixels of 1 m, 63 hyperspectral bands and a LiDAR height model.

    The standard split has 819 training pixels in 39 blocks, and 29,395 test pixels. Only the files that a run
    requires are downloaded. The file names of the other common distributions are also recognized.
    """
    images = _fetch_images(root, [name for name in _MODALITIES if name in (wanted_modalities or ())] or _MODALITIES)
    train_mask, test_mask = _fetch_file(root, "train"), _fetch_file(root, "test")
    available_modalities = [modality for modality, image in images.items() if isinstance(image, Path)]
    # Without the training mask, a random split needs a test mask with all labels, and TSLabel.mat is not one.
    has_all_labels = isinstance(train_mask, Path) or not _is_standard_test_mask(test_mask)
    if not (available_modalities and isinstance(test_mask, Path) and has_all_labels):
        files = [train_mask, test_mask] if available_modalities else [*images.values(), train_mask, test_mask]
        errors = [file.error_message for file in files if isinstance(file, MissingRaster)]
        raise UserError("\n".join(_list_missing_files(root) if is_offline() else errors))

    for modality, image in images.items():
        if isinstance(image, MissingRaster):
            hint = f"--modalities {available_modalities[0]} runs without it."
            images[modality] = MissingRaster(f"{image.error_message} {hint}")
    split_error = train_mask.error_message if isinstance(train_mask, MissingRaster) else None
    masks: dict[Split | None, Raster] = {None: test_mask} if split_error else {"train": train_mask, "test": test_mask}
    # One distribution has a second LiDAR band, which the papers do not use.
    sources = make_scene_sources("trento", CLASSES, images, masks, {"lidar": Reading(bands=(1,))})
    return Dataset(CLASSES, sources, PIXEL_RECIPE, lacks_standard_split=split_error)


def _is_standard_test_mask(mask: Path | MissingRaster) -> bool:
    return isinstance(mask, Path) and fold_name(mask.name) == fold_name(DOWNLOADS["test"].name)


def _list_missing_files(root: Path) -> list[str]:
    """Return the lines of a message with the source of each absent file, whether or not it was requested."""
    roles = [role for role in DOWNLOADS if isinstance(_find_local_file(root, role), MissingRaster)]
    return [
        f"These files of Trento are not in {root}, and RSLOSSBENCH_OFFLINE forbids downloads:",
        *(f"  {DOWNLOADS[role].name} ({_DESCRIPTIONS[role]}): {DOWNLOADS[role].url}" for role in roles),
        "Put them into that directory, or set --data-dir or RSLOSSBENCH_DATA to the parent directory of your copy.",
    ]


def _fetch_images(root: Path, modalities: Sequence[str]) -> dict[str, Path | MissingRaster]:
    """Fetch `modalities`, or the other modality if none is available, so that a grid's other runs can proceed."""
    images = {modality: _fetch_file(root, modality) for modality in modalities}
    if not any(isinstance(image, Path) for image in images.values()):
        images.setdefault("hsi", _find_local_file(root, "hsi"))  # downloaded only on request
        if "lidar" not in images:
            images["lidar"] = _fetch_file(root, "lidar")
    return {
        modality: images.get(modality) or MissingRaster(f"Trento's {_DESCRIPTIONS[modality]} was not requested.")
        for modality in _MODALITIES
    }


def _find_local_file(root: Path, role: str) -> Path | MissingRaster:
    names = [DOWNLOADS[role].name, *_ALTERNATIVE_FILE_NAMES[role]]
    folded_names = list(map(fold_name, names))
    archived_paths = iter_archived_files(root, lambda name: fold_name(name) in folded_names)
    path = find_file(root, names) or min(
        archived_paths, key=lambda path: folded_names.index(fold_name(path.name)), default=None
    )
    return path or MissingRaster(f"Trento's {_DESCRIPTIONS[role]} is not in {root}.")


def _fetch_file(root: Path, role: str) -> Path | MissingRaster:
    """Return the file for a key of `DOWNLOADS`, and download it if necessary. A failure returns a `MissingRaster`."""

    def is_present() -> bool:
        return isinstance(_find_local_file(root, role), Path)

    try:
        ensure_downloaded(root, is_present, [DOWNLOADS[role]], description=f"Trento's {_DESCRIPTIONS[role]}")
    except UserError as error:
        return MissingRaster(str(error))
    return _find_local_file(root, role)
