"""The node's side of the watchdog: it follows the kernel log, has the probes run, and sends findings and heartbeats."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.agent.caps.node import NodeCaps, NodeSnapshot
from slurm_power.agent.health.checks import NodeChecks
from slurm_power.agent.health.diagnostics import DiagnosticsCollector
from slurm_power.agent.health.ended_scripts import EndedScripts
from slurm_power.agent.health.findings import DueFinding, LoggedFaults
from slurm_power.agent.health.heartbeat import HeartbeatSender, Outbox
from slurm_power.agent.health.kernel_log import KernelLog
from slurm_power.agent.health.reset import Resetter
from slurm_power.agent.health.stranded_steps import StrandedSteps
from slurm_power.agent.probes.catalog import ProbeCatalog
from slurm_power.agent.probes.gpu_history import GpuHistoryFile, inventory_file, monotonic_of
from slurm_power.agent.probes.runner import ExpectedInventory
from slurm_power.agent.probes.symptoms import ProbeResult, cannot_tell, inconclusive
from slurm_power.agent.steps import NodeSteps
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.service.daemon import Daemon
from slurm_power.wire.messages import Heartbeat

_GOODBYE_TIMEOUT_S = 1.0
_CHECK_EVERY_S = 1.5  # at the most; a new reading is checked at once


class _Checked(NamedTuple):
    """What the checks last ran on."""

    view: NodeSnapshot
    expected: ExpectedInventory | None
    log_result: ProbeResult
    at_s: float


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
        self._log_result = inconclusive()  # whether the log itself can be read
        self._logged_faults = LoggedFaults(node)

        self._checks = NodeChecks(node, config)
        self._history = GpuHistoryFile(daemon.run_dir, self._boot_id)
        self._probes = ProbeCatalog(caps, self._history, lambda: self._checks.expected_gpus(self.heartbeats.expected))
        self._checked: _Checked | None = None
        self._new_view_s = -math.inf
        self.resetter = Resetter(caps, self._history, daemon)
        self._scripts = EndedScripts()
        self._stranded = StrandedSteps(steps)

        self._goodbye = Heartbeat(node=node, boot_id=self._boot_id, is_goodbye=True)
        first = replace(self._goodbye, is_goodbye=self.is_off)
        self.heartbeats = HeartbeatSender(first, lambda: daemon.config.watchdog.pulse_s)
        self._outbox = Outbox(daemon, self.heartbeats)
        self._diagnostics = DiagnosticsCollector(node, self._log_path, self._outbox)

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
            self._outbox.sender.wait_for_goodbye(_GOODBYE_TIMEOUT_S)

    def update(self, *, at_epilog: bool = False) -> None:
        """Deal with whatever is new, and send its findings. It never waits for NVML or a probe."""
        with self._lock:
            config, view = self._daemon.config, self._caps.view
            if config is not self._config:
                self._configure(config)
            # The log first: its line says more than NVML's reading of the same fault.
            findings = self._read_log(config, view)
            if self.is_off:
                self.heartbeats.update(self._goodbye)
            elif at_epilog or self._are_checks_due(view):
                findings += self._run_checks(config, view, at_epilog)
            for due in findings:
                self._send(due)
            self.kernel_log.commit()
            self._diagnostics.collect_if_due(view, self._checks.diagnostics)
            if (stranded := self.heartbeats.stranded) and self.may_act():
                self._stranded.end_empty(*stranded)

    def _send(self, due: DueFinding) -> None:
        time_s = monotonic_of(due.finding.time)
        finding = replace(due.finding, boot_id=self._boot_id, time_s=time_s)
        if finding.action == "requeue":
            finding = replace(finding, ended_jobs=self._scripts.before(time_s, is_probed=finding.check != KERNEL_LOG))
        self._outbox.sender.post(finding)
        if due.is_first and finding.action != "ignore" and self._diagnostics.add(finding):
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
        with self._lock:
            is_judged = self._checked is not None and self._checked.view.has_started
            is_enforced = self.may_act() and self._checks.is_enforced("fabric")
            return is_enforced and (not is_judged or self._checks.awaits_fabric())

    def wait_for_receipts(self, until_s: float) -> None:
        """The watchdog confirms a finding once it has acted on it. Where it may not act, nobody waits."""
        if self.may_act():
            self._outbox.wait_for_receipts(self._checks.is_enforced, until_s)

    def _configure(self, config: Config) -> None:
        self._config, self._modes, self._checked = config, config.possible_modes("watchdog", self._node), None
        self._checks.configure(config, [] if self.is_off else self._probes.probes_for(config))

    def _read_log(self, config: Config, view: NodeSnapshot) -> list[DueFinding]:
        """While the check is off its lines are passed over, so that turning it on replays nothing."""
        is_on = not self.is_off and KERNEL_LOG not in config.checks.off
        try:
            lines = self.kernel_log.read()
            self._log_result = ProbeResult(is_conclusive=self.kernel_log.is_at_end)
        except OSError as error:
            failure = f"cannot read the kernel log {self._log_path}: {error.strerror}; correct [agent] kernel_log"
            lines, self._log_result = [], inconclusive(cannot_tell(KERNEL_LOG, failure))
            if is_on:
                self._daemon.log_error(SlurmPowerError(failure))
        return self._logged_faults.findings(lines, view, time.time(), config.kernel_log.actions) if is_on else []

    def _are_checks_due(self, view: NodeSnapshot) -> bool:
        last = self._checked
        if not last or time.monotonic() - last.at_s >= _CHECK_EVERY_S or self._checks.runner.has_results():
            return True
        return view is not last.view or last.expected != self.heartbeats.expected or last.log_result != self._log_result

    def _run_checks(self, config: Config, view: NodeSnapshot, at_epilog: bool) -> list[DueFinding]:
        last, expected, now_s = self._checked, self.heartbeats.expected, time.monotonic()
        if not last or view is not last.view:
            self._new_view_s = now_s
            self._history.note(view)
        if expected and (not last or expected != last.expected):
            inventory_file(self._daemon.run_dir).save(expected.counts)
        order, self.heartbeats.reset_order = self.heartbeats.reset_order, None
        if order and self.may_act() and "reset" in config.watchdog.remedies:
            self.resetter.follow_order(order)
        self._checked = _Checked(view, expected, self._log_result, now_s)
        self._checks.add_result(KERNEL_LOG, self._log_result)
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
            faults=self._checks.open_faults(),
            is_checked=is_fresh and self._checks.is_checked(expected),
            gpu_uuids=tuple(gpu.uuid for gpu in view.known_gpus if gpu.uuid),
            runs=tuple(
                (usage.job_id, usage.attempt, tuple(gpu.index for gpu in view.known_gpus if gpu.uuid in usage.gpus))
                for usage in (claim.usage for claim in view.claims)
            ),
            past_runs=view.past_runs,
            ended_runs=self._scripts.ended_runs(),
            reset_at=reset_at,
            reset_s=reset_s,
            baseline=expected.revision if expected else "",
            shape=self._checks.inventory_to_report(expected),
        )
