"""Checks that reach beyond this host: agents, daemons and the power tree."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from slurm_power import __version__
from slurm_power.config.review import Review, takeover_problems
from slurm_power.config.types import PartName
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.client import ask_events, ask_roll
from slurm_power.service.hosts import first_label
from slurm_power.service.pause_client import ask_pause
from slurm_power.setup.doctor.findings import CheckContext, Finding, fault, skipped, warning
from slurm_power.setup.doctor.slurm import scripts_that_set_limits
from slurm_power.slurm import hostlist
from slurm_power.slurm.commands import POWER_HOLD
from slurm_power.wire.messages import MAX_EVENTS, EventsQuery, PauseRequest
from slurm_power.wire.rpc import NoAnswerError

_MISSED_HELLOS = 3
_MOST_PROBLEMS = 10
_PARTS: dict[str, PartName] = {"dimmerd": "dimmer", "watchdog": "watchdog", "prioritizer": "prioritizer"}
_AWAY = {"DOWN", "FUTURE", "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP"}


def check_backend(patient: CheckContext) -> Iterator[Finding]:
    if "controller" not in patient.roles:
        yield skipped("the daemons run on the controller")
        return
    # What the watchdog and the prioritizer call; a failure is reported like any other check's.
    slurm = patient.config.slurm.client()
    slurm.settings()
    slurm.jobs()
    slurm.statuses()


def _alive(patient: CheckContext) -> tuple[list[dict[str, Any]], bool]:
    """Those heard lately, and whether the recorder has listened long enough for silence to mean something."""
    roll, interval_s = ask_roll(patient.config), patient.config.agent.usage_interval_s
    heard = [entry for entry in roll["heard"] if entry["age_s"] <= _MISSED_HELLOS * interval_s]
    return heard, roll["listening_s"] > 2 * interval_s


def _silent(message: str, fix: str, is_certain: bool) -> Finding:
    return fault(message, fix) if is_certain else warning(f"{message} yet", "the recorder has just started; try again")


def check_daemons(patient: CheckContext) -> Iterator[Finding]:
    config = patient.config
    heard, is_certain = _alive(patient)
    for name, part in _PARTS.items():
        hosts = [entry["host"] for entry in heard if entry["part"] == name]
        if not hosts and config.ever_acts(part) and (part != "dimmer" or config.device):
            yield _silent(f"{name} has not been heard from", f"systemctl status slurm-power-{name}", is_certain)
        elif len(hosts) > len(config.controller.hosts) and part != "dimmer":
            yield fault(f"{name} runs on {hostlist.fold(hosts)}", "stop it on those not in `[controller] hosts`")


def check_pause(patient: CheckContext) -> Iterator[Finding]:
    try:
        pauses = ask_pause(patient.config, PauseRequest())["pauses"]
    except NoAnswerError:
        yield skipped("neither the recorder nor a watchdog answers")
        return
    for pause in pauses:
        if pause["is_presumed"]:
            yield fault(*pause["summary"].rsplit("; ", 1))
        else:
            yield warning(pause["summary"], f"slurm-power unpause {pause['part']}")


def check_takeover(patient: CheckContext) -> Iterator[Finding]:
    config, listed = patient.config, len(patient.config.controller.hosts)
    if listed == 1 and len(patient.site.controllers) > 1:
        fix = (
            "add it to `[controller] hosts`, set `[paths] shared`, and run `slurm-power install` on each controller, "
            "on a backup after `slurm-power config fetch`"
        )
        yield warning("Slurm has a backup controller, but no daemon of ours can take over there", fix)
    elif listed == 1:
        yield skipped("there is one controller")
    elif problems := takeover_problems(config):
        yield from (warning(problem.message, problem.fix) for problem in problems)
    else:
        yield from _missing_standbys(patient)


def _missing_standbys(patient: CheckContext) -> Iterator[Finding]:
    config, listed = patient.config, len(patient.config.controller.hosts)
    controllers, active = config.slurm.commands().controllers()
    heard, is_certain = _alive(patient)
    for name in ("watchdog", "prioritizer"):
        hosts = {entry["host"].lower() for entry in heard if entry["part"] == name}
        if not (hosts and is_certain and config.ever_acts(_PARTS[name])):
            continue  # The check of the daemons speaks of those.
        is_beside = [any(first_label(host) in hosts for host in names.split(",")) for names in controllers]
        status = f"systemctl status slurm-power-{name}"
        if any(is_beside) and not is_beside[active]:
            yield fault(f"no {name} acts, since none runs beside the active slurmctld on {controllers[active]}", status)
        elif len(hosts) < listed:
            yield warning(f"{name} runs on {len(hosts)} of the {listed} [controller] hosts", f"{status} on each")


def check_agents(patient: CheckContext) -> Iterator[Finding]:
    heard, is_certain = _alive(patient)
    agents = {entry["host"] for entry in heard if entry["part"] == "agent"}
    nodes = patient.config.slurm.commands().nodes()
    if silent := [n for n, node in nodes.items() if node.gpus and n not in agents and not node.states & _AWAY]:
        fix = "there, see `systemctl status slurm-power-agent`, and check the key and the firewall"
        yield _silent(f"the agent of {hostlist.fold(silent)} has not been heard from", fix, is_certain)
    if strangers := agents - nodes.keys():
        yield fault(f"Slurm has no node {hostlist.fold(strangers)}, as an agent calls itself", "give that agent --node")


def check_same_everywhere(patient: CheckContext) -> Iterator[Finding]:
    heard, _ = _alive(patient)
    reference = next((entry["config"] for entry in heard if entry["part"] == "recorder"), patient.config_digest)
    if patient.config_digest != reference:
        yield fault(f"{patient.places.config} differs from the controller's config", "run `slurm-power config fetch`")
    if others := {entry["host"] for entry in heard if entry["config"] != reference}:
        fix = "run `slurm-power config fetch` there, and see their logs for an edit that they refused"
        yield fault(f"the config on {hostlist.fold(others)} differs from the controller's", fix)
    by_version = defaultdict(set)
    for entry in heard:
        by_version[entry["version"]].add(entry["host"])
    for version in sorted(by_version.keys() - {__version__}):
        yield warning(
            f"{hostlist.fold(by_version[version])} has {version}, and this host {__version__}", "upgrade both"
        )


def check_tree(patient: CheckContext) -> Iterator[Finding]:
    tree, nodes = patient.config.tree, patient.site.nodes
    if not tree.devices:
        yield skipped("the config has no power tree")
        return
    # The review names those that have a [[hardware]].
    if missing := [name for name, node in nodes.items() if node.gpus and name not in tree.hardware]:
        fix = "add it to its panel, and to a [[hardware]]"
        yield fault(f"{hostlist.fold(missing)} is in no [[device]], so dimmerd cannot dim it", fix)
    if unknown := tree.feeds.keys() - nodes.keys():
        yield warning(f"Slurm has no {hostlist.fold(unknown)}, yet watts are kept for it", "correct the power tree")
    problems = Review(patient.config).problems()
    for problem in problems[:_MOST_PROBLEMS]:
        yield Finding(problem.level, problem.message, problem.fix)
    if rest := problems[_MOST_PROBLEMS:]:
        yield Finding(rest[0].level, f"{len(rest)} more devices are as tight", "see `slurm-power config check`")


def check_power(patient: CheckContext) -> Iterator[Finding]:
    config = patient.config
    if not config.device or not config.ever_acts("dimmer"):
        yield skipped("dimmerd has no work")
        return
    if held := config.slurm.commands().reserved_nodes(POWER_HOLD):
        fix = "see `over_budget` in `slurm-power events`, and `slurm-power curtail`"
        yield warning(f"dimmerd keeps new jobs off {hostlist.fold(held)} for lack of power", fix)
    heard, is_certain = _alive(patient)
    running, listed = sum(entry["part"] == "dimmerd" for entry in heard), len(config.controller.hosts)
    if is_certain and 0 < running < listed:
        message = f"dimmerd runs on {running} of the {listed} [controller] hosts, so it has no standby"
        yield warning(message, "systemctl status slurm-power-dimmerd on each")


def check_other_tools(patient: CheckContext) -> Iterator[Finding]:
    yield from scripts_that_set_limits(patient)
    try:
        events = ask_events(patient.config, EventsQuery(since=time.time() - 86_400, limit=MAX_EVENTS))["events"]
    except SlurmPowerError:
        return  # The check of the daemons says why.
    if nodes := {event["node"] for event in events if event["kind"] == "limit_reset"}:
        yield warning(
            f"in the last day, a driver reload or another tool changed our limits on {hostlist.fold(nodes)}",
            "see `slurm-power events`, and look for cron jobs and DCGM policies",
        )
