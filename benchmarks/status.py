"""Times `status` and filtered `events`, as commands, with 10,000 nodes and a million events in the history.

The recorder, slurmctld and MUNGE are real. dimmerd's bulletin is of a real decision for the whole hall; it, the
watchdog's and every agent's hello reach the recorder at their usual rates, from this process.
"""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from big_hall import GPUS, JOBS, NODE_W, Node, place_jobs, tree_toml

from slurm_power.config.load import load_config
from slurm_power.config.schema import Config
from slurm_power.dimmer.controller import Controller
from slurm_power.dimmer.reporting import StatusBuilder
from slurm_power.history.records import Event, Hello
from slurm_power.history.store import Store
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.meters.reading import MeterReading
from slurm_power.recorder.client import ask_overview
from slurm_power.watchdog.events import health_status
from slurm_power.watchdog.journal import Incident, Journal
from slurm_power.wire.key import load_key
from slurm_power.wire.messages import Finding, Message, encode
from slurm_power.wire.sockets import Link
from slurm_power.wire.status import HealthStatus, PowerStatus

NODES, EVENTS, INCIDENTS = 10_000, 1_000_000, 200
YEAR_S = 365 * 86_400
RUNS = 11
TARGET_S = 1.0
METER = 'meter = { type = "redfish", url = "https://meter.invalid/" }'
# Slurm never contacts a CLOUD node. n1 is the lab's own.
MORE_NODES = f"""PrivateData=cloud
NodeName=n[0,2-{NODES - 1}] State=CLOUD
PartitionName=hall Nodes=n[0,2-{NODES - 1}]
"""


def history(now: float) -> Iterator[Event]:
    chance = random.Random(3)
    for number in range(EVENTS):
        at, node = now - YEAR_S * (1 - number / EVENTS), f"n{chance.randrange(NODES)}"
        if number % 2:
            summary = f"job {number // 4} dimmed from 700 W to 550 W per GPU: rpp1 draws 190.0 kW of its 190.0 kW"
            details = {"device": "rpp1", "from_w": 700, "to_w": 550}
            yield Event(kind="dim", time=at, job_id=number // 4, summary=summary, details=details)
        else:
            details = {"code": "xid13", "evidence": "NVRM: Xid (PCI:0000:18:00): 13, Graphics Exception " * 3}
            yield Event(kind="fault", time=at, node=node, summary="xid13 gpu0; nothing was done", details=details)


def power_bulletin(config: Config) -> PowerStatus:
    nodes = {f"n{number}": Node(f"n{number}") for number in range(NODES)}
    place_jobs(list(nodes.values()), JOBS, random.Random(2))
    controller, bulletins, deciding_s, writing_s = (
        Controller(config, -config.dimmer.lease_s),
        StatusBuilder("vm"),
        [],
        [],
    )
    for now_s in range(0, 30, 3):
        for node in nodes.values():
            controller.take_report(node.report(now_s), now_s)
        draws_w = {name: NODE_W * 0.9 + GPUS * min(node.wants_w, node.limit_w) for name, node in nodes.items()}
        under = config.tree.nodes_under
        readings = {d.name: MeterReading(sum(map(draws_w.get, under[d.name])) + now_s, now_s) for d in config.device}
        began_s = time.perf_counter()
        outcome = controller.tick(readings, now_s, now_s)
        deciding_s.append((decided_s := time.perf_counter()) - began_s)
        size = len(encode(bulletin := bulletins.write(controller, outcome, {}, time.time())))
        writing_s.append(time.perf_counter() - decided_s)
        for name, lease in dict(outcome.leases).items():
            nodes[name].obey(lease)
    print(
        f"dimmerd's bulletin, of {len(bulletin.devices)} devices and {len(bulletin.dimmed)} dimmed jobs: "
        f"{size / 1000:.0f} kB, in {statistics.median(writing_s) * 1000:.0f} ms "
        f"after a decision of {statistics.median(deciding_s) * 1000:.0f} ms"
    )
    return bulletin


def incidents(config: Config) -> HealthStatus:
    journal, now = Journal(), time.time()
    for number, node in enumerate(random.Random(4).sample(range(NODES), INCIDENTS), 1):
        fault = {"code": f"xid{number % 7}", "meaning": "off the bus", "evidence": "", "action": "requeue"}
        finding = Finding(node=f"n{node}", time=now - number, **fault)
        journal.incidents[number] = Incident(
            number=number, finding=finding, opened_at=now, phase="drained", phase_at=now
        )
    return health_status("vm", journal, {}, config, now)


def speak(config: Config, power: Message, health: Message, stop: threading.Event) -> None:
    link = Link(config.controller.hosts[0], config.controller.recorder_port, load_key(config.paths.key))
    hellos = cycle([encode(Hello(part="agent", host=f"n{n}", version="", config="")) for n in range(NODES)])
    bulletins, tenth = {30: encode(power), 10: encode(health)}, 0
    while not stop.wait(0.1):
        due = [data for every, data in bulletins.items() if tenth % every == 0]
        for data in (*due, *islice(hellos, round(NODES / config.agent.usage_interval_s / 10) + 1)):
            link.send(b"", data)
        tenth += 1
    link.close()


def prepare(lab: Lab) -> Config:
    LabUser(lab).edit_slurm_conf(lambda text: text + MORE_NODES)
    for name in ("recorder", "dimmerd", "watchdog", "prioritizer", "agent:n1"):
        cluster.ask_service_manager(lab, "kill", name)
    contact = lab.config_path.read_text().partition("[caps]")[0]
    lab.config_path.write_text(contact + tree_toml(NODES, METER))
    config = load_config(lab.config_path)
    (config.paths.state / "recorder/attendance.json").unlink(missing_ok=True)
    with closing(Store(config.paths.state / "recorder/history.sqlite")) as store:
        store.add(history(time.time()))
    return config


def seconds(user: LabUser, *argv: str) -> tuple[list[float], str]:
    times_s = []
    for _ in range(RUNS):
        time.sleep(2 * ("status" in argv))  # or the recorder could serve its last answer again
        began_s = time.monotonic()
        output = user.run(*argv)
        times_s.append(time.monotonic() - began_s)
    return times_s, output


def measure(user: LabUser, config: Config) -> list[str]:
    replay = (
        "import json, sqlite3, sys; rows = sqlite3.connect(sys.argv[1]).execute('SELECT record FROM events');"
        "print(len({(e['kind'], e['node']) for e in (json.loads(r) for r, in rows)}))"
    )
    began_s = time.monotonic()
    user.run(sys.executable, "-c", replay, str(config.paths.state / "recorder/history.sqlite"))
    print(f"Baseline: one replay of the history takes {time.monotonic() - began_s:.1f} s")
    print(f"{'COMMAND':60}{'LINES':>6}{'MEDIAN':>9}{'WORST':>9}")
    misses = []
    for command, least_lines in (
        ("sinfo", 3),
        ("slurm-power status", 20),
        ("slurm-power status --json", 1),
        ("slurm-power events -w n77", 20),
        (f"slurm-power events -w n[0-{NODES // 2}]", 1000),
        ("slurm-power events -j 4242", 2),
        ("slurm-power events -S now-1hours", 50),
        ("slurm-power events -S now-52weeks -w n[0-999]", 1000),
    ):
        times_s, output = seconds(user, *command.split())
        lines, median_s = output.count("\n"), statistics.median(times_s)
        print(f"{command:60}{lines:6}{median_s:7.2f} s{max(times_s):7.2f} s", flush=True)
        if lines < least_lines or (median_s > TARGET_S and command.startswith("slurm-power")):
            misses.append(command)
        if command.endswith("--json") and sum(json.loads(output)["node_counts"].values()) != NODES:
            misses.append("the count of nodes")
    return misses


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="slurm-power-bench-") as folder:
        Path(folder).chmod(0o755)
        with cluster.running(Lab(Path(folder)), LabSpec(nodes=1)) as lab:
            config, stop = prepare(lab), threading.Event()
            speaker = threading.Thread(target=speak, args=(config, power_bulletin(config), incidents(config), stop))
            cluster.start(lab, "recorder")
            speaker.start()
            try:
                cluster.wait_for("the agents", lambda: time.sleep(2) or "asleep" not in ask_overview(config).nodes, 120)
                misses = measure(LabUser(lab), config)
                print(LabUser(lab).run("slurm-power", "status"))
            finally:
                stop.set()
                speaker.join()
    if misses:
        sys.exit(f"missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
