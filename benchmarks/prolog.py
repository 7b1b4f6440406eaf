"""Times our prolog beside an empty Python script and a plain pynvml script, on eight emulated GPUs.

The scripts take turns, so that a busy moment on the machine costs them all alike. It does so with an NVML that
answers at once and with one as slow as a real one, and then sees whether an agent with that one keeps its leases.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_power.agent.caps.state import BootState
from slurm_power.files import StateFile
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser
from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import Lab, LabSpec

ROUNDS = 40
# By the microseconds that a reading and a write take: what the prolog may add.
TARGETS_MS = {(0, 0): 50, (1000, 20_000): 250}
CHURN_S = 60
PLAIN = """
import pynvml
pynvml.nvmlInit()
for index in range(8):
    pynvml.nvmlDeviceSetPowerManagementLimit(pynvml.nvmlDeviceGetHandleByIndex(index), {milliwatts})
"""


def run_ms(argv: list[str | Path], environment: dict[str, str]) -> float:
    began_s = time.perf_counter()
    subprocess.run(argv, env=environment, check=True)
    return (time.perf_counter() - began_s) * 1000


def expect_limits(lab: Lab, watts: int) -> None:
    if (found := LabUser(lab).limits_w()) != [watts] * 8:
        sys.exit(f"the limits should all be {watts} W, but are {found}")


def hook_environment(lab: Lab, job_id: int) -> dict[str, str]:
    return {
        "SLURM_CONF": str(lab.slurm_conf),
        "SLURMD_NODENAME": "n1",
        "SLURM_JOB_ID": str(job_id),
        "SLURM_JOB_UID": "1000",
        "SLURM_JOB_PARTITION": "gpu",
        "SLURM_JOB_GPUS": "0,1,2,3,4,5,6,7",
        "SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power": "300W",
    }


def time_ours(lab: Lab, job_id: int) -> float:
    """What slurmd would run, the shell launcher and its `timeout` included."""
    environment = hook_environment(lab, job_id)
    took_ms = run_ms([lab.etc / "slurm-power/prolog"], environment)
    expect_limits(lab, 300)
    run_ms([lab.etc / "slurm-power/epilog"], environment)
    expect_limits(lab, 700)
    return took_ms


def time_plain(lab: Lab) -> float:
    environment = {"LD_LIBRARY_PATH": str(lab.node_dir("n1"))}
    took_ms = run_ms([sys.executable, "-I", lab.folder / "plain-300.py"], environment)
    expect_limits(lab, 300)
    run_ms([sys.executable, "-I", lab.folder / "plain-700.py"], environment)
    return took_ms


@contextmanager
def node_with(read_us: int, write_us: int, *, has_tree: bool) -> Iterator[tuple[Lab, int]]:
    """With a real job, so that a sweep for missed epilogs finds it running."""
    spec = LabSpec(nodes=1, gpus=8, has_tree=has_tree)
    with tempfile.TemporaryDirectory() as folder, cluster.running(Lab(Path(folder)), spec) as lab:
        with GpuBoard(lab.node_dir("n1")).edit() as state:
            state.read_us, state.write_us = read_us, write_us
        job_id = LabUser(lab).submit("--wrap", "sleep 600")
        LabUser(lab).wait_state(job_id, "RUNNING")
        yield lab, job_id


def added_ms(read_us: int, write_us: int) -> float:
    with node_with(read_us, write_us, has_tree=False) as (lab, job_id):
        (lab.folder / "empty.py").write_text("")
        for watts in (300, 700):
            (lab.folder / f"plain-{watts}.py").write_text(PLAIN.format(milliwatts=watts * 1000))
        times_ms: dict[str, list[float]] = {"empty script": [], "plain pynvml script": [], "ours, with the agent": []}
        for _ in range(ROUNDS):
            times_ms["empty script"].append(run_ms([sys.executable, "-I", lab.folder / "empty.py"], {}))
            times_ms["plain pynvml script"].append(time_plain(lab))
            times_ms["ours, with the agent"].append(time_ours(lab, job_id))
        cluster.ask_service_manager(lab, "kill", "agent:n1")
        times_ms["ours, with no agent"] = [time_ours(lab, job_id) for _ in range(ROUNDS // 4)]

    empty_ms = statistics.median(times_ms["empty script"])
    print(f"A reading takes {read_us / 1000:g} ms, and a write {write_us / 1000:g} ms")
    print(f"{'PROLOG':24}{'MEDIAN':>10}{'WORST':>10}{'ADDED':>10}")
    for name, runs_ms in times_ms.items():
        median_ms = statistics.median(runs_ms)
        print(f"{name:24}{median_ms:7.0f} ms{max(runs_ms):7.0f} ms{median_ms - empty_ms:7.0f} ms")
    return statistics.median(times_ms["ours, with the agent"]) - empty_ms


def keeps_leases(read_us: int, write_us: int) -> bool:
    """While prologs and epilogs for all eight GPUs follow each other with no pause."""
    with node_with(read_us, write_us, has_tree=True) as (lab, job_id):
        ledger = StateFile(lab.run_dir / "slurm-power/node/n1/ledger.json", BootState, BootState)
        cluster.wait_for("a lease", lambda: ledger.load().leases, 60)
        left_s, until_s = [], time.monotonic() + CHURN_S
        while time.monotonic() < until_s:
            for hook in ("prolog", "epilog"):
                run_ms([lab.etc / "slurm-power" / hook], hook_environment(lab, job_id))
                (lease,) = ledger.load().leases.values()
                left_s.append(lease.expires_s - time.monotonic())
        lapses = len(LabUser(lab).events("lease_expired"))
    print(
        f"In {len(left_s)} hooks, a lease of {lease.lease_s:g} s had at least {min(left_s):.1f} s left; {lapses} lapsed"
    )
    return min(left_s) > 0 and not lapses


def main() -> None:
    missed = [target_ms for delays_us, target_ms in TARGETS_MS.items() if added_ms(*delays_us) >= target_ms]
    if not keeps_leases(*max(TARGETS_MS)):
        sys.exit("the agent should keep its leases")
    if missed:
        sys.exit(f"with the agent, our prolog should add under {missed[0]} ms")


if __name__ == "__main__":
    main()
