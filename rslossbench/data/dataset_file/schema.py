"""The schema of a dataset file. docs/reference/dataset-file.md describes the keys."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from rslossbench._utils.text import normalize_option_value
from rslossbench._utils.toml import ByName, Name, NonEmptyString, TomlModel, ensure_list
from rslossbench.data.dataset_file.value_types import ClassNames, PositiveFloat
from rslossbench.data.dataset_file.vectors import VectorsConfig
from rslossbench.data.io.tiles import TileScheme
from rslossbench.data.spec import Split
from rslossbench.errors import UserError
from rslossbench.limits import MAX_BANDS

PLACEHOLDER = "?"
"""The label that `data init` writes for the user to replace."""
ANY_MODALITY = ""
"""The key of a per-modality value that was written without a modality name."""

_SPLIT_ALIASES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}


def normalize_split_name(value: Any) -> Any:
    """Lowercase a split name and resolve aliases such as "validation". A non-string is returned unchanged."""
    if not isinstance(value, str):
        return value
    name = value.strip().lower()
    return _SPLIT_ALIASES.get(name, name)


def parse_band_numbers(value: Any) -> tuple[int | str, ...]:
    """Parse a band selection such as [3, 2, 1], "3,2,1", ["1-103", "109-149"] or ["red", "nir"].

    Args:
        value: A band number, a string of comma-separated numbers, inclusive ranges and names, or a list of these.

    Returns:
        The band numbers, counted from 1, and names.

    Raises:
        UserError: If an item is malformed or out of range, or more than `MAX_BANDS` bands are selected.
    """
    bands: list[int | str] = []
    for item in ",".join(map(str, ensure_list(value))).split(","):
        if item.strip()[:1].isalpha():
            bands.append(item.strip())
            continue
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", item)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= MAX_BANDS:
            raise UserError(
                f"{item.strip()!r} is not a band number, counted from 1, a range such as '1-30', or a name."
            )
        bands += range(first, last + 1)
        if len(bands) > MAX_BANDS:
            raise UserError(f"More than {MAX_BANDS:,} bands are selected.")
    return tuple(bands)


def _ensure_modality_table(value: Any) -> Any:
    return value if isinstance(value, dict) else {ANY_MODALITY: value}


def _validate_resolution(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise UserError(f'Expected a pixel size in meters above 0, or "native", not {value!r}.') from None


def _validate_background(value: Any) -> Any:
    if value is not False and not (isinstance(value, str) and value.strip()):
        raise UserError(f"Expected a class name in quotes, or false if there is no background class, not {value!r}.")
    return value


def _lowercase_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


Globs = Annotated[list[NonEmptyString], BeforeValidator(ensure_list), Field(min_length=1)]
SplitName = Annotated[Split, BeforeValidator(normalize_split_name)]
BandNumbers = Annotated[tuple[int | str, ...], BeforeValidator(parse_band_numbers)]
type ByModality[T] = Annotated[ByName[T], BeforeValidator(_ensure_modality_table), AfterValidator(_lowercase_keys)]


class SourceConfig(TomlModel):
    """A `[[source]]` table, which refers either to image files or to a named dataset."""

    name: Name | None = None
    images: ByModality[Globs] = {}
    masks: NonEmptyString | None = None
    labels: ByName[ClassNames] = {}
    vectors: Annotated[list[VectorsConfig], BeforeValidator(ensure_list)] = []
    exclude: Annotated[list[NonEmptyString], BeforeValidator(ensure_list)] = []
    dataset: NonEmptyString | None = None
    options: Annotated[dict[str, Any], AfterValidator(normalize_option_value)] = {}
    only: Annotated[list[SplitName], BeforeValidator(ensure_list)] = []
    split: SplitName | None = None
    weight: PositiveFloat = 1.0
    bands: ByModality[BandNumbers] = {}
    nodata: ByModality[float] = {}
    alpha: ByModality[bool] = {}
    scale: ByModality[PositiveFloat] = {}
    offset: ByModality[Annotated[float, Field(allow_inf_nan=False)]] = {}
    orientation: ByModality[Literal["apply", "ignore"]] = {}
    bands_first: bool | None = None
    crs: NonEmptyString | None = None
    tile_scheme: TileScheme | None = None
    pixel_size_m: PositiveFloat | None = None

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if bool(self.dataset) == bool(self.images):
            raise UserError("Specify either images or dataset.")
        file_keys = {"masks", "vectors", "exclude", "bands_first", "crs", "tile_scheme"}
        incompatible_keys = file_keys if self.dataset else {"options", "only"}
        if invalid_keys := sorted(incompatible_keys & self.model_fields_set):
            raise UserError(f"{invalid_keys[0]!r} cannot be combined with {'dataset' if self.dataset else 'images'!r}.")
        if self.images and not (self.masks or self.vectors):
            raise UserError("Specify masks or vectors for the images.")
        if self.images and bool(self.masks) != bool(self.labels):
            raise UserError(
                "masks and labels must be specified together, as in labels = { 0 = 'background', 255 = 'building' }."
            )
        return self


class DatasetConfig(TomlModel):
    """The top-level table of a dataset file."""

    classes: list[Name]
    background: Annotated[Name | Literal[False] | None, BeforeValidator(_validate_background)] = None
    source: Annotated[list[SourceConfig], BeforeValidator(ensure_list), Field(min_length=1)]
    resolution_m: Annotated[PositiveFloat | Literal["native"] | None, WrapValidator(_validate_resolution)] = None
    check_values: bool = True
    split_seed: int = 0
    synthetic: bool = False
