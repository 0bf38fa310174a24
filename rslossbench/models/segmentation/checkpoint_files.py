"""Reads the checkpoints of other training programs, and finds an encoder's tensors in them."""

import argparse
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rslossbench.errors import UserError, format_error

type StateDict = dict[str, Tensor]

_FORMAT_HINT = "--weights takes a checkpoint that contains a state dict, as .safetensors or from torch.save."
_UNSAFE_CAUSE = "it cannot be unpickled without running code"
_LEGACY_CAUSE = "it lacks the zip format of torch 1.6 and later: if it is older and trusted, save it again"
_MIN_MATCH_COUNT = 8  # fewer keys, such as "norm.weight", also match in other architectures
_WRAPPER_PATTERN = re.compile(
    r"(?:\w*(?:state_dict|model|module|net|network|encoder|backbone|teacher|student)\w*\.)*", re.IGNORECASE
)
# Where a checkpoint has several copies of the encoder, these select the one that its method evaluates.
_AUXILIARY_PATTERN = re.compile(r"encoder_k\b|key_encoder|momentum|target|student")
_PREFERRED_PREFIXES = ("state_dict_ema.", "model_ema.", "state_dict.", "model.")


class _IgnoredObject:
    """Replaces a pickled class or function, so that none of its code is imported or run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _PlainDict:
    """Replaces a pickled subclass of `dict`, since torch's unpickler fills only the built-in ones."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> StateDict:
    """Return all tensors of a checkpoint. The keys of nested dictionaries are joined with dots.

    Raises:
        UserError: If the file cannot be read, or has no tensors.
    """
    try:
        tensors = dict(_iter_tensors(load_file(path) if path.suffix == ".safetensors" else _unpickle(path), ""))
    except Exception as error:  # torch raises many exception types for a corrupt file
        cause = format_error(error)
        if "weights_only" in str(error):  # torch's message is long, and recommends an unsafe load
            cause = _UNSAFE_CAUSE if zipfile.is_zipfile(path) else _LEGACY_CAUSE
        raise UserError(f"Cannot read the weights in {path} ({cause}). {_FORMAT_HINT}") from error
    if not tensors:
        raise UserError(f"Cannot read the weights in {path} (it has no dictionary of tensors). {_FORMAT_HINT}")
    return tensors


def _unpickle(path: Path) -> Any:
    names: list[str] = []
    with suppress(ValueError):  # the format before torch 1.6 cannot be inspected
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    replacements = [(_PlainDict if name.lower().endswith("dict") else _IgnoredObject, name) for name in names]
    with torch.serialization.safe_globals([argparse.Namespace, *replacements]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _iter_tensors(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and key:
        yield key.removesuffix(".").replace("_orig_mod.", ""), value  # torch.compile inserts it at any level
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_tensors(item, f"{key}{name}.")


def normalize_key(key: str) -> str:
    """Return a form of `key` that is equal for "stages.0" and for "stages_0", as timm's feature extractors name it."""
    return key.replace("_", ".")


def select_encoder_tensors(tensors: StateDict, expected_keys: Collection[str], path: Path) -> StateDict:
    """Return the tensors under the prefix that holds the encoder, without that prefix.

    Args:
        tensors: The result of `read_checkpoint`.
        expected_keys: The keys of the encoder's state dict.
        path: The file, for error messages.

    Raises:
        UserError: If several prefixes hold different weights for the encoder, and none is known to be preferred.
    """
    keys_by_normalized = {normalize_key(key): key for key in expected_keys}
    match_counts = Counter(
        key[: match.end()]
        for key in tensors
        for match in re.finditer(r"^|\.", key)
        if normalize_key(key[match.end() :]) in keys_by_normalized
    )
    [(best_prefix, best_count)] = match_counts.most_common(1) or [("", 0)]
    if best_count < min(_MIN_MATCH_COUNT, len(_remove_prefix(tensors, best_prefix)) / 2):
        # The keys may be those of the architecture's original implementation, which timm converts.
        match_counts = Counter(match[0] for key in tensors if (match := _WRAPPER_PATTERN.match(key)))
    # One copy of an encoder may have a classifier that another lacks.
    max_count = max(match_counts.values())
    ranks = {prefix: _rank_prefix(prefix) for prefix, count in match_counts.most_common() if count >= 0.9 * max_count}
    prefix, *other_prefixes = (prefix for prefix, rank in ranks.items() if rank == min(ranks.values()))
    selected = _remove_prefix(tensors, prefix)
    for other_prefix in other_prefixes:
        other = _remove_prefix(tensors, other_prefix)
        if not all(torch.equal(selected[key], other[key]) for key in selected.keys() & other.keys()):
            raise UserError(
                f"{path} has different encoders under {prefix!r} and {other_prefix!r}. Save one of them to a file."
            )
    return {keys_by_normalized.get(normalize_key(key), key): tensor for key, tensor in selected.items()}


def _rank_prefix(prefix: str) -> tuple[bool, list[bool]]:
    return bool(_AUXILIARY_PATTERN.search(prefix)), [not prefix.startswith(name) for name in _PREFERRED_PREFIXES]


def _remove_prefix(tensors: Mapping[str, Tensor], prefix: str) -> StateDict:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def convert_torchvision_swin(tensors: StateDict) -> StateDict:
    """Rename the tensors of torchvision's Swin Transformer to timm's keys. Other state dicts are returned unchanged."""
    if "features.1.0.attn.qkv.weight" not in tensors:
        return tensors
    is_version_2, converted = "features.1.0.attn.logit_scale" in tensors, {}
    for key, tensor in tensors.items():
        key = key.replace("features.0.0.", "patch_embed.proj.").replace("features.0.2.", "patch_embed.norm.")
        if match := re.match(r"features\.(\d)", key):
            stage, has_blocks = divmod(int(match[1]), 2)
            key = f"layers.{stage}.{'blocks' if has_blocks else 'downsample'}{key[match.end() :]}"
        key = key.replace(".mlp.0.", ".mlp.fc1.").replace(".mlp.3.", ".mlp.fc2.")
        if is_version_2 and key.endswith("qkv.bias"):  # version 2 has no bias for the keys
            attention = key.removesuffix("qkv.bias")
            converted[f"{attention}q_bias"], _, converted[f"{attention}v_bias"] = tensor.chunk(3)
        else:
            converted[key] = tensor
    return converted
