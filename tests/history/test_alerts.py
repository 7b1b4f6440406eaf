import re
from pathlib import Path

import pytest

from slurm_power.history.alerts import RULES, dedup_key, resolved_keys, rule_of
from slurm_power.history.records import Event

TOP = Path(__file__).parents[2]


def event(kind, **fields):
    return Event(kind=kind, summary="", **fields)


def test_only_what_needs_a_person_pages():
    pages = {kind for kind, rule in RULES.items() if rule.severity == "critical"}
    assert pages == {
        "brake",
        "recovery_stuck",
        "not_requeued",
        "job_held",
        "not_fenced",
        "over_budget",
        "curtail_lost",
        "recorder_lost",
    }
    assert [rule_of(kind).severity for kind in ("drain", "requeue", "restart")] == ["warning", "info", "info"]
    assert {rule_of(f"would_{kind}").severity for kind in RULES} == {"info"}


@pytest.mark.parametrize(
    ("opener", "closer", "mine", "other"),
    [
        ("drain", "undrain", {"node": "n1", "incident": 4}, {"node": "n2", "incident": 5}),
        ("recovery_stuck", "restart", {"job_id": 7, "incident": 4}, {"job_id": 8, "incident": 4}),
        ("over_budget", "within_budget", {"details": {"device": "a"}}, {"details": {"device": "b"}}),
        ("meter_lost", "meter_back", {"details": {"device": "a"}}, {"details": {"device": "b"}}),
        ("meter_lost", "meter_back", {"details": {"device": "a"}}, {"details": {"device": "a"}, "node": "standby"}),
        ("over_budget", "within_budget", *({"details": {"device": "a", "rating": f"a L{n}"}} for n in (1, 2))),
    ],
)
def test_good_news_resolves_its_own_alert_only(opener, closer, mine, other):
    key = dedup_key(event(opener, **mine))
    assert key in resolved_keys(event(closer, **mine))
    assert key not in resolved_keys(event(closer, **other))


def test_a_brake_is_one_alert_for_all_nodes():
    keys = {dedup_key(event("brake", node=f"n{n}", incident=n)) for n in range(3)}
    assert list(keys) == resolved_keys(event("brake_released")) == ["brake"]


def test_every_kind_that_a_daemon_names_has_a_rule():
    # notify/ makes only the test message, which is never recorded.
    source = "".join(path.read_text() for path in (TOP / "slurm_power").rglob("*.py") if path.parent.name != "notify")
    kinds = set(
        re.findall(r'(?:Event\(\s*kind=|\._?(?:trouble|say|tell|report|emit|event)(?:_event)?\(\s*)"(\w+)"', source)
    )
    assert {"restart", "over_budget", "cap_failed"} <= kinds
    assert kinds - set(RULES) == set(), "add them to history/alerts.py"
