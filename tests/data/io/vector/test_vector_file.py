import json
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely

from rslossbench.data.io.vector.vector_file import VectorFile

from helpers import UTM, make_box, write_vectors
from vector_helpers import TILE_PIXELS, get_pixel_counts, make_layered_source, write_tiles

EMPTY_GEOJSON_TEXTS = [
    '{"type": "FeatureCollection", "features": []}',
    '{"crs": {"type": "name", "properties": {"name": "EPSG:32616"}}, "features": [\n], "type": "FeatureCollection"}',
    '{"type": "FeatureCollection", "features": null}',
    '{"type": "FeatureCollection"}',
    '{"type": "FeatureCollection", "features": [{"type": "Feature", "properties": {}, "geometry": null}]}',
    '{"type": "GeometryCollection", "geometries": []}',
    "\ufeff{}",
    "[]",
    "",
]


def write_square(path, value, field="kind", **options):
    wkb, values = shapely.to_wkb([make_box(2, 2, 6, 6)]), [np.array([value], dtype=object)]
    pyogrio.raw.write(path, wkb, values, [field], crs=UTM, geometry_type="Polygon", **options)


def make_source(path, value, field="kind", **options):
    labels = {value: "building", "*": "background"}
    return make_layered_source({"path": path, "field": field, "labels": labels, **options})


@pytest.mark.parametrize(
    ("image_pattern", "file_pattern"),
    [
        ("t{}.tif", "t{}.geojson"),
        ("SN3_AOI_2_Vegas_PS-RGB_img{}.tif", "SN3_AOI_2_Vegas_geojson_roads_img{}.geojson"),
        ("3band_AOI_1_RIO_img{}.tif", "Geo_AOI_1_RIO_img{}.geojson"),
    ],
)
def test_per_image_files_in_any_empty_form_label_background(inspect, image_pattern, file_pattern):
    image_count = len(EMPTY_GEOJSON_TEXTS) + 2
    write_tiles(image_count, f"img/{image_pattern}")
    # The feature extends into the second tile, which has no file.
    write_vectors(file_pattern.format(0), [make_box(12, 0, 19, 1)], kind=["house"])
    for index, text in enumerate(EMPTY_GEOJSON_TEXTS, start=2):
        Path(file_pattern.format(index)).write_text(text, encoding="utf-8")
    expected = {"background": (image_count - 1) * TILE_PIXELS - 4, "building": 4, "ignore": TILE_PIXELS}
    assert get_pixel_counts(inspect(make_source("*.geojson", "house"))) == expected


@pytest.mark.parametrize("name", ["v.json", "v.kml", "v.fgb", "v.gml", "v.zip"])
def test_vector_file_in_directory_is_read_in_any_format(inspect, name):
    write_tiles(1)
    Path("labels").mkdir()
    if name == "v.zip":
        write_square("v.shp", "house")
        with zipfile.ZipFile("labels/v.zip", "w") as archive:
            for suffix in ("shp", "shx", "dbf", "prj"):
                archive.write(f"v.{suffix}", f"export/v.{suffix}")
    else:
        write_square(f"labels/{name}", "house", driver={"v.json": "GeoJSON", "v.kml": "KML"}.get(name))
    assert get_pixel_counts(inspect(make_source("labels", "house")))["building"] == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_geojson_names_match_in_any_unicode_form(inspect, encoding):
    write_tiles(1)
    value, field, layer = (unicodedata.normalize("NFD", text) for text in ("\ufeffBâtiment", "Catégorie", "Cité"))
    write_square("v.geojson", value, field, layer=layer)
    Path("v.geojson").write_text(Path("v.geojson").read_text(encoding="utf-8"), encoding=encoding)
    assert get_pixel_counts(inspect(make_source("v.geojson", "bâtiment", "catégorie", layer="cité")))["building"] == 16


@pytest.mark.parametrize(
    ("encoding", "value", "declared_encoding"),
    [("gbk", "建筑", None), ("utf-8", "bâtiment", None), ("cp1251", "Здание", "1252"), ("euc-kr", "건물", "UTF-8")],
)
def test_shapefile_with_wrong_cpg_requires_encoding(inspect, encoding, value, declared_encoding):
    write_tiles(1)
    write_square("v.shp", value, encoding=encoding)
    Path("v.cpg").unlink()
    if declared_encoding:
        Path("v.cpg").write_text(declared_encoding)
    assert "encoding = " in inspect(make_source("v.shp", value), status=1)
    assert get_pixel_counts(inspect(make_source("v.shp", value, encoding=encoding)))["building"] == 16


def test_geojson_in_legacy_encoding_requires_encoding(inspect):
    write_tiles(1)
    write_square("v.geojson", "建筑", "类别", layer="城区")
    Path("v.geojson").write_text(Path("v.geojson").read_text(encoding="utf-8"), encoding="gbk")
    assert "encoding = " in inspect(make_source("v.geojson", "建筑", "类别"), status=1)
    assert "not a text encoding" in inspect(make_source("v.geojson", "建筑", "类别", encoding="hex"), status=1)
    assert get_pixel_counts(inspect(make_source("v.geojson", "建筑", "类别", encoding="gbk")))["building"] == 16


def test_geojson_with_misspelled_feature_type_is_rejected(inspect):
    write_tiles(1)
    write_vectors("v.geojson", [make_box(0, 0, 2, 2), make_box(4, 4, 6, 6)], kind=["house", "house"])
    Path("v.geojson").write_text(Path("v.geojson").read_text().replace('"Feature"', '"feature"', 1))
    assert "Only 1 of the 2 features" in inspect(make_source("v.geojson", "house"), status=1)


def test_read_with_utf_16_geojson_without_layer_name_finds_features():
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Point", "coordinates": [1, 2]}}
    Path("a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}), encoding="utf-16")
    assert VectorFile(Path("a.geojson")).info["features"] == 1
