"""Formats scores as fractions or in percent, for all text that people read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from rslossbench.metrics import MetricName

if TYPE_CHECKING:  # importing it loads scipy, which `run` does not need
    from rslossbench.analysis.statistics import Difference

IMAGE_INTERVAL_NOTE = (
    "Images only: a paired 95% confidence interval from one seed. It omits the variation between training runs."
)


@dataclass(frozen=True)
class ScoreFormat:
    """The unit of scores, and the number of decimal places that they have as fractions."""

    is_percent: bool = False
    fraction_digits: int = 3

    @classmethod
    def for_metric(cls, metric: MetricName, percent: bool | None = None) -> Self:
        """Return the format of a table that ranks by `metric`.

        Overall accuracies are in percent unless `percent` is False, as in the hyperspectral literature, and often
        differ only in their fourth digit.
        """
        return cls(metric == "oa" if percent is None else percent, 4 if metric == "oa" else 3)

    @property
    def scale(self) -> int:
        """The factor from a fraction to the number that is shown."""
        return 100 if self.is_percent else 1

    @property
    def unit(self) -> str:
        """The suffix of a title or an axis label."""
        return " (%)" if self.is_percent else ""

    def format(self, value: float | None, sign: str = "") -> str:
        """Format a fraction. None is a dash, and `sign` is "+" to give a positive value its sign."""
        digits = self.fraction_digits - 2 * self.is_percent
        return "-" if value is None else f"{self.scale * value:{sign}.{digits}f}"

    def format_bounds(self, difference: "Difference") -> str:
        """Return "[LOW, HIGH]" for the interval of a difference, or an empty string if it is undefined."""
        low, high = difference.image_interval or (difference.low, difference.high)
        scope = " images only" if difference.image_interval else ""
        return "" if low is None else f"[{self.format(low, '+')}, {self.format(high, '+')}]{scope}"

    def format_difference(self, difference: "Difference") -> str:
        """Return "MEAN [LOW, HIGH]", or the mean alone if the interval is undefined."""
        return f"{self.format(difference.mean, '+')} {self.format_bounds(difference)}".strip()
