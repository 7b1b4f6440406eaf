"""A power series, the recording that holds all those of one file, and a time grid that they can share. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.values import EPOCH_S
from slurm_power.units import format_instant

Array = NDArray[Any]

MAX_CELLS = 15_000_000
MAX_WORK = 150_000_000  # cells times series
_STEPS_S = (1, 2, 3, 5, 10, 15, 30, 60)  # Each divides a minute.
_MISSED_SAMPLES = 3.5  # A longer silence is a gap.
_PIECE = 2**20  # cells worked on at once, which bounds the memory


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
        return self.span_s[1] > EPOCH_S[0]  # Smaller times count from a start of their own.

    def describe_span(self) -> str:
        first, last = map(_shown_time, self.span_s)
        return f"{self.source} runs from {first} to {last}"


def _shown_time(time_s: float) -> str:
    if time_s <= EPOCH_S[0]:
        return f"second {time_s:,.0f}"
    return format_instant(time_s) + datetime.fromtimestamp(time_s, UTC).astimezone().strftime("%z")


@dataclass(frozen=True)
class TimeGrid:
    """Cells of `step_s` seconds, which together cover whole minutes."""

    start_s: float
    step_s: int
    cells: int

    @classmethod
    def of(cls, recording: Recording, span_s: tuple[float, float] | None = None) -> "TimeGrid":
        """As fine as the fastest series, unless that would be too many cells."""
        first_s, last_s = span_s or recording.span_s
        start_s, minutes = first_s // 60 * 60, int(last_s // 60 - first_s // 60) + 1
        fastest_s = min((series.period_s for series in recording.series if series.period_s), default=60)
        finest_s = max(step_s for step_s in _STEPS_S if step_s <= max(1, 1.05 * fastest_s))
        for step_s in _STEPS_S:
            cells = minutes * 60 // step_s
            if step_s >= finest_s and cells <= min(MAX_CELLS, MAX_WORK // len(recording.series)):
                return cls(start_s, step_s, cells)
        step = "look for a wrong date, put the times' unit in the heading as in t_ms, or export a shorter period"
        raise SlurmPowerError(f"{recording.describe_span()}, which is too long; {step}")

    def centres_s(self, first: int, end: int) -> Array:
        return self.start_s + (np.arange(first, end) + 0.5) * self.step_s

    def sampled(self, series: Series) -> Array:
        """The series' watts in each cell, and NaN in its gaps."""
        watts = np.full(self.cells, np.nan, np.float32)
        reach_s = max(series.period_s, self.step_s) * _MISSED_SAMPLES / 2
        first = max(0, math.floor((series.times_s[0] - reach_s - self.start_s) / self.step_s))
        end = min(self.cells, math.ceil((series.times_s[-1] + reach_s - self.start_s) / self.step_s))
        for low in range(first, end, _PIECE):
            centres_s = self.centres_s(low, min(end, low + _PIECE))
            watts[low : low + len(centres_s)] = self._piece(series, centres_s, reach_s)
        return watts

    def _piece(self, series: Series, centres_s: Array, reach_s: float) -> Array:
        low, high = np.searchsorted(series.times_s, (centres_s[0] - 2 * reach_s, centres_s[-1] + 2 * reach_s))
        times_s, watts = series.times_s[low:high], series.watts[low:high]
        if not len(times_s):
            return np.full(len(centres_s), np.nan)
        # The nearest sample. Interpolating would soften the very peaks whose percentiles are wanted.
        nearest = np.searchsorted((times_s[1:] + times_s[:-1]) / 2, centres_s)
        is_joined = np.diff(times_s) <= 2 * reach_s
        away_s = centres_s - times_s[nearest]
        is_between = np.concatenate([[False], is_joined, [False]])[nearest + (away_s > 0)]
        is_near = np.abs(away_s) <= max(series.period_s, self.step_s) / 2
        found = np.where(is_between | is_near, watts[nearest], np.nan)
        if series.period_s < 0.75 * self.step_s:
            edges = np.searchsorted(times_s, np.append(centres_s, centres_s[-1] + self.step_s) - self.step_s / 2)
            sums_w, counts = np.diff(np.append(0, np.cumsum(watts, dtype=float))[edges]), np.diff(edges)
            np.divide(sums_w, counts, out=found, where=counts > 0)
        return found

    def summed(self, parts: Sequence[Series]) -> Array:
        """The sum of these series in each cell, and NaN where any is missing."""
        watts = self.sampled(parts[0])
        for part in parts[1:]:
            watts += self.sampled(part)
        return watts
