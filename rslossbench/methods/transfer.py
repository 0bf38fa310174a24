"""Initializes a network from `InitialWeights`, and copies into it the layers of an earlier run of the same model."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rslossbench.errors import Unsuitable
from rslossbench.models.segmentation.initial_weights import InitialWeights, PretrainedInputs, SourceNetwork, warn_once

type NetworkFactory = Callable[..., nn.Module]
"""Takes the model's `weights` argument, and optionally a number of `extra_bands` or `extra_classes`."""


def create_initialized_network(
    create_network: NetworkFactory, initial: InitialWeights, band_count: int, loads_run_encoder: bool
) -> nn.Module:
    """Return a network with its initial weights, and with `pretrained_inputs` if they have input statistics.

    Args:
        create_network: The model's factory.
        initial: What the network starts from.
        band_count: The number of input bands.
        loads_run_encoder: Whether the factory can load its submodule `encoder` from the weights file of a run.

    Raises:
        Unsuitable: If an earlier run has another architecture, and its encoder cannot be loaded alone.
    """
    source = initial.source_network
    network = create_network("none" if source and not loads_run_encoder else initial.weights)
    is_calibrated = bool(
        source and _copy_source_network(network, source, band_count, create_network, loads_run_encoder)
    )
    if initial.statistics:
        vars(network)["pretrained_inputs"] = PretrainedInputs(initial.statistics, is_calibrated)
    return network


def _copy_source_network(
    network: nn.Module, source: SourceNetwork, band_count: int, create_network: NetworkFactory, is_encoder_loaded: bool
) -> bool:
    """Copy the tensors of `source`, and return whether they were copied for the same bands.

    The slices for unmatched classes and bands keep their initial values.
    """
    stored = {key.removeprefix("network."): tensor for key, tensor in load_file(source.path).items()}
    targets = {
        key: tensor
        for key, tensor in network.state_dict().items()
        if not (is_encoder_loaded and key.startswith("encoder."))
    }
    band_indices = source.band_indices or [None] * band_count
    has_same_bands = list(band_indices) == list(range(source.band_count))
    tensors = {key: stored[key] for key in targets.keys() & stored.keys()}
    for indices, source_count, create_probe in (
        (source.class_indices, source.class_count, partial(create_network, "none", extra_classes=1)),
        (band_indices, source.band_count, partial(create_network, "none", extra_bands=1)),
    ):
        if list(indices) != list(range(source_count)):
            # The tensors that depend on a count are those whose shape changes with it.
            with torch.random.fork_rng(devices=[]):
                probe = create_probe().state_dict()
            for key in tensors.keys() & probe.keys():
                if probe[key].shape != targets[key].shape:
                    tensors[key] = _copy_slices(tensors[key], targets[key], probe[key].shape, indices, source_count)
    mismatched_keys = [key for key in targets if key not in tensors or tensors[key].shape != targets[key].shape]
    if mismatched_keys:
        message = f"The network of {source.path.parent} differs from this one in layers such as {mismatched_keys[0]}"
        if not is_encoder_loaded:
            raise Unsuitable(f"{message}. Use that run's --crop and model options.")
        warn_once(f"{message}, so only its encoder is loaded.")
        return False
    for key, tensor in tensors.items():
        targets[key].copy_(tensor)
    return has_same_bands


def _copy_slices(
    stored: Tensor, initial: Tensor, probe_shape: Sequence[int], indices: Sequence[int | None], stored_count: int
) -> Tensor:
    """Return `initial` with slice i replaced by slice `indices[i]` of `stored`, along the axis that has one each."""
    axes = [axis for axis, size in enumerate(initial.shape) if probe_shape[axis] != size]
    result = initial.clone()
    expected_shape = [stored_count if axis in axes else size for axis, size in enumerate(initial.shape)]
    if len(axes) == 1 and initial.shape[axes[0]] == len(indices) and list(stored.shape) == expected_shape:
        for index, stored_index in enumerate(indices):
            if stored_index is not None:
                result.select(axes[0], index).copy_(stored.select(axes[0], stored_index))
    return result
