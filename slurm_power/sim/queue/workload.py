"""The jobs to replay: a trace that has been fitted to a cluster of a given shape."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.inputs.skipped import Skipped
from slurm_power.prioritizer.policies import Floats

# What a job with no time limit is given: the next of these at or above its run time.
LIMITS_H = (1, 4, 12, 24, 72, 168, 720)


@dataclass(frozen=True)
class ClusterShape:
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True, kw_only=True)
class Workload(JobTrace):
    """The jobs that fit, each with a time limit and a number of nodes."""

    shape: ClusterShape


def usual_limit_s(run_s: Floats) -> Floats:
    limits_s = np.array(LIMITS_H) * 3600.0
    next_s = limits_s.take(np.searchsorted(limits_s, run_s), mode="clip")
    limit_s: Floats = next_s * np.maximum(np.ceil(run_s / next_s), 1)
    return limit_s


def prepare(trace: JobTrace, shape: ClusterShape) -> Workload:
    fits = trace.gpus <= shape.gpus
    if not fits.any():
        problem = f"its smallest job needs {trace.gpus.min():,} GPUs, and the cluster has {shape.gpus:,}"
        raise SlurmPowerError(f"{trace.source}: {problem}; raise --nodes or --gpus-per-node")
    fields = dict(vars(trace))
    fields |= {key: value[fits] for key, value in vars(trace).items() if isinstance(value, np.ndarray)}
    gpus, limit_s = trace.gpus[fits], trace.limit_s[fits]
    fields["limit_s"] = np.where(np.isnan(limit_s), usual_limit_s(trace.run_s[fits]), limit_s)
    fields["nodes"] = np.clip(trace.nodes[fits], -(-gpus // shape.gpus_per_node), np.minimum(gpus, shape.nodes))
    if too_large := int((~fits).sum()):
        why, example = f"need more than the cluster's {shape.gpus:,} GPUs", f"the largest needs {trace.gpus.max():,}"
        fields["skipped"] = [*trace.skipped, Skipped(why, too_large, example)]
    if unlimited := np.isnan(limit_s).sum():
        limit = f"the next of {', '.join(map(str, LIMITS_H))} hours at or above its run time"
        fields["notes"] = [*trace.notes, f"{unlimited:,} jobs have no time limit, so each got {limit}."]
    return Workload(shape=shape, **fields)


JOBS, SHAPE, LOAD = 1000, ClusterShape(nodes=8, gpus_per_node=8), 0.9
_PROJECTS_EACH = 12
# Standard deviations of the logarithm of a run time: between projects, and within one.
_BETWEEN, _WITHIN = 0.8, 0.5


class JobKind(NamedTuple):
    share: float  # of the submissions
    gpus: tuple[int, ...]  # each as likely
    median_s: float
    most_tasks: int  # in one submission, as a job array


JOB_KINDS = {
    "training": JobKind(0.35, (4, 8, 8, 16, 32), 7200, 1),
    "inference": JobKind(0.40, (1, 1, 2), 900, 1),
    "research": JobKind(0.25, (1, 1, 2, 4), 1800, 5),
}


def generate(seed: int, jobs: int = JOBS, shape: ClusterShape = SHAPE, load: float = LOAD) -> JobTrace:
    """Submissions come at random, at the rate that asks for `load` of the cluster. Each project is one user's."""
    rng = np.random.default_rng(seed)
    projects = [kind for kind in JOB_KINDS.values() for _ in range(_PROJECTS_EACH)]
    gpus = np.minimum([rng.choice(kind.gpus) for kind in projects], shape.gpus)
    median_s = np.array([kind.median_s for kind in projects]) * rng.lognormal(0, _BETWEEN, len(projects))
    sent = rng.choice(len(projects), jobs, p=[kind.share / _PROJECTS_EACH for kind in projects])
    tasks = rng.integers(1, np.array([kind.most_tasks for kind in projects])[sent] + 1)
    submission = np.repeat(np.arange(jobs), tasks)[:jobs]
    project = sent[submission]
    run_s = np.ceil(median_s[project] * rng.lognormal(0, _WITHIN, jobs))
    # A project asks for the same time limit for all its jobs, and the few that would pass it are cut off.
    limit_s = usual_limit_s(3 * median_s)[project]
    run_s = np.minimum(run_s, limit_s)
    span_s = (gpus[project] * run_s).sum() / (load * shape.gpus)
    submit_s = np.sort(np.floor(rng.uniform(0, span_s, submission[-1] + 1)))[submission]
    return JobTrace(
        source="generated",
        layout="generated",
        submit_s=submit_s - submit_s[0],
        run_s=run_s,
        limit_s=limit_s,
        gpus=gpus[project],
        nodes=np.zeros(jobs, np.int64),
        user=project,
        name=project,
        array=np.where(tasks[submission] > 1, submission, -1),
    )
