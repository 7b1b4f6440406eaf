"""Keeps the newest reading of every meter.

The reading is done in helper processes, so that it shares no interpreter lock with the caller's decisions, and a
library that crashes or hangs on a device's reply cannot take the caller with it.
"""

import contextlib
import math
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from slurm_power.config.meters import Meter
from slurm_power.meters.reading import MeterReading

METERS_PER_HELPER = 1000
LOGOUT_TIMEOUT_S = 5.0  # how long a stopping helper may take to close its Redfish sessions
BATCH_EVERY_S = 0.05  # An empty batch shows that the helper is alive.
_START_TIMEOUT_S = 30.0
_MAX_SILENCE_S = 10.0
_RESTART_DELAY_S = 1.0


class HelperConfig(msgspec.Struct):
    meters: dict[str, Any]
    period_s: float


class Poller:
    """`readings` and `errors` are replaced and never changed, so a caller may loop over them with no lock."""

    def __init__(self, meters: Mapping[str, Meter], interval_s: float) -> None:
        self.meters = meters
        self.interval_s = interval_s
        self.readings: dict[str, MeterReading] = {}  # the newest good one, by device
        self.errors: dict[str, str] = {}  # by device, while its latest poll has failed
        self._closed = threading.Event()
        self._lock = threading.Lock()
        helpers = math.ceil(len(meters) / METERS_PER_HELPER)
        for index in range(helpers):
            devices = list(meters)[index::helpers]
            threading.Thread(target=self._supervise_helper, args=(devices,), name="meters", daemon=True).start()

    def wait_for_all(self) -> None:
        """Wait until each meter has given a reading or an error. The meters' timeouts bound the wait."""
        while len(self.readings | self.errors) < len(self.meters) and not self._closed.is_set():
            time.sleep(BATCH_EVERY_S)

    def close(self) -> None:
        self._closed.set()

    def _supervise_helper(self, devices: list[str]) -> None:
        while not self._closed.is_set():
            try:
                self._run_helper(devices)
                cause = "ended"
            except TimeoutError:
                cause = "hung"
            except Exception as error:
                cause = f"failed ({getattr(error, 'strerror', None) or type(error).__name__})"
            self._store(dict.fromkeys(devices, f"the process that reads it {cause}; if this lasts, see the log"))
            self._closed.wait(_RESTART_DELAY_S)

    def _run_helper(self, devices: list[str]) -> None:
        meters = {device: self.meters[device].model_dump(mode="json", exclude_unset=True) for device in devices}
        argv = [sys.executable, "-P", "-m", "slurm_power.meters.helper"]
        connection, helper_end = socket.socketpair()
        with connection, connection.makefile("rb", buffering=2**18) as lines:
            with helper_end:  # In a session of its own, a terminal's Ctrl-C reaches only the caller.
                helper = subprocess.Popen(argv, stdin=helper_end.fileno(), start_new_session=True)
            try:
                connection.settimeout(_START_TIMEOUT_S)
                # Twice a cycle, so that every decision finds a reading that it has not seen.
                connection.sendall(msgspec.json.encode(HelperConfig(meters, self.interval_s / 2)) + b"\n")
                while not self._closed.is_set() and (line := lines.readline()):
                    connection.settimeout(_MAX_SILENCE_S)
                    self._store(msgspec.json.decode(line, type=dict[str, MeterReading | str]))
            finally:
                connection.shutdown(socket.SHUT_RDWR)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    helper.wait(LOGOUT_TIMEOUT_S if self._closed.is_set() else 0)
                helper.kill()
                helper.wait()

    def _store(self, results: Mapping[str, MeterReading | str]) -> None:
        good = {device: result for device, result in results.items() if isinstance(result, MeterReading)}
        bad = {device: result for device, result in results.items() if isinstance(result, str)}
        with self._lock:
            if results and not self._closed.is_set():
                self.readings = self.readings | good
                self.errors = {device: cause for device, cause in self.errors.items() if device not in good} | bad
