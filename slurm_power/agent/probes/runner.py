"""Builds the probes that a config asks for, and runs each when it is due, in a thread that nobody has to wait for.

A probe that hangs is not started again.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.probes import gpu_health, host
from slurm_power.agent.probes.gpu_health import GpuProbe
from slurm_power.agent.probes.gpu_history import GpuHistoryFile
from slurm_power.agent.probes.host import PortChecker, read_ports
from slurm_power.agent.probes.program import Program, ProgramResult
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import Checks, Command, Timing
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.faults.rules import RULES
from slurm_power.wire.messages import Inventory

log = logging.getLogger(__name__)
_QUICK_S = 1.0  # how long an epilog waits for a built-in probe
_COMMAND_AT_EPILOG_S = 3.0
_KILL_S = 1.0  # for a program to die after its timeout
_WARNING_STATUS = 1  # as with Nagios plugins


class ExpectedInventory(NamedTuple):
    """The most hardware that the watchdog has seen in this node. The manual calls it the node's baseline."""

    revision: str
    counts: Inventory


class Probe(NamedTuple):
    name: str
    checks: tuple[str, ...]
    run: Callable[[Inventory], ProbeResult]  # It is given the expected counts.
    interval_s: float
    timeout_s: float
    when_hung: ProbeResult
    epilog_wait_s: float = 0  # With none, it does not run at the epilog.
    uses_inventory: bool = False
    only_when_idle: bool = False


class ProbeRun:
    def __init__(self, probe: Probe, expected: ExpectedInventory | None, now_s: float) -> None:
        self.probe = probe
        self.expected = expected
        self.began_s = now_s
        self.is_for_epilog = False
        self.result: ProbeResult | None = None
        self.thread = threading.Thread(target=self._run, name=probe.name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        probe = self.probe
        try:
            self.result = probe.run(self.expected.counts if self.expected else {})
        except Exception as error:
            if not isinstance(error, SlurmPowerError | OSError):
                log.exception("the probe %s failed", probe.name)
            self.result = inconclusive(cannot_tell(probe.checks[0], f"{probe.name}: {error}"))


class ProbeRunner:
    """It has no lock of its own; the monitor's covers it."""

    def __init__(self) -> None:
        self.probes: Sequence[Probe] = ()
        # These are by probe. A run stays until its result is collected, even if a reload drops its probe.
        self._runs: dict[str, ProbeRun] = {}
        self._due_s: dict[str, float] = {}
        self._compared_with: dict[str, ExpectedInventory | None] = {}  # in the last run

    def set_probes(self, probes: Sequence[Probe]) -> None:
        self.probes, self._due_s, self._compared_with = probes, {}, {}

    def collect(self, now_s: float) -> Iterator[tuple[Probe, ProbeResult, bool]]:
        """Each new result, with whether an epilog asked for it. A run that is overdue gives `when_hung` each time."""
        for probe in self.probes:
            run = self._runs.get(probe.name)
            if run and run.result:
                self._compared_with[probe.name] = self._runs.pop(probe.name).expected
                if run.probe is probe:  # If not, it ran with settings that are gone.
                    yield probe, run.result, run.is_for_epilog
            elif run and now_s - run.began_s > run.probe.timeout_s:
                yield probe, probe.when_hung, False

    def not_compared_with(self, expected: ExpectedInventory | None) -> set[str]:
        return {p.name for p in self.probes if p.uses_inventory and self._compared_with.get(p.name) != expected}

    def start_due(self, expected: ExpectedInventory | None, now_s: float, *, is_idle: bool) -> None:
        outdated = self.not_compared_with(expected)
        for probe in self.probes:
            if now_s >= self._due_s.get(probe.name, now_s) or probe.name in outdated:
                self._start(probe, expected, now_s, is_idle)

    def start_for_epilog(self, expected: ExpectedInventory | None, now_s: float, *, is_idle: bool) -> list[ProbeRun]:
        """Return the runs that the epilog should wait for."""
        runs = [run for p in self.probes if p.epilog_wait_s and (run := self._start(p, expected, now_s, is_idle))]
        for run in runs:
            run.is_for_epilog = True
        return runs

    def _start(self, probe: Probe, expected: ExpectedInventory | None, now_s: float, is_idle: bool) -> ProbeRun | None:
        if probe.name not in self._runs and (is_idle or not probe.only_when_idle):
            self._runs[probe.name], self._due_s[probe.name] = ProbeRun(probe, expected, now_s), now_s + probe.interval_s
        return self._runs.get(probe.name)

    def read_hardware_again(self) -> None:
        self._due_s |= {probe.name: -math.inf for probe in self.probes if probe.uses_inventory}


def _hung(check: str, what: str, timeout_s: float, subject: str = "") -> ProbeResult:
    return inconclusive(cannot_tell(check, f"{what} gave no answer in {timeout_s:g} s", subject))


def _built_in(check: str, run: Callable[[Inventory], ProbeResult], timing: Timing) -> Probe:
    hung = _hung(check, f"the {check} probe", timing.timeout_s)
    return Probe(check, (check,), run, timing.interval_s, timing.timeout_s, hung, uses_inventory=True)


def _judge_command(command: Command, result: ProgramResult) -> ProbeResult:
    name = command.name
    diagnostics = {f"command-{name}.txt": f"{result.output}\n[{result.how}]\n"}
    if result.status == 0:
        return ProbeResult(diagnostics=diagnostics)
    if result.status in command.fault_exits:
        rule = RULES["check-failed"]._replace(code="check-failed", check=name, action=command.action)
    elif result.status == _WARNING_STATUS:
        rule = RULES["check-warned"]._replace(code="check-warned", check=name)
    else:
        return ProbeResult([cannot_tell(name, result.summary)], is_conclusive=False, diagnostics=diagnostics)
    return ProbeResult([Symptom(rule, result.summary, name)], diagnostics=diagnostics)


class ProbeCatalog:
    """It outlasts a reload of the config, so that the probes keep what they remember."""

    def __init__(self, caps: NodeCaps, history: GpuHistoryFile, expected_gpus: Callable[[], int]) -> None:
        self._node = caps.name
        self._gpus = GpuProbe(caps, history, expected_gpus)
        self._ports = PortChecker()
        self._programs: WeakSet[Program] = WeakSet()

    def probes_for(self, config: Config) -> list[Probe]:
        checks, timing, node = config.checks, config.checks.timing, self._node
        evidence = f"NVML gave no answer to the health queries in {timing.timeout_s:g} s"
        hung = inconclusive(cannot_tell("nvml", evidence), symptom("nvml-hang", evidence).lasting(timing.hang_s))
        gpus = _built_in("nvml", partial(self._gpus.run, config), timing)
        return [
            gpus._replace(checks=("nvml", *gpu_health.CHECKS), when_hung=hung, epilog_wait_s=_QUICK_S),
            _built_in("infiniband", partial(self._check_ports, checks), timing)._replace(epilog_wait_s=_QUICK_S),
            _built_in("memory", partial(host.check_memory, timing=timing), timing),
            *(self._storage(path, checks, is_mount=True) for path in dict.fromkeys(checks.storage.mounts)),
            *(self._storage(path, checks, is_mount=False) for path in dict.fromkeys(checks.storage.disks)),
            *(self._command(command) for command in checks.command if not command.nodes or node in command.nodes),
        ]

    def close(self) -> None:
        for program in list(self._programs):
            program.kill()

    def _check_ports(self, checks: Checks, expected: Inventory) -> ProbeResult:
        ports = list(read_ports(for_node(checks.infiniband.sysfs, self._node)))
        return self._ports.judge(ports, expected, checks, time.monotonic())

    def _storage(self, path: Path, checks: Checks, *, is_mount: bool) -> Probe:
        timing, path = checks.timing, for_node(path, self._node)
        self._programs.add(statfs := host.statfs_program(path, self._node))
        if is_mount:
            check, run, hung = "mounts", partial(host.check_mount, path, statfs, timing), host.hung_mount(path, timing)
        else:
            check, run = "disk", partial(host.check_disk, path, statfs, checks)
            hung = _hung("disk", str(path), timing.timeout_s, str(path))
        return Probe(f"{check} {path}", (check,), lambda _: run(), timing.interval_s, timing.timeout_s + _KILL_S, hung)

    def _command(self, command: Command) -> Probe:
        self._programs.add(program := Program([word.replace("%n", self._node) for word in command.argv], self._node))
        return Probe(
            command.name,
            (command.name,),
            lambda _: _judge_command(command, program.run(command.timeout_s)),
            command.interval_s,
            command.timeout_s + _KILL_S,
            _hung(command.name, f"{command.argv[0]}, which cannot be killed,", command.timeout_s),
            epilog_wait_s=_COMMAND_AT_EPILOG_S if command.at_epilog else 0,
            only_when_idle=command.only_when_idle,
        )
