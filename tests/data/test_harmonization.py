from pathlib import Path

import numpy as np
import pytest

from rslossbench import UserError
from rslossbench.data.io.gdal import GdalFile

from declaration_helpers import make_calibration_tags, make_image_source, write_tagged_raster
from helpers import FULL_LABELS, load_dataset, load_single_scene, make_georeference, write_raster
from io_helpers import get_load_error

COUNTS = np.random.default_rng(0).integers(200, 1500, (20, 20, 3)).astype(np.uint16)
REFLECTANCE = COUNTS * 1e-4
BYTES = (COUNTS // 8).astype(np.uint8)
RGB_NAMES = {"descriptions": ["red", "green", "blue"]}

UNTAGGED = (COUNTS, {})
SCALED = (COUNTS, make_calibration_tags(1e-4))
SHIFTED = (COUNTS + 1000, make_calibration_tags(1e-4, -0.1))
DOUBLED = (COUNTS * 2, make_calibration_tags(5e-5))


def write_source(name, *files, **options):
    """Write one scene for each pair of pixels and attributes, and return the source's entry."""
    for index, (pixels, attributes) in enumerate(files):
        georeference = make_georeference(1000 * index, 1000 * ord(name))
        write_tagged_raster(f"{name}/img/{index}.tif", pixels, attributes, **georeference)
        write_raster(f"{name}/gt/{index}.png", np.ones((20, 20), np.uint8))
    patterns = {"images": f"{name}/img/*.tif", "masks": f"{name}/gt/*.png"}
    return {"name": name, "split": "train", "labels": FULL_LABELS, **patterns, **options}


def load_images(*sources):
    return np.array([scene.imagery[:, :] for scene in load_dataset(*sources).get_normalized_scenes("train").values()])


def write_vrt(*bands):
    """Write a.vrt with one band for each array and XML fragment."""
    elements = []
    for number, (pixels, fragment) in enumerate(bands, start=1):
        write_raster(f"band{number}.tif", pixels)
        data_type = {"uint8": "Byte", "int16": "Int16", "float32": "Float32", "int32": "Int32"}[pixels.dtype.name]
        source = f'<SimpleSource><SourceFilename relativeToVRT="1">band{number}.tif</SourceFilename></SimpleSource>'
        elements.append(f'<VRTRasterBand dataType="{data_type}" band="{number}">{fragment}{source}</VRTRasterBand>')
    Path("a.vrt").write_text(f'<VRTDataset rasterXSize="20" rasterYSize="20">{"".join(elements)}</VRTDataset>')


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ([SCALED, SHIFTED, DOUBLED], {}, REFLECTANCE),
        ([UNTAGGED, SCALED], {}, REFLECTANCE),
        ([DOUBLED, SHIFTED, UNTAGGED], {"scale": 1e-4}, REFLECTANCE),
        ([SHIFTED, UNTAGGED, DOUBLED], {"scale": 1}, COUNTS),
        ([(COUNTS + 1000, {})], {"scale": 1e-4, "offset": -0.1}, REFLECTANCE),
        ([(COUNTS, SHIFTED[1])], {"offset": 0}, REFLECTANCE),
        ([(COUNTS, make_calibration_tags(0))], {}, COUNTS),
    ],
)
def test_files_of_source_with_different_calibrations_have_same_units(files, options, expected):
    assert np.allclose(load_images(write_source("a", *files, **options)), expected)


@pytest.mark.parametrize(
    ("other_file", "options", "expected"),
    [
        (UNTAGGED, {}, REFLECTANCE),
        (UNTAGGED, {"scale": 1}, COUNTS),
        (UNTAGGED, {"scale": 1e-4}, REFLECTANCE),
        ((REFLECTANCE, {}), {}, REFLECTANCE),
        ((REFLECTANCE, {}), {"scale": 10_000}, COUNTS),
    ],
)
def test_tagged_and_untagged_sources_have_same_units(other_file, options, expected):
    assert np.allclose(load_images(write_source("a", SCALED), write_source("b", other_file, **options)), expected)


def test_untagged_file_beside_file_with_offset_requires_scale():
    with pytest.raises(UserError, match=r"1\.tif declares no scale or offset.*Set scale = 0\.0001"):
        load_images(write_source("a", SHIFTED, (COUNTS + 1000, {})))


@pytest.mark.parametrize("files", [(UNTAGGED, SHIFTED), (SHIFTED, UNTAGGED)])
def test_untagged_files_that_offset_would_make_negative_get_only_scale(files):
    assert np.allclose(load_images(write_source("a", *files)), REFLECTANCE)
    data = load_dataset(write_source("b", files[0]), write_source("c", files[1], split="test"))
    [scene] = data.get_normalized_scenes("test").values()
    assert np.allclose(scene.imagery[:, :], REFLECTANCE)


@pytest.mark.parametrize("name", ["a.dat", "a.tif"])
def test_calibration_in_sidecar_is_applied_after_nodata(name):
    stored_values = COUNTS.copy()
    stored_values[3, 4] = 0
    write_raster(name, stored_values, "ENVI" if name == "a.dat" else "GTiff", nodata=0)
    untagged_hash = GdalFile(Path(name)).content_hash
    if name == "a.dat":
        with Path("a.hdr").open("a") as header:
            header.write("data gain values = {1, 2, 3}\ndata offset values = {5, 0, -5}\n")
    else:
        bands = "".join(
            f'<PAMRasterBand band="{number}"><Offset>{10 - 5 * number}</Offset><Scale>{number}</Scale></PAMRasterBand>'
            for number in (1, 2, 3)
        )
        Path("a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    expected = np.where(stored_values == 0, np.nan, stored_values * [1, 2, 3] + [5, 0, -5])
    assert np.array_equal(load_single_scene(make_image_source(name))[0], expected, equal_nan=True)
    assert GdalFile(Path(name)).content_hash != untagged_hash


def test_vrt_bands_keep_own_dtype_nodata_scale_and_mask():
    heights, counts, is_valid = (
        COUNTS[..., 0] / np.float32(-7),
        COUNTS[..., 1].astype(np.int32),
        np.ones((20, 20), bool),
    )
    heights[0, 0], counts[1, 1], is_valid[2, 2] = -9999.9, -1, False
    write_raster("valid.tif", is_valid * np.uint8(255))
    mask_source = '<SimpleSource><SourceFilename relativeToVRT="1">valid.tif</SourceFilename></SimpleSource>'
    write_vrt(
        (BYTES[..., 0], ""),
        (heights, "<NoDataValue>-9999.9</NoDataValue>"),
        (counts, "<NoDataValue>-1</NoDataValue><Scale>0.5</Scale>"),
        (BYTES[..., 1], f'<MaskBand><VRTRasterBand dataType="Byte">{mask_source}</VRTRasterBand></MaskBand>'),
    )
    expected = np.dstack([BYTES[..., 0], heights, counts / 2, BYTES[..., 1]])
    expected[[0, 1, 2], [0, 1, 2]] = np.nan
    assert np.array_equal(load_single_scene(make_image_source("a.vrt"))[0], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("attributes", "reversed_attributes"),
    [
        ({}, {"colorinterp": ["blue", "green", "red"]}),
        (RGB_NAMES, {"descriptions": ["Band 1 (Blue)", "GREEN", "Red band"]}),
        ({"descriptions": ["R", "G", "Near-Infrared"]}, {"colorinterp": ["nir", "green", "red"]}),
        ({"descriptions": ["B04", "B03", "B02"]}, {"descriptions": ["B2", "B3", "B4"]}),
        ({"descriptions": ["slope", "VV", "Höhe"]}, {"descriptions": ["HO\u0308HE", "Sigma0_VV", "slope"]}),
    ],
)
def test_bands_named_in_another_order_are_reordered(attributes, reversed_attributes):
    images = load_images(write_source("a", (BYTES, attributes), (BYTES[..., ::-1], reversed_attributes)))
    assert (images == BYTES).all()


@pytest.mark.parametrize(
    ("first_names", "second_names"),
    [
        (["Band 1", "Band 2", "Band 3"], ["Band 3", "Band 2", "Band 1"]),
        (["2020-01-05", "2020-02-05", "2020-03-05"], ["2020-02-05", "2020-03-05", "2020-01-05"]),
        (["x.tif", "y.tif", "z.tif"], ["z.tif", "y.tif", "x.tif"]),
        (["b1", "b2", "b3"], ["B2", "B3", "B4"]),
        (["red", "green", "blue"], ["B4", "B3", "B2"]),
        ([None] * 3, ["nir", "red", "green"]),
    ],
)
def test_bands_with_generic_or_incomparable_names_keep_order(first_names, second_names):
    files = [(BYTES, {"descriptions": names}) for names in (first_names, second_names)]
    assert (load_images(write_source("a", *files)) == BYTES).all()


def test_bands_with_conflicting_names_require_bands_option():
    first, second = (
        write_source("a", (BYTES, RGB_NAMES)),
        write_source("b", (BYTES, {"descriptions": ["R", "G", "NIR"]})),
    )
    with pytest.raises(UserError, match=r"red, green, nir, but .* red, green, blue\. Set bands in the source 'b'"):
        load_images(first, second)
    assert (load_images(first, second | {"bands": [1, 2, 3]}) == BYTES).all()


def test_four_bands_with_default_tags_are_not_reordered_silently():
    pixels = BYTES[..., [0, 1, 2, 0]]
    with pytest.raises(UserError, match="default tags"):
        load_images(write_source("a", (pixels, {}), (pixels, {"descriptions": ["blue", "green", "red", "nir"]})))


def test_bands_option_that_reverses_default_tags_does_not_reorder_other_sources():
    sources = write_source("a", (BYTES[..., ::-1], {}), bands=[3, 2, 1]), write_source("b", (BYTES, {}))
    assert (load_images(*sources) == BYTES).all()


def test_bands_option_selects_by_name():
    write_tagged_raster("a.tif", COUNTS, {"descriptions": ["B02", "Near infrared", "2020-01-05 mean"]})
    pixels, _ = load_single_scene(make_image_source("a.tif", bands=["nir", 3, "b2"]))
    assert np.array_equal(pixels, COUNTS[..., [1, 2, 0]])
    assert "no band 'red': its band names are B02, Near" in get_load_error(make_image_source("a.tif", bands=["red"]))
