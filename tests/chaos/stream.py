"""The jobs that the run's users submit."""

import random
import shlex
import sys
from itertools import count
from typing import NamedTuple

from tests.chaos import job
from tests.chaos.deeds import Order

_WAITING = 4  # jobs that the stream keeps in the queue
_MAX_REQUEUES = 5  # the watchdog's default


class Request(NamedTuple):
    seconds: float
    nodes: int = 1
    gpus: int = 4  # on each
    cap_w: int | None = None
    manner: str = "hangs"  # or `crashes`, on a broken GPU; or `fails` by itself at its end
    tasks: int = 0  # of an array
    dependency: str = ""  # on the job before it
    options: tuple[str, ...] = ()


def requests(seed, seconds=(8, 40)):
    """One of each kind in turn, in the seed's order. Each list is submitted together."""
    chance = random.Random(seed)
    pick = chance.choice

    def training(**fields):
        usual = Request(chance.uniform(*seconds), pick((1, 2)), pick((2, 2, 4)), pick((None, None, 300, 450, 600)))
        tier = f"--power-tier={pick(('normal', 'normal', 'flexible'))}"
        return usual._replace(**{"manner": pick(("hangs", "crashes")), "options": (tier,), **fields})

    def cpu_only(**fields):
        return Request(**{"seconds": chance.uniform(*seconds), "gpus": 0, **fields})

    while True:
        deck = [
            *([training()] for _ in range(3)),
            [training(nodes=3, gpus=2)],
            [training(nodes=1, gpus=pick((1, 2)), tasks=pick((2, 3)))],
            [training(), cpu_only(seconds=2, dependency="afterany")],
            [training(), training(nodes=1, dependency="afterok")],
            [training(manner="fails")],
            [cpu_only(nodes=pick((1, 2)))],
            [cpu_only(manner="fails"), cpu_only(seconds=2, dependency="afterany")],
        ]
        yield from chance.sample(deck, len(deck))


class Stream:
    def __init__(self, world, batches):
        self._world, self._batches = world, iter(batches)
        self._names = (f"job{number}" for number in count(1))
        self.is_closed = False

    def top_up(self):
        world = self._world
        with world.submitting:
            jobs, orders = world.judge.jobs.copy(), world.deeds.orders
            waiting = [name for name in orders if name not in jobs or jobs[name].state == "PENDING"]
            if not world.deeds.calm_s(["slurmctld"], world.now_s):
                return
            self._release_held(jobs)
            self._cancel_orphans(jobs)
            if not self.is_closed and sum(not orders[name].parent for name in waiting) < _WAITING:
                parent = ""
                for request in next(self._batches, ()):
                    if not (parent := self._submit(request, parent)):
                        break

    def _release_held(self, jobs):
        """As on-call would, for one that has rightly met the brake."""
        for name, seen in jobs.items():
            if seen.state == "PENDING" and "held" in seen.reason.lower() and seen.restarts > _MAX_REQUEUES:
                self._world.site.attempt("scontrol", "release", self._world.deeds.orders[name].slurm_name)

    def _cancel_orphans(self, jobs):
        """As their users would, once a parent's failure is final."""
        world = self._world
        for name, seen in jobs.items():
            order = world.deeds.orders[name]
            if seen.reason == "DependencyNeverSatisfied" and seen.state == "PENDING":
                parent = jobs[order.parent]
                if parent.state == "FAILED" and world.judge.of_jobs.is_finished(parent.name):
                    world.cancel(order)

    def _submit(self, request, parent):
        world, name = self._world, next(self._names)
        parent = parent if request.dependency else ""
        options = [f"--job-name={name}", f"--nodes={request.nodes}", "--time=60", *request.options]
        if request.gpus:
            options.append(f"--gres=gpu:{request.gpus}")
        if request.cap_w:
            options.append(f"--gpu-power={request.cap_w}W")
        if request.tasks:
            options.append(f"--array=1-{request.tasks}")
        if parent:
            options.append(f"--dependency={request.dependency}:{world.deeds.orders[parent].slurm_name}")
        arguments = [str(world.lab.folder), name, str(round(request.seconds / job.STEP_S)), request.manner]
        script = shlex.join(["exec", sys.executable, "-IS", job.__file__, "batch", *arguments])
        done = world.site.attempt("sbatch", "--parsable", *options, "--wrap", script, timeout_s=180)
        if done.returncode:
            return ""
        for task in [f"_{number + 1}" for number in range(request.tasks)] or [""]:
            order = Order(done.stdout.strip() + task, bool(request.gpus), request.cap_w, parent, request.dependency)
            world.deeds.orders[name + task] = order
        world.note(f"    {name} is job {done.stdout.strip()}: {request.manner} {' '.join(options[1:])}")
        return name
