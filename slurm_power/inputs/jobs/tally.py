"""The count of rows that were left out, and the verdict on whether the rest can be trusted."""

from collections import Counter
from typing import NamedTuple

from slurm_power.inputs.jobs.source import TraceError
from slurm_power.inputs.jobs.trace import Skipped

MAX_FAULT_SHARE = 0.2
MIN_FAULTS = 10
_HOPELESS_FAULTS = 100_000


class _First(NamedTuple):
    place: int
    shown: str
    step: str | None


class Tally:
    def __init__(self, source: str, place_word: str) -> None:
        self.rows = 0
        self._source = source
        self._place_word = place_word
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, _First] = {}

    def add(self, reason: str, count: int, place: int, shown: str = "", step: str | None = None) -> None:
        """A row with a `step` to take is malformed; the others are just no finished GPU jobs."""
        self._counts[reason] += count
        if reason not in self._firsts or place < self._firsts[reason].place:
            self._firsts[reason] = _First(place, shown, step)

    def skipped(self) -> list[Skipped]:
        reasons = sorted(self._counts, key=lambda reason: (-self._counts[reason], reason))
        return [Skipped(reason, self._counts[reason], self._first(reason)) for reason in reasons]

    def error(self, place: int, why: str) -> TraceError:
        where = f":{place}" if self._place_word == "line" else f": {self._place_word} {place}"
        return TraceError(f"{self._source}{where}: {why}")

    def check_faults(self, *, is_final: bool) -> None:
        count = self._faults().total()
        if count >= (MIN_FAULTS if is_final else _HOPELESS_FAULTS) and count > MAX_FAULT_SHARE * self.rows:
            raise self._worst_fault()

    def nothing_left(self, step: str) -> TraceError:
        if 2 * self._faults().total() > self._counts.total():
            return self._worst_fault()
        if not self._counts:
            return TraceError(f"{self._source} lists no jobs; {step}")
        reasons = ", ".join(f"{skip.count:,} {skip.reason} ({skip.first})" for skip in self.skipped())
        return TraceError(f"{self._source} has no finished GPU job: of its rows, {reasons}; {step}")

    def _faults(self) -> Counter[str]:
        return Counter({reason: count for reason, count in self._counts.items() if self._firsts[reason].step})

    def _worst_fault(self) -> TraceError:
        ((reason, count),) = self._faults().most_common(1)
        place, shown, step = self._firsts[reason]
        return self.error(place, f"{shown}: {count:,} of {self.rows:,} rows {reason}; {step}")

    def _first(self, reason: str) -> str:
        place, shown, _ = self._firsts[reason]
        return f"{self._place_word} {place}" + (f": {shown}" if shown else "")
