"""What moving a job off a failed node asks of Slurm, beyond what both back ends do."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from slurm_power.slurm import hostlist
from slurm_power.slurm.commands import RESERVATION_PREFIX, Slurm
from slurm_power.slurm.job_state import has_name
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import JobStatus
from slurm_power.text import quoted

JOB_RESERVATION_PREFIX = f"{RESERVATION_PREFIX}job-"
# FLEX lets the job add any other free node, and outlive the reservation. With OVERLAP it could also take the nodes
# of other people's reservations.
_KEEP_FLAGS = "Flags=FLEX,IGNORE_JOBS,STATIC_ALLOC,NO_HOLD_JOBS_AFTER_END"
_TASKS_A_CALL = 5000
_DEPENDENCY_STATE = re.compile(r"\((?:failed|unfulfilled|fulfilled)\)")
_FAILED_ITEM = re.compile(r"\w+:(\d+(?:_\d+)?)[^,?]*\(failed\)")
_PARKED = "+99999"  # minutes after a job's start or cancellation, for which a parked dependent waits
_GPU_REQUESTS = ("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")
_DETAIL_FIELDS = (
    *(
        "JobID",
        "Nice",
        "Reservation",
        "Partition",
        "PriorityLong",
        "StartTime",
        "EndTime",
        "exit_code",
        "DerivedEC",
        "BatchHost",
    ),
    *("tres-alloc", *_GPU_REQUESTS, "Reason"),
)
# srun gives a step whose launch has timed out Slurm's error number for a wait status: 5004 if the node did not answer,
# and 1001 if it could not be connected to. Later releases show only its low bits.
_NO_ANSWER, _NO_CONNECTION = ("5004", "0:12"), ("1001", "0:105")
_KEPT_BACK_BY = ("JobArrayTaskLimit", "QOS", "Assoc", "Max", "Licenses", "Dependency", "Partition")
_ENDED = ("already finished", "no longer pending", "Invalid job")
_PARENT_IS_GONE = "Job dependency problem"


class JobSize(NamedTuple):
    nodes: int = 0
    cpus: int = 0
    gpu_request: str = ""  # as Slurm shows it; empty also where only --ntasks-per-gpu or --exclusive brings GPUs

    def fits_in(self, other: "JobSize") -> bool:
        return self.nodes <= other.nodes and self.cpus <= other.cpus and self.gpu_request == other.gpu_request


class Submission(NamedTuple):
    at: float
    name: str


class Eligibility(NamedTuple):
    """Slurm forgets a dependency once it is met. All that is left of it is the time when the job became eligible."""

    array_id: int  # its own id, if it is no array's
    submitted_at: int
    eligible_at: int  # 0 while it waits for a dependency
    attempt: int
    name: str


class Dependent(NamedTuple):
    job_id: int
    uid: int
    dependency: str  # as `scontrol update` takes it

    def names(self, job: JobStatus) -> bool:
        ids = "|".join(map(re.escape, (str(job.id), str(job.id.array_id or job.id.raw))))
        return re.search(rf":(?:{ids})(?![\d_])", self.dependency) is not None

    def waits_for(self, job: JobStatus) -> bool:
        return self.names(job) or ("singleton" in self.dependency and self.uid == job.uid and self.job_id != job.id.raw)

    @property
    def is_parked(self) -> bool:
        return self.dependency.endswith(_PARKED)


class _Waiting(NamedTuple):
    raw_id: int
    label: str  # An update needs it, since the raw id of an array's last task means the whole array.
    uid: int
    shown: str  # its dependency, with the state of each item


_NO_SIZE = JobSize()


@dataclass(frozen=True, kw_only=True)
class JobDetail:
    nice: int = 0
    reservation: str = ""
    partition: str = ""
    size: JobSize = _NO_SIZE
    has_no_priority: bool = False  # It is held, or an admin has suspended it.
    started_at: float | None = None
    ended_at: float | None = None
    exit: tuple[int, int] = (0, 0)  # the script's status and signal
    has_unanswered_launch: bool = False  # srun could not connect to a node, or got no answer from it
    could_not_connect: bool = False  # the first of those, so that the order to end the job is lost too
    batch_host: str = ""
    reason: str = ""

    @property
    def has_crashed(self) -> bool:
        """While a job is COMPLETING, only its reason tells a crash from an end or a cancellation."""
        return self.reason.startswith(("NonZeroExitCode", "RaisedSignal", "JobLaunchFailure"))

    @property
    def is_launching(self) -> bool:
        """It stays so while a job whose launch has timed out is COMPLETING."""
        return self.reason == "Prolog"

    @property
    def is_held(self) -> bool:
        return "held" in self.reason.lower()

    @property
    def is_held_by_admin(self) -> bool:
        return self.reason == "JobHeldAdmin"

    @property
    def is_kept_back(self) -> bool:
        """It waits for something other than nodes, such as its array's throttle or a limit of its QOS."""
        return self.reason.startswith(_KEPT_BACK_BY)

    @property
    def is_held_for_failed_launch(self) -> bool:
        return self.reason.replace("_", " ") == "launch failed requeued held"


def _exit(shown: str) -> tuple[int, int]:
    """22.05 shows a wait status, and later releases the exit status and the signal."""
    status, colon, signal = shown.partition(":")
    if colon:
        return int(status), int(signal)
    raw = int(shown) if shown.isdigit() else 0
    return (0, raw & 0x7F) if raw & 0x7F else (raw >> 8 & 0xFF, 0)


def _plain(dependency: str) -> str:
    return _DEPENDENCY_STATE.sub("", dependency).replace("_*", "")


def without_failed(dependency: str, is_lasting: Callable[[str], bool] = lambda _: True) -> str | None:
    """What to set anew, or None if the job can never run. Slurm takes a job that it has forgotten for a success.

    `is_lasting` says of the id of a job whose dependency has failed whether that must stand.
    """
    lasting = {item[0] for item in _FAILED_ITEM.finditer(dependency) if is_lasting(item[1])}
    if not lasting:
        return _plain(dependency)
    others = [item for item in dependency.split("?") if item not in lasting]
    return _plain("?".join(others)) if "?" in dependency and others else None


def read_detail(line: str) -> JobDetail:
    shown = dict(zip(_DETAIL_FIELDS, (value.strip() for value in line.split("|")[: len(_DETAIL_FIELDS)]), strict=True))
    counts = dict(re.findall(r"(?:^|,)(node|cpu)=(\d+)", shown["tres-alloc"]))
    gpu_request = ",".join(f"{name}={shown[name]}" for name in _GPU_REQUESTS if re.search("gpu|shard|mps", shown[name]))
    return JobDetail(
        nice=int(shown["Nice"]),
        reservation="" if shown["Reservation"] == "(null)" else shown["Reservation"],
        partition=shown["Partition"],
        size=JobSize(int(counts.get("node", 0)), int(counts.get("cpu", 0)), gpu_request),
        has_no_priority=shown["PriorityLong"] == "0",
        started_at=int(shown["StartTime"]) if shown["StartTime"].isdigit() else None,
        ended_at=int(shown["EndTime"]) if shown["EndTime"].isdigit() else None,
        exit=_exit(shown["exit_code"]),
        has_unanswered_launch=shown["DerivedEC"] in (*_NO_ANSWER, *_NO_CONNECTION),
        could_not_connect=shown["DerivedEC"] in _NO_CONNECTION,
        batch_host="" if shown["BatchHost"] == "n/a" else shown["BatchHost"],
        reason=shown["Reason"],
    )


class Moves:
    """Jobs are named as squeue shows them. Every failure is a SlurmError."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm

    def _text(self, *argv: str) -> str:
        return self._slurm.run(*argv).decode(errors="replace")

    def _queue(self, fields: str, *choice: str) -> str:
        """Without --array, a waiting task with a record of its own would be hidden in its array's line."""
        return self._text("squeue", "--all", "--array", "--noheader", *choice, "-O", fields)

    @cached_property
    def _config(self) -> str:
        """Make a new Moves for a new reading."""
        return self._text("scontrol", "show", "config")

    def _setting(self, name: str) -> int:
        found = re.search(rf"(?m)^{name} *= (\d+)", self._config)
        if not found:
            raise SlurmError(f"`scontrol show config` has no {name}; report it with `sinfo -V`")
        return int(found[1])

    def kill_wait_s(self) -> int:
        return self._setting("KillWait")

    def message_timeout_s(self) -> int:
        return self._setting("MessageTimeout")

    def can_boost(self) -> bool:
        """Under priority/basic a boost would wrap round, and put the job last."""
        return bool(re.search(r"(?m)^PriorityType *= priority/multifactor", self._config))

    def prolog_makes_container(self) -> bool:
        return bool(re.search(r"(?mi)^PrologFlags *= .*Contain", self._config))

    def slurmctld_started_at(self) -> int:
        return self._setting("BOOT_TIME")

    def _line(self, raw_id: int, names: Collection[str]) -> str:
        """One job a call, since a reason or a name is free text, which could pass for another user's job."""
        fields = ",".join(f"{name}:|" for name in names)
        try:
            shown = self._queue(fields, "--noconvert", "--states=all", f"--jobs={raw_id}")
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return ""
        # The id of an array's last task, or of a heterogeneous job's leader, brings all its kin.
        return next((line for line in shown.splitlines() if line.startswith(f"{raw_id}|")), "")

    def submission(self, raw_id: int) -> Submission | None:
        found = re.match(r"\d+\|(\d+)\|(.{,100})", self._line(raw_id, ("JobID", "SubmitTime", "Name")))
        return Submission(int(found[1]), found[2]) if found else None

    def detail(self, raw_id: int) -> JobDetail | None:
        line = self._line(raw_id, _DETAIL_FIELDS)
        if not line:
            return None
        try:
            return read_detail(line)
        except ValueError:
            raise SlurmError(f"cannot read squeue's line {quoted(line)}; report it with `sinfo -V`") from None

    def slurmd_addresses(self, nodes: Collection[str]) -> dict[str, tuple[str, int]]:
        """Where slurmctld itself calls each of these nodes."""
        form = ("--noheader", "--noconvert", "-O", "NodeList:|,NodeAddr:|,Port:|")  # or port 6144 reads "6K"
        shown = self._text("sinfo", "--all", "--Node", f"--nodes={hostlist.fold(nodes)}", *form)
        rows = [row for line in shown.splitlines() if len(row := line.split("|")) == 4 and row[2].isdigit()]
        usual_port = 0 if all(int(row[2]) for row in rows) else self._setting("SlurmdPort")
        return {name: (address, int(port) or usual_port) for name, address, port, _ in rows if name in nodes}

    def preemptible_partitions(self) -> set[str]:
        """Under preemption by QOS, any job may have to give way."""
        kind = re.search(r"(?m)^PreemptType *= preempt/(\w+)", self._config)
        if not kind or kind[1] == "none":
            return set()
        shown = self._text("sinfo", "--all", "--noheader", "-O", "PartitionName:|,PriorityTier:|,PreemptMode:|")
        rows = re.findall(r"(?m)^([^|]+)\|(\d+)\|([^|]*)\|$", shown)
        top = max((int(tier) for _, tier, _ in rows), default=0)
        return {name for name, tier, mode in rows if kind[1] != "partition_prio" or (int(tier) < top and mode != "OFF")}

    def has_core_reservation(self) -> bool:
        return " CoreIDs=" in self._text("scontrol", "--oneliner", "show", "reservation")

    def reservations(self) -> dict[str, list[int]]:
        """Those that we have made for jobs, each with the raw ids of the jobs in it."""
        names = [name for name in self._slurm.reservation_names() if name.startswith(JOB_RESERVATION_PREFIX)]
        if not names:
            return {}
        shown = self._queue("JobID:|,Reservation:|")
        inside = dict(re.findall(r"(?m)^(\d+)\|([^|(]+)\|$", shown))
        return {name: [int(job) for job, theirs in inside.items() if name in theirs.split(",")] for name in names}

    def keep_nodes(self, name: str, nodes: Collection[str], uid: int, minutes: int) -> None:
        if (kept := self._slurm.reserved_nodes(name)) == set(nodes):
            return
        if kept:  # for the job's last restart
            self.delete_reservation(name)
        terms = (f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}", f"Users={uid}", f"Duration={minutes}")
        self._slurm.run("scontrol", "create", *terms, "StartTime=now", _KEEP_FLAGS)

    def delete_reservation(self, name: str) -> None:
        """Slurm refuses while any job is in it."""
        if (inside := self.reservations().get(name)) is not None:
            for job in self._slurm.statuses(inside).values():
                self.set_reservation(str(job.id), "")
            self._slurm.delete_reservation(name)

    def _update(self, job: str, change: str, harmless: Collection[str] = _ENDED) -> None:
        """A job that has just ended is left as it is."""
        try:
            self._slurm.update_job(job, change)
        except SlurmError as error:
            if not any(words in str(error) for words in harmless):
                raise

    def postpone(self, job: str) -> None:
        """By two minutes."""
        self._update(job, "StartTime=now+120")

    def set_reservation(self, job: str, name: str) -> None:
        """An empty name takes the job out of its reservation."""
        self._update(job, f"Reservation={name}")

    def set_nice(self, job: str, nice: int) -> None:
        """Slurm accepts and ignores it for a job whose priority an admin has set."""
        self._update(job, f"Nice={nice}")

    def cancel_waiting(self, job: str) -> bool:
        """Return False for one that has just started, or that somebody else has cancelled."""
        try:
            self._slurm.run(
                "scancel", "--verbose", "--state=PENDING", job
            )  # Only then does no match count as a failure.
        except SlurmError as error:
            if not any(words in str(error) for words in ("No active jobs match", *_ENDED)):
                raise
            return False
        return True

    def hold(self, job: str) -> None:
        self._slurm.run("scontrol", "uhold", job)

    def hold_waiting(self, array_id: int) -> None:
        """In the way that their user may undo. Tasks that run, or that somebody has held, are not touched."""
        shown = self._queue("ArrayTaskID:|,PriorityLong:|", "--states=PENDING", f"--jobs={array_id}")
        tasks = re.findall(r"(?m)^(\d+)\|[1-9]\d*\|$", shown)
        for first in range(0, len(tasks), _TASKS_A_CALL):
            self._slurm.run("scontrol", "uhold", f"{array_id}_[{','.join(tasks[first : first + _TASKS_A_CALL])}]")

    def notify(self, job: str, text: str) -> None:
        """It reaches a batch job's error output, or the terminal of an srun or salloc."""
        self._slurm.run("scontrol", "notify", job, text)

    def _dependencies(self) -> list[_Waiting]:
        shown = self._queue("JobID:|,JobArrayID:|,UserID:|,Dependency:|", "--states=PENDING")
        labels = defaultdict(list)  # Tasks that share a record have a line each.
        for raw_id, label, uid, text in re.findall(r"(?m)^(\d+)\|([^|\s]+)\|(\d+)\|([\w:,?+*()]+)\|$", shown):
            if text != "(null)":
                labels[int(raw_id), int(uid), text].append(label)
        return [_Waiting(raw_id, hostlist.fold(tasks), uid, text) for (raw_id, uid, text), tasks in labels.items()]

    def dependents(self) -> list[Dependent]:
        """Those that may yet run."""
        rows = ((job, without_failed(job.shown)) for job in self._dependencies())
        return [Dependent(job.raw_id, job.uid, text) for job, text in rows if text]

    def _choices_of_user(self, uid: int) -> list[str]:
        """Under AuthInfo=use_client_ids this host may have no name for the uid, and then --user shows nothing."""
        if has_name(uid):
            return [f"--user={uid}"]
        ids = sorted(set(re.findall(rf"(?m)^(\d+)\|{uid}\|$", self._queue("JobID:|,UserID:|", "--states=all"))))
        return [f"--jobs={','.join(ids[first : first + _TASKS_A_CALL])}" for first in range(0, len(ids), _TASKS_A_CALL)]

    def eligibilities(self, uid: int) -> dict[int, Eligibility]:
        """Of one user's jobs, so that a name which passes for a line can mislead us only about that user."""
        fields = "JobID:|,ArrayJobID:|,SubmitTime:|,EligibleTime:|,RestartCnt:|,Name:|"
        shown = "".join(self._queue(fields, "--states=all", choice) for choice in self._choices_of_user(uid))
        rows = re.findall(r"(?m)^(\d+)\|(\d+)\|(\d+)\|(?:(\d+)|[^|]*)\|(\d+)\|(.*)$", shown)
        return {
            int(raw_id): Eligibility(int(array_id), int(submitted_at), int(eligible_at or 0), int(attempt), name)
            for raw_id, array_id, submitted_at, eligible_at, attempt, name in rows
        }

    def _is_forgotten(self, job: str) -> bool:
        try:
            return not self._text("squeue", "--all", "--noheader", "--states=all", f"--jobs={job}", "-O", "JobID")
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return True

    def may_have_gres(self, raw_id: int) -> bool:
        """A cheap guess, which the job's own text can make true. A whole node comes with all that it has."""
        shown = self._text("scontrol", "show", "job", str(raw_id))
        return bool(re.search("(?i)gres|TresPer|PerTRES=[1-9]|OverSubscribe=(?:NO|EXCLUSIVE)", shown))

    def _given_up(self) -> set[int]:
        """Asked apart from the dependencies, since a reason can hold free text, which could pass for one."""
        shown = self._queue("JobID:|,Reason:|", "--states=PENDING")
        return set(map(int, re.findall(r"(?m)^(\d+)\|DependencyNeverSatisfied\|$", shown)))

    def revive_dependents(self, ids: Collection[str]) -> None:
        """Slurm never looks again at a dependency that it has found failed, until that is set anew.

        In a partition that is down it takes the new one, but goes on saying that it can never be satisfied.
        """
        named = re.compile(rf":(?:{'|'.join(map(re.escape, ids))})(?:_\*)?(?:\+\d+)?\((\w+)\)")
        theirs = {job.raw_id: job for job in self._dependencies() if named.search(job.shown)}
        if not theirs:
            return
        # Slurm would be right to give up on one for another job's failure.
        given_up = self._given_up() & {job.raw_id for job in theirs.values() if "(failed)" not in job.shown}
        for job in theirs.values():
            is_due = job.raw_id in given_up or "failed" in named.findall(job.shown)
            if is_due and (anew := without_failed(job.shown, self._is_forgotten)):
                self._update(job.label, f"Dependency={anew}", harmless=(*_ENDED, _PARENT_IS_GONE))
        hopeful = {job.raw_id for job in self._dependencies() if job.raw_id in theirs and "(failed)" not in job.shown}
        if stuck := hopeful & self._given_up():
            raise SlurmError(f"job {min(stuck)} stays DependencyNeverSatisfied; see whether its partition is down")

    def park_dependents(self, parents: Mapping[int, str]) -> None:
        """Make each wait for something that its parent's cancellation neither brings about nor rules out."""
        for job in self._dependencies():
            if job.raw_id in parents:
                self._update(job.label, f"Dependency=after:{parents[job.raw_id]}{_PARKED}")

    def restore_dependencies(self, dependencies: Mapping[int, str]) -> None:
        for job in self._dependencies():
            if job.raw_id in dependencies and _plain(job.shown).endswith(_PARKED):
                self._update(job.label, f"Dependency={dependencies[job.raw_id]}")

    def set_down(self, node: str, reason: str) -> None:
        self._slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", f"Reason={reason}")
        after = self._slurm.nodes([node]).get(node)
        # While the old job's share of it is not yet freed, Slurm's commands show MIXED in place of DOWN.
        if after and not after.states & {"DOWN", "MIXED"}:
            raise SlurmError(f"{node} is not DOWN after the update; see slurmctld's log")

    def reboot(self, node: str) -> None:
        """With no reason and no next state, so that the node comes back drained as it was."""
        self._slurm.run("scontrol", "reboot", node)
