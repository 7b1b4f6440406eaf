"""The screen of `status` and `top`: first its layout, and then the terminal, which `top` restores at its end.

All text passes through `printable`, and none through rich's markup.
"""

import math
import os
import select
import signal
import sys
import termios
import textwrap
import threading
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.client import ask_overview, ask_recorder
from slurm_power.recorder.status.model import DeviceView, DimmedJob, Overview, Problem
from slurm_power.text import counted, printable
from slurm_power.units import format_instant, format_power
from slurm_power.wire.messages import EventsQuery
from slurm_power.wire.rpc import NoResponseError

StyledRow = tuple[str, Sequence[object]]  # a style, and the cells

_INDENT = 10
_PIPE_TABLE_LINES = 8
_SLOW_S = 3.0
_BADGES = {"critical": ("CRITICAL", "red"), "warning": ("WARNING", "yellow"), "info": ("note", "cyan")}
_LEVELS = {
    "short": ("over, at the floors", "red"),
    "over": ("over budget", "red"),
    "limiting": ("dims jobs", "yellow"),
    "near": ("near budget", "yellow"),
    "unknown": ("unknown", "dim"),
    "ok": ("", "green"),
}
_STATE_WORDS = {
    "out": "drained by hand",
    "held": "held for power",
    "unwatched": "with no agent",
    "absent": "never heard",
    "awaited": "not heard yet",
}
_TOP_HELP = "q quits   |   slurm-power node NAME, job ID and events say more"


def elapsed(seconds: float) -> str:
    """As sacct prints it."""
    days, rest = divmod(max(0, round(seconds)), 86_400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock


def _more(count: int, what: str) -> Text:
    return Text(f"... more {what}: {count:,}; see slurm-power status --all", "dim")


def _table(what: str, header: str, rows: Sequence[StyledRow], room: float = math.inf) -> list[Text]:
    """A blank line, the header and as many rows as fit. Other people's text goes last, where it can shift nothing."""
    if not rows or room < 4:
        return []
    shown = rows if len(rows) + 2 <= room else rows[: int(room) - 3]
    cells = [header.split(), *(["-" if cell is None else printable(str(cell)) for cell in row] for _, row in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [Text()]
    for row, style in zip(cells, ["bold", *(style for style, _ in shown)], strict=True):
        lines.append(Text("  ".join(map(str.ljust, row, widths)).rstrip(), style))
    return lines if shown is rows else [*lines, _more(len(rows) - len(shown), what)]


def _headline(overview: Overview) -> Text:
    critical, warnings = (sum(p.severity == s for p in overview.problems) for s in ("critical", "warning"))
    if critical:
        words, colour = f"{critical} critical, {counted(warnings, 'warning')}", "red"
    elif warnings:
        words, colour = counted(warnings, "warning"), "yellow"
    elif overview.hidden:
        words, colour = "Nothing that you may see needs attention", "default"
    else:
        words, colour = "Nothing needs attention", "green"
    rest = f"   {format_instant(overview.time)}   mode {printable(overview.mode)}"
    return Text.assemble((words, f"bold {colour}"), (rest, "dim"))


def _problem(problem: Problem, now: float, width: int | None) -> list[Text]:
    badge, colour = _BADGES[problem.severity]
    what = problem.what + (f" [{elapsed(now - problem.since)} ago]" if problem.since else "")
    lines = []
    for label, words, style in ((badge, what, colour), ("done: ", problem.done, ""), ("next: ", problem.next, "")):
        lead = label.ljust(_INDENT) if style else " " * _INDENT + label
        for line in textwrap.wrap(printable(words), max(20, (width or 10**6) - len(lead)), break_on_hyphens=False):
            lines.append(Text(lead + line, style))
            lead = " " * len(lead)
    return lines


def _problems(overview: Overview, width: int | None, room: float) -> list[Text]:
    """To fit in `room` lines, all but the worst problem may shrink to a line each, and are then left out."""
    lines: list[Text] = []
    for number, problem in enumerate(overview.problems):
        block, later = _problem(problem, overview.time, width), len(overview.problems) - number - 1
        if not lines or len(lines) + len(block) + later <= room:
            lines += block
        elif len(lines) + 1 + min(later, 1) <= room:
            lines.append(_problem(problem, overview.time, None)[0])
        else:
            return [*lines, _more(later + 1, "problems")]
    return lines


def _device_row(device: DeviceView) -> StyledRow:
    words, colour = _LEVELS[device.level]
    notes = [words]
    if device.effective_w < round(device.budget_w):
        notes.append(f"curtailed from {format_power(device.budget_w)}")
    if device.meter == "lost":
        notes.append("meter lost")
    if device.rating:
        notes.append(device.rating.removeprefix(device.name).strip())
    draw = "?" if device.draw_w is None else ("~" if device.is_estimate else "") + format_power(device.draw_w)
    load = "?" if device.load is None else f"{device.load:4.0%} {'#' * int(10 * min(1, device.load))}"
    return colour, (device.name, draw, format_power(device.effective_w), load, "; ".join(filter(None, notes)))


def _job_row(job: DimmedJob, now: float) -> StyledRow:
    limit = f"({job.limit_w} W)" if job.is_observed else f"{job.limit_w} W"
    return "", (job.job, job.user, job.gpus, limit, f"{job.cap_w} W", job.device, elapsed(now - job.since), job.name)


def _power_tables(overview: Overview, room: float) -> list[Text]:
    """The devices, fullest first, and the dimmed jobs. One table may use the part of its half that the other leaves."""
    age_s, levels = overview.power.age_s, list(_LEVELS)
    devices = [] if age_s is None else overview.devices  # Until dimmerd reports, there is only the config.
    rows = [_device_row(d) for d in sorted(devices, key=lambda d: (levels.index(d.level), -(d.load or 0)))]
    jobs = [_job_row(job, overview.time) for job in overview.dimmed]
    devices_room = max(room / 2, room - len(jobs) - 2) if jobs else room
    lines = _table("devices", "DEVICE DRAW BUDGET LOAD STATE", rows, devices_room)
    lines += _table("jobs", "JOB USER GPUS LIMIT CAP DEVICE DIMMED NAME", jobs, room - len(lines))
    if lines and age_s and overview.power.is_stale:
        return [Text(f"STALE by {elapsed(age_s)}:", "bold red"), *(Text(line.plain, "dim") for line in lines[1:])]
    return lines


def _health_tables(overview: Overview) -> list[Text]:
    nodes: list[StyledRow] = [
        *(("", (i.node, i.event, format_instant(i.since), i.next, i.summary)) for i in overview.incidents),
        *(("", (group.nodes, None, None, None, group.reason)) for group in overview.out_of_service),
    ]
    recoveries = overview.recoveries
    jobs = [("", (j.job, j.user, j.event, j.node, j.stage, format_instant(j.since), j.name)) for j in recoveries]
    lines = _table("nodes", "NODELIST EVENT SINCE NEXT CAUSE", nodes)
    return lines + _table("jobs", "JOB USER EVENT NODE RECOVERY SINCE NAME", jobs)


def _footer(overview: Overview, hostlist_characters: float) -> list[Text]:
    nodes = []
    if overview.slurm.is_stale:
        nodes.append("Slurm's view is " + ("missing" if overview.slurm.age_s is None else "STALE"))
    for health, count in overview.node_counts.items():
        words, folded = f"{count:,} {_STATE_WORDS.get(health, health)}", overview.nodes[health]
        nodes.append(f"{words} ({folded})" if health != "ok" and len(folded) <= hostlist_characters else words)
    parts = [daemon.part for daemon in overview.daemons]
    daemons = [
        (f"{d.part}@{d.host} " if parts.count(d.part) > 1 else f"{d.part} ") + _STATE_WORDS.get(d.state, d.state)
        for d in overview.daemons
    ]
    lines = {"Nodes": ", ".join(nodes), "Daemons": ", ".join(daemons)}
    return [Text(), *(Text(label.ljust(_INDENT) + printable(text)) for label, text in lines.items() if text)]


def _clipped(lines: list[Text], width: int | None) -> list[Text]:
    for line in lines:
        if width and line.cell_len > width:
            line.truncate(width - 1)
            line.append("+")  # as in sacct
    return lines


def status_screen(
    overview: Overview, width: int | None = None, height: int | None = None, *, is_whole: bool = False
) -> list[Text]:
    """Problems get the room first, and the tables what is left. A pipe has no width and no height."""
    footer = _footer(overview, math.inf if is_whole else 24)
    if width and not is_whole and any(line.cell_len > width for line in footer):
        footer = _footer(overview, 0)
    room = height - len(footer) - 2 if height and not is_whole else math.inf
    problems = _problems(overview, width, room)
    lines = [_headline(overview), Text(), *problems] if problems else [_headline(overview)]
    if is_whole:
        return lines + _power_tables(overview, room) + _health_tables(overview) + footer
    tables = _power_tables(overview, room - len(problems) if height else 2 * _PIPE_TABLE_LINES)
    return _clipped(lines + tables + footer, width)


@dataclass
class TopData:
    """The recorder's latest answers to `top`."""

    overview: Overview | None = None
    events: Sequence[dict[str, Any]] = ()
    stale_at_s: float = math.inf
    error: str | None = None  # of the last query


def top_screen(data: TopData, width: int, height: int, now_s: float) -> list[Text]:
    """The status screen and the latest events, in exactly that height."""
    room, lines = max(0, height - 1), []
    if data.error or now_s > data.stale_at_s:
        title = f"STALE: this is from {format_instant(data.overview.time)}" if data.overview else "No answer"
        reasons = (data.error or "the recorder is slow to answer").splitlines()
        lines = [Text(f"{title}; still trying", "bold red"), *(Text(printable(line)) for line in reasons), Text()]
    if data.overview:
        body = status_screen(data.overview, width, max(1, room - len(lines)))
        events = [
            (_BADGES[e["severity"]][1], (format_instant(e["time"]), e["kind"], e["node"], e["summary"]))
            for e in reversed(data.events)
        ]
        body += _table("events", "TIME KIND NODE LATEST_EVENTS", events)
        # An old headline must not go on saying that all is well.
        lines += [Text(line.plain, "dim") for line in body[2:]] if lines else body
    lines = (lines or [Text("Asking the recorder", "dim")]) + [Text()] * room
    return _clipped([*lines[:room], Text(_TOP_HELP, "dim")], width)


def fetch(config: Config) -> Overview:
    try:
        return ask_overview(config)
    except NoResponseError:
        host, port = config.controller.hosts[0], config.controller.query_port
        raise SlurmPowerError(
            f"the recorder does not answer at {host} port {port}, so the cluster's state is unknown\n"
            "caps, drains and requeues do not need it, but no notification goes out until it is back\n"
            f"on {host}: systemctl status slurm-power-recorder\n"
            "meanwhile these work: sinfo -R; slurm-power node NAME, curtail, pause --list"
        ) from None


def _console() -> Console:
    """Plain in a pipe or with NO_COLOR, whatever else the environment says."""
    if hasattr(sys.stdout, "reconfigure"):  # A job's name may be in any script.
        sys.stdout.reconfigure(errors="replace")
    is_plain = not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR"))
    return Console(force_terminal=sys.stdout.isatty(), color_system=None if is_plain else "auto", highlight=False)


def show(config: Config, *, is_whole: bool = False) -> None:
    overview, console = fetch(config), _console()
    if console.is_terminal:
        lines = status_screen(overview, console.width, max(24, console.height) - 2, is_whole=is_whole)  # 2 prompts
        console.print(Text("\n").join(lines), soft_wrap=True)
    else:
        click.echo("\n".join(line.plain for line in status_screen(overview, is_whole=is_whole)))


def _keep_fetching(config: Config, every_s: float, data: TopData) -> None:
    """It runs on a thread, so that a recorder that hangs delays no key."""
    while True:
        try:
            overview = fetch(config)
            # Without a start time, PrivateData could make the recorder search the whole history each time.
            data.events = ask_recorder(config, EventsQuery(since=overview.time - 86_400, limit=50))["events"]
            data.overview, data.stale_at_s, data.error = overview, time.monotonic() + every_s + _SLOW_S, None
        except SlurmPowerError as error:
            data.error = str(error)
        time.sleep(every_s)


@contextmanager
def _single_keys() -> Iterator[list[int]]:
    """Gives the keyboard's descriptor, if there is one."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield [keyboard]
    finally:
        with suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


def _draw_until_stopped(console: Console, data: TopData, caught: list[int]) -> None:
    """Return at a key or a signal."""
    drawn = None
    with _single_keys() as keyboard, console.screen() as page:
        while not caught:
            if select.select(keyboard, [], [], 0.1)[0]:
                keys = os.read(keyboard[0], 1024)
                if not keys or set(keys) & set(b"qQ\x04"):
                    return
            now_s = time.monotonic()
            if (state := (data.stale_at_s, now_s > data.stale_at_s, data.error, console.size)) != drawn:
                drawn = state
                page.update(Text("\n", no_wrap=True).join(top_screen(data, *console.size, now_s)))


def follow(config: Config, every_s: float) -> None:
    console = _console()
    if not console.is_terminal or console.is_dumb_terminal:
        show(config)
        return
    data, caught = TopData(stale_at_s=time.monotonic() + every_s + _SLOW_S), list[int]()
    threading.Thread(target=_keep_fetching, args=(config, every_s, data), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, lambda number, _frame: caught.append(number))
    _draw_until_stopped(console, data, caught)
    while caught == [signal.SIGTSTP]:  # The shell gets its terminal back meanwhile.
        caught.clear()
        os.kill(os.getpid(), signal.SIGSTOP)
        _draw_until_stopped(console, data, caught)
    if caught:
        sys.exit(128 + caught[-1])
