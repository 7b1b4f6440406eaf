"""The ways of capping that the twin compares: simple baselines, and the real dimmerd with simulated agents."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import product
from typing import Protocol

import numpy as np

from slurm_power.agent.caps.limits import GpuRange, Limit, allowance
from slurm_power.agent.caps.state import HeldLease
from slurm_power.config.power import LINES, JobCurve
from slurm_power.config.schema import Config
from slurm_power.config.tree import line_share
from slurm_power.curves.curve import Curve, Floats
from slurm_power.dimmer.controller import Controller
from slurm_power.meters.reading import MeterReading
from slurm_power.sim.power.hall import Hall, JobsInSecond, NodeSums, ScheduledJob
from slurm_power.sim.power.hardware import Meters, SecondResult
from slurm_power.wire.messages import GpuReport, Lease, PowerReport

_GAIN = 0.5  # With more, the lag of the meter and of the average makes the limits oscillate.


class Strategy(Protocol):
    held_node_s: int = 0  # for how long it has asked that nodes take no new job

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        """Each node's limit for the second that begins. It must not look at `moment.load`, which is the future."""


class FixedStrategy(Strategy):
    def __init__(self, limit_w: Floats) -> None:
        self._limit_w = limit_w

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        return self._limit_w


class PerNodeStrategy(Strategy):
    """Each rating steers one level for all its nodes by its own meter, and a node takes the lowest above it."""

    def __init__(self, hall: Hall, rng: np.random.Generator) -> None:
        self._hall = hall
        self._settings = settings = hall.config.dimmer
        self._meters = Meters(hall.budget_w.shape, settings.interval_s, rng)
        self._readings_w: deque[Floats] = deque(maxlen=max(1, round(settings.window_s)))
        self._full_w = np.maximum(hall.loads.of_nodes(hall.gpus * hall.max_w), 1)
        self._floor_w = np.array([settings.floor_w("normal", max_w) for max_w in hall.max_w])
        self._limit_w = hall.safe_cap_w
        self._level = np.ones(len(hall.ratings))  # as a share of a GPU's maximum
        self._due_s = 0.0

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        in_force_w = self._limit_w
        self._meters.step(self._hall.loads.total_w(last.node_w), moment.time_s)
        if np.isfinite(self._meters.taken_s).all():
            self._readings_w.append(self._meters.watts.copy())
            if moment.time_s >= self._due_s:
                self._due_s = moment.time_s + self._settings.interval_s
                self._limit_w = self._steer()
        return in_force_w

    def _steer(self) -> Floats:
        hall, loads, settings = self._hall, self._hall.loads, self._settings
        # From the highest limit in force, so that a level which binds no node cannot drift out of reach.
        highest = np.zeros(len(hall.ratings))
        np.maximum.at(highest, loads.rows, (self._limit_w / hall.max_w * (hall.gpus > 0))[loads.nodes])
        step = _GAIN * (hall.target_w - np.mean(self._readings_w, axis=0)) / self._full_w
        self._level = np.maximum(np.minimum(self._level, highest) + step, 0)
        lowest = np.ones(len(hall.nodes))
        np.minimum.at(lowest, loads.nodes, self._level[loads.rows])
        highest_w = self._limit_w + settings.raise_w_per_s * settings.interval_s
        limits_w: Floats = np.maximum(self._floor_w, np.minimum(lowest * hall.max_w, highest_w))
        return limits_w


_GPU_NOISE = 0.01
_WALL_CLOCK_START = 1_800_000_000
_CHANNELS = (None, *range(len(LINES)))  # of a meter: the total, then each phase


class SimulatedAgent:
    """It uses the real messages and the agent's real rule for leases, but has no GPU or socket."""

    def __init__(self, node: str, config: Config, safe_cap_w: int) -> None:
        kind = config.tree.hardware[node]
        self.node = node
        self.limits_w: list[int] = []
        self._range = GpuRange(int(kind.gpu_min), int(kind.gpu_max), int(kind.gpu_max))
        self._uuids = [f"GPU-{node}-{index}" for index in range(kind.gpus)]
        self._report_every_s = config.dimmer.interval_s - config.agent.interval_s / 2
        self._own_safe_cap_w = self._safe_cap_w = safe_cap_w
        self._held: list[HeldLease] = []
        self.arrived: Lease | None = None  # It takes effect at the next `reconcile`.
        self._allowed: list[Limit] = []
        self._reported: object = None
        self._reported_s = -math.inf

    def reconcile(self, now_s: float) -> None:
        lease, self.arrived = self.arrived, None
        if lease:
            self._held = [HeldLease(lease.limits_w, min(lease.report_sent_s, now_s) + lease.lease_s, lease.lease_s)]
            self._safe_cap_w = min(self._own_safe_cap_w, lease.safe_cap_w)
        if lease or not self._held or now_s >= self._held[0].expires_s:
            self._allowed = [allowance(uuid, self._held, self._safe_cap_w, now_s) for uuid in self._uuids]
            self.limits_w = [self._range.clamp(allowed.watts) for allowed in self._allowed]

    def is_due(self, job_ids: tuple[int, ...], now_s: float) -> bool:
        return now_s - self._reported_s >= self._report_every_s or (job_ids, self.limits_w) != self._reported

    def report(self, job_ids: tuple[int, ...], draws_w: list[float], now_s: float, curve: str = "") -> PowerReport:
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
        return PowerReport(node=self.node, sent_s=now_s, gpus=tuple(gpus))


class DimmerStrategy(Strategy):
    def __init__(self, hall: Hall, rng: np.random.Generator, known: Sequence[ScheduledJob] = ()) -> None:
        """`known` is the whole schedule, if the config is to have each job's curve."""
        names = {curve: f"curve{i}" for i, curve in enumerate(dict.fromkeys(job.curve for job in known))}
        self._curve_names = {i: names[job.curve] for i, job in enumerate(known)}
        curves = tuple(for_config(name, curve) for curve, name in names.items())
        config = hall.config.model_copy(update={"dimmer": hall.config.dimmer.model_copy(update={"curve": curves})})
        self._hall, self._controller = hall, Controller(config, 0.0)
        self._held: frozenset[str] = frozenset()
        self._agents = {node: SimulatedAgent(node, config, safe_w) for node, safe_w in config.safe_caps_w().items()}
        self._metered = [device.name for device in config.device if device.meter]
        self._flows = _flows(hall, self._metered)
        meter_rng, self._rng = rng.spawn(2)
        self._meters = Meters((len(self._metered), len(_CHANNELS)), config.dimmer.interval_s, meter_rng)

    def limits_w(self, moment: JobsInSecond, last: SecondResult) -> Floats:
        now_s = float(moment.time_s)
        for agent in self._agents.values():
            agent.reconcile(now_s)
        self._report(moment, last)
        self._meters.step(self._flows.total_w(last.node_w).reshape(-1, len(_CHANNELS)), now_s)
        readings = self._readings()
        if self._controller.is_due(readings, now_s):
            decision = self._controller.tick(readings, now_s, _WALL_CLOCK_START + now_s)
            self._held = decision.held
            for node, lease in decision.leases.items():
                self._agents[node].arrived = lease
        self.held_node_s += len(self._held)
        # Should a node's GPUs differ, the highest limit is the worst case for power.
        return np.array([max(agent.limits_w, default=0) for agent in self._agents.values()], dtype=float)

    def _report(self, moment: JobsInSecond, last: SecondResult) -> None:
        draws_w = last.gpu_w[:, None] * self._rng.normal(1, _GPU_NOISE, (len(self._agents), int(self._hall.gpus.max())))
        for agent, job, node_draws_w in zip(self._agents.values(), moment.job.tolist(), draws_w, strict=True):
            job_ids = (job + 1,) if job >= 0 else ()
            if agent.limits_w and agent.is_due(job_ids, moment.time_s):
                read_w, curve = node_draws_w[: len(agent.limits_w)].tolist(), self._curve_names.get(job, "")
                report = agent.report(job_ids, read_w, float(moment.time_s), curve)
                if lease := self._controller.take_report(report, float(moment.time_s)):
                    agent.arrived = lease

    def _readings(self) -> dict[str, MeterReading]:
        tree, readings = self._hall.tree, {}
        answers = zip(self._metered, self._meters.watts.tolist(), self._meters.taken_s.tolist(), strict=True)
        for name, (watts, l1_w, l2_w, l3_w), taken_s in answers:
            if taken_s >= 0:
                w_per_amp = tree.ratings_of(name)[0].w_per_amp
                amps = (l1_w / w_per_amp, l2_w / w_per_amp, l3_w / w_per_amp) if w_per_amp else None
                readings[name] = MeterReading(watts, taken_s, amps)
        return readings


def for_config(name: str, curve: Curve) -> JobCurve:
    """The curve as the config would hold it. It is not validated, since the twin runs any curve that it can read."""
    return JobCurve.model_construct(name=name, cap_w=curve.caps_w, throughput=curve.throughputs, draw_w=curve.draws_w)


def _flows(hall: Hall, devices: list[str]) -> NodeSums:
    """What each meter's channels carry while every feed is up. A node draws evenly from its cords."""
    tree, shares, other_w = hall.tree, [], []

    def share(node: str, device: str, line: int | None) -> float:
        wirings = (tree.wiring.get((path[0], node)) for path in tree.paths[node] if device in path)
        return sum(line_share(wiring, line) for wiring in wirings) / len(tree.paths[node])

    for name, line in product(devices, _CHANNELS):
        shares.append({node: share(node, name, line) for node in tree.nodes_under[name]})
        other_w.append(tree.other_w[name] * line_share(None, line))
    return NodeSums(shares, other_w, hall.nodes)
