"""Keeps the latest data from the daemons and from Slurm in memory, so that an overview never waits for either."""

import pwd
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import asdict

from slurm_power.files import StateFile
from slurm_power.history.alerts import rule_of
from slurm_power.history.records import Event, Hello
from slurm_power.history.store import Store
from slurm_power.recorder.status.build import JobIdentity, OverviewBuilder, SlurmNodes, Visibility
from slurm_power.recorder.status.liveness import Liveness, SavedLiveness, silence_limit_s
from slurm_power.recorder.status.model import NODES_EVERY_S, Freshness, Overview
from slurm_power.service.daemon import Daemon
from slurm_power.service.pause import PAUSABLE_PARTS, pause_of
from slurm_power.slurm.node_summaries import node_groups
from slurm_power.slurm.records import SlurmError
from slurm_power.wire.messages import MAX_EVENTS
from slurm_power.wire.status import DaemonStatus, HealthStatus, PowerStatus

_IDLE_POLL_S = 30.0  # in place of NODES_EVERY_S, while nobody asks for the overview
_WATCHED_FOR_S = 60.0  # after a query
# After each poll a thread pauses for a multiple of the time that it took, so a slow slurmctld is asked less often.
_PAUSE_FACTOR = 10
_MIN_PAUSE_S, _MAX_NODES_PAUSE_S, _MAX_NAMES_PAUSE_S = 0.5, 20.0, 300.0
_NAMES_PER_POLL = 10

_SAVE_EVERY_S = 5.0
# An overview is reused for a multiple of the time that it took to build.
_REUSE_FACTOR, _MAX_REUSE_S = 10, 2.0
_WARNINGS_LAST_S = 3600.0
_MAX_WARNINGS = 20_000  # of one kind
# Kept beside the warnings that no later event resolves. In observe mode, the first two are the only sign of a broken
# node or an overload.
_OTHER_WARNINGS = ("would_drain", "would_overload", "remedy_failed")


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class SlurmPoller:
    """Reads the nodes' states on one thread, and the jobs' names on another."""

    def __init__(self, daemon: Daemon) -> None:
        self.nodes = SlurmNodes([])
        self._daemon = daemon
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S
        self._owners: Mapping[int, tuple[str, int]] = {}
        self._names: dict[int, tuple[str | None, str]] = {}  # by raw id: the job's name and its user's
        self._nodes_wakeup, self._names_wakeup = threading.Event(), threading.Event()

    def start(self) -> None:
        for args in (
            (self._read_nodes, self._nodes_wakeup, _MAX_NODES_PAUSE_S),
            (self._read_names, self._names_wakeup, _MAX_NAMES_PAUSE_S),
        ):
            threading.Thread(target=self._poll, args=args, name="slurm-poller", daemon=True).start()

    def refresh_nodes(self) -> None:
        self._nodes_wakeup.set()

    def mark_watched(self) -> None:
        """Slurm is asked often only while somebody looks at the overview."""
        if time.monotonic() > self._watched_until_s:
            self.refresh_nodes()
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S

    def track_jobs(self, owners: Mapping[int, tuple[str, int]]) -> None:
        """`owners` has each job's label and uid, by raw id. Names are read in that order."""
        self._owners = owners
        if owners.keys() - self._names.keys():
            self._names_wakeup.set()

    def jobs(self) -> dict[int, JobIdentity]:
        names = self._names
        return {
            raw_id: JobIdentity(label, uid, *names.get(raw_id, (None, None)))
            for raw_id, (label, uid) in self._owners.items()
        }

    def _poll(self, read: Callable[[], float], wakeup: threading.Event, max_pause_s: float) -> None:
        while True:
            wakeup.clear()
            began_s = time.monotonic()
            self._daemon.attempt(read)
            pause_s = min(max(_MIN_PAUSE_S, (time.monotonic() - began_s) * _PAUSE_FACTOR), max_pause_s)
            time.sleep(pause_s)
            every_s = NODES_EVERY_S if time.monotonic() < self._watched_until_s else _IDLE_POLL_S
            wakeup.wait(max(0, every_s - pause_s))

    def _read_nodes(self) -> float:
        try:
            self.nodes = SlurmNodes(node_groups(self._daemon.config.slurm.client()), time.monotonic())
        except SlurmError as error:
            self.nodes = self.nodes._replace(error=str(error))
        return 0

    def _read_names(self) -> float:
        owners, slurm = self._owners, self._daemon.config.slurm.client()
        self._names = {raw_id: names for raw_id, names in self._names.items() if raw_id in owners}
        missing = [raw_id for raw_id in owners if raw_id not in self._names]
        for raw_id in missing[:_NAMES_PER_POLL]:
            job = slurm.named_job(raw_id)
            # A new dict each time, since the recorder's loop reads the old one.
            self._names = self._names | {raw_id: (job.name if job else None, _user_name(owners[raw_id][1]))}
        if len(missing) > _NAMES_PER_POLL:
            self._names_wakeup.set()
        return 0


class StatusCache:
    def __init__(self, daemon: Daemon, store: Store, poller: SlurmPoller) -> None:
        self._daemon, self._store, self._poller = daemon, store, poller
        self._file = StateFile(daemon.state_dir / "attendance.json", SavedLiveness, SavedLiveness, durable=False)
        self.liveness = Liveness(time.monotonic(), self._file.load_or_last_saved())
        self._save_due_s = time.monotonic() + 1
        self._power, self._health = PowerStatus(host=""), HealthStatus(host="")
        self._received_s: dict[str, float] = {}  # when those two came, by part
        # By kind, the newest warning about each node and job.
        self._warnings: dict[str, dict[tuple[str | None, int | None], Event]] = defaultdict(dict)
        self._answers: dict[Visibility, tuple[float, dict[str, Any]]] = {}  # each with the time when it expires
        for _, event in store.events(since=time.time() - _WARNINGS_LAST_S, limit=MAX_EVENTS):
            self._add_warning(event)

    def receive(self, messages: Iterable[object]) -> None:
        now_s = time.monotonic()
        power, health = self._power, self._health
        for message in messages:
            if isinstance(message, Hello):
                self.liveness.add_hello(message, now_s)
            elif isinstance(message, DaemonStatus):
                self._add_status(message, now_s)
            elif isinstance(message, Event):
                self._add_warning(message)
        if self._power is not power or self._health is not health:
            raw_ids = [job.job_id for job in self._health.recoveries] + [job.job_id for job in self._power.dimmed]
            self._poller.track_jobs(self._store.owners(raw_ids))
            if self._health.incidents != health.incidents:
                self._poller.refresh_nodes()
        if now_s >= self._save_due_s:
            self._save_due_s = now_s + _SAVE_EVERY_S
            self._expire_warnings(time.time())
            self._file.save(self.liveness.to_saved(now_s, time.time()))

    def _add_status(self, status: DaemonStatus, now_s: float) -> None:
        part = "dimmerd" if isinstance(status, PowerStatus) else "watchdog"
        self.liveness.add_status(part, status.host, now_s, is_standby=status.is_standby)
        if status.is_standby:
            return
        self._received_s[part] = now_s
        if isinstance(status, PowerStatus):
            self._power = status
        else:
            self._health = status

    def _add_warning(self, event: Event) -> None:
        """An alert that a later event resolves is left out, since its daemon's status has it."""
        rule = rule_of(event.kind)
        if (rule.severity == "info" or rule.resolved_by) and event.kind not in _OTHER_WARNINGS:
            return
        latest, subject = self._warnings[event.kind], (event.node, event.job_id)
        if subject in latest:
            latest[subject] = max(event, latest[subject], key=lambda event: event.time)
        elif len(latest) < _MAX_WARNINGS:
            latest[subject] = event

    def _expire_warnings(self, now: float) -> None:
        for kind, latest in self._warnings.items():
            self._warnings[kind] = {subject: e for subject, e in latest.items() if now - e.time < _WARNINGS_LAST_S}

    def answer(self, visibility: Visibility) -> dict[str, Any]:
        """The overview as a dict. Callers who may see the same things share a recent one."""
        self._poller.mark_watched()
        began_s = time.monotonic()
        self._answers = {key: entry for key, entry in self._answers.items() if began_s < entry[0]}
        if visibility not in self._answers:
            answer = asdict(self._overview(visibility))
            now_s = time.monotonic()
            self._answers[visibility] = now_s + min(_REUSE_FACTOR * (now_s - began_s), _MAX_REUSE_S), answer
        return dict(self._answers[visibility][1])

    def _freshness(self, part: str, now_s: float) -> Freshness:
        if part not in self._received_s:
            return Freshness()
        age_s = now_s - self._received_s[part]
        return Freshness(age_s=round(age_s, 1), is_stale=age_s > silence_limit_s(self._daemon.config, part))

    def _overview(self, visibility: Visibility) -> Overview:
        config, now_s, now = self._daemon.config, time.monotonic(), time.time()
        self._expire_warnings(now)
        return OverviewBuilder(
            config=config,
            liveness=self.liveness,
            power=self._power,
            power_freshness=self._freshness("dimmerd", now_s),
            health=self._health,
            health_freshness=self._freshness("watchdog", now_s),
            warnings={kind: latest.values() for kind, latest in self._warnings.items()},
            slurm_nodes=self._poller.nodes,
            jobs=self._poller.jobs(),
            pauses={part: pause for part in PAUSABLE_PARTS if (pause := pause_of(config, part, now))},
            visibility=visibility,
            now_s=now_s,
            now=now,
        ).build()
