"""The body of a request, in each target's format. No I/O."""

import hashlib
import html
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from slurm_power.config.notify import Notify
from slurm_power.history.alerts import event_view, subject
from slurm_power.history.records import Event
from slurm_power.recorder.notify.backlog import Notification
from slurm_power.text import printable

JSON_SCHEMA = 1
_MAX_TEXT = 1024  # PagerDuty's limit for a summary
_MAX_PAGERDUTY_KEY = 255
_MAX_SLACK_TEXT = 3000
# Alertmanager knows only alerts that last, so a notice is given a length.
_NOTICE_S = 3600
# An open alert outlasts this many missed repeats, as when the recorder's host reboots.
_LAPSE_RESENDS = 10


def _text(value: object) -> str:
    text = printable(str(value)[: _MAX_TEXT + 1])
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def _instant(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds")


def _details(message: Notification) -> dict[str, str]:
    event = message.event
    details = event.details | {"node": event.node, "job_id": event.job_id, "event": event.incident}
    return {name: _text(value) for name, value in (details | {"count": message.count}).items() if value is not None}


def _latest_event(message: Notification) -> Event:
    return message.ended_by or message.event


def _generic(message: Notification, cluster: str) -> dict[str, Any]:
    latest = _latest_event(message)
    return {
        "schema": JSON_SCHEMA,
        "id": latest.id,
        "cluster": cluster,
        "status": message.status,
        "key": message.key,
        "severity": message.severity,
        "count": message.count,
        "event": event_view(latest, with_evidence=True),
    }


def _slack(message: Notification, cluster: str) -> dict[str, Any]:
    """Slack reads neither markup nor mentions in `plain_text`. `text` is what a phone shows; it has only our words."""
    state = "resolved" if message.status == "resolved" else message.severity
    title = f"[{state}] {cluster}: {message.event.kind}" + (f" ({message.count} events)" if message.count > 1 else "")
    latest = _latest_event(message)
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": _escaped(line), "emoji": False}}
        for line in (title, latest.summary, latest.details.get("evidence"))
        if line
    ]
    return {"text": _escaped(title), "mrkdwn": False, "blocks": blocks}


def _escaped(text: str) -> str:
    return html.escape(_text(text), quote=False)[:_MAX_SLACK_TEXT]


def _pagerduty(message: Notification, cluster: str, routing_key: str | None) -> dict[str, Any]:
    key, event = f"{cluster}/{message.key}", message.event
    if len(key.encode()) > _MAX_PAGERDUTY_KEY:
        key = hashlib.sha256(key.encode()).hexdigest()
    if message.status == "resolved":
        return {"routing_key": routing_key, "event_action": "resolve", "dedup_key": key}
    payload = {
        "summary": _text(f"{cluster}: {event.summary}"),
        "source": event.node or event.details.get("device") or cluster,
        "severity": message.severity,
        "timestamp": _instant(event.time),
        "group": cluster,
        "class": event.kind,
        "custom_details": _details(message),
    }
    return {"routing_key": routing_key, "event_action": "trigger", "dedup_key": key, "payload": payload}


def _alert(message: Notification, cluster: str, resend_s: float, now: float) -> dict[str, Any]:
    """Labels are an alert's identity, so they hold only what all events with its key share."""
    event = message.event
    name = "SlurmPower" + event.kind.title().replace("_", "")
    labels = {"alertname": name, "severity": message.severity, "cluster": cluster, "key": message.key}
    lasts_s = {"notice": _NOTICE_S, "firing": _LAPSE_RESENDS * resend_s, "resolved": 0}[message.status]
    annotations = _details(message) | {"summary": _text(event.summary)}
    if message.ended_by:
        annotations["resolution"] = _text(message.ended_by.summary)
    return {
        "labels": subject(event) | labels,
        "annotations": annotations,
        "startsAt": _instant(min(message.opened_at, now)),
        "endsAt": _instant(now + lasts_s),
    }


def payload(
    target: Notify, messages: Sequence[Notification], cluster: str, routing_key: str | None, now: float
) -> object:
    """Only Alertmanager takes more than one message at a time."""
    if target.type == "alertmanager":
        return [_alert(message, cluster, target.resend_s, now) for message in messages]
    (message,) = messages
    if target.type == "pagerduty":
        return _pagerduty(message, cluster, routing_key)
    return _slack(message, cluster) if target.type == "slack" else _generic(message, cluster)
