from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image

from rslossbench import UserError
from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset

from declaration_helpers import make_image_source
from helpers import (
    FULL_LABELS,
    load_dataset,
    load_single_scene,
    make_georeference,
    write_raster,
    write_separable_source,
)
from io_helpers import get_load_error

CUBE = np.random.default_rng(0).integers(1, 60_000, size=(20, 20, 7)).astype(np.uint16)
RGB = (CUBE[..., :3] % 250 + 1).astype(np.uint8)


def load_pixels(images, **options):
    return load_single_scene(make_image_source(images, **options))[0]


def write_mat_v73(path, **arrays):
    """Write a MAT v7.3 file: HDF5 after a 512-byte header, with the axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_(array.dtype.name)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


ARRAY_WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array).astype(">u2")),
    "a.mat": lambda path, array: scipy.io.savemat(path, {"cube": array, "wavelengths": np.arange(7)}),
    "v73.mat": lambda path, array: write_mat_v73(path, cube=array),
}


@pytest.mark.parametrize("name", ARRAY_WRITERS)
@pytest.mark.parametrize("bands_first", [False, True])
@pytest.mark.parametrize("columns", [20, 13])
def test_array_file_reads_same_cube_in_any_format_and_axis_order(name, bands_first, columns):
    cube = CUBE[:, :columns]
    ARRAY_WRITERS[name](name, cube.transpose(2, 0, 1) if bands_first else cube)
    assert np.array_equal(load_pixels(name, shape=(20, columns)), cube)


def test_array_file_with_ambiguous_shape_requires_bands_first():
    cube = CUBE[:7, :7]
    np.save("a.npy", cube.transpose(2, 0, 1))
    assert "bands_first = true or false" in get_load_error(make_image_source("a.npy", (7, 7)))
    assert np.array_equal(load_pixels("a.npy", shape=(7, 7), bands_first=True), cube)


def test_mat_file_with_several_rasters_requires_variable():
    scipy.io.savemat("a.mat", {"HSI": CUBE, "GT": np.full((20, 20), 2.0)})
    assert "a.mat:HSI" in get_load_error(make_image_source("a.mat"))
    pixels, labels = load_single_scene({"images": "a.mat:HSI", "masks": "a.mat:GT", "labels": FULL_LABELS})
    assert np.array_equal(pixels, CUBE)
    assert (labels == 2).all()


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize(
    ("data_filename", "pattern"), [("a.dat", "a.hdr"), ("a.dat", "a.dat"), ("a", "a.hdr"), ("a.raw", "a.*")]
)
def test_envi_file_opens_by_header_or_data_path(interleave, data_filename, pattern):
    write_raster(data_filename, CUBE, driver="ENVI", interleave=interleave)
    assert np.array_equal(load_pixels(pattern), CUBE)


@pytest.mark.parametrize("name", ["a.dat", "a.tif", "a.png", "a.jpg", "a.npy", "a.mat", "v73.mat"])
@pytest.mark.parametrize("retained_fraction", [0, 0.9])
def test_truncated_raster_is_rejected(name, retained_fraction, inspect):
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    if name in ARRAY_WRITERS:
        ARRAY_WRITERS[name](name, image)
    else:
        write_raster(name, image, "ENVI" if name == "a.dat" else "GTiff")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(retained_fraction * len(content))])
    assert name in inspect(make_image_source(name, (64, 64)), status=1)


def test_path_that_is_not_utf_8_is_rejected_with_cause():
    write_raster("a\udce9.png", RGB)
    with pytest.raises(UserError, match="is not UTF-8"):
        GdalFile(Path("a\udce9.png")).metadata  # noqa: B018


def test_16_bit_rgb_png_keeps_bit_depth():
    write_raster("a.png", CUBE[..., :3], driver="PNG")
    assert np.array_equal(load_pixels("a.png"), CUBE[..., :3])


def test_tiff_band_tagged_as_alpha_is_read_as_imagery():
    image = np.dstack([RGB, np.zeros((20, 20), np.uint8)])
    write_raster("a.tif", image, photometric="RGB", alpha="YES")
    assert np.array_equal(load_pixels("a.tif"), image)
    assert np.array_equal(load_pixels("a.tif", bands=[1, 2, 3]), RGB)


@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.tif", {"alpha": True})])
def test_transparent_pixels_are_nodata(name, options):
    alpha = np.full((20, 20), 255, np.uint8)
    alpha[:5] = 0
    write_raster(name, np.dstack([RGB, alpha]))
    pixels = load_pixels(name, **options)
    assert np.array_equal(pixels[5:], RGB[5:])
    assert np.isnan(pixels[:5]).all()


def test_png_with_uniformly_semitransparent_alpha_requires_alpha_option():
    write_raster("a.png", image := np.dstack([RGB, np.full((20, 20), 100, np.uint8)]))
    assert "alpha = false" in get_load_error(make_image_source("a.png"))
    assert np.array_equal(load_pixels("a.png", alpha=False), image)


def test_palette_image_is_read_as_rgb():
    Image.fromarray(RGB).quantize(64).save("a.png")
    assert np.array_equal(load_pixels("a.png"), Image.open("a.png").convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "nodata_value", "nodata_tag", "options"),
    [
        ("float32", np.nan, None, {}),
        ("float32", np.inf, None, {}),
        ("float32", -3.4028235e38, None, {}),
        ("float64", -1.7e308, -1.7e308, {}),
        ("float32", -9999.9, -9999.9, {}),
        ("int16", -9999, -9999, {}),
        ("uint8", 0, 0, {}),
        ("uint8", 0, None, {"nodata": 0}),
    ],
)
def test_nodata_masks_only_affected_pixels(dtype, nodata_value, nodata_tag, options):
    image = RGB.astype(dtype)
    image[2:4, 5:9] = nodata_value
    image[10, 10, 0] = 0
    write_raster("a.tif", image, nodata=nodata_tag)
    pixels, labels = load_single_scene(make_image_source("a.tif", **options))
    expected = np.zeros((20, 20), bool)
    expected[2:4, 5:9] = True
    assert np.array_equal(labels == -100, expected)
    assert np.array_equal(np.isnan(pixels).any(axis=2), expected)


def test_geotiff_mask_band_marks_nodata():
    write_raster("a.tif", RGB, **make_georeference())
    with open_gdal_dataset(Path("a.tif"), "r+") as file:
        file.write_mask(np.tri(20, dtype=bool))
    assert np.array_equal(load_single_scene(make_image_source("a.tif"))[1] == 1, np.tri(20, dtype=bool))


def test_bands_option_selects_and_validates_bands():
    write_raster("a.tif", CUBE)
    assert np.array_equal(load_pixels("a.tif", bands=[7, "2-4"]), CUBE[..., [6, 1, 2, 3]])
    assert "no band 8: its bands are 1 to 7" in get_load_error(make_image_source("a.tif", bands=[8]))
    assert "counted from 1" in get_load_error(make_image_source("a.tif", bands=[0, 1]))


@pytest.mark.parametrize("values_per_chunk", [100, 2**22])
def test_resolution_option_resamples_imagery_and_labels(monkeypatch, values_per_chunk):
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", values_per_chunk)
    write_raster("a.tif", CUBE.astype(np.float32), **make_georeference())
    write_raster("m.png", mask := np.tri(10, dtype=np.uint8).repeat(2, axis=0).repeat(2, axis=1))
    source = {"images": "a.tif", "masks": "m.png", "labels": FULL_LABELS}
    pixels, labels = load_single_scene(source, resolution_m=2)
    assert np.allclose(pixels, CUBE.reshape(10, 2, 10, 2, 7).mean(axis=(1, 3)))
    assert np.array_equal(labels, mask[::2, ::2])
    write_raster("a.tif", np.add.outer(np.arange(20.0), 100 * np.arange(20.0)), **make_georeference())
    pixels, labels = load_single_scene(source, resolution_m=0.5)
    centers = np.arange(1, 39) / 2 - 0.25
    assert np.allclose(pixels[1:-1, 1:-1, 0], np.add.outer(centers, 100 * centers))
    assert np.array_equal(labels, mask.repeat(2, axis=0).repeat(2, axis=1))


def test_resampling_without_georeference_requires_pixel_size():
    write_raster("a.png", RGB)
    assert "pixel_size_m" in get_load_error(make_image_source("a.png"), resolution_m=1)
    assert load_single_scene(make_image_source("a.png", pixel_size_m=0.25), resolution_m=1)[0].shape == (5, 5, 3)


def test_modalities_on_different_grids_are_aligned():
    write_raster("hsi.tif", CUBE, **make_georeference())
    write_raster("dsm.tif", CUBE[..., 0].repeat(2, axis=0).repeat(2, axis=1), **make_georeference(size=0.5))
    assert np.array_equal(load_pixels({"hsi": "hsi.tif", "lidar": "dsm.tif"}), CUBE[..., [*range(7), 0]])


@pytest.mark.parametrize(("size", "message"), [((10**6, 10**6, 1), "exceeds the limit"), ((4, 4, 5000), "5,000 bands")])
def test_oversized_raster_is_rejected_from_its_header(size, message):
    bands_xml = "".join(f'<VRTRasterBand dataType="Byte" band="{band + 1}"/>' for band in range(size[2]))
    Path("a.vrt").write_text(f'<VRTDataset rasterXSize="{size[0]}" rasterYSize="{size[1]}">{bands_xml}</VRTDataset>')
    assert message in get_load_error(make_image_source("a.vrt"))


def test_elevation_sources_in_same_units_are_not_rescaled():
    rural = write_separable_source("a", [0], "train", lambda image: image * np.float32(1))
    city = write_separable_source("b", [1], "train", lambda image: image * np.float32(20))
    data = load_dataset(rural, city)
    assert all(source.scenes[0].imagery.rescaling is None for source in data.get_labelled_sources("train"))
    assert "If their units differ" in data.warnings[0]


def test_rotated_jpeg_and_two_band_mask_are_rejected():
    (exif := Image.Exif())[274] = 6
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    assert "EXIF" in get_load_error(make_image_source("a.jpg"))
    write_raster("a.png", RGB)
    write_raster("two.tif", RGB[..., :2] % 2)
    assert "two bands" in get_load_error({**make_image_source("a.png"), "masks": "two.tif"})
