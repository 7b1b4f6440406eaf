"""Works out what each rating draws: by its meter if that is believed, and otherwise by its GPUs and the config.

This joins `meter_state` and `overhead` into the `DeviceReading` from which caps are set. No I/O.
"""

import math

import numpy as np

from slurm_power.dimmer.arrays import Array, RatingTable, TreeArrays
from slurm_power.dimmer.estimate.meter_state import MeterState, MeterStates, PlanFeedback
from slurm_power.dimmer.estimate.overhead import DeclaredOverhead, OverheadEstimator
from slurm_power.dimmer.model import DeviceReading, Telemetry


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
