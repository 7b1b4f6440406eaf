"""Times a job's way from a fault to running again on real Slurm, with its default timeouts, beside the stock way.

Each case has a lab of its own with three nodes: two for the job, and a spare. The job starts a task on each with
srun, and one of those ends the clock by printing the time. Name `ours` or `stock` to run one half.
"""

import re
import shlex
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

from slurm_power.lab import cluster, faults
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.lab.services import service_names
from slurm_power.slurm.records import Job

RUNS, STOCK_RUNS, IN_A_ROW = 10, 3, 50
WORST_S = 90
TARGETS_S = {"fatal Xid": 6, "ignores SIGTERM": 40, "frozen node": 30}
HEALTH_CHECK_S, TUNED_DELAY_S, RIVAL_S = 30, 10, 240
SHAPE = ("-N2", "--gres=gpu:1")
# One job and one node meet more faults here than any brake would allow.
NO_BRAKES = "".join(
    f"{key} = 1000\n" for key in ("max_drains", "max_downs", "max_requeues", "max_nodes_per_job", "max_strikes")
)
HEALTH_CHECK = """#!/bin/sh
export SLURM_CONF={lab.slurm_conf} PATH={path}
grep -q "NVRM: Xid.*: 79," {lab.folder}/nodes/$SLURMD_NODENAME/kernel.log || exit 0
scontrol update NodeName=$SLURMD_NODENAME State=DRAIN Reason=xid79
squeue -h -t running -w $SLURMD_NODENAME -o %i | xargs -r scontrol requeue
"""
starting = threading.Lock()


class Case(NamedTuple):
    fault: str
    is_queue_full: bool

    def __str__(self) -> str:
        return self.fault + ", full queue" * self.is_queue_full


@contextmanager
def lab_for(way: str, number: int) -> Iterator[LabUser]:
    spec = LabSpec(
        nodes=3, gpus=1, has_tree=False, mode="enforce" if way == "ours" else "off", first_job_id=1000 * number
    )
    with ExitStack() as stack:
        with starting:
            lab = stack.enter_context(
                cluster.running(Lab(Path(stack.enter_context(tempfile.TemporaryDirectory()))), spec)
            )
            user = LabUser(lab)
            if way == "ours":
                lab.config_path.write_text(
                    lab.config_path.read_text().replace("[watchdog]\n", f"[watchdog]\n{NO_BRAKES}")
                )
                wait_for("the reload", lambda: "reloaded" in (lab.logs / "watchdog.log").read_text(), 60)
            else:
                make_stock(user, is_tuned=way == "tuned")
        yield user


def make_stock(user: LabUser, *, is_tuned: bool) -> None:
    lab = user.lab
    for name in service_names(lab):
        if not name.startswith(("slurm", "munge")):
            cluster.ask_service_manager(lab, "kill", name)
    check = lab.etc / "health-check"
    check.write_text(HEALTH_CHECK.format(lab=lab, path=user.environment["PATH"]))
    check.chmod(0o755)

    def edit(conf: str) -> str:
        conf = re.sub(r"(?m)^(Prolog|Epilog|JobSubmitPlugins)=.*\n", "", conf)
        conf = conf.replace("AuthInfo=", f"AuthInfo=cred_expire={TUNED_DELAY_S},") if is_tuned else conf
        return f"{conf}HealthCheckProgram={check}\nHealthCheckInterval={HEALTH_CHECK_S}\n"

    user.edit_slurm_conf(edit)
    wait_for("the nodes", lambda: all(node.states == {"IDLE"} for node in user.slurm.nodes().values()), 60)


def starts(user: LabUser, job_id: int) -> list[float]:
    return [float(at) for at in re.findall(r"(?m)^running ([\d.]+)$", user.output(job_id))]


def start_job(user: LabUser, case: Case) -> int:
    deaf = "trap '' TERM; " * (case.fault == "ignores SIGTERM")
    task = f"{deaf}[ $SLURM_PROCID = 1 ] && date '+running %s.%N'; sleep 3600"
    job_id = user.submit(*SHAPE, "--time=10:00:00", "--wrap", f"{deaf}srun sh -c {shlex.quote(task)}")
    wait_for("the job", lambda: starts(user, job_id), 120)
    for _ in range(20 * case.is_queue_full):
        user.submit(*SHAPE, "--time=5", "--wrap", f"sleep {RIVAL_S}")
    return job_id


def strike(user: LabUser, case: Case, job_id: int, run: int) -> tuple[str, float]:
    """Break the node that runs the job's script, or in turn its other. Return it, and the seconds until it runs."""
    node, before, began_at = user.status(job_id).nodes[run % 2], len(starts(user, job_id)), time.time()
    faults.inject(user.lab, node, "freeze" if case.fault == "frozen node" else "xid79")
    (again_at,) = wait_for("the restart", lambda: starts(user, job_id)[before:], 30 * RIVAL_S, every_s=0.25)
    return node, again_at - began_at


def mend(user: LabUser, node: str) -> None:
    faults.repair(user.lab, node)
    wait_for("its release", lambda: user.attempt("slurm-power", "release", node).returncode == 0, 120, every_s=1)
    wait_for("the node", lambda: not user.slurm.nodes([node])[node].states & {"DOWN", "NOT_RESPONDING"}, 120)
    wait_for(
        "its agent", lambda: '"is_checked": true' in user.run("slurm-power", "node", node, "--json"), 120, every_s=1
    )


def running(user: LabUser, job_id: int) -> Job | None:
    job = user.status(job_id)
    has_step = job.state == "RUNNING" and f"{job_id}.0" in user.run("squeue", "--steps", "--noheader", "--format=%i")
    return job if has_step else None


def time_ours(case: Case, number: int, runs: int) -> list[float]:
    """One job through all the runs, so a restart that loses it ends the benchmark."""
    with lab_for("ours", number) as user:
        job_id, times_s = start_job(user, case), []
        for run in range(runs):
            node, took_s = strike(user, case, job_id, run)
            times_s.append(took_s)
            mend(user, node)
            job = wait_for("the job", lambda: running(user, job_id), WORST_S, every_s=1)
            if job.attempt > run + 1:
                sys.exit(f"{case}: after {run + 1} faults the job has {job.attempt} restarts")
        return times_s


def time_stock(way: str, case: Case, run: int, number: int) -> float:
    with lab_for(way, number) as user:
        job_id = start_job(user, case)
        time.sleep(HEALTH_CHECK_S * run / STOCK_RUNS)  # Faults fall evenly between two checks.
        if case.is_queue_full:  # One rival is enough to show the loss, and twenty would take over an hour.
            user.run("scancel", *map(str, range(job_id + 2, job_id + 21)))
        return strike(user, case, job_id, run)[1]


def show(way: str, case: object, times_s: list[float]) -> None:
    print(f"{way:8}{case!s:30}{len(times_s):5}{statistics.median(times_s):8.1f} s{max(times_s):8.1f} s", flush=True)


def ours() -> list[str]:
    cases = [Case(*pair) for pair in product(TARGETS_S, (False, True))]
    with ThreadPoolExecutor(len(cases)) as pool:
        runs = [IN_A_ROW if case == Case("fatal Xid", False) else RUNS for case in cases]
        results = dict(zip(cases, pool.map(time_ours, cases, range(1, 99), runs), strict=True))
    missed = []
    for case, times_s in results.items():
        show("ours", case, times_s)
        if statistics.median(times_s) >= TARGETS_S[case.fault] or max(times_s) > WORST_S:
            missed.append(f"{case} (median under {TARGETS_S[case.fault]} s, none over {WORST_S} s)")
    return missed


def stock() -> None:
    cases = [*(Case(fault, False) for fault in reversed(TARGETS_S)), Case("fatal Xid", True)]
    lanes = list(product(cases, ("stock", "tuned")))
    with ThreadPoolExecutor(len(lanes) * STOCK_RUNS) as pool:
        futures = {
            (case, way): [pool.submit(time_stock, way, case, run, 100 + 10 * lane + run) for run in range(STOCK_RUNS)]
            for lane, (case, way) in enumerate(lanes)
        }
        for (case, way), runs in futures.items():
            show(way, case, [run.result() for run in runs])


def main() -> None:
    halves = sys.argv[1:] or ["ours", "stock"]
    print(f"{'WAY':8}{'CASE':30}{'RUNS':>5}{'MEDIAN':>10}{'WORST':>10}")
    missed = ours() if "ours" in halves else []
    if "stock" in halves:
        stock()
    if missed:
        sys.exit("too slow: " + ", ".join(missed))


if __name__ == "__main__":
    main()
