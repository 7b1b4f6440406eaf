"""What the agent sends the watchdog: heartbeats, findings, and evidence for the vendor, which a reboot would lose."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from slurm_power import __version__
from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.health.kernel_log import last_lines
from slurm_power.agent.probes.runner import ExpectedInventory
from slurm_power.agent.probes.symptoms import as_json
from slurm_power.history.spool import Spool
from slurm_power.service.daemon import Daemon
from slurm_power.wire import messages
from slurm_power.wire.messages import Diagnostics, Finding, HealthMessage, Heartbeat, HeartbeatReply, WireError, decode
from slurm_power.wire.spooled_sender import SpooledSender

log = logging.getLogger(__name__)

_STALE_S = 5.0  # A heartbeat that the monitor has not renewed for this long no longer vouches for the node.
_LATE_FACTOR = 1.5  # of the time between heartbeats
_MAX_SPOOL_READS = 100  # With no watchdog the spool grows, and an epilog must not read it all.
_COLLECT_GAP_S = 60.0
_COLLECT_DELAY_S = 2.0  # for the lines that follow the first, and for the probes to read the hardware again
_LOG_LINES, _MAX_FINDINGS = 1000, 50
_MAX_FILE_BYTES, _MAX_BYTES = 200_000, 480_000


class HeartbeatSender:
    """The next heartbeat and the last reply. The outbox's thread sends it, so it goes on whatever else hangs."""

    def __init__(self, first: Heartbeat, every_s: Callable[[], float]) -> None:
        self.expected: ExpectedInventory | None = None
        self.reset_order: HeartbeatReply | None = None
        self.stranded: tuple[dict[int, float], float] | None = None  # the reply's, and when it came
        self.reply = HeartbeatReply()  # the latest
        self.answered_s = -math.inf
        self.absences = 0  # how often the watchdog has had reason to think that this node was away
        # Other threads set these for the next heartbeat.
        self.is_leaving = False
        self.cleared_jobs: tuple[int, ...] = ()
        self.promise: messages.IsolationPromise | None = None
        self.unreachable: dict[str, bool] = {}
        self.send_now: Callable[[], None] = lambda: None  # The outbox replaces it.
        self._ticket = 1
        self._ticket_lock = threading.Lock()
        self._heartbeat = first
        self._every_s = every_s
        self._updated_s = -math.inf

    def new_ticket(self) -> int:
        """Send a heartbeat now. A reply with this ticket, or a later one, answers what has been set until now."""
        with self._ticket_lock:
            self._ticket = sequence = self._ticket + 1
        self.send_now()
        return sequence

    def is_answered(self, sequence: int = 0) -> bool:
        """Whether the watchdog is answering, and has seen that ticket."""
        return time.monotonic() - self.answered_s < _LATE_FACTOR * self._every_s() and self.reply.sequence >= sequence

    def update(self, heartbeat: Heartbeat) -> None:
        has_changed = heartbeat != self._heartbeat or self._is_stale()
        self._heartbeat, self._updated_s = heartbeat, time.monotonic()
        if has_changed:
            self.send_now()

    def _is_stale(self) -> bool:
        return time.monotonic() - self._updated_s > _STALE_S

    def current_heartbeat(self) -> tuple[Heartbeat, float]:
        is_watched, latest = not (self.is_leaving or self._is_stale()), self._heartbeat
        heartbeat = replace(
            latest,
            sequence=self._ticket,  # first, so that the rest is no older than it
            isolation_promise=self.promise,
            unreachable=self.unreachable,
            cleared_jobs=self.cleared_jobs,
            is_goodbye=latest.is_goodbye or self.is_leaving,
            is_checked=is_watched and latest.is_checked,
        )
        return heartbeat, self._every_s()

    def handle_reply(self, data: bytes) -> None:
        try:
            reply: HeartbeatReply = decode(data, HeartbeatReply)
        except WireError as error:
            log.error("dropped the watchdog's answer: %s", error)
            return
        if reply.baseline is not None:
            self.expected = ExpectedInventory(reply.revision, reply.baseline)
        if reply.reset_uuids and reply.reset_id:
            self.reset_order = reply
        if reply.was_silent or not set(reply.missed_jobs) <= set(self.reply.missed_jobs):
            self.absences += 1
        self.reply, self.answered_s = reply, time.monotonic()
        if reply.stranded:
            self.stranded = reply.stranded, time.monotonic()


def fitted(files: Mapping[str, str]) -> dict[str, str]:
    """Cut the files to fit one message. Each keeps its end, and the first files get the room first."""
    room, kept = _MAX_BYTES, {}
    for name, text in files.items():
        if size := min(room, _MAX_FILE_BYTES):
            data = text.encode(errors="replace")[-size:]
            kept[name], room = data.decode(errors="ignore"), room - len(data)
    return kept


class Outbox:
    """Findings and diagnostics wait in its spool until the watchdog confirms them."""

    def __init__(self, daemon: Daemon, heartbeats: HeartbeatSender, log_path: Path) -> None:
        hosts, port = daemon.config.controller.hosts, daemon.config.controller.watchdog_port
        # In the run folder, since a reboot makes a finding that was never delivered obsolete.
        self._spool = Spool(daemon.run_dir / "findings")
        self.sender = SpooledSender(self._spool, hosts, port, daemon.key, heartbeats).start()
        heartbeats.send_now = self.sender.send_heartbeat_now
        self._log_path = log_path
        self._to_diagnose: list[Finding] = []
        self._collect_s, self._collected_s = math.inf, -math.inf
        self._collector = threading.Thread()

    def diagnose_soon(self, finding: Finding) -> bool:
        """Return whether it is the first finding of the next collection."""
        if is_first := not self._to_diagnose:
            self._collect_s = max(time.monotonic() + _COLLECT_DELAY_S, self._collected_s + _COLLECT_GAP_S)
        self._to_diagnose = [*self._to_diagnose, finding][:_MAX_FINDINGS]
        return is_first

    def collect_if_due(self, view: NodeSnapshot, probe_files: Mapping[str, str]) -> None:
        if time.monotonic() >= self._collect_s and not self._collector.is_alive():
            arguments = self._to_diagnose, view, dict(probe_files)
            self._to_diagnose, self._collect_s, self._collected_s = [], math.inf, time.monotonic()
            self._collector = threading.Thread(target=self._collect, args=arguments, daemon=True)
            self._collector.start()

    def _collect(self, findings: list[Finding], view: NodeSnapshot, probe_files: Mapping[str, str]) -> None:
        try:
            log = "".join(line + "\n" for line in last_lines(self._log_path, _LOG_LINES))
        except OSError as error:
            log = f"cannot read {self._log_path}: {error.strerror}\n"
        system, failure = os.uname(), view.nvml_error and str(view.nvml_error)
        files = {
            "findings.json": as_json(findings),
            "versions.txt": f"kernel {system.release} {system.version} {system.machine}\nslurm-power {__version__}\n",
            "gpus.json": as_json({"readings": view.gpus, "inventory": view.known_gpus, "error": failure}),
            "kernel.log": log,
            **probe_files,
        }
        for name, message in self._unconfirmed():
            if isinstance(message, Diagnostics):  # The run folder is memory, so only the newest are kept.
                self._spool.remove(name)
        self.sender.post(Diagnostics(node=findings[0].node, time=time.time(), files=fitted(files)))

    def _unconfirmed(self) -> Iterator[tuple[str, HealthMessage]]:
        """From the spool itself, which also has what an earlier agent left."""
        for name in self._spool.names()[-_MAX_SPOOL_READS:]:
            with contextlib.suppress(WireError):
                yield name, decode(self._spool.read(name) or b"", HealthMessage)

    def wait_for_receipts(self, is_enforced: Callable[[str], bool], until_s: float) -> None:
        """Wait until the watchdog has confirmed the recent serious findings of enforced checks."""
        oldest = time.time() - messages.MAX_FINDING_AGE_S
        findings = ((name, message) for name, message in self._unconfirmed() if isinstance(message, Finding))
        names = {name for name, f in findings if f.action != "ignore" and f.time > oldest and is_enforced(f.check)}
        while any((self._spool.folder / name).exists() for name in names) and time.monotonic() < until_s:
            time.sleep(0.02)
