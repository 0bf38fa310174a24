"""The imagery is synthetic, except in the test that uses `real_data`."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat

from rslossbench import UserError
from rslossbench.data.normalization import ValueRange
from rslossbench.data.value_checks import find_value_mismatch
from rslossbench.data.value_sampling import PixelValueSample

from helpers import load_dataset, read_raster, write_raster, write_separable_source

SPECTRA = {
    "water": [250, 300, 180, 60],
    "forest": [300, 500, 300, 3200],
    "urban": [1200, 1300, 1400, 2000],
    "soil": [900, 1300, 1800, 2600],
    "desert": [1800, 2600, 3600, 4300],
    "cloud": [7000, 7000, 7200, 7800],
    "snow": [9500, 9400, 9300, 8000],
}
LAND = ("forest", "urban", "soil")


def make_optical(covers=LAND, seed=1):
    """Return reflectance times 10,000."""
    rng = np.random.default_rng(seed)
    spectra = np.array([SPECTRA[name] for name in covers])
    return (spectra[rng.integers(len(covers), size=(48, 48))] * rng.normal(1, 0.1, (48, 48, 4))).astype(np.uint16)


def make_power(levels=(0.01, 0.25, 0.25, 0.25), seed=1):
    rng = np.random.default_rng(seed)
    return (np.resize(levels, 48)[:, None, None] * [1, 0.2] * rng.gamma(5, 0.2, (48, 48, 2))).astype(np.float32)


def make_heights(levels=(0, 0, 6, 15), seed=1):
    rng = np.random.default_rng(seed)
    return abs(np.resize(levels, 48)[:, None, None] + rng.normal(0, 0.1, (48, 48, 1))).astype(np.float32)


def make_stack(seed=1):
    return np.dstack([make_optical(seed=seed), make_heights(seed=seed)])


def to_decibels(power):
    return 10 * np.log10(power)


def make_sample(image):
    band_count = image.shape[2]
    values, adjacent_values = (
        part.reshape(-1, band_count).astype(np.float32) for part in (image[:, :-1], image[:, 1:])
    )
    return PixelValueSample("image", image.dtype.name, values, adjacent_values if band_count <= 2 else None)


@pytest.fixture(params=["quantiles", "moments"])
def find_mismatch(request):
    """Return a function that compares images with the statistics of a new run, or of a run without quantiles."""

    def invoke(training_image, images):
        value_range = ValueRange.from_samples([make_sample(training_image)])
        if request.param == "moments":
            value_range = replace(value_range, quantiles=(), speckle=())
        return [find_value_mismatch(make_sample(image).profile, value_range.profile) for image in images]

    return invoke


@pytest.mark.parametrize(
    ("make_image", "convert", "cause"),
    [
        (make_power, to_decibels, "decibels"),
        (make_power, np.sqrt, "amplitude"),
        (lambda seed: make_power(seed=seed) * 3000, lambda power: to_decibels(power / 3000), "decibels"),
        (make_power, lambda power: np.dstack([power[..., 0], to_decibels(power[..., 1])]), "decibels"),
        (make_optical, lambda image: image / 10_000, "units"),
        (make_optical, lambda image: (image // 16).astype(np.uint8), "bit depths"),
        (make_optical, lambda image: image * 16, "bit depths"),
        (make_optical, lambda image: image // 16, "bit depths"),
        (lambda seed: make_optical(seed=seed) / 10_000, lambda image: image * 10, "units"),
        (make_optical, lambda image: image + 1000, "offset of 1000"),
        (lambda seed: make_optical(seed=seed) / 10_000, lambda image: image + 0.1, "offset of 1000"),
        (make_optical, lambda image: image * [1, 1, 1, 1e-4], "units"),
        (make_optical, lambda image: image * [1, 1, 255, 1], "units"),
        (make_heights, lambda heights: heights + 180, "elevation"),
        (make_stack, lambda image: np.add(image, [0, 0, 0, 0, 180]), "elevation"),
        (lambda seed: make_heights(seed=seed) + 200, lambda elevation: elevation + 700, "similar values"),
    ],
)
def test_find_value_mismatch_in_other_units_names_cause_in_both_directions(find_mismatch, make_image, convert, cause):
    [forward] = find_mismatch(make_image(seed=0), [convert(make_image(seed=1))])
    [backward] = find_mismatch(convert(make_image(seed=0)), [make_image(seed=1)])
    assert cause in forward.rule.cause
    assert cause in backward.rule.cause


@pytest.mark.parametrize(
    "convert", [np.asarray, np.float32, lambda image: image / 10_000, lambda image: image[..., :3]]
)
@pytest.mark.parametrize("training_covers", [LAND, ("forest",)])
def test_find_value_mismatch_with_other_land_cover_or_season_finds_none(find_mismatch, convert, training_covers):
    images = [make_optical([name]) for name in SPECTRA]
    images += [make_optical([*LAND, *["cloud"] * count]) for count in (1, 9)]
    images += [(make_optical() * gain).astype(np.uint16) for gain in (0, 0.5, 1.6)]
    images.append(make_optical() * (np.arange(48) < 2)[:, None, None])  # undeclared nodata
    assert not any(find_mismatch(convert(make_optical(training_covers, seed=0)), map(convert, images)))


@pytest.mark.parametrize(("gain", "offset"), [(1, 5000), (3.64, 7273)], ids=["shifted", "landsat"])
def test_find_value_mismatch_with_large_undeclared_offset_names_cause(find_mismatch, gain, offset):
    [mismatch] = find_mismatch(make_optical(seed=0), [(make_optical() * gain + offset).astype(np.uint16)])
    assert "offset" in mismatch.rule.cause


def test_find_value_mismatch_with_fewer_bits_and_other_land_cover_names_cause(find_mismatch):
    [mismatch] = find_mismatch(make_optical(), [make_optical(["water", "urban", "urban"], 2) // 16])
    assert "bit depths" in mismatch.rule.cause


def test_find_value_mismatch_with_uniform_radar_or_height_tile_finds_none(find_mismatch):
    tiles = [make_power([level]) for level in (0.002, 0.01, 0.25, 0.5, 2)]
    assert not any(find_mismatch(make_power(seed=0), tiles))
    assert not any(find_mismatch(to_decibels(make_power(seed=0)), map(to_decibels, tiles)))
    assert not any(find_mismatch(make_heights(seed=0), [make_heights([level]) for level in (0, 2, 25)]))


def test_find_value_mismatch_with_real_windows_finds_none(find_mismatch, real_data):
    def split_windows(image, size):
        rows, columns = (range(0, length - size, 3 * size) for length in image.shape[:2])
        return [image[top : top + size, left : left + size] for top in rows for left in columns]

    def read_reflectance(path):
        return np.asarray(Image.open(path)) / np.float32(255)

    cube = np.load(real_data("indian-pines") / "Indian_pines_corrected.npy")
    assert not any(find_mismatch(cube[:30], split_windows(cube, 12)))
    heights = loadmat(real_data("trento") / "Italy_lidar.mat")["data"][..., :1]
    assert not any(find_mismatch(heights, split_windows(heights, 16)))
    roads = np.vstack([read_reflectance(path) for path in sorted(real_data("epfl-roads").glob("images/*"))[:3]])
    tiles = sorted(real_data("dubai").glob("*/Tile [1-3]/images/*_001.jpg"))
    assert not any(find_mismatch(roads, [chip for path in tiles for chip in split_windows(read_reflectance(path), 64)]))


def to_power(image):
    return (image[..., :2] + np.float32(1)) / 800


def load_all_splits(*sources, **keys):
    data = load_dataset(*sources, **keys)
    return [data.get_labelled_sources(split) for split in ("train", "val", "test")]


@pytest.mark.parametrize("split", ["train", "test"])
def test_dataset_with_sources_in_decibels_and_power_is_rejected_unless_check_is_disabled(split):
    decibels = write_separable_source("a", [0], "train", lambda image: to_decibels(to_power(image)))
    power = write_separable_source("b", [1], split, to_power)
    with pytest.raises(
        UserError, match=r"'b' has values of 0.00149 to 0.261, but .* -29 to -5.8.*check_values = false"
    ):
        load_all_splits(decibels, power)
    assert sum(map(len, load_all_splits(decibels, power, check_values=False))) == 2


def test_dataset_with_one_image_of_source_in_decibels_names_that_image():
    source = write_separable_source("a", range(4), "train", to_power)
    write_raster("a/img/2.tif", to_decibels(read_raster("a/img/2.tif")).transpose(1, 2, 0))
    with pytest.raises(UserError, match=r"2.tif has values of -26.3 to .* but .*0.tif has 0.00239"):
        load_all_splits(source)


@pytest.mark.parametrize("split", ["train", "test"])
def test_dataset_with_sources_on_dissimilar_parts_of_one_image_is_accepted(split):
    rng = np.random.default_rng(0)
    mask = np.repeat([1, 2], 24)[:, None].repeat(48, axis=1).astype(np.uint8)
    write_raster(
        "height.tif",
        (np.where(mask == 1, rng.uniform(0, 9, mask.shape), rng.uniform(300, 309, mask.shape))).astype(np.float32),
    )
    write_raster("mask.png", mask)
    source = {"images": "height.tif", "masks": "mask.png"}
    data = load_dataset(
        source | {"split": "train", "labels": {1: "road", 2: "ignore"}},
        source | {"split": split, "labels": {1: "ignore", 2: "building"}},
    )
    assert data.get_labelled_sources(split)[-1].labelled_pixel_count == 24 * 48
