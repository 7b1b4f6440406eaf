"""What a meter has shown of the load that is not a GPU. No I/O.

A meter and the agents see the same step in load seconds apart, so one difference between them means little.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.estimate.plateaus import column_median
from slurm_power.dimmer.estimate.telemetry import WAKING_SHARE, Telemetry
from slurm_power.dimmer.estimate.tree_arrays import TreeArrays
from slurm_power.dimmer.model import Array

_MEDIAN_OVER_S = 40.0
_SURPRISE_FOR_S = 25.0  # until the median has caught up
_AS_BUSY = 0.95
_NOISE = 0.02  # of a budget


class Shown(NamedTuple):
    """By rating, the overhead by its meter's recent readings, whether or not they are believed."""

    median_w: Array
    soon_w: Array  # with every job at work, or as a sudden overload shows it to be
    samples: Array
    working_w: Array  # the declared overhead of the nodes that were at work, on average over the samples
    has_reading: Array
    was_believed: Array  # at some time before


class _Sample(NamedTuple):
    other_w: Array  # NaN with no reading
    overload_w: Array  # the reading, if it is too high
    explained_w: Array  # the most of it that the GPUs can account for
    expected_w: Array
    gpus_w: Array
    unknown_w: Array
    working_w: Array
    unreported_w: Array


class Overhead:
    def __init__(self, grid: TreeArrays, old: "Overhead | None" = None) -> None:
        """What `old` has learned of the ratings that are still there is kept."""
        self._grid = grid
        self._samples: deque[tuple[float, Array]] = deque()
        self._state: Array = np.full((3, len(grid.ratings)), math.nan)
        if old:
            self._samples.extend((taken_s, grid.carried(old._grid, rows, math.nan)) for taken_s, rows in old._samples)
            is_void = grid.has_other_nodes(old._grid) | grid.has_other_meter(old._grid)
            for _, rows in self._samples:
                rows[:, is_void] = math.nan
            self._state = grid.carried(old._grid, old._state, math.nan)
        self._state[:, [not rating.device.meter for rating in grid.ratings]] = math.nan
        # The last two are from when the most nodes were at work: their declared overhead, and what was learned then.
        self._learned_w, self._most_working_w, self._busiest_w = self._state

    def unlisted_w(self) -> dict[str, int]:
        """By rating, what its meter has shown beyond all that the config declares."""
        excess_w = self._learned_w - self._grid.overhead_w
        at = np.flatnonzero(excess_w > _NOISE * self._grid.budgets_w({}))
        return {self._grid.ratings[panel].name: round(excess_w[panel]) for panel in at.tolist()}

    def recall(self, unlisted_w: Mapping[str, int]) -> None:
        for panel, rating in enumerate(self._grid.ratings):
            if rating.name in unlisted_w and rating.device.meter:
                self._learned_w[panel] = rating.overhead_w + unlisted_w[rating.name]

    def take(
        self, seen: Telemetry, meter_w: Array, proven_w: Array, budget_w: Array, settings: Dimmer, now_s: float
    ) -> Shown:
        """`meter_w` has a row of averages and one of latest readings. `proven_w` is NaN where nothing is proven."""
        average_w, latest_w = meter_w
        self._sample(seen, average_w, latest_w, budget_w, settings, now_s)
        median_w, awake_w, surprise_w, count = self._sum_up(seen, proven_w, settings, now_s)
        working_w = np.nanmean([sample.working_w for sample in self._within(math.inf, now_s)], axis=0)
        return Shown(
            median_w, np.fmax(awake_w, surprise_w), count, working_w, ~np.isnan(latest_w), ~np.isnan(self._learned_w)
        )

    def learn(self, shown: Shown, is_believed: Array, is_doubted: Array) -> Array:
        """Return the higher of what the meter shows, even a doubted one, and what it showed before it went silent."""
        is_heard = is_believed | (is_doubted & shown.was_believed)
        np.copyto(self._learned_w, np.maximum(0, shown.median_w), where=is_heard)
        metered_w: Array = np.fmax(self._learned_w, shown.soon_w * shown.has_reading)
        return metered_w

    def mean_gpus_w(self, window_s: float, now_s: float) -> Array:
        """A row for all GPUs, and one for those whose draw was reported."""
        lately = [(sample.gpus_w, sample.gpus_w - sample.unknown_w) for sample in self._within(window_s, now_s)]
        means_w: Array = np.nanmean(lately, axis=0)
        return means_w

    def _within(self, age_s: float, now_s: float) -> list[_Sample]:
        return [_Sample(*rows) for taken_s, rows in self._samples if now_s - taken_s <= age_s]

    def _sample(
        self, seen: Telemetry, average_w: Array, latest_w: Array, budget_w: Array, settings: Dimmer, now_s: float
    ) -> None:
        while self._samples and now_s - self._samples[0][0] > max(_MEDIAN_OVER_S, settings.window_s):
            self._samples.popleft()
        # The meter includes the unknown GPUs at what they draw now. They must count once, at their most.
        rest_w = latest_w - seen.known_w
        other_w = np.maximum(rest_w - seen.unknown_w, np.minimum(rest_w, seen.declared_w))
        # Halfway from the trigger to the budget, so that noise around the trigger is no surprise.
        alarm_w = budget_w * (100 + settings.trigger_percent) / 200
        overload_w = np.where(latest_w > budget_w, latest_w, np.where(average_w > alarm_w, average_w, 0))
        lately = self._within(settings.window_s + 2 * settings.interval_s, now_s)
        explained_w = np.fmax.reduce([seen.expected_w, *(sample.expected_w for sample in lately)])
        # The agents' word on a surge may come after the meter's.
        for sample in self._within(2 * settings.interval_s, now_s):
            np.maximum(sample.explained_w, seen.expected_w, out=sample.explained_w)
        gpus_w = seen.known_w + seen.unknown_w
        of_nodes = seen.expected_w, gpus_w, seen.unknown_w, seen.working_w, seen.unreported_w
        self._samples.append((now_s, np.array(_Sample(other_w, overload_w, explained_w, *of_nodes))))

    def _sum_up(
        self, seen: Telemetry, proven_w: Array, settings: Dimmer, now_s: float
    ) -> tuple[Array, Array, Array, Array]:
        """What is not a GPU: its median, the same with every job at work, and what a sudden overload shows it to be.

        The last is the number of samples.
        """
        history = _Sample(*np.stack([rows for _, rows in self._samples], axis=1))
        age_s = now_s - np.array([[taken_s] for taken_s, _ in self._samples])
        # Samples from when fewer agents were heard took their GPUs for overhead.
        other_w = np.where(history.unknown_w <= 1.01 * seen.unknown_w, history.other_w, math.nan)
        count = np.isfinite(other_w).sum(axis=0)
        so_far_w = np.where(np.isnan(self._learned_w), seen.declared_w, self._learned_w)
        # With no earlier sample left, what was learned from them is void too.
        so_far_w = np.where((count > 1) | np.isnan(proven_w), so_far_w, proven_w)
        # A meter that is ahead of the agents shows too much, which spoils most samples while caps come back.
        bounded_w = np.clip(so_far_w, other_w - history.unreported_w, other_w)
        median_w = column_median(bounded_w)
        self._notice_busiest(median_w, history.working_w.mean(axis=0))
        # Samples from while a job loads or writes a checkpoint lack what its nodes will draw when it goes on.
        most_w = np.minimum(self._busiest_w, seen.declared_w)
        waking_w = np.minimum(WAKING_SHARE * (seen.due_w - history.working_w), most_w - bounded_w)
        awake_w = column_median(bounded_w + np.fmax(0, waking_w))
        surprises_w = (history.overload_w - history.explained_w) * (np.isfinite(other_w) & (age_s <= _SURPRISE_FOR_S))
        # One that the readings since then do not bear out was the meter's own spike.
        borne_out_w = np.fmax.reduce(np.where(age_s <= settings.window_s, other_w, math.nan))
        return median_w, awake_w, np.minimum(np.fmax.reduce(surprises_w), borne_out_w), count

    def _notice_busiest(self, median_w: Array, working_w: Array) -> None:
        np.fmax(self._most_working_w, working_w, out=self._most_working_w)
        np.copyto(self._busiest_w, median_w, where=(working_w >= _AS_BUSY * self._most_working_w) & ~np.isnan(median_w))
