"""Measures each meter's gain: how many watts it shows for each watt by which the GPUs change. No I/O.

A low reading may mean a low overhead or a meter that reads low. Only the gain tells the two apart. A meter is *proven*
once its gain is close to 1 over raises of the caps on running jobs. A cut is no proof, since a meter that is drifting
down would pass on one.
"""

import math
from typing import Self

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.plateaus import STANDARD_ERRORS, Plateau, Plateaus
from slurm_power.dimmer.estimate.tree_arrays import RatingTable, TreeArrays, TreeChange
from slurm_power.dimmer.model import WAKING_SHARE, Telemetry
from slurm_power.dimmer.tables import Array, Table, column

# A gain that is certainly this high counts as 1. The default trigger leaves as much of a budget unused.
_TRUE_GAIN = 0.97
_LOW_GAIN = 0.93
_HIGHEST_GAIN = 1.25  # Above this, some other load rose with the GPUs.
# The caps caused a step if the nodes that began to work in it have at most this much overhead for each of its watts.
_MOST_WOKEN = 0.1
# In judging whether a meter reads low, each new step multiplies the earlier ones' weight by this.
_FADING = 0.7
# A meter moves with its GPUs once it has shown half of changes that add up to this share of the load.
_LEAST_MOVEMENT = 0.02
_RESTORED_ERROR = 0.005  # the standard error of a gain that was proven before a restart


class _Fit(Table):
    """The weighted sums of a least-squares fit of the gain, over steps from one plateau to the next."""

    weight = column(0)
    gain = column(0)
    variance = column(0)
    fans = column(0)  # how much of the gain may have been the nodes' fans and CPUs
    overhead_w = column(0)  # what the meter showed beside the GPUs

    def mean(self, total: Array) -> Array:
        """NaN with no step."""
        mean: Array = total / np.where(self.weight > 0, self.weight, math.nan)
        return mean

    def gain_at(self, standard_errors: float) -> Array:
        return self.mean(self.gain + standard_errors * np.sqrt(self.variance))

    def plus(self, step: Self, where: Array) -> Self:
        return self.map(lambda total, term: total + term * where, step)

    def faded_plus(self, step: Self) -> Self:
        faded = self.map(lambda total: total * _FADING)
        faded.variance *= _FADING  # It has the weight squared.
        return faded.map(np.add, step)


def _fit_step(before: Plateau, after: Plateau, expected_w: Array) -> tuple[_Fit, Array]:
    """Return one step's terms of the sums, with zeros where there is no step; and whether it may serve as proof."""
    is_step = before.exists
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
    step = _Fit(
        len(weight),
        weight=weight,
        gain=weight * gain,
        variance=weight * (weight * variance),
        fans=weight * fans,
        overhead_w=weight * np.maximum(before.overhead_w, after.overhead_w),
    )
    return step, may_prove


class MeterGain(RatingTable):
    _moved = column(0)  # the sum of the squares of the GPUs' changes
    _followed = column(0)  # the sum of the products of their changes and the meter's
    _has_followed = column(False)
    _expected_w = column(0)  # the overhead that is declared or has been seen

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        self._plateaus = Plateaus(tree)
        self._proof = _Fit(len(tree.ratings))  # over the raises of caps
        self._recent = _Fit(len(tree.ratings))  # over all steps, with the older ones fading
        self._evaluate()

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self._plateaus.inherit(old._plateaus, change)
        self._proof.copy_rows(change.rows, old._proof, change.old_rows)
        self._recent.copy_rows(change.rows, old._recent, change.old_rows)
        self._evaluate()
        self.forget_steps(change.has_other_nodes)  # They were measured against other GPUs.

    @property
    def plateau(self) -> Plateau:
        return self._plateaus.present

    @property
    def follows_gpus(self) -> Array:
        """Whether the meter moves with its GPUs at all. Seconds of any real load show that."""
        follows: Array = self._has_followed & ~self.is_low
        return follows

    def take(self, telemetry: Telemetry, meter_w: Array, unlisted_w: Array, settings: Dimmer, now_s: float) -> Array:
        """Return how far each reading has shifted by itself, as it does when a meter fails or is repaired."""
        self._expected_w = telemetry.declared_w + unlisted_w
        block = self._plateaus.take(telemetry, meter_w, settings, now_s)
        if not block:
            return np.zeros(len(meter_w))
        self._moved += block.gpus_change_w**2
        self._followed += block.gpus_change_w * block.meter_change_w
        self._has_followed |= (self._moved > (_LEAST_MOVEMENT * meter_w) ** 2) & (2 * self._followed > self._moved)

        step, may_prove = _fit_step(block.before, block.after, self._expected_w)
        self._proof = self._proof.plus(step, where=block.ends_step & may_prove)
        self._recent.update(self._recent.faded_plus(step), where=block.ends_step)
        self._recent.clear(block.shift_w != 0)
        self.forget_proof(block.shift_w < 0)
        return block.shift_w

    def forget_steps(self, rows: Array) -> None:
        self._recent.clear(rows)
        self._plateaus.before.blocks[rows] = 0
        self.forget_proof(rows)

    def forget_proof(self, rows: Array) -> None:
        self._proof.clear(rows | self.is_low)
        self._evaluate()

    def raise_overhead(self, overhead_w: Array) -> None:
        """A rise in overhead is believed at once. A fall needs new proof, since a failing meter shows one too."""
        np.fmax(self._proof.overhead_w, self._proof.weight * overhead_w, out=self._proof.overhead_w)
        np.copyto(self.overhead_w, overhead_w, where=overhead_w > self.overhead_w)

    def most_overhead_w(self, gpus_w: Array) -> Array:
        """The most that the overhead can be, at the lowest gain that the proof allows. It is NaN with no proof."""
        most_w: Array = (self.overhead_w + gpus_w) / self._least_gain - gpus_w
        return most_w

    def restore(self, row: int, overhead_w: float) -> None:
        proof, variance = self._proof, _RESTORED_ERROR**2
        proof.weight[row] = proof.gain[row] = proof.variance[row] = 1 / variance
        proof.fans[row], proof.overhead_w[row] = 0, overhead_w / variance
        self._has_followed[row], self.overhead_w[row], self._least_gain[row] = True, overhead_w, 1

    def _evaluate(self) -> None:
        """A step counts from its second plateau's first block, and grows more exact with each further one."""
        step, may_prove = _fit_step(self._plateaus.before, self._plateaus.present, self._expected_w)
        recent = self._recent.map(np.copy)
        recent.update(recent.faded_plus(step), where=step.weight > 0)
        self.is_low: Array = recent.gain_at(STANDARD_ERRORS) < _LOW_GAIN
        proof = self._proof.plus(step, where=may_prove)
        least_gain = proof.gain_at(-STANDARD_ERRORS) / (1 + proof.mean(proof.fans))
        # Supplies lose a share of each watt, so a meter that falls short reads lower still, by nobody knows how much.
        is_proven = (least_gain > 0.5) & (proof.gain_at(0) >= _TRUE_GAIN) & ~self.is_low
        self._least_gain = np.where(is_proven, np.minimum(1, least_gain / _TRUE_GAIN), math.nan)
        self.overhead_w: Array = proof.mean(proof.overhead_w)  # what the meter showed during its proof
