"""A meter may show a rise in the GPUs' draw seconds before the agents report it. That is no overhead."""

import pytest

from slurm_power.dimmer.decide import DEADBAND_W
from slurm_power.meters.reading import MeterReading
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


@pytest.mark.xfail(strict=True, reason="a job that is there at the first report is taken as it is, loading or not")
def test_a_new_dimmerd_whose_first_report_has_a_loading_job_takes_its_surge_for_no_overhead():
    hall = panel(6000)
    hall.is_late = True
    hall.restart()
    hall.start(1, "n1", "n2", wants_w=70)
    hall.want(1, 700)
    hall.curtail("a", "4480W")
    assert min(hall.run(90, lambda: hall.cap_w(1))) >= 468


@pytest.mark.parametrize("pace", PACES.values(), ids=PACES)
@pytest.mark.parametrize("running_s", [1, 2, 3])
@pytest.mark.parametrize("idle_s", [1, 2, 3])
def test_a_new_dimmerd_does_not_blame_the_meter_for_steps_that_the_agents_report_late(pace, running_s, idle_s):
    hall = panel(6000, dimmer=pace)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.is_late = True
    hall.restart()
    hall.run(running_s)
    hall.end(1)
    hall.run(idle_s)
    hall.start(2, "n1", "n2")
    hall.curtail("a", "4480W")
    caps_w = hall.run(60, lambda: hall.cap_w(2))
    assert (min(caps_w) >= 468, set(caps_w[10:])) == (True, {493})
    assert not hall.events_of("meter_lost")


@pytest.mark.parametrize("pace", [*PACES.values(), "interval_s = 10\nwindow_s = 25\nlease_s = 30"])
def test_a_new_dimmerd_never_believes_a_meter_that_reads_too_low_and_soon_says_so(pace):
    hall = panel(4400, dimmer=pace)
    hall.start(1, "n1", "n2")
    hall.run(60)
    hall.restart()
    hall.meters["a"] = lambda watts: MeterReading(watts * 2 / 3, hall.now_s)
    assert max(hall.run(40, lambda: hall.draw_w("a"))) <= 4400
    assert len(hall.events_of("meter_lost")) == 1


@pytest.mark.parametrize("silent_s", [30, 40, 50])
def test_a_low_meter_stays_lost_when_a_silent_node_returns(silent_s):
    hall = panel(4400, is_proven=False, warm_s=0)
    hall.meters["a"] = lambda watts: MeterReading(watts - 460 + hall.now_s % 2, hall.now_s)
    hall.start(1, "n1", "n2", wants_w=400)
    hall.run(60)
    hall.silent = {"n2"}
    hall.run(silent_s)
    hall.silent = set()
    hall.run(50)
    assert (len(hall.events_of("meter_lost")), hall.events_of("meter_back")) == (1, [])


@pytest.mark.xfail(strict=True, reason="the agents' word on the step comes long after the meter's")
def test_a_dimmerd_that_froze_before_the_agents_caught_up_does_not_blame_a_steady_meter():
    hall = panel(6000)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.is_late = True
    hall.want(1, 500)
    hall.run(3)
    hall.now_s += 15
    hall.is_late = False
    assert not any(hall.run(30, lambda: hall.controller.devices.reading.meter_problems))


def test_a_new_dimmerd_makes_room_at_once_for_an_overload_that_no_job_could_cause():
    hall = panel(5600)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.restart()
    hall.extra_w["a"] = 800
    assert set(hall.run(60, lambda: hall.draw_w("a"))[1:]) == {5600}


@pytest.mark.parametrize("silent_s", [0, 1, 2])
@pytest.mark.parametrize("extra_w", [700, 1100, 1800])
def test_a_new_dimmerd_makes_room_for_a_new_load_beside_a_job_below_its_cap(silent_s, extra_w):
    hall = panel(4800)
    hall.start(1, "n1", "n2", wants_w=500)
    hall.run(60)
    hall.restart()
    hall.silent = {"n1", "n2"}
    hall.run(silent_s)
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
