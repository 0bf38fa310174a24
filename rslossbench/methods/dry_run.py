"""Runs a network or a loss on a small batch, so that an invalid run is detected before any run trains."""

import torch
from torch import Tensor

from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import TrainingData
from rslossbench.errors import Unsuitable, UserError, format_error
from rslossbench.methods.network import NetworkMethod
from rslossbench.models.patch.base import DescribingNetwork
from rslossbench.training.batches import BatchLoader

_MAX_LOSS_CROP = 64


def dry_run_network(method: NetworkMethod) -> None:
    """Build the network of `method`, and run a forward pass in training mode.

    Raises:
        Unsuitable: If the network fails with the run's crop or batch size, or lacks the encoder that an option needs.
    """
    crop, batch_size = method.config.crop, method.config.batch_size
    try:
        method.build_network(seed=0, for_training=True)
        _validate_encoder_options(method)
        # Only batch sizes 1 and 2 behave differently: batch norm over a pooled feature needs 2 samples.
        pixels = method.network.mean.expand(min(batch_size, 2), crop, crop, -1)
        with method.device_config.fork_rng(0), method.device_config.autocast(), torch.no_grad():
            method.network.train()(pixels)
            if isinstance(model := method.network.network, DescribingNetwork):
                model.head(model.describe(method.network.normalize(pixels)))
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsuitable(
            f"The network does not work with --crop {crop} and --batch-size {batch_size} "
            f"({format_error(error)}). Change those options, the encoder or the model's options."
        ) from error


def _validate_encoder_options(method: NetworkMethod) -> None:
    config, encoder = method.config, method.network.get_encoder()
    if config.freeze == "none" and config.encoder_lr == "same":
        return
    option = "--encoder-lr" if config.freeze == "none" else "--freeze encoder"
    if encoder is None:
        raise Unsuitable(f"{option} needs a network with a submodule named encoder, and {config.model} has none.")
    if config.freeze == "none" and not any(parameter.requires_grad for parameter in encoder.parameters()):
        raise Unsuitable(f"{option} has no effect on {config.model}, whose encoder is frozen. Change --model.")


def dry_run_loss(method: NetworkMethod, data: TrainingData) -> None:
    """Run the loss of `method` forward and backward, on random logits and labels from `data`.

    Raises:
        TypeError: If the loss does not return a differentiable scalar.
    """
    device_config = method.device_config
    sampler = CropSampler(data.train, batch_size=2, crop=min(method.config.crop, _MAX_LOSS_CROP), margin=0, seed=0)
    _, target = BatchLoader(sampler, data.background, device_config)[0]
    with device_config.fork_rng(0), torch.enable_grad():
        logits = torch.randn(target.mask.shape, device=device_config.device, requires_grad=True)
        loss = method.make_loss(data.classes).to(device_config.device)(logits, target)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise TypeError("a loss must return a scalar tensor that depends on the logits")
    loss.backward()
