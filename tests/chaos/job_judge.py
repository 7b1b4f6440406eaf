"""The promises to each job. It imports nothing of the suite, and does no I/O."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tests.chaos.deeds import FATAL, WATCHDOG_NEEDS, Stopwatches
from tests.chaos.eyes import node_names, numbers
from tests.chaos.job import OWN_FAILURE

RESCUED_S = 15  # for a watchdog that is able to act to requeue a job that a fault has made fail
_REQUEUE_FIXED_IN = (23, 11)
_TOLD_S = 1  # for a job's end to reach Slurm
_CROSSES_S = 2  # for it to reach the watchdog
_GONE_S = 60
_SIGNALLED_S = 3  # for a signal to reach a job
_READY_S = 5  # for a watchdog that has been disturbed to hear from the agents again
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD")
_ALIVE = (*_WAITING, "RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED")


@dataclass
class Attempt:
    """One value of a job's restart count. It is a run only if the job's own script began."""

    gpus: dict[str, list[int] | None] = field(default_factory=dict)  # for each node; None while they are unknown
    tasked: set[str] = field(default_factory=set)  # the nodes on which a task of it began
    placed_s: float = math.inf  # It had no nodes before this.
    began_s: float | None = None
    is_launching: bool = False  # Its srun has yet to start a task.
    ended_s: float = math.inf  # by its own record
    shown_s: float = -math.inf  # when Slurm last showed it as running
    left_s: float = -math.inf  # when Slurm had requeued it, and was last seen to be ending it
    ending: str = ""  # completed, failed (by itself), stopped (by its user) or crashed
    was_watched: bool = False  # whether the watchdog could act as it crashed
    is_untold: bool = False  # slurmctld was away as it ended.
    is_confirmed: bool = False  # Slurm has shown that it ended.
    is_left: bool = False  # It failed where stock Slurm's rules hold; docs/reference/testing.md says where.


class JobJudge:
    def __init__(self, deeds, breaches, release):
        self._deeds, self._breaches, self._release = deeds, breaches, release
        self.held_by_slurm = set()  # by name; their users would release them, or cancel them again
        self.jobs = {}  # by name, as last seen
        self.attempts = defaultdict(lambda: defaultdict(Attempt))  # by name and restart count
        self._writer = defaultdict(int)  # by name: the newest run that has written
        self._explained = defaultdict(int)  # by name: so many restarts
        self._used = set()  # a job's name, a fault, and what that has explained
        self._stopwatches, self._looked_s = Stopwatches(), 0.0

    def see_lines(self, lines):
        for line in lines:
            attempt, order = self.attempts[line.name][line.restarts], self._deeds.orders.get(line.name)
            if line.restarts < (newest := self._writer[line.name]):
                text = f"wrote as run {line.restarts} on {line.node} after run {newest} had begun"
                self._breaches.add(line.at_s, "one writer", line.name, text)
            self._writer[line.name] = max(newest, line.restarts)
            attempt.is_launching = line.what == "launch"
            if line.what == "begin":
                self._begin(line, attempt)
            elif line.what == "task":
                attempt.tasked.add(line.node)
                attempt.gpus[line.node] = [] if line.detail == "-" else numbers(line.detail)
            elif line.what == "no-prolog" and not self._was_sent_to_outage(line.node, attempt):
                self._breaches.add(
                    line.at_s, "prolog", line.name, f"began run {line.restarts} on {line.node} with none"
                )
            elif line.what == "end":
                attempt.ended_s = line.at_s
                attempt.ending = {0: "completed", OWN_FAILURE: "failed"}.get(int(line.detail), "crashed")
                attempt.is_untold = not self._deeds.calm_s(["slurmctld"], line.at_s)
                attempt.is_left |= attempt.ending == "crashed" and self._has_met_unseen_outage(line, attempt)
                attempt.was_watched = self._deeds.able_s(attempt.gpus, line.at_s) > _READY_S
            elif line.what == "term" and order and 0 <= line.at_s - order.signalled_s <= _SIGNALLED_S:
                attempt.ended_s, attempt.ending = line.at_s, "stopped"

    def _was_sent_to_outage(self, node, attempt):
        """Stock slurmd skips the prolog if a step reaches it first, as one can when its node returns from an outage."""
        began_s = attempt.began_s if attempt.began_s is not None else -math.inf
        outages = (fault for fault in self._deeds.faults if fault.is_outage and fault.node == node)
        return any(fault.from_s <= began_s and attempt.placed_s <= fault.until_s for fault in outages)

    def _has_met_unseen_outage(self, line, attempt):
        """Its srun could start no task on a node that was out, while the watchdog was away for part of that time."""
        calm_s = self._deeds.calm_s(WATCHDOG_NEEDS, line.at_s)
        return any(
            fault.is_outage
            and fault.node not in attempt.tasked
            and not fault.was_drained
            and calm_s < line.at_s - fault.from_s
            for fault in self._faults_under(line.name, attempt, line.at_s)
        )

    def _begin(self, line, attempt):
        if attempt.began_s is not None:
            self._breaches.add(line.at_s, "rerun", line.name, f"began twice with {line.restarts} restarts")
        attempt.began_s, attempt.placed_s = line.at_s, min(attempt.placed_s, self._looked_s)
        attempt.gpus = dict.fromkeys(node_names(line.detail)) | attempt.gpus

    def see_jobs(self, jobs, asked_s, now_s):
        """Slurm was asked at `asked_s`. All lines that were written before its answer have been seen."""
        for job in jobs:
            if order := self._deeds.orders.get(job.name):  # sbatch may have yet to return
                self.jobs[job.name] = job
                self._follow(job, order, asked_s, now_s)
        self._looked_s = asked_s

    def _follow(self, job, order, asked_s, now_s):
        attempt = self.attempts[job.name][job.restarts]
        if job.state == "RUNNING":
            attempt.gpus, attempt.shown_s = attempt.gpus | job.gpus, asked_s
            attempt.placed_s = min(attempt.placed_s, self._looked_s)
        if job.state == "COMPLETING" and job.restarts:
            self.attempts[job.name][job.restarts - 1].left_s = now_s
        attempt.is_confirmed |= job.state not in _ALIVE
        # A crash of slurmctld can undo a requeue, and making it again is the same restart.
        for restarts in range(self._explained[job.name], job.restarts):
            self._explained[job.name] = restarts + 1
            self._explain_restart(job.name, restarts, now_s)
        if self._is_held_by_slurm(job, now_s):
            self.held_by_slurm.add(job.name)
        elif asked_s > order.cancelled_s and job.state in (*_WAITING, "RUNNING"):
            self._breaches.add(now_s, "rerun", job.name, f"is {job.state} after its user cancelled it")
        # One that a fault has ended may show that for as long as it takes to notice.
        is_dead = job.state not in _ALIVE and not self.is_finished(job.name)
        if is_dead and self._deeds.calm_s(["pause"], now_s) < _READY_S:
            faults = self._faults_under(job.name, attempt, attempt.ended_s)
            attempt.is_left |= bool(faults) and all(fault.until_s < now_s for fault in faults)
        if is_dead and attempt.ending == "crashed" and self._frees_dependents(job.name, attempt, now_s):
            attempt.is_left |= self._has_successor(job.name)
        dead_s = self._stopwatches.lasted_s(job.name, is_dead, now_s)
        is_overdue = min(dead_s, self._deeds.able_s(attempt.gpus, now_s)) > RESCUED_S
        if is_overdue or (is_dead and self._should_never_show_failure(job.name, attempt, now_s)):
            self._breaches.add(now_s, "lost", job.name, f"is {job.state} ({job.reason})")
        if order.parent:
            self._check_dependent(job.name, order, now_s)

    def _should_never_show_failure(self, name, attempt, now_s):
        """The epilog of a run that a GPU's fault has crashed waits for the requeue, if the watchdog can act."""
        if attempt.ending != "crashed" or attempt.began_s is None:
            return False
        faults = self._faults_under(name, attempt, attempt.ended_s)
        was_able = self._deeds.able_s(attempt.gpus, now_s) > now_s - attempt.began_s + _READY_S
        # No epilog waits in an outage, nor for a fault that the watchdog had confirmed before the run began.
        return was_able and bool(faults) and all(not f.is_outage and f.from_s > attempt.began_s for f in faults)

    def _has_successor(self, name):
        """Whether Slurm has freed its afterany dependent, beside which it must not run again."""
        orders = list(self._deeds.orders.items())
        theirs = (self.jobs.get(n) for n, order in orders if (order.parent, order.dependency) == (name, "afterany"))
        return any(job and job.state != "CANCELLED" and job.reason != "Dependency" for job in theirs)

    def _is_held_by_slurm(self, job, now_s):
        """Stock Slurm requeues and holds a job whose launch a frozen node reports as it wakes, even a cancelled one.

        That is none of our doing if the launch was of the job's latest run, so that we had not restarted it.
        """
        if job.reason != "launch_failed_requeued_held" or not job.restarts or job.state == "CANCELLED":
            return False
        # Slurm counts the failed launch once as it gives up, and again as the node wakes.
        earlier = [self.attempts[job.name][count] for count in range(max(0, job.restarts - 2), job.restarts)]
        last = earlier[-1] if earlier[-1].gpus else earlier[0]
        return last.began_s is None and any(fault.is_outage for fault in self._faults_under(job.name, last, now_s))

    def is_finished(self, name):
        """Whether it is in the state that its script, its user or a pause meant."""
        if not (job := self.jobs.get(name)):
            return False
        order, attempt = self._deeds.orders[name], self.attempts[name][job.restarts]
        if min(order.cancelled_s, order.signalled_s) < math.inf and job.state in ("CANCELLED", "FAILED"):
            return True
        return (attempt.is_left and job.state == "FAILED") or (job.state, attempt.ending) in (
            ("COMPLETED", "completed"),
            ("FAILED", "failed"),
        )

    def _faults_under(self, name, attempt, until_s):
        """Those that could have harmed it, and began in time."""

        def harms(fault):
            gpus = attempt.gpus[fault.node]
            is_on_its_gpu = fault.gpu is None or gpus is None or fault.gpu in gpus
            return fault.is_outage or (fault.kind in FATAL and self._deeds.orders[name].has_gpus and is_on_its_gpu)

        met = [fault for fault in self._deeds.faults if fault.from_s <= until_s and attempt.placed_s <= fault.until_s]
        return [fault for fault in met if fault.node in attempt.gpus and harms(fault)]

    def _use(self, name, faults, purpose):
        """Each fault explains one restart of a job, for each purpose."""
        unused = [fault for fault in faults if (name, fault, purpose) not in self._used]
        self._used.update((name, fault, purpose) for fault in unused[:1])
        return bool(unused)

    def _explain_restart(self, name, restarts, now_s):
        attempt = self.attempts[name][restarts]
        attempt.left_s = now_s
        has_ended = attempt.ending not in ("", "crashed")
        faults = self._faults_under(name, attempt, attempt.ended_s + _TOLD_S if has_ended else now_s)
        # An end waits on its node while slurmctld is away, and an outage can come first.
        faults = faults or [fault for fault in self._faults_under(name, attempt, attempt.shown_s) if fault.is_outage]
        # Under a fault, a job's own failure looks like a crash. Any other end can only cross with the requeue, or be
        # lost in an outage.
        is_late = attempt.is_untold or attempt.shown_s > attempt.ended_s + _CROSSES_S
        is_known = attempt.is_confirmed or (is_late and not any(fault.is_outage for fault in faults))
        if has_ended and (not faults or (is_known and attempt.ending != "failed")):
            self._breaches.add(now_s, "rerun", name, f"was requeued after run {restarts} had {attempt.ending}")
        elif not self._use(name, faults, "run") and not self._is_no_run(name, restarts, now_s):
            text = f"was requeued {'twice for one' if faults else 'for no'} fault, at restart {restarts}: {attempt}"
            self._breaches.add(now_s, "requeue", name, text)

    def _is_no_run(self, name, restarts, now_s):
        """Whether Slurm counted a launch that failed, or the watchdog's second requeue."""
        attempts = self.attempts[name]
        if attempts[restarts].began_s is not None:
            return False
        placed = [attempts[count] for count in range(restarts) if attempts[count].gpus]
        if self._release < _REQUEUE_FIXED_IN and placed:
            faults = self._faults_under(name, placed[-1], now_s)
            may_have_lost_requeue = self._deeds.calm_s(["slurmctld"], now_s) < now_s - placed[-1].placed_s
            if self._use(
                name, [fault for fault in faults if fault.is_outage or may_have_lost_requeue], "second requeue"
            ):
                return True
        # Slurm may send a job again to a node that it does not know to be out. test_stock_slurm.py shows both cases.
        if attempts[restarts].gpus:
            return any(fault.is_outage for fault in self._faults_under(name, attempts[restarts], now_s))
        # It was given nodes and lost them between two looks.
        anywhere = Attempt(dict.fromkeys(fault.node for fault in self._deeds.faults), self._looked_s)
        return self._use(name, self._faults_under(name, anywhere, now_s), "run")

    def _check_dependent(self, name, order, now_s):
        began_s = min((run.began_s for run in self.attempts[name].values() if run.began_s is not None), default=None)
        if began_s is None:
            return
        parent, runs = self._deeds.orders[order.parent], list(self.attempts[order.parent].values())
        ended = [run for run in runs if run.ended_s <= began_s]
        if order.dependency == "afterok":
            is_due = any(run.ending == "completed" for run in ended)
        else:
            is_stopped = min(parent.cancelled_s, parent.signalled_s) <= began_s + _SIGNALLED_S
            is_due = is_stopped or any(self._frees_dependents(order.parent, run, began_s) for run in runs)
        if not is_due:
            text = f"began at {began_s:.1f} s, before the end of {order.parent} ({order.dependency})"
            self._breaches.add(now_s, "dependent", name, text)

    def _frees_dependents(self, name, run, by_s):
        """Stock Slurm starts them after any failure. We promise better where the watchdog is told of it in time."""
        if run.ended_s > by_s:
            return False
        is_in_outage = any(fault.is_outage for fault in self._faults_under(name, run, by_s))
        return run.ending != "crashed" or is_in_outage or not run.was_watched

    def has_untold_end(self):
        running = [job for job in list(self.jobs.values()) if job.state == "RUNNING"]
        return any(self.attempts[job.name][job.restarts].ending for job in running)

    def was_powered_off(self, job):
        """Slurm can show a run for minutes that has gone with its node's power."""
        attempt = self.attempts[job.name][job.restarts]
        return any(fault.was_off for fault in self._faults_under(job.name, attempt, math.inf))

    def is_gone(self, job, now_s):
        """It began before its node lost power, and has had ample time to end or to be moved since that is back."""
        attempt = self.attempts[job.name][job.restarts]
        faults = self._faults_under(job.name, attempt, math.inf)
        return any(f.was_off and attempt.placed_s <= f.from_s and now_s > f.until_s + _GONE_S for f in faults)

    def unfinished(self):
        for name in list(self._deeds.orders):
            if not self.is_finished(name):
                job = self.jobs.get(name)
                yield "lost", name, f"is {job.state} ({job.reason})" if job else "is unknown to Slurm"
