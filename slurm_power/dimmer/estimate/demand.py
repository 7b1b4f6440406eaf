"""Learns how much each busy GPU would draw, from its recent readings. No I/O."""

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.fleet import UNHEARD, Fleet, Gpus, Memory
from slurm_power.dimmer.estimate.slopes import Slopes, is_pinned, pinned
from slurm_power.dimmer.model import NO_CURVE, Array, draw_at

# Below this share of its usual draw, a job is writing a checkpoint.
_DIP = 0.8
# A new job counts as loading until it draws this share of its GPU's maximum, or nears its limit.
_LOADED = 0.4
# No GPU averages this many times its maximum, so a higher reading is NVML's mistake.
_IMPOSSIBLE = 1.25
# A job's GPUs on one node are taken to draw the same while each reads within this share of their mean.
_ALIKE = 0.05


def peak_w(memory: Memory) -> Array:
    highest_w: Array = np.maximum(memory.peak_w, memory.old_peak_w)
    return highest_w


def seen_peak_w(memory: Memory) -> Array:
    """Without the peak that is only assumed for a new job."""
    return np.where(memory.is_first_period, np.maximum(memory.peak_w, memory.usual_w), peak_w(memory))


def learn(fleet: Fleet, slopes: Slopes, settings: Dimmer, elapsed_s: float) -> None:
    gpus, memory = Gpus(*map(np.ravel, fleet.gpus)), Memory(*map(np.ravel, fleet.memory))
    has_settled = np.repeat(fleet.nodes.has_settled > 0, fleet.gpus.mode.shape[1])
    np.minimum(gpus.draw_w, _IMPOSSIBLE * gpus.max_w, out=gpus.draw_w)
    _follow_limits(gpus, memory, slopes)
    draw_w = _pooled_w(fleet.gpus, _draw_w(gpus, memory, slopes, has_settled))
    memory.job_s[:] += elapsed_s
    started = _meet_jobs(gpus, memory, draw_w)
    for lane in (fleet.real, fleet.pretended):
        lane.is_new.put(started, True)
    is_working = _notice_dips(gpus, memory, draw_w, settings, elapsed_s)

    # Time stands still in a dip, so the peak is still there when the job comes back.
    passed_s = elapsed_s * (is_working & has_settled)
    # A job that has begun to draw more does not swing more for that.
    memory.usual_w[:] += np.maximum(0, draw_w - seen_peak_w(memory))
    memory.usual_w[:] += (draw_w - memory.usual_w) * np.minimum(1, passed_s / settings.memory_s)
    memory.period_s[:] += passed_s
    ended = np.flatnonzero(memory.period_s >= settings.memory_s)
    memory.old_peak_w[ended] = memory.peak_w[ended]
    memory.peak_w[ended] = memory.period_s[ended] = memory.is_first_period[ended] = 0
    np.maximum(memory.peak_w, draw_w, out=memory.peak_w)


def _moved_w(gpus: Gpus, memory: Memory, slopes: Slopes, at: Array, from_w: Array, draw_w: Array) -> Array:
    """What the GPUs `at`, which drew this under `from_w`, would draw under their present limits."""
    curve = np.where(memory.has_worked.take(at) > 0, gpus.curve.take(at), NO_CURVE)
    return draw_at(gpus.limit_w.take(at), from_w, draw_w, *slopes.at(curve, from_w, draw_w, pinned(draw_w, from_w)))


def _follow_limits(gpus: Gpus, memory: Memory, slopes: Slopes) -> None:
    at = np.flatnonzero(gpus.limit_w != memory.limit_w)
    before_w, scale = peak_w(memory).take(at), np.ones(len(gpus.limit_w))
    scale[at] = _moved_w(gpus, memory, slopes, at, memory.limit_w.take(at), before_w) / np.maximum(1, before_w)
    for watts in (memory.peak_w, memory.old_peak_w, memory.usual_w):
        watts *= scale
    memory.limit_w[:] = gpus.limit_w


def _draw_w(gpus: Gpus, memory: Memory, slopes: Slopes, has_settled: Array) -> Array:
    """As it would be under the present limit. An agent reads a GPU before it sets it."""
    draw_w = np.where(np.isnan(gpus.draw_w), gpus.limit_w, gpus.draw_w)
    at = np.flatnonzero((gpus.old_limit_w != gpus.limit_w) | ~has_settled)
    from_w, read_w, peaks_w, is_settled = (c.take(at) for c in (gpus.old_limit_w, draw_w, peak_w(memory), has_settled))
    moved_w = _moved_w(gpus, memory, slopes, at, from_w, np.where(is_settled, read_w, np.minimum(read_w, from_w)))
    # Just after an earlier change, a reading may be from under any limit. It can show only a dip or a surge.
    is_doubtful = ~is_settled & is_pinned(peaks_w, gpus.limit_w.take(at))
    draw_w[at] = np.where(is_doubtful, np.minimum(moved_w, peaks_w), moved_w)
    return draw_w


def _pooled_w(gpus: Gpus, draw_w: Array) -> Array:
    """A peak is the highest of many readings, so their noise would add to it. A node's mean has less."""
    # With a row for each of a node's GPUs, since numpy is slow along a short axis.
    by_gpu_w, job_id = draw_w.reshape(gpus.mode.shape).T.copy(), gpus.job_id.T.copy()
    is_there = gpus.mode.T.copy() != UNHEARD
    mean_w = (by_gpu_w * is_there).sum(axis=0) / np.maximum(1, is_there.sum(axis=0))
    is_alike = (job_id == job_id[0]) & (abs(by_gpu_w - mean_w) <= _ALIKE * mean_w)
    np.copyto(by_gpu_w, mean_w, where=is_there & (is_alike | ~is_there).all(axis=0))
    return by_gpu_w.T.ravel()


def _meet_jobs(gpus: Gpus, memory: Memory, draw_w: Array) -> Array:
    """A job that starts is taken to want all that it may have. One that was there before us is taken as it is."""
    at = np.flatnonzero(((gpus.job_id != memory.job_id) | (gpus.attempt != memory.attempt)) & (gpus.mode != UNHEARD))
    _restart(memory, at, draw_w)
    started: Array = at[(memory.job_id[at] != UNHEARD) & (gpus.job_id[at] > 0)]
    memory.peak_w[started] = memory.has_worked[started] = 0
    memory.is_first_period[started] = True
    memory.old_peak_w[started] = memory.usual_w[started] = gpus.limit_w[started]
    memory.job_id[at], memory.attempt[at], memory.job_s[at] = gpus.job_id[at], gpus.attempt[at], 0
    return started


def _notice_dips(gpus: Gpus, memory: Memory, draw_w: Array, settings: Dimmer, elapsed_s: float) -> Array:
    """Return which GPUs are at work."""
    is_low = draw_w < _DIP * np.minimum(memory.usual_w, gpus.limit_w)
    loading = np.flatnonzero(memory.has_worked == 0)
    is_low[loading] &= draw_w[loading] < _LOADED * gpus.max_w[loading]
    loaded = loading[~is_low[loading]]
    memory.has_worked[loaded] = True
    # A job that is far below its limit would otherwise seem to be in a dip from its first step.
    light = loaded[draw_w[loaded] < _DIP * memory.usual_w[loaded]]
    memory.usual_w[light] = draw_w[light]
    memory.dipped_s[:] = (memory.dipped_s + elapsed_s) * is_low
    _restart(memory, np.flatnonzero(memory.dipped_s > settings.dip_s), draw_w)
    is_working: Array = memory.dipped_s == 0
    return is_working


def _restart(memory: Memory, at: Array, draw_w: Array) -> None:
    memory.peak_w[at] = memory.old_peak_w[at] = memory.usual_w[at] = draw_w[at]
    memory.period_s[at] = memory.dipped_s[at] = memory.is_first_period[at] = 0
    memory.has_worked[at] = True
