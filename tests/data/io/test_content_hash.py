import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp, Resampling

from rslossbench import Reading, Vectors
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.warp import GridPair

from helpers import make_box, make_georeference, write_raster, write_vectors

PIXELS = np.random.default_rng(0).integers(1, 255, size=(64, 48, 3), dtype=np.uint8)
VALID_MASK = np.tri(64, 48, dtype=bool)
TIMESTAMPS = itertools.count(10**9)


@pytest.fixture(autouse=True)
def _cache_new_files(monkeypatch):
    """Cache the digests of files that were just written, so that every test also covers cache invalidation."""
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr("rslossbench.data.io.gdal._MAX_SMALL_BYTES", 0)


@pytest.fixture
def hashed_paths(monkeypatch):
    """The path of each file whose pixels were decoded for a hash."""
    paths, hash_pixels = [], GdalFile._hash_pixels

    def record_call(raster):
        paths.append(raster.name)
        return hash_pixels(raster)

    monkeypatch.setattr(GdalFile, "_hash_pixels", record_call)
    return paths


def get_hash(path="a.tif"):
    return as_raster_source(path).content_hash


def write_tiff(pixels=PIXELS, **profile):
    write_raster("a.tif", pixels, **make_georeference() | profile)
    advance_mtime("a.tif")


def advance_mtime(path):
    """Make a write visible in the file's state even if it falls within the timestamp resolution."""
    timestamp = next(TIMESTAMPS)
    os.utime(path, (timestamp, timestamp))


def update_tiff(update, **gdal_options):
    with rasterio.Env(**gdal_options), open_gdal_dataset(Path("a.tif"), "r+") as dataset:
        update(dataset)


def build_overviews(is_external, resampling=Resampling.average):
    update_tiff(lambda dataset: dataset.build_overviews([2], resampling), TIFF_USE_OVR=is_external)
    assert Path("a.tif.ovr").exists() == is_external


def write_mask(valid_mask, is_external):
    update_tiff(lambda dataset: dataset.write_mask(valid_mask), GDAL_TIFF_INTERNAL_MASK=not is_external)
    advance_mtime("a.tif.msk" if is_external else "a.tif")


def write_palette(color):
    update_tiff(lambda dataset: dataset.write_colormap(1, {1: color}))
    advance_mtime("a.tif")


def translate_tiff(driver="GTiff", **options):
    rasterio.shutil.copy("a.tif", "b.tif", driver=driver, **options)
    Path("b.tif").replace("a.tif")


def write_vrt(path, source, size=48, source_size=48):
    Path(path).write_text(
        f'<VRTDataset rasterXSize="{size}" rasterYSize="{size}"><VRTRasterBand dataType="Byte"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        f'<SrcRect xOff="0" yOff="0" xSize="{source_size}" ySize="{source_size}"/>'
        f'<DstRect xOff="0" yOff="0" xSize="{size}" ySize="{size}"/></SimpleSource></VRTRasterBand></VRTDataset>'
    )


def read_pixels(path):
    with as_raster_source(path).open() as read_window:
        return read_window(slice(None), slice(None))[0]


STORAGE_CHANGES = {
    "internal-overviews": lambda: build_overviews(is_external=False),
    "external-overviews": lambda: build_overviews(is_external=True),
    "compression": lambda: translate_tiff(compress="deflate", predictor=2),
    "tiling": lambda: translate_tiff(tiled=True, blockxsize=16, blockysize=16, interleave="band"),
    "cog": lambda: translate_tiff("COG", blocksize=32),
    "tags": lambda: update_tiff(lambda dataset: dataset.update_tags(TIFFTAG_ARTIST="a", note="b")),
    "statistics": lambda: rasterio.open("a.tif").stats(),
}
TIFF_WRITERS = {
    "rgb": write_tiff,
    "float-nan": lambda: write_tiff(np.where(VALID_MASK, np.float32(0.5), np.nan), nodata=np.nan),
    "palette": lambda: (write_tiff(PIXELS[..., 0]), write_palette((9, 8, 7))),
    "mask": lambda: (write_tiff(), write_mask(VALID_MASK, is_external=False)),
}


@pytest.mark.parametrize("change", STORAGE_CHANGES)
@pytest.mark.parametrize("content", TIFF_WRITERS)
def test_tiff_hash_ignores_storage_changes(content, change):
    TIFF_WRITERS[content]()
    expected, original_files = get_hash(), {path: path.read_bytes() for path in Path().glob("a.*")}
    STORAGE_CHANGES[change]()
    assert {path: path.read_bytes() for path in Path().glob("a.*")} != original_files
    shutil.rmtree("cache")
    assert get_hash() == expected


@pytest.mark.parametrize(
    "options",
    [
        {"pixels": np.where(np.arange(PIXELS.size).reshape(PIXELS.shape) == PIXELS.size - 1, 0, PIXELS)},
        {"pixels": PIXELS.view(np.int8)},
        {"pixels": PIXELS[..., :2]},
        {"pixels": PIXELS.reshape(48, 64, 3)},
        {"transform": make_georeference(left=1)["transform"]},
        {"crs": "EPSG:32634"},
        {"nodata": 0},
    ],
    ids=["last-value", "dtype", "band-count", "shape", "transform", "crs", "nodata"],
)
def test_tiff_hash_changes_with_pixels_and_metadata(options):
    write_tiff()
    original_hash = get_hash()
    write_tiff(**options)
    assert get_hash() != original_hash


def test_tiff_hash_changes_with_palette():
    write_tiff(PIXELS[..., 0])
    hashes = {get_hash()}
    for color in ((9, 8, 7), (9, 8, 6)):
        write_palette(color)
        hashes.add(get_hash())
    assert len(hashes) == 3


def test_tiff_hash_changes_with_alpha_band():
    hashes = set()
    for alpha in (VALID_MASK, ~VALID_MASK):
        write_tiff(np.dstack([PIXELS, alpha * np.uint8(255)]), photometric="RGB", alpha="YES")
        with rasterio.open("a.tif") as dataset:
            assert dataset.colorinterp[3] == ColorInterp.alpha
        hashes.add(get_hash())
    assert len(hashes) == 2


@pytest.mark.parametrize("is_external", [False, True])
def test_tiff_hash_changes_with_mask(is_external):
    write_tiff()
    hashes = {get_hash()}
    for valid_mask in (VALID_MASK, ~VALID_MASK):
        write_mask(valid_mask, is_external)
        hashes.add(get_hash())
    assert len(hashes) == 3


def test_tiff_hash_changes_with_nodata_in_sidecar():
    write_tiff()
    original_hash = get_hash()
    Path("a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    assert get_hash() != original_hash


def test_tiff_hash_does_not_depend_on_chunk_size_or_path(monkeypatch, hashed_paths):
    TIFF_WRITERS["mask"]()
    expected = get_hash()
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 5 * 48 * 3)
    assert get_hash(shutil.copy("a.tif", "copy.tif")) == expected
    assert hashed_paths == ["a.tif", "copy.tif"]


def test_tiff_hash_of_unchanged_file_reads_no_pixels(hashed_paths):
    write_tiff()
    assert get_hash() == get_hash()
    assert hashed_paths == ["a.tif"]


def test_tiff_hash_is_not_cached_within_timestamp_resolution(monkeypatch, hashed_paths):
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 3600)
    monkeypatch.setattr("rslossbench._utils.hashing._FRACTIONAL_RESOLUTION_SECONDS", 3600)
    write_tiff()
    assert get_hash() == get_hash()
    assert hashed_paths == ["a.tif", "a.tif"]


def test_vrt_hash_changes_with_nested_source():
    write_vrt("outer.vrt", "inner.vrt")
    write_vrt("inner.vrt", "a.tif")
    hashes = set()
    for band_index in (0, 1):
        write_tiff(PIXELS[..., band_index])
        hashes.add(get_hash("outer.vrt"))
    assert len(hashes) == 2


@pytest.mark.parametrize("is_external", [False, True])
def test_resampling_vrt_hash_changes_with_source_overviews(is_external):
    write_tiff()
    write_vrt("a.vrt", "a.tif", size=24)
    original_hash, original_pixels = get_hash("a.vrt"), read_pixels("a.vrt")
    build_overviews(is_external)
    assert not np.array_equal(read_pixels("a.vrt"), original_pixels)
    assert get_hash("a.vrt") != original_hash


def test_vrt_hash_changes_with_envi_source_header():
    write_raster("a.dat", PIXELS, driver="ENVI", interleave="bsq")
    write_vrt("a.vrt", "a.dat")
    original_hash = get_hash("a.vrt")
    Path("a.hdr").write_text(Path("a.hdr").read_text().replace("bsq", "bip"))
    assert get_hash("a.vrt") != original_hash


def test_image_reader_identity_ignores_unset_reading_fields():
    @dataclass(frozen=True)
    class ExtendedReading(Reading):
        offset: float | None = None

    def get_identity(reading):
        return ImageReader(raster, reading, GridPair(raster.metadata.grid, raster.metadata.grid)).identity

    raster = as_raster_source(PIXELS)
    assert get_identity(ExtendedReading(nodata=0)) == get_identity(Reading(nodata=0))
    assert get_identity(Reading(nodata=0)) != get_identity(Reading())
    assert get_identity(Reading(nodata=2)) != get_identity(Reading(scale=2))


@pytest.mark.parametrize("suffix", [".geojson", ".shp", ".gpkg"])
def test_vectors_hash_depends_on_content_and_not_filename(suffix):
    write_vectors(f"a{suffix}", [make_box(0, 0, 1, 1)])
    original_hash = Vectors(Path(f"a{suffix}"), "road", layer="a").content_hash
    for path in list(Path().glob("a.*")):
        path.rename(path.with_stem("b"))
    path = Path(f"b{suffix}")
    assert Vectors(path, "road", layer="b" if suffix == ".shp" else "a").content_hash == original_hash
    assert Vectors(path, "road").content_hash == original_hash
    path.unlink()
    write_vectors(path, [make_box(0, 0, 2, 2)])
    assert Vectors(path, "road").content_hash != original_hash


def test_vectors_hash_depends_on_selected_layer():
    for layer in ("roads", "rails"):
        write_vectors("a.gpkg", [make_box(0, 0, 1, 1)], layer=layer)
    roads, uppercase_roads, rails = (
        Vectors(Path("a.gpkg"), "road", layer=layer).content_hash for layer in ("roads", "ROADS", "rails")
    )
    assert roads == uppercase_roads != rails


def test_vectors_hash_is_independent_of_file_order():
    paths = [Path("a.geojson"), Path("b.geojson")]
    for code, path in enumerate(paths):
        write_vectors(path, [make_box(0, 0, 1, 1)], code=[code])
    assert Vectors(paths, "road").content_hash == Vectors(paths[::-1], "road").content_hash
    options = {"field": "code", "labels": {0: "road", 1: "building"}}
    assert Vectors(paths, **options).content_hash == Vectors(paths[::-1], **options).content_hash
