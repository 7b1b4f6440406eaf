"""Answers the queries of people and jobs, within what Slurm's PrivateData lets the caller see."""

import functools
import hashlib
import math
import operator
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from slurm_power.config.load import LiveConfig
from slurm_power.config.schema import Paths
from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import event_view
from slurm_power.history.power_packing import device_series
from slurm_power.history.records import RunSummary, Usage, failure_rate_per_gpu_s
from slurm_power.history.store import Store
from slurm_power.recorder.job_report import job_report, latest_job
from slurm_power.recorder.status.cache import StatusCache, Visibility
from slurm_power.recorder.status.liveness import Liveness
from slurm_power.service.access import Access
from slurm_power.service.shared import (
    PoolQueue,
    QueuePosition,
    QueuePositions,
    SharedFolderError,
    queue_positions_path,
    run_with_timeout,
    unpack,
)
from slurm_power.slurm import hostlist
from slurm_power.slurm.records import check_job_label
from slurm_power.wire import messages, munge
from slurm_power.wire.messages import MAX_EVENTS, EventsQuery, FetchQuery, PageQuery, PowerQuery, SeriesQuery
from slurm_power.wire.rpc import Caller

MAX_PER_ATTEMPT = 100  # run summaries
MAX_PER_MINUTE = 600  # run summaries from one user
_CLOCK_SKEW_S = 300
_RATE_WINDOW_S = 90 * 86_400
_RATE_CACHE_S = 3600
_MAX_SERIES_MINUTES = 1440  # The recorder does nothing else while it reads them.
_ANYONE = Caller(-1, "ordinary users")  # No job has this uid.
_FILE_STAMP = operator.attrgetter("st_ino", "st_mtime_ns")


class WrapperRequests:
    """Serves `slurm-power run`. That runs as the job's user, so nothing that it sends is taken on trust."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._minute, self._counts = 0, Counter[int]()
        self._rate: dict[str, Any] = {}
        self._rate_computed_s = -math.inf

    def accept(self, caller: Caller, summary: RunSummary) -> dict[str, Any]:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[caller.uid] += 1
        if self._counts[caller.uid] > MAX_PER_MINUTE:
            raise SlurmPowerError(f"{caller.name} has sent over {MAX_PER_MINUTE} summaries in a minute; send fewer")
        # The agents' records say whose the job is.
        began_at = self._store.attempt_began_at(summary.job_id, summary.attempt, caller.uid)
        if began_at == math.inf:
            raise SlurmPowerError(f"there is no record that {caller.name} ran job {summary.job_id} on GPUs")
        ended_at = summary.started_at + summary.seconds
        if summary.started_at < began_at - _CLOCK_SKEW_S or ended_at > time.time() + _CLOCK_SKEW_S:
            raise SlurmPowerError(f"the summary's times lie outside job {summary.job_id}; check the node's clock")
        others = [run for run in self._store.runs(summary.job_id) if run.attempt == summary.attempt]
        if len(others) >= MAX_PER_ATTEMPT:
            raise SlurmPowerError(f"job {summary.job_id} has {MAX_PER_ATTEMPT} summaries already; wrap fewer commands")
        self._store.add_run(summary, caller.uid)
        return {}

    def rate(self) -> dict[str, Any]:
        if time.monotonic() - self._rate_computed_s > _RATE_CACHE_S:
            failures, gpu_s = self._store.exposure(time.time() - _RATE_WINDOW_S)
            self._rate = {"failures_per_gpu_s": failure_rate_per_gpu_s(failures, gpu_s)}
            self._rate_computed_s = time.monotonic()
        return self._rate


def _check_may_see_nodes(access: Access, caller: Caller) -> None:
    if access.hides("nodes", caller.uid):
        raise SlurmPowerError(f"PrivateData keeps the nodes and their power from {caller.name}; run this as root")


def answer_power(store: Store, access: Access, caller: Caller, query: PowerQuery | SeriesQuery) -> dict[str, Any]:
    _check_may_see_nodes(access, caller)
    if isinstance(query, PowerQuery):
        return store.power.page(query.first, query.end)
    minutes = store.power.minutes(max(query.first, query.end - _MAX_SERIES_MINUTES), query.end)
    return {"points": device_series(minutes, query.device)}


@functools.lru_cache(maxsize=1)
def _read_positions(path: Path, _stamp: tuple[int, int]) -> QueuePositions | None:
    return unpack(path.read_bytes(), QueuePositions)


def _queue_position(paths: Paths, label: str, owner_uid: int | None) -> dict[str, Any] | None:
    """A pending job's position in the file that the prioritizer last wrote. With `owner_uid`, only that user's."""
    path = queue_positions_path(paths)
    try:
        found = run_with_timeout(paths.shared_dir, lambda: _read_positions(path, _FILE_STAMP(path.stat())))
    except SharedFolderError:  # There may be no prioritizer, and `job` works without it.
        return None
    if not found or time.time() > found.valid_until:
        return None
    array, _, task = label.partition("_")
    # One entry can stand for many tasks of an array, and the array's id means its first task in the queue.
    arrays = (job for job in found.jobs if task and job.tasks and job.labels[-1] == array)
    jobs = [job for job in arrays if any(int(task) in range(*tasks) for tasks in job.tasks)]
    jobs = jobs or [job for job in found.jobs if label in job.labels]
    job = min(reversed(jobs), key=lambda job: job.place.place if job.place else math.inf, default=None)
    if not job or owner_uid not in (None, job.uid):
        return None
    fields = {name: getattr(found, name) for name in ("time", "policy", "rule", "strength")}
    fields |= {"reason": job.reason, "time_limit_s": job.time_limit_s}
    if job.place:
        fields |= asdict(job.place) | asdict(found.pools[job.place.pool])
    else:
        fields |= dict.fromkeys((*QueuePosition.__struct_fields__, *PoolQueue.__struct_fields__))
    del fields["pool"]
    return fields


class QueryHandler:
    """Call it with a caller and a query, and it returns the answer or raises `SlurmPowerError`."""

    def __init__(
        self, store: Store, access: Access, liveness: Liveness, live: LiveConfig, status: StatusCache | None = None
    ) -> None:
        self._store, self._access, self._liveness, self._live, self._status = store, access, liveness, live, status
        self._runs = WrapperRequests(store)

    def __call__(self, caller: Caller, question: messages.RecorderRequest) -> dict[str, Any]:
        match question:
            case messages.AnonymousQuery():
                return self(_ANYONE, question.question)
            case messages.OverviewQuery() if self._status:
                return self._status.answer(self._visibility(caller.uid))
            case messages.JobQuery():
                return self._job(caller.uid, question.job)
            case EventsQuery():
                return self._events(caller.uid, question)
            case PageQuery():
                return self._page(caller.uid, question)
            case PowerQuery() | SeriesQuery():
                return answer_power(self._store, self._access, caller, question)
            case RunSummary():
                return self._runs.accept(caller, question)
            case messages.FailureRateQuery():
                return self._runs.rate()
            case FetchQuery():
                return self._fetch(caller, question)
            case _:
                _check_may_see_nodes(self._access, caller)
                return self._liveness.report(time.monotonic())

    def _visibility(self, uid: int) -> Visibility:
        hides = self._access.hides
        return Visibility(uid if hides("jobs", uid) else None, hides("nodes", uid), hides("events", uid))

    def _page(self, uid: int, query: PageQuery) -> dict[str, Any]:
        """One page of the history for a report."""
        period, access = self._store.period(query.since, query.until), self._access
        owner_uid = uid if access.hides("jobs", uid) or access.hides("usage", uid) else None
        hides_nodes = access.hides("events", uid) or access.hides("nodes", uid)
        if query.of == "scope":
            agents = [hello.host for hello, _ in self._liveness.hellos() if hello.part == "agent"]
            return {
                "now": time.time(),
                "first_record_at": period.first_record_at(),
                "agents": [] if hides_nodes else agents,
                "hides_jobs": owner_uid is not None,
                "hides_nodes": hides_nodes,
            }
        if query.of == "marks":
            events, next_cursor = period.fault_events(query.after, owner_uid, jobs_only=hides_nodes)
            return {"rows": events, "following": next_cursor}
        uids, accounts = set(query.uids), {account.lower() for account in query.accounts}

        def is_wanted(usage: Usage) -> bool:
            is_chosen = (not uids or usage.uid in uids) and (not accounts or usage.account.lower() in accounts)
            return is_chosen and owner_uid in (None, usage.uid)

        attempts, next_cursor = period.attempts(query.after, is_wanted)
        return {"rows": attempts, "following": next_cursor}

    def _fetch(self, caller: Caller, query: FetchQuery) -> dict[str, Any]:
        """Root on any host of the cluster can already be anybody to Slurm, so the key gives it nothing new."""
        config, text = self._live.current, self._live.text
        if caller.uid not in (0, os.geteuid()):
            raise SlurmPowerError(f"{caller.name} may not fetch the config or the key; run this as root")
        secret = hashlib.sha256(text.encode()).digest()
        if query.with_key:
            secret += config.paths.key.read_bytes()
        if caller.signers is not None:
            from slurm_power.wire.sealed import seal  # Its library takes much memory.

            return {"config": text, **seal(secret, query.public_key, caller.signers)}
        return {"config": text, "sealed": munge.seal(secret, config.slurm.munge_socket, only_for_uid=caller.uid)}

    def _raw_ids(self, label: str) -> list[int]:
        try:
            return self._store.raw_ids(check_job_label(label))
        except ValueError as error:
            raise SlurmPowerError(str(error)) from None

    def _job(self, uid: int, label: str) -> dict[str, Any]:
        raw_ids = self._raw_ids(label)
        records = [usage for raw_id in raw_ids for usage in latest_job(self._store.usage(raw_id))]
        if is_private := self._access.hides("jobs", uid):
            records = [usage for usage in records if usage.uid == uid]
        queue = _queue_position(self._live.current.paths, label.strip(), uid if is_private else None)
        if not records and not queue:
            raise SlurmPowerError(
                f"there is no record of job {label} that you may see; "
                "a job has one once the prioritizer has seen it wait, or it has started on GPUs"
            )
        since = min((usage.started_at for usage in records), default=math.inf)
        events = [event for _, event in self._store.events(raw_ids=raw_ids, since=since, limit=MAX_EVENTS)]
        labels = {raw_id: self._store.label(raw_id) for raw_id in raw_ids}
        # A job that has started since the prioritizer's pass no longer waits.
        has_started = queue and label in labels.values() and any(u.started_at > queue["time"] - 1 for u in records)
        return job_report(label, records, events, labels) | {"queue": None if has_started else queue}

    def _events(self, uid: int, query: EventsQuery) -> dict[str, Any]:
        try:
            nodes = None if query.nodes is None else hostlist.expand(query.nodes)
        except ValueError as error:
            raise SlurmPowerError(f"--nodelist: {error}") from None
        limit = max(1, min(query.limit, MAX_EVENTS))
        visibility = self._visibility(uid)
        rows = self._store.events(
            limit=limit,
            nodes=nodes,
            raw_ids=None if query.jobs is None else [raw for job in query.jobs for raw in self._raw_ids(job)],
            since=query.since,
            after_sequence=query.after_sequence,
            owner_uid=visibility.owner_uid,
            jobs_only=visibility.hides_nodes or visibility.hides_events,
            incident=query.incident,
            last_incidents=query.last_incidents,
        )
        shown = {"with_evidence": self._access.is_admin(uid), "with_jobs": visibility.owner_uid is None}
        labels: dict[int | None, str] = {e.job_id: self._store.label(e.job_id) for _, e in rows if e.job_id is not None}
        is_cut = len(rows) == limit
        has_more_to_follow = is_cut and query.after_sequence is not None
        return {
            "events": [event_view(e, **shown) | {"job": labels.get(e.job_id)} for _, e in rows],
            "is_cut": is_cut,
            "sequence": max(row[0] for row in rows) if has_more_to_follow else self._store.last_sequence(),
        }
