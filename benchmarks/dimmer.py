"""Runs the real dimmerd and recorder against 10,375 simulated agents, each on its own encrypted loopback socket.

The baseline is the same run at a tenth of the size. Part of the way through, every MSB is curtailed and then
cleared: the gaps between the raises that follow show dimmerd's cycle from outside.
"""

import heapq
import math
import random
import select
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
import zmq
from big_hall import JOBS, NODES, Node, place_jobs, start_job, tree_toml

from slurm_power.config.load import load_config
from slurm_power.config.schema import Config
from slurm_power.wire.key import create_key, load_key
from slurm_power.wire.messages import Curtailment, Curtailments, Lease, decode, encode
from slurm_power.wire.sockets import Link, allow_many_files

CURTAIL_AT_S, CLEAR_AT_S, END_AT_S = 40, 60, 100
PROCESSES = 2  # for the agents, whose sockets take two files each
POLLIN = int(zmq.POLLIN)
TARGET_MB = 1000
CYCLE_SLACK_S = 0.5


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_config(folder: Path, nodes: int) -> Path:
    path = folder / "slurm-power.toml"
    ports = "".join(f"{name}_port = {free_port()}\n" for name in ("dimmerd", "recorder", "query", "curtail"))
    path.write_text(
        f'mode = "enforce"\n[controller]\nhosts = "127.0.0.1"\n{ports}'
        f'[paths]\nkey = "{folder}/key"\nstate = "{folder}/state"\nrun = "{folder}/run"\n'
        f'[slurm]\nconf = "{folder}/no-slurm.conf"\n{tree_toml(nodes)}'
    )
    create_key(folder / "key")
    return path


@dataclass
class Tally:
    joined_s: float = 0
    lost: int = 0
    least_left_s: float = math.inf
    changes: list[tuple[float, int, int]] = field(default_factory=list)  # when, which node, and by how many watts


class Agents:
    """Some of the hall's, in one thread. Each reports every interval and when its limit changes, as a real one does."""

    def __init__(self, config: Config, count: int, jobs: int, own: range) -> None:
        self.tally, self.expires_s = Tally(), dict.fromkeys(own, math.inf)
        # The same seed in every process, so that all see the same jobs start.
        self._nodes, self._chance, self._last_job = [Node(f"n{i}") for i in range(count)], random.Random(2), jobs
        self._jobs = place_jobs(self._nodes, jobs, self._chance)
        self._interval_s, key = config.dimmer.interval_s, load_key(config.paths.key)
        self._links = {i: Link("127.0.0.1", config.controller.dimmerd_port, key, sends_often=True) for i in own}
        self._poll, self._by_fd = select.epoll(), {link.handle.FD: i for i, link in self._links.items()}
        for fd in self._by_fd:
            self._poll.register(fd, select.EPOLLIN)
        self._due = [(time.monotonic() + self._interval_s * i / count, i) for i in own]

    def run_until(self, end_s: float) -> None:
        while (now_s := time.monotonic()) < end_s:
            while self._due[0][0] <= now_s:
                self.report(heapq.heapreplace(self._due, (now_s + self._interval_s, self._due[0][1]))[1])
            for fd, _ in self._poll.poll(0, len(self._links)):
                self._receive(self._by_fd[fd])
            time.sleep(max(0, now_s + 0.02 - time.monotonic()))

    def replace_a_job(self) -> None:
        self._last_job += 1
        start_job(self._last_job, self._chance.choice(self._jobs), self._chance)

    def curtail(self, curtailments: Curtailments) -> None:
        """dimmerd takes newer curtailments from any agent, which spares this benchmark a MUNGE."""
        first = next(iter(self._links))
        self._nodes[first].curtailments = curtailments
        self.report(first)

    def report(self, i: int) -> None:
        self._links[i].send(encode(self._nodes[i].report(time.monotonic())))
        if self._links[i].handle.EVENTS & POLLIN:  # A send can swallow the signal that a message waits.
            self._receive(i)

    def _receive(self, i: int) -> None:
        node, tally, before_w = self._nodes[i], self.tally, self._nodes[i].limit_w
        for frames in self._links[i].receive():
            lease, now_s = decode(frames[-1], Lease), time.monotonic()
            tally.least_left_s = min(tally.least_left_s, self.expires_s[i] - now_s)
            tally.lost += now_s > self.expires_s[i]
            self.expires_s[i] = lease.report_sent_s + lease.lease_s
            node.obey(lease)
        if node.limit_w != before_w:
            tally.changes.append((time.monotonic(), i, node.limit_w - before_w))
            self.report(i)


def play(path: Path, count: int, jobs: int, own: range, began_s: float) -> Tally:
    allow_many_files()
    zmq.Context.instance().max_sockets = len(own) + 10
    config = load_config(path)
    agents = Agents(config, count, jobs, own)
    msbs = [device for device in config.device if not device.parent]
    curtailments = {
        CURTAIL_AT_S: Curtailments(
            1, tuple(Curtailment(device=d.name, to_w=0.75 * d.budget, starts_at=0) for d in msbs)
        ),
        CLEAR_AT_S: Curtailments(2),
    }
    for second in range(END_AT_S):
        if math.inf in agents.expires_s.values():
            agents.tally.joined_s = second + 1
        if second in curtailments:
            agents.curtail(curtailments[second])
        agents.replace_a_job()
        agents.run_until(began_s + second + 1)
    agents.tally.lost += sum(not time.monotonic() < at_s < math.inf for at_s in agents.expires_s.values())
    return agents.tally


def cycles_s(changes: list[tuple[float, int, int]], since_s: float, step_w: int) -> list[float]:
    raised_s = defaultdict(list)
    for at_s, node, change_w in changes:
        if at_s > since_s:
            raised_s[node].append(at_s if change_w == step_w else math.nan)
    gaps_s = (later - earlier for times_s in raised_s.values() for earlier, later in pairwise(times_s))
    return [gap_s for gap_s in gaps_s if not math.isnan(gap_s)]


def measure(folder: Path, count: int, jobs: int) -> list[str]:
    path = write_config(folder, count)
    config = load_config(path)
    with (folder / "log").open("w") as log:
        dimmerd, recorder = (
            psutil.Popen([sys.executable, "-m", "slurm_power", name, "--config", path], stderr=log)
            for name in ("dimmerd", "recorder")
        )
    try:
        began_s, shares = time.monotonic(), [range(first, count, PROCESSES) for first in range(PROCESSES)]
        with ProcessPoolExecutor(PROCESSES) as pool:
            tallies = list(pool.map(partial(play, path, count, jobs, began_s=began_s), shares))
        cpu = sum(dimmerd.cpu_times()[:2]) / (time.monotonic() - began_s)
        peak_mb = int(Path(f"/proc/{dimmerd.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    finally:
        for process in (dimmerd, recorder):
            process.kill()
            process.wait()

    changes, lost = sorted(change for tally in tallies for change in tally.changes), sum(t.lost for t in tallies)
    first_cut_s = {}
    for at_s, node, change_w in reversed(changes):
        if change_w < -50 and 0 < at_s - began_s - CURTAIL_AT_S < 10:
            first_cut_s[node] = at_s - began_s - CURTAIL_AT_S
    step_w = round(config.dimmer.raise_w_per_s * config.dimmer.interval_s)
    gaps_s = cycles_s(changes, began_s + CLEAR_AT_S, step_w)
    cycle_s, late_s = statistics.median(gaps_s), statistics.quantiles(gaps_s, n=100)[-1]
    print(
        f"{count:7}{max(t.joined_s for t in tallies):8.0f} s{lost:6}{min(t.least_left_s for t in tallies):10.1f} s"
        f"{cycle_s:6.2f} s{late_s:6.2f} s"
        f"{statistics.quantiles(first_cut_s.values(), n=20)[-1]:8.1f} s{cpu:6.0%}{peak_mb:6.0f} MB"
    )
    missed = {
        "a lease was lost": lost,
        "the cycle slipped": cycle_s > config.dimmer.interval_s * 1.02 or late_s > cycle_s + CYCLE_SLACK_S,
        f"over {TARGET_MB} MB": peak_mb > TARGET_MB,
        "dimmerd failed": "Traceback" in (folder / "log").read_text(),
    }
    return [what for what, happened in missed.items() if happened]


def main() -> None:
    if allow_many_files() < NODES + 200:
        sys.exit(f"this needs {NODES + 200} open files; raise `ulimit -Hn`")
    print(" AGENTS  ALL JOIN  LOST  LEAST LEFT   CYCLE     P99   P95 CUT   CPU     PEAK")
    missed = []
    for count, jobs in ((NODES // 10, JOBS // 10), (NODES, JOBS)):
        with tempfile.TemporaryDirectory() as folder:
            missed += measure(Path(folder), count, jobs)
    if missed:
        sys.exit("; ".join(missed))


if __name__ == "__main__":
    main()
