from pathlib import Path

import numpy as np
import pytest
from pyproj import CRS

from rslossbench import UserError
from rslossbench.data.io.formats import as_raster_source

from helpers import EAST, FULL_LABELS, NORTH, UTM, load_single_scene, make_box, write_raster, write_vectors

IMAGE = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
ROOFS = [{"path": "roofs.gpkg", "label": "building"}]


def write_world_file(path, pixel_size=1, encoding="utf-8"):
    values = (pixel_size, 0, 0, -pixel_size, EAST + pixel_size / 2, NORTH - pixel_size / 2)
    Path(path).write_text("".join(f"{value}\r\n" for value in values), encoding)


def write_projection_file(path, crs=UTM, encoding="utf-8"):
    Path(path).write_text(CRS(crs).to_wkt("WKT1_ESRI"), encoding)


def assert_roof_is_labelled(source):
    write_vectors("roofs.gpkg", [make_box(2, 4, 8, 6), make_box(15, 15, 16, 16)])
    expected = np.zeros((16, 16), bool)
    expected[4:6, 2:8] = expected[15, 15] = True
    assert np.array_equal(load_single_scene({**source, "vectors": ROOFS})[1] == 1, expected)


@pytest.mark.parametrize(
    ("filenames", "encoding"),
    [
        ("a.jpg a.jgw a.prj", "utf-8"),
        ("a.JPG a.JPGW a.PRJ", "utf-8"),
        ("a.png A.Pgw a.png.prj", "utf-8-sig"),
        ("a.tif a.tfw a.prj", "utf-8-sig"),
        ("\u00e9.png e\u0301.wld e\u0301.prj", "utf-8"),
    ],
)
def test_world_file_with_prj_georeferences_image(filenames, encoding):
    image_filename, world_filename, projection_filename = filenames.split()
    write_raster(image_filename, IMAGE)
    write_world_file(world_filename, encoding=encoding)
    write_projection_file(projection_filename, encoding=encoding)
    assert_roof_is_labelled({"images": image_filename})


def test_crs_key_georeferences_world_file_without_prj():
    write_raster("a.png", IMAGE)
    write_world_file("a.pgw")
    assert_roof_is_labelled({"images": "a.png", "crs": UTM})


def test_world_file_aligns_coarser_mask():
    mask = np.arange(64, dtype=np.uint8).reshape(8, 8) % 3
    for name, pixels, pixel_size in (("a", IMAGE, 1), ("m", mask, 2)):
        write_raster(f"{name}.png", pixels)
        write_world_file(f"{name}.pgw", pixel_size)
        write_projection_file(f"{name}.prj")
    _, labels = load_single_scene({"images": "a.png", "masks": "m.png", "labels": FULL_LABELS})
    assert np.array_equal(labels, mask.repeat(2, axis=0).repeat(2, axis=1))


def test_prj_file_determines_content_hash_and_must_be_valid():
    write_raster("a.png", IMAGE)
    write_world_file("a.pgw")
    hashes = set()
    for crs in (UTM, "EPSG:32632"):
        write_projection_file("a.prj", crs)
        hashes.add(as_raster_source("a.png").content_hash)
    assert len(hashes) == 2
    Path("a.prj").write_text("PROJCS[")
    with pytest.raises(UserError, match=r"a\.prj does not contain a CRS"):
        as_raster_source("a.png").metadata  # noqa: B018
