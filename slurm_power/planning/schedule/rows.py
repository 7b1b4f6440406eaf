"""Reads a panel schedule's rows into names, hostlists and figures, and works out what a device may carry."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_power.config.power import LINES, POWER_FACTOR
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
_LIMIT_UNITS = ("W", "VA", "A")
# By column, the units that its figures may have. Other load in volt-amps counts as watts, which never pass them.
_FIGURES = {"budget": _LIMIT_UNITS, "rating": _LIMIT_UNITS, "volts": ("V",), "other_load": ("W", "VA")}
_FIGURES |= dict.fromkeys(("gpu_max", "gpu_min", "overhead"), ("W",))
_MAY_BE_ZERO = ("other_load", "gpu_min", "overhead")
_MAX_VALUE = 1e11
_TO_NEUTRAL_V = (100, 110, 115, 120, 127, 220, 230, 240, 277, 347)

_LINE_OF = {letter: line for letters in ("123", "ABC", "XYZ") for letter, line in zip(letters, LINES, strict=True)}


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


def _feed(text: str) -> str:
    if re.search(r"[/+&,]|\b(?:both|and|dual)\b", text.lower()):
        raise ValueError(f"{quoted(text)} is several feeds; give each its own row, or leave it empty above the split")
    return as_name(re.sub(r"\b(?:FEED|SIDE)\b", "", text.upper()).strip() or text)


_TEXTS: dict[str, Callable[[str], Any]] = {
    "name": as_name,
    "parent": as_name,
    "feed": _feed,
    "nodes": _nodes,
    "notes": str,
}


def _read_cell(values: ValueReader, text: str, column: Column) -> tuple[str, Any]:
    """The key and the value for `ScheduleRow.values`."""
    name = column.name
    if name in _TEXTS:
        return name, _TEXTS[name](text)
    if name == "poles" and (count := re.fullmatch(r"([1-4])(?:[.,]0+)?[ -]?(?:p|poles?)?", text.lower())):
        return "poles", min(3, int(count[1]))  # A fourth pole switches the neutral.
    if name in ("phase", "poles"):
        return _phase(text)
    if name == "volts" and (wye := re.fullmatch(r"(?i)([1-9][0-9]{2}) ?[VY]? ?/ ?([1-9][0-9]{2}) ?(?:V|VAC)?", text)):
        return name, tuple(sorted(map(float, wye.groups())))
    number, unit = values.quantity(text, column)
    if name == "derating" or (name, unit) == ("budget", "%"):
        if unit not in ("", "%"):
            raise ValueError(f"{quoted(text)} is in {quoted(unit)}; write it like 80% or 0.8")
        return "derating", parse_share(number, text.endswith("%"))
    return _figure(name, text, number, unit)


def _figure(name: str, text: str, number: float, typed_unit: str) -> tuple[str, Any]:
    if name == "power_factor":
        if typed_unit not in ("", "%") or not 0 < (factor := number / 100 if typed_unit else number) <= 1:
            raise ValueError(f"{quoted(text)} is not a power factor; write it like 0.95")
        return name, factor
    if name == "gpus":
        if not number.is_integer() or not 0 < number < 1000:
            raise ValueError(f"{quoted(text)} is out of range; give one node's GPUs, or enter it as other load")
        return name, int(number)
    if number == 0 and name in _MAY_BE_ZERO:
        return name, 0
    unit, factor = ("V", 1) if name == "volts" and not typed_unit else _UNITS.get(typed_unit.lower(), ("", 1))
    if unit not in _FIGURES[name]:
        cause = f"is in {quoted(typed_unit)}" if typed_unit else "has no unit"
        choices = " or ".join(_FIGURES[name])
        raise ValueError(f"{quoted(text)} {cause}; put {choices} (with any k or M) in the cell or in the heading")
    if not 1 <= (value := round(number * factor, 6)) < _MAX_VALUE:
        raise ValueError(f"{quoted(text)} is out of range; give 1 {unit} or more, and check its unit")
    if name == "volts":
        return name, (value,)
    return f"{name} {unit}" if name in ("budget", "rating") else name, value


def read_row(values: ValueReader, row: Row, columns: list[Column]) -> ScheduleRow:
    entry = ScheduleRow(row.line)
    for column in columns:
        if (text := row.text(column)).lower() in _NOTHING:
            if column.name == "other_load" and text.lower() == "n/a":  # It may mean "not available".
                entry.notes.append(f"{quoted(text)} counts as no other load; if there is some, fill in its most")
            continue
        heading = printable(" ".join(column.heading.split()), 40)
        try:
            key, value = _read_cell(values, text, column)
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


def continuous_limits(values: Mapping[str, Any], derating: float | None, note: Callable[[str], None]) -> dict[str, Any]:
    """The device's `budget`, `amps`, `volts` and `power_factor`. Raises ValueError with the next step."""
    limits = _by_unit(values, values.get("derating", derating), note)
    factor = values.get("power_factor", POWER_FACTOR)
    if "power_factor" not in values and limits.keys() - {"W"}:
        note(f"with no power factor given, {POWER_FACTOR} is used")
    table: dict[str, Any] = {}
    budgets_w = [limits[unit] * scale for unit, scale in (("W", 1), ("VA", factor)) if unit in limits]
    if amps := limits.get("A"):
        volts, poles = _supply(values, amps, note)
        if poles == 3:
            table = {"amps": round(amps, 6), "volts": volts, "power_factor": factor}
        else:
            budgets_w.append(amps * volts * factor)
    return ({"budget": max(1, int(min(budgets_w) + 1e-6))} if budgets_w else {}) | table


def _by_unit(values: Mapping[str, Any], derating: float | None, note: Callable[[str], None]) -> dict[str, float]:
    budgets = {unit: values[f"budget {unit}"] for unit in _LIMIT_UNITS if f"budget {unit}" in values}
    ratings = {unit: values[f"rating {unit}"] for unit in _LIMIT_UNITS if f"rating {unit}" in values}
    if not budgets and not ratings:
        raise ValueError("has no limit; fill in its Budget or its Breaker, or delete the row")
    for unit in budgets.keys() & ratings.keys():
        if budgets[unit] > ratings[unit]:
            both = f"{budgets[unit]:,.12g} {unit}, above its rating of {ratings[unit]:,.12g} {unit}"
            raise ValueError(f"has a budget of {both}; correct one")
    if derating:
        if ratings:
            note(f"{derating:.0%} of the rating counts as continuous")
        return budgets | {u: min(rated * derating, budgets.get(u, rated)) for u, rated in ratings.items()}
    # Leaving out a rating in another unit would drop a limit: a budget in kW says nothing of one phase's amps.
    if alone := next((unit for unit in ratings if unit not in budgets), None):
        why = f"is rated {ratings[alone]:,.12g} {alone}, and a rating is not always a continuous limit"
        raise ValueError(f"{why}; give --derating 80% (standard breakers) or 100%, or add a Derating column")
    return budgets


def _supply(values: Mapping[str, Any], amps: float, note: Callable[[str], None]) -> tuple[float, int]:
    """The voltage and the poles. A wye system has two voltages, of which the lower comes first."""
    if not (voltages := values.get("volts")):
        raise ValueError(f"may carry {amps:g} A, but has no voltage; fill in its Volts")
    poles = values.get("poles")
    if poles is None and voltages[-1] in _TO_NEUTRAL_V:
        step = "fill in its Poles, or give the voltage between two lines"
        raise ValueError(f"is at {voltages[-1]:g} V, which is usually one phase; {step}")
    if poles is None:
        note("with no poles given, amps are those of each of three phases")
    if poles in (None, 3):
        return voltages[-1], 3
    # Sheets often repeat the system's voltage on every row. Above 240 V, a second pole switches the neutral.
    if poles == 2 and voltages[-1] <= 240:
        return voltages[-1], poles
    if voltages[0] not in _TO_NEUTRAL_V:
        step = "give the voltage to neutral, 2 poles for a 208 V circuit, or a budget in watts"
        raise ValueError(f"is single-phase at {voltages[0]:g} V, which is usually between two lines; {step}")
    return voltages[0], poles
