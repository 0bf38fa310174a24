from pathlib import Path

import numpy as np
import pytest
from rasterio import Affine

from rslossbench.data.io.gdal import GdalFile
from rslossbench.data.io.grid import reproject
from rslossbench.data.io.images import ImageReader, Reading
from rslossbench.data.io.mosaic import MAX_GAP_PIXELS, Mosaic, MosaicTile
from rslossbench.data.io.warp import GridPair

from helpers import EAST, NORTH, UTM, make_georeference, write_raster


def write_tile(path, pixels, **profile):
    write_raster(path, pixels, **profile)
    raster = GdalFile(Path(path))
    return MosaicTile(ImageReader(raster, Reading(), GridPair(raster.metadata.grid, raster.metadata.grid)))


def read_mosaic(mosaic):
    """Return the first band, read in short windows, with 0 where there is no data."""
    with mosaic.open() as read_window:
        windows = [read_window(slice(top, top + 3), slice(None)) for top in range(0, mosaic.grid.height, 3)]
    return np.concatenate([values[..., 0] * valid_mask for values, valid_mask in windows])


@pytest.mark.parametrize("seed", range(5))
def test_mosaic_with_overlaps_gaps_and_nodata_takes_first_tile_with_data(seed, monkeypatch):
    monkeypatch.setattr("rslossbench.data.io.mosaic._CACHED_VALUES", 200)
    rng = np.random.default_rng(seed)
    expected, tiles, boxes = np.zeros((40, 40), np.uint8), [], []
    for index in range(8):
        (top, left), pixels = (
            rng.integers(20, size=2),
            rng.integers(4, size=rng.integers(1, 20, size=2), dtype=np.uint8),
        )
        tiles.append(write_tile(f"{index}.tif", pixels, nodata=0, **make_georeference(0.3 * left, 0.3 * top, 0.3)))
        window = expected[top:, left:][: pixels.shape[0], : pixels.shape[1]]
        window[window == 0] = pixels[window == 0]
        boxes.append((top, left, top + pixels.shape[0], left + pixels.shape[1]))
    (top, left, _, _), (_, _, bottom, right) = np.min(boxes, axis=0), np.max(boxes, axis=0)
    mosaic, warped_tiles = Mosaic.from_tiles(tiles)
    assert not warped_tiles
    assert mosaic.grid.transform == pytest.approx((0.3, 0, EAST + 0.3 * left, 0, -0.3, NORTH - 0.3 * top), abs=1e-6)
    assert np.array_equal(read_mosaic(mosaic), expected[top:bottom, left:right])


@pytest.mark.parametrize(("crs", "size"), [(UTM, 1), (UTM, 0.4), (UTM, 2.5), ("EPSG:32634", 1), ("EPSG:4326", 1e-5)])
def test_mosaic_with_tiles_on_other_grid_warps_them_without_gaps(crs, size):
    """Every pixel holds its distance east of the fixed point, so that a misplaced tile has wrong values."""
    [(x, y)] = reproject([(EAST + 20.4, NORTH - 10.3)], UTM, crs)
    tiles = []
    for top, left in np.ndindex(2, 2):
        transform = Affine(size, 0, x + 16 * size * left, 0, -size, y - 16 * size * top)
        centers = np.column_stack(transform @ (np.indices((16, 16))[::-1].reshape(2, -1) + 0.5))
        eastings = reproject(centers, crs, UTM)[:, 0].reshape(16, 16) - EAST
        tiles.append(write_tile(f"{top}{left}.tif", np.float32(eastings), crs=crs, transform=transform))
    main_tile = write_tile("main.tif", np.tile(np.arange(21, dtype=np.float32) + 0.5, (99, 1)), **make_georeference())
    mosaic, warped_tiles = Mosaic.from_tiles([*tiles, main_tile])
    assert (warped_tiles, mosaic.grid.transform) == (tiles, main_tile.grid.transform)
    values = read_mosaic(mosaic)
    centers = mosaic.grid.to_map(np.indices(values.shape)[::-1].reshape(2, -1).T + 0.5, crs)
    offsets = (centers - (x, y)) / (size, -size)
    is_covered = ((offsets > 0.5) & (offsets < 31.5)).all(axis=1).reshape(values.shape)
    assert is_covered.sum() > 100
    assert abs(values - (np.arange(values.shape[1]) + 0.5))[is_covered].max() < 1.3


def test_split_regions_separates_only_tiles_beyond_max_gap():
    lefts = [0, 4 + MAX_GAP_PIXELS, 9 + 2 * MAX_GAP_PIXELS]
    tiles = [write_tile(f"{left}.tif", np.ones((4, 4), np.uint8), **make_georeference(left, left)) for left in lefts]
    regions = Mosaic.from_tiles(tiles)[0].split_regions()
    assert [(origin, region.tiles) for origin, region in regions] == [((0, 0), tiles[:2]), ((lefts[2],) * 2, tiles[2:])]
