"""Replays time-compressed traces on real Slurm, with and without the prioritizer, beside the simulator's forecast.

The traces are stretches of ITP 04, in `jobs` under $SAMPLE_DATA; arguments give others' first jobs. The simulator
gets the same trace, and one figure from the lab: the overhead of a job, measured before the replay.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import numpy as np

from slurm_power.inputs.jobs.read import read_trace
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.prioritizer.policies import POLICIES
from slurm_power.sim.queue.replay import SchedulerRules, replay
from slurm_power.sim.queue.results import waits_s
from slurm_power.sim.queue.workload import ClusterShape, Workload, prepare, usual_limit_s

TRACE = Path(os.environ.get("SAMPLE_DATA") or Path(__file__).parents[2] / "shared/data") / "jobs/itp_cluster04.csv.gz"
FIRST_JOBS, JOBS, SHAPE = (2000, 4000, 6000), 300, ClusterShape(nodes=4, gpus_per_node=8)
WORK_S, SPAN_S = 360, 240  # for which the jobs fill the cluster, and within which they come
TOLERANCE = 0.15
# Slurm's own clocks are compressed as far as they go.
SCHEDULER = "SchedulerParameters=bf_interval=1,bf_resolution=1,sched_interval=1,sched_min_interval=100000,"
OFF = '[[override]]\nparts = "prioritizer"\nmode = "off"\n'
starting, first_job_ids = threading.Lock(), count(100_000, 1000)


def compressed(first: int) -> Workload:
    """Jobs of up to one node and one day. Time limits go from hours to minutes only, since Slurm has none shorter."""
    trace = read_trace(TRACE)
    jobs = np.flatnonzero((trace.gpus <= SHAPE.gpus_per_node) & (trace.run_s <= 86_400))[first : first + JOBS]
    trace = replace(trace, **{key: value[jobs] for key, value in vars(trace).items() if isinstance(value, np.ndarray)})
    submit_s, by = trace.submit_s - trace.submit_s[0], (trace.gpus * trace.run_s).sum() / (SHAPE.gpus * WORK_S)
    times = {"submit_s": submit_s * SPAN_S / submit_s[-1], "run_s": np.round(trace.run_s / by, 1)}
    return prepare(replace(trace, **times, limit_s=usual_limit_s(trace.run_s) / 60), SHAPE)


@contextmanager
def lab_for(policy: str) -> Iterator[LabUser]:
    spec = LabSpec(nodes=SHAPE.nodes, gpus=SHAPE.gpus_per_node, has_tree=False, first_job_id=next(first_job_ids))
    with ExitStack() as stack:
        with starting:
            lab = stack.enter_context(
                cluster.running(Lab(Path(stack.enter_context(tempfile.TemporaryDirectory()))), spec)
            )
            user = LabUser(lab)
            lab.config_path.write_text(lab.config_path.read_text() + OFF * (policy == "backfill"))
            user.edit_slurm_conf(lambda conf: conf.replace("SchedulerParameters=", SCHEDULER))
            wait_for("the nodes", lambda: all(node.states == {"IDLE"} for node in user.slurm.nodes().values()), 60)
        yield user


def submit(user: LabUser, gpus: int, run_s: float, *options: str) -> int:
    return user.submit(f"--gres=gpu:{gpus}", *options, "--wrap", f"date +%s.%N; sleep {run_s}")


def started_at(user: LabUser, jobs: list[int]) -> list[float]:
    wait_for("an empty queue", lambda: not user.run("squeue", "--noheader"), 10 * SPAN_S, every_s=2)
    return [float(user.output(job).split()[0]) for job in jobs]


def overhead_s(user: LabUser) -> float:
    """From one job's start to the next's on the same node, less its run time."""
    runs_s = np.linspace(1, 2, 15).tolist()
    jobs = [submit(user, SHAPE.gpus_per_node, run_s, "--time=999", "-wn1") for run_s in runs_s]
    starts, runs_s = zip(*sorted(zip(started_at(user, jobs), runs_s, strict=True)), strict=True)
    return float(np.mean(np.diff(starts) - runs_s[:-1]))


def on_slurm(policy: str, workload: Workload) -> tuple[float, float]:
    """Return the lab's overhead, and the mean wait."""
    with lab_for(policy) as user:
        overhead, began_at, sent = overhead_s(user), time.time(), {}
        for job in range(JOBS):
            time.sleep(max(0, began_at + workload.submit_s[job] - time.time()))
            at, limit = time.time(), f"--time={workload.limit_s[job] / 60:.0f}"
            sent[submit(user, workload.gpus[job], workload.run_s[job], limit)] = at
        return overhead, statistics.mean(np.subtract(started_at(user, list(sent)), list(sent.values())))


def main() -> None:
    if not TRACE.exists():
        print("skipped: set SAMPLE_DATA to a folder that has jobs/itp_cluster04.csv.gz")
        return
    workloads = {first: compressed(first) for first in map(int, sys.argv[1:] or FIRST_JOBS)}
    cases = list(product(workloads, ("backfill", "balanced")))
    # A lab for each core. With more, jobs take seconds to launch, which the overhead measured beforehand does not show.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        measured = dict(zip(cases, pool.map(lambda case: on_slurm(case[1], workloads[case[0]]), cases), strict=True))
    print(f"{'FROM JOB':10}{'POLICY':10}{'OVERHEAD':>10}{'ON SLURM':>10}{'SIMULATED':>11}{'ERROR':>8}")
    errors = []
    for (first, name), (overhead, real_s) in measured.items():
        schedule = replay(workloads[first], POLICIES[name], SchedulerRules(backfill="slurm", overhead_s=overhead))
        forecast_s = waits_s(workloads[first], schedule).mean()
        errors.append(forecast_s / real_s - 1)
        print(f"{first:<10}{name:10}{overhead:8.2f} s{real_s:8.1f} s{forecast_s:9.1f} s{errors[-1]:+8.1%}")
    is_better = all(measured[first, "balanced"][1] < measured[first, "backfill"][1] for first in workloads)
    if not is_better or max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"missed: a lower mean wait with the prioritizer, and every forecast within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
