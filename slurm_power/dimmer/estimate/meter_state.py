"""How far each rating's meter is believed, and the least overhead that counts whatever it reads. No I/O."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.meter_gain import MeterGain
from slurm_power.dimmer.estimate.meter_levels import MeterLevels
from slurm_power.dimmer.estimate.meter_window import MeterWindows
from slurm_power.dimmer.estimate.overhead import Shown
from slurm_power.dimmer.estimate.plateaus import STANDARD_ERRORS
from slurm_power.dimmer.estimate.telemetry import WAKING_SHARE, Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array

# A meter that has failed must read well for this long, or caps would follow it as it comes and goes.
PROBATION_S = 30.0
_FEWEST_SAMPLES = 3  # by which to find fault with a meter
_SURE_SAMPLES = 7  # by which a rise in overhead is more than a late reading
_YOUNG_S = 20.0  # after dimmerd's start, by when too low an overhead is more than that
# A meter that leaves nodes at work less than this share of their declared overhead has lost a phase, or the like.
_LEAST_OVERHEAD = 0.4
# These are shares of the load.
_NOISE = 0.02
_DOUBTFUL = 0.05  # A meter that reads this much less than it has proven earns nothing.
_WORTH_A_TEST = 0.025
_ROOM_FOR_A_TEST = 0.06
# A meter that moves with its GPUs may show this much less than it has proven, and this much more for resting nodes.
# Together they fit between the default trigger and the budget, so they can overload nothing.
_SLACK, _RESTING_SLACK = 0.005, 0.02
# A test takes this share of the GPUs' draw away, and gives it back. Its times are in steps of `window_s`.
_TEST_SHARE = 0.25
_EXACT = 0.004  # of the watts that a test takes
_TEST_WINDOWS, _VERDICT_WINDOWS = 5, 15
_TEST_EVERY_S, _FAILED_TEST_EVERY_S = 900.0, 3600.0
_PASSING_S = 120.0


class Pressure(NamedTuple):
    """By rating, what the last decision found."""

    is_limiting: Array  # It held a job back.
    most_other_w: Array  # the overhead that would put every job at its floor


class MeterState(IntEnum):
    NONE = 0
    AWAITED = 1  # It has not been read yet, or too few times to judge.
    OK = 2
    STALE = 3
    FROZEN = 4
    LOW = 5  # It disagrees with the GPUs.
    FALLEN = 6  # Its reading dropped while theirs did not.
    UNPROVEN = 7  # It shows far less than was declared or than it once did, and a test did not bear that out.
    PROBATION = 8


_TROUBLES = {
    MeterState.STALE: "it has given no usable reading for {window_s:g} s",
    MeterState.FROZEN: "its figure stays the same while the load changes",
    MeterState.LOW: "it reads too little for its nodes' GPUs and overhead; check its scale and phases",
    MeterState.FALLEN: (
        "its reading fell while its GPUs' draw did not; check its scale and phases, "
        "or lower the config's overhead or other_load if a load was taken away"
    ),
    MeterState.UNPROVEN: (
        "it reads well below its GPUs plus their declared or measured overhead, and changes of their caps have not "
        "proven it; check its scale and phases, and the config's overhead"
    ),
}


class MeterStates:
    def __init__(self, grid: TreeArrays, old: "MeterStates | None" = None) -> None:
        """What `old` knew of the ratings that are still there is kept."""
        self._grid = grid
        self.windows: MeterWindows = MeterWindows(grid, old.windows if old else None)
        self._gain: MeterGain = MeterGain(grid, old._gain if old else None)
        self.levels: MeterLevels = MeterLevels(grid, old.levels if old else None)
        self._has_meter = np.array([bool(rating.device.meter) for rating in grid.ratings], bool)
        # Supplies share unevenly between feeds, so such a rating's meter proves nothing, and earns nothing.
        self.is_what_if = np.array([bool(rating.without) for rating in grid.ratings], bool)
        self._state: Array = np.full((4, len(grid.ratings)), -math.inf)
        # Where a meter has failed, the least share of its GPUs and declared overhead that it has shown; otherwise NaN.
        self._failed_share: Array = np.full(len(grid.ratings), math.nan)
        if old:
            self._state = grid.carried(old._grid, old._state, -math.inf)
            self._failed_share = grid.carried(old._grid, old._failed_share[None], math.nan)[0]
            # It was judged against other GPUs.
            has_other_nodes = grid.has_other_nodes(old._grid)
            self._failed_share[has_other_nodes] = math.nan
            self._gain.forget_steps(has_other_nodes)
        self._failed_s, self._tested_s, self._unwanted_s, self._tested_level_w = self._state
        self.proven_w = np.full(len(grid.ratings), math.nan)
        self._is_stale, self._tested_from_w = self._has_meter, np.zeros(len(grid.ratings))
        self.state = np.where(self._has_meter, MeterState.AWAITED, MeterState.NONE)
        self._may_be_late = np.zeros(len(grid.ratings), bool)
        self._started_s: float = old._started_s if old else math.inf
        self.least_overhead_w, self.test_w = grid.overhead_w, np.zeros(len(grid.ratings))

    @property
    def is_believed(self) -> Array:
        is_believed: Array = (self.state == MeterState.OK) | (self.state == MeterState.PROBATION)
        return is_believed

    @property
    def is_doubted(self) -> Array:
        """It gives readings, but they seem too low."""
        return np.isin(self.state, (MeterState.LOW, MeterState.FALLEN, MeterState.UNPROVEN))

    def read(self, seen: Telemetry, settings: Dimmer, now_s: float) -> Array:
        """A row of averages and one of latest readings, with NaN where there are none to use."""
        rows = self.windows.read(now_s - settings.window_s)
        self.windows.notice_frozen(rows[1], seen.known_w, seen.unknown_w, settings, now_s)
        self._is_stale = np.isnan(rows[1])
        rows[:, self.windows.is_frozen > 0] = math.nan
        meter_w = np.where(self.is_what_if, math.nan, rows[1])
        shift_w = self._gain.take(seen, meter_w, self.levels.unlisted_w, settings, now_s)
        self.levels.follow_lowest(seen, self._gain.plateau, -shift_w, settings.lease_s, now_s)
        self._tested_s[(shift_w > 0) & ~self.is_believed] = -math.inf  # It may have been mended.
        return rows

    def judge(
        self, seen: Telemetry, shown: Shown, budget_w: Array, pressure: Pressure, settings: Dimmer, now_s: float
    ) -> None:
        gain, plateau, load_w = self._gain, self._gain.plateau, seen.known_w + seen.declared_w
        is_sure = (shown.samples >= _SURE_SAMPLES) & (seen.unknown_w < _SLACK * load_w)
        sure_w, fans_w = np.where(is_sure, shown.median_w, math.nan), WAKING_SHARE * seen.resting_w
        gain.raise_shown(sure_w)
        fallen_w = np.where(self.levels.has_fallen, seen.declared_w, -math.inf)
        most_w = np.maximum(gain.most_overhead_w(seen.known_w), fallen_w)
        self.levels.follow_highest(seen, np.where(shown.has_reading, sure_w, math.nan), most_w + fans_w, now_s)
        expected_w = np.fmin(seen.declared_w + self.levels.unlisted_w, most_w)
        self.proven_w = np.where(gain.follows, expected_w, math.nan)

        unproven_w = self._unproven_w(seen, budget_w, pressure)
        proven_w = np.fmin(unproven_w, most_w)
        gap_w = proven_w - shown.median_w
        slack_w = _SLACK * np.minimum(load_w, budget_w) + np.minimum(fans_w, _RESTING_SLACK * load_w)
        is_near = gain.follows & ~(gap_w > _DOUBTFUL * load_w)
        least_w = np.where(gap_w > _DOUBTFUL * load_w + fans_w, unproven_w, proven_w - slack_w * is_near)
        self.least_overhead_w = least_w

        # Tests and alerts go by plateaus, which a late meter does not upset.
        most_shown_w = plateau.overhead_w + STANDARD_ERRORS * np.sqrt(plateau.variance)
        level_w = np.fmax.reduce([most_shown_w, shown.median_w, fallen_w])
        withheld_w = np.where(plateau.blocks > 0, least_w - level_w, 0)
        is_doubtful = np.where(plateau.blocks > 0, proven_w - most_shown_w, 0) > _DOUBTFUL * load_w
        is_cleared = (plateau.blocks > 0) & (
            expected_w - np.fmax(plateau.overhead_w, shown.median_w) < _DOUBTFUL / 2 * load_w
        )
        may_test = pressure.is_limiting & self._grid.has_enforced & shown.has_reading
        is_wanted = may_test & (withheld_w > _WORTH_A_TEST * load_w)
        self._unwanted_s[~is_wanted] = now_s
        # What the fans of resting nodes can explain mostly passes with a checkpoint, or with the next job.
        fans_w = np.maximum(fans_w, WAKING_SHARE * plateau.resting_w)
        # The plateau may still be the one from before a job's start.
        fans_w = np.maximum(fans_w, plateau.resting_w - seen.resting_w)
        may_pass = (withheld_w < fans_w + _WORTH_A_TEST * load_w) & (now_s - self._unwanted_s < _PASSING_S)
        self._test(is_wanted & ~may_pass, level_w, seen, settings, now_s)
        windows = (now_s - self._tested_s) / settings.window_s
        is_verdict_due = (windows >= _VERDICT_WINDOWS) & (windows < _VERDICT_WINDOWS + 2)
        is_too_low = shown.median_w < _LEAST_OVERHEAD * np.minimum(seen.working_w, shown.working_w) - _NOISE * budget_w
        self._note_failures(is_doubtful & (is_verdict_due | gain.is_low | (is_too_low & is_sure)), seen, may_test)
        self._failed_share[is_cleared] = math.nan

        # The first samples may have the meter on one side of a step in load, and the agents on the other.
        is_unjudged = is_too_low & (shown.samples < _FEWEST_SAMPLES)
        states = {
            MeterState.NONE: ~self._has_meter,
            MeterState.STALE: self._is_stale,
            MeterState.FROZEN: ~shown.has_reading,
            MeterState.AWAITED: is_unjudged,
            MeterState.LOW: is_too_low | gain.is_low,
            MeterState.FALLEN: self.levels.has_fallen,
            MeterState.UNPROVEN: np.isfinite(self._failed_share),
            MeterState.PROBATION: now_s - self._failed_s <= PROBATION_S,
        }
        self.state = np.select(list(states.values()), list(states), MeterState.OK)
        # Two steps in a row can outvote a few samples. That earns the meter nothing, but is not yet held against it.
        self._started_s = min(self._started_s, now_s)
        self._may_be_late = (self.state == MeterState.LOW) & ~gain.is_low & (now_s - self._started_s < _YOUNG_S)
        self._failed_s[shown.was_believed & np.isin(self.state, list(_TROUBLES)) & ~self._may_be_late] = now_s

    def _note_failures(self, fails: Array, seen: Telemetry, may_test: Array) -> None:
        """Where no test can be made, a meter that reads clearly more than when it failed is taken to be mended.

        That ends its alert, and earns it nothing.
        """
        plateau = self._gain.plateau
        load_w = np.where(plateau.blocks > 0, np.maximum(1, plateau.gpus_w + seen.declared_w), math.nan)
        share = (plateau.gpus_w + plateau.overhead_w) / load_w
        has_failed = fails | np.isfinite(self._failed_share)
        np.fmin(self._failed_share, share + plateau.resting_w / load_w, out=self._failed_share, where=has_failed)
        is_mended = ~may_test & (share > self._failed_share + _DOUBTFUL)
        if is_mended.any():
            self._failed_share[is_mended], self._tested_s[is_mended] = math.nan, -math.inf
            self._gain.forget_steps(is_mended)

    def _unproven_w(self, seen: Telemetry, budget_w: Array, pressure: Pressure) -> Array:
        """The overhead with no proof: what was declared, or the most that the meter has shown.

        A load that may be gone must leave room for the test that would tell, or it would hold jobs down for good.
        """
        room_w = np.where(self._gain.is_low, math.inf, pressure.most_other_w - _ROOM_FOR_A_TEST * budget_w)
        unproven_w: Array = seen.declared_w + np.clip(room_w - seen.declared_w, 0, self.levels.unlisted_w)
        return unproven_w

    def _test(self, is_wanted: Array, level_w: Array, seen: Telemetry, settings: Dimmer, now_s: float) -> None:
        """Under a steady load nothing would ever prove a meter, so its jobs are dimmed for a moment."""
        every_s = np.where(self._gain.is_low, _FAILED_TEST_EVERY_S, _TEST_EVERY_S)
        # What the last test showed says nothing of a meter that has fallen further since.
        load_w = seen.known_w + seen.declared_w
        is_news = (level_w < self._tested_level_w - _DOUBTFUL * load_w) & np.isnan(self._failed_share)
        every_s[is_news] = (_VERDICT_WINDOWS + 2) * settings.window_s
        begins = is_wanted & (now_s - self._tested_s > every_s)
        if begins.any():
            self._tested_s[begins], self._tested_level_w[begins] = now_s, level_w[begins]
            fallen_w = self._gain.shown_w - self._gain.plateau.overhead_w
            self._gain.forget_proof(begins & (fallen_w > _WORTH_A_TEST * load_w))
        # The lower plateau need last only until it is exact enough.
        plateau = self._gain.plateau
        is_enough = (plateau.gpus_w < self._tested_from_w - self.test_w / 2) & (
            np.sqrt(plateau.variance) < _EXACT * self.test_w
        )
        is_testing = (now_s - self._tested_s < _TEST_WINDOWS * settings.window_s) & ~is_enough
        self.test_w = np.where(begins, _TEST_SHARE * seen.known_w, self.test_w * is_testing)
        np.copyto(self._tested_from_w, plateau.gpus_w, where=begins)

    def troubles(self, settings: Dimmer) -> dict[str, str]:
        """By device, why its meter is not believed."""
        may_be_a_node = (self.state == MeterState.FALLEN) & self.levels.is_fall_new
        states = np.where(may_be_a_node | self._may_be_late, MeterState.AWAITED, self.state).tolist()
        return {
            device: _TROUBLES[states[panel]].format(window_s=settings.window_s)
            for device, (panel, *_) in self.windows.metered.items()
            if states[panel] in _TROUBLES
        }

    def proven_overhead_w(self) -> dict[str, int]:
        at = np.flatnonzero(np.isfinite(self.proven_w))
        return {self._grid.ratings[panel].name: int(self.proven_w[panel]) for panel in at.tolist()}

    def failed_shares(self) -> dict[str, float]:
        at = np.flatnonzero(np.isfinite(self._failed_share))
        return {self._grid.ratings[panel].name: round(float(self._failed_share[panel]), 3) for panel in at.tolist()}

    def recall(self, proven_overhead_w: Mapping[str, int], failed_shares: Mapping[str, float]) -> None:
        for panel, rating in enumerate(self._grid.ratings):
            if rating.name in failed_shares and rating.device.meter:
                self._failed_share[panel] = failed_shares[rating.name]
            if rating.name in proven_overhead_w and rating.device.meter:
                self._gain.recall(panel, proven_overhead_w[rating.name])
                self.proven_w[panel] = proven_overhead_w[rating.name]
