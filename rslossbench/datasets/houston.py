"""The 2013 IEEE GRSS Data Fusion Contest, by the University of Houston. The contest's own terms apply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.raster import MissingRaster, PixelWindow, RasterMetadata, RasterSource, WindowReader
from rslossbench.data.spec import PIXEL_RECIPE, Dataset
from rslossbench.datasets._common import find_file, make_scene_sources
from rslossbench.datasets.download import Download, ensure_downloaded
from rslossbench.errors import UserError

CLASSES = (
    *("healthy-grass", "stressed-grass", "synthetic-grass", "trees", "soil", "water", "residential", "commercial"),
    *("road", "highway", "railway", "parking-lot-1", "parking-lot-2", "tennis-court", "running-track"),
)
DOWNLOAD = Download(
    "houston2013-mmr.zip",
    "https://github.com/songyz2019/rs-fusion-datasets-dist/releases/download/v1.0.0/houston2013-mmr.zip",
    "sha256:7a2d719d12f49f1984e6f28821254cd6b217ba85599780a093ed3388ae1fd762",
)
_IMAGE_FILE_NAMES = {"hsi": "HSI.mat", "lidar": "LiDAR.mat"}
_MASK_FILE_NAMES = ("TRLabel.mat", "TSLabel.mat")
_TABLE_FILE_NAMES = {"hsi": "HSI_TrSet.mat", "lidar": "LiDAR_TrSet.mat"}
_TABLE_MASK_FILE_NAME = "mask_TRLabel.mat"


def houston(root: Path, wanted_modalities: Sequence[str] | None = None) -> Dataset:
    """The University of Houston's campus: 349×1,905 pixels of 2.5 m, 144 hyperspectral bands and a LiDAR surface.

    From the 2013 IEEE GRSS Data Fusion Contest, with its standard split and 15 classes.
    """
    image_names = [name for modality, name in _IMAGE_FILE_NAMES.items() if modality in (wanted_modalities or ())]
    required_names = [*_MASK_FILE_NAMES, *(image_names or _IMAGE_FILE_NAMES.values())]
    ensure_downloaded(root, lambda: all(find_file(root, [name]) for name in required_names), [DOWNLOAD])
    images = {
        modality: find_file(root, [name]) or MissingRaster(f"{root} has no {name}.")
        for modality, name in _IMAGE_FILE_NAMES.items()
    }
    train_mask, test_mask = filter(None, (find_file(root, [name]) for name in _MASK_FILE_NAMES))
    sources = make_scene_sources("houston2013", CLASSES, images, {"train": train_mask, "test": test_mask})
    return Dataset(CLASSES, sources, PIXEL_RECIPE)


def houston_pixels(root: Path) -> Dataset:
    """The 2,832 training pixels of houston2013, as tables of 144 bands and 21 LiDAR features, without spatial context.

    Only per-pixel methods can run. By default, each seed samples half of each class's regions for training.
    """
    paths = {name: find_file(root, [name]) for name in (*_TABLE_FILE_NAMES.values(), _TABLE_MASK_FILE_NAME)}
    if missing_names := [name for name, path in paths.items() if path is None]:
        raise UserError(
            f"{root} lacks {' and '.join(missing_names)}. The tables are in github.com/danfenghong/IEEE_GRSL_EndNet, "
            f"and {_TABLE_MASK_FILE_NAME} is the contest's training mask, TRLabel.mat. For the full scene, use the "
            "dataset houston2013."
        )
    rasters = {name: as_raster_source(path) for name, path in paths.items() if path}
    mask = rasters[_TABLE_MASK_FILE_NAME]
    images = {modality: _PixelTableRaster(rasters[name], mask) for modality, name in _TABLE_FILE_NAMES.items()}
    return Dataset(
        CLASSES,
        make_scene_sources("houston2013", CLASSES, images, {None: mask}),
        replace(PIXEL_RECIPE, split="regions"),
        lacks_standard_split="This dataset contains only the training pixels of the contest's split.",
        isolated_pixels=True,
    )


class _PixelTableRaster(RasterSource):
    """Scatters a table's rows to the labelled pixels of a mask, in row-major order. Other pixels have no data."""

    def __init__(self, table: RasterSource, mask: RasterSource) -> None:
        self.name = table.name
        self._table, self._mask = table, mask

    def _read_metadata(self) -> RasterMetadata:
        return RasterMetadata(self._mask.metadata.grid, self._table.metadata.grid.width, "float32")

    def _get_identity(self) -> Any:
        return [self._table.content_hash, self._mask.content_hash]

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        is_labelled, table = _read_first_band(self._mask) > 0, _read_first_band(self._table).astype(np.float32)
        if is_labelled.sum() != len(table):
            raise UserError(
                f"{self.name} has {len(table):,} rows, but {self._mask.name} labels {is_labelled.sum():,} pixels."
            )
        table_indices = is_labelled.cumsum().reshape(is_labelled.shape) - 1

        def read_window(rows: slice, columns: slice) -> PixelWindow:
            return table[table_indices[rows, columns]], is_labelled[rows, columns]

        yield read_window


def _read_first_band(raster: RasterSource) -> NDArray[Any]:
    with raster.open() as read_window:
        values, _ = read_window(slice(None), slice(None))
        return values[..., 0]
