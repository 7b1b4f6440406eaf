"""Fetches a period of the history from the recorder, page by page.

For the reliability report, it turns the watchdog's events into faults, and finds the job runs that those ended.
"""

import itertools
import pwd
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from slurm_power.errors import SlurmPowerError
from slurm_power.history.period import AttemptUsage, FaultEvent, join_attempts
from slurm_power.history.records import user_name
from slurm_power.reports import model
from slurm_power.reports.model import FailureData, Fault, Job, JobRun, Selection, WrapperMeasurements
from slurm_power.text import quoted
from slurm_power.wire.messages import PageQuery

AskPage = Callable[[PageQuery], dict[str, Any]]
T = TypeVar("T")

# Where the watchdog moved no job, a fatal fault is taken to have ended those that stopped on its node this soon.
_ENDS_BEFORE_S, _ENDS_AFTER_S = 60, 600
_SUSPECT_S = 3600  # as far back as the watchdog counts a job's faults against it
_MIN_TRAINING_S = 0.001  # A user may claim less, and the rate would overflow.
_JOB_HIT_KINDS = ("requeue", "job_held", "not_requeued", "restart")
# Any user can say that a node failed, so only the watchdog's events count against one.
_ENDINGS = {"node_fault": "unconfirmed_fault", "lost": "ended"}
_HIDDEN = {
    "hides_jobs": "Slurm's PrivateData shows you only your own jobs.",
    "hides_nodes": "Slurm's PrivateData hides the nodes' events from you.",
}


class History(NamedTuple):
    source: str
    since: float
    until: float
    jobs: list[list[AttemptUsage]]  # each job's attempts, oldest first
    agents: list[str]
    is_complete: bool  # It has every job and every node's faults.
    notes: list[str]


def _uid(user: str) -> int:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        if user.isascii() and user.isdigit() and int(user) < 2**32:
            return int(user)
        raise SlurmPowerError(f"--user: this host knows no user {quoted(user)}; check it, or give the uid") from None


def _rows(ask: AskPage, query: PageQuery, kind: type[T]) -> Iterator[T]:
    while True:
        page = ask(query)
        yield from msgspec.convert(page["rows"], list[kind])  # type: ignore[valid-type]
        if page["following"] is None:
            return
        query = replace(query, after=tuple(page["following"]))


def _intern_names(attempt: AttemptUsage) -> AttemptUsage:
    """A year has millions of copies of a few thousand names."""
    attempt.nodes, attempt.account = list(map(sys.intern, attempt.nodes)), sys.intern(attempt.account)
    return attempt


def _group_by_job(attempts: Iterable[AttemptUsage]) -> list[list[AttemptUsage]]:
    """A restart count that does not rise means that Slurm has given the id to another job."""
    jobs: list[list[AttemptUsage]] = []
    latest: dict[int, list[AttemptUsage]] = {}
    for attempt in attempts:
        job = latest.get(attempt.job_id)
        if job and job[-1].uid == attempt.uid and job[-1].attempt < attempt.attempt:
            job.append(attempt)
        else:
            jobs.append([attempt])
            latest[attempt.job_id] = jobs[-1]
    return jobs


def fetch_history(ask: AskPage, selection: Selection) -> History:
    uids = tuple(map(_uid, selection.users))
    scope = ask(PageQuery(of="scope"))
    until = min(scope["now"], scope["now"] if selection.until is None else selection.until)
    since = min(until, max(selection.since or 0, scope["first_record_at"] or until))
    query = PageQuery(of="stints", since=since, until=until, uids=uids, accounts=selection.accounts)
    notes = [note for key, note in _HIDDEN.items() if scope[key]]
    attempts = join_attempts(map(_intern_names, _rows(ask, query, AttemptUsage))) if since < until else []
    source, is_complete = "the history" + selection.describe(), not (selection.filters_jobs or notes)
    return History(source, since, until, _group_by_job(attempts), scope["agents"], is_complete, notes)


class _RunIndex:
    """Finds runs by job and by node, but only those that the events can refer to."""

    def __init__(self, history: History, events: Sequence[FaultEvent]) -> None:
        job_ids, nodes = {event.job_id for event in events}, {event.node for event in events}
        self.jobs: list[Job] = []
        self._by_attempt: dict[tuple[int | None, int | None], list[JobRun]] = defaultdict(list)
        self.by_node: dict[str, list[JobRun]] = defaultdict(list)
        for attempts in history.jobs:
            runs = list(map(_job_run, attempts))
            self.jobs.append(Job(attempts[-1].label, user_name(attempts[-1].uid), attempts[-1].account, runs))
            for attempt, run in zip(attempts, runs, strict=True):
                if attempt.job_id in job_ids:
                    self._by_attempt[attempt.job_id, attempt.attempt].append(run)
                for node in nodes.intersection(run.nodes):
                    self.by_node[node].append(run)

    def named_by(self, event: FaultEvent) -> list[JobRun]:
        """The run that the event names, if any. Of the jobs that have had its id, it is the last to start before it."""
        runs = self._by_attempt.get((event.job_id, event.attempt), ())
        return [run for run in runs if run.started_at <= event.time][-1:]


def _ends_near(run: JobRun, at: float) -> bool:
    is_near = run.started_at <= at and -_ENDS_BEFORE_S <= run.ended_at - at <= _ENDS_AFTER_S
    return is_near and run.ending not in ("running", "finished")


def _job_run(attempt: AttemptUsage) -> JobRun:
    run = JobRun(attempt.nodes, attempt.gpus, attempt.started_at, attempt.ended_at, is_restart=attempt.attempt > 0)
    if attempt.summaries:
        run.measured = _measured(attempt)
        run.ending = _ENDINGS.get(ending := attempt.summaries[-1].ending, ending)
    if not attempt.has_ended:
        run.ending = "running"
    return run


def _sum_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _measured(attempt: AttemptUsage) -> WrapperMeasurements:
    """MFU leaves out the start-up, with its first step, and the saves, since ETTR already counts them."""
    flops = gpu_s = 0.0
    for summary in attempt.summaries:
        steps = summary.steps or 0
        if summary.startup_s is not None:
            steps -= 1
        training_s = summary.seconds - (summary.startup_s or 0) - (summary.blocked_s or 0)
        if summary.flops_per_step and steps > 0 and training_s >= _MIN_TRAINING_S:
            flops += steps * summary.flops_per_step
            gpu_s += training_s * (summary.gpus or attempt.gpus)
    losses = zip(*((s.startup_s, s.blocked_s, s.lost_s) for s in attempt.summaries), strict=True)
    startup_s, blocked_s, lost_s = map(_sum_known, losses)
    return WrapperMeasurements(startup_s, blocked_s, lost_s, flops, gpu_s)


def _group_by_incident(events: Iterable[FaultEvent]) -> list[list[FaultEvent]]:
    """Incidents' numbers begin again if the watchdog loses its journal. Observe mode gives none."""
    found: list[list[FaultEvent]] = []
    latest: dict[tuple[str, int | None], list[FaultEvent]] = {}
    for event in events:
        incident = latest.get((event.node, event.incident)) if event.incident else None
        if incident is None or (event.kind == "drain" and any(earlier.kind == "undrain" for earlier in incident)):
            found.append(incident := [])
            latest[event.node, event.incident] = incident
        incident.append(event)
    return [incident for incident in found if any(event.code for event in incident)]


def _interrupted(incident: Sequence[FaultEvent], runs: _RunIndex) -> list[JobRun]:
    hit = [run for event in incident if event.kind in _JOB_HIT_KINDS for run in runs.named_by(event)]
    # The watchdog gave up on these: some had crashed and could not be requeued, and some ran on unharmed.
    given_up = [(event, run) for event in incident if event.kind == "recovery_ended" for run in runs.named_by(event)]
    hit += [run for event, run in given_up if _ends_near(run, event.time)]
    if not any(event.kind == "drain" or event.job_id for event in incident):
        fatal = (event for event in incident if event.action == "requeue")
        hit += [run for e in fatal for run in runs.by_node[e.node] if _ends_near(run, e.time - (e.after_s or 0))]
    return list(dict.fromkeys(hit))


def _fault(incident: Sequence[FaultEvent], runs: _RunIndex) -> Fault:
    # An incident is reported again when a worse fault joins it.
    worst = next((event for event in reversed(incident) if event.meaning), None) or next(e for e in incident if e.code)
    repaired_at = next((event.time for event in incident if event.kind == "undrain"), None)
    drained_at = next((event.time for event in reversed(incident) if event.kind == "drain"), None)
    starts = (run.started_at for run in reversed(runs.by_node[worst.node]))
    if repaired_at is None and drained_at and not any(at > drained_at + _ENDS_BEFORE_S for at in starts):
        repaired_at = model.STILL_OUT
    return Fault(
        node=worst.node,
        at=min(event.time - (event.after_s or 0) for event in incident),
        cause=f"{worst.code} {worst.meaning}".strip(),
        repaired_at=repaired_at,
        runs=_interrupted(incident, runs),
        detected_s=worst.detected_s,
        restarts_s=[event.after_s for event in incident if event.kind == "restart" and event.after_s is not None],
    )


def fetch_failures(ask: AskPage, selection: Selection, fleet: int | None) -> FailureData:
    history = fetch_history(ask, selection)
    # From the history's start, as a node may be out for months, and past the end, for what followed a late fault.
    events = list(_rows(ask, PageQuery(of="marks", until=history.until + model.DAY_S), FaultEvent))
    runs, notes = _RunIndex(history, events), list(history.notes)
    suspects, blamed, found = [event for event in events if event.is_job_suspect], [], []
    for incident in _group_by_incident(events):
        pairs = ((e, held) for held in suspects for e in incident if (e.job_id, e.code) == (held.job_id, held.code))
        if any(0 <= held.time - event.time <= _SUSPECT_S for event, held in pairs):
            blamed.append(incident)
        else:
            found.append(_fault(incident, runs))
    faults = model.merge_storms(found)
    for fault in faults:
        for run in fault.runs:
            run.is_interrupted = True
    # The history's first record may be of a fault that began a moment before it.
    since = selection.since or 0
    if count := sum(since <= incident[0].time < history.until for incident in blamed):
        notes.append(f"Left out as a job's own doing, since they followed it from node to node: {count:,} faults.")
    within = [fault for fault in faults if since <= fault.at < history.until and (history.is_complete or fault.runs)]
    seen: set[str | None] = {fault.node for fault in within}
    for attempt in itertools.chain.from_iterable(history.jobs):
        seen.update(attempt.nodes)
    if not history.is_complete:
        fleet = None
        notes.append("Only the faults that ended these jobs are counted, against the time that their nodes ran them.")
    elif fleet is None:
        fleet = len(seen.union(history.agents))
        notes.append("The fleet is the nodes that ran a job, failed, or have an agent now; --fleet gives another size.")
    elif fleet < len(seen):
        raise SlurmPowerError(f"--fleet is {fleet:,}, but {len(seen):,} nodes ran jobs or failed; give at least that")
    earlier = [fault for fault in faults if fault.at < since and history.is_complete]
    return FailureData(history.source, history.since, history.until, within, earlier, runs.jobs, fleet, notes)
