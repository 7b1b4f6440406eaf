"""Cells into watts, and into seconds since the epoch."""

import re
import zoneinfo
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np

from slurm_power.inputs import Column
from slurm_power.inputs.jobs.batch import MISSING, UNREADABLE, each
from slurm_power.inputs.jobs.cells import NO_VALUE, Style
from slurm_power.inputs.jobs.columns import Chunk
from slurm_power.inputs.jobs.dates import YEAR_FIRST
from slurm_power.inputs.jobs.trace import Floats
from slurm_power.inputs.series.layout import w_per
from slurm_power.text import quoted

_NO_READING = {*NO_VALUE, "[n/a]", "undefined", "no reading", "no data"}
_PLAIN_WITH_UNIT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,2})?) ?([kK]?W)")
_QUARTER_S = 900  # Every zone's offset changes on a quarter hour.
_YEAR_2200 = 7.3e9


class PowerStyle(Style):
    def __init__(self, separator: str, is_day_first: bool | None) -> None:
        super().__init__(separator)
        self._is_day_first = is_day_first
        self.has_units = False  # in the cells

    def numbers(self, chunk: Chunk, column: Column) -> Floats | None:
        """Those that the chunk has read already, unless this file has shown decimal commas."""
        numbers = None if "," in self._marks else chunk.numbers(column)
        if numbers is not None and not self._marks and (numbers != np.floor(numbers)).any():
            self._marks.add(".")
        return numbers

    def read_instants_s(self, chunk: Chunk, column: Column, unit_s: float | None) -> Floats | None:
        if (numbers := self.numbers(chunk, column)) is None:
            return None
        return self._plain_instants_s(numbers, unit_s, lambda row: f"{numbers[row]:.15g}")

    def instants_s(self, texts: Sequence[str], unit_s: float | None) -> Floats:
        instants_s = super().instants_s(texts, unit_s)
        if self.doubt and self.doubt[1].endswith(YEAR_FIRST):
            self.doubt = self.doubt[0], f"{self.doubt[1]}, or give --dates dmy or --dates mdy"
        return instants_s

    def watts(self, texts: Sequence[str], w_per_unit: float) -> Floats:
        plain = self._plain(texts)
        return each(texts, lambda text: self._watts(text, w_per_unit)) if plain is None else plain * w_per_unit

    def _watts(self, text: str, w_per_unit: float) -> float:
        if match := _PLAIN_WITH_UNIT.fullmatch(text):
            self.has_units = True
            return float(match[1]) * (w_per(match[2]) or UNREADABLE)
        if text.lower() in _NO_READING:
            return MISSING
        number, unit = self._quantity(text) or (UNREADABLE, "")
        if not unit:
            return number * w_per_unit
        self.has_units, factor = True, w_per(text[-len(unit) :])
        return number * factor if factor else UNREADABLE


def parse_zone(text: str) -> tzinfo:
    if match := re.fullmatch(r"(?i)(?:utc|gmt|z)?(?:([+-])([01]?[0-9])(?::?(00|15|30|45))?)?", text.strip() or "?"):
        sign, hours, minutes = match.groups("0")
        return timezone(timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1))
    try:
        return zoneinfo.ZoneInfo(text.strip())
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{quoted(text)} is not a time zone; write it like Europe/Berlin, UTC or -07:00") from None


def in_zone(wall_s: Floats, zone: tzinfo | None) -> Floats:
    """From times that were read as if in UTC. No zone means this host's.

    An hour that the clocks repeat or skip gives NaN, since its samples cannot be placed.
    """
    quarters, which = np.unique(np.clip(wall_s, 2 * 86_400, _YEAR_2200) // _QUARTER_S, return_inverse=True)

    def shift_s(start_s: float) -> float:
        wall = datetime.fromtimestamp(start_s, UTC).replace(tzinfo=zone)
        first, second = (wall.replace(fold=fold).timestamp() for fold in (0, 1))
        return first - start_s if first == second else MISSING

    placed_s: Floats = wall_s + np.array([shift_s(quarter * _QUARTER_S) for quarter in quarters.tolist()])[which]
    return placed_s
