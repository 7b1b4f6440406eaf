"""Checks that reach beyond this host: the agents, the daemons and the power tree."""

import re
import time
from collections.abc import Iterator
from typing import Any

from slurm_power import __version__
from slurm_power.config.review import TreeReview, takeover_problems
from slurm_power.config.types import PartName
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.client import ask_events, ask_liveness
from slurm_power.service.hosts import first_label
from slurm_power.service.pause import ask_pause
from slurm_power.setup import slurm_files
from slurm_power.setup.doctor.results import CheckContext, CheckResult, SkippedError, fault, require, warning
from slurm_power.slurm import hostlist, reservations
from slurm_power.slurm.reservations import POWER_HOLD
from slurm_power.wire.messages import MAX_EVENTS, EventsQuery, PauseRequest
from slurm_power.wire.rpc import NoResponseError

_MAX_MISSED_HEARTBEATS = 3
_MAX_PROBLEMS_SHOWN = 10
_PARTS: dict[str, PartName] = {"dimmerd": "dimmer", "watchdog": "watchdog", "prioritizer": "prioritizer"}
_SETS_LIMITS = r"nvidia-smi\b.*\s(-pl|--power-limit)\b|dcgmi\s+config\b.*\s(-P|--powerlimit)\b|SetPowerManagementLimit"
_OFFLINE_STATES = {"DOWN", "FUTURE", "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP"}


def check_backend(context: CheckContext) -> list[CheckResult]:
    """Make the calls that the watchdog and the prioritizer make. run_checks reports a failure as a fault."""
    require("controller" in context.roles, "the daemons run on the controller")
    slurm = context.config.slurm.client(may_use_pyslurm=True)
    slurm.settings()
    slurm.job_requests()
    slurm.jobs()
    return []


def _running_processes(context: CheckContext) -> tuple[list[dict[str, Any]], bool]:
    """The agents and daemons that reported lately, and whether the recorder has run long enough to know them all."""
    roll, interval_s = ask_liveness(context.config), context.config.agent.usage_interval_s
    running = [entry for entry in roll["heard"] if entry["age_s"] <= _MAX_MISSED_HEARTBEATS * interval_s]
    return running, roll["listening_s"] > 2 * interval_s


def _not_reporting(message: str, fix: str, is_certain: bool) -> CheckResult:
    if is_certain:
        return fault(message, fix)
    return warning(f"{message} yet", "the recorder has just started; try again")


def check_daemons(context: CheckContext) -> Iterator[CheckResult]:
    config = context.config
    running, is_certain = _running_processes(context)
    for name, part in _PARTS.items():
        hosts = [entry["host"] for entry in running if entry["part"] == name]
        if not hosts and config.ever_acts(part) and (part != "dimmer" or config.device):
            yield _not_reporting(f"{name} has not been heard from", f"systemctl status slurm-power-{name}", is_certain)
        elif len(hosts) > len(config.controller.hosts) and part != "dimmer":
            yield fault(f"{name} runs on {hostlist.fold(hosts)}", "stop it on those not in `[controller] hosts`")


def check_pause(context: CheckContext) -> Iterator[CheckResult]:
    try:
        pauses = ask_pause(context.config, PauseRequest())["pauses"]
    except NoResponseError:
        raise SkippedError("neither the recorder nor a watchdog answers") from None
    for pause in pauses:
        if pause["is_presumed"]:
            yield fault(pause["summary"])
        else:
            yield warning(pause["summary"], f"slurm-power unpause {pause['part']}")


def check_takeover(context: CheckContext) -> Iterator[CheckResult]:
    config, host_count = context.config, len(context.config.controller.hosts)
    if host_count == 1:
        require(len(context.site.controllers) > 1, "there is one controller")
        fix = "add it to `[controller] hosts`, set `[paths] shared`, `config fetch` there, and `install` on both"
        yield warning("Slurm has a backup controller, but no daemon of ours can take over there", fix)
        return
    if problems := takeover_problems(config):
        yield from (warning(problem.message, problem.fix) for problem in problems)
        return
    controllers, active = config.slurm.client().controllers()
    running, is_certain = _running_processes(context)
    for name in ("watchdog", "prioritizer"):
        hosts = {entry["host"].lower() for entry in running if entry["part"] == name}
        if not (hosts and is_certain and config.ever_acts(_PARTS[name])):
            continue  # check_daemons reports those.
        runs_on_controller = [any(first_label(host) in hosts for host in names.split(",")) for names in controllers]
        status = f"systemctl status slurm-power-{name}"
        if any(runs_on_controller) and not runs_on_controller[active]:
            yield fault(f"no {name} acts, since none runs beside the active slurmctld on {controllers[active]}", status)
        elif len(hosts) < host_count:
            yield warning(f"{name} runs on {len(hosts)} of the {host_count} [controller] hosts", f"{status} on each")


def check_agents(context: CheckContext) -> Iterator[CheckResult]:
    running, is_certain = _running_processes(context)
    agents = {entry["host"] for entry in running if entry["part"] == "agent"}
    nodes = context.config.slurm.client().nodes()
    if silent := {name for name, node in nodes.items() if node.gpus and not node.states & _OFFLINE_STATES} - agents:
        fix = "there, see `systemctl status slurm-power-agent`, and check the key and the firewall"
        yield _not_reporting(f"the agent of {hostlist.fold(silent)} has not been heard from", fix, is_certain)
    if unknown := agents - nodes.keys():
        yield fault(f"Slurm has no node {hostlist.fold(unknown)}, as an agent calls itself", "give that agent --node")


def check_same_everywhere(context: CheckContext) -> Iterator[CheckResult]:
    running, _ = _running_processes(context)
    reference = next((entry["config"] for entry in running if entry["part"] == "recorder"), context.config_digest)
    if context.config_digest != reference:
        yield fault(f"{context.layout.config} differs from the controller's config", "run `slurm-power config fetch`")
    if others := {entry["host"] for entry in running if entry["config"] != reference}:
        fix = "run `slurm-power config fetch` there, and see their logs for an edit that they refused"
        yield fault(f"the config on {hostlist.fold(others)} differs from the controller's", fix)
    for version in sorted({entry["version"] for entry in running} - {__version__}):
        hosts = {entry["host"] for entry in running if entry["version"] == version}
        yield warning(f"{hostlist.fold(hosts)} has {version}, and this host {__version__}", "upgrade both")


def check_tree(context: CheckContext) -> Iterator[CheckResult]:
    tree, nodes = context.config.tree, context.site.nodes
    require(tree.devices, "the config has no power tree")
    # TreeReview, below, reports the nodes that have a [[hardware]] but no [[device]].
    if missing := [name for name, node in nodes.items() if node.gpus and name not in tree.hardware]:
        fix = "add it to its panel, and to a [[hardware]]"
        yield fault(f"{hostlist.fold(missing)} is in no [[device]], so dimmerd cannot dim it", fix)
    if unknown := tree.feeds.keys() - nodes.keys():
        yield warning(f"Slurm has no {hostlist.fold(unknown)}, yet watts are kept for it", "correct the power tree")
    problems = TreeReview(context.config).problems()
    for problem in problems[:_MAX_PROBLEMS_SHOWN]:
        yield CheckResult(problem.level, problem.message, problem.fix)
    if rest := problems[_MAX_PROBLEMS_SHOWN:]:
        yield CheckResult(rest[0].level, f"{len(rest)} more devices are as tight", "see `slurm-power config check`")


def check_power(context: CheckContext) -> Iterator[CheckResult]:
    config = context.config
    require(config.device and config.ever_acts("dimmer"), "dimmerd has no work")
    if held := reservations.nodes_of(config.slurm.client(), POWER_HOLD):
        fix = "see `over_budget` in `slurm-power events`, and `slurm-power curtail`"
        yield warning(f"dimmerd keeps new jobs off {hostlist.fold(held)} for lack of power", fix)
    running, is_certain = _running_processes(context)
    dimmers, host_count = [entry for entry in running if entry["part"] == "dimmerd"], len(config.controller.hosts)
    if is_certain and 0 < len(dimmers) < host_count:
        message = f"dimmerd runs on {len(dimmers)} of the {host_count} [controller] hosts, so it has no standby"
        yield warning(message, "systemctl status slurm-power-dimmerd on each")


def check_other_tools(context: CheckContext) -> Iterator[CheckResult]:
    for key in ("Prolog", "Epilog", "TaskProlog", "HealthCheckProgram"):
        for script in slurm_files.with_called_scripts(slurm_files.configured_scripts(context.site, key)):
            if lines := [line for line in slurm_files.uncommented_lines(script) if re.search(_SETS_LIMITS, line.text)]:
                yield fault(f"{lines[0]} ({key}) sets power limits too, and would undo ours", "take that command out")
    try:
        events = ask_events(context.config, EventsQuery(since=time.time() - 86_400, limit=MAX_EVENTS))["events"]
    except SlurmPowerError:
        return  # check_daemons reports why the recorder does not answer.
    if nodes := {event["node"] for event in events if event["kind"] == "limit_reset"}:
        fix = "see `slurm-power events`, and look for cron jobs and DCGM policies"
        yield warning(f"in the last day, a driver reload or a tool changed our limits on {hostlist.fold(nodes)}", fix)
