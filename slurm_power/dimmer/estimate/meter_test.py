"""Tests a meter: takes watts from its jobs for a moment and gives them back, so that its gain can be measured. No I/O.

Under a steady load nothing else would ever prove a meter.
"""

import math

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.meter_gain import MeterGain
from slurm_power.dimmer.estimate.tree_arrays import RatingTable, TreeArrays
from slurm_power.dimmer.model import WAKING_SHARE, Telemetry
from slurm_power.dimmer.tables import Array, column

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
    _began_s = column(-math.inf)
    _level_w = column(-math.inf)  # the overhead that the meter showed then
    _unwanted_s = column(-math.inf)  # the last time that a test would have freed too little

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        self.taken_w = np.zeros(len(tree.ratings))  # from the jobs, for now
        self._gpus_before_w = np.zeros(len(tree.ratings))

    def allow_at_once(self, rows: Array) -> None:
        self._began_s[rows] = -math.inf

    def is_verdict_due(self, settings: Dimmer, now_s: float) -> Array:
        windows = (now_s - self._began_s) / settings.window_s
        is_due: Array = (windows >= _VERDICT_WINDOWS) & (windows < _END_WINDOWS)
        return is_due

    def advance(
        self,
        gain: MeterGain,
        telemetry: Telemetry,
        level_w: Array,
        to_free_w: Array,
        has_failed: Array,
        settings: Dimmer,
        now_s: float,
    ) -> None:
        """Begin and end tests. `level_w` is the overhead that a meter shows, and `to_free_w` what proof would free."""
        plateau, load_w = gain.plateau, telemetry.load_w
        is_wanted = to_free_w > _WORTH_A_TEST * load_w
        self._unwanted_s[~is_wanted] = now_s
        # What the fans of resting nodes can explain mostly passes with a checkpoint, or with the next job.
        fans_w = WAKING_SHARE * np.maximum(telemetry.resting_w, plateau.resting_w)
        # The plateau may still be the one from before a job's start.
        fans_w = np.maximum(fans_w, plateau.resting_w - telemetry.resting_w)
        may_pass = (to_free_w < fans_w + _WORTH_A_TEST * load_w) & (now_s - self._unwanted_s < _WAIT_FOR_FANS_S)

        every_s = np.where(gain.is_low, _FAILED_TEST_EVERY_S, _TEST_EVERY_S)
        # What the last test showed says nothing about a meter that has fallen further since.
        every_s[(level_w < self._level_w - DOUBTFUL * load_w) & ~has_failed] = _END_WINDOWS * settings.window_s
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
