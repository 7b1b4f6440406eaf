from types import SimpleNamespace

from slurm_power.history.store import Store
from slurm_power.recorder.queries import Answers
from slurm_power.wire.messages import EventsQuery
from tests.recorder.targets import event


def test_events_have_a_severity_a_key_and_what_they_resolve(tmp_path):
    store = Store(tmp_path / "history.sqlite")
    store.add(event(kind, node="n1", job_id=7, incident=4, evidence="line") for kind in ("recovery_stuck", "restart"))
    user = SimpleNamespace(hides=lambda *_: False, is_admin=lambda _: False)
    stuck, restart = Answers(store, user, None, None)(SimpleNamespace(uid=1), EventsQuery())["events"]
    assert (stuck["severity"], stuck["key"], stuck["resolves"]) == ("critical", "recovery_stuck/7", [])
    assert (restart["severity"], stuck["key"] in restart["resolves"]) == ("info", True)
    assert (stuck["job"], stuck["job_id"], stuck["event"], stuck["details"]) == ("7", 7, 4, {})
