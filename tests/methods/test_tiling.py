import numpy as np
import pytest
import torch
from torch import nn

from rslossbench import Imagery
from rslossbench.methods.tiling import Tiling


@torch.no_grad()
def predict_blended(image, network, tiling):
    def classify(pixels):
        return network(pixels.permute(0, 3, 1, 2)).softmax(dim=1)

    _, tops, blocks = zip(*tiling.blend_tiles([(Imagery({"rgb": image}), lambda *_: True)], classify), strict=True)
    assert list(tops) == [0, *np.cumsum([block.shape[1] for block in blocks])[:-1]]
    scores = torch.cat(blocks, dim=1)
    return scores / scores.sum(dim=0)


@pytest.mark.parametrize("seed", range(25))
def test_blend_tiles_equals_single_forward_pass(seed):
    rng = np.random.default_rng(seed)
    margin, tile_size = int(rng.integers(3)), int(rng.choice([1, 2, 5, 16, 64]))
    image = rng.normal(size=(*rng.integers(1, 30 if tile_size < 5 else 110, size=2), 2)).astype(np.float32)
    network = nn.Conv2d(2, 4, 2 * margin + 1)
    padded = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], mode="symmetric")
    expected = network(torch.from_numpy(padded).permute(2, 0, 1)).softmax(dim=0)
    tiling = Tiling(
        (tile_size, tile_size + seed % 3), margin, tile_size // 4, int(rng.integers(1, 20)), 4, torch.device("cpu")
    )
    torch.testing.assert_close(predict_blended(image, network, tiling), expected)


def test_blend_tiles_with_inconsistent_tiles_leaves_no_seam():
    def classify_by_tile_mean(pixels):
        tile_mean = pixels.mean(dim=(2, 3), keepdim=True).expand_as(pixels)
        return torch.cat([tile_mean, 1 - tile_mean], dim=1).log()

    ramp = np.broadcast_to(np.linspace(0, 1, 256, dtype=np.float32)[None, :, None], (70, 256, 1))
    row = predict_blended(ramp, classify_by_tile_mean, Tiling((64, 64), 0, 16, 4, 2, torch.device("cpu")))[0, 35]
    tile_mean_difference = 48 / 255
    assert row.diff().abs().max() < tile_mean_difference / 10


@pytest.mark.parametrize("seed", range(8))
def test_blend_tiles_shares_batches_without_mixing_scenes(seed):
    rng = np.random.default_rng(seed)
    images = rng.random((5, *rng.integers(1, 20, size=2), 1), dtype=np.float32)
    filters = [lambda *_, value=value: value for value in (True, False, True, True, bool(seed % 2))]
    batch_sizes = []

    def classify_by_value(pixels):
        batch_sizes.append(len(pixels))
        return torch.stack([pixels[..., 0], 1 - pixels[..., 0]], dim=1)

    scenes = [(Imagery({"v": image}), region_filter) for image, region_filter in zip(images, filters, strict=True)]
    blocks = list(Tiling((8, 8), 0, 2, 4, 2, torch.device("cpu")).blend_tiles(scenes, classify_by_value))
    assert set(batch_sizes[:-1]) <= {4}
    for (imagery, needs_prediction), image in zip(scenes, images, strict=True):
        scores = torch.cat([block for block_imagery, _, block in blocks if block_imagery is imagery], dim=1)
        np.testing.assert_allclose(scores[0], image[..., 0] * scores.sum(dim=0).numpy(), atol=1e-6)
        assert scores.any() == needs_prediction()


@pytest.mark.parametrize("seed", range(16))
def test_blend_tiles_with_tta_commutes_with_flips_and_rotations(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    margin, tile_size = seed % 3, int(rng.choice([3, 8, 15]))
    image = rng.normal(size=(*rng.integers(1, 4 * tile_size, size=2), 2)).astype(np.float32)
    # The normalization makes each pixel's scores depend on the position of its tile.
    network = nn.Sequential(nn.Conv2d(2, 4, 2 * margin + 1), nn.InstanceNorm2d(4), nn.Conv2d(4, 4, 3, padding=1))
    tiling = Tiling((tile_size, tile_size), margin, tile_size // 4, 16, 4, torch.device("cpu"), tta=True)
    expected = predict_blended(image, network, tiling)
    assert expected.shape[1:] == image.shape[:2]
    torch.testing.assert_close(predict_blended(np.rot90(image), network, tiling), expected.rot90(dims=(1, 2)))
    torch.testing.assert_close(predict_blended(image[::-1], network, tiling), expected.flip(1))


@pytest.mark.parametrize("shape", [(3, 4), (21, 30)])
def test_blend_tiles_with_tta_equals_mean_of_eight_forward_passes(shape):
    image = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    network = nn.Conv2d(2, 4, 3)
    padded = torch.from_numpy(np.pad(image, [(1, 1), (1, 1), (0, 0)], mode="symmetric")).permute(2, 0, 1)
    expected = sum(
        network(padded.flip(axes).rot90(turns, (1, 2))).softmax(dim=0).rot90(-turns, (1, 2)).flip(axes) / 8
        for axes in ([], [1])
        for turns in range(4)
    )
    tiling = Tiling((8, 10), 1, 2, 4, 4, torch.device("cpu"), tta=True)
    torch.testing.assert_close(predict_blended(image, network, tiling), expected)
