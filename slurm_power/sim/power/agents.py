"""Stand-ins for the agents: the real messages and the real rule for leases, with no GPU or socket."""

import math

from slurm_power.agent.caps.limits import Limit, Range, allowance
from slurm_power.agent.caps.state import HeldLease
from slurm_power.config.schema import Config
from slurm_power.wire.messages import GpuReport, Lease, Report


class Agent:
    def __init__(self, node: str, config: Config, safe_cap_w: int) -> None:
        kind = config.tree.hardware[node]
        self.node = node
        self.limits_w: list[int] = []
        self._range = Range(int(kind.gpu_min), int(kind.gpu_max), int(kind.gpu_max))
        self._uuids = [f"GPU-{node}-{index}" for index in range(kind.gpus)]
        self._report_every_s = config.dimmer.interval_s - config.agent.interval_s / 2
        self._own_safe_cap_w = self._safe_cap_w = safe_cap_w
        self._held: list[HeldLease] = []
        self._arrived: Lease | None = None
        self._allowed: list[Limit] = []
        self._reported: object = None
        self._reported_s = -math.inf

    def receive(self, lease: Lease) -> None:
        """It counts from the next `reconcile`."""
        self._arrived = lease

    def reconcile(self, now_s: float) -> None:
        lease, self._arrived = self._arrived, None
        if lease:
            self._held = [HeldLease(lease.limits_w, min(lease.report_sent_s, now_s) + lease.lease_s, lease.lease_s)]
            self._safe_cap_w = min(self._own_safe_cap_w, lease.safe_cap_w)
        if lease or not self._held or now_s >= self._held[0].expires_s:
            self._allowed = [allowance(uuid, self._held, self._safe_cap_w, now_s) for uuid in self._uuids]
            self.limits_w = [self._range.clamp(allowed.watts) for allowed in self._allowed]

    def is_due(self, job_ids: tuple[int, ...], now_s: float) -> bool:
        return now_s - self._reported_s >= self._report_every_s or (job_ids, self.limits_w) != self._reported

    def report(self, job_ids: tuple[int, ...], draws_w: list[float], now_s: float, curve: str = "") -> Report:
        self._reported, self._reported_s = (job_ids, self.limits_w), now_s
        gpus = (
            GpuReport(
                uuid=uuid,
                job_ids=job_ids,
                tier="normal",
                mode="enforce",
                obeys=True,
                min_w=self._range.min_w,
                max_w=self._range.max_w,
                cap_w=self._range.max_w,
                lease_w=allowed.watts,
                limit_w=limit_w,
                draw_w=draw_w,
                has_lease=allowed.is_leased,
                curve=curve,
            )
            for uuid, allowed, limit_w, draw_w in zip(self._uuids, self._allowed, self.limits_w, draws_w, strict=True)
        )
        return Report(node=self.node, sent_s=now_s, gpus=tuple(gpus))
