"""Slurm through its own commands: argument lists, a timeout on each call, and a read-back after each write."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from slurm_power.slurm import hostlist, parse
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import HOLDS_NODES, STARTED, Job, JobStatus, Node, Settings
from slurm_power.slurm.tasks_per_gpu import TasksPerGpu
from slurm_power.text import printable

# Where Slurm's packages keep slurm.conf, and where a configless slurmd caches it.
USUAL_CONFS = (Path("/etc/slurm/slurm.conf"), Path("/run/slurm/conf/slurm.conf"))
RESERVATION_PREFIX = "slurm-power-"  # of all that we make
POWER_HOLD = f"{RESERVATION_PREFIX}hold"
# An update that names this partition, with a site factor after it, asks the filter to go on only if the job has that
# factor. The filter takes the name out. Without the filter Slurm knows no such partition, and changes nothing.
IF_FACTOR = "slurm-power-if-factor-"
_MAX_NAMED = 1000  # jobs or nodes on one command line
_PASSED_ON = ("LD_LIBRARY_PATH", "TZ", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", "SLURM_SACK_KEY", "SLURM_SACK_JWKS")
# Otherwise a question about one job or user takes a second request, about the federation.
_THIS_CLUSTER = {f"{command}_LOCAL": "1" for command in ("SQUEUE", "SINFO", "SPRIO", "SCONTROL")}
_NO_CONF = "this host has no slurm.conf, so set SLURM_CONF_SERVER or SLURM_CONF"
# By slurm.conf, since a client lasts for one cycle.
_TASKS_PER_GPU: dict[Path, TasksPerGpu] = defaultdict(TasksPerGpu)


def find_conf(configured: Path | None = None) -> Path:
    if configured:
        return configured
    if from_environment := os.environ.get("SLURM_CONF"):
        return Path(from_environment)
    return next((path for path in USUAL_CONFS if path.exists()), USUAL_CONFS[0])


def conf_variables(configured: Path | None) -> dict[str, str]:
    """With no file named or found there are none, and Slurm's commands try SLURM_CONF_SERVER and DNS by themselves."""
    conf = find_conf(configured)
    if conf.exists():
        return {"SLURM_CONF": str(conf)}
    if configured or os.environ.get("SLURM_CONF"):  # They would retry for a minute before saying so.
        raise SlurmError(f"{conf} does not exist; set SLURM_CONF, or conf under [slurm]")
    return {}


class Slurm:
    def __init__(self, conf: Path | None = None, bin_dir: Path | None = None, timeout_s: float = 10) -> None:
        self.conf = find_conf(conf)
        self._configured = conf
        self._bin_dir = bin_dir
        self._timeout_s = timeout_s

    def run(
        self,
        command: str,
        *arguments: str,
        stdin: str = "",
        check: bool = True,
        variables: Mapping[str, str] | None = None,
    ) -> bytes:
        # A fresh environment, since SQUEUE_FORMAT and its kin would change what we parse.
        environment = {
            "PATH": os.environ.get("PATH") or "/usr/local/bin:/usr/bin:/bin",
            **conf_variables(self._configured),
            "SLURM_TIME_FORMAT": "%s",
            "SLURM_BITSTR_LEN": "0",  # or a long list of an array's tasks is cut short
            "LC_ALL": "C",
            **_THIS_CLUSTER,
            **(variables or {}),
        } | {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        program = str(self._bin_dir / command) if self._bin_dir else command
        try:
            done = subprocess.run(
                [program, *arguments],
                input=stdin.encode(),
                capture_output=True,
                env=environment,
                timeout=self._timeout_s,
            )
        except subprocess.TimeoutExpired:
            # With neither variable it has asked DNS, which may be what did not answer.
            step = "is slurmctld up?" if environment.keys() & {"SLURM_CONF", "SLURM_CONF_SERVER"} else _NO_CONF
            raise SlurmError(f"{command} gave no answer in {self._timeout_s:g} s; {step}") from None
        except OSError as error:
            raise SlurmError(f"cannot run {program}: {error.strerror}; set bin under [slurm]") from None
        if check and done.returncode:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            said = re.sub(
                r"(?m)^\w+: .* loaded.*\n", "", said
            )  # With --verbose, its plugins would crowd out the cause.
            step = f"; {_NO_CONF}" if "establish a configuration source" in said else ""
            raise SlurmError(f"{command} failed: {printable(said, 300)}{step}")
        return done.stdout

    def settings(self) -> Settings:
        return parse.settings(self.run("scontrol", "show", "config"))

    def version(self) -> tuple[int, int]:
        """Of the commands, so it needs no slurmctld."""
        return parse.version(self.run("sinfo", "-V"))

    def full_version(self) -> tuple[int, ...]:
        """With the number of its bug-fix release."""
        return parse.full_version(self.run("sinfo", "-V"))

    def controllers(self) -> tuple[list[str], int]:
        """Each SlurmctldHost's name, and the index of the one that is in control."""
        pings = parse.pings(self.run("scontrol", "ping", check=False))
        if any(pings.values()) and not next(iter(pings.values())):
            # A backup answers pings in standby too, but no other request. This one ends with new pings.
            pings = parse.pings(self.run("scontrol", "show", "config"))
        if not any(pings.values()):
            raise SlurmError("no slurmctld answers `scontrol ping`; is one up?")
        return list(pings), list(pings.values()).index(True)

    def jobs(self) -> list[Job]:
        """Every job that slurmctld remembers."""
        release, output = self.version(), self.run("squeue", "--all", "--states=all", "--json")
        if release >= (26, 5):
            exclusive = self.run("squeue", "--all", "--noheader", "-O", "JobID:|,Exclusive:|")
            return parse.jobs(output, parse.exclusive_ids(exclusive))
        jobs = parse.jobs(output)
        if release >= (23, 2):
            return jobs
        return _TASKS_PER_GPU[self.conf].counted(jobs, lambda text: self.run("scontrol", stdin=text, check=False))

    def may_hold_gpus(self, raw_id: int) -> bool:
        """A cheap guess, which the job's own text can make true."""
        try:
            shown = self.run("scontrol", "--details", "show", "job", str(raw_id))
        except SlurmError as error:
            if "Invalid job" in str(error):
                return False
            raise
        return bool(re.search(rb"\(IDX:|\(\d+/\d+", shown))

    def allocation(self, raw_id: int) -> tuple[str, str, dict[str, list[int]]]:
        """A running job's partition and account, and by node its GPUs as SLURM_JOB_GPUS counts them.

        From JSON, since without accounting an account is free text. On 22.05 this reads the whole queue.
        """
        output = self.run("squeue", "--all", f"--jobs={raw_id}", "--json")
        return *parse.partition_and_account(output, raw_id), parse.gpu_positions(output, raw_id)

    def statuses(self, raw_ids: Collection[int] | None = None) -> dict[int, JobStatus]:
        """Those of the given jobs, or of all jobs, that slurmctld remembers."""
        if raw_ids is not None and not raw_ids:
            return {}
        is_few = raw_ids is not None and len(raw_ids) <= _MAX_NAMED
        found = self._statuses("--states=all", *([f"--jobs={','.join(map(str, raw_ids or ()))}"] if is_few else []))
        return {raw_id: job for raw_id, job in found.items() if raw_ids is None or raw_id in raw_ids}

    def started(self) -> dict[int, JobStatus]:
        """The jobs in STARTED states. Waiting arrays are left out, since squeue spells out their every task."""
        return self._statuses(f"--states={','.join(sorted(STARTED))}")

    def _statuses(self, *choice: str) -> dict[int, JobStatus]:
        # Without --array, a requeued task is folded into the line of its array's waiting tasks.
        arguments = ["--all", "--array", "--noheader", *choice, "-O", ":|,".join(parse.STATUS_FIELDS) + ":|"]
        try:
            found = parse.statuses(self.run("squeue", *arguments))
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return {}
        by_raw_id: dict[int, JobStatus] = {}
        for job in found:
            is_shared = job.id.raw in by_raw_id  # Waiting tasks get a line each, but are one record.
            by_raw_id[job.id.raw] = replace(job, id=replace(job.id, array_task=None)) if is_shared else job
        return by_raw_id

    def nodes(self, names: Collection[str] | None = None) -> dict[str, Node]:
        """Those of the given nodes, or of all nodes, that Slurm knows."""
        if names is not None and len(names) <= _MAX_NAMED and (found := self._few_nodes(names)) is not None:
            return found
        # Asked each time, since a daemon may outlive an upgrade of Slurm.
        if self.version() < (23, 2):
            output = self.run("sinfo", "--all", "--json")
        else:
            output = self.run("scontrol", "--all", "--json", "show", "nodes")
        return {node.name: node for node in parse.nodes(output) if names is None or node.name in names}

    def _few_nodes(self, names: Collection[str]) -> dict[str, Node] | None:
        """JSON has every node, and takes a second for 10,000. None unless sinfo lists each, which takes a partition."""
        if not names:
            return {}
        # Any user can ask the watchdog about a name. One whose number overflows makes sinfo fill the memory.
        if any(re.search(r"\d{19}$", name) for name in names):
            return None
        fields = ":|,".join(parse.NODE_FIELDS) + ":|"
        output = self.run("sinfo", "--all", "--noheader", "--Node", f"--nodes={','.join(names)}", "-O", fields)
        found = parse.node_lines(output)
        # slurmctld counts the CPUs in use only when it is asked for several nodes. So a single one shows as MIXED after
        # its jobs have gone, until somebody does that. Its name twice makes two nodes.
        if found and len(names) == 1 and any("MIXED" in node.states for node in found.values()):
            return self._few_nodes([*names, *names])
        return found if found and found.keys() == set(names) else None

    def node_states(self) -> dict[str, str]:
        """As sinfo prints them, for the nodes that are in a partition. Far cheaper than `nodes`."""
        lines = self.run("sinfo", "--all", "--noheader", "--format=%T %N").decode(errors="replace").splitlines()
        groups = (line.split() for line in lines)
        return {node: group[0] for group in groups if len(group) == 2 for node in hostlist.expand(group[1])}

    def powered_down(self) -> frozenset[str]:
        return frozenset(node for node, state in self.node_states().items() if state.endswith("~"))

    def site_factors(self) -> dict[int, int]:
        """By raw id, for the pending jobs that are eligible to run."""
        return parse.site_factors(self.run("sprio", "--noheader", "--format=%i %S"))

    def drain(self, node: str, reason: str) -> None:
        self.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
        after = self.nodes([node]).get(node)
        if not (after and after.is_drained):
            raise SlurmError(f"{node} is not drained after the update; see slurmctld's log")

    def resume(self, node: str) -> None:
        # UNDRAIN would leave the reason behind. So does RESUME on 24.11 with no slurmdbd, unless it is replaced.
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", f"Reason={parse.NO_REASON}")
        after = self.nodes([node]).get(node)
        if after and after.states & {"DOWN", "DRAIN"}:
            raise SlurmError(f"{node} is still out of service after the update; see slurmctld's log")

    def requeue(self, job: JobStatus, *, is_held: bool = False) -> None:
        """A job that ran when it was read, and has since ended or been cancelled, is left so."""
        only_if_running = ["Incomplete"] if job.state in HOLDS_NODES else []
        self.run("scontrol", "requeuehold" if is_held else "requeue", *only_if_running, _whole(job))
        after = self.statuses([job.id.raw]).get(job.id.raw)
        if after and after.attempt == job.attempt and after.state in HOLDS_NODES:
            raise SlurmError(f"job {job.id} still runs after the requeue; see slurmctld's log")

    def update_job(self, job: str, change: str) -> None:
        self.run("scontrol", "update", *self._addresses([job])[job].split(), change)

    def _addresses(self, jobs: Collection[str]) -> dict[str, str]:
        if self.version() >= (26, 5):
            # The filter cannot tell an implied maximum of nodes from a range, unless it is told the tasks.
            return self._with_tasks(jobs, parse.has_implied_max_nodes)
        return self._keeping_tasks(jobs)

    def _keeping_tasks(self, jobs: Collection[str]) -> dict[str, str]:
        """On these releases, an update that names no count of tasks makes up a new one from those per node or GPU."""
        if jobs and (23, 2) <= self.version() < (25, 11):
            return self._with_tasks(jobs, parse.has_tasks_per_unit)
        return {job: f"JobId={job}" for job in jobs}

    def _with_tasks(self, jobs: Collection[str], is_chosen: Callable[[parse.Json], bool]) -> dict[str, str]:
        """How an update of each job begins: with its id, and for a chosen job with the tasks that it has."""
        numbers = {job: re.split("[_+]", job)[0] for job in jobs}
        choice = [f"--jobs={','.join(set(numbers.values()))}"] if len(jobs) <= _MAX_NAMED else []
        try:
            counts = parse.task_counts(self.run("squeue", "--all", *choice, "--json"), is_chosen)
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            counts = {}
        # A task that has no record of its own is in the array's.
        tasks = {job: counts.get(job, counts.get(number)) for job, number in numbers.items()}
        return {job: f"JobId={job} NumTasks={count}" if count else f"JobId={job}" for job, count in tasks.items()}

    def clear_requeue_delay(self, job: JobStatus) -> None:
        """Let a PENDING job start now. While it is COMPLETING, Slurm accepts the update and loses it."""
        self.update_job(str(job.id), "StartTime=now")
        self._check_start_times([job])

    def clear_requeue_delays(self, jobs: Collection[JobStatus]) -> None:
        """The same in one process."""
        addresses = self._addresses([str(job.id) for job in jobs]).values()
        self.run("scontrol", stdin="".join(f"update {address} StartTime=now\n" for address in addresses), check=False)
        self._check_start_times(jobs)

    def _check_start_times(self, jobs: Collection[JobStatus]) -> None:
        before = {job.id.raw: job.eligible_at for job in jobs}
        for raw_id, job in self.statuses(before).items():
            if job.state == "PENDING" and job.eligible_at and job.eligible_at == before[raw_id]:
                raise SlurmError(f"job {job.id} kept its start time after the update; see slurmctld's log")

    def set_site_factors(self, factors: Mapping[str, int], expected: Mapping[str, int] | None = None) -> dict[int, int]:
        """Set them by job id in one process, and return what Slurm then holds, as `site_factors` does.

        With `expected`, each is set only where the job still has that factor, and nobody else has given it.
        """
        conditions = {job: f" Partition={IF_FACTOR}{factor}" for job, factor in (expected or {}).items()}
        addresses = self._keeping_tasks(factors)
        lines = (f"update {addresses[job]}{conditions.get(job, '')} SiteFactor={new}\n" for job, new in factors.items())
        # A job that has just started or ended makes its own line fail; the read-back shows which.
        self.run("scontrol", stdin="".join(lines), check=False)
        return self.site_factors()

    def lacks_filter(self, waiting_job: str) -> bool:
        """Asks for a change that the filter refuses in one way, and Slurm alone in another."""
        try:
            self.run("scontrol", "update", f"JobId={waiting_job}", f"Partition={IF_FACTOR}none")
        except SlurmError as error:
            return "invalid partition" in str(error).lower()
        return False

    def reservation_names(self) -> list[str]:
        shown = self.run("scontrol", "--oneliner", "show", "reservation").decode(errors="replace")
        return re.findall(r"(?m)^ReservationName=(\S+)", shown)

    def reserved_nodes(self, name: str) -> frozenset[str]:
        """Empty if there is no such reservation."""
        shown = self.run("scontrol", "--oneliner", "show", "reservation").decode(errors="replace")
        found = re.search(rf"(?m)^ReservationName={re.escape(name)} .*? Nodes=(\S+)", shown)
        return frozenset(hostlist.expand(found[1]) if found else ())

    def reserve(self, name: str, nodes: Collection[str], minutes: int) -> None:
        """Keep new jobs off the nodes for that long from now. Running jobs and other reservations go on."""
        terms = [f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}", f"EndTime=now+{minutes}minutes"]
        if self.reserved_nodes(name):
            self.run("scontrol", "update", *terms)
        else:
            self.run("scontrol", "create", *terms, "StartTime=now", "Users=root", "Flags=IGNORE_JOBS,OVERLAP")
        if self.reserved_nodes(name) != frozenset(nodes):
            raise SlurmError(f"the reservation {name} has other nodes than were asked for; see slurmctld's log")

    def delete_reservation(self, name: str) -> None:
        self.run("scontrol", "delete", f"ReservationName={name}")
        if name in self.reservation_names():
            raise SlurmError(f"the reservation {name} is still there after its deletion; see slurmctld's log")


def _whole(job: JobStatus) -> str:
    """A heterogeneous job requeues only as a whole, through its leader."""
    return str(job.id.het_id or job.id)
