"""What a user's commands ask of Slurm about that user's own jobs, with no more rights than the user has.

`submit` works as sbatch would at their prompt: with their environment and their folder.
"""

import os
import re
import signal
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_power.slurm import hostlist
from slurm_power.slurm.client import Slurm, conf_variables
from slurm_power.slurm.records import HOLDS_NODES, RAN, Job, SlurmError
from slurm_power.text import printable, quoted

_MAX_INCLUDE_DEPTH = 8
NodeStates = Mapping[str, Collection[str]]


@dataclass(frozen=True, kw_only=True)
class JobState:
    """The answer to a wrapper's question about one attempt, from Slurm or relayed by a daemon."""

    label: str = ""  # as squeue shows it; of a heterogeneous job, the leader's id
    attempt: int | None = None  # Slurm's count of restarts; None until Slurm has answered
    is_running: bool = True  # this attempt
    is_requeued: bool = False
    is_paused: bool = False  # by `scancel --signal=STOP` or `scontrol suspend`
    can_requeue: bool = True
    started_at: float | None = None
    ends_at: float | None = None
    is_preempted: bool = False
    drained: tuple[str, ...] = ()  # of its nodes
    down: tuple[str, ...] = ()
    user_jobs: int = 0  # how many its user has running; 0 if that was not asked


def read_node_states(slurm: Slurm, names: Collection[str] = ()) -> NodeStates:
    """The states of those nodes, or of all. It costs two requests, and is empty where PrivateData hides nodes."""
    choice = [f"--nodes={hostlist.fold(names)}"] if names else []
    shown = slurm.text("sinfo", "--all", "--noheader", *choice, "-O", "NodeList:|,StateComplete:|", check=False)
    rows = re.findall(r"(?m)^([^|\n]+)\|([^|\n]+)\|$", shown)
    groups = ((nodes, frozenset(states.upper().split("+"))) for nodes, states in rows)
    return {name: states for nodes, states in groups for name in hostlist.expand(nodes)}


def job_state_of(job: Job, attempt: int, nodes: NodeStates, user_jobs: Iterable[Job]) -> JobState:
    def nodes_in(*states: str) -> tuple[str, ...]:
        return tuple(name for name in job.nodes if any(state in nodes.get(name, ()) for state in states))

    return JobState(
        label=job.whole_label,
        attempt=job.attempt,
        is_running=job.state in HOLDS_NODES and job.attempt == attempt,
        is_requeued=job.attempt != attempt,
        is_paused=job.state in ("STOPPED", "SUSPENDED"),
        can_requeue=job.can_requeue,
        started_at=job.started_at,
        ends_at=job.ends_at,
        is_preempted=bool(job.preempted_at),
        drained=nodes_in("DRAIN", "FAIL"),
        down=nodes_in("DOWN", "NOT_RESPONDING"),
        user_jobs=sum(other.state in HOLDS_NODES and other.uid == job.uid for other in user_jobs),
    )


def _conf_text(path: Path, depth: int = 0) -> str:
    text = re.sub(r"#.*", "", path.read_text(errors="replace"))
    names = re.findall(r"(?mi)^\s*include\s+(\S+)", text) if depth < _MAX_INCLUDE_DEPTH else []
    return "\n".join([text, *(_conf_text(path.parent / name, depth + 1) for name in names)])


class OwnJob:
    """Every failure is a SlurmError. A request costs one of the user's tokens where slurmctld has `rl_enable`."""

    def __init__(self, slurm: Slurm, raw_id: int, label: str, attempt: int) -> None:
        self._slurm, self._raw_id, self.label, self._attempt = slurm, raw_id, label, attempt
        self._is_label_known = False
        self._settings: str | None = None

    @property
    def address(self) -> str:
        """The id that means this job alone. A job that an array's task has submitted inherits that task's variables."""
        return self.label if self._is_label_known or self.label.startswith(f"{self._raw_id}_") else str(self._raw_id)

    def learn_label(self, state: JobState) -> None:
        self.label, self._is_label_known = state.label, True

    def state(self, *, with_nodes: bool, uid: int | None = None) -> JobState:
        """Two requests, and two more for the nodes. With its user's id, it counts that user's running jobs too."""
        jobs = self._slurm.jobs([self._raw_id]) if uid is None else self._slurm.jobs_of_users([uid])
        if self._raw_id not in jobs:
            raise SlurmError(f"squeue does not list job {self.label}; check SLURM_CONF")
        job = jobs[self._raw_id]
        states = read_node_states(self._slurm, job.nodes) if with_nodes and job.nodes else {}
        return job_state_of(job, self._attempt, states, jobs.values() if uid is not None else ())

    def has_ended(self, raw_ids: Collection[int]) -> list[int]:
        known = self._slurm.jobs(raw_ids)
        return [raw_id for raw_id in raw_ids if raw_id not in known or known[raw_id].state in RAN]

    def _has_setting(self, pattern: str) -> bool:
        """From slurm.conf where it can be read, since that costs no request."""
        if self._settings is None:
            try:
                self._settings = _conf_text(self._slurm.conf)
            except OSError:
                self._settings = ""  # It is asked only once, whatever comes of it.
                self._settings = self._slurm.text("scontrol", "show", "config")
        return bool(re.search(pattern, self._settings, re.IGNORECASE))

    def may_be_preempted(self) -> bool:
        return self._has_setting(r"\bPreemptType *= *\"?(?!(preempt/)?none)\w")

    def is_rate_limited(self) -> bool:
        return self._has_setting(r"\brl_enable\b")

    def requeue(self) -> None:
        """One request. A job that has ended or been cancelled is left so, but a later attempt would be hit."""
        self._slurm.run("scontrol", "requeue", "Incomplete", self.address)

    def signal_step(self, step: int, number: int, het_ids: Collection[int] = ()) -> None:
        """A heterogeneous job's tasks all have the leader's id, but a step belongs to the components that it runs in.

        They share one count of steps. With a step after it, an array's raw id names only its last task.
        """
        steps = (f"{job}.{step}" for job in het_ids or [self._raw_id])
        # scancel runs inside that step, and would die of the signal, perhaps before it has told every node.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        try:
            self._slurm.run("scancel", f"--signal={number}", *steps)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def run_everywhere(
        self, nodes: int, gpus_per_node: int | None, het_group: int | None, command: Sequence[str]
    ) -> bytes:
        """One task on each node, beside the job's own steps. Its lines stay whole if they are under 1 kB."""
        shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap", "--cpu-bind=none"]
        if gpus_per_node:
            shape.append(f"--gpus-per-node={gpus_per_node}")
        if het_group is not None:
            shape.append(f"--het-group={het_group}")
        options = ["--job-name=slurm-power-probe", "--chdir=/", "--mpi=none", "--kill-on-bad-exit=0", "--quiet"]
        return self._slurm.run("srun", f"--jobid={self._raw_id}", *shape, *options, *command, check=False)


_TIMEOUT_S = 120  # sbatch itself retries for a minute, and one that is killed may leave a job that nobody knows.


def submit(slurm: Slurm, arguments: Sequence[str], variables: Mapping[str, str | None]) -> int:
    """Return the job's id. A variable whose value is None is removed from the environment."""
    done = _sbatch(slurm, ["--parsable", *arguments], variables)
    if done.returncode:
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in done.stderr.strip().splitlines())
        raise SlurmError(f"sbatch refused the job: {printable('; '.join(lines), 400)}")
    if not (match := re.search(r"(?m)^([0-9]+)(;\S+)?$", done.stdout)):
        raise SlurmError(f"sbatch printed no job id but {quoted(done.stdout or done.stderr)}; check its options")
    return int(match[1])


def filter_refusal(slurm: Slurm, arguments: Sequence[str]) -> str | None:
    """Why our job-submit filter would refuse the job. `--test-only` also fails for a job that would merely wait."""
    done = _sbatch(slurm, ["--test-only", *arguments], {})
    found = re.search(r"slurm-power: (.*)", done.stderr) if done.returncode else None
    return printable(found[1], 300) if found else None


def _sbatch(
    slurm: Slurm, arguments: Sequence[str], variables: Mapping[str, str | None]
) -> subprocess.CompletedProcess[str]:
    # With SBATCH_WAIT, sbatch would not return until the job had ended.
    merged = {**os.environ, **variables, **conf_variables(slurm.configured_conf), "SBATCH_WAIT": None}
    try:
        return subprocess.run(
            [slurm.program("sbatch"), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={name: value for name, value in merged.items() if value is not None},
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C must not come between a job's submission and its id.
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"sbatch gave no answer in {_TIMEOUT_S} s; see `squeue --me` for a stray job") from None
    except OSError as error:
        raise SlurmError(f"cannot run {slurm.program('sbatch')}: {error.strerror}; set bin under [slurm]") from None
