"""The output of `sacct --json`, and slurmrestd's like reply, from 21.08 to 25.11."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from slurm_power.inputs.jobs.assemble import Reading
from slurm_power.inputs.jobs.batch import BATCH_ROWS, MISSING, Batch, Measure, Numbers, Stray
from slurm_power.inputs.jobs.columns import life_stages
from slurm_power.inputs.jobs.json_stream import JobStream
from slurm_power.inputs.jobs.sacct import EMPTY_STEP
from slurm_power.inputs.jobs.source import Source
from slurm_power.text import printable, quoted

EXPORT = "sacct --allusers --allocations --duplicates --json --starttime=now-90days"
_UNSET = (0, 0xFFFF_FFFE, 0xFFFF_FFFF)  # with NO_VAL and INFINITE
_HEADINGS: dict[Measure, str] = {
    "submit": "time.submission",
    "eligible": "time.eligible",
    "start": "time.start",
    "end": "time.end",
    "run": "time.elapsed",
    "limit": "time.limit",
    "gpus": "gres/gpu",
    "nodes": "allocation_nodes",
}


class _Wrapped(msgspec.Struct):
    number: float = 0
    set: bool = True
    infinite: bool = False


# Numbers are plain up to 22.05. Later releases wrap more and more of them.
_Number = float | _Wrapped | None


class _Times(msgspec.Struct):
    submission: _Number
    start: _Number
    end: _Number
    elapsed: _Number
    eligible: _Number = None
    limit: _Number = None


class _Resource(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    count: float | None = None


class _Tres(msgspec.Struct):
    allocated: list[_Resource] | None = None
    requested: list[_Resource] | None = None


class _Group(msgspec.Struct):
    job_id: _Number = None


class _Array(_Group):
    task_id: _Number = None


class _State(msgspec.Struct):
    current: str | list[str] | None = None


class _Job(msgspec.Struct):
    time: _Times
    tres: _Tres
    job_id: _Number = None
    array: _Array | None = None
    het: _Group | None = None
    state: _State | None = None
    allocation_nodes: _Number = None
    user: str | int | None = None
    name: str | int | None = None
    partition: str | None = None
    cluster: str | None = None
    account: str | int | None = None
    nodes: str | None = None
    failed_node: str | None = None


_DECODER = msgspec.json.Decoder(_Job, strict=False)


def read_sacct_json(source: Source, start: int, *, with_outcomes: bool = False) -> Reading:
    """The JSON begins at `start`, after any warnings."""
    batches = _batches(source, JobStream(source, start), _batch_with_outcomes if with_outcomes else _batch)
    return Reading(
        layout="sacct-json",
        batches=batches,
        place_word="record",
        empty_step=EMPTY_STEP,
        no_rows_step="check the period",
    )


def _batches(
    source: Source, stream: JobStream, batch: Callable[[dict[int, _Job], list[Stray]], Batch]
) -> Iterator[Batch]:
    jobs: dict[int, _Job] = {}
    strays: list[Stray] = []
    for place, data in enumerate(stream.jobs(), 1):
        try:
            jobs[place] = _decode(data)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            step = f"export with: {EXPORT}"
            strays.append(Stray(place, "are not jobs as sacct writes them", printable(str(error), 100), step))
        if place % BATCH_ROWS == 0:
            yield batch(jobs, strays)
            jobs, strays = {}, []
    for reply in stream.replies():
        _check_reply(source, reply)
    yield batch(jobs, strays)


def _decode(data: bytes) -> _Job:
    try:
        return _DECODER.decode(data)
    except msgspec.DecodeError:
        # Slurm lets control characters through, and msgspec does not.
        return msgspec.convert(json.loads(data, strict=False), _Job, strict=False)


def _check_reply(source: Source, reply: Any) -> None:
    if not isinstance(reply, dict) or not reply:
        return
    if errors := reply.get("errors"):
        first = errors[0] if isinstance(errors, list) else errors
        said = first.get("description") or first.get("error") if isinstance(first, dict) else first
        raise source.error(f"holds Slurm's error {quoted(str(said))}, so jobs may be missing; export it again")
    if not isinstance(reply.get("jobs"), list):
        raise source.error(f"is JSON with no list of jobs; export with: {EXPORT}")


def _batch(by_place: dict[int, _Job], strays: list[Stray]) -> Batch:
    jobs = list(by_place.values())
    table = np.array([_measures(job) for job in jobs], np.float64).reshape(-1, len(_HEADINGS))
    numbers = {m: Numbers(heading, v, v.tolist()) for (m, heading), v in zip(_HEADINGS.items(), table.T, strict=True)}
    unstarted, unfinished = life_stages(numbers, [_state(job) for job in jobs])
    # Before 22.05, a job that was cancelled while pending has its end as its start.
    is_unplaced = np.array([not job.tres.allocated for job in jobs], np.bool_) & ~(numbers["run"].values > 0)
    return Batch(
        places=np.array(list(by_place), np.int64),
        numbers=numbers,
        labels={
            "user": [str(job.user or "") for job in jobs],
            "name": [str(job.name or "") for job in jobs],
            "id": [_id(job, job.job_id) for job in jobs],
            "array": [_id(job, job.array.job_id) if job.array else "" for job in jobs],
            "het": [_id(job, job.het.job_id) if job.het else "" for job in jobs],
        },
        pools=[[job.partition or "" for job in jobs], [job.cluster or "" for job in jobs]],
        unstarted=unstarted | is_unplaced,
        unfinished=unfinished,
        strays=strays,
    )


def _batch_with_outcomes(by_place: dict[int, _Job], strays: list[Stray]) -> Batch:
    batch, jobs = _batch(by_place, strays), by_place.values()
    batch.labels["job"] = list(map(_label, jobs))
    batch.labels["cluster"] = [job.cluster or "" for job in jobs]
    batch.labels["account"] = [str(job.account or "") for job in jobs]
    batch.labels["state"] = [_state(job) or "REQUEUED" for job in jobs]
    batch.labels["nodes"] = [job.nodes or "" for job in jobs]
    batch.labels["failed_node"] = [job.failed_node or "" for job in jobs]
    return batch


def _label(job: _Job) -> str:
    """As sacct's JobID has it, for an array's task."""
    if job.array and _given(job.array.job_id) > 0 and _plain(job.array.task_id) < _UNSET[1]:
        return f"{_given(job.array.job_id):.0f}_{_plain(job.array.task_id):.0f}"
    return f"{_plain(job.job_id):.0f}"


def _measures(job: _Job) -> tuple[float, ...]:
    time = job.time
    submit_s, eligible_s, start_s, end_s = map(_given, (time.submission, time.eligible, time.start, time.end))
    # 21.08 writes the eligible time as the start, so end minus start would include the wait.
    run_s = _plain(time.elapsed)
    gpus = _gpus(job.tres.allocated) or _gpus(job.tres.requested)
    return submit_s, eligible_s, start_s, end_s, run_s, _given(time.limit) * 60, gpus, _given(job.allocation_nodes)


def _plain(number: _Number) -> float:
    if isinstance(number, _Wrapped):
        return number.number if number.set and not number.infinite else MISSING
    return MISSING if number is None else number


def _given(number: _Number) -> float:
    value = _plain(number)
    return MISSING if value in _UNSET else value


def _gpus(resources: list[_Resource] | None) -> float:
    """The untyped figure is the total, which includes the typed ones."""
    typed = total = 0.0
    for resource in resources or ():
        if resource.type == "gres" and resource.name == "gpu":
            total += resource.count or 0
        elif resource.type == "gres" and (resource.name or "").startswith("gpu:"):
            typed += resource.count or 0
    return total or typed


def _state(job: _Job) -> str:
    current = job.state.current if job.state else None
    # The base state comes first, and flags follow. A run that ended in a requeue has PENDING as its base.
    return "" if not current or "REQUEUED" in current else current if isinstance(current, str) else current[0]


def _id(job: _Job, number: _Number) -> str:
    value = _given(number)
    return f"{value} {job.cluster}" if value > 0 else ""
