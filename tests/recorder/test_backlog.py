import pytest

from slurm_power.config.notify import Notify
from slurm_power.recorder.notify.backlog import MAX_OPEN, MAX_OPEN_S, MAX_WAIT_S, MAX_WAITING, Backlog
from tests.recorder.targets import event


def taken(*events, kind="json", backlog=None, **keys):
    backlog = backlog or Backlog(sequence=0)
    target = Notify(name="ops", type=kind, url="http://127.0.0.1:1", **keys)
    for one in events:
        backlog.add_event(one, target, 0)
    backlog.trim(0)
    return backlog


def sent(backlog):
    messages = []
    while message := backlog.first():
        backlog.remove(message)
        messages.append((message.status, message.key))
    return messages


def test_a_completed_recovery_pages_nobody():
    story = [event(kind, node="n1", job_id=7) for kind in ("drain", "requeue", "restart", "undrain")]
    assert sent(taken(*story, kind="pagerduty", routing_key_file="/key")) == []
    assert sent(taken(*story)) == [("firing", "drain/n1"), ("resolved", "drain/n1")]


def test_a_pager_never_gets_observe_mode_or_good_news():
    events = [event(kind, node="n1") for kind in ("would_drain", "undrain", "fault")]
    assert sent(taken(*events, kind="alertmanager", min_severity="info")) == [("notice", "fault/n1")]
    assert len(sent(taken(*events, min_severity="info"))) == 3


def test_a_resolve_passes_the_filter_that_its_alert_passed():
    events = [event(kind, device="rpp1") for kind in ("meter_lost", "over_budget", "meter_back", "within_budget")]
    assert sent(taken(*events, kinds="Over_Budget")) == [(s, "over_budget/rpp1") for s in ("firing", "resolved")]


def test_a_hold_lasts_until_its_last_node_is_free():
    backlog = taken(event("hold", nodes="n[1-2]"), event("hold", nodes="n[3-4]"), event("unhold", nodes="n[1-3]"))
    assert sent(backlog) == [("firing", "hold")]
    assert sent(taken(event("unhold", nodes="n4"), backlog=backlog)) == [("resolved", "hold")]


def test_repeats_become_one_message_but_never_jump_a_resolve():
    backlog = taken(*(event("brake", node=f"n{n}") for n in range(300)), event("brake_released"), event("brake"))
    assert backlog.first().count == 300
    assert [status for status, _ in sent(backlog)] == ["firing", "resolved", "firing"]


def test_a_storm_pushes_out_only_its_own_kind():
    storm = [event("lease_expired", node=f"n{n}") for n in range(2 * MAX_WAITING)]
    backlog = taken(event("drain", node="n1"), event("undrain", node="n1"), *storm, event("brake"))
    assert (backlog.waiting(), backlog.dropped) == (MAX_WAITING + 1, MAX_WAITING + 2)
    messages = sent(backlog)
    assert messages[:3] == [("firing", "brake"), ("firing", "drain/n1"), ("resolved", "drain/n1")]
    assert messages[-1] == ("notice", f"lease_expired/{storm[-1].node}")


def test_age_and_number_are_bounded():
    backlog = taken(event("brake"), *(event("drain", node=f"n{n}") for n in range(MAX_OPEN)))
    backlog.trim(MAX_WAIT_S)
    assert (backlog.waiting(), len(backlog.open), "brake" in backlog.open) == (0, MAX_OPEN, True)
    backlog.trim(MAX_OPEN_S)
    assert backlog.open == {}


def test_the_back_off_doubles_to_a_limit():
    backlog, waits_s = Backlog(sequence=0), []
    for _ in range(2000):
        backlog.back_off(100, 0)
        waits_s.append(backlog.wait_s(100))
    assert (waits_s[:7], waits_s[-1]) == ([1, 2, 4, 8, 16, 32, 60], 60)


@pytest.mark.parametrize(("asked_s", "now", "wait_s"), [(90, 0, 90), (1e30, 0, 3600), (-5, 0, 1), (90, -1e6, 0)])
def test_retry_after_is_honoured_within_reason(asked_s, now, wait_s):
    backlog = Backlog(sequence=0)
    backlog.back_off(0, asked_s)
    assert backlog.wait_s(now) == wait_s
