"""The one process that imports pyslurm, and the calls that it makes. It gets requests on a socket at standard input."""

import pickle
import socket
import time
from collections.abc import Callable
from typing import Any, Literal

from slurm_power.slurm import hostlist
from slurm_power.slurm.parse_text import node_reason
from slurm_power.slurm.records import Job, JobId, Node, Settings
from slurm_power.slurm.tres import gpu_count, gres_count

CallStatus = Literal["done", "unloadable", "unreachable", "refused", "failed"]

# slurm_errno.h: trouble with sockets in general, trouble in reaching slurmctld, and a timed-out socket.
_UNREACHABLE = {*range(1001, 1005), *range(1800, 1804), 5004, 5005}
_INVALID_JOB_ID = 2017  # ESLURM_INVALID_JOB_ID
_RAW_IDS = range(1, 0xFFFF_FFFE)
# pyslurm takes the all-digit type of `gpu:3090:4` for the count. No node has this many GPUs or MIG slices.
_IMPLAUSIBLE_GPUS = 256


def read_settings(pyslurm: Any) -> Settings:
    config = pyslurm.slurmctld.Config.load()
    return Settings(slurm_uid=config.slurm_user_id, private_data=frozenset(map(str.lower, config.private_data)))


def read_jobs(pyslurm: Any, raw_ids: frozenset[int] | None) -> dict[int, Job]:
    # Asked for one job, slurmctld sends only that one.
    jobs = _one_job(pyslurm, *raw_ids) if raw_ids and len(raw_ids) == 1 else pyslurm.Jobs.load().values()
    return {job.id: _job(job) for job in jobs if raw_ids is None or job.id in raw_ids}


def _one_job(pyslurm: Any, raw_id: int) -> list[Any]:
    try:
        return [pyslurm.Job.load(raw_id)] if raw_id in _RAW_IDS else []
    except pyslurm.RPCError as error:
        if error.errno != _INVALID_JOB_ID:
            raise
        return []


def _array_task(job: Any) -> int | None:
    """None for the record that several waiting tasks share."""
    if waiting := job.array_tasks_waiting:
        return int(waiting) if waiting.isdigit() else None
    return (job.array_task_id or 0) if job.array_id else None  # pyslurm gives None for a zero.


def _job_id(job: Any) -> JobId:
    return JobId(
        raw=job.id,
        array_id=job.array_id,
        array_task=_array_task(job),
        het_id=job.heterogeneous_id,
        het_offset=(job.heterogeneous_offset or 0) if job.heterogeneous_id else None,
    )


def _job(job: Any) -> Job:
    # Slurm gives a job with no time limit an end a year away, which squeue does not show.
    has_no_end = not isinstance(job.time_limit, int) and (job.end_time or 0) > time.time()
    return Job(
        id=_job_id(job),
        state=job.state,
        attempt=job.requeue_count,
        uid=job.user_id,
        qos=job.qos or "",
        nodes=tuple(hostlist.expand(job.allocated_nodes or "")),
        can_requeue=job.is_batch_job and job.is_requeueable,
        submitted_at=job.submit_time,
        eligible_at=job.eligible_time,
        started_at=None if job.state == "PENDING" else job.start_time,
        ends_at=None if job.state == "PENDING" or has_no_end else job.end_time,
        preempted_at=job.preempt_time,
    )


def read_nodes(pyslurm: Any, names: frozenset[str] | None) -> dict[str, Node] | None:
    """None where pyslurm misreads the GRES of one of them."""
    found = {}
    for node in pyslurm.Nodes.load().values():
        if names is not None and node.name not in names:
            continue
        if (gpus := _gpus(node)) is None:
            return None
        found[node.name] = Node(
            name=node.name,
            states=frozenset(node.state.split("+")),
            reason=node_reason(_reason(node)),
            partitions=tuple(node.partitions),
            gpus=gpus,
            shards=gres_count(_gres(node), "shard"),
        )
    return found


def _gres(node: Any) -> str:
    return ",".join(f"{name}:{count}" for name, count in node.configured_gres.items())


def _gpus(node: Any) -> int | None:
    try:
        gpus = gpu_count(_gres(node))
    except ValueError:  # It expects a plain number in the third place, which `bandwidth:lustre:4G` lacks.
        return None
    return gpus if gpus < _IMPLAUSIBLE_GPUS else None


def _reason(node: Any) -> str:
    try:
        return node.reason or ""
    except UnicodeDecodeError as error:  # One reason with invalid UTF-8 must not hide every node.
        return error.object.decode(errors="replace")


def update_node(pyslurm: Any, name: str, state: str, reason: str) -> None:
    pyslurm.Node(name).modify(pyslurm.Node(state=state, reason=reason))


def set_start_time(pyslurm: Any, raw_id: int) -> None:
    """Let the job start now."""
    pyslurm.Job(raw_id).modify(pyslurm.JobSubmitDescription(begin_time=int(time.time())))


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[CallStatus, Any]:
    try:
        import pyslurm
    except Exception as error:  # A build for another Slurm or Python can fail in any way.
        return "unloadable", str(error)
    try:
        return "done", function(pyslurm, *arguments)
    except pyslurm.RPCError as error:
        return "unreachable" if error.errno in _UNREACHABLE else "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"


def main() -> None:
    with socket.socket(fileno=0) as connection, connection.makefile("rb") as requests:
        while requests.peek(1):
            connection.sendall(pickle.dumps(_answer(*pickle.load(requests))))


if __name__ == "__main__":
    main()
