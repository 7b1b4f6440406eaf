"""Measures each meter's gain: how many watts it shows for each watt by which the GPUs change. No I/O.

A low reading may mean a low overhead or a meter that reads low. Only the gain tells the two apart. A meter is *proven*
once its gain is close to 1 over raises of the caps on running jobs. A cut is no proof, since a meter that is drifting
down would pass on one.
"""

import math
from collections import deque
from typing import NamedTuple, Self

import numpy as np

from slurm_power.dimmer.arrays import Array, RatingTable, Table, TreeArrays, TreeChange, column, column_median
from slurm_power.dimmer.model import WAKING_SHARE, Telemetry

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
    """Finds the plateaus: the stretches of time in which a rating's GPUs draw steadily.

    A meter and the agents see a change seconds apart, so they can be compared only while nothing changes. Samples are
    gathered into blocks of about `window_s`, and steady blocks at one level are joined into a plateau. A *step* is the
    GPUs' move from one plateau to the next. A *shift* is a move of the meter while the GPUs stay level.
    """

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
        self._has_block = False
        self._noises_w: deque[Array] = deque(maxlen=_NOISE_BLOCKS)

    def take(self, telemetry: Telemetry, meter_w: Array) -> BlockResult | None:
        """A block outlasts the oldest reading that is used, so one steady block lets a late meter catch up."""
        samples, result = self._samples, None
        if len(samples) >= _BLOCK_SAMPLES and telemetry.now_s - samples[0][0].now_s >= telemetry.settings.window_s:
            result = self._add_block(*self._close_block())
        # Nodes have been powered up or down, or the config has changed.
        is_other_load = np.abs(telemetry.declared_w - self._declared_w) > 1
        self.before.blocks[is_other_load] = self.present.blocks[is_other_load] = 0
        self._declared_w[:] = telemetry.declared_w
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
        self.plateaus = Plateaus(tree)
        self._proof = _Fit(len(tree.ratings))  # over the raises of caps
        self._recent = _Fit(len(tree.ratings))  # over all steps, with the older ones fading
        self._evaluate()

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self._evaluate()
        self.forget_steps(change.has_other_nodes)  # They were measured against other GPUs.

    @property
    def follows_gpus(self) -> Array:
        """Whether the meter moves with its GPUs at all. Seconds of any real load show that."""
        follows: Array = self._has_followed & ~self.is_low
        return follows

    def take(self, telemetry: Telemetry, meter_w: Array, unlisted_w: Array) -> Array:
        """Return how far each reading has shifted by itself, as it does when a meter fails or is repaired."""
        self._expected_w = telemetry.declared_w + unlisted_w
        block = self.plateaus.take(telemetry, meter_w)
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
        self.plateaus.before.blocks[rows] = 0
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
        step, may_prove = _fit_step(self.plateaus.before, self.plateaus.present, self._expected_w)
        recent = self._recent.map(np.copy)
        recent.update(recent.faded_plus(step), where=step.weight > 0)
        self.is_low: Array = recent.gain_at(STANDARD_ERRORS) < _LOW_GAIN
        proof = self._proof.plus(step, where=may_prove)
        least_gain = proof.gain_at(-STANDARD_ERRORS) / (1 + proof.mean(proof.fans))
        # Supplies lose a share of each watt, so a meter that falls short reads lower still, by nobody knows how much.
        is_proven = (least_gain > 0.5) & (proof.gain_at(0) >= _TRUE_GAIN) & ~self.is_low
        self._least_gain = np.where(is_proven, np.minimum(1, least_gain / _TRUE_GAIN), math.nan)
        self.overhead_w: Array = proof.mean(proof.overhead_w)  # what the meter showed during its proof


# These are shares of the load.
DOUBTFUL = 0.05  # A meter that reads this much less than the overhead that counts is doubted.
_WORTH_A_TEST = 0.025

_TEST_SHARE = 0.25  # of the GPUs' draw, which a test takes
_EXACT = 0.004  # of the watts that a test takes: the standard error at which it may end early
# In multiples of `window_s` from a test's start: when its cut ends at the latest, and when its verdict is read.
_CUT_WINDOWS, _VERDICT_WINDOWS, _END_WINDOWS = 5, 15, 17
_TEST_EVERY_S, _FAILED_TEST_EVERY_S = 900.0, 3600.0
_WAIT_FOR_FANS_S = 120.0


class MeterTest(RatingTable):
    """Takes watts from the jobs for a moment and gives them back. Under a steady load nothing else proves a meter."""

    _began_s = column(-math.inf)
    _level_w = column(-math.inf)  # the overhead that the meter showed then
    _unwanted_s = column(-math.inf)  # the last time that a test would have freed too little

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        # What is taken from the jobs for now, and what they drew before that.
        self.taken_w, self._gpus_before_w = np.zeros((2, len(tree.ratings)))

    def allow_at_once(self, rows: Array) -> None:
        self._began_s[rows] = -math.inf

    def is_verdict_due(self, telemetry: Telemetry) -> Array:
        windows = (telemetry.now_s - self._began_s) / telemetry.settings.window_s
        return np.logical_and(windows >= _VERDICT_WINDOWS, windows < _END_WINDOWS)

    def advance(self, gain: MeterGain, telemetry: Telemetry, level_w: Array, to_free_w: Array, failed: Array) -> None:
        """Begin and end tests. `level_w` is the overhead that a meter shows, and `to_free_w` what proof would free."""
        plateau, load_w, settings, now_s = gain.plateaus.present, telemetry.load_w, telemetry.settings, telemetry.now_s
        is_wanted = to_free_w > _WORTH_A_TEST * load_w
        self._unwanted_s[~is_wanted] = now_s
        # What the fans of resting nodes can explain mostly passes with a checkpoint, or with the next job.
        fans_w = WAKING_SHARE * np.maximum(telemetry.resting_w, plateau.resting_w)
        # The plateau may still be the one from before a job's start.
        fans_w = np.maximum(fans_w, plateau.resting_w - telemetry.resting_w)
        may_pass = (to_free_w < fans_w + _WORTH_A_TEST * load_w) & (now_s - self._unwanted_s < _WAIT_FOR_FANS_S)

        every_s = np.where(gain.is_low, _FAILED_TEST_EVERY_S, _TEST_EVERY_S)
        # What the last test showed says nothing about a meter that has fallen further since.
        every_s[(level_w < self._level_w - DOUBTFUL * load_w) & ~failed] = _END_WINDOWS * settings.window_s
        begins = is_wanted & ~may_pass & (now_s - self._began_s > every_s)
        if begins.any():
            self._began_s[begins], self._level_w[begins] = now_s, level_w[begins]
            gain.forget_proof(begins & (gain.overhead_w - plateau.overhead_w > _WORTH_A_TEST * load_w))

        # The lower plateau need last only until it is exact enough.
        is_lower = plateau.gpus_w < self._gpus_before_w - self.taken_w / 2
        is_done = is_lower & (np.sqrt(plateau.variance) < _EXACT * self.taken_w)
        is_cutting = (now_s - self._began_s < _CUT_WINDOWS * settings.window_s) & ~is_done
        self.taken_w = np.where(begins, _TEST_SHARE * telemetry.known_w, self.taken_w * is_cutting)
        np.copyto(self._gpus_before_w, plateau.gpus_w, where=begins)
