"""The config's tables for the power tree and for dimmerd."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from slurm_power.config.caps import JobSelector
from slurm_power.config.meters import Meter
from slurm_power.config.types import (
    Count,
    Hosts,
    HostSet,
    Name,
    Number,
    PositiveCount,
    PositiveWatts,
    Seconds,
    Section,
    TierName,
    Watts,
    WattsOrPercent,
)
from slurm_power.slurm import hostlist
from slurm_power.units import Amount

MAX_CURVES = 1000
MAX_POINTS = 200
MAX_NAME = 64  # Each GPU's report carries it.
# No GPU averages this many times its cap, so such a figure is a node's, or in another unit.
_MOST_DRAW = 1.5


def _rounded(value: Any) -> Any:
    """A measured figure may be pasted with more digits than a power can have."""
    return round(value, 3) if isinstance(value, float) else value


_Powers = tuple[Annotated[PositiveWatts, BeforeValidator(_rounded)], ...]


class JobCurve(JobSelector):
    """[A curve](power.md#sharing) of throughput against cap, for the jobs that it matches.

    A job must match each of `partition`, `qos` and `account` that is given. If several curves match, the last is used.
    """

    name: Name = Field(max_length=MAX_NAME, description="The curve's name, which events use.")
    nodes: HostSet | None = Field(
        None, description="The nodes that the curve applies to. Use this where two GPU models have the same maximum."
    )
    gpu_max: PositiveWatts | None = Field(
        None,
        description="The curve applies only to GPUs with this maximum limit. The default is the highest value in "
        "`cap_w`.",
    )
    cap_w: _Powers = Field(description="The caps at which the job was measured, in watts.")
    throughput: tuple[Number, ...] = Field(description="The job's throughput at each cap, as a rate in any unit.")
    draw_w: _Powers | None = Field(
        None,
        description="The average draw of one GPU at each cap, in watts. Without it, a GPU is taken to draw its whole "
        "cap.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not 2 <= len(self.cap_w) <= MAX_POINTS:
            raise ValueError(f"give 2 to {MAX_POINTS} figures in cap_w, not {len(self.cap_w)}")
        for key, figures in (("throughput", self.throughput), ("draw_w", self.draw_w)):
            if figures is not None and len(figures) != len(self.cap_w):
                raise ValueError(f"cap_w has {len(self.cap_w)} figures and {key} {len(figures)}; give one for each cap")
        if len(set(self.cap_w)) < len(self.cap_w):
            raise ValueError(f"cap_w has {max(self.cap_w, key=self.cap_w.count):g} twice; keep one figure for each cap")
        if max(self.cap_w) > self.max_w:
            raise ValueError(f"cap_w has {max(self.cap_w):g}, above gpu_max ({self.max_w:g}W); correct one of them")
        (_, slowest, _), *_, (_, fastest, _) = points = self.points
        if fastest < slowest:
            raise ValueError(f"throughput falls from {slowest:g} to {fastest:g} as caps rise; give a rate, not a time")
        for cap_w, _, draw_w in points:
            if draw_w > _MOST_DRAW * cap_w:
                raise ValueError(f"draw_w is {draw_w:g} under a cap of {cap_w:g}; give the watts of one GPU")
        return self

    @property
    def points(self) -> list[tuple[float, float, float]]:
        """Cap, throughput and draw, from the lowest cap up."""
        return sorted(zip(self.cap_w, self.throughput, self.draw_w or self.cap_w, strict=True))

    @property
    def max_w(self) -> float:
        return self.gpu_max or max(self.cap_w)

    def is_for(self, gpu_max_w: float) -> bool:
        return abs(gpu_max_w - self.max_w) < 1  # NVML's figure is in whole watts.

    def suits(self, node: str, gpu_max_w: float) -> bool:
        return self.is_for(gpu_max_w) and (not self.nodes or node in self.nodes)

    def toml(self) -> str:
        """The curve as lines for the config."""
        import tomlkit  # The agent reads curves, and must not pay for a writer.

        table: dict[str, Any] = {"name": self.name} | {key: value for key, value in self if value is not None}
        if self.nodes:
            table["nodes"] = hostlist.fold(self.nodes)
        if self.gpu_max:
            table["gpu_max"] = f"{self.gpu_max:g}W"
        for key in table.keys() & {"cap_w", "throughput", "draw_w"}:
            table[key] = [tomlkit.value(f"{figure:.6g}") for figure in table[key]]
        return tomlkit.dumps({"dimmer": {"curve": [table]}})


def _are_distinct(curves: Sequence[JobCurve]) -> Sequence[JobCurve]:
    if len(curves) > MAX_CURVES:
        raise ValueError(f"{len(curves)} curves are more than the {MAX_CURVES} allowed; let like workloads share one")
    for name, times in Counter(curve.name for curve in curves).items():
        if times > 1:
            raise ValueError(f"{times} curves are named {name}; rename or remove all but one")
    return curves


# The figures are in the config itself, so that a standby has the same ones, and an edit is a reload like any other.
JobCurves = Annotated[tuple[JobCurve, ...], AfterValidator(_are_distinct)]


LINES = ("L1", "L2", "L3")
POWER_FACTOR = 0.95
# Power supplies err by some percent. Anything beyond this is a wrong unit, or the wrong nodes.
LEAST_CORRECTION, MOST_CORRECTION = 0.8, 1.25


def _wiring(value: Any) -> Any:
    return "-".join(sorted(value.upper().replace(" ", "").split("-"))) if isinstance(value, str) else value


Wiring = Annotated[Literal["L1", "L2", "L3", "L1-L2", "L2-L3", "L1-L3"], BeforeValidator(_wiring)]


def phase_w(amps: float, volts: float, power_factor: float) -> float:
    """What one phase carries at this current. `volts` is between two lines."""
    return amps * volts / math.sqrt(3) * power_factor


class Device(Section):
    """A panel, switchboard, rack or anything else that has a power budget. See [the power tree](../power.md)."""

    name: Name = Field(description="The device's name, which events and `slurm-power curtail` use.")
    budget: PositiveWatts = Field(
        description="The most power that the device may carry continuously. If you give `amps` and `volts`, you may "
        "leave this out."
    )
    parent: Name | None = Field(None, description="The name of the device that feeds this one.")
    nodes: Hosts = Field((), description="The nodes that are plugged directly into this device, as a hostlist.")
    other_load: Watts = Field(
        0,
        description="The most power that this device supplies to anything other than its nodes and its child devices.",
    )
    feed: Name | None = Field(
        None,
        description="The feed that the device is on, such as `A` or `B`. Its child devices inherit it. A node may be "
        "listed under one device of each feed.",
    )
    amps: Number | None = Field(
        None, description="The most current that each of the device's three phases may carry continuously."
    )
    volts: Number | None = Field(
        None, description="The voltage between two lines, such as 208 or 415. It is required with `amps`."
    )
    power_factor: Number = Field(
        POWER_FACTOR, le=1, description="The watts per volt-amp with which `amps` is converted to power."
    )
    phases: dict[Wiring, Hosts] = Field(
        {},
        description="The wiring of those of its `nodes` that are not balanced over all three phases, such as `{ L1 = "
        '"n[1-4]", L2-L3 = "n5" }`.',
    )
    correction: Number | None = Field(
        None,
        ge=LEAST_CORRECTION,
        le=MOST_CORRECTION,
        description="The true watts for each watt that the device's nodes report, from 0.8 to 1.25. "
        "[Calibration](../planning.md) measures it.",
    )
    meter_sums_nodes: bool = Field(
        False,
        description="Set this if the meter only adds up the nodes' own power supply readings. `correction` and "
        "`other_load` are then applied to what it reads.",
    )
    meter: Meter | None = None

    @model_validator(mode="before")
    @classmethod
    def _budget_from_amps(cls, table: Any) -> Any:
        if isinstance(table, dict) and "budget" not in table and "amps" in table:
            watts = 1.0  # Stands in while amps or volts is wrong, so that only the real mistake is reported.
            with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
                figures = (table["amps"], table["volts"], table.get("power_factor", POWER_FACTOR))
                watts = min(max(1, round(3 * phase_w(*map(float, figures)))), 1e11)
            return table | {"budget": int(watts)}
        return table

    @field_validator("phases", mode="before")
    @classmethod
    def _has_each_wiring_once(cls, table: Any) -> Any:
        wirings = [_wiring(key) for key in table] if isinstance(table, dict) else []
        if len(set(wirings)) < len(wirings):
            raise ValueError(f"{max(wirings, key=wirings.count)} is given twice, in two spellings; join their nodes")
        return table

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.amps is None) != (self.volts is None):
            raise ValueError("amps and volts go together; add the other")
        if self.meter_sums_nodes and not self.meter:
            raise ValueError("meter_sums_nodes describes a meter, and there is none; add it, or remove the key")
        wired = [node for nodes in self.phases.values() for node in nodes]
        if unlisted := set(wired) - set(self.nodes):
            raise ValueError(f"phases has {hostlist.fold(unlisted)}, which is not in nodes; add it there")
        if len(set(wired)) < len(wired):
            raise ValueError(f"phases has {Counter(wired).most_common(1)[0][0]} twice; for two lines write L1-L2")
        return self


class Hardware(Section):
    """What one kind of node can draw. Safe caps are worked out from it, so every node in the power tree needs one."""

    nodes: Hosts = Field(description="The nodes of this kind, as a hostlist.")
    gpus: Count = Field(description="The number of GPUs in each node.")
    gpu_max: PositiveWatts = Field(description="The highest power limit that one GPU accepts.")
    gpu_min: Watts = Field(
        0, description="The lowest power limit that one GPU accepts, as `nvidia-smi -q -d POWER` shows it."
    )
    overhead: Watts = Field(description="The most power that one node draws for everything except its GPUs.")

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.gpu_min > self.gpu_max:
            raise ValueError(f"gpu_min ({self.gpu_min:g}W) is above gpu_max ({self.gpu_max:g}W); swap them")
        return self


class Dimmer(Section):
    """The settings of dimmerd. It does nothing unless the config has a `[[device]]`."""

    interval_s: Seconds = Field(3, description="The time between dimmerd's regular decisions.")
    window_s: Seconds = Field(
        7, description="The time over which a device's draw is averaged. It must be at least `interval_s`."
    )
    trigger_percent: Number = Field(
        97,
        le=100,
        description="dimmerd starts to lower caps when a device's average draw reaches this percentage of its budget.",
    )
    lease_s: Seconds = Field(
        9,
        description="How long a node keeps a cap from dimmerd before it falls back to its safe cap. It must be at "
        "least three times `interval_s`.",
    )
    floor: WattsOrPercent = Field(
        Amount(200),
        description="The lowest cap that dimmerd gives a job, in watts or as a percentage of the GPU's maximum.",
    )
    normal_floor: WattsOrPercent | None = Field(
        None, description="A higher floor for jobs in the `normal` and `critical` tiers."
    )
    critical_floor: WattsOrPercent | None = Field(None, description="A higher floor for jobs in the `critical` tier.")
    critical_from_gpus: PositiveCount | None = Field(
        None, description="A `normal` job with at least this many GPUs is dimmed as if it were `critical`."
    )
    flexible_up_to_gpus: PositiveCount | None = Field(
        None, description="A `normal` job with at most this many GPUs is dimmed as if it were `flexible`."
    )
    raise_w_per_s: Number = Field(
        10, description="How fast a dimmed job's cap rises again, in watts per second for each GPU."
    )
    memory_s: Seconds = Field(
        30,
        description="dimmerd reserves each job's peak draw, and remembers a peak for between one and two times this "
        "long.",
    )
    dip_s: Seconds = Field(
        180,
        description="A job draws less while it starts or writes a checkpoint. dimmerd reserves its usual power for up"
        " to this long.",
    )
    below_floors: bool = Field(
        False,
        description="If a device is over its budget with every job at its floor, dimmerd lowers caps further, as far "
        "as the GPUs' minimum.",
    )
    requeue_flexible: bool = Field(
        False,
        description="If a device stays over its budget with every cap as low as it may go, dimmerd requeues its "
        "newest `flexible` jobs.",
    )
    max_requeues_per_minute: PositiveCount = Field(
        5, description="The most jobs that `requeue_flexible` requeues in one minute."
    )
    curve_floor_percent: Number = Field(
        75,
        le=100,
        description="A job with a curve keeps at least this percentage of the cap that it would get without one.",
    )
    curve: JobCurves = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.lease_s < 3 * self.interval_s:
            raise ValueError(f"lease_s ({self.lease_s:g}) is too short; make it at least {3 * self.interval_s:g}")
        if self.window_s < self.interval_s:
            raise ValueError(f"window_s ({self.window_s:g}) is shorter than interval_s; lengthen it")
        if (self.flexible_up_to_gpus or 0) >= (self.critical_from_gpus or math.inf):
            raise ValueError("a job could be in two tiers; lower flexible_up_to_gpus to below critical_from_gpus")
        return self

    def floors(self, tier: TierName) -> list[Amount]:
        """The floors that apply to a tier. The highest of them holds."""
        above = {"flexible": (), "normal": (self.normal_floor,), "critical": (self.normal_floor, self.critical_floor)}
        return [self.floor, *filter(None, above[tier])]

    def floor_w(self, tier: TierName, max_w: float) -> float:
        return min(max_w, max(floor.watts(max_w) for floor in self.floors(tier)))
