"""The `Smoother`: the program marks its gaps, one thread fills them with work, and another reads the GPU's power."""

import atexit
import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from slurm_power.job import api
from slurm_power.units import Amount, parse_amount

SLICE_S = 0.001
IDLE_SHARE = 0.1  # of a GPU's maximum; readings in long gaps make up for the guess
_CORRECTION_RANGE = (0.5, 2.0)  # A gap that has real work in it must not teach us to do nothing in the others.
_MIN_SIDE = 16
_FLOOR_RANGE_W = (10, 10_000)


def parse_floor(floor: str | float) -> Amount:
    """Watts, or a percentage of the GPU's maximum."""
    amount = parse_amount(str(floor))
    lowest = 100 * IDLE_SHARE if amount.is_percent else _FLOOR_RANGE_W[0]
    if not lowest < amount.value <= _FLOOR_RANGE_W[1]:
        raise ValueError(f"{amount} is no floor for one GPU; give watts like 500W, or over 10% and up to 100%")
    return amount


class Duty:
    """The share of a gap's time for which the matrices run. They are taken to draw the GPU's maximum."""

    def __init__(self, floor: Amount) -> None:
        self.floor = floor
        self._planned = _duty_for(floor.value / 100) if floor.is_percent else 0.0
        self._correction = 1.0
        self._floor_w = self._idle_w = 0.0

    @property
    def share(self) -> float:
        return min(1.0, self._planned * self._correction)

    def learn_limits(self, max_w: float, limit_w: float) -> None:
        self._floor_w = min(limit_w, self.floor.watts(max_w))
        self._idle_w = IDLE_SHARE * max_w
        self._planned = _duty_for(self._floor_w / max_w)

    def learn_draw(self, draw_w: float) -> None:
        """From a reading that lies wholly inside a gap."""
        if self._planned:
            wanted = self.share * (self._floor_w - self._idle_w) / max(draw_w - self._idle_w, 1)
            self._correction = min(max(wanted / self._planned, _CORRECTION_RANGE[0]), _CORRECTION_RANGE[1])


def _duty_for(share_of_max: float) -> float:
    return max(0.0, (share_of_max - IDLE_SHARE) / (1 - IDLE_SHARE))


class Slice:
    """Some products of square matrices that take about `SLICE_S` together. It starts tiny and follows the clock."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._work = float(_MIN_SIDE**3)

    def shape(self) -> tuple[int, int]:
        """The matrices' side, and how many products."""
        side = self._largest
        while side**3 > self._work:
            side //= 2
        return side, round(self._work / side**3)

    def took(self, seconds: float) -> None:
        # It grows slowly and shrinks fast: a slice that is too long delays the training.
        factor = min(max(SLICE_S / max(seconds, 1e-9), 0.5), 1.25)
        self._work = max(self._work * factor, _MIN_SIDE**3)


log = logging.getLogger(__name__)

_MAX_GAPS_AHEAD = 1000  # that the host has queued and the GPU has not reached
_READING_SPAN_S = 1.0  # NVML averages a GPU's draw over this time.
_READINGS_EVERY_S = 5.0  # outside long gaps
_CLOSE_TIMEOUT_S = 2.0


@dataclass
class _Gap:
    """Its ends are events in the program's stream: on a GPU, the host passes them long before the work does."""

    start: Any
    end: Any = None


class Smoother:
    """Make one on each rank, after choosing its GPU. A floor of None turns it off.

    Nothing but a bad argument raises: after any other failure it warns once, sets `failure`, and does nothing more.
    """

    def __init__(self, floor: str | float | None, *, device: object = None, longest_gap_s: float = 60.0) -> None:
        self.failure: str | None = None
        self.slices, self.busy_s = 0, 0.0
        self._longest_gap_s = longest_gap_s
        self._gaps: deque[_Gap] = deque(maxlen=_MAX_GAPS_AHEAD)
        self._open_gap: _Gap | None = None
        self._wakeup, self._stop = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._filling_since_s = math.inf
        self._is_limit_lowered = False
        if not longest_gap_s > 0:
            raise ValueError(f"longest_gap_s is {longest_gap_s!r}; give a number of seconds above 0")
        if floor is None:
            self._stop.set()
            return
        self._duty = Duty(parse_floor(floor))
        with self._catching_failures():
            self._start(device)

    @contextlib.contextmanager
    def gap(self) -> Iterator[None]:
        """Around code that leaves the GPU idle. Gaps may nest; mark them from one thread."""
        gap = None
        if self._open_gap is None and not self._stop.is_set():
            with self._catching_failures():
                if (start := self._matrices.mark()) is not None:
                    gap = self._open_gap = _Gap(start)
                    self._gaps.append(gap)
                    self._wakeup.set()
        try:
            yield
        finally:
            if gap:
                self._open_gap = None
                with self._catching_failures():
                    gap.end = self._matrices.mark() or gap.start

    def close(self) -> None:
        self._request_stop()
        atexit.unregister(self.close)
        for thread in self._threads:
            thread.join(_CLOSE_TIMEOUT_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, device: object) -> None:
        from slurm_power.job.smoother.matrices import Matrices  # PyTorch may be missing.

        self._matrices = Matrices(device)
        if not (self._matrices.uuid or self._duty.floor.is_percent):
            raise ValueError("a floor in watts needs a GPU; on the CPU give a percentage")
        self._slice = Slice(self._matrices.largest)
        api.is_dimmed()  # Its first call sets it up, which the program's thread must do.
        # A daemon thread that is inside PyTorch when Python ends aborts the process.
        atexit.register(self.close)
        duties = [self._fill_gaps, self._watch_power] if self._matrices.uuid else [self._fill_gaps]
        for duty in duties:
            thread = threading.Thread(target=self._catching_failures()(duty), name="slurm-power-smoother", daemon=True)
            thread.start()
            self._threads.append(thread)

    @contextlib.contextmanager
    def _catching_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._stop.is_set():
                self.failure = f"{type(error).__name__}: {error}"
                log.warning("slurm-power: the power smoother is off, and the job goes on without it: %s", self.failure)
            self._request_stop()

    def _request_stop(self) -> None:
        self._stop.set()
        self._wakeup.set()

    def _fill_gaps(self) -> None:
        self._matrices.enter_thread()
        while not self._stop.is_set():
            self._wakeup.wait()
            self._wakeup.clear()
            while self._gaps and not self._stop.is_set():
                gap = self._gaps.popleft()
                gap.start.synchronize()
                self._fill(gap)

    def _fill(self, gap: _Gap) -> None:
        # A gap that never ends is a hang, and a busy GPU would hide it from those who watch for one.
        deadline_s = time.monotonic() + self._longest_gap_s
        due_s = time.monotonic()
        while (now_s := time.monotonic()) < deadline_s and not self._stop.is_set():
            share = 0.0 if self._is_limit_lowered or api.is_dimmed() else self._duty.share
            if gap.end is not None and gap.end.query():
                break
            if not share:
                self._filling_since_s = math.inf
                time.sleep(SLICE_S)
            elif now_s < due_s:
                time.sleep(min(due_s - now_s, SLICE_S))
            else:
                self._filling_since_s = min(self._filling_since_s, now_s)
                # A rest that ran over is made up for, but not a long stall: that would be a swing of its own.
                due_s = max(due_s, now_s - SLICE_S) + self._run_slice() / share
        self._filling_since_s = math.inf

    def _run_slice(self) -> float:
        start_s = time.monotonic()
        self._matrices.multiply(*self._slice.shape())
        took_s = time.monotonic() - start_s
        self._slice.took(took_s)
        self.slices += 1
        self.busy_s += took_s
        return min(took_s, 2 * SLICE_S)  # The rest of a long one was spent waiting for Python's lock.

    def _watch_power(self) -> None:
        """In a thread of its own, since a reading takes longer than many slices."""
        from slurm_power.gpu.driver import Driver, NvmlUnavailableError  # Its libraries may be missing too.

        highest_limit_w, read_s = 0, -math.inf
        with contextlib.closing(Driver(None, timeout_s=30)) as driver:
            while not self._stop.is_set():
                since_s = self._filling_since_s
                is_settled = time.monotonic() - max(since_s, read_s) >= _READING_SPAN_S
                if is_settled or time.monotonic() - read_s >= _READINGS_EVERY_S:
                    try:
                        gpu = next((gpu for gpu in driver.read() if gpu.uuid == self._matrices.uuid), None)
                    except NvmlUnavailableError as error:
                        # The job itself can stall NVML for minutes. Nothing is filled while its limit is unknown.
                        self._is_limit_lowered = True
                        if error.kind not in ("hang", "starting") or self._stop.wait(_READING_SPAN_S):
                            raise
                        continue
                    if not (gpu and gpu.max_w and gpu.limit_w):
                        raise ValueError(f"NVML gives no power limit for {self._matrices.uuid}")
                    # This shows dimming even to a job that runs outside the wrapper.
                    highest_limit_w = max(highest_limit_w, gpu.limit_w)
                    self._is_limit_lowered = gpu.limit_w < highest_limit_w
                    self._duty.learn_limits(gpu.max_w, gpu.limit_w)
                    if is_settled and gpu.draw_w is not None and self._filling_since_s == since_s:
                        self._duty.learn_draw(gpu.draw_w)
                    read_s = time.monotonic()
                self._stop.wait(_READING_SPAN_S / 4)
