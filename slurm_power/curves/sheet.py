"""Curves from a CSV file: one of cap_w and throughput, or a sweep of many workloads as Emerald and Zeus publish."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from slurm_power.curves.curve import Curve
from slurm_power.inputs.source import MB, open_source
from slurm_power.inputs.table import Column, ColumnMap, Row, Table
from slurm_power.inputs.values import ValueReader, seconds_per, watts_per
from slurm_power.text import quoted, some_of

MAX_POINTS = 200
MAX_WORKLOADS = 500
# A job that needs few watts has a flat curve, which noise may tilt this far the wrong way.
MAX_FALL = 0.05
# A time cannot be a rate given by mistake unless its heading is wrong. Zeus's own sweeps tilt by up to 12%.
_MAX_FALL_BY_TIME = 0.2
_LABELS = {"workload": "job, name", "dataset": "", "network": "model", "batch_size": "", "optimizer": ""}
_FIGURES = {
    "cap_w": "cap, power cap, gpu power cap, limit, power limit",
    "throughput": "speed, performance",
    "normalized_throughput": "normalised throughput, relative throughput",
    "time_per_epoch": "time per step, step time, epoch time, run time",
    "draw_w": "draw, power per gpu, average power",
}
_COLUMNS = ColumnMap(_FIGURES | _LABELS, required=["cap_w"], measured=_FIGURES)


def read_curve(path: Path) -> Curve:
    sweep = _Sweep(path)
    if (count := len(sweep.workloads)) > 1:
        raise sweep.table.error(f"it holds {count} workloads ({some_of(sweep.workloads)}); keep the rows of one")
    return sweep.curves(list(sweep.workloads))[0]


def read_curves(path: Path, pattern: str | None = None) -> list[Curve]:
    """Those of every workload, or of the ones whose names match a pattern such as `pt_*`."""
    sweep = _Sweep(path)
    names = matching(sweep.workloads, pattern) if pattern else list(sweep.workloads)
    if not names:
        raise sweep.table.error(f"no workload is named {quoted(pattern or '')}; it has {some_of(sweep.workloads)}")
    return sweep.curves(names)


def matching(names: Iterable[str], pattern: str) -> list[str]:
    folded, wanted = {name.casefold(): name for name in names}, pattern.casefold()
    if wanted in folded:
        return [folded[wanted]]
    return [name for key, name in folded.items() if fnmatch.fnmatchcase(key, wanted)]


def _label(row: Row, column: Column) -> str:
    """A spreadsheet may write a batch size as 1,024 or 1024.0."""
    text = row.text(column)
    return re.sub(r"[.,]0{1,2}$|[.,' ](?=[0-9]{3})", "", text) if column.name == "batch_size" else text


class _Sweep:
    def __init__(self, path: Path) -> None:
        with open_source(path, max_bytes=MB) as source:
            self.table = table = Table.of(source, _COLUMNS)
            self._rows = table.rows()
        cap, speed = table.column("cap_w"), table.column("throughput", "normalized_throughput", "time_per_epoch")
        if not (cap and speed):
            raise table.lacks("throughput", "time_per_epoch")
        self._cap, self._speed, self._draw = cap, speed, table.column("draw_w") or cap
        self._values, self._is_time = ValueReader(table), speed.name == "time_per_epoch"
        self._mistakes: list[tuple[int, str]] = []
        self.workloads = self._grouped() or {Path(path.name.removesuffix(".gz")).stem: self._rows}
        if len(self.workloads) > MAX_WORKLOADS:
            raise table.error(f"it holds {len(self.workloads):,} workloads; keep at most {MAX_WORKLOADS}")

    def _grouped(self) -> dict[str, list[Row]]:
        """Empty unless the labels tell workloads apart."""
        columns = [column for name in _LABELS for column in self.table.columns if column.name == name]
        rows: dict[str, list[Row]] = defaultdict(list)
        spellings: dict[str, str] = {}
        labels = [""] * len(columns)
        for row in self._rows:
            # A spreadsheet saves merged cells as empty ones below the first.
            labels = [_label(row, column) or above for column, above in zip(columns, labels, strict=True)]
            name = "/".join(filter(None, labels))
            rows[spellings.setdefault(name.casefold(), name)].append(row)
        names_each_row = len(rows) == len(self._rows) == len({row.text(self._cap) for row in self._rows})
        return {} if names_each_row or list(rows) == [""] else {name or "unnamed": rows[name] for name in rows}

    def curves(self, names: Sequence[str]) -> list[Curve]:
        curves = [curve for name in names if (curve := self._curve(name))]
        if self._mistakes:
            raise self.table.errors(self._mistakes)
        return curves

    def _curve(self, name: str) -> Curve | None:
        rows, is_alone = self.workloads[name], len(self.workloads) == 1
        line, whose = (self.table.headings.line, "") if is_alone else (rows[0].line, f"{quoted(name)}: ")
        if not 2 <= len(rows) <= MAX_POINTS:
            self._mistakes.append((line, f"{whose}give 2 to {MAX_POINTS} caps, not {len(rows)}"))
            return None
        points: dict[float, tuple[float, float]] = {}  # by cap, the throughput and the draw
        units: set[str] = set()
        for row in rows:
            try:
                self._add_point(row, points, units)
            except ValueError as error:
                self._mistakes.append((row.line, str(error)))
        if len(points) < len(rows):
            return None
        caps_w = tuple(sorted(points))
        speeds, draws_w = zip(*(points[cap_w] for cap_w in caps_w), strict=True)
        if speeds[-1] < speeds[0] * (1 - (_MAX_FALL_BY_TIME if self._is_time else MAX_FALL)):
            why = f"throughput falls from {speeds[0]:g} to {speeds[-1]:g} as the cap rises; give a rate, not a time"
            if self._is_time:
                why = f"the time rises from {1 / speeds[0]:g} to {1 / speeds[-1]:g} with the cap; is it a rate?"
            self._mistakes.append((line, whose + why))
        return Curve(name, caps_w, tuple(speed / max(speeds) for speed in speeds), draws_w)

    def _add_point(self, row: Row, points: dict[float, tuple[float, float]], units: set[str]) -> None:
        cap_w, draw_w = self._scaled(row, self._cap, watts_per, "W"), self._scaled(row, self._draw, watts_per, "W")
        if cap_w in points:
            raise ValueError(f"the cap of {cap_w:g} W is given twice; keep one workload, with one row a cap")
        if draw_w > 2 * cap_w:
            raise ValueError(f"a draw of {draw_w:g} W is far above the cap of {cap_w:g} W; give that of one GPU")
        if self._is_time:
            speed, unit = 1 / self._scaled(row, self._speed, seconds_per, "s"), ""
        else:
            speed, unit = self._positive(row, self._speed)
        if units and unit.lower() not in units:
            raise ValueError(f"{quoted(row.text(self._speed))} is in another unit than the rows above; use one")
        units.add(unit.lower())
        points[cap_w] = speed, draw_w

    def _positive(self, row: Row, column: Column) -> tuple[float, str]:
        number, unit = self._values.quantity(row.text(column), column)
        if not 1e-30 < number < 1e30:
            raise ValueError(f"{quoted(row.text(column))} is out of range; give a number above zero, or remove the row")
        return number, unit

    def _scaled(self, row: Row, column: Column, factor_of: Callable[[str], float | None], base: str) -> float:
        number, unit = self._positive(row, column)
        if not (factor := factor_of(unit or base)):
            raise ValueError(f"{quoted(column.heading)} is in {quoted(unit)}; give it in {base}")
        return number * factor
