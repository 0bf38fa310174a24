"""Builds the method that a `RunConfig` describes. torch is imported only for a network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rslossbench.config import RunConfig
from rslossbench.data.scenes import TrainingData
from rslossbench.errors import UserError
from rslossbench.methods.base import Estimator, EstimatorMethod, Method
from rslossbench.methods.ensemble import EnsembleMethod
from rslossbench.models.segmentation.initial_weights import InitialWeights
from rslossbench.registry.component import Component
from rslossbench.registry.registry import get_registry

if TYPE_CHECKING:
    from rslossbench.methods.network import NetworkMethod


def get_component(config: RunConfig, component_type: str) -> Component:
    """Return the "model" or "loss" that `config` names."""
    return get_registry().get(component_type, getattr(config, component_type))


def _create_component(config: RunConfig, component_type: str, *arguments: Any, **injected_arguments: Any) -> Any:
    component = get_component(config, component_type)
    options = component.parse_options(config.options[component_type])
    return component.create(*arguments, options=options, **injected_arguments)


def build_method(
    config: RunConfig,
    bands: Mapping[str, int],
    classes: Sequence[str],
    background: int | None,
    device: str,
    initial_weights: InitialWeights | None = None,
    **method_kwargs: Any,
) -> Method:
    """Return the unfitted method of a run.

    Args:
        config: The options of the run.
        bands: The number of bands of each modality.
        classes: The class names.
        background: The index of the background class, if there is one.
        device: The value of `--device`.
        initial_weights: What a network starts from, if it will be fitted. An ensemble's members do not get it.
        **method_kwargs: Further fields of `NetworkMethod`. An estimator ignores them.

    Raises:
        UserError: If the model is neither a network nor an `Estimator`, or if `device` is not available.
    """
    if config.members:
        members = [
            build_method(member, bands, classes, background, device, **method_kwargs)
            for member in config.member_configs
        ]
        return EnsembleMethod(config, members, classes)
    model, num_classes = get_component(config, "model"), len(classes)
    if config.networks == "per-class":
        from rslossbench.methods.one_vs_rest import OneVsRestMethod

        template = replace(build_network_method(config, bands, 2, device, initial_weights), **method_kwargs)
        return OneVsRestMethod(template, num_classes, background)
    if model.is_network:
        return replace(build_network_method(config, bands, num_classes, device, initial_weights), **method_kwargs)
    estimator = _create_component(
        config, "model", modalities=dict(bands), encoder=config.encoder, weights=config.weights
    )
    if not isinstance(estimator, Estimator):
        raise UserError(f"The {model} defines fit() and predict(), so it also needs state() and restore(state).")
    return EstimatorMethod(estimator, num_classes)


def get_training_tasks(config: RunConfig, data: TrainingData) -> list[TrainingData]:
    """Return the training data of each of the run's networks."""
    if config.networks != "per-class":
        return [data]
    from rslossbench.methods.one_vs_rest import make_binary_tasks

    return list(make_binary_tasks(data).values())


def build_network_method(
    config: RunConfig,
    bands: Mapping[str, int],
    num_classes: int,
    device: str,
    initial_weights: InitialWeights | None = None,
) -> "NetworkMethod":
    """Return an unfitted method with a single network, which is created when the method is fitted or restored.

    Args:
        config: The options of the run. Its model must be a network.
        bands: The number of bands of each modality.
        num_classes: The number of output channels.
        device: The value of `--device`.
        initial_weights: What the network starts from. By default, `config.weights` is passed to the model as it is.
    """
    from torch import nn

    from rslossbench.losses.adapter import adapt_loss
    from rslossbench.methods.network import NetworkMethod
    from rslossbench.methods.transfer import create_initialized_network
    from rslossbench.training.device import DeviceConfig

    band_count = sum(bands.values())

    def create_module(component_type: str, *arguments: int, **injected_arguments: object) -> nn.Module:
        module = _create_component(config, component_type, *arguments, **injected_arguments)
        if not isinstance(module, nn.Module):
            component = get_component(config, component_type)
            raise UserError(f"The {component} must create a torch.nn.Module, not {type(module).__name__}.")
        return module

    def create_network(weights: str | None, extra_bands: int = 0, extra_classes: int = 0) -> nn.Module:
        modalities = {**bands, (last := list(bands)[-1]): bands[last] + extra_bands}
        counts = band_count + extra_bands, num_classes + extra_classes
        return create_module(
            "model", *counts, encoder=config.encoder, weights=weights, crop=config.crop, modalities=modalities
        )

    def make_network(for_training: bool) -> nn.Module:
        if not for_training:
            return create_network("none")
        model = get_component(config, "model")
        loads_run_encoder = model.is_built_in and model.accepts_argument("weights")
        initial = initial_weights or InitialWeights(config.weights)
        return create_initialized_network(create_network, initial, band_count, loads_run_encoder)

    def make_loss(class_names: Sequence[str]) -> nn.Module:
        return adapt_loss(create_module("loss", class_names=list(class_names)))

    device_config = DeviceConfig.select(device, config.precision)
    network_key = repr([config.network_signature, dict(bands), num_classes])
    return NetworkMethod(
        make_network, make_loss, band_count, num_classes, device_config, config, network_key=network_key
    )
