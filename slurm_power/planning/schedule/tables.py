"""A facility's panel schedule, as the config's `[[device]]` and `[[hardware]]` tables."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from slurm_power.config.power import Device
from slurm_power.config.tree import nodes_hung_twice, shape_mistakes
from slurm_power.inputs.source import MB, open_source
from slurm_power.inputs.table import Column
from slurm_power.inputs.table import Table as Sheet
from slurm_power.inputs.values import ValueReader
from slurm_power.planning.schedule.rows import COLUMNS, ScheduleRow, continuous_limits, read_row
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

MAX_BYTES = 8 * MB
WATT_KEYS = ("budget", "other_load", "gpu_max", "gpu_min", "overhead")
_HARDWARE = ("gpus", "gpu_max", "gpu_min", "overhead")
_OF_A_ROW = {"name", "nodes", "phase", "other_load", "notes", *_HARDWARE}  # The rest are of the whole device.
_LIMITS = {"budget", "rating", "derating", "volts", "poles", "power_factor"}
_NO_DEVICE = re.compile(r"((grand-|sub-?)?totals?|sum|spare|space)", re.IGNORECASE)
_OUTSIDE = ("utility", "grid", "mains")
_MOST_GPUS = 16
_SPELLINGS = [spelling for name, others in COLUMNS.spellings.items() for spelling in (name, *others.split(","))]
_GUESS = "; did you mean"

Table = dict[str, Any]  # powers are in watts


@dataclass(frozen=True)
class Schedule:
    devices: list[Table]
    hardware: list[Table]
    comments: dict[str, list[str]]  # by device
    notes: list[str]  # what was assumed or left out

    def toml(self) -> str:
        blocks = [_toml_table("hardware", table) for table in self.hardware]
        for table in self.devices:
            comments = [f"# {printable(' '.join(text.split()))}\n" for text in self.comments[table["name"]]]
            blocks.append("".join(comments) + _toml_table("device", table))
        return "\n".join(blocks).rstrip("\n")


def _toml_table(kind: str, table: Table) -> str:
    """One `[[kind]]` table, with its powers written as people would write them."""
    written = tomlkit.table()
    for key, value in table.items():
        if key in WATT_KEYS:
            value = f"{value / 1000:.12g}kW" if value >= 10_000 else f"{value:.12g}W"
        elif key == "phases":
            value = tomlkit.inline_table()
            value.update(table[key])
        elif isinstance(value, float):
            value = int(value) if value.is_integer() else float(f"{value:.12g}")
        written[key] = value
    return tomlkit.dumps({kind: [written]})


@dataclass
class _DeviceRows:
    """The rows of one device."""

    name: str
    rows: list[ScheduleRow] = field(default_factory=list)
    given_in: dict[str, ScheduleRow] = field(default_factory=dict)  # for each key of the whole device

    def get(self, key: str) -> Any:
        return self.given_in[key].values[key] if key in self.given_in else None

    def line(self, key: str = "") -> int:
        return self.given_in.get(key, self.rows[0]).line

    def each(self, key: str) -> list[Any]:
        return [row.values[key] for row in self.rows if key in row.values]


def import_schedule(path: Path, derating: float | None = None) -> Schedule:
    """`derating` is the share of a rating that may be carried continuously, for rows that give none."""
    with open_source(path, max_bytes=MAX_BYTES) as source:
        return _Importer(Sheet.of(source, COLUMNS), derating).schedule()


class _Importer:
    def __init__(self, sheet: Sheet, derating: float | None) -> None:
        self._sheet, self._derating = sheet, derating
        self._rows, self._heading_line = sheet.rows(with_remarks=True), sheet.headings.line
        self._mistakes: list[tuple[int, str]] = []
        self._notes: dict[str, list[int]] = defaultdict(list)

    def _note(self, line: int, text: str) -> None:
        self._notes[text].append(line)

    def schedule(self) -> Schedule:
        grouped = self._group_by_device(list(self._read_rows()))
        tables = [self._table(device, grouped) for device in grouped.values()]
        self._check_tree(list(grouped.values()), tables)
        hardware = self._hardware([row for device in grouped.values() for row in device.rows])
        if not tables and not self._mistakes:
            self._mistakes.append((self._heading_line, "no row names a device; is it the right sheet?"))
        if self._mistakes:
            # A misspelt heading may be what caused them.
            hints = [(lines[0], text) for text, lines in self._notes.items() if _GUESS in text]
            raise self._sheet.errors(self._mistakes + hints)
        notes = []
        for text, lines in sorted(self._notes.items(), key=lambda note: note[1][0]):
            count = f" ({len(lines)} lines in all)" if len(lines) > 1 else ""
            notes.append(f"{self._sheet.source.name}:{lines[0]}: {text}{count}")
        comments = {device.name: list(dict.fromkeys(device.each("notes"))) for device in grouped.values()}
        return Schedule(tables, hardware, comments, notes)

    def _columns(self) -> list[Column]:
        sheet, used = self._sheet, []
        for column in sheet.columns:
            # `Phase A` holds a load, and `Fed from A` one of two parents.
            is_lettered = column.unit == "A" and column.name not in ("budget", "rating")
            if is_lettered and column.name in ("parent", "feed"):
                why = f"{quoted(column.heading)} is a column for one feed; give each feed a row, and add a Feed column"
                self._mistakes.append((self._heading_line, why))
            elif column.is_known and not (is_lettered and column.name == "phase"):
                used.append(column)
            elif column.heading or any(row.text(column) for row in self._rows):
                title = quoted(column.heading) if column.heading else column.position + 1
                close = [] if column.is_known else difflib.get_close_matches(column.name, _SPELLINGS, n=1, cutoff=0.8)
                guess = f"{_GUESS} {close[0]}?" if close else ""
                self._note(self._heading_line, f"column {title} is ignored{guess}")
        for line in sheet.title_lines:
            self._note(line, "what stands above the headings is ignored")
        return used

    def _read_rows(self) -> Iterator[ScheduleRow]:
        columns, values = self._columns(), ValueReader(self._sheet)
        rows = [read_row(values, row, columns) for row in self._rows]
        parents = {row.values.get("parent", "").lower() for row in rows}
        for row in rows:
            name, filled = row.values.get("name", ""), row.texts.keys() - {"name", "notes"}
            is_sum = _NO_DEVICE.fullmatch(name) and not filled & {"nodes", "parent"}
            is_remark = not filled and (not name or " " in row.texts["name"])
            if (is_sum or is_remark) and not (name and name.lower() in parents):
                self._note(row.line, "the row is ignored, since it describes no device")
                continue
            self._mistakes += [(row.line, why) for why in row.mistakes.values()]
            for note in row.notes:
                self._note(row.line, note)
            if "name" not in row.mistakes:
                yield row

    def _group_by_device(self, rows: list[ScheduleRow]) -> dict[str, _DeviceRows]:
        """Each device's rows, by its name in lower case."""
        feeds = defaultdict(set)
        for row in rows:
            if "name" in row.values and "feed" in row.values:
                feeds[row.values["name"].lower()].add(row.values["feed"])
        grouped: dict[str, _DeviceRows] = {}
        device = None
        for row in rows:
            if name := row.values.get("name"):
                if len(feeds[name.lower()]) > 1:
                    name = self._name_with_feed(row)
                device = grouped.setdefault(name.lower(), _DeviceRows(name))
                if row.values["name"] != row.texts["name"]:
                    self._note(row.line, "in names, spaces and signs become hyphens and accents are dropped")
            elif device:
                self._note(row.line, "a row with no name belongs to the device above it")
            else:
                self._mistakes.append((row.line, "the row has no name; fill it in"))
                continue
            self._merge(device, row)
        return grouped

    def _name_with_feed(self, row: ScheduleRow) -> str:
        name: str = row.values["name"]
        if "feed" not in row.values:
            self._mistakes.append((row.line, f"{name} is on several feeds in other rows; fill in this row's feed"))
        self._note(row.line, "a name that is on several feeds becomes one device for each, such as rack1-A")
        return f"{name}-{row.values.get('feed', '')}"

    def _merge(self, device: _DeviceRows, row: ScheduleRow) -> None:
        device.rows.append(row)
        for key in row.values.keys() - _OF_A_ROW:
            first = device.given_in.setdefault(key, row)
            if str(first.values[key]).lower() != str(row.values[key]).lower():
                both = f"{quoted(row.texts[key])} here and {quoted(first.texts[key])} on line {first.line}"
                step = "make them agree, or give this row its own name (and feed, if it is a second supply)"
                self._mistakes.append((row.line, f"{device.name} has the {key.split()[0]} {both}; {step}"))

    def _table(self, device: _DeviceRows, grouped: dict[str, _DeviceRows]) -> Table:
        table: Table = {"name": device.name, "parent": self._parent(device, grouped), "feed": device.get("feed")}
        if not any(row.mistakes.keys() & _LIMITS for row in device.rows):
            values = {key: device.get(key) for key in device.given_in}
            try:
                table |= continuous_limits(values, self._derating, lambda text: self._note(device.line(), text))
            except ValueError as error:
                self._mistakes.append((device.line(), f"{device.name} {error}"))
        if len(loads_w := [watts for watts in device.each("other_load") if watts]) > 1:
            self._note(device.line(), "the other loads in a device's rows are added up")
        wired: dict[str, list[str]] = defaultdict(list)
        for row in device.rows:
            nodes, lines = row.values.get("nodes", []), row.values.get("phase")
            if lines and nodes:
                wired[lines] += nodes
            if lines and (not nodes or row.values.get("other_load")):
                self._note(row.line, "a phase applies only to the row's nodes; other load counts as balanced")
            if nodes and not lines and device.get("poles") in (1, 2):
                self._note(row.line, "these single-phase nodes have no phase, so devices above count them as balanced")
        table["other_load"] = sum(loads_w)
        table["nodes"] = hostlist.fold(node for nodes in device.each("nodes") for node in nodes)
        table["phases"] = {lines: hostlist.fold(nodes) for lines, nodes in sorted(wired.items())}
        return {key: value for key, value in table.items() if value}

    def _parent(self, device: _DeviceRows, grouped: dict[str, _DeviceRows]) -> str | None:
        parent: str | None = device.get("parent")
        if not parent:
            return None
        if found := grouped.get(parent.lower()) or grouped.get(f"{parent}-{device.get('feed')}".lower()):
            return found.name
        if parent.lower() in _OUTSIDE:
            self._note(device.line("parent"), f"{parent} has no row, so the tree starts below it")
            return None
        return parent

    def _check_tree(self, grouped: list[_DeviceRows], tables: list[Table]) -> None:
        # Not validated, so that the tree's mistakes show beside those in its figures.
        nodes_of = [tuple(node for nodes in device.each("nodes") for node in nodes) for device in grouped]
        devices = [
            Device.model_construct(name=t["name"], budget=0, parent=t.get("parent"), feed=t.get("feed"), nodes=nodes)
            for t, nodes in zip(tables, nodes_of, strict=True)
        ]
        self._mistakes += [(grouped[i].line(key), why) for (_, i, key), why in shape_mistakes(devices)]
        for i, nodes, why in nodes_hung_twice(devices):
            self._mistakes.append((max(e.line for e in grouped[i].rows if nodes[0] in e.values.get("nodes", ())), why))
        if not any(device.nodes for device in devices):
            self._note(self._heading_line, "no row has nodes; add a Nodes column, or `nodes` to the devices")

    def _hardware(self, rows: list[ScheduleRow]) -> list[Table]:
        described = [row for row in rows if row.texts.keys() & _HARDWARE]
        if not described:
            self._note(self._heading_line, "no row describes GPUs; write the [[hardware]] tables yourself")
            return []
        kinds: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        first: dict[str, tuple[tuple[Any, ...], int]] = {}  # by node: its kind, and the line that gave it
        for row in described:
            kind = tuple((key, row.values[key]) for key in _HARDWARE if key in row.values)
            nodes = row.values.get("nodes", [])
            self._check_kind(row)
            kinds[kind] += nodes
            odd = [node for node in nodes if first.setdefault(node, (kind, row.line))[0] != kind]
            if odd and not row.mistakes:
                why = f"{hostlist.fold(odd)} has other GPUs or overhead on line {first[odd[0]][1]}; make them agree"
                self._mistakes.append((row.line, why))
        for row in rows:
            if bare := [node for node in row.values.get("nodes", ()) if node not in first]:
                why = f"{hostlist.fold(bare)} has no hardware; fill in its GPUs, GPU max and Overhead"
                self._mistakes.append((row.line, why))
        return [{"nodes": hostlist.fold(nodes), **dict(kind)} for kind, nodes in kinds.items() if nodes]

    def _check_kind(self, row: ScheduleRow) -> None:
        values, texts = row.values, row.texts
        if "nodes" not in texts:
            self._note(row.line, "GPUs and overhead are ignored in a row with no nodes")
        elif missing := [key for key in _HARDWARE if key not in texts and key != "gpu_min"]:
            self._mistakes.append((row.line, f"{quoted(texts['nodes'])} has no {' or '.join(missing)}; fill it in"))
        elif values.get("gpu_min", 0) > values.get("gpu_max", float("inf")):
            why = f"the GPU minimum {quoted(texts['gpu_min'])} is above the maximum {quoted(texts['gpu_max'])}"
            self._mistakes.append((row.line, f"{why}; swap them"))
        elif values.get("gpus", 0) > _MOST_GPUS:
            self._note(row.line, f"{values['gpus']} GPUs are taken as those of each node, not of the row")
