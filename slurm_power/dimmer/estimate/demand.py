"""Learns how much each busy GPU would draw, from its recent readings. No I/O.

A job counts at its peak over the last one or two periods of `memory_s`. A *dip* is a time in which it draws far less
than usual, as when it writes a checkpoint. Its watts are kept for it during a dip, for up to `dip_s`.
"""

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.fleet import NO_REPORT, DrawHistory, Fleet, Gpus
from slurm_power.dimmer.estimate.slopes import Slopes, draw_at, is_pinned, pinned
from slurm_power.dimmer.model import NO_CURVE
from slurm_power.dimmer.tables import Array

# Below this share of its usual draw, a job is writing a checkpoint.
_DIP = 0.8
# A new job counts as loading until it draws this share of its GPU's maximum, or nears its limit.
_LOADED = 0.4
# No GPU averages this many times its maximum, so a higher reading is NVML's mistake.
_IMPOSSIBLE = 1.25
# A job's GPUs on one node are taken to draw the same while each reads within this share of their mean.
_ALIKE = 0.05


def peak_w(history: DrawHistory) -> Array:
    highest_w: Array = np.maximum(history.peak_w, history.old_peak_w)
    return highest_w


def seen_peak_w(history: DrawHistory) -> Array:
    """The peak, but without the one that is only assumed for a new job."""
    return np.where(history.is_first_period, np.maximum(history.peak_w, history.usual_w), peak_w(history))


def learn(fleet: Fleet, slopes: Slopes, settings: Dimmer, elapsed_s: float) -> None:
    """Update `fleet.history` from the latest reports."""
    gpus, history = fleet.gpus.map(np.ravel), fleet.history.map(np.ravel)  # flat views
    has_settled = np.repeat(fleet.nodes.has_settled, fleet.gpus.mode.shape[1])
    np.minimum(gpus.draw_w, _IMPOSSIBLE * gpus.max_w, out=gpus.draw_w)
    _rescale(gpus, history, slopes)
    draw_w = _pooled_w(fleet.gpus, _draw_w(gpus, history, slopes, has_settled))
    history.job_s[:] += elapsed_s
    started = _note_new_jobs(gpus, history, draw_w)
    for leases in (fleet.leases, fleet.dry_run_leases):
        leases.is_new.put(started, True)
    is_working = _note_dips(gpus, history, draw_w, settings, elapsed_s)

    # Time stands still in a dip, so the peak is still there when the job comes back.
    passed_s = elapsed_s * (is_working & has_settled)
    # A job that has begun to draw more does not swing more for that.
    history.usual_w[:] += np.maximum(0, draw_w - seen_peak_w(history))
    history.usual_w[:] += (draw_w - history.usual_w) * np.minimum(1, passed_s / settings.memory_s)
    history.period_s[:] += passed_s
    ended = np.flatnonzero(history.period_s >= settings.memory_s)
    history.old_peak_w[ended] = history.peak_w[ended]
    history.peak_w[ended] = history.period_s[ended] = history.is_first_period[ended] = 0
    np.maximum(history.peak_w, draw_w, out=history.peak_w)


def _under_new_limit_w(
    gpus: Gpus, history: DrawHistory, slopes: Slopes, at: Array, from_w: Array, draw_w: Array
) -> Array:
    """What the GPUs `at`, which drew this under `from_w`, would draw under their present limits."""
    curve = np.where(history.has_worked.take(at), gpus.curve.take(at), NO_CURVE)
    return draw_at(gpus.limit_w.take(at), from_w, draw_w, *slopes.at(curve, from_w, draw_w, pinned(draw_w, from_w)))


def _rescale(gpus: Gpus, history: DrawHistory, slopes: Slopes) -> None:
    """Where a limit has changed, scale the remembered draws to what they would be under the new one."""
    at = np.flatnonzero(gpus.limit_w != history.limit_w)
    before_w, scale = peak_w(history).take(at), np.ones(len(gpus.limit_w))
    scale[at] = _under_new_limit_w(gpus, history, slopes, at, history.limit_w.take(at), before_w) / np.maximum(
        1, before_w
    )
    for watts in (history.peak_w, history.old_peak_w, history.usual_w):
        watts *= scale
    history.limit_w[:] = gpus.limit_w


def _draw_w(gpus: Gpus, history: DrawHistory, slopes: Slopes, has_settled: Array) -> Array:
    """The latest draw as it would be under the present limit, since an agent reads a GPU before it sets it."""
    draw_w = np.where(np.isnan(gpus.draw_w), gpus.limit_w, gpus.draw_w)
    at = np.flatnonzero((gpus.old_limit_w != gpus.limit_w) | ~has_settled)
    from_w, read_w = gpus.old_limit_w.take(at), draw_w.take(at)
    peaks_w, is_settled = peak_w(history).take(at), has_settled.take(at)
    moved_w = _under_new_limit_w(
        gpus, history, slopes, at, from_w, np.where(is_settled, read_w, np.minimum(read_w, from_w))
    )
    # Just after an earlier change, a reading may be from under any limit. It can show only a dip or a surge.
    is_doubtful = ~is_settled & is_pinned(peaks_w, gpus.limit_w.take(at))
    draw_w[at] = np.where(is_doubtful, np.minimum(moved_w, peaks_w), moved_w)
    return draw_w


def _pooled_w(gpus: Gpus, draw_w: Array) -> Array:
    """A peak is the highest of many readings, so their noise would add to it. A node's mean has less."""
    # With a row for each of a node's GPUs, since numpy is slow along a short axis.
    by_gpu_w, job_id = draw_w.reshape(gpus.mode.shape).T.copy(), gpus.job_id.T.copy()
    is_there = gpus.mode.T.copy() != NO_REPORT
    mean_w = (by_gpu_w * is_there).sum(axis=0) / np.maximum(1, is_there.sum(axis=0))
    is_alike = (job_id == job_id[0]) & (abs(by_gpu_w - mean_w) <= _ALIKE * mean_w)
    np.copyto(by_gpu_w, mean_w, where=is_there & (is_alike | ~is_there).all(axis=0))
    return by_gpu_w.T.ravel()


def _note_new_jobs(gpus: Gpus, history: DrawHistory, draw_w: Array) -> Array:
    """Return the GPUs whose jobs have just started. Those are assumed to want all that they may have.

    A job that was running before dimmerd started is taken at its present draw.
    """
    at = np.flatnonzero(
        ((gpus.job_id != history.job_id) | (gpus.attempt != history.attempt)) & (gpus.mode != NO_REPORT)
    )
    _reset(history, at, draw_w)
    started: Array = at[(history.job_id[at] != NO_REPORT) & (gpus.job_id[at] > 0)]
    history.peak_w[started] = history.has_worked[started] = 0
    history.is_first_period[started] = True
    history.old_peak_w[started] = history.usual_w[started] = gpus.limit_w[started]
    history.job_id[at], history.attempt[at], history.job_s[at] = gpus.job_id[at], gpus.attempt[at], 0
    return started


def _note_dips(gpus: Gpus, history: DrawHistory, draw_w: Array, settings: Dimmer, elapsed_s: float) -> Array:
    """Return which GPUs are working."""
    is_low = draw_w < _DIP * np.minimum(history.usual_w, gpus.limit_w)
    loading = np.flatnonzero(~history.has_worked)
    is_low[loading] &= draw_w[loading] < _LOADED * gpus.max_w[loading]
    loaded = loading[~is_low[loading]]
    history.has_worked[loaded] = True
    # A job that is far below its limit would otherwise seem to be in a dip from its first step.
    light = loaded[draw_w[loaded] < _DIP * history.usual_w[loaded]]
    history.usual_w[light] = draw_w[light]
    history.dipped_s[:] = (history.dipped_s + elapsed_s) * is_low
    _reset(history, np.flatnonzero(history.dipped_s > settings.dip_s), draw_w)
    is_working: Array = history.dipped_s == 0
    return is_working


def _reset(history: DrawHistory, at: Array, draw_w: Array) -> None:
    history.peak_w[at] = history.old_peak_w[at] = history.usual_w[at] = draw_w[at]
    history.period_s[at] = history.dipped_s[at] = history.is_first_period[at] = 0
    history.has_worked[at] = True
