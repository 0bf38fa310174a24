"""The options that control tuning, from a suite file or from the command."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError

from rslossbench._utils.toml import TomlModel
from rslossbench.errors import UserError
from rslossbench.suites.ranges import Ranges, parse_ranges

DEFAULT_TRIALS = 20
MAX_TRIALS = 1000

RangeTable = Annotated[Ranges, BeforeValidator(parse_ranges)]


class TuningOptions(TomlModel):
    """The ranges that all methods share, the trial budget of each, and whether to prune. None means omitted.

    A budget of 0 disables the ranges of the suite file.
    """

    tune: RangeTable = Field(default_factory=dict)
    trials: Annotated[int, Field(ge=0, le=MAX_TRIALS)] | None = None
    prune: bool | None = None

    @classmethod
    def extract_from(cls, options: dict[str, Any]) -> Self:
        """Remove the tuning options from a command's or function's `options`, and validate them.

        Raises:
            UserError: If a value is invalid.
        """
        values = {name: value for name in cls.model_fields if (value := options.pop(name, None)) is not None}
        try:
            tuning = cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            expected = {"trials": f"a whole number from 0 to {MAX_TRIALS:,}", "prune": "true or false"}
            name = str(details["loc"][0])
            cause = details.get("ctx", {}).get("error") or f"--{name} takes {expected[name]}, not {values[name]!r}."
            raise UserError(str(cause)) from error
        if tuning.trials == 0 and tuning.tune:
            raise UserError("--trials 0 disables tuning, so --tune would have no effect. Omit one of them.")
        return tuning
