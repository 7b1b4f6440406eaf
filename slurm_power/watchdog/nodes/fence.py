"""Runs fences off the watchdog's own thread, and keeps their results."""

import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.fence.power import power_off

_AT_ONCE = 32
# A fence that failed is tried again after this long, and a success is no proof for longer.
_RESULT_LASTS_S = 30.0


class FenceState(NamedTuple):
    ended_at: float | None = None
    error: str = ""


def _fence(config: Config, node: str) -> str:
    try:
        power_off(config, node)
    except SlurmPowerError as error:
        return str(error)
    return ""


class Fences:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._running: dict[str, Future[str]] = {}
        self._ended: dict[str, tuple[FenceState, float]] = {}

    def follow(self, config: Config, nodes: Collection[str]) -> None:
        """Fence these. One that still waits for its turn, and is no longer wanted, is dropped."""
        self._running = {node: run for node, run in self._running.items() if node in nodes or not run.cancel()}
        for node in nodes:
            if node not in self._running and node not in self._ended:
                self._running[node] = self._pool.submit(_fence, config, node)

    def has_news(self) -> bool:
        return any(run.done() for run in self._running.values())

    def states(self) -> dict[str, FenceState]:
        now_s = time.monotonic()
        self._ended = {node: ended for node, ended in self._ended.items() if now_s - ended[1] < _RESULT_LASTS_S}
        for node in [node for node, run in self._running.items() if run.done()]:
            error = self._running.pop(node).result()
            self._ended[node] = FenceState(time.time(), error), now_s
        return {node: state for node, (state, _) in self._ended.items()} | dict.fromkeys(self._running, FenceState())
