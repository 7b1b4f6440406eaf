"""What each rating draws: by its meter as far as that is believed, and otherwise by its GPUs and the config. No I/O."""

import math
from dataclasses import dataclass

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.correction import Correction
from slurm_power.dimmer.estimate.meter_state import MeterState, MeterStates, Pressure
from slurm_power.dimmer.estimate.overhead import Overhead
from slurm_power.dimmer.estimate.telemetry import Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array


@dataclass(frozen=True, kw_only=True)
class DeviceReading:
    """A row for each rating."""

    other_w: Array  # all that is not a GPU
    average_w: Array
    latest_w: Array
    is_estimate: Array
    is_unread: Array  # It has a meter, which has never been read.
    shown_w: Array  # the latest, with nothing for silent nodes; NaN until a meter's first reading
    # The GPUs' readings plus the least overhead that counts. A meter that reads low cannot hide these.
    least_average_w: Array
    least_latest_w: Array
    test_w: Array  # to take from the jobs for now, to see whether the meter follows
    troubles: dict[str, str]  # by device, why its meter is not believed


class Devices:
    def __init__(self, grid: TreeArrays, old: "Devices | None" = None) -> None:
        """What `old` has learned of the ratings that are still there is kept."""
        self.ratings = grid.ratings
        self.meters: MeterStates = MeterStates(grid, old.meters if old else None)
        self.overhead: Overhead = Overhead(grid, old.overhead if old else None)
        self.reading: DeviceReading | None = None  # the latest
        self._correction = Correction(grid)

    def read(
        self, seen: Telemetry, budget_w: Array, pressure: Pressure, settings: Dimmer, now_s: float
    ) -> DeviceReading:
        meters, rows = self.meters, self.meters.read(seen, settings, now_s)
        # A meter that shows all of the load already is on a feed that really is alone.
        meter_w = rows + seen.moved_w * (rows[1] < seen.known_w + seen.declared_w / 2)
        average_w, latest_w = meter_w
        shown = self.overhead.take(seen, meter_w, meters.proven_w, budget_w, settings, now_s)
        meters.judge(seen, shown, budget_w, pressure, settings, now_s)
        is_believed, is_estimate = meters.is_believed, (meters.state != MeterState.OK) | meters.is_what_if
        metered_w = self.overhead.learn(shown, is_believed, meters.is_doubted)
        declared = self._correction.of(seen.declared_w, seen.working_w, seen.unknown_w)

        # A correction was measured against the meter, so it earns no more than that has proven.
        metered_w = np.fmax(metered_w, np.where(meters.state == MeterState.NONE, math.nan, meters.least_overhead_w))

        def other_w(declared_w: Array) -> Array:
            """A correction changes only the estimate. What a meter has shown stands."""
            most_w: Array = np.fmax(metered_w, declared_w * is_estimate)
            return most_w

        other_now_w = other_w(declared.beside(seen.known_w))
        gpus_w, known_w = self.overhead.mean_gpus_w(settings.window_s, now_s)
        is_unread = (meters.state != MeterState.NONE) & ~shown.was_believed & (shown.samples == 0)
        is_awaited = is_unread | (meters.state == MeterState.AWAITED)
        least_w = np.where(is_estimate, other_now_w, meters.least_overhead_w)
        self.reading = DeviceReading(
            other_w=other_w(declared.when_full(budget_w * settings.trigger_percent / 100)),
            average_w=np.fmax(average_w, is_estimate * (other_w(declared.beside(gpus_w - seen.unknown_w)) + gpus_w)),
            latest_w=np.fmax(latest_w, is_estimate * (other_now_w + seen.known_w + seen.unknown_w)),
            is_estimate=is_estimate,
            is_unread=is_unread,
            shown_w=np.where(is_believed, latest_w, np.where(is_awaited, math.nan, other_now_w + seen.known_w)),
            least_average_w=least_w + known_w,
            least_latest_w=least_w + seen.known_w,
            test_w=meters.test_w,
            troubles=meters.troubles(settings),
        )
        return self.reading
