"""Writes the table from which the job-submit filter gives a new job its first site factor.

The filter has no formula of its own. The table expires, since first factors that no prioritizer ages would starve the
large jobs.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from slurm_power.config.schema import Paths
from slurm_power.files import make_folder, write_atomically
from slurm_power.prioritizer.decide import Scale
from slurm_power.prioritizer.observe import UNLIMITED_S
from slurm_power.prioritizer.policies import Cluster, Policy, Queue

FILTER_LAG_S = 3  # for which it may go on with a table that it has read
_VERSION = 1
_LIMITS_MIN = (
    *(1, 2, 5, 10, 15, 20, 30, 45, 60, 90),
    *(hours * 60 for hours in (2, 3, 4, 6, 8, 12, 18, 24, 36, 48, 72, 96, 120, 168, 240, 336)),
    UNLIMITED_S // 60,
)
_GPUS = 2.0 ** np.arange(16)


def table_path(paths: Paths) -> Path:
    return paths.run / "prioritizer/first-factors"


def table(policy: Policy, scale: Scale, partitions: Iterable[str], until: float) -> str:
    """Its version and end; the partitions; then each time limit in minutes, with the factors for 1, 2, 4... GPUs."""
    gpus, run_s = (grid.ravel() for grid in np.meshgrid(_GPUS, np.array(_LIMITS_MIN) * 60.0))
    ones = np.ones(len(gpus))
    alone = Queue(gpus, run_s, waited_s=0 * ones, tasks=ones, family=np.arange(len(gpus)), backlog_s=ones)
    factors = scale.factors(policy.score(alone, Cluster(_GPUS[-1], np.empty(0), np.empty(0))))
    rows = np.column_stack((_LIMITS_MIN, np.reshape(factors, (len(_LIMITS_MIN), -1))))
    lines = [f"{_VERSION} {until:.0f}", " ".join(partitions), *(" ".join(map(str, row)) for row in rows.tolist())]
    return "\n".join(lines) + "\n"


def offer(paths: Paths, text: str) -> None:
    make_folder(table_path(paths).parent)
    write_atomically(table_path(paths), text.encode(), mode=0o644)


def withdraw(paths: Paths) -> bool:
    """Return whether there was one."""
    try:
        table_path(paths).unlink()
    except FileNotFoundError:
        return False
    return True
