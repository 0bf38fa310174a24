"""Fetches the published weights of timm's and smp's encoders from the Hugging Face Hub, or from its cache."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from timm.models import PretrainedCfg, load_state_dict
from timm.models._hub import HF_WEIGHTS_NAME, _get_safe_alternatives, hf_split

from rslossbench._utils.hashing import hash_file
from rslossbench.errors import UserError, format_error

_logger = logging.getLogger("rslossbench")


def resolve_pretrained(config: PretrainedCfg) -> dict[str, Any]:
    """Return the overlay that makes timm load its pretrained weights from a local file.

    timm would query the hub at every build. Here the hub is queried only on a cache miss.
    """
    if not config.hf_hub_id:
        return {}  # torch.hub downloads `config.url`, and checks its cache first
    path = fetch_weights_file(config.hf_hub_id, config.hf_hub_filename or HF_WEIGHTS_NAME)
    return {"file": path, "custom_load": str(config.custom_load) == "hf"}


def fetch_weights_file(hub_id: str, filename: str) -> str:
    """Return the local path of `filename` or, as timm prefers, of its safetensors equivalent."""
    repository, revision = hf_split(hub_id)
    safetensors_names = list(_get_safe_alternatives(filename))
    for name in (*safetensors_names, filename):
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
            return path if _is_cached_file_intact(Path(path)) else _download_again(repository, name, revision, path)
    for name in safetensors_names:
        with suppress(RemoteEntryNotFoundError):
            return hf_hub_download(repository, name, revision=revision)
    return hf_hub_download(repository, filename, revision=revision)


def _is_cached_file_intact(path: Path) -> bool:
    """Return whether a file in the hub's cache matches its blob's SHA-256 name or, without one, can be loaded."""
    # Not `resolve`: the blob may itself link to a store whose names are other hashes.
    blob_name = path.readlink().name if path.is_symlink() else ""
    if re.fullmatch(r"[0-9a-f]{64}", blob_name):
        return hash_file(path) == blob_name
    with suppress(Exception):  # torch raises many exception types for a corrupt file
        return path.suffix not in (".safetensors", ".bin") or bool(load_state_dict(str(path), weights_only=True))
    return False


def _download_again(repository: str, filename: str, revision: str | None, damaged_path: str) -> str:
    _logger.warning("The pretrained weights in %s are damaged, and are downloaded again.", damaged_path)
    try:
        return hf_hub_download(repository, filename, revision=revision, force_download=True)
    except Exception as error:
        raise UserError(f"{damaged_path} is damaged, and its download failed: {format_error(error)}") from error
