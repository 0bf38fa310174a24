"""Determines which module the trainer optimizes, and on which batches. Fixed features are computed only once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rslossbench.data.scenes import TrainingData
from rslossbench.losses.base import fit_features
from rslossbench.methods.features import extract_features
from rslossbench.models.frozen.base import FrozenEncoderNetwork
from rslossbench.models.patch.base import DescribingNetwork
from rslossbench.training.batches import BatchLoader
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.token_batches import DecoderNetwork, TokenBatches
from rslossbench.training.validation import Validator

if TYPE_CHECKING:
    from rslossbench.methods.network import NetworkMethod


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs of a `Trainer`, for all stages of a network.

    Attributes:
        network: The module to optimize. It shares its parameters with the method's network.
        batches: Its training batches.
        validator: Scores the current parameters, if there is validation data.
        fit_loss: Passes a frozen encoder's features to a new loss, if the labels are partial.
    """

    network: NormalizedNetwork
    batches: BatchLoader | TokenBatches
    validator: Validator | None
    fit_loss: Callable[[nn.Module], None] = lambda loss: None


def prepare_training(method: "NetworkMethod", data: TrainingData, seed: int, steps: int) -> TrainingSetup:
    """Return the setup for `steps` steps of `method`, whose network has been built and calibrated."""
    model = method.network.network
    if isinstance(model, FrozenEncoderNetwork):
        return _prepare_decoder(method, model, data, seed, steps)
    if isinstance(model, DescribingNetwork):
        method, data = _extract_head(method, model, data, seed)
    return TrainingSetup(method.network, method.create_batch_loader(data, seed), method.create_validator(data))


def _extract_head(
    method: "NetworkMethod", model: DescribingNetwork, data: TrainingData, seed: int
) -> tuple["NetworkMethod", TrainingData]:
    """Return a method of the per-pixel head alone, and the features of the labelled pixels as its data."""

    @torch.no_grad()
    def compute_features(window: NDArray[np.float32]) -> NDArray[np.float32]:
        normalized = method.network.normalize(method.device_config.to_device(torch.from_numpy(window[None])))
        return model.describe(normalized)[0].permute(1, 2, 0).cpu().numpy()

    feature_data = extract_features(data, compute_features, method.margin, seed)
    feature_count = feature_data.bands["features"]
    head_method = replace(method, band_count=feature_count, config=method.config.model_copy(update={"crop": 1}))
    head_method.network = NormalizedNetwork(model.head, feature_count).move_to(method.device_config)
    head_method.margin = 0
    return head_method, feature_data


def _prepare_decoder(
    method: "NetworkMethod", model: FrozenEncoderNetwork, data: TrainingData, seed: int, steps: int
) -> TrainingSetup:
    """Train the decoder on stored tokens, and validate the entire network."""
    batch_count, batch_indices = method.count_encoded_batches(steps), count()

    @torch.no_grad()
    def compute_tokens(pixels: Tensor) -> Tensor:
        method.on_encode(next(batch_indices), batch_count)
        with method.device_config.autocast():
            return model.compute_tokens(method.network.normalize(pixels))

    pixel_batches = method.create_batch_loader(data, model.crop_seed).iter_batches(range(batch_count))
    network = DecoderNetwork(model.decoder, method.config.crop).to(method.device_config.device)
    batches = TokenBatches(pixel_batches, compute_tokens, seed)

    def fit_loss(loss: nn.Module) -> None:
        if not all(source.label_table.is_fully_labelled for source in data.train):
            fit_features(loss, batches.batches, model.feature_count)

    return TrainingSetup(network, batches, method.create_validator(data), fit_loss)
