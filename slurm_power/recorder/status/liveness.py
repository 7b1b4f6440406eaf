"""Tracks which agents and daemons are alive, and which release and config each has. No I/O.

The times are saved, so a restart of the recorder hides no silence.
"""

from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from slurm_power.config.schema import Config
from slurm_power.history.records import Hello


def silence_limit_s(config: Config, part: str) -> float:
    """How long a daemon or an agent may send nothing before it counts as silent."""
    if part == "dimmerd":
        return config.dimmer.lease_s
    if part == "watchdog":  # Its loop waits for Slurm's commands.
        return max(2 * config.slurm.timeout_s, config.watchdog.silent_s)
    return max(3 * config.agent.usage_interval_s, 10)


class SavedLiveness(Struct):
    """Times are seconds since the epoch."""

    saved_at: float = 0
    seen_at: dict[str, dict[str, float]] = field(name="heard_at", default_factory=dict)  # by part, then host


class LastSeen(NamedTuple):
    state: Literal["up", "silent", "awaited"]  # awaited: it was up when the recorder stopped, and may still be
    at: float
    hello: Hello | None = None
    is_standby: bool = False


class Liveness:
    def __init__(self, started_s: float, saved: SavedLiveness | None = None) -> None:
        self._started_s, self._saved = started_s, saved or SavedLiveness()
        # By part and host, the latest of each, and when it came on the monotonic clock.
        self._hellos: dict[tuple[str, str], tuple[Hello, float]] = {}
        self._statuses: dict[tuple[str, str], tuple[bool, float]] = {}  # whether it is a standby

    def add_hello(self, hello: Hello, now_s: float) -> None:
        self._hellos[hello.part, hello.host] = hello, now_s

    def add_status(self, part: str, host: str, now_s: float, *, is_standby: bool) -> None:
        self._statuses[part, host] = is_standby, now_s

    def hellos(self) -> list[tuple[Hello, float]]:
        """Each sender's latest hello since the recorder started, and when it came."""
        return list(self._hellos.values())

    def hosts(self, part: str, limit_s: float, now_s: float, now: float) -> dict[str, LastSeen]:
        """Every host that has ever run that part."""
        hosts = {}
        has_just_started = now_s - self._started_s <= limit_s
        for host, at in self._saved.seen_at.get(part, {}).items():
            was_up = self._saved.saved_at - at <= limit_s
            hosts[host] = LastSeen("awaited" if has_just_started and was_up else "silent", at)
        for host in (host for of, host in {**self._hellos, **self._statuses} if of == part):
            hello, hello_s = self._hellos.get((part, host), (None, 0))
            # A daemon whose every decision fails still says hello, so once it has sent a status, only those count.
            is_standby, seen_s = self._statuses.get((part, host), (False, hello_s))
            age_s = now_s - seen_s
            hosts[host] = LastSeen("up" if age_s <= limit_s else "silent", now - age_s, hello, is_standby)
        return hosts

    def to_saved(self, now_s: float, now: float) -> SavedLiveness:
        seen_at = {
            part: {host: round(seen.at, 1) for host, seen in self.hosts(part, 0, now_s, now).items()}
            for part in {*self._saved.seen_at, *(part for part, _ in (*self._hellos, *self._statuses))}
        }
        return SavedLiveness(now, seen_at)

    def report(self, now_s: float) -> dict[str, Any]:
        """The answer to a `LivenessQuery`."""
        heard = [
            {"part": h.part, "host": h.host, "version": h.version, "config": h.config, "age_s": now_s - at_s}
            for h, at_s in self.hellos()
        ]
        return {"listening_s": now_s - self._started_s, "heard": heard}
