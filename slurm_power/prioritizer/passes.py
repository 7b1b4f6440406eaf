"""One pass over the queue: observe, decide, apply, and say what came of it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from slurm_power.config.schema import Config, Paths
from slurm_power.files import make_folder, write_atomically
from slurm_power.prioritizer import filter_notes, first_factors
from slurm_power.prioritizer.decide import Plan, Snapshot, decide, take_back, wanted_factors
from slurm_power.prioritizer.explain import Explanation, pool_standings, setter
from slurm_power.prioritizer.ledger import Ledger
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.prioritizer.pools import Partition, partitions_of, with_all_gpus
from slurm_power.prioritizer.predict import Predictor
from slurm_power.prioritizer.ranking import Met, backlogs_met, rank
from slurm_power.prioritizer.run_times import RunTimes
from slurm_power.prioritizer.scale import Scale
from slurm_power.prioritizer.site_factors import set_factors
from slurm_power.service.queue_positions import PendingJob, PoolQueue, QueuePositions, standings_path
from slurm_power.service.shared import pack
from slurm_power.slurm.backend import Backend
from slurm_power.slurm.node_kinds import read_node_kinds

_NODES_EVERY_S = 60.0
_TRY_AGAIN_S = 60.0
# A pass reads every job, so with nothing to set, it is made more rarely: but well within Slurm's usual MinJobAge.
_OBSERVING_FACTOR, _MAX_OBSERVING_S = 6, 60.0


def clear(config: Config, *, dry_run: bool = False) -> int:
    """Take back all of our site factors, and return on how many jobs."""
    slurm, ledger = config.slurm.commands(), Ledger(config.paths)
    if not (ledger.owned or ledger.offered):
        return 0
    if not dry_run:
        first_factors.withdraw(config.paths)
    snapshot = ledger.snapshot(slurm)
    updates = list(take_back(snapshot).items())
    batch = config.prioritizer.max_updates
    for start in range(0, 0 if dry_run else len(updates), batch):
        set_factors(config.slurm, snapshot, dict(updates[start : start + batch]))
    return len(updates)


class Passes:
    """Make a new one whenever another host may have been in charge."""

    def __init__(self, paths: Paths, is_in_charge: Callable[[], bool], clock: Callable[[], float] = time.time) -> None:
        self._is_in_charge, self._clock = is_in_charge, clock
        self._ledger = Ledger(paths)
        with contextlib.suppress(OSError):  # Where the Slurm user is not ours, install has made it.
            make_folder(filter_notes.notes_path(paths).parent)
        self.run_times = RunTimes(paths)
        self._partitions: dict[str, Partition] = {}
        self.standings: QueuePositions | None = None
        self._met_s: Met = {}
        self._nodes_read_s = -math.inf
        self._offered_s = time.monotonic() if self._ledger.offered else -math.inf
        self._looked_s = -math.inf
        self._is_busy = True
        self._unmoved: dict[int, tuple[int, float]] = {}  # by raw id: its priority, and when it took no factor

    @property
    def has_factors_out(self) -> bool:
        """First factors are in the ledger only once a pass has seen them."""
        return bool(self._ledger.owned) or self._looked_s < self._offered_s + first_factors.FILTER_LAG_S

    def interval_s(self, config: Config) -> float:
        """From the last pass to the next."""
        interval_s = config.prioritizer.interval_s
        if self._is_busy or any(config.mode_of("prioritizer", None, [name]) == "enforce" for name in self._partitions):
            return interval_s
        return max(interval_s, min(_OBSERVING_FACTOR * interval_s, _MAX_OBSERVING_S))

    def run(self, config: Config, *, is_paused: bool = False) -> Plan | None:
        """During a pause it still learns and explains, but changes nothing. None if it had to give up."""
        slurm, settings, began_s = config.slurm.client(), config.prioritizer, time.monotonic()
        self._is_busy = True  # in case it fails
        if began_s - self._nodes_read_s >= _NODES_EVERY_S:
            kinds = read_node_kinds(config.slurm.commands())
            self._partitions, self._nodes_read_s = partitions_of(slurm.nodes().values(), kinds), began_s
        offering = [] if is_paused else _with_first_factors(self._partitions, config)
        if not offering and first_factors.withdraw(config.paths):
            self._offered_s = began_s
        snapshot, now, policy = self._observe(slurm), self._clock(), POLICIES[settings.policy]
        self.run_times.learn(with_all_gpus(job, self._partitions) if job.ended_at else job for job in snapshot.jobs)
        predictor = self.run_times.predictor if settings.predict else Predictor()

        rankings = rank(snapshot.jobs, snapshot.factors, self._partitions, policy, predictor, now, self._met_s)
        self._met_s = backlogs_met(rankings)
        plan = decide(snapshot, wanted_factors(rankings, settings.strength), config, is_paused=is_paused)

        # Slurm may have been slow, so the lead is checked again.
        if not self._is_in_charge() or (after := self._apply(config, snapshot, plan, began_s)) is None:
            return None
        self._looked_s, self._is_busy = began_s, bool(plan.updates)
        if offering:  # Only after a pass that worked, since first factors that nobody ages would starve large jobs.
            self._offer(config, offering)
        explanation = Explanation(snapshot, plan, after, partial(setter, config, is_paused))
        self._publish(config, now, pool_standings(rankings), explanation.jobs(rankings, predictor))
        return plan

    def _apply(self, config: Config, snapshot: Snapshot, plan: Plan, began_s: float) -> Mapping[int, int] | None:
        """Return the factors afterwards, or None if the ledger could not be written."""
        is_saved, after = self._ledger.save(plan.owned), snapshot.factors
        # After a restart, a factor that we had not recorded would pass for an admin's.
        if updates := {job: factor for job, factor in plan.updates.items() if is_saved or not factor}:
            after, unmoved = set_factors(config.slurm, snapshot, updates)
            self._unmoved |= {job.id.raw: (job.priority, began_s) for job in unmoved}
        return after if is_saved else None

    def _valid_until(self, config: Config) -> float:
        return time.time() + self.interval_s(config) + 2 * config.prioritizer.interval_s + config.slurm.timeout_s

    def _offer(self, config: Config, partitions: list[str]) -> None:
        settings = config.prioritizer
        if self._ledger.note_offer(settings.strength):
            self._offered_s, policy = time.monotonic(), POLICIES[settings.policy]
            text = first_factors.table(policy, Scale(settings.strength), partitions, self._valid_until(config))
            first_factors.offer(config.paths, text)

    def _publish(self, config: Config, now: float, pools: list[PoolQueue], jobs: list[PendingJob]) -> None:
        settings, path = config.prioritizer, standings_path(config.paths)
        self.standings = QueuePositions(
            time=now,
            valid_until=self._valid_until(config),
            policy=settings.policy,
            rule=POLICIES[settings.policy].summary,
            strength=settings.strength,
            pools=pools,
            jobs=jobs,
        )
        write_atomically(make_folder(path.parent) / path.name, pack(self.standings))

    def _observe(self, slurm: Backend) -> Snapshot:
        """Slurm does not show that an admin has set a job's Priority. It only goes on showing no factor."""
        snapshot, since_s = self._ledger.snapshot(slurm), time.monotonic() - _TRY_AGAIN_S
        jobs = (job for job in snapshot.jobs if job.id.raw in self._unmoved)
        known = ((job, *self._unmoved[job.id.raw]) for job in jobs)
        self._unmoved = {job.id.raw: (was, at_s) for job, was, at_s in known if was == job.priority and at_s > since_s}
        return replace(snapshot, fixed=self._unmoved.keys())


def _with_first_factors(partitions: Iterable[str], config: Config) -> list[str]:
    enforced = [name for name in partitions if config.mode_of("prioritizer", None, [name]) == "enforce"]
    return enforced if Scale(config.prioritizer.strength).is_marked else []
