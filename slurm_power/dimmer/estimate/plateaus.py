"""Finds the plateaus: the stretches of time in which a rating's GPUs draw steadily. No I/O.

A meter and the agents see a change seconds apart, so they can be compared only while nothing changes. Samples are
gathered into blocks of about `window_s`, and steady blocks at one level are joined into a plateau. A *step* is the
GPUs' move from one plateau to the next. A *shift* is a move of the meter while the GPUs stay level.
"""

import math
from collections import deque
from typing import NamedTuple, Self

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.tree_arrays import RatingTable, TreeArrays, TreeChange
from slurm_power.dimmer.model import WAKING_SHARE, Telemetry
from slurm_power.dimmer.tables import Array, Table, column, column_median

# A difference counts when it is this many standard errors. Thousands of meters are tested all day, so it is high.
STANDARD_ERRORS = 4
_BLOCK_SAMPLES = 3  # at least
_FULL_BLOCKS = 6  # A plateau is the mean of its last blocks, at most this many.
_NOISE_BLOCKS = 9  # A meter's noise is the median over this many.
_LONGEST_STEP_BLOCKS = 12  # Over a longer time, the overhead may have changed by itself.
# These are shares of the rating's load.
_LEAST_NOISE = 0.0005
_STEADY = 0.025  # how far the GPUs may move from one block to the next
_LEAST_STEP = 0.03
_LEAST_SHIFT = 0.04


class Plateau(Table):
    """A row for each rating."""

    gpus_w = column(0)
    overhead_w = column(0)  # the meter's reading less the GPUs'
    resting_w = column(0)  # as in `Telemetry`
    variance = column(0)  # of `overhead_w`, in watts squared
    blocks = column(0)

    @property
    def exists(self) -> Array:
        return self.blocks > 0

    def joined(self, block: "Plateau") -> "Plateau":
        """Each counts by its precision, so the block in which a step begins does not blur the plateau before it."""
        variance = self.variance * np.where(self.blocks < _FULL_BLOCKS, 1, _FULL_BLOCKS / (_FULL_BLOCKS - 1))
        share = variance / (variance + block.variance)
        joined = self.map(lambda old, new: old + share * (new - old), block)
        joined.variance, joined.blocks = variance * (1 - share), np.minimum(_FULL_BLOCKS, self.blocks + 1)
        return joined


class BlockResult(NamedTuple):
    """By rating, what the newest block showed."""

    gpus_change_w: Array  # since the block before, steady or not
    meter_change_w: Array
    shift_w: Array  # 0 if it may be noise or fans
    ends_step: Array  # The step from `before` to `after` is now known as well as it ever will be.
    before: Plateau
    after: Plateau


class Plateaus(RatingTable):
    _last_gpus_w = column(0)  # of the last block
    _last_overhead_w = column(0)
    _declared_w = column(0)
    _first_overhead_w = column(0)  # early in the present plateau; a shift is measured from here
    _cooling_w = column(0)  # how far the overhead may yet fall as fans slow down
    _unsteady_blocks = column(0)  # in a row

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        # `before` exists only while `present` is the other side of a step, and is not yet full.
        self.before, self.present = Plateau(len(tree.ratings)), Plateau(len(tree.ratings))
        self._samples: list[tuple[Telemetry, Array]] = []  # each with the meters' readings
        self._began_s, self._has_block = -math.inf, False
        self._noises_w: deque[Array] = deque(maxlen=_NOISE_BLOCKS)

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self.before.copy_rows(change.rows, old.before, change.old_rows)
        self.present.copy_rows(change.rows, old.present, change.old_rows)

    def take(self, telemetry: Telemetry, meter_w: Array, settings: Dimmer, now_s: float) -> BlockResult | None:
        """A block outlasts the oldest reading that is used, so one steady block lets a late meter catch up."""
        result = None
        if len(self._samples) >= _BLOCK_SAMPLES and now_s - self._began_s >= settings.window_s:
            result = self._add_block(*self._close_block())
        # Nodes have been powered up or down, or the config has changed.
        is_other_load = np.abs(telemetry.declared_w - self._declared_w) > 1
        self.before.blocks[is_other_load] = self.present.blocks[is_other_load] = 0
        self._declared_w[:] = telemetry.declared_w
        if not self._samples:
            self._began_s = now_s
        self._samples.append((telemetry, meter_w))
        return result

    def _close_block(self) -> tuple[Plateau, Array]:
        """Return the samples as a plateau of one block, or of none where they are not steady; and the whole draw."""
        samples, self._samples = self._samples, []
        gpus = np.array([telemetry.known_w for telemetry, _ in samples])
        overheads = np.array([meter_w for _, meter_w in samples]) - gpus
        gpus_w, overhead_w = gpus.mean(axis=0), column_median(overheads)
        load_w = np.fmax(1, gpus_w + overhead_w)
        self._noises_w.append(overheads.std(axis=0, ddof=1))
        noise_w = np.maximum(column_median(np.array(self._noises_w)), _LEAST_NOISE * load_w)
        moved_w = np.abs(gpus_w - self._last_gpus_w) if self._has_block else np.ptp(gpus, axis=0)
        # A GPU with no reading may have moved too.
        doubt_w = moved_w + np.max([telemetry.unknown_w for telemetry, _ in samples], axis=0) / 2
        is_steady = (np.maximum(doubt_w, gpus.std(axis=0) / 2) < _STEADY * load_w) & np.isfinite(self._noises_w[-1])
        block = Plateau(
            len(gpus_w),
            gpus_w=gpus_w,
            overhead_w=overhead_w,
            resting_w=np.mean([telemetry.resting_w for telemetry, _ in samples], axis=0),
            # A median is less exact than a mean. Two blocks that share a dip have one mean, but not a small spread.
            variance=(math.pi / 2 * noise_w**2 + gpus.var(axis=0)) / len(samples) + (doubt_w / 2) ** 2,
            blocks=is_steady.astype(float),
        )
        return block, load_w

    def _add_block(self, block: Plateau, load_w: Array) -> BlockResult:
        present, is_steady = self.present, block.exists
        gpus_change_w, overhead_change_w = block.gpus_w - self._last_gpus_w, block.overhead_w - self._last_overhead_w
        is_comparable = self._has_block & np.isfinite(overhead_change_w)
        self._last_gpus_w[:], self._last_overhead_w[:], self._has_block = block.gpus_w, block.overhead_w, True

        noise_w = STANDARD_ERRORS * np.sqrt(block.variance + present.variance * present.blocks)
        goes_on = is_steady & present.exists & (self._unsteady_blocks <= _LONGEST_STEP_BLOCKS)
        self._unsteady_blocks = np.where(is_steady, 0, self._unsteady_blocks + 1)
        has_stepped = goes_on & (np.abs(block.gpus_w - present.gpus_w) > np.maximum(_LEAST_STEP * load_w, noise_w))
        shift_w = np.where(goes_on & ~has_stepped, block.overhead_w - self._first_overhead_w, 0)
        least_shift_w = _LEAST_SHIFT * load_w + noise_w
        has_shifted = (-shift_w > least_shift_w + self._cooling_w) | (shift_w > least_shift_w)
        begins = is_steady & (~goes_on | has_stepped | has_shifted)
        result = BlockResult(
            gpus_change_w=np.where(is_comparable, gpus_change_w, 0),
            meter_change_w=np.where(is_comparable, gpus_change_w + overhead_change_w, 0),
            shift_w=shift_w * has_shifted,
            ends_step=self.before.exists & (begins | (present.blocks >= _FULL_BLOCKS)),
            before=self.before.map(np.copy),
            after=present.map(np.copy),
        )

        # Fans take a while to slow down after their GPUs have.
        cooling_w = WAKING_SHARE * np.maximum(0, block.resting_w - present.resting_w * goes_on)
        np.copyto(self._cooling_w, cooling_w, where=begins)
        self.before.blocks[result.ends_step] = 0
        self.before.update(present, where=has_stepped)
        fills = is_steady & ~begins & (present.blocks == _FULL_BLOCKS - 1)
        present.update(present.joined(block), where=is_steady)
        present.update(block, where=begins)
        has_cooled = fills & (self._cooling_w > _LEAST_SHIFT * load_w / 4)
        np.copyto(self._first_overhead_w, present.overhead_w, where=(present.blocks <= 2) | has_cooled)
        self._cooling_w[fills] = 0
        return result
