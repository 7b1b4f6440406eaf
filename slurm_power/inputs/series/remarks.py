"""What a power series says about its readings: their unit or zone in a title, and their zone or quality in a column."""

import re
from collections.abc import Collection
from datetime import tzinfo

import numpy as np

from slurm_power.inputs.dates import in_zone, parse_written_zone
from slurm_power.inputs.series.series import Array
from slurm_power.inputs.table import Chunk, Column, Table, heading_key, tidy
from slurm_power.inputs.values import NO_VALUE, each, watts_per
from slurm_power.text import quoted

_UNIT_IS = r"(?:\b(?:units?|uom|einheit|unité|unidad)|单位)(?: of measure\w*)?\W+"
_STATED_UNIT = re.compile(rf"(?:{_UNIT_IS}|\b(?:values|readings|power|load|figures)(?: are)? in )(\w+)\W*$", re.I)
# After a number, as in `Rated 20 kW`, a unit is that number's own.
_HINT_OF_UNIT = re.compile(
    rf"(?i){_UNIT_IS}(?:[av]\b|va\b|wh\b|%|[x*]?[0-9.,]+ ?k?w)"
    r"|\b(?:multiplier|scal(?:e|ing)(?: factor)?)\W+(?!1\b)[0-9]"
    r"|(?<![0-9] )(?<![^\W_])(?:[km]wh?|kvar?|(?:kilo|mega|milli)watts?|amps|amperes|квт|千瓦)(?![^\W_])"
)
_ZONE = r"time ?zone(?: ?name)?|tz|(?:utc|gmt|tz|time ?zone) ?offset|zeitzone|时区"
_QUALITY = re.compile(r"(.*?)(quality|status|state|valid(?:ity)?|flags?|qc)(?:code|flag)?")
_OF_ALL_READINGS = re.compile(r"(?:is|data|reading|value|sample|meter|sensor|power|comms?|communication|opc)*")
_BAD = re.compile(
    r"(?:bad|invalid|stale|uncertain|suspect|questionable|estimated|interpolated|substituted|missing|timeout|offline"
    r"|unreachable|unavailable|notvalid|comms?(?:loss|lost|fail|error)).*"
)
# An alarm is about the load, and its readings are the very ones that matter.
_GOOD = re.compile(
    r"ok(?:ay)?|good|valid|normal|actual|measured|192|on|off|online|up|active|enabled|present|success|idle|busy|running"
    r"|alloc(?:ated)?|mixed|(?:high|low|upper|lower|near|non)*(?:warn(?:ing)?|critical|alarm|overload)"
)
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def _titles(table: Table) -> list[tuple[int, str]]:
    lines = table.source.head.split("\n")[: table.headings.line - 1]
    return [(number, tidy(line[:1000]).strip(',;|" ')) for number, line in enumerate(lines, 1)]


def unit_of_titles(table: Table) -> str:
    """For readings that have no unit of their own."""
    unit = ""
    for line, title in _titles(table):
        match = _STATED_UNIT.search(title)
        stated = match[1] if match and watts_per(match[1]) else ""
        is_second = stated and unit and watts_per(stated) != watts_per(unit)
        if is_second or _HINT_OF_UNIT.search(title[: match.start()] if match and stated else title):
            why = f"{quoted(title)} may give the readings' unit; write W, kW or MW in each heading, as in Power (kW)"
            raise table.source.error(why, line)
        unit = stated or unit
    return unit


def zone_of_titles(table: Table) -> tzinfo | None:
    for line, title in _titles(table):
        if match := re.search(rf'(?i)\b(?:{_ZONE})"? *[:=,;\t][\s",;]*([^,;"]+)', title):
            try:
                return parse_written_zone(match[1])
            except ValueError as error:
                raise table.source.error(f"{error}, or give --timezone", line) from None
    return None


def holds_zones(column: Column, cells: Collection[str]) -> bool:
    """A bare `zone` may as well be a part of the hall."""
    if column.name in ("zone", "offset"):
        zone = r"UTC|GMT|[A-Z]{1,2}[ESD]T|(?:UTC|GMT)?[+-][0-9]{2}:?[0-9]{2}|[A-Z][a-z]{3,}/[A-Z][a-z][\w/]+"
        return bool(cells) and all(re.fullmatch(zone, cell) for cell in cells)
    return bool(cells) and re.fullmatch(_ZONE, column.name) is not None


def in_own_zones(wall_s: Array, table: Table, chunk: Chunk, column: Column, is_used: Array) -> Array:
    """Places each row's date in the zone that its cell names."""
    texts, placed_s = np.array(chunk.texts(column), object), wall_s.copy()
    for text in dict.fromkeys(texts[is_used]):
        rows = texts == text
        try:
            placed_s[rows] = in_zone(wall_s[rows], parse_written_zone(text))
        except ValueError as error:
            why = f"{error}, or remove the column {quoted(column.heading)} and give --timezone"
            raise table.source.error(why, chunk.lines[int(np.argmax(rows & is_used))]) from None
    return placed_s


def holds_quality(column: Column) -> bool:
    return not watts_per(column.unit) and "{" not in column.heading and _QUALITY.fullmatch(column.name) is not None


class Quality:
    """A column such as `Status` or `rack1 quality`, which says which readings to trust."""

    def __init__(self, table: Table, column: Column, watts: Collection[Column]) -> None:
        self._table, self.column = table, column
        subject, self._word = _QUALITY.findall(column.name)[0]
        is_of_all = bool(_OF_ALL_READINGS.fullmatch(subject))
        own = re.compile(rf"{re.escape(subject)}(?![0-9])")
        self.covers = np.array([is_of_all or bool(own.match(heading_key(other.heading))) for other in watts])
        self._first: str | None = None

    def distrusted(self, chunk: Chunk, has_reading: Array) -> Array:
        """Like `has_reading`, it has a row for each of the chunk's, and a column for each column of watts."""
        covered: Array = has_reading & self.covers
        is_good = each(chunk.texts(self.column), self._is_good)
        if (is_unclear := np.isnan(is_good) & covered.any(axis=1)).any():
            row = int(np.argmax(is_unclear))
            why = f"{chunk.shown(row, self.column)} may mark a reading as bad"
            raise self._table.source.error(f"{why}; write good or bad there, or remove the column", chunk.lines[row])
        is_bad: Array = (is_good == 0)[:, None]
        return covered & is_bad

    def _is_good(self, text: str) -> float:
        """NaN if that is not clear."""
        key = heading_key(text)
        if self._word.startswith("valid") and key in _TRUTHS:
            return _TRUTHS[key]
        if _BAD.fullmatch(key):
            return False
        self._first = key if self._first is None else self._first
        is_same_code = key == self._first and key in _TRUTHS  # One that never changes singles out no reading.
        is_harmless = text.lower() in NO_VALUE or self._word == "state" or is_same_code
        return True if is_harmless or _GOOD.fullmatch(key) else np.nan
