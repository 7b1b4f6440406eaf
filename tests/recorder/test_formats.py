import json
import time
import urllib.request
from datetime import datetime
from email.utils import formatdate

import pytest

from slurm_power.meters.source import tls_context
from slurm_power.recorder.notify.backlog import Backlog
from slurm_power.recorder.notify.post import post, send_test
from tests.meters.servers import certificate, running, secret_file, until
from tests.recorder.targets import SECRET, Hook, event, target

NASTY = "<!channel> <@U123> *bold* <http://x|y> & :fire:\n\x1b[2J"


def deliver(one, *events):
    backlog = Backlog(sequence=0)
    for news in events:
        backlog.add_event(news, one, time.time())
    while message := backlog.first():
        assert post(one, [message]) is None
        backlog.remove(message)


def test_generic_json(hook, tmp_path):
    drain, undrain = event("drain", node="n1", incident=41, code="xid79"), event("undrain", node="n1")
    deliver(target(tmp_path, hook.url, token_file=secret_file(tmp_path / "token", "abc\r\n")), drain, undrain)
    firing, resolved = hook.accepted
    shared = {"schema": 1, "cluster": "hall1", "key": "drain/n1", "severity": "warning", "count": 1}
    shown = firing.pop("event")
    assert firing == shared | {"id": drain.id, "status": "firing"}
    assert (shown["node"], shown["event"], shown["details"]) == ("n1", 41, {"code": "xid79"})
    assert "drain/n1" in resolved.pop("event")["resolves"]
    assert resolved == shared | {"id": undrain.id, "status": "resolved"}
    path, headers, _ = hook.requests[0]
    assert (path, headers["Authorization"], headers["Content-Type"]) == (f"/{SECRET}", "Bearer abc", "application/json")


def test_users_text_stays_text_in_slack(hook, tmp_path):
    deliver(target(tmp_path, hook.url, "slack"), event("drain", NASTY, node="n1", evidence="<" * 9000))
    (body,) = hook.accepted
    texts = [block["text"] for block in body["blocks"]]
    assert (body["text"], body["mrkdwn"]) == ("[warning] hall1: drain", False)
    assert {(text["type"], text["emoji"], len(text["text"]) <= 3000) for text in texts} == {("plain_text", False, True)}
    assert texts[1]["text"] == r"&lt;!channel&gt; &lt;@U123&gt; *bold* &lt;http://x|y&gt; &amp; :fire:\n\x1b[2J"
    assert "<" not in json.dumps(body)


@pytest.mark.parametrize("device", ["rpp1", "r" * 300])
def test_pagerduty_triggers_and_resolves_one_key(hook, tmp_path, device):
    hook.status, over = 202, event("over_budget", "x" * 5000, device=device)
    deliver(target(tmp_path, hook.url, "pagerduty"), over, event("within_budget", device=device))
    trigger, resolve = hook.accepted
    payload = trigger.pop("payload")
    assert resolve == {"routing_key": SECRET, "event_action": "resolve", "dedup_key": trigger["dedup_key"]}
    assert trigger == resolve | {"event_action": "trigger"}
    assert len(trigger["dedup_key"]) <= 255
    assert (len(payload["summary"]), payload["source"], payload["severity"]) == (1024, device, "critical")
    assert datetime.fromisoformat(payload["timestamp"]).timestamp() == pytest.approx(over.time, abs=0.01)


def test_a_real_alertmanager_keeps_an_alert_until_it_is_resolved(tmp_path, port, notifier):
    (tmp_path / "am.yml").write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
    options = [f"--config.file={tmp_path}/am.yml", f"--storage.path={tmp_path}/am", "--cluster.listen-address="]
    url, direct = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def alerts():
        try:
            with direct.open(f"{url}/api/v2/alerts", timeout=30) as reply:
                return {alert["labels"]["key"]: alert for alert in json.load(reply)}
        except OSError:
            return None

    with running("prometheus-alertmanager", *options, f"--web.listen-address=127.0.0.1:{port}"):
        until("Alertmanager", lambda: alerts() == {})
        one = target(tmp_path, url, "alertmanager", resend_s=600)
        assert send_test(one) is None
        notifier.follow(one)
        notifier.add(event("drain", NASTY, node="n1", gpu_index=3), event("not_requeued", job_id=7, incident=4))
        first = until("the alert", lambda: alerts().get("drain/n1"))
        labels = {"alertname": "SlurmPowerDrain", "severity": "warning", "cluster": "hall1", "node": "n1"}
        assert (first["labels"], first["annotations"]["gpu_index"]) == (labels | {"key": "drain/n1"}, "3")

        notifier.follow(one.model_copy(update={"resend_s": 0.1}))
        seen = set()
        until("repeats", lambda: seen.add(alerts().get("drain/n1", first)["updatedAt"]) or len(seen) > 4)
        notifier.follow(one)
        notifier.add(event("drain", "worse", node="n1"))
        until("the update", lambda: alerts().get("drain/n1", first)["annotations"]["summary"] == "worse")
        notifier.add(event("undrain", node="n1"))
        until("the end", lambda: list(alerts()) == ["not_requeued/7"])


def test_tls_is_verified(tmp_path):
    authority = certificate(tmp_path, "ca")
    with (
        Hook(certificate(tmp_path, "127.0.0.1", authority)) as right,
        Hook(certificate(tmp_path, "other", authority)) as wrong,
    ):
        assert "certificate is not trusted" in send_test(target(tmp_path, right.url)).cause
        assert "certificate is not trusted" in send_test(target(tmp_path, wrong.url, ca_file=authority)).cause
        assert right.requests == wrong.requests == []
        assert send_test(target(tmp_path, right.url, ca_file=authority)) is None


def test_a_ca_that_is_added_to_the_system_needs_no_restart(tmp_path, monkeypatch):
    authority, system_cas = certificate(tmp_path, "ca"), tmp_path / "system.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(system_cas))
    with Hook(certificate(tmp_path, "127.0.0.1", authority)) as hook:
        assert "certificate is not trusted" in send_test(target(tmp_path, hook.url)).cause
        system_cas.write_bytes(authority.read_bytes())
        assert send_test(target(tmp_path, hook.url)) is None


def test_a_login_in_the_url_is_sent_and_not_logged(hook, tmp_path, caplog):
    caplog.set_level("INFO")
    assert send_test(target(tmp_path, hook.url.replace("://", "://me:pw@"))) is None
    assert (hook.requests[0][1]["Authorization"], SECRET in caplog.text) == ("Basic bWU6cHc=", False)


def test_a_malformed_response_counts_as_delivered_and_shows_no_secret(hook, tmp_path, caplog):
    caplog.set_level("DEBUG")
    hook.headers = {"Bad Header": SECRET}
    assert send_test(target(tmp_path, hook.url)) is None
    assert (len(hook.requests), SECRET in caplog.text) == (1, False)


def test_ca_file_may_hold_the_servers_own_certificate_and_no_other_ca_is_added(tmp_path):
    own = certificate(tmp_path, "127.0.0.1", certificate(tmp_path, "ca"))
    with Hook(own) as hook:
        assert send_test(target(tmp_path, hook.url, ca_file=own)) is None
    assert tls_context(own).cert_store_stats()["x509"] == 1


def test_a_proxy_that_speaks_tls_is_verified(tmp_path, port):
    authority, closed = certificate(tmp_path, "ca"), f"http://127.0.0.1:{port}"
    with Hook(certificate(tmp_path, "127.0.0.1", authority)) as proxy:
        assert "certificate is not trusted" in send_test(target(tmp_path, closed, proxy=proxy.url)).cause
        assert send_test(target(tmp_path, closed, proxy=proxy.url, ca_file=authority)) is None


def test_only_the_configured_proxy_is_used(hook, tmp_path, port, monkeypatch):
    monkeypatch.setenv("http_proxy", hook.url)
    closed = f"http://127.0.0.1:{port}"
    assert "Connection refused" in send_test(target(tmp_path, closed)).cause
    assert send_test(target(tmp_path, closed, proxy=hook.url)) is None
    assert [path for path, _, _ in hook.requests] == [f"{closed}/{SECRET}"]


@pytest.mark.parametrize(
    ("status", "headers", "is_final", "retry_after_s"),
    [
        (400, {}, True, 0),
        (404, {}, True, 0),
        (307, {"Location": f"/moved/{SECRET}"}, True, 0),
        (408, {}, False, 0),
        (429, {"Retry-After": "30"}, False, 30),
        (503, {"Retry-After": "soon"}, False, 0),
    ],
)
def test_answers_are_judged_and_no_secret_is_shown(hook, tmp_path, status, headers, is_final, retry_after_s):
    hook.status, hook.headers = status, headers
    failure = send_test(target(tmp_path, hook.url, "pagerduty"))
    assert (failure.is_final, failure.retry_after_s, len(hook.requests)) == (is_final, retry_after_s, 1)
    assert f"HTTP {status}" in failure.cause
    assert SECRET not in failure.cause


def test_retry_after_may_be_a_date(hook, tmp_path):
    hook.status, hook.headers = 429, {"Retry-After": formatdate(time.time() + 86_400, usegmt=True)}
    assert send_test(target(tmp_path, hook.url)).retry_after_s == pytest.approx(86_400, rel=0.1)


def test_a_silent_server_is_tried_again(hook, tmp_path):
    hook.may_answer.clear()
    failure = send_test(target(tmp_path, hook.url, timeout_s=0.05))
    assert (failure.is_final, failure.cause.split(";")[0]) == (False, "it did not answer within 0.05 s")
