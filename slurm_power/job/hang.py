"""Tells a hang from slow work. Whatever cannot be read counts as work."""

import math
from typing import NamedTuple

from slurm_power.job.folder import Progress
from slurm_power.job.probe import Sampler
from slurm_power.job.readings import NodeReading, gpu_state, has_lost_tasks, is_idle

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

    def __init__(self, after_s: float, sampler: Sampler) -> None:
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
