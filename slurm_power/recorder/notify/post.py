"""Formats a message and sends it. A library's errors and a server's words may repeat a secret, so neither is shown."""

import email.utils
import hashlib
import html
import http.client
import logging
import os
import re
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import requests
from msgspec.structs import replace
from requests.adapters import HTTPAdapter

from slurm_power import __version__
from slurm_power.config.notify import Notify
from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import event_view, subject
from slurm_power.history.records import Event
from slurm_power.meters.source import new_tls_context, read_secret_file, tls_context
from slurm_power.recorder.notify.backlog import Notification, Status
from slurm_power.text import printable

JSON_SCHEMA = 1
_MAX_TEXT = 1024  # PagerDuty's limit for a summary
_MAX_PAGERDUTY_KEY = 255
_MAX_SLACK_TEXT = 3000
# Alertmanager knows only alerts that last, so a notice is given a length.
_NOTICE_S = 3600
# An open alert outlasts this many missed repeats, as when the recorder's host reboots.
_LAPSE_RESENDS = 10
_PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_ALERTS_PATH = "/api/v2/alerts"
_ROUTING_KEY_LENGTH = 32
_TRANSIENT_4XX = (408, 425, 429)

logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # It logs the whole URL when a header is malformed.


def _text(value: object) -> str:
    text = printable(str(value)[: _MAX_TEXT + 1])
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def _instant(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat(timespec="milliseconds")


def _details(message: Notification) -> dict[str, str]:
    event = message.event
    details = event.details | {"node": event.node, "job_id": event.job_id, "event": event.incident}
    return {name: _text(value) for name, value in (details | {"count": message.count}).items() if value is not None}


def _generic(message: Notification, cluster: str) -> dict[str, Any]:
    latest = message.ended_by or message.event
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
    latest = message.ended_by or message.event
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


def _payload(target: Notify, messages: Sequence[Notification], routing_key: str | None) -> object:
    """Only Alertmanager takes more than one message at a time."""
    cluster = target.cluster or socket.gethostname().split(".")[0]
    if target.type == "alertmanager":
        return [_alert(message, cluster, target.resend_s, time.time()) for message in messages]
    (message,) = messages
    if target.type == "pagerduty":
        return _pagerduty(message, cluster, routing_key)
    return _slack(message, cluster) if target.type == "slack" else _generic(message, cluster)


@dataclass(frozen=True, repr=False)
class TargetAddress:
    url: str
    routing_key: str | None
    token: str | None
    tls: ssl.SSLContext


def _read_word(path: Path | None, key: str) -> str | None:
    if not path:
        return None
    secret = read_secret_file(path, key).strip()
    if not re.fullmatch(rb"[!-~]+", secret):
        raise SlurmPowerError(f"{path} holds a space or a character that is not ASCII; put only the secret in it")
    return secret.decode()


def read_address(target: Notify) -> TargetAddress:
    """Called for each request, so that a new secret or CA needs no reload. No error repeats what a file holds."""
    url = _read_word(target.url_file, "url_file") or target.url or _PAGERDUTY_URL
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise SlurmPowerError(f"{target.url_file} does not hold a URL; write it like https://HOST/PATH") from None
    if target.type == "alertmanager":
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH).geturl()
    routing_key = _read_word(target.routing_key_file, "routing_key_file")
    if routing_key and len(routing_key) != _ROUTING_KEY_LENGTH:
        cause = f"{target.routing_key_file} holds {len(routing_key)} characters, not {_ROUTING_KEY_LENGTH}"
        raise SlurmPowerError(f"{cause}; put the key of an Events API v2 integration in it")
    tls = new_tls_context() if parts.scheme == "https" and not target.ca_file else tls_context(target.ca_file)
    return TargetAddress(url, routing_key, _read_word(target.token_file, "token_file"), tls)


class Failure(NamedTuple):
    cause: str  # with the next step
    is_final: bool = False  # Trying again would not help.
    retry_after_s: float = 0.0


def _retry_after_s(header: str) -> float:
    try:
        if header.strip().isdecimal():
            return float(header)
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _failure_of(status: int, retry_after: str) -> Failure | None:
    if 200 <= status < 300:
        return None
    answered = f"it answered HTTP {status} {http.client.responses.get(status, '')}".rstrip()
    if status >= 500 or status in _TRANSIENT_4XX:
        return Failure(f"{answered}; if that lasts, check the service", retry_after_s=_retry_after_s(retry_after))
    step = "redirects are not followed, so give the final URL" if status < 400 else "check its type, URL and secrets"
    return Failure(f"{answered}; {step}", is_final=True)


def _explain(error: BaseException, target: Notify) -> str:
    cause = error
    while not isinstance(cause, ssl.SSLError | TimeoutError):
        wrapped = (arg for arg in cause.args if isinstance(arg, BaseException))  # urllib3 does not always chain them.
        if not (deeper := next(wrapped, cause.__cause__ or cause.__context__)):
            break
        cause = deeper
    if isinstance(cause, TimeoutError):
        return f"it did not answer within {target.timeout_s:g} s; check the network, or set proxy"
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "its certificate is not trusted, has expired or is for another name; check that, or set ca_file"
    if isinstance(cause, ssl.SSLError):
        return "TLS failed; check that the port in its URL speaks TLS"
    why = type(error).__name__
    if isinstance(cause, OSError) and cause.errno:
        why = "its host's name cannot be looked up" if isinstance(cause, socket.gaierror) else os.strerror(cause.errno)
    return f"the request failed ({why}); check its URL and proxy, and that the server runs"


class _Adapter(HTTPAdapter):
    """Trusts only the CAs in `tls`. Used without a session, it follows no redirect and ignores the environment.

    So a test from root's shell takes the same route as the daemon. aiohttp would not do here: it refuses a 200 that
    has a malformed header, and the message would be sent again.
    """

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__()
        self._tls = self.poolmanager.connection_pool_kw["ssl_context"] = tls

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, ssl_context=self._tls, proxy_ssl_context=self._tls, **options)

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Here requests would add its own bundle of CAs. `tls` still verifies the server."""


def post(target: Notify, messages: Sequence[Notification]) -> Failure | None:
    try:
        address = read_address(target)
    except SlurmPowerError as error:
        return Failure(str(error))
    body = msgspec.json.encode(_payload(target, messages, address.routing_key))
    headers = {"Content-Type": "application/json", "User-Agent": f"slurm-power/{__version__}"}
    if address.token:
        headers["Authorization"] = f"Bearer {address.token}"
    proxies = {"all": target.proxy} if target.proxy else {}
    try:
        request = requests.Request("POST", address.url, headers, data=body).prepare()
        with (
            closing(_Adapter(address.tls)) as adapter,
            # The response's body is never read, so its size and pace do not matter.
            adapter.send(request, stream=True, timeout=target.timeout_s, proxies=proxies) as response,
        ):
            return _failure_of(response.status_code, response.headers.get("Retry-After", ""))
    except (OSError, ValueError) as error:
        return Failure(_explain(error, target))


def send_test(target: Notify) -> Failure | None:
    """Send a test message the way that the recorder would. If it opens an alert, resolve that too."""
    event, now = Event(kind="test", summary=f"a test of the target {target.name}; nothing is wrong"), time.time()
    status: Status = "firing" if target.can_page else "notice"
    key, severity = f"test/{event.id}", target.lowest_severity
    message = Notification(status=status, key=key, severity=severity, event=event, opened_at=now, queued_at=now)
    if (failure := post(target, [message])) or not target.can_page:
        return failure
    failure = post(target, [replace(message, status="resolved", ended_by=event)])
    return failure and Failure(f"the test alert is still open, since its resolve failed: {failure.cause}")
