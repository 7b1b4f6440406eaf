"""The input of a report: its period and filters, and the faults and job runs that every source is read into. No I/O."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from msgspec import Struct

DAY_S = 86_400
STORM_S = 600  # A node's faults that follow each other this closely, with no repair between them, are one.
STILL_OUT = math.inf

_MAX_STEPS = 120
_STEPS = {"hour": 3600, "day": DAY_S, "week": 7 * DAY_S}


@dataclass(frozen=True)
class Selection:
    """The period and the jobs that -S, -E, -u and -A select."""

    since: float | None = None
    until: float | None = None
    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()

    @property
    def filters_jobs(self) -> bool:
        return bool(self.users or self.accounts)

    def with_days(self, days: float | None, now: float) -> "Selection":
        """--days counts on from -S, or else back from the end."""
        if days is None:
            return self
        if self.since is not None:
            return replace(self, until=self.since + days * DAY_S)
        return replace(self, since=max(0, (now if self.until is None else self.until) - days * DAY_S))

    def describe(self) -> str:
        named = {"user": self.users, "account": self.accounts}
        return "".join(f", {kind} {' or '.join(names)}" for kind, names in named.items() if names)


class WrapperMeasurements(Struct, frozen=True, gc=False):
    """What the job wrapper saw of one attempt. None is unknown."""

    startup_s: float | None = None
    blocked_s: float | None = None
    lost_s: float | None = None
    flops: float = 0
    training_gpu_s: float = 0  # in which it did those FLOPs


class JobRun(Struct, gc=False, eq=False):
    """One attempt of a job. Unless a node's fault ended it, it is censored: it shows only that its nodes lasted."""

    nodes: Sequence[str]
    gpus: int
    started_at: float
    ended_at: float  # or the last that is known of it
    ending: str = "ended"
    is_restart: bool = False
    is_interrupted: bool = False
    measured: WrapperMeasurements | None = None


class Job(Struct, gc=False):
    label: str
    user: str
    account: str
    runs: list[JobRun]  # oldest first


@dataclass(kw_only=True)
class Fault:
    node: str | None  # None if the source does not say which of a job's nodes it was
    at: float
    cause: str
    category: str | None = None
    repaired_at: float | None = None  # None if unknown
    runs: list[JobRun] = field(default_factory=list)  # those that it interrupted
    detected_s: float | None = None
    restarts_s: list[float] = field(default_factory=list)  # from the fault until each job ran again


@dataclass
class FailureData:
    source: str
    since: float
    until: float
    faults: list[Fault]  # oldest first
    earlier: list[Fault] = field(default_factory=list)  # before the period; their nodes may still be out in it
    jobs: list[Job] | None = None  # None if the source knows nothing of jobs
    fleet: int | None = None  # None if the source sees only the faults that hit its jobs
    notes: list[str] = field(default_factory=list)
    is_dated: bool = True  # else its times count from the start of a trace
    names_failed_node: bool = True  # else only a job of one node shows which node failed

    def runs(self) -> Iterator[JobRun]:
        return (run for job in self.jobs or () for run in job.runs)


def merge_storms(faults: Iterable[Fault]) -> list[Fault]:
    """Merge each node's bursts of faults. A node that fails again later was repaired, even if nobody recorded it."""
    merged: list[Fault] = []
    latest: dict[str | None, tuple[Fault, float]] = {}
    for fault in sorted(faults, key=lambda fault: fault.at):
        first, previous_at = latest.get(fault.node, (None, -math.inf))
        if first and fault.at - previous_at <= STORM_S and (first.repaired_at is None or fault.at <= first.repaired_at):
            ends = [at for at in (first.repaired_at, fault.repaired_at) if at is not None]
            first.repaired_at = max(ends, key=lambda at: (at != STILL_OUT, at), default=None)
            first.runs += [run for run in fault.runs if run not in first.runs]
            first.restarts_s += fault.restarts_s
            latest[fault.node] = first, fault.at
            continue
        if first and first.repaired_at == STILL_OUT:
            first.repaired_at = None
        merged.append(fault)
        latest[fault.node] = fault, fault.at
    return merged


def timeline_steps(since: float, until: float, *, is_dated: bool = True) -> tuple[str, list[float]]:
    """Divide a period for a chart. Return the step's name and the starts, with days beginning at local midnight."""
    span_s = max(until - since, 1)
    weeks = math.ceil(span_s / _STEPS["week"] / _MAX_STEPS)
    fitting = ((name, step_s) for name, step_s in _STEPS.items() if span_s <= _MAX_STEPS * step_s)
    name, step_s = next(fitting, (f"{weeks} weeks", weeks * _STEPS["week"]))
    numbers = range(math.ceil(span_s / step_s) + 2)
    if not is_dated:
        starts = [since // DAY_S * DAY_S + n * step_s for n in range(len(numbers) + 24)]
    elif name == "hour":
        first = datetime.fromtimestamp(since).replace(minute=0, second=0, microsecond=0).timestamp()
        starts = [first + n * step_s for n in numbers]
    else:
        midnight = datetime.fromtimestamp(since).replace(hour=0, minute=0, second=0, microsecond=0)
        starts = [(midnight + timedelta(seconds=n * step_s)).timestamp() for n in numbers]
    return name, starts[:1] + [at for at in starts[1:] if at < until]
