"""The `cocnn` model."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from rslossbench.data.scenes import TrainingPixels
from rslossbench.models.patch.bands import BandGroups, Projection, select_bands
from rslossbench.models.patch.base import PatchNetwork, validate_patch_size

_WIDTHS = (32, 64, 128)
_AUXILIARY_LOSS_WEIGHT = 0.01
_MIN_COMPONENT_STD = 1e-3


class CoupledCnn(PatchNetwork):
    """The coupled CNNs of Hang et al. 2020, on 11×11 patches of principal components, of heights, or of both.

    Each branch has three stages of convolution, batch norm and pooling, and the last two convolutions are shared.
    The branches' features are summed. Each branch also has an auxiliary head, whose loss has weight 0.01.
    """

    budget: ClassVar[Mapping[str, Any]] = {"crop": 11, "batch_size": 64, "steps": 600, "lr": 3e-3}

    def __init__(
        self,
        bands: int,
        classes: int,
        modalities: Mapping[str, int],
        crop: int,
        components: Annotated[int, Field(ge=1)] = 20,
    ) -> None:
        super().__init__()
        validate_patch_size("cocnn", crop, min_size=9)
        self.band_groups = BandGroups.from_modalities(modalities)
        self.projection = Projection(len(self.band_groups.spectral), components)
        in_channels = [count for count in (self.projection.component_count, len(self.band_groups.height)) if count]
        shared_convs = [_make_conv(*channels) for channels in pairwise(_WIDTHS)]
        self.branches = nn.ModuleList(
            _make_branch([_make_conv(count, _WIDTHS[0]), *shared_convs]) for count in in_channels
        )
        auxiliary_head_count = len(self.branches) if len(self.branches) > 1 else 0
        self.side_heads = nn.ModuleList(nn.Linear(_WIDTHS[-1], classes) for _ in range(auxiliary_head_count))
        self.head = nn.Linear(_WIDTHS[-1], classes)

    def calibrate(self, pixels: TrainingPixels) -> None:
        """Fit a whitening PCA to the spectral bands."""
        if self.band_groups.spectral:
            stds = self.projection.fit(torch.from_numpy(pixels.values[:, self.band_groups.spectral]))
            self.projection.axes /= stds.clamp(min=_MIN_COMPONENT_STD)[:, None]

    def forward(self, patches: Tensor) -> Tensor:
        """Map [N, bands, crop, crop] patches to the [N, classes] logits of the main head."""
        logits: Tensor = self.head(sum(self._extract_features(patches)))
        return logits

    def heads(self, patches: Tensor) -> list[tuple[float, Tensor]]:
        """Return the weighted logits of the main head, followed by those of the auxiliary heads."""
        branch_features = self._extract_features(patches)
        auxiliary_outputs = [
            (_AUXILIARY_LOSS_WEIGHT, head(features))
            for head, features in zip(self.side_heads, branch_features, strict=False)
        ]
        return [(1.0, self.head(sum(branch_features))), *auxiliary_outputs]

    def _extract_features(self, patches: Tensor) -> list[Tensor]:
        """Return the [N, 128] features of each branch."""
        inputs = []
        if self.band_groups.spectral:
            inputs.append(self.projection(select_bands(patches, self.band_groups.spectral)))
        if self.band_groups.height:
            inputs.append(select_bands(patches, self.band_groups.height))
        return [branch(images).amax(dim=(2, 3)) for branch, images in zip(self.branches, inputs, strict=True)]


def _make_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)


def _make_branch(convolutions: list[nn.Conv2d]) -> nn.Sequential:
    branch = nn.Sequential()
    for convolution in convolutions:
        # Pooling before the ReLU gives the same values with a quarter of the ReLU operations.
        branch.extend([convolution, nn.BatchNorm2d(convolution.out_channels), nn.MaxPool2d(2), nn.ReLU()])
    return branch
