"""Tells a hang from slow work, by readings of a job's GPUs and processes. Whatever cannot be read counts as work."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from slurm_power.gpu.records import Gpu
from slurm_power.job.folder import Progress

if TYPE_CHECKING:
    from slurm_power.job.probe import Sampler

# Idleness is judged by power: a GPU that spins in a dead collective shows full utilization, yet draws little.
_IDLE_SHARE_OF_MAX = 0.25
# Some models rest near that line, or above it. They get this much room over their own resting draw.
_SPIN_SHARE_OF_MAX, _MAX_REST_SHARE_OF_MAX = 0.15, 0.45
_IDLE_SHARE_OF_LIMIT = 0.8  # One that is held at a low cap is working.
_BUSY_BYTES_PER_S = 50_000  # more than loggers and monitors read and write
_BUSY_CORES = 0.05

GpuState = Literal["idle", "busy", "unknown"]
RestingDraws = Mapping[int, float]  # what a GPU draws at rest, by its highest limit, which stands for its model


class GpuReading(Struct, frozen=True, array_like=True):
    draw_w: float | None = None
    energy_j: float | None = None
    limit_w: int | None = None
    max_w: int | None = None
    is_broken: bool = False
    utilization: int | None = None  # percent
    enforced_w: int | None = None  # It is below the limit where a BMC has set its own.

    @property
    def resting_draw_w(self) -> float | None:
        """Its draw, if it runs no kernel. A draw that is still falling from real work does not count."""
        is_low = self.draw_w is not None and self.draw_w <= _MAX_REST_SHARE_OF_MAX * (self.max_w or 0)
        return self.draw_w if self.utilization == 0 and is_low else None


class NodeReading(Struct, frozen=True, kw_only=True, tag="reading"):
    node: str = ""
    at_s: float  # on that node's monotonic clock
    gpus: list[GpuReading] | None  # None if they cannot be read
    processes: int = 0
    cpu_s: float = 0
    io_bytes: int = 0
    is_in_io: bool = False  # A process is waiting for a disk.
    tasks: dict[str, tuple[int, int]] = {}  # by step: its tasks that are alive here, and all that it began with


class StackPiece(Struct, frozen=True, tag="stacks"):
    node: str
    text: str


def choose_gpus(gpus: Sequence[Gpu], visible: str | None) -> list[GpuReading] | None:
    """Those that CUDA_VISIBLE_DEVICES names; for a MIG slice, its parent."""
    allowed = [gpu for gpu in gpus if not gpu.is_forbidden]
    chosen = allowed if not visible else [_find_gpu(name.strip(), allowed) for name in visible.split(",")]
    return [_gpu_reading(gpu) for gpu in chosen if gpu] if chosen and all(chosen) else None


def _gpu_reading(gpu: Gpu) -> GpuReading:
    is_broken, utilization = gpu.is_lost or bool(gpu.recovery_action), gpu.clocks.utilization if gpu.clocks else None
    return GpuReading(gpu.draw_w, gpu.energy_j, gpu.limit_w, gpu.max_w, is_broken, utilization, gpu.enforced_w)


def _find_gpu(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    if name.isdecimal():
        return gpus[int(name)] if int(name) < len(gpus) else None
    return next((gpu for gpu in gpus if name and (gpu.uuid.startswith(name) or name in gpu.mig_uuids)), None)


def _gpu_state(before: GpuReading, after: GpuReading, seconds: float, resting_w: RestingDraws) -> GpuState:
    if after.is_broken or after.draw_w is None or not after.max_w or not after.limit_w:
        return "unknown"
    draw_w = after.draw_w
    if before.energy_j is not None and after.energy_j is not None and seconds > 0:
        if after.energy_j < before.energy_j:
            return "unknown"
        draw_w = max(draw_w, (after.energy_j - before.energy_j) / seconds)  # The counter misses no burst.
    resting_draw_w = max(resting_w.get(after.max_w, 0), min(before.resting_draw_w or 0, after.resting_draw_w or 0))
    idle_w = max(_IDLE_SHARE_OF_MAX * after.max_w, resting_draw_w + _SPIN_SHARE_OF_MAX * after.max_w)
    return "idle" if draw_w <= min(idle_w, _IDLE_SHARE_OF_LIMIT * (after.enforced_w or after.limit_w)) else "busy"


def gpu_state(before: NodeReading, after: NodeReading, resting_w: RestingDraws) -> GpuState:
    """A job with no GPU has none that is busy."""
    if before.gpus is None or after.gpus is None or len(before.gpus) != len(after.gpus):
        return "unknown"
    seconds = after.at_s - before.at_s
    states = {_gpu_state(*pair, seconds, resting_w) for pair in zip(before.gpus, after.gpus, strict=True)}
    if "busy" in states:
        return "busy"
    return "unknown" if "unknown" in states else "idle"


def is_idle(
    before: Mapping[str, NodeReading], after: Mapping[str, NodeReading], resting_w: RestingDraws, *, counts_cpu: bool
) -> bool:
    if before.keys() != after.keys() or not any(reading.processes for reading in after.values()):
        return False
    for node, last in after.items():
        first = before[node]
        seconds = last.at_s - first.at_s
        has_io = last.is_in_io or abs(last.io_bytes - first.io_bytes) > _BUSY_BYTES_PER_S * seconds
        computes = counts_cpu and abs(last.cpu_s - first.cpu_s) > _BUSY_CORES * seconds
        if has_io or computes or gpu_state(first, last, resting_w) != "idle":
            return False
    return True


def has_lost_tasks(readings: Mapping[str, NodeReading]) -> bool:
    """Whether some step has fewer tasks alive than it began with."""
    alive: Counter[str] = Counter()
    started: dict[str, int] = {}
    for reading in readings.values():
        for step, (alive_here, in_step) in reading.tasks.items():
            alive[step] += alive_here
            started[step] = in_step
    return any(alive[step] < started[step] for step in alive)


def is_dimmed(reading: NodeReading, undimmed_w: int | None) -> bool:
    """All GPUs of a job get the same limit, so one node shows it. An unknown limit counts as dimmed."""
    if reading.gpus is None:
        return True
    return any(
        not (gpu.limit_w and gpu.max_w) or gpu.limit_w < min(undimmed_w or gpu.max_w, gpu.max_w) for gpu in reading.gpus
    )


_LOCAL_SAMPLES = 10  # of this node's GPUs, within one timeout
_BUSY_SAMPLES = 2  # in a row, before a program without the API counts as started
_GAP_FACTOR = 3


class Hang(NamedTuple):
    seconds: float
    has_lost_tasks: bool


class HangDetector:
    """A hang is a whole timeout with no progress and no work.

    This node's GPUs are sampled throughout. Probing all nodes costs a Slurm step, so that is done only after half the
    timeout has been quiet, and once more at its end, to compare.
    """

    def __init__(self, after_s: float, sampler: "Sampler") -> None:
        self._after_s, self._sampler = after_s, sampler
        self._last_progress: object = None
        self._busy_samples = 0
        self._lowest_resting_w: dict[tuple[int, int], float] = {}  # by a local GPU's index and highest limit
        self._resting_w: dict[int, float] = {}
        self.reset(-math.inf)

    def reset(self, now_s: float) -> None:
        self._quiet_since_s = self._sampled_s = now_s
        self._last_sample: NodeReading | None = None
        self._first_probe: tuple[float, dict[str, NodeReading]] | None = None

    def check(self, now_s: float, progress: Progress | None, output_bytes: int) -> Hang | None:
        has_steps = bool(progress and progress.steps)
        # Output counts as progress only without the API, which includes whatever the command runs after the program.
        is_stepping = has_steps and not (progress and progress.has_ended)
        latest = (progress, None if is_stepping else output_bytes)
        is_starting = progress is not None and not (progress.steps or progress.saves)
        if is_starting or (progress and progress.busy) or (has_steps and latest != self._last_progress):
            self.reset(now_s)
        elif latest != self._last_progress:
            self._note_activity(now_s)
        self._last_progress = latest
        timeout_s = max(self._after_s, _GAP_FACTOR * progress.longest_gap_s if progress else 0)
        if now_s - self._sampled_s >= timeout_s / _LOCAL_SAMPLES:
            self._sample_local_gpus(now_s)
            if not has_steps and self._busy_samples < _BUSY_SAMPLES:
                self._note_activity(now_s)
            elif now_s - self._quiet_since_s >= timeout_s / 2:
                return self._probe_all_nodes(now_s, timeout_s / 2, counts_cpu=not is_stepping)
        return None

    def back_off(self, hang: Hang, now_s: float) -> None:
        """The job goes on, so the next report is of a stretch twice as long."""
        self._after_s = 2 * hang.seconds
        self.reset(now_s)

    def _note_activity(self, now_s: float) -> None:
        self._quiet_since_s, self._first_probe = now_s, None

    def _sample_local_gpus(self, now_s: float) -> None:
        sample, lowest_w = self._sampler.local_gpus(), self._lowest_resting_w
        # The other nodes are first seen when they may already spin, so this node's GPUs stand for theirs.
        for index, gpu in enumerate(sample.gpus or ()):
            if gpu.resting_draw_w and gpu.max_w:
                lowest_w[index, gpu.max_w] = min(gpu.resting_draw_w, lowest_w.get((index, gpu.max_w), math.inf))
        # Of each model's GPUs, the one that rests highest comes last, and counts.
        self._resting_w = {max_w: draw_w for (_, max_w), draw_w in sorted(lowest_w.items(), key=lambda item: item[1])}
        state = gpu_state(self._last_sample or sample, sample, self._resting_w)
        self._last_sample, self._sampled_s = sample, now_s
        if self._busy_samples < _BUSY_SAMPLES:
            self._busy_samples = self._busy_samples + 1 if state == "busy" else 0
        if state != "idle":
            self._note_activity(now_s)

    def _probe_all_nodes(self, now_s: float, apart_s: float, *, counts_cpu: bool) -> Hang | None:
        if self._first_probe and now_s - self._first_probe[0] < apart_s:
            return None
        earlier, readings = self._first_probe, self._sampler.all_nodes()
        is_complete = self._sampler.is_complete(readings)
        if earlier and is_complete and is_idle(earlier[1], readings, self._resting_w, counts_cpu=counts_cpu):
            return Hang(now_s - self._quiet_since_s, has_lost_tasks(readings))
        if earlier:
            self._note_activity(now_s)
        else:
            self._first_probe = now_s, readings
        return None
