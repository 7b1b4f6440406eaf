"""Collects the evidence for the vendor soon after a fault, since a reboot would lose it."""

import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from slurm_power import __version__
from slurm_power.agent.caps.node import View
from slurm_power.agent.health.kernel_log import last_lines
from slurm_power.agent.outbox import Outbox
from slurm_power.wire.messages import Diagnostics, Finding

_EVERY_S = 60.0
# For the lines that follow the first, and for the probes to read the hardware again.
_DELAY_S = 2.0
_LOG_LINES = 1000
_MAX_FINDINGS = 50
_MAX_FILE_BYTES, _MAX_BYTES = 200_000, 480_000


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def fitted(files: Mapping[str, str]) -> dict[str, str]:
    """Each keeps its end. The first files have the first claim on the room."""
    room, kept = _MAX_BYTES, {}
    for name, text in files.items():
        if size := min(room, _MAX_FILE_BYTES):
            data = text.encode(errors="replace")[-size:]
            kept[name], room = data.decode(errors="ignore"), room - len(data)
    return kept


class Dossiers:
    def __init__(self, node: str, log_path: Path, outbox: Outbox) -> None:
        self._node = node
        self._log_path = log_path
        self._outbox = outbox
        self._findings: list[Finding] = []
        self._told_ids: set[str] = set()
        self._due_s = math.inf
        self._collected_s = -math.inf
        self._thread: threading.Thread | None = None

    def note(self, finding: Finding) -> bool:
        """Return whether it opens a new dossier."""
        if finding.id in self._told_ids or len(self._findings) >= _MAX_FINDINGS:  # A storm's count is no new fault.
            return False
        self._findings.append(finding)
        self._due_s = min(self._due_s, max(time.monotonic() + _DELAY_S, self._collected_s + _EVERY_S))
        return len(self._findings) == 1

    def collect_if_due(self, view: View, notes: Mapping[str, str]) -> None:
        if time.monotonic() < self._due_s or (self._thread and self._thread.is_alive()):
            return
        findings, self._findings = self._findings, []
        self._told_ids = {finding.id for finding in findings}
        self._due_s, self._collected_s = math.inf, time.monotonic()
        self._thread = threading.Thread(target=self._collect, args=(findings, view, dict(notes)), daemon=True)
        self._thread.start()

    def _collect(self, findings: Sequence[Finding], view: View, notes: Mapping[str, str]) -> None:
        try:
            log = "".join(line + "\n" for line in last_lines(self._log_path, _LOG_LINES))
        except OSError as error:
            log = f"cannot read {self._log_path}: {error.strerror}\n"
        system, failure = os.uname(), view.nvml_error and str(view.nvml_error)
        files = {
            "findings.json": as_json(findings),
            "versions.txt": f"kernel {system.release} {system.version} {system.machine}\nslurm-power {__version__}\n",
            "gpus.json": as_json({"readings": view.gpus, "inventory": view.inventory, "error": failure}),
            "kernel.log": log,
            **notes,
        }
        self._outbox.drop_dossiers()
        self._outbox.courier.post(Diagnostics(node=self._node, time=time.time(), files=fitted(files)))
