"""What `top` adds to the screen of `status`: the latest events, and word of a recorder that is gone. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from slurm_power.cli.screen import Frame, clip, elapsed, safe, screen, table
from slurm_power.recorder.status.model import Overview
from slurm_power.units import format_instant

_EVENT_COLOURS = {"critical": "red", "warning": "yellow"}
_KEYS = "q quits   |   slurm-power node NAME, job ID and events say more"


@dataclass(frozen=True)
class News:
    """The last that the recorder said."""

    overview: Overview | None = None
    events: Sequence[dict[str, Any]] = ()
    at_s: float = 0
    error: str | None = None  # of the last try


def _events(events: Sequence[dict[str, Any]], room: int) -> list[Text]:
    """Newest first, under a blank line and a header."""
    rows = [
        [
            format_instant(e["time"]),
            safe(e["kind"], _EVENT_COLOURS.get(e["severity"], "")),
            e["node"] or "-",
            e["summary"],
        ]
        for e in list(reversed(events))[: max(0, room - 2)]
    ]
    return [Text(), *table(("TIME", "KIND", "NODE", "LATEST EVENTS"), rows)] if rows else []


def _alarm(news: News, age_s: float, patience_s: float) -> list[Text]:
    if not news.error and age_s <= patience_s:
        return []
    title = f"STALE: what follows is {elapsed(age_s)} old" if news.overview else "The cluster's state is unknown"
    reasons = (news.error or "the recorder is slow to answer").splitlines()
    return [Text(f"{title}; still trying", "bold red"), *map(safe, reasons), Text()]


def top_screen(news: News, frame: Frame, now_s: float, patience_s: float) -> list[Text]:
    """Exactly the frame's height."""
    room = max(0, (frame.height or 0) - 1)
    lines = _alarm(news, now_s - news.at_s, patience_s)
    if news.overview:
        body = screen(news.overview, replace(frame, height=max(1, room - len(lines))))
        body += _events(news.events, room - len(lines) - len(body))
        # An old headline must not go on saying that all is well.
        lines += [Text(line.plain, "dim") for line in body[2:]] if lines else body
    elif not lines:
        lines = [Text("Asking the recorder", "dim")]
    return [clip(line, frame.width) for line in [*(lines + [Text()] * room)[:room], Text(_KEYS, "dim")]]
