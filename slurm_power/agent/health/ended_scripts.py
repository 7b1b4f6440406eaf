"""Notices the batch scripts that have ended on this node, of jobs that still hold their GPUs.

While slurmctld does not answer, such a job shows as running, and its end gets the time at which slurmctld learns of it.
So it would pass for the victim of a later fault. slurmstepd removes a script's file as soon as the script has ended.
"""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from slurm_power.history.records import Usage
from slurm_power.wire.messages import crash_lead_s


class EndedScripts:
    def __init__(self) -> None:
        self._ended_s: dict[tuple[int, int], float] = {}  # by raw id and restart count; infinite while it runs

    def update(self, spool: Path, runs: Iterable[Usage], now_s: float) -> None:
        """A script that was never seen runs on another node, or has yet to begin."""
        known, self._ended_s = self._ended_s, {}
        for usage in runs:
            run = usage.job_id, usage.attempt
            if os.access(spool / f"job{usage.job_id:05}" / "slurm_script", os.F_OK):
                self._ended_s[run] = math.inf
            elif run in known:
                self._ended_s[run] = min(known[run], now_s)

    def before(self, fault_s: float, *, is_probed: bool) -> tuple[int, ...]:
        """The raw ids of the jobs that this fault came too late to end."""
        lead_s = crash_lead_s(is_probed=is_probed)
        ended = [run for run, at_s in self._ended_s.items() if at_s < fault_s - lead_s]
        self._ended_s |= dict.fromkeys(ended, -math.inf)  # A probe may yet report the fault that was just logged.
        return tuple(sorted(job_id for job_id, _ in ended))

    def ended_runs(self) -> tuple[tuple[int, int], ...]:
        return tuple(sorted(run for run, at_s in self._ended_s.items() if at_s < math.inf))
