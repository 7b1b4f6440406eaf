"""Ends the empty job steps that a dead node leaves stranded on a healthy one.

A slurmstepd whose tasks are gone still reports to srun and to the step's other nodes. If one of those is dead it
retries for one to six minutes, and Slurm cannot start the requeued job until it has ended.
"""

import contextlib
import logging
import time
from collections.abc import Mapping

import psutil

from slurm_power.agent.steps import NodeSteps, ProcessTable, Step, kill_stepd

log = logging.getLogger(__name__)

# A step that can still end by itself does so well within this.
_EMPTY_S = 1.0
_ORDER_LASTS_S = 5.0
_POLL_S = 0.5


def _is_alive(pid: int) -> bool:
    """A process whose first thread has ended shows as a zombie, though another may be stuck in a GPU's driver."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class StrandedSteps:
    def __init__(self, steps: NodeSteps) -> None:
        self._steps = steps
        self._due_s = 0.0
        self._empty_since_s: dict[psutil.Process, float] = {}

    def _old_steps(self, requeued_at: Mapping[int, float]) -> list[Step]:
        """srun's steps of the old runs. The batch and extern steps tidy up after the job, and are left alone."""
        found = []
        for step in self._steps.steps():
            if step.job_id in requeued_at and step.name.isdigit():
                with contextlib.suppress(psutil.Error):
                    if step.stepd.create_time() < requeued_at[step.job_id]:
                        found.append(step)
        return found

    def end_empty(self, requeued_s_ago: Mapping[int, float], received_s: float) -> None:
        """The watchdog repeats its order for as long as the steps could be in the way."""
        now_s = time.monotonic()
        if now_s - received_s > _ORDER_LASTS_S:
            self._empty_since_s = {}
        elif now_s >= self._due_s:
            received_at = time.time() - (now_s - received_s)
            steps = self._old_steps({job_id: received_at - ago_s for job_id, ago_s in requeued_s_ago.items()})
            table = ProcessTable()
            known, self._empty_since_s = self._empty_since_s, {}
            for step in steps:
                with contextlib.suppress(psutil.Error):
                    if not any(map(_is_alive, table.pids_of(step))):
                        self._empty_since_s[step.stepd] = since_s = known.get(step.stepd, now_s)
                        if now_s - since_s >= _EMPTY_S:
                            kill_stepd(step)
                            log.warning("ended step %d.%s, which was empty and waited for a lost node", *step[:2])
            self._due_s = time.monotonic() + _POLL_S
