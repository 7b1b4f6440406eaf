"""Turns the text output of Slurm's commands into records, and counts the GPUs in its TRES and GRES strings.

Commands are run with a bar after each field, and with times as seconds since the epoch.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from slurm_power.slurm import hostlist
from slurm_power.slurm.records import Job, JobDetail, JobId, JobSize, Node, SlurmConfig, SlurmError
from slurm_power.text import quoted

# A type may be all digits, as in gpu:3090:4, so a lone number is tried as the count first. A waiting job's request is
# its user's own text, in which Slurm takes `+2` for 2 and `1k` for 1,024.
_COUNT = r"\s*+\+?0*(?P<count>[0-9]{1,19})(?ai:(?P<power>[kmgtp])(?P<base>i?b)?)?"
_GRES = re.compile(rf"(?:gres[:/])?(?P<name>gpu|shard|mps)(?::(?P<type>[^:=]+))??(?:[:=]{_COUNT})?")


def _count(match: re.Match[str]) -> int:
    base = 1000 if match["base"] in ("b", "B") else 1024
    return int(match["count"] or 1) * int(base ** " kmgtp".index((match["power"] or " ").lower()))


@lru_cache(maxsize=1024)  # A long queue has few different ones.
def _by_type(text: str | None, name: str) -> tuple[tuple[str, int], ...]:
    """With an empty type for those that may be of any."""
    counts: Counter[str] = Counter()
    has_total = False
    for item in re.sub(r"\([^()]*\)", "", text or "").split(","):
        match = _GRES.fullmatch(item.strip().replace(":no_consume", ""))
        if match and match["name"] == name:
            counts[match["type"] or ""] += _count(match)
            has_total = has_total or (not match["type"] and "=" in item)
    if has_total:  # In an accounting string the untyped figure includes the typed ones.
        counts[""] = max(0, 2 * counts[""] - counts.total())
    return tuple(counts.items())


@lru_cache(maxsize=1024)
def gres_count(text: str | None, name: str) -> int:
    """`name` is gpu, or shard or mps, which are parts of one."""
    return sum(count for _, count in _by_type(text, name))


def gpu_count(text: str | None) -> int:
    """Count the GPUs in `gres:gpu:2`, `cpu=8,gres/gpu=1,gres/gpu:a100=1`, `gpu:h100:4(IDX:0,2-4)` and so on."""
    return gres_count(text, "gpu")


def requested(requests: Iterable[tuple[str, int]], name: str) -> int:
    """From each of a job's requests and how many times it counts. All those for one type describe the same devices."""
    most: dict[str, int] = {}
    for text, times in requests:
        for kind, count in _by_type(text, name):
            most[kind] = max(most.get(kind, 0), count * times)
    return sum(most.values())


# Users cannot put free text in any of these, so the bars and the line ends can be trusted.
JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset", "State", "RestartCnt", "UserID", "BatchFlag"),
    *("Requeue", "SubmitTime", "EligibleTime", "StartTime", "EndTime", "PreemptTime", "NodeList", "QOS"),
)
_GPU_REQUESTS = ("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")
DETAIL_FIELDS = (
    *("JobID", "Nice", "Reservation", "Partition", "PriorityLong", "StartTime", "EndTime", "exit_code", "DerivedEC"),
    *("BatchHost", "tres-alloc", *_GPU_REQUESTS, "Reason"),
)
NODE_FIELDS = ("NodeList", "StateComplete", "PartitionName", "Gres", "Reason")
NO_REASON = "none"  # as sinfo shows a node that has none
MAX_NAME_CHARACTERS = 100

# srun gives a step whose launch has timed out Slurm's error number for a wait status: 5004 if the node did not answer,
# and 1001 if it could not be connected to. Later releases show only its low bits.
_NO_ANSWER, _NO_CONNECTION = ("5004", "0:12"), ("1001", "0:105")


def _integer(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() else None


def _unreadable(line: str) -> SlurmError:
    return SlurmError(f"cannot read squeue's line {quoted(line)}; report it with `sinfo -V`")


def job(line: str) -> Job:
    """Read a line of JOB_FIELDS, which the job's name may follow."""
    *values, name = line.removesuffix("|").split("|", len(JOB_FIELDS))
    if len(values) < len(JOB_FIELDS):
        values, name = [*values, name], ""
    try:
        field = dict(zip(JOB_FIELDS, map(str.strip, values), strict=True))
        return Job(
            id=JobId(
                raw=int(field["JobID"]),
                array_id=None if field["ArrayTaskID"] == "N/A" else _integer(field["ArrayJobID"]),
                array_task=_integer(field["ArrayTaskID"]),
                het_id=_integer(field["HetJobID"]) or None,
                het_offset=_integer(field["HetJobOffset"]),
            ),
            state=field["State"],
            attempt=int(field["RestartCnt"]),
            uid=int(field["UserID"]),
            qos="" if field["QOS"] == "(null)" else field["QOS"],
            nodes=tuple(hostlist.expand(field["NodeList"])),
            can_requeue=field["BatchFlag"] != "0" and field["Requeue"] != "0",
            submitted_at=_integer(field["SubmitTime"]),
            eligible_at=_integer(field["EligibleTime"]),
            # For a waiting job these two are only the scheduler's guesses.
            started_at=None if field["State"] == "PENDING" else _integer(field["StartTime"]),
            ends_at=None if field["State"] == "PENDING" else _integer(field["EndTime"]),
            preempted_at=_integer(field["PreemptTime"]),
            name=name,
        )
    except ValueError:
        raise _unreadable(line) from None


def _exit(shown: str) -> tuple[int, int]:
    """22.05 shows a wait status, and later releases the exit status and the signal."""
    status, colon, signal = shown.partition(":")
    if colon:
        return int(status), int(signal)
    raw = int(shown) if shown.isdigit() else 0
    return (0, raw & 0x7F) if raw & 0x7F else (raw >> 8 & 0xFF, 0)


def job_detail(line: str) -> JobDetail:
    """Read a line of DETAIL_FIELDS."""
    try:
        shown = dict(zip(DETAIL_FIELDS, map(str.strip, line.split("|")[: len(DETAIL_FIELDS)]), strict=True))
        nice, exit_status = int(shown["Nice"]), _exit(shown["exit_code"])
    except ValueError:
        raise _unreadable(line) from None
    counts = dict(re.findall(r"(?:^|,)(node|cpu)=(\d+)", shown["tres-alloc"]))
    gpu_request = ",".join(f"{name}={shown[name]}" for name in _GPU_REQUESTS if re.search("gpu|shard|mps", shown[name]))
    return JobDetail(
        nice=nice,
        reservation="" if shown["Reservation"] == "(null)" else shown["Reservation"],
        partition=shown["Partition"],
        size=JobSize(int(counts.get("node", 0)), int(counts.get("cpu", 0)), gpu_request),
        has_no_priority=shown["PriorityLong"] == "0",
        started_at=_integer(shown["StartTime"]),
        ended_at=_integer(shown["EndTime"]),
        exit=exit_status,
        has_unanswered_launch=shown["DerivedEC"] in (*_NO_ANSWER, *_NO_CONNECTION),
        could_not_connect=shown["DerivedEC"] in _NO_CONNECTION,
        batch_host="" if shown["BatchHost"] == "n/a" else shown["BatchHost"],
        reason=shown["Reason"],
    )


def node_reason(shown: str) -> str:
    """Slurm appends its own reasons to the one that a node has, even when that is our placeholder, `none`."""
    return "" if shown == NO_REASON else shown.removeprefix(f"{NO_REASON} : ")


def node_of(name: str, states: Iterable[str], reason: str, partitions: Iterable[str], gres: str | None) -> Node:
    gpus, shards = gpu_count(gres), gres_count(gres, "shard")
    return Node(name, frozenset(map(str.upper, states)), node_reason(reason), tuple(partitions), gpus, shards)


def node_lines(output: str) -> dict[str, Node] | None:
    """Read `sinfo --Node -O` of NODE_FIELDS, which has a line for each partition. None if a reason has a line break."""
    found: dict[str, Node] = {}
    for line in output.split("\n")[:-1]:
        values = line.removesuffix("|").split("|", len(NODE_FIELDS) - 1)
        if len(values) < len(NODE_FIELDS) or not line.endswith("|"):
            return None
        name, states, partition, gres, reason = values
        earlier = found[name].partitions if name in found else ()
        found[name] = node_of(name, states.split("+"), reason, (*earlier, partition), gres)
    return found


def config(output: str) -> SlurmConfig:
    """Read `scontrol show config`. Where a plugin's section repeats a name, the first value counts."""
    return SlurmConfig(dict(reversed(re.findall(r"(?m)^(\w+) *= (.*)$", output))))


def pings(output: str) -> dict[str, bool]:
    """Read `scontrol ping`: whether each controller is up, the primary first."""
    return {host: state == "UP" for host, state in re.findall(r"(?m)^Slurmctld\(\w+\) at (\S+) is (UP|DOWN)$", output)}


def version(output: str) -> tuple[int, int, int]:
    """Read `sinfo -V`."""
    if not (match := re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", output)):
        raise SlurmError("`sinfo -V` prints no version; check bin under [slurm]")
    return int(match[1]), int(match[2]), int(match[3] or 0)
