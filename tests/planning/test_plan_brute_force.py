"""The search against trying everything, with sums of its own that share no code with it."""

import itertools
import math
import os
import random

import numpy as np
import pytest

from slurm_power.config.schema import Config
from slurm_power.curves.measured import MEASURED, ZEUS
from slurm_power.curves.sheet import read_curves
from slurm_power.errors import SlurmPowerError
from slurm_power.planning.provisioning import search
from slurm_power.planning.provisioning.site import PlanOptions, Site

SEEDS = range(int(os.environ.get("PLAN_SEEDS", 12)))
CURVES = (*MEASURED, *ZEUS)


def best_of(config=None, **request):
    return search.CapPlan(Site(PlanOptions(**request), config and Config.model_validate(config)))


def paces(curve):
    """By whole cap."""
    caps_w = range(int(curve.caps_w[0]), int(curve.caps_w[-1]) + 1)
    return dict(zip(caps_w, np.interp(caps_w, curve.caps_w, curve.throughputs) / curve.throughputs[-1], strict=True))


def check_one_budget(curve, source, rng):
    gpus, host_w, rack_w = rng.choice([1, 4, 8]), rng.randint(100, 2000), rng.randint(0, 900)
    budget_w, cooling, rack_budget_w = rng.randint(60_000, 400_000), rng.randint(0, 20), rng.randint(9000, 25_000)
    totals = {}
    for cap_w, pace in paces(curve).items():
        node_w, size, racks = host_w + gpus * cap_w, 0, 0
        while rack_w + (size + 1) * node_w <= rack_budget_w:
            size += 1
        while (racks + 1) * (rack_w + size * node_w) * (100 + cooling) <= 100 * budget_w:
            racks += 1
        totals[cap_w] = racks * size * gpus * pace
    plan = best_of(
        curves=(source,),
        budget_w=budget_w,
        cooling=cooling / 100,
        gpus_per_node=gpus,
        host_w=host_w,
        rack_overhead_w=rack_w,
        rack_budget_w=rack_budget_w,
    )
    most = max(totals.values())
    assert plan.best.cap_w == min(cap_w for cap_w in totals if totals[cap_w] > most - 1e-9)
    assert plan.gain(plan.best) == pytest.approx(most / totals[max(totals)] - 1)


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.name)
def test_on_the_built_in_curves(curve):
    rng = random.Random(curve.name)
    for _ in range(3):
        check_one_budget(curve, curve.name, rng)


def test_on_the_published_sweeps(samples):
    rng = random.Random(1)
    for path in sorted((samples / "power/throughput").glob("*.csv")):
        for curve in read_curves(path)[:: 1 if len(SEEDS) > 12 else 20]:
            check_one_budget(curve, f"{path}:{curve.name}", rng)


class RandomSite:
    """A few nodes under up to three levels, some with two cords and some on one phase."""

    def __init__(self, rng, count, *, is_plain, are_alike):
        self.devices = {}
        racks = {feed: self._grow(rng, feed, is_plain) for feed in ("A" if is_plain else "AB")}
        self.nodes = {}
        for name in (f"n{i}" for i in range(count)):
            feeds = rng.sample(sorted(racks), rng.randint(1, len(racks)))
            cords = [(rng.choice(racks[feed]), None if is_plain else rng.choice([None, "L1", "L2"])) for feed in feeds]
            self.nodes[name] = (*((4, 700) if are_alike else (rng.choice([2, 4]), rng.choice([500, 900]))), cords)

    def _grow(self, rng, feed, is_plain):
        def add(name, parent, low_w, high_w):
            budget = {"budget": rng.randint(low_w, high_w), "other_load": rng.choice([0, 300])}
            amps = {"amps": rng.randint(10, 25), "volts": 415} if not is_plain and rng.random() < 0.4 else {}
            self.devices[name] = {"name": name, "parent": parent, "feed": feed, **budget, **amps}
            return name

        top = add(f"msb{feed}", None, 6000, 13_000)
        panels = [add(f"rpp{feed}{i}", top, 4000, 9000) for i in range(2)]
        return [add(f"rack{feed}{i}", rng.choice(panels), 2500, 7000) for i in range(3)] + panels[:1]

    def config(self, max_w):
        devices = []
        for name, device in self.devices.items():
            hung = {node: line for node, (*_, cords) in self.nodes.items() for on, line in cords if on == name}
            phases = {line: [node for node in hung if hung[node] == line] for line in set(hung.values()) - {None}}
            devices.append(device | ({"nodes": list(hung), "phases": phases} if hung else {}))
        hardware = [{"nodes": n, "gpus": g, "overhead": w, "gpu_max": max_w} for n, (g, w, _) in self.nodes.items()]
        return {"device": devices, "hardware": hardware}

    def _above(self, name):
        return [name, *self._above(self.devices[name]["parent"])] if name else []

    def fits(self, draws_w):
        """For each row of nodes' draws: whether all devices keep 97% of their limits, whichever feed is lost."""
        fits = np.ones(len(draws_w), bool)
        for lost, (name, device) in itertools.product((None, "A", "B"), self.devices.items()):
            for line in (None, "L1", "L2", "L3") if "amps" in device else (None,):
                shares = []
                for *_, cords in self.nodes.values():
                    live = [(on, wired) for on, wired in cords if self.devices[on]["feed"] != lost]
                    parts = [
                        1 if not line else wired == line if wired else 1 / 3
                        for on, wired in live
                        if name in self._above(on)
                    ]
                    shares.append(sum(parts) / max(1, len(live)))
                other_w = sum(other["other_load"] for key, other in self.devices.items() if name in self._above(key))
                limit_w = device["amps"] * 415 / math.sqrt(3) * 0.95 if line else device["budget"]
                fits &= draws_w @ shares + other_w / (3 if line else 1) <= 0.97 * limit_w + 1e-6
        return fits


def try_everything(site, curve, counts, idle_w):
    """The most throughput over every cap and every row of counts."""
    gpus, overheads_w = (np.array([node[i] for node in site.nodes.values()]) for i in (0, 1))
    counts, by_cap = np.array(list(counts)), paces(curve)
    draws_w = np.vstack([counts * (overheads_w + gpus * cap_w) + (counts == 0) * idle_w for cap_w in by_cap])
    return (np.concatenate([counts @ gpus * pace for pace in by_cap.values()]) * site.fits(draws_w)).max()


def check_tree(site, curve, expected, **request):
    config = site.config(curve.caps_w[-1])
    if not expected:
        with pytest.raises(SlurmPowerError, match=r"let some nodes idle|fits within|before any planned GPU"):
            best_of(config, curves=(curve.name,), **request)
        return
    plan = best_of(config, curves=(curve.name,), **request)
    assert (plan.best.throughput, plan.is_exact) == (pytest.approx(expected), True)
    assert min(map(plan.best.room_w, plan.site.limits)) > -1e-3


@pytest.mark.parametrize("seed", SEEDS)
def test_on_random_trees_with_the_nodes_that_they_have(seed):
    rng = random.Random(seed)
    site, curve = RandomSite(rng, 6, is_plain=seed % 2, are_alike=seed % 3), rng.choice(CURVES)
    idle_w = rng.choice([None, 0, 350])
    counts = itertools.product((1,) if idle_w is None else (0, 1), repeat=6)
    check_tree(site, curve, try_everything(site, curve, counts, idle_w or 0), is_installed=True, idle_w=idle_w)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_random_trees_filled_with_new_nodes(seed):
    rng = random.Random(seed)
    site, curve = RandomSite(rng, 3, is_plain=seed % 2, are_alike=True), rng.choice(CURVES)
    size = rng.choice([1, 1, 2])
    # No panel can carry nine nodes, even at the lowest cap.
    counts = itertools.product(range(0, 9, size), repeat=3)
    check_tree(site, curve, try_everything(site, curve, counts, 0), nodes_per_rack=size)


def test_a_solver_that_runs_out_of_time_still_keeps_every_limit(monkeypatch):
    monkeypatch.setattr(search, "SOLVER_S", -1)
    monkeypatch.setattr(search, "_HURRIED_SOLVE_S", 0.0)
    site = RandomSite(random.Random(2), 8, is_plain=False, are_alike=True)
    plan = best_of(site.config(400), curves=("pt_mpt_7b_fast",))
    assert (plan.is_exact, plan.best.gpus > 0) == (False, True)
    assert min(map(plan.best.room_w, plan.site.limits)) > -1e-3
