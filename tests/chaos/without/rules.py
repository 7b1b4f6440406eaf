"""Safety rules that can be taken out of the running daemons. trials.py has the promise that must then break."""

import time
from unittest import mock


def _replace(name, stand_in):
    """It fails if the product no longer has that name."""
    mock.patch(f"slurm_power.{name}", stand_in).start()


def _nothing(*_, **__):
    return None


def _safe_cap():
    """Without a lease, a GPU goes to its maximum."""
    from slurm_power.agent.caps.limits import allowance

    def unsafe(uuid, leases, _, now_s):
        return allowance(uuid, [lease for lease in leases if now_s < lease.expires_s], 700, now_s)

    _replace("agent.caps.limits.allowance", unsafe)


def _meter():
    """dimmerd believes every meter."""
    from slurm_power.dimmer.estimate.meter_state import MeterState

    def believe(meters, *_):
        meters.state[:], meters.least_overhead_w = MeterState.OK, 0 * meters.least_overhead_w

    _replace("dimmer.estimate.meter_state.MeterStates.judge", believe)


def _same_cap():
    """dimmerd takes each node's share of a job for a job of its own."""
    from msgspec.structs import replace

    from slurm_power.dimmer.estimate.fleet import Fleet

    take = Fleet.take

    def take_apart(fleet, report, *arguments, **options):
        gpus = [replace(gpu, job_ids=tuple(10 * i + int(report.node[1:]) for i in gpu.job_ids)) for gpu in report.gpus]
        return take(fleet, replace(report, gpus=tuple(gpus)), *arguments, **options)

    Fleet.take = take_apart


def _epilog():
    """A job's claim outlives it."""
    _replace("agent.caps.node.NodeCaps._end", _nothing)


def _rescue():
    """A job that has crashed from a fault is left so."""
    _replace("watchdog.jobs.affected.has_crashed_since", _nothing)


def _ended():
    """Any job that has failed on the node is taken for a victim, however long ago that was."""
    _replace("watchdog.jobs.affected.has_crashed_from", lambda job, *_: job.state == "FAILED")


def _has_gpu():
    """A GPU's fault affects every job on the node."""
    from slurm_power.watchdog.jobs.affected import may_be_affected

    _replace("watchdog.jobs.affected.is_affected", lambda job, _, finding: may_be_affected(job, finding))


def _probe():
    """A silent agent alone counts as a dead node."""
    from slurm_power.watchdog.nodes.liveness import Liveness

    note = Liveness.note_probe
    Liveness.note_probe = lambda liveness, node, _, began_s: note(liveness, node, "silent", began_s)
    _replace("watchdog.nodes.probes._has_woken", _nothing)


def _fence():
    """A dead node counts as off, though nobody has switched it off."""
    _replace("watchdog.nodes.probes.power_off", _nothing)


def _suspend():
    """A node that is cut off lets its jobs run on."""
    _replace("agent.health.isolation.Suspension.suspend", _nothing)


def _drain():
    """A rate limit keeps in service a node that has lost a GPU."""
    _replace("watchdog.rate_limits.DrainLimit.admit", _nothing)
    _replace("watchdog.nodes.incident.is_certainly_broken", _nothing)


def _return():
    """The watchdog never lifts its drain."""
    _replace("watchdog.nodes.return_to_service.advance", _nothing)


def _tidy():
    """A restarted job keeps its boost and its reservation."""
    _replace("watchdog.jobs.placement._undo", _nothing)


def _in_time():
    """A job that crashes is requeued only after its epilog has stopped waiting."""
    from slurm_power.slurm.client import Slurm
    from slurm_power.watchdog.apply import Applier

    run = Applier.run

    def run_late(applier, command):
        if command.action is Slurm.requeue:
            time.sleep(10)
        run(applier, command)

    Applier.run = run_late


def _prolog():
    """slurmd keeps its record of a run that ended while its node was DOWN."""
    _replace("agent.health.missed_jobs.MissedJobs.clear_at_boot", _nothing)
    _replace("agent.health.missed_jobs.MissedJobs.clear", lambda _, missed: tuple(missed))


RULES = {
    "safe-cap": _safe_cap,
    "meter": _meter,
    "same-cap": _same_cap,
    "epilog": _epilog,
    "rescue": _rescue,
    "ended": _ended,
    "has-gpu": _has_gpu,
    "probe": _probe,
    "fence": _fence,
    "suspend": _suspend,
    "drain": _drain,
    "return": _return,
    "tidy": _tidy,
    "in-time": _in_time,
    "prolog": _prolog,
}
