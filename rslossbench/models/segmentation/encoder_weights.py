"""Initializes an encoder of timm or smp: randomly, from its published weights, or from a checkpoint."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from segmentation_models_pytorch.encoders import encoders as smp_encoders
from timm.models import PretrainedCfg, adapt_input_conv
from torch import Tensor, nn

from rslossbench.errors import Unsuitable, UserError, format_error
from rslossbench.models.segmentation.checkpoint_files import (
    StateDict,
    convert_torchvision_swin,
    normalize_key,
    read_checkpoint,
    select_encoder_tensors,
)
from rslossbench.models.segmentation.encoder_names import describe_timm_model, is_smp_encoder
from rslossbench.models.segmentation.hub_weights import fetch_weights_file, resolve_pretrained
from rslossbench.models.segmentation.initial_weights import WeightsFile, warn_once

type NetworkBuilder = Callable[..., nn.Module]

_RGB_BAND_COUNT = 3
_PRETRAINED_HINT = "Pass --weights FILE with a local copy of the weights, or --weights none to train from scratch."
_MISMATCH_HINT = "Set --encoder to the architecture of these weights."


def create_timm_encoder(encoder: str, weights: str, band_count: int, **timm_arguments: Any) -> nn.Module:
    """Return timm's model `encoder` without a classifier, initialized from `weights`.

    Args:
        encoder: The timm model name.
        weights: The `weights` argument that a model's factory receives.
        band_count: The number of input channels.
        **timm_arguments: Further arguments of `timm.create_model`.

    Raises:
        UserError: If the encoder is unknown, or the weights cannot be loaded into it.
        Unsuitable: If the encoder is one of smp's own.
    """
    if is_smp_encoder(encoder):
        raise Unsuitable(f"This model needs one of timm's encoders, and {encoder!r} is smp's. Change --encoder.")

    def build_encoder(encoder_weights: bool | None, **overlay: Any) -> nn.Module:
        arguments = {**overlay, "in_chans": band_count, "num_classes": 0, **timm_arguments}
        return nn.ModuleDict({"encoder": timm.create_model(encoder, bool(encoder_weights), **arguments)})

    return build_with_weights(build_encoder, encoder, weights, band_count).get_submodule("encoder")


def create_smp_encoder(encoder: str, weights: str, band_count: int, depth: int, output_stride: int) -> Any:
    """Return smp's own encoder `encoder` with `depth` stages, initialized from `weights`. It is not yet dilated.

    Raises:
        UserError: If the weights cannot be fetched or read, or do not match the encoder.
    """
    entry = smp_encoders[encoder]
    module = entry["encoder"](**entry["params"], depth=depth, output_stride=output_stride)
    first_convolution = next(name for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d))
    module.set_in_channels(band_count, pretrained=False)
    if weights == "none":
        return module
    if weights == "imagenet":
        settings = entry["pretrained_settings"]
        source = settings.get("imagenet") or next(iter(settings.values()))
        with _translate_fetch_errors(encoder, source["repo_id"]):
            weights = fetch_weights_file(f"{source['repo_id']}@{source['revision']}", "model.safetensors")
    expected = module.state_dict()
    state_dict = _read_encoder_tensors(encoder, weights, expected)
    if (key := f"{first_convolution}.weight") in state_dict:
        state_dict[key] = _adapt_bands(state_dict[key], weights, band_count)
    with _translate_load_errors(encoder, weights):
        # Not `module.load_state_dict`, whose overrides in smp differ in their arguments and results.
        missing_keys = nn.Module.load_state_dict(module, state_dict, strict=False).missing_keys
    _validate_missing_keys(encoder, weights, missing_keys)
    return module


def build_with_weights(build_network: NetworkBuilder, encoder: str, weights: str, band_count: int) -> nn.Module:
    """Build a network and initialize its timm encoder.

    Args:
        build_network: Takes smp's `encoder_weights` and arguments of `timm.create_model` as keyword arguments, and
            returns a module that has an `encoder` submodule.
        encoder: The timm model name.
        weights: `"none"`, `"imagenet"`, or the path of a checkpoint.
        band_count: The number of input channels.

    Returns:
        The result of `build_network`.

    Raises:
        UserError: If the weights cannot be fetched or read, or do not match the encoder.
    """
    if weights == "none":
        return build_network(encoder_weights=None)  # smp treats any other value, even False, as "pretrained"
    try:
        if weights == "imagenet":
            return _build_pretrained(build_network, encoder)
        return _build_from_file(build_network, encoder, weights, band_count)
    except UserError:
        build_network(encoder_weights=None)  # if this fails too, the weights are not the cause
        raise


def _build_pretrained(build_network: NetworkBuilder, encoder: str) -> nn.Module:
    config = timm.get_pretrained_cfg(encoder)
    if config is None or not config.has_weights:
        raise UserError(f"timm has no pretrained weights for the encoder {encoder!r}. {_PRETRAINED_HINT}")
    with _translate_fetch_errors(encoder, config.hf_hub_id or config.url), _silence_timm():
        return build_network(encoder_weights=True, pretrained_cfg_overlay=resolve_pretrained(config))


def _build_from_file(build_network: NetworkBuilder, encoder: str, weights: str, band_count: int) -> nn.Module:
    config = timm.get_pretrained_cfg(encoder) or PretrainedCfg()
    expected = describe_timm_model(encoder).state_dict
    state_dict = _read_encoder_tensors(encoder, weights, expected)
    # timm ignores missing and unexpected keys only if the checkpoint's class count differs from the model's.
    overlay: dict[str, Any] = {"custom_load": False, "num_classes": -1}
    names = [config.first_conv] if isinstance(config.first_conv, str) else config.first_conv or ()
    for key in state_dict.keys() & {f"{name}.weight" for name in names}:
        if state_dict[key].ndim == 4 and expected[key].shape[1] == config.input_size[0]:
            state_dict[key] = _adapt_bands(state_dict[key], weights, band_count)
            overlay["input_size"] = (band_count, *config.input_size[1:])  # so that timm does not adapt it again

    def load_network() -> nn.Module:
        arguments = {"pretrained_cfg_overlay": overlay | {"state_dict": dict(state_dict)}}
        with _translate_load_errors(encoder, weights):
            return build_network(encoder_weights=True, num_classes=config.num_classes, **arguments)

    network = load_network()
    if not expected.keys() <= state_dict.keys():
        with torch.random.fork_rng(devices=[]):
            builds = [module.get_submodule("encoder").state_dict() for module in (network, load_network())]
        _validate_missing_keys(encoder, weights, list(_iter_unloaded_keys(builds, expected, state_dict)))
    return network


def _iter_unloaded_keys(builds: Sequence[StateDict], expected: StateDict, state_dict: StateDict) -> Iterator[str]:
    """Yield the keys that timm left at their initial values in two builds, after it converted any foreign keys."""
    absent_keys = {normalize_key(key) for key in expected.keys() - state_dict.keys()}
    foreign_constants = {_get_constant(tensor) for key, tensor in state_dict.items() if key not in expected}
    for wrapped_key, tensor in builds[0].items():
        key = re.sub(r"^(model\.)+", "", wrapped_key)
        # An initial value is random, or is a constant such as a batch norm's variance of 1.
        if normalize_key(key) in absent_keys and (
            not torch.equal(tensor, builds[1][wrapped_key]) or _get_constant(tensor) not in {None, *foreign_constants}
        ):
            yield key


def _get_constant(tensor: Tensor) -> float | None:
    """Return the value that all elements of a floating-point `tensor` have, or None if there is none."""
    values = tensor.flatten()
    is_constant = tensor.is_floating_point() and len(values) > 1 and bool((values == values[0]).all())
    return values[0].item() if is_constant else None


def _read_encoder_tensors(encoder: str, weights: str, expected: StateDict) -> StateDict:
    """Return the checkpoint's tensors without their prefix, unless they are those of an encoder with more layers."""
    path = Path(weights)
    state_dict = convert_torchvision_swin(select_encoder_tensors(read_checkpoint(path), expected, path))
    if expected.keys() <= state_dict.keys():
        stages = tuple({key.partition(".")[0] + "." for key in expected})
        layer_keys = (key for key in state_dict if key.startswith(stages) and key.endswith((".weight", ".gamma")))
        if extra_keys := [key for key in layer_keys if key not in expected]:
            raise UserError(f"{path} has more layers than {encoder!r}, such as {extra_keys[0]}. {_MISMATCH_HINT}")
    return state_dict


def _adapt_bands(weight: Tensor, weights: str, band_count: int) -> Tensor:
    """Convert a first convolution's [out, file bands, height, width] `weight` to `band_count` bands."""
    file_band_count = weight.shape[1]
    if isinstance(weights, WeightsFile) and (indices := weights.band_indices.get(file_band_count)):
        zeros = torch.zeros_like(weight[:, 0])
        # The dates of a stack share a filter, so that equal dates give the activations of one.
        counts = Counter(indices)
        return torch.stack([zeros if index is None else weight[:, index] / counts[index] for index in indices], dim=1)
    if file_band_count not in (band_count, _RGB_BAND_COUNT):
        warn_once(
            f"{weights} has {file_band_count} bands and the data has {band_count}, so they are matched by position."
        )
    return adapt_input_conv(band_count, weight, base_chans=file_band_count)


def _validate_missing_keys(encoder: str, weights: str, missing_keys: Sequence[str]) -> None:
    if not missing_keys:
        return
    message = f"{weights} has no weights for {len(missing_keys)} tensors of {encoder!r}, such as {missing_keys[0]}"
    if not (isinstance(weights, WeightsFile) and weights.allows_missing_stages):
        raise UserError(f"{message}. {_MISMATCH_HINT}")
    warn_once(f"{message}. They are initialized randomly.")


@contextmanager
def _translate_fetch_errors(encoder: str, source: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"Cannot fetch the pretrained weights of {encoder!r} from {source} ({format_error(error)}). "
            f"{_PRETRAINED_HINT}"
        ) from error


@contextmanager
def _silence_timm() -> Iterator[None]:
    """Suppress timm's warnings, which list every unused key, such as those of a classifier."""
    timm_logger = logging.getLogger("timm")
    level = timm_logger.level
    timm_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        timm_logger.setLevel(level)


@contextmanager
def _translate_load_errors(encoder: str, weights: str) -> Iterator[None]:
    try:
        with _silence_timm():
            yield
    except Exception as error:
        shapes = re.search(r"size mismatch for (\S+): .*?(\[.*?\]).*?(\[.*?\])", str(error))
        cause = "{} has the shape {}, not {}".format(*shapes.groups()) if shapes else format_error(error)
        raise UserError(f"The weights in {weights} do not match {encoder!r} ({cause}). {_MISMATCH_HINT}") from error
