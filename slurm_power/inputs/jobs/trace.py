"""A history of jobs, whatever file it came from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from slurm_power.inputs.skipped import Skipped
from slurm_power.inputs.values import Floats

Ints = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class JobTrace:
    """One array entry for each job, in order of submission; ties keep the file's order."""

    source: str  # the file's name
    layout: str  # such as "sacct" or "swf"
    submit_s: Floats  # from the first job's
    run_s: Floats  # how long it really ran; 0 or more
    limit_s: Floats  # NaN where it had none
    gpus: Ints  # 1 or more
    nodes: Ints  # 0 where unknown
    # Equal numbers from 0 up stand for equal texts, and -1 for none.
    user: Ints
    name: Ints  # by its letters alone, as the prioritizer compares names
    array: Ints
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what a reader assumed, in whole sentences

    def __len__(self) -> int:
        return len(self.submit_s)
