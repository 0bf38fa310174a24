"""Compares the shared headers and the direct reading of TIFFs with GDAL's results."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from affine import Affine
from PIL import Image

from rslossbench.data.io import gdal, header_cache
from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset
from rslossbench.errors import UserError

from helpers import make_georeference, write_raster

PIXELS = np.random.default_rng(0).integers(256, size=(37, 45, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _trust_new_files(monkeypatch):
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(header_cache, "_headers", {})


@pytest.fixture
def opened_paths(monkeypatch):
    """The path of each file that GDAL opened for reading."""
    paths = []

    def record_call(path, *args, **options):
        paths.append(path.name)
        return open_gdal_dataset(path, *args, **options)

    monkeypatch.setattr(gdal, "open_gdal_dataset", record_call)
    return paths


def describe_raster(path):
    raster = GdalFile(path).with_orientation("apply")
    with raster.open() as read_window:
        values, valid_mask = read_window(slice(3, None), slice(None, -2))
    metadata = repr(raster.metadata), np.array(raster.metadata.palette).tobytes()
    return metadata, raster.content_hash, values.dtype, values.tobytes(), np.array(valid_mask).tolist()


def assert_matches_gdal(monkeypatch):
    paths = sorted(path for path in Path("tiles").iterdir() if path.suffix in (".tif", ".png", ".jpg"))
    actual = list(map(describe_raster, paths))
    with monkeypatch.context() as context:
        context.setattr(gdal, "read_file_state", lambda path: None)
        assert actual == list(map(describe_raster, paths))


def test_tiff_with_random_options_matches_gdal(monkeypatch):
    rng = np.random.default_rng(0)
    choices = {
        "compress": ["none", "none", "deflate", "deflate", "lzw"],
        "predictor": [1, 1, 1, 2],
        "interleave": ["pixel", "pixel", "band"],
        "tiled": [False, True],
        "blockysize": [16, 48],
        "endianness": ["little", "big"],
        "nodata": [None, 0, 7],
        "crs": [None, "EPSG:32633", "EPSG:4326"],
        "bigtiff": ["no"] * 5 + ["yes"],
    }
    for group in range(40):
        profile = {name: values[rng.integers(len(values))] for name, values in choices.items()}
        dtype = rng.choice(["uint8", "int8", "uint16", "int32", "float32", "float64"])
        y_size, skew, band_count = rng.choice([-0.3, -0.3, -2, 1]), rng.choice([0, 0, 0, 0.1]), rng.integers(1, 6)
        for index, (x, y) in enumerate([(0.0, 0.0), rng.uniform(-80, 80, 2), (-0.0, -0.0)]):
            pixels = rng.integers(100, size=(37, 45, band_count)).astype(dtype)
            transform = Affine(0.3, skew, x, 0, y_size, y)
            write_raster(f"tiles/{group}-{index}.tif", pixels, transform=transform, blockxsize=32, **profile)
    assert_matches_gdal(monkeypatch)


def write_point_tiff(path, index):
    write_raster(path, PIXELS, **make_georeference(left=index))
    with open_gdal_dataset(path, "r+") as dataset:
        dataset.update_tags(AREA_OR_POINT="Point")


def write_palette_image(path, index):
    image = Image.fromarray(PIXELS[..., 0])
    image.putpalette(np.roll(PIXELS, index // 2).tobytes()[:768])
    image.save(path, transparency=index % 2)


def write_tagged_image(path, index):
    exif = Image.Exif()
    exif[274] = (1, 1, 6, 3)[index]
    Image.fromarray(PIXELS).save(path, exif=exif)


def write_masked_tiff(path, index):
    write_raster(path, PIXELS)
    if index:
        with open_gdal_dataset(path, "r+") as dataset:
            dataset.write_mask(PIXELS[..., 0] > 50 * index)


WRITERS = {
    "point.tif": write_point_tiff,
    "sparse.tif": lambda path, index: write_raster(path, PIXELS * 0 + 9 * index, nodata=9, sparse_ok=True),
    "bits.tif": lambda path, index: write_raster(path, PIXELS[..., 0] // 64, nbits=2),
    "half.tif": lambda path, index: tifffile.imwrite(path, PIXELS[..., 0].astype(np.float16)),
    "cmyk.tif": lambda path, index: Image.fromarray(PIXELS).convert("CMYK").save(path),
    "white.tif": lambda path, index: tifffile.imwrite(path, PIXELS[..., 0], photometric="miniswhite"),
    "lossy.tif": lambda path, index: write_raster(path, PIXELS + index, compress="jpeg", photometric="ycbcr"),
    "masked.tif": write_masked_tiff,
    "palette.tif": write_palette_image,
    "palette.png": write_palette_image,
    "sizes.jpg": lambda path, index: write_raster(path, PIXELS[index // 2 :] + index, optimize=True),
    **dict.fromkeys(["exif.tif", "exif.png", "exif.jpg"], write_tagged_image),
}


@pytest.mark.parametrize("name", WRITERS)
def test_image_with_special_encoding_matches_gdal(name, monkeypatch):
    Path("tiles").mkdir()
    for index in range(4):
        WRITERS[name](Path(f"tiles/{index}-{name}"), index)
    assert_matches_gdal(monkeypatch)


@pytest.mark.parametrize("options", [{}, {"compress": "deflate", "tiled": True}])
def test_tiles_with_equal_tags_are_opened_by_gdal_once(options, opened_paths):
    for index in range(3):
        write_raster(f"tiles/{index}.tif", PIXELS + index, **make_georeference(left=index), **options)
    for index in range(3):
        describe_raster(Path(f"tiles/{index}.tif"))
    assert opened_paths == ["0.tif"]


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
def test_tile_with_sidecar_does_not_share_its_header(suffix):
    paths = [Path(f"tiles/a.{index}.{suffix}") for index in range(3)]
    for path in paths:
        write_raster(path, PIXELS)
    Path("tiles/a.1.WLD").write_text("2\n0\n0\n-2\n11\n19\n")
    assert [GdalFile(path).metadata.grid.transform for path in paths] == [None, (2, 0, 10, 0, -2, 20), None]


@pytest.mark.parametrize("options", [{}, {"compress": "deflate"}])
def test_truncated_tile_with_shared_header_is_rejected(options):
    for name in "ab":
        write_raster(f"tiles/{name}.tif", PIXELS, **options)
    content = Path("tiles/b.tif").read_bytes()
    assert struct.unpack_from("<I", content, 4) == (8,)  # the tags precede the pixels
    Path("tiles/b.tif").write_bytes(content[:-9])
    describe_raster(Path("tiles/a.tif"))
    with pytest.raises(UserError, match=r"Cannot read tiles.b\.tif"):
        describe_raster(Path("tiles/b.tif"))


def test_tile_with_sidecar_added_after_opening_does_not_share_its_header():
    for name in "ab":
        write_raster(f"tiles/{name}.tif", PIXELS, transform=Affine(2, 0, 10, 0, -2, 20))
    raster = GdalFile(Path("tiles/a.tif"))
    Path("tiles/a.prj").write_text("EPSG:32633")
    assert raster.metadata.grid.crs
    assert GdalFile(Path("tiles/b.tif")).metadata.grid.crs is None
