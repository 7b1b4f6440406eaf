"""The hall that the twin runs, and its jobs. They are scheduled beforehand, so every strategy runs the same ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slurm_power.config.schema import Config
from slurm_power.config.tree import line_share
from slurm_power.curves.curve import Curve, Floats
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


# Gives a job's load: for each second, the share of the time in which its GPUs compute. It takes the number of seconds,
# and what the job's nodes draw when idle as a share of what they draw at full load with no cap.
LoadPattern = Callable[[np.random.Generator, int, float], Floats]


def training_load(rng: np.random.Generator, seconds: int, idle_share: float) -> Floats:
    """The figures follow the MLPerf Training power logs; docs/reference/methods.md says which comes from where."""

    def dip(every_s: tuple[float, float], for_s: tuple[float, float], depth: tuple[float, float]) -> Floats:
        period_s, length_s = rng.uniform(*every_s), rng.uniform(*for_s)
        rounds, into_s = np.divmod(np.arange(seconds) + rng.uniform(0, period_s), period_s)
        return np.where(into_s < length_s, rng.uniform(*depth, int(rounds[-1]) + 1)[rounds.astype(int)], 0)

    gradient_exchanges = dip(every_s=(8, 14), for_s=(2, 3), depth=(0.06, 0.16))
    evaluations = dip(every_s=(100, 200), for_s=(10, 16), depth=(0.09, 0.16))
    checkpoints = dip(every_s=(300, 900), for_s=(10, 20), depth=(1, 1))
    power = 1 - np.maximum.reduce([gradient_exchanges, evaluations, checkpoints]) - abs(rng.normal(0, 0.01, seconds))
    return load_for(power, idle_share)


def load_for(power: Floats, idle_share: float) -> Floats:
    """The load at which a node with no cap draws this share of its most."""
    return np.clip((power - idle_share) / max(1 - idle_share, 1e-9), 0, 1)


_SIZES = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256, 512])  # in nodes
_RUN_S = (600, 2400)
_SHORTEST_BACKFILL_S = 120
_LAUNCH_S = (5, 60)  # epilog, scheduler and prolog
_LOADING_S = (10, 40)
_WARM_UP_S = 3600  # so that the first second already finds a hall that has been in use


@dataclass(frozen=True, eq=False)
class ScheduledJob:
    nodes: Ints
    start_s: int
    load: Floats  # for each second that it runs
    curve: Curve  # of its GPUs' model

    @property
    def end_s(self) -> int:
        return self.start_s + len(self.load)


@dataclass(frozen=True, eq=False)
class JobsInSecond:
    """By node: the position of its job in the schedule, or -1; and that job's load."""

    time_s: int
    job: Ints
    load: Floats


def jobs_by_second(hall: Hall, jobs: Sequence[ScheduledJob], duration_s: int) -> Iterator[JobsInSecond]:
    changes_s = {0, *(job.start_s for job in jobs), *(job.end_s for job in jobs)}
    loads = np.concatenate([*(job.load for job in jobs), [0.0]])
    offsets = np.cumsum([0, *(len(job.load) for job in jobs)]) - [*(job.start_s for job in jobs), 0]
    for time_s in range(duration_s):
        if time_s in changes_s:
            running = np.full(len(hall.nodes), -1)
            for i, job in enumerate(jobs):
                if job.start_s <= time_s < job.end_s:
                    running[job.nodes] = i
        yield JobsInSecond(time_s, running, loads[np.where(running < 0, -1, offsets[running] + time_s)])


def schedule(
    hall: Hall, curves: Sequence[Curve], load: LoadPattern, duration_s: int, rng: np.random.Generator
) -> list[ScheduledJob]:
    jobs, idle_w = [], hall.overhead_w(np.zeros(1)) + hall.gpus * hall.idle_w
    for partition in hall.partitions():
        for nodes, start_s, end_s in _bookings(partition, duration_s, rng):
            if end_s > 0 and start_s < duration_s:
                curve = curves[int(rng.integers(len(curves)))].scaled_to(hall.max_w[nodes[0]])
                full_w = hall.overhead_w(np.ones(1)) + hall.gpus * curve.draws_w[-1]
                seconds = load(rng, end_s - start_s, float(idle_w[nodes].sum() / full_w[nodes].sum()))
                seconds[: rng.integers(*_LOADING_S)] = 0
                jobs.append(ScheduledJob(nodes, start_s, seconds, curve))
    return sorted(jobs, key=lambda job: job.start_s)


def _bookings(partition: Ints, duration_s: int, rng: np.random.Generator) -> Iterator[tuple[Ints, int, int]]:
    """First come, first served, with backfill. Nodes stand idle while a large job waits for the last of them."""
    free_s = np.full(len(partition), -_WARM_UP_S)
    while free_s.min() < duration_s:
        chosen = np.argsort(free_s, kind="stable")[: job_size(partition, rng)]
        start_s = int(free_s[chosen].max() + rng.integers(*_LAUNCH_S))
        for since_s in np.unique(free_s[chosen]):
            filler_s = int(since_s + rng.integers(*_LAUNCH_S))
            if start_s - filler_s > _SHORTEST_BACKFILL_S + _LAUNCH_S[1]:
                end_s = start_s - int(rng.integers(*_LAUNCH_S))
                yield partition[chosen[free_s[chosen] == since_s]], filler_s, end_s
        free_s[chosen] = end_s = start_s + int(rng.integers(*_RUN_S))
        yield partition[chosen], start_s, end_s


def job_size(partition: Ints, rng: np.random.Generator) -> int:
    return int(rng.choice(_SIZES[: np.searchsorted(_SIZES, max(1, len(partition) / 3), side="right")]))
