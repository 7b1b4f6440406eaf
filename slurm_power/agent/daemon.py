"""The agent's process. Each task has its own thread, so that a hung NVML call never delays a kernel log line."""

import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from slurm_power.agent import last_good
from slurm_power.agent.caps.claims import job_id_in
from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.caps.unclaimed_jobs import UnclaimedJobs
from slurm_power.agent.health.isolation import IsolationGuard, PeerProber
from slurm_power.agent.health.missed_jobs import MissedJobs
from slurm_power.agent.health.monitor import Monitor
from slurm_power.agent.health.old_runs import OldRuns
from slurm_power.agent.health.skipped_prologs import SkippedPrologs
from slurm_power.agent.health.suspension import Suspension
from slurm_power.agent.hook_server import HookServer
from slurm_power.agent.metrics import MetricsFile
from slurm_power.agent.steps import NodeSteps
from slurm_power.config.schema import Config
from slurm_power.service.daemon import Daemon
from slurm_power.service.plugin_watch import watch_plugin
from slurm_power.slurm.records import SlurmError
from slurm_power.wire.messages import Lease, decode, encode
from slurm_power.wire.sockets import Link, Wakeup, wait

_BUSY_LOG_S = 0.2  # so that a storm is read in batches; a log that is a file is always polled this often
_QUIET_LOG_S = 0.5
# The hook gives up on us after 6 s.
_EPILOG_S = 4.0
_JOBS_POLL_S = 0.5
_HOLD_SLURMD_S = 240.0  # until a driver that hangs from boot is reported; TimeoutStartSec in the unit allows for it
_READY_POLL_S = 0.05
_ASK_SLURM_AGAIN_S = 3.0
_M_ARENA_MAX = -8


def _share_one_heap() -> None:
    """Call it before any thread starts. glibc would give each a heap of its own, which costs memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _return_free_pages() -> None:
    """Reading a large config leaves megabytes of them between the objects that last. Only glibc has this call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _Source(NamedTuple):
    handle: int


class _PowerLoop:
    """Reconciles on time, when a lease arrives and when one runs out, and reports to dimmerd."""

    def __init__(self, daemon: Daemon, caps: NodeCaps) -> None:
        controller = daemon.config.controller
        self.job_changed = Wakeup()
        self._daemon = daemon
        self._caps = caps
        self._links = {
            host: Link(host, controller.dimmerd_port, daemon.key, sends_often=True) for host in controller.hosts
        }
        self._reconciled_s = self._usage_sent_s = self._reported_s = -math.inf
        self._reported: object = None
        self._cycle_began_s = time.monotonic()

    def is_running(self) -> bool:
        """If the loop is stuck, nothing will apply the safe cap when a lease runs out."""
        settings = self._daemon.config.agent
        return time.monotonic() - self._cycle_began_s < settings.interval_s + 3 * settings.nvml_timeout_s

    def cycle(self) -> float:
        self._cycle_began_s = time.monotonic()
        config = self._daemon.config
        due_s = min(self._reconciled_s + config.agent.interval_s, self._caps.view.next_expiry_s or math.inf)
        wait([self.job_changed, *self._links.values()], max(0, due_s - time.monotonic()) + 0.001)
        leases = {host: decode(frames[-1], Lease) for host, link in self._links.items() for frames in link.receive()}
        now_s = time.monotonic()
        self.job_changed.clear_wakeup()
        if (leases or now_s >= due_s) and not self._daemon.stopping.is_set():
            send_usage = now_s - self._usage_sent_s >= config.agent.usage_interval_s
            self._reconciled_s = now_s
            if send_usage:
                self._usage_sent_s = now_s
            self._caps.reconcile(leases, send_usage=send_usage)
        self._report(config, now_s)
        return 0

    def _report(self, config: Config, now_s: float) -> None:
        if not (report := self._caps.view.report):
            return
        summary = [(gpu.job_ids, gpu.limit_w, gpu.mode) for gpu in report.gpus]
        # Early by half a step, so that a report is never a whole step late.
        is_due = now_s - self._reported_s >= config.dimmer.interval_s - config.agent.interval_s / 2
        if not is_due and summary == self._reported:
            return
        has_primary = False
        for host, link in self._links.items():
            is_to_standby = host != config.controller.hosts[0]
            if link.send(encode(replace(report, has_primary=has_primary, is_to_standby=is_to_standby))):
                self._reported_s, self._reported = now_s, summary
            has_primary |= host in self._caps.view.lease_hosts


class Agent:
    def __init__(self, config_path: Path, node: str) -> None:
        _share_one_heap()
        self._node = node
        self._daemon = Daemon("agent", config_path, node)
        self._saved_config: Config | None = None
        self._metrics = MetricsFile(self._daemon.run_dir)
        self._sources: list[_Source] = []
        self._hook_lock = threading.Lock()  # so that a crowd of epilogs queues here, and not at the node's file lock

    def run(self) -> None:
        daemon = self._daemon
        with daemon.running():
            steps = NodeSteps(self._node, daemon.run_dir)
            self._caps = NodeCaps(self._node, lambda: daemon.config, daemon.record)
            self._monitor = Monitor(daemon, self._caps, steps)
            old_runs = self._start_isolation_guard(steps)
            self._power = _PowerLoop(daemon, self._caps)
            self._unclaimed = UnclaimedJobs(self._caps, lambda: daemon.config, daemon.record)
            self._missed = MissedJobs(self._node, lambda: daemon.config, daemon.state_dir)
            self._try(lambda: self._missed.clear_at_boot(may_act=self._monitor.may_act()))
            self._hooks = HookServer(daemon.run_dir, self._monitor.resetter.reset_by_hand)

            daemon.attempt(self._power.cycle)  # So that the GPUs are known before the first log line is read.
            skipped = SkippedPrologs(self._node, lambda: daemon.config, self._caps.run_dir)
            self._repeat_in_threads(
                self._power.cycle,
                self._serve_hook,
                self._sweep,
                partial(self._follow_jobs, self._pick_up_jobs),
                partial(self._follow_jobs, self._clear_missed),
                partial(self._follow_jobs, lambda: skipped.start_empty_steps(self._missed.settings)),
                retry_s=0.2,
            )
            threading.Thread(target=self._read_slurmd_settings, daemon=True).start()
            threading.Thread(target=self._let_slurmd_start, daemon=True).start()
            watch_plugin(daemon)
            daemon.loop(self._watch_health, self._sources, is_healthy=self._power.is_running, is_ready=False)

            with self._monitor.leaving():
                daemon.attempt(old_runs.leave)
                self._hooks.close()
                self._caps.give_up_leases()
                self._caps.close()
            self._try(self._metrics.remove)

    def _start_isolation_guard(self, steps: NodeSteps) -> OldRuns:
        """Each part has a thread of its own, so that no name server or Slurm command can delay a suspension."""
        daemon, heartbeats = self._daemon, self._monitor.heartbeats
        suspension = Suspension(daemon.run_dir, steps, daemon.record)
        guard = IsolationGuard(daemon, heartbeats, suspension, self._monitor.may_act)
        old_runs = OldRuns(daemon, heartbeats, suspension, guard)
        peers = PeerProber(heartbeats)
        self._repeat_in_threads(guard.arm, guard.probe, guard.keep_suspended, old_runs.update, peers.probe, retry_s=1.0)
        return old_runs

    def _let_slurmd_start(self) -> None:
        """slurmd's unit waits for ours, so that no job lands before the safe cap, or on GPUs that CUDA cannot start."""
        until_s = time.monotonic() + _HOLD_SLURMD_S
        is_dimmed = "enforce" in self._daemon.config.possible_modes("dimmer", self._node)
        is_dimmed &= self._node in self._daemon.config.tree.feeds
        while time.monotonic() < until_s and not self._caps.view.claims:  # With a job here, slurmd is up already.
            if not (self._monitor.awaits_fabric() or (is_dimmed and not self._caps.view.has_started)):
                self._try(lambda: self._monitor.wait_for_receipts(time.monotonic() + _EPILOG_S))
                break
            time.sleep(_READY_POLL_S)
        self._daemon.notify_ready()

    def _repeat_in_threads(self, *cycles: Callable[[], float], retry_s: float) -> None:
        """Each cycle returns the time to sleep. After a failure, it is run again in `retry_s`."""

        def repeat(cycle: Callable[[], float]) -> None:
            while not self._daemon.stopping.is_set():
                sleep_s = self._daemon.attempt(cycle)
                self._daemon.stopping.wait(retry_s if sleep_s is None else sleep_s)

        for cycle in cycles:
            threading.Thread(target=repeat, args=(cycle,), daemon=True).start()

    def _serve_hook(self) -> float:
        self._hooks.serve_one(self._run_hook)
        return 0

    def _run_hook(self, kind: str, environment: Mapping[str, str]) -> bool:
        began_s = time.monotonic()
        if kind == "epilog":
            # While the job still has its claim, so that a finding names it.
            self._try(lambda: self._check_at_epilog(job_id_in(environment), began_s))
        with self._hook_lock:
            is_done = self._try(lambda: self._apply_hook(kind, environment))
        self._power.job_changed.wake()
        if kind == "epilog" and is_done:
            # The job is COMPLETING for as long as this takes, so the watchdog can still requeue it.
            self._try(lambda: self._monitor.wait_for_receipts(began_s + _EPILOG_S))
        return is_done

    def _apply_hook(self, kind: str, environment: Mapping[str, str]) -> None:
        self._missed.note_hook(kind, job_id_in(environment))
        self._caps.run_hook(kind, environment)

    def _follow_jobs(self, work: Callable[[], None]) -> float:
        return _JOBS_POLL_S if self._try(work) else _ASK_SLURM_AGAIN_S

    def _pick_up_jobs(self) -> None:
        if self._unclaimed.pick_up():
            self._power.job_changed.wake()

    def _clear_missed(self) -> None:
        heartbeats = self._monitor.heartbeats
        heartbeats.cleared_jobs = self._missed.clear(heartbeats.missed_jobs)

    def _read_slurmd_settings(self) -> None:
        """In every mode, since the next boot may be in another. Until slurmd is up, a node may have no slurm.conf."""
        while not self._daemon.stopping.is_set():
            with contextlib.suppress(SlurmError):
                self._missed.learn_settings()
                return
            self._daemon.stopping.wait(_ASK_SLURM_AGAIN_S)

    def _check_at_epilog(self, job_id: int, began_s: float) -> None:
        if self._monitor.is_off:
            return
        if not self._caps.view.nvml_error:  # If it has failed, asking again would only use up the time.
            with self._hook_lock:
                self._try(self._caps.reconcile)
        self._monitor.check_at_epilog(job_id, began_s)

    def _try(self, work: Callable[[], None]) -> bool:
        """Return whether it worked. A failure is only logged."""
        try:
            work()
        except Exception as error:
            self._daemon.log_error(error)
            return False
        return True

    def _sweep(self) -> float:
        self._caps.sweep()
        return self._daemon.config.agent.sweep_interval_s

    def _save_config(self) -> None:
        last_good.keep(self._daemon.run_dir, self._daemon.live.text)
        last_good.keep(self._daemon.state_dir, self._daemon.live.text, durable=True)

    def _watch_health(self) -> float:
        config = self._daemon.config
        if config is not self._saved_config and self._try(self._save_config):
            self._saved_config = config
            _return_free_pages()
        self._monitor.update()
        if settings := self._missed.settings:
            self._monitor.follow_scripts(settings.spool_dir)
        self._try(lambda: self._metrics.follow(self._caps.view, is_wanted=config.metrics.agent_file))
        handle = self._monitor.kernel_log.handle
        self._sources[:] = [] if handle is None else [_Source(handle)]
        return _BUSY_LOG_S if handle is None else _QUIET_LOG_S
