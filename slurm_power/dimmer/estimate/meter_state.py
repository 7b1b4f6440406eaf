"""Decides whether each rating's meter is believed, and works out its draw with or without it. No I/O.

docs/reference/power.md gives the rules, under "How a meter earns trust".
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.arrays import Array, RatingTable, TreeArrays, TreeChange, column
from slurm_power.dimmer.estimate.meter_gain import DOUBTFUL, STANDARD_ERRORS, MeterGain, MeterTest
from slurm_power.dimmer.estimate.meter_readings import MeterLevels, MeterWindows
from slurm_power.dimmer.estimate.overhead import DeclaredOverhead, MeteredOverhead, OverheadEstimator
from slurm_power.dimmer.model import WAKING_SHARE, DeviceReading, Telemetry

# A meter that has failed must read well for this long, or caps would follow it as it comes and goes.
PROBATION_S = 30.0
_FEWEST_SAMPLES = 3  # by which to find fault with a meter
_SURE_SAMPLES = 7  # by which a rise in overhead is more than a late reading
_GRACE_S = 20.0  # after dimmerd's start, in which too low an overhead may be the agents' late reports
# A meter that leaves working nodes less than this share of their declared overhead has lost a phase, or the like.
_LEAST_OVERHEAD = 0.4
# These are shares of the load.
_NOISE = 0.02
_ROOM_FOR_A_TEST = 0.06
# A meter that moves with its GPUs may show this much less than it has proven, and this much more for resting nodes.
# Together they fit between the default trigger and the budget, so they can overload nothing.
_SLACK, _RESTING_SLACK = 0.005, 0.02


class MeterState(IntEnum):
    NONE = 0  # The device has no meter.
    AWAITED = 1  # It has not been read yet, or too few times to judge.
    OK = 2
    STALE = 3
    FROZEN = 4
    LOW = 5  # It disagrees with the GPUs.
    FALLEN = 6  # Its reading dropped while theirs did not.
    UNPROVEN = 7  # It shows far less than was declared or than it once did, and a test did not confirm that.
    PROBATION = 8  # It reads well again after a failure.


_PROBLEMS = {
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


class PlanFeedback(NamedTuple):
    """By rating, what the last decision found."""

    is_limiting: Array  # It held a job back.
    most_overhead_w: Array  # the overhead that would put every job at its floor


class MeterStates(RatingTable):
    _failed_s = column(-math.inf)  # when it last had a problem
    # Where it has failed a test, the least share of its GPUs and declared overhead that it has shown since.
    _failed_share = column(math.nan)

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        self.windows, self.levels = MeterWindows(tree), MeterLevels(tree)
        self._gain, self.test = MeterGain(tree), MeterTest(tree)
        # The results, by rating.
        self.state = np.where(tree.has_meter, MeterState.AWAITED, MeterState.NONE)
        self.least_overhead_w = tree.overhead_w
        self.proven_w = np.full(len(tree.ratings), math.nan)  # NaN until the meter has followed its GPUs

        self._is_stale, self._may_be_late = tree.has_meter, np.zeros(len(tree.ratings), bool)
        self._started_s = math.inf

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self._failed_share[change.has_other_nodes] = math.nan  # It was judged against other GPUs.
        self._started_s = old._started_s

    @property
    def is_believed(self) -> Array:
        return np.isin(self.state, (MeterState.OK, MeterState.PROBATION))

    def read(self, telemetry: Telemetry) -> tuple[Array, Array]:
        """Return the average and the latest readings, with NaN where a meter is absent, stale or frozen."""
        average_w, latest_w = self.windows.read(telemetry)
        self._is_stale = np.isnan(latest_w)
        average_w[self.windows.is_frozen] = latest_w[self.windows.is_frozen] = math.nan
        # Supplies share unevenly between feeds, so the meter of a rating that assumes a lost feed proves nothing.
        meter_w = np.where(self._tree.assumes_lost_feed, math.nan, latest_w)
        shift_w = self._gain.take(telemetry, meter_w, self.levels.unlisted_w)
        self.levels.update_lowest(telemetry, self._gain.plateaus.present, -shift_w)
        self.test.allow_at_once((shift_w > 0) & ~self.is_believed)  # It may have been repaired.
        return average_w, latest_w

    def judge(self, telemetry: Telemetry, metered: MeteredOverhead, feedback: PlanFeedback) -> None:
        """Update `least_overhead_w` and `state`, and run the tests."""
        gain, plateau, load_w = self._gain, self._gain.plateaus.present, telemetry.load_w
        is_sure = (metered.samples >= _SURE_SAMPLES) & (telemetry.unknown_w < _SLACK * load_w)
        expected_w, counted_w, fallen_w = self._bound_overhead(telemetry, metered, is_sure, feedback)

        # Tests and alerts go by plateaus, which a late meter does not upset.
        most_metered_w = plateau.overhead_w + STANDARD_ERRORS * np.sqrt(plateau.variance)
        level_w = np.fmax.reduce([most_metered_w, metered.median_w, fallen_w])
        may_test = feedback.is_limiting & self._tree.has_enforced & metered.has_reading
        to_free_w = np.where(may_test & plateau.exists, self.least_overhead_w - level_w, 0)
        self.test.advance(gain, telemetry, level_w, to_free_w, np.isfinite(self._failed_share))

        working_w = np.minimum(telemetry.working_w, metered.working_w)
        is_too_low = metered.median_w < _LEAST_OVERHEAD * working_w - _NOISE * telemetry.budget_w
        is_doubtful = plateau.exists & (counted_w - most_metered_w > DOUBTFUL * load_w)
        has_verdict = self.test.is_verdict_due(telemetry) | gain.is_low | (is_too_low & is_sure)
        self._note_failures(is_doubtful & has_verdict, telemetry, may_test)
        shortfall_w = expected_w - np.fmax(plateau.overhead_w, metered.median_w)
        self._failed_share[plateau.exists & (shortfall_w < DOUBTFUL / 2 * load_w)] = math.nan
        self._classify(metered, is_too_low, telemetry.now_s)

    def _bound_overhead(
        self, telemetry: Telemetry, metered: MeteredOverhead, is_sure: Array, feedback: PlanFeedback
    ) -> tuple[Array, Array, Array]:
        """Set `least_overhead_w`: the declared overhead or the most that was seen, until the meter has proven less.

        Return that with no slack; the same, low enough to leave room for a test; and its floor after a fall.
        """
        gain, levels, declared_w, load_w = self._gain, self.levels, telemetry.declared_w, telemetry.load_w
        sure_w, fans_w = np.where(is_sure, metered.median_w, math.nan), WAKING_SHARE * telemetry.resting_w
        gain.raise_overhead(sure_w)
        fallen_w = np.where(levels.has_fallen, declared_w, -math.inf)
        by_proof_w = np.maximum(gain.most_overhead_w(telemetry.known_w), fallen_w)  # NaN with no proof
        levels.update_highest(telemetry, np.where(metered.has_reading, sure_w, math.nan), by_proof_w + fans_w)
        unlisted_w = levels.unlisted_w
        expected_w = np.fmin(declared_w + unlisted_w, by_proof_w)
        self.proven_w = np.where(gain.follows_gpus, expected_w, math.nan)

        # A load that may be gone must leave room for the test that would tell, or it would hold jobs down for good.
        room_w = np.where(gain.is_low, math.inf, feedback.most_overhead_w - _ROOM_FOR_A_TEST * telemetry.budget_w)
        without_proof_w = declared_w + np.clip(room_w - declared_w, 0, unlisted_w)
        counted_w = np.fmin(without_proof_w, by_proof_w)

        # A meter that reads a little less than that is given some slack. One that reads far less loses its proof.
        gap_w = counted_w - metered.median_w
        slack_w = _SLACK * np.minimum(load_w, telemetry.budget_w) + np.minimum(fans_w, _RESTING_SLACK * load_w)
        is_near = gain.follows_gpus & ~(gap_w > DOUBTFUL * load_w)
        is_far = gap_w > DOUBTFUL * load_w + fans_w
        self.least_overhead_w = np.where(is_far, without_proof_w, counted_w - slack_w * is_near)
        return expected_w, counted_w, fallen_w

    def _note_failures(self, fails: Array, telemetry: Telemetry, may_test: Array) -> None:
        """Where no test can be made, a meter that reads clearly more than when it failed is taken to be repaired.

        That ends its alert, but frees no watts.
        """
        plateau = self._gain.plateaus.present
        load_w = np.where(plateau.exists, np.maximum(1, plateau.gpus_w + telemetry.declared_w), math.nan)
        share = (plateau.gpus_w + plateau.overhead_w) / load_w
        has_failed = fails | np.isfinite(self._failed_share)
        np.fmin(self._failed_share, share + plateau.resting_w / load_w, out=self._failed_share, where=has_failed)
        is_repaired = ~may_test & (share > self._failed_share + DOUBTFUL)
        if is_repaired.any():
            self._failed_share[is_repaired] = math.nan
            self.test.allow_at_once(is_repaired)
            self._gain.forget_steps(is_repaired)

    def _classify(self, metered: MeteredOverhead, is_too_low: Array, now_s: float) -> None:
        """A meter has the first of these states whose condition holds."""
        conditions = {
            MeterState.NONE: ~self._tree.has_meter,
            MeterState.STALE: self._is_stale,
            MeterState.FROZEN: ~metered.has_reading,
            # The first samples may have the meter on one side of a step in load, and the agents on the other.
            MeterState.AWAITED: is_too_low & (metered.samples < _FEWEST_SAMPLES),
            MeterState.LOW: is_too_low | self._gain.is_low,
            MeterState.FALLEN: self.levels.has_fallen,
            MeterState.UNPROVEN: np.isfinite(self._failed_share),
            MeterState.PROBATION: now_s - self._failed_s <= PROBATION_S,
        }
        self.state = np.select(list(conditions.values()), list(conditions), MeterState.OK)
        # Two steps in a row can outvote a few samples. Then the meter is not believed, but is not yet blamed.
        self._started_s = min(self._started_s, now_s)
        self._may_be_late = (self.state == MeterState.LOW) & ~self._gain.is_low & (now_s - self._started_s < _GRACE_S)
        self._failed_s[metered.was_believed & np.isin(self.state, list(_PROBLEMS)) & ~self._may_be_late] = now_s

    def problems(self, settings: Dimmer) -> dict[str, str]:
        """By device, why its meter is not believed. The rating of its watts speaks for it."""
        may_be_a_node = (self.state == MeterState.FALLEN) & np.isfinite(self.levels.fell_s)
        states = np.where(may_be_a_node | self._may_be_late, MeterState.AWAITED, self.state)[self._tree.first_rating]
        return {
            self._tree.devices[device]: _PROBLEMS[states[device]].format(window_s=settings.window_s)
            for device in np.flatnonzero(np.isin(states, list(_PROBLEMS))).tolist()
        }

    def proven_overhead_w(self) -> dict[str, int]:
        return {name: int(watts) for name, watts in self._by_name(self.proven_w, np.isfinite(self.proven_w)).items()}

    def failed_shares(self) -> dict[str, float]:
        shares = self._by_name(self._failed_share, np.isfinite(self._failed_share))
        return {name: round(share, 3) for name, share in shares.items()}

    def restore(self, proven_overhead_w: Mapping[str, int], failed_shares: Mapping[str, float]) -> None:
        for row, share in self._metered_rows(failed_shares):
            self._failed_share[row] = share
        for row, watts in self._metered_rows(proven_overhead_w):
            self._gain.restore(row, watts)
            self.proven_w[row] = watts


class DeviceEstimator(RatingTable):
    """Joins the meters' states and the overhead into the `DeviceReading` from which caps are set."""

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        self.ratings, self.meters, self.overhead = tree.ratings, MeterStates(tree), OverheadEstimator(tree)
        self.reading: DeviceReading | None = None  # the latest

    def read(self, telemetry: Telemetry, feedback: PlanFeedback) -> DeviceReading:
        budget_w, settings = telemetry.budget_w, telemetry.settings
        tree, meters, known_w, unknown_w = self._tree, self.meters, telemetry.known_w, telemetry.unknown_w

        # What do the meters read? One that already shows the whole draw is on a feed that really is alone.
        average_w, latest_w = meters.read(telemetry)
        moved_w = telemetry.moved_w * (latest_w < known_w + telemetry.declared_w / 2)
        average_w, latest_w = average_w + moved_w, latest_w + moved_w

        # What overhead does that imply, and are they believed?
        metered = self.overhead.take(telemetry, average_w, latest_w, meters.proven_w)
        meters.judge(telemetry, metered, feedback)
        is_believed, has_meter = meters.is_believed, meters.state != MeterState.NONE
        is_estimate = (meters.state != MeterState.OK) | tree.assumes_lost_feed

        # The overhead that counts is the highest of what a meter shows, what it has not disproven, and, where it
        # is not fully believed, what the config declares. So a correction never lowers what a meter has shown.
        reads_low = np.isin(meters.state, (MeterState.LOW, MeterState.FALLEN, MeterState.UNPROVEN))
        by_meter_w = self.overhead.learn(metered, is_believed, is_doubted=reads_low)
        by_meter_w = np.fmax(by_meter_w, np.where(has_meter, meters.least_overhead_w, math.nan))
        declared = DeclaredOverhead(tree, telemetry)

        def overhead_w(declared_w: Array) -> Array:
            highest_w: Array = np.fmax(by_meter_w, declared_w * is_estimate)
            return highest_w

        mean_gpus_w, mean_known_w = self.overhead.mean_gpus_w(settings.window_s, telemetry.now_s)
        mean_overhead_w = overhead_w(declared.beside(mean_gpus_w - unknown_w))
        overhead_now_w = overhead_w(declared.beside(known_w))
        least_overhead_w = np.where(is_estimate, overhead_now_w, meters.least_overhead_w)
        is_unread = has_meter & ~metered.was_believed & (metered.samples == 0)
        is_awaited = is_unread | (meters.state == MeterState.AWAITED)
        problems, is_metered = meters.problems(settings), tree.has_meter.copy()
        is_metered[[row for device in problems for row in tree.rating_rows[device]]] = False
        self.reading = DeviceReading(
            overhead_w=overhead_w(declared.when_full(budget_w * settings.trigger_percent / 100)),
            average_w=np.fmax(average_w, is_estimate * (mean_overhead_w + mean_gpus_w)),
            latest_w=np.fmax(latest_w, is_estimate * (overhead_now_w + known_w + unknown_w)),
            is_estimate=is_estimate,
            is_metered=is_metered,
            is_unread=is_unread,
            measured_w=np.where(is_believed, latest_w, np.where(is_awaited, math.nan, overhead_now_w + known_w)),
            least_average_w=least_overhead_w + mean_known_w,
            least_latest_w=least_overhead_w + known_w,
            test_w=meters.test.taken_w,
            meter_problems=problems,
        )
        return self.reading
