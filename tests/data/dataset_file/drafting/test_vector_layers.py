import json
import zipfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely

from draft_helpers import GeneratedDataset, make_pair, write_pairs
from helpers import UTM, make_box, make_georeference, write_raster, write_vectors

SQUARE = [[2, 2], [6, 2], [6, 6], [2, 6]]


def write_tile(path, index=0):
    write_raster(f"project/{path}", make_pair(index)[0], **make_georeference(24 * index))


@pytest.mark.parametrize("suffix", ["json", "kml", "zip", "gpkg", "shp"])
def test_init_with_vector_format_drafts_layer(cli, suffix):
    write_tile("a.tif")
    if suffix == "zip":
        write_vectors("roofs.shp", [make_box(2, 2, 6, 6)])
        with zipfile.ZipFile("project/roofs.zip", "w") as archive:
            for path in Path().glob("roofs.*"):
                archive.write(path)
    elif driver := {"json": "GeoJSON", "kml": "KML"}.get(suffix):
        geometries = shapely.to_wkb([make_box(2, 2, 6, 6)])
        pyogrio.raw.write(
            f"project/roofs.{suffix}", geometries, [], [], driver=driver, crs=UTM, geometry_type="Polygon"
        )
    else:
        write_vectors(f"project/roofs.{suffix}", [make_box(2, 2, 6, 6)])
    Path("project/roofs.prj").unlink(missing_ok=True)
    Path("project/metadata.json").write_text('{"sensor": "a"}')
    generated = GeneratedDataset(cli)
    assert (generated.sources[0]["vectors"][0]["path"], generated.object_pixel_count) == (f"roofs.{suffix}", 16)
    assert "Neither rasters nor vector labels: metadata.json" in generated.text


def test_init_with_geopackage_drafts_layers_widths_and_class_field(cli):
    write_tile("ortho.tif")
    write_raster("project/dsm.tif", np.random.default_rng(0).random((20, 24)), **make_georeference())
    values = ['a "b"\n\\c', "fore\u0302t", "*x"]
    write_vectors(
        "project/map.gpkg", [make_box(left, 0, left + 2, 2) for left in (0, 2, 4)], layer="cover", Class=values
    )
    write_vectors(
        "project/map.gpkg", [shapely.LineString(make_box(-9, 10, 40, 11).boundary.coords[1:3])], layer="roads"
    )
    generated = GeneratedDataset(cli)
    [source] = generated.sources
    cover, roads = source["vectors"]
    assert (source["images"], cover["layer"], cover["field"], len(cover["labels"])) == (
        "ortho.tif",
        "cover",
        "Class",
        3,
    )
    assert (roads["layer"], roads["width_m"], generated.object_pixel_count) == ("roads", 6, 12 + 6 * 24)


def test_init_with_geojson_per_image_includes_empty_files_and_skips_other_images(cli):
    for index in range(4):
        write_tile(f"PS-RGB/SN2_PS-RGB_img{index}.tif", index)
        write_raster(
            f"project/PAN/SN2_PAN_img{index}.tif", make_pair(index)[0][..., 0], **make_georeference(24 * index)
        )
    Path("project/geojson").mkdir()
    for index in (0, 2):
        write_vectors(
            f"project/geojson/SN2_buildings_img{index}.geojson", [make_box(24 * index + 2, 2, 24 * index + 6, 6)]
        )
    Path("project/geojson/SN2_buildings_img3.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    [summary] = GeneratedDataset(cli).summaries
    assert (summary["images"], summary["bands"]) == (3, 3)
    assert summary["pixels"] == {"background": 3 * 480 - 32, "object": 32, "ignore": 0}


def test_init_with_labelme_files_lists_labels_of_all_files(cli):
    write_pairs("{}.png", None, "abc")
    shapes_by_name = {"a": ("roof", "polygon", SQUARE), "b": ("road", "line", [[-5, 10.5], [30, 10.5]])}
    for name, (label, shape_type, points) in shapes_by_name.items():
        shapes = [{"label": label, "shape_type": shape_type, "points": points}]
        Path(f"project/{name}.json").write_text(json.dumps({"imagePath": f"{name}.png", "shapes": shapes}))
    generated = GeneratedDataset(cli)
    assert list(generated.sources[0]["vectors"][0]["labels"]) == ["road", "roof"]
    assert (generated.image_count, generated.object_pixel_count) == (2, 16 + 5 * 24)


@pytest.mark.parametrize("template", ["{}/_annotations.coco.json", "annotations/instances_{}2017.json"])
def test_init_with_coco_file_per_split_drafts_one_source_each(cli, template):
    for count, split in enumerate(("train", "valid"), start=1):
        write_pairs(split + "/{}.jpg", None, range(2), 2 * count)
        annotation = {"category_id": 1, "segmentation": [np.ravel(SQUARE).tolist()]}
        document = {
            "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(2)],
            "annotations": [annotation | {"image_id": index} for index in range(count)],
            "categories": [{"id": 1, "name": "roof"}],
        }
        (path := Path("project", template.format(split))).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(document))
    generated = GeneratedDataset(cli)
    assert [source.get("split") for source in generated.sources] == [None, "test"]
    assert [summary["pixels"]["object"] for summary in generated.summaries] == [16, 32]


def test_init_with_map_tiles_drafts_highest_zoom_level(cli):
    for seed, path in enumerate(["18/140000/90000", "18/140001/90000", "17/70000/45000"]):
        write_raster(f"project/tiles/{path}.png", make_pair(seed)[0][:, :20])
    write_vectors("project/land.geojson", [shapely.box(12, 48, 13, 50)], crs="EPSG:4326")
    generated = GeneratedDataset(cli)
    assert (generated.image_count, generated.object_pixel_count) == (2, 800)
