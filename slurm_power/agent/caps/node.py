"""Keeps a node's GPU limits in step with its jobs and leases. The agent uses it, and so do hooks that find no agent."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_power.agent.caps import claims
from slurm_power.agent.caps.claims import Announcements
from slurm_power.agent.caps.reconcile import ReconcilePass
from slurm_power.agent.caps.state import BootState, Claim, HeldLease, NodeState
from slurm_power.agent.reset_helper import is_resetting
from slurm_power.config.job_options import GPU_POWER, JOB_OPTIONS, POWER_TIER
from slurm_power.config.schema import Config, for_node
from slurm_power.config.types import PartName
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile, locked, make_folder, write_atomically
from slurm_power.gpu.driver import RETRY_S, Driver, NvmlUnavailableError
from slurm_power.gpu.records import Gpu, WriteResult
from slurm_power.history.records import Event
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Lease, PastRun, PowerReport

log = logging.getLogger(__name__)

_LOCK_TIMEOUT_S = 5.0
# For the lock, and for each call to NVML, on the way to the safe cap. TimeoutStopSec in the agent's unit allows for it.
_SAFE_CAP_TIMEOUT_S = 15.0
_NVML_START_S = 60.0  # the same, for NVML's start
_IDLE_SAVE_S = 10.0
_JOB_FILE_VERSION = "1"
_PARTS: tuple[PartName, ...] = ("caps", "dimmer", "watchdog")  # those that need the GPUs
_MAX_PAST_RUNS = 200  # A broken GPU can fail job after job.


@dataclass(frozen=True)
class NodeSnapshot:
    """The node after a pass, for other threads to read."""

    gpus: tuple[Gpu, ...] = ()  # empty while NVML is silent
    nvml_error: NvmlUnavailableError | None = None
    read_at: float = 0  # since the epoch; zero before the first pass
    known_gpus: tuple[Gpu, ...] = ()  # without readings, and with those that have vanished
    claims: tuple[Claim, ...] = ()
    past_runs: tuple[PastRun, ...] = ()
    original_limits_w: Mapping[str, int] = field(default_factory=dict)
    report: PowerReport | None = None
    next_expiry_s: float | None = None
    lease_hosts: Collection[str] = ()  # the hosts whose leases are good

    @property
    def has_started(self) -> bool:
        """Whether NVML has answered or failed."""
        return self.read_at > 0 and not (self.nvml_error and self.nvml_error.kind == "starting")


class CapTrial(NamedTuple):
    """For `doctor --try-cap`."""

    before_w: int
    tried_w: int
    tried: WriteResult
    restored: WriteResult
    took_s: float


def _recent_runs(current: ReconcilePass) -> tuple[PastRun, ...]:
    return tuple(run for run in current.boot_state.past_runs if current.now_s - run.ended_s < MAX_FINDING_AGE_S)


def _job_file_text(claim: Claim, gpus: Collection[Gpu]) -> str:
    """A version, and then what the job was granted for each option. Empty while its cap is not in force."""
    usage = claim.usage
    if usage.mode != "enforce" or not claim.in_force or claim.in_force.source == "uncapped":
        return ""
    caps_w = (usage.cap_w, *(gpu.external_w for gpu in gpus if gpu.uuid in usage.gpus))
    granted = {GPU_POWER: min(filter(None, caps_w), default=0), POWER_TIER: usage.tier}
    return " ".join([_JOB_FILE_VERSION, *(str(granted[option]) for option in JOB_OPTIONS)]) + "\n"


class NodeCaps:
    def __init__(self, name: str, config: Callable[[], Config], record: Callable[..., object]) -> None:
        paths, settings = config().paths, config().agent
        self.name = name
        self.run_dir = make_folder(paths.run / "node" / name)
        self.view = NodeSnapshot()
        self.announcements = Announcements(self.run_dir)
        self._config = config
        self._record = record
        self._boot_file = StateFile(self.run_dir / "ledger.json", BootState, BootState, durable=False)
        self._node_file = StateFile(paths.state / "node" / name / "standing.json", NodeState, NodeState)
        library = settings.nvml_library and for_node(settings.nvml_library, name)
        self._boot_id_file = for_node(settings.boot_id_file, name)
        self._driver = Driver(library, settings.nvml_timeout_s)
        self.close, self.examine = self._driver.close, self._driver.examine  # These two need no lock.
        self._safe_cap: tuple[Config, dict[str, float], int | None] | None = None
        self._published: dict[int, bytes] = {}
        self._is_closed_for_reset = False

    @contextmanager
    def without_nvml(self) -> Iterator[bool]:
        """A GPU cannot be reset while we have it open. Yield False, and change nothing, if a job holds a claim."""
        try:
            with self._pass(must_observe=True) as current:
                if not current.boot_state.claims:
                    self._is_closed_for_reset = self._driver.is_paused = True
                    # A reset loses the limit that the site had set, so that must be put back too.
                    for uuid, limit_w in current.boot_state.read_w.items():
                        current.node_state.original_limits_w.setdefault(uuid, limit_w)
                    current.boot_state.written_w.clear()
                    current.observe(self._driver)
            if self._is_closed_for_reset:
                self._driver.close(wait_s=5)
            yield self._is_closed_for_reset
        finally:
            self._is_closed_for_reset = False

    def try_cap(self, uuid: str) -> CapTrial:
        """Set another limit on a GPU of an empty node, read it back, and restore the one that it had."""
        self._driver.timeout_s = max(self._driver.timeout_s, _SAFE_CAP_TIMEOUT_S)
        with self._pass(must_observe=True) as current:
            gpu = next((gpu for gpu in current.gpus if gpu.uuid == uuid), None)
            if current.boot_state.claims:
                raise SlurmPowerError(f"jobs still hold GPUs of {self.name}; wait until they have ended")
            if not (gpu and gpu.limit_w and gpu.min_w and gpu.max_w):
                raise SlurmPowerError(f"{current.nvml_error or 'it has no limit to set'}; see nvidia-smi")
            # First, so that the agent or the next hook restores it if we are killed.
            current.node_state.original_limits_w.setdefault(uuid, gpu.limit_w)
            if not self._save(current):
                raise SlurmPowerError(f"its limit cannot be recorded in {self._node_file.path}; check that disk")
            tried_w = gpu.min_w if gpu.limit_w > gpu.min_w else min(gpu.max_w, gpu.min_w + 1)
            began_s = time.monotonic()
            try:
                tried = self._driver.set_limits({uuid: tried_w})[uuid]
                took_s = time.monotonic() - began_s
            finally:
                restored = self._driver.set_limits({uuid: gpu.limit_w})[uuid]
            current.observe(self._driver)  # The record must stay if the limit is not back.
        return CapTrial(gpu.limit_w, tried_w, tried, restored, took_s)

    def run_hook(self, kind: str, environment: Mapping[str, str]) -> None:
        job_id = claims.job_id_in(environment)
        self.announcements.remove(job_id)  # A prolog finds one only if the last run's epilog was missed.
        if kind == "epilog":
            with self._pass() as current:
                self._end(current, job_id)
            return
        claim = claims.claim_from(environment, self.name)
        if self._is_off_for(claim):
            self.announcements.write(job_id, claims.prolog_variables(environment))
        elif claim.positions or claim.visible_devices:
            self._start_job(claim)

    def pick_up(self, claim: Claim) -> bool:
        """Claim for an announced job that is running already. Return False if that is not needed, or not any more."""
        if self._is_off_for(claim) or not (claim.positions or claim.visible_devices):
            return False
        job_id, claim.usage.energy_is_estimate = claim.usage.job_id, True
        claim.qos = claims.look_up_qos(claim, self._config())
        with self._pass() as current:
            if is_new := job_id not in current.boot_state.claims and job_id in self.announcements.written_at():
                current.boot_state.claims[job_id] = claim
        return is_new

    def _is_off_for(self, claim: Claim) -> bool:
        return all(self._config().mode_of(part, self.name, [claim.partition]) == "off" for part in _PARTS)

    def _start_job(self, claim: Claim) -> None:
        config, usage = self._config(), claim.usage
        claim.qos = claims.look_up_qos(claim, config)
        with self._pass() as current:
            earlier = current.boot_state.claims.get(usage.job_id)
            if earlier and claims.is_repeat(claim, earlier):
                return  # The hook gave up on a slow agent and did this itself.
            self._end(current, usage.job_id, "its epilog never ran")
            current.boot_state.claims[usage.job_id] = claim
        # Either the GPU is shared, or an epilog was missed. Finding out can be slow, so it is done outside the lock.
        others = (other for other in self.view.claims if other.usage.job_id != usage.job_id)
        on_same_gpus = [other for other in others if set(other.usage.gpus) & set(usage.gpus)]
        if over := claims.finished(on_same_gpus, config):
            with self._pass() as current:
                self._drop(current, over)

    def sweep(self) -> None:
        """Drop the claims of jobs whose epilog never ran, and learn any QOS that is still unknown."""
        config, held = self._config(), self.view.claims
        over = claims.finished(held, config)
        learned = {c.usage.job_id: claims.look_up_qos(c, config) for c in held if c.qos is None}
        if over or any(qos is not None for qos in learned.values()):
            with self._pass() as current:
                self._drop(current, over)
                for job_id, claim in current.boot_state.claims.items():
                    claim.qos = learned.get(job_id, claim.qos)

    def reconcile(self, leases: Mapping[str, Lease] | None = None, *, send_usage: bool = False) -> None:
        """`leases` are those that have just arrived, by dimmerd's host."""
        with self._pass() as current:
            for host, lease in (leases or {}).items():
                # No later than a fresh lease would end: one that answers a report from before a reboot could.
                expires_s = min(lease.report_sent_s, current.now_s) + lease.lease_s
                current.boot_state.leases[host] = HeldLease(lease.limits_w, expires_s, lease.lease_s, lease.causes)
                if lease.curtailments.revision >= current.node_state.curtailments.revision:
                    current.node_state.curtailments = lease.curtailments
                    current.node_state.safe_cap_w = lease.safe_cap_w
            if send_usage:
                for claim in current.boot_state.claims.values():
                    self._send_usage(claim, keep=False)

    def give_up_leases(self, *, for_good: bool = False) -> None:
        """Fall to the safe cap now, since nobody will be here when the leases run out.

        A GPU that is below it stays there, unless this is `for_good`: then nobody would ever raise it.
        A node with no power tree has no safe cap to wait for. Elsewhere this is the last chance, so it waits.
        """
        config, began_s = self._config(), time.monotonic()
        timeout_s = _SAFE_CAP_TIMEOUT_S if for_good or self.name in config.tree.feeds else 0
        waits_s = {"hang": timeout_s, "starting": _NVML_START_S if timeout_s else 0}
        self._driver.timeout_s = max(config.agent.nvml_timeout_s, timeout_s)
        while True:
            with self._pass(_LOCK_TIMEOUT_S + timeout_s) as current:
                current.give_up_leases()
                if for_good:
                    current.boot_state.leases.clear()
            if not current.nvml_error or time.monotonic() - began_s >= waits_s.get(current.nvml_error.kind, 0):
                return
            time.sleep(RETRY_S / 10)  # Until NVML answers, the driver only repeats its last failure.

    def _is_unneeded(self, current: ReconcilePass) -> bool:
        """Whether NVML can stay closed, so that the site can reset GPUs, change MIG or unload the driver."""
        config, boot_state = current.config, current.boot_state
        if not boot_state.known_gpus or boot_state.claims or current.node_state.original_limits_w:
            return False
        # Without its reports, dimmerd would count the node at full power.
        is_counted = self.name in config.tree.feeds and config.ever_acts("dimmer")
        return not is_counted and all(config.possible_modes(part, self.name) == {"off"} for part in _PARTS)

    @contextmanager
    def _pass(self, lock_timeout_s: float = _LOCK_TIMEOUT_S, *, must_observe: bool = False) -> Iterator[ReconcilePass]:
        """Observe; let the caller change claims and leases; then decide and apply."""
        with locked(make_folder(self.run_dir) / "lock", lock_timeout_s):
            states = self._boot_file.load(), self._node_file.load_or_last_saved()
            current = ReconcilePass(self.name, self._config(), *states, time.monotonic())
            self._notice_boot(current)
            # A reset goes on without the agent that began it.
            self._driver.is_paused = self._is_closed_for_reset or is_resetting(self.run_dir)
            counted_s, counters_j = current.boot_state.counted_s, dict(current.boot_state.counters_j)
            if not must_observe and self._is_unneeded(current):
                self._driver.is_paused = True
                self._driver.close()
            current.observe(self._driver)
            yield current
            if not current.boot_state.claims and counters_j and current.now_s - counted_s < _IDLE_SAVE_S:
                # Nobody is charged, and a prolog reads the counters afresh, so the file need not be written.
                current.boot_state.counted_s, current.boot_state.counters_j = counted_s, counters_j
            current.now_s = time.monotonic()
            current.decide(self._safe_cap_w(current))
            current.apply(self._driver, lambda: self._save(current))
            for claim in current.boot_state.claims.values():
                if claim.usage.sequence == 0:
                    self._send_usage(claim)
                self._publish(claim, current.gpus)
            self._save(current)
            for event in current.events:
                self._record(event)
            self.view = self._view(current)

    def _save(self, current: ReconcilePass) -> bool:
        current.boot_state.original_limits_w = current.node_state.original_limits_w
        saved = [self._node_file.save(current.node_state), self._boot_file.save(current.boot_state)]
        return all(saved)

    def _notice_boot(self, current: ReconcilePass) -> None:
        """A reboot ends every job and resets every limit, so old claims and original limits mean nothing."""
        boot_id = self._boot_id_file.read_bytes().decode().strip()
        if current.boot_state.boot_id != boot_id:
            for job_id in list(current.boot_state.claims):
                self._end(current, job_id, "the node rebooted")
            current.boot_state = BootState(boot_id=boot_id, counted_s=current.now_s)
        if current.node_state.boot_id != boot_id:
            current.node_state.boot_id, current.node_state.original_limits_w = boot_id, {}
        current.node_state.original_limits_w |= current.boot_state.original_limits_w

    def _safe_cap_w(self, current: ReconcilePass) -> int | None:
        """The node works it out too, so that a curtailment begins and ends on time with no dimmerd."""
        config, orders, now = current.config, current.node_state.curtailments, time.time()
        lowest_budgets_w = orders.matched_to(config.tree).lowest_budgets_w(config.tree.devices, now)
        if not self._safe_cap or self._safe_cap[0] is not config or self._safe_cap[1] != lowest_budgets_w:
            self._safe_cap = config, lowest_budgets_w, config.safe_caps_w(lowest_budgets_w, [self.name]).get(self.name)
        is_outdated = any(order.ends_at and order.ends_at <= now for order in orders.curtailments)
        own_w, dimmerds_w = self._safe_cap[2], None if is_outdated else current.node_state.safe_cap_w
        return own_w if own_w is None or dimmerds_w is None else min(own_w, dimmerds_w)

    def _drop(self, current: ReconcilePass, over: Collection[Claim]) -> None:
        for claim in over:
            held = current.boot_state.claims.get(claim.usage.job_id)
            if held and held.usage.started_at == claim.usage.started_at:
                self._end(current, claim.usage.job_id, "its epilog never ran")

    def _end(self, current: ReconcilePass, job_id: int, missed_because: str | None = None) -> None:
        claim = current.boot_state.claims.pop(job_id, None)
        if not claim:
            return
        claim.usage.has_ended = True
        past_run = PastRun(job_id, claim.usage.attempt, claim.gpu_indices(current.boot_state.known_gpus), current.now_s)
        current.boot_state.past_runs = [*_recent_runs(current), past_run][-_MAX_PAST_RUNS:]
        if missed_because:
            claim.usage.energy_is_estimate = True
            summary = f"job {job_id} is over, but {missed_because}; its GPUs are released"
            current.events.append(Event(kind="missed_epilog", summary=summary, node=self.name, job_id=job_id))
        self._send_usage(claim)
        self._published.pop(job_id, None)
        self.announcements.remove(job_id)
        (self.run_dir / "jobs" / str(job_id)).unlink(missing_ok=True)

    def _send_usage(self, claim: Claim, *, keep: bool = True) -> None:
        claim.usage.sequence += 1
        self._record(claim.usage, keep=keep)

    def _publish(self, claim: Claim, gpus: Collection[Gpu]) -> None:
        """The SPANK plugin reads this file as the job's user, and sets the job's variables from it."""
        usage = claim.usage
        content = _job_file_text(claim, gpus).encode()
        if self._published.get(usage.job_id) != content:
            try:
                write_atomically(make_folder(self.run_dir / "jobs") / str(usage.job_id), content, mode=0o644)
                self._published[usage.job_id] = content
            except OSError as error:
                log.error("job %d will not see its cap: %s: %s", usage.job_id, error.filename, error.strerror)

    def _view(self, current: ReconcilePass) -> NodeSnapshot:
        leases = current.boot_state.leases
        expiries_s = {host: lease.expires_s for host, lease in leases.items() if lease.expires_s > current.now_s}
        return NodeSnapshot(
            gpus=tuple(current.gpus),
            nvml_error=current.nvml_error,
            read_at=time.time(),
            known_gpus=tuple(current.boot_state.known_gpus),
            claims=tuple(current.boot_state.claims.values()),
            past_runs=_recent_runs(current),
            original_limits_w=dict(current.node_state.original_limits_w),
            report=current.power_report(),
            next_expiry_s=min(expiries_s.values(), default=None),
            lease_hosts=expiries_s.keys(),
        )
