"""Measures an idle agent on eight emulated GPUs, beside a plain script that polls the same GPUs once a second.

The agent's figures include its NVML child, and its probes of the GPUs, three ports and a mount. It runs with the
default intervals, first in a tree of one node and then in one of 10,375.
"""

import compileall
import ctypes
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from big_hall import NODES, tree_toml

import slurm_power
from slurm_power.lab import cluster
from slurm_power.lab.layout import Lab, LabSpec

SETTLE_S, MEASURE_S = 15, 60
TARGET_CPU, TARGET_MB = 0.01, 60
PLAIN = """
import time, pynvml
pynvml.nvmlInit()
handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(8)]
while True:
    [(pynvml.nvmlDeviceGetPowerUsage(h), pynvml.nvmlDeviceGetPowerManagementLimit(h)) for h in handles]
    time.sleep(1)
"""


def cpu_s(family: list[psutil.Process]) -> float:
    """By each process's own clock, since ticks are too coarse. It counts the threads and children that have ended."""
    total_s = 0.0
    for process in family:
        clock, times = ctypes.c_int(), process.cpu_times()
        if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
            sys.exit(f"process {process.pid} has ended; see the lab's log")
        total_s += time.clock_gettime(clock.value) + times.children_user + times.children_system
    return total_s


def resident_mb(family: list[psutil.Process]) -> float:
    """The sum of their RSS, less the pages of the interpreter and its libraries that it counts twice."""
    own, files = 0, defaultdict(int)
    for mapping in (mapping for process in family for mapping in process.memory_maps()):
        own += mapping.anonymous
        files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return (own + sum(files.values())) / 2**20


def measure(name: str, process: psutil.Process) -> bool:
    time.sleep(SETTLE_S)
    family = [process, *(child for child in process.children(recursive=True) if child.name() != "stat")]
    before_s = cpu_s(family)
    time.sleep(MEASURE_S)
    cpu = (cpu_s(family) - before_s) / MEASURE_S
    rss_mb = sum(member.memory_info().rss for member in family) / 2**20
    print(f"{name:34}{len(family):10}{cpu:8.2%}{resident_mb(family):7.1f} MB{rss_mb:9.1f} MB")
    return cpu < TARGET_CPU and resident_mb(family) < TARGET_MB


def restarted_agent(lab: Lab, config: str) -> psutil.Process:
    lab.config_path.write_text(config)
    cluster.ask_service_manager(lab, "kill", "agent:n1")
    cluster.start(lab, "agent:n1")
    return cluster.processes(lab)["agent:n1"]


def main() -> None:
    compileall.compile_dir(Path(slurm_power.__file__).parent, quiet=1)  # as an install leaves it
    with tempfile.TemporaryDirectory() as folder, cluster.running(Lab(Path(folder)), LabSpec(nodes=1, gpus=8)) as lab:
        print(f"{'':34}{'PROCESSES':>10}{'CPU':>8}{'MEMORY':>10}{'SUM OF RSS':>12}")
        plain = psutil.Popen([sys.executable, "-c", PLAIN], env={"LD_LIBRARY_PATH": str(lab.node_dir("n1"))})
        try:
            measure("a plain pynvml loop", plain)
        finally:
            plain.kill()
        usual = re.sub(r"(?m)^\w*interval_s = .*\n", "", lab.config_path.read_text())
        is_met = measure("the agent", restarted_agent(lab, usual))
        large = usual.split("[[hardware]]")[0] + tree_toml(NODES)
        is_met &= measure(f"the agent, in a tree of {NODES:,}", restarted_agent(lab, large))
    if not is_met:
        sys.exit(f"too costly: the targets are {TARGET_CPU:.0%} of a core and {TARGET_MB} MB")


if __name__ == "__main__":
    main()
