"""Reads Slurm's accounting for the reliability report. There, a node's fault is a run that ended as NODE_FAIL."""

import io
import itertools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from slurm_power.config.load import load_contact
from slurm_power.config.location import find_config
from slurm_power.config.schema import SlurmAccess
from slurm_power.inputs.dates import as_local
from slurm_power.inputs.jobs.attempts import EXPORT, FIELDS, OPTIONS, Attempt, AttemptReader
from slurm_power.inputs.source import Source, open_source
from slurm_power.reports.model import DAY_S, STORM_S, FailureData, Fault, Job, JobRun, Selection
from slurm_power.slurm import parse_text
from slurm_power.slurm.client import Slurm
from slurm_power.text import printable

DEFAULT_DAYS = 90
_SLICE_S = 7 * DAY_S  # slurmdbd builds each answer in memory, and a site may limit its range.
_SACCT_TIMEOUT_S = 300
_NODE_FAIL = ("NODE_FAIL", "NF")
_RUNS_AGAIN = {"node_fail", "requeued", "preempted", "resizing"}
_ONLY_NODE_FAIL = (
    "sacct shows a node's fault only as NODE_FAIL. A job that a bad GPU crashed, or that a health check requeued, "
    "looks like the user's own doing, so the true MTTF may be shorter."
)
_NO_DUPLICATES = "No job ran twice. Unless sacct had --duplicates, every fault that led to a requeue is missing."


def _attempts(source: Source, notes: list[str]) -> Iterator[Attempt]:
    reader = AttemptReader(source)
    yield from reader.attempts()
    notes += reader.notes()


def read_sacct_file(path: Path, selection: Selection, days: float | None) -> FailureData:
    notes: list[str] = []
    with open_source(path, None) as source:
        table = _RunTable(_attempts(source, notes), selection)
    if not table.rows:
        raise source.error(" ".join([f"lists no job that ran; check its period, or export with: {EXPORT}", *notes]))
    if selection.since is None and days is None:
        notes.append(
            "The period begins with the file's first job. Jobs that failed before the export's own start are not in "
            "it, so give that start with -S."
        )
    selection, name = selection.with_days(days, table.last_at), printable(Path(source.name).name) + selection.describe()
    since, until = max(selection.since or 0, table.first_at), min(selection.until or math.inf, table.last_at + 1)
    return table.failure_data(name, since, max(since, until), notes)


def run_sacct(config_path: Path | None, selection: Selection) -> FailureData:
    """It needs no config of ours, so that a site can try it before installing anything."""
    access = load_contact(config_path).slurm if config_path or find_config().exists() else SlurmAccess()
    slurm = Slurm(access.conf, access.bin, max(access.timeout_s, _SACCT_TIMEOUT_S))
    until = min(time.time(), selection.until or math.inf)
    since = until - DEFAULT_DAYS * DAY_S if selection.since is None else selection.since
    fields = f"{FIELDS},FailedNode" if parse_text.version(slurm.text("sacct", "-V")) >= (23, 2) else FIELDS
    users = f"--user={','.join(selection.users)}" if selection.users else "--allusers"
    arguments = [*OPTIONS, f"--format={fields}", users]
    if selection.accounts:
        arguments.append(f"--accounts={','.join(selection.accounts)}")
    notes: list[str] = []

    def ask(start: int) -> Iterator[Attempt]:
        first, last = (f"{datetime.fromtimestamp(at):%FT%T}" for at in (start, min(start + _SLICE_S, until + 1)))
        output = slurm.run("sacct", *arguments, f"--starttime={first}", f"--endtime={last}")
        return _attempts(Source(io.BytesIO(output), "sacct's output", 0, None), notes)

    slices = map(ask, range(int(since), math.ceil(until), _SLICE_S))
    table = _RunTable(itertools.chain.from_iterable(slices), Selection())
    return table.failure_data("sacct" + selection.describe(), since, until, notes)


class _RunTable:
    def __init__(self, attempts: Iterable[Attempt], selection: Selection) -> None:
        self._runs: dict[tuple[str, str, str, str], dict[float, JobRun]] = defaultdict(dict)  # by job, then start
        self._failed_nodes: dict[JobRun, str] = {}
        self.rows, self.first_at, self.last_at = 0, math.inf, 0.0
        accounts = {account.lower() for account in selection.accounts}
        self._first_cluster: str | None = None
        for attempt in attempts:
            run = self._run(attempt)
            self.rows += 1
            self.first_at = min(self.first_at, run.started_at)
            self.last_at = max(self.last_at, run.started_at, run.ended_at)
            is_user_selected = not selection.users or attempt.user in selection.users
            if is_user_selected and (not accounts or attempt.account.lower() in accounts):
                self._keep(attempt, run)

    def _run(self, attempt: Attempt) -> JobRun:
        start, end, nodes = attempt.started_s, attempt.ended_s, attempt.nodes
        if not attempt.has_zone:
            start, end = as_local(start), as_local(end)
        self._first_cluster = attempt.cluster if self._first_cluster is None else self._first_cluster
        if attempt.cluster != self._first_cluster:  # Two clusters may both have a node n1.
            nodes = tuple(f"{attempt.cluster}:{node}" for node in nodes)
        ending = "node_fail" if attempt.state in _NODE_FAIL else sys.intern(attempt.state.lower() or "unknown")
        return JobRun(nodes, attempt.gpus, start, end, ending, is_interrupted=ending == "node_fail")

    def _keep(self, attempt: Attempt, run: JobRun) -> None:
        """Exports that overlap list a run twice. Keep the row that covers more of it."""
        runs = self._runs[attempt.cluster, attempt.job, sys.intern(attempt.user), sys.intern(attempt.account)]
        known = runs.get(run.started_at)
        if not known or (known.ending == "running" and not run.ended_at < known.ended_at):
            runs[run.started_at] = run
            if run.is_interrupted and attempt.failed_node in attempt.nodes:
                self._failed_nodes[run] = run.nodes[attempt.nodes.index(attempt.failed_node)]

    def _jobs(self, since: float, until: float) -> Iterator[Job]:
        for (_, label, user, account), by_start in self._runs.items():
            job, earlier = Job(label, user, account, []), None
            for _, run in sorted(by_start.items()):
                run.ended_at = max(run.started_at, until) if math.isnan(run.ended_at) else run.ended_at
                # Slurm's ids wrap round, and a job that has ended can be requeued only for a short while.
                if earlier and earlier.ending not in _RUNS_AGAIN and run.started_at > earlier.ended_at + 7 * DAY_S:
                    yield job
                    job, earlier = Job(label, user, account, []), None
                run.is_restart = earlier is not None and earlier.ending != "resizing"
                earlier = run
                if run.ended_at >= since and run.started_at < until:
                    job.runs.append(run)
            yield job

    def failure_data(self, source: str, since: float, until: float, notes: list[str]) -> FailureData:
        found = [job for job in self._jobs(since, until) if job.runs]
        # Nodes with no GPU fail far less often, and would flatter the others.
        gpu_nodes = {node for job in found for run in job.runs if run.gpus for node in run.nodes}
        jobs = [job for job in found if not gpu_nodes or not all(gpu_nodes.isdisjoint(run.nodes) for run in job.runs)]
        faults = self._faults(jobs, until)
        if len(jobs) < len(found):
            notes.append(f"Left out, since their nodes ran no GPU job: {len(found) - len(jobs):,} jobs.")
        notes.append(_ONLY_NODE_FAIL)
        if unknown := sum(fault.node is None for fault in faults):
            notes.append(f"For {unknown:,} of the faults the node is unknown. From Slurm 23.02, FailedNode names it.")
        if jobs and not any(run.is_restart for job in jobs for run in job.runs):
            notes.append(_NO_DUPLICATES)
        names_failed_node = bool(self._failed_nodes)
        return FailureData(source, since, until, faults, jobs=jobs, notes=notes, names_failed_node=names_failed_node)

    def _faults(self, jobs: Sequence[Job], until: float) -> list[Fault]:
        """Runs that stood side by side on a node, and failed together, had one fault, on a node that they share."""
        runs = (pair for job in jobs for pair in itertools.pairwise([*job.runs, None]))
        crashes = [(run, again) for run, again in runs if run and run.is_interrupted and run.ended_at < until]
        found: list[tuple[Fault, set[str]]] = []
        for run, again in sorted(crashes, key=lambda crash: crash[0].ended_at):
            suspects = {self._failed_nodes[run]} if run in self._failed_nodes else set(run.nodes)
            since = run.ended_at - STORM_S
            recent = itertools.takewhile(lambda pair: pair[0].at >= since, reversed(found))  # noqa: B023
            same = next((pair for pair in recent if run.started_at < pair[0].at and pair[1] & suspects), None)
            if not same:
                found.append(same := (Fault(node=None, at=run.ended_at, cause="NODE_FAIL"), suspects))
            fault, shared = same
            shared &= suspects
            fault.runs.append(run)
            if again:
                fault.restarts_s.append(again.started_at - run.ended_at)
            fault.node = next(iter(shared)) if len(shared) == 1 else None
        return [fault for fault, _ in found]
