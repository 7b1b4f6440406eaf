"""What the wrapper needs to know of its job. It asks for that alone, or a daemon asks for many jobs at once."""

import pwd
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.slurm import hostlist, parse
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.records import HOLDS_NODES, JobStatus

_TIME_FIELDS = ("StartTime", "EndTime", "PreemptTime")
NodeStates = Mapping[str, Collection[str]]


@dataclass(frozen=True, kw_only=True)
class JobState:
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


class TimedJob(NamedTuple):
    status: JobStatus
    started_at: int | None
    ends_at: int | None
    preempted_at: int | None

    @property
    def label(self) -> str:
        return str(self.status.id.het_id or self.status.id)


def has_name(uid: int) -> bool:
    """squeue refuses any other."""
    try:
        pwd.getpwuid(uid)
    except KeyError:
        return False
    return True


def read_jobs(slurm: Slurm, *, uids: Collection[int] = (), raw_id: int | None = None) -> dict[int, TimedJob]:
    """By raw id: those users' jobs, or that job and its kin. For two users, slurmctld sends the whole queue."""
    choice = [f"--jobs={raw_id}"] if raw_id else []
    if uids and all(map(has_name, uids)):
        choice.append(f"--user={','.join(map(str, uids))}")
    fields = "".join(f"{name}:|," for name in (*_TIME_FIELDS, *parse.STATUS_FIELDS)).removesuffix(",")
    shown = slurm.run("squeue", "--all", "--array", "--noheader", "--states=all", *choice, "-O", fields)
    # An array's waiting tasks get a line each, but are one record.
    rows = {row[4]: row for row in re.findall(rb"(?m)^([^|]*)\|([^|]*)\|([^|]*)\|((\d+)\|.*)$", shown)}.values()
    statuses = parse.statuses(b"\n".join(row[3] for row in rows))
    return {
        status.id.raw: TimedJob(status, *(int(time) if time.isdigit() else None for time in row[:3]))
        for status, row in zip(statuses, rows, strict=True)
    }


def read_node_states(slurm: Slurm, names: Collection[str] = ()) -> NodeStates:
    """Of those nodes or all, in two requests. Empty where PrivateData hides them."""
    choice = [f"--nodes={hostlist.fold(names)}"] if names else []
    shown = slurm.run("sinfo", "--all", "--noheader", *choice, "-O", "NodeList:|,StateComplete:|", check=False)
    rows = re.findall(r"(?m)^([^|\n]+)\|([^|\n]+)\|$", shown.decode(errors="replace"))
    groups = ((nodes, frozenset(states.upper().split("+"))) for nodes, states in rows)
    return {name: states for nodes, states in groups for name in hostlist.expand(nodes)}


def job_state_of(job: TimedJob, attempt: int, nodes: NodeStates, user_jobs: Iterable[TimedJob]) -> JobState:
    status = job.status

    def nodes_in(*states: str) -> tuple[str, ...]:
        return tuple(name for name in status.nodes if any(state in nodes.get(name, ()) for state in states))

    return JobState(
        label=job.label,
        attempt=status.attempt,
        is_running=status.state in HOLDS_NODES and status.attempt == attempt,
        is_requeued=status.attempt != attempt,
        is_paused=status.state in ("STOPPED", "SUSPENDED"),
        can_requeue=status.can_requeue,
        started_at=job.started_at,
        ends_at=job.ends_at,
        is_preempted=bool(job.preempted_at),
        drained=nodes_in("DRAIN", "FAIL"),
        down=nodes_in("DOWN", "NOT_RESPONDING"),
        user_jobs=sum(other.status.state in HOLDS_NODES and other.status.uid == status.uid for other in user_jobs),
    )
