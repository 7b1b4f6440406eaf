"""Makes all of dimmerd's calls to Slurm, on a thread of its own, so that a slow slurmctld cannot delay a lease.

The shared folder can hang too, so pauses are also read here.
"""

import math
import queue
import threading
import time
from collections.abc import Iterable
from functools import partial

from slurm_power.dimmer.load_shedding import Requeue
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.service.pause import pause_of
from slurm_power.slurm import hostlist, reservations
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, SlurmError
from slurm_power.slurm.reservations import POWER_HOLD

# The reservation is renewed while it is needed, so a dimmerd that dies leaves no node held for long.
_HOLD_MINUTES = 10
_RENEW_S = 60.0
_ASK_S = 5.0
# How long Slurm's list of powered-down nodes is trusted. No node boots and takes a job in this time.
_ASLEEP_VALID_S = 30.0
_DAY_S = 86_400


class SlurmThread:
    def __init__(self, daemon: Daemon) -> None:
        self.nodes_to_hold: frozenset[str] | None = None  # None leaves the reservation to another dimmerd
        self.has_silent_nodes = False
        self.is_paused = True  # until it is known not to be
        self._daemon = daemon
        self._held: frozenset[str] | None = None  # None until Slurm has been asked
        self._renewed_s = self._changed_s = -math.inf
        self._asleep: tuple[float, frozenset[str]] = -math.inf, frozenset()
        self._requeues: queue.SimpleQueue[Requeue] = queue.SimpleQueue()
        self._requeued: list[tuple[int, float]] = []  # the job and the time of each of our requeues in the last day

    def start(self) -> None:
        threading.Thread(target=self._run, name="slurm", daemon=True).start()

    @property
    def asleep(self) -> frozenset[str]:
        asked_s, nodes = self._asleep
        return nodes if time.monotonic() - asked_s < _ASLEEP_VALID_S else frozenset()

    def requeue(self, requeues: Iterable[Requeue]) -> None:
        for requeue in requeues:
            self._requeues.put(requeue)

    def _run(self) -> None:
        attempt = self._daemon.attempt
        while True:
            has_failed = attempt(self._hold) is None
            attempt(self._read_pause)
            while not self._requeues.empty():
                attempt(partial(self._requeue, self._requeues.get()))
            has_failed |= attempt(self._find_asleep) is None
            time.sleep(_ASK_S if has_failed else 0.5)

    def _read_pause(self) -> float:
        config = self._daemon.config
        self.is_paused = config.dimmer.requeue_flexible and pause_of(config, "dimmer", time.time()) is not None
        return 0

    def _find_asleep(self) -> float:
        now_s = time.monotonic()
        if self.has_silent_nodes and now_s - self._asleep[0] >= _ASK_S:
            self._asleep = now_s, self._daemon.config.slurm.client().powered_down()
        return 0

    def _hold(self) -> float:
        wanted, slurm, now_s = self.nodes_to_hold, self._daemon.config.slurm.client(), time.monotonic()
        if wanted is None:
            self._held = None
            return 0
        # Until slurmctld has saved a change, a crash can undo it.
        is_saved = self._renewed_s - self._changed_s >= SLURM_SAVES_S
        every_s = _RENEW_S if is_saved else _ASK_S  # Even with no node to hold: a standby may have held some.
        if wanted == self._held and now_s - self._renewed_s < every_s:
            return 0
        before = reservations.nodes_of(slurm, POWER_HOLD)
        # Slurm refuses the whole list for one node that it does not know.
        after = wanted.intersection(slurm.node_states()) if wanted else wanted
        if after:
            reservations.hold_nodes(slurm, POWER_HOLD, after, _HOLD_MINUTES)
        elif before:
            reservations.delete(slurm, POWER_HOLD)
        self._held, self._renewed_s = wanted, now_s
        if after != before:
            self._changed_s = time.monotonic()
        if added := hostlist.fold(after - before):
            summary = f"no new job starts on {added} until there is power for it (reservation {POWER_HOLD})"
            self._daemon.record(Event(kind="hold", summary=summary, details={"nodes": added}))
        if freed := hostlist.fold(before - after):
            self._daemon.record(Event(kind="unhold", summary=f"jobs may start on {freed}", details={"nodes": freed}))
        return 0

    def _requeue(self, requeue: Requeue) -> float:
        slurm, job_id = self._daemon.config.slurm.client(may_use_pyslurm=True), requeue.job_id
        job = slurm.jobs([job_id]).get(job_id)
        self._read_pause()  # A slow slurmctld may have kept this waiting since before a pause.
        if self.is_paused or not job or job.state not in HOLDS_NODES:
            return 0
        why = f"{requeue.device} is over its budget with every cap as low as it may go"
        now_s = time.monotonic()
        self._requeued = [(other, at_s) for other, at_s in self._requeued if now_s - at_s < _DAY_S]
        times = sum(other == job_id for other, _ in self._requeued)
        try:
            if not job.can_requeue:
                raise SlurmError("it was submitted with --no-requeue, or is not a batch job")
            if times >= self._daemon.config.watchdog.max_requeues:
                raise SlurmError(f"dimmerd has requeued it {times} times in a day, which is [watchdog] max_requeues")
            slurm.requeue(job)
        except SlurmError as error:
            summary = f"{why}, but flexible job {job.id} cannot be requeued: {error}"
            self._daemon.record(Event(kind="requeue_failed", job_id=job_id, summary=summary))
        else:
            self._requeued.append((job_id, now_s))
            details = {"device": requeue.device, "attempt": job.attempt, "cause": f"no power on {requeue.device}"}
            summary = f"flexible job {job.id} requeued: {why}"
            self._daemon.record(Event(kind="requeue", job_id=job_id, summary=summary, details=details))
        return 0
