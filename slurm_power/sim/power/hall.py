"""The hall that the twin runs, and its jobs. They are scheduled beforehand, so every strategy runs the same ones."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from slurm_power.config.schema import Config
from slurm_power.config.tree import line_share
from slurm_power.curves.curve import Floats
from slurm_power.errors import SlurmPowerError

Ints = NDArray[np.intp]

MAX_GPUS = 20_000
IDLE_SHARE = 0.1  # of a GPU's maximum
_IDLE_OVERHEAD_SHARE = 0.8  # of a node's `overhead`, which it reaches under full load

_BOARDS_KW = {"sb1": 290, "sb2": 280}
_PANELS_KW = (78, 66, 84, 72, 70, 86, 64, 80)  # four on each board, with 12 nodes each


def example_config() -> Config:
    """96 nodes of eight H100s, which could draw 710 kW. Each level's children add up to more than their parent."""
    devices: list[dict[str, object]] = [{"name": "msb", "budget": "550kW"}]
    devices += [{"name": name, "parent": "msb", "budget": f"{kw}kW"} for name, kw in _BOARDS_KW.items()]
    for i, kw in enumerate(_PANELS_KW):
        nodes = f"gpu[{12 * i + 1:02}-{12 * i + 12:02}]"
        devices.append({"name": f"rpp{i + 1}", "parent": f"sb{i // 4 + 1}", "budget": f"{kw}kW", "nodes": nodes})
    for device in devices:
        device["meter"] = {"type": "redfish", "url": f"https://{device['name']}.invalid/redfish/v1"}
    hardware = {"nodes": "gpu[01-96]", "gpus": 8, "gpu_min": "200W", "gpu_max": "700W", "overhead": "1800W"}
    return Config.model_validate({"device": devices, "hardware": [hardware]})


class NodeSums:
    """Weighted sums of the nodes' draw, each with a constant load on top."""

    def __init__(self, shares: Sequence[Mapping[str, float]], other_w: Iterable[float], nodes: Sequence[str]) -> None:
        position = {node: i for i, node in enumerate(nodes)}
        self.rows = np.repeat(np.arange(len(shares)), [len(row) for row in shares])
        self.nodes = np.array([position[node] for row in shares for node in row], dtype=np.intp)
        self.shares = np.array([share for row in shares for share in row.values()], dtype=float)
        self.other_w: Floats = np.array(list(other_w), dtype=float)

    def of_nodes(self, by_node: Floats) -> Floats:
        return np.bincount(self.rows, self.shares * by_node[self.nodes], len(self.other_w)).astype(float)

    def total_w(self, node_w: Floats) -> Floats:
        return self.of_nodes(node_w) + self.other_w


class Hall:
    """Only the tree and dimmerd's settings are taken from the site: every node is enforced, and no job has a cap."""

    def __init__(self, site: Config, name: str = "the config") -> None:
        dimmer = site.dimmer.model_copy(update={"curve": ()})
        self.config = config = Config(
            mode="enforce", device=site.device, hardware=site.hardware, dimmer=dimmer, agent=site.agent
        )
        self.tree = tree = config.tree
        self.nodes = list(tree.paths)
        kinds = [tree.hardware[node] for node in self.nodes]
        self.gpus = np.array([kind.gpus for kind in kinds], dtype=float)
        if not (gpus := self.gpus.sum()):
            raise SlurmPowerError(f"{name} has no [[device]] with GPU nodes; add them as docs/power.md shows")
        if gpus > MAX_GPUS:
            raise SlurmPowerError(f"{name} has {gpus:,.0f} GPUs, and the twin takes {MAX_GPUS:,}; give it one branch")
        self.max_w = np.array([kind.gpu_max for kind in kinds])
        self.idle_w = self.max_w * IDLE_SHARE
        self.min_w = np.maximum([kind.gpu_min for kind in kinds], self.idle_w)
        self._overhead_w: Floats = np.array([kind.overhead for kind in kinds])
        safe_w = config.safe_caps_w()
        self.safe_cap_w = np.array([safe_w[node] for node in self.nodes], dtype=float)

        self.ratings = ratings = tree.ratings
        self.budget_w = np.array([rating.budget_w({}) for rating in ratings])
        self.target_w = self.budget_w * config.dimmer.trigger_percent / 100
        other_w = (tree.other_w[rating.device.name] * line_share(None, rating.line) for rating in ratings)
        self.loads = NodeSums([rating.shares for rating in ratings], other_w, self.nodes)

    def partitions(self) -> list[Ints]:
        """The nodes of each GPU model. A job keeps to one."""
        models = np.column_stack([self.gpus, self.min_w, self.max_w])
        return [np.flatnonzero((models == model).all(axis=1)) for model in np.unique(models, axis=0) if model[0]]

    def overhead_w(self, load: Floats) -> Floats:
        return self._overhead_w * (_IDLE_OVERHEAD_SHARE + (1 - _IDLE_OVERHEAD_SHARE) * load)
