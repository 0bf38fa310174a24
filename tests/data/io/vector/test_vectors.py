import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import Affine

from rslossbench.data.io.grid import reproject

from helpers import EAST, NORTH, UTM, load_single_scene, make_box, make_georeference, write_raster, write_vectors
from io_helpers import get_load_error

LINE = shapely.LineString([(EAST - 50, NORTH - 30), (EAST + 200, NORTH - 30)])


@pytest.fixture(autouse=True)
def _write_image(_isolate_test):
    write_raster("a.tif", np.ones((60, 80), np.uint8), **make_georeference())


def make_source(path, images="a.tif", **options):
    if "field" not in options:
        options["label"] = "road"
    return {"images": images, "vectors": [{"path": path, **options}]}


def reproject_geometry(geometry, crs):
    return shapely.transform(geometry, lambda points: reproject(points, UTM, crs))


@pytest.mark.parametrize("name", ["v.geojson", "v.shp", "v.gpkg"])
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "EPSG:3035"])
def test_vectors_rasterize_identically_in_any_format_and_crs(name, crs, monkeypatch):
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 500)
    write_vectors(f"b{name}", [reproject_geometry(make_box(10, 5, 20, 29), crs)], crs)
    write_vectors(f"r{name}", [reproject_geometry(LINE, crs)], crs)
    layers = [{"path": f"r{name}", "label": "road", "width_m": 6}, {"path": f"b{name}", "label": "building"}]
    expected = np.zeros((60, 80), int)
    expected[27:33] = 2
    expected[5:29, 10:20] = 1
    assert np.array_equal(load_single_scene({"images": "a.tif", "vectors": layers})[1], expected)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_line_width_is_in_meters_in_any_raster_crs(crs):
    (west, north), (east, south) = reproject([(EAST, NORTH), (EAST + 80, NORTH - 60)], UTM, crs)
    write_raster(
        "b.tif",
        np.ones((60, 80), np.uint8),
        crs=crs,
        transform=Affine((east - west) / 80, 0, west, 0, (south - north) / 60, north),
    )
    write_vectors("v.gpkg", [LINE])
    assert (load_single_scene(make_source("v.gpkg", "b.tif", width_m=6))[1] == 2).sum(axis=0).tolist() == [6] * 80


def test_line_outside_image_is_rasterized_within_its_width():
    write_vectors("v.gpkg", [shapely.LineString([(EAST - 3, NORTH + 50), (EAST - 3, NORTH - 200)])])
    assert (load_single_scene(make_source("v.gpkg", width_m=10))[1] == 2).sum() == 2 * 60


def test_vectors_handle_null_invalid_and_nested_geometries(inspect):
    self_intersecting = shapely.Polygon([(EAST + x, NORTH - y) for x, y in ((0, 40), (20, 60), (20, 40), (0, 60))])
    with_hole = make_box(0, 0, 10, 10).difference(make_box(2, 2, 6, 6))
    nested = shapely.GeometryCollection(
        [shapely.MultiPolygon([make_box(30, 0, 32, 2), make_box(40, 0, 43, 3)]), make_box(50, 0, 51, 1)]
    )
    write_vectors("v.geojson", [with_hole, None, self_intersecting, nested])
    labels = load_single_scene(make_source("v.geojson"))[1] == 2
    assert labels[:20].sum() == 84 + 4 + 9 + 1
    assert labels[40:, :10].sum() == pytest.approx(100, abs=10)
    assert labels[40:, 10:].sum() == pytest.approx(100, abs=10)
    warnings = " ".join(inspect(make_source("v.geojson"))["notes"])
    assert "have no geometry: 1." in warnings
    assert "repaired: 1." in warnings


@pytest.mark.parametrize("values", [[3, 4, 5], [3.0, 4.0, np.nan], ["3", " 4", "Other"]])
def test_field_option_selects_label_by_attribute(inspect, values):
    write_vectors("v.gpkg", [make_box(0, 0, 1, 1), make_box(2, 0, 4, 1), make_box(5, 0, 8, 1)], Code=values)
    labels = {3: "road", 4: "building"}
    assert "(1 geometries), which no key of labels matches" in get_load_error(
        make_source("v.gpkg", field="code", labels=labels)
    )
    [report] = inspect(make_source("v.gpkg", field="code", labels={**labels, "*": "ignore"}))["sources"]
    assert report["pixels"] == {"background": 4794, "building": 2, "road": 1, "ignore": 3}


def test_pixels_outside_geometries_keep_mask_label_or_are_ignored(inspect):
    write_vectors("v.gpkg", [make_box(0, 0, 10, 10)])
    write_raster("m.png", np.eye(60, 80, dtype=np.uint8))
    source = {**make_source("v.gpkg"), "masks": "m.png", "labels": {0: "background", 1: "building"}}
    assert inspect(source)["sources"][0]["pixels"] == {"background": 4650, "building": 50, "road": 100, "ignore": 0}
    assert inspect(make_source("v.gpkg"), classes=["road", "rail"], background=False)["sources"][0]["pixels"] == {
        "road": 100,
        "ignore": 4700,
    }


def test_large_layer_is_filtered_by_image_extent(inspect, monkeypatch):
    monkeypatch.setattr("rslossbench.data.io.vector.vector_file._MAX_UNFILTERED_FEATURES", 1)
    write_vectors(
        "v.gpkg",
        [reproject_geometry(box, "EPSG:4326") for box in (make_box(0, 0, 5, 5), make_box(900, 0, 905, 5))],
        "EPSG:4326",
        code=[1, 2],
    )
    assert inspect(make_source("v.gpkg", field="code", labels={1: "road"}))["sources"][0]["pixels"]["road"] == 25


def test_vectors_without_overlap_report_both_extents():
    write_vectors("v.gpkg", [make_box(9000, 0, 9010, 10)])
    message = get_load_error(make_source("v.gpkg"))
    assert "x 509000 to 509010" in message
    assert "x 500000 to 500080" in message


def test_geojson_with_projected_coordinates_requires_crs(inspect):
    feature = {"type": "Feature", "properties": {}, "geometry": make_box(0, 0, 5, 5).__geo_interface__}
    Path("v.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    assert "set crs, as in crs =" in get_load_error(make_source("v.geojson"))
    assert inspect(make_source("v.geojson", crs=UTM))["sources"][0]["pixels"]["road"] == 25


@pytest.mark.parametrize("name", ["v.geojson", "v.shp", "v.gpkg"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.9])
def test_truncated_vector_file_is_rejected(name, retained_fraction, inspect):
    write_vectors(name, [make_box(index / 10, 0, index / 10 + 1, 5) for index in range(500)])
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(retained_fraction * len(content))])
    assert name in inspect(make_source(name), status=1)


@pytest.mark.parametrize("name", ["v.dbf", "v.shx"])
def test_shapefile_with_truncated_sidecar_is_rejected(name, inspect):
    write_vectors("v.shp", [make_box(index / 10, 0, index / 10 + 1, 5) for index in range(500)], code=[1] * 500)
    Path(name).write_bytes(Path(name).read_bytes()[:-999])
    assert "v.shp" in inspect(make_source("v.shp", field="code", labels={1: "road"}), status=1)


def test_vectors_require_width_layer_and_crs(inspect):
    write_vectors("v.gpkg", [LINE], layer="streets", code=[1])
    assert "width_m" in get_load_error(make_source("v.gpkg"))
    assert "Did you mean 'code'" in get_load_error(make_source("v.gpkg", field="cdoe", labels={1: "road"}))
    write_vectors("v.gpkg", [make_box(0, 0, 2, 2)], layer="roofs")
    assert "has the layers" in get_load_error(make_source("v.gpkg"))
    assert inspect(make_source("v.gpkg", layer="Roofs"))["sources"][0]["pixels"]["road"] == 4
    write_vectors("v.shp", [make_box(0, 0, 2, 2)])
    Path("v.prj").unlink()
    assert "v.shp has no CRS" in get_load_error(make_source("v.shp"))
    write_raster("plain.png", np.ones((4, 4), np.uint8))
    assert "plain.png has no georeference" in get_load_error(make_source("v.gpkg", "plain.png", layer="roofs"))
    Path("empty.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    assert "contains no geometries" in get_load_error(make_source("empty.geojson"))


def test_spacenet_samples_match_solaris_masks(real_data):
    directory = real_data("spacenet-samples")
    for image, vectors, options, mask, pixel_count in [
        ("sample_geotiff.tif", "geotiff_labels.geojson", {}, "sample_fp_mask_from_geojson.tif", 33_818),
        (
            "road_mask_input.tif",
            "sample_roads_for_masking.geojson",
            {"width_m": 4},
            "sample_road_raster_mask.tif",
            56_416,
        ),
    ]:
        actual = load_single_scene(make_source(directory / vectors, directory / image, **options))[1]
        expected = load_single_scene(
            {"images": directory / image, "masks": directory / mask, "labels": {0: "background", 255: "road"}}
        )[1]
        assert np.array_equal(actual, expected)
        assert (actual == 2).sum() == pixel_count
