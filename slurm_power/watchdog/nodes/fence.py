"""Powers dead nodes off on other threads than the watchdog's loop, and keeps the results."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.power import power_off
from slurm_power.slurm.probe import probe
from slurm_power.slurm.records import SlurmError

_MAX_AT_ONCE = 32
_LAST_PROBE_TIMEOUT_S = 0.5
# A fence that failed is tried again after this long, and a success is no proof for longer.
_RESULT_LASTS_S = 30.0


class FenceState(NamedTuple):
    ended_at: float | None = None  # None while it is under way
    error: str = ""


def _has_woken(config: Config, node: str) -> bool:
    """Probe once more: the verdict is seconds old, and Slurm may have given the node new jobs since."""
    with suppress(SlurmError):
        if address := config.slurm.client().slurmd_addresses([node]).get(node):
            return probe(*address, _LAST_PROBE_TIMEOUT_S) == "answers"
    return False


def _fence(config: Config, node: str, cancelled: threading.Event) -> str:
    if _has_woken(config, node):
        cancelled.set()
    if cancelled.is_set():
        return "it was called off"
    try:
        power_off(config, node, cancelled)
    except SlurmPowerError as error:
        return str(error)
    return ""


class Fences:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_AT_ONCE)
        self._running: dict[str, tuple[Future[str], threading.Event]] = {}  # its error, and what cancels it
        self._ended: dict[str, tuple[FenceState, float]] = {}  # with the monotonic time of the end

    def follow(self, config: Config, nodes: Collection[str]) -> None:
        """Fence these nodes, and cancel all other fences: a BMC that was out of reach often returns with its node."""
        for node in self._running.keys() - set(nodes):
            error, cancelled = self._running[node]
            cancelled.set()
            if error.cancel():
                del self._running[node]
        for node in nodes:
            if node not in self._running and node not in self._ended:
                cancelled = threading.Event()
                self._running[node] = self._pool.submit(_fence, config, node, cancelled), cancelled

    def has_news(self) -> bool:
        """Whether a fence has ended since the last call of `states`."""
        return any(error.done() for error, _ in self._running.values())

    def states(self) -> dict[str, FenceState]:
        now_s = time.monotonic()
        self._ended = {n: (state, at_s) for n, (state, at_s) in self._ended.items() if now_s - at_s < _RESULT_LASTS_S}
        for node, (error, cancelled) in list(self._running.items()):
            if error.done():
                del self._running[node]
                if not (error.result() and cancelled.is_set()):
                    self._ended[node] = FenceState(time.time(), error.result()), now_s
        return {node: state for node, (state, _) in self._ended.items()} | dict.fromkeys(self._running, FenceState())
