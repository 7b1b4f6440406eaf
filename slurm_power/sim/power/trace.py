"""A recorded power trace, as the shape of every job's load."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.inputs import Column, Row, Sheet, read_sheet
from slurm_power.sim.power.load import load_for
from slurm_power.text import quoted

MIN_S = 10
MAX_S = 31 * 86_400
MAX_NODE_S = 50_000_000
_NAMES = {
    "time": ("t", "timestamp", "date time", "seconds", "elapsed"),
    "watts": ("power", "total", "total power", "draw", "power draw", "load", "w", "kw"),
    "node": ("host", "hostname", "node name"),
}
_MISSED = {"", "-", "nan", "null", "n/a", "[n/a]", "#n/a"}
_S_PER_UNIT = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "min": 60, "minutes": 60, "h": 3600}
_W_PER_UNIT = {"": 1, "w": 1, "watt": 1, "watts": 1, "va": 1, "kw": 1e3, "kva": 1e3, "mw": 1e6}
_EPOCH_MS_FROM = 1e11  # as seconds, that would be after the year 5000


@dataclass(frozen=True, eq=False)
class Trace:
    power: Floats  # for each second, as a share of the peak

    def load(self, rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
        """Each job enters the trace at a second of its own, and goes round."""
        return load_for(self.power.take(np.arange(seconds) + rng.integers(len(self.power)), mode="wrap"), idle_share)


def read_trace(path: Path) -> Trace:
    """With a column `node`, the nodes are added up over the time that they all cover."""
    sheet = read_sheet(path, _NAMES, required=("time", "watts"))
    series = _series(sheet)
    late, early = max(series, key=lambda n: series[n][0, 0]), min(series, key=lambda n: series[n][-1, 0])
    first_s, span_s = series[late][0, 0], series[early][-1, 0] - series[late][0, 0]
    longest_s = min(MAX_S, MAX_NODE_S // len(series))
    if not MIN_S <= span_s <= longest_s:
        what = "the trace covers" if late == early else f"nodes {quoted(late)} and {quoted(early)} share"
        step = f"give {MIN_S} to {longest_s:,} s, and put the times' unit in the heading, as in t_ms"
        raise sheet.error([(sheet.heading_line, f"{what} {max(0, span_s):,.0f} s; {step}")])
    total_w = np.zeros(int(span_s))
    for samples in series.values():
        times_s, watts = samples.T
        # A sample holds until the next. Interpolating would soften the very steps that a controller must meet.
        energy_j = np.concatenate([[0], np.cumsum(watts[:-1] * np.diff(times_s))])
        total_w += np.diff(np.interp(np.arange(len(total_w) + 1), times_s - first_s, energy_j))
    if total_w.max() <= 0:
        raise sheet.error([(sheet.heading_line, "the power is 0 throughout; is it the right column?")])
    return Trace(total_w / total_w.max())


def _series(sheet: Sheet) -> dict[str, Floats]:
    """By node, rows of seconds and watts in order of time."""
    time, power, node = map(sheet.column, _NAMES)
    assert time
    assert power
    found: dict[str, dict[float, float]] = defaultdict(dict)
    mistakes = []
    for row in sheet.rows:
        if row.text(power).lower() in _MISSED:
            continue
        try:
            if node and not row.text(node):
                raise ValueError(f"{quoted(node.heading)} is empty; name the node in every row")
            time_s, watts = _time_s(sheet, row, time), _watts(sheet, row, power)
            if found[row.text(node)].setdefault(time_s, watts) != watts:
                step = "give times to the second, and several sources a column headed node"
                raise ValueError(f"{quoted(row.text(time))} has two different readings; {step}")
        except ValueError as error:
            mistakes.append((row.line, str(error)))
    if mistakes or not found:
        raise sheet.error(mistakes or [(sheet.heading_line, f"{quoted(power.heading)} is empty; fill it in")])
    return {name: np.array(sorted(samples.items())) for name, samples in found.items()}


def _time_s(sheet: Sheet, row: Row, column: Column) -> float:
    text = row.text(column)
    if ":" in text or not text:
        with contextlib.suppress(ValueError, OverflowError):
            # Year first, with slashes, is how nvidia-smi writes it.
            instant = datetime.fromisoformat(text.replace("/", "-").upper().removesuffix(" UTC"))
            return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()
        raise ValueError(f"{quoted(text)} is not a time; write seconds, or the year first, like 2026-03-01 08:00:05")
    number, unit = sheet.quantity(row, column)
    unit = unit.lower() or ("ms" if number > _EPOCH_MS_FROM else "s")
    if unit not in _S_PER_UNIT:
        raise ValueError(f"{quoted(unit)} is not a unit of time; use ms, s, min or h")
    return number * _S_PER_UNIT[unit]


def _watts(sheet: Sheet, row: Row, column: Column) -> float:
    number, unit = sheet.quantity(row, column)
    if unit.lower() not in _W_PER_UNIT:
        raise ValueError(f"{quoted(unit)} is not a unit of power; use W, kW or MW")
    if not 0 <= number < 1e12:
        raise ValueError(f"{quoted(row.text(column))} is not a reading of power; empty the cell, or remove the row")
    return number * _W_PER_UNIT[unit.lower()]
