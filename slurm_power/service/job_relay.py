"""Reads the state of wrapped jobs and requeues them, with a few calls to slurmctld for all of them together.

Root's calls do not count against any user's rate limit. The relay does only what a job's own user asks for and could
do. It stores nothing: a wrapper repeats its request until the result is ready, and turns to another daemon or to Slurm
if none comes.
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
from slurm_power.slurm import dependencies
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.own_job import NodeStates, job_state_of, read_node_states
from slurm_power.slurm.records import HOLDS_NODES, RAN, Job, SlurmError
from slurm_power.wire.limits import REQUEUE_REQUEST_LASTS_S
from slurm_power.wire.messages import JobStateQuery, RelayRequest, RequeueRequest
from slurm_power.wire.rpc import Caller

_MAX_REQUEUES_PER_USER = 10_000
_REMEMBER_S = 180.0  # a user or a requeue, after the last request
_ALL_USERS_EVERY_S = 30.0
_NODES_EVERY_S = 2.0  # at the most
# The slower slurmctld answers, the less often it is asked.
_SLEEP_FACTOR, _MIN_SLEEP_S, _MAX_SLEEP_S = 4, 0.25, 3.0
_REQUEUES_PER_CYCLE = 100  # so that each follows soon after the snapshot that allows it
_MAX_TRIES = 3


class _UserSnapshot(NamedTuple):
    began_s: float
    jobs: dict[int, Job]  # one user's
    running: list[Job]
    nodes: NodeStates
    nodes_read_at: int


@dataclass
class _RequeueProgress:
    requested_s: float
    is_sent: bool = False
    tries: int = 0  # that Slurm has answered
    is_done: bool | None = None  # False if the attempt was over already
    error: str = ""


_Requeues = dict[tuple[int, RequeueRequest], _RequeueProgress]  # by uid and request


class JobRelay:
    """Waits for Slurm on a thread of its own. An empty result means that the request should be repeated."""

    def __init__(self, daemon: Daemon, access: Access) -> None:
        self._daemon, self._access = daemon, access
        self._lock = threading.Lock()
        self._has_work, self._has_new_requeue = threading.Event(), threading.Event()
        self._last_request_s: dict[int, float] = {}  # by uid
        self._uids_to_read: set[int] = set()
        self._snapshots: dict[int, _UserSnapshot] = {}
        self._requeues: _Requeues = {}
        self._requeue_counts = Counter[int]()
        self._error = ""  # of the last attempt to read from Slurm
        self._nodes: NodeStates = {}
        self._nodes_read_at = 0
        self._all_read_s = self._nodes_read_s = -math.inf
        threading.Thread(target=self._run, name="relay", daemon=True).start()

    def answer(self, caller: Caller, request: RelayRequest) -> dict[str, Any]:
        if self._daemon.config.mode == "off":
            raise SlurmPowerError('the mode is "off", so ask Slurm itself')
        with self._lock:
            self._last_request_s[caller.uid] = time.monotonic()
            if isinstance(request, RequeueRequest):
                answer = self._accept_requeue(caller, request)
            else:
                answer = self._job_state(caller, request)
            if not answer:
                self._uids_to_read.add(caller.uid)
                self._has_work.set()
                if self._error:
                    raise SlurmPowerError(self._error)
            return answer

    def _job_state(self, caller: Caller, query: JobStateQuery) -> dict[str, Any]:
        snapshot = self._snapshots.get(caller.uid)
        if not snapshot or (age_s := time.monotonic() - snapshot.began_s) > query.max_age_s:
            return {}
        jobs = snapshot.jobs
        if query.job_id not in jobs:
            raise SlurmPowerError(f"{caller.name} has no job {query.job_id} on this cluster")
        job = jobs[query.job_id]
        is_outdated = (job.started_at or 0) >= snapshot.nodes_read_at  # A job often starts because a drain has ended.
        nodes = {} if is_outdated or self._access.hides("nodes", caller.uid) else snapshot.nodes
        return {
            "standing": msgspec.to_builtins(job_state_of(job, query.attempt, nodes, snapshot.running)),
            "age_s": age_s,
            "ended": [raw_id for raw_id in query.others if raw_id not in jobs or jobs[raw_id].state in RAN],
        }

    def _accept_requeue(self, caller: Caller, request: RequeueRequest) -> dict[str, Any]:
        if (caller.uid, request) not in self._requeues:
            if self._requeue_counts[caller.uid] >= _MAX_REQUEUES_PER_USER:
                raise SlurmPowerError(f"{caller.name} has {_MAX_REQUEUES_PER_USER} requeues waiting; ask Slurm itself")
            self._requeue_counts[caller.uid] += 1
            self._has_new_requeue.set()
        progress = self._requeues.setdefault((caller.uid, request), _RequeueProgress(0))
        progress.requested_s = time.monotonic()
        if progress.error:
            raise SlurmPowerError(progress.error)
        return {} if progress.is_done is None else {"is_done": progress.is_done}

    def _run(self) -> None:
        while self._has_work.wait():
            began_s = time.monotonic()
            self._daemon.attempt(self._round)
            sleep_s = min(_SLEEP_FACTOR * (time.monotonic() - began_s), _MAX_SLEEP_S)
            time.sleep(_MIN_SLEEP_S)
            self._has_new_requeue.wait(max(0, sleep_s - _MIN_SLEEP_S))  # A time limit may be seconds away.

    def _round(self) -> None:
        began_s, slurm = time.monotonic(), self._daemon.config.slurm.client()
        with self._lock:
            self._has_work.clear()
            self._has_new_requeue.clear()
            self._forget_before(began_s - _REMEMBER_S)
            requeues = {key: each for key, each in self._requeues.items() if each.is_done is None and not each.error}
            uids = self._uids_to_read | {uid for uid, _ in requeues}
            self._uids_to_read = set()
            if len(uids) > 1 or began_s - self._all_read_s >= _ALL_USERS_EVERY_S:
                uids, self._all_read_s = set(self._last_request_s), began_s
        if requeues:  # Go on with no new request, since the wrapper is gone once its job has timed out.
            self._has_work.set()
        if uids:
            self._send_requeues(slurm, requeues, self._read(slurm, uids, began_s))

    def _forget_before(self, since_s: float) -> None:
        self._last_request_s = {uid: at_s for uid, at_s in self._last_request_s.items() if at_s > since_s}
        self._snapshots = {uid: snapshot for uid, snapshot in self._snapshots.items() if uid in self._last_request_s}
        self._requeues = {key: progress for key, progress in self._requeues.items() if progress.requested_s > since_s}
        self._requeue_counts = Counter(uid for uid, _ in self._requeues)

    def _read(self, slurm: Slurm, uids: set[int], began_s: float) -> dict[int, _UserSnapshot]:
        try:
            if began_s - self._nodes_read_s >= _NODES_EVERY_S:
                began_at = int(time.time())
                self._nodes = read_node_states(slurm)
                self._nodes_read_s, self._nodes_read_at = began_s, began_at
            jobs = slurm.jobs_of_users(uids)  # Last, since a requeue would hit whichever attempt runs by then.
        except SlurmError as error:
            # An error sends wrappers to Slurm itself, which would only make a slow slurmctld slower.
            self._error = "" if re.search("gave no answer|timed out", str(error)) else str(error)
            raise
        snapshots = {uid: _UserSnapshot(began_s, {}, [], self._nodes, self._nodes_read_at) for uid in uids}
        for raw_id, job in jobs.items():
            if snapshot := snapshots.get(job.uid):
                snapshot.jobs[raw_id] = job
                if job.state in HOLDS_NODES:
                    snapshot.running.append(job)
        with self._lock:
            self._snapshots |= snapshots
            self._error = ""
        return snapshots

    def _send_requeues(self, slurm: Slurm, requeues: _Requeues, snapshots: dict[int, _UserSnapshot]) -> None:
        """A requeue counts as done only when a later snapshot shows it."""
        due: list[tuple[Job, _RequeueProgress]] = []
        turns = defaultdict[int, Iterator[int]](itertools.count)  # Nobody waits behind another user's many jobs.
        for (uid, request), progress in sorted(requeues.items(), key=lambda item: next(turns[item[0][0]])):
            job = snapshots[uid].jobs.get(request.job_id)
            if _is_due(request, job, progress) and job and len(due) < _REQUEUES_PER_CYCLE:
                progress.is_sent = True
                due.append((job, progress))
        if running := [job.whole_label for job, _ in due if job.state in HOLDS_NODES]:
            slurm.scontrol_script(f"requeue Incomplete {label}" for label in running)
        if timed_out := [(job, progress) for job, progress in due if job.state == "TIMEOUT"]:
            _requeue_timed_out(slurm, timed_out)
        for _, progress in due:
            progress.tries += 1


def _is_due(request: RequeueRequest, job: Job | None, progress: _RequeueProgress) -> bool:
    """Return whether to requeue now. If not, record the result in `progress`, unless it is too early to know."""
    if not job:
        progress.error = f"you have no job {request.job_id} on this cluster"
    elif job.attempt != request.attempt:
        progress.is_done = progress.is_sent
    elif job.state == "COMPLETING":
        pass
    elif job.state not in HOLDS_NODES and job.state != "TIMEOUT":
        progress.is_done = False
    elif job.state in HOLDS_NODES and time.monotonic() - progress.requested_s > REQUEUE_REQUEST_LASTS_S:
        pass  # Its wrapper may have let the script go on.
    elif progress.tries >= _MAX_TRIES:
        progress.error = f"Slurm does not requeue job {job.whole_label}; see slurmctld's log"
    else:
        return True
    return False


def _has_successor(job: Job, others: dict[int, Job]) -> bool:
    """Whether the job's end may have released another job, or made its trap submit one. The two must not overlap."""
    ended_at = job.ends_at or 0
    return any(
        ended_at <= (other.submitted_at or 0) or ended_at <= (other.eligible_at or 0) <= time.time()
        for other in others.values()
        if other.id.array_or_raw != job.id.array_or_raw and not other.attempt
    )


def _requeue_timed_out(slurm: Slurm, jobs: list[tuple[Job, _RequeueProgress]]) -> None:
    """The request came in time, but a slow slurmctld reached the time limit first."""
    user_jobs = {uid: slurm.named_jobs(uid) for uid in {job.uid for job, _ in jobs}}
    free = []
    for job, progress in jobs:
        if _has_successor(job, user_jobs[job.uid]):
            progress.is_done = False
        else:
            free.append(job)
    if free:
        slurm.scontrol_script(f"requeue {job.whole_label}" for job in free)
        arrays = {str(job.id.array_id) for job in free if job.id.array_id}
        dependencies.revive(slurm, {job.whole_label for job in free} | arrays)
