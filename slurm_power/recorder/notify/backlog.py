"""A target's unsent messages, and the alerts that are open there."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurm_power.config.notify import Notify
from slurm_power.config.schema import Config
from slurm_power.files import StateFile
from slurm_power.history import alerts
from slurm_power.history.alerts import RULES, SEVERITIES, Severity, is_trouble, resolved_keys, rule_of
from slurm_power.history.records import Event
from slurm_power.slurm import hostlist

MAX_WAITING = 1000  # for each severity
MAX_WAIT_S = 86_400
MAX_OPEN = 5000
MAX_OPEN_S = 30 * 86_400
MAX_BACK_OFF_S = 60.0
MAX_RETRY_AFTER_S = 3600.0

Status = Literal["notice", "firing", "resolved"]
# A lost `resolved` leaves an alert open for good, so those are the last to go.
_DROP_ORDER: tuple[Status, ...] = ("notice", "firing", "resolved")


class Notification(Struct, kw_only=True):
    """`firing` awaits a `resolved` with its key. A `notice` stands alone."""

    status: Status
    key: str
    severity: Severity
    event: Event
    opened_at: float
    queued_at: float
    count: int = 1  # the events with this key since it opened
    ended_by: Event | None = None


def wants(target: Notify, kind: str) -> bool:
    return (
        SEVERITIES.index(rule_of(kind).severity) >= SEVERITIES.index(target.lowest_severity)
        and (not target.kinds or kind in target.kinds)
        and (is_trouble(kind) or not target.can_page)
    )


def _nodes(event: Event) -> set[str]:
    try:
        return set(hostlist.expand(str(event.details.get("nodes", ""))))
    except ValueError:
        return set()


class Backlog(Struct, kw_only=True):
    """Each severity has its own queue, so that a storm can neither delay nor push out anything more urgent."""

    sequence: int  # of the last event taken from the history
    lines: dict[Severity, list[Notification]] = {}  # the queues
    open: dict[str, Notification] = {}
    held_nodes: str = ""
    failures: int = 0
    retry_at: float = 0.0
    trouble: str | None = None  # why the last attempt failed
    dropped: int = 0

    def add_event(self, event: Event, target: Notify, now: float) -> None:
        self._track_held_nodes(event)
        ended = [key for key in resolved_keys(event) if key in self.open and not (key == "hold" and self.held_nodes)]
        for key in ended:
            self._queue(replace(self.open.pop(key), status="resolved", ended_by=event, queued_at=now))
        if ended or not wants(target, event.kind):
            return
        key, severity = alerts.dedup_key(event), rule_of(event.kind).severity
        status: Status = "firing" if rule_of(event.kind).resolved_by else "notice"
        message = Notification(status=status, key=key, severity=severity, event=event, opened_at=now, queued_at=now)
        if status == "notice" or not self._open_or_update(message):
            self._queue(message)

    def _track_held_nodes(self, event: Event) -> None:
        """Nodes join and leave the hold in groups that need not match, and it lasts until all have left."""
        if event.kind in ("hold", "unhold"):
            held = set(hostlist.expand(self.held_nodes))
            self.held_nodes = hostlist.fold(held | _nodes(event) if event.kind == "hold" else held - _nodes(event))
        elif event.kind == alerts.RESOLVED_BY_HAND and "hold" in resolved_keys(event):
            self.held_nodes = ""

    def _open_or_update(self, message: Notification) -> bool:
        """Open an alert. Return whether this message has taken the place of an earlier one that was still queued."""
        earlier, self.open[message.key] = self.open.get(message.key), message
        if earlier:
            message.opened_at, message.count = earlier.opened_at, earlier.count + 1
            queue = self.lines.get(message.severity, [])
            for index in reversed(range(len(queue))):
                if queue[index].event.id == earlier.event.id:
                    queue[index] = message
                    return True
        return False

    def _queue(self, message: Notification) -> None:
        self.lines.setdefault(message.severity, []).append(message)

    def trim(self, now: float) -> None:
        """Drop what is too old or over the limits, the least important first."""
        before = self.waiting()
        for severity, queue in self.lines.items():
            fresh = [message for message in queue if now - message.queued_at < MAX_WAIT_S]
            by_importance = sorted(range(len(fresh)), key=lambda index: _DROP_ORDER.index(fresh[index].status))
            self.lines[severity] = [fresh[index] for index in sorted(by_importance[-MAX_WAITING:])]
        self.dropped += before - self.waiting()
        kept = [alert for alert in self.open.values() if now - alert.queued_at < MAX_OPEN_S]
        kept.sort(key=lambda alert: (SEVERITIES.index(alert.severity), alert.queued_at))
        self.open = {alert.key: alert for alert in kept[-MAX_OPEN:]}
        if "hold" not in self.open:
            self.held_nodes = ""

    def waiting(self) -> int:
        return sum(map(len, self.lines.values()))

    def first(self) -> Notification | None:
        return next((queue[0] for severity in reversed(SEVERITIES) if (queue := self.lines.get(severity))), None)

    def remove(self, first: Notification) -> None:
        del self.lines[first.severity][0]

    def back_off(self, now: float, retry_after_s: float) -> None:
        wait_s = min(2.0 ** min(self.failures, 16), MAX_BACK_OFF_S)
        self.failures += 1
        self.retry_at = now + max(wait_s, min(retry_after_s, MAX_RETRY_AFTER_S))

    def wait_s(self, now: float) -> float:
        """The time until the next try. A longer wait than we ever set means that the clock was put back."""
        wait_s = self.retry_at - now
        return wait_s if 0 < wait_s <= MAX_RETRY_AFTER_S + 1 else 0.0


def kind_mistakes(target: Notify) -> Iterator[str]:
    """Find the entries in the target's `kinds` that would never be sent."""
    for kind in target.kinds or ():
        if kind not in RULES:
            close = difflib.get_close_matches(kind, RULES, n=1)
            step = f"did you mean {close[0]}?" if close else "see docs/reference/events.md"
            yield f'kinds has "{kind}", which is no kind of event; {step}'
        elif wants(target, kind) or any(kind in RULES[k].resolved_by for k in RULES if wants(target, k)):
            continue
        elif target.can_page and not is_trouble(kind):
            yield f'kinds has "{kind}", which never raises an alert; remove it'
        else:
            severity = RULES[kind].severity
            yield f'kinds has "{kind}", which is below {target.lowest_severity}; set min_severity = "{severity}"'


def backlog_folder(config: Config) -> Path:
    return config.paths.state / "recorder/notify"


def backlog_file_name(target: Notify) -> str:
    return f"{target.name}.{target.type}.json"


def backlog_file(folder: Path, target: Notify, first_sequence: int = 0) -> StateFile[Backlog]:
    """The file that keeps the target's backlog. A new one starts after the event `first_sequence`."""
    return StateFile(folder / backlog_file_name(target), Backlog, lambda: Backlog(sequence=first_sequence))
