"""A lab, and the things that the cluster tests do to it."""

import json
import re
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.lab import cluster, faults
from slurm_power.lab.cluster import LabUser, running, wait_for
from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.lab.services import service_names
from slurm_power.slurm import reservations
from slurm_power.slurm.reservations import RESERVATION_PREFIX
from slurm_power.watchdog.journal import journal_file
from tests.metrics.tools import get, values_in

TRAIN = "srun slurm-power lab train"
DEADLINE_S = 60
# With no cgroups, a process that is forked just as its step is cancelled lives on, and keeps the step's output open.
# slurmstepd then waits this long, which no setting changes.
_STEP_OUTPUT_WAIT_S = 60


class Site(LabUser):
    def __init__(self, lab):
        super().__init__(lab)
        self.first_config = lab.config_path.read_text()
        self.since = time.time()
        self._may_be_curtailed = False

    def attempt(self, *argv, **options):
        self._may_be_curtailed |= any("curtail" in str(word) for word in argv)
        return super().attempt(*argv, **options)

    def cli(self, *arguments):
        return self.run("slurm-power", *map(str, arguments))

    def json(self, *arguments):
        data = json.loads(self.cli(*arguments, "--json"))
        assert data["schema"] == 1
        return data

    def until(self, what, probe, deadline_s=DEADLINE_S):
        try:
            return wait_for(what, probe, deadline_s)
        except SlurmPowerError as error:
            error.add_note(self._scene())
            raise

    def _scene(self):
        """The lab's logs are gone by the time that anybody reads of a failure."""
        views = ("sinfo", "-N", "-o", "%N %T %E"), ("squeue",), ("slurm-power", "events")
        logs = ("tail", "--lines=12", *self.lab.logs.glob("slurmctld*.log"), *self.lab.logs.glob("slurmd-*.log"))
        return "\n".join([*(self.attempt(*argv).stdout[-3000:] for argv in views), self.attempt(*logs).stdout])

    def start(self, *options, script="sleep 600"):
        """Submit a job, and return once its script has begun."""
        job_id = self.submit(*options, "--wrap", f"echo begun; {script}")
        self.wait_output(job_id, "begun")
        return job_id

    def wait_output(self, job_id, text):
        self.until(f"{text!r} from job {job_id}", lambda: text in self.output(job_id))
        return self.output(job_id)

    def cancel(self, job_id):
        self.run("scancel", str(job_id))
        self.wait_state(job_id, "CANCELLED", self.status(job_id).attempt)

    def wait_replies(self):
        """Until slurmctld is done with its calls to nodes. With ReturnToService=2, a late reply undoes a DOWN."""
        self.until("slurmctld's calls to end", lambda: re.search(r"Agent count: +0", self.run("sdiag")))
        time.sleep(2.5)  # Newer releases take the replies in every 2 s, and nothing shows that one is waiting.

    def wait_registered(self):
        self.until("the nodes to register", lambda: "State=UNKNOWN" not in self.run("scontrol", "show", "nodes"))

    def wait_limits(self, node, limits_w):
        self.until(f"{node} at {limits_w}", lambda: self.limits_w(node) == limits_w)

    def new_events(self, kind=None, **fields):
        found = self.events(kind, since=self.since)
        return [event for event in found if all(event[key] == value for key, value in fields.items())]

    def wait_event(self, kind, **fields):
        return self.until(f"a {kind} event with {fields}", lambda: self.new_events(kind, **fields))[0]

    def node(self, name):
        return self.slurm.nodes([name])[name]

    def ended_report(self, job):
        def ended():
            done = self.attempt("slurm-power", "job", str(job), "--json")
            report = json.loads(done.stdout) if done.returncode == 0 else None
            return report if report and {attempt["has_ended"] for attempt in report["attempts"]} == {True} else None

        return self.until(f"the last record of job {job}", ended)

    def set_factor_by_hand(self, job_id, factor):
        self.run("scontrol", "update", f"JobId={job_id}", f"SiteFactor={factor}")

    def set_limit_by_hand(self, node, index, watts):
        with GpuBoard(self.lab.node_dir(node)).edit() as state:
            state.gpus[index].limit_mw = watts * 1000

    def configure(self, text):
        """Replace the config, and wait until every daemon and the filter have taken it up."""
        if text == self.lab.config_path.read_text():
            return
        alive = cluster.ask_service_manager(self.lab, "list")
        reloading = [name for name in alive if not name.startswith(("slurm", "munge", "web"))]
        logs = [self.lab.logs / f"{name.replace(':', '-')}.log" for name in reloading]
        before = [log.read_text().count("reloaded") for log in logs]
        script = self.lab.etc / "job_submit.lua"
        touched = script.stat().st_mtime
        self.lab.config_path.write_text(text)
        self.until(
            "the reload",
            lambda: all(log.read_text().count("reloaded") > n for log, n in zip(logs, before, strict=True)),
        )
        self.until("the new filter", lambda: script.stat().st_mtime > touched)

    def set_mode(self, mode):
        self.configure(self.first_config.replace('mode = "enforce"', f'mode = "{mode}"'))

    def add_config(self, text):
        self.configure(self.first_config + text)

    def with_watchdog(self, settings):
        """The first config, with these lines under [watchdog]."""
        return self.first_config.replace("[watchdog]\n", f"[watchdog]\n{settings}\n")

    def wait_saved(self, job_id):
        """slurmctld saves its state a few seconds late, and kill -9 before that would lose the job."""
        saved, asked = [self.lab.folder / f"state/slurmctld/{kind}_state" for kind in ("job", "node")], time.time()
        self.run("scontrol", "update", f"JobId={job_id}", "Comment=saved")
        self.run("scontrol", "update", "NodeName=n1", "Comment=saved")
        self.until(
            "slurmctld to save the job and the nodes",
            lambda: all(file.exists() and file.stat().st_mtime > asked - 0.01 for file in saved),
        )

    def kill_slurmctld(self, job_id):
        self.wait_saved(job_id)
        self.cli("lab", "kill", "slurmctld")

    def start_dimmerd(self):
        """On an idle cluster. With few readings, it would take a test's quick steps in load for a doubtful meter."""
        cluster.start(self.lab, "dimmerd")
        if self.lab.spec.has_tree and load_config(self.lab.config_path).ever_acts("dimmer"):
            port = self.lab.spec.ports["metrics:dimmerd"]
            self.until("the end of dimmerd's start", lambda: "dimmer_trigger_ratio" in values_in(get(port)))

    def _resume_nodes(self):
        """Again and again, since a finding that was on its way, or a drain that was not yet read back, drains anew."""
        nodes = self.slurm.nodes().values()
        for node in nodes:
            if node.states & {"DRAIN", "DOWN"}:
                self.attempt("scontrol", "update", f"NodeName={node.name}", "State=RESUME")  # or the watchdog has
        return all(node.states == {"IDLE"} for node in nodes)

    def _open_incidents(self):
        return [incident.node for incident in self.journal().incidents.values() if incident.is_open]

    def journal(self):
        return journal_file(load_config(self.lab.config_path).paths.shared_dir).load()

    def _close_incidents(self):
        """Or their last events would fall into the next test. A release only makes the watchdog look at once."""
        if nodes := self._open_incidents():
            self.attempt("slurm-power", "release", ",".join(nodes))
            self.until("the incidents to close", lambda: self._resume_nodes() and not self._open_incidents())

    def reset(self):
        for name in self.lab.spec.node_names:
            faults.repair(self.lab, name)
        self.configure(self.first_config)
        stopped = set(service_names(self.lab)) - set(cluster.ask_service_manager(self.lab, "list"))
        for name in stopped - {"dimmerd"}:
            cluster.start(self.lab, name)
        # A job that starts before its node has registered with a new slurmctld gets a prolog with no GPUs.
        self.wait_registered()
        if jobs := self.run("squeue", "--noheader", "--format=%F").split():
            self.attempt("scancel", *set(jobs))
        self.until("an empty queue", lambda: not self.run("squeue", "--noheader"), DEADLINE_S + _STEP_OUTPUT_WAIT_S)
        if "dimmerd" in stopped:
            self.start_dimmerd()
        for name in reservations.names(self.slurm):  # One that a failed test has left would fail all the others.
            if not name.startswith(RESERVATION_PREFIX):
                reservations.delete(self.slurm, name)
        self.until("the nodes", self._resume_nodes)
        if self.lab.spec.has_tree and self._may_be_curtailed:  # The command would cost every test half a second.
            self.cli("curtail", "--clear")
            self._may_be_curtailed = False
        if list(load_config(self.lab.config_path).paths.shared_dir.glob("pause-*")):
            self.cli("unpause")
        self._close_incidents()
        self.until("every GPU at 700 W", lambda: set(self.limits_w()) == {700})
        self.since = time.time()


@contextmanager
def site_of(**spec):
    # Not pytest's own folder, which other users cannot enter.
    folder = Path(tempfile.mkdtemp(prefix="slurm-power-test-"))
    folder.chmod(0o755)
    try:
        with running(Lab(folder), LabSpec(**spec)) as lab:
            yield Site(lab)
            crashes = [log.name for log in lab.logs.glob("*.log") if "Traceback" in log.read_text(errors="replace")]
            assert not crashes, (lab.logs / crashes[0]).read_text()[-3000:]
    finally:
        shutil.rmtree(folder)
