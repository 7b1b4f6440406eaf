"""A meter's gain: how many watts it shows for each watt by which the GPUs change. No I/O.

A low reading alone may mean a low overhead or a low meter. Only the gain tells them apart.
"""

import math
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.plateaus import STANDARD_ERRORS, Plateau, Plateaus
from slurm_power.dimmer.estimate.telemetry import WAKING_SHARE, Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array

# A gain that is certainly this high counts as 1. The default trigger leaves as much of a budget unused.
_TRUE_GAIN = 0.97
_LOW_GAIN = 0.93
_HIGHEST_GAIN = 1.25  # Above this, some other load rose with the GPUs.
# A step is the caps' doing if the nodes that went to work in it have at most this much overhead for each of its watts.
_MOST_WOKEN = 0.1
# Each new step leaves the earlier ones this much of their say in whether a meter reads low.
_KEPT = 0.7
# A meter moves with its GPUs once it has shown half of changes that add up to this share of the load.
_LEAST_MOVEMENT = 0.02
_RECALLED_ERROR = 0.005  # the standard error of a gain that was proven before a restart


class _Sums(NamedTuple):
    """The sums of a weighted least-squares fit of the gain, over steps from one plateau to the next."""

    weight: Array
    gain: Array
    variance: Array
    fans: Array  # how much of the gain may have been the nodes' fans and CPUs
    overhead_w: Array  # what the meter showed beside the GPUs

    def gain_at(self, standard_errors: float) -> Array:
        """NaN with no step."""
        gain: Array = self.mean(self.gain + standard_errors * np.sqrt(self.variance))
        return gain

    def mean(self, total: Array) -> Array:
        mean: Array = total / np.where(self.weight > 0, self.weight, math.nan)
        return mean


def _step(before: Plateau, after: Plateau, expected_w: Array) -> tuple[Array, Array]:
    """One step's terms of the sums, with zeros where there is none; and whether it may serve as proof."""
    is_step = before.blocks > 0
    gpus_w = np.where(is_step, after.gpus_w - before.gpus_w, 1)
    woken = np.maximum(0, (before.resting_w - after.resting_w) / gpus_w)
    fans = WAKING_SHARE * woken
    variance = (before.variance + after.variance) / gpus_w**2
    gain = 1 + (after.overhead_w - before.overhead_w) / gpus_w
    # dimmerd cuts the GPUs when another load rises, which looks like a low gain. But a meter with that gain
    # could not show as much of the known load as this one does.
    shares = [(side.gpus_w + side.overhead_w) / np.maximum(1, side.gpus_w + expected_w) for side in (before, after)]
    is_step &= gain + STANDARD_ERRORS * np.sqrt(variance) + 1 - _TRUE_GAIN > np.minimum(1, np.maximum(*shares))
    # A change of cap moves no fan in the time, so it says more than a job's start.
    weight = is_step / np.where(is_step, variance + fans**2, 1)
    # Nobody knows how much a node's CPUs and network add when its job starts, and that could make up for any low gain.
    may_prove = (gpus_w > 0) & (woken < _MOST_WOKEN) & (gain < _HIGHEST_GAIN + fans)
    shown_w = np.maximum(before.overhead_w, after.overhead_w)
    return weight * np.array([np.ones(len(gain)), gain, weight * variance, fans, shown_w]), may_prove


class MeterGain:
    """Only a raise of the caps on running jobs proves a meter. One that is drifting down would pass on a cut."""

    def __init__(self, grid: TreeArrays, old: "MeterGain | None" = None) -> None:
        self._grid = grid
        self._plateaus: Plateaus = Plateaus(grid, old._plateaus if old else None)
        width = len(_Sums._fields)
        self._state: Array = np.zeros((2 * width + 4, len(grid.ratings)))
        if old:
            self._state = grid.carried(old._grid, old._state, 0)
        self._rises, self._steps = self._state[:width], self._state[width : 2 * width]
        self._moved, self._followed, self._follows, self._expected_w = self._state[2 * width :]
        self._judge()

    @property
    def plateau(self) -> Plateau:
        return self._plateaus.present

    @property
    def follows(self) -> Array:
        """Whether it moves with its GPUs at all. That takes seconds of any real load."""
        follows: Array = (self._follows > 0) & ~self.is_low
        return follows

    def take(self, seen: Telemetry, meter_w: Array, unlisted_w: Array, settings: Dimmer, now_s: float) -> Array:
        """Return how far each reading has shifted by itself, as that of a failing or a mended meter does."""
        self._expected_w[:] = seen.declared_w + unlisted_w
        change = self._plateaus.take(seen, meter_w, settings, now_s)
        if not change:
            return np.zeros(len(meter_w))
        self._moved += change.gpus_w**2
        self._followed += change.gpus_w * change.meter_w
        has_moved = self._moved > (_LEAST_MOVEMENT * meter_w) ** 2
        self._follows[has_moved & (2 * self._followed > self._moved)] = True

        terms, may_prove = _step(change.before, change.after, self._expected_w)
        self._rises += terms * (change.ends_step & may_prove)
        np.copyto(self._steps, _faded(self._steps) + terms, where=change.ends_step)
        self._steps[:, change.shift_w != 0] = 0
        self.forget_proof(change.shift_w < 0)
        return change.shift_w

    def forget_steps(self, chosen: Array) -> None:
        self._steps[:, chosen] = self._plateaus.before.blocks[chosen] = 0
        self.forget_proof(chosen)

    def forget_proof(self, chosen: Array) -> None:
        self._rises[:, chosen | self.is_low] = 0
        self._judge()

    def raise_shown(self, overhead_w: Array) -> None:
        """A rise in overhead is believed at once. A fall needs new proof, since a failing meter shows one too."""
        rises = _Sums(*self._rises)
        np.fmax(rises.overhead_w, rises.weight * overhead_w, out=rises.overhead_w)
        np.copyto(self.shown_w, overhead_w, where=overhead_w > self.shown_w)

    def most_overhead_w(self, gpus_w: Array) -> Array:
        """The most that the overhead can be at the lowest gain that the steps allow; NaN with no proof."""
        most_w: Array = (self.shown_w + gpus_w) / self._least_gain - gpus_w
        return most_w

    def recall(self, panel: int, overhead_w: float) -> None:
        self._rises[:, panel] = np.array([1, 1, 1, 0, overhead_w]) / _RECALLED_ERROR**2
        self._follows[panel] = True
        self.shown_w[panel], self._least_gain[panel] = overhead_w, 1

    def _judge(self) -> None:
        """A step counts from its second plateau's first block, and grows more exact with each further one."""
        terms, may_prove = _step(self._plateaus.before, self._plateaus.present, self._expected_w)
        steps = _Sums(*np.where(terms[0] > 0, _faded(self._steps) + terms, self._steps))
        self.is_low: Array = steps.gain_at(STANDARD_ERRORS) < _LOW_GAIN
        rises = _Sums(*(self._rises + terms * may_prove))
        least_gain = rises.gain_at(-STANDARD_ERRORS) / (1 + rises.mean(rises.fans))
        # Supplies lose a share of each watt, so a meter that falls short reads lower still, by nobody knows how much.
        is_proven = (least_gain > 0.5) & (rises.gain_at(0) >= _TRUE_GAIN) & ~self.is_low
        self._least_gain = np.where(is_proven, np.minimum(1, least_gain / _TRUE_GAIN), math.nan)
        self.shown_w: Array = rises.mean(rises.overhead_w)


def _faded(sums: Array) -> Array:
    faded = sums * _KEPT
    _Sums(*faded).variance[:] *= _KEPT
    return faded
