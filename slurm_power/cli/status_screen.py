"""Lays an overview out as the lines that `status` and `top` show. No I/O.

Every cell passes through `printable`, and none through rich's markup.
"""

import math
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from slurm_power.recorder.status.model import DaemonView, DeviceView, DimmedJob, Freshness, Overview, Problem
from slurm_power.text import counted, printable
from slurm_power.units import format_instant, format_power

Cell = str | Text

_INDENT = 10
_NO_BREAK = "\N{NO-BREAK SPACE}"
_DEFAULT_ROWS = 5  # of a table, where no screen sets its length
_MIN_ROWS = 2
_TABLE_OVERHEAD = 2  # a blank line and the header
_NAME_CELLS = 32
_HOSTLIST_CHARACTERS = 24
_BADGES = {"critical": ("CRITICAL", "bold red"), "warning": ("WARNING", "bold yellow"), "info": ("note", "cyan")}
_LEVELS = {
    "short": ("over, at the floors", "red"),
    "over": ("over budget", "red"),
    "limiting": ("dims jobs", "yellow"),
    "near": ("near budget", "yellow"),
    "unknown": ("unknown", "dim"),
    "ok": ("", "green"),
}
_HEALTH_COLOURS = {"faulty": "red", "down": "red", "ok": "green", "asleep": "dim", "unwatched": "dim", "out": ""}
_HEALTH_WORDS = {"out": "drained by hand", "held": "held for power", "unwatched": "with no agent"}
_EVENT_COLOURS = {"critical": "red", "warning": "yellow"}
_TOP_HELP = "q quits   |   slurm-power node NAME, job ID and events say more"
_DAEMON_WORDS = {"absent": "never heard", "awaited": "not heard yet"}


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The space to draw in. None means no limit, as in a pipe."""

    width: int | None = None
    height: int | None = None
    is_whole: bool = False  # every row of every table
    is_ascii: bool = False


def _escaped(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def elapsed(seconds: float) -> str:
    """As sacct prints it."""
    days, rest = divmod(max(0, round(seconds)), 86_400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def _table(header: Sequence[str], rows: Sequence[Sequence[Cell]], right_aligned: Collection[str] = ()) -> list[Text]:
    """A column that is empty in every row is left out."""
    cells = [[Text(title, "bold") for title in header]]
    cells += [[_escaped(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    shown = [i for i in range(len(header)) if any(row[i] for row in cells[1:])]
    widths = {i: max(row[i].cell_len for row in cells) for i in shown}
    lines = []
    for row in cells:
        line = Text()
        for i in shown:
            gap = " " * (widths[i] - row[i].cell_len)
            line.append(Text.assemble(gap, row[i], "  ") if header[i] in right_aligned else row[i] + gap + "  ")
        line.rstrip()
        lines.append(line)
    return lines


def _headline(overview: Overview) -> Text:
    critical, warnings = (sum(p.severity == s for p in overview.problems) for s in ("critical", "warning"))
    if critical:
        words, colour = f"{critical} critical", "red"
        if warnings:
            words += f", {counted(warnings, 'warning')}"
    elif warnings:
        words, colour = counted(warnings, "warning"), "yellow"
    elif overview.hidden:
        words, colour = "Nothing that you may see needs attention", "default"
    else:
        words, colour = "Nothing needs attention", "green"
    rest = f"   {format_instant(overview.time)}   mode {printable(overview.mode)}"
    return Text.assemble((words, f"bold {colour}"), (rest, "dim"))


def _wrapped(lead: Text, words: str, style: str, width: int | None) -> list[Text]:
    room = max(20, width - len(lead)) if width else 10**6
    first, *rest = [line.replace(_NO_BREAK, " ") for line in textwrap.wrap(words, room, break_on_hyphens=False)] or [""]
    return [Text.assemble(lead, (first, style)), *(Text.assemble(" " * len(lead), (line, style)) for line in rest)]


def _problem(problem: Problem, now: float, width: int | None) -> list[Text]:
    word, style = _BADGES[problem.severity]
    what = printable(problem.what) + (f" [{elapsed(now - problem.since)}{_NO_BREAK}ago]" if problem.since else "")
    lines = _wrapped(Text(word.ljust(_INDENT), style), what, "" if problem.severity == "info" else "bold", width)
    for label, words in (("done: ", problem.done), ("next: ", problem.next)):
        if words:
            lines += _wrapped(Text(" " * _INDENT + label, "dim"), printable(words), "", width)
    return lines


def _problems(overview: Overview, width: int | None, room: float) -> list[Text]:
    """To fit in `room` lines, the mildest problems shrink to a line each, and are then left out."""
    blocks = [_problem(problem, overview.time, width) for problem in overview.problems]
    for i in reversed(range(1, len(blocks))):
        if sum(map(len, blocks)) > room:
            word, style = _BADGES[overview.problems[i].severity]
            blocks[i] = [Text.assemble((word.ljust(_INDENT), style), _escaped(overview.problems[i].what))]
    footnote: list[Text] = []
    while len(blocks) > 1 and sum(map(len, blocks)) + len(footnote) > room:
        blocks.pop()
        footnote = [_more(len(overview.problems) - len(blocks), "problems")]
    return [line for block in blocks for line in block] + footnote


def _more(count: int, what: str) -> Text:
    return Text(f"... more {what}: {count:,}; see slurm-power status --all", "dim")


def _bar(load: float | None, colour: str, frame: Frame) -> Text:
    if frame.width is None:
        return Text()
    size = 20 if frame.width >= 100 else 10
    full = 0 if load is None else math.floor(min(1, load) * size)
    on, off = "#." if frame.is_ascii else "━╌"
    return Text.assemble((on * full, colour), (off * (size - full), "dim"))


def _device_row(device: DeviceView, frame: Frame) -> list[Cell]:
    words, colour = _LEVELS[device.level]
    about = "~" if device.is_estimate else ""
    notes = [words]
    if device.effective_w < round(device.budget_w):
        notes.append(f"curtailed from {format_power(device.budget_w)}")
    if device.meter == "lost":
        notes.append("meter lost")
    if device.rating:
        notes.append(device.rating.removeprefix(device.name).strip())
    return [
        device.name,
        "?" if device.draw_w is None else about + format_power(device.draw_w),
        format_power(device.effective_w),
        Text("?" if device.load is None else f"{device.load:.0%}", colour),
        _bar(device.load, colour, frame),
        "; ".join(filter(None, notes)),
    ]


def _devices(overview: Overview, count: int, frame: Frame) -> list[Text]:
    rank = {level: place for place, level in enumerate(_LEVELS)}
    devices = sorted(overview.devices, key=lambda device: (rank[device.level], -(device.load or 0)))
    rows = [_device_row(device, frame) for device in devices[:count]]
    return _table(("DEVICE", "DRAW", "BUDGET", "LOAD", "", "STATE"), rows, ("DRAW", "BUDGET", "LOAD"))


def _job_row(job: DimmedJob, now: float, name_cells: int) -> list[Cell]:
    name = _escaped(job.name or "-")
    if name.cell_len > name_cells:
        name.truncate(name_cells - 1)
        name.append("+")  # as in sacct
    limit = Text(f"({job.limit_w} W)" if job.is_observed else f"{job.limit_w} W", "yellow")
    figures = f"{job.gpus:,}", limit, f"{job.cap_w} W", job.device or "-", elapsed(now - job.since)
    return [job.job, job.user or "-", *figures, name]


def _jobs(overview: Overview, count: int, frame: Frame) -> list[Text]:
    """The name comes last, so that nothing in it can shift or pose as another column."""
    name_cells = 1000 if frame.is_whole else _NAME_CELLS
    rows = [_job_row(job, overview.time, name_cells) for job in overview.dimmed[:count]]
    return _table(("JOB", "USER", "GPUS", "LIMIT", "CAP", "DEVICE", "DIMMED", "NAME"), rows, ("GPUS", "LIMIT", "CAP"))


def _incidents(overview: Overview) -> list[Text]:
    rows = [
        [one.node, str(one.event), format_instant(one.since), one.summary, one.next] for one in overview.incidents
    ] + [[group.nodes, "-", "-", group.reason or "-", "-"] for group in overview.out_of_service]
    return [Text(), *_table(("NODELIST", "EVENT", "SINCE", "CAUSE", "NEXT"), rows)] if rows else []


def _recoveries(overview: Overview) -> list[Text]:
    rows = [
        [job.job, job.user or "-", str(job.event), job.node, job.stage, format_instant(job.since), job.name or "-"]
        for job in overview.recoveries
    ]
    return [Text(), *_table(("JOB", "USER", "EVENT", "NODE", "RECOVERY", "SINCE", "NAME"), rows)] if rows else []


def _marked_if_stale(lines: list[Text], freshness: Freshness) -> list[Text]:
    if not freshness.is_stale or freshness.age_s is None:
        return lines
    header = Text.assemble(lines[0], (f"  STALE by {elapsed(freshness.age_s)}", "bold red"))
    return [header, *(Text(line.plain, "dim") for line in lines[1:])]


def _tables(overview: Overview, frame: Frame, room: float) -> list[Text]:
    """The tables of devices and dimmed jobs, which share `room` lines."""
    totals = {}
    if overview.devices and overview.power.age_s is not None:  # Until dimmerd reports, there is only the config.
        totals["devices"] = len(overview.devices)
    if overview.dimmed:
        totals["jobs"] = len(overview.dimmed)
    while totals and room < len(totals) * (_MIN_ROWS + _TABLE_OVERHEAD):
        totals.popitem()
    shown: dict[str, int] = {}
    for name, total in sorted(totals.items(), key=lambda item: item[1]):  # The smaller leaves its rest to the other.
        most = _DEFAULT_ROWS + 1 if math.isinf(room) else int(room / (len(totals) - len(shown)) - _TABLE_OVERHEAD)
        shown[name] = total if frame.is_whole or total <= most else most - 1
        room -= _TABLE_OVERHEAD + min(total, most)
    lines = []
    for name, total in totals.items():
        make_table = _devices if name == "devices" else _jobs
        lines += [Text(), *_marked_if_stale(make_table(overview, shown[name], frame), overview.power)]
        if total > shown[name]:
            lines.append(_more(total - shown[name], name))
    return lines


def _nodes(overview: Overview, hostlist_characters: float) -> Text:
    parts = []
    for health, count in overview.node_counts.items():
        folded = overview.nodes[health]
        words = f"{count:,} {_HEALTH_WORDS.get(health, health)}"
        if health != "ok" and len(folded) <= hostlist_characters:
            words += f" ({folded})"
        parts.append(_escaped(words, _HEALTH_COLOURS.get(health, "yellow")))
    if overview.slurm.is_stale:
        parts.append(Text("Slurm's view is " + ("missing" if overview.slurm.age_s is None else "STALE"), "bold red"))
    return Text.assemble(("Nodes".ljust(_INDENT), "bold"), Text(", ").join(parts))


def _daemon(daemon: DaemonView, *, with_host: bool) -> Text:
    colour = {"up": "green", "standby": "", "silent": "red", "awaited": "yellow"}.get(daemon.state, "dim")
    host = f"@{daemon.host}" if with_host else ""
    return _escaped(f"{daemon.part}{host} {_DAEMON_WORDS.get(daemon.state, daemon.state)}", colour)


def _footer(overview: Overview, frame: Frame) -> list[Text]:
    parts = [daemon.part for daemon in overview.daemons]
    daemons = Text(", ").join(_daemon(d, with_host=parts.count(d.part) > 1) for d in overview.daemons)
    nodes = _nodes(overview, math.inf if frame.is_whole else _HOSTLIST_CHARACTERS)
    if not frame.is_whole and nodes.cell_len > (frame.width or math.inf):
        nodes = _nodes(overview, 0)
    lines = [Text(), nodes] if overview.node_counts else [Text()]
    return [*lines, Text.assemble(("Daemons".ljust(_INDENT), "bold"), daemons)]


def _clip(line: Text, width: int | None) -> Text:
    if width is None or line.cell_len <= width:
        return line
    line = line.copy()
    line.truncate(width - 1)
    return line.append("+", "dim")


def status_screen(overview: Overview, frame: Frame) -> list[Text]:
    """Problems get the room first, and the tables what is left."""
    footer = _footer(overview, frame)
    room = frame.height - len(footer) - 2 if frame.height and not frame.is_whole else math.inf
    problems = _problems(overview, frame.width, room)
    lines = [_headline(overview)]
    if problems:
        lines += [Text(), *problems]
    lines += _tables(overview, frame, room - len(problems))
    if frame.is_whole:
        return lines + _incidents(overview) + _recoveries(overview) + footer
    return [_clip(line, frame.width) for line in lines + footer]


@dataclass(frozen=True)
class TopData:
    """The recorder's latest answers to `top`."""

    overview: Overview | None = None
    events: Sequence[dict[str, Any]] = ()
    received_s: float = 0
    error: str | None = None  # of the last query


def _events(events: Sequence[dict[str, Any]], room: int) -> list[Text]:
    """Newest first."""
    rows = [
        [
            format_instant(e["time"]),
            _escaped(e["kind"], _EVENT_COLOURS.get(e["severity"], "")),
            e["node"] or "-",
            e["summary"],
        ]
        for e in list(reversed(events))[: max(0, room - _TABLE_OVERHEAD)]
    ]
    return [Text(), *_table(("TIME", "KIND", "NODE", "LATEST EVENTS"), rows)] if rows else []


def _stale_banner(data: TopData, age_s: float, stale_after_s: float) -> list[Text]:
    if not data.error and age_s <= stale_after_s:
        return []
    title = f"STALE: what follows is {elapsed(age_s)} old" if data.overview else "The cluster's state is unknown"
    reasons = (data.error or "the recorder is slow to answer").splitlines()
    return [Text(f"{title}; still trying", "bold red"), *map(_escaped, reasons), Text()]


def top_screen(data: TopData, frame: Frame, now_s: float, stale_after_s: float) -> list[Text]:
    """The status screen and the latest events, in exactly the frame's height."""
    room = max(0, (frame.height or 0) - 1)
    lines = _stale_banner(data, now_s - data.received_s, stale_after_s)
    if data.overview:
        body = status_screen(data.overview, replace(frame, height=max(1, room - len(lines))))
        body += _events(data.events, room - len(lines) - len(body))
        # An old headline must not go on saying that all is well.
        lines += [Text(line.plain, "dim") for line in body[2:]] if lines else body
    elif not lines:
        lines = [Text("Asking the recorder", "dim")]
    return [_clip(line, frame.width) for line in [*(lines + [Text()] * room)[:room], Text(_TOP_HELP, "dim")]]
