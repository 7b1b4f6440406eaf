"""Finds the stretches in which a rating's GPUs draw steadily. No I/O.

A meter and the agents see a change seconds apart, so they can be compared only where nothing changes.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.telemetry import WAKING_SHARE, Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array

# A difference counts when it is this many standard errors. Thousands of meters are tested all day, so it is high.
STANDARD_ERRORS = 4
# A plateau is the mean of its last blocks, at most this many.
_FULL_BLOCKS = 6
_BLOCK_SAMPLES = 3
_NOISE_BLOCKS = 9
_LONGEST_STEP_BLOCKS = 12  # Over a longer time, the overhead may have changed by itself.
# These are shares of the rating's load.
_LEAST_NOISE = 0.0005
_STEADY = 0.025  # how far the GPUs may move from one block to the next
_LEAST_STEP = 0.03
_LEAST_SHIFT = 0.04


class Plateau(NamedTuple):
    gpus_w: Array
    overhead_w: Array  # the meter's reading less the GPUs'
    resting_w: Array
    variance: Array  # of `overhead_w`, in watts squared
    blocks: Array  # 0 where there is no plateau


class Change(NamedTuple):
    """By rating, what the newest block showed."""

    gpus_w: Array  # since the block before, steady or not
    meter_w: Array
    shift_w: Array  # how far the meter has shifted while the GPUs have not; 0 if that may be noise or fans
    ends_step: Array  # `before` and `after` will tell no more of their step.
    before: Plateau
    after: Plateau


def column_median(samples: Array) -> Array:
    """The upper median of each column's figures, or NaN. Several times faster than numpy's own."""
    count = np.isfinite(samples).sum(axis=0)
    median: Array = np.sort(samples, axis=0)[count // 2, np.arange(len(count))]  # NaN goes last.
    return median


def _joined(plateau: Plateau, block: Plateau) -> Array:
    """Each counts by its precision, so the block in which a step begins does not blur the plateau before it."""
    variance = plateau.variance * np.where(plateau.blocks < _FULL_BLOCKS, 1, _FULL_BLOCKS / (_FULL_BLOCKS - 1))
    share = variance / (variance + block.variance)
    means = (old + share * (new - old) for old, new in zip(plateau[:3], block[:3], strict=True))
    return np.array([*means, variance * (1 - share), np.minimum(_FULL_BLOCKS, plateau.blocks + 1)])


class Plateaus:
    def __init__(self, grid: TreeArrays, old: "Plateaus | None" = None) -> None:
        self._grid = grid
        self._samples: list[Array] = []
        self._began_s, self._has_block = -math.inf, False
        self._noises_w: deque[Array] = deque(maxlen=_NOISE_BLOCKS)
        width = len(Plateau._fields)
        self._state: Array = np.zeros((2 * width + 6, len(grid.ratings)))
        if old:
            self._state = grid.carried(old._grid, old._state, 0)
        self._before, self._present = self._state[:width], self._state[width : 2 * width]
        # `before` is there only while `present` is the other side of a step, and not yet full.
        self.before, self.present = Plateau(*self._before), Plateau(*self._present)
        self._last_gpus_w, self._last_overhead_w, self._declared_w = self._state[-6:-3]
        self._first_overhead_w, self._cooling_w, self._unsteady_blocks = self._state[-3:]

    def take(self, seen: Telemetry, meter_w: Array, settings: Dimmer, now_s: float) -> Change | None:
        """A block outlasts the oldest reading that is used, so one steady block lets a late meter catch up."""
        change = None
        if len(self._samples) >= _BLOCK_SAMPLES and now_s - self._began_s >= settings.window_s:
            change = self._follow(*self._block())
        # Nodes have been powered up or down, or the config has changed.
        is_other_load = np.abs(seen.declared_w - self._declared_w) > 1
        self.before.blocks[is_other_load] = self.present.blocks[is_other_load] = 0
        self._declared_w[:] = seen.declared_w
        if not self._samples:
            self._began_s = now_s
        self._samples.append(np.array([seen.known_w, meter_w - seen.known_w, seen.resting_w, seen.unknown_w]))
        return change

    def _block(self) -> tuple[Plateau, Array]:
        """The samples as a plateau of one block, or of none where they are not steady; and the load."""
        gpus, overheads, resting, unknown = np.stack(self._samples, axis=1)
        count, self._samples = len(self._samples), []
        gpus_w, overhead_w = gpus.mean(axis=0), column_median(overheads)
        load_w = np.fmax(1, gpus_w + overhead_w)
        self._noises_w.append(overheads.std(axis=0, ddof=1))
        noise_w = np.maximum(column_median(np.array(self._noises_w)), _LEAST_NOISE * load_w)
        moved_w = np.abs(gpus_w - self._last_gpus_w) if self._has_block else np.ptp(gpus, axis=0)
        # A GPU with no reading may have moved too.
        doubt_w = moved_w + unknown.max(axis=0) / 2
        is_steady = (np.maximum(doubt_w, gpus.std(axis=0) / 2) < _STEADY * load_w) & np.isfinite(self._noises_w[-1])
        # A median is less exact than a mean. Two blocks that share a dip have the same mean, but not a small spread.
        variance = (math.pi / 2 * noise_w**2 + gpus.var(axis=0)) / count + (doubt_w / 2) ** 2
        return Plateau(gpus_w, overhead_w, resting.mean(axis=0), variance, is_steady.astype(float)), load_w

    def _follow(self, block: Plateau, load_w: Array) -> Change:
        present, is_steady = self.present, block.blocks > 0
        gpus_change_w, overhead_change_w = block.gpus_w - self._last_gpus_w, block.overhead_w - self._last_overhead_w
        changes_w = np.where(
            self._has_block & np.isfinite(overhead_change_w), [gpus_change_w, gpus_change_w + overhead_change_w], 0
        )
        self._last_gpus_w[:], self._last_overhead_w[:], self._has_block = block.gpus_w, block.overhead_w, True

        noise_w = STANDARD_ERRORS * np.sqrt(block.variance + present.variance * present.blocks)
        goes_on = is_steady & (present.blocks > 0) & (self._unsteady_blocks <= _LONGEST_STEP_BLOCKS)
        self._unsteady_blocks[:] = (self._unsteady_blocks + 1) * ~is_steady
        has_stepped = goes_on & (np.abs(block.gpus_w - present.gpus_w) > np.maximum(_LEAST_STEP * load_w, noise_w))
        shift_w = np.where(goes_on & ~has_stepped, block.overhead_w - self._first_overhead_w, 0)
        least_shift_w = _LEAST_SHIFT * load_w + noise_w
        has_fallen, has_risen = -shift_w > least_shift_w + self._cooling_w, shift_w > least_shift_w
        begins = is_steady & (~goes_on | has_stepped | has_fallen | has_risen)
        ends_step = (self.before.blocks > 0) & (begins | (present.blocks >= _FULL_BLOCKS))
        sides = Plateau(*self._before.copy()), Plateau(*self._present.copy())

        # Fans take a while to slow down after their GPUs have.
        cooling_w = WAKING_SHARE * np.maximum(0, block.resting_w - present.resting_w * goes_on)
        np.copyto(self._cooling_w, cooling_w, where=begins)
        self.before.blocks[ends_step] = 0
        np.copyto(self._before, self._present, where=has_stepped)
        fills = is_steady & ~begins & (present.blocks == _FULL_BLOCKS - 1)
        np.copyto(self._present, _joined(present, block), where=is_steady)
        np.copyto(self._present, np.array(block), where=begins)
        has_cooled = fills & (self._cooling_w > _LEAST_SHIFT * load_w / 4)
        np.copyto(self._first_overhead_w, present.overhead_w, where=(present.blocks <= 2) | has_cooled)
        self._cooling_w[fills] = 0
        return Change(changes_w[0], changes_w[1], shift_w * (has_fallen | has_risen), ends_step, *sides)
