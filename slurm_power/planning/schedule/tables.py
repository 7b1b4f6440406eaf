"""A facility's panel schedule, as the config's `[[device]]` and `[[hardware]]` tables."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurm_power.config.power import Device
from slurm_power.config.tree import nodes_hung_twice, shape_mistakes
from slurm_power.inputs import Column, Sheet, read_sheet
from slurm_power.planning.schedule.limits import continuous_limits
from slurm_power.planning.schedule.rows import HEADINGS, Entry, read_entry
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

MAX_BYTES = 8 * 2**20
WATT_KEYS = ("budget", "other_load", "gpu_max", "gpu_min", "overhead")
_HARDWARE = ("gpus", "gpu_max", "gpu_min", "overhead")
_OF_A_ROW = {"name", "nodes", "phase", "other_load", "notes", *_HARDWARE}  # The rest are of the whole device.
_LIMITS = {"budget", "rating", "derating", "volts", "poles", "power_factor"}
_NO_DEVICE = re.compile(r"((grand-|sub-?)?totals?|sum|spare|space)", re.IGNORECASE)
_OUTSIDE = ("utility", "grid", "mains")
_MOST_GPUS = 16
_SPELLINGS = [spelling for name, others in HEADINGS.items() for spelling in (name, *others)]
_GUESS = "; did you mean"

Table = dict[str, Any]  # powers are in watts


@dataclass(frozen=True)
class Schedule:
    devices: list[Table]
    hardware: list[Table]
    comments: dict[str, list[str]]  # by device
    notes: list[str]  # what was assumed or left out

    def toml(self) -> str:
        blocks = [["[[hardware]]", *_assignments(table)] for table in self.hardware]
        for table in self.devices:
            comments = (f"# {printable(' '.join(text.split()))}" for text in self.comments[table["name"]])
            blocks.append([*comments, "[[device]]", *_assignments(table)])
        return "\n\n".join(map("\n".join, blocks))


def _assignments(table: Table) -> Iterator[str]:
    for key, value in table.items():
        if key in WATT_KEYS:
            text = f'"{value / 1000:.12g}kW"' if value >= 10_000 else f'"{value:.12g}W"'
        elif key == "phases":
            text = "{ " + ", ".join(f"{lines} = {json.dumps(nodes)}" for lines, nodes in value.items()) + " }"
        else:
            text = json.dumps(value) if isinstance(value, str) else f"{value:.12g}"
        yield f"{key} = {text}"


@dataclass
class _Draft:
    """The rows of one device."""

    name: str
    entries: list[Entry] = field(default_factory=list)
    said_by: dict[str, Entry] = field(default_factory=dict)  # for each key of the whole device

    def get(self, key: str) -> Any:
        return self.said_by[key].values[key] if key in self.said_by else None

    def line(self, key: str = "") -> int:
        return self.said_by.get(key, self.entries[0]).line

    def each(self, key: str) -> list[Any]:
        return [entry.values[key] for entry in self.entries if key in entry.values]


def import_schedule(path: Path, derating: float | None = None) -> Schedule:
    """`derating` is the share of a rating that may be carried continuously, for rows that give none."""
    return _Import(read_sheet(path, HEADINGS, ["name"], MAX_BYTES), derating).schedule()


class _Import:
    def __init__(self, sheet: Sheet, derating: float | None) -> None:
        self._sheet, self._derating = sheet, derating
        self._mistakes: list[tuple[int, str]] = []
        self._notes: dict[str, list[int]] = defaultdict(list)

    def _note(self, line: int, text: str) -> None:
        self._notes[text].append(line)

    def schedule(self) -> Schedule:
        drafts = self._drafts(list(self._entries()))
        tables = [self._table(draft, drafts) for draft in drafts.values()]
        self._check_tree(list(drafts.values()), tables)
        hardware = self._hardware([entry for draft in drafts.values() for entry in draft.entries])
        if not tables and not self._mistakes:
            self._mistakes.append((self._sheet.heading_line, "no row names a device; is it the right sheet?"))
        if self._mistakes:
            # A misspelt heading may be what caused them.
            hints = [(lines[0], text) for text, lines in self._notes.items() if _GUESS in text]
            raise self._sheet.error(self._mistakes + hints)
        notes = [
            f"{self._sheet.name}:{lines[0]}: {text}" + f" ({len(lines)} lines in all)" * (len(lines) > 1)
            for text, lines in sorted(self._notes.items(), key=lambda note: note[1][0])
        ]
        comments = {draft.name: list(dict.fromkeys(draft.each("notes"))) for draft in drafts.values()}
        return Schedule(tables, hardware, comments, notes)

    def _columns(self) -> list[Column]:
        sheet, used = self._sheet, []
        for column in sheet.columns:
            # `Phase A` holds a load, and `Fed from A` one of two parents.
            is_lettered = column.unit == "A" and column.name not in ("budget", "rating")
            if is_lettered and column.name in ("parent", "feed"):
                why = f"{quoted(column.heading)} is a column for one feed; give each feed a row, and add a Feed column"
                self._mistakes.append((sheet.heading_line, why))
            elif column.is_known and not (is_lettered and column.name == "phase"):
                used.append(column)
            elif column.heading or any(row.text(column) for row in sheet.rows):
                close = difflib.get_close_matches(column.name, _SPELLINGS, n=1, cutoff=0.8) * (not column.is_known)
                title = quoted(column.heading) if column.heading else column.position + 1
                self._note(sheet.heading_line, f"column {title} is ignored" + "".join(f"{_GUESS} {c}?" for c in close))
        for row in sheet.titles:
            self._note(row.line, "what stands above the headings is ignored")
        return used

    def _entries(self) -> Iterator[Entry]:
        columns = self._columns()
        entries = [read_entry(self._sheet, row, columns) for row in self._sheet.rows]
        parents = {entry.values.get("parent", "").lower() for entry in entries}
        for entry in entries:
            name, filled = entry.values.get("name", ""), entry.texts.keys() - {"name", "notes"}
            is_sum = _NO_DEVICE.fullmatch(name) and not filled & {"nodes", "parent"}
            is_remark = not filled and (not name or " " in entry.texts["name"])
            if (is_sum or is_remark) and not (name and name.lower() in parents):
                self._note(entry.line, "the row is ignored, since it describes no device")
                continue
            self._mistakes += [(entry.line, why) for why in entry.mistakes.values()]
            if "name" not in entry.mistakes:
                yield entry

    def _drafts(self, entries: list[Entry]) -> dict[str, _Draft]:
        """By name in lower case."""
        feeds = defaultdict(set)
        for entry in entries:
            if "name" in entry.values and "feed" in entry.values:
                feeds[entry.values["name"].lower()].add(entry.values["feed"])
        drafts: dict[str, _Draft] = {}
        draft = None
        for entry in entries:
            if name := entry.values.get("name"):
                if len(feeds[name.lower()]) > 1:
                    name = self._name_with_feed(entry)
                draft = drafts.setdefault(name.lower(), _Draft(name))
                if entry.values["name"] != entry.texts["name"]:
                    self._note(entry.line, "in names, spaces and signs become hyphens and accents are dropped")
            elif draft:
                self._note(entry.line, "a row with no name belongs to the device above it")
            else:
                self._mistakes.append((entry.line, "the row has no name; fill it in"))
                continue
            self._merge(draft, entry)
        return drafts

    def _name_with_feed(self, entry: Entry) -> str:
        name: str = entry.values["name"]
        if "feed" not in entry.values:
            self._mistakes.append((entry.line, f"{name} is on several feeds in other rows; fill in this row's feed"))
        self._note(entry.line, "a name that is on several feeds becomes one device for each, such as rack1-A")
        return f"{name}-{entry.values.get('feed', '')}"

    def _merge(self, draft: _Draft, entry: Entry) -> None:
        draft.entries.append(entry)
        for key in entry.values.keys() - _OF_A_ROW:
            first = draft.said_by.setdefault(key, entry)
            if str(first.values[key]).lower() != str(entry.values[key]).lower():
                both = f"{quoted(entry.texts[key])} here and {quoted(first.texts[key])} on line {first.line}"
                step = "make them agree, or give this row its own name (and feed, if it is a second supply)"
                self._mistakes.append((entry.line, f"{draft.name} has the {key.split()[0]} {both}; {step}"))

    def _table(self, draft: _Draft, drafts: dict[str, _Draft]) -> Table:
        table: Table = {"name": draft.name, "parent": self._parent(draft, drafts), "feed": draft.get("feed")}
        if not any(entry.mistakes.keys() & _LIMITS for entry in draft.entries):
            values = {key: draft.get(key) for key in draft.said_by}
            try:
                table |= continuous_limits(values, self._derating, lambda text: self._note(draft.line(), text))
            except ValueError as error:
                self._mistakes.append((draft.line(), f"{draft.name} {error}"))
        if len(loads_w := [watts for watts in draft.each("other_load") if watts]) > 1:
            self._note(draft.line(), "the other loads in a device's rows are added up")
        wired: dict[str, list[str]] = defaultdict(list)
        for entry in draft.entries:
            nodes, lines = entry.values.get("nodes", []), entry.values.get("phase")
            if lines and nodes:
                wired[lines] += nodes
            if lines and (not nodes or entry.values.get("other_load")):
                self._note(entry.line, "a phase applies only to the row's nodes; other load counts as balanced")
            if nodes and not lines and draft.get("poles") in (1, 2):
                self._note(
                    entry.line, "these single-phase nodes have no phase, so devices above count them as balanced"
                )
        table["other_load"] = sum(loads_w)
        table["nodes"] = hostlist.fold(node for nodes in draft.each("nodes") for node in nodes)
        table["phases"] = {lines: hostlist.fold(nodes) for lines, nodes in sorted(wired.items())}
        return {key: value for key, value in table.items() if value}

    def _parent(self, draft: _Draft, drafts: dict[str, _Draft]) -> str | None:
        parent: str | None = draft.get("parent")
        if not parent:
            return None
        if found := drafts.get(parent.lower()) or drafts.get(f"{parent}-{draft.get('feed')}".lower()):
            return found.name
        if parent.lower() in _OUTSIDE:
            self._note(draft.line("parent"), f"{parent} has no row, so the tree starts below it")
            return None
        return parent

    def _check_tree(self, drafts: list[_Draft], tables: list[Table]) -> None:
        # Not validated, so that the tree's mistakes show beside those in its figures.
        devices = [
            Device.model_construct(
                name=draft.name,
                budget=0,
                parent=table.get("parent"),
                feed=table.get("feed"),
                nodes=tuple(node for nodes in draft.each("nodes") for node in nodes),
            )
            for draft, table in zip(drafts, tables, strict=True)
        ]
        self._mistakes += [(drafts[i].line(key), why) for (_, i, key), why in shape_mistakes(devices)]
        for i, nodes, why in nodes_hung_twice(devices):
            self._mistakes.append(
                (max(e.line for e in drafts[i].entries if nodes[0] in e.values.get("nodes", ())), why)
            )
        if not any(device.nodes for device in devices):
            self._note(self._sheet.heading_line, "no row has nodes; add a Nodes column, or `nodes` to the devices")

    def _hardware(self, entries: list[Entry]) -> list[Table]:
        described = [entry for entry in entries if entry.texts.keys() & _HARDWARE]
        if not described:
            self._note(self._sheet.heading_line, "no row describes GPUs; write the [[hardware]] tables yourself")
            return []
        kinds: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        first: dict[str, tuple[tuple[Any, ...], int]] = {}  # by node: its kind, and the line that gave it
        for entry in described:
            kind, nodes = tuple(map(entry.values.get, _HARDWARE)), entry.values.get("nodes", [])
            self._check_kind(entry)
            kinds[kind] += nodes
            if odd := [node for node in nodes if first.setdefault(node, (kind, entry.line))[0] != kind]:
                why = f"{hostlist.fold(odd)} has other GPUs or overhead on line {first[odd[0]][1]}; make them agree"
                self._mistakes += [(entry.line, why)] * (not entry.mistakes)
        for entry in entries:
            if bare := [node for node in entry.values.get("nodes", ()) if node not in first]:
                why = f"{hostlist.fold(bare)} has no hardware; fill in its GPUs, GPU max and Overhead"
                self._mistakes.append((entry.line, why))
        return [
            {"nodes": hostlist.fold(nodes)} | {k: v for k, v in zip(_HARDWARE, kind, strict=True) if v is not None}
            for kind, nodes in kinds.items()
            if nodes
        ]

    def _check_kind(self, entry: Entry) -> None:
        values, texts = entry.values, entry.texts
        if "nodes" not in texts:
            self._note(entry.line, "GPUs and overhead are ignored in a row with no nodes")
        elif missing := [key for key in _HARDWARE if key not in texts and key != "gpu_min"]:
            self._mistakes.append((entry.line, f"{quoted(texts['nodes'])} has no {' or '.join(missing)}; fill it in"))
        elif values.get("gpu_min", 0) > values.get("gpu_max", float("inf")):
            why = f"the GPU minimum {quoted(texts['gpu_min'])} is above the maximum {quoted(texts['gpu_max'])}"
            self._mistakes.append((entry.line, f"{why}; swap them"))
        elif values.get("gpus", 0) > _MOST_GPUS:
            self._note(entry.line, f"{values['gpus']} GPUs are taken as those of each node, not of the row")
