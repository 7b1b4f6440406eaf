"""All that a policy may know. It holds no job's true duration."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class Queue(NamedTuple):
    """The waiting jobs that compete for the same GPUs, one entry each. No policy knows a true duration."""

    gpus: Floats  # 1 or more
    run_s: Floats  # as predicted; 1 or more
    waited_s: Floats
    tasks: Floats  # how many of it could start: more for a job array, and none while a limit holds it back
    family: Ints  # the same number for similar jobs
    backlog_s: Floats  # that its wait is measured against; see `backlogs_s`


class Cluster(NamedTuple):
    """Those GPUs, and the jobs that run on them."""

    gpus: float
    held_gpus: Floats
    left_s: Floats  # as predicted
