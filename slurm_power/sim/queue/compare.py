"""Replays the same jobs under several policies, and measures what each schedule was like."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.jobs.trace import Skipped, Trace
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.prioritizer.queue import Floats
from slurm_power.sim.queue.metrics import Metrics, average, measure, waits_s
from slurm_power.sim.queue.replay import Rules, replay
from slurm_power.sim.queue.workload import LIMITS_H, Shape, Workload, prepare


@dataclass(frozen=True)
class Comparison:
    policies: list[Metrics]
    waits_s: dict[str, Floats]  # by policy, for the first trace
    load: float | None  # None if all jobs came at once
    skipped: list[Skipped]
    notes: list[str]


def _load(workload: Workload) -> float | None:
    requests = workload.requests
    span_s = float(requests.submit_s[-1] - requests.submit_s[0])
    return float((requests.gpus * workload.run_s).sum()) / (workload.shape.gpus * span_s) if span_s else None


def _notes(workload: Workload) -> Iterator[str]:
    if workload.without_limit:
        hours = ", ".join(map(str, LIMITS_H[:-1]))
        yield (
            f"{workload.without_limit:,} jobs have no time limit, so each got the next of {hours} and "
            f"{LIMITS_H[-1]} hours at or above its run time."
        )
    if (load := _load(workload)) and load > 1:
        yield f"The jobs ask for {load:.0%} of the cluster, so waits grow with the trace's length; is --nodes right?"


def _prepared(trace: Trace, shape: Shape) -> Workload:
    if trace.gpus.min() > shape.gpus:
        raise SlurmPowerError(
            f"{trace.source}: its smallest job needs {trace.gpus.min():,} GPUs, and the cluster has {shape.gpus:,}; "
            "raise --nodes or --gpus-per-node"
        )
    return prepare(trace, shape)


def compare(
    traces: Sequence[Trace], shape: Shape, names: Sequence[str], rules: Rules, progress: Callable[[int], None]
) -> Comparison:
    """Figures are means over the traces. `progress` is as for `replay`."""
    workloads = [_prepared(trace, shape) for trace in traces]
    policies = []
    first_waits_s: dict[str, Floats] = {}
    for name in names:
        runs = []
        for workload in workloads:
            schedule = replay(workload, POLICIES[name], rules, progress)
            progress(workload.too_large)
            runs.append(measure(workload, schedule))
            first_waits_s.setdefault(name, waits_s(workload, schedule))
        policies.append({"name": name, **average(runs)})
    trace, workload = traces[0], workloads[0]
    largest = f"the largest needs {trace.gpus.max():,}"
    too_large = Skipped(f"need more than the cluster's {shape.gpus:,} GPUs", workload.too_large, largest)
    skipped = [*trace.skipped, too_large] if too_large.count else trace.skipped
    return Comparison(policies, first_waits_s, _load(workload), skipped, [*trace.notes, *_notes(workload)])
