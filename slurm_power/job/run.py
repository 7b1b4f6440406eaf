"""`slurm-power run`. The command starts first; all that is slow to import comes after that."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from slurm_power.job.api import FOLDER_VARIABLE, JOB_VARIABLE, refresh
from slurm_power.job.child import Child, exit_with
from slurm_power.job.environment import JobEnvironment, find_place
from slurm_power.job.folder import RunFolder, folders_in, program_name
from slurm_power.job.log import say
from slurm_power.job.options import Options

if TYPE_CHECKING:
    from slurm_power.job.supervisor import Supervisor
    from slurm_power.slurm.job_state import JobState

_SHORT_S = 0.1  # The command has the processor to itself for this long.
_FOLDER_COMES_S = 6.0
_FIRST_PROBE_S, _PROBE_EVERY_S = 5.0, 60.0  # for tasks that outlast the leader's
_LEADER_PATIENCE_S = 660.0  # longer than the leader waits for us


def run(command: Sequence[str], options: Options) -> NoReturn:
    place = find_place(os.environ)
    if place.role in ("guest", "stray"):
        if place.role == "stray" and "0" in (os.environ.get("RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
            say("put `slurm-power run --` before mpirun or torchrun; here it only runs the command")
        exit_with(Child(command, {}).wait() or 0)
    mended, count = {}, place.attempt
    if place.attempt:
        place = _as_slurm_has_it(place, options) if place.role == "leader" else _as_the_leader_has_it(place, options)
        if not place.attempt:
            mended = {"SLURM_RESTART_COUNT": "0"}
    folder = RunFolder.of(place, options.folder)
    variables = {FOLDER_VARIABLE: str(folder.path), JOB_VARIABLE: os.environ.get("SLURM_JOB_ID", "")}
    if place.role == "follower":
        exit_with(_follow(Child(command, variables | mended), place, folder))
    started_at, program = time.time(), program_name(command)
    try:
        folder.create(lambda: _is_superseded(place, options))
        about = {"program": program, "started_at": started_at, "cluster": place.cluster, "launch": place.launch}
        folder.write("run", about | {"count": count})
    except OSError as error:
        say(f"cannot use {folder.path}: {error.strerror}; the API will not work, so name another folder with --dir")
        folder.discard()
        variables = variables if place.tasks > 1 else {}  # The followers have set theirs, and all must agree.
    child = Child(command, variables | mended)
    try:
        exit_with(_lead(child, options, place, folder, program, started_at))
    except Exception as error:  # Our own fault never costs a job.
        say(f"the wrapper has failed ({error!r}), and only waits for the command; please report this")
        exit_with(child.wait() or 0)


def _ask_slurm(place: JobEnvironment, options: Options) -> "JobState | None":
    from slurm_power.job.cluster import ClusterContact
    from slurm_power.job.slurm_link import PATIENCE_S, SlurmLink

    contact = ClusterContact(place, place.job_id or 0, options.config)
    link = SlurmLink(contact, contact.job, place, options.poll_every_s)
    # With a wrong count, the wrapper would take its own run for an old one, and never requeue it.
    link.begin_poll(PATIENCE_S, is_planned=True).join(PATIENCE_S)
    return link.standing if link.standing and link.standing.label else None


def _is_superseded(place: JobEnvironment, options: Options) -> bool:
    """A node that is cut off from Slurm gets no answer, and may well have been given up."""
    return not (standing := _ask_slurm(place, options)) or (standing.attempt or 0) > place.attempt


def _is_surely_restarted(place: JobEnvironment, options: Options) -> bool:
    """An earlier attempt has had a lower count in its environment, so this one's is not inherited."""
    runs = (folder.read("run") for folder in folders_in(RunFolder.of(place, options.folder).path.parent))
    return any(run.get("cluster") == place.cluster and run.get("count", place.attempt) < place.attempt for run in runs)


def _as_slurm_has_it(place: JobEnvironment, options: Options) -> JobEnvironment:
    """Slurm sets no count on a first attempt, so a job that a restarted one has submitted inherits that one's."""
    if _is_surely_restarted(place, options) or not (standing := _ask_slurm(place, options)):
        return place
    return replace(place, label=standing.label, attempt=place.attempt if standing.attempt else 0)


def _as_the_leader_has_it(place: JobEnvironment, options: Options) -> JobEnvironment:
    """The leader's folder shows it, so that thousands of tasks need not ask slurmctld at once."""
    first = replace(place, attempt=0)
    deadline_s = time.monotonic() + _FOLDER_COMES_S
    while time.monotonic() < deadline_s:
        if RunFolder.of(place, options.folder).read("run"):
            return place
        if RunFolder.of(first, options.folder).read("run").get("launch") == place.launch:
            return first
        time.sleep(0.2)
        refresh(RunFolder.of(place, options.folder).path.parent)
    return _as_slurm_has_it(place, options)


def _lead(
    child: Child, options: Options, place: JobEnvironment, folder: RunFolder, program: str, started_at: float
) -> int:
    child.wait(_SHORT_S)
    from slurm_power.job.finish import Finish
    from slurm_power.job.supervisor import Run, Supervisor

    supervisor = Supervisor(
        Run(options=options, place=place, folder=folder, program=program, started_at=started_at, child=child)
    )
    watches_others = options.ends_hangs and place.tasks > 1
    if child.wait(0) is None or watches_others:
        supervisor.start()
    while child.wait(0.25) is None and not supervisor.outcome:
        pass
    is_cut_short = watches_others and child.status == 0 and not supervisor.stop and _outstay_tasks(supervisor)
    return Finish(supervisor, has_tasks_left=is_cut_short)()


def _outstay_tasks(supervisor: "Supervisor") -> bool:
    """Keep the hang watch going until the other tasks have ended. Return whether they hang."""
    run, rest_s = supervisor.run, _FIRST_PROBE_S
    began_s = time.monotonic()
    probe_due_s = began_s + rest_s
    while len(run.folder.ended_tasks()) < run.place.tasks - 1:
        if supervisor.outcome:
            return True
        if any(at_s > began_s for at_s in run.child.signals.copy().values()):
            break  # Whoever sent it expects task 0 to be gone.
        if time.monotonic() >= probe_due_s:  # A task that was killed leaves no word.
            if not any(reading.processes for reading in supervisor.eyes.everywhere().values()):
                break
            rest_s = min(2 * rest_s, _PROBE_EVERY_S)
            probe_due_s = time.monotonic() + rest_s
        time.sleep(0.25)
    return False


def _follow(child: Child, place: JobEnvironment, folder: RunFolder) -> int:
    status = child.wait() or 0
    folder.mark(f"ended/{place.task}={status}", "1")
    # With --kill-on-bad-exit, our status would have the leader killed before it could requeue the job.
    child.signals.clear()
    deadline_s = time.monotonic() + _LEADER_PATIENCE_S
    while status and not child.signals and time.monotonic() < deadline_s:
        if not folder.read("orders").get("is_stop") or folder.marked("closed"):
            break
        time.sleep(1)
    return status
