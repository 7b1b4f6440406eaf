"""The wrapper's line to Slurm and to our daemons."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from slurm_power.history.rate import failure_rate_per_gpu_s
from slurm_power.history.records import RunSummary
from slurm_power.slurm.job_state import JobState
from slurm_power.slurm.own_job import OwnJob

NODES_REPORT_S = 6.0  # from an attempt's start until a busy node has told the recorder of it


class Relayed(NamedTuple):
    standing: JobState
    read_s: float  # when the daemon began to ask Slurm, on our monotonic clock
    ended: list[int]  # of the other jobs that it was asked about


class Contact:
    """Outside Slurm there is nobody to ask."""

    job: OwnJob | None = None

    def failures_per_gpu_s(self) -> float:
        return failure_rate_per_gpu_s()

    def job_report(self) -> dict[str, Any] | None:
        """As `slurm-power job --json` prints it."""
        return None

    def relayed_standing(self, since_s: float, patience_s: float, others: Collection[int]) -> Relayed | None:
        """As a daemon has had it from Slurm since that time."""
        return None

    def relay_requeue(self, patience_s: float, is_called_off: Callable[[], bool]) -> bool | None:
        """Have a daemon requeue the job. False if this attempt was over already."""
        return None

    def record(self, summary: RunSummary) -> bool:
        return False

    def hasten_restart(self) -> bool:
        """Slurm makes a requeued job wait two minutes, unless somebody who outlives it says otherwise."""
        return False
