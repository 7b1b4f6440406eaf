"""One device's draw, budget and cap, picked out of dimmerd's minutes. No I/O."""

import contextlib
import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from slurm_power.history.power_packing import unpack_figures, unpack_limits, unpack_names
from slurm_power.history.records import PowerMinute


class Point(NamedTuple):
    """One device in one minute. None is unknown."""

    time: float  # since the epoch
    draw_w: int | None
    peak_w: int | None
    budget_w: int | None
    cap_w: int | None


def whole_w(watts: float) -> int | None:
    return round(float(watts)) if math.isfinite(watts) else None


def series(minutes: Iterable[PowerMinute], device: str) -> list[Point]:
    """One device's points. A minute that is damaged, or from before the device was in the tree, leaves a gap."""

    @cache
    def locate(packed: bytes) -> tuple[list[int], int]:
        """The indices of its total watts, one for each feed that may be lost, and the number of all ratings."""
        names = unpack_names(packed)
        return [at for at, name in enumerate(names) if name.partition(" without ")[0] == device], len(names)

    points = []
    for minute in minutes:
        with contextlib.suppress(ValueError):
            positions, count = locate(minute.names)
            if positions:
                points.append(_point(minute, positions, count))
    return points


def _point(minute: PowerMinute, positions: list[int], count: int) -> Point:
    figures = unpack_figures(minute.figures, count)
    worst = max(positions, key=lambda at: whole_w(figures.peak_w[at]) or 0)
    try:
        budget_w, cap_w = (whole_w(row[worst]) for row in unpack_limits(minute.limits, count))
    except ValueError:
        budget_w = cap_w = None
    return Point(60 * minute.minute, whole_w(figures.p70_w[worst]), whole_w(figures.peak_w[worst]), budget_w, cap_w)
