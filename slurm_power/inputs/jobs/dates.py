"""Dates as programs and spreadsheets write them."""

import contextlib
import re
from datetime import UTC, datetime

LOCAL = "a date with no time zone"
ZONED = "a date with a time zone"
YEAR_FIRST = "write the year first, like 2026-03-01 08:00:05"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(?P<a>[0-9]{1,4}|[a-z]{3,9})(?P<mark>[-/. ]) ?(?P<b>[0-9]{1,2}|[a-z]{3,9}),?(?P=mark) ?(?P<c>[0-9]{1,4})"
    r"(?:(?:t|,? +)(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]{1,9})?)?) ?(?P<half>[ap]m)?"
    r" ?(?:utc|gmt)??(?P<zone>z|utc|gmt|[+-][0-9]{2}(?::?[0-9]{2})?)?)?"
)


def epoch_s(instant: datetime) -> float:
    """With no zone, as if in UTC: only differences matter, and they must not depend on where the file is read."""
    return (instant if instant.tzinfo else instant.replace(tzinfo=UTC)).timestamp()


def readings_of(text: str) -> dict[bool | None, datetime]:
    """What a text could mean, by whether the day stands before the month; under None if that is no question."""
    match = _DATE.fullmatch(text.lower())
    if not match or (match["half"] and not 1 <= int(match["hour"]) <= 12):
        return {}
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    zone = match["zone"] or ""
    time = f"{hour:02}{match['rest'] or ':00'}{'Z' if zone.isalpha() else zone}"
    readings = {}
    for is_day_first, (year, month, day) in _orders(match["a"], match["b"], match["c"], match["mark"]).items():
        with contextlib.suppress(ValueError):
            number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
            century = "20" if len(year) == 2 else ""
            readings[is_day_first] = datetime.fromisoformat(f"{century}{year}-{number:02}-{int(day):02}T{time}")
    return readings


def _orders(a: str, b: str, c: str, mark: str) -> dict[bool | None, tuple[str, str, str]]:
    if a.isalpha():
        return {None: (c, a, b)}
    if len(a) == 4:
        return {None: (a, b, c)}
    if b.isalpha() or mark == ".":
        return {None: (c, b, a)}
    # 24-03-01 may as well have the year first.
    return {} if len(c) == 2 and mark != "/" else {True: (c, b, a), False: (c, a, b)}
