from pathlib import Path

import numpy as np
import pytest
import shapely

from rslossbench import Dataset, Scene, Source, Vectors
from rslossbench.data.io.grid import reproject
from rslossbench.data.label_masking import hide_labels
from rslossbench.data.layers import stack_layers
from rslossbench.data.loading import LoadedDataset
from rslossbench.errors import UserError

from helpers import (
    CLASSES,
    EAST,
    NORTH,
    load_dataset,
    load_single_scene,
    make_box,
    make_georeference,
    write_raster,
    write_vectors,
)
from vector_helpers import TILE_PIXELS, get_pixel_counts, make_layered_source, write_tiles

BUILDINGS = {"path": "b.geojson", "label": "building"}
ROADS = {"path": "r.geojson", "label": "road"}
LABELS_BY_KIND = {"house": "building", "street": "road", "cloud": "ignore", "lawn": "background"}


def write_features(path, **boxes_by_kind):
    write_vectors(path, [make_box(*box) for box in boxes_by_kind.values()], kind=list(boxes_by_kind))
    return {"path": path, "field": "kind", "labels": {**LABELS_BY_KIND, "*": "background"}}


def test_stack_layers_shuffled_features_and_files_give_same_labels():
    write_tiles(1)
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 13, (30, 2))
    boxes = np.array([make_box(*corner, *corner + rng.integers(3, 5, 2)) for corner in corners])
    kinds = rng.choice([*LABELS_BY_KIND, "paved", "unknown"], len(boxes))
    labels = {**LABELS_BY_KIND, "paved": ["road", "background"], "*": "ignore"}
    source = make_layered_source({"path": "part*.geojson", "field": "kind", "labels": labels})
    results = []
    for _ in range(5):
        for index, indices in enumerate(np.split(rng.permutation(len(boxes)), 2)):
            write_vectors(f"part{index}.geojson", list(boxes[indices]), kind=kinds[indices].tolist())
        results.append(load_dataset(source).get_labelled_sources("train")[0].scenes[0].codes[:, :])
    assert len(np.unique(results[0])) == 5
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("outer_kind", "wildcard_label", "expected"),
    [
        ("lawn", "ignore", {"other": 240, "building": 16}),
        ("unknown", "other", {"other": 240, "building": 16}),
        ("unknown", "ignore", {"other": 156, "building": 16, "ignore": 84}),
        ("unknown", ["road", "other"], {"other": 156, "building": 16, "other+road": 84}),
        ("street", "other", {"other": 156, "building": 16, "road": 84}),
        ("cloud", "other", {"other": 156, "ignore": 100}),
    ],
)
def test_stack_layers_nested_features_follow_precedence(inspect, outer_kind, wildcard_label, expected):
    write_tiles(1)
    layer = write_features("v.geojson", house=(2, 2, 6, 6), **{outer_kind: (0, 0, 10, 10)})
    layer["labels"] |= {"lawn": "other", "*": wildcard_label}
    report = inspect(make_layered_source(layer), classes=["other", "building", "road"], background="other")
    assert get_pixel_counts(report) == expected


def test_stack_layers_later_layer_wins_only_with_named_class(inspect):
    write_tiles(1)
    first_layer = write_features("a.geojson", house=(0, 0, 4, 4), cloud=(0, 8, 2, 10))
    second_layer = write_features("b.geojson", street=(2, 0, 16, 4), lawn=(0, 0, 16, 16))
    expected = {"background": 188, "building": 8, "road": 56, "ignore": 4}
    assert get_pixel_counts(inspect(make_layered_source(first_layer, second_layer))) == expected


@pytest.mark.parametrize(("selection", "expected_count"), [({}, 16), ({"label": "background"}, 8)])
def test_stack_layers_only_constant_background_layer_erases_mask_class(inspect, selection, expected_count):
    write_tiles(1)
    write_raster("m.png", np.eye(16, dtype=np.uint8))
    layer = write_features("v.geojson", unknown=(0, 0, 8, 8))
    layer = {"path": "v.geojson", **selection} if selection else layer
    source = make_layered_source(layer, masks="m.png", labels={0: "background", 1: "building"})
    assert get_pixel_counts(inspect(source))["building"] == expected_count


def test_stack_layers_hidden_class_keeps_its_precedence():
    write_tiles(1)
    layer = write_features("v.geojson", house=(2, 2, 6, 6), street=(0, 0, 10, 10))
    dataset = hide_labels(load_dataset(make_layered_source(layer)).dataset, "shared")
    sources = LoadedDataset(dataset, dataset.modalities).get_labelled_sources("train")
    assert [source.scenes[0].pixel_count_by_code[-1] for source in sources] == [16, 84]


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:3035"])
def test_stack_layers_images_outside_extent_are_unlabelled(inspect, crs):
    write_tiles(10)
    # The second feature ends at the edge of its tile.
    boxes = shapely.transform(
        [make_box(2, 0, 6, 4), make_box(44, 0, 48, 16)], lambda xy: reproject(xy, "EPSG:32633", crs)
    )
    write_vectors("b.geojson", list(boxes), crs)
    report = inspect(make_layered_source(BUILDINGS), classes=CLASSES[:2])
    assert get_pixel_counts(report) == {"background": 3 * TILE_PIXELS - 80, "building": 80, "ignore": 7 * TILE_PIXELS}
    [warning] = report["notes"]
    assert "7 images" in warning
    assert "surveyed" in warning


@pytest.mark.parametrize(
    ("surveyed", "expected"),
    [
        ("all", {"background": 4 * TILE_PIXELS - 16, "building": 16}),
        ([EAST + 4, NORTH - 16, EAST + 40, NORTH], {"background": 36 * 16 - 8, "building": 8, "ignore": 28 * 16}),
        ("area.gpkg", {"background": 36 * 16 - 8, "building": 8, "ignore": 28 * 16}),
        ({"path": "area.gpkg", "layer": "area"}, {"background": 36 * 16 - 8, "building": 8, "ignore": 28 * 16}),
    ],
)
def test_stack_layers_surveyed_key_sets_labelled_pixels(inspect, surveyed, expected):
    write_tiles(4)
    write_vectors("b.geojson", [make_box(2, 0, 6, 4)])
    write_vectors("area.gpkg", [make_box(4, 0, 20, 16), make_box(20, -5, 40, 30)])
    report = inspect(make_layered_source({**BUILDINGS, "surveyed": surveyed}), classes=CLASSES[:2])
    assert get_pixel_counts(report) == expected
    assert not report["notes"]


@pytest.mark.parametrize(
    ("surveyed", "expected"),
    [([0, 0, 1, 1], "intersects no image"), ([1, 2], "west, south"), (True, "west, south"), ("no.shp", "matches no")],
)
def test_stack_layers_invalid_surveyed_area_is_rejected(inspect, surveyed, expected):
    write_tiles(1)
    write_vectors("b.geojson", [make_box(2, 0, 6, 4)])
    assert expected in inspect(make_layered_source({**BUILDINGS, "surveyed": surveyed}), status=1)


def test_stack_layers_images_between_districts_are_unlabelled(inspect):
    write_tiles(8)
    write_vectors("district1.geojson", [make_box(0, 0, 20, 1)])
    write_vectors("district2.geojson", [make_box(100, 0, 120, 1)])
    report = inspect(make_layered_source({"path": "district*.geojson", "label": "building"}))
    assert get_pixel_counts(report) == {"background": 4 * TILE_PIXELS - 40, "building": 40, "ignore": 4 * TILE_PIXELS}


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326"])
@pytest.mark.parametrize(("distance", "feature_count", "unlabelled_count"), [(5000, 4, 2), (500, 4, 0), (5000, 1, 0)])
def test_stack_layers_only_distant_clusters_in_one_file_have_separate_extents(
    inspect, crs, distance, feature_count, unlabelled_count
):
    for index in range(4):
        pixels = np.random.default_rng(index).integers(1, 255, (16, 16), np.uint8)
        write_raster(f"img/t{index}.tif", pixels, **make_georeference(index * distance))
    lefts = [offset + 4 * index for offset in (0, 3 * distance) for index in range(feature_count)]
    boxes = [make_box(left, 2, left + 2, 4) for left in lefts]
    write_vectors("b.geojson", list(shapely.transform(boxes, lambda xy: reproject(xy, "EPSG:32633", crs))), crs)
    counts = get_pixel_counts(inspect(make_layered_source(BUILDINGS), classes=CLASSES[:2]))
    assert counts["building"] == 4 * len(boxes)
    assert counts.get("ignore", 0) == unlabelled_count * TILE_PIXELS


def test_stack_layers_unchanged_files_are_not_parsed_again(monkeypatch):
    def compute_labels_hash():
        scene = Scene("t0", {"image": Path("img/t0.tif")}, shapes=[Vectors(Path("b.geojson"), "building")])
        source = stack_layers(Source("a", "train", [scene], {0: "background"}), "background")
        return source.scenes[0].shapes[0].content_hash

    write_tiles(1)
    write_vectors("b.geojson", [make_box(2, 0, 6, 4)])
    first_hash = compute_labels_hash()
    with monkeypatch.context() as patch:
        patch.delattr("pyogrio.raw.read")
        assert compute_labels_hash() == first_hash
    write_vectors("b.geojson", [make_box(200, 0, 206, 4)])
    with pytest.raises(UserError, match="No feature"):
        compute_labels_hash()


def test_stack_layers_different_extents_give_coarse_background(inspect):
    write_tiles(4)
    write_vectors("b.geojson", [make_box(0, 0, 20, 1)])
    write_vectors("r.geojson", [make_box(20, 2, 40, 3)])
    assert get_pixel_counts(inspect(make_layered_source(BUILDINGS, ROADS))) == {
        "background": TILE_PIXELS - 16,
        "building": 20,
        "road": 20,
        "background+road": TILE_PIXELS - 16,
        "background+building": TILE_PIXELS - 8,
        "ignore": TILE_PIXELS,
    }


def test_stack_layers_same_class_and_ignore_layers_do_not_widen_background(inspect):
    write_tiles(2)
    write_vectors("b.geojson", [make_box(0, 0, 2, 2)])
    write_vectors("r.geojson", [make_box(20, 0, 22, 2)])
    write_vectors("clouds.geojson", [make_box(4, 4, 5, 5)])
    layers = [BUILDINGS, {**ROADS, "label": "building"}, {"path": "clouds.geojson", "label": "ignore"}]
    report = inspect(make_layered_source(*layers), classes=CLASSES[:2])
    assert get_pixel_counts(report) == {"background": 2 * TILE_PIXELS - 9, "building": 8, "ignore": 1}
    assert not report["notes"]


def test_stack_layers_mask_background_outside_extent_is_coarse(inspect):
    write_tiles(2)
    for index in range(2):
        write_raster(f"gt/t{index}.png", np.eye(16, dtype=np.uint8))
    write_vectors("r.geojson", [make_box(4, 0, 8, 2)])
    report = inspect(make_layered_source(ROADS, masks="gt/*.png", labels={0: "background", 1: "building"}))
    assert get_pixel_counts(report) == {"background": 232, "building": 32, "road": 8, "background+road": 240}


def test_stack_layers_mosaic_is_unlabelled_beyond_margin():
    write_raster("a.tif", np.ones((400, 600), np.uint8), **make_georeference())
    write_vectors("b.geojson", [make_box(10, 10, 44, 24)])
    expected = np.zeros((400, 600), bool)
    expected[:280, :300] = True
    assert np.array_equal(load_single_scene({"images": "a.tif", "vectors": [BUILDINGS]})[1] >= 0, expected)


def test_stack_layers_python_source_uses_extent():
    write_tiles(2)
    write_vectors("b.geojson", [make_box(0, 0, 2, 2)])
    shapes = [Vectors(Path("b.geojson"), "building")]
    scenes = [Scene(path.stem, {"pan": path}, shapes=shapes) for path in sorted(Path("img").iterdir())]
    source = stack_layers(Source("town", "train", scenes, {0: "background"}), "background")
    [train] = LoadedDataset(Dataset(CLASSES, [source]), ["pan"]).get_labelled_sources("train")
    assert train.labelled_pixel_count == TILE_PIXELS


def test_automatic_split_unlabelled_images_use_no_quota(inspect):
    write_tiles(25)
    write_vectors("b.geojson", [make_box(0, 0, 75, 2)])
    [source] = inspect({"images": "img/*.tif", "vectors": [BUILDINGS]})["sources"]
    assert {name: len(split["images"]) for name, split in source["splits"].items()} == {"train": 3, "val": 1, "test": 1}


def test_automatic_split_mosaic_blocks_cover_surveyed_corner(inspect):
    write_raster("a.tif", np.random.default_rng(0).integers(1, 255, (400, 400), np.uint8), **make_georeference())
    write_vectors("b.geojson", [make_box(0, 0, 50, 50)])
    layer = {**BUILDINGS, "surveyed": [EAST, NORTH - 60, EAST + 60, NORTH]}
    [source] = inspect({"images": "a.tif", "vectors": [layer]})["sources"]
    assert source["splits"].keys() == {"train", "val", "test"}
