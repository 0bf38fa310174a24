"""Region mixing, and the target that keeps every loss exact under it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rslossbench.augmentations.base import sample_uniform, upload_parameters, validate_range
from rslossbench.errors import Unsuitable
from rslossbench.labels.label_sets import LabelSets


class CutMix:
    """Swaps a rectangle between random pairs of crops, which may be from different sources (Yun et al. 2019).

    Every pixel is still scored with the label set and the annotated classes of its own source.

    Args:
        probability: The probability that a pair is mixed.
        area: The largest fraction of a crop that the rectangle covers. The fraction is sampled uniformly.
    """

    def __init__(self, probability: float = 0.5, area: float = 0.5) -> None:
        self._probability = validate_range("cutmix.probability", probability, 0, 1)
        self._area = validate_range("cutmix.area", area, 0, 1)

    def sample_origins(self, images: Tensor, target: LabelSets) -> Tensor:
        """Return [N, H, W] sample indices. In a batch of odd size, one crop is its own partner."""
        batch_size, size = images.shape[:2]
        indices, order = torch.arange(batch_size), torch.randperm(batch_size)
        partners = order.flip(0)[order.argsort()]
        areas = sample_uniform(0, self._area, batch_size, 1) * (torch.rand(batch_size, 1) < self._probability)
        side_ratios = 2 ** sample_uniform(-0.5, 0.5, batch_size, 1)
        sides = (areas.sqrt() * torch.cat([side_ratios, 1 / side_ratios], dim=1)).clamp(max=1)
        starts = torch.rand(batch_size, 2) * (1 - sides)
        distances = (torch.arange(size) + 0.5) / size - starts[..., None]
        is_inside = ((distances >= 0) & (distances < sides[..., None]))[torch.minimum(indices, partners)]
        rows, columns = upload_parameters(is_inside, images.device).unbind(dim=1)
        partners, indices = upload_parameters(torch.stack([partners, indices]), images.device)[..., None, None]
        return torch.where(rows[:, :, None] & columns[:, None], partners, indices)


@dataclass(frozen=True, eq=False)
class MixedLabelSets(LabelSets):
    """The label sets of unmixed samples, with the permutation of their pixels that the network receives.

    A mixed sample has no single source, which `annotated` and per-sample losses assume. So only the network's input is
    mixed, and each logit returns to the sample of its pixel before the loss is computed.

    Attributes:
        origins: int64 tensor of shape `[N, crop, crop]`: the sample from which each pixel of the input is taken.
    """

    origins: Tensor

    def get_label_sets(self) -> LabelSets:
        """Return the label sets alone."""
        return LabelSets(self.codes, self.members, self.plain, self.annotated, self.background)

    def mix_images(self, images: Tensor) -> Tensor:
        """Return the network's input for [N, crop, crop, bands] `images`."""
        if images.shape[:3] != self.origins.shape:
            raise Unsuitable("Region mixing needs a loss whose prepare() keeps the batch size and the crop size.")
        return images.gather(0, self.origins[..., None].expand_as(images))

    def unmix_logits(self, logits: Tensor) -> Tensor:
        """Return [N, C, h, w] `logits` of the mixed images in the order of the labels."""
        margin = (self.origins.shape[1] - logits.shape[2]) // 2
        output = slice(margin, margin + logits.shape[2])
        return torch.empty_like(logits).scatter(0, self.origins[:, None, output, output].expand_as(logits), logits)
