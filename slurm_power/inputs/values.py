"""Reads a table's cells as numbers with units, durations and instants.

A cell with two meanings, such as 1,234 or 01/02/2024, is read as the cells around it show it to be meant. If none
does, `AmbiguousCellError` says so. Methods for whole columns try numpy first, and read cell by cell only if that fails.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs.dates import YEAR_FIRST, Date, parse_date
from slurm_power.inputs.table import Column, Table
from slurm_power.text import quoted
from slurm_power.units import parse_duration_s

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

MISSING = math.nan
UNREADABLE = -math.inf  # below every range, so that one test finds it and a negative number alike
NO_VALUE = {"", "-", "--", "\u2014", "?", "na", "n/a", "#n/a", "[n/a]", "nan", "nat", "null", "(null)", "\\n", "none"}
NO_VALUE |= {"unknown", "undefined", "no reading", "no data", "[not supported]"}
NO_VALUE |= {"[unknown error]", "[gpu is lost]", "[gpu requires reset]", "[insufficient permissions]"}
EPOCH_S = (6e8, 4.2e9)  # Numbers between these, 1989 and 2103, can be seconds since 1970.
SPREADSHEET_EPOCH_DAYS = 25_569  # what a spreadsheet calls 1970-01-01
TIME_FORMAT = re.compile(r"local|unix|epoch|iso.*|.*h:mm.*|yyyy.*", re.IGNORECASE)  # in a heading, in a unit's place


S_PER_UNIT: dict[str, float] = {
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs", "usec", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
W_PER_UNIT = {"microwatts": 1e-6, "milliwatts": 1e-3, "megawatts": 1e6}
W_PER_UNIT |= dict.fromkeys(("w", "watt", "watts", "вт", "瓦"), 1)
W_PER_UNIT |= dict.fromkeys(("kw", "kilowatt", "kilowatts", "квт", "千瓦"), 1e3)
_PER_COUNT_UNIT = {"gpu": 1, "gpus": 1, "node": 1, "nodes": 1, "k": 1024}  # sacct writes 1,024 nodes as 1K.
_NO_LIMIT = {"unlimited", "infinite", "infinity", "inf", "partition_limit", "invalid", "-1"}
_SERIAL_DAYS = (32_874, 73_051)  # 1990 to 2100, as a spreadsheet counts
_QUANTITY = re.compile(r"([+-]?)([.,]?[0-9](?:[0-9.,' ]{0,40}[0-9])?\.?)([eE][+-]?[0-9]{1,3})? ?([^\W\d]{0,12}|%)")
_DIGITS_BY_MARK = {
    mark: re.compile(rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}' ][0-9]{{3}})+)(?:[{mark}][0-9]*)?")
    for mark, group in (".,", ",.")
}
_CLOCK_DURATION = re.compile(r"(?:([0-9]{1,5})(?:-| days?,? ))?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:[.,][0-9]+)?)")
_USUAL_BLANKS = ("", "None", "Unknown")
_ISO_SHAPE = re.compile(rb"0000-00-00[T ]00:00:00(?:\.0{1,9})?|NaT")  # with a 0 for every digit
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_ISO_OFFSET = re.compile(r":[0-9]{2}(?:\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])\n")

LOCAL_DATE = "a date with no time zone"
_ZONED_DATE = "a date with a time zone"
_PLAIN_NUMBER = "a number"


class AmbiguousCellError(ValueError):
    """A cell has two meanings, or is written in a way that contradicts earlier ones."""

    def __init__(self, text: str, why: str) -> None:
        super().__init__(f"{quoted(text)} {why}")
        self.text = text


class _TimeScale(NamedTuple):
    """What a number in a column of instants counts."""

    kind: str
    unit_s: float
    origin: float = 0  # its value in 1970
    decimals: int = 6


def watts_per(unit: str) -> float | None:
    """Only its letter case tells a megawatt from a milliwatt."""
    return {"MW": 1e6, "mW": 1e-3}.get(unit) or W_PER_UNIT.get(unit.lower())


def seconds_per(unit: str) -> float | None:
    return S_PER_UNIT.get(unit.lower())


def each(texts: Sequence[str], read: Callable[[str], float]) -> Floats:
    """Most columns repeat a few texts, so each is read once."""
    values = {text: read(text) for text in dict.fromkeys(texts)}
    return np.fromiter(map(values.__getitem__, texts), np.float64, len(texts))


def where(texts: Sequence[str], test: Callable[[str], object]) -> Mask:
    return each(texts, lambda text: bool(test(text))).astype(np.bool_)


def is_quantity(text: str) -> bool:
    return bool(_meanings(text))


def may_be_serial_days(instants_s: Floats) -> bool:
    """Whether these look like dates that a spreadsheet saved as its own count of days."""
    return bool(_SERIAL_DAYS[0] < instants_s.min() <= instants_s.max() < _SERIAL_DAYS[1] and (instants_s % 1).any())


def _meanings(text: str) -> dict[str, tuple[float, str]]:
    """By each decimal mark that a cell could have, its number and its unit."""
    if not (match := _QUANTITY.fullmatch(text)):
        return {}
    sign, digits, exponent, unit = match.groups("")
    found = {}
    for mark, pattern in _DIGITS_BY_MARK.items():
        # Before an exponent, a mark never groups thousands.
        if pattern.fullmatch(digits) and (not exponent or mark in digits or digits.isdigit()):
            plain = "".join(c for c in digits if c.isdigit() or c == mark).replace(",", ".")
            found[mark] = float(sign + plain + exponent), unit
    return found


@dataclass
class ValueReader:
    """Reads the cells of one table, and learns from them how it writes numbers and dates."""

    table: Table
    has_dates: bool = False  # The layout's instants are all dates.
    is_whole: bool = False  # The layout has no fractions.
    is_day_first: bool | None = None
    is_utc: bool = False  # Dates with no zone are known to be in UTC.

    def __post_init__(self) -> None:
        self._marks: dict[int, set[str]] = defaultdict(set)  # by column, the decimal marks that it has shown
        self._searched: set[int | None] = set()  # columns that were looked ahead in; None for the order of dates
        self._first_instant = ""
        self.time_kind: str | None = None  # how the instants so far are written, such as LOCAL_DATE
        self.lacks_seconds: bool | None = None  # None until a date is seen

    @contextlib.contextmanager
    def stopping_at_ambiguity(self, date_step: str = "") -> Iterator[None]:
        """For a table that is read by chunks: gives the error the line of its cell."""
        try:
            yield
        except AmbiguousCellError as error:
            step = date_step if str(error).endswith(YEAR_FIRST) else ""
            raise self.table.source.error(f"{error}{step}", self.table.line_of(error.text)) from None

    def quantity(self, text: str, column: Column) -> tuple[float, str]:
        """A cell's number, and its own unit or else the heading's. Raises ValueError with the next step."""
        if not (found := self._number_and_unit(text, column)):
            raise ValueError(f"{quoted(text)} is not a number; write it like 1250 or 12.5")
        if not math.isfinite(found[0]):
            raise ValueError(f"{quoted(text)} is too large; check its exponent")
        return found[0], found[1] or column.unit

    def scaled(
        self, texts: Sequence[str], column: Column, factor_of: Callable[[str], float | None], bare_factor: float
    ) -> Floats:
        """Each number times the factor of its unit, or times `bare_factor` if it has none."""
        if (numbers := self._plain_numbers(texts, column)) is not None:
            return numbers * bare_factor
        # nvidia-smi ends every cell with the same unit.
        unit = texts[0].rpartition(" ")[2]
        if (factor := factor_of(unit)) and (joined := "\n".join(texts) + "\n").count(f" {unit}\n") == len(texts):
            numbers = self._plain_numbers(joined.split(f" {unit}\n")[:-1], column)
            if numbers is not None:
                return numbers * factor
        return each(texts, lambda text: self._scaled(text, column, factor_of, bare_factor))

    def counts(self, texts: Sequence[str], column: Column) -> Floats:
        return self.scaled(texts, column, lambda unit: _PER_COUNT_UNIT.get(unit.lower()), 1)

    def durations_s(self, texts: Sequence[str], column: Column, *, is_limit: bool = False) -> Floats:
        if (numbers := self._plain_numbers(texts, column)) is not None:
            return numbers * (seconds_per(column.unit) or 1)
        return each(texts, lambda t: MISSING if is_limit and t.lower() in _NO_LIMIT else self.duration_s(t, column))

    def duration_s(self, text: str, column: Column) -> float:
        if match := _CLOCK_DURATION.fullmatch(text):
            days, hours, minutes, seconds = match.groups("0")
            return int(days) * 86_400 + int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
        if text.lower() in NO_VALUE or is_quantity(text):
            return self._scaled(text, column, seconds_per, seconds_per(column.unit) or 1)
        if ":" in text and "-" not in text:  # 1:30 is 90 seconds to Slurm and 90 minutes to a spreadsheet.
            return UNREADABLE
        try:
            return parse_duration_s(text.replace(" ", ""))
        except ValueError:
            return UNREADABLE

    def instants_s(self, texts: Sequence[str], column: Column) -> Floats:
        numbers = self._plain_numbers(texts, column)
        if numbers is not None and not np.isnan(numbers).all():
            low, high = int(np.nanargmin(numbers)), int(np.nanargmax(numbers))
            scale = self._time_scale(numbers[low], column.unit)
            if scale and scale == self._time_scale(numbers[high], column.unit):
                self._check_time_kind(scale.kind, texts[low])
                return np.round((numbers - scale.origin) * scale.unit_s, scale.decimals)
        instants_s = self._iso_instants_s(texts)
        return each(texts, lambda text: self.instant_s(text, column)) if instants_s is None else instants_s

    def instant_s(self, text: str, column: Column) -> float:
        if text.lower() in NO_VALUE:
            return MISSING
        if found := self._number_and_unit(text, column):
            number, unit = found
            scale = self._time_scale(number, unit or column.unit)
            if not scale or (unit and not seconds_per(unit)):
                return UNREADABLE
            self._check_time_kind(scale.kind, text)
            return round((number - scale.origin) * scale.unit_s, scale.decimals)
        if not _CLOCK_DURATION.fullmatch(text) and (date := parse_date(text)):
            return self._date_s(text, date)
        # A date that does not exist, or is cut short, must not pass for Slurm's days-hours.
        seconds = UNREADABLE if re.fullmatch("[0-9]+-[0-9]+", text) else self.duration_s(text, column)
        if seconds >= 0:
            self._check_time_kind(_PLAIN_NUMBER, text)
        return seconds

    def _scaled(self, text: str, column: Column, factor_of: Callable[[str], float | None], bare_factor: float) -> float:
        if text.lower() in NO_VALUE:
            return MISSING
        number, unit = self._number_and_unit(text, column) or (UNREADABLE, "")
        factor = factor_of(unit) if unit else bare_factor
        return number * factor if factor else UNREADABLE

    def _number_and_unit(self, text: str, column: Column) -> tuple[float, str] | None:
        if text.isascii() and text.isdigit():
            return float(text), ""
        meanings = _meanings(text)
        if len(meanings) == 1:
            self._marks[column.position].update(meanings)
        if len(set(meanings.values())) <= 1:
            return next(iter(meanings.values()), None)
        (low, unit), (high, _) = sorted(meanings.values(), key=lambda meaning: abs(meaning[0]))
        if self.is_whole and not unit:
            return high, ""
        if mark := self._decimal_mark(column, has_point="." in text):
            return meanings[mark]
        raise AmbiguousCellError(text, f"could be {low:g} or {high:.0f}; write {low:.4f} or {high:.0f}")

    def _decimal_mark(self, column: Column, *, has_point: bool) -> str | None:
        """As its own column shows; else a point in a file with commas between cells; else as other figures show."""
        is_point_usual = has_point and self.table.separator in ", "
        marks = self._marks_in(column, looks_far=not is_point_usual)
        if not marks and is_point_usual:
            return "."
        if not marks:  # Only measured columns can tell: elsewhere, 1,3 may be a pair of circuits.
            marks.update(mark for other in self.table.measured for mark in self._marks_in(other, looks_far=True))
        return next(iter(marks)) if len(marks) == 1 else None

    def _marks_in(self, column: Column, *, looks_far: bool) -> set[str]:
        marks = self._marks[column.position]
        if column.position not in self._searched:
            self._searched.add(column.position)
            for chunk in self.table.upcoming():
                for meanings in map(_meanings, set(chunk.texts(column))):
                    if len(meanings) == 1:
                        marks.update(meanings)
                if marks or not looks_far:
                    break
        return marks

    def _plain_numbers(self, texts: Sequence[str], column: Column) -> Floats | None:
        """The numbers, if every cell is blank or has only digits and a decimal point."""
        if texts and texts[0][4:5] in ("-", "/"):
            return None
        joined = "\n".join(texts) + "\n"
        if joined.encode().replace(b"None", b"").replace(b"Unknown", b"").translate(None, b"0123456789.\n"):
            return None
        if "." in joined:
            if not re.search(r"\.[0-9]{3}\n", joined):
                self._marks[column.position].add(".")
            elif self.is_whole or self._decimal_mark(column, has_point=True) != ".":
                return None
        if "n" in joined or "\n\n" in joined or joined[0] == "\n":
            texts = list(map(dict.fromkeys(_USUAL_BLANKS, "nan").get, texts, texts))
        try:
            return np.fromiter(map(float, texts), np.float64, len(texts))
        except ValueError:
            return None

    def _iso_instants_s(self, texts: Sequence[str]) -> Floats | None:
        """The instants, if every cell is blank or an ISO date, and all have the same offset."""
        joined = "\n".join(map(dict.fromkeys(_USUAL_BLANKS, "NaT").get, texts, texts)) + "\n"
        if joined[4:5] == "/":  # as nvidia-smi writes it
            joined = joined.replace("/", "-")
        dated = len(texts) - joined.count("NaT\n")
        offset = match[1] if (match := _ISO_OFFSET.search(joined[:4096])) else ""
        if offset and joined.count(offset + "\n") == dated:
            joined = joined.replace(offset + "\n", "\n")
        shapes = set(joined[:-1].encode().translate(_ZEROS).split(b"\n"))  # A column has only a few.
        if not dated or joined.count("\n") != len(texts) or not all(map(_ISO_SHAPE.fullmatch, shapes)):
            return None
        try:
            instants = np.array(joined.split("\n")[:-1], "datetime64[us]")
        except ValueError:
            return None
        self._check_time_kind(_ZONED_DATE if offset else LOCAL_DATE, next(t for t in texts if t not in _USUAL_BLANKS))
        self.lacks_seconds = False
        shift_s = datetime.fromisoformat("1970-01-01T00:00:00" + (offset or "Z")).timestamp()
        return np.where(np.isnat(instants), MISSING, instants.astype(np.float64) / 1e6 + shift_s)

    def _time_scale(self, number: float, unit: str) -> _TimeScale | None:
        if unit_s := seconds_per(unit):
            return _TimeScale(_PLAIN_NUMBER, unit_s)
        if self.has_dates and _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]:
            return _TimeScale(LOCAL_DATE, 86_400, SPREADSHEET_EPOCH_DAYS, decimals=0)
        for name in ("milliseconds", "microseconds", "nanoseconds"):
            if EPOCH_S[0] < number * S_PER_UNIT[name] < EPOCH_S[1]:
                return _TimeScale(f"in {name} since 1970", S_PER_UNIT[name])
        return _TimeScale(_PLAIN_NUMBER, 1) if abs(number) < EPOCH_S[1] else None

    def _date_s(self, text: str, date: Date) -> float:
        by_order = date.instants_s
        if len(by_order) == 1 and None not in by_order:
            (is_day_first,) = by_order
            if self.is_day_first not in (None, is_day_first):
                first = "day" if is_day_first else "month"
                raise AmbiguousCellError(text, f"has the {first} first, unlike earlier dates; {YEAR_FIRST}")
            self.is_day_first = is_day_first
        elif self.is_day_first is None and len(set(by_order.values())) > 1:
            if None not in self._searched:
                self._searched.add(None)
                self.is_day_first = self._order_shown_later()
            if self.is_day_first is None:
                raise AmbiguousCellError(text, f"could have the day or the month first; {YEAR_FIRST}")
        self._check_time_kind(_ZONED_DATE if date.has_zone else LOCAL_DATE, text)
        self.lacks_seconds = self.lacks_seconds is not False and text.count(":") < 2
        return by_order.get(self.is_day_first) or next(iter(by_order.values()))

    def _order_shown_later(self) -> bool | None:
        """25/03/2026 shows that the day is first in 01/03/2026 too."""
        for chunk in self.table.upcoming():
            days = re.findall(r"\n[A-Za-z, ]*([0-9]{1,2}[-/][0-9]{1,2}[-/][0-9]{2,4})", "\n".join(["", *chunk.cells]))
            for date in map(parse_date, dict.fromkeys(days)):
                if date and len(date.instants_s) == 1:
                    return next(iter(date.instants_s))
        return None

    def _check_time_kind(self, kind: str, text: str) -> None:
        if self.is_utc and kind == LOCAL_DATE:
            kind = _ZONED_DATE
        if self.time_kind is None:
            self.time_kind, self._first_instant = kind, text
        if kind != self.time_kind:
            earlier = f"{quoted(self._first_instant)} is {self.time_kind}"
            raise AmbiguousCellError(text, f"is {kind}, but {earlier}; write all times in one way")
