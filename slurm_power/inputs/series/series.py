"""One source's samples, put in order and cleared of what is no reading. No I/O."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slurm_power.units import format_instant

Array = NDArray[Any]

EPOCH_FROM_S = 6e8  # 1989; smaller times count from a start of their own
CLASHES = "share a time with a different reading, and are averaged"
_SPIKE = 5  # times the 99th percentile
_SPIKE_S = 120  # from the reading before to the one after
_NO_READINGS = (2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)  # what sensors answer when they have none


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    part: str  # such as a power supply; a node's or a meter's parts add up
    times_s: Array  # rising
    watts: Array

    @cached_property
    def period_s(self) -> float:
        return float(np.median(np.diff(self.times_s[:100_000]))) if len(self.times_s) > 1 else 0.0


@dataclass(frozen=True)
class Recording:
    """All that a file holds."""

    source: str
    series: list[Series]
    notes: list[str]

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

    def covers(self) -> str:
        first, last = map(shown_time, self.span_s)
        return f"{self.source} runs from {first} to {last}"


def shown_time(time_s: float) -> str:
    if time_s <= EPOCH_FROM_S:
        return f"second {time_s:,.0f}"
    return format_instant(time_s) + datetime.fromtimestamp(time_s, UTC).astimezone().strftime("%z")


def _spikes(times_s: Array, watts: Array) -> Array:
    """A high reading that lasts is load: an idle panel's one busy hour is its peak."""
    is_high: Array = watts > _SPIKE * np.percentile(watts, 99, method="lower")
    at = np.flatnonzero(is_high)
    before, after = np.maximum(0, at - 1), np.minimum(len(watts) - 1, at + 1)
    is_joined = (is_high[before] & (before < at)) | (is_high[after] & (after > at))
    is_brief = ~is_joined & (times_s[after] - times_s[before] < _SPIKE_S)
    is_high[at] = is_brief | np.isin(watts[at], np.array(_NO_READINGS, watts.dtype))
    return is_high


def tidied(name: str, part: str, times_s: Array, watts: Array, counts: Counter[str]) -> Series:
    """`counts` gets the samples that were dropped or merged, by reason."""
    if (np.diff(times_s) < 0).any():
        order = np.argsort(times_s, kind="stable")
        times_s, watts = times_s[order], watts[order]
    if (is_spike := _spikes(times_s, watts)).any():
        counts[f"are over {_SPIKE} times the usual peak, and count as gaps"] += int(is_spike.sum())
        times_s, watts = times_s[~is_spike], watts[~is_spike]
    if (is_repeat := np.diff(times_s) == 0).any():
        clashes = int((is_repeat & (np.diff(watts) != 0)).sum())
        counts.update({CLASHES: clashes, "are repeats": int(is_repeat.sum()) - clashes})
        starts = np.flatnonzero(np.append(True, ~is_repeat))
        times_s, watts = times_s[starts], np.add.reduceat(watts, starts) / np.diff(starts, append=len(watts))
    return Series(name, part, times_s, watts)
