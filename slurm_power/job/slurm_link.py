"""The wrapper's dealings with Slurm: through a daemon where one answers, and else directly and sparingly.

slurmctld's `rl_enable` gives a user two requests a second, for all their jobs and their own commands together.
"""

import contextlib
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from slurm_power.job.contact import Contact, Relayed
from slurm_power.job.environment import JobEnvironment
from slurm_power.job.log import say
from slurm_power.slurm.job_state import JobState
from slurm_power.slurm.own_job import OwnJob
from slurm_power.slurm.parse import SlurmError

PATIENCE_S = 45.0
_RELAY_SHARE = 0.6  # of a patience; the rest is for Slurm itself
_LONE_RELAY_S = 6.0  # A restart may be waiting for us, and a user with few jobs has requests to spare.
_MAX_AGE_S = 30.0  # of a daemon's reading, for a regular poll
_REST_FACTOR, _MAX_RESTS = 20, 10  # The slower slurmctld answers, the less often it is asked.
_QUICK_S = 5.0
_FEW_JOBS = 10
# Each of a user's jobs adds this to the time over which they spread a poll or a requeue.
_DIRECT_TURN_S = 8.0  # Four requests then take a quarter of the user's allowance.
_RELAYED_TURN_S = 0.1
_SLOW_ANSWERS = 3  # that may lie between the last moment and the requeue
# Slurm starts no other attempt this soon, unless it has told us or an agent has stopped us.
_TRUST_S = 120.0
_LIMIT_LAG_S = 60.0  # Slurm looks at time limits every 30 s.
_TRIES, _TRIES_FOR_S = 3, 3600.0
_MAY_PASS = re.compile(r"(?i)no answer|unable to contact|timed out|zero bytes|communication|standby|temporarily")


def _from_environment() -> JobState | None:
    """Slurm 23.02 and later tell a job its times."""
    start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
    is_sound = start.isdecimal() and end.isdecimal() and int(end) > max(int(start), time.time())
    return JobState(started_at=int(start), ends_at=int(end)) if is_sound else None


class SlurmLink:
    """Each reading has a thread of its own, so that a slow answer delays nothing, and counts when it comes."""

    def __init__(
        self,
        contact: Contact,
        job: OwnJob,
        place: JobEnvironment,
        every_s: float,
        neighbours: Callable[[], int] = lambda: 0,
        *,
        signals_step: bool = False,
    ) -> None:
        """With `signals_step`, a stop takes requests of the user's own even where a daemon answers."""
        self._contact, self._job, self._place, self._every_s = contact, job, place, every_s
        self._neighbours, self._signals_step = neighbours, signals_step
        self.standing = _from_environment()  # The last answer stands while Slurm gives none.
        self.read_s = self._due_s = self._relayed_s = -math.inf
        self._began_s = self._counted_s = time.monotonic()
        self._turn = random.random()  # this job's place among its user's
        self._user_jobs = place.array_size
        self._took_s = 0.0
        self._has_complained = self._is_rate_limited = False
        self._regular: threading.Thread | None = None

    @property
    def _crowd(self) -> int:
        return max(0, self._user_jobs - _FEW_JOBS)

    @property
    def _is_rationed(self) -> bool:
        return self._is_rate_limited and self._crowd > 0

    @property
    def lead_s(self) -> float:
        """How much earlier than usual to stop for the time limit, so that the requeue gets through."""
        is_direct = self._signals_step or time.monotonic() - self._relayed_s >= 3 * self._every_s
        turn_s = _DIRECT_TURN_S if self._is_rate_limited and is_direct else _RELAYED_TURN_S
        slow_s = self._took_s if self._took_s > 1 else 0
        return self._turn * self._crowd * turn_s + _SLOW_ANSWERS * slow_s

    def _left_s(self) -> float:
        return self.standing.ends_at - time.time() if self.standing and self.standing.ends_at else math.inf

    def _patience_s(self, share: float) -> float:
        """At most that share of the time that the job has left."""
        left_s = self._left_s()
        return min(PATIENCE_S, max(2, share * left_s)) if left_s > -_LIMIT_LAG_S else PATIENCE_S

    def keep_up(self) -> None:
        """Begin a regular poll if one is due."""
        if time.monotonic() >= self._due_s and not (self._regular and self._regular.is_alive()):
            self._regular = threading.Thread(target=self._poll_regularly, daemon=True)
            self._regular.start()

    def _poll_regularly(self) -> None:
        began_s = time.monotonic()
        if not self._ask_relay(began_s - min(self._every_s / 2, _MAX_AGE_S), PATIENCE_S) and self._is_our_turn():
            self._ask_slurm(with_nodes=True, uid=self._place.uid)
        rest_s = self._every_s * random.uniform(0.8, 1)  # An array's tasks drift apart.
        if self.read_s >= began_s and self._relayed_s < began_s:
            rest_s = max(rest_s, min(_REST_FACTOR * self._took_s, _MAX_RESTS * rest_s))
        is_relayed = self._relayed_s >= began_s
        self._due_s = (self.read_s if is_relayed else time.monotonic()) + rest_s

    def _is_our_turn(self) -> bool:
        if not self._is_rate_limited:
            return True
        waited_s = time.monotonic() - self._counted_s
        if self.read_s > -math.inf:
            # After a daemon's last answer, all of a user's jobs would otherwise come in the same minute.
            share = self._turn if self._counted_s <= self._relayed_s else 1
            return waited_s >= share * self._crowd * _DIRECT_TURN_S
        self._user_jobs = max(self._place.array_size, self._neighbours())
        return not self.standing or waited_s >= self._turn * (self._crowd * _DIRECT_TURN_S + self._every_s)

    def begin_poll(self, patience_s: float, *, is_planned: bool = False) -> threading.Thread:
        """At a planned stop, the nodes' states do not matter, and a recent answer will do if requests are scarce."""

        def read() -> None:
            relay_s = min(_RELAY_SHARE * patience_s, math.inf if self._crowd else _LONE_RELAY_S)
            is_relayed = self._ask_relay(began_s, relay_s)
            if not (is_relayed or (is_planned and self._is_rationed and began_s - self.read_s < _TRUST_S)):
                self._ask_slurm(with_nodes=not is_planned)

        began_s, thread = time.monotonic(), threading.Thread(target=read, daemon=True)
        thread.start()
        return thread

    def poll(self, *, is_planned: bool = False) -> JobState | None:
        patience_s = self._patience_s(0.2)
        self.begin_poll(patience_s, is_planned=is_planned).join(patience_s)
        return self.standing

    def _ask_relay(self, since_s: float, patience_s: float, others: Collection[int] = ()) -> Relayed | None:
        """A reading from before our start may not have this attempt."""
        began_s = time.monotonic()
        relayed = self._contact.relayed_standing(max(since_s, self._began_s), patience_s, others)
        if relayed:
            self._take(relayed.standing, relayed.read_s, began_s)
            self._relayed_s = time.monotonic()
        if self._signals_step or not relayed:
            with contextlib.suppress(SlurmError):
                self._is_rate_limited = self._job.is_rate_limited()
        return relayed

    def _ask_slurm(self, *, with_nodes: bool, uid: int | None = None, tries: int = 2) -> None:
        began_s = time.monotonic()
        try:
            standing = self._job.standing(with_nodes=with_nodes, uid=uid)
        except SlurmError as error:
            if tries > 1 and time.monotonic() - began_s < _QUICK_S:  # A signal to the whole job ends our squeue too.
                return self._ask_slurm(with_nodes=with_nodes, uid=uid, tries=tries - 1)
            self._took_s = time.monotonic() - began_s
            if not self._has_complained:
                say(f"cannot ask Slurm about this job, and may miss a drain or a change of its time limit: {error}")
            self._has_complained = True
            return None
        if self.standing and not with_nodes:
            standing = replace(standing, drained=self.standing.drained, down=self.standing.down)
        return self._take(standing, began_s, began_s)

    def _take(self, standing: JobState, read_s: float, began_s: float) -> None:
        self._took_s = time.monotonic() - began_s
        if standing.user_jobs:
            self._user_jobs, self._counted_s = standing.user_jobs, time.monotonic()
        if read_s >= self.read_s:
            self.standing, self.read_s = standing, read_s
            self._job.learn_label(standing)

    def ended_jobs(self, job_ids: Collection[int]) -> list[int]:
        """Those of the user's other jobs of which Slurm is sure."""
        if relayed := self._ask_relay(time.monotonic() - _MAX_AGE_S, PATIENCE_S, job_ids):
            return relayed.ended
        # A few of a crowd are enough to tidy its folder.
        if random.random() * (self._neighbours() - len(job_ids) if self._is_rate_limited else 0) < _FEW_JOBS / 2:
            with contextlib.suppress(SlurmError):
                return self._job.has_ended(job_ids)
        return []

    def requeue(self, is_ending: Callable[[], bool], has_finished: Callable[[], bool] = lambda: False) -> bool | None:
        """It tries until Slurm refuses, or `is_ending` tells of a signal.

        False if this attempt was over already, and None if the command has finished while Slurm gave no answer.
        """
        tries, give_up_s = 0, time.monotonic() + _TRIES_FOR_S
        while True:
            is_done = self._contact.relay_requeue(self._patience_s(0.5), is_ending)
            if is_done is not None or is_ending():
                return is_done is not False or tries > 0
            tries += 1
            try:
                return self._requeue_directly() or tries > 1
            except SlurmError as error:
                if time.monotonic() > give_up_s or (tries >= _TRIES and not _MAY_PASS.search(str(error))):
                    raise
            time.sleep(min(0.2 * tries, _QUICK_S))
            if has_finished():
                return None

    def _requeue_directly(self) -> bool:
        """Only an old run on a lost node could hit a later attempt. At the limit, that is the smaller risk."""
        if time.monotonic() - self.read_s > _TRUST_S:
            self.poll(is_planned=True)
        if self.standing and not self.standing.is_running:
            return False
        if time.monotonic() - self.read_s > _TRUST_S and abs(self._left_s()) > _LIMIT_LAG_S:
            raise SlurmError("there is no answer to whether this attempt still runs")
        self._job.requeue()
        return True
