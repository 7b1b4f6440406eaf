"""One job's way from a failed node to running again. No I/O."""

import math
from typing import Any

from slurm_power.slurm import hostlist
from slurm_power.slurm.moves import JOB_RESERVATION_PREFIX, JobDetail
from slurm_power.slurm.records import HOLDS_NODES, JobStatus
from slurm_power.units import format_duration
from slurm_power.watchdog.commands import (
    ClearDelay,
    Command,
    KeepNodes,
    LetGo,
    LiftHold,
    Notify,
    Place,
    Requeue,
    SetDown,
)
from slurm_power.watchdog.dead import DEAD
from slurm_power.watchdog.journal import Outcome, Recovery
from slurm_power.watchdog.turn import BUSY_S, QUIET_S, Turn
from slurm_power.watchdog.victims import has_crashed

# A requeue wipes a job's age. Nice makes up for that, and leaves site factors to the prioritizer and to admins.
BOOST = 1_000_000_000
_MIN_NICE = -2_147_483_645
# A job's new launch credential must date from a later whole second than the old one's revocation, or it fails
# with "Job credential revoked". The second extra is for clock skew. We do the waiting, not Slurm: an update wakes
# its scheduler at once, but a start time that comes due wakes nothing.
RESTART_DELAY_S = 2
# The longest wait after a requeue that can be Slurm's own. A later start time was set by a person.
MAX_REQUEUE_DELAY_S = 900
_STRANDED_S, _UNKILLABLE_S = 5, 15  # after SIGKILL
_LAUNCH_S = 1.0  # from the prolog's end until the script's output is open
_URGENT_S = 60
_MAX_REFUSALS = 3
_RESERVATION_SLACK_S = 300


def reservation_of(raw_id: int) -> str:
    return f"{JOB_RESERVATION_PREFIX}{raw_id}"


def _boosted(nice: int) -> int:
    return max(_MIN_NICE, nice - BOOST)


def take_back(raw_id: int, recovery: Recovery, *, with_boost: bool = True) -> LetGo | None:
    nice = (_boosted(recovery.nice), recovery.nice) if with_boost and recovery.nice is not None else None
    reservation = reservation_of(raw_id) if recovery.keeps else None
    return LetGo(tuple(recovery.parts.items()), reservation, nice) if nice or reservation else None


class Step:
    def __init__(self, turn: Turn, raw_id: int) -> None:
        self._turn, self._raw_id = turn, raw_id
        self._recovery = recovery = turn.journal.recoveries[raw_id]
        self._incident = turn.journal.incidents[recovery.incident]
        self._fate = next(f for f in self._incident.fates if (f.job_id, f.attempt) == (raw_id, recovery.attempt))
        self._job = turn.snapshot.jobs.get(raw_id)
        self._detail = turn.snapshot.details.get(raw_id) or JobDetail()
        self._name = f"job {recovery.label}"

    def take(self) -> None:
        turn, recovery, job = self._turn, self._recovery, self._job
        if job and job.attempt <= recovery.attempt and recovery.requeued_at is not None:
            self._start_over()
        if recovery.settled_at is None:
            if not job:
                self._end("Slurm has forgotten it")
            elif job.attempt <= recovery.attempt:
                self._before_requeue(job)
            else:
                self._after_requeue(job)
        if recovery.settled_at is not None:
            self._tidy()
        elif recovery.way in ("requeue", "down"):
            self._watch_the_clock()
        is_urgent = turn.now - (recovery.settled_at or recovery.pending_at or recovery.began_at) < _URGENT_S
        turn.wake_in(BUSY_S if is_urgent and self._fate.fate not in ("held", "stays") else QUIET_S)

    def _start_over(self) -> None:
        """slurmctld has crashed before it saved the requeue."""
        recovery, fate = self._recovery, self._fate
        recovery.requeued_at = recovery.pending_at = recovery.launched_at = recovery.settled_at = None
        recovery.is_placed = recovery.is_delay_cleared = recovery.is_kept = recovery.is_user_told = False
        fate.fate, fate.nodes, fate.restarted_s = "moving", "", None

    def _tell(self, kind: str, summary: str, **details: Any) -> None:
        about = {"cause": self._recovery.cause, "attempt": self._recovery.attempt}
        self._turn.tell(kind, self._incident, summary, self._raw_id, **about, **details)

    def _is_through(self, command: Command) -> bool:
        """For a command whose effect Slurm does not show us, and that the job can do without."""
        snapshot, recovery = self._turn.snapshot, self._recovery
        recovery.refusals += command in snapshot.refused
        if command in snapshot.done or recovery.refusals >= _MAX_REFUSALS:
            recovery.refusals = 0
            return True
        self._turn.do(command)
        return False

    def _since_fault_s(self) -> float:
        return round(max(0, self._turn.now - self._recovery.fault_at), 1)

    def _settle(self, outcome: Outcome) -> None:
        self._fate.fate, self._recovery.settled_at = outcome, self._turn.now

    def _end(self, why: str) -> None:
        self._settle("ended")
        self._fate.why, self._recovery.is_user_told = why, True
        self._tell("recovery_ended", f"{self._name} is not restarted by the watchdog: {why}")

    def _before_requeue(self, job: JobStatus) -> None:
        turn, recovery = self._turn, self._recovery
        parts = [part for raw_id in recovery.parts if (part := turn.snapshot.jobs.get(raw_id))]
        is_there = any(part.state in HOLDS_NODES and recovery.node in part.nodes for part in parts)
        fault = recovery.node, recovery.cause, recovery.fault_at
        is_crash = any(has_crashed(part, turn.snapshot.details.get(part.id.raw), *fault) for part in parts)
        recovery.has_crashed |= is_crash
        if not is_there and (recovery.way == "stay" or not is_crash):
            if job.state != "COMPLETING":
                self._end("it runs on without that node" if job.state in HOLDS_NODES else f"it is {job.state}")
        elif not is_crash and not self._incident.is_open:
            self._end(f"{recovery.node} was returned to service first")
        elif not is_crash and recovery.cause == DEAD and recovery.node in turn.snapshot.heartbeats:
            self._end(f"{recovery.node} answers again")
        elif recovery.way == "stay":
            self._leave(job)
        elif turn.may_act(recovery.node):
            if recovery.keeps and not recovery.is_kept:
                minutes = math.ceil((turn.limits.keep_nodes_s + _RESERVATION_SLACK_S) / 60)
                keep = KeepNodes(reservation_of(self._raw_id), tuple(recovery.keeps), recovery.uid, minutes)
                recovery.is_kept = self._is_through(keep)
            if recovery.way != "down" or is_crash:
                turn.do(Requeue(job, is_held=recovery.way == "hold"))

    def _leave(self, job: JobStatus) -> None:
        recovery = self._recovery
        self._fate.fate = "stays"
        summary = f"{self._name} stays on {recovery.node}, since {self._fate.why}; to end it: scancel {recovery.label}"
        self._tell("not_requeued", summary)
        self._tell_user(job, f"{self._story()}; this job cannot be requeued, so end it and start it again")

    def _story(self) -> str:
        recovery = self._recovery
        return f"node {recovery.node} failed ({recovery.what}; event {recovery.incident})"

    def _tell_user(self, job: JobStatus, text: str) -> None:
        if not self._recovery.is_user_told:
            self._recovery.is_user_told = self._is_through(Notify(job.id.raw, f"slurm-power: {text}"))

    def _after_requeue(self, job: JobStatus) -> None:
        turn, recovery = self._turn, self._recovery
        # Until it is PENDING, a job that was cancelled in its launch looks like one that Slurm has requeued.
        if recovery.requeued_at is None and not (recovery.is_launch_lost and job.state in ("COMPLETING", "CANCELLED")):
            self._note_requeue()
        is_old_run = job.state in ("COMPLETING", "REQUEUED") and recovery.pending_at is None
        if is_old_run:
            self._free_from_unkillable(job)
            self._end_stranded_steps()
        elif job.state in ("PENDING", "REQUEUE_HOLD", "EXPEDITING"):
            if recovery.pending_at is None:
                recovery.pending_at, self._fate.stopped_s = turn.now, self._since_fault_s()
            if recovery.way != "hold":
                self._queue(job, recovery.pending_at)
        elif job.nodes and job.state != "CANCELLED":
            self._settle("restarted")
            self._fate.restarted_s, self._fate.nodes = self._since_fault_s(), hostlist.fold(job.nodes)
            summary = f"{self._name} runs again on {self._fate.nodes}, {self._fate.restarted_s} s after the fault"
            self._tell("restart", summary, seconds=self._fate.restarted_s, nodes=list(job.nodes))
        else:
            self._end(f"it is {job.state}")

    def _note_requeue(self) -> None:
        recovery, fate = self._recovery, self._fate
        recovery.requeued_at, fate.requeued_s = self._turn.now, self._since_fault_s()
        if recovery.way == "hold":
            fate.fate = "held"
            summary = f"{self._name} is held, since {fate.why}; to run it: scontrol release {fate.job}"
            self._tell("job_held", summary, is_job_suspect=recovery.is_job_suspect)
        elif recovery.is_launch_lost:
            fate.fate, fate.why = "requeued", "its launch was lost"
            self._tell("requeue", f"{self._name} was requeued by Slurm, since {recovery.node} missed its launch")
        else:
            fate.fate, fate.why = "requeued", "it had crashed" if recovery.has_crashed else ""
            how = "had crashed, and is requeued" if recovery.has_crashed else "requeued"
            self._tell("requeue", f"{self._name} {how} after {recovery.cause} on {recovery.node}")

    def _free_from_unkillable(self, job: JobStatus) -> None:
        """A process that is stuck in a dead GPU's driver outlives SIGKILL, and Slurm would wait for it for ever."""
        turn, recovery = self._turn, self._recovery
        node = turn.snapshot.nodes.get(recovery.node)
        is_overdue = turn.now - (recovery.requeued_at or turn.now) > turn.snapshot.kill_wait_s + _UNKILLABLE_S
        if not (node and is_overdue and job.nodes == (node.name,) and turn.may_act(node.name)):
            return
        if node.is_drained and not node.states & {"ALLOCATED", "MIXED", "DOWN"}:
            turn.do(SetDown(node.name, node.reason))

    def _end_stranded_steps(self) -> None:
        """Its steps on healthy nodes would wait for minutes to hear from those on a node that is lost or stuck."""
        turn, recovery = self._turn, self._recovery
        requeued_at = recovery.requeued_at or turn.now
        is_stuck = recovery.cause == DEAD or turn.now - requeued_at > turn.snapshot.kill_wait_s + _STRANDED_S
        if is_stuck and turn.limits.end_stranded_steps and turn.may_act(recovery.node):
            for part in filter(None, map(turn.snapshot.jobs.get, recovery.parts)):
                for node in part.nodes if part.state == "COMPLETING" else ():
                    turn.plan.stranded.setdefault(node, {})[part.id.raw] = requeued_at

    def _queue(self, job: JobStatus, pending_at: float) -> None:
        turn, recovery = self._turn, self._recovery
        if self._detail.is_held:
            # A later hold is for another failure, such as the site's prolog, which would drain node after node.
            is_that_launch = recovery.is_launch_lost and job.attempt == recovery.attempt + 1
            if not (is_that_launch and self._detail.is_held_for_failed_launch):
                self._end("somebody has held it")
            elif turn.may_act(recovery.node):
                turn.do(LiftHold(job))
            return
        if not recovery.is_placed:
            ids = (recovery.label, str(job.id.array_id or job.id.raw))
            place = Place(
                tuple(recovery.parts.items()),
                reservation_of(self._raw_id) if recovery.keeps else None,
                None if recovery.nice is None else _boosted(recovery.nice),
                revives=ids,
            )
            recovery.is_placed = self._is_through(place)
        parts = [part for raw_id in recovery.parts if (part := turn.snapshot.jobs.get(raw_id))]
        delayed = [part for part in parts if 0 < (part.eligible_at or 0) - turn.now < MAX_REQUEUE_DELAY_S]
        recovery.is_delay_cleared |= not delayed and all(part.state == "PENDING" for part in parts)
        if not recovery.is_delay_cleared and (wait_s := int(pending_at) + RESTART_DELAY_S - turn.now) > 0:
            turn.wake_in(wait_s)
        elif not recovery.is_delay_cleared:
            for part in delayed:
                turn.do(ClearDelay(part))

    def _watch_the_clock(self) -> None:
        turn, recovery, limits = self._turn, self._recovery, self._turn.limits
        waited_s = turn.now - (recovery.pending_at or recovery.began_at)
        is_due = waited_s > limits.keep_nodes_s and (recovery.is_delay_cleared or waited_s > _RESERVATION_SLACK_S)
        if is_due and (let_go := take_back(self._raw_id, recovery, with_boost=False)) and self._is_through(let_go):
            summary = (
                f"{self._name} has waited {format_duration(waited_s)}, so its healthy nodes may take "
                "other jobs; it stays at the head of the queue"
            )
            self._tell("nodes_let_go", summary)
            recovery.keeps = []
        if turn.now - recovery.began_at > limits.stuck_s and self._job:
            state = f"{self._job.state} ({self._detail.reason})" if self._detail.reason else self._job.state
            summary = (
                f"{self._name} is not running again {format_duration(self._since_fault_s())} after {recovery.cause} "
                f"on {recovery.node}: it is {state}; see: scontrol show job {recovery.label}"
            )
            self._tell("recovery_stuck", summary)

    def _tidy(self) -> None:
        turn, recovery, job = self._turn, self._recovery, self._job
        if (let_go := take_back(self._raw_id, recovery)) and self._is_through(let_go):
            recovery.keeps, recovery.nice = [], None
        if not job or job.state not in HOLDS_NODES:
            recovery.is_user_told = True
        elif job.state != "CONFIGURING" and not self._detail.is_launching:
            recovery.launched_at = recovery.launched_at or turn.now
            if turn.now - recovery.launched_at >= _LAUNCH_S:
                self._tell_user(job, f"this job was restarted because {self._story()}")
        if recovery.is_user_told and not take_back(self._raw_id, recovery):
            del turn.journal.recoveries[self._raw_id]
