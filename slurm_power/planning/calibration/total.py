"""The nodes' samples, added up. No I/O."""

from dataclasses import dataclass

import numpy as np

from slurm_power.inputs.series.resample import Beat
from slurm_power.inputs.series.series import Array, Recording
from slurm_power.slurm import hostlist
from slurm_power.text import printable

# A missing node adds nothing to the sum. That makes the nodes seem to read low, which errs on the safe side.
MAX_MISSING_SHARE = 0.005
_PATCHY = 0.9


@dataclass(frozen=True, eq=False)
class Total:
    beat: Beat
    watts: Array  # NaN where too much of the load is missing
    patchy: list[str]  # the nodes that miss over a tenth of the time

    @property
    def known_s(self) -> float:
        return float(np.count_nonzero(~np.isnan(self.watts))) * self.beat.step_s

    def blame(self) -> str:
        return printable(hostlist.fold(self.patchy), 200)


def add_up(recording: Recording) -> Total:
    beat = Beat.of(recording)
    watts, missing_w = np.zeros(beat.cells, np.float32), np.zeros(beat.cells, np.float32)
    whole_w, known_cells = 0.0, []
    for series in recording.series:
        own_w, usual_w = beat.sampled(series), float(series.watts.mean())
        is_missing = np.isnan(own_w)
        np.add(watts, own_w, out=watts, where=~is_missing)
        np.add(missing_w, usual_w, out=missing_w, where=is_missing)
        whole_w += usual_w
        known_cells.append(beat.cells - np.count_nonzero(is_missing))
    watts[missing_w > MAX_MISSING_SHARE * whole_w] = np.nan
    least = _PATCHY * max(known_cells)
    return Total(beat, watts, [s.name for s, cells in zip(recording.series, known_cells, strict=True) if cells < least])
