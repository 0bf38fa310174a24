"""The pretrained weights of torchgeo. Their descriptions are cached on disk, so that planning imports no torch."""

import pkgutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np

from rslossbench._utils.hashing import get_or_compute, hash_source
from rslossbench._utils.offline import OFFLINE_VARIABLE, is_offline
from rslossbench.errors import UserError, format_error, make_unknown_name_error

_TIMM_PREFIXES = ("resnet", "vit_")
# torchgeo uses torchvision's implementation of these.
_SWIN_ENCODERS = {
    "swin_t": "swin_tiny_patch4_window7_224",
    "swin_s": "swin_small_patch4_window7_224",
    "swin_b": "swin_base_patch4_window7_224",
    "swin_v2_t": "swinv2_tiny_window8_256",
    "swin_v2_b": "swinv2_base_window8_256",
}
_OFFLINE_VARIABLES = (OFFLINE_VARIABLE, "HF_HUB_OFFLINE")


@dataclass(frozen=True)
class TorchgeoWeights:
    """A member of one of torchgeo's weight enums.

    Attributes:
        name: The name, as CLASS.MEMBER.
        encoder: The value of `--encoder` that has this architecture, or None if there is none.
        url: The address of the checkpoint.
        bands: torchgeo's band names, in order.
        statistics: The mean and standard deviation of each band, or an empty list if torchgeo gives none.
    """

    name: str
    encoder: str | None
    url: str
    bands: list[str]
    statistics: list[list[float]]


def list_torchgeo_weights() -> list[TorchgeoWeights]:
    """Return all weights of the installed torchgeo, including those that have no encoder."""
    key = ["torchgeo weights", version("torchgeo"), hash_source("rslossbench")]
    return [TorchgeoWeights(*values) for values in get_or_compute(key, _describe_all_weights)]


def find_torchgeo_weights(name: str) -> TorchgeoWeights:
    """Return the weights that are called `name`, in any letter case.

    Raises:
        UserError: If there are none, or no encoder has their architecture.
    """
    all_weights, hint = list_torchgeo_weights(), "See `rslossbench list weights`."
    weights = next((weights for weights in all_weights if weights.name.lower() == name.lower()), None)
    if weights is None:
        names = [weights.name for weights in all_weights if weights.encoder]
        raise make_unknown_name_error("torchgeo weights", name, names, hint)
    if weights.encoder is None:
        raise UserError(f"--weights {weights.name} has an architecture that neither timm nor smp provides. {hint}")
    return weights


def _describe_all_weights() -> list[list[Any]]:
    from torchgeo.models import api

    descriptions = []
    for model in api.list_models():
        try:
            members = api.get_model_weights(model).__members__
        except (KeyError, ValueError):  # a model without weights
            continue
        for member_name, member in members.items():
            encoder = model if model.startswith(_TIMM_PREFIXES) else _SWIN_ENCODERS.get(model)
            encoder = member.meta["encoder"] if model == "unet" else encoder
            bands = list(member.meta.get("bands") or "RGB") if encoder else []
            statistics = _compose_normalizations(member.transforms, len(bands)) if encoder else []
            descriptions.append([f"{type(member).__name__}.{member_name}", encoder, member.url, bands, statistics])
    return descriptions


def _compose_normalizations(transforms: Any, band_count: int) -> list[list[float]]:
    """Return the mean and standard deviation of each band that are equivalent to all `Normalize` transforms."""
    normalizations = [module for module in transforms.modules() if type(module).__name__ == "Normalize"]
    stds = [list(normalization.std) for normalization in normalizations]
    if [1 / 255] in stds and [255] not in stds:
        # torchgeo's SeCo transform converts to 8-bit values, and omits the conversion back that SeCo was trained with.
        del normalizations[stds.index([1 / 255])]
    mean, std = np.zeros(band_count), np.ones(band_count)
    for normalization in normalizations:
        mean, std = mean + std * np.asarray(normalization.mean), std * np.asarray(normalization.std)
    return np.stack([mean, std], axis=1).tolist() if normalizations else []


def get_enum_member(name: str) -> Any:
    """Return torchgeo's object for CLASS.MEMBER. Its own `get_weight` does not find the members that are aliases."""
    return pkgutil.resolve_name(f"torchgeo.models:{name}")


def fetch_torchgeo_weights(weights: TorchgeoWeights) -> Path:
    """Return the checkpoint's path in the cache of `torch.hub`, where torchgeo downloads it if it is missing.

    Raises:
        UserError: If the file is missing and cannot be downloaded.
    """
    import torch

    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    if path.is_file():
        return path
    hint = f"Download {weights.url} to {path}."
    for variable in _OFFLINE_VARIABLES:
        if is_offline(variable):
            raise UserError(f"--weights {weights.name} is not in the cache, and {variable} forbids downloads. {hint}")
    try:
        with redirect_stdout(sys.stderr):  # torch.hub prints the URL
            get_enum_member(weights.name).get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:
        raise UserError(f"Cannot fetch --weights {weights.name} ({format_error(error)}). {hint}") from error
    return path
