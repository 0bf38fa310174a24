"""Base classes of the networks that classify the center pixel of a patch."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from rslossbench.data.scenes import TrainingPixels
from rslossbench.errors import Unsuitable

_PATCH_PIXELS_PER_CHUNK = 2**15


class PatchNetwork(nn.Module):
    """Base class of a network that classifies the center pixel of a patch.

    A subclass implements `forward`, which maps standardized patches of shape `[N, bands, crop, crop]` to logits of
    shape `[N, classes]`. `crop` is odd, and pixels without data are 0. Any module with these shapes can be a model;
    subclass this one to fit transforms before training (`calibrate`), to add auxiliary losses (`heads`), or to train
    in several `stages`.

    Example:
        ```python
        class LinearProbe(rslossbench.PatchNetwork):
            def __init__(self, bands, classes, crop):
                super().__init__()
                self.linear = torch.nn.Linear(bands * crop**2, classes)

            def forward(self, patches):
                return self.linear(patches.flatten(1))
        ```
    """

    stages: Mapping[str, float] = {"whole": 1.0}
    """The training stages in order, each with its multiple of `--lr`. Every stage runs for `--steps` steps."""
    stage: str | None = None
    """The key of `stages` that is being trained. `None` before and after training."""

    def calibrate(self, pixels: TrainingPixels) -> None:
        """Fit fixed transforms, such as PCA, to the training data. The default does nothing.

        This is called once before training, without gradients and with the network on the CPU. It is not called when
        a stored run is loaded, so keep the results in buffers.

        Args:
            pixels: A sample of the labelled training pixels. `pixels.values` is a standardized float32 array of shape
                `[n, bands]`, `pixels.labels` has the `[n]` class indices (-100 for a coarse label), and
                `pixels.touching_pairs()` returns the `[m, 2]` indices of the pixels that share an edge.
        """

    def heads(self, patches: Tensor) -> list[tuple[float, Tensor]]:
        """Compute the outputs that are trained. The training loss is the weighted sum of the loss of each.

        Args:
            patches: Standardized patches of shape `[N, bands, crop, crop]`.

        Returns:
            `(weight, logits)` pairs, with logits of shape `[N, classes]`. The default is the output of `forward` with
            weight 1.
        """
        return [(1.0, self(patches))]


class ScanningNetwork(PatchNetwork):
    """A `PatchNetwork` that shares computation between overlapping patches.

    A subclass implements `scan` instead of `forward`. Prediction then passes large windows to `scan`, rather than one
    copied patch per pixel.
    """

    def scan(self, windows: Tensor) -> Tensor:
        """Classify every `crop` × `crop` patch of each window.

        Args:
            windows: Standardized imagery of shape `[N, bands, h + crop - 1, w + crop - 1]`.

        Returns:
            Logits of shape `[N, classes, h, w]`. In evaluation mode, those at `(y, x)` must equal the logits of the
            patch `windows[:, :, y : y + crop, x : x + crop]` alone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define scan().")

    def forward(self, patches: Tensor) -> Tensor:
        """Classify single patches by calling `scan` with `h = w = 1`.

        Args:
            patches: Standardized patches of shape `[N, bands, crop, crop]`.

        Returns:
            Logits of shape `[N, classes]`.
        """
        return self.scan(patches).flatten(1)


class DescribingNetwork(ScanningNetwork):
    """A `ScanningNetwork` that consists of a fixed feature extractor and a trainable per-pixel `head`.

    A subclass sets `head` and implements `describe` and `scan`. The features of the labelled pixels are computed once,
    after `calibrate`, and only `head` is trained on them. Prediction calls `scan`, which applies `head` to the same
    features and may postprocess its output.
    """

    head: nn.Module
    """Maps features of shape `[N, features, h, w]` to logits of shape `[N, classes, h, w]`, pixel by pixel."""

    def describe(self, windows: Tensor) -> Tensor:
        """Compute the input of `head` for every patch of each window. No gradient flows through this method.

        Args:
            windows: Standardized imagery of shape `[N, bands, h + crop - 1, w + crop - 1]`.

        Returns:
            Features of shape `[N, features, h, w]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define describe().")


def apply_to_patches(function: Callable[[Tensor], Tensor], windows: Tensor, patch_size: int) -> Tensor:
    """Apply `function` to every patch of each window, in chunks of bounded size.

    Args:
        function: Maps [n, bands, patch_size, patch_size] patches to [n, outputs].
        windows: [N, bands, h + patch_size - 1, w + patch_size - 1].
        patch_size: The height and width of a patch.

    Returns:
        [N, outputs, h, w].
    """
    # With this order of dimensions, each copied patch is channels-last.
    patches = windows.unfold(2, patch_size, 1).unfold(3, patch_size, 1).permute(0, 2, 3, 4, 5, 1)
    batch_size, height, width = patches.shape[:3]
    rows_per_chunk = max(1, _PATCH_PIXELS_PER_CHUNK // (width * patch_size**2))
    if rows_per_chunk >= height:
        chunks = patches.split(rows_per_chunk // height)
    else:
        chunks = tuple(chunk for window in patches.split(1) for chunk in window.split(rows_per_chunk, dim=1))
    outputs = [function(chunk.flatten(0, 2).permute(0, 3, 1, 2)).flatten(1) for chunk in chunks]
    return torch.cat(outputs).view(batch_size, height, width, -1).permute(0, 3, 1, 2)


def crop_border(images: Tensor, margin: int) -> Tensor:
    """Remove `margin` pixels from each edge of a [..., h, w] tensor."""
    return images[..., margin : images.shape[-2] - margin, margin : images.shape[-1] - margin]


def validate_patch_size(model_name: str, crop: int, min_size: int) -> None:
    """Raise `Unsuitable` unless `crop` is odd and at least `min_size`."""
    if crop < min_size or crop % 2 == 0:
        raise Unsuitable(
            f"{model_name} classifies the center of a patch, so --crop must be odd and at least {min_size}, not {crop}."
        )
