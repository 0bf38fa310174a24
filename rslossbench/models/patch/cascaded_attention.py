"""The `cascaded-attention` model."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.models.patch.bands import BandGroups, select_bands
from rslossbench.models.patch.base import ScanningNetwork, crop_border, validate_patch_size

_PATCH_SIZE = 9
_LR_FACTORS = {"hsi": 0.1, "lidar": 1.0, "fusion": 1.0}
_VALUES_PER_CHUNK = 2**20  # small enough to stay in the CPU cache between operations


class CascadedAttention(ScanningNetwork):
    """The network of Zhang et al. 2022, on 9×9 patches of hyperspectral bands, of heights, or of both.

    The hyperspectral branch has a 1-D CNN on the pixel's spectrum and a 2-D CNN on its patch. The LiDAR branch is a
    cascade block followed by channel and spatial attention; `cascade` and `attention` disable those. Each branch
    first trains alone, the hyperspectral one at a tenth of --lr, and then both together. Every stage takes --steps.
    """

    budget: ClassVar[Mapping[str, Any]] = {"crop": _PATCH_SIZE, "batch_size": 100, "steps": 250, "lr": 3e-2}

    def __init__(
        self,
        bands: int,
        classes: int,
        modalities: Mapping[str, int],
        crop: int,
        width: Annotated[int, Field(ge=4)] = 24,
        cascade: bool = True,
        attention: bool = True,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3,
    ) -> None:
        super().__init__()
        validate_patch_size("cascaded-attention", crop, min_size=_PATCH_SIZE)
        band_groups = BandGroups.from_modalities(modalities)
        branches: dict[str, SpectralBranch | HeightBranch] = {}
        if band_groups.spectral:
            branches["hsi"] = SpectralBranch(band_groups.spectral, crop, width)
        if band_groups.height:
            branches["lidar"] = HeightBranch(band_groups.height, crop, width, cascade, attention, dropout)
        self.branches = nn.ModuleDict(branches)

        stage_channels = {name: branch.out_channels for name, branch in branches.items()}
        if len(branches) > 1:
            stage_channels["fusion"] = sum(stage_channels.values())
        self.stages = {stage: _LR_FACTORS[stage] for stage in stage_channels}
        self.classifiers = nn.ModuleDict()
        for stage, channel_count in stage_channels.items():
            self.classifiers[stage] = nn.Sequential(nn.Dropout(dropout), nn.Conv2d(channel_count, classes, 1))

    def scan(self, windows: Tensor) -> Tensor:
        """Return the logits of the current stage's classifier or, outside training, of the last stage's."""
        stage = self.stage or list(self.stages)[-1]
        features = [branch(windows) for name, branch in self.branches.items() if stage in (name, "fusion")]
        logits: Tensor = self.classifiers[stage](torch.cat(features, dim=1))
        return logits


def _compute_elu(values: Tensor) -> Tensor:
    """Return `F.elu(values)`, with a faster path for float32 inference on a CPU."""
    if values.requires_grad or values.dtype != torch.float32 or not values.is_cpu:
        return F.elu(values)
    # F.elu calls expm1, which takes two thirds of the time of a scan on a CPU.
    return values.clamp(max=0).mul_(math.log2(math.e)).exp2_().sub_(1).clamp_(min=values)


class FastElu(nn.Module):
    """`nn.ELU` with a faster path for float32 inference on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply ELU elementwise."""
        return _compute_elu(values)


def _make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int | tuple[int, int], **conv_options: Any
) -> nn.Sequential:
    """Return convolution, batch norm and ELU. Without spatial padding, overlapping patches have equal activations."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, bias=False, **conv_options)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), FastElu())


class SpectralBranch(nn.Module):
    """A 1-D CNN on the center pixel's spectrum, concatenated with a 2-D CNN on its patch."""

    def __init__(self, band_indices: list[int], crop: int, width: int) -> None:
        super().__init__()
        self.band_indices, self.crop = band_indices, crop
        self.spectrum = nn.Sequential()
        spectrum_length = len(band_indices)
        for in_channels, out_channels in pairwise((1, width // 2, width // 2, width, width, width)):
            if spectrum_length > 1:
                block = _make_conv_block(in_channels, out_channels, (1, 3), stride=(1, 2), padding=(0, 1))
            else:
                # oneDNN computes a wrong bfloat16 gradient for a strided convolution over one value.
                block = _make_conv_block(in_channels, out_channels, 1)
            self.spectrum.append(block)
            spectrum_length = math.ceil(spectrum_length / 2)
        self.patch = nn.Sequential(
            _make_conv_block(len(band_indices), width, 1), *(_make_conv_block(width, width, 3) for _ in range(4))
        )
        self.out_channels = width * spectrum_length + width

    def forward(self, windows: Tensor) -> Tensor:
        """Map [N, bands, h + crop - 1, w + crop - 1] windows to [N, out_channels, h, w]."""
        band_count = len(self.band_indices)
        cube = select_bands(windows, self.band_indices)
        centers = crop_border(cube, self.crop // 2).movedim(1, -1)
        # The spectra become the rows of one image, which convolves faster than a batch of 1-D signals.
        spectra = centers.reshape(1, -1, band_count, 1).movedim(-1, 1)
        chunks = [spectra] if self.training else spectra.split(_VALUES_PER_CHUNK // 8 // band_count, dim=2)
        spectral = torch.cat([self.spectrum(chunk).movedim(1, -1) for chunk in chunks], dim=1)
        spatial = F.avg_pool2d(self.patch(cube), self.crop - _PATCH_SIZE + 1, stride=1)
        return torch.cat([spectral.reshape(*centers.shape[:3], -1).movedim(-1, 1), spatial], dim=1)


class HeightBranch(nn.Module):
    """A cascade block, attention and max pooling on the height bands."""

    def __init__(
        self, band_indices: list[int], crop: int, width: int, cascade: bool, attention: bool, dropout: float
    ) -> None:
        super().__init__()
        self.band_indices = band_indices
        self.patch_size = crop - 4  # after two unpadded 3×3 convolutions
        # Built even if unused: it advances the RNG, on which the seeded weights of later layers depend.
        plain_block = nn.Sequential(_make_conv_block(len(band_indices), width, 3), _make_conv_block(width, width, 3))
        block = Cascade(len(band_indices), width) if cascade else plain_block
        self.block = nn.Sequential(block, nn.Dropout2d(dropout / 3))
        self.attention = Attention(width) if attention else nn.Identity()
        self.out_channels = width * (self.patch_size // 2) ** 2

    def forward(self, windows: Tensor) -> Tensor:
        """Map [N, bands, h + crop - 1, w + crop - 1] windows to [N, out_channels, h, w]."""
        features = self.block(select_bands(windows, self.band_indices)).contiguous()
        # Attention depends on the content of the entire patch, so from here on patches share no computation.
        patches = features.unfold(2, self.patch_size, 1).unfold(3, self.patch_size, 1).permute(4, 5, 1, 0, 2, 3)
        rows_per_chunk = max(1, _VALUES_PER_CHUNK // patches[..., 0, :].numel())
        return torch.cat([self._attend_and_pool(chunk) for chunk in patches.split(rows_per_chunk, dim=4)], dim=2)

    def _attend_and_pool(self, patches: Tensor) -> Tensor:
        """Map [size, size, C, N, h, w] to [N, out_channels, h, w]. With patches last, reductions vectorize well."""
        features = self.attention(patches.flatten(3))
        for dim in (0, 1):
            features = features.unfold(dim, 3, 2).amax(dim=-1)
        features = _compute_elu(features)  # ELU is monotonic, so it commutes with max pooling
        return features.movedim(2, 0).reshape(-1, *patches.shape[3:]).transpose(0, 1)


class Cascade(nn.Module):
    """Two pairs of a 3×3 and a 1×1 convolution, with a skip connection between the layers of equal kernel size."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.wide = nn.ModuleList(_make_conv_block(channels, 2 * width, 3) for channels in (in_channels, width))
        self.narrow = nn.ModuleList(_make_conv_block(2 * width, width, 1) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        """Map [N, in_channels, h, w] to [N, width, h - 4, w - 4]."""
        wide = self.wide[0](images)
        narrow = self.narrow[0](wide)
        features: Tensor = self.narrow[1](self.wide[1](narrow) + crop_border(wide, 1)) + crop_border(narrow, 1)
        return features


class Attention(nn.Module):
    """Equations 1 to 4 of the paper. Unlike in CBAM, the gates are ELUs and the spatial mean and maximum are summed."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = nn.Sequential(nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width))
        self.places = nn.Conv2d(1, 1, 3, padding=1)  # the spatial gate
        # An ELU gate that is initialized near 0 would suppress almost all of its input.
        nn.init.constant_(self.channels.get_parameter("2.bias"), 0.5)
        nn.init.constant_(self.places.get_parameter("bias"), 1.0)

    def forward(self, patches: Tensor) -> Tensor:
        """Apply the channel gate and then the spatial gate to [size, size, C, patch_count] features."""
        size, features = len(patches), patches.flatten(0, 1)
        channel_gate = _compute_elu(self.channels(features.mean(dim=0).T) + self.channels(features.amax(dim=0).T))
        features = features * channel_gate.T.contiguous()
        # The convolution is applied as a matrix, whose columns are its impulse responses.
        impulses = torch.eye(size**2, device=patches.device).view(-1, 1, size, size)
        matrix = F.conv2d(impulses, self.places.weight, padding=1).flatten(1).T
        pooled = features.mean(dim=1) + features.amax(dim=1)
        spatial_gate = _compute_elu(matrix @ pooled + cast(Tensor, self.places.bias))
        return (features * spatial_gate[:, None]).view(patches.shape)
