"""Makes slurmd forget the jobs that Slurm ended while this node was DOWN, so that their next runs get a prolog.

Nobody tells slurmd of their end, so it keeps them for ever, in memory and in its file `cred_state`. When such a job
comes back, slurmd takes it for the old run: it runs no prolog, and makes no extern step and no job container.

At a boot the file is removed before slurmd starts, as `slurmd -c` would have it. A slurmd that has gone on running is
shown a stand-in step of each job and made to register. slurmctld then aborts the job here, unless it runs here now.
"""

import contextlib
import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

import psutil
from msgspec import Struct

from slurm_power.agent import run_notes
from slurm_power.agent.caps import claims
from slurm_power.agent.steps import jobs_with_steps
from slurm_power.config.schema import Config, for_node
from slurm_power.files import StateFile
from slurm_power.service.daemon import Daemon
from slurm_power.slurm import slurmd
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, STARTED, Job, SlurmError
from slurm_power.slurm.slurmd import SlurmdSettings

log = logging.getLogger(__name__)

_ABORT_S = 5.0  # for slurmd to register and slurmctld to answer
_RETRY_S = 10.0  # slurmctld aborts no job that ended within MessageTimeout, which is this by default.
_SETTLE_S = 2.0  # A credential must be from a later second than the abort, and the epilog needs a moment to start.
_MAX_EPILOG_S = 300.0
_POSTPONE_S = 20
_RENEW_S = 5  # after which a job is put off again
_MAX_POSTPONEMENTS = 60  # five minutes or more; the job may be able to run on other nodes
_ASK_EVERY_S = 5.0  # slurmd waits for 20 s by default.
_LAUNCH_S = 2.0  # for a step of the job's own, and for slurmd to forget the old run for certain
_SPARE_S = 60.0  # for the job to be launched
_STEP_S = 3600.0  # The step lasts as long as the prolog, and the end of srun would cancel it.
_MOST_STEPS = 3
_MAY_RUN = STARTED | {"PENDING", "REQUEUED", "REQUEUE_HOLD"}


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
        self.settings: SlurmdSettings | None = None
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

    def learn_settings(self) -> SlurmdSettings:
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

    def _advance(self, job_ids: set[int], slurm: Slurm, settings: SlurmdSettings) -> None:
        """Each job goes from known to slurmd, to aborted, to cleared. Until then its next run is put off."""
        process = slurmd.find_process(slurm, self._node)
        if self._older_slurmds is not None and process.pid not in self._older_slurmds:
            # A slurmd that started after we removed its file knows only the jobs whose hooks have run since.
            self._cleared |= job_ids - self._unended - set(self._last_ended)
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

    def _note_aborts(self, job_ids: set[int], settings: SlurmdSettings) -> None:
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
                log.warning("slurmd still holds job %s's old run; drain this node and restart slurmd with -c", job.id)
                self._cleared.add(job.id.raw)
                continue
            try:
                slurm.update_job(str(job.id), f"StartTime=now+{_POSTPONE_S}")
                self._postponements[job.id.raw] += 1
            except SlurmError as error:  # The abort is the job's best chance all the same.
                log.warning("could not put off job %s: %s", job.id, error)

    def _abort(self, job_ids: set[int], process: psutil.Process, settings: SlurmdSettings) -> None:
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
    aborted_at: float, job: Job | None, process: psutil.Process, slurm: Slurm, settings: SlurmdSettings
) -> bool:
    since_s = time.time() - aborted_at
    is_remembered = since_s < settings.credential_s + _SETTLE_S  # slurmd keeps an ended job for that long.
    # Only the first job to start is sure of its prolog, and a late one makes no extern step and no container.
    is_at_risk = settings.may_skip_prolog and settings.prolog_makes_container and job and job.state == "PENDING"
    list_pending = ("squeue", "--all", "--noheader", "--states=PENDING", "--format=%A")
    if is_remembered and is_at_risk and len(slurm.run(*list_pending).split()) > 1:
        return False
    # slurmd removes the job's container only after the epilog, and would take a new run's with it.
    return since_s > _MAX_EPILOG_S or (since_s >= _SETTLE_S and not _jobs_in_epilog(process))


class SkippedPrologs:
    """Starts an empty step of a restarted job that has had neither a prolog nor a step here, before Slurm 23.02.

    The plugin makes up for a skipped prolog only at a step, and a job that uses ssh starts none. The step also frees a
    batch script: if slurmd forgets the job between the skip and the script, it waits twice MessageTimeout for the
    prolog or any step, and then drains the node and holds the job.
    """

    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._node, self._run_dir = daemon, daemon.host, str(daemon.run_dir)
        self._ask_s = 0.0
        self._settled: set[tuple[int, float]] = set()  # the notes that need nothing more, with their times
        self._times_found: dict[tuple[int, float], int] = {}  # how often each note's job was found with no step

    def start_empty_steps(self, settings: SlurmdSettings | None) -> None:
        """Not if the prolog makes a container: without that the job would fail, while slurmd only holds it."""
        if not (settings and settings.may_skip_prolog) or settings.prolog_makes_container:
            return
        if time.monotonic() < self._ask_s or not self._daemon.config.enforces_anywhere():
            return
        self._ask_s, since = time.monotonic() + _ASK_EVERY_S, time.time() - settings.credential_s - _SPARE_S
        notes = set(run_notes.ended_at(self._run_dir).items())
        self._settled &= notes
        recent = {note for note in notes - self._settled if note[1] > since or note in self._times_found}
        slurm, times_found = self._daemon.config.slurm.client(), {}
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
        at_epilog, config = run_notes.read_variables(f"{self._run_dir}/ended/{job.id.raw}"), self._daemon.config.slurm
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
