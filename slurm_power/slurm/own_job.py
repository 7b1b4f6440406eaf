"""What a job asks of Slurm about itself, with no more rights than its user has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_power.slurm import hostlist
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import HOLDS_NODES, JobStatus


@dataclass(frozen=True, kw_only=True)
class Standing:
    is_running: bool = True  # this attempt
    is_requeued: bool = False
    is_paused: bool = False  # by `scancel --signal=STOP` or `scontrol suspend`
    can_requeue: bool = True
    started_at: float | None = None
    ends_at: float | None = None
    is_preempted: bool = False
    drained: tuple[str, ...] = ()  # of its nodes
    down: tuple[str, ...] = ()


class OwnJob:
    """Every failure is a SlurmError."""

    def __init__(self, slurm: Slurm, raw_id: int, label: str, attempt: int) -> None:
        self._slurm, self._raw_id, self.label, self._attempt = slurm, raw_id, label, attempt
        self._status: JobStatus | None = None

    def _text(self, *argv: str) -> str:
        return self._slurm.run(*argv).decode(errors="replace")

    def _read_status(self) -> JobStatus:
        self._status = self._slurm.statuses([self._raw_id]).get(self._raw_id)
        if not self._status:
            raise SlurmError(f"Slurm does not know job {self.label}; check SLURM_CONF")
        if not self._status.id.het_id:  # A job that an array's task has submitted inherits that task's variables.
            self.label = str(self._status.id)
        return self._status

    def standing(self) -> Standing:
        """Two requests to slurmctld, and one more the first time."""
        nodes = (self._status or self._read_status()).nodes
        fields = "JobID:|,State:|,RestartCnt:|,BatchFlag:|,Requeue:|,StartTime:|,EndTime:|,PreemptTime:|"
        shown = self._text("squeue", "--all", "--array", "-h", "--states=all", f"--jobs={self._raw_id}", "-O", fields)
        # The id of an array's last task, or of a heterogeneous job's leader, brings all its kin.
        rows = (line.split("|") for line in shown.splitlines())
        row = next((row for row in rows if row[0] == str(self._raw_id) and len(row) == 9), None)
        if not row:
            raise SlurmError(f"squeue does not list job {self.label}; check SLURM_CONF")
        _, state, attempt, is_batch, requeue, start, end, preempt, _ = row
        is_requeued = attempt != str(self._attempt)
        states = self._node_states(nodes)
        return Standing(
            is_running=state in HOLDS_NODES and not is_requeued,
            is_requeued=is_requeued,
            is_paused=state in ("STOPPED", "SUSPENDED"),
            can_requeue="0" not in (is_batch, requeue),
            started_at=int(start) if start.isdigit() else None,
            ends_at=int(end) if end.isdigit() else None,
            is_preempted=preempt.isdigit() and int(preempt) > 0,
            drained=tuple(name for name in nodes if states.get(name, set()) & {"DRAIN", "FAIL"}),
            down=tuple(name for name in nodes if states.get(name, set()) & {"DOWN", "NOT_RESPONDING"}),
        )

    def _node_states(self, names: Sequence[str]) -> dict[str, set[str]]:
        """Empty where PrivateData hides the nodes."""
        choice = ("--all", "--noheader", "--Node", f"--nodes={hostlist.fold(names)}")
        shown = self._slurm.run("sinfo", *choice, "-O", "NodeList:|,StateComplete:|", check=False) if names else b""
        rows = re.findall(r"(?m)^([^|]+)\|([^|]+)\|$", shown.decode(errors="replace"))
        return {name: set(states.upper().split("+")) for name, states in rows}

    def may_be_preempted(self) -> bool:
        return bool(re.search(r"(?m)^PreemptType *= preempt/(?!none)", self._text("scontrol", "show", "config")))

    def requeue(self) -> bool:
        """False if this attempt is over already: cancelled, or requeued by somebody else."""
        status = self._read_status()
        if status.attempt != self._attempt or status.state not in HOLDS_NODES:
            return False
        self._slurm.requeue(status)
        return True

    def signal_step(self, step: int, number: int) -> None:
        if not self._status:
            self._read_status()
        self._slurm.run("scancel", f"--signal={number}", f"{self.label}.{step}")

    def run_everywhere(
        self, nodes: int, gpus_per_node: int | None, het_group: int | None, command: Sequence[str]
    ) -> bytes:
        """One task on each node, beside the job's own steps. Its lines stay whole if they are under 1 kB."""
        shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap", "--cpu-bind=none"]
        shape += [f"--gpus-per-node={gpus_per_node}"] if gpus_per_node else []
        shape += [] if het_group is None else [f"--het-group={het_group}"]
        manner = ["--job-name=slurm-power-probe", "--chdir=/", "--mpi=none", "--kill-on-bad-exit=0", "--quiet"]
        return self._slurm.run("srun", f"--jobid={self._raw_id}", *shape, *manner, *command, check=False)
