"""The models of a suite file. Field names are TOML keys, which docs/guide/suites.md describes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, create_model

from rslossbench._utils.toml import ByName, Name, NonEmptyString, TomlModel, ensure_list
from rslossbench.config import GRID_AXES, OPTIONS
from rslossbench.errors import UserError
from rslossbench.metrics import MetricName
from rslossbench.storage.claims import ClaimConfig
from rslossbench.storage.published import PublishedTable
from rslossbench.storage.table_options import LatexLabel, TableOptions
from rslossbench.suites.tuning_options import RangeTable, TuningOptions


def _validate_axis_values(raw_value: Any, info: ValidationInfo) -> list[Any]:
    values, value_type = ensure_list(raw_value), OPTIONS[str(info.field_name)].value_type
    if not values or not all(type(value) in (str, int, float, value_type) for value in values):  # bool only if declared
        raise UserError(f"Expected a string, a number or a list of them, not {raw_value!r}.")
    return values


def _flatten_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Join nested keys with dots. TOML reads `loss.weight = 1` as nested tables, and `"loss.weight" = 1` as one key."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values |= {f"{key}.{name}": leaf for name, leaf in _flatten_table(value).items()}
        else:
            values[key] = value
    return values


_AxisValues = Annotated[list[Any], BeforeValidator(_validate_axis_values)]
_Names = Annotated[list[NonEmptyString], BeforeValidator(ensure_list)]

if TYPE_CHECKING:
    _Axes = TomlModel
else:
    _Axes = create_model("_Axes", __base__=TomlModel, **dict.fromkeys(GRID_AXES, (_AxisValues, [])))


class _RunOptions(_Axes):
    set: Annotated[dict[str, Any], AfterValidator(_flatten_table)] = {}

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The values of the grid axes that this table sets."""
        return {name: values for name in GRID_AXES if (values := getattr(self, name))}


class MethodConfig(_RunOptions):
    """A `[[method]]`."""

    name: Name | None = None
    latex: LatexLabel | None = None
    tune: RangeTable = {}


class ProfileConfig(_RunOptions, TableOptions, TuningOptions):
    """The top-level keys, which a `[profile.NAME]` can override."""

    title: Name | None = None
    rank_by: Annotated[MetricName, BeforeValidator(lambda name: str(name).lower())] = "miou"
    requires_heterogeneous_labels: bool = False
    method: Annotated[list[MethodConfig], BeforeValidator(ensure_list)] = []
    claim: Annotated[list[ClaimConfig], BeforeValidator(ensure_list)] = []
    published: PublishedTable | None = None
    metric: _Names = []
    listener: _Names = []
    executor: NonEmptyString | None = None


class SuiteConfig(ProfileConfig):
    """A suite file."""

    profile: ByName[ProfileConfig] = {}
