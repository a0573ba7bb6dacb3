"""How a discipline declares what can be tuned."""

from dataclasses import dataclass
from math import inf, log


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
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{value!r} is not a number")
        if not self.low <= value <= self.high:
            raise ValueError(f"{value!r} is outside its range, {self.low:g} to {self.high:g}")
        if self.whole and value != int(value):
            raise ValueError(f"{value!r} is not a whole number")
        return int(value) if self.whole else value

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
