"""What `slurm-power run` adds to a command's start and to its run, inside a job of a lab, beside the bare command.

The two take turns, so that a busy moment on the machine costs them alike.
"""

import compileall
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import slurm_power
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser
from slurm_power.lab.layout import Lab, LabSpec

START_ROUNDS, RUN_ROUNDS, STEPS, STEP_S = 15, 2, 800, 0.025
START_TARGET_S, RUN_TARGET_PERCENT = 0.3, 0.5
WRAPPER = ["slurm-power", "run", "-q", "--"]


def time_start(prefix: list[str]) -> tuple[float, float]:
    """Until the command reads the clock, and until all has ended."""
    began_at = time.time()
    ran_at = float(subprocess.check_output([*prefix, "date", "+%s.%N"]))
    return ran_at - began_at, time.time() - began_at


def train(uses_api: bool) -> None:
    """Each step spins for a fixed time, so that the machine's own changes of speed cancel out."""
    from slurm_power.job import api

    began_s, calls_s = time.perf_counter(), 0.0
    for step in range(1, STEPS + 1):
        until_s = time.perf_counter() + STEP_S
        while time.perf_counter() < until_s:
            pass
        if uses_api:
            called_s = time.perf_counter()
            api.step(step)
            if api.should_checkpoint() or api.should_stop() or api.is_dimmed():
                sys.exit("the job was disturbed")
            calls_s += time.perf_counter() - called_s
    took_s = time.perf_counter() - began_s
    if uses_api and not list(Path(os.environ[api.FOLDER_VARIABLE], "decisions").iterdir()):
        sys.exit("the API did not reach the wrapper")
    print(took_s, calls_s, time.process_time())


def time_run(is_wrapped: bool) -> tuple[float, float, float]:
    """The training loop's seconds, those in the API's calls, and the CPU seconds of everything but the program."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    argv = [*(WRAPPER if is_wrapped else []), sys.executable, __file__, "train", "api" if is_wrapped else ""]
    took_s, calls_s, own_cpu_s = map(float, subprocess.check_output(argv).split())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return took_s, calls_s, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime - own_cpu_s


def medians(rows: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def in_job() -> None:
    starts = medians([(*time_start([]), *time_start(WRAPPER)) for _ in range(START_ROUNDS)])
    runs = medians([(*time_run(False), *time_run(True)) for _ in range(RUN_ROUNDS)])
    print(json.dumps(starts + runs))


def main() -> None:
    compileall.compile_dir(Path(slurm_power.__file__).parent, quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as folder, cluster.running(Lab(Path(folder)), LabSpec(nodes=1, gpus=8)) as lab:
        done = LabUser(lab).attempt(
            "srun", "--gres=gpu:8", sys.executable, Path(__file__).resolve(), "job", timeout_s=600
        )
    if done.returncode:
        sys.exit(done.stderr)
    start_s, whole_s, our_start_s, our_whole_s, run_s, _, cpu_s, our_run_s, calls_s, our_cpu_s = json.loads(done.stdout)
    added_percent = 100 * (our_run_s / run_s - 1)
    print(f"until the command starts: {start_s:.3f} s bare, {our_start_s:.3f} s wrapped")
    print(f"a command that does nothing, with its summary: {whole_s:.3f} s bare, {our_whole_s:.3f} s wrapped")
    print(f"{STEPS} steps: {run_s:.3f} s bare, {our_run_s:.3f} s wrapped ({added_percent:+.2f}%)")
    print(f"in the API's calls: {1e6 * calls_s / STEPS:.0f} us a step ({100 * calls_s / run_s:.2f}%)")
    print(f"CPU time beside the program: {cpu_s:.2f} s bare, {our_cpu_s:.2f} s wrapped")
    if our_start_s - start_s >= START_TARGET_S or added_percent >= RUN_TARGET_PERCENT:
        sys.exit(f"the targets are {START_TARGET_S} s at the start and {RUN_TARGET_PERCENT}% of the run")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(bool(sys.argv[2]))
    elif sys.argv[1:] == ["job"]:
        in_job()
    else:
        main()
