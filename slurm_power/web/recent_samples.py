"""Keeps every device's samples of the last 15 minutes, and joins them to the history's whole minutes. No I/O."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_power.history.power_packing import SeriesPoint, whole_w
from slurm_power.recorder.status.model import Overview

KEPT_S = 900
_SAMPLE_S = 8  # Samples over twice as far apart are not joined.


class _Sample(NamedTuple):
    time: float
    rows: dict[str, int]
    watts: NDArray[Any]


class RecentSamples:
    def __init__(self) -> None:
        self._samples: tuple[_Sample, ...] = ()  # Replaced and never changed, so that readers need no lock.

    def add(self, overview: Overview) -> None:
        kept = tuple(sample for sample in self._samples if 0 <= overview.time - sample.time <= KEPT_S)
        # A sample is dated by when dimmerd sent it, however often the recorder repeats it.
        measured_at = overview.time - (overview.power.age_s or 0)
        if not overview.power.is_stale and (not kept or measured_at > kept[-1].time + 0.5):
            rows = {device.name: row for row, device in enumerate(overview.devices)}
            if kept and kept[-1].rows == rows:
                rows = kept[-1].rows  # Shared, to save memory.
            watts = np.array([(d.draw_w, d.effective_w, d.cap_w) for d in overview.devices], np.float32)
            kept += (_Sample(measured_at, rows, watts),)
        self._samples = kept

    def points(self, device: str) -> list[SeriesPoint]:
        points = []
        for sample in self._samples:
            if device in sample.rows:
                draw_w, budget_w, cap_w = map(whole_w, sample.watts[sample.rows[device]])
                points.append(SeriesPoint(sample.time, draw_w, draw_w, budget_w, cap_w))
        return points


def join_series(
    minutes: Sequence[SeriesPoint], samples: Sequence[SeriesPoint], *, is_close_up: bool
) -> list[SeriesPoint]:
    """Each point holds until the next, and one with no values begins a gap. In a close-up, samples replace minutes."""
    if is_close_up:
        sampled = {sample.time // 60 for sample in samples}
        if samples and minutes and minutes[0].time // 60 < samples[0].time // 60:
            sampled.remove(samples[0].time // 60)  # Only the history has the first part of that minute.
        minutes = [minute for minute in minutes if minute.time // 60 not in sampled]
    elif minutes:
        samples = [sample for sample in samples if sample.time >= minutes[-1].time + 60]
    with_durations = [(point, 60) for point in minutes] + [(point, _SAMPLE_S) for point in samples]
    points: list[SeriesPoint] = []
    ends_at = None
    for point, duration_s in sorted(with_durations, key=lambda pair: pair[0].time):
        allowed_gap_s = _SAMPLE_S if duration_s == _SAMPLE_S else 0
        if ends_at is not None and point.time > ends_at + allowed_gap_s:
            points.append(SeriesPoint(ends_at, None, None, None, None))
        points.append(point)
        ends_at = point.time + duration_s
    return points if ends_at is None else [*points, SeriesPoint(ends_at, None, None, None, None)]
