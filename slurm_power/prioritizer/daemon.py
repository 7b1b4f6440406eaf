"""The prioritizer's loop: while this host leads, each pass observes, decides, writes the factors and publishes."""

import contextlib
import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from slurm_power.config.schema import Config, Paths
from slurm_power.files import make_folder, write_atomically
from slurm_power.history.records import Event
from slurm_power.prioritizer import decide, first_factors
from slurm_power.prioritizer import decide as filter_notes
from slurm_power.prioritizer.decide import FactorPlan, QueueSnapshot, Scale, address_of, take_back
from slurm_power.prioritizer.observe import Partition, Ranking, first_backlogs, partitions_of, rank, with_all_gpus
from slurm_power.prioritizer.policies import POLICIES, Floats, Predictor
from slurm_power.prioritizer.state import FactorLedger, RunTimes
from slurm_power.service import shared
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.leader import Leadership
from slurm_power.service.metrics import Metric, gauge, gauge_by
from slurm_power.service.pause import pause_of
from slurm_power.service.shared import PendingJob, PoolQueue, QueuePosition, QueuePositions, SiteFactorSetter, pack
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.node_summaries import read_node_kinds
from slurm_power.slurm.records import JobRequest, SlurmError

log = logging.getLogger(__name__)

_READ_NODES_EVERY_S = 60.0
_RETRY_UNCHANGED_S = 60.0
# A pass reads every job, so with nothing to set, it is made more rarely: but well within Slurm's usual MinJobAge.
_OBSERVING_FACTOR, _MAX_OBSERVING_S = 6, 60.0
_UNGUARDED_BATCH = 100


class Passes:
    """Makes the passes, and keeps what one needs from the last. Make a new one whenever another host may have led."""

    def __init__(self, paths: Paths, is_leader: Callable[[], bool], clock: Callable[[], float] = time.time) -> None:
        self._is_leader, self._clock = is_leader, clock
        self._ledger = FactorLedger(paths)
        with contextlib.suppress(OSError):  # Where the Slurm user is not ours, install has made it.
            make_folder(filter_notes.notes_path(paths).parent)
        self.run_times = RunTimes(paths)
        self.positions: QueuePositions | None = None  # from the last pass that worked
        self._partitions: dict[str, Partition] = {}
        self._first_backlogs_s: dict[int, float] = {}
        self._nodes_read_s = self._last_pass_s = -math.inf
        self._offered_s = time.monotonic() if self._ledger.offered else -math.inf  # when the filter last had a table
        self._is_busy = True
        self._unchanged: dict[int, tuple[int, float]] = {}  # by raw id: its priority, and when it took no factor

    @property
    def may_own_factors(self) -> bool:
        """First factors are in the ledger only once a pass has seen them."""
        return bool(self._ledger.owned) or self._last_pass_s < self._offered_s + first_factors.FILTER_LAG_S

    def _enforced_partitions(self, config: Config) -> list[str]:
        return [name for name in self._partitions if config.mode_of("prioritizer", None, [name]) == "enforce"]

    def interval_s(self, config: Config) -> float:
        """From the last pass to the next."""
        interval_s = config.prioritizer.interval_s
        if self._is_busy or self._enforced_partitions(config):
            return interval_s
        return max(interval_s, min(_OBSERVING_FACTOR * interval_s, _MAX_OBSERVING_S))

    def run(self, config: Config, *, is_paused: bool = False) -> FactorPlan | None:
        """During a pause it still learns and publishes, but changes nothing. Return None if it had to give up."""
        slurm, settings, began_s = config.slurm.client(may_use_pyslurm=True), config.prioritizer, time.monotonic()
        self._is_busy = True  # in case it fails
        if began_s - self._nodes_read_s >= _READ_NODES_EVERY_S:
            kinds = read_node_kinds(config.slurm.client())
            self._partitions, self._nodes_read_s = partitions_of(slurm.nodes().values(), kinds), began_s
        enforced = self._enforced_partitions(config)
        gives_first_factors = enforced and not is_paused and Scale(settings.strength).is_marked
        if not gives_first_factors and first_factors.withdraw(config.paths):
            self._offered_s = began_s
        snapshot, now, policy = self._observe(slurm), self._clock(), POLICIES[settings.policy]
        self.run_times.learn(with_all_gpus(job, self._partitions) if job.ended_at else job for job in snapshot.jobs)
        predictor = self.run_times.predictor if settings.predict else Predictor()

        jobs, eligible = snapshot.jobs, snapshot.factors
        rankings = rank(jobs, eligible, self._partitions, policy, predictor, now, self._first_backlogs_s)
        self._first_backlogs_s = first_backlogs(rankings)
        wanted = decide.wanted_factors(rankings, settings.strength)
        plan = decide.decide(snapshot, wanted, config, 0 if is_paused else settings.max_updates)

        # Slurm may have been slow, so the leadership is checked again.
        if not self._is_leader() or (new_factors := self._apply(config, snapshot, plan, began_s)) is None:
            return None
        self._last_pass_s, self._is_busy = began_s, bool(plan.updates)
        # Only after a pass that worked: factors that nobody ages would starve large jobs.
        if gives_first_factors and self._ledger.note_offer(settings.strength):
            self._offered_s = time.monotonic()
            table = first_factors.table(policy, Scale(settings.strength), enforced, self._valid_until(config))
            first_factors.offer(config.paths, table)

        def setter_of(job: JobRequest) -> SiteFactorSetter:
            if job.id.raw in plan.not_ours:
                return "another"
            if is_paused:
                return "paused"
            mode = config.mode_of("prioritizer", None, job.partitions)
            return "prioritizer" if mode == "enforce" else mode

        self.positions = QueuePositions(
            time=now,
            valid_until=self._valid_until(config),
            policy=settings.policy,
            rule=policy.summary,
            strength=settings.strength,
            pools=[PoolQueue(partitions=ranking.pool.partitions, jobs=len(ranking.jobs)) for ranking in rankings],
            jobs=_pending_jobs(snapshot, rankings, predictor, new_factors, setter_of),
        )
        path = shared.queue_positions_path(config.paths)
        write_atomically(make_folder(path.parent) / path.name, pack(self.positions))
        return plan

    def _observe(self, slurm: Slurm) -> QueueSnapshot:
        """Slurm does not show that an admin has set a job's Priority. It only goes on showing no factor."""
        snapshot, cutoff_s = self._ledger.snapshot(slurm), time.monotonic() - _RETRY_UNCHANGED_S
        self._unchanged = {
            job.id.raw: known
            for job in snapshot.jobs
            if (known := self._unchanged.get(job.id.raw)) and known[0] == job.priority and known[1] > cutoff_s
        }
        return replace(snapshot, fixed=self._unchanged.keys())

    def _apply(
        self, config: Config, snapshot: QueueSnapshot, plan: FactorPlan, began_s: float
    ) -> Mapping[int, int] | None:
        """Return the factors afterwards, or None if the ledger could not be written."""
        is_saved, factors = self._ledger.save(plan.owned), snapshot.factors
        # After a restart, a factor that we had not recorded would pass for an admin's.
        if updates := {job: factor for job, factor in plan.updates.items() if is_saved or not factor}:
            factors, unchanged = _set_factors(config.slurm.client(), snapshot, updates)
            self._unchanged |= {job.id.raw: (job.priority, began_s) for job in unchanged}
        return factors if is_saved else None

    def _valid_until(self, config: Config) -> float:
        return time.time() + self.interval_s(config) + 2 * config.prioritizer.interval_s + config.slurm.timeout_s


def _positions(values: Floats, waited_s: Floats) -> list[int]:
    """From 1 for the highest value. Of equal ones, the oldest comes first."""
    positions: list[int] = (np.argsort(np.lexsort((-waited_s, -values))) + 1).tolist()
    return positions


def _pending_jobs(
    snapshot: QueueSnapshot,
    rankings: Sequence[Ranking],
    predictor: Predictor,
    new_factors: Mapping[int, int],
    setter_of: Callable[[JobRequest], SiteFactorSetter],
) -> list[PendingJob]:
    """Each pending job as it stands after the pass's updates. Only an eligible one has a position."""
    old_factors, by_id = snapshot.factors, {}
    for pool, ranking in enumerate(rankings):
        jobs, queue = ranking.jobs, ranking.queue
        factors = [new_factors.get(job.id.raw, old_factors[job.id.raw]) for job in jobs]
        priorities = [job.priority + new - old_factors[job.id.raw] for job, new in zip(jobs, factors, strict=True)]
        by_priority = _positions(np.array(priorities, float), queue.waited_s)
        by_policy = _positions(ranking.scores, queue.waited_s)
        for index, job in enumerate(jobs):
            by_id[job.id.raw] = QueuePosition(
                pool=pool,
                place=by_priority[index],
                policy_place=by_policy[index],
                priority=priorities[index],
                site_factor=factors[index],
                set_by=setter_of(job),
                gpus=int(queue.gpus.item(index)) if ranking.pool.gpus or job.gpus else 0,
                predicted_s=round(queue.run_s.item(index)),
                predicted_from=predictor.basis(ranking.kinds.item(index)),
                waited_s=round(queue.waited_s.item(index)),
                backlog_s=round(queue.backlog_s.item(index)),
            )
    return [
        PendingJob(
            labels=tuple(str(label) for label in (job.id, job.id.array_id or job.id.het_id) if label),
            tasks=tuple((tasks.start, tasks.stop, tasks.step) for tasks in job.waiting_tasks),
            uid=job.uid,
            reason=job.reason,
            time_limit_s=job.time_limit_s,
            place=by_id.get(job.id.raw),
        )
        for job in snapshot.jobs
        if job.state == "PENDING"
    ]


def clear(config: Config, *, dry_run: bool = False) -> int:
    """Take back all of our site factors, and return on how many jobs."""
    slurm, ledger = config.slurm.client(), FactorLedger(config.paths)
    if not (ledger.owned or ledger.offered):
        return 0
    if dry_run:
        return len(take_back(ledger.snapshot(slurm)))
    first_factors.withdraw(config.paths)
    snapshot = ledger.snapshot(slurm)
    updates, batch = list(take_back(snapshot).items()), config.prioritizer.max_updates
    for start in range(0, len(updates), batch):
        _set_factors(slurm, snapshot, dict(updates[start : start + batch]))
    return len(updates)


def _set_factors(
    slurm: Slurm, snapshot: QueueSnapshot, updates: Mapping[str, int]
) -> tuple[dict[int, int], list[JobRequest]]:
    """Write each factor only over the value that we read, which the job-submit filter checks under Slurm's lock.

    Return the factors afterwards, and the jobs that kept the one that they had.
    """
    before = snapshot.factors
    eligible = (job for job in snapshot.jobs if job.state == "PENDING" and job.id.raw in before)
    jobs = {address: job for job in eligible if (address := address_of(job)) in updates}
    after = slurm.set_site_factors(updates, {address: before[jobs[address].id.raw] for address in updates})
    log.debug("set %d site factors", len(updates))
    unchanged = {address: job for address, job in jobs.items() if after.get(job.id.raw) == before[job.id.raw]}
    if not unchanged:
        return after, []
    first = next(iter(unchanged))
    if os.geteuid() not in (0, slurm.settings().slurm_uid):
        raise SlurmError(f"job {first} did not take its site factor; run this as root or the Slurm user")
    if not slurm.lacks_filter(first):
        return after, list(unchanged.values())
    # Uninstall removes the filter first. Without it, the best guard is a fresh reading before each small batch.
    to_clear = [(address, job.id.raw) for address, job in unchanged.items() if not updates[address]]
    after = slurm.site_factors()
    for start in range(0, len(to_clear), _UNGUARDED_BATCH):
        batch = to_clear[start : start + _UNGUARDED_BATCH]
        after = slurm.set_site_factors({address: 0 for address, raw in batch if after.get(raw) == before[raw]})
    if any(updates.values()):
        raise SlurmError(
            "no site factors are set, since only the job-submit filter can keep them from overwriting an admin's, "
            "and slurmctld does not call it; run `slurm-power doctor`"
        )
    return after, []


_REPORT_EVERY_S = 600.0


class Prioritizer:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("prioritizer", config_path)
        self._leadership = Leadership(self._daemon)
        self._passes: Passes | None = None
        self._config = self._daemon.config
        self._logged_pause = ""
        self._began_at = time.time()
        self._due_s = self._reported_s = -math.inf

    def run(self) -> None:
        with self._daemon.running():
            self._daemon.loop(Exporter(self._daemon, self._metrics).wrap_cycle(self._turn))
            first_factors.withdraw(self._daemon.config.paths)
            if self._passes:
                self._passes.run_times.save()

    def _metrics(self) -> Iterator[Metric] | None:
        if not self._passes:
            self._began_at = time.time()
            return None
        return _metrics(self._passes.positions, self._began_at, self._daemon.config, time.time())

    def _turn(self) -> float:
        config = self._daemon.config
        if not self._is_leader():
            return math.inf
        if config is not self._config:
            self._config, self._due_s = config, -math.inf
        if time.monotonic() >= self._due_s:
            began_s = time.monotonic()
            try:
                self._run_pass(config)
            finally:  # However long a pass takes, slurmctld gets as long a rest.
                interval_s = self._passes.interval_s(config) if self._passes else config.prioritizer.interval_s
                self._due_s = began_s + max(interval_s, 2 * (time.monotonic() - began_s))
        return self._due_s - time.monotonic()

    def _is_leader(self) -> bool:
        if self._leadership.is_leader:
            return True
        self._passes = None
        return False

    def _run_pass(self, config: Config) -> None:
        passes = self._passes = self._passes or Passes(config.paths, self._is_leader)
        is_on = config.ever_acts("prioritizer")
        if not (is_on or passes.may_own_factors):
            return
        # Switching off is the way back, so it takes our factors away even during a pause.
        pause = pause_of(config, "prioritizer", time.time()) if is_on else None
        if (message := pause.describe("prioritizer") if pause else "") != self._logged_pause:
            self._logged_pause = message
            log.info("%s", message or "the pause has ended")
        plan = passes.run(config, is_paused=pause is not None)
        factors = plan.would_update if plan and not pause else {}
        if len(factors) > 1 and time.monotonic() - self._reported_s >= _REPORT_EVERY_S:
            self._reported_s, first = time.monotonic(), max(factors, key=factors.__getitem__)
            summary = f"observe mode: {len(factors)} pending jobs would get site factors; job {first} the highest"
            # The event names that job, so that PrivateData hides it from other users.
            self._daemon.record(Event(kind="would_reorder", job_id=int(re.split("[_+]", first)[0]), summary=summary))


def _metrics(last_pass: QueuePositions | None, started_at: float, config: Config, now: float) -> Iterator[Metric]:
    if not config.ever_acts("prioritizer"):
        return
    age_s = now - (last_pass.time if last_pass else started_at)
    yield gauge("prioritizer_pass_age_seconds", "Time since the last pass that worked, or since its start.", age_s)
    yield gauge("prioritizer_interval_seconds", "The least time between passes.", config.prioritizer.interval_s)
    if not last_pass or now > last_pass.valid_until:
        return
    eligible = [job.place for job in last_pass.jobs if job.place]
    setters = Counter(dict.fromkeys(get_args(SiteFactorSetter), 0))
    setters.update(job.set_by for job in eligible)
    about = "Pending jobs that may start, by who sets their factor."
    yield gauge_by("factor", "prioritizer_eligible_jobs", about, setters)
    yield gauge("prioritizer_wanted_gpus", "The GPUs that they ask for.", sum(job.gpus for job in eligible))
    if eligible:
        longest_s = max(job.waited_s for job in eligible)
        yield gauge("prioritizer_longest_wait_seconds", "The longest of their waits.", longest_s)
