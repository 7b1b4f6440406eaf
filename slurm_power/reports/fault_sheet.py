"""A site's list of faults as a CSV file: a row for each fault, or one for its start and one for its end."""

import math
import re
from typing import Literal, NamedTuple

from slurm_power.inputs import Column, Row, Sheet, parse_sheet
from slurm_power.inputs.jobs import dates
from slurm_power.inputs.jobs.cells import NO_VALUE, S_PER_UNIT, MixedError, Style
from slurm_power.reports.clocks import as_local
from slurm_power.reports.evidence import DAY_S, STILL_OUT, Fault
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

MAX_DAYS = 20_000  # of a time that counts from the trace's start
MAX_FAULTS = 1_000_000
_DATED_S = (6e8, 4.2e9)  # 1989 to 2103
_NAMES = {
    name: spellings.split()
    for name, spellings in {
        "node": "node_id node_name nodes nodelist host hostname server machine",
        "start": "start_time time_start started started_at failed failed_at failure_time fault_time down down_at "
        "down_since opened opened_at timestamp datetime when event_time",
        "date": "start_date failure_date",
        "time": "",
        "day": "days",
        "end": "end_time time_end end_date ended ended_at repaired repaired_at fixed fixed_at resolved resolved_at "
        "closed closed_at returned returned_at back back_at up up_at",
        "duration": "downtime down_time repair_time",
        "cause": "reason root_cause fault fault_type failure error",
        "description": "desc",
        "category": "level",
        "event_type": "",
    }.items()
}
_TIMES = ("start", "date", "time", "day", "end", "duration")
_EDGES: dict[str, Literal["start", "end"]] = {
    **dict.fromkeys(("fault_start", "start", "down", "fault", "failed"), "start"),
    **dict.fromkeys(("fault_end", "end", "up", "repair", "repaired"), "end"),
}
_OPEN = ("open", "ongoing", "still down", "tbd")
_NO_FAULT = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|average|mean):?|#(?:[\W_].*)?|-{3,}|```.*")


class Entry(NamedTuple):
    place: int
    edge: Literal["start", "end", "whole"]
    fault: Fault


def read_fault_sheet(text: str, name: str) -> tuple[list[Entry], bool]:
    """The entries, and whether their times are dates."""
    reader = _Reader(parse_sheet(text, name, _NAMES, ("node",), units=S_PER_UNIT, measured=_TIMES))
    return reader.entries(), reader.is_dated


class _Reader:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._node, self._end, self._duration = map(sheet.column, ("node", "end", "duration"))
        self._cause, self._category = sheet.column("cause") or sheet.column("description"), sheet.column("category")
        self._edge = sheet.column("event_type")
        start = sheet.column("start") or sheet.column("date") or sheet.column("time") or sheet.column("day")
        if not start:
            raise sheet.error([(sheet.heading_line, "no column is headed start; add or correct the heading")])
        self._start = start
        self._time_of_day = sheet.column("time") if start.name == "date" else None
        self._style = Style(sheet.separator, has_dates=True)
        self._rows = [row for row in sheet.rows if not _NO_FAULT.fullmatch(row.cells[0])]
        self.is_dated = False

    def entries(self) -> list[Entry]:
        # A later row may show how an earlier one is meant, as 25/03/2026 does for 01/03/2026.
        self._read_rows()
        self._style.doubt = None
        entries, mistakes = self._read_rows()
        if mistakes:
            raise self._sheet.error(mistakes)
        if all(entry.fault.repaired_at == STILL_OUT for entry in entries):  # Nobody fills in that column.
            for entry in entries:
                entry.fault.repaired_at = None
        return entries

    def _read_rows(self) -> tuple[list[Entry], list[tuple[int, str]]]:
        entries: list[Entry] = []
        mistakes = []
        for row in self._rows:
            try:
                entries += self._entries(row)
            except ValueError as error:
                mistakes.append((row.line, str(error)))
            if len(entries) > MAX_FAULTS:
                raise self._sheet.error([(row.line, f"there are over {MAX_FAULTS:,} faults; give a shorter period")])
        return entries, mistakes

    def _entries(self, row: Row) -> list[Entry]:
        nodes = [] if row.text(self._node).lower() in NO_VALUE else hostlist.expand(self._node_text(row))
        if not nodes:
            raise ValueError("the node is missing; name it, or remove the row")
        at = self._instant(f"{row.text(self._start)} {row.text(self._time_of_day)}".strip(), self._start)
        if math.isnan(at):
            raise ValueError(
                f"{quoted(self._start.heading)} has no time; give the time of the fault, or remove the row"
            )
        edge = _EDGES.get(row.text(self._edge).lower().replace(" ", "_")) if self._edge else "whole"
        if not edge:
            raise ValueError(f"{quoted(row.text(self._edge))} is not an event type; write fault_start or fault_end")
        back_at, cause, category = self._repaired_at(row, at), row.text(self._cause), row.text(self._category) or None
        faults = (Fault(node=node, at=at, cause=cause, category=category, repaired_at=back_at) for node in nodes)
        return [Entry(row.line, edge, fault) for fault in faults]

    def _node_text(self, row: Row) -> str:
        """A space parts two names in a hostlist, but `node 7` is one."""
        return re.sub(r"(?<![,;\s])\s+(?=[0-9]+\b)", "_", row.text(self._node)).replace(";", ",")

    def _repaired_at(self, row: Row, at: float) -> float | None:
        if column := self._end:
            end = math.nan if row.text(column).lower() in _OPEN else self._instant(row.text(column), column)
        elif column := self._duration:
            end = at + self._duration_s(row.text(column), column)
        else:
            return None
        # A repair that is known only by its day may be earlier than the fault's hour.
        if end < at - DAY_S * (":" not in row.text(column) and self.is_dated):
            raise ValueError(f"the repair at {quoted(row.text(column))} is before the fault; correct one of them")
        return STILL_OUT if math.isnan(end) else max(at, end)

    def _duration_s(self, text: str, column: Column) -> float:
        unit_s = S_PER_UNIT.get(column.unit.lower())
        if not unit_s and re.fullmatch(r"[0-9.,]+", text):
            raise ValueError(f"{quoted(text)} has no unit; head the column like {column.name}_hours, or write 5h")
        seconds = math.nan if text.lower() in _OPEN else float(self._style.durations_s([text], unit_s or 1)[0])
        self._check_doubt()
        if seconds < 0:
            raise ValueError(f"{quoted(text)} is not a duration; write it like 90m, 5h or 2-04:00:00")
        return seconds

    def _instant(self, text: str, column: Column) -> float:
        unit_s = S_PER_UNIT.get(column.unit.lower())
        is_in_days = self._start.name == "day" or self._start.heading.lower().replace(" ", "_") == "event_time"
        if not unit_s and is_in_days and re.fullmatch(r"[0-9]{0,4}([.,][0-9]*)?", text):
            unit_s = DAY_S
        try:
            at = float(self._style.instants_s([text], unit_s)[0])
        except MixedError as error:
            raise ValueError(str(error)) from None
        self._check_doubt()
        if math.isnan(at):
            return at
        self.is_dated = _DATED_S[0] < at < _DATED_S[1] and (not unit_s or unit_s <= 1)
        if not (self.is_dated or (unit_s and 0 <= at <= MAX_DAYS * DAY_S)):
            step = f"write it like 2026-03-01 08:00, or head the column like {column.name}_days"
            raise ValueError(f"{quoted(text)} is not a date; {step}")
        return as_local(at) if self._style.clock == dates.LOCAL else at

    def _check_doubt(self) -> None:
        if doubt := self._style.doubt:
            self._style.doubt = None
            raise ValueError(f"{quoted(doubt[0])} {doubt[1]}")
