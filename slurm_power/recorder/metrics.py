"""The recorder's metrics."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from slurm_power.history.alerts import RULES, rule_of
from slurm_power.history.store import Store
from slurm_power.recorder.notify.backlog import Backlog
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.roll import Roll
from slurm_power.service.daemon import Daemon
from slurm_power.service.metrics import Metric, by, one
from slurm_power.service.pause import STOPS, pause_of

_EVENTS_AT_ONCE = 2000


class RecorderMetrics:
    def __init__(self, daemon: Daemon, store: Store, history: Path, roll: Roll, senders: Senders) -> None:
        self._daemon, self._store, self._history, self._roll, self._senders = daemon, store, history, roll, senders
        self._sequence = store.last_sequence()
        # From zero, or Prometheus would miss the first of each kind.
        self._events = dict.fromkeys((*RULES, "other"), 0)

    def figures(self) -> Iterator[Metric]:
        yield self._count_events()
        paused = {str(part): pause_of(self._daemon.config, part, time.time()) is not None for part in STOPS}
        yield by("part", "paused", "1 while that part is paused.", paused)
        yield self._count_agents()
        size = sum(path.stat().st_size for path in self._history.parent.glob(f"{self._history.name}*"))
        yield one("recorder_history_bytes", "The size of the history's files.", size)
        yield from _target_figures(self._senders.backlogs())

    def _count_events(self) -> Metric:
        """From the history, where an event that came twice is one."""
        for sequence, event in self._store.events(limit=_EVENTS_AT_ONCE, after_sequence=self._sequence):
            self._sequence = max(self._sequence, sequence)
            self._events[event.kind if event.kind in RULES else "other"] += 1
        labels = {"kind": list(self._events), "severity": [str(rule_of(kind).severity) for kind in self._events]}
        about = "Events that the history has taken, from daemons and agents."
        return Metric("events_total", about, list(self._events.values()), labels, "counter")

    def _count_agents(self) -> Metric:
        within_s, digest = 3 * self._daemon.config.agent.usage_interval_s, self._daemon.live.digest
        heard = [each for each in self._roll.call(time.monotonic())["heard"] if each["part"] == "agent"]
        same = Counter(agent["config"] == digest for agent in heard if agent["age_s"] < within_s)
        about = "Agents heard lately, by whether their config is the recorder's."
        return by("config", "recorder_agents", about, {"same": same[True], "different": same[False]})


def _target_figures(backlogs: Mapping[str, Backlog]) -> Iterator[Metric]:
    failing = {name: backlog.trouble is not None for name, backlog in backlogs.items()}
    yield by("target", "notify_failing", "1 if the last message to that target failed.", failing)
    # A copy of the lines, since the target's own thread may add one.
    waiting = {name: sum(map(len, backlog.lines.copy().values())) for name, backlog in backlogs.items()}
    yield by("target", "notify_waiting_messages", "Messages that it is still owed.", waiting)
    dropped, labels = [backlog.dropped for backlog in backlogs.values()], {"target": list(backlogs)}
    yield Metric("notify_dropped_messages_total", "Messages that it will never get.", dropped, labels, "counter")
