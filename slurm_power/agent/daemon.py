"""The agent's process, and its Unix socket, on which the hooks and `slurm-power reset` make their requests.

Each task has its own thread, so that a hung NVML call never delays a kernel log line.
"""

import contextlib
import ctypes
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from slurm_power.agent import last_good
from slurm_power.agent.caps.claims import job_id_in
from slurm_power.agent.caps.node import NodeCaps, NodeSnapshot
from slurm_power.agent.caps.unclaimed_jobs import UnclaimedJobs
from slurm_power.agent.health.isolation import IsolationGuard, PeerProber, Suspension
from slurm_power.agent.health.missed_jobs import MissedJobs, SkippedPrologs
from slurm_power.agent.health.monitor import Monitor
from slurm_power.agent.health.old_runs import OldRuns
from slurm_power.agent.hook import DONE, REQUEST_VERSION, SOCKET_NAME
from slurm_power.agent.run_notes import parse_variables
from slurm_power.agent.steps import NodeSteps
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import write_atomically
from slurm_power.service.daemon import Daemon, watch_plugin
from slurm_power.service.metrics import PREFIX
from slurm_power.slurm.records import SlurmError
from slurm_power.wire.messages import Lease, decode, encode
from slurm_power.wire.sockets import Link, Wakeup, wait


def _gauge(name: str, about: str, values: float | Mapping[int, float | None]) -> str:
    """By hand, since prometheus-client would add 3 MB to the agent. A mapping has a value for each GPU."""
    rows = {f'{{gpu="{gpu}"}}': each for gpu, each in values.items()} if isinstance(values, Mapping) else {"": values}
    name = PREFIX + name
    samples = "".join(f"{name}{labels} {float(value)}\n" for labels, value in rows.items() if value is not None)
    return f"# HELP {name} {about}\n# TYPE {name} gauge\n{samples}"


def _metrics(view: NodeSnapshot) -> Iterator[str]:
    yield _gauge("agent_pass_timestamp_seconds", "When it last checked the limits.", view.read_at)
    if not (view.nvml_error and view.nvml_error.kind == "paused"):
        yield _gauge("agent_nvml_up", "1 if NVML answered then.", view.nvml_error is None)
    yield _gauge("agent_leases", "The dimmerds whose leases it holds.", len(view.lease_hosts))
    yield _gauge("agent_gpu_draw_watts", "The GPU's draw.", {gpu.index: gpu.draw_w for gpu in view.gpus})
    yield _gauge("agent_gpu_limit_watts", "Its limit, as read back.", {gpu.index: gpu.limit_w for gpu in view.gpus})
    reports = zip(view.gpus, view.report.gpus, strict=True) if view.report else ()
    caps_w = {gpu.index: report.cap_w for gpu, report in reports if gpu.limit_w is not None}
    yield _gauge("agent_gpu_cap_watts", "The limit that it would have without dimmerd.", caps_w)


class MetricsFile:
    """For node-exporter's textfile collector."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "slurm-power.prom"
        self._due_s = -math.inf

    def follow(self, view: NodeSnapshot, *, is_wanted: bool) -> None:
        if view.read_at and time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + 10
            if is_wanted:
                write_atomically(self._path, "".join(_metrics(view)).encode(), mode=0o644)
            else:
                self.remove()

    def remove(self) -> None:
        """Or node-exporter would go on serving its last figures."""
        self._path.unlink(missing_ok=True)


_BUSY_LOG_S = 0.2  # so that a storm is read in batches; a log that is a file is always polled this often
_QUIET_LOG_S = 0.5
_EPILOG_S = 4.0  # The hook gives up on us after 6 s.
_JOBS_POLL_S = 0.5
_HOLD_SLURMD_S = 240.0  # until a driver that hangs from boot is reported; TimeoutStartSec in the unit allows for it
_ASK_SLURM_AGAIN_S = 3.0
_M_ARENA_MAX = -8
_MAX_REQUEST_BYTES = 2**20


def _call_glibc(name: str, *arguments: int) -> None:
    """For calls that only save memory, and that other C libraries lack."""
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


class HookServer:
    def __init__(self, run_dir: Path, handle: Callable[[str, Mapping[str, str]], bytes]) -> None:
        """`handle` takes a request's kind and variables, and returns the response."""
        self._handle = handle
        self.path = run_dir / SOCKET_NAME
        self.path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        folder = os.open(run_dir, os.O_PATH)
        self._listener.bind(f"/proc/self/fd/{folder}/{SOCKET_NAME}")  # A path may have only 107 bytes.
        os.close(folder)
        self.path.chmod(0o600)  # Before listen(), so that nobody else can ever connect.
        self._listener.listen(128)

    def serve_one(self) -> float:
        """Wait for a request. If this fails, the hook gets no confirmation and does the work itself."""
        connection, _ = self._listener.accept()
        with connection, connection.makefile("rb") as stream:
            connection.settimeout(2)
            if not (request := stream.read(_MAX_REQUEST_BYTES)):
                return 0  # Somebody only checked that we are here.
            version, kind, *variables = [*request.split(b"\0"), b""]
            is_cut = len(request) == _MAX_REQUEST_BYTES  # What is missing may be the account that bounds its cap.
            if is_cut or version != REQUEST_VERSION or kind not in (b"prolog", b"epilog", b"reset"):
                raise SlurmPowerError("a hook sent a request that this agent cannot read; restart the agent")
            respond = partial(self._respond, connection.dup(), kind.decode(), parse_variables(variables))
        if kind == b"prolog":
            respond()
        else:  # It may take long, and other hooks must not wait behind it.
            threading.Thread(target=respond, daemon=True).start()
        return 0

    def _respond(self, connection: socket.socket, kind: str, variables: Mapping[str, str]) -> None:
        with connection, contextlib.suppress(OSError):  # The caller may have given up on us.
            connection.sendall(self._handle(kind, variables))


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
        _call_glibc("mallopt", _M_ARENA_MAX, 1)  # Before any thread starts, or each gets a heap of its own.
        self._node = node
        self._daemon = Daemon("agent", config_path, node)
        self._saved_config: Config | None = None
        self._metrics = MetricsFile(self._daemon.run_dir)
        self._log_sources: list[SimpleNamespace] = []
        self._hook_lock = threading.Lock()  # so that a crowd of epilogs queues here, and not at the node's file lock

    def run(self) -> None:
        daemon = self._daemon
        with daemon.running():
            steps = NodeSteps(self._node, daemon.run_dir)
            self._caps = NodeCaps(self._node, lambda: daemon.config, daemon.record)
            self._monitor = Monitor(daemon, self._caps, steps)
            heartbeats = self._monitor.heartbeats
            suspension = Suspension(daemon.run_dir, steps, daemon.record)
            guard = IsolationGuard(daemon, heartbeats, suspension, self._monitor.may_act)
            old_runs = OldRuns(daemon, heartbeats, suspension, guard)
            # A thread for each, so that no name server or Slurm command can delay a suspension.
            for cycle in (guard.arm, guard.probe, guard.keep_suspended, old_runs.update, PeerProber(heartbeats).probe):
                daemon.repeat_on_thread(cycle.__name__, cycle, retry_s=1)

            self._power = _PowerLoop(daemon, self._caps)
            self._unclaimed = UnclaimedJobs(self._caps, daemon)
            self._missed = MissedJobs(self._node, lambda: daemon.config, daemon.state_dir)
            self._skipped = SkippedPrologs(daemon)
            daemon.attempt(lambda: self._missed.clear_at_boot(may_act=self._monitor.may_act()))
            hooks = HookServer(daemon.run_dir, self._handle_request)
            daemon.attempt(self._power.cycle)  # So that the GPUs are known before the first log line is read.
            for cycle in (self._power.cycle, hooks.serve_one, self._sweep):
                daemon.repeat_on_thread(cycle.__name__, cycle, retry_s=0.2)
            for cycle in (self._pick_up_jobs, self._clear_missed_jobs, self._start_empty_steps):
                daemon.repeat_on_thread(cycle.__name__, cycle, _ASK_SLURM_AGAIN_S)
            threading.Thread(target=self._read_slurmd_settings, daemon=True).start()
            threading.Thread(target=self._let_slurmd_start, daemon=True).start()
            watch_plugin(daemon)
            daemon.loop(self._watch_health, self._log_sources, is_healthy=self._power.is_running, is_ready=False)

            with self._monitor.leaving():
                daemon.attempt(old_runs.leave)
                hooks.path.unlink(missing_ok=True)
                self._caps.give_up_leases()
                self._caps.close()
            daemon.attempt(self._metrics.remove)

    def _let_slurmd_start(self) -> None:
        """slurmd's unit waits for ours, so that no job lands before the safe cap, or on GPUs that CUDA cannot start."""
        config, until_s = self._daemon.config, time.monotonic() + _HOLD_SLURMD_S
        is_dimmed = "enforce" in config.possible_modes("dimmer", self._node) and self._node in config.tree.feeds
        while time.monotonic() < until_s and not self._caps.view.claims:  # With a job here, slurmd is up already.
            if not (self._monitor.awaits_fabric() or (is_dimmed and not self._caps.view.has_started)):
                self._daemon.attempt(lambda: self._monitor.wait_for_receipts(time.monotonic() + _EPILOG_S))
                break
            time.sleep(0.05)
        self._daemon.notify_ready()

    def _handle_request(self, kind: str, variables: Mapping[str, str]) -> bytes:
        attempt, began_s = self._daemon.attempt, time.monotonic()
        if kind == "reset":
            return self._monitor.resetter.reset_by_hand(variables.get("GPU", "")).encode(errors="replace") or DONE
        if kind == "epilog" and not self._monitor.is_off:
            # While the job still has its claim, so that a finding names it.
            if not self._caps.view.nvml_error:  # If it has failed, asking again would only use up the time.
                with self._hook_lock:
                    attempt(self._caps.reconcile)
            attempt(lambda: self._monitor.check_at_epilog(job_id_in(variables), began_s))
        try:
            with self._hook_lock:
                self._missed.note_hook(kind, job_id_in(variables))
                self._caps.run_hook(kind, variables)
        except Exception as error:
            self._daemon.log_error(error)
            return b""
        finally:
            self._power.job_changed.wake()
        if kind == "epilog":  # The job is COMPLETING for as long as this takes, so the watchdog can still requeue it.
            attempt(lambda: self._monitor.wait_for_receipts(began_s + _EPILOG_S))
        return DONE

    def _sweep(self) -> float:
        self._caps.sweep()
        return self._daemon.config.agent.sweep_interval_s

    def _pick_up_jobs(self) -> float:
        if self._unclaimed.pick_up():
            self._power.job_changed.wake()
        return _JOBS_POLL_S

    def _clear_missed_jobs(self) -> float:
        heartbeats = self._monitor.heartbeats
        if (cleared := self._missed.clear(heartbeats.reply.missed_jobs)) != heartbeats.cleared_jobs:
            heartbeats.cleared_jobs = cleared
            heartbeats.send_now()
        return _JOBS_POLL_S

    def _start_empty_steps(self) -> float:
        self._skipped.start_empty_steps(self._missed.settings)
        return _JOBS_POLL_S

    def _read_slurmd_settings(self) -> None:
        """In every mode, since the next boot may be in another. Until slurmd is up, a node may have no slurm.conf."""
        while not self._missed.settings:
            try:
                self._missed.learn_settings()
            except SlurmError:
                time.sleep(_ASK_SLURM_AGAIN_S)

    def _save_config(self, config: Config) -> None:
        last_good.keep(self._daemon.run_dir, self._daemon.live.text)
        last_good.keep(self._daemon.state_dir, self._daemon.live.text, durable=True)
        self._saved_config = config
        _call_glibc("malloc_trim", 0)  # Reading a large config leaves megabytes of free pages.

    def _watch_health(self) -> float:
        config = self._daemon.config
        if config is not self._saved_config:
            self._daemon.attempt(lambda: self._save_config(config))
        self._monitor.update()
        if settings := self._missed.settings:
            self._monitor.follow_scripts(settings.spool_dir)
        self._daemon.attempt(lambda: self._metrics.follow(self._caps.view, is_wanted=config.metrics.agent_file))
        handle = self._monitor.kernel_log.handle
        self._log_sources[:] = [] if handle is None else [SimpleNamespace(handle=handle)]
        return _BUSY_LOG_S if handle is None else _QUIET_LOG_S
