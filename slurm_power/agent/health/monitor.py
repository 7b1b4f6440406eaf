"""The node's side of the watchdog: it follows the kernel log, has the probes run, and sends findings and heartbeats."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slurm_power.agent.caps.node import NodeCaps, NodeSnapshot
from slurm_power.agent.caps.state import Claim
from slurm_power.agent.health.findings import DueFinding, EndedScripts, LoggedFaults, ProbedFaults
from slurm_power.agent.health.heartbeat import HeartbeatSender, Outbox
from slurm_power.agent.health.kernel_log import KernelLog
from slurm_power.agent.health.old_runs import StrandedSteps
from slurm_power.agent.health.reset import Resetter
from slurm_power.agent.probes import gpu_health
from slurm_power.agent.probes.gpu_history import GpuHistoryFile, inventory_file, monotonic_of
from slurm_power.agent.probes.runner import ExpectedInventory, Probe, ProbeCatalog, ProbeRunner
from slurm_power.agent.probes.symptoms import ProbeResult, cannot_tell, inconclusive
from slurm_power.agent.steps import NodeSteps
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.service.daemon import Daemon
from slurm_power.wire.messages import Heartbeat, Inventory

# After a change of mode, open faults are sent again. The pause lets the watchdog take up the same change.
_RELOAD_S = 3.0
# These probes need no thread, since their readings are taken anyway. By name, with their checks.
_THREADLESS = {
    KERNEL_LOG: (KERNEL_LOG,),
    "(driver)": ("nvml",),
    "(gpus)": ("gpu-count", "gpu-recovery"),
    "(fabric)": ("fabric",),
}


@dataclass
class _Stall:
    began_at: float
    runs: set[tuple[int, int]]  # the jobs that were there then, with their restart counts
    excused_s: float = 0


class NvmlStalls:
    """Tells a driver that hangs from one that a job is holding up.

    While a job pins host memory, the driver answers nobody: 700 GB have taken 12 minutes.
    """

    def __init__(self) -> None:
        self._stalls: dict[str, _Stall] = {}  # by the probe that NVML does not answer

    def allow_for(
        self, probe: str, result: ProbeResult, claims: Iterable[Claim], asked_at: float, stall_s: float
    ) -> ProbeResult:
        """The result, with up to `stall_s` allowed before a hang counts as a fault.

        Only the jobs that were there when the stall began excuse it, or a stream of new ones would for ever.
        After those jobs end, NVML still gets the usual timeout. A job that is cancelled ends together with its stall,
        before NVML has answered.
        """
        if not (hang := next((symptom for symptom in result.symptoms if symptom.rule.code == "nvml-hang"), None)):
            self._stalls.pop(probe, None)
            return result
        started_at = {(claim.usage.job_id, claim.usage.attempt): claim.usage.started_at for claim in claims}
        present = {run for run, at in started_at.items() if at <= asked_at}
        stall = self._stalls.setdefault(probe, _Stall(asked_at, present))
        excused_s = stall.excused_s
        if not stall.runs.isdisjoint(started_at):
            excused_s, stall.excused_s = stall_s, asked_at - stall.began_at
        allowed_s = max(hang.confirm_s, min(stall_s, excused_s + hang.confirm_s))
        return result._replace(symptoms=[hang.lasting(allowed_s) if s is hang else s for s in result.symptoms])


class NodeChecks:
    """Runs the node's health checks, and keeps their results. The monitor's lock covers it."""

    def __init__(self, node: str, config: Config) -> None:
        self.runner = ProbeRunner()
        self.diagnostics: dict[str, str] = {}  # the probes' latest raw readings, by file name
        self._node = node
        self._config = config
        self.faults = ProbedFaults(node)
        self._stalls = NvmlStalls()
        self._has_joined_fabric = False
        # These three are by probe.
        self._checks = dict(_THREADLESS)
        self._conclusive: set[str] = set()  # in their last run
        self._inventories: dict[str, Inventory] = {}

    def configure(self, config: Config, probes: Sequence[Probe]) -> None:
        is_reload, self._config = config is not self._config, config
        self.runner.set_probes([probe for probe in probes if not set(probe.checks) <= set(config.checks.off)])
        self._checks = _THREADLESS | {probe.name: probe.checks for probe in self.runner.probes}
        self._conclusive.intersection_update(self._checks)
        self._inventories = {name: counts for name, counts in self._inventories.items() if name in self._checks}
        if is_reload:
            self.faults.reconfigure(self._checks, config.checks.off, time.monotonic() + _RELOAD_S)

    def is_enforced(self, check: str) -> bool:
        return self._config.checks.mode_of(check) == "enforce"

    def add_result(self, probe: str, result: ProbeResult, *, at_epilog: bool = False) -> None:
        symptoms = [symptom for symptom in result.symptoms if symptom.check not in self._config.checks.off]
        self.faults.update(probe, result._replace(symptoms=symptoms), time.monotonic(), at_epilog=at_epilog)
        self.diagnostics.update(result.diagnostics)
        if result.is_conclusive:
            self._inventories[probe] = dict(result.inventory)
            self._conclusive.add(probe)
        else:
            self._conclusive.discard(probe)

    def expected_gpus(self, expected: ExpectedInventory | None) -> int:
        hardware = self._config.tree.hardware.get(self._node)
        return max(hardware.gpus if hardware else 0, expected.counts.get(gpu_health.COUNT, 0) if expected else 0)

    def run(self, view: NodeSnapshot, expected: ExpectedInventory | None, *, at_epilog: bool) -> list[DueFinding]:
        """Judge the latest readings, start the probes that are due, and return the findings to send."""
        timing, gpu_count, now_s = self._config.checks.timing, self.expected_gpus(expected), time.monotonic()

        def allowing_stalls(probe: str, result: ProbeResult, timeout_s: float) -> ProbeResult:
            return self._stalls.allow_for(probe, result, view.claims, time.time() - timeout_s, timing.stall_s)

        driver = gpu_health.judge_driver(view, gpu_count, timing)
        self.add_result("(driver)", allowing_stalls("(driver)", driver, self._config.agent.nvml_timeout_s))
        fabric = gpu_health.judge_fabric(view, gpu_count, timing, has_joined=self._has_joined_fabric)
        self.add_result("(fabric)", fabric)
        self._has_joined_fabric |= bool(view.gpus) and all(gpu.fabric == "ready" for gpu in view.gpus)
        self.add_result("(gpus)", gpu_health.judge_gpus(view, gpu_count, timing), at_epilog=at_epilog)
        for probe, result, is_for_epilog in self.runner.collect(now_s):
            self.add_result(probe.name, allowing_stalls(probe.name, result, probe.timeout_s), at_epilog=is_for_epilog)
        if view.read_at:
            self.runner.start_due(expected, now_s, is_idle=not view.claims)
        return list(self.faults.findings(view, time.time(), now_s))

    def is_checked(self, expected: ExpectedInventory | None) -> bool:
        """Whether every enforced check has a firm result, so that no open fault means a healthy node."""
        unsure = (self._checks.keys() - self._conclusive) | self.runner.not_compared_with(expected)
        checks = self.faults.unconfirmed_checks().union(*(self._checks[probe] for probe in unsure))
        return expected is not None and not any(map(self.is_enforced, checks))

    def inventory_to_report(self, expected: ExpectedInventory | None) -> Inventory | None:
        """What the probes have counted, or None if the watchdog already expects all of it."""
        inventory = {key: count for part in self._inventories.values() for key, count in part.items()}
        if expected and all(count <= expected.counts.get(key, 0) for key, count in inventory.items()):
            return None
        return inventory


class Monitor:
    def __init__(self, daemon: Daemon, caps: NodeCaps, steps: NodeSteps) -> None:
        config, node = daemon.config, caps.name
        self._daemon = daemon
        self._caps = caps
        self._node = node
        self._boot_id = for_node(config.agent.boot_id_file, node).read_text().strip()
        self._lock = threading.Lock()
        self._config: Config | None = None
        self._modes = config.possible_modes("watchdog", node)

        self._log_path = for_node(config.agent.kernel_log, node)
        self.kernel_log = KernelLog(self._log_path, daemon.run_dir / "kernel-log.json", self._boot_id)
        self._logged_faults = LoggedFaults(node)

        self._checks = NodeChecks(node, config)
        self._history = GpuHistoryFile(daemon.run_dir, self._boot_id)
        self._probes = ProbeCatalog(caps, self._history, lambda: self._checks.expected_gpus(self.heartbeats.expected))
        self._checked_view = NodeSnapshot()
        self._inventory_file = inventory_file(daemon.run_dir)
        self._new_view_s = -math.inf
        self.resetter = Resetter(caps, self._history, daemon)
        self._scripts = EndedScripts()
        self._stranded = StrandedSteps(steps)

        first = Heartbeat(node=node, boot_id=self._boot_id, is_goodbye=self.is_off)
        self.heartbeats = HeartbeatSender(first, lambda: daemon.config.watchdog.pulse_s)
        self._outbox = Outbox(daemon, self.heartbeats, self._log_path)

    @property
    def is_off(self) -> bool:
        return self._modes == {"off"}

    def may_act(self) -> bool:
        """Whether the watchdog enforces on this node, in any of its partitions."""
        return "enforce" in self._modes

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Say goodbye first, so that the watchdog does not take the silence for a dead node."""
        self.heartbeats.is_leaving = True
        self._outbox.sender.send_goodbye()
        try:
            self._probes.close()
            yield
        finally:
            self._outbox.sender.wait_for_goodbye(1.0)

    def update(self, *, at_epilog: bool = False) -> None:
        """Deal with whatever is new, and send its findings. It never waits for NVML or a probe."""
        with self._lock:
            config, view = self._daemon.config, self._caps.view
            if config is not self._config:
                self._config, self._modes = config, config.possible_modes("watchdog", self._node)
                self._checks.configure(config, [] if self.is_off else self._probes.probes_for(config))
            # The log first: its line says more than NVML's reading of the same fault.
            findings = self._read_log(config, view)
            if self.is_off:
                self.heartbeats.update(Heartbeat(node=self._node, boot_id=self._boot_id, is_goodbye=True))
            else:
                findings += self._run_checks(config, view, at_epilog)
            for due in findings:
                self._send(due)
            self.kernel_log.commit()
            self._outbox.collect_if_due(view, self._checks.diagnostics)
            if (stranded := self.heartbeats.stranded) and self.may_act():
                self._stranded.end_empty(*stranded)

    def _send(self, due: DueFinding) -> None:
        time_s = monotonic_of(due.finding.time)
        finding = replace(due.finding, boot_id=self._boot_id, time_s=time_s)
        if finding.action == "requeue":
            finding = replace(finding, ended_jobs=self._scripts.before(time_s, is_probed=finding.check != KERNEL_LOG))
        self._outbox.sender.post(finding)
        if due.is_first and finding.action != "ignore" and self._outbox.diagnose_soon(finding):
            self._checks.runner.read_hardware_again()

    def follow_scripts(self, spool: Path) -> None:
        with self._lock:
            self._scripts.update(spool, (claim.usage for claim in self._caps.view.claims), time.monotonic())

    def check_at_epilog(self, job_id: int, began_s: float) -> None:
        """Read the log to its end, and run the quick probes."""
        self.update(at_epilog=True)
        with self._lock:
            is_idle = all(claim.usage.job_id == job_id for claim in self._caps.view.claims)
            runs = self._checks.runner.start_for_epilog(self.heartbeats.expected, time.monotonic(), is_idle=is_idle)
        for run in runs:
            until_s = min(began_s + run.probe.epilog_wait_s, run.began_s + run.probe.timeout_s)
            run.thread.join(max(0, until_s - time.monotonic()))
        self.update(at_epilog=True)

    def awaits_fabric(self) -> bool:
        """Whether it is still unknown if CUDA can start here. A driver that fails shows nothing of the fabric."""
        with self._lock:
            is_judged = self._checked_view.has_started
            unsure = self._checks.faults.unconfirmed_checks() & {"fabric", "nvml"} if is_judged else {"fabric"}
            return self.may_act() and self._checks.is_enforced("fabric") and any(map(self._checks.is_enforced, unsure))

    def wait_for_receipts(self, until_s: float) -> None:
        """The watchdog confirms a finding once it has acted on it. Where it may not act, nobody waits."""
        if self.may_act():
            self._outbox.wait_for_receipts(self._checks.is_enforced, until_s)

    def _read_log(self, config: Config, view: NodeSnapshot) -> list[DueFinding]:
        """While the check is off its lines are passed over, so that turning it on replays nothing."""
        is_on = not self.is_off and KERNEL_LOG not in config.checks.off
        try:
            lines = self.kernel_log.read()
            self._checks.add_result(KERNEL_LOG, ProbeResult(is_conclusive=self.kernel_log.is_at_end))
        except OSError as error:
            failure = f"cannot read the kernel log {self._log_path}: {error.strerror}; correct [agent] kernel_log"
            lines = []
            if is_on:
                self._checks.add_result(KERNEL_LOG, inconclusive(cannot_tell(KERNEL_LOG, failure)))
                self._daemon.log_error(SlurmPowerError(failure))
        return self._logged_faults.findings(lines, view, time.time(), config.kernel_log.actions) if is_on else []

    def _run_checks(self, config: Config, view: NodeSnapshot, at_epilog: bool) -> list[DueFinding]:
        expected, now_s = self.heartbeats.expected, time.monotonic()
        if view is not self._checked_view:
            self._checked_view, self._new_view_s = view, now_s
            self._history.note(view)
        if expected:
            self._inventory_file.save(expected.counts)
        order, self.heartbeats.reset_order = self.heartbeats.reset_order, None
        if order and self.may_act() and "reset" in config.watchdog.remedies:
            self.resetter.follow_order(order)
        findings = self._checks.run(view, expected, at_epilog=at_epilog)
        is_fresh = now_s - self._new_view_s < config.agent.interval_s + 2 * config.agent.nvml_timeout_s
        # Before the findings are posted, so that no heartbeat that calls the node well can follow them.
        self.heartbeats.update(self._heartbeat(view, expected, is_fresh=is_fresh))
        return findings

    def _heartbeat(self, view: NodeSnapshot, expected: ExpectedInventory | None, *, is_fresh: bool) -> Heartbeat:
        reset_at, reset_s = self._history.reset_times()
        return Heartbeat(
            node=self._node,
            boot_id=self._boot_id,
            faults=self._checks.faults.open_keys(self._checks.is_enforced),
            is_checked=is_fresh and self._checks.is_checked(expected),
            gpu_uuids=tuple(gpu.uuid for gpu in view.known_gpus if gpu.uuid),
            runs=tuple((c.usage.job_id, c.usage.attempt, c.gpu_indices(view.known_gpus)) for c in view.claims),
            past_runs=view.past_runs,
            ended_runs=self._scripts.ended_runs(),
            reset_at=reset_at,
            reset_s=reset_s,
            baseline=expected.revision if expected else "",
            shape=self._checks.inventory_to_report(expected),
        )
