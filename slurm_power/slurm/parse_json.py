"""Turns the JSON output of Slurm 21.08 to 26.05 into records."""

import itertools
import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import msgspec

from slurm_power.slurm import hostlist
from slurm_power.slurm.parse_text import gpu_count, node_of, requested
from slurm_power.slurm.records import RAN, JobId, JobRequest, Needs, Node, SlurmError
from slurm_power.text import printable, quoted

Json = dict[str, Any]

_NO_GPU = re.compile(r"\bgpu(:[^:,]+)?:\s*\+?0+[a-zA-Z]{0,3}(,|$)|^gres[:/]$")
_IMPLIED_MAX_NODES = "JOB_IMPLICIT_MAX_NODES"  # From 26.05, a job that names no nodes shows its tasks as their maximum.
_TAKES_FEWEST_NODES = {"USE_MIN_NODES", "PREFER_MINIMUM_NODE_COUNT", _IMPLIED_MAX_NODES}
_NO_VALUE = {0xFFFE, 0xFFFF, 0xFFFF_FFFE, 0xFFFF_FFFF}

# The keys that we read. A job has over a hundred, and skipping the rest decodes a long queue five times as fast.
_JOB_KEYS = (
    *("job_id", "het_job_id", "het_job_offset"),
    *("array_job_id", "array_task_id", "array_task_string", "array_max_tasks"),
    *("name", "user_id", "account", "qos", "partition", "priority", "job_state", "state_reason", "time_limit"),
    *("submit_time", "eligible_time", "start_time", "end_time", "preempt_time"),
    *("restart_cnt", "batch_flag", "requeue"),
    *("nodes", "node_count", "max_nodes", "shared", "sockets_per_node", "gres_detail", "flags"),
    *("tasks", "tasks_per_node", "tasks_per_tres", "cpus", "required_nodes"),
    *("tasks_per_socket", "tasks_per_core", "threads_per_core", "minimum_cpus_per_node", "core_spec", "thread_spec"),
    *("memory_per_cpu", "memory_per_tres", "cpus_per_tres"),
    *("tres_req_str", "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task"),
)
_QueuedJob = TypedDict("_QueuedJob", dict.fromkeys(_JOB_KEYS, Any), total=False)  # type: ignore[misc]


class _Queue(TypedDict, total=False):
    errors: Any
    jobs: list[_QueuedJob]


def _decode(output: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(output, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # One job name with invalid UTF-8 or a bare control character must not hide the whole queue.
        return json.loads(output.decode(errors="replace"), strict=False)


def _records(output: bytes, key: str = "jobs", kind: Any = _Queue) -> list[Json]:
    try:
        reply = _decode(output, kind)
        errors, records = reply.get("errors"), reply.get(key)
    except (ValueError, AttributeError):
        shown = quoted(output[:1000].decode(errors="replace"))
        raise SlurmError(f"Slurm's reply is not JSON: {shown}; check its JSON plugins") from None
    if errors and errors[0].get("source") == "slurmdb_qos_get":  # The list then ends inside its first job.
        raise SlurmError("this Slurm's `squeue --json` needs slurmdbd; start that, or upgrade to Slurm 23.11")
    if errors:
        raise SlurmError("Slurm answered: " + printable(errors[0].get("description") or str(errors[0]), 200))
    if not isinstance(records, list):
        raise SlurmError(f"Slurm's reply has no list of {key}; report this with the output of `sinfo -V`")
    return records


def _number(value: Any) -> int | None:
    """Up to 22.05 a number is plain; later it is wrapped, with flags for unset and infinite."""
    if isinstance(value, dict):
        return int(value["number"]) if value.get("set") and not value.get("infinite") else None
    return None if value is None or value >= 0xFFFF_FFFE or value < 0 else int(value)


def _small_number(value: Any) -> int | None:
    number = _number(value)
    return None if number in _NO_VALUE else number


def _words(value: Any) -> list[str]:
    return [word.upper() for word in ([value] if isinstance(value, str) else value or [])]


class _Size(NamedTuple):
    gpus: int
    most_gpus: int
    shards: int


@lru_cache(maxsize=1024)  # A long queue has few different ones.
def _requested_size(
    requests: tuple[str, ...], nodes: int, most_nodes: int, sockets: int, tasks: int, node_tasks: int
) -> _Size:
    def count(name: str, nodes: int) -> int:
        times = (1, nodes, nodes * sockets, max(tasks, nodes * (node_tasks or 1)))
        return requested(zip(requests, times, strict=True), name)

    def gpus(nodes: int) -> int:
        # A job's share of MPS is of one GPU on each node.
        return count("gpu", nodes) or (nodes if count("mps", nodes) else 0)

    return _Size(gpus(nodes), gpus(most_nodes), count("shard", most_nodes))


@lru_cache(maxsize=1024)
def _node_names(names: str) -> tuple[str, ...]:
    try:
        return tuple(hostlist.expand(names))
    except ValueError:
        return ()


def _wants_whole_nodes(job: Json, exclusive_ids: Collection[int] | None) -> bool:
    if exclusive_ids is not None:  # squeue lists a waiting task that has a record of its own under its array's id.
        return job["job_id"] in exclusive_ids or _number(job.get("array_job_id")) in exclusive_ids
    # Before 26.05, an update to no GPU is shown, but the job gets what it had.
    return bool(_NO_GPU.search(job.get("tres_per_node") or "")) or "NONE" in _words(job.get("shared"))


def _node_range(job: Json) -> tuple[int, int]:
    """Slurm gives a job as many nodes of its range as it can."""
    nodes = _number(job.get("node_count")) or 1
    if job.get("nodes"):
        return nodes, nodes
    # A requeued job shows the count of its last run there, whatever it has asked for since.
    if asked := re.search(r"\bnode=(\d+)", job.get("tres_req_str") or ""):
        nodes = max(nodes, int(asked[1]))
    # 22.05, whose numbers are plain, does not count them again when an update names more. Later ones pick among them.
    if (named := job.get("required_nodes")) and not isinstance(job.get("node_count"), dict):
        nodes = max(nodes, len(set(_node_names(named))))
    most = _number(job.get("max_nodes")) or 0
    if most <= nodes or _TAKES_FEWEST_NODES & set(_words(job.get("flags"))):
        return nodes, nodes
    return nodes, most


def _size(job: Json, nodes: int, most_nodes: int, tasks: int) -> _Size:
    if allocated := sum(map(gpu_count, job.get("gres_detail") or [])):
        return _Size(allocated, 0, 0)
    requests = tuple(job.get(f"tres_per_{unit}") or "" for unit in ("job", "node", "socket", "task"))
    sockets, node_tasks = _small_number(job.get("sockets_per_node")), _small_number(job.get("tasks_per_node"))
    asked = _requested_size(requests, nodes, most_nodes, sockets or 1, tasks, node_tasks or 0)
    tasks_per_gpu = _small_number(job.get("tasks_per_tres"))
    # tres_req_str has GPUs only where the site accounts for them.
    gpus = max(asked.gpus, gpu_count(job.get("tres_req_str")), tasks // tasks_per_gpu if tasks_per_gpu else 0)
    return _Size(gpus, asked.most_gpus if asked.most_gpus > gpus else 0, asked.shards)


def _needs(job: Json, tasks: int, *, is_exclusive: bool) -> Needs | None:
    per_node, per_socket = job.get("tres_per_node") or "", job.get("tres_per_socket") or ""
    if not (is_exclusive or per_node or per_socket):
        return None
    cpus, per_job = _number(job.get("cpus")) or 1, gpu_count(job.get("tres_per_job"))
    if max(cpus, tasks, per_job) <= 1:
        return None
    sockets, tasks_per_gpu = _small_number(job.get("sockets_per_node")) or 1, _small_number(job.get("tasks_per_tres"))
    on_one_node = _requested_size(("", per_node, per_socket, ""), 1, 1, sockets, 0, 0)
    # 22.05 shows each of these two under the other's name, and Slurm's top bit says that they are threads.
    spare = ((_small_number(job.get(key)) or 0) & 0x7FFF for key in ("core_spec", "thread_spec"))
    return Needs(
        tasks=tasks or 1,
        cpus=cpus,
        gpus=max(per_job, tasks // tasks_per_gpu if tasks_per_gpu else 0),
        max_nodes=_number(job.get("max_nodes")) or 0,
        least_node_cpus=_small_number(job.get("minimum_cpus_per_node")) or 1,
        spare_cores=max((count for count in spare if count < 0x7FFE), default=0),
        threads_per_core=_small_number(job.get("threads_per_core")) or 0,
        tasks_per_node=_small_number(job.get("tasks_per_node")) or 0,
        tasks_per_socket=_small_number(job.get("tasks_per_socket")) or 0,
        tasks_per_core=_small_number(job.get("tasks_per_core")) or 0,
        gpus_per_node=on_one_node.gpus,
        shards_per_node=on_one_node.shards,
        gpus_per_task=gpu_count(job.get("tres_per_task")),
        cpus_per_gpu=gpu_count(job.get("cpus_per_tres")),
        memory_per_cpu_mb=_number(job.get("memory_per_cpu")) or 0,
        memory_per_gpu_mb=gpu_count(job.get("memory_per_tres")),
    )


def _waiting_tasks(job: Json) -> tuple[range, ...]:
    """Slurm writes `1-99:2,200%4`."""
    waiting = (job.get("array_task_string") or "").partition("%")[0]
    found = re.findall(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", waiting)
    return tuple(range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found)


def _job(job: Json, exclusive_ids: Collection[int] | None = None) -> JobRequest:
    limit_min = _number(job.get("time_limit"))
    states = _words(job["job_state"])
    # One that was cancelled while it waited has a start and an end too, but no nodes.
    has_run = states[0] in RAN and "COMPLETING" not in states and job.get("nodes")
    (nodes, most_nodes), tasks = _node_range(job), _number(job.get("tasks")) or 0
    size, is_exclusive = _size(job, nodes, most_nodes, tasks), _wants_whole_nodes(job, exclusive_ids)
    return JobRequest(
        id=JobId(
            raw=job["job_id"],
            array_id=_number(job.get("array_job_id")) or None,
            array_task=_number(job.get("array_task_id")),
            het_id=_number(job.get("het_job_id")) or None,
            het_offset=_number(job.get("het_job_offset")),
        ),
        name=job.get("name") or "",
        state="COMPLETING" if "COMPLETING" in states else states[0],
        partitions=tuple((job.get("partition") or "").split(",")),
        gpus=size.gpus,
        most_gpus=size.most_gpus,
        shards=size.shards,
        needs=None if job.get("nodes") else _needs(job, tasks, is_exclusive=is_exclusive),
        launched_tasks=tasks,
        time_limit_s=limit_min * 60 if limit_min else None,
        submitted_at=_number(job.get("submit_time")) or None,
        eligible_at=_number(job.get("eligible_time")) or None,
        started_at=(_number(job.get("start_time")) or None) if states[0] != "PENDING" else None,
        ends_at=_number(job.get("end_time")) or None,
        preempted_at=_number(job.get("preempt_time")) or None,
        attempt=job.get("restart_cnt") or 0,
        nodes=_node_names(job.get("nodes") or ""),
        can_requeue=bool(job.get("batch_flag") and job.get("requeue")),
        priority=_number(job.get("priority")) or 0,
        ended_at=_number(job.get("end_time")) if has_run else None,
        uid=job.get("user_id") or 0,
        qos=job.get("qos") or "",
        waiting_tasks=_waiting_tasks(job),
        max_tasks=_number(job.get("array_max_tasks")) or None,
        whole_nodes=most_nodes if is_exclusive else 0,
        reason=job.get("state_reason") or "",
    )


def jobs(output: bytes, exclusive_ids: Collection[int] | None = None) -> list[JobRequest]:
    """Read `squeue --json`. From 26.05 it does not say which jobs are --exclusive, so their raw ids are given."""
    return [_job(job, exclusive_ids) for job in _records(output)]


def task_counts(output: bytes, release: tuple[int, int]) -> dict[str, int]:
    """Read `squeue --json`. Under each id that a job goes by, give its tasks if an update must name them, or else 0."""
    counts = {}
    for record in _records(output):
        if release >= (26, 5):  # The filter cannot tell an implied maximum of nodes from a range without the tasks.
            must_name = _IMPLIED_MAX_NODES in _words(record.get("flags"))
        else:  # An update that names no count of tasks makes up a new one from the tasks per node or GPU.
            must_name = any(_small_number(record.get(key)) for key in ("tasks_per_node", "tasks_per_tres"))
        job = _job(record)
        counts[str(job.id)] = job.launched_tasks if must_name else 0
        if not job.id.het_id:  # A leader's raw id stands for all parts, whose counts may differ.
            counts[str(job.id.raw)] = counts[str(job.id)]
    return counts


def job_record(output: bytes, raw_id: int, kind: Any = _Queue) -> Json:
    return next((job for job in _records(output, kind=kind) if job["job_id"] == raw_id), {})


_GRES_DETAIL = re.compile(r"(?:^|,)(?:gpu|shard|mps)\b[^(,]*(?:\(null\)[^(,]*)?\((?:IDX:([\d,-]+)|([\d/,]+))\)")


def _cpus_per_node(job: Json) -> str | None:
    """Like `8(x2),4`. Slurm shows only each node's cores, so this is None if they have different numbers of CPUs."""
    nodes = (job.get("job_resources") or {}).get("allocated_nodes") or ()
    cores = [sum(len(socket["cores"]) for socket in node["sockets"].values()) for node in nodes]
    if not sum(cores) or job["cpus"] % sum(cores):
        return None
    runs = ((count * job["cpus"] // sum(cores), len(list(same))) for count, same in itertools.groupby(cores))
    return ",".join(f"{cpus}(x{times})" if times > 1 else str(cpus) for cpus, times in runs)


def prolog_variables(output: bytes, raw_id: int) -> dict[str, str]:
    """Read `squeue --json` of 22.05: the prolog's variables that can differ between one job's runs."""
    job = job_record(output, raw_id, Any)
    values = {
        "JOB_ID": raw_id,
        "JOBID": raw_id,
        "JOB_UID": job.get("user_id"),
        "UID": job.get("user_id"),
        "JOB_GID": job.get("group_id"),
        "JOB_ACCOUNT": job.get("account"),
        "JOB_COMMENT": job.get("comment"),
        "JOB_CONSTRAINTS": job.get("features"),
        "JOB_CPUS_PER_NODE": _cpus_per_node(job),
        "JOB_NUM_NODES": job.get("node_count"),
        "JOB_PARTITION": job.get("partition"),
        "JOB_RESERVATION": job.get("resv_name"),
        "JOB_RESTART_COUNT": job.get("restart_cnt"),
        "NODELIST": job.get("nodes"),
        "HET_JOB_ID": job.get("het_job_id") or None,
        "PACK_JOB_ID": job.get("het_job_id") or None,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value not in (None, "")}


def gpu_positions(output: bytes, raw_id: int) -> dict[str, list[int]]:
    """Read `squeue --json`, which has an entry like `gpu:h100:3(IDX:0,2-3)` for each of a job's nodes.

    Shards and MPS have the positions of their GPUs. From 23.11 they show as `shard:3(0/8,3/8)`, with a share of each.
    """
    job = job_record(output, raw_id)
    found: dict[str, list[int]] = {}
    for node, detail in zip(hostlist.expand(job.get("nodes") or ""), job.get("gres_detail") or (), strict=False):
        found[node] = []
        for indices, shares in _GRES_DETAIL.findall(detail):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", indices):
                found[node] += range(int(first), int(last or first) + 1)
            found[node] += [position for position, held in enumerate(re.findall(r"(\d+)/", shares)) if int(held)]
    return found


def nodes(output: bytes) -> list[Node]:
    """Read `scontrol --json show nodes`, or `sinfo --json` up to 22.05."""
    found = []
    for node in _records(output, "nodes", Any):
        states, reason = _words(node.get("state")) + _words(node.get("state_flags")), node.get("reason") or ""
        found.append(node_of(node["name"], states, reason, node.get("partitions") or (), node.get("gres")))
    return found
