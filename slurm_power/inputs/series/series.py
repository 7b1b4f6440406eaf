"""A power series, and the recording that holds all those of one file. No I/O."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.units import format_instant

Array = NDArray[Any]

EPOCH_FROM_S = 6e8  # 1989; smaller times count from a start of their own


@dataclass(frozen=True, eq=False)
class Series:
    name: str  # of a node, a device or a meter; empty if the file names none
    part: str  # such as a GPU, a power supply or a phase; several are joined by slashes
    times_s: Array  # rising
    watts: Array

    @cached_property
    def period_s(self) -> float:
        return float(np.median(np.diff(self.times_s[:100_000]))) if len(self.times_s) > 1 else 0.0


@dataclass(frozen=True)
class Recording:
    source: str
    series: list[Series]  # Those of one name add up to its draw.
    notes: list[str]
    breakdown: list[Series] = field(default_factory=list)  # parts that a total among `series` includes already

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(series.name for series in self.series))

    @property
    def samples(self) -> int:
        return sum(len(series.times_s) for series in self.series)

    @property
    def span_s(self) -> tuple[float, float]:
        return min(float(s.times_s[0]) for s in self.series), max(float(s.times_s[-1]) for s in self.series)

    @property
    def is_dated(self) -> bool:
        return self.span_s[1] > EPOCH_FROM_S

    def describe_span(self) -> str:
        first, last = map(_shown_time, self.span_s)
        return f"{self.source} runs from {first} to {last}"


def _shown_time(time_s: float) -> str:
    if time_s <= EPOCH_FROM_S:
        return f"second {time_s:,.0f}"
    return format_instant(time_s) + datetime.fromtimestamp(time_s, UTC).astimezone().strftime("%z")
