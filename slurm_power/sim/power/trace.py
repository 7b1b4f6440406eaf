"""A recorded power trace, as the shape of every job's load."""

from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path

import numpy as np

from slurm_power.curves.curve import Floats
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.read import SeriesOptions, read_recording
from slurm_power.sim.power.hall import load_for
from slurm_power.text import quoted

MIN_S = 10
MAX_S = 31 * 86_400
MAX_SERIES_S = 50_000_000  # seconds times series


@dataclass(frozen=True, eq=False)
class LoadTrace:
    power: Floats  # for each second, as a share of the peak
    notes: list[str] = field(default_factory=list)

    def load(self, rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
        """Each job enters the trace at a second of its own, and starts again at its end."""
        return load_for(self.power.take(np.arange(seconds) + rng.integers(len(self.power)), mode="wrap"), idle_share)


def read_load_trace(path: Path) -> LoadTrace:
    """All its series are added up, over the time that they all cover."""
    recording = read_recording(path, SeriesOptions(zone=UTC, is_shape_only=True))
    late = max(recording.series, key=lambda series: series.times_s[0])
    early = min(recording.series, key=lambda series: series.times_s[-1])
    first_s, span_s = late.times_s[0], early.times_s[-1] - late.times_s[0]
    longest_s = min(MAX_S, MAX_SERIES_S // len(recording.series))
    if not MIN_S <= span_s <= longest_s:
        names = " and ".join(quoted(f"{series.name} {series.part}".strip()) for series in (late, early))
        what = "the trace covers" if late is early else f"the series {names} share"
        step = f"give {MIN_S} to {longest_s:,} s, and put the times' unit in the heading, as in t_ms"
        why = f"{recording.source}: {what} {max(0, span_s):,.0f} s; {step}"
        raise SlurmPowerError("\n".join([*recording.notes, why]))
    total_w = np.zeros(int(span_s))
    for series in recording.series:
        # A sample holds until the next. Interpolating would soften the very steps that a controller must meet.
        energy_j = np.concatenate([[0], np.cumsum(series.watts[:-1] * np.diff(series.times_s))])
        total_w += np.diff(np.interp(np.arange(len(total_w) + 1), series.times_s - first_s, energy_j))
    if total_w.max() <= 0:
        raise SlurmPowerError(f"{recording.source}: the power is 0 throughout; is it the right column?")
    return LoadTrace(total_w / total_w.max(), recording.notes)
