"""Dates as programs and spreadsheets write them, and their time zones."""

import functools
import math
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from slurm_power.text import quoted

YEAR_FIRST = "write the year first, like 2026-03-01 08:00:05"
_QUARTER_S = 900  # Every zone's offset changes on a quarter hour.
YEAR_2200_S = 7.3e9
_CLOCK = re.compile(r"(?<![0-9+:])([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9](?:[.,][0-9]{1,9})?))?(?![0-9:])")
_YEAR_LAST = re.compile(r"(?:[A-Z]+,? )?([0-9]{1,2})([-/. ]) ?([0-9]{1,2})\2 ?([0-9]{2,4})(?![0-9])")
# Only abbreviations with one meaning. CST, IST and BST each have several.
_ZONE_HOURS = {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9, "EST": -5, "EDT": -4, "CDT": -5}
_ZONE_HOURS |= {"MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class Date(NamedTuple):
    # Seconds since 1970, by whether the day stands before the month; under None if that is no question.
    # A date with no zone is read as if in UTC, so that differences do not depend on where the file is read.
    instants_s: dict[bool | None, float]
    has_zone: bool


def parse_date(text: str) -> Date | None:
    """dateutil takes 0.1 ms for a date, so it reads each hour only once, and the minutes are added afterwards."""
    if len(text) > 64:
        return None
    past_hour_s = 0.0
    if clock := _CLOCK.search(text):
        past_hour_s = 60 * int(clock[2]) + float((clock[3] or "0").replace(",", "."))
        text = f"{text[: clock.end(1)]}:00:00{text[clock.end() :]}"
    if not (hour := _parse_whole(text)):
        return None
    return Date({order: start_s + past_hour_s for order, start_s in hour.instants_s.items()}, hour.has_zone)


@functools.lru_cache(maxsize=2**14)
def _parse_whole(text: str) -> Date | None:
    # dateutil would take GMT+1 for one hour west, as POSIX does.
    text = re.sub(r"(?:UTC|GMT)(?=[+-])|(?<=[0-9]{4}) [A-Z]{3,4}$|日", " ", text.upper())
    text = re.sub("[年月]", "-", text)
    orders: list[bool | None] = [None]
    if match := _YEAR_LAST.match(text):
        if len(match[4]) == 2 and match[2] in "- ":  # 24-03-01 may as well have the year first.
            return None
        orders = [True] if match[2] == "." else [True, False]
    instants_s, has_zone = {}, False
    for is_day_first in orders:
        try:
            # A part that the text lacks comes from the default, so two defaults give two results.
            instant, again = (
                parser.parse(text, default=default, dayfirst=bool(is_day_first), tzinfos=_zone_of_date)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
            )
            instant_s = instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
        except (ValueError, ArithmeticError):
            continue
        # Where the order asked for is impossible, dateutil silently takes the other.
        if instant == again and (not match or instant.day == int(match[1 if is_day_first else 3])):
            instants_s[is_day_first if len(orders) > 1 else None] = instant_s
            has_zone = instant.tzinfo is not None
    return Date(instants_s, has_zone) if instants_s else None


def _zone_of_date(name: str | None, offset_s: int | None) -> tzinfo | None:
    if offset_s is not None:
        return timezone(timedelta(seconds=offset_s))
    if name and name not in _ZONE_HOURS:
        raise ValueError(name)
    return timezone(timedelta(hours=_ZONE_HOURS[name])) if name else None


def parse_zone(text: str) -> tzinfo:
    if match := re.fullmatch(r"(?i)(?:utc|gmt|z)?(?:([+-])([01]?[0-9])(?::?(00|15|30|45))?)?", text.strip() or "?"):
        sign, hours, minutes = match.groups("0")
        return timezone(timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1))
    try:
        return zoneinfo.ZoneInfo(text.strip())
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{quoted(text)} is not a time zone; write it like Europe/Berlin, UTC or -07:00") from None


def parse_written_zone(text: str) -> tzinfo:
    """In a file, CET means beside a date what it means within one."""
    return timezone(timedelta(hours=_ZONE_HOURS[text])) if text in _ZONE_HOURS else parse_zone(text)


def in_zone(wall_s: NDArray[np.float64], zone: tzinfo | None) -> NDArray[np.float64]:
    """Places dates that were read as if in UTC in a zone, or with None in this host's.

    An hour that the clocks repeat or skip gives NaN, since its samples cannot be placed.
    """
    quarters, which = np.unique(np.clip(wall_s, 2 * 86_400, YEAR_2200_S) // _QUARTER_S, return_inverse=True)

    def shift_s(start_s: float) -> float:
        wall = datetime.fromtimestamp(start_s, UTC).replace(tzinfo=zone)
        first, second = (wall.replace(fold=fold).timestamp() for fold in (0, 1))
        return first - start_s if first == second else np.nan

    placed_s: NDArray[np.float64] = wall_s + np.array([shift_s(n * _QUARTER_S) for n in quarters.tolist()])[which]
    return placed_s


def as_local(wall_s: float) -> float:
    """Places one date that was read as if in UTC in this host's zone, which is what -S and -E mean."""
    return datetime.fromtimestamp(wall_s, UTC).replace(tzinfo=None).timestamp() if math.isfinite(wall_s) else wall_s
