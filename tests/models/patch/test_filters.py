import torch

from rslossbench.models.patch.filters import average_neighbors, compute_edge_weights, compute_textures


def test_compute_textures_is_equivariant_to_rotation():
    band = torch.rand(1, 1, 20, 20, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute_textures(band.rot90(1, (2, 3))), compute_textures(band).rot90(1, (2, 3)))


def test_average_neighbors_with_edge_weights_preserves_step_edge():
    image = (torch.arange(12) > 5).float().expand(1, 1, 12, 12) * 10
    torch.testing.assert_close(average_neighbors(image, compute_edge_weights(image, 2), 2), image[..., 2:-2, 2:-2])
