"""Each thing that chaos does. An upset is a generator: it does its harm, yields while that lasts, and mends it."""

import math
import os
import random
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager, suppress

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import cluster, faults
from slurm_power.lab.layout import DAEMONS
from slurm_power.lab.services import send_signal
from tests.chaos import eyes, job
from tests.chaos.deeds import Fault

_ORDER_S = 180  # for a daemon to take an order, whatever else is being done to it
_REACHES_S = 3  # for a new budget to reach the agents
_END_IS_TOLD_S = 18  # If slurmctld was away, slurmstepd tries again every 15 s.
_TIMED_OUT = 124  # the exit status of `timeout`
BAD_CONFIGS = {
    "empty": lambda text: "",
    "cut-short": lambda text: text[: text.index('nodes = "n[3-4]"') + 11],
    "misspelt": lambda text: text.replace("budget =", "budgte ="),
    "out-of-range": lambda text: text.replace("interval_s = 1", "interval_s = -1"),
    "binary": lambda text: "\0" * 4096,
}


def _kill(world, service):
    world.killed.add(service)
    cluster.ask_service_manager(world.lab, "kill", service)
    if service.startswith("agent:"):  # its unit's ExecStopPost
        argv = "slurm-power", "agent", "--node", service.partition(":")[2], "--safe-cap"
        done = world.site.attempt("env", "PYTHONFAULTHANDLER=1", "timeout", "-s", "ABRT", "55", *argv)
        if done.returncode == _TIMED_OUT:
            world.judge.breaches.add(world.now_s, "crash", service, f"hung as it stopped: {done.stderr}")


def kill(world, service):
    with world.holding_down(service):
        _kill(world, service)
        yield


def stop(world, service):
    """An agent's unit would kill it after 10 s, so it is never stopped for longer."""
    found = [process for name, process in cluster.processes(world.lab).items() if name == service]
    with world.disturbing(service):
        send_signal(found, signal.SIGSTOP)
        yield
        send_signal(found, signal.SIGCONT)


def cut_off(world, service):
    with world.disturbing(service), world.lever([service], "is_cut", True):
        yield


def _insist(world, *argv):
    is_done = world.wait_until(lambda: not world.site.attempt(*argv).returncode, _ORDER_S, every_s=2)
    assert is_done or world.is_over.is_set(), f"{' '.join(argv)} is refused: {world.site.attempt(*argv).stderr}"


@contextmanager
def _no_launches(world):
    """An srun gives up on a slurmctld that is away for MessageTimeout, and its job fails, with or without us."""

    def have_launched():
        attempts = [list(each.values()) for each in list(world.judge.of_jobs.attempts.values())]
        return not any(run.is_launching and world.now_s - run.began_s < 30 for each in attempts for run in each)

    with world.submitting, world.gate(job.NO_LAUNCH):
        _insist(world, "scontrol", "update", "PartitionName=gpu", "State=DOWN")
        world.is_over.wait(1.5)  # for the checker to read the journal
        world.wait_until(have_launched, 10)
        yield
        _insist(world, "scontrol", "update", "PartitionName=gpu", "State=UP")


def stop_slurmctld(world):
    with _no_launches(world):
        yield from stop(world, "slurmctld")


@contextmanager
def _slurmctld_killed(world, just_before=lambda: None):
    """Slurm itself would forget the jobs that began or ended since it last saved, so none does before the crash."""
    saved = world.lab.folder / "state/slurmctld/job_state"
    with _no_launches(world):
        with ExitStack() as stack:
            with world.gate(job.NO_END):
                world.is_over.wait(1.5)  # for the checker to read the journal
                world.wait_until(lambda: not world.judge.of_jobs.has_untold_end(), _END_IS_TOLD_S)
                helper = world.site.submit("--hold", f"--job-name={eyes.NOT_JUDGED}", "--wrap", "true")
                before_ns = saved.stat().st_mtime_ns
                world.site.run("scontrol", "update", f"JobId={helper}", "Comment=saved")
                world.wait_until(lambda: saved.stat().st_mtime_ns != before_ns, 20, every_s=0.05)
                just_before()
                stack.enter_context(world.holding_down("slurmctld"))
                _kill(world, "slurmctld")
            yield
        _insist(world, "scancel", str(helper))


def kill_slurmctld(world):
    with _slurmctld_killed(world):
        yield


def forget_drain(world, node):
    """slurmctld saves at most every 5 s, so it is killed between a drain and its next save."""
    with _broken(world, node, "xid79") as fault:

        def drain():
            fault.from_s = world.now_s
            faults.inject(world.lab, node, "xid79")
            world.wait_until(lambda: fault.was_drained, 3)

        with _slurmctld_killed(world, just_before=drain):
            pass
        yield


@contextmanager
def _broken(world, node, kind):
    world.deeds.faults.append(fault := Fault(node, kind, math.inf))
    yield fault
    fault.was_off = not eyes.has_power(world.board(node))
    if fault.was_off:
        world.killed -= {f"agent:{node}", f"slurmd:{node}"}
    try:
        faults.repair(world.lab, node)
    except SlurmPowerError:
        if eyes.has_power(world.board(node)):  # Otherwise a fence has come in its boot, and it is switched on again.
            raise
    fault.until_s = world.now_s


def break_node(world, node, kind):
    hung = [f"driver:{node}"] if kind == "nvml-hang" else []  # No limit can be set meanwhile.
    with world.disturbing(*hung), _broken(world, node, kind) as fault:
        fault.from_s = world.now_s
        index = faults.inject(world.lab, node, kind)
        fault.gpu = index if kind == "xid48" else None
        yield


def lose_node(world, node, kind):
    """It may be fenced meanwhile, and then stays off until its repair."""
    with world.holding_down(f"agent:{node}", f"slurmd:{node}"), _broken(world, node, kind) as fault:
        fault.from_s = world.now_s
        if kind == "daemons-killed":
            _kill(world, f"slurmd:{node}")
            _kill(world, f"agent:{node}")
        else:
            faults.inject(world.lab, node, kind)
        yield


def lose_node_and_bmc(world, node, kind):
    if world.lab.spec.has_fence:
        faults.inject(world.lab, node, "bmc-down")
    yield from lose_node(world, node, kind)


def tease_node(world, node, kind):
    """Something that is no reason to drain."""
    faults.inject(world.lab, node, kind)
    yield


def _services_on(host):
    """dimmerd and the recorder may have a host of their own."""
    return {"controller": DAEMONS, "dimmerd": ["dimmerd", "recorder"]}.get(host, [f"agent:{host}"])


def fill_disk(world, host):
    with world.disturbing(f"disk:{host}"), world.lever(_services_on(host), "is_full", True):
        yield


def jump_clock(world, host, by_s):
    with world.lever(_services_on(host), "ahead_s", by_s):
        yield


def upset_meter(world, panel, how):
    world.meters.troubles[panel] = how, world.meters.draw_w(panel)
    yield
    del world.meters.troubles[panel]


def curtail(world, panel, percent):
    """The new budget counts once it has been able to reach the panel's nodes. Afterwards all may fail."""
    way = ["dimmerd", *(f"agent:{node}" for node in world.lab.spec.panels[panel])]
    _insist(world, "slurm-power", "curtail", panel, "--to", f"{percent}%")
    ordered_s = world.now_s
    if world.wait_until(lambda: min(world.now_s - ordered_s, world.deeds.calm_s(way, world.now_s)) > _REACHES_S, 15):
        world.deeds.budgets_w[panel] = world.budget_w * percent / 100
    yield
    world.deeds.budgets_w[panel] = world.budget_w
    _insist(world, "slurm-power", "curtail", panel, "--clear")


def pause(world):
    with world.disturbing("pause"):
        _insist(world, "slurm-power", "pause")
        yield
        _insist(world, "slurm-power", "unpause")


def spoil_config(world, how):
    with world.disturbing("config"):
        world.lab.config_path.write_text(BAD_CONFIGS[how](world.config))
        yield
        world.lab.config_path.write_text(world.config)


def _history(world):
    return world.lab.folder / "state/slurm-power/recorder/history.sqlite"


def lock_history(world):
    with world.disturbing("history"), closing(sqlite3.connect(_history(world), timeout=30)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


def damage_history(world):
    """It is mended as the recorder's message says."""
    path = _history(world)
    with world.disturbing("history"):
        with closing(sqlite3.connect(path, timeout=30)) as database, suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with path.open("r+b") as file:
            file.write(random.Random(0).randbytes(os.path.getsize(path)))
        yield
        with world.holding_down("recorder"):
            _kill(world, "recorder")
            for file in path.parent.glob(f"{path.name}*"):
                file.unlink()


def cancel(world, how):
    """A user's `scancel`, plain or by `signal`. It goes for a job that a fault has met, if there is one."""
    orders, attempts = world.deeds.orders, world.judge.of_jobs.attempts
    broken = {fault.node for fault in world.deeds.faults if fault.until_s == math.inf}

    def suits(seen):
        order = orders[seen.name]
        is_awaited = any(other.parent == seen.name and other.dependency == "afterok" for other in orders.values())
        if is_awaited or min(order.cancelled_s, order.signalled_s) < math.inf:
            return False
        if how == "signal":
            return seen.state == "RUNNING" and attempts[seen.name][seen.restarts].began_s is not None
        return seen.state in ("RUNNING", "PENDING")

    with world.submitting:
        if found := list(filter(suits, world.judge.jobs.copy().values())):
            seen = max(found, key=lambda seen: (bool(broken & set(seen.gpus)), seen.restarts, bool(seen.gpus)))
            world.note(f"    {seen.name} is cancelled ({how})")
            (world.signal if how == "signal" else world.cancel)(orders[seen.name])
    yield
