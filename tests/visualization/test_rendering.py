import numpy as np
import pytest

from rslossbench.data.scenes import Imagery
from rslossbench.visualization.rendering import render_rgb

WINDOW = np.s_[:, :]


def make_bands(band_count, dtype=np.uint16):
    return np.random.default_rng(0).integers(1, 250, (20, 20, band_count)).astype(dtype)


def find_source_bands(composite, bands):
    """Return the index of the band that correlates best with each channel."""
    correlations = np.corrcoef(composite.reshape(-1, 3).T, bands.reshape(-1, bands.shape[2]).T)[:3, 3:]
    assert correlations.max(axis=1).min() > 0.95
    return correlations.argmax(axis=1).tolist()


@pytest.mark.parametrize("band_count", [1, 2, 3, 4, 5, 13, 200])
def test_render_rgb_with_unequal_band_ranges_stretches_each_channel(band_count):
    bands = make_bands(band_count) + np.linspace(9000, 0, band_count).astype(np.uint16)
    composite = render_rgb(Imagery({"image": bands}), WINDOW)
    assert composite.shape == (20, 20, 3)
    assert composite.mean(axis=(0, 1)) == pytest.approx([127] * 3, abs=15)
    assert np.ptp(composite, axis=(0, 1)).tolist() == [255] * 3


@pytest.mark.parametrize("band_count", [3, 4, 6])
def test_render_rgb_with_8_bit_photo_keeps_hue(band_count):
    bands = make_bands(band_count, np.uint8) // 5
    bands[..., 1] += 150
    red, green, blue = render_rgb(Imagery({"rgb": bands}), WINDOW).mean(axis=(0, 1))
    assert green > 5 * max(red, blue)


@pytest.mark.parametrize(
    ("modality", "band_count", "band_names", "expected"),
    [
        ("image", 13, (), [3, 2, 1]),
        ("image", 4, ("blue", "green", "red", "nir"), [2, 1, 0]),
        ("image", 8, ("b2", "b3", "b4", "b8") * 2, [2, 1, 0]),
        ("lidar", 2, (), [0, 0, 0]),
    ],
)
def test_render_rgb_selects_bands_by_name_or_count(modality, band_count, band_names, expected):
    bands = make_bands(band_count)
    assert find_source_bands(render_rgb(Imagery({modality: bands}, band_names=band_names), WINDOW), bands) == expected


def test_render_rgb_with_stacked_dates_shows_first_date():
    bands = make_bands(30)
    assert find_source_bands(render_rgb(Imagery({"image": bands}, date_count=3), WINDOW), bands) == [2, 1, 0]


def test_render_rgb_with_radar_shows_decibels_and_ratio_in_either_unit():
    decibels = make_bands(2, np.float32) / 10 - 25
    expected_bands = np.dstack([decibels, decibels[..., 0] - decibels[..., 1]])
    for imagery in (Imagery({"sar": decibels}), Imagery({"image": 10 ** (decibels / 10)}, band_names=("vv", "vh"))):
        assert find_source_bands(render_rgb(imagery, WINDOW), expected_bands) == [0, 1, 2]


def test_render_rgb_with_nodata_excludes_it_from_stretch():
    bands = make_bands(5, np.float32)
    expected = render_rgb(Imagery({"image": bands[5:]}), WINDOW)
    bands[:5] = 9999
    composite = render_rgb(Imagery({"image": bands}, [bands[..., 0] != 9999]), WINDOW)
    assert np.array_equal(composite[5:], expected)
    assert not composite[:5].any()
    assert not render_rgb(Imagery({"image": bands * np.nan}), WINDOW).any()


def test_render_rgb_with_sparse_objects_shows_them():
    heights = np.zeros((20, 20, 1), np.float32)
    heights[3, 3] = 0.2
    assert render_rgb(Imagery({"dsm": heights}), WINDOW)[3, 3].tolist() == [255] * 3
