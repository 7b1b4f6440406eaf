"""Counts the rows of a long file that are left out, and refuses the file if too many of them are malformed."""

from collections import Counter
from dataclasses import dataclass

from slurm_power.inputs.source import InputError, Source

MAX_MALFORMED_SHARE = 0.2
MIN_MALFORMED = 10
_HOPELESS_MALFORMED = 100_000  # With this many, the rest of the file is not worth reading.


@dataclass(frozen=True)
class Skipped:
    """Rows that were left out for one reason."""

    reason: str  # completes "12 rows ...", as in "never started"
    count: int
    first: str  # where the first one is, with its value if that is the fault: `line 7: duration "x"`


class SkippedRows:
    def __init__(self, source: Source) -> None:
        self.rows = 0  # all that have been looked at, kept or not
        self._source = source
        self._counts, self._malformed = Counter[str](), Counter[str]()  # by reason
        self._firsts: dict[str, tuple[int, str, str]] = {}  # by reason: a place, what it shows, and the next step

    def add(self, reason: str, count: int, place: int, shown: str = "", step: str = "") -> None:
        """Rows with a next `step` for the user are malformed. The others are merely of no use."""
        self._counts[reason] += count
        if step:
            self._malformed[reason] += count
        if reason not in self._firsts or place < self._firsts[reason][0]:
            self._firsts[reason] = place, shown, step
        self.check(_HOPELESS_MALFORMED)

    def add_undivided(self, reason: str, place: int, shown: str = "", step: str = "") -> None:
        """A row that is left out before it is divided into columns, so that no reader has counted it."""
        self.rows += 1
        self.add(reason, 1, place, shown, step)

    def check(self, least: int = MIN_MALFORMED) -> None:
        if self._malformed.total() >= least and self._malformed.total() > MAX_MALFORMED_SHARE * self.rows:
            raise self._commonest_fault()

    def skipped(self) -> list[Skipped]:
        found = []
        for reason in sorted(self._counts, key=lambda reason: (-self._counts[reason], reason)):
            place, shown, _ = self._firsts[reason]
            first = f"{self._source.place_word} {place}"
            found.append(Skipped(reason, self._counts[reason], f"{first}: {shown}" if shown else first))
        return found

    def notes(self) -> list[str]:
        return [f"Left out: {s.count:,} rows that {s.reason}, the first at {s.first}." for s in self.skipped()]

    def nothing_left(self, problem: str, step: str) -> InputError:
        if 2 * self._malformed.total() > self._counts.total():
            return self._commonest_fault()
        if reasons := ", ".join(f"{skip.count:,} {skip.reason} ({skip.first})" for skip in self.skipped()):
            problem += f": of its rows, {reasons}"
        return self._source.error(f"{problem}; {step}")

    def _commonest_fault(self) -> InputError:
        reason, count = self._malformed.most_common(1)[0]
        place, shown, step = self._firsts[reason]
        return self._source.error(f"{shown}: {count:,} of {self.rows:,} rows {reason}; {step}", place)
