"""What dimmerd does when the floors are not enough."""

from types import SimpleNamespace

from slurm_power.dimmer import daemon
from slurm_power.dimmer.load_shedding import Requeue
from tests.dimmer.hall import IDLE_W, Hall, device, hardware, panel


def overloaded(dimmer=""):
    """Four jobs need 4,000 W at their floors, and 2,400 W at the GPUs' minimum."""
    hall = panel(12_400, nodes=4, dimmer=dimmer)
    for job_id, tier in enumerate(("normal", "flexible", "flexible", "flexible"), 1):
        hall.start(job_id, f"n{job_id}", tier=tier)
    hall.run(10)
    return hall


def test_when_floors_are_not_enough_new_jobs_are_kept_off_until_it_is_calm():
    hall = overloaded()
    hall.curtail("a", "3500W")
    hall.run(120)
    assert [hall.cap_w(job_id) for job_id in (1, 2, 3, 4)] == [200] * 4
    assert (hall.held, hall.requeues) == ({"n1", "n2", "n3", "n4"}, [])
    (alert,) = hall.events_of("over_budget")
    assert "a is 605 W over its target" in alert.summary
    hall.curtail("a", None)
    held = hall.run(40, lambda: bool(hall.held))
    assert (held[20], held[-1], len(hall.events_of("within_budget"))) == (True, False, 1)


def without_a_job(hall, wants_w):
    for gpu in hall.gpus["n1"] + hall.gpus["n2"]:
        gpu.wants_w = wants_w


def test_a_curtailment_just_after_a_jobs_end_is_no_overload():
    hall = panel(6000)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.end(1)
    without_a_job(hall, 700)  # A GPU's reading is an average over the last second.
    hall.curtail("a", "4480W")
    held = hall.run(1, lambda: hall.held)
    without_a_job(hall, IDLE_W)
    held += hall.run(10, lambda: hall.held)
    assert not any(held)
    assert not hall.events_of("over_budget")


def test_gpus_that_draw_on_after_their_job_are_an_overload_where_their_floors_are_not_enough():
    hall = panel(6000)
    hall.start(1, "n1", "n2")
    hall.run(30)
    hall.end(1)
    without_a_job(hall, 700)
    hall.curtail("a", "1800W")
    hall.run(10)
    (alert,) = hall.events_of("over_budget")
    assert "a is 254 W over its target" in alert.summary
    assert (hall.draw_w("a"), hall.held) == (2000, {"n1", "n2"})


def test_gpus_with_no_job_that_stay_a_little_over_their_limits_are_an_overload():
    hall = panel(2100)
    without_a_job(hall, 700)
    for gpu in hall.gpus["n1"] + hall.gpus["n2"]:
        gpu.share_of_limit = 1.2
    hall.run(10)
    assert (hall.draw_w("a"), hall.held, len(hall.events_of("over_budget"))) == (2320, {"n1", "n2"}, 1)


def test_a_site_may_opt_to_go_below_the_floors_lowest_tier_first():
    hall = overloaded("below_floors = true")
    hall.curtail("a", "3500W")
    hall.run(120)
    assert [hall.cap_w(job_id) for job_id in (1, 2, 3, 4)] == [200, 149, 149, 149]
    assert hall.held
    assert "below their floors" in hall.events_of("over_budget")[0].summary


def test_a_site_may_opt_to_requeue_as_few_flexible_jobs_as_will_do():
    hall = overloaded("requeue_flexible = true")
    hall.curtail("a", "3700W")
    hall.run(12)
    assert not hall.requeues, "caps get their time first"
    hall.run(120, lambda: [hall.end(requeue.job_id) for requeue in hall.requeues])
    assert [requeue.job_id for requeue in hall.requeues] == [4]
    assert hall.draw_w("a") < 3700


def test_requeues_have_a_brake_and_spare_other_tiers():
    hall = overloaded("requeue_flexible = true\nmax_requeues_per_minute = 2")
    hall.curtail("a", "1000W")
    counts = hall.run(200, lambda: len([hall.end(requeue.job_id) for requeue in hall.requeues]))
    assert counts[70] == 2
    assert [requeue.job_id for requeue in hall.requeues] == [4, 3, 2]


def test_a_pause_stops_only_the_requeues_and_passes_over_no_job():
    hall = overloaded("requeue_flexible = true")
    hall.controller.may_requeue = False
    hall.curtail("a", "3700W")
    hall.run(120)
    assert (hall.cap_w(4), len(hall.held), hall.requeues) == (200, 4, [])
    hall.controller.may_requeue = True
    hall.run(30)
    assert [requeue.job_id for requeue in hall.requeues] == [4]


def test_jobs_that_will_not_leave_are_passed_over():
    hall = overloaded("requeue_flexible = true")
    hall.curtail("a", "3700W")
    hall.run(300)
    assert [requeue.job_id for requeue in hall.requeues] == [4, 3, 2]


def test_a_small_job_is_not_requeued_for_its_size():
    hall = overloaded("requeue_flexible = true\nflexible_up_to_gpus = 4")
    hall.curtail("a", "1000W")
    hall.run(90)
    assert [requeue.job_id for requeue in hall.requeues] == [4, 3, 2]


def test_silent_nodes_alone_cost_no_job():
    hall = Hall(hardware("n[1-4]"), device("a", 12_400, "n[1-4]", more=""), dimmer="requeue_flexible = true")
    hall.start(1, "n1", tier="flexible")
    hall.silent = {"n2", "n3", "n4"}
    hall.curtail("a", "60%")
    hall.run(90)
    assert (hall.cap_w(1), hall.requeues) == (200, [])


def test_an_alert_that_was_open_at_a_restart_still_ends():
    hall = overloaded()
    hall.curtail("a", "3500W")
    hall.run(10)
    kept = hall.controller.saved_state()
    hall.restart()
    hall.controller.restore(kept)
    hall.run(45)
    assert [event.details for event in hall.events_of("within_budget")] == [
        event.details for event in hall.events_of("over_budget")
    ]


def test_a_drill_in_observe_mode_pages_nobody():
    hall = panel(6200, mode="observe")
    hall.start(1, "n1", "n2")
    hall.curtail("a", "70%")
    hall.run(30)
    hall.curtail("a", "20%")
    hall.run(30)
    assert {event.kind for event in hall.events} == {"would_dim", "would_overload"}


def test_the_requeue_limit_counts_dimmerds_own_requeues_in_a_day_and_no_other_restart(monkeypatch):
    job = SimpleNamespace(id=7, state="RUNNING", can_requeue=True, attempt=9)  # It has restarted at its time limits.
    slurm = SimpleNamespace(jobs=lambda ids: dict.fromkeys(ids, job), requeue=lambda job: None)
    config = SimpleNamespace(slurm=SimpleNamespace(client=lambda **_: slurm), watchdog=SimpleNamespace(max_requeues=2))
    config.dimmer, events = SimpleNamespace(requeue_flexible=True), []
    monkeypatch.setattr(daemon, "pause_of", lambda *_: None)
    thread = daemon.SlurmThread(SimpleNamespace(config=config, record=events.append))
    for job_id, hour in ((7, 0), (7, 1), (7, 2), (8, 3), (7, 24)):
        monkeypatch.setattr(daemon, "time", SimpleNamespace(monotonic=lambda hour=hour: 3600 * hour, time=int))
        thread._requeue(Requeue(job_id, "a"))
    assert [event.kind for event in events] == ["requeue", "requeue", "requeue_failed", "requeue", "requeue"]
    assert "requeued it 2 times in a day" in events[2].summary
