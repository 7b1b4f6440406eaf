"""One pass over a node's GPUs: read them, decide their limits, record that, write the limits, and read them back.

Each pass also adds its time, energy and throttling to the jobs that held the GPUs. A reading of the clocks stands for
the time since the last: NVML's own counters of throttled time are deprecated, and their successors need a new driver.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from slurm_power.agent.caps import limits
from slurm_power.agent.caps.claims import slurm_for
from slurm_power.agent.caps.limits import GpuRange, Limit, Target, ignores_limit
from slurm_power.agent.caps.state import BootState, Claim, NodeState
from slurm_power.config.schema import Config
from slurm_power.config.types import TIERS
from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.driver import Driver, NvmlUnavailableError
from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import ClockReason, Clocks, Gpu, slowdown_cause
from slurm_power.history.records import DIMMED_SOURCES, Event, LimitSpan, Throttling
from slurm_power.slurm.gres import read_as_slurmd
from slurm_power.wire.messages import GpuReport, PowerReport


def _with_known_identity(gpu: Gpu, known: Gpu) -> Gpu:
    failure = {name: getattr(gpu, name) for name in ("is_lost", "is_forbidden", "recovery_action", "error")}
    return replace(known, **failure)


def _problem_key(kind: str, subject: str = "", job_id: int | None = None) -> str:
    return f"{kind} {subject} {job_id}"


class ReconcilePass:
    """Changes the two states in place, and collects the events. The caller holds the node's lock."""

    def __init__(self, node: str, config: Config, boot_state: BootState, node_state: NodeState, now_s: float) -> None:
        self.node = node
        self.config = config
        self.boot_state = boot_state
        self.node_state = node_state
        self.now_s = now_s
        self.gpus: list[Gpu] = []
        self.events: list[Event] = []
        self._problems: set[str] = set()
        self._targets: dict[str, Target] = {}
        self._allowed: dict[str, Limit] = {}
        self._disobedient: set[str] = set()
        self.nvml_error: NvmlUnavailableError | None = None

    def _report(self, kind: str, summary: str, subject: str = "", job_id: int | None = None) -> None:
        """A problem makes one event when it begins, however many passes it lasts."""
        key = _problem_key(kind, subject, job_id)
        if key not in self.boot_state.problems and key not in self._problems:
            self.events.append(Event(kind=kind, summary=summary, node=self.node, job_id=job_id))
        self._problems.add(key)

    def give_up_leases(self) -> None:
        """End them with no `lease_expired` event, which would send on-call to a dimmerd that is well."""
        for lease in self.boot_state.leases.values():
            lease.expires_s = min(lease.expires_s, self.now_s)
        self.boot_state.problems.add(_problem_key("lease_expired"))

    def observe(self, driver: Driver) -> None:
        try:
            found = driver.read(with_clocks=bool(self.boot_state.claims))
        except NvmlUnavailableError as error:
            self.nvml_error, self.gpus = error, []
        else:
            # Slurm goes on counting a GPU that has vanished from NVML's list, so we must too.
            has_shrunk = len(found) < len(self.boot_state.known_gpus)
            known = {} if has_shrunk else {gpu.index: gpu for gpu in self.boot_state.known_gpus}
            self.gpus = [_with_known_identity(gpu, known.get(gpu.index, gpu)) if gpu.error else gpu for gpu in found]
            self.boot_state.read_w |= {gpu.uuid: gpu.limit_w for gpu in self.gpus if gpu.limit_w}
            if not has_shrunk:
                self.boot_state.known_gpus = [gpu.identity() for gpu in self.gpus]
        add_usage(self.boot_state, self.gpus, self.now_s, self.config.agent.interval_s)

    def _note_nvml_failure(self) -> None:
        self._problems |= self.boot_state.problems  # We cannot see that any of them is over.
        self._problems.add(_problem_key("lease_expired"))  # A node that cannot report gets no lease from any dimmerd.
        if self.nvml_error and self.nvml_error.kind in ("paused", "starting") and not self.boot_state.claims:
            return
        # A node that never had GPUs has no NVML either, and that is no problem.
        if self.boot_state.known_gpus or self.boot_state.claims or self.node in self.config.tree.feeds:
            self._report("nvml_unavailable", f"{self.nvml_error}; limits stay as they are until it answers")

    def _find_gpus(self, claim: Claim) -> None:
        if claim.usage.gpus or not self.boot_state.known_gpus:
            return
        slurm, gpus = slurm_for(claim, self.config), self.boot_state.known_gpus
        gres = partial(read_as_slurmd, slurm, self.node)
        try:
            claim.usage.gpus = job_uuids(claim.positions, claim.visible_devices, gpus, gres, slurm.full_version)
        except SlurmPowerError as error:
            job_id = claim.usage.job_id
            self._report("cap_failed", f"job {job_id} runs without its cap: {error}", job_id=job_id)

    def _claims_on(self, gpu: Gpu) -> list[Claim]:
        return [claim for claim in self.boot_state.claims.values() if gpu.uuid in claim.usage.gpus]

    def decide(self, safe_cap_w: int | None) -> None:
        for claim in self.boot_state.claims.values():
            self._find_gpus(claim)
        for gpu in self.gpus:
            if gpu.min_w is None or gpu.max_w is None or gpu.limit_w is None:
                for claim in self._claims_on(gpu):
                    if claim.asked_power and not gpu.error:
                        self._cap_failed(gpu, "has no power limit that NVML can set")
                continue
            allowed = None
            if safe_cap_w is not None:
                allowed = limits.allowance(gpu.uuid, self.boot_state.leases.values(), safe_cap_w, self.now_s)
                self._allowed[gpu.uuid] = allowed
            gpu_range = GpuRange(gpu.min_w, gpu.max_w, self.node_state.original_limits_w.get(gpu.uuid, gpu.limit_w))
            target = limits.target(gpu_range, self._claims_on(gpu), allowed, self.config, self.node)
            self._targets[gpu.uuid] = target
            if target.is_ours:
                self.node_state.original_limits_w.setdefault(gpu.uuid, gpu.limit_w)
                self._check_draw(gpu)
            if safe_cap_w is not None and target.dimmer_mode == "enforce":
                self._check_safe_cap(gpu, gpu_range, safe_cap_w)

    def _check_draw(self, gpu: Gpu) -> None:
        if not self._claims_on(gpu):
            self.boot_state.over_limit_s.pop(gpu.uuid, None)  # The next job tries it afresh.
        elif ignores_limit(gpu, self.boot_state.over_limit_s, self.now_s):
            self._disobedient.add(gpu.uuid)
            summary = f"gpu{gpu.index} draws {gpu.draw_w or 0:.0f} W under a limit of {gpu.limit_w} W"
            self._report("cap_ignored", f"{summary}, so others make room; reset it, and check its firmware", gpu.uuid)

    def _check_safe_cap(self, gpu: Gpu, gpu_range: GpuRange, safe_cap_w: int) -> None:
        was_leased = any(gpu.uuid in lease.limits_w for lease in self.boot_state.leases.values())
        if was_leased and self._allowed[gpu.uuid].source == "safe_cap":
            self._report("lease_expired", f"no lease from dimmerd; GPUs keep to the safe cap, {safe_cap_w} W")
        if safe_cap_w < gpu_range.min_w:
            summary = f"the safe cap, {safe_cap_w} W, is below the GPUs' minimum of {gpu_range.min_w} W"
            self._report("safe_cap_too_low", f"{summary}, so caps cannot keep the budget; run fewer jobs there")

    def apply(self, driver: Driver, save: Callable[[], bool]) -> None:
        is_recorded = save()
        if not is_recorded:
            self._report("disk_failed", "cannot write the node's state; limits can fall but not rise")
        changes_w = {}
        for gpu in self.gpus:
            if (target := self._targets.get(gpu.uuid)) and gpu.limit_w is not None:
                self._check_outside_change(gpu, target)
                if target.limit.watts < gpu.limit_w or (target.limit.watts > gpu.limit_w and is_recorded):
                    changes_w[gpu.uuid] = target.limit.watts
        if changes_w:
            self._write(driver, changes_w)
        self._record_limits_in_force()
        for claim in self.boot_state.claims.values():
            self._update_claim(claim)
        if self.nvml_error:
            self._note_nvml_failure()
        self.boot_state.problems = self._problems

    def _record_limits_in_force(self) -> None:
        for gpu in self.gpus:
            if (target := self._targets.get(gpu.uuid)) and gpu.limit_w == target.limit.watts:
                if target.is_ours:
                    self.boot_state.written_w[gpu.uuid] = target.limit.watts
                else:
                    self.node_state.original_limits_w.pop(gpu.uuid, None)

    def _check_outside_change(self, gpu: Gpu, target: Target) -> None:
        written_w = self.boot_state.written_w.pop(gpu.uuid, None)
        if written_w not in (None, gpu.limit_w) and gpu.limit_w != target.limit.watts:
            change = f"gpu{gpu.index} went from {written_w} W to {gpu.limit_w} W"
            summary = f"{change}, by a driver reload or another tool; setting {target.limit.watts} W"
            self._report("limit_reset", summary, gpu.uuid, next(iter(target.grants), None))

    def _write(self, driver: Driver, changes_w: dict[str, int]) -> None:
        before_w = {gpu.uuid: gpu.limit_w or 0 for gpu in self.gpus}
        # Reductions first, so that the node never holds more than it did before or will after.
        in_order = dict(sorted(changes_w.items(), key=lambda change: change[1] - before_w[change[0]]))
        try:
            written = driver.set_limits(in_order)
        except NvmlUnavailableError as error:
            self.nvml_error = error
            self.gpus = []
            return
        for i, gpu in enumerate(self.gpus):
            if result := written.get(gpu.uuid):
                self.gpus[i] = replace(gpu, limit_w=result.limit_w or gpu.limit_w)
                if result.limit_w:  # No reading may follow, and a reset must not bring back the limit before.
                    self.boot_state.read_w[gpu.uuid] = result.limit_w
                if result.limit_w != changes_w[gpu.uuid]:
                    cause = result.error or f"reads {result.limit_w} W"
                    self._cap_failed(gpu, f"did not take {changes_w[gpu.uuid]} W ({cause})")

    def _cap_failed(self, gpu: Gpu, what: str) -> None:
        self._disobedient.add(gpu.uuid)
        job_ids: list[int | None] = [claim.usage.job_id for claim in self._claims_on(gpu)]
        for job_id in job_ids or [None]:
            self._report("cap_failed", f"gpu{gpu.index} {what}; try nvidia-smi -pl on it", gpu.uuid, job_id)

    def _update_claim(self, claim: Claim) -> None:
        usage = claim.usage
        usage.mode = self.config.mode_of("caps", self.node, [claim.partition])
        held = [(g, self._targets[g.uuid]) for g in self.gpus if g.uuid in usage.gpus and g.uuid in self._targets]
        if not held:
            return
        least = min((target.grants[usage.job_id] for _, target in held), key=lambda grant: grant.cap.watts)
        usage.cap_w, usage.tier, claim.tier = least.cap.watts, least.tier, least.tier
        if least.correction and usage.mode == "enforce":
            self._report("cap_corrected", f"job {usage.job_id} {least.correction}", job_id=usage.job_id)
        spans = [self._span(gpu, target, claim) for gpu, target in held]
        # The slowest GPU sets the job's pace, but a GPU that escapes its cap matters more.
        claim.in_force = min(spans, key=lambda span: (span.source != "uncapped", span.watts))

    def _span(self, gpu: Gpu, target: Target, claim: Claim) -> LimitSpan:
        source = target.limit.source
        own = target.grants[claim.usage.job_id].cap
        if gpu.limit_w != target.limit.watts:
            source = "uncapped"
        elif gpu.enforced_w != gpu.limit_w:
            source = "external"
        elif len(target.grants) > 1 and source not in DIMMED_SOURCES and claim.usage.mode == "enforce":
            source = own.source if own.watts == gpu.limit_w else "shared"
        return LimitSpan(gpu.enforced_w or 0, source, device=target.limit.device if source == "dimmer" else None)

    def power_report(self) -> PowerReport | None:
        if not (self.gpus and self.node in self.config.tree.feeds):
            return None
        gpus = tuple(map(self._gpu_report, self.gpus))
        return PowerReport(node=self.node, sent_s=self.now_s, gpus=gpus, curtailments=self.node_state.curtailments)

    def _gpu_report(self, gpu: Gpu) -> GpuReport:
        target, claims = self._targets.get(gpu.uuid), self._claims_on(gpu)
        max_w = gpu.max_w or int(self.config.tree.hardware[self.node].gpu_max)
        return GpuReport(
            uuid=gpu.uuid or f"gpu{gpu.index}",
            job_ids=tuple(claim.usage.job_id for claim in claims),
            tier=max((claim.tier for claim in claims), key=TIERS.index, default="normal"),
            mode=target.dimmer_mode if target else "off",
            obeys=target is not None and gpu.uuid not in self._disobedient,
            min_w=gpu.min_w or 0,
            max_w=max_w,
            cap_w=target.cap_w if target else max_w,
            lease_w=self._allowed[gpu.uuid].watts if target else max_w,
            limit_w=gpu.limit_w or max_w,
            draw_w=gpu.draw_w,
            has_lease=target is not None and self._allowed[gpu.uuid].is_leased,
            het_ids=tuple(claim.het_id for claim in claims if claim.het_id),
            attempt=claims[0].usage.attempt if claims else 0,
            curve=limits.curve_name(claims, self.config.dimmer.curve, self.node, max_w),
        )


_MAX_LATE_S = 4.0  # A reading of the clocks cannot speak for a longer gap, as when only the hooks run.
_BUSY_PERCENT = 10
_NEAR_LIMIT = 0.97


def _is_busy(clocks: Clocks) -> bool:
    """A GPU that MIG has split gives no utilization."""
    if clocks.utilization is not None:
        return clocks.utilization >= _BUSY_PERCENT
    return not (clocks.reasons or 0) & ClockReason.IDLE


def _is_at_limit(gpu: Gpu, clocks: Clocks) -> bool:
    is_near = bool(gpu.draw_w and gpu.enforced_w and gpu.draw_w >= _NEAR_LIMIT * gpu.enforced_w)
    return is_near if clocks.reasons is None else bool(clocks.reasons & ClockReason.POWER_CAP)


def _add_reading(throttling: Throttling, gpu: Gpu, clocks: Clocks, elapsed_s: float) -> None:
    throttling.watched_s = round(throttling.watched_s + elapsed_s, 3)
    if not _is_busy(clocks):
        return
    # A clock that could not be read counts as the others' mean, since zero would look like lag.
    mean_mhz = throttling.mhz_s / throttling.busy_s if throttling.mhz_s and throttling.busy_s else clocks.mhz or 0
    throttling.mhz_s = round(mean_mhz * throttling.busy_s + (clocks.mhz or mean_mhz) * elapsed_s)
    throttling.busy_s = round(throttling.busy_s + elapsed_s, 3)
    throttling.top_mhz = clocks.top_mhz or throttling.top_mhz
    throttling.limit_w_s += round((gpu.enforced_w or 0) * elapsed_s)
    reasons = clocks.reasons or 0
    at_limit, is_set = _is_at_limit(gpu, clocks), reasons & ClockReason.CLOCK_SETTING
    for name in filter(None, (slowdown_cause(reasons), "power" if at_limit else None, "setting" if is_set else None)):
        throttling.held_s[name] = round(throttling.held_s.get(name, 0) + elapsed_s, 3)


def _add_throttling(claim: Claim, span: LimitSpan | None, gpus: Sequence[Gpu], elapsed_s: float) -> None:
    usage = claim.usage
    read = [(gpu, gpu.clocks) for gpu in gpus if gpu.uuid in usage.gpus and gpu.clocks]
    for gpu, clocks in read:
        throttling = next((known for known in usage.paces if known.index == gpu.index), None)
        if not throttling:
            usage.paces.append(throttling := Throttling(gpu.index))
        _add_reading(throttling, gpu, clocks, elapsed_s)
    if span and read:
        span.watched_s += elapsed_s
        if any(_is_busy(clocks) and _is_at_limit(gpu, clocks) and gpu.enforced_w == span.watts for gpu, clocks in read):
            span.bound_s += elapsed_s


def _spent_j(gpu: Gpu, before_j: float | None, elapsed_s: float) -> tuple[float | None, bool]:
    """The energy since the last pass, and whether that is exact."""
    if gpu.energy_j is None:
        return None if gpu.draw_w is None else gpu.draw_w * elapsed_s, False
    if before_j is None:
        return None, False
    if gpu.energy_j < before_j:  # A driver reload restarts the counter.
        return gpu.energy_j, False
    return gpu.energy_j - before_j, True


def _add_time(claim: Claim, elapsed_s: float) -> LimitSpan | None:
    """Return the span of the limit that was in force."""
    claim.usage.seconds += elapsed_s
    if not (now := claim.in_force):
        return None
    spans = claim.usage.limits
    span = next((s for s in spans if (s.watts, s.source, s.device) == (now.watts, now.source, now.device)), None)
    if not span:
        spans.append(span := LimitSpan(now.watts, now.source, device=now.device))
    span.seconds += elapsed_s
    return span


def add_usage(boot_state: BootState, gpus: Sequence[Gpu], now_s: float, interval_s: float = 1) -> None:
    """With no GPUs, because NVML is silent, only time is added; the counters catch up later."""
    elapsed_s = max(0.0, now_s - boot_state.counted_s)
    boot_state.counted_s = now_s
    holders = Counter(uuid for claim in boot_state.claims.values() for uuid in claim.usage.gpus)
    spent = {gpu.uuid: _spent_j(gpu, boot_state.counters_j.get(gpu.uuid), elapsed_s) for gpu in gpus}
    boot_state.counters_j.update({gpu.uuid: gpu.energy_j for gpu in gpus if gpu.energy_j is not None})

    for claim in boot_state.claims.values():
        span = _add_time(claim, elapsed_s)
        if elapsed_s <= interval_s + _MAX_LATE_S:
            _add_throttling(claim, span, gpus, elapsed_s)
        usage = claim.usage
        usage.energy_is_estimate |= not gpus
        for uuid in usage.gpus:
            joules, is_exact = spent.get(uuid, (None, False))
            usage.energy_is_estimate |= not is_exact or holders[uuid] > 1
            if joules is not None:
                # NVML cannot tell the jobs on one GPU apart, so they split its energy evenly.
                usage.energy_j = (usage.energy_j or 0) + joules / holders[uuid]
