import math

import pytest

from slurm_power.dimmer.controller import Controller
from slurm_power.meters.reading import MeterReading
from tests.dimmer.hall import METER, Hall, device, hardware, panel


def shared(usable_w=4400, **more):
    hall = panel(usable_w, **more)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(60)
    return hall


BAD_METERS = {
    "silent": lambda hall, watts: None,
    "stale": lambda hall, watts: MeterReading(watts, hall.now_s - 20),
    "zero": lambda hall, watts: MeterReading(0, hall.now_s),
    "negative": lambda hall, watts: MeterReading(-watts, hall.now_s),
    "nan": lambda hall, watts: MeterReading(math.nan, hall.now_s),
    "in kW": lambda hall, watts: MeterReading(watts / 1000, hall.now_s),
}


@pytest.mark.parametrize("kind", BAD_METERS)
def test_a_bad_meter_gives_one_event_and_a_cautious_estimate(kind):
    hall = shared()
    hall.meters["a"] = lambda watts: BAD_METERS[kind](hall, watts)
    assert max(hall.run(90, lambda: hall.cap_w(1))) <= 500
    assert hall.cap_w(1) == 475, "the declared overhead counts in place of the measured one"
    assert len(hall.events_of("meter_lost")) == 1
    hall.meters.clear()
    hall.run(150)  # One that has read low must prove itself again.
    assert (hall.cap_w(1), len(hall.events_of("meter_back"))) == (500, 1)


def test_a_frozen_meter_is_no_headroom():
    hall = panel(4400)
    hall.start(1, "n1")
    hall.run(60)
    frozen_w = hall.draw_w("a")
    hall.meters["a"] = lambda watts: MeterReading(frozen_w, hall.now_s)
    hall.start(2, "n2")
    assert max(hall.run(120, lambda: hall.draw_w("a"))) <= 4400
    (event,) = hall.events_of("meter_lost")
    assert "stays the same" in event.summary


def restart(hall, silent_s):
    hall.restart()
    hall.silent = set(hall.gpus)
    hall.run(silent_s)
    hall.silent = set()


BREAKS = {
    "restart": lambda hall: restart(hall, 0),
    "restart, late agents": lambda hall: restart(hall, 4),
    "two restarts": lambda hall: (restart(hall, 1), restart(hall, 1)),
    "restart, reload": lambda hall: (hall.restart(), hall.reload(hall.text)),
    "freeze": lambda hall: setattr(hall, "now_s", hall.now_s + 15),
}


UNNOTICED = pytest.mark.xfail(
    strict=True, reason="a sound meter that is slow or coarse looks the same to a new dimmerd"
)


@pytest.mark.parametrize(
    ("kind", "noticed_s"),
    [*((kind, 60) for kind in BREAKS), ("freeze", 0), pytest.param("restart", 0, marks=UNNOTICED)],
)
@pytest.mark.parametrize("dip_w", [70, 400])
def test_a_meter_that_froze_before_a_break_in_dimmerds_run_holds_no_job_down(kind, noticed_s, dip_w):
    hall = panel(5600)
    hall.start(1, "n1", "n2")
    hall.run(60)
    frozen_w = hall.draw_w("a")
    hall.meters["a"] = lambda watts: MeterReading(frozen_w, hall.now_s)
    hall.run(20)
    hall.want(1, dip_w)
    hall.run(noticed_s)
    BREAKS[kind](hall)
    hall.run(60)
    hall.want(1, 700)
    hall.run(120)
    assert hall.cap_w(1) == 625, "the declared overhead counts"
    assert [len(hall.events_of(event)) for event in ("meter_lost", "meter_back", "unlisted_load")] == [1, 0, 0]
    hall.meters.clear()
    hall.run(90)
    assert (hall.cap_w(1), len(hall.events_of("meter_back"))) == (650, 1)


@pytest.mark.parametrize("silent_s", [0, 1, 4])
@pytest.mark.parametrize("wants_w", [400, 700])
def test_a_sound_meter_whose_figure_stood_still_is_believed_after_a_restart(silent_s, wants_w):
    hall = panel(5600)
    hall.start(1, "n1", "n2")
    hall.run(60)
    hall.want(1, wants_w)
    restart(hall, silent_s)
    assert not any(hall.run(60, lambda: hall.controller.devices.reading.meter_problems))
    assert hall.cap_w(1) >= 650


@pytest.mark.parametrize("idle_s", [1, 4, 10])
def test_a_new_meter_is_not_judged_by_the_old_ones_readings(idle_s):
    hall = Hall(hardware("n[1-2]", overhead=2300), device("a", 7600, "n[1-2]"), is_proven=False, warm_s=40)
    hall.reload(hall.text.replace("127.0.0.1/", "127.0.0.1/right"))
    hall.node_w = 2000
    hall.run(idle_s)
    hall.start(1, "n1", "n2")
    hall.run(60)
    assert not hall.events_of("meter_lost")


def test_the_old_meters_last_reading_teaches_nothing_once_a_silent_one_is_set():
    hall = shared()
    hall.reload(hall.text.replace("127.0.0.1/", "127.0.0.1/nowhere"))
    hall.meters["a"] = lambda watts: None
    hall.want(1, 300)
    hall.run(20)
    hall.want(1, 700)
    hall.run(120)
    assert hall.cap_w(1) == 475, "the declared overhead counts, and no more"


def test_a_meter_that_comes_and_goes_gives_one_event_and_one_cut():
    hall = shared()
    hall.meters["a"] = lambda watts: MeterReading(watts, hall.now_s) if hall.now_s % 15 == 0 else None
    assert set(hall.run(120, lambda: hall.cap_w(1))[20:]) == {475}
    assert (len(hall.events_of("meter_lost")), len(hall.events_of("meter_back"))) == (1, 0)


def test_a_lost_meter_keeps_the_unlisted_load_that_it_had_shown():
    hall = shared()
    hall.extra_w["a"] = 800
    hall.run(60)
    hall.meters["a"] = lambda watts: None
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {400}
    hall.reload(hall.text.replace("[[device]]", device("b", 1000, more="") + "[[device]]"))
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {400}
    kept = hall.controller.saved_state()
    hall.restart()
    hall.controller.restore(kept)
    assert set(hall.run(60, lambda: hall.cap_w(1))) == {400}


@pytest.mark.parametrize("delay_s", [0, 2, 5])
def test_a_late_meter_adds_no_phantom_load_around_a_dip(delay_s):
    hall, seen_w = shared(), []
    hall.meters["a"] = lambda watts: seen_w.append(watts) or MeterReading(seen_w[-delay_s - 1 :][0], hall.now_s)
    for wants_w in (100, 700) * 3:
        hall.want(1, wants_w)
        assert set(hall.run(25, lambda: hall.cap_w(2))) == {500}
    assert not hall.events_of("meter_lost")


def test_a_silent_node_counts_at_what_it_held_and_its_job_falls_to_the_safe_cap():
    hall = panel(6600 + 300, nodes=4)
    hall.start(1, "n1", "n2")
    hall.run(30)
    assert hall.cap_w(1) == 692
    hall.silent.add("n1")
    hall.run(15)
    assert hall.gpus["n2"][0].limit_w == hall.config.safe_caps_w()["n1"]
    assert "silent" in hall.events_of("dim")[-1].summary
    hall.start(2, "n3", "n4")
    assert max(hall.run(60, lambda: hall.draw_w("a"))) <= 6900


def test_a_job_that_was_requeued_off_a_dead_node_is_not_held_by_it():
    hall = panel(8000, nodes=4)
    hall.start(1, "n1")
    hall.run(30)
    hall.silent.add("n1")
    hall.end(1)
    hall.start(1, "n2", attempt=1)
    hall.run(30)
    assert hall.cap_w(1) == 700


def test_a_sleeping_node_lends_its_watts_and_gets_them_back_while_it_boots():
    hall = Hall(hardware("n[1-2]"), device("a", 4600, "n[1-2]", more=""))
    hall.start(1, "n1")
    hall.silent.add("n2")
    hall.run(30)
    assert hall.cap_w(1) < 700
    hall.controller.asleep = {"n2"}
    assert hall.run(30, lambda: hall.cap_w(1))[-1] == 700
    hall.controller.asleep = set()
    assert hall.run(4, lambda: hall.cap_w(1))[-1] == 500


def test_others_make_room_for_a_gpu_that_ignores_its_cap():
    hall = shared()
    hall.gpus["n1"][0].leak = 1
    hall.run(90)
    assert hall.cap_w(1) == hall.cap_w(2) == pytest.approx((4000 - 700) / 7, abs=5)


def test_a_job_that_draws_far_past_its_limits_is_still_held_down_and_restored():
    hall = panel(6200)
    hall.start(1, "n1", "n2", leak=0.15)
    hall.run(60)
    hall.curtail("a", "46%")
    assert max(hall.run(400, lambda: hall.draw_w("a"))[10:]) < 0.46 * 6200 / 0.97
    hall.curtail("a", None)
    assert hall.run(90, lambda: hall.cap_w(1))[-1] == 700


@pytest.mark.parametrize("is_busy", [True, False])
def test_gpus_that_refuse_their_leases_make_nothing_flap(is_busy):
    hall = panel(7000, nodes=3)
    if is_busy:
        hall.start(1, "n1")
        hall.run(30)
    for gpu in hall.gpus["n1"]:
        gpu.refuses, gpu.limit_w = True, 700
    hall.start(2, "n2", "n3")
    hall.run(90)
    hall.events.clear()
    assert len(set(hall.run(120, lambda: (hall.cap_w(2), hall.gpus["n1"][0].lease_w)))) == 1
    assert (hall.draw_w("a") <= 7000, hall.events) == (True, [])


def test_one_wild_reading_of_a_gpu_costs_little_and_not_for_long():
    hall = shared()
    hall.gpus["n1"][0].error_w = 65_535
    hall.run(3)
    hall.gpus["n1"][0].error_w = 0
    caps_w = hall.run(90, lambda: hall.cap_w(2))
    assert min(caps_w) > 440
    assert caps_w[-1] > 490


@pytest.mark.parametrize("spike_w", [6000, 65_535])
def test_a_meters_last_wild_reading_is_not_kept(spike_w):
    hall = shared()
    last_s = hall.now_s + 3
    hall.meters["a"] = lambda w: (
        None if hall.now_s > last_s else MeterReading(spike_w if hall.now_s == last_s else w, hall.now_s)
    )
    assert hall.run(90, lambda: hall.cap_w(1))[-1] == 475


def test_a_meter_that_has_lost_a_phase_is_not_believed():
    hall = Hall(hardware("n[1-4]", 8, overhead=3500), device("a", 26_000, "n[1-4]"), node_w=3000)
    hall.start(1, "n1", "n2", "n3", "n4")
    hall.run(60)
    hall.meters["a"] = lambda watts: MeterReading(watts * 2 / 3, hall.now_s)
    assert max(hall.run(240, lambda: hall.draw_w("a"))) <= 26_000
    (event,) = hall.events_of("meter_lost")
    assert "check its scale and phases" in event.summary


def test_load_that_a_meter_shows_counts_against_the_loss_of_the_other_feed_too():
    feeds = [device(name, 9000, "n[1-4]", f'feed = "{name}"\n{METER}') for name in "ab"]
    hall = Hall(hardware("n[1-4]"), *feeds)
    hall.extra_w["a"] = 2500
    hall.start(1, "n1", "n2", "n3", "n4")
    hall.run(120)
    assert 8500 < sum(map(hall.node_draw_w, hall.gpus)) + 2500 <= 9000
    (event,) = hall.events_of("unlisted_load")
    assert event.summary.startswith("a without feed B carries")


def test_a_feed_that_really_is_alone_is_not_counted_twice():
    feeds = [device(name, 9200, "n[1-4]", f'feed = "{name}"\n{METER}') for name in "ab"]
    hall = Hall(hardware("n[1-4]"), *feeds)
    hall.start(1, "n1", "n2", "n3", "n4")
    hall.run(60)
    hall.meters = {
        "a": lambda watts: MeterReading(2 * watts, hall.now_s),
        "b": lambda watts: MeterReading(0, hall.now_s),
    }
    assert set(hall.run(120, lambda: hall.cap_w(1))) == {500}


@pytest.mark.parametrize("late", ["meter", "agents"])
def test_a_restart_moves_no_cap_when_some_are_slow_to_come_back(late):
    hall = Hall(hardware("n[1-4]", 8, overhead=3500), device("a", 26_000, "n[1-4]"), node_w=2500)
    hall.start(1, "n1", "n2")
    hall.start(2, "n3", "n4")
    hall.run(120)
    hall.restart()
    hall.meters, hall.silent = ({"a": lambda watts: None}, set()) if late == "meter" else ({}, {"n2", "n3", "n4"})
    caps_w = hall.run(5, lambda: hall.cap_w(1))
    hall.meters, hall.silent = {}, set()
    assert set(caps_w + hall.run(60, lambda: hall.cap_w(1))) == {500}


def test_a_first_report_that_follows_a_cut_is_not_taken_for_a_gpu_that_overdraws():
    hall = shared()
    hall.restart()
    hall.gpus["n1"][0].error_w = 200
    hall.run(1)
    hall.gpus["n1"][0].error_w = 0
    assert set(hall.run(60, lambda: hall.cap_w(2))) == {500}


def test_a_standby_that_starts_as_the_first_dimmerd_cuts_takes_over_with_no_cap_moving():
    hall = panel(6208)
    hall.start(1, "n1", "n2")
    hall.run(30)
    standby, stale = Controller(hall.config, hall.now_s), [hall._report(node) for node in hall.gpus]
    standby.restore(hall.controller.saved_state())

    def decide(reports):
        for report in reports:
            standby.take_report(report, hall.now_s)
        standby.tick({"a": MeterReading(hall.draw_w("a"), hall.now_s)}, hall.now_s, hall.now_s)

    decide(stale[:1])
    hall.curtail("a", "4480W")
    hall.run(1)
    standby.set_curtailments(hall.controller.curtailments, hall.now_s)
    decide(stale)  # The meter shows the cut, and these reports do not.
    hall.run(12, lambda: decide(map(hall._report, hall.gpus)))
    hall.controller = standby
    assert set(hall.run(40, lambda: hall.cap_w(1))) == {493}


def test_a_standby_stays_one_when_no_agent_reports():
    hall = panel(4400)
    hall.has_primary = True
    hall.run(5)
    hall.silent = {"n1", "n2"}
    assert set(hall.run(30, lambda: hall.controller.is_standby)) == {True}


def test_a_shorter_interval_takes_effect_at_once():
    slow = "interval_s = 30\nwindow_s = 30\nlease_s = 90"
    hall = panel(4400, dimmer=slow)
    hall.reload(hall.text.replace(slow, ""))
    assert all(hall.run(30, lambda: hall.controller.take_report(hall._report("n1"), hall.now_s)))


@pytest.mark.parametrize("disruption", [Hall.restart, lambda hall: hall.reload(hall.text + hardware("x1"))])
def test_a_restart_or_a_reload_moves_no_cap_and_repeats_no_event(disruption):
    hall = panel(7000, nodes=4)
    hall.start(1, "n1", "n2")
    hall.start(2, "n3", wants_w=300)
    hall.run(240)

    def limits_w():
        return tuple(gpu.limit_w for gpus in hall.gpus.values() for gpu in gpus)

    before_w, hall.events = limits_w(), []
    assert hall.cap_w(1) < 700
    disruption(hall)
    assert set(hall.run(90, limits_w)) == {before_w}
    assert not hall.events


def test_a_starting_dimmerd_raises_nothing_but_meets_an_overload():
    hall = shared()
    hall.end(2)
    hall.restart()
    assert set(hall.run(5, lambda: hall.cap_w(1))) == {500}
    hall.curtail("a", "50%")
    hall.run(1)
    assert hall.draw_w("a") <= 2200


def test_a_reload_may_move_and_drop_nodes():
    hall = shared()
    hall.reload(hall.text.replace('n[1-2]"\nmeter', 'n2"\nmeter').replace("4536", "2268"))
    hall.meters["a"] = lambda watts: MeterReading(hall.node_draw_w("n2"), hall.now_s)
    hall.run(150)  # The meter shows less overhead than before, and must prove that.
    assert (hall.cap_w(2), hall.events_of("meter_lost")) == (500, [])


def test_leases_are_not_renewed_once_decisions_have_stopped():
    hall = shared()
    assert hall.controller.take_report(hall._report("n1"), hall.now_s + 1)
    assert not hall.controller.take_report(hall._report("n1"), hall.now_s + 7)


@pytest.mark.parametrize("has_old_reports", [False, True])
@pytest.mark.parametrize("curtailed_w", [5000, 4000, 3000])
def test_a_dimmerd_that_wakes_from_a_freeze_acts_on_no_earlier_report(curtailed_w, has_old_reports):
    hall = panel(5000)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.curtail("a", f"{curtailed_w}W", starts_at=hall.now_s + 5)
    old_reports = [hall._report(node) for node in hall.gpus] if has_old_reports else []
    hall.now_s, hall.events = hall.now_s + 40, []
    safe_w = hall.config.safe_caps_w({"a": curtailed_w})["n1"]
    for gpu in hall.of(1):
        gpu.limit_w, gpu.lease_w, gpu.has_lease = safe_w, safe_w, False

    hall.silent = set(hall.gpus)  # Their newest reports wait behind the old ones.
    for report in old_reports:
        hall.controller.take_report(report, hall.now_s)
    hall.run(1)
    hall.silent = set()
    caps_w = hall.run(40, lambda: hall.cap_w(1))
    assert min(caps_w) >= safe_w < caps_w[-1]
    assert not hall.events_of("over_budget") + hall.events_of("meter_lost")
    assert not hall.held


@pytest.mark.parametrize("phase_s", range(7))
@pytest.mark.parametrize("wants_w", [70, 300, 700])
def test_a_node_that_loses_its_power_casts_no_doubt_on_the_meter(wants_w, phase_s):
    hall = panel(8000)
    hall.start(1, "n1", wants_w=wants_w)
    hall.start(2, "n2", wants_w=wants_w)
    hall.run(60 + phase_s)
    hall.silent, hall.extra_w["a"] = {"n2"}, -hall.node_draw_w("n2")
    hall.run(60)
    hall.silent, hall.extra_w["a"] = set(), 0
    hall.run(60)
    assert [event.summary for event in hall.events_of("meter_lost")] == []


def test_a_load_that_a_meter_showed_just_before_it_failed_still_counts():
    hall = panel(6000)
    hall.start(1, "n1", "n2")
    hall.run(60)
    hall.extra_w["a"] = 1500
    hall.run(30)  # too short for it to be remembered as the meter's highest level
    hall.meters["a"] = lambda watts: None
    assert max(hall.run(120, lambda: hall.draw_w("a"))) <= 6001
