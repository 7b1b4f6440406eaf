"""`make chaos`. See docs/reference/testing.md."""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.growth import describe
from tests.chaos.plan import plan
from tests.chaos.storm import Storm, report
from tests.chaos.stream import requests
from tests.chaos.trials import TRIALS, broken_by
from tests.chaos.world import world_in

_WEIGHED_S = 240  # A shorter run cannot show a leak.


def main():
    parser = argparse.ArgumentParser(prog="make chaos")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 1000))
    parser.add_argument("--upsets", type=int, default=250, help="how many to make; about 20 take a minute")
    parser.add_argument("--no-fence", action="store_true", help="give the nodes no BMCs")
    parser.add_argument("--without", choices=TRIALS, help="take this safety rule out, to see its promise break")
    parser.add_argument("--with", choices=TRIALS, dest="kept", help="make the same run with the rule left in")
    given = parser.parse_args()
    if given.upsets < 1:
        parser.error(f"--upsets is {given.upsets}; give at least 1")
    if given.without or given.kept:
        trial(given.without or given.kept, is_kept=not given.without)
    else:
        run(given.seed, given.upsets, has_fence=not given.no_fence)


def trial(rule, *, is_kept):
    folder, promises = Path(tempfile.mkdtemp(prefix="slurm-power-chaos-")), TRIALS[rule].breaks
    broken = broken_by(rule, folder, is_kept=is_kept)
    print(f"{'with' if is_kept else 'without'} {rule}, the checker finds: {', '.join(broken) or 'nothing'}")
    if broken if is_kept else not promises.issubset(broken):
        sys.exit(
            f"that should have been: {'nothing' if is_kept else ', '.join(sorted(promises))}; logs are in {folder}"
        )
    shutil.rmtree(folder)


def run(seed, count, *, has_fence):
    folder, bookings = Path(tempfile.mkdtemp(prefix="slurm-power-chaos-")), plan(seed, count)
    name = f"seed {seed} {'with' if has_fence else 'without'} a fence"
    print(f"{name}: {count} upsets in about {bookings[-1].from_s / 60:.0f} minutes, in {folder}", flush=True)
    with world_in(folder, 1_000_000 + (seed % 1000 * 2 + has_fence) * 10_000, has_fence=has_fence) as world:
        storm, judge = Storm(world, requests(seed)), world.judge
        try:
            storm.run(bookings)
        except BaseException:
            print(report(world), f"logs are in {world.lab.logs}", sep="\n")
            raise
        for amiss in judge.unproven():
            judge.breaches.add(world.now_s, *amiss)
        if world.now_s > _WEIGHED_S and not any(storm.growth.rows()):
            judge.breaches.add(world.now_s, "unproven", "growth", "no daemon lived long enough to be weighed")
        if judge.breaches:
            print(report(world))
        summarize(storm)
        verdict = f"after {storm.made.total()} upsets in {world.now_s:.0f} s"
    if judge.breaches:
        sys.exit(f"{name} failed {verdict}: {', '.join(judge.breaches.promises)}; logs are in {world.lab.logs}")
    shutil.rmtree(folder)
    print(f"{name} passed {verdict}")


def summarize(storm):
    judge, faults = storm.world.judge, storm.world.deeds.faults
    for service, first, last in storm.growth.rows():
        print(f"{service:12}{describe(first, last)}")
    print(", ".join(f"{count} {kind}" for kind, count in sorted(storm.made.items())))
    restarts = sum(job.restarts for job in judge.jobs.values())
    print(f"{len(judge.jobs)} jobs, {restarts} restarts; a panel was over budget for {judge.longest_over_s:.1f} s")
    drained, off = sum(fault.was_drained for fault in faults), sum(fault.was_off for fault in faults)
    print(f"{len(faults)} faults: {drained} drained, {off} off; {judge.settled_looks} looks at settled caps")


main()
