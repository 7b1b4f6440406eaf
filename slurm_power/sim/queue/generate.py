"""Generates a history of training, inference and research jobs."""

from typing import NamedTuple

import numpy as np

from slurm_power.inputs.jobs.trace import Trace
from slurm_power.sim.queue.workload import Shape, usual_limit_s

JOBS, SHAPE, LOAD = 1000, Shape(nodes=8, gpus_per_node=8), 0.9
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


def generate(seed: int, jobs: int = JOBS, shape: Shape = SHAPE, load: float = LOAD) -> Trace:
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
    return Trace(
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
