"""A site's list of faults: JSON as in the InfiniteHBD trace, or a CSV file."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.dates import as_local
from slurm_power.inputs.source import MB, Source, open_source
from slurm_power.inputs.table import Column, ColumnMap, Row, Table, tidy
from slurm_power.inputs.values import EPOCH_S, LOCAL_DATE, NO_VALUE, S_PER_UNIT, ValueReader, seconds_per
from slurm_power.reports.model import DAY_S, STILL_OUT, FailureData, Fault, Selection, merge_storms
from slurm_power.slurm import hostlist
from slurm_power.text import printable, quoted

MAX_BYTES = 32 * MB
MAX_FAULTS = 1_000_000
MAX_DAYS = 20_000  # of a time that counts from the trace's start
_COLUMNS = ColumnMap(
    {
        "node": "node id, node name, nodes, nodelist, host, hostname, server, machine",
        "start": "start time, time start, started, started at, failed, failed at, failure time, fault time, down, "
        "down at, down since, opened, opened at, timestamp, datetime, when, event time",
        "date": "start date, failure date",
        "time": "",
        "day": "days",
        "end": "end time, time end, end date, ended, ended at, repaired, repaired at, fixed, fixed at, resolved, "
        "resolved at, closed, closed at, returned, returned at, back, back at, up, up at",
        "duration": "downtime, repair time",
        "cause": "reason, root cause, fault, fault type, failure, error",
        "description": "desc",
        "category": "level",
        "event_type": "",
    },
    required=["node"],
    measured=["start", "date", "time", "day", "end", "duration"],
    units=S_PER_UNIT,
)
_EDGES: dict[str, Literal["start", "end"]] = {
    **dict.fromkeys(("fault_start", "start", "down", "fault", "failed"), "start"),
    **dict.fromkeys(("fault_end", "end", "up", "repair", "repaired"), "end"),
}
_STILL_OPEN = ("open", "ongoing", "still down", "tbd")
_NOT_THE_NODES = re.compile(r"(?i)(?:user|application|job|planned|scheduled)\b")
_SHAPE = '{"node_id": "n1", "event_time": 3.5, "event_type": "fault_start"}'


class _FaultList(NamedTuple):
    name: str
    faults: list[Fault]
    is_dated: bool
    notes: list[str]


class _Event(NamedTuple):
    edge: Literal["start", "end", "whole"]  # A file has a row for each fault, or one for its start and one for its end.
    fault: Fault


class _FaultTable:
    def __init__(self, source: Source) -> None:
        self._table = table = Table.of(source, _COLUMNS)
        self._node, self._end, self._duration = map(table.column, ("node", "end", "duration"))
        self._cause, self._category = table.column("cause", "description"), table.column("category")
        self._edge = table.column("event_type")
        if not (start := table.column("start", "date", "time", "day")):
            raise table.lacks("start")
        self._start = start
        self._time_of_day = table.column("time") if start.name == "date" else None
        self._is_in_days = start.name == "day" or start.heading.lower().replace(" ", "_") == "event_time"
        self._values = ValueReader(table, has_dates=True)
        self.is_dated = False

    def events(self) -> list[_Event]:
        events: list[_Event] = []
        mistakes = []
        for row in self._table.rows():
            try:
                events += self._events_of(row)
            except ValueError as error:
                mistakes.append((row.line, str(error)))
            if len(events) > MAX_FAULTS:
                raise self._table.source.error(f"there are over {MAX_FAULTS:,} faults; give a shorter period", row.line)
            if len(mistakes) >= 1000:  # Far fewer are shown.
                break
        if mistakes:
            raise self._table.errors(mistakes)
        if all(event.fault.repaired_at == STILL_OUT for event in events):  # Nobody fills in that column.
            for event in events:
                event.fault.repaired_at = None
        return events

    def _events_of(self, row: Row) -> list[_Event]:
        # A space parts two names in a hostlist, but `node 7` is one.
        text = re.sub(r"(?<![,;\s])\s+(?=[0-9]+\b)", "_", row.text(self._node)).replace(";", ",")
        if text.lower() in NO_VALUE or not (nodes := hostlist.expand(text)):
            raise ValueError("the node is missing; name it, or remove the row")
        start = f"{row.text(self._start)} {row.text(self._time_of_day)}".strip()
        if math.isnan(at := self._instant(start, self._start)):
            raise ValueError(f"{quoted(self._start.heading)} has no time; give that of the fault, or remove the row")
        edge = _EDGES.get(row.text(self._edge).lower().replace(" ", "_")) if self._edge else "whole"
        if not edge:
            raise ValueError(f"{quoted(row.text(self._edge))} is not an event type; write fault_start or fault_end")
        back_at, cause, category = self._repaired_at(row, at), row.text(self._cause), row.text(self._category) or None
        return [_Event(edge, Fault(node=n, at=at, cause=cause, category=category, repaired_at=back_at)) for n in nodes]

    def _repaired_at(self, row: Row, at: float) -> float | None:
        if not (column := self._end or self._duration):
            return None
        if (text := row.text(column)).lower() in _STILL_OPEN:
            return STILL_OUT
        end = self._instant(text, column) if self._end else at + self._duration_s(text, column)
        # A repair that is known only by its day may be earlier than the fault's hour.
        slack_s = DAY_S if self.is_dated and ":" not in text else 0
        if end < at - slack_s:
            raise ValueError(f"the repair at {quoted(text)} is before the fault; correct one of them")
        return STILL_OUT if math.isnan(end) else max(at, end)

    def _duration_s(self, text: str, column: Column) -> float:
        if not seconds_per(column.unit) and re.fullmatch(r"[0-9.,]+", text):
            raise ValueError(f"{quoted(text)} has no unit; head the column like {column.name}_hours, or write 5h")
        if (seconds := self._values.duration_s(text, column)) < 0:
            raise ValueError(f"{quoted(text)} is not a duration; write it like 90m, 5h or 2-04:00:00")
        return seconds

    def _instant(self, text: str, column: Column) -> float:
        if not column.unit and self._is_in_days and re.fullmatch(r"[0-9]{0,4}([.,][0-9]*)?", text):
            column = replace(column, unit="days")
        if math.isnan(at := self._values.instant_s(text, column)):
            return at
        unit_s = seconds_per(column.unit)
        self.is_dated = EPOCH_S[0] < at < EPOCH_S[1] and (not unit_s or unit_s <= 1)
        if not (self.is_dated or (unit_s and 0 <= at <= MAX_DAYS * DAY_S)):
            step = f"write it like 2026-03-01 08:00, or head the column like {column.name}_days"
            raise ValueError(f"{quoted(text)} is not a date; {step}")
        return as_local(at) if self._values.time_kind == LOCAL_DATE else at


def _json_records(source: Source) -> list[Any]:
    """A list, an object around one list, or one record to a line."""
    text = "".join(source.blocks())
    if text.count("{") + text.count("[") > 2 * MAX_FAULTS:  # Even an empty one takes 60 bytes in memory.
        raise source.error(f"has over {MAX_FAULTS:,} records; give a shorter period")
    try:
        is_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
        found = [json.loads(line) for line in text.splitlines() if line.strip()] if is_lines else json.loads(text)
    except json.JSONDecodeError as error:
        where = None if is_lines else error.lineno
        raise source.error(f"is not valid JSON ({error.msg}); correct it, or copy it again", where) from None
    except (ValueError, RecursionError):
        raise source.error(f"is not a list of faults; give records like {_SHAPE}") from None
    if isinstance(found, list):
        return found
    lists: list[list[Any]] = [value for value in found.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 else [found]


def _json_event(source: Source, place: int, record: Any) -> _Event:
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    node, days, edge = (fields.get(key) for key in ("node_id", "event_time", "event_type"))
    if not isinstance(node, str | int) or not str(node).strip() or days is None or edge is None:
        raise source.error(f"it lacks a node_id, an event_time or an event_type; write it like {_SHAPE}", place)
    if (edge := str(edge).strip().lower()) not in ("fault_start", "fault_end"):
        raise source.error(f"event_type is {quoted(edge)}; write fault_start or fault_end", place)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?(e-[0-9]+)?", str(days).strip()) or float(days) > MAX_DAYS:
        raise source.error(f"event_time is {quoted(str(days))}; give the days since the trace began, like 3.5", place)
    kind = fields.get("fault_type")
    parts = {key.lower(): tidy(str(value or "")) for key, value in kind.items()} if isinstance(kind, Mapping) else {}
    cause = ": ".join(filter(None, (parts.get("class"), parts.get("desc")))) or (kind if isinstance(kind, str) else "")
    fault = Fault(node=tidy(str(node)), at=float(days) * DAY_S, cause=tidy(cause), category=parts.get("level") or None)
    return _Event(_EDGES[edge], fault)


def _paired(events: Iterable[_Event], notes: list[str]) -> list[Fault]:
    """An end closes the node's oldest open fault of the same cause, or else its oldest."""
    faults, unmatched = [], 0
    open_faults: dict[str | None, list[Fault]] = defaultdict(list)
    in_order = sorted(events, key=lambda event: (event.fault.at, event.edge == "end"))
    has_ends = any(event.edge == "end" for event in in_order)
    for edge, fault in in_order:
        waiting = open_faults[fault.node]
        if edge != "end":
            faults.append(fault)
        if edge == "start" and has_ends:
            fault.repaired_at = STILL_OUT
            waiting.append(fault)
        elif edge == "end" and waiting:
            waiting.pop(next((n for n, f in enumerate(waiting) if f.cause == fault.cause), 0)).repaired_at = fault.at
        elif edge == "end":
            unmatched += 1
    if unmatched:
        notes.append(f"Left out, since their faults began before the trace: {unmatched:,} repairs.")
    return faults


def _unify_spellings(faults: list[Fault]) -> None:
    """People type `GPU` on one day and `gpu` on the next."""
    spellings: dict[tuple[str, str], str] = {}
    for fault in faults:
        fault.cause = fault.cause or "unknown"
        for name in ("node", "cause", "category"):
            if text := getattr(fault, name):
                setattr(fault, name, spellings.setdefault((name, " ".join(text.casefold().rstrip(".").split())), text))


def _read(path: Path) -> _FaultList:
    with open_source(path, max_bytes=MAX_BYTES) as source:
        if re.match(r'(?:\s|(?://|```).*\n)*(?:\[\s*(?:[{\]/]|$)|\{\s*["}/])', source.head):
            records, source.place_word = _json_records(source), "record"
            events, is_dated = [_json_event(source, place, record) for place, record in enumerate(records, 1)], False
        else:
            table = _FaultTable(source)
            events, is_dated = table.events(), table.is_dated
    _unify_spellings([event.fault for event in events])
    notes: list[str] = []
    listed = _paired(events, notes)
    real = [fault for fault in listed if not _NOT_THE_NODES.match(fault.category or "")]
    if len(real) < len(listed):
        notes.append(f"Left out as planned, or as a user's own: {len(listed) - len(real):,} faults.")
    faults = merge_storms(real)
    if len(faults) < len(real):
        notes.append(f"Counted once, as repeats on a node within ten minutes: {len(real) - len(faults):,} more faults.")
    return _FaultList(source.name, faults, is_dated, notes)


def _period(trace: _FaultList, choice: Selection, days: float | None) -> tuple[float, float]:
    """--days alone gives only the period's length. Like the fleet's size, that cannot be derived from the faults."""
    since, until, period_s = choice.since, choice.until, None if days is None else days * DAY_S
    if period_s and since is not None:
        return since, since + period_s
    if period_s and until is not None:
        return until - period_s, until
    times = [at for f in trace.faults for at in (f.at, f.repaired_at) if at is not None and math.isfinite(at)] or [0]
    first, last = min(times), max(times)
    if period_s is None:
        if since is None or until is None:
            trace.notes.append("The period is taken from the trace's own records; --days gives its true length.")
        return (first if trace.is_dated else 0) if since is None else since, last if until is None else until
    span_s = max((fault.at for fault in trace.faults), default=first) - first
    if span_s > period_s + DAY_S:
        step = "give at least that, or choose a part with -S" if trace.is_dated else "give at least that"
        raise SlurmPowerError(f"--days is {days:g}, but the faults in {trace.name} span {span_s / DAY_S:,.1f}; {step}")
    since = min(first, last - period_s if trace.is_dated else max(0, last - period_s))
    return since, since + period_s


def read_fault_trace(path: Path, fleet: int, days: float | None, choice: Selection) -> FailureData:
    trace = _read(path)
    is_cut = choice.since is not None or choice.until is not None
    if is_cut and not trace.is_dated and trace.faults:
        raise SlurmPowerError(f"{trace.name} has no dates, so -S and -E cannot choose from it; give only --days")
    since, until = _period(trace, choice, days)
    if until <= since:
        raise SlurmPowerError(f"the period of {trace.name} has no length; give --days, or both -S and -E")
    is_open_ended = choice.until is None and (choice.since is None or days is None)
    faults = [fault for fault in trace.faults if fault.at >= since and (is_open_ended or fault.at < until)]
    if (failed := len({fault.node for fault in faults})) > fleet:
        raise SlurmPowerError(f"--fleet is {fleet:,}, but {failed:,} nodes fail in {trace.name}; give all the nodes")
    return FailureData(
        source=printable(Path(trace.name).name),
        since=since,
        until=until,
        faults=faults,
        earlier=[fault for fault in trace.faults if fault.at < since],
        fleet=fleet,
        is_dated=trace.is_dated or is_cut,
        notes=trace.notes,
    )
