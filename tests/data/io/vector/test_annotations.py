import base64
import io
import unicodedata
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rslossbench.data.io.vector.vector_formats import open_vector_file, summarize_vector_file

from helpers import load_single_scene, make_georeference, write_raster
from vector_helpers import get_pixel_counts, make_layered_source, write_json

HEIGHT, WIDTH = 20, 30
PIXEL_COUNT = HEIGHT * WIDTH
LABELME = {"path": "**/*.json", "labels": {"house": "building", "street": "road"}}
COCO = {"path": "coco.json", "labels": {"house": "building", "street": "road"}}
SQUARE = [2, 2, 6, 2, 6, 6, 2, 6]


def write_images(*names, shape=(HEIGHT, WIDTH), **profile):
    for seed, name in enumerate(names):
        write_raster(name, np.random.default_rng(seed).integers(1, 255, shape, np.uint8), **profile)


def make_shape(label="house", points=((2, 2), (6, 6)), shape_type="rectangle", **keys):
    return {"label": label, "points": points, "shape_type": shape_type, **keys}


def write_labelme(path, *shapes, image_path="stale.png", encoding="utf-8"):
    document = {
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": "AAAA",
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }
    write_json(path, document, encoding)


def write_coco(*annotations, file_names=("a.png",), path="coco.json", encoding="utf-8"):
    images = [
        {"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH} for index, name in enumerate(file_names)
    ]
    document = {
        "images": images,
        "annotations": [{"image_id": 0, "category_id": 7, **annotation} for annotation in annotations],
        "categories": [{"id": 7, "name": "house"}, {"id": 8, "name": "street"}],
    }
    write_json(path, document, encoding)


def load_labels(layer):
    return load_single_scene({"images": "a.*[gf]", "vectors": [layer]})[1]


def encode_png(mask):
    buffer = io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH] + 0.5
BOX_MASK = (abs(COLUMNS - 8) < 4) & (abs(ROWS - 4) < 2)
DISK_MASK = np.hypot(COLUMNS - 10, ROWS - 8) < 3


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (make_shape(points=[(4, 2), (12, 2), (12, 6), (4, 6)], shape_type=None), BOX_MASK),
        (make_shape(points=[(12, 6), (4, 2)]), BOX_MASK),
        (make_shape(points=[(4, 2), (12, 2), (12, 6), (4, 6)]), BOX_MASK),
        (make_shape(points=[(10, 8), (10, 11)], shape_type="circle"), DISK_MASK),
        (make_shape(points=[(10, 8)], shape_type="point"), DISK_MASK),
        (make_shape(points=[(-9, 8), (5, 8), (50, 8)], shape_type="linestrip"), abs(ROWS - 8) < 3),
        (make_shape(points=[(7, 5), (12, 10)], shape_type="mask", mask=encode_png(DISK_MASK[5:11, 7:13])), DISK_MASK),
    ],
)
def test_labelme_shape_type_labels_expected_pixels(shape, expected):
    write_images("a.png")
    write_labelme("a.json", shape)
    assert np.array_equal(load_labels({**LABELME, "width_px": 6}), expected)


def test_labelme_georeferenced_image_uses_pixel_coordinates_and_width_m():
    write_images("a.tif", **make_georeference(size=0.5))
    write_labelme("a.json", make_shape(points=[(-9, 8), (50, 8)], shape_type="line"))
    assert np.array_equal(load_labels({"path": "a.json", "label": "building", "width_m": 3}), abs(ROWS - 8) < 3)


def test_labelme_files_pair_by_name_and_then_by_image_path(inspect):
    write_images(*(f"img/{name}.png" for name in "abcd"))
    write_labelme("ann/a.json", make_shape(), image_path="d.png")
    write_labelme("ann/renamed.json", make_shape("street", [(0, 0), (3, 3)]), image_path="C:\\Users\\x\\b.JPG")
    write_labelme("ann/c.json")
    write_json("ann/metadata.json", {"sensor": "x"})
    report = inspect(make_layered_source(LABELME, images="img/*.png"))
    expected = {"background": 3 * PIXEL_COUNT - 25, "building": 16, "road": 9, "ignore": PIXEL_COUNT}
    assert get_pixel_counts(report) == expected
    assert any("1 image" in note and "surveyed" in note for note in report["notes"])
    report = inspect(make_layered_source({**LABELME, "surveyed": "all"}, images="img/*.png"))
    assert get_pixel_counts(report)["background"] == 4 * PIXEL_COUNT - 25


@pytest.mark.parametrize("pattern", ["{city}/{role}/{name}", "{role}/{city}/{name}"])
def test_labelme_repeated_stem_pairs_by_directory(inspect, pattern):
    write_images(
        *(pattern.format(city=city, role="img", name=f"{name}.png") for city in ("north", "south") for name in "ab")
    )
    for city, name, width in [("north", "a", 1), ("north", "b", 2), ("south", "a", 4)]:
        write_labelme(
            pattern.format(city=city, role="ann", name=f"{name}.json"), make_shape(points=[(0, 0), (width, 1)])
        )
    for city, expected_count in [("north", 3), ("south", 4), ("*", 7)]:
        images = pattern.format(city=city, role="img", name="*.png")
        assert get_pixel_counts(inspect(make_layered_source(LABELME, images=images)))["building"] == expected_count


def test_labelme_reserved_labels_are_not_classes(inspect):
    write_images("a.png")
    shapes = [make_shape(), make_shape("__ignore__", [(0, 0), (3, 3)]), make_shape("_background_", [(0, 0), (9, 9)])]
    write_labelme("a.json", *shapes)
    report = inspect(make_layered_source({"path": "a.json", "label": "building"}, images="a.png"))
    assert get_pixel_counts(report) == {"background": PIXEL_COUNT - 24, "building": 15, "ignore": 9}


def test_labelme_resized_image_requires_rescale(inspect):
    write_images("a.png", shape=(2 * HEIGHT, 3 * WIDTH))
    write_labelme("a.json", make_shape())
    assert "rescale = true" in inspect(make_layered_source(LABELME, images="a.png"), status=1)
    assert np.argwhere(load_labels({**LABELME, "rescale": True}))[[0, -1]].tolist() == [[4, 6], [11, 17]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labelme_label_matches_in_any_unicode_form(encoding):
    write_images("a.png")
    write_labelme("a.json", make_shape(unicodedata.normalize("NFD", "Bâtiment")), encoding=encoding)
    assert load_labels({"path": "a.json", "labels": {"bâtiment": "building", "*": "background"}}).sum() == 16


def test_labelme_gbk_requires_encoding_of_every_file(inspect):
    write_images("a.png", "b.png")
    write_labelme("a.json", make_shape("建筑"), encoding="gbk")
    layer = {"path": "*.json", "labels": {"建筑": "building", "*": "background"}}
    assert "encoding = 'gbk'" in inspect(make_layered_source(layer, images="*.png"), status=1)
    source = make_layered_source({**layer, "encoding": "GBK"}, images="*.png")
    assert get_pixel_counts(inspect(source))["building"] == 16
    write_labelme("b.json", make_shape("建筑"))
    assert "stored as UTF-8" in inspect(source, status=1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (make_shape(shape_type="line"), "width_px"),
        (make_shape(shape_type="cuboid"), "shape_type"),
        (make_shape(points=[(1, None)]), "shapes.0.points"),
        (make_shape(shape_type="mask", mask="AAAA"), "Cannot read a.json"),
        (make_shape(points=[(1, 1)], shape_type="circle"), "Cannot read a.json"),
        (make_shape("shed"), "'shed'"),
    ],
)
def test_labelme_invalid_shape_is_rejected(inspect, shape, expected):
    write_images("a.png")
    write_labelme("a.json", shape)
    assert expected in inspect(make_layered_source(LABELME, images="a.png"), status=1)


def test_coco_random_rle_decodes_to_its_mask():
    write_images("a.png")
    rng = np.random.default_rng(0)
    for density in (0.02, 0.5, 0.98, 1):
        for window in (np.s_[:, :], np.s_[3:11, 5:]):
            mask = np.zeros((HEIGHT, WIDTH), bool)
            mask[window] = rng.random(mask[window].shape) < density
            counts = [len(list(run)) for _, run in groupby([False, *mask.ravel("F")])]
            counts[0] -= 1
            write_coco({"segmentation": {"size": mask.shape, "counts": counts}, "iscrowd": 1})
            assert np.array_equal(load_labels(COCO), mask)


def test_coco_compressed_rle_decodes_to_its_mask():
    write_images("a.png")
    # The counts are from pycocotools.
    write_coco({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "b44?2O000001N_:"}}, encoding="utf-8-sig")
    assert np.array_equal(load_labels(COCO), DISK_MASK)


@pytest.mark.parametrize(
    "selection",
    [
        {"labels": {"House": "building", "street": "road"}},
        {"labels": {7: "building", "*": "road"}},
        {"field": "category_id", "labels": {7: "building", 8: "road"}},
    ],
)
def test_coco_categories_match_by_name_or_id(inspect, selection):
    write_images(*(f"data/train/{name}.png" for name in "abc"))
    write_coco(
        {"segmentation": [SQUARE, [10, 0, 12, 0, 12, 1, 10, 1]]},
        {"segmentation": [0, 0, 8, 0, 8, 8, 0, 8], "category_id": 8},
        {"segmentation": [SQUARE], "image_id": 2},
        file_names=["train\\a.png", "train/b.png", "val/c.png"],
    )
    report = inspect(make_layered_source({"path": "coco.json", **selection}, images="data/train/*.png"))
    expected = {"background": 2 * PIXEL_COUNT - 66, "building": 18, "road": 48, "ignore": PIXEL_COUNT}
    assert get_pixel_counts(report) == expected


@pytest.mark.parametrize("segmentation", [[], {}, ""])
def test_coco_box_without_segmentation_is_ignored(inspect, segmentation):
    write_images("a.png")
    write_coco({"segmentation": [SQUARE]}, {"segmentation": segmentation, "bbox": [0, 0, 4, 4]})
    report = inspect(make_layered_source(COCO, images="a.png"))
    assert get_pixel_counts(report) == {"background": PIXEL_COUNT - 28, "building": 16, "ignore": 12}


@pytest.mark.parametrize(
    ("annotation", "file_names", "expected"),
    [
        ({"bbox": [0, 0, 4, 4]}, ["a.png"], "only bounding boxes"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, ["a.png"], "do not add up"),
        ({"segmentation": {"size": [2, 5], "counts": [5, 5]}}, ["a.png"], "has the size"),
        ({"segmentation": [[*SQUARE, 1]]}, ["a.png"], "Cannot read coco.json"),
        ({"segmentation": [SQUARE]}, ["b.png"], "No image has annotations"),
        ({"segmentation": [SQUARE]}, ["x/a.png", "y/a.png"], "cannot be paired"),
    ],
)
def test_coco_invalid_file_is_rejected(inspect, annotation, file_names, expected):
    write_images("a.png")
    write_coco(annotation, file_names=file_names)
    assert expected in inspect(make_layered_source(COCO, images="a.png"), status=1)


@pytest.mark.parametrize("y_sign", [1, -1])
def test_geojson_with_pixel_crs_labels_plain_image(inspect, y_sign):
    write_images("a.png")
    ring = [(x, y_sign * y) for x, y in [(4, 2), (12, 2), (12, 6), (4, 6), (4, 2)]]
    feature = {"type": "Feature", "properties": {"kind": 1}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    write_json("a.geojson", {"type": "FeatureCollection", "features": [feature]})
    layer = {"path": "a.geojson", "field": "kind", "labels": {1: "building"}}
    assert "crs = 'pixel'" in inspect(make_layered_source(layer, images="a.png"), status=1)
    assert np.array_equal(load_labels({**layer, "crs": "pixel"}), BOX_MASK)


def test_summarize_vector_file_recognizes_json_by_content():
    write_labelme("labelme.json", make_shape(), make_shape("street", shape_type="line"))
    write_coco({"segmentation": [SQUARE]})
    write_json("item.json", {"type": "Feature", "stac_version": "1.0.0", "geometry": None})
    write_json("settings.json", {"shapes": [[3, 4]], "images": 5})
    assert {path.stem for path in Path().glob("*.json") if open_vector_file(path) is not None} == {"labelme", "coco"}
    [summary] = summarize_vector_file(Path("labelme.json"))
    assert (summary.format, summary.geometry_types) == ("labelme", {"Polygon", "LineString"})
    assert summary.value_counts["label"] == {"house": 1, "street": 1}
