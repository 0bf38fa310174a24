"""Value types that several tables of a dataset file share."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from rslossbench._utils.toml import Name, ensure_list

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ClassNames = Annotated[list[Name], BeforeValidator(ensure_list), Field(min_length=1)]
