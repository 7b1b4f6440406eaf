"""Watts are taken where they cost least, and only among the jobs that have curves."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.config.power import JobCurve
from slurm_power.config.types import TIERS
from slurm_power.dimmer.curve_tables import MarginalThroughput, Slopes, pinned
from slurm_power.dimmer.decide import DEADBAND_W
from slurm_power.meters.reading import MeterReading
from tests.dimmer.hall import Hall, device, hardware

CAPS_W = (200, 300, 400, 500, 600, 700)
SPEEDS = {
    "steep": (25, 42, 58, 73, 87, 100),
    "gentle": (50, 75, 88, 95, 98, 100),
    "flat": (100,) * 6,
    "noisy": (30, 55, 54, 80, 101, 100),
}
CURVES = "".join(JobCurve(name=name, cap_w=CAPS_W, throughput=speeds).toml() for name, speeds in SPEEDS.items())


def running(*curves, even_w=500, text=CURVES, tiers=None, **more):
    """One panel, with a job of one node for each of `curves`."""
    nodes = f"n[1-{len(curves)}]"
    hall = Hall(hardware(nodes), device("a", len(curves) * (200 + 4 * even_w), nodes), text, **more)
    for job_id, curve in enumerate(curves, 1):
        hall.start(job_id, f"n{job_id}", curve=curve, tier=tiers[job_id - 1] if tiers else "normal")
    hall.run(60)
    return hall


def caps_w(hall):
    return tuple(gpus[0].limit_w for gpus in hall.gpus.values())


def test_the_split_is_as_good_as_the_best_one():
    def pace(steep_w, gentle_w):
        return np.interp(steep_w, CAPS_W, SPEEDS["steep"]) + np.interp(gentle_w, CAPS_W, SPEEDS["gentle"])

    found_w = caps_w(running("steep", "gentle"))
    assert sum(found_w) <= 1000
    assert pace(*found_w) > 0.995 * max(pace(watts, 1000 - watts) for watts in range(375, 626)) > 1.02 * pace(500, 500)


@pytest.mark.parametrize(
    ("dimmer", "floor_w"),
    [("", 375), ("curve_floor_percent = 90", 450), ("curve_floor_percent = 100", 500), ("normal_floor = 420", 420)],
)
def test_a_flat_curve_does_not_starve_its_job(dimmer, floor_w):
    steep_w, flat_w = caps_w(running("steep", "flat", dimmer=dimmer))
    assert floor_w <= flat_w <= floor_w + DEADBAND_W
    assert 1000 - 2 * DEADBAND_W <= steep_w + flat_w <= 1000


@pytest.mark.parametrize("curves", [("steep", ""), ("flat", ""), ("steep", "steep"), ("steep", "not-in-the-config")])
def test_with_nobody_to_trade_with_caps_are_even(curves):
    assert caps_w(running(*curves)) == caps_w(running("", "", text=""))


def test_a_job_with_no_curve_keeps_its_share_beside_jobs_that_trade():
    steep_w, flat_w, plain_w = caps_w(running("steep", "flat", ""))
    assert flat_w < plain_w < steep_w
    assert plain_w == pytest.approx(500, abs=DEADBAND_W)


def test_tiers_come_before_curves():
    assert caps_w(running("steep", "flat", tiers=("flexible", "normal"))) == (300, 700)


def test_a_curve_for_another_gpu_model_is_not_used():
    other = JobCurve(name="other", gpu_max=1000, cap_w=CAPS_W, throughput=SPEEDS["flat"]).toml()
    assert caps_w(running("steep", "other", text=CURVES + other)) == (500, 500)


def test_no_job_is_moved_below_the_lowest_cap_that_was_measured():
    short = JobCurve(name="short", cap_w=(460, 700), throughput=(1, 1)).toml()
    assert caps_w(running("steep", "short", text=CURVES + short))[1] == pytest.approx(460, abs=DEADBAND_W)


def test_a_job_whose_nodes_disagree_on_its_curve_has_none():
    hall = running("steep", "flat", "steep")
    hall.start(2, "n3", curve="steep")
    hall.run(60)
    assert caps_w(hall) == pytest.approx((500,) * 3, abs=DEADBAND_W)


def test_a_reload_follows_curves_by_name():
    hall = running("steep", "flat")
    before_w = caps_w(hall)
    hall.reload(hall.text.replace(CURVES, "".join(curve.toml() for curve in reversed(hall.config.dimmer.curve))))
    assert set(hall.run(20, lambda: caps_w(hall))) == {before_w}
    hall.reload(hall.text.replace(CURVES, ""))
    hall.run(30)
    assert caps_w(hall) == pytest.approx((500, 500), abs=DEADBAND_W)


def test_an_event_names_the_curve_and_the_even_share():
    hall = running("steep", "flat", "", even_w=700)
    hall.curtail("a", "75%")
    hall.run(30)
    told = {event.job_id: event for event in hall.events_of("dim")}
    assert [told[job_id].details["to_w"] for job_id in (1, 2, 3)] == pytest.approx(caps_w(hall), abs=DEADBAND_W)
    assert told[2].summary.endswith(f"by its curve flat, and an even share would be {hall.cap_w(3)} W")
    assert (told[2].details["curve"], "curve" in told[3].details) == ("flat", False)


def test_a_job_that_trades_up_to_its_own_cap_is_not_said_to_be_dimmed_to_it():
    hall = running("flat", "flat", even_w=620)
    hall.start(3, "n1", curve="steep")
    hall.run(30)
    assert hall.cap_w(3) == 700
    assert all(event.details["to_w"] < 700 for event in hall.events_of("dim"))


def test_a_noisy_meter_neither_shakes_caps_nor_floods_events():
    hall, rng = running("steep", "steep", "gentle", "noisy"), random.Random(1)
    hall.meters["a"] = lambda watts: MeterReading(watts * rng.gauss(1, 0.005), hall.now_s)
    hall.run(60)
    hall.events.clear()
    assert np.ptp(hall.run(300, lambda: caps_w(hall)), axis=0).max() < 25
    assert not hall.events


@settings(max_examples=30)
@given(st.dictionaries(st.integers(1, 700), st.tuples(st.floats(1e-6, 1e6), st.floats(0.01, 1.4)), min_size=2))
def test_whatever_the_curve_a_higher_price_never_buys_a_higher_cap(points):
    caps, speeds = sorted(points), [points[cap][0] for cap in sorted(points)]
    speeds[-1] = max(speeds[0], speeds[-1])
    curve = JobCurve(name="c", cap_w=caps, throughput=speeds, draw_w=[cap * points[cap][1] for cap in caps])
    found_w = MarginalThroughput([curve]).cap_w(np.zeros(200, int), np.geomspace(1e-4, 1e4, 200))
    assert (np.diff([caps[-1], *found_w, caps[0]]) < 1e-6).all()


# On the last four trees a price ends far below the first guess at it.
@pytest.mark.parametrize("seed", [*range(8), 65, 193, 226, 4294967280])
def test_on_any_tree_curves_keep_budgets_and_floors_and_take_nothing_from_jobs_without(seed):
    rng = random.Random(seed)
    tables = [hardware("n[0-8]"), device("top", 9 * (200 + 4 * rng.randint(400, 600)))]
    for i in range(3):
        usable_w = 3 * (200 + 4 * rng.randint(350, 700))
        tables.append(device(f"p{i}", usable_w, f"n[{3 * i}-{3 * i + 2}]") + 'parent = "top"\n')
    owners = [rng.randint(1, 6) for _ in range(9)]
    jobs = {
        job_id: {
            "curve": rng.choice([*SPEEDS, ""]),
            "tier": rng.choices(TIERS, (1, 6, 1))[0],
            "cap_w": rng.choice((450, 700, 700)),
        }
        for job_id in sorted(set(owners))
    }
    even, curved = Hall(*tables), Hall(*tables, CURVES)
    for hall in (even, curved):
        for job_id, traits in jobs.items():
            hall.start(job_id, *(f"n{n}" for n, owner in enumerate(owners) if owner == job_id), **traits)
        hall.run(60)

    assert len(set(curved.run(10, lambda: tuple(map(curved.cap_w, jobs))))) == 1
    assert all(curved.draw_w(name) <= d.budget * 0.97 + 1 for name, d in curved.tree.devices.items())
    for job_id, traits in jobs.items():
        assert curved.cap_w(job_id) >= max(200, even.cap_w(job_id) * (0.75 if traits["curve"] else 1) - DEADBAND_W)


def measured(draws_w, caps_w=CAPS_W):
    return JobCurve(name="m", gpu_max=700, cap_w=caps_w, throughput=caps_w, draw_w=draws_w)


def slopes_at(curve, limit_w, peak_w):
    limit_w, peak_w = np.array([limit_w], float), np.array([peak_w], float)
    return np.ravel(Slopes([curve]).at(np.zeros(1), limit_w, peak_w, pinned(peak_w, limit_w))).tolist()


@pytest.mark.parametrize(
    ("curve", "limit_w", "peak_w", "expected"),
    [
        (measured((200, 300, 395, 475, 545, 605)), 450, 435, [0.8, 0.8]),
        (measured((200, 300, 395, 475, 545, 605)), 450, 450, [1, 0.5]),  # It draws more than its curve.
        (measured(None), 450, 450, [1, 0.5]),
        (measured((490, 650), (500, 700)), 490, 490, [1, 0.5]),  # below the curve
        (measured((200, 300, 400, 400, 400, 400)), 400, 400, [0.5, 0.5]),  # The readings allow no less.
        (measured((200, 300, 395, 440, 595, 695)), 400, 395, [1, 0.95]),  # A hollow makes no raise cheap.
        (measured((320, 390), (300, 400)), 400, 390, [1, 0.7]),  # nor does the curve's end
    ],
)
def test_a_curve_that_the_readings_confirm_says_what_a_raise_costs_and_a_cut_saves(curve, limit_w, peak_w, expected):
    assert slopes_at(curve, limit_w, peak_w) == pytest.approx(expected)


def test_known_draws_let_one_cut_take_no_more_than_it_must():
    def first_cut_w(draws_w):
        hall = Hall(hardware("n1"), device("a", 200 + 4 * 700, "n1"), measured(draws_w).toml())
        hall.start(1, "n1", curve="m", share_of_limit=0.95)
        hall.run(90)
        hall.curtail("a", f"{(200 + 4 * 0.95 * 600) / 0.97:.0f}W")
        return min(hall.run(6, lambda: hall.cap_w(1)))

    assert first_cut_w(None) < 580
    assert first_cut_w([0.95 * cap_w for cap_w in CAPS_W]) == pytest.approx(600, abs=DEADBAND_W)


def test_a_curve_that_understates_a_new_jobs_draw_overloads_nothing():
    hall = running("", "", text=measured((200, 250, 300, 350, 400, 450)).toml())
    hall.end(2)
    hall.run(60)
    hall.start(3, "n2", curve="m", wants_w=100)
    hall.run(20)
    hall.want(3, 700)
    assert max(hall.run(60, lambda: hall.draw_w("a"))) <= 2 * (200 + 4 * 500)
    assert caps_w(hall) == pytest.approx((500, 500), abs=DEADBAND_W)
