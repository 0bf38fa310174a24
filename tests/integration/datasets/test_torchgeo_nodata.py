import math
from pathlib import Path

import numpy as np
import pytest
import torch
from pyproj import CRS
from torch.nn import functional as F
from torch.utils.data import Subset
from torchgeo.datasets import NonGeoDataset, RasterDataset

from rslossbench import UserError, from_torchgeo
from rslossbench.data.loading import LoadedDataset

from helpers import CLASSES, FULL_LABELS, make_georeference, write_raster

SHAPE = (12, 16)
HOLE = np.zeros(SHAPE, bool)
HOLE[:4, :6] = True


class MaskDataset(RasterDataset):
    is_image = False


class ChipDataset(NonGeoDataset):
    def __init__(self, root, transforms=None):
        self.transforms = transforms

    def __len__(self):
        return 1

    def __getitem__(self, index):
        sample = {"image": torch.from_numpy(make_image()).permute(2, 0, 1), "mask": torch.ones(SHAPE, dtype=torch.long)}
        return self.transforms(sample) if self.transforms else sample


def make_image(nodata=-9999, dtype=np.float32):
    image = np.random.default_rng(0).integers(1, 200, (*SHAPE, 2)).astype(dtype)
    image[HOLE] = nodata
    return image


def write_pair(directory, image, mask=None, nodata=-9999, mask_nodata=None, left=0):
    write_raster(f"{directory}/images/a.tif", image, nodata=nodata, **make_georeference(left))
    mask = np.ones(SHAPE, np.uint8) if mask is None else mask
    write_raster(f"{directory}/masks/a.tif", mask, nodata=mask_nodata, **make_georeference(left))


def make_pair(root, transforms=None, **arguments):
    return RasterDataset(root / "images", transforms=transforms, **arguments) & MaskDataset(root / "masks")


def decode_scenes(make, labels=FULL_LABELS, **arguments):
    dataset = from_torchgeo(
        lambda root, split, **arguments: make(root, **arguments),
        Path("root"),
        CLASSES,
        labels,
        {"all": "train"},
        **arguments,
    )
    return list(LoadedDataset(dataset, ["image"]).get_decoded_scenes("train").values())


def map_image(function):
    return lambda sample: {**sample, "image": function(sample["image"])}


def map_both(function):
    return lambda sample: {key: function(sample[key]) for key in ("image", "mask")}


@pytest.mark.parametrize(
    ("nodata", "dtype", "transforms"),
    [
        (-9999, np.int16, None),
        (float(np.finfo(np.float32).min), np.float32, None),
        (-9999, np.float32, map_image(lambda x: x / 100)),
        (-9999, np.int16, map_image(lambda x: x - x.mean())),
        (math.nan, np.float32, map_image(lambda x: x.nan_to_num())),
        (0, np.uint8, map_image(lambda x: x + 1)),
    ],
)
def test_from_torchgeo_declared_nodata_is_masked_and_unlabelled(nodata, dtype, transforms):
    write_pair("root", make_image(nodata, dtype), nodata=nodata)
    [scene] = decode_scenes(make_pair, transforms=transforms)
    assert np.array_equal(scene.imagery.get_nodata_mask(slice(None)), HOLE)
    assert np.array_equal(scene.codes[:], 2 * ~HOLE)
    assert transforms or np.array_equal(scene.imagery[:, :][~HOLE], make_image()[~HOLE])


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        (None, HOLE),
        (map_both(lambda x: x.flip(-1)), HOLE[:, ::-1]),
        (map_both(lambda x: x[..., 6:, :]), HOLE[6:]),
        (map_both(lambda x: F.avg_pool2d(x[None].float(), 4)[0]), HOLE[::4, ::4]),
        (map_both(lambda x: x.nan_to_num().flip(-1)), HOLE[:, ::-1]),
        (map_both(lambda x: x.short().flip(-1)), HOLE[:, ::-1]),
    ],
    ids=["none", "flip", "crop", "downsample", "flip without NaN", "flip as integers"],
)
def test_from_torchgeo_nodata_argument_follows_geometric_transform(transforms, expected):
    [scene] = decode_scenes(lambda root: Subset(ChipDataset(root, transforms), [0]), nodata=-9999)
    assert np.array_equal(scene.imagery.get_nodata_mask(slice(None)), expected)


def test_from_torchgeo_undeclared_fill_value_is_nodata_by_default():
    [scene] = decode_scenes(ChipDataset)
    assert np.array_equal(scene.imagery.get_nodata_mask(slice(None)), HOLE)
    assert np.array_equal(scene.codes[:], 2 * ~HOLE)


@pytest.mark.parametrize(
    ("mask_nodata", "labels", "expected_code"),
    [(-9999, FULL_LABELS, 0), (-9999, {1: "building", "*": "background"}, 0), (0, FULL_LABELS, 1)],
)
def test_from_torchgeo_mask_nodata_is_unlabelled_unless_labels_name_it(mask_nodata, labels, expected_code):
    mask = np.where(HOLE, mask_nodata, np.arange(SHAPE[1]) // 8).astype(np.int16)
    write_pair("root", make_image(1), mask, mask_nodata=mask_nodata)
    [scene] = decode_scenes(make_pair, labels)
    assert np.array_equal(scene.codes[:], np.where(HOLE, expected_code, mask + 1))


def test_from_torchgeo_reprojected_file_has_no_data_outside_footprint():
    write_pair("root", make_image(1), HOLE.astype(np.uint8), nodata=None)
    [scene] = decode_scenes(make_pair, crs=CRS("EPSG:3413"))
    is_fill = (scene.imagery.rasters["image"][:] == 0).all(axis=2)
    assert 0.05 < is_fill.mean() < 0.6
    assert np.array_equal(scene.imagery.get_nodata_mask(slice(None)), is_fill)
    assert not scene.codes[:][is_fill].any()


def test_from_torchgeo_union_prefers_data_to_fill_of_adjacent_file():
    image = make_image(65535, np.uint16)
    for name, left in (("west", 0), ("east", SHAPE[1])):
        write_pair(f"root/{name}", image, nodata=65535, mask_nodata=255, left=left)
    west, east = decode_scenes(lambda root: make_pair(root / "west") | make_pair(root / "east"))
    for scene in (west, east):
        assert np.array_equal(scene.imagery[:, :][~HOLE], image[~HOLE])
        assert np.array_equal(scene.codes[:], 2 * ~HOLE)


@pytest.mark.parametrize(
    "get_random_number", [lambda: torch.rand(()) * 4, lambda: np.random.default_rng().random() * 0.4]
)
def test_from_torchgeo_random_transform_is_rejected(get_random_number):
    transforms = map_image(lambda x: x * get_random_number() if get_random_number() < 0.4 else x)
    with pytest.raises(UserError, match="Remove the random operations"):
        decode_scenes(ChipDataset, transforms=transforms)
