"""Published figures, as a suite file gives them and suite.json stores them."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rslossbench._utils.toml import ByName, NonEmptyString, TomlModel, ensure_list
from rslossbench.config import OPTIONS
from rslossbench.errors import UserError

Fraction = Annotated[float, Field(ge=0, le=1)]


class RowReference(TomlModel):
    """A row of a suite's table: a method's name, and optionally a value of `--labels`."""

    method: NonEmptyString
    labels: Annotated[NonEmptyString, AfterValidator(OPTIONS["labels"].parse)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_method_name(cls, raw_value: Any) -> Any:
        return {"method": raw_value} if isinstance(raw_value, str) else raw_value


class PublishedRow(RowReference):
    """The published scores of one method, as fractions."""

    modalities: NonEmptyString | None = None
    source: NonEmptyString | None = None
    """The row's publication, if it differs from the table's. The method then need not be one of the suite's."""
    miou: Fraction | None = None
    iou: ByName[Fraction] = {}
    oa: Fraction | None = None
    aa: Fraction | None = None
    kappa: Annotated[float, Field(ge=-1, le=1)] | None = None
    accuracy: ByName[Fraction] = {}

    @model_validator(mode="after")
    def _require_score(self) -> Self:
        if self.miou is None and self.oa is None:
            raise UserError("A published row needs miou or oa.")
        return self


class PublishedTable(TomlModel):
    """Published rows, and the publication that they come from."""

    source: NonEmptyString
    rows: list[PublishedRow]
    notes: Annotated[list[NonEmptyString], BeforeValidator(ensure_list)] = []
