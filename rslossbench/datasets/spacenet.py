"""SpaceNet's building footprints and road center lines, rasterized from their GeoJSON files."""

import glob
from collections.abc import Sequence
from pathlib import Path

from torchgeo.datasets import DatasetNotFoundError, SpaceNet2, SpaceNet3, SpaceNet5

from rslossbench.data.io.images import Reading
from rslossbench.data.io.vector.vectors import Vectors
from rslossbench.data.spec import BACKGROUND, Dataset, Scene, Source
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError, make_unknown_name_error

BUCKET_URL = "https://spacenet-dataset.s3.amazonaws.com/"
_DEFAULT_CITY = "vegas"

type _DatasetClass = type[SpaceNet2 | SpaceNet3]


def spacenet_buildings(root: Path, cities: Sequence[str] | str = ()) -> Dataset:
    """SpaceNet 2: buildings in Vegas, Paris, Shanghai and Khartoum, pan-sharpened 11-bit RGB at 0.3 m.

    `cities` defaults to those in the dataset's directory, or else Vegas. The official test set has no labels, so the
    training chips are split automatically.
    """
    return _create_dataset(root, [SpaceNet2], "RGB-PanSharpen", cities, "building", None)


def spacenet_roads(root: Path, cities: Sequence[str] | str = (), width_m: float = 4.0) -> Dataset:
    """SpaceNet 3 and 5: roads in Vegas, Paris, Shanghai, Khartoum, Moscow and Mumbai, pan-sharpened RGB at 0.3 m.

    Center lines are rasterized `width_m` wide. `cities` defaults to those in the dataset's directory, or else Vegas.
    The official test set has no labels, so the training chips are split automatically.
    """
    if width_m <= 0:
        raise UserError(f"width_m must be above 0, not {width_m}.")
    return _create_dataset(root, [SpaceNet3, SpaceNet5], "PS-RGB", cities, "road", width_m)


def _create_dataset(
    root: Path,
    dataset_classes: Sequence[_DatasetClass],
    product: str,
    cities: Sequence[str] | str,
    label: str,
    width_m: float | None,
) -> Dataset:
    areas = {
        dataset_class.cities[aoi].lower(): _AreaOfInterest(root, dataset_class, aoi, product)
        for dataset_class in dataset_classes
        for aoi in dataset_class.valid_aois["train"]
    }
    selected_cities = {city.lower() for city in ([cities] if isinstance(cities, str) else cities)}
    if unknown_cities := selected_cities - areas.keys():
        raise make_unknown_name_error("city", min(unknown_cities), map(str.capitalize, areas))
    if not selected_cities:
        selected_cities = {city for city, area in areas.items() if area.has_local_files()} or {_DEFAULT_CITY}
    # The chips are padded with zeros, but the files have no no-data value.
    readings = {"rgb": Reading(nodata=0)}
    scenes = []
    for city, area in areas.items():
        if city in selected_cities:
            for image, geojson in area.fetch_files():
                vectors = Vectors(geojson, label, width_m=width_m, may_be_empty=True)
                scenes.append(Scene(image.stem, {"rgb": image}, group=city, shapes=[vectors], readings=readings))
    return Dataset([BACKGROUND, label], [Source("train", None, scenes, {0: BACKGROUND})])


class _AreaOfInterest:
    """The training files of one city in one SpaceNet challenge."""

    def __init__(self, root: Path, dataset_class: _DatasetClass, aoi: int, product: str) -> None:
        self._root, self._dataset_class, self._aoi, self._product = root, dataset_class, aoi, product
        self._directory = root / dataset_class.dataset_id / "train"
        url = dataset_class.url.replace("s3://spacenet-dataset/", BUCKET_URL)
        self._archives = [
            Download(Path(name).name, url.format(dataset_id=dataset_class.dataset_id, tarball=name), f"md5:{md5}")
            for name, md5 in zip(dataset_class.tarballs["train"][aoi], dataset_class.md5s["train"][aoi], strict=True)
        ]

    def has_local_files(self) -> bool:
        return self._is_extracted() or any((self._directory / archive.name).exists() for archive in self._archives)

    def fetch_files(self) -> list[tuple[Path, Path]]:
        """Download the area if necessary, and return the paths of each image and its GeoJSON file."""
        # torchgeo returns an empty file list from the call in which it extracts an archive.
        ensure_downloaded(self._directory, self._is_extracted, self._archives)
        try:
            dataset = self._dataset_class(self._root, "train", [self._aoi], self._product, checksum=False)
        except (AssertionError, DatasetNotFoundError) as error:
            raise UserError(
                f"In {self._directory}, the GeoJSON files of {self._dataset_class.cities[self._aoi]} are missing, or "
                f"one has no {self._product} image. Unpack the dataset again."
            ) from error
        return [(Path(image), Path(geojson)) for image, geojson in zip(dataset.images, dataset.masks, strict=True)]

    def _is_extracted(self) -> bool:
        pattern = self._dataset_class.directory_glob.format(aoi=self._aoi, product=self._product)
        # Unlike Path.glob, this skips hidden directories, which contain incomplete extractions.
        return any(glob.iglob(pattern, root_dir=self._directory, recursive=True))  # noqa: PTH207
