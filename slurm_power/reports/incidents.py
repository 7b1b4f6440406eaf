"""From the watchdog's events to faults, and to the runs that they ended. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slurm_power.errors import SlurmPowerError
from slurm_power.history.period import EventRow, JobRun
from slurm_power.reports.evidence import STILL_OUT, Choice, Evidence, Fault, Job, Measured, Run, merge_storms
from slurm_power.reports.history import History, user_name

# Where the watchdog moved no job, a fatal fault is taken to have ended those that stopped on its node this soon.
_ENDS_BEFORE_S, _ENDS_AFTER_S = 60, 600
_SUSPECT_S = 3600  # as far back as the watchdog counts a job's faults against it
_LEAST_TRAINING_S = 0.001  # A user may claim less, and the rate would overflow.
_MOVED = ("requeue", "job_held", "not_requeued", "restart")
# Any user can say that a node failed, so only the watchdog's word counts against one.
_ENDINGS = {"node_fault": "unconfirmed_fault", "lost": "ended"}


class _Runs:
    """Finds runs by job and by node, but only those that the marks can ask for."""

    def __init__(self, history: History, marks: Sequence[EventRow]) -> None:
        job_ids, nodes = {mark.job_id for mark in marks}, {mark.node for mark in marks}
        self.jobs: list[Job] = []
        self._by_attempt: dict[tuple[int | None, int | None], list[Run]] = defaultdict(list)
        self._by_node: dict[str, list[Run]] = defaultdict(list)
        for stints in history.jobs:
            runs = list(map(_run, stints))
            self.jobs.append(Job(stints[-1].label, user_name(stints[-1].uid), stints[-1].account, runs))
            for stint, run in zip(stints, runs, strict=True):
                if stint.job_id in job_ids:
                    self._by_attempt[stint.job_id, stint.attempt].append(run)
                for node in nodes.intersection(run.nodes):
                    self._by_node[node].append(run)

    def named_by(self, mark: EventRow) -> list[Run]:
        """Of the jobs that have had its id, the last to start before it."""
        earlier = [run for run in self._by_attempt.get((mark.job_id, mark.attempt), ()) if run.started_at <= mark.time]
        return earlier[-1:]

    def ended_by(self, node: str, at: float) -> list[Run]:
        return [run for run in self._by_node.get(node, ()) if _ends_near(run, at)]

    def has_started_on(self, node: str, after: float) -> bool:
        return any(run.started_at > after for run in reversed(self._by_node.get(node, ())))


def _ends_near(run: Run, at: float) -> bool:
    is_near = run.started_at <= at and -_ENDS_BEFORE_S <= run.ended_at - at <= _ENDS_AFTER_S
    return is_near and run.ending not in ("running", "finished")


def _run(stint: JobRun) -> Run:
    run = Run(stint.nodes, stint.gpus, stint.started_at, stint.ended_at, is_restart=stint.attempt > 0)
    if stint.summaries:
        run.measured = _measured(stint)
        run.ending = _ENDINGS.get(ending := stint.summaries[-1].ending, ending)
    if not stint.has_ended:
        run.ending = "running"
    return run


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _measured(stint: JobRun) -> Measured:
    """MFU leaves out the start-up, with its first step, and the saves, since ETTR already counts them."""
    flops = gpu_s = 0.0
    for summary in stint.summaries:
        steps = (summary.steps or 0) - (summary.startup_s is not None)
        training_s = summary.seconds - (summary.startup_s or 0) - (summary.blocked_s or 0)
        if summary.flops_per_step and steps > 0 and training_s >= _LEAST_TRAINING_S:
            flops += steps * summary.flops_per_step
            gpu_s += training_s * (summary.gpus or stint.gpus)
    return Measured(
        startup_s=_sum(summary.startup_s for summary in stint.summaries),
        blocked_s=_sum(summary.blocked_s for summary in stint.summaries),
        lost_s=_sum(summary.lost_s for summary in stint.summaries),
        flops=flops,
        training_gpu_s=gpu_s,
    )


def _incidents(marks: Iterable[EventRow]) -> list[list[EventRow]]:
    """Incidents' numbers begin again if the watchdog loses its journal. Observe mode gives none."""
    found: list[list[EventRow]] = []
    latest: dict[tuple[str, int | None], list[EventRow]] = {}
    for mark in marks:
        story = latest.get((mark.node, mark.incident)) if mark.incident else None
        if story is None or (mark.kind == "drain" and any(earlier.kind == "undrain" for earlier in story)):
            found.append(story := [])
            latest[mark.node, mark.incident] = story
        story.append(mark)
    return [story for story in found if any(mark.code for mark in story)]


def _began_at(mark: EventRow) -> float:
    return mark.time - (mark.after_s or 0)


def _interrupted(story: Sequence[EventRow], runs: _Runs) -> list[Run]:
    hit = [run for mark in story if mark.kind in _MOVED for run in runs.named_by(mark)]
    # The watchdog gave up on these: some had crashed and could not be requeued, and some ran on unharmed.
    given_up = [(mark, run) for mark in story if mark.kind == "recovery_ended" for run in runs.named_by(mark)]
    hit += [run for mark, run in given_up if _ends_near(run, mark.time)]
    if not any(mark.kind == "drain" or mark.job_id for mark in story):
        hit += [run for mark in story if mark.action == "requeue" for run in runs.ended_by(mark.node, _began_at(mark))]
    return list({id(run): run for run in hit}.values())


def _fault(story: Sequence[EventRow], runs: _Runs) -> Fault:
    # An incident is reported again when a worse fault joins it.
    worst = next((mark for mark in reversed(story) if mark.meaning), None) or next(m for m in story if m.code)
    repaired_at = next((mark.time for mark in story if mark.kind == "undrain"), None)
    drained_at = next((mark.time for mark in reversed(story) if mark.kind == "drain"), None)
    if repaired_at is None and drained_at and not runs.has_started_on(worst.node, drained_at + _ENDS_BEFORE_S):
        repaired_at = STILL_OUT
    return Fault(
        node=worst.node,
        at=min(map(_began_at, story)),
        cause=f"{worst.code} {worst.meaning}".strip(),
        repaired_at=repaired_at,
        runs=_interrupted(story, runs),
        detected_s=worst.detected_s,
        restarts_s=[mark.after_s for mark in story if mark.kind == "restart" and mark.after_s is not None],
    )


def _is_a_jobs_doing(story: Sequence[EventRow], suspects: Sequence[EventRow]) -> bool:
    return any(
        (mark.job_id, mark.code) == (held.job_id, held.code) and 0 <= held.time - mark.time <= _SUSPECT_S
        for held in suspects
        for mark in story
    )


def evidence_from(history: History, marks: Sequence[EventRow], choice: Choice, fleet: int | None) -> Evidence:
    runs, notes = _Runs(history, marks), list(history.notes)
    suspects = [mark for mark in marks if mark.is_job_suspect]
    stories = _incidents(marks)
    blamed = [story for story in stories if _is_a_jobs_doing(story, suspects)]
    faults = merge_storms(_fault(story, runs) for story in stories if not _is_a_jobs_doing(story, suspects))
    for run in (run for fault in faults for run in fault.runs):
        run.is_interrupted = True
    # The history's first record may be of a fault that began a moment before it.
    since = choice.since or 0
    if count := sum(since <= story[0].time < history.until for story in blamed):
        notes.append(f"Left out as a job's own doing, since they followed it from node to node: {count:,} faults.")
    within = [fault for fault in faults if since <= fault.at < history.until and (history.is_whole or fault.runs)]
    if history.is_whole:
        fleet = _fleet(history, within, fleet, notes)
    else:
        fleet = None
        notes.append("Only the faults that ended these jobs are counted, against the time that their nodes ran them.")
    return Evidence(
        source=history.source,
        since=history.since,
        until=history.until,
        faults=within,
        earlier=[fault for fault in faults if fault.at < since and history.is_whole],
        jobs=runs.jobs,
        fleet=fleet,
        notes=notes,
    )


def _fleet(history: History, faults: Sequence[Fault], given: int | None, notes: list[str]) -> int:
    seen: set[str | None] = {fault.node for fault in faults}
    for stint in (stint for stints in history.jobs for stint in stints):
        seen.update(stint.nodes)
    if given is None:
        notes.append("The fleet is the nodes that ran a job, failed, or have an agent now; --fleet gives another size.")
        return len(seen.union(history.agents))
    if given < len(seen):
        raise SlurmPowerError(f"--fleet is {given:,}, but {len(seen):,} nodes ran jobs or failed; give at least that")
    return given
