"""Times the ranking of 100,000 jobs, a pass over 10,000 on real Slurm, and what the filter adds to sbatch."""

import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from slurm_power.config.load import load_config, parse_config
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser, wait_for
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.prioritizer.daemon import Passes
from slurm_power.prioritizer.decide import QueueSnapshot, decide, wanted_factors
from slurm_power.prioritizer.observe import Partition, Pool, rank
from slurm_power.prioritizer.policies import POLICIES, Predictor
from slurm_power.slurm.records import JobId, JobRequest

RANKED, RANK_S = 100_000, 1.0
PENDING, AGE_S, PASSES, PASS_S, NEW_EACH_PASS = 10_000, 7200, 6, 3.0, 20
SUBMITS, ADDED = 400, 0.05
LIMITS_MIN = (10, 60, 240, 720, 1440, 4320)
WORDS = ("train", "eval", "sweep", "finetune", "serve", "debug")


def timed_s(work: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    work()
    return time.perf_counter() - began_s


def made_up_job(raw: int, rng: random.Random) -> JobRequest:
    at = rng.uniform(0, 86_400)
    return JobRequest(
        id=JobId(raw=raw),
        name=f"{rng.choice(WORDS)}-{raw}",
        state="PENDING" if raw <= RANKED else "RUNNING",
        partitions=("gpu",),
        gpus=2 ** rng.randrange(7),
        time_limit_s=60 * rng.choice(LIMITS_MIN),
        submitted_at=at,
        eligible_at=at,
        started_at=at,
        priority=1,
        uid=rng.randrange(300),
    )


def ranking() -> Iterator[str]:
    rng, config = random.Random(1), parse_config('mode = "enforce"')
    jobs = [made_up_job(raw, rng) for raw in range(1, RANKED + 5001)]
    factors, pools = dict.fromkeys(range(1, RANKED + 1), 0), {"gpu": Partition(Pool(("gpu",), 83_000))}
    print(f"{RANKED:,} pending and 5,000 running jobs, from Slurm's records to every job's factor")
    print(f"{'baseline: sorted()':20}{timed_s(lambda: sorted(jobs, key=lambda j: j.gpus * j.time_limit_s)):6.2f} s")
    for name in ("balanced", "hps", "pbs", "sbs"):
        gc.collect()
        began_s = time.perf_counter()
        wanted = wanted_factors(rank(jobs, factors, pools, POLICIES[name], Predictor(), 86_400), 10_000)
        took_s = time.perf_counter() - began_s
        snapshot, max_updates = QueueSnapshot(jobs, factors, {}), config.prioritizer.max_updates
        plan_s = timed_s(partial(decide, snapshot, wanted, config, max_updates))
        print(f"{name:20}{took_s:6.2f} s; then {plan_s:.2f} s to choose the updates", flush=True)
        if took_s >= RANK_S:
            yield f"{name} in {RANK_S:g} s"


@contextmanager
def full_lab(edit: Callable[[str], str]) -> Iterator[LabUser]:
    with tempfile.TemporaryDirectory() as folder, cluster.running(Lab(Path(folder)), LabSpec(has_tree=False)) as lab:
        user = LabUser(lab)
        user.edit_slurm_conf(lambda conf: edit(conf).replace("batch_sched_delay=0", "batch_sched_delay=3"))
        wait_for("the nodes", lambda: all(node.states == {"IDLE"} for node in user.slurm.nodes().values()), 60)
        user.wait_state(user.submit("-N4", "--gres=gpu:4", "--time=600", "--wrap", "sleep 36000"), "RUNNING")
        yield user


def submit(user: LabUser, number: int) -> None:
    rng = random.Random(number)
    shape = f"-N{rng.choice((1, 1, 2, 4))}", f"--gres=gpu:{rng.choice((1, 2, 4))}", f"--time={rng.choice(LIMITS_MIN)}"
    user.submit(*shape, f"--job-name={rng.choice(WORDS)}-{number}", "--wrap", "true")


def time_passes(user: LabUser) -> float:
    """The daemon's own pass, run here so that it can be timed. Its clock is ahead, for a queue that is hours old."""
    config = load_config(user.lab.config_path)
    passes, plans = Passes(config.paths, lambda: True, lambda: time.time() + AGE_S), []
    while not plans or len(plans[-1].updates) >= config.prioritizer.max_updates:
        full_s = timed_s(lambda: plans.append(passes.run(config)))
        print(f"catching up: {len(plans[-1].updates):,} updates in {full_s:.2f} s", flush=True)
    times_s, squeue_s = [], []
    for round_number in range(PASSES):
        due_s = time.monotonic() + 10
        for number in range(NEW_EACH_PASS):
            submit(user, PENDING + round_number * NEW_EACH_PASS + number)
        squeue_s.append(timed_s(lambda: user.slurm.run("squeue", "--json")))
        times_s.append(timed_s(lambda: plans.append(passes.run(config))))
        time.sleep(max(0, due_s - time.monotonic()))
    updates = statistics.median(len(plan.updates) for plan in plans[-PASSES:])
    print(f"baseline: squeue --json alone, {statistics.median(squeue_s):.2f} s")
    print(f"{PENDING:,} pending: {statistics.median(times_s):.2f} s, {max(times_s):.2f} at worst; {updates} updates")
    return statistics.median(times_s)


def steady_pass() -> Iterator[str]:
    with full_lab(lambda conf: conf + "MaxJobCount=20000\n") as user:
        cluster.ask_service_manager(user.lab, "kill", "prioritizer")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(submit, [user] * PENDING, range(PENDING)))
        if time_passes(user) >= PASS_S:
            yield f"a pass in {PASS_S:g} s"


def filter_cost() -> Iterator[str]:
    """Two labs take turns, one with no job-submit plugin at all."""
    with full_lab(str) as ours, full_lab(lambda conf: conf.replace("JobSubmitPlugins=lua\n", "")) as plain:
        for user in (ours, plain):
            text = user.lab.config_path.read_text()
            user.lab.config_path.write_text(text.replace("[prioritizer]\ninterval_s = 1", "[prioritizer]"))
        pairs = []
        for number in range(SUBMITS):
            took_s = {user: timed_s(lambda u=user, n=number: submit(u, n)) for user in (ours, plain)[:: (-1) ** number]}
            pairs.append((took_s[ours], took_s[plain]))
        last = ours.submit("--gres=gpu:1", "--wrap", "true")
        if not ours.slurm.site_factors()[last]:
            sys.exit("the filter gave no first factor, so there was nothing to time")
    ours_s, plain_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"sbatch: {1000 * plain_s:.2f} ms with no filter, {1000 * ours_s:.2f} with ours: {ours_s / plain_s - 1:+.1%}")
    if ours_s / plain_s - 1 >= ADDED:
        yield f"under {ADDED:.0%} added to sbatch"


def main() -> None:
    parts = {part.__name__: part for part in (ranking, filter_cost, steady_pass)}
    if missed := [target for name in sys.argv[1:] or parts for target in parts[name]()]:
        sys.exit("missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
