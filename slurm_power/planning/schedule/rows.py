"""Reads one row of a panel schedule into names, hostlists and figures with units."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurm_power.config.power import LINES
from slurm_power.config.types import check_name
from slurm_power.inputs.table import Column, ColumnMap, Row
from slurm_power.inputs.values import ValueReader
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

COLUMNS = ColumnMap(
    {
        "name": "device,device name,panel,panel name,panel id,equipment,equipment id,tag",
        "parent": "fed from,fed by,supplied from,supplied by,source,upstream",
        "feed": "side,power feed",
        "budget": "power budget,continuous,continuous limit,continuous rating,continuous current,max continuous,usable",
        # None of these says whether it may be carried for hours.
        "rating": "breaker,breaker rating,breaker size,main,main breaker,trip,rated,capacity,limit,amps,fuse",
        "derating": "derate,derating factor,continuous factor",
        "volts": "voltage,v",
        "power_factor": "pf",
        "poles": "pole,phases,number of phases",
        "phase": "line,wiring",
        "nodes": "node,hosts,host,hostname,hostnames,hostlist,nodelist",
        "other_load": "other loads,non-gpu load,fixed load",
        "gpus": "gpus per node",
        "gpu_max": "gpu maximum,gpu max power,gpu tdp",
        "gpu_min": "gpu minimum,gpu min power",
        "overhead": "node overhead,overhead per node",
        "notes": "note,comment,comments,description,remarks",
    },
    required=["name"],
)
_NOTHING = {"", "-", "--", "\u2014", "n/a", "none"}
_UNITS = {
    **{prefix + unit.lower(): (unit, 1000**i) for i, prefix in enumerate(("", "k", "m")) for unit in ("W", "VA")},
    **dict.fromkeys(("watt", "watts"), ("W", 1)),
    **dict.fromkeys(("a", "amp", "amps", "amperes"), ("A", 1)),
    **dict.fromkeys(("v", "volts", "vac"), ("V", 1)),
    "kv": ("V", 1000),
}
_EXAMPLES = {"W": "W, kW, MW", "VA": "kVA", "A": "A", "V": "V, kV"}
_LINE_OF = {letter: line for letters in ("123", "ABC", "XYZ") for letter, line in zip(letters, LINES, strict=True)}
_MAX_VALUE = 1e11


class Figure(NamedTuple):
    value: float
    unit: str  # W, VA or A


@dataclass
class ScheduleRow:
    line: int
    values: dict[str, Any] = field(default_factory=dict)  # by column; a limit's also by its unit, as `rating A`
    texts: dict[str, str] = field(default_factory=dict)  # the same, as typed
    mistakes: dict[str, str] = field(default_factory=dict)  # by column
    notes: list[str] = field(default_factory=list)


def as_name(text: str) -> str:
    """`RPP 1/A` becomes `RPP-1-A`."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    name = re.sub(r"-*[^\w.+-][^\w.+]*", "-", plain).strip("-")
    try:
        return check_name(name)
    except ValueError:
        raise ValueError(f"{quoted(text)} is not a name; use Latin letters, digits and _ . + -") from None


def parse_share(number: float, is_percent: bool) -> float:
    share = number / 100 if is_percent or number > 1 else number
    if not 0.5 < share <= 1:
        raise ValueError(f"{share:.0%} is out of range; give the share that may be carried continuously, such as 80%")
    return share


def _nodes(text: str) -> list[str]:
    nodes = [check_name(node) for node in hostlist.expand(text.replace(";", ","))]
    if any(re.fullmatch(r"[0-9.-]+|to|and|thru|through|(\D+)[0-9]+(?:-|\.\.+)\1[0-9]+", node) for node in nodes):
        raise ValueError(f"{quoted(text)} is not a hostlist; write Slurm's names, like gpu[01-04,07]")
    return nodes


def _phase(text: str) -> tuple[str, Any]:
    word = re.sub(r"[\s/,+&-]", "", text.upper())
    if count := re.fullmatch("(1|3|SINGLE|THREE)(?:P|PH|PHASE|\u00d8|\u03a6|~)", word):
        return "poles", 3 if count[1] in ("3", "THREE") else 1
    if word in ("1", "2", "3"):
        raise ValueError(f"{quoted(text)} could be a line or a count; write L1, L2, L3, 1ph or 3ph")
    lines = {_LINE_OF.get(letter, "") for letter in word.removesuffix("N").replace("L", "")}
    if not lines or "" in lines:
        raise ValueError(f"{quoted(text)} is not a phase; write L1, L2, L3, a pair such as L1-L2, or 3ph")
    return "phase", "-".join(sorted(lines)) if len(lines) < len(LINES) else None


def _poles(text: str) -> tuple[str, Any]:
    if count := re.fullmatch(r"([1-4])(?:[.,]0+)?[ -]?(?:p|poles?)?", text.lower()):
        return "poles", min(3, int(count[1]))  # A fourth pole switches the neutral.
    return _phase(text)


class _Cell(NamedTuple):
    values: ValueReader
    text: str
    column: Column

    def quantity(self) -> tuple[float, str]:
        return self.values.quantity(self.text, self.column)

    def figure(self, *units: str, may_be_zero: bool = False) -> Figure:
        number, typed = self.quantity()
        if not typed and units == ("V",):
            typed = "V"
        unit, factor = _UNITS.get(typed.lower(), ("", 1))
        if number == 0 and may_be_zero:
            return Figure(0, units[0])
        if unit not in units:
            cause = f"is in {quoted(typed)}" if typed else "has no unit"
            choices = ", ".join(_EXAMPLES[unit] for unit in units)
            raise ValueError(f"{quoted(self.text)} {cause}; put one of {choices} in the cell or in the heading")
        if not 1 <= number * factor < _MAX_VALUE:
            raise ValueError(f"{quoted(self.text)} is out of range; give 1 {unit} or more, and check its unit")
        return Figure(round(number * factor, 6), unit)

    def share(self) -> float:
        number, unit = self.quantity()
        if unit not in ("", "%"):
            raise ValueError(f"{quoted(self.text)} is in {quoted(unit)}; write it like 80% or 0.8")
        return parse_share(number, self.text.endswith("%"))

    def limit(self) -> tuple[str, Any]:
        if self.column.name == "budget" and self.quantity()[1] == "%":
            return "derating", self.share()
        figure = self.figure("W", "VA", "A")
        return f"{self.column.name} {figure.unit}", figure.value

    def volts(self) -> tuple[float, ...]:
        """One voltage, or the two of a wye system, lowest first."""
        if pair := re.fullmatch(r"([1-9][0-9]{2}) ?[VY]? ?/ ?([1-9][0-9]{2}) ?(?:V|VAC)?", self.text.upper()):
            return tuple(sorted(map(float, pair.groups())))
        return (self.figure("V").value,)

    def power_factor(self) -> float:
        number, unit = self.quantity()
        if unit not in ("", "%") or not 0 < (factor := number / 100 if unit else number) <= 1:
            raise ValueError(f"{quoted(self.text)} is not a power factor; write it like 0.95")
        return factor

    def gpus(self) -> int:
        number, _ = self.quantity()
        if not number.is_integer() or not 0 < number < 1000:
            step = "give the GPUs of one node; enter nodes that have none as other load"
            raise ValueError(f"{quoted(self.text)} is out of range; {step}")
        return int(number)


_READERS: dict[str, Callable[[_Cell], Any]] = {
    "name": lambda cell: as_name(cell.text),
    "parent": lambda cell: as_name(cell.text),
    "feed": lambda cell: _feed(cell.text),
    "derating": _Cell.share,
    "volts": _Cell.volts,
    "power_factor": _Cell.power_factor,
    "nodes": lambda cell: _nodes(cell.text),
    "other_load": lambda cell: cell.figure("W", "VA", may_be_zero=True).value,  # Watts never pass volt-amps.
    "gpus": _Cell.gpus,
    "gpu_max": lambda cell: cell.figure("W").value,
    "gpu_min": lambda cell: cell.figure("W", may_be_zero=True).value,
    "overhead": lambda cell: cell.figure("W", may_be_zero=True).value,
    "notes": lambda cell: cell.text,
}


def _feed(text: str) -> str:
    if re.search(r"[/+&,]|\b(?:both|and|dual)\b", text.lower()):
        raise ValueError(f"{quoted(text)} is several feeds; give each its own row, or leave it empty above the split")
    return as_name(re.sub(r"\b(?:FEED|SIDE)\b", "", text.upper()).strip() or text)


def _read(cell: _Cell) -> tuple[str, Any]:
    match cell.column.name:
        case "budget" | "rating":
            return cell.limit()
        case "phase":
            return _phase(cell.text)
        case "poles":
            return _poles(cell.text)
    return cell.column.name, _READERS[cell.column.name](cell)


def read_row(values: ValueReader, row: Row, columns: list[Column]) -> ScheduleRow:
    entry = ScheduleRow(row.line)
    for column in columns:
        if (text := row.text(column)).lower() in _NOTHING:
            if column.name == "other_load" and text.lower() == "n/a":  # It may mean "not available".
                entry.notes.append(f"{quoted(text)} counts as no other load; if there is some, fill in its most")
            continue
        heading = printable(" ".join(column.heading.split()), 40)
        try:
            key, value = _read(_Cell(values, text, column))
        except ValueError as error:
            entry.mistakes[column.name], entry.texts[column.name] = f"{heading}: {error}", text
            continue
        if key == "notes" and key in entry.values:
            value = f"{entry.values[key]}; {value}"
        elif entry.values.get(key, value) != value:
            step = "rename the column that does not hold"
            entry.mistakes[column.name] = f"{heading}: {quoted(text)} differs from {quoted(entry.texts[key])}; {step}"
        entry.values[key], entry.texts[key] = value, text
    return entry
