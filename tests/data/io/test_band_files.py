from pathlib import Path

import numpy as np
import pytest

from rslossbench import UserError
from rslossbench.data.io.band_files import get_band_globs, group_band_files
from rslossbench.data.io.band_stack import BandStack
from rslossbench.data.io.discovery import find_files
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.scene_files import find_scene_files
from rslossbench.data.resolve import open_dataset

from format_helpers import read_pixels, write_safe_product
from helpers import FULL_LABELS, make_georeference, write_dataset_file, write_raster

SIZE = 12
LANDSAT_ID = "LC08_L2SP_19002{0}_20230601_20230607_02_T1"


def write_band(path, value, scene_index=0, pixel_size=10):
    pixels = np.full((SIZE * 10 // pixel_size,) * 2, value, np.uint16)
    write_raster(path, pixels, **make_georeference(1000 * scene_index, size=pixel_size))


def write_mask(path, value):
    write_raster(path, np.full((SIZE, SIZE), value, np.uint8))


def open_scenes(images, masks="masks/*.png"):
    path = write_dataset_file({"images": images, "masks": masks, "labels": FULL_LABELS})
    return open_dataset(path, {}, None).sources[0].scenes


def describe_scene(scene):
    """Return the first value of each band by name, and the first value of the mask."""
    names = [band.name for band in scene.first_image.metadata.bands]
    values = read_pixels(scene.first_image)[0, 0].tolist()
    return list(zip(names, values, strict=True)), read_pixels(scene.mask_raster)[0, 0, 0]


@pytest.mark.parametrize(
    ("template", "bands", "auxiliary_names", "scene_name"),
    [
        ("s{0}/{1}.tif", ["B04", "B08", "B8A", "B11"], ["SCL", "TCI"], "s{}"),
        ("s{0}/{1}.tif", ["red", "green", "blue", "nir"], ["visual"], "s{}"),
        ("all/s{0}_{1}.tif", ["VV", "VH"], [], "s{}"),
        ("all/train_{1}/{1}_patch_{0}.TIF", ["red", "nir"], [], "train/patch_{}"),
        (f"{LANDSAT_ID}/{LANDSAT_ID}_SR_{{1}}.TIF", ["B2", "B4"], [], LANDSAT_ID),
        (
            "all/2023-06-0{0}_Sentinel-2_L2A_{1}_(Raw).tiff",
            ["B02", "B12"],
            ["True_color"],
            "2023-06-0{}_Sentinel-2_L2A",
        ),
    ],
)
def test_band_files_are_stacked_by_single_glob_and_by_drafted_list(template, bands, auxiliary_names, scene_name):
    for scene_index in (1, 2):
        write_mask(f"masks/{scene_name.format(scene_index)}.png", scene_index)
        for band_index, name in enumerate([*bands, *auxiliary_names]):
            write_band(template.format(scene_index, name), 10 * scene_index + band_index, scene_index)
    pattern = f"{'all/' if template.startswith('all') else ''}**/*{Path(template).suffix}"
    scenes, other_files = group_band_files(find_files(pattern, Path()))
    assert not other_files
    expected = [([(name, 10 * scene + index) for index, name in enumerate(bands)], scene) for scene in (1, 2)]
    assert list(map(describe_scene, open_scenes(pattern, "masks/**/*.png"))) == expected
    assert list(map(describe_scene, open_scenes(get_band_globs(scenes, Path()), "masks/**/*.png"))) == expected


def test_landsat_glob_omits_quality_and_temperature_files():
    for name in ("SR_B4", "SR_B5", "ST_B10", "ST_EMIS", "QA_PIXEL", "SR_QA_AEROSOL"):
        write_band(f"scene/{LANDSAT_ID.format(0)}_{name}.TIF", 1)
    [scene] = find_scene_files("scene", Path())
    assert (scene.name, list(scene.bands)) == (LANDSAT_ID.format(0), ["B4", "B5"])
    [scene] = find_scene_files(["scene/*_ST_B10.TIF", "scene/*_SR_B?.TIF"], Path())
    assert list(scene.bands) == ["B10", "B4", "B5"]


def test_image_list_keeps_its_order_and_names_other_files_after_their_glob():
    for index in (1, 2):
        write_mask(f"s{index}/mask.png", index)
        for value, name in enumerate(("B03", "B04", "dem")):
            write_band(f"s{index}/{name}.tif", 10 * index + value, index)
    scenes = open_scenes({"optical": ["*/B04.tif", "*/dem.tif", "*/B03.tif"]}, "*/mask.png")
    assert [scene.name for scene in scenes] == ["s1", "s2"]
    assert describe_scene(scenes[1]) == ([("B04", 21), ("dem", 22), ("B03", 20)], 2)
    with pytest.raises(UserError, match=r'also matches s1/dem.tif.* images = \["\*/B03.tif", "\*/B04.tif"\]'):
        open_scenes("*/*.tif", "*/mask.png")
    Path("s2/B03.tif").unlink()
    with pytest.raises(UserError, match=r"No band file '\*/B03.tif' for s2/B04.tif"):
        open_scenes(["*/B04.tif", "*/B03.tif"], "*/mask.png")


@pytest.mark.parametrize("is_georeferenced", [False, True])
def test_tiles_named_like_bands_stay_separate_images(is_georeferenced):
    for index, name in enumerate(("A1", "A2", "B1", "B2")):
        georeference = make_georeference(index * SIZE) if is_georeferenced else {}
        write_raster(f"{name}.tif", np.zeros((SIZE, SIZE), np.uint8), **georeference)
    assert [file.name for file in find_scene_files("*.tif", Path())] == ["A1", "A2", "B1", "B2"]


@pytest.mark.parametrize("images", ["*.SAFE", "S2A_1.SAFE/", ["**/*B04*.jp2", "**/*_B8A_20m.jp2"]])
def test_safe_product_uses_finest_files_and_declared_offsets(images):
    red, nir = np.arange(1, 145, dtype=np.uint16).reshape(12, 12), np.arange(36, dtype=np.uint16).reshape(6, 6)
    write_safe_product("S2A_1.SAFE", {"B04_10m": red, "B04_20m": nir, "B8A_20m": nir, "SCL_20m": nir}, offset=-1000)
    [scene] = find_scene_files(images, Path())
    raster = scene.create_raster()
    assert scene.name == "S2A_1"
    assert [(band.name, band.offset, band.nodata) for band in raster.metadata.bands] == [
        ("B04", -1000, 0),
        ("B8A", -1000, 0),
    ]
    assert np.array_equal(read_pixels(raster), np.dstack([red, nir.repeat(2, axis=0).repeat(2, axis=1)]))


@pytest.mark.parametrize("seed", range(4))
def test_band_stack_random_window_equals_nearest_neighbor_of_each_band(seed):
    rng = np.random.default_rng(seed)
    factor = int(rng.choice([2, 3, 6]))
    coarse = rng.integers(-99, 99, size=(5, 7), dtype=np.int16)
    fine = rng.random((5 * factor, 7 * factor + 2), dtype=np.float32)  # two columns beyond the coarse band
    write_raster("coarse.tif", coarse, nodata=-9999, **make_georeference(size=10 * factor))
    write_raster("fine.tif", fine, **make_georeference(size=10))
    stack = BandStack({name: as_raster_source(f"{name}.tif") for name in ("coarse", "fine")})
    assert [(band.dtype, band.nodata) for band in stack.metadata.bands] == [("int16", -9999), ("float32", None)]
    rows, left = slice(*sorted(rng.choice(len(fine), 2, replace=False))), int(rng.integers(7))
    with stack.open() as read_window:
        values, valid_mask = read_window(rows, slice(left, None))
    expected = np.dstack([coarse.repeat(factor, axis=0).repeat(factor, axis=1), fine[:, :-2]])
    assert np.array_equal(values[:, :-2], expected[rows, left:])
    assert valid_mask[:, :-2].all()
    assert not valid_mask[:, -2:].any()


def test_band_stack_of_different_extents_is_rejected():
    write_band("a/1.tif", 1, scene_index=0)
    write_band("b/1.tif", 1, scene_index=1)
    [scene] = find_scene_files(["a/*.tif", "b/*.tif"], Path())
    with pytest.raises(UserError, match="stacks the bands of one scene"):
        read_pixels(scene.create_raster())
