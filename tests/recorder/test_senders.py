import logging

from tests.meters.servers import until
from tests.recorder.targets import SECRET, Hook, event, target


def summaries(hook):
    return [body["event"]["summary"] for body in hook.accepted]


def test_a_new_or_returning_target_gets_no_history(hook, notifier, tmp_path):
    one = target(tmp_path, hook.url)
    for round_number in (1, 2):
        notifier.add(event("takeover", "old"))
        notifier.follow(one)
        notifier.add(event("takeover", "new"))
        until("the message", lambda count=round_number: len(hook.accepted) == count)
        until("the removal", lambda: notifier.follow() or not list(notifier.folder.glob("*.json")))
    assert summaries(hook) == ["new", "new"]


def test_a_page_overtakes_a_storm(hook, notifier, tmp_path):
    notifier.follow(target(tmp_path, hook.url, min_severity="info"))
    notifier.add(*(event("dim", job_id=n) for n in range(5000)), event("over_budget", device="rpp1"))
    until("two messages", lambda: len(hook.accepted) >= 2)
    assert summaries(hook)[:2] == ["over_budget", "dim"]


def test_a_hung_target_holds_up_no_other(hook, notifier, tmp_path):
    with Hook() as hung:
        hung.may_answer.clear()
        notifier.follow(target(tmp_path, hung.url, name="hung", timeout_s=600), target(tmp_path, hook.url))
        notifier.add(event("takeover", "first"))
        until("the hang", lambda: hung.requests)
        notifier.add(event("takeover", "second"))
        until("both messages", lambda: summaries(hook) == ["first", "second"])
        assert hung.accepted == []


def test_retry_after_outlasts_new_events(hook, notifier, tmp_path):
    hook.status, hook.headers = 429, {"Retry-After": "3000"}
    one, first = target(tmp_path, hook.url), event("takeover")
    notifier.follow(one)
    notifier.add(first)
    until("the refusal", lambda: notifier.saved(one).failures)
    notifier.add(event("brake"))
    until("the second event", lambda: notifier.saved(one).waiting() == 2)
    assert len(hook.requests) == 1
    assert notifier.saved(one).retry_at >= first.time + 3000


def test_a_permanent_refusal_is_logged_once_and_blocks_nothing(hook, notifier, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    hook.status, one = 404, target(tmp_path, hook.url)
    notifier.follow(one)
    notifier.add(*(event("takeover") for _ in range(3)))
    until("three refusals", lambda: notifier.saved(one).dropped == 3)
    hook.status = 200
    notifier.add(event("takeover", "later"))
    until("the recovery", lambda: not notifier.saved(one).trouble)
    assert (summaries(hook), len(hook.requests)) == (["later"], 4)
    assert [record.getMessage() for record in caplog.records if record.name.startswith("slurm_power")] == [
        "notify ops: gave up on a message: it answered HTTP 404 Not Found; check its type, URL and secrets",
        "notify ops: it takes messages again",
    ]
    assert SECRET not in "".join(path.read_text() for path in notifier.folder.glob("*.json"))
