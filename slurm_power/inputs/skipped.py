"""Counts the rows of a long file that are left out, and refuses the file if too many of them are malformed."""

from dataclasses import dataclass
from typing import NamedTuple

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


class _Group(NamedTuple):
    place: int  # of its first row
    shown: str
    step: str | None
    rows: int


class SkippedRows:
    def __init__(self, source: Source) -> None:
        self.rows = 0  # all that have been looked at, kept or not
        self._source = source
        self._groups: dict[str, _Group] = {}

    def add(self, reason: str, count: int, place: int, shown: str = "", step: str | None = None) -> None:
        """Rows with a next `step` for the user are malformed. The others are merely of no use."""
        known = self._groups.get(reason)
        first = known if known and known.place <= place else _Group(place, shown, step, 0)
        self._groups[reason] = first._replace(rows=count + (known.rows if known else 0))
        self.check(_HOPELESS_MALFORMED)

    def add_undivided(self, reason: str, place: int, shown: str = "", step: str | None = None) -> None:
        """A row that is left out before it is divided into columns, so that no reader has counted it."""
        self.rows += 1
        self.add(reason, 1, place, shown, step)

    def check(self, least: int = MIN_MALFORMED) -> None:
        if self._malformed() >= least and self._malformed() > MAX_MALFORMED_SHARE * self.rows:
            raise self._commonest_fault()

    def skipped(self) -> list[Skipped]:
        found = []
        for reason, group in sorted(self._groups.items(), key=lambda item: (-item[1].rows, item[0])):
            place = f"{self._source.place_word} {group.place}"
            found.append(Skipped(reason, group.rows, f"{place}: {group.shown}" if group.shown else place))
        return found

    def nothing_left(self, problem: str, step: str) -> InputError:
        if 2 * self._malformed() > sum(group.rows for group in self._groups.values()):
            return self._commonest_fault()
        if reasons := ", ".join(f"{skip.count:,} {skip.reason} ({skip.first})" for skip in self.skipped()):
            problem += f": of its rows, {reasons}"
        return self._source.error(f"{problem}; {step}")

    def _malformed(self) -> int:
        return sum(group.rows for group in self._groups.values() if group.step)

    def _commonest_fault(self) -> InputError:
        reason, group = max((item for item in self._groups.items() if item[1].step), key=lambda item: item[1].rows)
        why = f"{group.shown}: {group.rows:,} of {self.rows:,} rows {reason}; {group.step}"
        return self._source.error(why, group.place)
