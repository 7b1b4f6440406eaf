"""Frees a batch script for which slurmd 22.05 waits in vain.

slurmd skips the prolog of a job that it still remembers. If it forgets the job before the batch script arrives, it
waits twice MessageTimeout for that prolog, and then drains the node and holds the job. Any step of the job ends the
wait, so the agent starts an empty one. The plugin then runs the prolog, as it does for any step.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from slurm_power.agent import run_notes
from slurm_power.agent.steps import steps_listening
from slurm_power.config.schema import Config
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.records import CRASHED, JobStatus
from slurm_power.slurm.slurmd import SlurmdSettings

log = logging.getLogger(__name__)

_ASK_EVERY_S = 5.0  # slurmd waits for 20 s by default.
_LAUNCH_S = 2.0  # for a batch script that is not stuck, and for slurmd to forget the old run for certain
_SPARE_S = 60.0  # for the job to be launched
_MAY_COME_BACK = CRASHED | {"PENDING", "COMPLETING", "REQUEUED", "REQUEUE_HOLD", "CONFIGURING"}


class StuckLaunches:
    def __init__(self, node: str, config: Callable[[], Config], run_dir: Path) -> None:
        self._node = node
        self._config = config
        self._run_dir = str(run_dir)
        self._ask_s = 0.0
        self._settled: set[tuple[int, float]] = set()  # the notes that need nothing more, with their times
        self._suspects: set[tuple[int, float]] = set()

    def free(self, settings: SlurmdSettings | None) -> None:
        """Without its container the job would fail, where slurmd only holds it."""
        if not (settings and settings.may_skip_prolog) or settings.prolog_makes_container:
            return
        if time.monotonic() < self._ask_s or not self._config().enforces_anywhere():
            return
        self._ask_s, now = time.monotonic() + _ASK_EVERY_S, time.time()
        notes = set(run_notes.ended_at(self._run_dir).items())
        self._settled &= notes
        # The batch host of a job that waits for a slow prolog elsewhere stays a suspect for as long as that takes.
        recent = {note for note in notes if now - note[1] < settings.credential_s + _SPARE_S or note in self._suspects}
        slurm, suspects, self._suspects = self._config().slurm.commands(), self._suspects, set()
        jobs = slurm.statuses([job_id for job_id, _ in recent - self._settled])
        for note in sorted(recent - self._settled):
            job = jobs.get(note[0])
            if job and job.state in _MAY_COME_BACK:
                continue
            if not (job and self._lacks_batch_step(slurm, job)):
                self._settled.add(note)
                continue
            self._suspects.add(note)
            if note in suspects:
                self._start_empty_step(slurm, job)
            else:
                self._ask_s = time.monotonic() + _LAUNCH_S

    def _lacks_batch_step(self, slurm: Slurm, job: JobStatus) -> bool:
        if not (job.state == "RUNNING" and job.attempt and self._node in job.nodes) or job.id.het_offset:
            return False
        if any(job_id == job.id.raw for job_id, _ in steps_listening(self._node)):
            return False
        hosts = slurm.run("squeue", "--all", "--noheader", f"--jobs={job.id}", "--format=%B").split()
        return hosts[:1] == [self._node.encode()]

    def _start_empty_step(self, slurm: Slurm, job: JobStatus) -> None:
        """Slurm takes a step only from the job's owner, and none while a prolog of the job runs elsewhere."""
        if group := run_notes.read_ended(self._run_dir, job.id.raw).get("SLURM_JOB_GID"):
            log.info("job %d has no batch step here yet; starting an empty step, in case slurmd waits", job.id.raw)
            whose = (f"--jobid={job.id.raw}", f"--uid={job.uid}", f"--gid={group}", "--job-name=slurm-power")
            where = (f"--nodelist={self._node}", "--nodes=1", "--ntasks=1", "--overlap", "--gres=none", "--chdir=/")
            slurm.run("srun", *whose, *where, "--mpi=none", "--immediate=2", "/bin/true", check=False)
