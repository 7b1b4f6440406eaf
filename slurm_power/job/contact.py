"""The wrapper's line to Slurm and to our daemons."""

from collections.abc import Collection
from typing import Any

from slurm_power.history.rate import failure_rate_per_gpu_s
from slurm_power.history.records import RunSummary
from slurm_power.slurm.own_job import OwnJob

NODES_REPORT_S = 6.0  # from an attempt's start until a busy node has told the recorder of it


class Contact:
    """Outside Slurm there is nobody to ask."""

    job: OwnJob | None = None

    def failures_per_gpu_s(self) -> float:
        return failure_rate_per_gpu_s()

    def job_report(self) -> dict[str, Any] | None:
        """As `slurm-power job --json` prints it."""
        return None

    def ended_jobs(self, job_ids: Collection[int]) -> list[int]:
        """Those of which Slurm is sure."""
        return []

    def record(self, summary: RunSummary) -> bool:
        return False

    def hasten_restart(self) -> bool:
        """Slurm makes a requeued job wait two minutes, unless somebody who outlives it says otherwise."""
        return False
