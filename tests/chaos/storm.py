"""One run: a stream of jobs, the planned upsets, the supervisor and the checker."""

import contextlib
import math
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from slurm_power.lab import cluster
from slurm_power.lab.layout import DAEMONS, GPU_MAX_W
from tests.chaos import eyes
from tests.chaos.growth import Growth
from tests.chaos.stream import Stream
from tests.chaos.supervisor import Supervisor

_PEACE_S = 420  # for what is left to finish, even a job that waits out Slurm's own delay


class Storm:
    def __init__(self, world, batches, *, until_broken=None):
        """It ends early once all the promises in `until_broken` are."""
        self.world, self.growth, self._stream = world, Growth(), Stream(world, batches)
        self.made = Counter()  # upsets, by kind
        self._until_broken = until_broken
        self._turns = defaultdict(threading.Lock)

    def run(self, bookings, peace_s=_PEACE_S):
        world, supervisor = self.world, Supervisor(self.world)
        duties = {self._see_boards: 0.25, self._see_slurm: 1, self._stream.top_up: 1, supervisor.look: 1}
        duties |= {self._weigh: 10, self._requeue_gone: 10}
        with ThreadPoolExecutor(len(duties) + len(bookings)) as pool:
            try:
                self._see_boards()
                loops = [pool.submit(self._guard, self._repeat, *duty) for duty in duties.items()]
                for upset in [pool.submit(self._guard, self._carry_out, booking) for booking in bookings]:
                    upset.result()
                self._leave_in_peace(peace_s)
            finally:
                world.is_over.set()
            for loop in loops:
                loop.result()
        for service, text in self.growth.leaks():
            world.judge.breaches.add(world.now_s, "leak", service, text)
        for log in world.lab.logs.glob("*.log"):
            if "Traceback" in log.read_text(errors="replace"):
                world.judge.breaches.add(world.now_s, "traceback", log.name, "has one")

    def _guard(self, work, *arguments):
        """A run must not go on without one of its parts."""
        try:
            work(*arguments)
        except BaseException:
            self.world.is_over.set()
            raise

    def _repeat(self, duty, every_s):
        while not self.world.is_over.wait(every_s):
            duty()
            if self._until_broken and self._until_broken.issubset(self.world.judge.breaches.promises):
                self.world.is_over.set()

    def _carry_out(self, booking):
        world, upset = self.world, booking.upset
        world.is_over.wait(max(0, booking.from_s - world.now_s))
        with contextlib.ExitStack() as turns:
            for thing in sorted(upset.touches):  # An earlier upset may be running late.
                turns.enter_context(self._turns[thing])
            if world.is_over.is_set():
                return
            world.note(f"+ {upset}")
            for _ in upset.act(world, *upset.arguments):
                world.is_over.wait(booking.until_s - booking.from_s)
            world.note(f"- {upset}")
            if upset.counts:
                self.made[upset.act.__name__] += 1

    def _see_boards(self):
        world = self.world
        world.judge.see_boards({node: world.board(node) for node in world.lab.spec.node_names}, world.now_s)

    def _see_slurm(self):
        world, judge, asked_s = self.world, self.world.judge, self.world.now_s
        sight = eyes.read_slurm(world.site.environment)
        judge.of_jobs.see_lines(lines := world.journal.new_lines())
        for line in lines:
            if line.what in ("begin", "end", "term"):
                world.timeline.append((line.at_s, f"      {line.name} run {line.restarts}: {line.what} {line.detail}"))
        if not sight:
            return
        for job in sight.jobs:
            if (before := judge.jobs.get(job.name)) is None or before[:3] != job[:3]:
                world.note(f"    {job.name} {job.state} after {job.restarts} restarts {job.gpus or job.reason}")
        for name, node in sight.nodes.items():
            if name in judge.nodes and judge.nodes[name].reason != node.reason:
                world.note(f"    {name} {node.state} {node.reason}")
        judge.see_slurm(sight, asked_s, world.now_s)
        while judge.of_jobs.held_by_slurm:
            order = world.deeds.orders[judge.of_jobs.held_by_slurm.pop()]
            is_stopped = min(order.cancelled_s, order.signalled_s) < math.inf
            world.site.attempt(*(["scancel"] if is_stopped else ["scontrol", "release"]), order.slurm_name)

    def _requeue_gone(self):
        """As their users would. Slurm may never notice a run that has gone in a reboot which no watchdog saw."""
        world = self.world
        for job in world.judge.jobs.copy().values():
            if self._stream.is_closed and job.state == "RUNNING" and world.judge.of_jobs.is_gone(job, world.now_s):
                world.site.attempt("scontrol", "requeue", "Incomplete", world.deeds.orders[job.name].slurm_name)

    def _weigh(self):
        ours = {n: p for n, p in cluster.processes(self.world.lab).items() if n in DAEMONS or n.startswith("agent:")}
        # While one is cut off, it holds the connections that its peers try, and lets them go afterwards.
        now_s = self.world.now_s
        self.growth.sample({n: p for n, p in ours.items() if self.world.deeds.calm_s([n], now_s)}, now_s)

    def _leave_in_peace(self, peace_s):
        """Budgets go back to full, so that no GPU has any reason left for a cap."""
        world, judge = self.world, self.world.judge
        with world.submitting:
            self._stream.is_closed = True
        world.note("peace")
        world.deeds.budgets_w = dict.fromkeys(world.deeds.budgets_w, math.inf)
        world.lab.config_path.write_text(world.full_config)
        world.wait_until(lambda: all(each[:2] in judge.breaches for each in judge.left_behind(GPU_MAX_W)), peace_s, 1)
        if not world.is_over.is_set():
            for amiss in judge.left_behind(GPU_MAX_W):
                judge.breaches.add(world.now_s, *amiss)


def report(world):
    """The timeline, with each breach in its place, and then the breaches again."""
    breaches = [(at_s, f"BREACH {rule}: {who} {text}") for (rule, who), (at_s, text) in world.judge.breaches.items()]
    lines = [f"{at_s:7.1f} {text}" for at_s, text in (*sorted(world.timeline + breaches), *sorted(breaches))]
    began = time.strftime("%T", time.localtime(time.time() - world.now_s))
    return "\n".join([f"seconds from {began}", *lines])
