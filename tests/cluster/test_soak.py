"""All that is no node's fault, at random. `make soak` runs it for half an hour."""

import os
import random
import time

import pytest

from slurm_power.lab import cluster, faults, hardware
from tests.cluster.site import TRAIN

pytestmark = pytest.mark.slow
SPEC = {"first_job_id": 23_000}
# Less patient than the defaults, so that more outages outlast it.
WATCHDOG = "pulse_s = 0.5\nsilent_s = 1.5"
SECONDS = float(os.environ.get("SOAK_S", 30))
XIDS = (13, 31, 43, 45)


def test_application_faults_dimming_and_restarts_drain_no_node_and_requeue_no_job(site):
    chance, lab = random.Random(int(os.environ.get("SOAK_SEED", 1))), site.lab
    train = f"{TRAIN} --steps 1000000"
    jobs = [site.start(f"-N{count}", "--gres=gpu:2", script=train) for count in (4, 3)]

    def log_xids(node):
        for xid in chance.choices(XIDS, k=chance.choice((1, 1000))):
            hardware.write_log(lab, node, f"NVRM: Xid (PCI:0000:18:00): {xid}, pid=7, name=python, Ch 00000008")

    def restart(name):
        cluster.ask_service_manager(lab, "kill", name)
        cluster.start(lab, name)

    def lose_agent(node):
        before = len(site.new_events("agent_silent", node=node))
        site.until("its heartbeat", lambda: site.json("node", node)["agent_age_s"] is not None)
        site.until("its last alert's end", lambda: len(site.new_events("agent_back", node=node)) >= before)
        cluster.ask_service_manager(lab, "kill", f"agent:{node}")
        site.until("the alert", lambda: len(site.new_events("agent_silent", node=node)) > before)
        cluster.start(lab, f"agent:{node}")

    def restart_slurmctld(_):
        site.kill_slurmctld(jobs[0])
        cluster.start(lab, "slurmctld")

    upsets = [
        log_xids,
        lose_agent,
        restart_slurmctld,
        lambda _: site.cli("curtail", chance.choice(("rpp1", "rpp2")), "--to", f"{chance.randint(50, 70)}%"),
        lambda node: faults.inject(lab, node, "limit-reset"),
        lambda node: restart(f"agent:{node}"),
        lambda node: restart(f"slurmd:{node}"),
        *(lambda _, name=name: restart(name) for name in ("watchdog", "dimmerd", "recorder", "prioritizer")),
    ]
    until_s = time.monotonic() + SECONDS
    while time.monotonic() < until_s:
        site.cli("curtail", "--clear")
        for upset in chance.sample(upsets, len(upsets)):
            upset(chance.choice(lab.spec.node_names))

    for kind in ("fault", "dim", "agent_silent"):
        site.wait_event(kind)
    assert [(site.status(job).state, site.status(job).attempt) for job in jobs] == [("RUNNING", 0)] * 2
    assert not [node for node in site.slurm.nodes().values() if node.reason or node.is_drained]
    assert "pwr:" not in (lab.logs / "slurmctld.log").read_text()
    # The same watchdog is not simply deaf.
    site.cli("lab", "fault", "n1", "xid79")
    site.wait_event("drain", node="n1")
