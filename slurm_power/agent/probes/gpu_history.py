"""What the agent remembers of each GPU in this boot: when it was reset, and the faults that only a reset ends."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.files import StateFile
from slurm_power.gpu.records import Gpu
from slurm_power.wire.messages import Inventory

# Of NVML's recovery actions. The driver clears 3 when peer traffic stops, and 5 when IMEX is back.
_ENDED_BY_A_RESET = (1, 2, 4, 6, 7)
_SAVE_S = 10.0  # while only the counters change


class GpuRecord(Struct, kw_only=True):
    """Times ending in `_at` are since the epoch, as a finding's is."""

    reset_at: float | None = None
    reset_s: float | None = None  # the same on the monotonic clock, which no leap of the other moves
    read_at: float = 0
    energy_j: float | None = None
    needs_reset: bool = False
    remap_pending_at: float | None = None  # when that was last seen
    uncorrected: int | None = None
    corrected: tuple[int, float] | None = None  # the count, and the monotonic time of that
    # By code: when the fault was seen, and the evidence.
    latched: dict[str, tuple[float, str]] = field(default_factory=dict, name="held")

    def note_reset(self, at: float, at_s: float) -> None:
        self.reset_at = max(at, self.reset_at or at)
        self.reset_s = max(at_s, self.reset_s or -math.inf)
        self.corrected = None
        self.latched = {code: seen for code, seen in self.latched.items() if seen[0] > at}

    def _rewind(self, now: float) -> None:
        """The clock has been set back. A reset that lay in the future would seem to clear every fault until then."""

        def moved(at: float) -> float:
            return min(now, at - (self.read_at - now)) if at > now else at

        self.reset_at = self.reset_at and moved(self.reset_at)
        self.remap_pending_at = self.remap_pending_at and moved(self.remap_pending_at)
        self.latched = {code: (moved(at), evidence) for code, (at, evidence) in self.latched.items()}
        self.read_at = now

    def note_reading(self, gpu: Gpu, now: float, now_s: float) -> bool:
        """Notice a reset by a restarted energy counter, or by the end of a call for one. Return whether it is news."""
        if now < self.read_at:
            self._rewind(now)
        needs_reset = gpu.is_lost or gpu.recovery_action in _ENDED_BY_A_RESET
        if gpu.error and not needs_reset:
            return False
        has_restarted = gpu.energy_j is not None and self.energy_j is not None and gpu.energy_j < self.energy_j
        is_news = has_restarted or needs_reset != self.needs_reset
        if has_restarted:
            # The counter tells how long ago. A fault since then must not pass for one that the reset has cleared.
            at = max(self.read_at, now - (gpu.energy_j or 0) / gpu.draw_w) if gpu.draw_w else now
            self.note_reset(at, now_s - (now - at))
        elif self.needs_reset and not needs_reset:
            self.note_reset(now, now_s)
        self.read_at, self.needs_reset = now, needs_reset
        if gpu.energy_j is not None:
            self.energy_j = gpu.energy_j
        return is_news


class GpuHistory(Struct, kw_only=True):
    """It is kept in the run folder, so that a restart of the agent forgets nothing and a reboot everything."""

    boot_id: str = ""
    gpus: dict[str, GpuRecord] = {}  # by UUID
    reset_ids: list[str] = []  # the last orders that were followed

    def of(self, uuid: str) -> GpuRecord:
        return self.gpus.setdefault(uuid, GpuRecord())

    def note(self, gpus: Iterable[Gpu], now: float, now_s: float) -> bool:
        """Return whether more than the counters has changed."""
        changes = [self.of(gpu.uuid).note_reading(gpu, now, now_s) for gpu in gpus if gpu.uuid]
        return any(changes)

    def reset_at(self) -> dict[str, float]:
        return {uuid: record.reset_at for uuid, record in self.gpus.items() if record.reset_at is not None}

    def reset_s(self) -> dict[str, float]:
        return {uuid: record.reset_s for uuid, record in self.gpus.items() if record.reset_s is not None}


def monotonic_of(at: float) -> float:
    return time.monotonic() - (time.time() - at)


def history_file(run_dir: Path) -> StateFile[GpuHistory]:
    return StateFile(run_dir / "gpus.json", GpuHistory, GpuHistory, durable=False)


def inventory_file(run_dir: Path) -> StateFile[Inventory]:
    """A copy of the inventory that the watchdog expects, for `doctor --hardware`."""
    return StateFile(run_dir / "baseline.json", Inventory, dict, durable=False)


class GpuHistoryFile:
    """The history, with its lock and its file. Any thread may call it."""

    def __init__(self, run_dir: Path, boot_id: str) -> None:
        self._file = history_file(run_dir)
        saved = self._file.load()
        self._history = saved if saved.boot_id == boot_id else GpuHistory(boot_id=boot_id)
        self._lock = threading.Lock()
        self._saved_s = -math.inf

    @contextmanager
    def editing(self) -> Iterator[GpuHistory]:
        with self._lock:
            yield self._history
            self._file.save(self._history)

    def note(self, view: NodeSnapshot) -> None:
        with self._lock:
            is_news = self._history.note(view.gpus, view.read_at, monotonic_of(view.read_at))
            if is_news or time.monotonic() - self._saved_s >= _SAVE_S:
                self._file.save(self._history)
                self._saved_s = time.monotonic()

    def reset_times(self) -> tuple[dict[str, float], dict[str, float]]:
        """By UUID: since the epoch, and on the monotonic clock."""
        with self._lock:
            return self._history.reset_at(), self._history.reset_s()

    def has_followed(self, reset_id: str) -> bool:
        return reset_id in self._history.reset_ids
