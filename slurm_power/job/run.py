"""`slurm-power run`: start the command, supervise it, and decide what to do at its end.

The command starts first. Modules that are slow to import are imported inside functions, after that.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from slurm_power.job.api import FOLDER_VARIABLE, JOB_VARIABLE, refresh_nfs_cache
from slurm_power.job.child import Child, exit_with
from slurm_power.job.environment import JobEnvironment, RunOptions, log, read_environment
from slurm_power.job.folder import RunFolder, folders_in

if TYPE_CHECKING:
    from slurm_power.slurm.own_job import JobState

_HEAD_START_S = 0.1  # The command has the processor to itself for this long.
_LEADER_FOLDER_TIMEOUT_S = 6.0
_LEADER_TIMEOUT_S = 660.0  # longer than the leader waits for its followers


def run(command: Sequence[str], options: RunOptions) -> NoReturn:
    env = read_environment(os.environ)
    if env.role in ("nested", "per_rank"):
        if env.role == "per_rank" and "0" in (os.environ.get("RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
            log("put `slurm-power run --` before mpirun or torchrun; here it only runs the command")
        exit_with(Child(command, {}).wait() or 0)

    # Slurm sets no restart count on a first attempt, so a job inherits that of a restarted job that submitted it.
    given_count, corrected = env.attempt, {}
    if given_count:
        env = _attempt_from_slurm(env, options) if env.role == "leader" else _attempt_from_leader(env, options)
        if not env.attempt:
            corrected = {"SLURM_RESTART_COUNT": "0"}

    folder = RunFolder.of(env, options.folder)
    variables = {FOLDER_VARIABLE: str(folder.path), JOB_VARIABLE: os.environ.get("SLURM_JOB_ID", "")}
    if env.role == "follower":
        exit_with(_follow(Child(command, variables | corrected), env, folder))

    # What tells one wrapped command of a script from another, while hosts and ports change with each attempt.
    scripts = (word for word in command[1:] if word.endswith((".py", ".sh")))
    started_at, program = time.time(), " ".join(map(os.path.basename, (command[0], *scripts)))[:200]
    try:
        folder.create(lambda: _is_superseded(env, options))
        record = {"program": program, "started_at": started_at, "cluster": env.cluster, "launch": env.launch}
        folder.write("run", record | {"count": given_count})
    except OSError as error:
        log(f"cannot use {folder.path}: {error.strerror}; the API will not work, so name another folder with --dir")
        folder.discard()
        if env.tasks == 1:  # Followers have already set the variables, and all tasks must agree.
            variables = {}

    child = Child(command, variables | corrected)
    try:
        child.wait(_HEAD_START_S)
        from slurm_power.job.ending import AttemptEnd
        from slurm_power.job.supervisor import Supervisor

        supervisor = Supervisor(child, options, env, folder, program, started_at)
        other_tasks_hang = supervisor.supervise()
        while (status := AttemptEnd(supervisor, other_tasks_hang=other_tasks_hang).handle()) is None:
            other_tasks_hang = False
        exit_with(status)
    except Exception as error:  # Our own fault never costs a job.
        log(f"the wrapper has failed ({error!r}), and only waits for the command; please report this")
        exit_with(child.wait() or 0)


def _follow(child: Child, env: JobEnvironment, folder: RunFolder) -> int:
    """All that a follower does: wait for its command, and leave the status for the leader."""
    status = child.wait() or 0
    folder.mark(f"ended/{env.task}={status}", "1")
    # With --kill-on-bad-exit, our status would have the leader killed before it could requeue the job.
    child.signals.clear()
    deadline_s = time.monotonic() + _LEADER_TIMEOUT_S
    while status and not child.signals and time.monotonic() < deadline_s:
        if not folder.read("orders").get("is_stop") or folder.read_mark("closed"):
            break
        time.sleep(1)
    return status


def _ask_slurm(env: JobEnvironment, options: RunOptions) -> "JobState | None":
    from slurm_power.job.slurm_link import POLL_TIMEOUT_S, connect

    link = connect(env, options)
    # It is worth the wait: with a wrong count, the wrapper would take its own run for an old one, and never requeue it.
    link.begin_poll(POLL_TIMEOUT_S, is_planned=True).join(POLL_TIMEOUT_S)
    return link.state if link.state and link.state.label else None


def _is_superseded(env: JobEnvironment, options: RunOptions) -> bool:
    """Whether a later attempt has begun. A node that gets no answer from Slurm may well have been given up."""
    state = _ask_slurm(env, options)
    return not state or (state.attempt or 0) > env.attempt


def _attempt_from_slurm(env: JobEnvironment, options: RunOptions) -> JobEnvironment:
    """Correct an inherited restart count. If an earlier attempt had a lower count, Slurm need not be asked."""
    for folder in folders_in(RunFolder.of(env, options.folder).path.parent):
        record = folder.read("run")
        if record.get("cluster") == env.cluster and record.get("count", env.attempt) < env.attempt:
            return env
    if state := _ask_slurm(env, options):
        return replace(env, label=state.label, attempt=env.attempt if state.attempt else 0)
    return env


def _attempt_from_leader(env: JobEnvironment, options: RunOptions) -> JobEnvironment:
    """Take the count from the name of the leader's folder, so that thousands of tasks do not ask slurmctld at once."""
    as_first = replace(env, attempt=0)
    deadline_s = time.monotonic() + _LEADER_FOLDER_TIMEOUT_S
    while time.monotonic() < deadline_s:
        if RunFolder.of(env, options.folder).read("run"):
            return env
        if RunFolder.of(as_first, options.folder).read("run").get("launch") == env.launch:
            return as_first
        time.sleep(0.2)
        refresh_nfs_cache(RunFolder.of(env, options.folder).path.parent)
    return _attempt_from_slurm(env, options)
