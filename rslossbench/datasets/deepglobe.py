"""The DeepGlobe 2018 land cover classification challenge."""

from pathlib import Path

from torchgeo.datasets import DeepGlobeLandCover

from rslossbench.data.spec import BACKGROUND, IGNORE, Dataset, Source
from rslossbench.datasets._common import get_checksum, make_color_labels, make_scene
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError

_REGISTRATION_URL = "https://www.kaggle.com/datasets/geoap96/deepglobe2018-landcover-segmentation-traindataset"
_CLASSES = ("urban", "agriculture", "rangeland", "forest", "water", "barren")


def deepglobe(root: Path) -> Dataset:
    """DeepGlobe land cover (Demir et al. 2018): six classes, RGB at 0.5 m, in the distribution that torchgeo reads.

    That distribution's test images are the test set, and its training images are split automatically.
    """
    archive = Download(DeepGlobeLandCover.filename, checksum=get_checksum(vars(DeepGlobeLandCover)))
    ensure_downloaded(root, (root / DeepGlobeLandCover.data_root).is_dir, [archive], _REGISTRATION_URL)
    labels = make_color_labels(DeepGlobeLandCover.colormap, (*_CLASSES, IGNORE))
    sources = []
    for official_split in ("train", "test"):
        try:
            dataset = DeepGlobeLandCover(root, official_split, checksum=False)
        except FileNotFoundError as error:
            raise UserError(f"{error.filename} is missing. Unpack the dataset again.") from error
        file_pairs = zip(dataset.image_fns, dataset.mask_fns, strict=True)
        scenes = [make_scene(image, mask, pixel_size_m=0.5) for image, mask in file_pairs]
        sources.append(Source(official_split, "test" if official_split == "test" else None, scenes, labels))
    # No class includes roads, because the masks omit them everywhere. Any background pixel may therefore be a road.
    return Dataset(_CLASSES, sources, spans={"urban": ("building", BACKGROUND)})
