"""Estimates each rating's overhead, the draw that is not a GPU: from the config, and from its meter. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from slurm_power.dimmer.arrays import Array, RatingTable, Table, TreeArrays, TreeChange, column, column_median
from slurm_power.dimmer.model import WAKING_SHARE, Telemetry

_MEDIAN_OVER_S = 40.0
_SURGE_FOR_S = 25.0  # until the median has caught up
_AS_BUSY = 0.95  # of the most nodes that have ever worked at once
_NOISE = 0.02  # of a budget


class DeclaredOverhead:
    """The overhead that the config declares, with the `correction` that calibration found for the nodes' readings.

    The whole correction is applied to the overhead, so that the GPUs' limits and readings stay in their own watts.
    """

    def __init__(self, tree: TreeArrays, telemetry: Telemetry) -> None:
        self._factor, self._declared_w, self._unknown_w = tree.correction, telemetry.declared_w, telemetry.unknown_w
        # A correction frees no watts for a silent node. While there is one, it applies only to nodes seen to work.
        is_unsure = (self._unknown_w > 0) & (self._factor < 1)
        self._uncorrected_w = np.where(is_unsure, self._declared_w - telemetry.working_w, tree.other_load_w)

    def beside(self, known_w: Array) -> Array:
        """The overhead while the GPUs report this draw."""
        nodes_w = np.maximum(0, known_w) + self._declared_w - self._uncorrected_w + self._unknown_w * (self._factor > 1)
        return self._corrected_w(nodes_w)

    def when_full(self, usable_w: Array) -> Array:
        """The overhead while the device is at its limit. Caps set from this do not follow the load's own swings."""
        true_w = np.maximum(0, usable_w - self._uncorrected_w - self._unknown_w * (self._factor < 1))
        return self._corrected_w(true_w / self._factor)

    def _corrected_w(self, nodes_w: Array) -> Array:
        # It is never negative, so GPUs never count for less than they report.
        corrected_w: Array = np.maximum(0, self._declared_w + (self._factor - 1) * nodes_w)
        return corrected_w


class MeteredOverhead(NamedTuple):
    """By rating, the overhead that its meter's recent readings imply, whether or not they are believed."""

    median_w: Array
    soon_w: Array  # what it will be with every job working, or what a sudden overload shows it to be
    samples: Array  # how many the median is from
    working_w: Array  # the declared overhead of the working nodes, on average over the samples
    has_reading: Array
    was_believed: Array  # at some time before


class _Sample(Table):
    """One decision's comparison of the meters with the agents."""

    overhead_w = column(math.nan)  # NaN with no reading
    overload_w = column(math.nan)  # the reading if it is too high, and otherwise 0
    explained_w = column(math.nan)  # the most of that reading that the GPUs can account for
    gpus_w = column(math.nan)  # known and unknown
    # These are as in `Telemetry`.
    expected_w = column(math.nan)
    unknown_w = column(math.nan)
    working_w = column(math.nan)
    unreported_w = column(math.nan)


class OverheadEstimator(RatingTable):
    """The meter's reading less the GPUs' own. The two see a step in load seconds apart, so it takes a median."""

    _learned_w = column(math.nan)  # the last median that was believed
    # From when the most nodes were working: their declared overhead, and the median then.
    _most_working_w = column(math.nan)
    _busiest_w = column(math.nan)

    def __init__(self, tree: TreeArrays) -> None:
        super().__init__(tree)
        self._samples: deque[tuple[float, _Sample]] = deque()

    def inherit(self, old: Self, change: TreeChange) -> None:
        super().inherit(old, change)
        self.clear(~self._tree.has_meter)
        for taken_s, old_sample in old._samples:
            sample = _Sample(len(self._tree.ratings))
            sample.copy_rows(change.rows, old_sample, change.old_rows)
            sample.clear(change.has_other_nodes | change.has_other_meter)
            self._samples.append((taken_s, sample))

    def take(self, telemetry: Telemetry, average_w: Array, latest_w: Array, proven_w: Array) -> MeteredOverhead:
        """Add the meters' readings as a sample. `proven_w` is NaN where a meter has proven no overhead."""
        self._add_sample(telemetry, average_w, latest_w)
        oldest, *later = (sample for _, sample in self._samples)
        history = oldest.map(lambda *columns: np.array(columns), *later)  # indexed by sample, and then by rating
        age_s = telemetry.now_s - np.array([[taken_s] for taken_s, _ in self._samples])

        # Samples from when fewer agents reported took those agents' GPUs for overhead.
        overhead_w = np.where(history.unknown_w <= 1.01 * telemetry.unknown_w, history.overhead_w, math.nan)
        count = np.isfinite(overhead_w).sum(axis=0)
        so_far_w = np.where(np.isnan(self._learned_w), telemetry.declared_w, self._learned_w)
        # With no earlier sample left, what was learned from them is void too.
        so_far_w = np.where((count > 1) | np.isnan(proven_w), so_far_w, proven_w)
        # A meter that is ahead of the agents shows too much, which spoils most samples while caps come back.
        bounded_w = np.clip(so_far_w, overhead_w - history.unreported_w, overhead_w)
        median_w = column_median(bounded_w)

        # Samples from while a job loads or writes a checkpoint lack what its nodes will draw when it goes on.
        working_w = history.working_w.mean(axis=0)
        np.fmax(self._most_working_w, working_w, out=self._most_working_w)
        np.copyto(self._busiest_w, median_w, where=(working_w >= _AS_BUSY * self._most_working_w) & ~np.isnan(median_w))
        most_w = np.minimum(self._busiest_w, telemetry.declared_w)
        waking_w = np.minimum(WAKING_SHARE * (telemetry.due_w - history.working_w), most_w - bounded_w)
        awake_w = column_median(bounded_w + np.fmax(0, waking_w))

        # An overload that the GPUs cannot explain counts at once, unless later readings show it to be a spike.
        surges_w = (history.overload_w - history.explained_w) * (np.isfinite(overhead_w) & (age_s <= _SURGE_FOR_S))
        confirmed_w = np.fmax.reduce(np.where(age_s <= telemetry.settings.window_s, overhead_w, math.nan))
        surge_w = np.minimum(np.fmax.reduce(surges_w), confirmed_w)
        return MeteredOverhead(
            median_w=median_w,
            soon_w=np.fmax(awake_w, surge_w),
            samples=count,
            working_w=np.nanmean(history.working_w, axis=0),
            has_reading=~np.isnan(latest_w),
            was_believed=~np.isnan(self._learned_w),
        )

    def learn(self, metered: MeteredOverhead, is_believed: Array, is_doubted: Array) -> Array:
        """Return the higher of what a meter shows, even a doubted one, and what it showed before it went silent."""
        is_followed = is_believed | (is_doubted & metered.was_believed)
        np.copyto(self._learned_w, np.maximum(0, metered.median_w), where=is_followed)
        highest_w: Array = np.fmax(self._learned_w, metered.soon_w * metered.has_reading)
        return highest_w

    def mean_gpus_w(self, window_s: float, now_s: float) -> tuple[Array, Array]:
        """The mean draw of all GPUs, and of those that reported one."""
        recent = [(sample.gpus_w, sample.gpus_w - sample.unknown_w) for sample in self._within(window_s, now_s)]
        all_w, known_w = np.nanmean(recent, axis=0)
        return all_w, known_w

    def unlisted_w(self) -> dict[str, int]:
        """By rating, what its meter has shown beyond all that the config declares."""
        excess_w = self._learned_w - self._tree.overhead_w
        by_name = self._by_name(excess_w, excess_w > _NOISE * self._tree.full_budget_w)
        return {name: round(watts) for name, watts in by_name.items()}

    def restore(self, unlisted_w: Mapping[str, int]) -> None:
        for row, watts in self._metered_rows(unlisted_w):
            self._learned_w[row] = self._tree.overhead_w[row] + watts

    def _within(self, age_s: float, now_s: float) -> list[_Sample]:
        return [sample for taken_s, sample in self._samples if now_s - taken_s <= age_s]

    def _add_sample(self, telemetry: Telemetry, average_w: Array, latest_w: Array) -> None:
        budget_w, settings, now_s = telemetry.budget_w, telemetry.settings, telemetry.now_s
        while self._samples and now_s - self._samples[0][0] > max(_MEDIAN_OVER_S, settings.window_s):
            self._samples.popleft()
        # The meter includes the unknown GPUs at what they draw now. They must count once, at their most.
        rest_w = latest_w - telemetry.known_w
        # Halfway from the trigger to the budget, so that noise around the trigger is no surge.
        alarm_w = budget_w * (100 + settings.trigger_percent) / 200
        recent = self._within(settings.window_s + 2 * settings.interval_s, now_s)
        sample = _Sample(
            len(rest_w),
            overhead_w=np.maximum(rest_w - telemetry.unknown_w, np.minimum(rest_w, telemetry.declared_w)),
            overload_w=np.where(latest_w > budget_w, latest_w, np.where(average_w > alarm_w, average_w, 0)),
            explained_w=np.fmax.reduce([telemetry.expected_w, *(earlier.expected_w for earlier in recent)]),
            gpus_w=telemetry.known_w + telemetry.unknown_w,
            expected_w=telemetry.expected_w,
            unknown_w=telemetry.unknown_w,
            working_w=telemetry.working_w,
            unreported_w=telemetry.unreported_w,
        )
        # The agents may report a surge after the meter has.
        for earlier in self._within(2 * settings.interval_s, now_s):
            np.maximum(earlier.explained_w, telemetry.expected_w, out=earlier.explained_w)
        self._samples.append((now_s, sample))
