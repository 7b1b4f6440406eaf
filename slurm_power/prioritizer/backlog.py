"""What a job would wait in order of arrival, as far as predictions tell. No I/O."""

import numpy as np

from slurm_power.prioritizer.queue import Cluster, Floats

# Work that comes later may stretch a job's backlog this far. Or one huge array would stop all older jobs' aging.
_MAX_BACKLOG_STRETCH = 2


def backlogs_s(gpu_s: Floats, first_s: Floats, cluster: Cluster) -> tuple[Floats, Floats]:
    """For waiting jobs, oldest first: each one's backlog now, and its first, from when it became eligible.

    The backlog is how long the cluster needs for all the work that it has, which is about what a new job would wait in
    order of arrival. `first_s` is NaN for a new job.
    """
    ahead_s = np.maximum((np.cumsum(gpu_s) + (cluster.held_gpus * cluster.left_s).sum()) / cluster.gpus, 1)
    first_s = np.where(np.isnan(first_s), ahead_s, first_s)
    return np.minimum(_MAX_BACKLOG_STRETCH * first_s, ahead_s[-1]), first_s
