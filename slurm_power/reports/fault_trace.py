"""A site's list of faults: JSON as in the InfiniteHBD trace, or a CSV file."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs import tidy
from slurm_power.inputs.jobs.source import Source, open_source
from slurm_power.reports.evidence import DAY_S, STILL_OUT, Choice, Evidence, Fault, merge_storms
from slurm_power.reports.fault_sheet import MAX_DAYS, Entry, read_fault_sheet
from slurm_power.text import printable, quoted

MAX_LENGTH = 32 * 2**20
_NOT_THE_NODES = re.compile(r"(?i)(?:user|application|job|planned|scheduled)\b")
_SHAPE = '{"node_id": "n1", "event_time": 3.5, "event_type": "fault_start"}'


class _Trace(NamedTuple):
    name: str
    faults: list[Fault]
    is_dated: bool
    notes: list[str]


def _whole_text(source: Source) -> str:
    text = ""
    for block in source.blocks():
        text += block
        if len(text) > MAX_LENGTH:
            raise source.error(f"is larger than {MAX_LENGTH // 2**20} MB; cut it down to the period that is needed")
    return text.rstrip("\x1a")


def _json_records(source: Source, text: str) -> list[Any]:
    """A list, an object around one list, or one record to a line."""
    try:
        is_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
        found = [json.loads(line) for line in text.splitlines() if line.strip()] if is_lines else json.loads(text)
    except json.JSONDecodeError as error:
        where = None if is_lines else error.lineno
        raise source.error(f"is not valid JSON ({error.msg}); mend it, or copy it again", where) from None
    except (ValueError, RecursionError):
        raise source.error(f"is not a list of faults; give records like {_SHAPE}") from None
    if isinstance(found, list):
        return found
    lists: list[list[Any]] = [value for value in found.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 else [found]


def _json_entry(place: int, record: Any) -> Entry:
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    node, days, edge = (fields.get(key) for key in ("node_id", "event_time", "event_type"))
    if not isinstance(node, str | int) or not str(node).strip() or days is None or edge is None:
        raise ValueError(f"it lacks a node_id, an event_time or an event_type; write it like {_SHAPE}")
    if (edge := str(edge).strip().lower()) not in ("fault_start", "fault_end"):
        raise ValueError(f"event_type is {quoted(edge)}; write fault_start or fault_end")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?(e-[0-9]+)?", str(days).strip()) or float(days) > MAX_DAYS:
        raise ValueError(f"event_time is {quoted(str(days))}; give the days since the trace began, like 3.5")
    kind = fields.get("fault_type")
    parts = {key.lower(): tidy(str(value or "")) for key, value in kind.items()} if isinstance(kind, Mapping) else {}
    cause = ": ".join(filter(None, (parts.get("class"), parts.get("desc")))) or (kind if isinstance(kind, str) else "")
    fault = Fault(node=tidy(str(node)), at=float(days) * DAY_S, cause=tidy(cause), category=parts.get("level") or None)
    return Entry(place, "start" if edge == "fault_start" else "end", fault)


def _json_entries(source: Source, text: str) -> list[Entry]:
    entries = []
    for place, record in enumerate(_json_records(source, text), 1):
        try:
            entries.append(_json_entry(place, record))
        except ValueError as error:
            raise SlurmPowerError(f"{source.name}: record {place}: {error}") from None
    return entries


def _paired(entries: Iterable[Entry], notes: list[str]) -> list[Fault]:
    """An end closes the node's oldest open fault of the same cause, or else its oldest."""
    faults, unmatched = [], 0
    standing: dict[str | None, list[Fault]] = defaultdict(list)
    in_order = sorted(entries, key=lambda entry: (entry.fault.at, entry.edge == "end"))
    has_ends = any(entry.edge == "end" for entry in in_order)
    for _, edge, fault in in_order:
        waiting = standing[fault.node]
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


def _one_spelling(faults: list[Fault]) -> None:
    """People type `GPU` on one day and `gpu` on the next."""
    spellings: dict[tuple[str, str], str] = {}
    for fault in faults:
        fault.cause = fault.cause or "unknown"
        for name in ("node", "cause", "category"):
            if text := getattr(fault, name):
                setattr(fault, name, spellings.setdefault((name, " ".join(text.casefold().rstrip(".").split())), text))


def _read(path: Path) -> _Trace:
    with open_source(path, None) as source:
        text = _whole_text(source)
    is_json = re.match(r'(?:\s|(?://|```).*\n)*(?:\[\s*(?:[{\]/]|$)|\{\s*["}/])', text)
    entries, is_dated = (_json_entries(source, text), False) if is_json else read_fault_sheet(text, source.name)
    _one_spelling([entry.fault for entry in entries])
    notes: list[str] = []
    listed = _paired(entries, notes)
    real = [fault for fault in listed if not _NOT_THE_NODES.match(fault.category or "")]
    if len(real) < len(listed):
        notes.append(f"Left out as planned, or as a user's own: {len(listed) - len(real):,} faults.")
    faults = merge_storms(real)
    if len(faults) < len(real):
        notes.append(f"Counted once, as repeats on a node within ten minutes: {len(real) - len(faults):,} more faults.")
    return _Trace(source.name, faults, is_dated, notes)


def _period(trace: _Trace, choice: Choice, days: float | None) -> tuple[float, float]:
    """--days alone is only the length of the watch. Like the fleet, it cannot be told from the faults."""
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
        step = "give at least that" + ", or choose a part with -S" * trace.is_dated
        raise SlurmPowerError(f"--days is {days:g}, but the faults in {trace.name} span {span_s / DAY_S:,.1f}; {step}")
    since = min(first, last - period_s if trace.is_dated else max(0, last - period_s))
    return since, since + period_s


def read_fault_trace(path: Path, fleet: int, days: float | None, choice: Choice) -> Evidence:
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
    return Evidence(
        source=printable(Path(trace.name).name),
        since=since,
        until=until,
        faults=faults,
        earlier=[fault for fault in trace.faults if fault.at < since],
        fleet=fleet,
        is_dated=trace.is_dated or is_cut,
        notes=trace.notes,
    )
