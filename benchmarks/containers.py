"""Times a job's restart after its node's container is killed or disconnected, with no fence, on each Slurm release.

The baseline is Slurm alone: a disconnection with the watchdog paused, watched for twice the target. It needs Docker.
"""

import sys
import time
from itertools import product

from slurm_power.errors import SlurmPowerError
from slurm_power.lab.cluster import wait_for
from tests.docker.hosts import BASES, TRAIN, Hosts, cluster

TARGET_S = 60
NODES = ("the script's node", "the other node")


def restart_s(hosts: Hosts, verb: str, place: int) -> float | None:
    job = hosts.start("-N2 --gres=gpu:4", TRAIN)
    hosts.wait_output(job, "step 10:")
    node, began_s = hosts.nodes_of(job)[place], time.monotonic()
    with hosts.out(node, verb):
        try:
            wait_for("the restart", lambda: "resumed" in hosts.run("login", f"cat slurm-{job}.out"), 2 * TARGET_S, 0.5)
            took_s = time.monotonic() - began_s
        except SlurmPowerError:
            took_s = None
    hosts.cancel_all()
    hosts.wait_idle()
    return took_s


def main() -> None:
    is_met = True
    for base in BASES:
        with cluster(base, suite="yes") as hosts:
            hosts.lift_brakes()
            version = hosts.run("login", "sinfo -V").strip()
            for verb, place, way in [
                *product(("kill", "disconnect"), (0, 1), ["ours"]),
                ("disconnect", 0, "Slurm alone"),
            ]:
                hosts.wait_armed()
                if way != "ours":
                    hosts.run("login", "slurm-power pause watchdog")
                took_s = restart_s(hosts, verb, place)
                shown = f"{took_s:.1f} s" if took_s else f"not in {2 * TARGET_S} s"
                print(f"{version:20}docker {verb:12}{NODES[place]:19}{way:13}{shown}", flush=True)
                is_met &= way != "ours" or (took_s is not None and took_s < TARGET_S)
    if not is_met:
        sys.exit(f"too slow: the target is {TARGET_S} s")


if __name__ == "__main__":
    main()
