"""The promises that must hold under chaos. It imports nothing of the suite, and does no I/O.

Those to each job are in job_judge.py. Each time limit runs only while nothing disturbs the parts that must keep it.
"""

import math

from tests.chaos.deeds import FATAL, Breaches, Deeds, Stopwatches
from tests.chaos.eyes import panel_w
from tests.chaos.job_judge import JobJudge

OVER_BUDGET_S = 10
SETTLED_S = 15  # for which a job's caps may differ
FOUND_S, FOUND_DEAD_S = 15, 45  # from a fatal fault, or from the start of an outage, to the drain
RETURNED_S = 25  # from a repair to the end of the drain
TIDIED_S = 15  # for a boost or a reservation to end
_BACK_UNDER_S = 3  # A shorter dip, as between two steps of training, does not end an overload.
_BOOSTED_NICE = -1_000_000
_JOB_RESERVATION = "slurm-power-job-"


class Judge:
    def __init__(self, panels, budgets_w, release):
        self.panels, self.deeds, self.breaches = panels, Deeds(budgets_w), Breaches()
        self.of_jobs = JobJudge(self.deeds, self.breaches, release)
        self.nodes, self.boards, self.reservations = {}, {}, ()
        self.longest_over_s = 0.0
        self.settled_looks = 0  # at a running job's caps
        self._stopwatches, self._over_s = Stopwatches(), {}
        self._known = set()  # the faults that had drained their node, or should have, at the last look
        self._started = set()  # each job's name and restart count

    @property
    def jobs(self):
        return self.of_jobs.jobs

    def see_boards(self, boards, now_s):
        self.boards = boards
        for panel, nodes in self.panels.items():
            under, budget_w = [boards[node] for node in nodes], self.deeds.budgets_w[panel]
            if not panel_w(under, "least_w") <= budget_w < panel_w(under):
                continue
            from_s, last_s = self._over_s.get(panel, (0, -math.inf))
            from_s = now_s if now_s - last_s > _BACK_UNDER_S else from_s
            self._over_s[panel] = from_s, now_s
            self.longest_over_s = max(self.longest_over_s, now_s - from_s)
            if now_s - from_s > OVER_BUDGET_S:
                text = f"draws {panel_w(under)} W of {budget_w:.0f} W for {now_s - from_s:.0f} s"
                self.breaches.add(now_s, "budget", panel, text)

    def see_slurm(self, sight, asked_s, now_s):
        self.of_jobs.see_jobs(sight.jobs, asked_s, now_s)
        self.nodes, self.reservations = sight.nodes, sight.reservations
        for job in self.jobs.values():
            self._check_caps(job, now_s)
            self._check_start(job, now_s)
            self._check_boost(job, now_s)
        for name in sight.reservations:
            self._check_reservation(name, now_s)
        for name, node in sight.nodes.items():
            self._check_node(name, node, asked_s)

    def _check_caps(self, job, now_s):
        held = {node: gpus for node, gpus in job.gpus.items() if gpus and job.state == "RUNNING"}
        its_gpus = [self.boards[node][index] for node, indices in held.items() for index in indices]
        limits_w = {gpu.limit_w for gpu in its_gpus if not gpu.is_lost}
        calm_s = self.deeds.calm_s(
            ["dimmerd", *(f"{part}:{node}" for node in held for part in ("agent", "driver"))], now_s
        )
        self.settled_looks += bool(held) and calm_s > SETTLED_S
        cap_w = self.deeds.orders[job.name].cap_w or math.inf
        is_wrong = (len(limits_w) > 1 or max(limits_w, default=0) > cap_w) and not self.of_jobs.was_powered_off(job)
        if min(calm_s, self._stopwatches.lasted_s(("caps", job.name), is_wrong, now_s)) > SETTLED_S:
            self.breaches.add(now_s, "one cap", job.name, f"asked for {cap_w} W, and has {sorted(limits_w)} on {held}")

    def _check_start(self, job, now_s):
        if job.state != "RUNNING" or (job.name, job.restarts) in self._started:
            return
        self._started.add((job.name, job.restarts))
        # A crash of slurmctld can forget a drain.
        is_remembered = self.deeds.calm_s(["slurmctld"], now_s) > FOUND_S
        for fault in self._known:
            if fault.node in job.gpus and now_s < fault.until_s and is_remembered:
                self.breaches.add(now_s, "broken node", job.name, f"started on {fault.node}, which has {fault.kind}")

    def _outlasts(self, key, is_so, nodes, now_s):
        return min(self._stopwatches.lasted_s(key, is_so, now_s), self.deeds.able_s(nodes, now_s)) > TIDIED_S

    def _check_boost(self, job, now_s):
        """Slurm lets nobody change a job that has ended."""
        is_left = job.nice < _BOOSTED_NICE and job.state == "RUNNING"
        if self._outlasts(("boost", job.name, job.restarts), is_left, job.gpus, now_s):
            self.breaches.add(now_s, "boost left", job.name, f"runs with Nice={job.nice}")

    def _check_reservation(self, name, now_s):
        if not name.startswith(_JOB_RESERVATION):
            return
        job = next((job for job in self.jobs.values() if name == f"{_JOB_RESERVATION}{job.raw_id}"), None)
        is_left = not job or job.state not in ("PENDING", "COMPLETING")
        if self._outlasts((name, job and job.restarts), is_left, job.gpus if job else (), now_s):
            self.breaches.add(now_s, "reservation left", name, f"is there while its job is {job and job.state}")

    def _check_node(self, name, node, asked_s):
        is_out = bool(node.reason)
        faults = [fault for fault in self.deeds.faults if fault.node == name and not fault.is_past]
        faults = [fault for fault in faults if fault.from_s < math.inf]
        for fault in faults:
            fault.was_drained |= is_out and asked_s < fault.until_s
            waited_s = self._stopwatches.lasted_s(fault, asked_s > fault.until_s, asked_s)
            fault.is_past = min(waited_s, self.deeds.able_s([name], asked_s)) > RETURNED_S
            self._check_drained(fault, is_out, asked_s)
        if is_out and not faults:
            self.breaches.add(asked_s, "drain", name, f"is healthy, but {node.state}: {node.reason}")

    def _check_drained(self, fault, is_out, asked_s):
        self._known.discard(fault)
        if asked_s >= fault.until_s or not (fault.is_outage or fault.kind in FATAL):
            return
        able_s = min(asked_s - fault.from_s, self.deeds.able_s([] if fault.is_outage else [fault.node], asked_s))
        is_due = able_s > (FOUND_DEAD_S if fault.is_outage else FOUND_S)
        # A drain that was there as the fault began may be an earlier one's, and about to end.
        if is_due or (is_out and asked_s - fault.from_s > FOUND_S):
            self._known.add(fault)
        if is_due and not is_out:
            self.breaches.add(asked_s, "undrained", fault.node, f"is in service {able_s:.0f} s into {fault.kind}")

    def unproven(self):
        """A suite that did nothing, or a run that gave a check no chance, must not pass."""
        # Not all, since a fault may come and go while the watchdog or slurmctld is away.
        fatal = [fault for fault in self.deeds.faults if fault.kind in FATAL]
        if 2 * (drained := sum(fault.was_drained for fault in fatal)) < len(fatal):
            yield "unproven", "drains", f"came during only {drained} of {len(fatal)} fatal faults"
        if not self.settled_looks:
            yield "unproven", "caps", "were never seen settled"

    def left_behind(self, max_w):
        """What is amiss, for a cluster that has been left in peace with full budgets."""
        yield from self.of_jobs.unfinished()
        for name, node in self.nodes.items():
            if node.state != "idle" or node.reason:
                yield "drain", name, f"is {node.state}: {node.reason}"
        for name in self.reservations:
            yield "reservation left", name, "is still there"
        for name, gpus in self.boards.items():
            if (limits_w := [gpu.limit_w for gpu in gpus]) != [max_w] * len(gpus):
                yield "cap left", name, f"has {limits_w}"
