"""Counts the requests that the daemons and the wrapper make of slurmctld, with `sdiag`.

`daemons`: all run as one user, so each Slurm command is run alone and followed by an sdiag, which shows what it cost.
`wrapper [JOBS]`: jobs of the user `nobody` start together and reach their time limit together, while that user runs
squeue every 2 s. Their wrappers begin 32 at a time.
It needs root. slurmctld has `rl_enable`, which does nothing before Slurm 23.02.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm_power.lab import cluster, faults
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Job, SlurmError

WINDOW_S, UNWATCHED_AFTER_S = 60, 65
DAEMONS = ("agent", "dimmerd", "watchdog", "prioritizer", "recorder")
QUEUE, JOB_S = 100, 10
JOBS, NOBODY, LIMIT_MIN = 32, 65534, 3
# One machine runs every node. It would spend minutes on 500 Pythons that start at once, and starve slurmctld meanwhile.
JOBS_A_NODE, NODES_APART_S = 32, 15
SQUEUE_REQUESTS = 2  # for the jobs and the partitions
# What slurmd and slurmstepd send, and sdiag itself.
SLURMS_OWN = re.compile(r"MESSAGE_|_COMPLETE|PERSIST|ACCOUNTING_|REQUEST_CONFIG")
SHIM = """#!/bin/sh
[ -e {folder}/counting ] && [ "$1" != -V ] || exec {real} "$@"
exec 9>>{folder}/lock; flock 9
{real} "$@" 9>&-; status=$?
{{ echo "== $(tr '\\0\\n' '  ' </proc/$PPID/cmdline)"; {sdiag}; }} >>{folder}/log 2>/dev/null </dev/null
exit $status
"""


def counts_in(shown: str, heading: str) -> Counter[str]:
    table = shown.partition(f"statistics by {heading}\n")[2].partition("\n\n")[0]
    return Counter({name: int(count) for name, count in re.findall(r"(?m)^\s+(\S+)\s+\(.*?count:(\d+)", table)})


@contextmanager
def lab_in(folder: Path, **spec: object) -> Iterator[LabUser]:
    folder.chmod(0o755)
    with cluster.running(Lab(folder / "lab"), LabSpec(first_job_id=41_000, **spec)) as lab:
        yield LabUser(lab)


def configure(user: LabUser, old: str, new: str) -> None:
    log = user.lab.logs / "prioritizer.log"
    before = log.read_text().count("reloaded")
    user.lab.config_path.write_text(user.lab.config_path.read_text().replace(old, new))
    wait_for("the reload", lambda: log.read_text().count("reloaded") > before, 60)


@contextmanager
def counted(user: LabUser, log: Path, title: str) -> Iterator[None]:
    log.write_text("\n")
    log.with_name("counting").touch()
    user.run("sinfo", "--version")
    yield
    user.run("sinfo", "--version")
    log.with_name("counting").unlink()
    ours: Counter[str] = Counter()
    entries = [entry.partition("\n") for entry in log.read_text().split("\n== ")[1:]]
    totals = [counts_in(shown, "message type") for _, _, shown in entries]
    for (caller, _, _), before, after in zip(entries[1:], totals, totals[1:], strict=False):
        daemon = next((name for name in DAEMONS if f"slurm_power {name} " in caller), "others")
        for kind, count in (after - before).items():
            if kind != "REQUEST_STATS_INFO":
                ours["Slurm" if SLURMS_OWN.search(kind) else daemon] += count
    print(f"{title:32}", *(f"{ours[name]:12}" for name in ("Slurm", *DAEMONS)), flush=True)


def measure_daemons(folder: Path) -> None:
    for name in ("squeue", "sinfo", "scontrol", "sprio", "scancel", "sbatch"):
        paths = {"real": shutil.which(name), "sdiag": shutil.which("sdiag"), "folder": folder}
        (folder / name).write_text(SHIM.format(**{key: shlex.quote(str(path)) for key, path in paths.items()}))
        (folder / name).chmod(0o755)
    for name in ("srun", "sacct", "sacctmgr"):  # The lab takes all of Slurm's commands from one folder.
        (folder / name).symlink_to(shutil.which(name) or name)
    os.environ["PATH"], path = f"{folder}:{os.environ['PATH']}", os.environ["PATH"]
    with lab_in(folder, nodes=3, gpus=2, mode="observe") as user:
        configure(user, "[prioritizer]\ninterval_s = 1\n", "")
        time.sleep(UNWATCHED_AFTER_S)
        print(f"{'requests':32}", *(f"{name:>12}" for name in ("Slurm itself", *DAEMONS)))
        for mode in ("observe", "enforce"):
            with counted(user, folder / "log", f"{mode}, idle, a minute"):
                time.sleep(WINDOW_S)
            for number in range(QUEUE):
                user.submit("--gres=gpu:2", f"--time={1 + number}", "--wrap", f"sleep {JOB_S}")
            with counted(user, folder / "log", f"{mode}, busy, a minute"):
                time.sleep(WINDOW_S)
            user.run("scancel", "--partition=gpu")
            wait_for("an empty queue", lambda: not user.run("squeue", "--noheader"), 120)
            if mode == "observe":
                configure(user, 'mode = "observe"', 'mode = "enforce"')
                time.sleep(WINDOW_S / 4)
        job = user.submit("-N2", "--gres=gpu:2", "--wrap", "echo begun; sleep 3600")
        wait_for("the job", lambda: "begun" in user.output(job), 120)
        with counted(user, folder / "log", "the minute of a recovery"):
            faults.inject(user.lab, user.status(job).nodes[0], "xid79")
            time.sleep(WINDOW_S)
        assert user.output(job).count("begun") == 2
    os.environ["PATH"] = path


def as_nobody(user: LabUser, *argv: str) -> str:
    who = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    return subprocess.check_output(argv, env=user.environment, cwd=user.folder, text=True, **who)


def measure_jobs(user: LabUser, title: str, jobs: int, *, is_wrapped: bool) -> tuple[int, int]:
    """Return how often the user was told to back off, and how many jobs were not requeued."""
    waits_s, is_over, log = [], threading.Event(), user.lab.logs / "slurmctld.log"

    def use_slurm() -> None:
        while not is_over.wait(2):
            began_s = time.monotonic()
            with suppress(subprocess.CalledProcessError):  # It shows as a slow one.
                as_nobody(user, "squeue", "--all", "--local", "--format=%i")
            waits_s.append(time.monotonic() - began_s)

    def is_settled() -> bool:
        time.sleep(2)
        with suppress(SlurmError):
            return all(job.attempt or job.state not in ("RUNNING", "PENDING", "COMPLETING") for job in tasks())
        return False

    def tasks() -> list[Job]:
        return [job for job in Slurm(user.lab.slurm_conf, timeout_s=120).jobs().values() if job.id.array_id == array]

    user.run("sdiag", "--reset")
    start, person = log.stat().st_size, threading.Thread(target=use_slurm)
    person.start()
    wait = f"sleep $(((SLURM_ARRAY_TASK_ID - 1) / {JOBS_A_NODE} * {NODES_APART_S}))"
    script = f"{wait}; exec nice slurm-power run --signal USR1 -- sleep 3600" if is_wrapped else "sleep 10"
    limit_min = LIMIT_MIN + math.ceil((jobs - 1) // JOBS_A_NODE * NODES_APART_S / 60)
    array = int(as_nobody(user, "sbatch", "--parsable", f"--array=1-{jobs}", f"--time={limit_min}", "--wrap", script))
    wait_for("the jobs' ends", is_settled, 1200)
    time.sleep(WINDOW_S / 3 if is_wrapped else 0)  # for the next attempts to start
    is_over.set()
    person.join()
    requests = counts_in(user.run("sdiag"), "user")["nobody"] - SQUEUE_REQUESTS * len(waits_s) - 1
    refused = log.read_bytes()[start:].count(b"rate limit exceeded")
    requeued = sum(job.attempt > 0 and "its time limit" in user.output(str(job.id)) for job in tasks())
    print(f"{title:32}{requests:10}{refused:10}{max(waits_s):14.2f} s{requeued:10}", flush=True)
    user.run("scancel", str(array))
    wait_for("an empty queue", lambda: time.sleep(2) or not user.run("squeue", "--noheader"), 600)
    return refused, jobs - requeued


def measure_wrapper(folder: Path, jobs: int) -> bool:
    with lab_in(folder, nodes=math.ceil(jobs / JOBS_A_NODE), gpus=1, has_tree=False, has_fence=False) as user:
        user.edit_slurm_conf(lambda text: f"{text}SlurmctldParameters=rl_enable\n")
        print(f"{f'{jobs} jobs':32}{'requests':>10}{'refused':>10}{'slowest squeue':>16}{'requeued':>10}")
        measure_jobs(user, "not wrapped", jobs, is_wrapped=False)
        results = [measure_jobs(user, "wrapped", jobs, is_wrapped=True)]
        cluster.ask_service_manager(user.lab, "kill", "recorder")
        results.append(measure_jobs(user, "wrapped, no recorder", jobs, is_wrapped=True))
        cluster.ask_service_manager(user.lab, "kill", "watchdog")
        _, lost = measure_jobs(user, "wrapped, no daemon", jobs, is_wrapped=True)
    print("target: with a daemon, nothing is refused; in every case, every wrapped job is requeued")
    return not lost and not any(map(any, results))


def main() -> int:
    parts, is_met = sys.argv[1:2] or ["daemons", "wrapper"], True
    if "daemons" in parts:
        with tempfile.TemporaryDirectory() as folder:
            measure_daemons(Path(folder))
    if "wrapper" in parts and os.geteuid():
        print("the wrapper's part is skipped, since only root can run jobs as another user")
    elif "wrapper" in parts:
        with tempfile.TemporaryDirectory() as folder:
            is_met = measure_wrapper(Path(folder), int(sys.argv[2]) if sys.argv[2:] else JOBS)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
