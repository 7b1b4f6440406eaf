"""A period of the history, fetched from the recorder page by page."""

import functools
import pwd
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from slurm_power.errors import SlurmPowerError
from slurm_power.history.period import EventRow, JobRun, gather
from slurm_power.reports.evidence import DAY_S, Choice
from slurm_power.text import quoted
from slurm_power.wire.messages import PageQuery

Ask = Callable[[PageQuery], dict[str, Any]]
T = TypeVar("T")


@dataclass(kw_only=True)
class History:
    source: str
    since: float
    until: float
    jobs: list[list[JobRun]]  # each job's attempts, oldest first
    agents: list[str]
    is_whole: bool  # It has every job and every node's faults.
    notes: list[str]


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def _uid(user: str) -> int:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        if user.isascii() and user.isdigit() and int(user) < 2**32:
            return int(user)
        raise SlurmPowerError(f"--user: this host knows no user {quoted(user)}; check it, or give the uid") from None


def _rows(ask: Ask, query: PageQuery, kind: type[T]) -> Iterator[T]:
    while True:
        page = ask(query)
        yield from msgspec.convert(page["rows"], list[kind])  # type: ignore[valid-type]
        if page["following"] is None:
            return
        query = replace(query, after=tuple(page["following"]))


def _compact(stint: JobRun) -> JobRun:
    """A year has millions of copies of a few thousand names."""
    stint.nodes, stint.account = list(map(sys.intern, stint.nodes)), sys.intern(stint.account)
    return stint


def _as_jobs(stints: Iterable[JobRun]) -> list[list[JobRun]]:
    """A restart count that does not rise means that Slurm has given the id to another job."""
    jobs: list[list[JobRun]] = []
    latest: dict[int, list[JobRun]] = {}
    for stint in stints:
        job = latest.get(stint.job_id)
        if job and job[-1].uid == stint.uid and job[-1].attempt < stint.attempt:
            job.append(stint)
        else:
            jobs.append([stint])
            latest[stint.job_id] = jobs[-1]
    return jobs


def fetch_history(ask: Ask, choice: Choice) -> History:
    uids = tuple(map(_uid, choice.users))
    scope = ask(PageQuery(of="scope"))
    until = min(scope["now"], scope["now"] if choice.until is None else choice.until)
    since = min(until, max(choice.since or 0, scope["first_record_at"] or until))
    query = PageQuery(of="stints", since=since, until=until, uids=uids, accounts=choice.accounts)
    notes = []
    if scope["hides_jobs"]:
        notes.append("Slurm's PrivateData shows you only your own jobs.")
    if scope["hides_nodes"]:
        notes.append("Slurm's PrivateData hides the nodes' events from you.")
    return History(
        source="the history" + choice.described(),
        since=since,
        until=until,
        jobs=_as_jobs(gather(map(_compact, _rows(ask, query, JobRun)))) if since < until else [],
        agents=scope["agents"],
        is_whole=not (choice.picks_jobs or scope["hides_jobs"] or scope["hides_nodes"]),
        notes=notes,
    )


def fetch_marks(ask: Ask, until: float) -> list[EventRow]:
    """From the very beginning: a node may be out for months. And past the end, for what followed a late fault."""
    return list(_rows(ask, PageQuery(of="marks", until=until + DAY_S), EventRow))
