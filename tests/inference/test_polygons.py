import numpy as np
import pytest
import shapely
from pyproj import Geod, Transformer
from rasterio import Affine
from rasterio.features import rasterize
from scipy import ndimage

from rslossbench.data.io.grid import Grid
from rslossbench.inference.polygons import Polygonizer

from helpers import EAST, NORTH, UTM, make_block_mask


def polygonize(classes, transform=(2, 0, EAST, 0, -2, NORTH), crs=UTM, class_indices=(0, 1, 2), min_area_m2=0):
    batches = []
    polygonizer = Polygonizer(Grid(*classes.shape, transform, crs), class_indices, min_area_m2, batches.append, print)
    for rows in np.array_split(classes, min(3, len(classes))):
        polygonizer.append_rows(rows)
    return map(np.concatenate, zip(*batches, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_polygonizer_with_any_strip_height_gives_valid_coverage_of_components(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 36, size=2)
    classes = rng.choice(np.uint8([0, 1, 2, 255]), size=shape, p=rng.dirichlet([6, 3, 1, 1]))
    classes[0, 0] = 0
    monkeypatch.setattr("rslossbench.inference.polygons._PIXELS_PER_STRIP", int(shape[1] * rng.integers(1, 9)))
    transform = Affine(2, 0, EAST, 0, -2, NORTH) @ Affine.rotation(seed % 2 * 17)
    geometries, indices, areas = polygonize(classes, transform[:6])
    assert shapely.is_valid(geometries).all()
    assert (shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON).all()
    assert shapely.coverage_is_valid(geometries)
    assert [(indices == index).sum() for index in range(3)] == [
        ndimage.label(classes == index)[1] for index in range(3)
    ]
    burned = rasterize(
        zip(geometries, indices, strict=True), classes.shape, fill=255, transform=transform, dtype="uint8"
    )
    assert np.array_equal(burned, classes)
    np.testing.assert_allclose(areas, shapely.area(geometries), rtol=1e-7)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", (1e-5, 0, 10, 0, -1e-5, 60)),
        ("EPSG:4326", (0.2, 0, 175, 0, -0.5, 80)),
        ("EPSG:3857", (2, 0, 1e6, 0, -2, 8.4e6)),
        ("EPSG:3857", (2, 0, 0, 0, -2, 40)),
        ("EPSG:2263", (3, 0, 987_000, 0, -3, 200_000)),
    ],
)
def test_polygonizer_in_any_crs_gives_geodesic_areas(crs, transform, monkeypatch):
    monkeypatch.setattr("rslossbench.inference.polygons._PIXELS_PER_STRIP", 300)
    geometries, _, areas = polygonize(make_block_mask(np.random.default_rng(0), (40, 50)), transform, crs)
    to_degrees = Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform
    outlines = shapely.transform(shapely.segmentize(geometries, transform[0]), to_degrees, interleaved=False)
    expected = [Geod(ellps="WGS84").geometry_area_perimeter(shape)[0] for shape in shapely.orient_polygons(outlines)]
    np.testing.assert_allclose(areas, expected, rtol=2e-4)


def test_polygonizer_with_min_area_compares_joined_polygons(monkeypatch):
    monkeypatch.setattr("rslossbench.inference.polygons._PIXELS_PER_STRIP", 1)
    classes = np.uint8([[1, 0, 2], [1, 0, 2], [1, 0, 0], [0, 0, 0]])
    _, indices, areas = polygonize(classes, class_indices=[1, 2], min_area_m2=12)
    assert (indices.tolist(), areas.tolist()) == ([1], [12])


@pytest.mark.parametrize("seed", range(4))
def test_polygonizer_above_vertex_limit_writes_all_parts_of_polygon(seed, monkeypatch, capsys):
    monkeypatch.setattr("rslossbench.inference.polygons._PIXELS_PER_STRIP", 60)
    monkeypatch.setattr("rslossbench.inference.polygons.MAX_OPEN_VERTICES", 100)
    labels, _ = ndimage.label(np.random.default_rng(seed).random((40, 30)) < 0.7)
    classes = np.uint8(labels == np.bincount(labels.ravel())[1:].argmax() + 1)
    geometries, _, areas = polygonize(classes, class_indices=[1], min_area_m2=400)
    assert shapely.is_valid(geometries).all()
    assert shapely.coverage_is_valid(geometries)
    assert areas.sum() == shapely.union_all(geometries).area == 4 * classes.sum()
    assert shapely.get_num_coordinates(geometries).max() < 200
    assert capsys.readouterr().out.count("exceed 100 vertices") == 1
