"""The Slurm client. Commands get argument lists and a timeout, and writes are read back."""

import contextlib
import os
import pwd
import re
import secrets
import subprocess
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from slurm_power.slurm import hostlist, parse_json, parse_text, records
from slurm_power.slurm.parse_text import DETAIL_FIELDS, JOB_FIELDS, MAX_NAME_CHARACTERS, NO_REASON, NODE_FIELDS
from slurm_power.slurm.pyslurm_backend import PyslurmBackend, read_jobs, read_nodes, update_node
from slurm_power.slurm.records import HOLDS_NODES, STARTED, Job, JobDetail, JobRequest, Node, SlurmError
from slurm_power.text import printable

BackendName = Literal["commands", "pyslurm"]

# Where Slurm's packages keep slurm.conf, and where a configless slurmd caches it.
USUAL_CONFS = (Path("/etc/slurm/slurm.conf"), Path("/run/slurm/conf/slurm.conf"))
# An update that names this partition, with a site factor after it, asks the filter to go on only if the job has that
# factor. The filter takes the name out. Without the filter Slurm knows no such partition, and changes nothing.
IF_FACTOR = "slurm-power-if-factor-"
JOB_HAS_ENDED = ("already finished", "no longer pending", "Invalid job")  # Slurm's words when it refuses an update
_MAX_NAMED = 1000  # jobs or nodes on one command line
_TASKS_PER_CALL = 5000
_PASSED_ON = ("LD_LIBRARY_PATH", "TZ", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", "SLURM_SACK_KEY", "SLURM_SACK_JWKS")
# Otherwise a question about one job or user takes a second request, about the federation.
_THIS_CLUSTER = {f"{command}_LOCAL": "1" for command in ("SQUEUE", "SINFO", "SPRIO", "SCONTROL")}
_NO_CONF = "this host has no slurm.conf, so set SLURM_CONF_SERVER or SLURM_CONF"
_SHOWN_AT_ONCE = 250  # jobs: each takes some milliseconds, and all must fit in one command's timeout
# By slurm.conf, since a client lasts for one cycle, and by job or array. No update changes it. 0 for a job without it.
_TASKS_PER_GPU: dict[Path, dict[int, int]] = {}


def find_conf(configured: Path | None = None) -> Path:
    if configured:
        return configured
    if from_environment := os.environ.get("SLURM_CONF"):
        return Path(from_environment)
    return next((path for path in USUAL_CONFS if path.exists()), USUAL_CONFS[0])


def conf_variables(configured: Path | None) -> dict[str, str]:
    """With no slurm.conf there are none, and Slurm's commands try SLURM_CONF_SERVER and DNS by themselves."""
    conf = find_conf(configured)
    if conf.exists():
        return {"SLURM_CONF": str(conf)}
    if configured or os.environ.get("SLURM_CONF"):  # They would retry for a minute before saying so.
        raise SlurmError(f"{conf} does not exist; set SLURM_CONF, or conf under [slurm]")
    return {}


def output_format(fields: Iterable[str]) -> str:
    """The argument of `-O` that prints each field in full, with a bar after it."""
    return ",".join(f"{name}:|" for name in fields)


def _has_user_name(uid: int) -> bool:
    """Under AuthInfo=use_client_ids this host may have no name for a uid, and squeue's --user then finds nothing."""
    try:
        pwd.getpwuid(uid)
    except KeyError:
        return False
    return True


def _by_raw_id(jobs: Iterable[Job]) -> dict[int, Job]:
    found: dict[int, Job] = {}
    for job in jobs:
        is_shared = job.id.raw in found  # An array's waiting tasks get a line each, but are one record.
        found[job.id.raw] = replace(job, id=replace(job.id, array_task=None)) if is_shared else job
    return found


class Slurm:
    """It is cheap to make, so daemons make one for each cycle. Every failure is a SlurmError.

    A job that is passed as text is named as squeue shows it. Results are keyed by raw job id.
    """

    def __init__(
        self,
        conf: Path | None = None,
        bin_dir: Path | None = None,
        timeout_s: float = 10,
        backend: BackendName = "commands",
    ) -> None:
        self.conf, self.configured_conf = find_conf(conf), conf
        self._bin_dir, self._timeout_s = bin_dir, timeout_s
        self._pyslurm = PyslurmBackend(self.conf, self.version, timeout_s) if backend == "pyslurm" else None

    def program(self, command: str) -> str:
        return str(self._bin_dir / command) if self._bin_dir else command

    def run(
        self,
        command: str,
        *arguments: str,
        stdin: str = "",
        check: bool = True,
        variables: Mapping[str, str] | None = None,
    ) -> bytes:
        # A fresh environment, since SQUEUE_FORMAT and its kin would change what we parse.
        environ = {
            "PATH": os.environ.get("PATH") or "/usr/local/bin:/usr/bin:/bin",
            **conf_variables(self.configured_conf),
            "SLURM_TIME_FORMAT": "%s",
            "SLURM_BITSTR_LEN": "0",  # or a long list of an array's tasks is cut short
            "LC_ALL": "C",
            **_THIS_CLUSTER,
            **(variables or {}),
        } | {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        program = self.program(command)
        try:
            done = subprocess.run(
                [program, *arguments], input=stdin.encode(), capture_output=True, env=environ, timeout=self._timeout_s
            )
        except subprocess.TimeoutExpired:
            # With neither variable it has asked DNS, which may be what did not answer.
            step = "is slurmctld up?" if environ.keys() & {"SLURM_CONF", "SLURM_CONF_SERVER"} else _NO_CONF
            raise SlurmError(f"{command} gave no answer in {self._timeout_s:g} s; {step}") from None
        except OSError as error:
            raise SlurmError(f"cannot run {program}: {error.strerror}; set bin under [slurm]") from None
        if check and done.returncode:
            message = (done.stderr or done.stdout).decode(errors="replace").strip()
            # With --verbose, the list of plugins would crowd out the cause.
            message = re.sub(r"(?m)^\w+: .* loaded.*\n", "", message)
            step = f"; {_NO_CONF}" if "establish a configuration source" in message else ""
            raise SlurmError(f"{command} failed: {printable(message, 300)}{step}")
        return done.stdout

    def text(self, command: str, *arguments: str, check: bool = True) -> str:
        return self.run(command, *arguments, check=check).decode(errors="replace")

    def scontrol_script(self, lines: Iterable[str]) -> bytes:
        """Run many scontrol commands in one process. One that fails stops no other, so the caller reads back."""
        return self.run("scontrol", stdin="".join(f"{line}\n" for line in lines), check=False)

    def _ask_about_jobs(self, command: str, *arguments: str) -> bytes:
        """Slurm takes a question about a job that it has forgotten for an error. Here the answer is empty."""
        try:
            return self.run(command, *arguments)
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return b""

    def squeue(self, fields: Iterable[str], *filters: str) -> str:
        # Without --array, a requeued task is folded into the line of its array's waiting tasks.
        arguments = ("--all", "--array", "--noheader", *filters, "-O", output_format(fields))
        return self._ask_about_jobs("squeue", *arguments).decode(errors="replace")

    def sinfo(self, fields: Iterable[str], *filters: str) -> str:
        return self.text("sinfo", "--all", "--noheader", *filters, "-O", output_format(fields))

    # The cluster

    def config(self) -> records.SlurmConfig:
        return parse_text.config(self.text("scontrol", "show", "config"))

    def settings(self) -> records.Settings:
        shown = self.config()
        user = re.search(r"\((\d+)\)", shown.get("SlurmUser"))
        if not user or "PrivateData" not in shown.values:
            raise SlurmError("`scontrol show config` has no SlurmUser or PrivateData; report it with `sinfo -V`")
        private_data = frozenset(shown.get("PrivateData").strip().lower().split(",")) - {"none"}
        return records.Settings(slurm_uid=int(user[1]), private_data=private_data)

    def full_version(self) -> tuple[int, int, int]:
        """The commands' version, which needs no slurmctld. It is not cached, as daemons can outlive an upgrade."""
        return parse_text.version(self.text("sinfo", "-V"))

    def version(self) -> tuple[int, int]:
        return self.full_version()[:2]

    def controllers(self) -> tuple[list[str], int]:
        """Each SlurmctldHost's name, and the index of the one that is in control."""
        pings = parse_text.pings(self.text("scontrol", "ping", check=False))
        if any(pings.values()) and not next(iter(pings.values())):
            # A backup answers pings in standby too, but no other request. This one ends with new pings.
            pings = parse_text.pings(self.text("scontrol", "show", "config"))
        if not any(pings.values()):
            raise SlurmError("no slurmctld answers `scontrol ping`; is one up?")
        return list(pings), list(pings.values()).index(True)

    def preemptible_partitions(self, config: records.SlurmConfig) -> set[str]:
        """Under preemption by QOS, any job may have to give way."""
        kind = re.match(r"preempt/(\w+)", config.get("PreemptType"))
        if not kind or kind[1] == "none":
            return set()
        shown = self.sinfo(("PartitionName", "PriorityTier", "PreemptMode"))
        rows = re.findall(r"(?m)^([^|]+)\|(\d+)\|([^|]*)\|$", shown)
        top = max((int(tier) for _, tier, _ in rows), default=0)
        return {name for name, tier, mode in rows if kind[1] != "partition_prio" or (int(tier) < top and mode != "OFF")}

    # Reading jobs

    def jobs(self, raw_ids: Collection[int] | None = None) -> dict[int, Job]:
        """Those of the given jobs, or of all jobs, that slurmctld remembers."""
        if raw_ids is not None and not raw_ids:
            return {}
        if self._pyslurm:
            return self._pyslurm.call(read_jobs, None if raw_ids is None else frozenset(raw_ids))
        filters = ["--states=all"]
        if raw_ids and len(raw_ids) <= _MAX_NAMED:
            filters.append(f"--jobs={','.join(map(str, raw_ids))}")
        return {raw_id: job for raw_id, job in self._jobs(*filters).items() if raw_ids is None or raw_id in raw_ids}

    def started_jobs(self) -> dict[int, Job]:
        """The jobs in STARTED states. Waiting arrays are left out, since squeue spells out their every task."""
        if self._pyslurm:
            return {raw_id: job for raw_id, job in self.jobs().items() if job.state in STARTED}
        return self._jobs(f"--states={','.join(sorted(STARTED))}")

    def jobs_of_users(self, uids: Collection[int]) -> dict[int, Job]:
        """The result can hold other users' jobs too. For more than one user, slurmctld sends the whole queue."""
        if all(map(_has_user_name, uids)):
            return self._jobs("--states=all", f"--user={','.join(map(str, uids))}")
        return self._jobs("--states=all")

    def _jobs(self, *filters: str) -> dict[int, Job]:
        return _by_raw_id(map(parse_text.job, self.squeue(JOB_FIELDS, *filters).splitlines()))

    def named_jobs(self, uid: int) -> dict[int, Job]:
        """One user's jobs, with their names. A name that imitates a line can thus mislead us only about that user."""
        filters = [f"--user={uid}"]
        if not _has_user_name(uid):
            ids = sorted(set(re.findall(rf"(?m)^(\d+)\|{uid}\|$", self.squeue(("JobID", "UserID"), "--states=all"))))
            filters = [f"--jobs={','.join(ids[i : i + _TASKS_PER_CALL])}" for i in range(0, len(ids), _TASKS_PER_CALL)]
        found = []
        for one in filters:
            for line in self.squeue((*JOB_FIELDS, "Name"), "--states=all", one).split("\n"):
                with contextlib.suppress(SlurmError):  # It is the rest of a name that has a line break.
                    found.append(parse_text.job(line))
        return _by_raw_id(found)

    def _job_line(self, raw_id: int, fields: Iterable[str]) -> str | None:
        """One job for each call, since free text in a reason or a name could imitate another user's job."""
        shown = self.squeue(fields, "--noconvert", "--states=all", f"--jobs={raw_id}")
        # The id of an array's last task, or of a heterogeneous job's leader, also lists the other tasks or parts.
        return next((line for line in shown.split("\n") if line.startswith(f"{raw_id}|")), None)

    def named_job(self, raw_id: int) -> Job | None:
        """The job with the start of its name. On 22.05, `squeue --json` would send the whole queue for this."""
        line = self._job_line(raw_id, (*JOB_FIELDS, "Name"))
        try:
            job = parse_text.job(line or "")
        except SlurmError:  # The job is gone, or the line is the rest of another task's name that has a line break.
            return None
        return replace(job, name=job.name[:MAX_NAME_CHARACTERS])

    def job_detail(self, raw_id: int) -> JobDetail | None:
        line = self._job_line(raw_id, DETAIL_FIELDS)
        return parse_text.job_detail(line) if line else None

    def job_requests(self) -> list[JobRequest]:
        """Every job that slurmctld remembers. pyslurm is no use here, since it drops `--gpus=N` from a request."""
        release, output = self.version(), self.run("squeue", "--all", "--states=all", "--json")
        if release >= (26, 5):
            shown = self.text("squeue", "--all", "--noheader", "-O", output_format(("JobID", "Exclusive")))
            return parse_json.jobs(output, frozenset(map(int, re.findall(r"(?m)^(\d+)\|NODE\|$", shown))))
        jobs = parse_json.jobs(output)
        return jobs if release >= (23, 2) else self._with_hidden_gpus(jobs)

    def _with_hidden_gpus(self, jobs: list[JobRequest]) -> list[JobRequest]:
        """Before 23.02, only `scontrol show job` shows --ntasks-per-gpu. Until it is asked, a task counts as a GPU."""
        doubtful = {
            index: job
            for index, job in enumerate(jobs)
            if max(job.launched_tasks, 1) > job.gpus and job.state not in HOLDS_NODES
        }
        earlier = _TASKS_PER_GPU.get(self.conf, {})
        known = {key: earlier[key] for job in jobs if (key := job.id.array_or_raw) in earlier}
        waiting_first = sorted(doubtful.values(), key=lambda job: job.state != "PENDING")
        ids = [job.id for job in waiting_first if job.id.array_or_raw not in known][:_SHOWN_AT_ONCE]
        if new := {job_id.array_or_raw: job_id if job_id.het_id else job_id.array_or_raw for job_id in ids}:
            # The answers hold users' text. So a word that nobody can guess ends each one, and the lowest figure counts.
            divider = f"end{secrets.token_hex(8)}x"
            shown = self.scontrol_script(f"show job {label}\nshow hostnames {divider}" for label in new.values())
            for key, answer in zip(new, re.split(rf"(?m)(?<!hostnames ){divider}$".encode(), shown)[:-1], strict=False):
                if b"JobId=" in answer:
                    known[key] = min(map(int, re.findall(rb"NtasksPerTRES=([1-9]\d{0,4})", answer)), default=0)
        _TASKS_PER_GPU[self.conf] = known
        for index, job in doubtful.items():
            if tasks_per_gpu := known.get(job.id.array_or_raw, 1):
                gpus = max(job.gpus, job.launched_tasks // tasks_per_gpu, 1)
                jobs[index] = replace(job, gpus=gpus, has_hidden_gpus=not job.gpus)
        return jobs

    def may_hold_gpus(self, raw_id: int) -> bool:
        """A cheap guess. The job's own text can make it true, but not false."""
        shown = self._ask_about_jobs("scontrol", "--details", "show", "job", str(raw_id))
        return bool(re.search(rb"\(IDX:|\(\d+/\d+", shown))

    def may_have_gres(self, raw_id: int) -> bool:
        """The same kind of guess, for a job that may be waiting. An exclusive job gets all of its nodes' GRES."""
        shown = self.text("scontrol", "show", "job", str(raw_id))
        return bool(re.search("(?i)gres|TresPer|PerTRES=[1-9]|OverSubscribe=(?:NO|EXCLUSIVE)", shown))

    def allocation(self, raw_id: int) -> tuple[str, str, dict[str, list[int]]]:
        """A running job's partition and account, and by node its GPUs as SLURM_JOB_GPUS counts them.

        From JSON, since without accounting an account is free text. On 22.05 this reads the whole queue.
        """
        output = self.run("squeue", "--all", f"--jobs={raw_id}", "--json")
        job = parse_json.job_record(output, raw_id)
        return job.get("partition") or "", job.get("account") or "", parse_json.gpu_positions(output, raw_id)

    def site_factors(self) -> dict[int, int]:
        """The site factors of the pending jobs that are eligible to run. pyslurm has no call for them."""
        shown = self.text("sprio", "--noheader", "--format=%i %S")
        return {int(raw_id): int(factor) for raw_id, factor in re.findall(r"(?m)^ *(\d+) +(-?\d+) *$", shown)}

    # Changing jobs

    def requeue(self, job: Job, is_held: bool = False) -> None:
        """A job that has ended or been cancelled since it was read stays so. pyslurm would bring it back."""
        only_if_running = ["Incomplete"] if job.state in HOLDS_NODES else []
        self.run("scontrol", "requeuehold" if is_held else "requeue", *only_if_running, job.whole_label)
        after = self.jobs([job.id.raw]).get(job.id.raw)
        if after and after.attempt == job.attempt and after.state in HOLDS_NODES:
            raise SlurmError(f"job {job.id} still runs after the requeue; see slurmctld's log")

    def update_job(self, job: str, change: str, *, harmless: Collection[str] = ()) -> None:
        """A refusal that contains one of the `harmless` phrases is no error."""
        try:
            self.run("scontrol", "update", *self._update_prefixes([job])[job].split(), change)
        except SlurmError as error:
            if not any(phrase in str(error) for phrase in harmless):
                raise

    def _update_prefixes(self, jobs: Collection[str], *, is_site_factor: bool = False) -> dict[str, str]:
        """How each job's `scontrol update` begins: with its id and, where Slurm needs it, its number of tasks."""
        release, prefixes = self.version() if jobs else (0, 0), {job: f"JobId={job}" for job in jobs}
        if (23, 2) <= release < (25, 11) or (release >= (26, 5) and not is_site_factor):
            numbers = {job: re.split("[_+]", job)[0] for job in jobs}
            filters = [f"--jobs={','.join(set(numbers.values()))}"] if len(jobs) <= _MAX_NAMED else []
            output = self._ask_about_jobs("squeue", "--all", *filters, "--json")
            counts = parse_json.task_counts(output, release) if output else {}
            for job, number in numbers.items():
                if count := counts.get(job, counts.get(number)):  # A task with no record of its own is in the array's.
                    prefixes[job] += f" NumTasks={count}"
        return prefixes

    def clear_requeue_delay(self, job: Job) -> None:
        """Let a PENDING job start now. While it is COMPLETING, Slurm accepts the update and loses it."""
        self.update_job(str(job.id), "StartTime=now")
        self._check_start_times([job])

    def clear_requeue_delays(self, jobs: Collection[Job]) -> None:
        """The same for many jobs, in one process."""
        prefixes = self._update_prefixes([str(job.id) for job in jobs]).values()
        self.scontrol_script(f"update {prefix} StartTime=now" for prefix in prefixes)
        self._check_start_times(jobs)

    def _check_start_times(self, jobs: Collection[Job]) -> None:
        before = {job.id.raw: job.eligible_at for job in jobs}
        for raw_id, job in self.jobs(before).items():
            if job.state == "PENDING" and job.eligible_at and job.eligible_at == before[raw_id]:
                raise SlurmError(f"job {job.id} kept its start time after the update; see slurmctld's log")

    def postpone(self, job: str) -> None:
        """Delay a waiting job's start by two minutes."""
        self.update_job(job, "StartTime=now+120", harmless=JOB_HAS_ENDED)

    def set_nice(self, job: str, nice: int) -> None:
        """Slurm accepts and ignores this for a job whose priority an admin has set."""
        self.update_job(job, f"Nice={nice}", harmless=JOB_HAS_ENDED)

    def cancel_waiting(self, job: str) -> bool:
        """Return False if the job has just started, or if somebody else has cancelled it."""
        try:
            # Only with --verbose does it count as a failure that no job matches.
            self.run("scancel", "--verbose", "--state=PENDING", job)
        except SlurmError as error:
            if not any(phrase in str(error) for phrase in ("No active jobs match", *JOB_HAS_ENDED)):
                raise
            return False
        return True

    def hold(self, job: str) -> None:
        """Hold it in the way that its user may undo."""
        self.run("scontrol", "uhold", job)

    def hold_waiting_tasks(self, array_id: int) -> None:
        """Tasks that run, or that somebody has held already, are not touched."""
        shown = self.squeue(("ArrayTaskID", "PriorityLong"), "--states=PENDING", f"--jobs={array_id}")
        tasks = re.findall(r"(?m)^(\d+)\|[1-9]\d*\|$", shown)
        for first in range(0, len(tasks), _TASKS_PER_CALL):
            self.hold(f"{array_id}_[{','.join(tasks[first : first + _TASKS_PER_CALL])}]")

    def notify(self, job: str, text: str) -> None:
        """The text reaches a batch job's error output, or the terminal of an srun or salloc."""
        self.run("scontrol", "notify", job, text)

    def set_site_factors(self, factors: Mapping[str, int], expected: Mapping[str, int] | None = None) -> dict[int, int]:
        """Set them in one process, and return what Slurm then holds. pyslurm cannot address a whole array.

        With `expected`, each is set only if the job still has that factor, and nobody else has set it.
        """
        conditions = {job: f" Partition={IF_FACTOR}{factor}" for job, factor in (expected or {}).items()}
        prefixes = self._update_prefixes(factors, is_site_factor=True)
        self.scontrol_script(
            f"update {prefixes[job]}{conditions.get(job, '')} SiteFactor={new}" for job, new in factors.items()
        )
        return self.site_factors()

    def lacks_filter(self, waiting_job: str) -> bool:
        """Asks for a change that the filter refuses in one way, and Slurm alone in another."""
        try:
            self.run("scontrol", "update", f"JobId={waiting_job}", f"Partition={IF_FACTOR}none")
        except SlurmError as error:
            return "invalid partition" in str(error).lower()
        return False

    # Nodes

    def nodes(self, names: Collection[str] | None = None) -> dict[str, Node]:
        """Those of the given nodes, or of all nodes, that Slurm knows."""
        found = None
        if self._pyslurm:
            found = self._pyslurm.call(read_nodes, None if names is None else frozenset(names))
        if found is None and names is not None and len(names) <= _MAX_NAMED:
            found = self._few_nodes(names)
        if found is not None:
            return found
        if self.version() < (23, 2):
            output = self.run("sinfo", "--all", "--json")
        else:
            output = self.run("scontrol", "--all", "--json", "show", "nodes")
        return {node.name: node for node in parse_json.nodes(output) if names is None or node.name in names}

    def _few_nodes(self, names: Collection[str]) -> dict[str, Node] | None:
        """Avoids JSON, which takes a second for 10,000 nodes. None if one is in no partition, so sinfo omits it."""
        if not names:
            return {}
        # Any user can ask the watchdog about a name. One whose number overflows makes sinfo fill the memory.
        if any(re.search(r"\d{19}$", name) for name in names):
            return None
        found = parse_text.node_lines(self.sinfo(NODE_FIELDS, "--Node", f"--nodes={','.join(names)}"))
        # slurmctld counts the CPUs in use only when it is asked for several nodes. So a single one shows as MIXED after
        # its jobs have gone, until somebody does that. Its name twice makes two nodes.
        if found and len(names) == 1 and any("MIXED" in node.states for node in found.values()):
            return self._few_nodes([*names, *names])
        return found if found and found.keys() == set(names) else None

    def node_states(self) -> dict[str, str]:
        """The states of the nodes that are in a partition, as sinfo prints them. It is far cheaper than `nodes`."""
        lines = self.text("sinfo", "--all", "--noheader", "--format=%T %N").splitlines()
        groups = (line.split() for line in lines)
        return {node: group[0] for group in groups if len(group) == 2 for node in hostlist.expand(group[1])}

    def powered_down(self) -> frozenset[str]:
        return frozenset(node for node, state in self.node_states().items() if state.endswith("~"))

    def slurmd_addresses(self, nodes: Collection[str]) -> dict[str, tuple[str, int]]:
        """The address and port at which slurmctld reaches each of these nodes."""
        # Without --noconvert, port 6144 reads "6K".
        shown = self.sinfo(("NodeList", "NodeAddr", "Port"), "--Node", "--noconvert", f"--nodes={hostlist.fold(nodes)}")
        rows = [row for line in shown.splitlines() if len(row := line.split("|")) == 4 and row[2].isdigit()]
        usual_port = 0 if all(int(row[2]) for row in rows) else self.config().number("SlurmdPort")
        return {name: (address, int(port) or usual_port) for name, address, port, _ in rows if name in nodes}

    def _set_node_state(self, node: str, state: str, reason: str, has_changed: Callable[[frozenset[str]], Any]) -> None:
        if self._pyslurm and state != "DOWN":
            self._pyslurm.call(update_node, node, state, reason)
        else:
            self.run("scontrol", "update", f"NodeName={node}", f"State={state}", f"Reason={reason}")
        after = self.nodes([node]).get(node)
        if after and not has_changed(after.states):
            raise SlurmError(f"{node} is {'+'.join(sorted(after.states))} after State={state}; see slurmctld's log")

    def drain(self, node: str, reason: str) -> None:
        if not reason:  # scontrol refuses this, but pyslurm does not.
            raise SlurmError(f"cannot drain {node} with an empty reason; give one")
        self._set_node_state(node, "DRAIN", reason, lambda states: "DRAIN" in states)

    def resume(self, node: str) -> None:
        # UNDRAIN would leave the reason behind. From 24.11 with no slurmdbd so does RESUME, unless it is replaced.
        self._set_node_state(node, "RESUME", NO_REASON, lambda states: not states & {"DOWN", "DRAIN"})

    def set_down(self, node: str, reason: str) -> None:
        # Until the old job's share of the node is freed, Slurm's commands show MIXED in place of DOWN.
        self._set_node_state(node, "DOWN", reason, lambda states: states & {"DOWN", "MIXED"})

    def reboot(self, node: str) -> None:
        """It gives no reason and no next state, so that the node comes back drained as it was."""
        self.run("scontrol", "reboot", node)
