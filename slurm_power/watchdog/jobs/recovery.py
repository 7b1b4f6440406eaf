"""Takes one job from a failed node to running again: requeues it, clears Slurm's delay, and reports each step. No I/O.

    waiting -> requeue -> stopping -> delayed -> pending -> starting -> running -> closed

A job can also stop on the way: it `stays` on its node, is `held`, or has `ended` with no restart of ours.

Slurm's state and the job's restart count decide the phase. So if slurmctld loses a requeue in a crash, the recovery
just returns to an earlier phase.

If the job's failure has let a dependent job go ahead, that is a *successor*, and the job must not run again beside it.
If Slurm has given up on its dependents, it must look at them again once the job is requeued. A step is *stranded*
if it cannot end on a healthy node because it keeps trying to reach the dead one.
"""

from typing import Any

from slurm_power.slurm import dependencies, hostlist
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, Job, JobDetail
from slurm_power.units import format_duration
from slurm_power.watchdog.apply import Command
from slurm_power.watchdog.cycle import FAST_POLL_S, POLL_S, SLOW_POLL_S, Cycle
from slurm_power.watchdog.jobs import affected, blame, placement, slurm_workarounds
from slurm_power.watchdog.journal import DEAD, DependencyRecheck, FoundAs, Incident, Recovery, RecoveryPhase
from slurm_power.watchdog.nodes import dead

# A job's new launch credential must date from a later whole second than the old one's revocation, or it fails
# with "Job credential revoked". One more second allows for clock skew. We do the waiting, not Slurm: an
# update wakes its scheduler at once, but a start time that comes due wakes nothing.
RESTART_DELAY_S = 2
_MAX_REQUEUE_DELAY_S = 900
_STRANDED_S, _UNKILLABLE_S = 5, 15  # after SIGKILL
_LAUNCH_S = 1.0  # from the prolog's end until the script's output is open
_END_REACHES_SLURM_S = 20  # slurmstepd tries every 15 s.
_URGENT_FOR_S = 60
_STARTS_SOON_S = 5  # A job that waits longer waits for nodes, and nothing that we do can hasten it.
_RECHECK_FOR_S = 86_400  # A recheck has no effect while the dependent's partition is down.
_BUSY_PHASES = ("requeue", "stopping", "delayed", "pending", "starting")
_QUEUED_STATES = ("PENDING", "REQUEUE_HOLD", "EXPEDITING")


def has_requeue_delay(job: Job, now: float) -> bool:
    """Whether its start time can be Slurm's own wait after a requeue. A later one was set by a person."""
    return 0 < (job.eligible_at or 0) - now < _MAX_REQUEUE_DELAY_S


class RecoveryStep:
    """Takes one recovery as far as it can go in this cycle."""

    def __init__(self, cycle: Cycle, incident: Incident, recovery: Recovery) -> None:
        self._cycle, self._incident, self._recovery = cycle, incident, recovery
        self._detail = cycle.snapshot.details.get(recovery.job_id) or JobDetail()
        self._parts = cycle.jobs_among(recovery.parts)
        self._name = f"job {recovery.label}"
        self._node = incident.node
        self._is_for_dead_node = recovery.cause == DEAD

    def run(self) -> None:
        cycle, recovery = self._cycle, self._recovery
        job = cycle.snapshot.jobs.get(recovery.job_id)
        if job and job.attempt <= recovery.attempt:
            self._note_lost_requeue()
        if not recovery.is_under_way:
            self._finish(job)
        elif not job:
            self._end("Slurm has forgotten it")
        elif job.attempt <= recovery.attempt:
            self._requeue_if_safe(job)
        elif recovery.phase == "requeue" and (successor := self._find_successor()):
            # Slurm freed it between our last look and the requeue. Slurm's delay still keeps this job waiting.
            undo = Command(Slurm.cancel_waiting, recovery.label)
            if undo in cycle.snapshot.done:
                self._end_for_successor(successor)
            elif cycle.may_act(self._node):
                cycle.issue(undo)
        else:
            self._after_requeue(job)
        if job and recovery.is_stuck(cycle.settings.stuck_s, cycle.now):
            fault = f"{format_duration(self._since_fault_s())} after {recovery.cause} on {self._node}"
            state = f"it is {job.state} ({self._detail.reason or 'None'}); see: scontrol show job {recovery.label}"
            self._emit("recovery_stuck", f"{self._name} is not running again {fault}: {state}")
        cycle.wake_in(self._poll_s())

    def _poll_s(self) -> float:
        phase, age_s = self._recovery.phase, self._cycle.now - self._recovery.phase_at
        if age_s > _URGENT_FOR_S or phase == "held":
            return SLOW_POLL_S
        if phase == "pending" and age_s > _STARTS_SOON_S:
            return POLL_S
        return FAST_POLL_S if phase in _BUSY_PHASES else POLL_S

    def _note_lost_requeue(self) -> None:
        """Slurm shows the old run. Start over if a crash of slurmctld has undone our requeue."""
        recovery = self._recovery
        if recovery.requeued_at is not None:
            recovery.requeued_at = recovery.stopped_at = recovery.restarted_at = None
            recovery.next_attempt, recovery.is_user_notified = recovery.attempt + 1, False
            recovery.found_as = "requeue_lost"
            self._enter("waiting")
        elif recovery.phase == "requeue" and self._cycle.snapshot.slurmctld_started_at > recovery.phase_at - 1:
            recovery.found_as = "requeue_lost"  # It may have crashed before we saw the requeue's effect.

    # Until the requeue: whether the job needs one, and whether one is safe.

    def _requeue_if_safe(self, job: Job) -> None:
        cycle, recovery = self._cycle, self._recovery
        has_failed = job.can_requeue and self._note_failure()
        if not has_failed and (why := self._why_no_restart_needed(job)):
            if job.state != "COMPLETING":  # Slurm has yet to show how it ended.
                self._end(why)
        elif has_failed and (successor := self._find_successor()):
            self._end_for_successor(successor)
        elif not job.can_requeue:
            self._page_and_stay("it is interactive or has --no-requeue", f"scancel {recovery.label}")
            self._notify_user("{}; this job cannot be requeued, so end it and start it again")
        elif job.state == "SUSPENDED" and self._detail.has_no_priority and not self._is_for_dead_node:
            # A requeue would run it against the admin's wish, or leave it held for good.
            self._page_and_stay("it is suspended, and moves once it is resumed", f"scontrol resume {recovery.label}")
        elif job.state == "STOPPED" and not self._is_for_dead_node:
            self._page_and_stay("it is stopped, and moves once it goes on", f"scancel --signal=CONT {recovery.label}")
        elif self._must_end_first(job) or (not has_failed and self._may_have_ended_unreported()):
            self._enter("waiting")
        elif not cycle.may_act(self._node) or (recovery.found_as != "launch_timed_out" and self._may_still_write()):
            self._wait_until_old_run_cannot_write()
        else:
            self._enter("requeue")
            placement.begin(cycle, recovery)
            if has_failed or not self._is_requeued_by_down(job):
                cycle.issue(Command(Slurm.requeue, job, bool(recovery.hold)))

    def _note_failure(self) -> bool:
        """Return whether the run has failed from the fault."""
        cycle, recovery = self._cycle, self._recovery
        for part in self._parts:
            detail = cycle.detail(part)
            if detail and (found_as := self._how_failed(part, detail)):
                recovery.found_as, recovery.failed_at = found_as, detail.ended_at or cycle.now
                # Slurm shows who waits for the job only while that is still ending.
                waiting = {dependent.job_id for dependent in cycle.snapshot.dependents if dependent.names(part)}
                recovery.dependents = sorted({*recovery.dependents, *waiting})
                return True
        return False

    def _how_failed(self, part: Job, detail: JobDetail) -> FoundAs | None:
        recovery = self._recovery
        if recovery.found_as == "requeue_lost" and affected.has_failed(part, detail):
            return "requeue_lost"  # Our own requeue has killed it.
        if self._is_for_dead_node and affected.has_launch_timed_out(part, detail, recovery.fault_at):
            return "launch_timed_out"
        if affected.has_crashed_since(part, detail, self._node, recovery.cause, recovery.fault_at):
            return "crashed"
        return None

    def _why_no_restart_needed(self, job: Job) -> str:
        """Why a run that the fault has not crashed needs no restart. Empty if it needs one."""
        if self._has_lost_its_script(job):
            return ""
        if not any(part.state in HOLDS_NODES and self._node in part.nodes for part in self._parts):
            if job.state not in HOLDS_NODES:
                return f"it is {job.state}"
            return "" if self._is_on_dead_node() else "it runs on without that node"
        if not self._incident.is_open:
            return f"{self._node} was returned to service first"
        if self._is_node_back() and not self._has_node_rebooted():
            return f"{self._node} answers again"
        return ""

    def _has_lost_its_script(self, job: Job) -> bool:
        """Under --no-kill, DOWN takes a node from a job and lets it run on, even if that node had its script."""
        is_batch_host_gone = self._detail.batch_host not in ("", *job.nodes)
        return self._is_for_dead_node and job.state in HOLDS_NODES and is_batch_host_gone

    def _is_on_dead_node(self) -> bool:
        cycle = self._cycle
        dead_nodes = {name for name, incident in cycle.open_incidents.items() if cycle.is_still_dead(incident)}
        return self._is_for_dead_node and any(not dead_nodes.isdisjoint(part.nodes) for part in self._parts)

    def _is_node_back(self) -> bool:
        return self._is_for_dead_node and not self._cycle.is_still_dead(self._incident)

    def _has_node_rebooted(self) -> bool:
        started_at = self._detail.started_at or 0
        return self._is_for_dead_node and dead.has_rebooted_under(self._cycle, self._incident, started_at)

    def _may_still_write(self) -> bool:
        return dead.may_still_write(self._cycle, set(self._recovery.parts))

    def _must_end_first(self, job: Job) -> bool:
        """Whether a requeue now would leave a node `completing` for good.

        A requeue makes Slurm wait anew for the nodes that have ended the job. If it must then repeat its order to a
        node that missed it, it loses count.
        """
        if job.state != "COMPLETING":
            return False
        if self._recovery.found_as == "launch_timed_out":
            incident = self._cycle.open_incidents.get(self._node)
            will_be_down = incident is not None and bool(incident.proof) and self._cycle.is_still_dead(incident)
            # A frozen node gets the order as it wakes, unless a fence has powered it off.
            may_miss_order = self._detail.could_not_connect or self._cycle.config.fence_of(self._node) is not None
            return may_miss_order and not will_be_down
        return self._is_node_back() and self._recovery.found_as == "crashed"

    def _may_have_ended_unreported(self) -> bool:
        """A job that ended while slurmctld was away shows as running until slurmstepd's next try to report that.

        Its agent may know of that end. For a job whose agent does not, only a wait can tell.
        """
        snapshot, recovery = self._cycle.snapshot, self._recovery
        if self._is_for_dead_node or recovery.found_as == "requeue_lost":
            return False
        received = snapshot.heartbeats.get(self._detail.batch_host)
        if received and (recovery.job_id, recovery.attempt) in received.heartbeat.ended_runs:
            return True
        restarted_at = snapshot.slurmctld_started_at
        was_running = (self._detail.started_at or restarted_at) < restarted_at
        return was_running and 0 <= self._cycle.now - restarted_at < _END_REACHES_SLURM_S

    def _is_requeued_by_down(self, job: Job) -> bool:
        """Whether to leave the requeue to the node's DOWN. Slurm's delay then leaves time for a hold.

        Of a heterogeneous job, DOWN may requeue only one part.
        """
        is_plain = len(self._recovery.parts) == 1 and not self._has_lost_its_script(job)
        return self._is_for_dead_node and is_plain and not self._has_node_rebooted()

    def _wait_until_old_run_cannot_write(self) -> None:
        recovery = self._recovery
        if self._incident.group not in self._cycle.journal.unfenced_groups:
            self._enter("waiting")
        elif recovery.found_as == "crashed":
            # Its user has minutes to see that and to submit it anew, and a scancel would leave no trace.
            again = f"to run it again once that is off or back: scontrol requeue {recovery.label}"
            self._end(f"it has failed, and may still be writing on {self._node}; {again}")
        else:  # The not_fenced event pages once for all such jobs.
            down = f"scontrol update NodeName={self._node} State=DOWN Reason=dead"
            self._stay("its old run may still be writing", f"power {self._node} off; then {down}")

    def _find_successor(self) -> int | None:
        """Slurm frees a `singleton` before we can have seen it wait, so the user's job of that name counts too."""
        cycle, recovery = self._cycle, self._recovery
        jobs = cycle.snapshot.user_jobs.get(recovery.uid, {})
        failed, failed_at = jobs.get(recovery.job_id), recovery.failed_at
        if not (failed and failed_at):
            return None
        for raw_id, job in jobs.items():
            submitted_at, eligible_at = job.submitted_at or 0, job.eligible_at or 0
            has_waited = submitted_at < eligible_at and not job.attempt
            is_freed = has_waited and submitted_at <= failed_at <= eligible_at <= cycle.now
            is_next_of_name = job.name == failed.name and job.id.array_or_raw != failed.id.array_or_raw
            if is_freed and (raw_id in recovery.dependents or is_next_of_name):
                return raw_id
        return None

    def _end_for_successor(self, successor: int) -> None:
        self._recovery.has_successor = True
        self._end(f"it has failed, and Slurm has let job {successor} go ahead, which must not run beside it")

    # From the requeue until the job runs again.

    def _after_requeue(self, job: Job) -> None:
        cycle, recovery = self._cycle, self._recovery
        # Until it is PENDING, a job that was cancelled in its launch looks like one that Slurm has requeued.
        is_in_doubt = recovery.found_as == "launch_lost" and job.state in ("COMPLETING", "CANCELLED")
        if recovery.requeued_at is None and not is_in_doubt:
            self._note_requeue(job)
        if job.state == "COMPLETING" and self._is_on_dead_node():
            recovery.stopped_at = None  # A crash of slurmctld can undo a DOWN.
        second_requeue = cycle.journal.second_requeues.get(recovery.job_id)
        is_ending = job.state in ("COMPLETING", "REQUEUED") and not recovery.stopped_at
        if is_ending or (second_requeue and second_requeue.is_under_way):
            self._enter("stopping")
            self._free_from_unkillable(job)
            self._end_stranded_steps()
        elif job.state in _QUEUED_STATES or (job.state == "COMPLETING" and self._detail.is_held_for_failed_launch):
            self._wait_in_queue(job)
        elif job.nodes and job.state != "CANCELLED":
            self._enter("starting")
            recovery.restarted_at, recovery.nodes, recovery.why = cycle.now, hostlist.fold(job.nodes), ""
            summary = f"{self._name} runs again on {recovery.nodes}, {self._since_fault_s()} s after the fault"
            self._emit("restart", summary, seconds=self._since_fault_s(), nodes=list(job.nodes))
        else:
            self._end(f"it is {job.state}")

    def _note_requeue(self, job: Job) -> None:
        cycle, recovery = self._cycle, self._recovery
        recovery.requeued_at = cycle.now
        if recovery.found_as in ("crashed", "launch_timed_out", "requeue_lost"):
            ids = recovery.label, str(job.id.array_or_raw)
            cycle.journal.rechecks[job.id.raw] = DependencyRecheck(ids, began_at=cycle.now, due_at=cycle.now)
        if recovery.found_as == "launch_lost":
            self._emit("requeue", f"{self._name} was requeued by Slurm, since {self._node} missed its launch")
        elif not recovery.hold:
            cycle.journal.requeued_at.setdefault(recovery.job_id, {})[recovery.attempt] = cycle.now
            how = "requeued" if recovery.found_as in ("running", "requeue_lost") else "had crashed, and is requeued"
            self._emit("requeue", f"{self._name} {how} after {recovery.cause} on {self._node}")

    def _has_outlived_sigkill(self, by_s: float) -> bool:
        return self._cycle.now - self._recovery.phase_at > self._cycle.snapshot.slurm.kill_wait_s + by_s

    def _free_from_unkillable(self, job: Job) -> None:
        """A process that is stuck in a dead GPU's driver outlives SIGKILL, and Slurm would wait for it for ever.

        DOWN ends that wait. The process cannot write, provided that the node has been there to send that signal.
        """
        cycle = self._cycle
        node = cycle.snapshot.nodes.get(self._node)
        is_overdue = self._has_outlived_sigkill(_UNKILLABLE_S)
        if not (node and is_overdue and job.nodes == (node.name,) and cycle.may_act(node.name)):
            return
        was_alive = node.name in cycle.snapshot.heartbeats and DEAD not in self._incident.causes
        if was_alive and node.is_drained and not node.states & {"ALLOCATED", "MIXED", "DOWN", "NOT_RESPONDING"}:
            cycle.add_missed_jobs(node.name, [job.id.raw])
            cycle.issue(Command(Slurm.set_down, node.name, node.reason))

    def _end_stranded_steps(self) -> None:
        """Have the agents end the steps on healthy nodes, which would wait for minutes for a lost or stuck one."""
        cycle = self._cycle
        is_stranded = self._is_for_dead_node or self._has_outlived_sigkill(_STRANDED_S)
        is_allowed = cycle.settings.end_stranded_steps and cycle.may_act(self._node)
        if not (is_stranded and is_allowed) or self._may_still_write():
            return
        for part in self._parts:
            if part.state == "COMPLETING":
                for node in part.nodes:
                    cycle.plan.stranded.setdefault(node, {})[part.id.raw] = self._recovery.phase_at

    def _wait_in_queue(self, job: Job) -> None:
        cycle, recovery = self._cycle, self._recovery
        recovery.stopped_at = recovery.stopped_at or cycle.now
        if self._detail.is_held:
            self._note_hold()
        elif job.attempt != recovery.next_attempt:
            self._end("it has been requeued once more")
        elif recovery.phase == "held":  # Somebody has released it.
            self._enter("pending")
            recovery.hold, recovery.why = "", ""
            blame.reset_counts(cycle, job)
        elif recovery.hold and cycle.may_act(self._node):
            self._enter("delayed")
            cycle.issue(Command(Slurm.hold, job.whole_label))
        elif recovery.phase != "pending":
            self._clear_delay(recovery.stopped_at)

    def _note_hold(self) -> None:
        """Page for a hold of ours or of Slurm's. One that a person has set ends the recovery."""
        recovery = self._recovery
        if recovery.phase == "held":
            return
        was_queued_unheld = recovery.phase in ("delayed", "pending")
        if was_queued_unheld and not recovery.hold and not self._detail.is_held_for_failed_launch:
            self._end("somebody has held it")
            return
        self._enter("held")
        if not recovery.hold:
            recovery.why = (
                "Slurm holds a job whose launch has failed, even one that its user has cancelled"
                if self._detail.is_held_for_failed_launch
                else "Slurm holds a job that is requeued while it is suspended"
            )
        recovery.next_step = f"scontrol release {recovery.label}"
        summary = f"{self._name} is held, since {recovery.why}; to run it: {recovery.next_step}"
        self._emit("job_held", summary, is_job_suspect=recovery.hold == "suspect")

    def _clear_delay(self, stopped_at: float) -> None:
        cycle, recovery = self._cycle, self._recovery
        delayed = [part for part in self._parts if has_requeue_delay(part, cycle.now)]
        self._enter("delayed")
        if self._may_still_write():
            return  # Slurm has given up on the node by itself, and its delay stands.
        if recovery.found_as == "launch_lost":
            placement.begin(cycle, recovery)
        if not delayed and all(part.state == "PENDING" for part in self._parts):
            self._enter("pending")
        elif (wait_s := int(stopped_at) + RESTART_DELAY_S - cycle.now) > 0:
            cycle.wake_in(wait_s)
        elif not slurm_workarounds.would_lose_container(cycle, self._incident, recovery):
            for part in delayed:
                cycle.issue(Command(Slurm.clear_requeue_delay, part))

    def _finish(self, job: Job | None) -> None:
        """Notify the user of the restart, and close once a crash of slurmctld can no longer undo the requeue."""
        cycle, recovery = self._cycle, self._recovery
        if recovery.has_successor and cycle.journal.outages:
            # Stay open during an outage, which would start a second recovery that knows nothing of the successor.
            return
        is_running = job is not None and job.state in HOLDS_NODES
        is_launching = job is not None and (job.state == "CONFIGURING" or self._detail.is_launching)
        if recovery.phase == "starting" and not (is_running and is_launching):
            self._enter("running")
        if recovery.phase == "running" and is_running and cycle.now - recovery.phase_at >= _LAUNCH_S:
            self._notify_user("this job was restarted because {}")
        owes_notice = recovery.phase == "running" and is_running and not recovery.is_user_notified
        if recovery.phase != "starting" and not owes_notice and cycle.now - recovery.phase_at >= SLURM_SAVES_S:
            self._enter("closed")

    # Changes of phase, and messages.

    def _enter(self, phase: RecoveryPhase) -> None:
        self._recovery.enter(phase, self._cycle.now)

    def _end(self, why: str) -> None:
        self._enter("ended")
        self._recovery.why = why
        self._emit("recovery_ended", f"{self._name} is not restarted by the watchdog: {why}")

    def _stay(self, why: str, next_step: str) -> None:
        self._enter("stays")
        self._recovery.why, self._recovery.next_step = why, next_step

    def _page_and_stay(self, why: str, next_step: str) -> None:
        self._stay(why, next_step)
        self._emit("not_requeued", f"{self._name} stays on {self._node}, since {why}; next: {next_step}")

    def _emit(self, kind: str, summary: str, **details: Any) -> None:
        about = {"cause": self._recovery.cause, "attempt": self._recovery.attempt}
        self._cycle.emit_once(kind, self._incident, summary, self._recovery.job_id, **about, **details)

    def _notify_user(self, template: str) -> None:
        recovery = self._recovery
        if not recovery.is_user_notified:
            text = template.format(f"node {self._node} failed ({recovery.fault_text}; event {self._incident.number})")
            notify = Command(Slurm.notify, str(recovery.job_id), f"slurm-power: {text}")
            recovery.is_user_notified = self._cycle.try_once(notify)

    def _since_fault_s(self) -> float:
        return round(max(0, self._cycle.now - self._recovery.fault_at), 1)


def recheck_dependents(cycle: Cycle) -> None:
    """Do each recheck twice, since a crash of slurmctld can undo the first."""
    rechecks = cycle.journal.rechecks
    due = {raw_id: entry for raw_id, entry in rechecks.items() if entry.due_at <= cycle.now}
    command = Command(dependencies.revive, tuple(sorted({name for entry in due.values() for name in entry.ids})))
    is_done = command in cycle.snapshot.done
    for raw_id, entry in due.items():
        if (is_done and entry.was_done) or cycle.now - entry.began_at > _RECHECK_FOR_S:
            del rechecks[raw_id]
        elif is_done:
            entry.was_done, entry.due_at = True, cycle.now + SLURM_SAVES_S
        elif command in cycle.snapshot.refused:
            entry.was_done, entry.due_at = False, cycle.now + SLOW_POLL_S
        else:
            cycle.issue(command)
    for entry in rechecks.values():
        if entry.due_at > cycle.now:
            cycle.wake_in(entry.due_at - cycle.now)
