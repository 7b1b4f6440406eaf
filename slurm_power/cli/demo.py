"""`slurm-power demo`, a guided tour. Each figure is read from Slurm or the emulated hardware as it is printed."""

import contextlib
import os
import re
import select
import shlex
import shutil
import signal
import sys
import tempfile
import termios
import textwrap
import time
from functools import partial
from pathlib import Path

import click

from slurm_power.config.load import load_config
from slurm_power.config.meters import RedfishMeter
from slurm_power.errors import SlurmPowerError
from slurm_power.lab.cluster import LabUser, running, wait_for
from slurm_power.lab.layout import Lab, LabSpec, MachineError, check_machine, install_packages, typed_command
from slurm_power.meters.redfish import Redfish
from slurm_power.slurm import hostlist
from slurm_power.units import format_instant

_TRAIN = "srun slurm-power lab train"
_TIMEOUT_S = 60


def _explain(text: str) -> None:
    click.echo(textwrap.indent(text.rstrip(), "   "))


class Demo:
    def __init__(self, lab: Lab) -> None:
        self._user = LabUser(lab)
        self.began_at = time.time()
        self._config = load_config(lab.config_path)
        self._full_w = max(self._user.limits_w())

    def _run(self, *argv: str, must_fail: bool = False) -> str:
        time.sleep(2 if sys.stdout.isatty() else 0)  # so that the user can read along
        click.echo(f"\n   $ {shlex.join(argv)}")
        self._last_command_s = time.monotonic()
        done = self._user.attempt(*argv)
        if text := done.stdout + done.stderr:
            _explain(text)
        if bool(done.returncode) != must_fail:
            raise SlurmPowerError(f"{argv[0]} ended with status {done.returncode}, which the demo did not expect")
        return done.stdout

    def _sbatch(self, *arguments: str) -> int:
        return int(self._run("sbatch", *arguments).split()[-1])

    def _wait_output(self, job_id: int, pattern: str) -> str:
        return wait_for("the job's output", lambda: re.search(pattern, self._user.output(job_id)), _TIMEOUT_S)[0]

    def _show_panels(self) -> None:
        for device in self._config.device:
            assert isinstance(device.meter, RedfishMeter)
            limits = "   ".join(f"{n}: {' '.join(map(str, self._user.limits_w(n)))}" for n in device.nodes)
            _explain(f"{device.name} draws {Redfish(device.meter).read_w():4.0f} W   GPU limits in W   {limits}")

    def show_job_cap(self) -> None:
        click.echo("\n1. A job caps its own GPUs")
        self._run("sbatch", "--gres=gpu:2", "--gpu-power=9000W", "--wrap", "true", must_fail=True)
        job_id = self._sbatch("--gres=gpu:2", "--gpu-power=300W", "--wrap", f"{_TRAIN} --steps 20")
        node = self._user.wait_state(job_id, "RUNNING").nodes[0]
        self._wait_output(job_id, "started")
        _explain(f"While it runs, {node}'s GPU limits are {self._user.limits_w(node)} W.")
        self._user.wait_state(job_id, "COMPLETED")
        _explain(f"After it, they are {self._user.limits_w(node)} W.")
        self._run("slurm-power", "job", str(job_id))

    def show_dimming(self) -> int:
        click.echo("\n2. A panel nears its budget, and dimmerd dims the job evenly")
        job_id = self._sbatch("-N3", "--gres=gpu:4", "--wrap", _TRAIN)
        nodes = self._user.wait_state(job_id, "RUNNING").nodes
        self._wait_output(job_id, "step 80:")
        _explain(f"The job runs on {hostlist.fold(nodes)}, under both panels.")
        self._show_panels()

        self._run("slurm-power", "curtail", "rpp1", "--to", "80%")
        limits_w = partial(self._user.limits_w, *nodes)
        wait_for("an even cap", lambda: min(now_w := limits_w()) == max(now_w) < self._full_w, _TIMEOUT_S)
        _explain("That put rpp1 past 97% of its budget. The job's GPUs under rpp2 get the same cap,")
        _explain("since a synchronous job runs at its slowest GPU's pace:")
        self._show_panels()

        self._run("slurm-power", "curtail", "--clear")
        steps_w: list[int] = []

        def is_restored() -> bool:
            steps_w.append(min(limits_w()))
            return steps_w[-1] == self._full_w

        wait_for("the full limit", is_restored, _TIMEOUT_S)
        _explain(f"The cap comes back in steps: {' -> '.join(map(str, dict.fromkeys(steps_w)))} W.")
        self._show_panels()
        return job_id

    def show_recovery(self, job_id: int) -> str:
        click.echo("\n3. A GPU falls off the bus, and the watchdog moves the job")
        node, slurm = self._user.status(job_id).nodes[1], self._user.slurm
        self._run("slurm-power", "lab", "fault", node, "xid79")
        began_s = self._last_command_s  # before the fault, so that the times err on the long side
        wait_for("the drain", lambda: slurm.nodes([node])[node].is_drained, _TIMEOUT_S)
        _explain(f"After {time.monotonic() - began_s:.1f} s, {node} is drained: {slurm.nodes([node])[node].reason}")
        after = self._user.wait_state(job_id, "RUNNING", attempt=1).nodes
        _explain(f"After {time.monotonic() - began_s:.1f} s, the job runs again, on {hostlist.fold(after)}.")
        resumed = self._wait_output(job_id, "resumed from .*")
        _explain(f"After {time.monotonic() - began_s:.1f} s, its output says: {resumed}")
        wait_for("the restart event", lambda: self._user.events("restart", self.began_at), _TIMEOUT_S)
        self._run("slurm-power", "events", "-S", format_instant(self.began_at))
        return node

    def show_reordering(self, blocker_id: int) -> None:
        click.echo("\n4. A short job overtakes a long one")
        _explain("Every healthy GPU is busy, so both must wait.")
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
            _explain(f"Job {job.id} ({minutes} min) was submitted at {submitted} and started at {started}.")


def _tour(lab: Lab) -> None:
    user = LabUser(lab)
    is_idle = all(node.states == {"IDLE"} for node in user.slurm.nodes().values())
    if (lab.spec.nodes, lab.spec.gpus) != (4, 4) or not is_idle or load_config(lab.config_path).mode != "enforce":
        raise SlurmPowerError("the demo needs an idle lab of 4 nodes with 4 GPUs, in enforce mode; see `sinfo`")
    demo = Demo(lab)
    demo.show_job_cap()
    job_id = demo.show_dimming()
    broken = demo.show_recovery(job_id)
    demo.show_reordering(job_id)
    click.echo(f"\nThe tour took {time.time() - demo.began_at:.0f} s.")
    user.run("slurm-power", "lab", "repair", broken)


def _run_simulation_instead(reason: str) -> None:
    # Here, since the real demo has no use for the solver that it loads.
    from slurm_power.cli.simulate import power

    click.echo(f"The real demo cannot run here: {reason}\n")
    click.echo("Falling back to a simulation: dimmerd's own controller in a twin of an oversubscribed hall.")
    click.echo(f"\n$ {typed_command()} simulate power")
    with power.make_context("power", [], click.get_current_context()) as context:
        context.meta.pop("config", None)
        power.invoke(context)


def _wait_for_enter(prompt: str, timeout_s: float) -> None:
    """Wait only if somebody can press Enter. In the background, reading the terminal would stop this process."""
    if sys.stdout.isatty() and not os.environ.get("CI"):
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(0) == os.getpgrp():
                click.echo(prompt)
                termios.tcflush(0, termios.TCIFLUSH)  # An Enter from during the tour must not close the page.
                if select.select([0], [], [], timeout_s)[0]:
                    os.read(0, 4096)


def _tour_in_new_lab(lab: Lab) -> None:
    click.echo("Starting a private Slurm on loopback: real daemons, 4 nodes with 4 emulated GPUs each.")
    began_s = time.monotonic()
    with running(lab, LabSpec(has_web=True)):
        click.echo(f"{LabUser(lab).run('sinfo', '-V').strip()} is up after {time.monotonic() - began_s:.1f} s.")
        click.echo(f"Watch it in a browser at {lab.web_url}")
        _wait_for_enter("The tour begins on Enter, or in 15 s.", 15)
        _tour(lab)
        _wait_for_enter(f"{lab.web_url} has the tour's history. It stays up until Enter, or for 10 minutes.", 600)
    click.echo("The lab is gone. For one of your own, with such a page:")
    click.echo(f'   {typed_command()} lab up && eval "$({typed_command()} lab env)"')


@click.command()
@click.option("--install", is_flag=True, help="First install the Debian packages that the demo needs.")
@click.option("--here", is_flag=True, help="Use the lab that is already up, instead of starting a new one.")
def demo(install: bool, here: bool) -> None:
    """Watch slurm-power at work on a private Slurm cluster.

    The demo starts real Slurm daemons with emulated GPUs. It shows a per-job cap, a panel being kept under its
    budget, the recovery from a GPU fault, and the reordering of the queue. If this machine has no Slurm, the demo
    runs `slurm-power simulate power` instead.
    """
    if here:
        lab = Lab().require_up()
        if lab.spec.has_web:
            click.echo(f"Watch it in a browser at {lab.web_url}")
        _tour(lab)
        return
    try:
        if install:
            install_packages()
        check_machine()
    except MachineError as error:
        _run_simulation_instead(str(error))
        return
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # A folder of its own, so that a lab that is up is left alone.
    lab = Lab(Path(tempfile.mkdtemp(prefix="slurm-power-demo-")))
    try:
        _tour_in_new_lab(lab)
    except SlurmPowerError as error:
        raise SlurmPowerError(f"{error}\nthe demo's logs are kept in {lab.logs}") from None
    except (KeyboardInterrupt, BrokenPipeError):
        shutil.rmtree(lab.folder)
        raise
    shutil.rmtree(lab.folder)
