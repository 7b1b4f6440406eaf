"""The recorder's side of `status`: it keeps what the daemons say, and answers from memory."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from slurm_power.files import StateFile
from slurm_power.history.records import Event, Hello
from slurm_power.history.store import Store
from slurm_power.recorder.status.build import Sight, Survey
from slurm_power.recorder.status.cache_data import WARNINGS_LAST_S, Tidings
from slurm_power.recorder.status.liveness import Attendance, Register
from slurm_power.recorder.status.slurm_poller import Lookout
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.pause import STOPS, pause_of
from slurm_power.wire.messages import MAX_EVENTS
from slurm_power.wire.status import DaemonStatus

_SAVE_EVERY_S = 5.0
# Those who may see the same share an answer for so many times as long as it took to make, up to a limit.
_SHARE_FACTOR, _MAX_SHARE_S = 10, 2.0


class Noticeboard:
    def __init__(self, daemon: Daemon, store: Store, access: Access) -> None:
        self._daemon, self._store, self._access = daemon, store, access
        self._file = StateFile(daemon.state_dir / "attendance.json", Register, Register, durable=False)
        self._tidings = Tidings(Attendance(self._file.load_or_recall(), time.monotonic()))
        self._tidings.note(event for _, event in store.events(since=time.time() - WARNINGS_LAST_S, limit=MAX_EVENTS))
        self._lookout = Lookout(daemon)
        self._saved_s = time.monotonic() - _SAVE_EVERY_S + 1
        self._answers: dict[Sight, tuple[float, dict[str, Any]]] = {}  # each with the time until which it serves

    def take(self, messages: Iterable[object]) -> None:
        tidings, now_s = self._tidings, time.monotonic()
        power, health = tidings.power, tidings.health
        for message in messages:
            if isinstance(message, Hello):
                tidings.hear(message, now_s)
            elif isinstance(message, DaemonStatus):
                tidings.read(message, now_s)
            elif isinstance(message, Event):
                tidings.note([message])
        if tidings.power is not power or tidings.health is not health:
            recovering = [recovery.job_id for recovery in tidings.health.recoveries]
            self._lookout.want_names(self._store.owners(recovering + [job.job_id for job in tidings.power.dimmed]))
            if tidings.health.incidents != health.incidents:
                self._lookout.look_again()
        if now_s - self._saved_s >= _SAVE_EVERY_S:
            self._saved_s = now_s
            tidings.forget_old(time.time())
            self._file.save(tidings.attendance.register(now_s, time.time()))

    def answer(self, uid: int) -> dict[str, Any]:
        self._lookout.note_question()
        hides, began_s = self._access.hides, time.monotonic()
        sight = Sight(uid if hides("jobs", uid) else None, hides("nodes", uid), hides("events", uid))
        self._answers = {other: kept for other, kept in self._answers.items() if began_s < kept[0]}
        if sight not in self._answers:
            answer, now_s = self._survey(sight), time.monotonic()
            self._answers[sight] = now_s + min(_SHARE_FACTOR * (now_s - began_s), _MAX_SHARE_S), answer
        return dict(self._answers[sight][1])

    def _survey(self, sight: Sight) -> dict[str, Any]:
        config, now = self._daemon.config, time.time()
        survey = Survey(
            config=config,
            tidings=self._tidings,
            seen=self._lookout.nodes,
            names=self._lookout.names(),
            pauses={part: pause for part in STOPS if (pause := pause_of(config, part, now))},
            sight=sight,
            now_s=time.monotonic(),
            now=now,
        )
        return asdict(survey.overview())
