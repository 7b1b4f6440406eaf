"""`doctor --hardware`: what a node's driver supports, how fast it answers, and what would drain the node.

That needs neither Slurm nor a config. Only `--try-cap` changes anything: it sets and restores each GPU's limit.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from slurm_power.agent.caps.node import CapTrial, NodeSnapshot
from slurm_power.agent.health.kernel_log import last_lines
from slurm_power.agent.probes import gpu_health as gpu_checks
from slurm_power.agent.probes import host as host_checks
from slurm_power.agent.probes.gpu_health import GpuHealthChecker
from slurm_power.agent.probes.gpu_history import GpuHistory, history_file, inventory_file
from slurm_power.agent.probes.host import PortChecker, read_ports
from slurm_power.agent.probes.symptoms import Symptom
from slurm_power.agent.standalone import standalone_caps
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.faults.log_parser import LogParser, faults_in
from slurm_power.gpu.driver import NvmlUnavailableError
from slurm_power.gpu.records import CallTime, Gpu, GpuHealth, HealthReading
from slurm_power.setup.doctor.host import CHECK_NVML, gpu_faults
from slurm_power.setup.doctor.results import CheckResult, fault, open_driver, warning
from slurm_power.wire.messages import Inventory

_NVML_TIMEOUT_S = 30.0  # for a call, once NVML has started
_LOG_LINES = 100_000
# What is lost if the driver lacks a call. The other calls have a substitute, or only add to the evidence.
_LOSS_WITHOUT_CALL = {
    "PowerManagementLimit": "no cap can be set",
    "PowerManagementLimitConstraints": "no cap can be set",
    "PowerUsage": "dimmerd counts the GPUs at their limits",
    "TotalEnergyConsumption": "jobs' energy is estimated from their draw",
    "EnforcedPowerLimit": "a BMC's limit goes unnoticed",
    "FieldValues": "only the kernel log tells that a GPU needs a reset",
    "GpuFabricInfo": "the fabric check is idle",
    "TotalEccErrors": "the ecc check is idle",
    "RetiredPagesPendingStatus": "the remap check is idle",
    "NvLinkState": "the nvlink check is idle",
    "CurrPcieLinkWidth": "the pcie check is idle",
    "CurrentClocksThrottleReasons": "the slowdown check is idle",
}

NamedResult = tuple[str, CheckResult]  # with its check's name


def check_hardware(config: Config, node: str) -> Iterator[NamedResult]:
    with open_driver(config, node, _NVML_TIMEOUT_S) as driver, ExitStack() as undo:
        try:
            began_s = time.monotonic()
            driver.read()
            started_s = time.monotonic()
            gpus = driver.read(with_clocks=True)
            yield "nvml", _speed_result(config, started_s - began_s, time.monotonic() - started_s)
            yield from (("call", _call_result(call)) for call in driver.time_calls())
            (timer := threading.Timer(_NVML_TIMEOUT_S, driver.close)).start()  # examine() has no timeout of its own.
            undo.callback(timer.cancel)
            found = driver.examine()
        except NvmlUnavailableError as error:
            yield "nvml", fault(str(error), CHECK_NVML)
            view, found = NodeSnapshot(nvml_error=error, read_at=time.time()), HealthReading()
        else:
            view = NodeSnapshot(gpus=tuple(gpus), known_gpus=tuple(gpus), read_at=time.time())
    exams = {exam.uuid: exam for exam in found.gpus}
    yield from (("gpu", _gpu_result(gpu, exams.get(gpu.uuid), found)) for gpu in view.gpus if not gpu.error)
    yield from (("gpu", result) for result in gpu_faults(node, list(view.gpus)))
    yield from _probe_results(config, node, view, found)
    yield from _kernel_log_results(config, for_node(config.agent.kernel_log, node))


def _speed_result(config: Config, start_s: float, read_s: float) -> CheckResult:
    message = f"NVML starts in {start_s:.2f} s, and a reading of all GPUs takes {read_s * 1000:.1f} ms"
    fields: dict[str, object] = {"start_s": round(start_s, 3), "read_ms": round(read_s * 1000, 1)}
    if read_s > config.agent.interval_s:
        return CheckResult("warning", message, "caps will lag; look for a job that is pinning memory", fields)
    if start_s > config.agent.nvml_timeout_s:
        return CheckResult("warning", message, "a hook with no agent cannot wait; turn on persistence mode", fields)
    return CheckResult("ok", message, json_fields=fields)


def _call_result(call: CallTime) -> CheckResult:
    fields = msgspec.structs.asdict(call)
    if not call.error:
        return CheckResult("ok", f"{call.name:44}{call.median_ms:8.2f} ms, at most {call.max_ms:.2f}", "", fields)
    loss = _LOSS_WITHOUT_CALL.get(call.name.removeprefix("nvmlDeviceGet"), "no check or cap depends on it")
    return CheckResult("note", f"{call.name:44}{call.error}; {loss}", "", fields)


def _gpu_result(gpu: Gpu, exam: GpuHealth | None, found: HealthReading) -> CheckResult:
    facts = [f"gpu{gpu.index} is {gpu.model or 'of an unknown model'} at {gpu.pci}, driver {found.driver_version}"]
    if gpu.limit_w:
        facts.append(f"limit {gpu.limit_w} W of {gpu.min_w} to {gpu.max_w} W")
    if gpu.draw_w is not None:
        facts.append(f"drawing {gpu.draw_w:.0f} W")
    if exam:
        facts += [f"{exam.nvlinks or 0} NVLinks", f"{exam.pcie_width or 'unknown'} PCIe lanes"]
    facts.append(f"fabric {gpu.fabric or 'not in use'}")
    names = ("index", "uuid", "model", "min_w", "max_w", "limit_w", "enforced_w", "draw_w", "fabric")
    return CheckResult("ok", ", ".join(facts), json_fields={name: getattr(gpu, name) for name in names})


def _probe_results(config: Config, node: str, view: NodeSnapshot, found: HealthReading) -> Iterator[NamedResult]:
    """Run each of the agent's built-in probes once."""
    checks, timing, hardware = config.checks, config.checks.timing, config.tree.hardware.get(node)
    baseline: Inventory = {}
    history = GpuHistory()
    with suppress(OSError):
        baseline = inventory_file(config.paths.run / "node" / node).load()
    with suppress(OSError):
        history = history_file(config.paths.run / "node" / node).load()
    expected = max(hardware.gpus if hardware else 0, baseline.get(gpu_checks.COUNT, 0))
    ports = list(read_ports(for_node(checks.infiniband.sysfs, node)))
    probed = [
        gpu_checks.judge_driver(view, expected, timing),
        gpu_checks.judge_gpus(view, expected, timing),
        gpu_checks.judge_fabric(view, expected, timing, has_joined=True),
        GpuHealthChecker(checks, baseline, time.time(), time.monotonic()).judge(found.gpus, view.gpus, history),
        PortChecker().judge(ports, baseline, checks, time.monotonic()),
        host_checks.check_memory(baseline, timing),
    ]
    for path in (for_node(path, node) for path in checks.storage.mounts):
        probed.append(host_checks.check_mount(path, host_checks.statfs_program(path, node), timing))
    for path in (for_node(path, node) for path in checks.storage.disks):
        probed.append(host_checks.check_disk(path, host_checks.statfs_program(path, node), checks))

    symptoms = [symptom for result in probed for symptom in result.symptoms if symptom.check not in checks.off]
    yield from ((symptom.check, _symptom_result(symptom, config)) for symptom in symptoms)
    if not any(symptom.is_serious for symptom in symptoms):
        yield "checks", CheckResult("ok", "no built-in probe would drain this node")
    if not baseline:
        yield "checks", CheckResult("note", "with no baseline yet, links, ports and memory are taken to be complete")
    for command in checks.command:
        yield command.name, CheckResult("skipped", "the site's own commands are not run, since they may change things")


def _symptom_result(symptom: Symptom, config: Config) -> CheckResult:
    verdict = symptom.rule
    where = f"gpu{symptom.gpu.index}: " if symptom.gpu else ""
    if not symptom.is_serious:
        return warning(f"would only alert: {where}{symptom.evidence}", verdict.advice)
    what = "would drain the node" if verdict.action == "drain" else "would drain the node and requeue jobs"
    if symptom.confirm_s:
        what += f" if it lasts {symptom.confirm_s:g} s"
    if config.checks.mode_of(symptom.check) == "observe":
        what += ", were the check enforced"
    json_fields: dict[str, object] = {"code": verdict.code, "action": verdict.action}
    return CheckResult("fault", f"{verdict.code} {what}: {where}{symptom.evidence}", verdict.advice, json_fields)


def _kernel_log_results(config: Config, path: Path) -> Iterator[NamedResult]:
    if KERNEL_LOG in config.checks.off:
        return
    try:
        scan = LogParser().scan(last_lines(path, _LOG_LINES))
    except OSError as error:
        yield KERNEL_LOG, CheckResult("skipped", f"{path} cannot be read: {error.strerror}")
        return
    serious = [found for found in faults_in(scan, config.kernel_log.actions) if found.action != "ignore"]
    for found in serious:
        message = f"{found.code} is in the log, and a new line like it would drain the node: {found.evidence}"
        yield KERNEL_LOG, CheckResult("warning", message, found.advice, {"code": found.code, "action": found.action})
    if not serious:
        yield KERNEL_LOG, CheckResult("ok", f"none of its last {scan.lines:,} lines would drain this node")


def _trial_result(gpu: Gpu, trial: CapTrial) -> CheckResult:
    name, by_hand = f"gpu{gpu.index}", f"nvidia-smi -i {gpu.index} -pl"
    if trial.tried.limit_w not in (None, trial.before_w) and trial.restored.limit_w != trial.before_w:
        return fault(f"{name} did not go back to {trial.before_w} W", f"run {by_hand} {trial.before_w}")
    if trial.tried.limit_w != trial.tried_w:
        cause = trial.tried.error or f"it reads {trial.tried.limit_w} W"
        fix = "run this as root" if os.geteuid() else f"its jobs would run uncapped; try {by_hand} {trial.tried_w}"
        return fault(f"{name} did not take {trial.tried_w} W ({cause})", fix)
    write_ms = round(trial.took_s * 1000, 1)
    message = f"{name} took {trial.tried_w} W in {write_ms} ms, and is back at {trial.before_w} W"
    return CheckResult("ok", message, json_fields={"index": gpu.index, "tried_w": trial.tried_w, "write_ms": write_ms})


def try_caps(config: Config, node: str) -> Iterator[CheckResult]:
    try:
        if not (found := config.slurm.client().nodes([node]).get(node)):
            raise SlurmPowerError(f"Slurm knows no node {node}, so no cap was tried; give its name with --node")
        if not found.states & {"DRAIN", "DOWN", "FAIL"}:
            drain = f"scontrol update NodeName={node} State=DRAIN Reason=test"
            raise SlurmPowerError(f"a job could start on {node}, so no cap was tried; drain it first: {drain}")
        if found.states & {"ALLOCATED", "MIXED", "COMPLETING"}:
            raise SlurmPowerError(f"{node} still has jobs, so no cap was tried; wait until `squeue -w {node}` is empty")
        # While this session has the GPUs open, the next starts at once, and so holds the agent's lock only briefly.
        with open_driver(config, node, config.agent.nvml_timeout_s) as driver:
            gpus = [gpu for gpu in driver.read() if gpu.limit_w and gpu.min_w != gpu.max_w]
            with standalone_caps(node, config) as caps:
                for gpu in gpus:
                    yield _trial_result(gpu, caps.try_cap(gpu.uuid))
    except SlurmPowerError as error:
        yield from map(fault, str(error).splitlines())
    except PermissionError as error:
        yield fault(f"cannot use {error.filename}, so no cap was tried", "run this as root")
