"""Resolves the values of `--encoder`: the model names of timm, and the names of smp's own encoders."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import timm
import torch
from segmentation_models_pytorch.encoders import encoders as smp_encoders
from torch import Tensor

from rslossbench.errors import make_unknown_name_error


@dataclass(frozen=True)
class TimmModelInfo:
    """The structure of a timm model.

    Attributes:
        state_dict: Its tensors without those of the classifier and the final normalization. They have no values.
        patch_size: The stride of all its feature maps if it is a plain vision transformer, and otherwise None.
    """

    state_dict: dict[str, Tensor]
    patch_size: int | None


def list_smp_encoders() -> list[str]:
    """Return the names of smp's own encoders. A name that timm also has refers to timm's model."""
    return [name for name, entry in smp_encoders.items() if "pretrained_settings" in entry and not timm.is_model(name)]


def is_smp_encoder(encoder: str) -> bool:
    """Return whether `encoder` is one of smp's own encoders, and not a timm model.

    Raises:
        UserError: If it is neither, or timm has no such pretrained tag.
    """
    if not timm.is_model(encoder):
        if encoder in list_smp_encoders():
            return True
        names = [*timm.list_models(), *list_smp_encoders()]
        raise make_unknown_name_error("encoder", encoder, names, "See `rslossbench list encoders`.")
    try:
        timm.get_pretrained_cfg(encoder)
    except RuntimeError:
        architecture = encoder.partition(".")[0]
        raise make_unknown_name_error("encoder", encoder, timm.list_pretrained(f"{architecture}.*")) from None
    return False


def get_encoder_arguments(encoder: str, crop: int) -> dict[str, Any]:
    """Return the arguments that timm needs to build `encoder` for inputs of `crop` pixels."""
    config = None if is_smp_encoder(encoder) else timm.get_pretrained_cfg(encoder)
    # Transformers such as Swin and ViT are built for one input size.
    return {"img_size": crop} if config is not None and config.fixed_input_size else {}


def get_patch_size(encoder: str) -> int | None:
    """Return the patch size of a plain vision transformer, or None for any other encoder."""
    return describe_timm_model(encoder).patch_size if get_encoder_arguments(encoder, crop=0) else None


@cache
def describe_timm_model(encoder: str) -> TimmModelInfo:
    """Return the structure of timm's model `encoder`, without advancing the random number generator."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                model = timm.create_model(encoder, num_classes=0)
        except (NotImplementedError, RuntimeError):  # some constructors read the values of tensors
            model = timm.create_model(encoder, num_classes=0)
    strides = {level["reduction"] for level in getattr(model, "feature_info", ())}
    is_plain = len(strides) == 1 and hasattr(model, "patch_embed") and hasattr(model, "forward_intermediates")
    state_dict = {
        key: tensor.to("meta")
        for key, tensor in model.state_dict().items()
        if not key.startswith(("head.", "norm.", "fc_norm.")) and not key.endswith("num_batches_tracked")
    }
    return TimmModelInfo(state_dict, strides.pop() if is_plain else None)
