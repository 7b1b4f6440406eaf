"""The jobs to replay: a trace that has been fitted to a cluster of a given shape."""

from dataclasses import dataclass

import numpy as np

from slurm_power.inputs.jobs.trace import Trace
from slurm_power.prioritizer.queue import Floats, Ints

# What a job with no time limit is given: the next of these at or above its run time.
LIMITS_H = (1, 4, 12, 24, 72, 168, 720)


@dataclass(frozen=True)
class Shape:
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True, kw_only=True)
class Requests:
    """What a scheduler knows of each job, in order of arrival."""

    submit_s: Floats
    limit_s: Floats
    gpus: Ints
    nodes: Ints
    user: Ints
    name: Ints
    array: Ints


@dataclass(frozen=True)
class Workload:
    shape: Shape
    requests: Requests
    run_s: Floats
    too_large: int  # jobs that were left out
    without_limit: int


def usual_limit_s(run_s: Floats) -> Floats:
    limits_s = np.array(LIMITS_H) * 3600.0
    next_s = limits_s.take(np.searchsorted(limits_s, run_s), mode="clip")
    limit_s: Floats = next_s * np.maximum(np.ceil(run_s / next_s), 1)
    return limit_s


def prepare(trace: Trace, shape: Shape) -> Workload:
    fits = trace.gpus <= shape.gpus
    gpus, run_s, limit_s = trace.gpus[fits], trace.run_s[fits], trace.limit_s[fits]
    fewest_nodes = -(-gpus // shape.gpus_per_node)
    requests = Requests(
        submit_s=trace.submit_s[fits],
        limit_s=np.where(np.isnan(limit_s), usual_limit_s(run_s), limit_s),
        gpus=gpus,
        nodes=np.clip(trace.nodes[fits], fewest_nodes, np.minimum(gpus, shape.nodes)),
        user=trace.user[fits],
        name=trace.name[fits],
        array=trace.array[fits],
    )
    return Workload(shape, requests, run_s, int((~fits).sum()), int(np.isnan(limit_s).sum()))
