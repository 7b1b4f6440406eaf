"""A meter may show a rise in the GPUs' draw seconds before the agents report it. That is no overhead."""

import pytest

from slurm_power.dimmer.decide import DEADBAND_W
from tests.dimmer.hall import panel

PACES = {"default": "", "lab": "interval_s = 1\nraise_w_per_s = 50"}


def held_low(pace=""):
    """A job that will come back from 216 W to 650 W."""
    hall = panel(5600, dimmer=pace)
    hall.is_late = True
    hall.start(1, "n1", "n2")
    hall.curtail("a", "2200W")
    hall.run(60)
    return hall


@pytest.mark.parametrize("pace", PACES.values(), ids=PACES)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_cap_that_comes_back_goes_all_the_way_and_stays(pace, restarts):
    hall = held_low(pace)
    if restarts:
        hall.restart()
    hall.curtail("a", None)
    caps_w = hall.run(300, lambda: hall.cap_w(1))
    assert caps_w == sorted(caps_w)
    assert caps_w[70] == caps_w[-1] == 650


@pytest.mark.parametrize("pace", PACES.values(), ids=PACES)
@pytest.mark.parametrize("idle_s", [1, 2])
@pytest.mark.parametrize("loading_s", [0, 1, 3])
def test_a_new_dimmerd_takes_no_jobs_start_for_overhead(pace, idle_s, loading_s):
    hall = panel(6000, dimmer=pace)
    hall.is_late = True
    hall.restart()
    hall.run(idle_s)
    hall.start(1, "n1", "n2", wants_w=70)
    hall.run(loading_s)
    hall.want(1, 700)
    hall.curtail("a", "4480W")
    caps_w = hall.run(90, lambda: hall.cap_w(1))
    assert min(caps_w) == caps_w[4] == caps_w[-1] == 493, "the declared overhead would allow only 468 W"


def test_a_new_dimmerd_makes_room_at_once_for_an_overload_that_no_job_could_cause():
    hall = panel(5600)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.restart()
    hall.extra_w["a"] = 800
    assert set(hall.run(60, lambda: hall.draw_w("a"))[1:]) == {5600}


@pytest.mark.parametrize("unheard_s", [0, 1, 2])
@pytest.mark.parametrize("extra_w", [700, 1100, 1800])
def test_a_new_dimmerd_makes_room_for_a_new_load_beside_a_job_below_its_cap(unheard_s, extra_w):
    hall = panel(4800)
    hall.start(1, "n1", "n2", wants_w=500)
    hall.run(60)
    hall.restart()
    hall.silent = {"n1", "n2"}
    hall.run(unheard_s)
    hall.silent, hall.extra_w["a"] = set(), extra_w
    assert max(hall.run(60, lambda: hall.draw_w("a"))[3:]) <= 4800 / 0.97


@pytest.mark.parametrize("after_s", [0, 10, 20, 30])
def test_a_load_that_is_added_while_a_cap_comes_back_gets_its_room(after_s):
    hall = held_low()
    hall.curtail("a", None)
    hall.run(after_s)
    hall.extra_w["a"] = 800
    draws_w = hall.run(120, lambda: hall.draw_w("a"))
    assert sum(watts > 5600 / 0.97 for watts in draws_w) <= 3
    assert 5600 - 8 * DEADBAND_W < min(draws_w[70:]) <= max(draws_w[70:]) <= 5600


def test_a_load_is_learned_beside_a_job_that_climbs_slowly_and_drops_fast():
    hall = panel(9000, nodes=4)
    hall.is_late = True
    hall.start(1, "n1", "n2")
    hall.start(2, "n3", "n4")
    hall.extra_w["a"] = 600
    draws_w = hall.run(300, lambda: hall.want(2, 200 + 15 * (hall.now_s % 21)) or hall.draw_w("a"))
    assert max(draws_w[60:]) <= 9000 / 0.97


def test_a_load_is_learned_at_a_long_interval():
    hall = panel(5600, dimmer="interval_s = 30\nwindow_s = 30\nlease_s = 90", warm_s=100)
    hall.start(1, "n1", "n2")
    hall.run(100)
    hall.extra_w["a"] = 800
    assert set(hall.run(400, lambda: hall.draw_w("a"))[120:]) == {5600}
