"""Starts an empty step of a restarted job that has had neither a prolog nor a step on this node, before Slurm 23.02.

The plugin makes up for a skipped prolog only at a step, and a job that uses ssh starts none. The step also frees a
batch script: if slurmd forgets the job between the skip and the script, it waits twice MessageTimeout for the prolog
or any step, and then drains the node and holds the job.
"""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from slurm_power.agent import run_notes
from slurm_power.agent.caps import claims
from slurm_power.agent.steps import jobs_with_steps
from slurm_power.config.schema import Config
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import STARTED, Job, SlurmError
from slurm_power.slurm.slurmd import SlurmdSettings

log = logging.getLogger(__name__)

_ASK_EVERY_S = 5.0  # slurmd waits for 20 s by default.
_LAUNCH_S = 2.0  # for a step of the job's own, and for slurmd to forget the old run for certain
_SPARE_S = 60.0  # for the job to be launched
_STEP_S = 3600.0  # The step lasts as long as the prolog, and the end of srun would cancel it.
_MOST_STEPS = 3
_MAY_RUN = STARTED | {"PENDING", "REQUEUED", "REQUEUE_HOLD"}


class SkippedPrologs:
    def __init__(self, node: str, config: Callable[[], Config], run_dir: Path) -> None:
        self._node = node
        self._config = config
        self._run_dir = str(run_dir)
        self._ask_s = 0.0
        self._settled: set[tuple[int, float]] = set()  # the notes that need nothing more, with their times
        self._times_found: dict[tuple[int, float], int] = {}  # how often each note's job was found with no step

    def start_empty_steps(self, settings: SlurmdSettings | None) -> None:
        """Not if the prolog makes a container: without that the job would fail, while slurmd only holds it."""
        if not (settings and settings.may_skip_prolog) or settings.prolog_makes_container:
            return
        if time.monotonic() < self._ask_s or not self._config().enforces_anywhere():
            return
        self._ask_s, since = time.monotonic() + _ASK_EVERY_S, time.time() - settings.credential_s - _SPARE_S
        notes = set(run_notes.ended_at(self._run_dir).items())
        self._settled &= notes
        recent = {note for note in notes - self._settled if note[1] > since or note in self._times_found}
        slurm, times_found = self._config().slurm.client(), {}
        jobs = slurm.jobs([job_id for job_id, _ in recent])
        for note in sorted(recent):
            job, earlier = jobs.get(note[0]), self._times_found.get(note, 0)
            if not (job and job.state in _MAY_RUN) or earlier > _MOST_STEPS:
                self._settled.add(note)
            elif self._runs_with_no_step(job):
                times_found[note] = earlier
                # Slurm takes no step while a prolog of the job runs on any node, however long that takes.
                if slurm.run("squeue", "--all", "--noheader", f"--jobs={job.id}", "--format=%r").startswith(b"Prolog"):
                    continue
                times_found[note] += 1
                if earlier:
                    threading.Thread(target=self._run_empty_step, args=(job,), daemon=True).start()
                else:
                    self._ask_s = time.monotonic() + _LAUNCH_S
            elif earlier and job.is_on(self._node):
                times_found[note] = earlier
        self._times_found = times_found

    def _runs_with_no_step(self, job: Job) -> bool:
        is_back = job.state == "RUNNING" and job.attempt > 0 and self._node in job.nodes
        return is_back and job.id.raw not in jobs_with_steps(self._node)

    def _run_empty_step(self, job: Job) -> None:
        """Slurm takes a step only from the job's owner. With --overlap it counts none of the step's CPUs and memory."""
        at_epilog, config = run_notes.read_variables(f"{self._run_dir}/ended/{job.id.raw}"), self._config().slurm
        if not (group := at_epilog.get("SLURM_JOB_GID")):
            return
        log.info("job %d has had no prolog and no step here yet; starting an empty step", job.id.raw)
        job_flags = [f"--jobid={job.id.het_id or job.id.raw}"]
        if job.id.het_offset:
            job_flags.append(f"--het-group={job.id.het_offset}")
        owner_flags = (*job_flags, f"--uid={job.uid}", f"--gid={group}", "--job-name=slurm-power")
        size_flags = (f"--nodelist={self._node}", "--nodes=1", "--ntasks=1", "--overlap", "--gres=none", "--chdir=/")
        options = claims.options_for_task(at_epilog)  # If the late prolog cannot run, this step announces the job.
        try:
            slurm = Slurm(config.conf, config.bin, _STEP_S)
            slurm.run("srun", *owner_flags, *size_flags, "--mpi=none", "--immediate=2", "/bin/true", variables=options)
        except SlurmError as error:
            log.warning("the empty step of job %d has failed: %s", job.id.raw, error)
