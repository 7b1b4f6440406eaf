"""Two real controllers, and nodes that keep the agent's own rule for their leases."""

from dataclasses import dataclass, field

import pytest

from slurm_power.agent.caps.limits import allowance
from slurm_power.agent.caps.state import HeldLease
from slurm_power.config.load import parse_config
from slurm_power.dimmer.controller import Controller
from slurm_power.meters.reading import MeterReading
from slurm_power.wire.messages import GpuReport, PowerReport
from tests.dimmer.hall import IDLE_W, METER, device, hardware

FIRST, STANDBY = "first", "standby"


@dataclass
class Node:
    """One GPU, beside 300 W."""

    name: str
    safe_w: int
    job_id: int = 0
    reaches: set = field(default_factory=lambda: {FIRST, STANDBY})
    leases: dict = field(default_factory=dict)

    def limit(self, now_s):
        return allowance("gpu", self.leases.values(), self.safe_w, now_s)

    def draw_w(self, now_s):
        return self.limit(now_s).watts if self.job_id else IDLE_W

    def report(self, host, now_s):
        limit, first = self.limit(now_s), self.leases.get(FIRST)
        figures = {"min_w": 100, "max_w": 700, "cap_w": 700, "lease_w": limit.watts, "limit_w": limit.watts}
        figures |= {"draw_w": self.draw_w(now_s), "has_lease": limit.is_leased}
        job_ids = (self.job_id,) if self.job_id else ()
        gpu = GpuReport(uuid="gpu", job_ids=job_ids, tier="normal", mode="enforce", obeys=True, **figures)
        has_primary = host == STANDBY and first is not None and now_s < first.expires_s
        return PowerReport(
            node=self.name, sent_s=now_s, gpus=(gpu,), has_primary=has_primary, is_to_standby=host == STANDBY
        )

    def take(self, host, lease):
        if lease and host in self.reaches:
            self.leases[host] = HeldLease(lease.limits_w, lease.report_sent_s + lease.lease_s, lease.lease_s)


class Pair:
    def __init__(self, *tables):
        config = parse_config('mode = "enforce"\n' + "".join(tables))
        self.tree, self.now_s, self.extra_w = config.tree, 0, 0
        self.nodes = {name: Node(name, safe_w) for name, safe_w in config.safe_caps_w().items()}
        self.dimmerds = {host: Controller(config, 0) for host in (FIRST, STANDBY)}
        self.running, self.reading = {FIRST, STANDBY}, {FIRST, STANDBY}

    def draw_w(self, name="a"):
        return self.extra_w + sum(300 + self.nodes[n].draw_w(self.now_s) for n in self.tree.nodes_under[name])

    def run(self, seconds):
        """Return the highest draw."""
        return max(self._step() for _ in range(seconds))

    def _step(self):
        self.now_s += 1
        draw_w = self.draw_w()
        for host in sorted(self.running):
            dimmerd = self.dimmerds[host]
            readings = {"a": MeterReading(draw_w, self.now_s)} if host in self.reading else {}
            for node in self.nodes.values():
                if host in node.reaches:
                    node.take(host, dimmerd.take_report(node.report(host, self.now_s), self.now_s))
            if dimmerd.is_due(readings, self.now_s):
                for name, lease in dimmerd.tick(readings, self.now_s, self.now_s).leases.items():
                    self.nodes[name].take(host, lease)
        return max(draw_w, self.draw_w())


def busy_panel(jobs):
    pair = Pair(hardware("n[1-4]", gpus=1), device("a", 3300, "n[1-4]"))
    for job_id in range(1, jobs + 1):
        pair.nodes[f"n{job_id}"].job_id = job_id
    return pair


@pytest.mark.parametrize("lost", [FIRST, STANDBY])
def test_the_one_that_missed_an_overload_does_not_bring_it_back_when_the_other_is_lost(lost):
    pair = busy_panel(jobs=2)
    pair.run(60)
    # Only one of them looks while the overload lasts. The other then finds a panel at just under its trigger.
    pair.running, pair.extra_w = {lost}, 900
    pair.run(3)
    pair.running = {FIRST, STANDBY}
    pair.run(60)
    pair.running.remove(lost)
    assert pair.run(90) <= 3301


def test_a_first_dimmerd_that_wakes_with_old_leases_raises_nothing():
    pair = busy_panel(jobs=2)
    pair.run(60)
    pair.running = {STANDBY}
    pair.run(15)
    pair.nodes["n3"].job_id, pair.nodes["n4"].job_id = 3, 4
    pair.run(30)
    pair.running = {FIRST, STANDBY}
    assert pair.run(5) <= 3301
    pair.running = {FIRST}
    assert pair.run(60) <= 3301


def test_a_standby_that_has_never_read_the_meter_lends_nothing_above_the_safe_caps():
    pair = busy_panel(jobs=2)
    pair.reading = {FIRST}
    pair.run(60)
    assert pair.nodes["n1"].limit(pair.now_s).watts == 700
    pair.running = {STANDBY}
    pair.run(15)
    assert pair.nodes["n1"].limit(pair.now_s).watts == pair.nodes["n1"].safe_w


def test_two_dimmerds_that_each_reach_half_of_a_panel_do_not_both_lend_its_spare_watts():
    """The parent makes the safe caps low, so each dimmerd finds room beside the nodes that it cannot hear."""
    panels = device("a", 3400, "n[1-4]", 'parent = "top"'), device("b", 9000, "n[5-12]", f'parent = "top"\n{METER}')
    pair = Pair(hardware("n[1-12]", gpus=1), device("top", 8400, more=""), *panels)
    for number in range(1, 5):
        pair.nodes[f"n{number}"].reaches = {FIRST if number <= 2 else STANDBY}
        pair.nodes[f"n{number}"].job_id = number
    assert 4 * (300 + pair.nodes["n1"].safe_w) < pair.run(120) <= 3401
