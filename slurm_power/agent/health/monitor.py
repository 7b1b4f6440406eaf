"""The node's side of the watchdog: it follows the kernel log, has the probes run, and sends findings and heartbeats."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from slurm_power.agent.caps.node import NodeCaps, View
from slurm_power.agent.health.diagnostics import Dossiers
from slurm_power.agent.health.ended_scripts import EndedScripts
from slurm_power.agent.health.heartbeat import Baseline, HeartbeatSender
from slurm_power.agent.health.isolation import IsolationGuard
from slurm_power.agent.health.job_processes import NodeSteps
from slurm_power.agent.health.kernel_log import KernelLog
from slurm_power.agent.health.log_findings import LogFindings
from slurm_power.agent.health.old_runs import OldRuns
from slurm_power.agent.health.reset import Resetter
from slurm_power.agent.health.stranded_steps import StrandedSteps
from slurm_power.agent.health.suspension import Suspension
from slurm_power.agent.health.witness import Witness
from slurm_power.agent.outbox import Outbox
from slurm_power.agent.probes.checker import Checker
from slurm_power.agent.probes.gpu_history import PastFile, baseline_file, monotonic_of
from slurm_power.agent.probes.probes import Probes
from slurm_power.agent.probes.symptoms import Outcome, doubt, inconclusive
from slurm_power.config.checks import KERNEL_LOG
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.service.daemon import Daemon
from slurm_power.wire.messages import Finding, Heartbeat

_GOODBYE_TIMEOUT_S = 1.0
_RETRY_S = 1.0
_STEP_S = 1.5  # at the most; a new reading brings one on sooner


class Monitor:
    def __init__(self, daemon: Daemon, caps: NodeCaps) -> None:
        config, node = daemon.config, caps.name
        self._daemon = daemon
        self._caps = caps
        self._node = node
        self._boot_id = for_node(config.agent.boot_id_file, node).read_text().strip()
        self._lock = threading.Lock()
        self._config: Config | None = None
        self._modes = config.possible_modes("watchdog", node)
        self._log_path = for_node(config.agent.kernel_log, node)
        self._log = KernelLog(self._log_path, daemon.run_dir / "kernel-log.json", self._boot_id)
        self._log_outcome = inconclusive()
        self._log_findings = LogFindings(node)
        self._checker = Checker(node, config)
        self._past = PastFile(daemon.run_dir, self._boot_id)
        self._probes = Probes(caps, self._past, lambda: self._checker.expected_gpus(self._heartbeats.baseline))
        self.resetter = Resetter(caps, self._past, daemon)
        steps = NodeSteps(node, daemon.run_dir)
        self._scripts = EndedScripts()
        self._stranded = StrandedSteps(steps)
        self._stepped: tuple[View, Baseline | None, Outcome] | None = None
        self._stepped_s = self._view_s = -math.inf
        self._goodbye = Heartbeat(node=node, boot_id=self._boot_id, is_goodbye=True)
        first = replace(self._goodbye, is_goodbye=self.is_off)
        self._heartbeats = HeartbeatSender(first, lambda: daemon.config.watchdog.pulse_s)
        self._outbox = Outbox(daemon, self._heartbeats)
        self._courier = self._outbox.courier
        self._dossiers = Dossiers(node, self._log_path, self._outbox)
        self._heartbeats.nudge = self._courier.nudge
        suspension = Suspension(daemon.run_dir, steps, daemon.record)
        guard = IsolationGuard(daemon, self._heartbeats, suspension, lambda: "enforce" in self._modes)
        self._old_runs = OldRuns(daemon, self._heartbeats, suspension, guard)
        for cycle in (guard.arm, guard.probe, guard.hold, self._old_runs.look, Witness(self._heartbeats).probe):
            threading.Thread(target=self._repeat, args=(cycle,), daemon=True).start()

    def _repeat(self, cycle: Callable[[], float]) -> None:
        """Each has a thread of its own, so that no name server or Slurm command can delay a suspension."""
        while not self._daemon.stopping.is_set():
            sleep_s = self._daemon.attempt(cycle)
            self._daemon.stopping.wait(_RETRY_S if sleep_s is None else sleep_s)

    @property
    def is_off(self) -> bool:
        return self._modes == {"off"}

    @property
    def heartbeats(self) -> HeartbeatSender:
        return self._heartbeats

    @property
    def log_handle(self) -> int | None:
        return self._log.handle

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Say goodbye first, so that the watchdog does not take the silence for a dead node."""
        self._heartbeats.is_leaving = True
        self._courier.begin_leaving()
        try:
            self._daemon.attempt(self._old_runs.leave)
            self._probes.close()
            yield
        finally:
            self._courier.finish_leaving(_GOODBYE_TIMEOUT_S)

    def look(self, *, at_epilog: bool = False) -> None:
        """Deal with whatever is new. It never waits for NVML or a probe."""
        with self._lock:
            config, view = self._daemon.config, self._caps.view
            if config is not self._config:
                self._configure(config)
            # The log first: its line says more than NVML's reading of the same fault.
            findings = self._read_log(config, view)
            if self.is_off:
                self._say(self._goodbye)
            elif at_epilog or self._has_news(view):
                findings += self._step(config, view, at_epilog)
            for finding, is_first in findings:
                self._courier.post(finding := self._stamped(finding))
                if is_first and finding.action != "ignore" and self._dossiers.note(finding):
                    self._checker.runner.hurry()
            self._log.commit()
            self._dossiers.collect_if_due(view, self._checker.notes)
            if (stranded := self._heartbeats.stranded) and "enforce" in self._modes:
                self._stranded.look(*stranded)

    def follow_scripts(self, spool: Path) -> None:
        with self._lock:
            self._scripts.look(spool, (claim.usage for claim in self._caps.view.claims), time.monotonic())

    def _stamped(self, finding: Finding) -> Finding:
        time_s, is_probed = monotonic_of(finding.time), finding.check != KERNEL_LOG
        ended = self._scripts.before(time_s, is_probed=is_probed) if finding.action == "requeue" else ()
        return replace(finding, boot_id=self._boot_id, time_s=time_s, ended_jobs=ended)

    def check_after(self, job_id: int, began_s: float) -> None:
        """At an epilog: read the log to its end, and run the quick probes."""
        self.look(at_epilog=True)
        with self._lock:
            is_idle = all(claim.usage.job_id == job_id for claim in self._caps.view.claims)
            runs = self._checker.runner.start_quick(self._heartbeats.baseline, time.monotonic(), is_idle=is_idle)
        for run in runs:
            until_s = min(began_s + run.probe.epilog_wait_s, run.began_s + run.probe.timeout_s)
            run.thread.join(max(0, until_s - time.monotonic()))
        self.look(at_epilog=True)

    def awaits_fabric(self) -> bool:
        with self._lock:
            is_judged = self._stepped is not None and self._stepped[0].has_started
            is_enforced = "enforce" in self._modes and self._checker.is_enforced("fabric")
            return is_enforced and (not is_judged or self._checker.awaits_fabric())

    def wait_for_receipts(self, until_s: float) -> None:
        """The watchdog confirms a finding once it has acted on it. Where it may not act, nobody waits."""
        if "enforce" in self._modes:
            self._outbox.wait_for_receipts(self._checker.is_enforced, until_s)

    def _configure(self, config: Config) -> None:
        self._config, self._modes, self._stepped = config, config.possible_modes("watchdog", self._node), None
        self._checker.configure(config, [] if self.is_off else self._probes.plan(config))

    def _read_log(self, config: Config, view: View) -> list[tuple[Finding, bool]]:
        """While the check is off its lines are passed over, so that turning it on replays nothing."""
        is_on = not self.is_off and KERNEL_LOG not in config.checks.off
        try:
            lines = self._log.read()
            self._log_outcome = Outcome(is_conclusive=self._log.is_at_end)
        except OSError as error:
            failure = f"cannot read the kernel log {self._log_path}: {error.strerror}; correct [agent] kernel_log"
            lines, self._log_outcome = [], inconclusive(doubt(KERNEL_LOG, failure))
            if is_on:
                self._daemon.complain(SlurmPowerError(failure))
        if not (is_on and (lines or self._log_findings.has_storms)):
            return []
        findings = self._log_findings.from_log(lines, view, time.time(), config.kernel_log.actions)
        return [(finding, True) for finding in findings]

    def _has_news(self, view: View) -> bool:
        if not self._stepped or time.monotonic() - self._stepped_s >= _STEP_S or self._checker.runner.has_news():
            return True
        return view is not self._stepped[0] or self._stepped[1:] != (self._heartbeats.baseline, self._log_outcome)

    def _step(self, config: Config, view: View, at_epilog: bool) -> list[tuple[Finding, bool]]:
        checker, baseline, now_s = self._checker, self._heartbeats.baseline, time.monotonic()
        if not self._stepped or view is not self._stepped[0]:
            self._view_s = now_s
            self._past.note(view)
        if baseline and (not self._stepped or baseline != self._stepped[1]):
            baseline_file(self._daemon.run_dir).save(baseline.shape)
        order, self._heartbeats.reset_order = self._heartbeats.reset_order, None
        if order and "enforce" in self._modes and "reset" in config.watchdog.remedies:
            self.resetter.follow(order)
        self._stepped, self._stepped_s = (view, baseline, self._log_outcome), now_s
        checker.take(KERNEL_LOG, self._log_outcome)
        findings = checker.step(view, baseline, at_epilog=at_epilog)
        is_fresh = now_s - self._view_s < config.agent.interval_s + 2 * config.agent.nvml_timeout_s
        # Before the findings are posted, so that no heartbeat that calls the node well can follow them.
        self._say(
            Heartbeat(
                node=self._node,
                boot_id=self._boot_id,
                faults=checker.faults(),
                is_checked=is_fresh and checker.is_checked(baseline),
                gpu_uuids=tuple(gpu.uuid for gpu in view.inventory if gpu.uuid),
                runs=tuple(
                    (usage.job_id, usage.attempt, tuple(gpu.index for gpu in view.inventory if gpu.uuid in usage.gpus))
                    for usage in (claim.usage for claim in view.claims)
                ),
                past_runs=view.past_runs,
                ended_runs=self._scripts.runs(),
                reset_at=self._past.reset_at(),
                reset_s=self._past.reset_s(),
                baseline=baseline.revision if baseline else "",
                shape=checker.new_shape(baseline),
            )
        )
        return findings

    def _say(self, heartbeat: Heartbeat) -> None:
        if self._heartbeats.update(heartbeat):
            self._courier.nudge()
