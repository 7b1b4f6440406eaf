from itertools import pairwise
from statistics import fmean

import pytest

from tests.dimmer.hall import METER, Hall, device, hardware, panel


def two_panels(a_w, b_w, **more):
    return Hall(hardware("n[1-4]"), device("a", a_w, "n[1-2]"), device("b", b_w, "n[3-4]"), **more)


def test_dimming_waits_for_the_average_to_reach_the_trigger():
    hall = panel(6200)
    hall.start(1, "n1", "n2")
    hall.extra_w["a"] = 190
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {700}
    hall.extra_w["a"] = 350  # over the trigger, and under the budget
    caps_w = hall.run(60, lambda: hall.cap_w(1))
    assert caps_w[0] == 700
    assert set(caps_w[12:]) == {681}


def test_a_large_overshoot_is_met_at_once_and_only_once():
    hall = panel(6200)
    hall.start(1, "n1", "n2")
    hall.run(20)
    hall.extra_w["a"] = 1000
    assert set(hall.run(90, lambda: hall.cap_w(1))) == {600}
    (event,) = hall.events_of("dim")
    assert event.summary.startswith("job 1 dimmed from 700 W to 600 W per GPU: a draws 7000 W")


def test_watts_that_a_spanning_job_cannot_use_go_to_its_neighbour():
    hall = two_panels(1880, 4000)
    hall.start(1, "n1", "n3")
    hall.start(2, "n4")
    hall.run(60)
    assert (hall.cap_w(1), hall.cap_w(2)) == (300, 600)
    assert {event.job_id: event.details["device"] for event in hall.events_of("dim")} == {1: "a", 2: "b"}


def test_a_parent_binds_children_that_add_up_to_more():
    under = f'parent = "top"\n{METER}'
    hall = Hall(hardware("n[1-2]"), device("top", 4400), device("a", 3200, "n1", under), device("b", 3200, "n2", under))
    hall.start(1, "n1")
    hall.run(30)
    assert hall.cap_w(1) == 700
    hall.start(2, "n2")
    hall.run(30)
    assert (hall.cap_w(1), hall.cap_w(2)) == (500, 500)


def test_a_restore_goes_in_steps():
    hall = panel(6200)
    hall.start(1, "n1", "n2")
    hall.curtail("a", "60%")
    hall.run(20)
    hall.curtail("a", None)
    caps_w = hall.run(45, lambda: hall.cap_w(1))
    assert all(0 <= later - earlier <= 30 for earlier, later in pairwise(caps_w))
    assert caps_w[0] < 450 < caps_w[-1] == 700
    assert len(hall.events_of("restore")) == 1


def test_a_checkpoint_dip_raises_nobody_and_its_end_overloads_nothing():
    hall = panel(4400)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(30)
    hall.want(1, 120)
    assert set(hall.run(150, lambda: (hall.cap_w(1), hall.cap_w(2)))) == {(500, 500)}
    hall.want(1, 700)
    assert max(hall.run(10, lambda: hall.draw_w("a"))) <= 4400


def test_a_job_in_a_dip_is_not_raised_even_into_free_watts():
    hall = panel(4400)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(30)
    hall.want(1, 120)
    hall.end(2)
    assert set(hall.run(30, lambda: hall.cap_w(1))) == {500}
    hall.want(1, 700)
    assert hall.run(30, lambda: hall.cap_w(1))[-1] == 700


def test_a_job_that_stays_light_gives_up_its_watts():
    hall = panel(4400)
    hall.start(1, "n1", wants_w=150)
    hall.start(2, "n2")
    hall.run(230)
    assert hall.cap_w(2) == 700


def test_a_job_that_stays_below_its_limit_leaves_the_difference_to_be_used():
    hall = panel(4400)
    hall.start(1, "n1", "n2", share_of_limit=0.96)
    draws_w = hall.run(300, lambda: hall.draw_w("a"))
    assert max(draws_w) <= 4401
    assert min(draws_w[150:]) > 4360


@pytest.mark.parametrize("first_w", [290, 400, 550])
def test_a_job_that_is_first_read_on_its_way_up_is_not_taken_to_swing(first_w):
    """NVML gives the mean of the last second."""
    hall = panel(6000)
    hall.start(1, "n1", "n2", wants_w=first_w)
    hall.run(3)
    hall.want(1, 700)
    hall.run(3)
    hall.curtail("a", "4480W")
    draws_w = hall.run(120, lambda: hall.draw_w("a"))[30:]
    assert 0.96 * 4480 < min(draws_w) <= max(draws_w) <= 0.97 * 4480


@pytest.mark.parametrize("first_w", [290, 400, 550])
def test_a_job_that_is_dimmed_on_its_way_up_gets_its_lasting_cap_at_once(first_w):
    hall = panel(6000)
    hall.is_late = True
    hall.start(1, "n1", "n2", wants_w=first_w)
    hall.run(3)
    hall.want(1, 700)
    hall.curtail("a", "4480W")
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {493}


def test_a_swinging_job_averages_the_trigger_and_peaks_under_the_budget():
    hall = panel(4400)
    hall.start(1, "n1", "n2")

    def swing():
        for gpu in hall.of(1):
            gpu.share_of_limit = 0.9 if hall.now_s % 11 < 2 else 1
        return hall.draw_w("a")

    draws_w = hall.run(500, swing)[200:]
    assert 4350 < fmean(draws_w) < 4430 < max(draws_w) < 4400 / 0.97


def test_a_job_that_is_raised_at_every_report_is_still_seen_to_take_more():
    hall = panel(4400)
    hall.start(1, "n1", "n2", share_of_limit=0.78)
    hall.curtail("a", "2600W")
    hall.run(250)
    hall.is_slow = True
    hall.curtail("a", None)
    hall.run(4)
    for gpu in hall.of(1):
        gpu.share_of_limit = 1
    assert max(hall.run(90, lambda: hall.draw_w("a"))) < 4400 / 0.97
    assert hall.cap_w(1) == 500


def test_a_surge_that_the_meter_sees_first_is_cut_at_once_and_not_counted_twice_for_long():
    hall = panel(4400)
    hall.start(1, "n1", "n2", wants_w=250)
    hall.run(251)
    hall.is_slow = True
    hall.run(1 + -hall.now_s % 3)
    hall.want(1, 700)
    assert max(hall.run(36, lambda: hall.draw_w("a"))[2:]) < 4401
    assert hall.cap_w(1) > 470


def test_filling_idle_nodes_whose_watts_were_lent_is_brief_and_mild():
    hall = panel(17_600, nodes=8)
    hall.start(1, "n1", "n2", "n3", "n4", "n5")
    hall.run(30)
    assert hall.cap_w(1) == 700
    hall.start(2, "n6", "n7", "n8")
    assert hall.draw_w("a") < 1.04 * 17_600
    assert max(hall.run(4, lambda: hall.draw_w("a"))) <= 17_600
    assert (hall.cap_w(1), hall.cap_w(2)) == (500, 500)


def test_a_raise_waits_until_the_reduction_is_acknowledged():
    hall = panel(4400)
    hall.start(1, "n1")
    hall.run(20)
    hall.loses_leases.add("n1")
    hall.start(2, "n2")
    hall.run(20)
    assert (hall.cap_w(1), hall.cap_w(2)) == (700, 300)
    hall.loses_leases.clear()
    hall.run(6)
    assert (hall.cap_w(1), hall.cap_w(2)) == (500, 500)


def test_a_higher_floor_too_waits_for_the_reduction():
    hall = panel(4400, dimmer="critical_floor = 600")
    hall.start(1, "n1")
    hall.run(20)
    hall.loses_leases.add("n1")
    hall.start(2, "n2", tier="critical")
    assert max(hall.run(20, lambda: hall.draw_w("a"))) <= 4400
    hall.loses_leases.clear()
    assert hall.run(6, lambda: hall.cap_w(2))[-1] == 700


def test_a_small_newcomer_is_not_starved_by_the_deadband():
    hall = panel(101 * 2200, nodes=101)
    hall.start(1, *(f"n{number}" for number in range(1, 101)))
    hall.run(20)
    hall.start(2, "n101")
    hall.run(20)
    assert (hall.cap_w(1), hall.cap_w(2)) == (500, 500)


@pytest.mark.parametrize(
    ("usable_w", "caps_w"), [(8200, [500, 700, 700]), (6200, [200, 500, 700]), (4600, [200, 300, 500])]
)
def test_tiers_are_dimmed_in_order_down_to_their_floors(usable_w, caps_w):
    hall = panel(usable_w, nodes=3, dimmer='normal_floor = "300W"\ncritical_floor = "60%"')
    for job_id, tier in enumerate(("flexible", "normal", "critical"), 1):
        hall.start(job_id, f"n{job_id}", tier=tier)
    hall.run(30)
    assert [hall.cap_w(job_id) for job_id in (1, 2, 3)] == caps_w


def test_large_jobs_go_last_and_small_ones_first():
    hall = panel(16_600, nodes=7, dimmer="critical_from_gpus = 16\nflexible_up_to_gpus = 4")
    hall.start(1, "n1")
    hall.start(2, "n2", "n3")
    hall.start(3, "n4", "n5", "n6", "n7")
    hall.run(30)
    assert [hall.cap_w(job_id) for job_id in (1, 2, 3)] == [200, 400, 700]


def test_different_models_are_dimmed_by_the_same_share():
    hall = Hall(hardware("n1"), hardware("n2", gpu_max=1400), device("a", 4600, "n[1-2]"))
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(30)
    assert (hall.cap_w(1), hall.cap_w(2)) == (350, 700)


@pytest.mark.parametrize("tie", [{"het_ids": (1,)}, {}])
def test_the_parts_of_one_job_and_jobs_that_share_a_gpu_get_one_cap(tie):
    hall = two_panels(1880, 6200)
    hall.start(1, "n1", **tie)
    hall.start(2, "n3", **tie)
    if not tie:
        hall.gpus["n1"][0].job_ids = (1, 2)
    hall.run(30)
    assert (hall.cap_w(1), hall.cap_w(2)) == (300, 300)
    assert {event.job_id for event in hall.events_of("dim")} == {1, 2}


def test_either_feed_can_carry_its_nodes_alone():
    feeds = [device(name, watts, "n[1-2]", f'feed = "{name}"\n{METER}') for name, watts in (("a", 4600), ("b", 9000))]
    hall = Hall(hardware("n[1-2]"), *feeds)
    hall.start(1, "n1", "n2")
    hall.run(30)
    assert hall.cap_w(1) == 500
    assert "a without feed B" in hall.events_of("dim")[0].summary


def test_one_loaded_phase_dims_only_its_own_jobs():
    phases = 'amps = 10\nvolts = 400\npower_factor = 1\nphases = { L1 = "n1", L2 = "n2" }'
    hall = Hall(hardware("n[1-2]"), device("a", 9000, "n[1-2]", phases))
    hall.start(1, "n1")
    hall.start(2, "n2", cap_w=300)
    hall.run(30)
    assert (hall.cap_w(1), hall.cap_w(2)) == (int((0.97 * 10 * 400 / 3**0.5 - 300) / 4), 300)
    assert "a L1" in hall.events_of("dim")[0].summary
    assert "10.0 A" in hall.events_of("dim")[0].summary


def test_observe_mode_says_what_it_would_do_and_leases_nothing():
    hall = panel(4400, mode="observe")
    hall.start(1, "n1", "n2")
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {700}
    assert [event.details["to_w"] for event in hall.events_of("would_dim")] == [500]
    assert not hall.events_of("dim")
    assert not hall.held


def test_room_is_kept_for_the_overhead_that_comes_back_after_a_checkpoint():
    hall = panel(4400)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(90)
    hall.want(1, 120)
    hall.extra_w["a"] = -70  # Its fans slow down.
    assert max(hall.run(90, lambda: hall.cap_w(2))) == 500
    hall.want(1, 700)
    hall.extra_w.clear()
    assert max(hall.run(30, lambda: hall.draw_w("a"))) <= 4400


def test_readings_that_are_high_in_turn_do_not_add_up_to_a_peak():
    hall = panel(4400)
    hall.start(1, "n1", wants_w=400)
    hall.start(2, "n2")
    for turn in range(90):
        for index, gpu in enumerate(hall.of(1)):
            gpu.error_w = 15 if index == turn % 4 else -5
        hall.run(1)
    assert 590 < hall.cap_w(2) <= 600  # The sum of the highest readings would leave it 585 W.
