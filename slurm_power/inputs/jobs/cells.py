"""Columns of text into counts, durations and instants."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

import numpy as np

from slurm_power.inputs import QUANTITY, readings_of, tidy
from slurm_power.inputs.jobs import dates
from slurm_power.inputs.jobs.batch import MISSING, UNREADABLE, each
from slurm_power.inputs.jobs.trace import Floats
from slurm_power.text import quoted
from slurm_power.units import parse_duration_s

S_PER_UNIT = {
    word: seconds
    for seconds, words in (
        (1e-9, "ns nanoseconds"),
        (1e-6, "us \u00b5s \u03bcs usec microseconds"),
        (1e-3, "ms msec millis milliseconds"),
        (1.0, "s sec secs second seconds"),
        (60.0, "m min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86_400.0, "d day days"),
    )
    for word in words.split()
}
NO_VALUE = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "(null)", "\\n", "none", "unknown"}
_NO_LIMIT = {"unlimited", "infinite", "infinity", "inf", "partition_limit", "invalid", "-1"}
_NO_TIME = dict.fromkeys(("", "None", "Unknown"), "NaT")
_NO_NUMBER = dict.fromkeys(("", "None", "Unknown"), "nan")
# These match shapes, in which every digit is 0. `1.234` is left out of the first: its point may group thousands.
_PLAIN = re.compile(rb"0{1,19}(?:\.(?:0{1,2}|0{4,}))?|nan")
_PLAIN_WITH_POINT = re.compile(rb"0{1,19}(?:\.0+)?|nan")
_ISO = re.compile(rb"0000-00-00[T ]00:00:00(?:\.0{1,9})?|NaT")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_OFFSET = re.compile(r":[0-9]{2}(?:\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])\n")
_CLOCK = re.compile(r"(?:([0-9]{1,5})(?:-| days?,? ))?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:[.,][0-9]{1,9})?)")
_SPREADSHEET_EPOCH_DAYS = 25_569
_EPOCH_S = (6e8, 4.2e9)  # 1989 to 2103
_SERIAL_DAYS = (32_874, 73_051)  # 1990 to 2100


class MixedError(ValueError):
    """A cell is written in a way that contradicts the earlier ones."""

    def __init__(self, text: str, why: str) -> None:
        super().__init__(f"{quoted(text)} {why}")
        self.text = text


def cleaned(texts: Sequence[str]) -> list[str]:
    return list(map(str.strip if "".join(texts).isascii() else tidy, texts))


def _all_have_shape(lines: str, shape: re.Pattern[bytes]) -> bool:
    """A column has only a few shapes, so this is far faster than matching each cell."""
    return all(map(shape.fullmatch, set(lines[:-1].encode().translate(_ZEROS).split(b"\n"))))


class Style:
    """Reads one file's cells, and learns from them how it writes numbers and dates.

    A cell with two readings, such as 01/02/2024 or 1,234, is put in `doubt` until another cell settles the matter.
    `has_dates` and `is_whole` are for layouts whose instants are all dates, and whose numbers have no fractions.
    """

    def __init__(self, separator: str, *, has_dates: bool = False, is_whole: bool = False) -> None:
        self.doubt: tuple[str, str] | None = None  # the text, and what it could be
        self.lacks_seconds: bool | None = None  # None until a date is seen
        self._has_dates = has_dates
        self._is_whole = is_whole
        self._usual_marks = {"."} if separator in ", " and not is_whole else set()
        self._marks: set[str] = set()
        self._is_day_first: bool | None = None
        self._clock: tuple[str, str] | None = None  # the kind of the first instant, and its text

    @property
    def learned(self) -> object:
        return frozenset(self._marks), self._is_day_first

    @property
    def clock(self) -> str | None:
        """How the instants so far are written, such as `dates.LOCAL`."""
        return self._clock[0] if self._clock else None

    def counts(self, texts: Sequence[str]) -> Floats:
        plain = self._plain(texts)
        return each(texts, self._count) if plain is None else plain

    def durations_s(self, texts: Sequence[str], unit_s: float, *, is_limit: bool = False) -> Floats:
        plain = self._plain(texts)
        if plain is not None:
            return plain * unit_s
        return each(texts, lambda t: MISSING if is_limit and t.lower() in _NO_LIMIT else self._duration_s(t, unit_s))

    def instants_s(self, texts: Sequence[str], unit_s: float | None) -> Floats:
        instants_s = self._plain_instants_s(self._plain(texts), unit_s, texts.__getitem__)
        if instants_s is None:
            instants_s = self._iso(texts)
        return each(texts, lambda text: self._instant_s(text, unit_s)) if instants_s is None else instants_s

    def _plain_instants_s(
        self, plain: Floats | None, unit_s: float | None, text_at: Callable[[int], str]
    ) -> Floats | None:
        if plain is not None and not np.isnan(plain).all():
            low, high = int(np.nanargmin(plain)), int(np.nanargmax(plain))
            scale = self._scale(plain[low], unit_s)
            if scale and scale == self._scale(plain[high], unit_s):
                self._see_clock(scale[0], text_at(low))
                return np.round((plain + scale[2]) * scale[1], scale[3])
        return None

    def _plain(self, texts: Sequence[str]) -> Floats | None:
        if texts and texts[0][4:5] in ("-", "/"):
            return None
        joined = "\n".join(texts) + "\n"
        if "n" in joined or "\n\n" in joined or joined[0] == "\n":
            texts = list(map(_NO_NUMBER.get, texts, texts))
            joined = "\n".join(texts) + "\n"
        pattern = _PLAIN_WITH_POINT if (self._marks or self._usual_marks) == {"."} else _PLAIN
        if joined.count("\n") != len(texts) or not _all_have_shape(joined, pattern):
            return None
        if "." in joined:
            self._marks.add(".")
        return np.fromiter(map(float, texts), np.float64, len(texts))

    def _iso(self, texts: Sequence[str]) -> Floats | None:
        joined = "\n".join(map(_NO_TIME.get, texts, texts)) + "\n"
        if joined[4:5] == "/":  # as nvidia-smi writes it
            joined = joined.replace("/", "-")
        dated = len(texts) - joined.count("NaT\n")
        zone = match[1] if (match := _OFFSET.search(joined[:4096])) else ""
        if zone and joined.count(zone + "\n") == dated:
            joined = joined.replace(zone + "\n", "\n")
        if not dated or joined.count("\n") != len(texts) or not _all_have_shape(joined, _ISO):
            return None
        try:
            instants = np.array(joined.split("\n")[:-1], "datetime64[us]")
        except ValueError:
            return None
        self._see_clock(dates.ZONED if zone else dates.LOCAL, next(text for text in texts if text not in _NO_TIME))
        self.lacks_seconds = False
        shift_s = dates.epoch_s(datetime.fromisoformat("1970-01-01T00:00:00" + zone))
        return np.where(np.isnat(instants), MISSING, instants.astype(np.float64) / 1e6 + shift_s)

    def _quantity(self, text: str) -> tuple[float, str] | None:
        match = QUANTITY.fullmatch(text)
        if not match or not (readings := readings_of(match[2])):
            return None
        if len(readings) == 1:
            self._marks.update(readings)
        elif match[3]:
            # Before an exponent, a mark never groups thousands.
            readings = {".": min(readings.values(), key=float)}
        elif self._is_whole and not match[4]:
            readings = {".": max(readings.values(), key=float)}
        elif len(set(readings.values())) > 1:
            marks = self._marks or (self._usual_marks if "." in match[2] else set())
            if len(marks) != 1:
                low, high = sorted(readings.values(), key=float)
                self.doubt = self.doubt or (text, f"could be {float(low):g} or {high}; write {low}0 or {high}")
                return MISSING, ""
            readings = {mark: readings[mark] for mark in marks}
        return float(match[1] + readings.popitem()[1] + (match[3] or "")), match[4].lower()

    def _count(self, text: str) -> float:
        if text.lower() in NO_VALUE:
            return MISSING
        number, unit = self._quantity(text) or (UNREADABLE, "")
        # sacct writes 1,024 nodes as 1K.
        return number * 1024 if unit == "k" else number if unit in ("", "gpu", "gpus", "node", "nodes") else UNREADABLE

    def _duration_s(self, text: str, unit_s: float) -> float:
        if match := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = match.groups("0")
            return int(days) * 86_400 + int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
        if text.lower() in NO_VALUE:
            return MISSING
        if quantity := self._quantity(text):
            number, unit = quantity
            return UNREADABLE if unit and unit not in S_PER_UNIT else number * S_PER_UNIT.get(unit, unit_s)
        # 1:30 is 90 seconds to Slurm and 90 minutes to a spreadsheet.
        if ":" in text and "-" not in text:
            return UNREADABLE
        try:
            return parse_duration_s(text.replace(" ", ""))
        except ValueError:
            return UNREADABLE

    def _scale(self, number: float, unit_s: float | None) -> tuple[str, float, float, int] | None:
        """What kind of instant a number is: its name, seconds per unit, what to add first, and decimals to keep."""
        if unit_s:
            return "a number", unit_s, 0, 6
        if self._has_dates and _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]:
            return dates.LOCAL, 86_400, -_SPREADSHEET_EPOCH_DAYS, 0
        for kind, per_unit_s in (("milliseconds", 1e-3), ("microseconds", 1e-6), ("nanoseconds", 1e-9)):
            if _EPOCH_S[0] < number * per_unit_s < _EPOCH_S[1]:
                return f"in {kind} since 1970", per_unit_s, 0, 6
        return None if number < 0 or number > _EPOCH_S[1] else ("a number", 1, 0, 6)

    def _instant_s(self, text: str, unit_s: float | None) -> float:
        if text.lower() in NO_VALUE:
            return MISSING
        if readings := dates.readings_of(text):
            return self._date_s(text, readings)
        if quantity := self._quantity(text):
            number, unit = quantity
            scale = self._scale(number, S_PER_UNIT.get(unit, unit_s))
            if not scale or (unit and unit not in S_PER_UNIT):
                return UNREADABLE
            if not np.isnan(number):
                self._see_clock(scale[0], text)
            return round((number + scale[2]) * scale[1], scale[3])
        # A date that does not exist, or is cut short, must not pass for Slurm's days-hours.
        seconds = UNREADABLE if re.fullmatch("[0-9]+-[0-9]+", text) else self._duration_s(text, 1)
        if seconds >= 0:
            self._see_clock("a number", text)
        return seconds

    def _date_s(self, text: str, readings: dict[bool | None, datetime]) -> float:
        if len(readings) == 1 and None not in readings:
            (is_day_first,) = readings
            if self._is_day_first not in (None, is_day_first):
                first = "day" if is_day_first else "month"
                raise MixedError(text, f"has the {first} first, unlike earlier dates; {dates.YEAR_FIRST}")
            self._is_day_first = is_day_first
        elif len(set(readings.values())) > 1 and self._is_day_first is None:
            self.doubt = self.doubt or (text, f"could have the day or the month first; {dates.YEAR_FIRST}")
        instant = readings.get(self._is_day_first) or next(iter(readings.values()))
        self._see_clock(dates.ZONED if instant.tzinfo else dates.LOCAL, text)
        self.lacks_seconds = self.lacks_seconds is not False and not instant.second and text.count(":") < 2
        return dates.epoch_s(instant)

    def _see_clock(self, kind: str, text: str) -> None:
        self._clock = self._clock or (kind, text)
        if kind != self._clock[0]:
            earlier = f"{quoted(self._clock[1])} is {self._clock[0]}"
            raise MixedError(text, f"is {kind}, but {earlier}; write all times in one way")


def may_be_serial_days(instants_s: Floats) -> bool:
    """Whether these look like dates that a spreadsheet saved as its own count of days."""
    return bool(_SERIAL_DAYS[0] < instants_s.min() <= instants_s.max() < _SERIAL_DAYS[1] and (instants_s % 1).any())
