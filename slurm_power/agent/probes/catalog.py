"""Builds the list of probes that a config asks for, the site's own commands included."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakSet

from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.probes import gpu_health, host
from slurm_power.agent.probes.gpu_health import GpuProbe
from slurm_power.agent.probes.gpu_history import GpuHistoryFile
from slurm_power.agent.probes.infiniband import PortChecker, read_ports
from slurm_power.agent.probes.program import Program, ProgramResult
from slurm_power.agent.probes.runner import Probe
from slurm_power.agent.probes.symptoms import ProbeResult, Symptom, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import Checks, Command, Timing
from slurm_power.config.schema import Config, for_node
from slurm_power.faults.rules import RULES
from slurm_power.wire.messages import Inventory

_QUICK_S = 1.0  # how long an epilog waits for a built-in probe
_COMMAND_AT_EPILOG_S = 3.0
_KILL_S = 1.0  # for a program to die after its timeout
_WARNING_STATUS = 1  # as with Nagios plugins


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
        return [
            self._gpu(config),
            _built_in("infiniband", partial(self._check_ports, checks), timing)._replace(epilog_wait_s=_QUICK_S),
            _built_in("memory", partial(host.check_memory, timing=timing), timing),
            *(self._mount(for_node(path, node), timing) for path in dict.fromkeys(checks.storage.mounts)),
            *(self._disk(for_node(path, node), checks) for path in dict.fromkeys(checks.storage.disks)),
            *(self._command(command) for command in checks.command if not command.nodes or node in command.nodes),
        ]

    def close(self) -> None:
        for program in list(self._programs):
            program.kill()

    def _gpu(self, config: Config) -> Probe:
        timing = config.checks.timing
        evidence = f"NVML gave no answer to the health queries in {timing.timeout_s:g} s"
        hung = inconclusive(cannot_tell("nvml", evidence), symptom("nvml-hang", evidence).lasting(timing.hang_s))
        probe = _built_in("nvml", partial(self._gpus.run, config), timing)
        return probe._replace(checks=("nvml", *gpu_health.CHECKS), when_hung=hung, epilog_wait_s=_QUICK_S)

    def _check_ports(self, checks: Checks, expected: Inventory) -> ProbeResult:
        ports = list(read_ports(for_node(checks.infiniband.sysfs, self._node)))
        return self._ports.judge(ports, expected, checks, time.monotonic())

    def _mount(self, path: Path, timing: Timing) -> Probe:
        self._programs.add(statfs := host.statfs_program(path, self._node))
        return Probe(
            f"mount {path}",
            ("mounts",),
            lambda _: host.check_mount(path, statfs, timing),
            timing.interval_s,
            timing.timeout_s + _KILL_S,
            host.hung_mount(path, timing),
        )

    def _disk(self, path: Path, checks: Checks) -> Probe:
        self._programs.add(statfs := host.statfs_program(path, self._node))
        return Probe(
            f"disk {path}",
            ("disk",),
            lambda _: host.check_disk(path, statfs, checks),
            checks.timing.interval_s,
            checks.timing.timeout_s + _KILL_S,
            _hung("disk", str(path), checks.timing.timeout_s, str(path)),
        )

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
