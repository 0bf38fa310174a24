"""Hashes a dataset for the run id.

The hash depends on content, and not on paths or source names, so moving a dataset preserves its runs and editing it
does not. Values are hashed by name, and omitted at their defaults, so that a new field changes no existing hash.
"""

from collections.abc import Sequence
from dataclasses import astuple, fields
from functools import partial
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.data.dataset_cache import get_or_compute_for_dataset
from rslossbench.data.decoding import get_labels_identity
from rslossbench.data.harmonization import get_alpha_identity
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.data.splits.spatial_index import SpatialIndex


def hash_dataset(dataset: Dataset, modalities: Sequence[str]) -> str:
    """Hash everything in a dataset that can change a run's result or its stored metadata.

    Args:
        dataset: The dataset after automatic splitting and label hiding, whose sources already reflect `split_seed`,
            `disjoint_groups` and the scenes' groups. For a random split, the dataset before it is split.
        modalities: The modalities that the run uses. The files of the others need not exist.

    Returns:
        A SHA-256 hex digest.
    """
    compute_hash = partial(_compute_hash, dataset, modalities)
    return str(get_or_compute_for_dataset(["fingerprint", list(modalities)], dataset, compute_hash))


def _compute_hash(dataset: Dataset, modalities: Sequence[str]) -> str:
    scenes = [scene for source in dataset.sources for scene in source.scenes]
    # Leakage filtering detects duplicate images by one modality, which is not always among `modalities`.
    spatial_index = SpatialIndex(scenes, dataset.modalities)
    return hash_json(
        {
            "classes": list(dataset.classes),
            "modalities": list(modalities),
            "sources": [_get_source_identity(source, modalities) for source in dataset.sources],
            "first_copies": [spatial_index.find_copies(index)[0] for index in range(len(scenes))],
            **get_alpha_identity(dataset, modalities),
            **_get_non_default_fields(dataset, "synthetic", "resolution_m", "background_class"),
        }
    )


def _get_source_identity(source: Source, modalities: Sequence[str]) -> dict[str, Any]:
    return {
        "declared_split": source.root.split,  # an explicit split takes precedence where scenes overlap
        "labels": list(map(sorted, source.distinct_labels)),
        "scenes": [hash_json(_get_scene_identity(source, scene, modalities)) for scene in source.scenes],
        **_get_non_default_fields(source, "split", "weight"),
    }


def _get_scene_identity(source: Source, scene: Scene, modalities: Sequence[str]) -> dict[str, Any]:
    return {
        "images": {name: scene.rasters[name].content_hash for name in modalities},
        "readings": {name: _get_non_default_fields(scene.get_reading(name)) for name in modalities},
        "grid": _get_non_default_fields(scene.first_image.metadata.grid),
        "labels": get_labels_identity(source, scene),
        **({"placement": astuple(scene.placement)} if scene.placement else {}),
        # Leakage filtering matches scenes without a georeference by name.
        **_get_non_default_fields(scene, "name", "pixel_size_m"),
    }


def _get_non_default_fields(instance: Any, *names: str) -> dict[str, Any]:
    """Return the dataclass fields among `names`, or among all fields, whose values differ from their defaults."""
    defaults = {field.name: field.default for field in fields(instance)}
    return {name: value for name in names or defaults if (value := getattr(instance, name)) != defaults[name]}
