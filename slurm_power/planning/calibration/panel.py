"""What the meter is on: devices of the config, or a panel that the options describe. No I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from slurm_power.config.power import Device, Hardware
from slurm_power.config.schema import Config
from slurm_power.planning.calibration.compare import Comparison


class Gpus(NamedTuple):
    """For a site that has no config yet."""

    per_node: int
    max_w: float
    budget_w: float | None = None  # It needs `host_w`, since samples do not tell GPUs from their host.
    host_w: float | None = None


@dataclass(frozen=True)
class Panel:
    config: Config
    names: tuple[str, ...]  # one for each feed
    sampled: list[str]  # those of its nodes that have samples
    cap_w: float | None  # in force while they were taken; None for the safe cap
    described: Gpus | None = None  # if the config is made up
    has_supplies_overhead: bool = False  # The config's overhead came from the supplies that were sampled.
    found_w: int = 0  # other load that the meter showed, and that has been added to the config

    @property
    def name(self) -> str:
        return ",".join(self.names)


def described_panel(
    comparison: Comparison, name: str, nodes: int, gpus: Gpus, cap_w: float, *, has_supplies_overhead: bool
) -> Panel:
    """If no budget is given, today's cap is taken to fill it by the nodes' own figures."""
    names, gpus_w = [f"n{number}" for number in range(nodes)], gpus.per_node * cap_w
    overhead_w = max(0.0, comparison.peak_w / nodes - gpus_w) if gpus.host_w is None else gpus.host_w
    other_w = max(0.0, comparison.best.fixed_w)
    full_w = nodes * (gpus_w + overhead_w) + other_w
    budget_w = gpus.budget_w or math.ceil(full_w * 100 / Config().dimmer.trigger_percent)
    device = Device.model_validate(
        {"name": name, "budget": round(budget_w), "nodes": names, "other_load": math.floor(other_w)}
    )
    kind = Hardware.model_validate(
        {"nodes": names, "gpus": gpus.per_node, "gpu_max": round(gpus.max_w), "overhead": round(overhead_w, 3)}
    )
    return Panel(
        Config(device=(device,), hardware=(kind,)),
        (name,),
        names,
        cap_w,
        gpus,
        has_supplies_overhead or gpus.host_w is None,
    )
