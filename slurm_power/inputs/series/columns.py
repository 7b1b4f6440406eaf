"""Gives each column of a power series its role: the time, the watts, or what tells one series from another."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from slurm_power.inputs.series.labels import (
    NAME_SPELLINGS,
    OTHER_UNITS,
    PART_SPELLINGS,
    TOTAL,
    Label,
    is_gpu_device,
    matched,
    parse_label,
    split_parts,
)
from slurm_power.inputs.source import Source
from slurm_power.inputs.table import Column, ColumnMap, Table, find_headings
from slurm_power.inputs.values import NO_VALUE, S_PER_UNIT, W_PER_UNIT, is_quantity, watts_per
from slurm_power.text import printable, quoted

MAX_UNKNOWN_COLUMNS = 40
_MAX_GPUS = 128  # of one node
# For a load's shape alone, apparent power will do, and it does not matter whether mw is milli or mega.
_SHAPE_UNITS = {"va": "W", "kva": "kW", "mw": "MW"}
_COLUMNS = ColumnMap(
    {
        "time": "t, ts, timestamp, date time, time utc, timestamp utc, utc time, local time, time local, epoch, "
        "epoch time, unix time, seconds, elapsed, sample time, read at, time of day, zeit, uhrzeit, zeitstempel, "
        "heure, horodatage, hora, время, 时间, 時間, 時刻, 日時",
        "date": "day, datum, fecha, дата, 日期, 日付",
        "watts": "power, w, kw, power draw, value, total",  # These only help to find the row of headings.
        "unit": "units, uom",
        "metric": "metric name, measurement, field, sensor, sensor name, parameter, quantity, variable",
        "index": "idx",
        **NAME_SPELLINGS,
        **PART_SPELLINGS,
    },
    required=["time"],
    measured=["time"],
    units={*W_PER_UNIT, "mw", *OTHER_UNITS, *S_PER_UNIT} - {"m", "d", "day"},
)
_GPU_MODEL = re.compile(r"(?i)(?:nvidia|tesla|geforce|quadro|rtx|amd|instinct)\b")
_COUNTER = r"(?:unnamed[0-9]*|id|row|index)?"


class SeriesColumns:
    """A long file names its series in cells, a wide one in its headings, and some files do both."""

    def __init__(self, source: Source, known: Collection[str], *, is_shape_only: bool) -> None:
        """`known` has the config's names, which are never mistaken for anything else."""
        headings = find_headings(source, _COLUMNS)
        self.table = table = Table(source, headings._replace(columns=list(map(_without_false_role, headings.columns))))
        time, date = table.column("time"), table.column("date")
        if not (time := time or date):
            raise table.lacks("time")
        self.time, self.date = time, None if date is time else date
        self._first_rows = next(table.upcoming(), None)
        self._is_nvidia_smi = any(column.heading.startswith("power.draw") for column in table.columns)
        self.unit = table.column("unit")
        self.metrics = [column for column in table.columns if column.name == "metric"]
        self.parts = {column: kind for column in table.columns if (kind := self._part_kind(column))}
        names = (column for name in NAME_SPELLINGS for column in table.columns if column.name == name)
        self.name = next(filter(self._holds_names, names), None)
        if self.name and self.name.heading.lower().startswith("rack"):  # Its PDUs add up.
            pdus = (c for c in table.columns if c.name == "device" and c.heading.lower().startswith("pdu"))
            self.parts |= dict.fromkeys(pdus, "pdu")
        # The columns whose cells say which series a row belongs to.
        self.labelling = list(filter(None, (self.name, self.unit, *self.metrics, *self.parts)))
        taken = {self.time, self.date, *self.labelling}
        rest = [column for column in table.columns if column not in taken]
        labels = {column: _heading_label(column, is_shape_only) for column in rest}
        in_config = matched((column.heading for column in rest), known)
        labels |= {c: Label(c.heading) for c in rest if c.heading in in_config and labels[c].kind != "named"}
        self.notes: list[str] = []
        self.watts = self._choose_watts({c: label for c, label in labels.items() if self._holds_numbers(c)}, known)
        table.measured = [self.time, *self.watts]
        unused = [column for column in rest if column not in self.watts]
        # Nothing says what these mean, so the reader checks that they do not tell sources apart.
        self.unknown = {
            column: self._holds_numbers(column)
            for column in unused
            if labels[column].kind != "other" and not labels[column].says_power and not self._numbers_rows(column)
        }
        if len(self.unknown) > MAX_UNKNOWN_COLUMNS:
            raise table.error(f"there are over {MAX_UNKNOWN_COLUMNS} columns of unknown meaning; remove them")
        if ignored := ", ".join(column.heading for column in unused if column.heading):
            self.notes.append(f"These columns are ignored: {printable(ignored, 300)}.")

    def _cells(self, column: Column) -> list[str]:
        """Its filled cells near the top."""
        texts = self._first_rows.texts(column)[:2000] if self._first_rows else []
        return [text for text in texts if text.lower() not in NO_VALUE]

    def _holds_numbers(self, column: Column) -> bool:
        if column.name in NAME_SPELLINGS or re.fullmatch(_COUNTER, column.name):
            return bool(column.heading) and not column.name  # A heading may be all signs.
        cells = self._cells(column)[:20]
        return not cells or any(map(is_quantity, cells)) or parse_label(column.heading).says_power

    def _numbers_rows(self, column: Column) -> bool:
        if not re.fullmatch(_COUNTER, column.name):
            return False
        cells = self._cells(column)
        return len(set(cells)) == len(cells) and all(map(str.isdigit, cells))

    def _holds_names(self, column: Column) -> bool:
        """nvidia-smi's `name` is the GPU's model."""
        is_model = self._is_nvidia_smi or any(map(_GPU_MODEL.match, self._cells(column)[:1]))
        return column not in self.parts and not (column.name == "name" and is_model)

    def _part_kind(self, column: Column) -> str | None:
        if column.name not in (*PART_SPELLINGS, "index", "device", "serial"):
            return None
        cells = self._cells(column)
        if column.name == "device":
            return "gpu" if cells and all(map(is_gpu_device, cells)) else None
        if column.name in ("index", "serial"):  # An index may as well number the rows.
            repeats = column.name == "index" and 0 < len(set(cells)) <= min(_MAX_GPUS, len(cells) / 2)
            return "gpu" if self._is_nvidia_smi or repeats else None
        numbers = (float(cell) for cell in cells if re.fullmatch(r"[0-9]+(?:\.[0-9]*)?", cell))
        if column.name in ("gpu", "psu") and max(numbers, default=0) > _MAX_GPUS:  # as in `time,cpu,gpu`, in watts
            return None
        return column.name

    def _choose_watts(self, labels: dict[Column, Label], known: Collection[str]) -> dict[Column, Label]:
        def of_kind(kind: str) -> dict[Column, Label]:
            return {column: label for column, label in labels.items() if label.kind == kind}

        named, generic = of_kind("named"), of_kind("generic")
        split = split_parts((label.name for label in named.values()), known)
        parts = {c: label for c, label in named.items() if split[label.name][1] and not split[label.name][0]}
        generic = _saying_power(generic) or generic
        if not generic and not named:
            generic = of_kind("statistic")
            if self._is_nvidia_smi:  # Its average is over one second, so either that or its instant will do.
                generic = dict(list(generic.items())[:1])
        if len(generic) > 1:
            first, second = (quoted(column.heading) for column in list(generic)[:2])
            raise self.table.error(f"{first} and {second} both head the column watts; remove or rename one")
        if generic:  # It is the whole, beside which only phases are of use.
            chosen = generic | {c: label for c, label in parts.items() if split[label.name][1][0][0] == "phase"}
        elif self.name or self.metrics:
            chosen = parts or _saying_power(named) or named
            if len(chosen) > 1 and not parts:
                raise self.table.lacks("watts")
            if not parts and not self.metrics and not _saying_power(chosen):
                self.notes += [f"{quoted(column.heading)} is taken to be the power." for column in chosen]
        else:
            chosen = (_saying_power(named) if self.parts else None) or named
        self._check_watts(chosen, of_kind("other"))
        if len(chosen) == 1 and any(value == TOTAL for label in parts.values() for _, value in split[label.name][1]):
            return {column: label._replace(name="") for column, label in chosen.items()}
        return dict(sorted(chosen.items(), key=lambda item: item[0].position))

    def _check_watts(self, chosen: dict[Column, Label], others: dict[Column, Label]) -> None:
        """With nothing chosen, a column such as `Power (kVA)` is the likely cause."""
        suspects = chosen or {c: label for c, label in others.items() if parse_label(label.name).says_power}
        for column, label in suspects.items():
            if label.unit and not watts_per(label.unit):
                why = f"{quoted(label.unit)} in {quoted(column.heading)} is not a unit of real power; use W, kW or MW"
                raise self.table.error(why)
        if not chosen:
            raise self.table.lacks("watts")
        for heading, count in Counter(column.heading for column in chosen).items():
            if count > 1:
                raise self.table.error(f"two columns are headed {quoted(heading)}; remove or rename one")


def _without_false_role(column: Column) -> Column:
    """`Rack (kW)` holds watts and not names, and Prometheus's `__name__` is a metric's."""
    if column.heading == "__name__":
        return replace(column, name="metric")
    is_measure = watts_per(column.unit) or column.unit.lower() in OTHER_UNITS
    return replace(column, name="watts") if column.is_known and is_measure else column


def shape_unit(unit: str) -> str:
    return unit if watts_per(unit) else _SHAPE_UNITS.get(unit.lower(), unit)


def _heading_label(column: Column, is_shape_only: bool) -> Label:
    if is_shape_only and (unit := shape_unit(column.unit)) != column.unit:
        return parse_label(unit.join(column.heading.rsplit(column.unit, 1)))
    # `L1 A` and `I L1` are that phase's amps.
    if re.fullmatch(r"(?i)L[123][ _][aiu]|[iuv][ _]?L[123]", column.heading):
        return Label(column.heading, kind="other")
    return parse_label(column.heading)


def _saying_power(labels: dict[Column, Label]) -> dict[Column, Label]:
    return {column: label for column, label in labels.items() if label.says_power}
