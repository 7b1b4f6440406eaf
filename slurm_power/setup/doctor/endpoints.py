"""Checks of fences, meters and notification targets. They only read: no node is powered off, and nothing is sent."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, zip_longest

from slurm_power.config.notify import Notify
from slurm_power.config.schema import Config, is_same_host
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.power import FenceError, is_off
from slurm_power.meters.poller import Poller
from slurm_power.recorder.notify.backlog import backlog_file, backlog_folder, kind_mistakes
from slurm_power.recorder.notify.post import read_address
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, require, split_fix, warning
from slurm_power.slurm import hostlist
from slurm_power.text import counted

_AT_ONCE = 32
_START_WITHIN_S = 15.0
_MAX_FAULTS_SHOWN = 10
_NO_FENCE_NOTE = "a frozen node's jobs wait for Slurm's own SlurmdTimeout, as do those whose slurmd and agent died"
_POLL_ONCE_S = 3600.0
# No breaker carries 5 times its budget, and a tiny share comes from a wrong Modbus word order or from kilowatts.
_MIN_READING_RATIO, _MAX_READING_RATIO = 0.002, 5


def read_fences(config: Config, answering: Sequence[str] = ()) -> Iterator[CheckResult]:
    """Read every fence's power state. `answering` are the nodes that Slurm takes to be up."""
    last_start_s = time.monotonic() + _START_WITHIN_S

    def read(node: str) -> bool | FenceError | None:
        try:
            return is_off(config, node) if time.monotonic() < last_start_s else None
        except FenceError as error:
            return error

    # The [[fence]] tables take turns, so that each is tried even if time runs out.
    interleaved = chain.from_iterable(zip_longest(*(sorted(fence.nodes) for fence in config.fence)))
    nodes = [node for node in interleaved if node and config.fence_of(node)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        states = {node: state for node, state in zip(nodes, pool.map(read, nodes), strict=True) if state is not None}
    errors = {node: state for node, state in states.items() if isinstance(state, FenceError)}
    for error in list(errors.values())[:_MAX_FAULTS_SHOWN]:
        yield fault(str(error))
    if others := list(errors)[_MAX_FAULTS_SHOWN:]:
        yield fault(f"the fences of {hostlist.fold(others)} fail too", "fix those above, and run doctor again")
    if contradicted := [node for node in answering if states.get(node) is True]:
        fix = "unless it has only just gone off, [[fence]] names another machine's switch: correct it"
        yield warning(f"the fence reads {hostlist.fold(contradicted)} as off, though Slurm takes it to be up", fix)
    if len(states) > len(errors):
        yield CheckResult("ok", f"the fence gives the power state of {counted(len(states) - len(errors), 'node')}")
    if len(states) < len(nodes):
        yield CheckResult("skipped", f"{counted(len(nodes) - len(states), 'more node')} could not be tried in time")


def check_fences(context: CheckContext) -> Iterator[CheckResult]:
    config = context.config
    listed = {node for fence in config.fence for node in fence.nodes}
    if not listed:
        yield CheckResult("note", f"there is no [[fence]]: {_NO_FENCE_NOTE}")
        return
    if protected := [node for node in listed if not config.fence_of(node)]:
        yield CheckResult("note", f"{hostlist.fold(protected)} is among the controllers, which are never powered off")
    if unfenced := [name for name, node in context.site.nodes.items() if node.gpus and name not in listed]:
        yield CheckResult("note", f"there is no [[fence]] for {hostlist.fold(unfenced)}: {_NO_FENCE_NOTE}")
    if unknown := listed - set(context.site.nodes):
        yield warning(f"[[fence]] names {hostlist.fold(unknown)}, unknown to Slurm", "use the names that sinfo shows")
    controllers = [entry.partition("(")[0] for entry in context.site.settings["SlurmctldHost"]]
    for name, node in context.site.nodes.items():
        is_controller = any(is_same_host(host, own) for host in controllers for own in (name, node.host))
        if is_controller and config.fence_of(name) and node.host != "localhost":  # Nodes there are emulated.
            yield fault(f"{name} runs slurmctld, and has a fence", "take it out of [[fence]]")
    require("controller" in context.roles and context.is_privileged, "root tries the fences, on the controller")
    nodes = config.slurm.client().nodes().values()
    yield from read_fences(config, [node.name for node in nodes if node.states <= {"IDLE", "MIXED", "ALLOCATED"}])


def _is_plausible(value: float, rating: float) -> bool:
    return _MIN_READING_RATIO <= value / rating <= _MAX_READING_RATIO


def read_meters(config: Config) -> Iterator[CheckResult]:
    """Read each meter once, with the code that dimmerd uses."""
    started_s, meters = time.monotonic(), {device.name: device.meter for device in config.device if device.meter}
    with closing(Poller(meters, _POLL_ONCE_S)) as poller:
        poller.wait_for_all()
    for device in config.device:
        if device.name in poller.errors:
            yield fault(f"{device.name}'s meter: {poller.errors[device.name]}")
        elif reading := poller.readings.get(device.name):
            values = [f"L{line} {amps:.1f} A" for line, amps in enumerate(reading.amps or (), start=1)]
            if reading.watts is not None:
                values.insert(0, f"{reading.watts:.6g} W" if reading.watts < 1 else f"{reading.watts:.0f} W")
            reads, check_scale = f"{device.name}'s meter reads {', '.join(values)}", "check its scale by its display"
            if reading.watts and not _is_plausible(reading.watts, device.budget):
                yield warning(f"{reads}, for a budget of {device.budget:.0f} W", check_scale)
            elif reading.amps and device.amps and not _is_plausible(max(reading.amps), device.amps):
                yield warning(f"{reads}, for a rating of {device.amps:g} A", check_scale)
            elif (age_s := started_s - reading.taken_s) > config.dimmer.window_s:
                yield warning(f"{reads}, but as of {age_s:.0f} s ago", f"scrape every {config.dimmer.interval_s:g} s")
            else:
                yield CheckResult("ok", reads)


def check_meters(context: CheckContext) -> Iterator[CheckResult]:
    require(any(device.meter for device in context.config.device), "the config has no meter")
    require("controller" in context.roles and context.is_privileged, "root reads them, on the controller")
    return read_meters(context.config)


def _check_secrets(target: Notify) -> Iterator[CheckResult]:
    try:
        address = read_address(target)
    except SlurmPowerError as error:
        yield fault(f"{target.name}: {error}")
        return
    files = [path for path in (target.url_file, target.routing_key_file, target.token_file) if path]
    for path in files:
        if (uid := path.stat().st_uid) not in (0, os.geteuid()):
            yield fault(f"{target.name}: {path} belongs to uid {uid}, who can read and change it", f"chown root {path}")
    if files and not address.url.lower().startswith("https:"):
        yield warning(f"{target.name}: its secret is sent unencrypted", "use an https:// URL")


def inspect_targets(config: Config) -> Iterator[CheckResult]:
    for target in config.notify:
        yield from _check_secrets(target)
        yield from (fault(f"{target.name}: {mistake}") for mistake in kind_mistakes(target))
        if trouble := backlog_file(backlog_folder(config), target).load().trouble:
            yield warning(*split_fix(f"{target.name}: the last message failed: {trouble}"))


def check_targets(context: CheckContext) -> Iterator[CheckResult]:
    require(context.config.notify, "the config has no [[notify]] table")
    sends_here = {"recorder", "pager"}.intersection(context.daemons)
    require(sends_here and context.is_privileged, "root reads their secrets, on the controllers")
    return inspect_targets(context.config)
