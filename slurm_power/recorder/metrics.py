"""The recorder's Prometheus metrics: events, pauses, agents, the history's size and the notification backlogs."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_power.history.alerts import RULES, rule_of
from slurm_power.history.store import Store
from slurm_power.recorder.notify.backlog import Backlog
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.status.liveness import Liveness
from slurm_power.service.daemon import Daemon
from slurm_power.service.metrics import Metric, gauge, gauge_by
from slurm_power.service.pause import PAUSABLE_PARTS, pause_of

_EVENTS_PER_READ = 2000


class RecorderMetrics:
    def __init__(self, daemon: Daemon, store: Store, history: Path, liveness: Liveness, senders: Senders) -> None:
        self._daemon, self._store, self._history = daemon, store, history
        self._liveness, self._senders = liveness, senders
        self._sequence = store.last_sequence()
        # From zero, or Prometheus would miss the first of each kind.
        self._events = dict.fromkeys((*RULES, "other"), 0)

    def collect(self) -> Iterator[Metric]:
        yield self._count_events()
        paused = {str(part): pause_of(self._daemon.config, part, time.time()) is not None for part in PAUSABLE_PARTS}
        yield gauge_by("part", "paused", "1 while that part is paused.", paused)
        yield self._count_agents()
        size = sum(path.stat().st_size for path in self._history.parent.glob(f"{self._history.name}*"))
        yield gauge("recorder_history_bytes", "The size of the history's files.", size)
        yield from _target_metrics(self._senders.backlogs())

    def _count_events(self) -> Metric:
        """Counted from the history, where an event that arrived twice is stored once."""
        for sequence, event in self._store.events(limit=_EVENTS_PER_READ, after_sequence=self._sequence):
            self._sequence = max(self._sequence, sequence)
            self._events[event.kind if event.kind in RULES else "other"] += 1
        labels = {"kind": list(self._events), "severity": [str(rule_of(kind).severity) for kind in self._events]}
        help_text = "Events that the history has taken, from daemons and agents."
        return Metric("events_total", help_text, list(self._events.values()), labels, "counter")

    def _count_agents(self) -> Metric:
        within_s, digest = 3 * self._daemon.config.agent.usage_interval_s, self._daemon.live.digest
        since_s = time.monotonic() - within_s
        digests = [hello.config for hello, at_s in self._liveness.hellos() if hello.part == "agent" and at_s > since_s]
        same = digests.count(digest)
        help_text = "Agents heard lately, by whether their config is the recorder's."
        return gauge_by("config", "recorder_agents", help_text, {"same": same, "different": len(digests) - same})


def _target_metrics(backlogs: Mapping[str, Backlog]) -> Iterator[Metric]:
    failing = {name: backlog.trouble is not None for name, backlog in backlogs.items()}
    yield gauge_by("target", "notify_failing", "1 if the last message to that target failed.", failing)
    # A copy of the lines, since the target's own thread may add one.
    waiting = {name: sum(map(len, backlog.lines.copy().values())) for name, backlog in backlogs.items()}
    yield gauge_by("target", "notify_waiting_messages", "Messages that it is still owed.", waiting)
    dropped, labels = [backlog.dropped for backlog in backlogs.values()], {"target": list(backlogs)}
    yield Metric("notify_dropped_messages_total", "Messages that it will never get.", dropped, labels, "counter")
