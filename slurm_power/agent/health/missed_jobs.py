"""Makes slurmd forget the jobs that Slurm ended while this node was DOWN.

Nobody tells slurmd of their end, so it keeps them for ever, in memory and in its file `cred_state`. When such a job
comes back, slurmd takes it for the old run: it runs no prolog, and makes no extern step and no job container.

At a boot the file is removed before slurmd starts, as `slurmd -c` would have it. A slurmd that has gone on running is
shown a stand-in step of each job and made to register. slurmctld then aborts the job here, unless it runs here now.
"""

import contextlib
import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

import psutil
from msgspec import Struct

from slurm_power.agent import run_notes
from slurm_power.config.schema import Config, for_node
from slurm_power.files import StateFile
from slurm_power.slurm import slurmd
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job, SlurmError

log = logging.getLogger(__name__)

_ABORT_S = 5.0  # for slurmd to register and slurmctld to answer
_RETRY_S = 10.0  # slurmctld aborts no job that ended within MessageTimeout, which is this by default.
_SETTLE_S = 2.0  # A credential must be from a later second than the abort, and the epilog needs a moment to start.
_MAX_EPILOG_S = 300.0
_POSTPONE_S = 20
_RENEW_S = 5  # after which a job is put off again
_MAX_POSTPONEMENTS = 60  # five minutes or more; the job may be able to run on other nodes


class _SavedSlurmd(Struct):
    """Kept on disk, since at a boot slurmctld may be out of reach, and a configless node has no slurm.conf yet."""

    boot_id: str = ""
    spool_dir: str = ""
    begun_jobs: list[int] = []  # only before Slurm 23.02


class MissedJobs:
    def __init__(self, node: str, config: Callable[[], Config], state_dir: Path) -> None:
        self._node = node
        self._config = config
        self._run_dir = str(config().paths.run / "node" / node)
        self._file = StateFile(state_dir / "slurmd.json", _SavedSlurmd, _SavedSlurmd)
        self._saved = self._file.load_or_last_saved()
        self.settings: slurmd.SlurmdSettings | None = None
        self._older_slurmds: set[int] | None = None  # None unless this process has removed the file
        self._unended: set[int] = set()  # the jobs that have had a prolog since then, and no epilog
        self._last_ended: deque[int] = deque(maxlen=256)
        self._aborted_at: dict[int, float] = {}
        self._postponements: dict[int, int] = {}
        self._cleared: set[int] = set()
        self._retry_s = 0.0

    def clear_at_boot(self, *, may_act: bool) -> None:
        """Call it before the agent says that it is ready, which slurmd's unit waits for."""
        saved, boot_id = self._saved, for_node(self._config().agent.boot_id_file, self._node).read_text().strip()
        is_new_boot, saved.boot_id = saved.boot_id != boot_id, boot_id
        self._file.save(saved)
        if is_new_boot:
            run_notes.restore_begun(self._run_dir, saved.begun_jobs)
        if is_new_boot and may_act and saved.spool_dir and not slurmd.has_steps(Path(saved.spool_dir), self._node):
            Path(saved.spool_dir, "cred_state").unlink(missing_ok=True)
            self._older_slurmds = {p.pid for p in psutil.process_iter(["name"]) if p.info["name"] == "slurmd"}
            psutil.process_iter.cache_clear()

    def note_hook(self, kind: str, job_id: int) -> None:
        if kind == "prolog":
            self._unended.add(job_id)
        else:
            self._last_ended.append(job_id)
            self._unended.discard(job_id)

    def learn_settings(self) -> slurmd.SlurmdSettings:
        """Ask slurmctld for slurmd's settings, the first time only."""
        if not self.settings:
            self.settings = slurmd.read_settings(self._config().slurm.client(), self._node)
            self._saved.spool_dir = str(self.settings.spool_dir)
            self._file.save(self._saved)
        return self.settings

    def clear(self, missed: Collection[int]) -> tuple[int, ...]:
        """Do what is due, which can take seconds. Return those of the jobs that would now get their prolog."""
        if self.settings and self.settings.may_skip_prolog:
            self._saved.begun_jobs = run_notes.begun_since_boot(self._run_dir)
            self._file.save(self._saved)
        self._cleared.intersection_update(missed)
        self._aborted_at = {job_id: at for job_id, at in self._aborted_at.items() if job_id in missed}
        self._postponements = {job_id: self._postponements.get(job_id, 0) for job_id in missed}
        if job_ids := set(missed) - self._cleared:
            self._advance(job_ids, self._config().slurm.client(), self.learn_settings())
        return tuple(sorted(self._cleared))

    def _advance(self, job_ids: set[int], slurm: Slurm, settings: slurmd.SlurmdSettings) -> None:
        """Each job goes from known to slurmd, to aborted, to cleared. Until then its next run is put off."""
        process = slurmd.find_process(slurm, self._node)
        self._cleared |= self._never_known_to(process.pid, job_ids)
        jobs = slurm.jobs(job_ids - self._cleared)
        self._cleared |= {i for i, job in jobs.items() if job.state in HOLDS_NODES and self._node in job.nodes}

        self._note_aborts(job_ids, settings)
        aborted = (job_ids - self._cleared) & self._aborted_at.keys()
        finished = {i for i in aborted if _is_abort_over(self._aborted_at[i], jobs.get(i), process, slurm, settings)}
        if finished and settings.reload_removes_containers:
            # A killed slurmstepd leaves its container, which would fail the next run. The stand-in step has kept it.
            slurmd.reload_and_wait(slurm, self._node, process)
            process = slurmd.find_process(slurm, self._node)
        self._cleared |= finished

        self._postpone(slurm, [jobs[job_id] for job_id in (job_ids - self._cleared) & jobs.keys()])
        still_known = job_ids - self._cleared - self._aborted_at.keys()
        if still_known and time.monotonic() >= self._retry_s:
            self._abort(still_known, process, settings)

    def _never_known_to(self, slurmd_pid: int, job_ids: set[int]) -> set[int]:
        """A slurmd that started after we removed its file knows only the jobs whose hooks have run since."""
        if self._older_slurmds is None or slurmd_pid in self._older_slurmds:
            return set()
        return job_ids - self._unended - set(self._last_ended)

    def _note_aborts(self, job_ids: set[int], settings: slurmd.SlurmdSettings) -> None:
        if settings.tells_runs_apart:
            # Slurm aborts a run by itself if slurmd reports one of its steps, and ours would be a second abort.
            self._aborted_at |= {i: at for i, at in run_notes.ended_at(self._run_dir).items() if i in job_ids}
        for job_id in (job_ids - self._cleared) & self._aborted_at.keys():
            if slurmd.has_steps(settings.spool_dir, self._node, job_id):
                self._aborted_at[job_id] = time.time()  # The epilog starts only when they have ended.

    def _postpone(self, slurm: Slurm, jobs: list[Job]) -> None:
        """An admin may have resumed the node already, and a new run must meet neither the abort nor its epilog."""
        soon_at = time.time() + _POSTPONE_S - _RENEW_S
        due = [job for job in jobs if job.state == "PENDING" and job.eligible_at and job.eligible_at < soon_at]
        if not due or ((node := slurm.nodes([self._node]).get(self._node)) and node.is_drained):
            return
        for job in due:
            if self._postponements[job.id.raw] >= _MAX_POSTPONEMENTS:
                log.warning(
                    "slurmd still holds job %s's old run, and may skip the new one's prolog or refuse it as a "
                    "duplicate; drain this node, and once it is empty, restart slurmd with -c",
                    job.id,
                )
                self._cleared.add(job.id.raw)
                continue
            try:
                slurm.update_job(str(job.id), f"StartTime=now+{_POSTPONE_S}")
                self._postponements[job.id.raw] += 1
            except SlurmError as error:  # The abort is the job's best chance all the same.
                log.warning("could not put off job %s: %s", job.id, error)

    def _abort(self, job_ids: set[int], process: psutil.Process, settings: slurmd.SlurmdSettings) -> None:
        """Show slurmd a stand-in step of each job and make it register, so that slurmctld aborts the job here."""
        stand_ins = job_ids
        if settings.tells_runs_apart:
            stand_ins = {i for i in job_ids if not slurmd.has_steps(settings.spool_dir, self._node, i)}
            time.sleep(_SETTLE_S)  # A last step may only just have ended, and the site's lines come before our note.
            if not job_ids.isdisjoint([*_jobs_in_epilog(process), *run_notes.ended_at(self._run_dir)]):
                return
        steps = slurmd.StandInSteps(settings.spool_dir, self._node)
        self._retry_s = time.monotonic() + _ABORT_S + _RETRY_S
        with steps.listening(stand_ins):
            process.send_signal(signal.SIGHUP)  # as `systemctl reload slurmd` does; it registers, and jobs go on
            aborted = steps.wait_for_signals(_ABORT_S)
        for job_id in aborted:
            self._aborted_at[job_id] = time.time()
            log.info("slurmd now knows of the end of job %d's run here", job_id)
        if aborted == job_ids:
            self._retry_s = 0


def _jobs_in_epilog(process: psutil.Process) -> set[int]:
    job_ids = set()
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            if (variables := child.environ()).get("SLURM_SCRIPT_CONTEXT") == "epilog_slurmd":
                job_ids.add(int(variables["SLURM_JOB_ID"]))
    return job_ids


def _is_abort_over(
    aborted_at: float, job: Job | None, process: psutil.Process, slurm: Slurm, settings: slurmd.SlurmdSettings
) -> bool:
    since_s = time.time() - aborted_at
    is_remembered = since_s < settings.credential_s + _SETTLE_S  # slurmd keeps an ended job for that long.
    if is_remembered and _may_lose_container(slurm, settings, job):
        return False
    # slurmd removes the job's container only after the epilog, and would take a new run's with it.
    return since_s > _MAX_EPILOG_S or (since_s >= _SETTLE_S and not _jobs_in_epilog(process))


def _may_lose_container(slurm: Slurm, settings: slurmd.SlurmdSettings, job: Job | None) -> bool:
    """Only the first job to start is sure of its prolog, and a late one makes no extern step and no container."""
    if not (settings.may_skip_prolog and settings.prolog_makes_container and job and job.state == "PENDING"):
        return False
    return len(slurm.run("squeue", "--all", "--noheader", "--states=PENDING", "--format=%A").split()) > 1
