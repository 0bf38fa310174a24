"""The entries of a source's `vectors` in a dataset file. docs/reference/vector-labels.md describes the keys."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat

from rslossbench._utils.toml import ByName, NonEmptyString, TomlModel
from rslossbench.data.dataset_file.value_types import ClassNames, PositiveFloat
from rslossbench.data.io.vector.survey import SurveyedArea
from rslossbench.data.io.vector.vector_file import VectorFile
from rslossbench.data.io.vector.vectors import Vectors
from rslossbench.errors import UserError


class SurveyedConfig(TomlModel):
    """The value of `surveyed`. A string is short for `path`, and a list for `bounds`."""

    path: NonEmptyString | None = None
    layer: NonEmptyString | None = None
    crs: NonEmptyString | None = None
    bounds: tuple[FiniteFloat, ...] = ()


def _ensure_surveyed_table(value: Any) -> Any:
    if not isinstance(value, str | list | dict):
        raise UserError(f"Expected 'all', a file of polygons or [west, south, east, north], not {value!r}.")
    return value if isinstance(value, dict) else {"path" if isinstance(value, str) else "bounds": value}


class VectorsConfig(TomlModel):
    """An entry of a source's `vectors`."""

    path: NonEmptyString
    label: ClassNames | None = None
    field: NonEmptyString | None = None
    labels: ByName[ClassNames] | None = None
    width_m: PositiveFloat | None = None
    width_px: PositiveFloat | None = None
    layer: NonEmptyString | None = None
    crs: NonEmptyString | None = None
    encoding: NonEmptyString | None = None
    surveyed: Annotated[SurveyedConfig | None, BeforeValidator(_ensure_surveyed_table)] = None
    rescale: bool = False


def build_vectors(
    config: VectorsConfig,
    find_paths: Callable[[str, str], list[Path]],
    resolve_label: Callable[[Sequence[str]], list[str]],
) -> Vectors:
    """Return the layer that `config` describes.

    Args:
        config: The entry.
        find_paths: Returns the one or more vector files for the name of a key and its glob.
        resolve_label: Validates the class names of a label.
    """
    return Vectors(
        find_paths("path", config.path),
        resolve_label(config.label) if config.label else None,
        labels={value: resolve_label(label) for value, label in (config.labels or {}).items()},
        surveyed=_resolve_surveyed_area(config.surveyed, find_paths) if config.surveyed else None,
        **config.model_dump(exclude={"path", "label", "labels", "surveyed"}),
    )


def _resolve_surveyed_area(config: SurveyedConfig, find_paths: Callable[[str, str], list[Path]]) -> SurveyedArea:
    if config.path is None:
        return list(config.bounds)
    if config.path.lower() == "all":
        return "all"
    if len(paths := find_paths("surveyed", config.path)) > 1:
        raise UserError(f"surveyed = {config.path!r} matches {len(paths):,} files. Merge them into one.")
    return VectorFile(paths[0], config.layer, config.crs)
