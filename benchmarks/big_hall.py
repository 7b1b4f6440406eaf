"""An oversubscribed hall of eight-GPU nodes, for the benchmarks of dimmerd and the agent."""

import random
from dataclasses import dataclass

from slurm_power.config.types import TIERS, TierName
from slurm_power.wire.messages import Curtailments, GpuReport, Lease, PowerReport

NODES, JOBS, GPUS = 10_375, 5_000, 8
GPU_MAX_W, GPU_IDLE_W, NODE_W = 700, 70, 2_500
# Nodes under one device of each level, and the range of its budget as a share of their full draw.
LEVELS = (("msb", 768, 0.78, 0.86), ("sb", 192, 0.80, 0.90), ("rpp", 24, 0.78, 0.98), ("rack", 4, 0.82, 1.03))


def tree_toml(nodes: int, meter: str = "") -> str:
    rng = random.Random(1)
    tables = [f'[[hardware]]\nnodes = "n[0-{nodes - 1}]"\ngpus = {GPUS}\ngpu_max = {GPU_MAX_W}\noverhead = {NODE_W}']
    for depth, (kind, size, low, high) in enumerate(LEVELS):
        for first in range(0, nodes, size):
            count = min(size, nodes - first)
            budget_w = round(count * (GPUS * GPU_MAX_W + NODE_W) * rng.uniform(low, high))
            lines = ["[[device]]", f'name = "{kind}{first // size}"', f"budget = {budget_w}"]
            if depth:
                lines.append(f'parent = "{LEVELS[depth - 1][0]}{first // LEVELS[depth - 1][1]}"')
            lines.append(f'nodes = "n[{first}-{first + count - 1}]"' if kind == "rack" else meter)
            tables.append("\n".join(lines))
    return "\n".join(tables) + "\n"


@dataclass
class Node:
    """An agent that obeys at once."""

    name: str
    job_id: int = 0
    tier: TierName = "normal"
    curves: tuple[str, ...] = ("",)  # Its jobs get each in turn.
    wants_w: float = GPU_IDLE_W
    limit_w: int = 400
    has_lease: bool = False
    curtailments: Curtailments = Curtailments()  # noqa: RUF009 (it is frozen)

    _cached: tuple[object, tuple[GpuReport, ...]] = (None, ())

    def report(self, now_s: float) -> PowerReport:
        if (state := (self.job_id, self.limit_w, self.has_lease)) != self._cached[0]:
            self._cached = state, self._gpus()
        return PowerReport(node=self.name, sent_s=now_s, gpus=self._cached[1], curtailments=self.curtailments)

    def _gpus(self) -> tuple[GpuReport, ...]:
        return tuple(
            GpuReport(
                uuid=f"GPU-{self.name:0>8}-0000-0000-0000-{index:012}",
                job_ids=(self.job_id,) if self.job_id else (),
                tier=self.tier,
                mode="enforce",
                obeys=True,
                min_w=200,
                max_w=GPU_MAX_W,
                cap_w=GPU_MAX_W,
                lease_w=self.limit_w,
                limit_w=self.limit_w,
                draw_w=min(self.wants_w, self.limit_w) - index,
                has_lease=self.has_lease,
                curve=self.curves[self.job_id % len(self.curves)],
            )
            for index in range(GPUS)
        )

    def obey(self, lease: Lease) -> None:
        self.limit_w, self.has_lease = min(lease.limits_w.values()), True
        self.curtailments = max(self.curtailments, lease.curtailments, key=lambda held: held.revision)


def start_job(job_id: int, nodes: list[Node], rng: random.Random) -> None:
    tier, wants_w = rng.choices(TIERS, (2, 7, 1))[0], rng.choice((450, 600, GPU_MAX_W, GPU_MAX_W))
    for node in nodes:
        node.job_id, node.tier, node.wants_w = job_id, tier, wants_w


def place_jobs(nodes: list[Node], jobs: int, rng: random.Random) -> list[list[Node]]:
    """Many small jobs and a few large ones on 95% of the nodes. A third of the nodes are dealt out at random."""
    sizes = [1] * jobs
    for job in rng.choices(range(jobs), [1 / rank for rank in range(1, jobs + 1)], k=len(nodes) * 95 // 100 - jobs):
        sizes[job] += 1
    rng.shuffle(sizes)
    free, moved = nodes.copy(), rng.sample(range(len(nodes)), len(nodes) // 3)
    for here, there in zip(sorted(moved), moved, strict=True):
        free[here] = nodes[there]
    placed = [[free.pop() for _ in range(size)] for size in sizes]
    for job_id, held in enumerate(placed, 1):
        start_job(job_id, held, rng)
    return placed
