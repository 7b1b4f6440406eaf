"""The config's throughput curves, and the jobs that each applies to.

The figures are in the config itself, so that a standby has the same ones, and an edit is a reload like any other.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from slurm_power.config.caps import JobSelector
from slurm_power.config.types import HostSet, Name, Number, PositiveWatts
from slurm_power.slurm import hostlist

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
