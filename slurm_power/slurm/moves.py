"""What moving a job off a failed node asks of Slurm, beyond what both back ends do."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from slurm_power.slurm import hostlist
from slurm_power.slurm.commands import RESERVATION_PREFIX, Slurm
from slurm_power.slurm.parse import SlurmError
from slurm_power.text import quoted

JOB_RESERVATION_PREFIX = f"{RESERVATION_PREFIX}job-"
# FLEX lets the job add any other free node, and outlive the reservation. With OVERLAP it could also take the nodes
# of other people's reservations.
_KEEP_FLAGS = "Flags=FLEX,IGNORE_JOBS,STATIC_ALLOC,NO_HOLD_JOBS_AFTER_END"
_TASKS_A_CALL = 5000
_DEPENDENCY_STATE = re.compile(r"\((?:failed|unfulfilled|fulfilled)\)")


@dataclass(frozen=True, kw_only=True)
class JobDetail:
    nice: int = 0
    reservation: str = ""
    submitted_at: float | None = None  # A requeue renews it, once the job is PENDING.
    ended_at: float | None = None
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
    def is_held_for_failed_launch(self) -> bool:
        return self.reason.replace("_", " ") == "launch failed requeued held"


class Moves:
    """Jobs are named as squeue shows them. Every failure is a SlurmError."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm

    def _text(self, *argv: str) -> str:
        return self._slurm.run(*argv).decode(errors="replace")

    def _setting(self, name: str) -> int:
        found = re.search(rf"(?m)^{name} *= (\d+)", self._text("scontrol", "show", "config"))
        if not found:
            raise SlurmError(f"`scontrol show config` has no {name}; report it with `sinfo -V`")
        return int(found[1])

    def kill_wait_s(self) -> int:
        return self._setting("KillWait")

    def slurmctld_started_at(self) -> int:
        return self._setting("BOOT_TIME")

    def detail(self, raw_id: int) -> JobDetail | None:
        """One job a call, since a reason can hold free text, which could pass for another user's job."""
        fields = "JobID:|,Nice:|,Reservation:|,SubmitTime:|,EndTime:|,BatchHost:|,Reason:|"
        try:
            shown = self._text("squeue", "--all", "--array", "-h", "--states=all", f"--jobs={raw_id}", "-O", fields)
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return None
        # The id of an array's last task, or of a heterogeneous job's leader, brings all its kin.
        line = next((line for line in shown.splitlines() if line.startswith(f"{raw_id}|")), None)
        if not line:
            return None
        try:
            nice, reservation, submit, end, host, reason = (value.strip() for value in line.split("|")[1:7])
            return JobDetail(
                nice=int(nice),
                reservation="" if reservation == "(null)" else reservation,
                submitted_at=int(submit) if submit.isdigit() else None,
                ended_at=int(end) if end.isdigit() else None,
                batch_host=host,
                reason=reason,
            )
        except ValueError:
            raise SlurmError(f"cannot read squeue's line {quoted(line)}; report it with `sinfo -V`") from None

    def slurmd_addresses(self, nodes: Collection[str]) -> dict[str, tuple[str, int]]:
        """Where slurmctld itself calls each of these nodes."""
        form = ("--noheader", "--noconvert", "-O", "NodeList:|,NodeAddr:|,Port:|")  # or port 6144 reads "6K"
        shown = self._text("sinfo", "--all", "--Node", f"--nodes={hostlist.fold(nodes)}", *form)
        rows = [row for line in shown.splitlines() if len(row := line.split("|")) == 4 and row[2].isdigit()]
        usual_port = 0 if all(int(row[2]) for row in rows) else self._setting("SlurmdPort")
        return {name: (address, int(port) or usual_port) for name, address, port, _ in rows if name in nodes}

    def keep_nodes(self, name: str, nodes: Collection[str], uid: int, minutes: int) -> None:
        if self._slurm.reserved_nodes(name):
            return
        terms = (f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}", f"Users={uid}", f"Duration={minutes}")
        self._slurm.run("scontrol", "create", *terms, "StartTime=now", _KEEP_FLAGS)

    def postpone(self, job: str) -> None:
        """By two minutes. A job that is ending for good is left as it is."""
        try:
            self._slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+120")
        except SlurmError as error:
            if not any(words in str(error) for words in ("already finished", "no longer pending", "Invalid job")):
                raise

    def set_reservation(self, job: str, name: str) -> None:
        """An empty name takes the job out of its reservation."""
        self._slurm.run("scontrol", "update", f"JobId={job}", f"Reservation={name}")

    def set_nice(self, job: str, nice: int) -> None:
        """Slurm accepts and ignores it for a job whose priority an admin has set."""
        self._slurm.run("scontrol", "update", f"JobId={job}", f"Nice={nice}")

    def cancel_waiting(self, job: str) -> None:
        """One that has just started, or is cancelled already, is left so."""
        self._slurm.run("scancel", "--state=PENDING", job, check=False)

    def hold_waiting(self, array_id: int) -> None:
        """In the way that their user may undo. Tasks that run, or that somebody has held, are not touched."""
        choice = ("--all", "--array", "--noheader", "--states=PENDING", f"--jobs={array_id}")
        shown = self._text("squeue", *choice, "-O", "ArrayTaskID:|,PriorityLong:|")
        tasks = re.findall(r"(?m)^(\d+)\|[1-9]\d*\|$", shown)
        for first in range(0, len(tasks), _TASKS_A_CALL):
            self._slurm.run("scontrol", "uhold", f"{array_id}_[{','.join(tasks[first : first + _TASKS_A_CALL])}]")

    def release(self, job: str) -> None:
        self._slurm.run("scontrol", "release", job)

    def notify(self, job: str, text: str) -> None:
        """It reaches a batch job's error output, or the terminal of an srun or salloc."""
        self._slurm.run("scontrol", "notify", job, text)

    def revive_dependents(self, ids: Collection[str]) -> None:
        """Slurm never looks again at a dependency that it has found failed, until that is set anew."""
        failed = re.compile(rf":(?:{'|'.join(map(re.escape, ids))})(?:_\*)?(?:\+\d+)?\(failed\)")
        shown = self._text("squeue", "--all", "--noheader", "--states=PENDING", "-O", "JobID:|,Dependency:|")
        for raw_id, dependency in re.findall(r"(?m)^(\d+)\|([\w:,?+*()]+)\|$", shown):
            if failed.search(dependency):
                plain = _DEPENDENCY_STATE.sub("", dependency).replace("_*", "")
                self._slurm.run("scontrol", "update", f"JobId={raw_id}", f"Dependency={plain}")

    def set_down(self, node: str, reason: str) -> None:
        self._slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", f"Reason={reason}")
        after = self._slurm.nodes([node]).get(node)
        # While the old job's share of it is not yet freed, Slurm's commands show MIXED in place of DOWN.
        if after and not after.states & {"DOWN", "MIXED"}:
            raise SlurmError(f"{node} is not DOWN after the update; see slurmctld's log")

    def resume(self, node: str) -> None:
        self._slurm.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        after = self._slurm.nodes([node]).get(node)
        if after and after.states & {"DOWN", "DRAIN"}:
            raise SlurmError(f"{node} is still out of service after the update; see slurmctld's log")

    def reboot(self, node: str) -> None:
        """With no reason and no next state, so that the node comes back drained as it was."""
        self._slurm.run("scontrol", "reboot", node)
