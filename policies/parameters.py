"""How a discipline declares what can be tuned."""

from dataclasses import dataclass
from math import inf, log

from uemfs.config import values


@dataclass(frozen=True)
class Parameter:
    default: float
    low: float
    high: float
    whole: bool = False
    logarithmic: bool = False  # search evenly over its orders of magnitude

    def __post_init__(self) -> None:
        if not -inf < self.low <= self.default <= self.high < inf or self.low == self.high:
            raise ValueError(f"{self} needs a finite range, low to high, that holds its default")
        if self.logarithmic and self.low <= 0:
            raise ValueError(f"{self} is logarithmic, so its range must lie above 0")

    def check(self, value: object) -> float:
        number = values.number(value, self.low, self.high)
        if self.whole and number != int(number):
            raise ValueError(f"{value} is not a whole number")
        return int(number) if self.whole else number

    def position(self, value: float) -> float:
        """Where a value lies in the range, from 0 to 1."""
        if self.logarithmic:
            return log(value / self.low) / log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def at(self, position: float) -> float:
        """The value there, rounded to what is worth writing in a configuration."""
        if self.logarithmic:
            value = self.low * (self.high / self.low) ** position
        else:
            value = self.low + (self.high - self.low) * position
        value = round(value) if self.whole else float(f"{value:.4g}")
        return min(max(value, self.low), self.high)


PRIORITY = Parameter(0, 0, 255, whole=True)
