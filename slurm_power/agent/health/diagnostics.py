"""Collects the evidence for the vendor soon after a fault, since a reboot would lose it."""

import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_power import __version__
from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.health.heartbeat import Outbox
from slurm_power.agent.health.kernel_log import last_lines
from slurm_power.agent.probes.symptoms import as_json
from slurm_power.wire.messages import Diagnostics, Finding

_MIN_GAP_S = 60.0
# For the lines that follow the first, and for the probes to read the hardware again.
_DELAY_S = 2.0
_LOG_LINES = 1000
_MAX_FINDINGS = 50
_MAX_FILE_BYTES, _MAX_BYTES = 200_000, 480_000


def fitted(files: Mapping[str, str]) -> dict[str, str]:
    """Cut the files to fit one message. Each keeps its end, and the first files get the room first."""
    room, kept = _MAX_BYTES, {}
    for name, text in files.items():
        if size := min(room, _MAX_FILE_BYTES):
            data = text.encode(errors="replace")[-size:]
            kept[name], room = data.decode(errors="ignore"), room - len(data)
    return kept


class DiagnosticsCollector:
    def __init__(self, node: str, log_path: Path, outbox: Outbox) -> None:
        self._node = node
        self._log_path = log_path
        self._outbox = outbox
        self._findings: list[Finding] = []
        self._due_s = math.inf
        self._collected_s = -math.inf
        self._thread: threading.Thread | None = None

    def add(self, finding: Finding) -> bool:
        """Return whether it is the first finding of the next collection."""
        if len(self._findings) >= _MAX_FINDINGS:
            return False
        self._findings.append(finding)
        self._due_s = min(self._due_s, max(time.monotonic() + _DELAY_S, self._collected_s + _MIN_GAP_S))
        return len(self._findings) == 1

    def collect_if_due(self, view: NodeSnapshot, probe_files: Mapping[str, str]) -> None:
        if time.monotonic() < self._due_s or (self._thread and self._thread.is_alive()):
            return
        findings, self._findings = self._findings, []
        self._due_s, self._collected_s = math.inf, time.monotonic()
        self._thread = threading.Thread(target=self._collect, args=(findings, view, dict(probe_files)), daemon=True)
        self._thread.start()

    def _collect(self, findings: Sequence[Finding], view: NodeSnapshot, probe_files: Mapping[str, str]) -> None:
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
        self._outbox.drop_diagnostics()
        self._outbox.sender.post(Diagnostics(node=self._node, time=time.time(), files=fitted(files)))
