"""The whole controller, in a closed loop, on random trees."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.config.types import TIERS
from slurm_power.dimmer.decide import DEADBAND_W
from tests.dimmer.hall import METER, Hall, device, hardware

FLOORS_W = {"flexible": 200, "normal": 250, "critical": 300}
NODE_W, GPUS = 300, 2
SETTINGS = "normal_floor = 250\ncritical_floor = 300\ndip_s = 9\nmemory_s = 9"


@st.composite
def halls(draw):
    """Each device's budget allows its nodes' floors, and anything up to more than they can draw."""
    parents = [None, *(draw(st.integers(0, i)) for i in range(draw(st.integers(0, 5))))]
    homes = draw(st.lists(st.integers(0, len(parents) - 1), min_size=1, max_size=8))

    def is_under(i, top):
        return i is not None and (i == top or is_under(parents[i], top))

    tables = [hardware(f"n{i}", GPUS, draw(st.sampled_from((700, 1000))), NODE_W) for i in range(len(homes))]
    for i, parent in enumerate(parents):
        count = sum(is_under(home, i) for home in homes)
        usable_w = 10 + count * (NODE_W + GPUS * draw(st.integers(300, 900)))
        more = (f'parent = "d{parent}"\n' if parent is not None else "") + draw(st.sampled_from((METER, "")))
        tables.append(device(f"d{i}", usable_w, ",".join(f"n{n}" for n, home in enumerate(homes) if home == i), more))
    hall = Hall(*tables, dimmer=SETTINGS, node_w=NODE_W)

    owners = [draw(st.integers(0, 4)) for _ in homes]  # 0 leaves a node idle.
    for job_id in sorted(set(owners) - {0}):
        hall.start(
            job_id,
            *(f"n{n}" for n, owner in enumerate(owners) if owner == job_id),
            tier=draw(st.sampled_from(TIERS)),
            wants_w=draw(st.just(2000) | st.integers(100, 700)),
            cap_w=draw(st.just(700) | st.integers(300, 700)),
        )
        hall.run(draw(st.integers(0, 4)))
    return hall, sorted(set(owners) - {0})


def settled_caps_w(hall, jobs):
    """After 80 s caps may only rise, and within ten minutes they must stand still for good."""
    hall.run(80)
    # `cap_w` fails for a job with two caps.
    seen_w = hall.run(60, lambda: tuple(map(hall.cap_w, jobs)))
    while len(set(seen_w[-60:])) > 1:
        assert len(seen_w) < 520, "the caps have not settled"
        seen_w += hall.run(20, lambda: tuple(map(hall.cap_w, jobs)))
    assert (np.diff(seen_w, axis=0) >= 0).all()
    return seen_w[-1]


@pytest.mark.xfail(strict=True, reason="a raise counts as used until the job's peak has been measured again")
def test_caps_settle_within_80_s_where_a_job_draws_just_under_its_cap():
    """Job 2 stops at 399 W, so each raise is set aside for it, and is freed for the next only after `memory_s`."""
    tables = hardware("n[1-2]", GPUS, 700, NODE_W), device("a", 2 * NODE_W + GPUS * (200 + 399) + 10, "n[1-2]")
    hall = Hall(*tables, dimmer=SETTINGS, node_w=NODE_W)
    hall.start(1, "n1", tier="flexible")
    hall.start(2, "n2", wants_w=399)
    hall.run(80)
    assert len(set(hall.run(25, lambda: (hall.cap_w(1), hall.cap_w(2))))) == 1


@settings(max_examples=40)
@given(halls())
def test_caps_settle_evenly_within_budget_and_in_tier_order(case):
    hall, jobs = case
    caps_w = settled_caps_w(hall, jobs)
    cap_w, gpu = dict(zip(jobs, caps_w, strict=True)), {job_id: hall.of(job_id)[0] for job_id in jobs}
    devices = hall.tree.devices
    assert all(hall.draw_w(name) <= devices[name].budget * 0.97 + 1 for name in devices)
    assert all(cap_w[j] >= FLOORS_W[gpu[j].tier] for j in jobs)

    def above(job_id):
        return {d for node, gpus in hall.gpus.items() if job_id in gpus[0].job_ids for d in hall.tree.feeds[node]}

    def is_full(name):
        return hall.draw_w(name) > devices[name].budget * 0.97 - 2 * DEADBAND_W * GPUS * len(
            hall.tree.nodes_under[name]
        )

    def yields_to(other, job_id):
        rank, other_rank = TIERS.index(gpu[job_id].tier), TIERS.index(gpu[other].tier)
        share, other_share = (cap_w[j] / max(g.max_w for g in hall.of(j)) for j in (job_id, other))
        is_no_better = other_share <= share + 0.02 or gpu[other].draw_w <= share * 1000 + 2 * DEADBAND_W
        at_floor = cap_w[other] <= FLOORS_W[gpu[other].tier] + DEADBAND_W
        return other_rank > rank or at_floor or (other_rank == rank and is_no_better)

    # A job that is held back has a full device above it, on which nobody has watts that should be its own.
    for job_id in (j for j in jobs if cap_w[j] < min(gpu[j].cap_w, gpu[j].wants_w)):
        rivals = [(other, above(other)) for other, me in permutations(jobs, 2) if me == job_id]
        assert any(
            is_full(name) and all(yields_to(other, job_id) for other, its in rivals if name in its)
            for name in above(job_id)
        )
