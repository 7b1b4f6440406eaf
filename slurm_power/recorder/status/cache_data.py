"""All that the recorder has lately been told, from which it makes the overview. No I/O."""

from collections.abc import Iterable

from slurm_power.config.schema import Config
from slurm_power.history.alerts import rule_of
from slurm_power.history.records import Event, Hello
from slurm_power.recorder.status.liveness import Attendance
from slurm_power.recorder.status.model import Freshness
from slurm_power.wire.status import DaemonStatus, HealthStatus, PowerStatus

WARNINGS_LAST_S = 3600.0
MAX_WARNINGS = 20_000  # of one kind
_MISSED_HELLOS = 3
# In observe mode these two are all that tells of a broken node or an overload.
_ALSO_KEPT = ("would_drain", "would_overload", "remedy_failed")


def patience_s(config: Config, part: str) -> float:
    """How long it may be quiet."""
    if part == "dimmerd":
        return config.dimmer.lease_s
    if part == "watchdog":  # Its loop waits for Slurm's commands.
        return max(2 * config.slurm.timeout_s, config.watchdog.silent_s)
    return max(_MISSED_HELLOS * config.agent.usage_interval_s, 10)


class Tidings:
    def __init__(self, attendance: Attendance) -> None:
        self.attendance = attendance
        self.versions: dict[tuple[str, str], str] = {}
        self.outdated_plugins: set[tuple[str, str]] = set()
        self.standbys: set[tuple[str, str]] = set()
        self.power, self.health = PowerStatus(host=""), HealthStatus(host="")
        # The warnings that no later event ends, and no bulletin has: by kind, the newest about each node or job.
        self.warnings: dict[str, dict[tuple[str | None, int | None], Event]] = {}
        self._told_s: dict[str, float] = {}
        self._speakers: set[tuple[str, str]] = set()

    def hear(self, hello: Hello, now_s: float) -> None:
        who = hello.part, hello.host
        self.versions[who] = hello.version
        if hello.has_outdated_plugin:
            self.outdated_plugins.add(who)
        else:
            self.outdated_plugins.discard(who)
        if who not in self._speakers:  # A daemon whose every decision fails still says hello.
            self.attendance.note(*who, now_s)

    def read(self, bulletin: DaemonStatus, now_s: float) -> None:
        who = "dimmerd" if isinstance(bulletin, PowerStatus) else "watchdog", bulletin.host
        self._speakers.add(who)
        self.attendance.note(*who, now_s)
        if bulletin.is_standby:
            self.standbys.add(who)
            return
        self.standbys.discard(who)
        self._told_s[who[0]] = now_s
        if isinstance(bulletin, PowerStatus):
            self.power = bulletin
        else:
            self.health = bulletin

    def freshness(self, config: Config, part: str, now_s: float) -> Freshness:
        if part not in self._told_s:
            return Freshness()
        age_s = now_s - self._told_s[part]
        return Freshness(age_s=round(age_s, 1), is_stale=age_s > patience_s(config, part))

    def note(self, events: Iterable[Event]) -> None:
        for event in events:
            rule = rule_of(event.kind)
            if (rule.severity != "info" and not rule.resolved_by) or event.kind in _ALSO_KEPT:
                alike, about = self.warnings.setdefault(event.kind, {}), (event.node, event.job_id)
                if event.time >= alike.get(about, event).time and (about in alike or len(alike) < MAX_WARNINGS):
                    alike[about] = event

    def forget_old(self, now: float) -> None:
        for kind, alike in self.warnings.items():
            self.warnings[kind] = {about: e for about, e in alike.items() if now - e.time < WARNINGS_LAST_S}
