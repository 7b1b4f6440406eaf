"""Nodes with 2,300 W of overhead beside 2,800 W of GPUs, where a low meter looks most like a low overhead."""

import math
import random
from dataclasses import dataclass
from itertools import groupby

import pytest

from slurm_power.meters.reading import MeterReading
from tests.dimmer.hall import Hall, device, hardware

BUDGET_W = 7900
PACES = {"default": "", "lab": "interval_s = 1\nraise_w_per_s = 50"}


@dataclass
class Site:
    pace: str = "default"
    lag_s: int = 0
    noise: float = 0
    node_w: int = 2300
    fans: float = 0  # the share of a node's overhead that goes when it is idle
    loss: float = 0  # what the supplies lose of each watt of the GPUs'; `node_w` has that of a full load
    idle_nodes: int = 0
    is_proven: bool = False
    scale: float = 1
    seed: int = 1
    declared_w: int = 2300
    offset_w: float = 0

    def __post_init__(self):
        nodes = f"n[1-{2 + self.idle_nodes}]"
        self.budget_w = BUDGET_W + self.idle_nodes * (2300 + 280)
        tables = hardware(nodes, overhead=self.declared_w), device("a", 0.97 * self.budget_w, nodes)
        self.hall = Hall(*tables, dimmer=PACES[self.pace], node_w=self.node_w, is_proven=self.is_proven, warm_s=0)
        self.hall.is_slow, self.hall.meters["a"] = self.lag_s > 0 and self.pace == "default", self._read
        self._true_w, self._chance = [], random.Random(self.seed)

    def _read(self, watts):
        self._true_w = [*self._true_w, watts][-self.lag_s - 1 :]
        return MeterReading(
            (self._true_w[0] * self.scale + self.offset_w) * self._chance.gauss(1, self.noise), self.hall.now_s
        )

    def run(self, seconds, scale_per_s=0):
        """Return the longest time over the budget."""

        def is_over():
            self.scale += scale_per_s
            idle = sum(gpus[0].wants_w < 200 for gpus in self.hall.gpus.values())
            unused_w = sum(gpu.max_w - gpu.draw_w for gpus in self.hall.gpus.values() for gpu in gpus)
            self.hall.extra_w["a"] = -self.fans * self.node_w * idle - self.loss * unused_w
            return self.hall.draw_w("a") > self.budget_w

        return max((len(list(run)) for over, run in groupby(self.hall.run(seconds, is_over)) if over), default=0)

    def fill(self, after_s=30):
        self.run(after_s)
        self.hall.start(1, "n1", "n2")
        return self


SITES = {
    "exact": {},
    "lab": {"pace": "lab", "lag_s": 1},
    "late and noisy": {"lag_s": 5, "noise": 0.005},
    "very noisy": {"pace": "lab", "lag_s": 2, "noise": 0.02},
    "fans": {"fans": 0.2, "lag_s": 2, "noise": 0.002},
    "lossy supplies": {"loss": 0.06, "lag_s": 1},
    "half idle": {"idle_nodes": 2, "noise": 0.002},
}
QUICK = ("lab", "late and noisy", "lossy supplies")
sites = pytest.mark.parametrize(
    "traits",
    [pytest.param(traits, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, traits in SITES.items()],
)


@sites
@pytest.mark.parametrize(("scale", "idle_s"), [(0.9, 30), (0.9, 0), (0.75, 30), (0.5, 0)])
def test_a_meter_that_is_low_from_the_start_earns_nothing(traits, scale, idle_s):
    site = Site(**traits, scale=scale).fill(idle_s)
    assert site.run(260) <= 10
    assert (len(site.hall.events_of("meter_lost")), site.hall.controller.lost_meters) == (1, ["a"])


@sites
@pytest.mark.parametrize(("scale", "over_s"), [(0.9, 1), (0.8, 1), (0.5, 1), (0.9, 300), (0.6, 120)])
def test_a_proven_meter_that_drops_or_drifts_earns_nothing(traits, scale, over_s):
    site = Site(**traits, is_proven=True).fill()
    site.run(40)
    assert max(site.run(over_s, (scale - 1) / over_s), site.run(200)) <= 10
    assert (len(site.hall.events_of("meter_lost")), site.hall.controller.lost_meters) == (1, ["a"])


@pytest.mark.parametrize("scale", [0.9, 0.7])
def test_a_meter_that_drops_loses_the_watts_that_it_had_earned_until_it_is_repaired(scale):
    site = Site(node_w=1800).fill()
    site.run(150)
    earned_w = site.hall.cap_w(1)
    site.scale = scale
    assert site.run(200) == 0
    assert site.hall.cap_w(1) == (0.97 * BUDGET_W - 4600) // 8 < earned_w
    site.scale = 1
    assert site.run(200) == 0
    assert site.hall.cap_w(1) == pytest.approx(earned_w, abs=5)
    assert len(site.hall.events_of("meter_back")) == 1


@sites
def test_an_honest_meter_raises_nothing_as_jobs_come_and_go(traits):
    site = Site(**traits).fill()
    for wants_w, seconds in ((700, 100), (70, 15), (700, 60), (300, 50), (70, 90), (700, 100)):
        site.hall.want(1, wants_w)
        assert site.run(seconds) <= 10
    assert not site.hall.events_of("meter_lost")
    assert not any("being tested" in event.summary for event in site.hall.events_of("dim"))


@pytest.mark.parametrize("traits", [{}, {"pace": "lab"}, {"lag_s": 5}, {"noise": 0.001}])
def test_under_a_steady_load_a_short_test_proves_an_honest_meter(traits):
    site = Site(**traits, node_w=1800).fill(after_s=0)
    site.run(20)
    assert site.hall.cap_w(1) <= (0.97 * BUDGET_W - 4600) / 8, "it has earned nothing yet"
    assert site.run(130) == 0
    assert min(site.hall.run(200, lambda: site.hall.draw_w("a"))) > 0.96 * BUDGET_W
    assert not site.hall.events_of("meter_lost")
    assert any("meter is being tested" in event.summary for event in site.hall.events_of("dim"))


@pytest.mark.parametrize(("node_w", "extra_w"), [(2300, 900), (1900, 700)])
def test_another_load_that_comes_and_goes_is_no_fault_of_the_meter(node_w, extra_w):
    site = Site(node_w=node_w, is_proven=True).fill()
    for watts in (0, extra_w, 0, extra_w):
        site.hall.extra_w["a"] = watts
        assert max(site.hall.run(200, lambda: site.hall.draw_w("a"))[10:]) <= BUDGET_W
        assert site.hall.draw_w("a") > 0.96 * BUDGET_W
    assert not site.hall.events_of("meter_lost")


def test_a_doubted_meter_still_counts_where_it_shows_more():
    site = Site(scale=0.9).fill()
    site.run(100)
    site.hall.extra_w["a"] = 1500
    site.hall.run(60)
    assert 0.9 * site.hall.draw_w("a") <= BUDGET_W


def test_a_test_takes_no_job_below_its_floor_and_holds_no_node():
    site = Site(node_w=1800).fill(after_s=0)
    site.hall.reload(site.hall.text.replace("[dimmer]", "[dimmer]\nfloor = 370\nbelow_floors = true"))
    assert min(site.hall.run(200, lambda: site.hall.cap_w(1))) == 370
    assert not site.hall.events_of("over_budget")
    assert "have not proven it" in site.hall.events_of("meter_lost")[0].summary


def test_a_low_meter_hides_no_curtailment_and_a_restart_forgives_nothing():
    site = Site(scale=0.8).fill()
    site.run(100)
    site.hall.restart()
    site.hall.curtail("a", "7000W")
    site.budget_w = 7000
    assert site.run(200) <= 3


def test_a_node_that_is_powered_down_is_no_fault_of_the_meter():
    site = Site(node_w=1800, idle_nodes=1, is_proven=True).fill()
    site.run(60)
    site.hall.silent.add("n3")
    site.hall.controller.asleep = {"n3"}
    site.hall.meters["a"] = lambda watts: MeterReading(watts - 1800 - 280, site.hall.now_s)
    site.hall.run(300)
    assert not site.hall.events_of("meter_lost")


@pytest.mark.parametrize(("idle_w", "scale"), [(1750, 0.9), (1600, 0.85), (1400, 0.8), (1100, 0.7), (700, 0.9)])
def test_neither_the_start_of_a_job_nor_the_end_of_a_dip_proves_a_meter(idle_w, scale):
    site = Site(fans=1 - idle_w / 2300, scale=scale).fill(60)
    for wants_w, seconds in ((700, 100), (70, 40), (700, 100)):
        site.hall.want(1, wants_w)
        assert site.run(seconds) <= 10
    assert site.hall.controller.lost_meters == ["a"]
    assert not site.hall.events_of("meter_back")


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_a_low_meter_overloads_nothing_whatever_the_site_and_a_restart_does_not_bring_it_back(seed):
    rng = random.Random(seed)
    scale, over_s = rng.choice([0.9, rng.uniform(0.5, 0.9)]), rng.choice([0, 1, 1, 60, 300])
    # Load that the config leaves out is known only from a meter that has once read true.
    declared_w = rng.choice([2300, 2600, rng.randint(1500, 2200), 1800] if over_s else [2300, 2600])
    site = Site(
        pace=rng.choice(list(PACES)),
        lag_s=rng.choice([0, 2, 5]),
        noise=rng.choice([0, 0.002, 0.005]),
        fans=rng.uniform(0, 0.55),
        declared_w=declared_w,
        scale=1 if over_s else scale,
        seed=seed,
    ).fill(rng.choice([0, 30, 60]))
    if over_s:
        site.run(rng.randint(70, 160))
        assert site.run(over_s, (scale - 1) / over_s) <= 10
    assert site.run(260) <= 10
    assert site.hall.controller.lost_meters == ["a"]
    site.hall.events.clear()
    site.hall.restart()
    assert site.run(100) <= 10
    assert site.hall.controller.lost_meters == ["a"]
    assert not site.hall.events_of("meter_back")


@pytest.mark.parametrize(("node_w", "offset_w"), [(2300, -900), (2300, -450), (1800, -900)])
def test_no_test_forgives_a_sudden_fall_to_a_new_low(node_w, offset_w):
    site = Site(node_w=node_w).fill()
    site.run(150)
    full_w, site.offset_w = site.hall.cap_w(1), offset_w
    assert site.run(200) == 0
    site.hall.restart()
    assert site.run(200) == 0
    assert [event.kind for event in site.hall.events if "meter_" in event.kind] == ["meter_lost"]
    site.offset_w = 0
    assert site.run(200) == 0
    assert site.hall.cap_w(1) == pytest.approx(full_w, abs=5)
    assert not site.hall.controller.lost_meters


def test_a_load_that_was_taken_away_is_lent_once_the_config_says_so():
    site = Site().fill()
    site.run(100)
    site.hall.node_w = 1850
    site.run(100)
    assert site.hall.controller.lost_meters == ["a"]
    site.hall.reload(site.hall.text.replace("overhead = 2300", "overhead = 1850"))
    site.run(100)
    assert site.hall.draw_w("a") > 0.96 * BUDGET_W
    assert not site.hall.controller.lost_meters


@pytest.mark.parametrize(("node_w", "extra_w"), [(2300, 2000), (2300, 4000), (1800, 4000)])
def test_a_load_that_left_no_room_for_a_test_is_not_kept_once_it_has_gone(node_w, extra_w):
    site = Site(node_w=node_w).fill()
    site.run(150)
    site.hall.extra_w["a"] = extra_w
    site.hall.run(200)
    assert site.hall.held
    site.hall.extra_w["a"] = 0
    site.hall.run(1000)
    assert site.hall.draw_w("a") > 0.96 * BUDGET_W
    assert not site.hall.held
    assert not site.hall.controller.lost_meters


def test_nodes_that_draw_little_when_idle_raise_nothing_as_they_start():
    site = Site(fans=0.7).fill(60)
    site.run(100)
    assert not site.hall.events_of("meter_lost")


@pytest.mark.parametrize("scale", [0.5, 0.7])
def test_on_a_device_that_is_never_full_the_alert_lasts_until_the_meter_is_repaired(scale):
    site = Site(node_w=1800, scale=scale).fill()
    for wants_w, seconds in ((300, 100), (70, 100), (300, 100)):
        site.hall.want(1, wants_w)
        site.run(seconds)
    assert [event.kind for event in site.hall.events if "meter_" in event.kind] == ["meter_lost"]
    site.scale = 1
    site.hall.restart()
    site.run(100)
    assert len(site.hall.events_of("meter_back")) == 1
    assert site.hall.controller.devices.reading.overhead_w[0] > 4500, "it has earned nothing"


def test_a_node_that_was_listed_under_the_wrong_device_leaves_no_load_behind():
    def tables(under_a, under_b):
        return hardware("n[1-3]"), device("a", 6300, under_a), device("b", 6300, under_b)

    hall = Hall(*tables("n[1-2]", "n3"))
    hall.start(1, "n1", "n2")
    hall.reload(hall.text.replace("".join(tables("n[1-2]", "n3")), "".join(tables("n1", "n[2-3]"))))
    hall.run(90)
    hall.end(1)
    hall.reload(hall.text)
    hall.extra_w["b"] = 1  # A figure that never moved would still count as frozen.
    hall.run(90)
    assert {gpu.limit_w for gpus in hall.gpus.values() for gpu in gpus} == {700}
    assert not hall.controller.lost_meters


@pytest.mark.parametrize("scale", [2, 3])
def test_a_meter_that_read_more_than_its_panel_can_carry_leaves_no_load_behind(scale):
    draws_w = []
    for high in (1, scale):
        site = Site(pace="lab", lag_s=1)
        for site.scale, seconds in ((1, 60), (high, 45), (1, 60)):
            site.run(seconds)
        site.fill().run(15)
        draws_w.append(site.hall.draw_w("a"))
    assert draws_w[1] == pytest.approx(draws_w[0], rel=0.01)


@pytest.mark.parametrize("is_then_silent", [False, True])
def test_a_meter_that_shows_too_much_for_half_a_minute_leaves_no_load_behind(is_then_silent):
    draws_w = []
    for extra_w in (0, 1200):
        site = Site(pace="lab", lag_s=1)
        for site.offset_w, seconds in ((0, 60), (extra_w, 30), (math.nan if is_then_silent else 0, 30), (0, 90)):
            site.run(seconds)
        site.fill().run(15)
        draws_w.append(site.hall.draw_w("a"))
    assert draws_w[1] == pytest.approx(draws_w[0], rel=0.01)
