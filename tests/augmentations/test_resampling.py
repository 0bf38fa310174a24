import numpy as np
import pytest
import torch

from rslossbench.augmentations.geometric import Rotation, Scale
from rslossbench.augmentations.resampling import resample_windows

from augmentation_helpers import create_loader
from helpers import make_block_mask, make_training_data

SIZE = 96


def make_coordinate_data():
    """Return a scene whose bands are the column and the row, and its mask."""
    mask = make_block_mask(np.random.default_rng(0), (SIZE, SIZE))
    return make_training_data(np.dstack(np.meshgrid(*[np.arange(SIZE, dtype=np.float32)] * 2)), mask), mask


@pytest.mark.parametrize(("crop", "margin"), [(16, 0), (21, 4), (11, 5)])
@pytest.mark.parametrize("options", [{}, {"scale.minimum": 0.25, "scale.maximum": 0.25}])
def test_resampled_crop_is_a_similarity_transform_with_the_nearest_labels(crop, margin, options):
    data, mask = make_coordinate_data()
    images, target = create_loader(data, "scale+rotation", options, crop=crop, margin=margin, batch_size=32)[0]
    original_images, _ = create_loader(data, "none", crop=crop, margin=margin, batch_size=32)[0]
    offsets = torch.cartesian_prod(*[torch.arange(crop) - (crop - 1) / 2] * 2).view(crop, crop, 2)
    checked_count = 0
    for image, labels, original in zip(images, target.labels, original_images, strict=True):
        center = original.mean(dim=(0, 1))
        if not ((center > 12) & (center < SIZE - 12)).all():
            continue
        middle = crop // 2
        row_step, column_step = (
            image[middle + 1, middle] - image[middle, middle],
            image[middle, middle + 1] - image[middle, middle],
        )
        assert row_step @ column_step == pytest.approx(0, abs=1e-3)
        assert row_step.norm() == pytest.approx(column_step.norm().item(), abs=1e-3)
        expected = center + offsets @ torch.stack([row_step, column_step])
        is_inside = ((expected > 4) & (expected < SIZE - 5)).all(dim=2)
        torch.testing.assert_close(image[is_inside], expected[is_inside], atol=2e-3, rtol=0)
        positions = expected[margin : crop - margin, margin : crop - margin]
        is_tie = (positions % 1 - 0.5).abs().amin(dim=2) < 0.01
        columns, rows = (positions.round().long() + SIZE).unbind(dim=2)
        expected_labels = torch.from_numpy(np.pad(mask.astype(np.int64), SIZE, constant_values=-100))[rows, columns]
        assert torch.equal(labels[~is_tie], expected_labels[~is_tie])
        checked_count += 1
    assert checked_count > 8


def test_scale_factors_are_log_uniform():
    torch.manual_seed(0)
    factors = 1 / Scale().sample_matrices(10_000)[:, 0, 0]
    expected = np.geomspace(0.65, 1.55, 5)
    assert factors.quantile(torch.linspace(0, 1, 5)).numpy() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("degrees", [10, 180])
def test_rotation_angles_are_uniform_and_within_max_extent(degrees):
    torch.manual_seed(0)
    matrices = (rotation := Rotation(degrees)).sample_matrices(10_000)
    angles = torch.atan2(matrices[:, 1, 0], matrices[:, 0, 0]).rad2deg() / degrees
    assert angles.quantile(torch.linspace(0, 1, 5)).tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.03)
    assert matrices.abs().sum(dim=2).max() == pytest.approx(rotation.max_extent, abs=1e-3)


@pytest.mark.parametrize("factor", [0.65, 0.45, 0.3])
def test_resample_windows_suppresses_frequencies_above_the_new_nyquist_limit(factor):
    stripes = (torch.arange(80.0) % 2 * 2 - 1)[None, None, :, None].expand(1, 80, 80, 1)
    images, _ = resample_windows(stripes, torch.ones(1, 80, 80), torch.eye(2)[None] / factor, context=30)
    assert images.std() < 0.2  # bilinear interpolation alone leaves 0.58


def test_resample_windows_with_identity_matrix_returns_the_center():
    windows = torch.rand(1, 12, 12, 2, generator=torch.Generator().manual_seed(0))
    images, _ = resample_windows(windows, torch.ones(1, 12, 12), torch.eye(2)[None], context=2)
    torch.testing.assert_close(images, windows[:, 2:-2, 2:-2])


def test_resampled_nodata_coincides_with_unlabelled_pixels():
    image = np.ones((SIZE, SIZE, 2), np.float32)
    image[np.random.default_rng(0).random((SIZE, SIZE)) < 0.2] = np.nan
    data = make_training_data(image, np.ones((SIZE, SIZE), np.uint8))
    images, target = create_loader(data, "flips+scale+rotation", batch_size=64)[0]
    assert images.isnan().float().mean() == pytest.approx(0.2, abs=0.02)
    torch.testing.assert_close(images[target.labelled], torch.ones_like(images[target.labelled]))
