"""Speaks to slurmctld for wrapped jobs, in a few requests for all of them, which no user's rate limit counts.

It does for a job only what that job's own user asks for and could do. It stores nothing: a wrapper repeats its
question until the answer is ready, and turns to another daemon or to Slurm if none comes.
"""

import itertools
import math
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from slurm_power.errors import SlurmPowerError
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.job_state import NodeStates, TimedJob, job_state_of, read_jobs, read_node_states
from slurm_power.slurm.moves import Eligibility, Moves
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import HOLDS_NODES, RAN
from slurm_power.wire.limits import ORDER_LASTS_S
from slurm_power.wire.messages import JobStateQuery, RelayQuestion, RequeueRequest
from slurm_power.wire.rpc import Caller

MAX_ORDERS_PER_USER = 10_000
_REMEMBER_S = 180.0  # a user, or an order, since the last question
_ALL_USERS_EVERY_S = 30.0
_NODES_EVERY_S = 2.0  # at the most
# The slower slurmctld answers, the less often it is asked.
_REST_FACTOR, _LEAST_REST_S, _MAX_REST_S = 4, 0.25, 3.0
_ORDERS_AT_ONCE = 100  # so that each follows soon after the reading that allows it
_MAX_TRIES = 3


class _Reading(NamedTuple):
    began_s: float
    jobs: dict[int, TimedJob]  # one user's
    running: list[TimedJob]
    nodes: NodeStates
    nodes_read_at: int


@dataclass
class _Progress:
    asked_s: float
    is_sent: bool = False
    tries: int = 0  # that Slurm has answered
    is_done: bool | None = None  # False if the attempt was over already
    error: str = ""


_Orders = dict[tuple[int, RequeueRequest], _Progress]  # by uid and order


class JobRelay:
    """Slurm is waited for on a thread of its own. An empty answer means that the question should be repeated."""

    def __init__(self, daemon: Daemon, access: Access) -> None:
        self._daemon, self._access = daemon, access
        self._lock = threading.Lock()
        self._has_work, self._has_new_order = threading.Event(), threading.Event()
        self._asked_s: dict[int, float] = {}  # by uid
        self._wanted: set[int] = set()
        self._readings: dict[int, _Reading] = {}
        self._orders: _Orders = {}
        self._order_counts = Counter[int]()
        self._error = ""  # of the last reading
        self._nodes: NodeStates = {}
        self._nodes_read_at = 0
        self._all_read_s = self._nodes_read_s = -math.inf
        threading.Thread(target=self._run, name="relay", daemon=True).start()

    def answer(self, asker: Caller, question: RelayQuestion) -> dict[str, Any]:
        if self._daemon.config.mode == "off":
            raise SlurmPowerError('the mode is "off", so ask Slurm itself')
        with self._lock:
            self._asked_s[asker.uid] = time.monotonic()
            answer = (
                self._take(asker, question) if isinstance(question, RequeueRequest) else self._standing(asker, question)
            )
            if not answer:
                self._wanted.add(asker.uid)
                self._has_work.set()
                if self._error:
                    raise SlurmPowerError(self._error)
            return answer

    def _standing(self, asker: Caller, query: JobStateQuery) -> dict[str, Any]:
        reading = self._readings.get(asker.uid)
        if not reading or (age_s := time.monotonic() - reading.began_s) > query.max_age_s:
            return {}
        jobs = reading.jobs
        if query.job_id not in jobs:
            raise SlurmPowerError(f"{asker.name} has no job {query.job_id} on this cluster")
        job = jobs[query.job_id]
        is_outdated = (job.started_at or 0) >= reading.nodes_read_at  # A job often starts because a drain has ended.
        nodes = {} if is_outdated or self._access.hides("nodes", asker.uid) else reading.nodes
        return {
            "standing": msgspec.to_builtins(job_state_of(job, query.attempt, nodes, reading.running)),
            "age_s": age_s,
            "ended": [raw_id for raw_id in query.others if raw_id not in jobs or jobs[raw_id].status.state in RAN],
        }

    def _take(self, asker: Caller, order: RequeueRequest) -> dict[str, Any]:
        if (asker.uid, order) not in self._orders:
            if self._order_counts[asker.uid] >= MAX_ORDERS_PER_USER:
                raise SlurmPowerError(f"{asker.name} has {MAX_ORDERS_PER_USER} orders here already; ask Slurm itself")
            self._order_counts[asker.uid] += 1
            self._has_new_order.set()
        progress = self._orders.setdefault((asker.uid, order), _Progress(0))
        progress.asked_s = time.monotonic()
        if progress.error:
            raise SlurmPowerError(progress.error)
        return {} if progress.is_done is None else {"is_done": progress.is_done}

    def _run(self) -> None:
        while self._has_work.wait():
            began_s = time.monotonic()
            self._daemon.attempt(self._round)
            rest_s = min(_REST_FACTOR * (time.monotonic() - began_s), _MAX_REST_S)
            time.sleep(_LEAST_REST_S)
            self._has_new_order.wait(max(0, rest_s - _LEAST_REST_S))  # A time limit may be seconds away.

    def _round(self) -> float:
        began_s, slurm = time.monotonic(), self._daemon.config.slurm.commands()
        with self._lock:
            self._has_work.clear()
            self._has_new_order.clear()
            self._forget_before(began_s - _REMEMBER_S)
            orders = {key: one for key, one in self._orders.items() if one.is_done is None and not one.error}
            uids, self._wanted = self._wanted | {uid for uid, _ in orders}, set()
            if len(uids) > 1 or began_s - self._all_read_s >= _ALL_USERS_EVERY_S:
                uids, self._all_read_s = set(self._asked_s), began_s
        if orders:  # One whose job times out goes on when its wrapper is gone.
            self._has_work.set()
        if uids:
            self._carry_out(slurm, orders, self._read(slurm, uids, began_s))
        return 0

    def _forget_before(self, since_s: float) -> None:
        self._asked_s = {uid: asked_s for uid, asked_s in self._asked_s.items() if asked_s > since_s}
        self._readings = {uid: reading for uid, reading in self._readings.items() if uid in self._asked_s}
        self._orders = {key: progress for key, progress in self._orders.items() if progress.asked_s > since_s}
        self._order_counts = Counter(uid for uid, _ in self._orders)

    def _read(self, slurm: Slurm, uids: set[int], began_s: float) -> dict[int, _Reading]:
        try:
            if began_s - self._nodes_read_s >= _NODES_EVERY_S:
                began_at = int(time.time())
                self._nodes, self._nodes_read_s, self._nodes_read_at = read_node_states(slurm), began_s, began_at
            jobs = read_jobs(slurm, uids=uids)  # Last, since a requeue would hit whichever attempt runs by then.
        except SlurmError as error:
            # A slow slurmctld would be no quicker for hundreds of wrappers.
            self._error = "" if re.search("gave no answer|timed out", str(error)) else str(error)
            raise
        readings = {uid: _Reading(began_s, {}, [], self._nodes, self._nodes_read_at) for uid in uids}
        for raw_id, job in jobs.items():
            if reading := readings.get(job.status.uid):
                reading.jobs[raw_id] = job
                if job.status.state in HOLDS_NODES:
                    reading.running.append(job)
        with self._lock:
            self._readings |= readings
            self._error = ""
        return readings

    def _carry_out(self, slurm: Slurm, orders: _Orders, readings: dict[int, _Reading]) -> None:
        """A requeue is done once a later reading shows it."""
        due: list[tuple[TimedJob, _Progress]] = []
        for (uid, order), progress in _users_in_turn(orders):
            job = readings[uid].jobs.get(order.job_id)
            if _is_due(order, job, progress) and job and len(due) < _ORDERS_AT_ONCE:
                progress.is_sent = True
                due.append((job, progress))
        running = [job.label for job, _ in due if job.status.state in HOLDS_NODES]
        if running:
            slurm.run("scontrol", stdin="".join(f"requeue Incomplete {label}\n" for label in running), check=False)
        if timed_out := [(job, progress) for job, progress in due if job.status.state == "TIMEOUT"]:
            _requeue_timed_out(slurm, timed_out)
        for _, progress in due:
            progress.tries += 1


def _users_in_turn(orders: _Orders) -> list[tuple[tuple[int, RequeueRequest], _Progress]]:
    """So that nobody waits behind another user's crowd."""
    turns = defaultdict[int, Iterator[int]](itertools.count)
    return sorted(orders.items(), key=lambda item: next(turns[item[0][0]]))


def _is_due(order: RequeueRequest, job: TimedJob | None, progress: _Progress) -> bool:
    """If it is not, settle it, or let it wait until it is repeated or Slurm shows how the job has ended."""
    if not job:
        progress.error = f"you have no job {order.job_id} on this cluster"
    elif job.status.attempt != order.attempt:
        progress.is_done = progress.is_sent
    elif job.status.state == "COMPLETING":
        pass
    elif job.status.state not in HOLDS_NODES and job.status.state != "TIMEOUT":
        progress.is_done = False
    elif job.status.state in HOLDS_NODES and time.monotonic() - progress.asked_s > ORDER_LASTS_S:
        pass  # Its wrapper may have let the script go on.
    elif progress.tries >= _MAX_TRIES:
        progress.error = f"Slurm does not requeue job {job.label}; see slurmctld's log"
    else:
        return True
    return False


def _has_successor(job: TimedJob, others: dict[int, Eligibility]) -> bool:
    """Whether its end may have freed another job, or made its trap submit one, which must not run beside it."""
    array_id, ended_at = job.status.id.array_id or job.status.id.raw, job.ends_at or 0
    return any(
        ended_at <= other.submitted_at or ended_at <= other.eligible_at <= time.time()
        for other in others.values()
        if other.array_id != array_id and not other.attempt
    )


def _requeue_timed_out(slurm: Slurm, jobs: list[tuple[TimedJob, _Progress]]) -> None:
    """The order came in time, but a slow slurmctld got to the time limit first."""
    moves = Moves(slurm)
    eligibilities = {uid: moves.eligibilities(uid) for uid in {job.status.uid for job, _ in jobs}}
    free = []
    for job, progress in jobs:
        if _has_successor(job, eligibilities[job.status.uid]):
            progress.is_done = False
        else:
            free.append(job)
    if free:
        slurm.run("scontrol", stdin="".join(f"requeue {job.label}\n" for job in free), check=False)
        arrays = {str(job.status.id.array_id) for job in free if job.status.id.array_id}
        moves.revive_dependents({job.label for job in free} | arrays)
