"""Runs fences off the watchdog's own thread, and keeps their results."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.power import power_off
from slurm_power.slurm.moves import Moves
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.probe import probe

_AT_ONCE = 32
_LAST_PROBE_S = 0.5
# A fence that failed is tried again after this long, and a success is no proof for longer.
_RESULT_LASTS_S = 30.0


class FenceState(NamedTuple):
    ended_at: float | None = None
    error: str = ""


class _Run(NamedTuple):
    error: Future[str]
    called_off: threading.Event


def _has_woken(config: Config, node: str) -> bool:
    """The verdict is seconds old, and Slurm may have given the node new jobs since."""
    with suppress(SlurmError):
        if place := Moves(config.slurm.commands()).slurmd_addresses([node]).get(node):
            return probe(*place, _LAST_PROBE_S) == "answers"
    return False


def _fence(config: Config, node: str, called_off: threading.Event) -> str:
    if _has_woken(config, node):
        called_off.set()
    if called_off.is_set():
        return "it was called off"
    try:
        power_off(config, node, called_off)
    except SlurmPowerError as error:
        return str(error)
    return ""


class Fences:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._running: dict[str, _Run] = {}
        self._ended: dict[str, tuple[FenceState, float]] = {}

    def follow(self, config: Config, nodes: Collection[str]) -> None:
        """Fence these, and call off any others: a BMC that was out of reach often comes back with its node."""
        for node in self._running.keys() - set(nodes):
            self._running[node].called_off.set()
            if self._running[node].error.cancel():
                del self._running[node]
        for node in nodes:
            if node not in self._running and node not in self._ended:
                called_off = threading.Event()
                self._running[node] = _Run(self._pool.submit(_fence, config, node, called_off), called_off)

    def has_news(self) -> bool:
        return any(run.error.done() for run in self._running.values())

    def states(self) -> dict[str, FenceState]:
        now_s = time.monotonic()
        self._ended = {node: ended for node, ended in self._ended.items() if now_s - ended[1] < _RESULT_LASTS_S}
        for node in [node for node, run in self._running.items() if run.error.done()]:
            run = self._running.pop(node)
            if not (run.error.result() and run.called_off.is_set()):
                self._ended[node] = FenceState(time.time(), run.error.result()), now_s
        return {node: state for node, (state, _) in self._ended.items()} | dict.fromkeys(self._running, FenceState())
