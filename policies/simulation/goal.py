"""What a search aims for: one metric, within bounds on others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Self

from uemfs.model.units import parse_duration
from uemfs.policies import plugins
from uemfs.policies.settings import GROUP, PolicySettings
from uemfs.policies.simulation.metrics import SIGNS, ScheduleMetrics, measure
from uemfs.policies.simulation.replay_log import ReplayLog
from uemfs.policies.simulation.simulator import replay

_DURATIONS = ("mean_wait", "max_wait")
_FRACTIONS = ("utilisation", "period_utilisation")


@dataclass(frozen=True)
class Goal:
    metric: str
    bounds: Mapping[str, float]  # the worst value allowed of each other metric

    @classmethod
    def of(
        cls,
        metric: str,
        bounds: Iterable[str],
        log: ReplayLog,
        settings: PolicySettings,
        before: ScheduleMetrics,
    ) -> Self:
        """Bounds are `KEY` (no worse than before), `KEY=VALUE` or `KEY=DISCIPLINE`."""
        worst = {}
        for key, bound in (parse_bound(bound, settings) for bound in bounds):
            if isinstance(bound, str):
                rival = measure(log, replay(log, settings.with_discipline(bound)))
                bound = getattr(rival, key)
            worst[key] = getattr(before, key) if bound is None else bound
        return cls(metric_name(metric), worst)

    def excess(self, metrics: ScheduleMetrics) -> float:
        """How far the bounds are broken, as a sum of fractions of them; 0 if they hold."""
        return sum(
            max(0.0, SIGNS[key] * (getattr(metrics, key) - worst)) / (worst or 1)
            for key, worst in self.bounds.items()
        )

    def cost(self, metrics: ScheduleMetrics) -> float:
        return float(SIGNS[self.metric] * getattr(metrics, self.metric))


def metric_name(text: str) -> str:
    name = text.lower().replace("-", "_").replace("utilization", "utilisation")
    if name not in SIGNS:
        raise ValueError(f"{text!r} is not a metric; choose from {', '.join(SIGNS)}")
    return name


def parse_bound(bound: str, settings: PolicySettings) -> tuple[str, float | str | None]:
    """Its metric, and a value, the name of a discipline, or None for "as before"."""
    name, equals, text = (part.strip() for part in bound.partition("="))
    key = metric_name(name)
    try:
        if text[:1].isalpha():
            plugins.check(GROUP, text.lower(), settings.modules)
            return key, text
        return key, _worst(key, text) if equals else None
    except ValueError as error:
        raise ValueError(f"the bound {bound}: {error}") from None


def _worst(key: str, text: str) -> float:
    if key in _DURATIONS:
        return parse_duration(text)
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        cause = f"{text!r} is neither a number nor a discipline"
        raise ValueError(f"{cause}; write it like {key}=0.9 or {key}=easy") from None
    if key in _FRACTIONS and not 0 <= value <= 1:
        raise ValueError(f"{key} lies between 0 and 1; write it like 0.9 or 90%")
    if value < 0 or not isfinite(value):
        raise ValueError(f"{key} cannot be {text}; give a number from 0")
    return value
