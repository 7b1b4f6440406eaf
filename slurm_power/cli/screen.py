"""Lays an overview out as lines, for `status` and `top`. No I/O.

Every cell passes through `printable`, and none through rich's markup.
"""

import math
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rich.text import Text

from slurm_power.recorder.status.model import DaemonView, DeviceView, DimmedJob, Freshness, Overview, Problem
from slurm_power.text import counted, printable
from slurm_power.units import format_instant, format_power

Cell = str | Text

_INDENT = 10
_TIE = "\N{NO-BREAK SPACE}"
_USUAL_ROWS = 5  # of a table, where no screen sets its length
_LEAST_ROWS = 2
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
_HEALTH = {"faulty": "red", "down": "red", "ok": "green", "asleep": "dim", "unwatched": "dim", "out": ""}
_HEALTH_WORDS = {"out": "drained by hand", "held": "held for power", "unwatched": "with no agent"}
_DAEMON_WORDS = {"absent": "never heard", "awaited": "not heard yet"}


@dataclass(frozen=True, kw_only=True)
class Frame:
    """None means no limit, as in a pipe."""

    width: int | None = None
    height: int | None = None
    is_whole: bool = False  # every row of every table
    is_ascii: bool = False


def safe(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def elapsed(seconds: float) -> str:
    """As sacct prints it."""
    days, rest = divmod(max(0, round(seconds)), 86_400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], to_the_right: Collection[str] = ()) -> list[Text]:
    """A column that is empty in every row is left out."""
    cells = [[Text(title, "bold") for title in header]]
    cells += [[safe(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    shown = [i for i in range(len(header)) if any(row[i] for row in cells[1:])]
    widths = {i: max(row[i].cell_len for row in cells) for i in shown}
    lines = []
    for row in cells:
        line = Text()
        for i in shown:
            gap = " " * (widths[i] - row[i].cell_len)
            line.append(Text.assemble(gap, row[i], "  ") if header[i] in to_the_right else row[i] + gap + "  ")
        line.rstrip()
        lines.append(line)
    return lines


def headline(overview: Overview) -> Text:
    critical, warnings = (sum(p.severity == s for p in overview.problems) for s in ("critical", "warning"))
    counts = [f"{critical} critical"] * bool(critical) + [counted(warnings, "warning")] * bool(warnings)
    calm = "Nothing that you may see needs attention" if overview.hidden else "Nothing needs attention"
    colour = "red" if critical else "yellow" if warnings else "default" if overview.hidden else "green"
    rest = f"   {format_instant(overview.time)}   mode {printable(overview.mode)}"
    return Text.assemble((", ".join(counts) or calm, f"bold {colour}"), (rest, "dim"))


def _sentence(lead: Text, words: str, style: str, width: int | None) -> list[Text]:
    room = max(20, width - len(lead)) if width else 10**6
    first, *rest = [line.replace(_TIE, " ") for line in textwrap.wrap(words, room, break_on_hyphens=False)] or [""]
    return [Text.assemble(lead, (first, style)), *(Text.assemble(" " * len(lead), (line, style)) for line in rest)]


def _problem(problem: Problem, now: float, width: int | None) -> list[Text]:
    word, style = _BADGES[problem.severity]
    what = printable(problem.what) + (f" [{elapsed(now - problem.since)}{_TIE}ago]" if problem.since else "")
    lines = _sentence(Text(word.ljust(_INDENT), style), what, "bold" * (problem.severity != "info"), width)
    for label, words in (("done: ", problem.done), ("next: ", problem.next)):
        if words:
            lines += _sentence(Text(" " * _INDENT + label, "dim"), printable(words), "", width)
    return lines


def _problems(overview: Overview, width: int | None, room: float) -> list[Text]:
    """The mildest shrink to a line each, and then go."""
    blocks = [_problem(problem, overview.time, width) for problem in overview.problems]
    for i in reversed(range(1, len(blocks))):
        if sum(map(len, blocks)) > room:
            word, style = _BADGES[overview.problems[i].severity]
            blocks[i] = [Text.assemble((word.ljust(_INDENT), style), safe(overview.problems[i].what))]
    gone = 0
    while len(blocks) > 1 and sum(map(len, blocks)) + bool(gone) > room:
        blocks, gone = blocks[:-1], gone + 1
    return [line for block in blocks for line in block] + [_more(gone, "problems")] * bool(gone)


def _more(count: int, what: str) -> Text:
    return Text(f"... more {what}: {count:,}; see slurm-power status --all", "dim")


def _bar(load: float | None, colour: str, frame: Frame) -> Text:
    size = 0 if frame.width is None else 20 if frame.width >= 100 else 10
    full = 0 if load is None else math.floor(min(1, load) * size)
    on, off = "#." if frame.is_ascii else "━╌"
    return Text.assemble((on * full, colour), (off * (size - full), "dim"))


def _device_row(device: DeviceView, frame: Frame) -> list[Cell]:
    words, colour = _LEVELS[device.level]
    about = "~" * device.is_estimate
    notes = [
        words,
        f"curtailed from {format_power(device.budget_w)}" * (device.effective_w < round(device.budget_w)),
        "meter lost" * (device.meter == "lost"),
        device.rating.removeprefix(device.name).strip() if device.rating else "",
    ]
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
    return table(("DEVICE", "DRAW", "BUDGET", "LOAD", "", "STATE"), rows, ("DRAW", "BUDGET", "LOAD"))


def _job_row(job: DimmedJob, now: float, name_cells: int) -> list[Cell]:
    name = safe(job.name or "-")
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
    return table(("JOB", "USER", "GPUS", "LIMIT", "CAP", "DEVICE", "DIMMED", "NAME"), rows, ("GPUS", "LIMIT", "CAP"))


def _incidents(overview: Overview) -> list[Text]:
    rows = [
        [one.node, str(one.event), format_instant(one.since), one.summary, one.next] for one in overview.incidents
    ] + [[group.nodes, "-", "-", group.reason or "-", "-"] for group in overview.out_of_service]
    return [Text(), *table(("NODELIST", "EVENT", "SINCE", "CAUSE", "NEXT"), rows)] if rows else []


def _recoveries(overview: Overview) -> list[Text]:
    rows = [
        [job.job, job.user or "-", str(job.event), job.node, job.stage, format_instant(job.since), job.name or "-"]
        for job in overview.recoveries
    ]
    return [Text(), *table(("JOB", "USER", "EVENT", "NODE", "RECOVERY", "SINCE", "NAME"), rows)] if rows else []


def _aged(lines: list[Text], freshness: Freshness) -> list[Text]:
    if not freshness.is_stale or freshness.age_s is None:
        return lines
    header = Text.assemble(lines[0], (f"  STALE by {elapsed(freshness.age_s)}", "bold red"))
    return [header, *(Text(line.plain, "dim") for line in lines[1:])]


def _tables(overview: Overview, frame: Frame, room: float) -> list[Text]:
    """With no word from dimmerd, there is only the config to show."""
    has_figures = overview.power.age_s is not None
    sections = [(_devices, len(overview.devices) * has_figures, "devices"), (_jobs, len(overview.dimmed), "jobs")]
    sections = [section for section in sections if section[1]]
    if room < len(sections) * (_LEAST_ROWS + 2):
        sections = sections[: int(room >= _LEAST_ROWS + 2)]
    counts = {}
    for done, (_, total, name) in enumerate(sorted(sections, key=lambda section: section[1])):
        share = room / (len(sections) - done) - 2  # a blank line and the header
        most = _USUAL_ROWS + 1 if math.isinf(room) else int(share)
        counts[name] = total if frame.is_whole or total <= most else most - 1
        room -= 2 + min(total, most)
    lines = []
    for make, total, name in sections:
        lines += [Text(), *_aged(make(overview, counts[name], frame), overview.power)]
        lines += [_more(total - counts[name], name)] * (total > counts[name])
    return lines


def _nodes(overview: Overview, hostlist_characters: float) -> Text:
    parts = []
    for health, count in overview.node_counts.items():
        folded = overview.nodes[health]
        is_named = health != "ok" and len(folded) <= hostlist_characters
        words = f"{count:,} {_HEALTH_WORDS.get(health, health)}" + f" ({folded})" * is_named
        parts.append(safe(words, _HEALTH.get(health, "yellow")))
    if overview.slurm.is_stale:
        parts.append(Text("Slurm's view is " + ("missing" if overview.slurm.age_s is None else "STALE"), "bold red"))
    return Text.assemble(("Nodes".ljust(_INDENT), "bold"), Text(", ").join(parts))


def _daemon(daemon: DaemonView, *, with_host: bool) -> Text:
    colour = {"up": "green", "standby": "", "silent": "red", "awaited": "yellow"}.get(daemon.state, "dim")
    host = f"@{daemon.host}" * with_host
    return safe(f"{daemon.part}{host} {_DAEMON_WORDS.get(daemon.state, daemon.state)}", colour)


def _footer(overview: Overview, frame: Frame) -> list[Text]:
    parts = [daemon.part for daemon in overview.daemons]
    daemons = Text(", ").join(_daemon(d, with_host=parts.count(d.part) > 1) for d in overview.daemons)
    nodes = _nodes(overview, math.inf if frame.is_whole else _HOSTLIST_CHARACTERS)
    if not frame.is_whole and nodes.cell_len > (frame.width or math.inf):
        nodes = _nodes(overview, 0)
    return [Text(), *[nodes] * bool(overview.node_counts), Text.assemble(("Daemons".ljust(_INDENT), "bold"), daemons)]


def clip(line: Text, width: int | None) -> Text:
    if width is None or line.cell_len <= width:
        return line
    line = line.copy()
    line.truncate(width - 1)
    return line.append("+", "dim")


def screen(overview: Overview, frame: Frame) -> list[Text]:
    """Problems get the room first, and the tables what is left."""
    footer = _footer(overview, frame)
    room = frame.height - len(footer) - 2 if frame.height and not frame.is_whole else math.inf
    problems = _problems(overview, frame.width, room)
    lines = [headline(overview), *[Text()] * bool(problems), *problems]
    lines += _tables(overview, frame, room - len(problems))
    if frame.is_whole:
        return lines + _incidents(overview) + _recoveries(overview) + footer
    return [clip(line, frame.width) for line in lines + footer]
