"""A lab under chaos, and the levers that the upsets pull."""

import os
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from slurm_power.lab import build, cluster
from slurm_power.lab.layout import GPU_MAX_W, NODE_OVERHEAD_W, Lab, LabSpec
from slurm_power.lab.services import service_names
from slurm_power.setup.files import build_library
from tests.chaos import eyes, job
from tests.chaos.judge import Judge
from tests.chaos.meters import Meters
from tests.cluster.site import Site

SPEC = LabSpec(nodes=4, gpus=4)
OVERHEAD_W = 2300  # as declared
_GPUS_SHARE = 0.75  # of what they could draw, so that dimmerd always has work
# Each node fails about once a minute. By default it would wait out a probation that doubles each time, and stay out
# after its third fault; and a job that met three of these faults would be held as their cause.
_WATCHDOG = """probation_s = 1e-30
max_strikes = 1000
max_nodes_per_job = 1000"""
_LEVERS = ("ahead_s", "is_cut", "is_full")  # as in shim.c
HERE = Path(__file__).parent


def _budget_w(gpus_share):
    return round(SPEC.nodes / 2 * (OVERHEAD_W + SPEC.gpus * GPU_MAX_W * gpus_share))


def _slurm_conf(lab, usual=build.slurm_conf):
    """Or a job that needs a broken node would keep the others idle for 30 s, and most faults would meet no job."""
    return usual(lab).replace("SchedulerParameters=", "SchedulerParameters=bf_interval=2,")


class World:
    def __init__(self, lab, levers):
        self.lab, self.site, self._levers = lab, Site(lab), levers
        self.meters = Meters(lambda panel: eyes.panel_w(map(self.board, lab.spec.panels[panel])))
        self.budget_w = _budget_w(_GPUS_SHARE)
        budgets_w = dict.fromkeys(lab.spec.panels, self.budget_w)
        self.judge = Judge(lab.spec.panels, budgets_w, self.site.slurm.version())
        self.deeds = self.judge.deeds
        self.timeline = []
        self.held_down = Counter()  # the services that the supervisor leaves alone
        self.killed = set()  # those that an upset has ended, until they are started
        self.submitting = threading.Lock()
        self.is_over = threading.Event()

        self.config, self.full_config = self._config(self.budget_w), self._config(_budget_w(1.2))
        self.site.configure(self.config)
        prolog = lab.etc / "slurm-power/prolog"
        prolog.write_text(prolog.read_text().replace("\n", f"\n{job.SITE_PROLOG.format(lab=lab.folder)}\n", 1))
        self._began_s = time.monotonic()
        self.journal = eyes.Journal(self.site.folder / "journal", self._began_s)

    def _config(self, budget_w):
        text, lab = self.site.first_config, self.lab
        for old, new in (
            ("probation_s = 3", _WATCHDOG),
            (f":{lab.spec.ports['meters']}/", f":{self.meters.server_port}/"),
            (f'budget = "{build.budget_w(lab, "rpp1")}W"', f'budget = "{budget_w}W"'),
            (f'overhead = "{NODE_OVERHEAD_W}W"', f'overhead = "{OVERHEAD_W}W"'),
        ):
            assert old in text, old
            text = text.replace(old, new)
        return text

    @property
    def now_s(self):
        return time.monotonic() - self._began_s

    def note(self, text):
        self.timeline.append((self.now_s, text))

    def board(self, node):
        return eyes.read_board(self.lab.node_dir(node) / "board")

    def wait_until(self, probe, timeout_s, every_s=0.25):
        """Return whether it came true."""
        deadline_s = self.now_s + timeout_s
        while not (answer := probe()) and self.now_s < deadline_s and not self.is_over.wait(every_s):
            pass
        return bool(answer)

    def cancel(self, order):
        done = self.site.attempt("scancel", "--verbose", order.slurm_name)  # or it says nothing of one that has ended
        if not done.returncode and "error" not in done.stderr:
            order.cancelled_s = self.now_s

    def signal(self, order):
        order.signalled_s = self.now_s
        # If the job has just been requeued, scancel goes on trying for over a minute.
        self.site.attempt("timeout", "2", "scancel", "--full", "--signal=TERM", order.slurm_name)

    @contextmanager
    def disturbing(self, *subjects):
        for subject in subjects:
            self.deeds.disturb(subject)
        yield
        for subject in subjects:
            self.deeds.leave_alone(subject, self.now_s)

    @contextmanager
    def holding_down(self, *services):
        """Afterwards the supervisor starts those that are not running."""
        self.held_down.update(services)
        with self.disturbing(*services):
            yield
        self.held_down.subtract(services)

    @contextmanager
    def gate(self, name):
        """See job.py."""
        (self.site.folder / name).touch()
        yield
        (self.site.folder / name).unlink()

    @contextmanager
    def lever(self, services, name, value):
        def set_to(number):
            for service in services:
                with (self._levers / service).open("r+b") as file:
                    file.seek(8 * _LEVERS.index(name))
                    file.write(struct.pack("q", number))

        set_to(value)
        yield
        set_to(0)


@contextmanager
def world_in(folder, first_job_id, without="", *, has_fence=True):
    """`without` names a safety rule that the daemons are to run without."""
    lab, levers = Lab(folder / "lab"), folder / "levers"
    folder.chmod(0o755)
    levers.mkdir()
    build_library(HERE / "shim.c", levers / "shim.so", "-Werror", "-ldl")
    lab.spec = spec = LabSpec(nodes=SPEC.nodes, gpus=SPEC.gpus, first_job_id=first_job_id, has_fence=has_fence)
    for service in service_names(lab):
        (levers / service).write_bytes(bytes(8 * len(_LEVERS)))
    environment = {"LD_PRELOAD": str(levers / "shim.so"), "CHAOS_FOLDER": str(levers)}
    if without:
        environment |= {"PYTHONPATH": str(HERE / "without"), "CHAOS_WITHOUT": without}
    with ExitStack() as stack:
        # Only the keeper's family gets that environment.
        with mock.patch.dict(os.environ, environment), mock.patch.object(build, "slurm_conf", _slurm_conf):
            stack.enter_context(cluster.running(lab, spec))
        world = World(lab, levers)
        stack.callback(world.meters.shutdown)
        yield world
