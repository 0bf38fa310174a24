import pytest
import torch

from rslossbench.errors import Unsuitable
from rslossbench.models.patch.texture_net import TextureNet, mix_half_planes, rotate_and_rescale


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_mix_half_planes_keeps_center_and_mixes_expected_fraction(probability):
    torch.manual_seed(0)
    patches = torch.arange(400.0).view(-1, 1, 1, 1).expand(-1, 2, 15, 15)
    mixed = mix_half_planes(patches, probability)
    is_replaced = mixed != patches
    assert not is_replaced[..., 7, 7].any()
    assert torch.equal(mixed[is_replaced], patches.roll(1, dims=0)[is_replaced])
    assert is_replaced.flatten(1).float().mean(dim=1).max() < 0.5
    assert is_replaced.flatten(1).any(dim=1).float().mean() == pytest.approx(probability, abs=0.06)


def test_rotate_and_rescale_keeps_center_and_pixel_values():
    torch.manual_seed(0)
    patches = torch.arange(225.0).view(1, 1, 15, 15).expand(200, 1, -1, -1)
    rotated = rotate_and_rescale(patches)
    assert (rotated[..., 7, 7] == patches[..., 7, 7]).all()
    assert torch.equal(rotated, rotated.round())
    rows, columns = rotated[:, 0, 7, 12] // 15 - 7, rotated[:, 0, 7, 12] % 15 - 7
    assert torch.hypot(rows, columns).mean() == pytest.approx(5, abs=0.2)
    assert len(set(zip((rows > 0).tolist(), (columns > 0).tolist(), strict=True))) == 4


@pytest.mark.parametrize("crop", [1, 9, 16])
def test_texture_net_small_or_even_crop_is_rejected(crop):
    with pytest.raises(Unsuitable, match=f"odd and at least 11, not {crop}"):
        TextureNet(1, 3, {"lidar": 1}, crop)
