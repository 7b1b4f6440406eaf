"""Checks the reports' statistics on generated clusters, and times them on a year of a large one."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from slurm_power.config.load import load_config
from slurm_power.history.records import Event, LimitSpan, Record, Usage
from slurm_power.history.store import Store
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.recorder.client import ask_liveness
from slurm_power.reports.model import DAY_S, FailureData, Fault, Job, JobRun
from slurm_power.reports.reliability import Assumptions, reliability

MTTF_DAYS = 200
TRIALS = 2000
NODES, JOBS = 2000, 500_000
FAILURES_PER_NODE_S = 1 / (MTTF_DAYS * DAY_S)
MOST_WAIT_S = 0.5
MOST_YEAR_S = 60
PLAIN_SQL = "SELECT job_id, sum(json_extract(record, '$.energy_j')) FROM usage GROUP BY job_id"


def generated(random: np.random.Generator, days: float) -> FailureData:
    """256 equal nodes in fixed groups. Each group runs one job after another; most end by themselves."""
    jobs, faults, first = [], [], 0
    for size in (1,) * 16 + (16,) * 3 + (64, 128):
        nodes, at = [f"n{first + n}" for n in range(size)], 0.0
        first += size
        while at < days * DAY_S:
            end = min(at + random.exponential(5 * DAY_S), days * DAY_S)
            fails_at = at + random.exponential(MTTF_DAYS * DAY_S / size)
            run = JobRun(nodes, 8 * size, at, min(end, fails_at), is_interrupted=fails_at < end)
            jobs.append(Job("", "", "", [run]))
            if run.is_interrupted:
                faults.append(Fault(node=nodes[random.integers(size)], at=fails_at, cause="", runs=[run]))
            at = run.ended_at
    return FailureData(source="", since=0, until=days * DAY_S, faults=sorted(faults, key=lambda f: f.at), jobs=jobs)


def uncensored_covers(evidence: FailureData) -> bool:
    """The baseline: the mean length of the runs that failed, with a normal interval."""
    lives = [len(r.nodes) * (r.ended_at - r.started_at) / DAY_S for r in evidence.runs() if r.is_interrupted]
    return bool(lives) and abs(np.mean(lives) - MTTF_DAYS) <= 1.96 * np.mean(lives) / math.sqrt(len(lives))


def check_statistics(misses: list[str]) -> None:
    print("DAYS  FAILURES  COVERED  UNCENSORED  FALSE_LEMON  UNCORRECTED")
    for days in (3, 20, 150):
        random, rows = np.random.default_rng(days), []
        for _ in range(TRIALS):
            report = reliability(evidence := generated(random, days), Assumptions(sizes_gpus=()))
            low, high = report["mttf"]["node_mttf_low_days"], report["mttf"]["node_mttf_high_days"] or math.inf
            is_odd = any(node["p_value"] <= 0.05 for node in report["nodes"])
            covers = low <= MTTF_DAYS <= high, uncensored_covers(evidence)
            rows.append((report["failures"], *covers, bool(report["lemons"]), is_odd))
        failures, covered, plain, lemon, uncorrected = np.mean(rows, axis=0)
        print(f"{days:4}{failures:10.0f}{covered:9.1%}{plain:12.1%}{lemon:13.1%}{uncorrected:13.1%}", flush=True)
        if covered < 0.94 or (failures > 20 and covered > 0.97) or lemon > 0.06:
            misses.append(f"the statistics of {days} days")


def a_year(now: float) -> Iterator[Record]:
    """Jobs of 1 to 256 nodes, with a dim event for each, and node faults at the rate above."""
    random = np.random.default_rng(1)
    sizes = random.choice([1, 2, 8, 32, 256], JOBS, p=[0.8, 0.12, 0.06, 0.019, 0.001]).tolist()
    starts = np.sort(random.uniform(now - 365 * DAY_S, now, JOBS)).tolist()
    gpus = [f"GPU-{n:036}" for n in range(8)]
    for job_id, (size, start) in enumerate(zip(sizes, starts, strict=True), 1):
        seconds, first = min(random.exponential(20_000), now - start), int(random.integers(NODES))
        nodes = [f"gpu{(first + n) % NODES:04}" for n in range(size)]
        limits = [LimitSpan(700, "site", seconds * 0.97), LimitSpan(550, "dimmer", seconds * 0.03, "rpp1")]
        about = {"job_id": job_id, "attempt": 0, "uid": 1000 + job_id % 300, "account": f"team{job_id % 20}"}
        use = {"started_at": start, "seconds": seconds, "energy_j": 4000 * seconds, "limits": limits, "gpus": gpus}
        yield from (Usage(node=node, has_ended=True, **about, **use) for node in nodes)
        yield Event(kind="dim", summary=f"job {job_id} is dimmed to 550 W", job_id=job_id, time=start)
        if random.random() < size * seconds * FAILURES_PER_NODE_S:
            where = {"node": nodes[random.integers(size)], "incident": job_id, "summary": ""}
            yield Event(
                kind="drain", time=start + seconds, details={"code": "xid79", "meaning": "off the bus"}, **where
            )
            yield Event(kind="requeue", time=start + seconds, job_id=job_id, details={"attempt": 0}, **where)
            yield Event(kind="undrain", time=start + seconds + random.exponential(DAY_S), **where)


def measure(user: LabUser, *arguments: str) -> tuple[dict, float, float, float]:
    """The report, its seconds and megabytes, and the longest that another question to the recorder waited meanwhile."""
    config, began_s, waits_s = load_config(user.lab.config_path), time.monotonic(), [0.0]
    argv = [sys.executable, "-m", "slurm_power", "report", *arguments, "--json", "--limit", "1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=user.environment) as process, ThreadPoolExecutor() as pool:
        output = pool.submit(process.stdout.read)
        while not output.done():
            asked_s = time.monotonic()
            ask_liveness(config)
            waits_s.append(time.monotonic() - asked_s)
            time.sleep(0.1)
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    return json.loads(output.result()), time.monotonic() - began_s, peak_mb, max(waits_s)


def time_a_year(misses: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="slurm-power-bench-") as folder:
        Path(folder).chmod(0o755)
        with cluster.running(Lab(Path(folder)), LabSpec(nodes=1)) as lab:
            cluster.ask_service_manager(lab, "kill", "recorder")
            with closing(Store(lab.folder / "state/slurm-power/recorder/history.sqlite")) as store:
                store.add(a_year(time.time()))
                began_s = time.monotonic()
                energy_j = sum(joules for _, joules in store._db.execute(PLAIN_SQL))
                print(
                    f"\nBaseline: one SQL query, which would hold the recorder for {time.monotonic() - began_s:.1f} s"
                )
            cluster.start(lab, "recorder")
            print("REPORT                        TIME    MEMORY  LONGEST_WAIT")
            for arguments in (("energy",), ("reliability",), ("energy", "-S", "now-7days")):
                report, seconds, peak_mb, wait_s = measure(LabUser(lab), *arguments)
                print(f"{' '.join(arguments):27}{seconds:5.1f} s{peak_mb:7.0f} MB{wait_s:12.2f} s", flush=True)
                if arguments == ("energy",) and not math.isclose(report["energy_j"], energy_j):
                    misses.append("the year's energy")
                if seconds > MOST_YEAR_S or wait_s > MOST_WAIT_S:
                    misses.append(f"the time of {' '.join(arguments)}")


def main() -> None:
    misses: list[str] = []
    check_statistics(misses)
    time_a_year(misses)
    if misses:
        sys.exit(f"missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
