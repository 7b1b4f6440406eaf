"""Times on real Slurm: the lab's start, a recovery beside a plain requeue, a curtailment, and the fall to the safe cap.

Each clock starts before the `slurm-power lab` command does, so the figures include its start-up.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab
from slurm_power.lab.redfish import panel_draw_w

ROUNDS = 5
TARGETS_S = {
    "lab up": 15,
    "fault to drained": 3,
    "fault to running again": 15,
    "dimmerd killed to safe cap": 10,
    "curtailed to under budget": 5,
}
times_s: dict[str, list[float]] = defaultdict(list)


def training(user: LabUser, *options: str) -> int:
    job_id = user.submit("--gres=gpu:4", *options, "--wrap", "srun slurm-power lab train")
    wait_for("the first checkpoint", lambda: "checkpoint" in user.output(job_id), 60)
    return job_id


def cancel(user: LabUser, job_id: int) -> None:
    user.run("scancel", str(job_id))
    user.wait_state(job_id, "CANCELLED", user.status(job_id).attempt)


def recovery(user: LabUser) -> None:
    job_id = training(user, "-N2")
    node = user.status(job_id).nodes[0]
    began_s = time.monotonic()
    user.run("slurm-power", "lab", "fault", node, "xid79")
    wait_for("the drain", lambda: user.slurm.nodes([node])[node].is_drained, 60, every_s=0.05)
    times_s["fault to drained"].append(time.monotonic() - began_s)
    wait_for("the job to resume", lambda: "resumed" in user.output(job_id), 200, every_s=0.05)
    times_s["fault to running again"].append(time.monotonic() - began_s)
    cancel(user, job_id)


def plain_requeue(user: LabUser) -> None:
    """The baseline: an admin who sees the fault at once, and types `scontrol requeue`."""
    job_id = training(user, "-N2")
    began_s = time.monotonic()
    user.run("scontrol", "requeue", str(job_id))
    wait_for("the job to resume", lambda: "resumed" in user.output(job_id), 300, every_s=0.5)
    times_s["plain requeue to running again"].append(time.monotonic() - began_s)
    cancel(user, job_id)


def curtailment(user: LabUser) -> None:
    job_id = training(user, "-N4")
    began_s = time.monotonic()
    (curtailment,) = json.loads(user.run("slurm-power", "curtail", "rpp1", "--to", "75%", "--json"))["curtailments"]

    def is_met() -> bool:
        return panel_draw_w(user.lab, "rpp1") <= curtailment["to_w"] and len(set(user.limits_w())) == 1

    wait_for("the panel under budget, and one cap under both panels", is_met, 60, every_s=0.05)
    times_s["curtailed to under budget"].append(time.monotonic() - began_s)
    cancel(user, job_id)
    user.run("slurm-power", "curtail", "--clear")


def fail_safe(user: LabUser) -> None:
    (curtailment,) = json.loads(user.run("slurm-power", "curtail", "rpp2", "--to", "70%", "--json"))["curtailments"]
    training(user, "-wn4")
    wait_for("lent watts", lambda: min(user.limits_w("n4")) == 700, 60)
    began_s = time.monotonic()
    user.run("slurm-power", "lab", "kill", "dimmerd")
    wait_for("the safe cap", lambda: max(user.limits_w("n4")) == curtailment["safe_cap_w"], 60, every_s=0.05)
    times_s["dimmerd killed to safe cap"].append(time.monotonic() - began_s)


def main() -> None:
    for number in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            try:
                began_s = time.monotonic()
                up = [sys.executable, "-m", "slurm_power", "lab", "up"]
                subprocess.run(up, env=os.environ | {"SLURM_POWER_LAB": folder}, check=True, capture_output=True)
                times_s["lab up"].append(time.monotonic() - began_s)
                user = LabUser(Lab(Path(folder)))
                if number == 0:
                    plain_requeue(user)
                curtailment(user)
                recovery(user)
                fail_safe(user)
            finally:
                cluster.down(Lab(Path(folder)))

    print(f"{'STEP':34}{'RUNS':>5}{'MEDIAN':>10}{'WORST':>10}")
    for name, runs_s in times_s.items():
        print(f"{name:34}{len(runs_s):5}{statistics.median(runs_s):8.1f} s{max(runs_s):8.1f} s")
    if missed := [f"{name} (target {limit} s)" for name, limit in TARGETS_S.items() if max(times_s[name]) > limit]:
        sys.exit("too slow: " + ", ".join(missed))


if __name__ == "__main__":
    main()
