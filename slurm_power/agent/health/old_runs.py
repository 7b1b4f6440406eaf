"""After any gap in which Slurm may have moved this node's jobs, ends their old runs, and resumes the others."""

import contextlib
import logging
import math
import time
from collections.abc import Collection, Mapping

import psutil

from slurm_power.agent.health.heartbeat import HeartbeatSender
from slurm_power.agent.health.isolation import IsolationGuard, Suspension, is_starting
from slurm_power.agent.steps import NodeSteps, ProcessTable, Step, jobs_with_steps, kill_stepd
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import CRASHED, RAN, Job, SlurmError
from slurm_power.wire.isolation import ALONE_S

log = logging.getLogger(__name__)

_POLL_S = 0.25
# A launch that was on its way in the gap can still arrive afterwards.
_WATCH_S = 60.0
_SLURM_ONLY_POLL_S = 3.0
_RETRY_S, _MAX_RETRY_S = 1.0, 30.0
_ONE_BY_ONE = 8  # For more than one job, squeue fetches the whole queue.
_LEAVING_TIMEOUT_S = 2.0
_OVER = RAN | CRASHED | {"PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
_EMPTY_S = 1.0  # A step that can still end by itself does so well within this.
_ORDER_LASTS_S = 5.0
_STRANDED_POLL_S = 0.5


def is_old(job: Job | None, node: str) -> bool:
    """A run that is still ending here is Slurm's to end, and a state that we do not know proves nothing."""
    return job is None or node not in job.nodes or job.state in _OVER


def _old_jobs(slurm: Slurm, node: str, job_ids: Collection[int]) -> set[int]:
    groups = [[job_id] for job_id in job_ids] if len(job_ids) <= _ONE_BY_ONE else [list(job_ids)]
    jobs = {job_id: job for group in groups for job_id, job in slurm.jobs(group).items()}
    old = {job_id for job_id in job_ids if is_old(jobs.get(job_id), node)}
    if old and node not in slurm.nodes([node]):
        raise SlurmError(f"the Slurm of {slurm.conf} has no node {node}; correct conf under [slurm]")
    return old


class OldRuns:
    def __init__(
        self, daemon: Daemon, heartbeats: HeartbeatSender, suspension: Suspension, guard: IsolationGuard
    ) -> None:
        self._daemon = daemon
        self._node = daemon.host
        self._heartbeats = heartbeats
        self._suspension = suspension
        self._steps = suspension.steps
        self._guard = guard
        self._absences = 0
        self._is_due = True
        self._watch_until_s = self._ask_s = -math.inf
        self._retry_s = _RETRY_S
        self._checked_sockets: Collection[str] = ()  # of the steps that Slurm was last asked about
        self._slurm_only_since_s: float | None = None  # since when Slurm has answered, but not the watchdog
        self._ended: set[int] = set()

    def update(self) -> float:
        if self._guard.absences != self._absences:
            self._absences, self._is_due, self._retry_s = self._guard.absences, True, _RETRY_S
            self._ask_s, self._watch_until_s = -math.inf, time.monotonic() + _WATCH_S
        if self._guard.is_cut_off:
            self._slurm_only_since_s, self._ask_s = None, -math.inf
        elif self._guard.may_act() and self._must_ask_slurm():
            self._ask_slurm()
        return _POLL_S

    def _must_ask_slurm(self) -> bool:
        now_s = time.monotonic()
        if now_s < self._ask_s:
            return False
        if self._is_due or self._suspension.is_active or (self._heartbeats.stranded and not self._steps.spool):
            return True
        return now_s < self._watch_until_s and not self._steps.sockets().keys() <= set(self._checked_sockets)

    def _ask_slurm(self) -> None:
        guard, heartbeats, began_s = self._guard, self._heartbeats, time.monotonic()
        sequence, sockets = guard.sequence, self._steps.sockets()
        was_answered = heartbeats.is_answered(sequence)  # Then Slurm shows any DOWN that the watchdog has set.
        try:
            is_settled = self._end_old_runs(self._daemon.config.slurm.client())
        except SlurmError:
            self._slurm_only_since_s, self._ask_s = None, time.monotonic() + self._retry_s
            self._retry_s = _RETRY_S if self._suspension.is_active else min(2 * self._retry_s, _MAX_RETRY_S)
            raise
        self._is_due, self._checked_sockets = not is_settled, sockets
        with self._suspension.lock:
            if not (self._suspension.is_active and is_settled) or guard.sequence != sequence:
                self._slurm_only_since_s = None
            elif was_answered and heartbeats.is_answered(sequence):
                self._resume("it is in touch with the watchdog and with Slurm again")
            elif self._slurm_only_since_s is None:
                self._slurm_only_since_s = began_s
            elif began_s - self._slurm_only_since_s >= ALONE_S:
                self._resume(f"Slurm has answered for {ALONE_S:g} s")
            elif began_s - self._slurm_only_since_s >= _SLURM_ONLY_POLL_S:
                self._ask_s = began_s + _SLURM_ONLY_POLL_S

    def _resume(self, why: str) -> None:
        self._suspension.resume(why, self._ended)
        self._slurm_only_since_s, self._ended, self._watch_until_s = None, set(), time.monotonic() + _WATCH_S

    def _end_old_runs(self, slurm: Slurm) -> bool:
        """Return whether none is left. The steps are listed first, so that none of them is newer than the answer."""
        steps: dict[int, list[Step]] = {}
        if jobs_with_steps(self._node) or self._heartbeats.stranded:
            self._steps.find_spool(slurm)
        for step in self._steps.steps():
            steps.setdefault(step.job_id, []).append(step)
        old = _old_jobs(slurm, self._node, steps)
        is_settled = not any(is_starting(step) for job_id in old for step in steps[job_id])
        for job_id in sorted(old):
            self._suspension.kill(steps[job_id])
            if job_id not in self._ended:
                summary = f"{self._node} has ended its old run of job {job_id}, which Slurm no longer has there"
                self._daemon.record(Event(kind="old_run_ended", summary=summary, node=self._node, job_id=job_id))
        self._ended = old | self._ended if self._suspension.is_active else old
        return is_settled

    def leave(self) -> None:
        """With no agent, nobody would resume a job. Those that Slurm has moved are ended first, if it answers."""
        settings = self._daemon.config.slurm
        try:
            if self._suspension.is_active:
                self._end_old_runs(Slurm(settings.conf, settings.bin, _LEAVING_TIMEOUT_S))
        finally:
            self._suspension.close("its agent is stopping", self._ended)


def _is_alive(pid: int) -> bool:
    """A process whose first thread has ended shows as a zombie, though another may be stuck in a GPU's driver."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class StrandedSteps:
    """Ends the empty job steps that a dead node leaves stranded on a healthy one.

    A slurmstepd whose tasks are gone still reports to srun and to the step's other nodes. If one of those is dead it
    retries for one to six minutes, and Slurm cannot start the requeued job until it has ended.
    """

    def __init__(self, steps: NodeSteps) -> None:
        self._steps = steps
        self._due_s = 0.0
        self._empty_since_s: dict[psutil.Process, float] = {}

    def end_empty(self, requeued_s_ago: Mapping[int, float], received_s: float) -> None:
        """The watchdog repeats its order for as long as the steps could be in the way."""
        now_s = time.monotonic()
        if now_s < self._due_s:
            return
        known, self._empty_since_s = self._empty_since_s, {}
        if now_s - received_s > _ORDER_LASTS_S:
            return
        received_at, table = time.time() - (now_s - received_s), ProcessTable()
        # Only srun's steps: the batch and extern steps tidy up after the job.
        for step in [step for step in self._steps.steps() if step.job_id in requeued_s_ago and step.name.isdigit()]:
            with contextlib.suppress(psutil.Error):
                is_of_old_run = step.stepd.create_time() < received_at - requeued_s_ago[step.job_id]
                if is_of_old_run and not any(map(_is_alive, table.pids_of(step))):
                    self._empty_since_s[step.stepd] = since_s = known.get(step.stepd, now_s)
                    if now_s - since_s >= _EMPTY_S:
                        kill_stepd(step)
                        log.warning("ended step %d.%s, which was empty and waited for a lost node", *step[:2])
        self._due_s = time.monotonic() + _STRANDED_POLL_S
