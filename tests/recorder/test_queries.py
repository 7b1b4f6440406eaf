"""Queries of the history: a device's minutes, events and incidents, and only what the caller may see."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from slurm_power.dimmer.reporting import MinuteSummarizer
from slurm_power.errors import SlurmPowerError
from slurm_power.history.power_packing import MinuteDraws, MinuteLimits, pack_draws, pack_limits, pack_names
from slurm_power.history.records import Event, PowerMinute, Record
from slurm_power.history.store import Store
from slurm_power.recorder.queries import QueryHandler
from slurm_power.wire.messages import AnonymousQuery, EventsQuery, RecorderRequest, SeriesQuery, decode, encode
from slurm_power.wire.rpc import Caller
from tests.dimmer.hall import Hall, device, hardware


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "history.sqlite")


def as_root(store, question, private=()):
    access = SimpleNamespace(is_admin=lambda uid: uid == 0, hides=lambda kind, uid: uid != 0 and kind in private)
    return QueryHandler(store, access, None, None)(Caller(0, "root"), decode(encode(question), RecorderRequest))


def points(store, name="a", end=100):
    return as_root(store, SeriesQuery(device=name, first=0, end=end))["points"]


def minute_of(number, names=("a",), watts=(1000,)):
    watts = np.array(watts, float)
    figures, limits = pack_draws(MinuteDraws(watts, watts, watts < 0)), pack_limits(MinuteLimits(2 * watts, watts / 2))
    return PowerMinute(minute=number, names=pack_names(names), figures=figures, limits=limits)


def test_a_minute_has_the_lowest_budget_and_cap(store):
    hall, minutes = Hall(hardware("n[1-2]"), device("a", 4000, "n1"), device("b", 4000, "n2")), MinuteSummarizer()
    tick = hall.controller.tick

    def recording(readings, now_s, now):
        outcome = tick(readings, now_s, now)
        store.add(decode(encode(m), Record) for m in minutes.note(hall.controller.devices, now, outcome.snapshot))
        return outcome

    hall.controller.tick = recording
    hall.start(1, "n1")
    hall.run(130)
    hall.curtail("a", "2000W")
    hall.run(20)
    dimmed_w = hall.cap_w(1)
    hall.curtail("a", None)
    hall.run(40)
    _, calm, curtailed = points(store)
    assert (calm.time, calm.budget_w, calm.cap_w, curtailed.budget_w) == (60, round(4000 / 0.97), 700, 2000)
    assert 200 < curtailed.cap_w <= dimmed_w < 500
    assert [point.cap_w for point in points(store, "b")] == [None] * 3


def test_a_device_is_shown_by_its_worst_feed_and_not_by_a_phase(store):
    names = ("a without feed B", "a without feed C", "a L1 without feed B", "ab")
    store.add([minute_of(1, names, (1000, 1200, 1600, 1800)), minute_of(2, ["b"])])
    assert points(store) == [(60, 1200, 1200, 2400, 600)]


def test_damage_leaves_gaps_and_a_series_is_at_most_a_day(store):
    good = minute_of(0)
    limits = [b"", b"\x01x", b"\x02" + good.limits[1:], minute_of(0, "ab", (1, 2)).limits]
    store.add(replace(good, minute=minute, limits=data) for minute, data in enumerate(limits))
    store.add([replace(good, minute=4, figures=b"x"), replace(good, minute=5, names=b"x")])
    assert points(store) == [(60 * minute, 1000, 1000, None, None) for minute in range(4)]
    assert [point.time for point in points(store, end=1442)] == [120, 180]


def test_events_are_found_by_incident(store):
    store.add(Event(kind="drain", summary="", incident=number) for number in (1, 2, None, 3, 2, 3))

    def numbers(**filters):
        return [event["event"] for event in as_root(store, EventsQuery(**filters))["events"]]

    assert (numbers(incident=2), numbers(incident=9), numbers(last_incidents=2)) == ([2, 2], [], [2, 3, 2, 3])


def test_root_can_ask_for_only_what_anyone_may_see(store):
    details = {"evidence": "a line", "jobs": [7]}
    store.add([Event(kind="drain", summary="", details=details), Event(kind="requeue", summary="", job_id=7)])
    with store._db:
        store._db.execute("INSERT INTO jobs VALUES (7, '7', NULL, 0, 0)")

    def seen(question, *private):
        return [(event["kind"], event["details"]) for event in as_root(store, question, private)["events"]]

    assert seen(EventsQuery(), "jobs") == [("drain", details), ("requeue", {})]
    assert seen(AnonymousQuery(EventsQuery())) == [("drain", {"jobs": [7]}), ("requeue", {})]
    assert seen(AnonymousQuery(EventsQuery()), "jobs") == [("drain", {})]
    with pytest.raises(SlurmPowerError, match="PrivateData"):
        as_root(store, AnonymousQuery(SeriesQuery(device="a", first=0, end=1)), ["nodes"])


def test_events_have_a_severity_a_key_and_what_they_resolve(store):
    fields = {"summary": "", "node": "n1", "job_id": 7, "incident": 4, "details": {"evidence": "line"}}
    store.add(Event(kind=kind, **fields) for kind in ("recovery_stuck", "restart"))
    stuck, restart = as_root(store, AnonymousQuery(EventsQuery()))["events"]
    assert (stuck["severity"], stuck["key"], stuck["resolves"]) == ("critical", "recovery_stuck/7", [])
    assert (restart["severity"], stuck["key"] in restart["resolves"]) == ("info", True)
    assert (stuck["job"], stuck["job_id"], stuck["event"], stuck["details"]) == ("7", 7, 4, {})
