"""A guided tour of the four parts. Each figure is read from Slurm or the emulated hardware as it is printed."""

import re
import shlex
import time
from collections.abc import Callable, Sequence

from slurm_power.config.load import load_config
from slurm_power.config.meters import RedfishMeter
from slurm_power.errors import SlurmPowerError
from slurm_power.lab.cluster import running, wait_for
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.lab.machine import typed_command
from slurm_power.lab.user import LabUser
from slurm_power.meters.redfish import Redfish
from slurm_power.slurm import hostlist
from slurm_power.units import format_instant

_TRAIN = "srun slurm-power lab train"
_TIMEOUT_S = 60
_WAIT_BEFORE_TOUR_S = 15
_WAIT_AFTER_TOUR_S = 600


class Demo:
    def __init__(self, lab: Lab, echo: Callable[[str], None], pause_s: float) -> None:
        self._pause_s = pause_s
        self._user = LabUser(lab)
        self._echo = echo
        self._began_at = time.time()
        self._config = load_config(lab.config_path)
        self._full_w = max(self._user.limits_w())

    def _explain(self, text: str) -> None:
        self._echo("\n".join(f"   {line}".rstrip() for line in text.rstrip().splitlines()))

    def _run(self, *argv: str, must_fail: bool = False) -> str:
        time.sleep(self._pause_s)
        self._echo(f"\n   $ {shlex.join(argv)}")
        self._last_command_s = time.monotonic()
        done = self._user.attempt(*argv)
        if text := done.stdout + done.stderr:
            self._explain(text)
        if bool(done.returncode) != must_fail:
            raise SlurmPowerError(f"{argv[0]} ended with status {done.returncode}, which the demo did not expect")
        return done.stdout

    def _sbatch(self, *arguments: str) -> int:
        return int(self._run("sbatch", *arguments).split()[-1])

    def _wait_limits(self, what: str, nodes: Sequence[str], condition: Callable[[list[int]], bool]) -> None:
        wait_for(what, lambda: condition(self._user.limits_w(*nodes)), _TIMEOUT_S)

    def _wait_output(self, job_id: int, pattern: str) -> str:
        match = wait_for("the job's output", lambda: re.search(pattern, self._user.output(job_id)), _TIMEOUT_S)
        return match[0]

    def _show_panels(self) -> None:
        for device in self._config.device:
            assert isinstance(device.meter, RedfishMeter)
            limits = "   ".join(f"{n}: {' '.join(map(str, self._user.limits_w(n)))}" for n in device.nodes)
            self._explain(f"{device.name} draws {Redfish(device.meter).read_w():4.0f} W   GPU limits in W   {limits}")

    def show_job_cap(self) -> None:
        self._echo("\n1. A job caps its own GPUs")
        self._run("sbatch", "--gres=gpu:2", "--gpu-power=9000W", "--wrap", "true", must_fail=True)
        job_id = self._sbatch("--gres=gpu:2", "--gpu-power=300W", "--wrap", f"{_TRAIN} --steps 20")
        node = self._user.wait_state(job_id, "RUNNING").nodes[0]
        self._wait_output(job_id, "started")
        self._explain(f"While it runs, {node}'s GPU limits are {self._user.limits_w(node)} W.")
        self._user.wait_state(job_id, "COMPLETED")
        self._explain(f"After it, they are {self._user.limits_w(node)} W.")
        self._run("slurm-power", "job", str(job_id))

    def show_dimming(self) -> int:
        self._echo("\n2. A panel nears its budget, and dimmerd dims the job evenly")
        job_id = self._sbatch("-N3", "--gres=gpu:4", "--wrap", _TRAIN)
        nodes = self._user.wait_state(job_id, "RUNNING").nodes
        self._wait_output(job_id, "step 80:")
        self._explain(f"The job runs on {hostlist.fold(nodes)}, under both panels.")
        self._show_panels()

        self._run("slurm-power", "curtail", "rpp1", "--to", "80%")
        self._wait_limits("an even cap", nodes, lambda limits: min(limits) == max(limits) < self._full_w)
        self._explain("That put rpp1 past 97% of its budget. The job's GPUs under rpp2 get the same cap,")
        self._explain("since a synchronous job runs at its slowest GPU's pace:")
        self._show_panels()

        self._run("slurm-power", "curtail", "--clear")
        steps_w: list[int] = []

        def is_restored(limits_w: list[int]) -> bool:
            steps_w.append(min(limits_w))
            return min(limits_w) == self._full_w

        self._wait_limits("the full limit", nodes, is_restored)
        self._explain(f"The cap comes back in steps: {' -> '.join(map(str, dict.fromkeys(steps_w)))} W.")
        self._show_panels()
        return job_id

    def show_recovery(self, job_id: int) -> str:
        self._echo("\n3. A GPU falls off the bus, and the watchdog moves the job")
        before = self._user.status(job_id).nodes
        node, slurm = before[1], self._user.slurm
        self._run("slurm-power", "lab", "fault", node, "xid79")
        began_s = self._last_command_s  # before the fault, so that the times err on the long side
        wait_for("the drain", lambda: slurm.nodes([node])[node].is_drained, _TIMEOUT_S)
        self._explain(
            f"After {time.monotonic() - began_s:.1f} s, {node} is drained: {slurm.nodes([node])[node].reason}"
        )
        after = self._user.wait_state(job_id, "RUNNING", attempt=1).nodes
        self._explain(f"After {time.monotonic() - began_s:.1f} s, the job runs again, on {hostlist.fold(after)}.")
        resumed = self._wait_output(job_id, "resumed from .*")
        self._explain(f"After {time.monotonic() - began_s:.1f} s, its output says: {resumed}")
        wait_for("the restart event", lambda: self._user.events("restart", self._began_at), _TIMEOUT_S)
        self._run("slurm-power", "events", "-S", format_instant(self._began_at))
        return node

    def show_reordering(self, blocker_id: int) -> None:
        self._echo("\n4. A short job overtakes a long one")
        self._explain("Every healthy GPU is busy, so both must wait.")
        shape = ("-N3", "--gres=gpu:4", "--wrap", "sleep 2")
        long_id = self._sbatch("--time=8:00:00", *shape)
        short_id = self._sbatch("--time=5", *shape)
        slurm = self._user.slurm
        wait_for("site factors", lambda: all(slurm.site_factors().get(j) for j in (long_id, short_id)), _TIMEOUT_S)
        self._run("sprio", "--format=%.6i %.9Y %.6S")
        self._run("scancel", str(blocker_id))
        for job_id in (short_id, long_id):
            self._user.wait_state(job_id, "COMPLETED")
        jobs = [job for job in slurm.job_requests() if job.id.raw in (long_id, short_id)]
        for job in sorted(jobs, key=lambda job: job.started_at or 0):
            submitted, started = (format_instant(at or 0)[-8:] for at in (job.submitted_at, job.started_at))
            minutes = (job.time_limit_s or 0) // 60
            self._explain(f"Job {job.id} ({minutes} min) was submitted at {submitted} and started at {started}.")


def tour(lab: Lab, echo: Callable[[str], None], pause_s: float) -> None:
    """Run the tour in an idle lab. It pauses for `pause_s` before each command, so that the user can read along."""
    user = LabUser(lab)
    is_idle = all(node.states == {"IDLE"} for node in user.slurm.nodes().values())
    if (lab.spec.nodes, lab.spec.gpus) != (4, 4) or not is_idle or load_config(lab.config_path).mode != "enforce":
        raise SlurmPowerError("the demo needs an idle lab of 4 nodes with 4 GPUs, in enforce mode; see `sinfo`")
    demo = Demo(lab, echo, pause_s)
    demo.show_job_cap()
    job_id = demo.show_dimming()
    broken = demo.show_recovery(job_id)
    demo.show_reordering(job_id)
    user.run("slurm-power", "lab", "repair", broken)


def run_demo(
    lab: Lab, echo: Callable[[str], None], pause_s: float = 0, wait_for_enter: Callable[[float], None] | None = None
) -> None:
    """Start a lab, run the tour and stop the lab. `wait_for_enter` waits for the user, with a timeout."""
    spec, began_s = LabSpec(has_web=True), time.monotonic()
    echo(f"Starting a private Slurm on loopback: real daemons, {spec.nodes} nodes with {spec.gpus} emulated GPUs each.")
    with running(lab, spec):
        echo(f"{LabUser(lab).run('sinfo', '-V').strip()} is up after {time.monotonic() - began_s:.1f} s.")
        echo(f"Watch it in a browser at {lab.web_url}")
        if wait_for_enter:
            echo(f"The tour begins on Enter, or in {_WAIT_BEFORE_TOUR_S} s.")
            wait_for_enter(_WAIT_BEFORE_TOUR_S)
        began_s = time.monotonic()
        tour(lab, echo, pause_s)
        echo(f"\nThe tour took {time.monotonic() - began_s:.0f} s.")
        if wait_for_enter:
            echo(f"The page has its history and its incident: {lab.web_url}")
            echo(f"It stays up until you press Enter, or for {_WAIT_AFTER_TOUR_S // 60} minutes.")
            wait_for_enter(_WAIT_AFTER_TOUR_S)
    echo("The lab is gone. For one of your own, with such a page:")
    echo(f'   {typed_command()} lab up && eval "$({typed_command()} lab env)"')
