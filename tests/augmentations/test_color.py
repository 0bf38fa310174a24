import pytest
import torch

from rslossbench import Unsuitable, UserError
from rslossbench.augmentations.color import Color

NEUTRAL_OPTIONS = {"brightness": 0, "contrast": 1, "desaturation": 0, "saturation": 0, "shift": 0}


def apply_color(images, modalities, mean=0.0, std=1.0, **options):
    torch.manual_seed(0)
    ones = torch.ones(images.shape[3])
    return Color(mean * ones, std * ones, modalities, **options)(images, None)[0]


def make_scores(band_count, batch_size=8):
    return torch.randn(batch_size, 3, 4, band_count, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("band_count", [1, 3, 63])
def test_color_does_not_depend_on_band_units(band_count):
    scores, mean, std = make_scores(band_count), torch.linspace(-5, 900, band_count), torch.logspace(0, 3, band_count)
    expected = apply_color(scores, {"image": band_count})
    actual = (apply_color(mean + std * scores, {"image": band_count}, mean, std) - mean) / std
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (expected - scores).abs().mean() > 0.1


@pytest.mark.parametrize(
    ("options", "expected_range"),
    [
        ({"brightness": 0.5}, [[0.5, 2.5], [1.5, 3.5]]),
        ({"shift": 0.25}, [[0.75, 2.75], [1.25, 3.25]]),
        ({"contrast": 2}, [[0.5, 1.5], [2, 6]]),
        ({"desaturation": 1}, [[1.0, 2], [2, 3]]),
        ({"saturation": 0.5}, [[0.5, 3], [1, 3.5]]),
    ],
)
def test_color_option_sets_the_range_of_values(options, expected_range):
    pixels = torch.tensor([1.0, 3.0]).repeat(4000, 1, 1, 1)
    values = apply_color(pixels, {"image": 2}, **NEUTRAL_OPTIONS | options)[:, 0, 0]
    torch.testing.assert_close(torch.stack(values.aminmax(dim=0)), torch.tensor(expected_range), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("modalities", "options"),
    [
        ({"hsi": 3, "lidar": 1}, {}),
        ({"rgb": 3, "nDSM": 1}, {}),
        ({"image": 4}, {"bands": [1, 2, 3]}),
        ({"rgba": 4}, {"std": torch.tensor([1.0, 1, 1, 0])}),
    ],
)
def test_color_neither_changes_nor_reads_height_or_constant_band(modalities, options):
    images = make_scores(4)
    result = apply_color(images, modalities, **options)
    assert torch.equal(result[..., 3], images[..., 3])
    other_images = images * torch.tensor([1, 1, 1, 9])
    assert torch.equal(apply_color(other_images, modalities, **options)[..., :3], result[..., :3])
    assert (result != images)[..., :3].all()


def test_color_keeps_nodata():
    images = make_scores(3)
    images[:, 0, 0] = images[:, 1, 1, 2] = torch.nan
    assert torch.equal(apply_color(images, {"rgb": 3}).isnan(), images.isnan())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"bands": [0]}, Unsuitable, "from 1 to 3, not"), ({"contrast": 0.5}, UserError, "contrast must be 1 or more")],
)
def test_color_rejects_invalid_option(options, error, message):
    with pytest.raises(error, match=message):
        apply_color(make_scores(3), {"rgb": 3}, **options)
