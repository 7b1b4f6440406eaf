"""Sends one request to a target. httpx's errors and the server's words may repeat a secret, so neither is shown."""

import email.utils
import logging
import os
import re
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import msgspec
from msgspec.structs import replace

from slurm_power import __version__
from slurm_power.config.notify import Notify
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event
from slurm_power.meters.http import network_cause
from slurm_power.meters.source import read_secret_file, tls_context
from slurm_power.recorder.notify.backlog import Notification
from slurm_power.recorder.notify.payloads import payload

_PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_ALERTS_PATH = "/api/v2/alerts"
_ROUTING_KEY_LENGTH = 32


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


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def read_address(target: Notify) -> TargetAddress:
    """Called for each request, so that a changed secret needs no reload. No error repeats what a file holds."""
    url = _read_word(target.url_file, "url_file") or target.url or _PAGERDUTY_URL
    if not _is_url(url):
        raise SlurmPowerError(f"{target.url_file} does not hold a URL; write it like https://HOST/PATH")
    if target.type == "alertmanager":
        parts = urlsplit(url)
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH).geturl()
    routing_key = _read_word(target.routing_key_file, "routing_key_file")
    if routing_key and len(routing_key) != _ROUTING_KEY_LENGTH:
        raise SlurmPowerError(
            f"{target.routing_key_file} holds {len(routing_key)} characters, not {_ROUTING_KEY_LENGTH}; "
            "put the key of an Events API v2 integration in it"
        )
    return TargetAddress(url, routing_key, _read_word(target.token_file, "token_file"), tls_context(target.ca_file))


# httpx logs each whole URL, which may be a secret.
logging.getLogger("httpx").setLevel(logging.WARNING)

_TRANSIENT_4XX = (408, 425, 429)


@dataclass(frozen=True)
class Failure:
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
    answered = f"it answered HTTP {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
    if status >= 500 or status in _TRANSIENT_4XX:
        return Failure(f"{answered}; if that lasts, check the service", retry_after_s=_retry_after_s(retry_after))
    step = "redirects are not followed, so give the final URL" if status < 400 else "check its type, URL and secrets"
    return Failure(f"{answered}; {step}", is_final=True)


def _explain(error: BaseException, target: Notify) -> str:
    if isinstance(error, httpx.TimeoutException):
        return f"it did not answer within {target.timeout_s:g} s; check the network, or set proxy"
    cause = network_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "its certificate is not trusted, has expired or is for another name; check that, or set ca_file"
    if isinstance(cause, ssl.SSLError):
        return "TLS failed; check that the port in its URL speaks TLS"
    if isinstance(cause, socket.gaierror):
        return "its host's name cannot be looked up; check its URL, or set proxy"
    why = os.strerror(cause.errno) if cause and cause.errno else type(error).__name__
    settings = "URL and proxy" if target.proxy else "URL"
    return f"the request failed ({why}); check its {settings}, and that the server runs"


def post(target: Notify, messages: Sequence[Notification]) -> Failure | None:
    try:
        address = read_address(target)
    except SlurmPowerError as error:
        return Failure(str(error))
    cluster = target.cluster or socket.gethostname().split(".")[0]
    body = msgspec.json.encode(payload(target, messages, cluster, address.routing_key, time.time()))
    headers = {"Content-Type": "application/json", "User-Agent": f"slurm-power/{__version__}"}
    if address.token:
        headers["Authorization"] = f"Bearer {address.token}"
    proxy = None
    if target.proxy:
        proxy = httpx.Proxy(target.proxy, ssl_context=address.tls if target.proxy.lower().startswith("https") else None)
    try:
        with (
            # The environment is ignored, so that a test from root's shell takes the same route as the daemon.
            httpx.Client(verify=address.tls, proxy=proxy, timeout=target.timeout_s, trust_env=False) as client,
            # The response's body is never read, so its size and pace do not matter.
            client.stream("POST", address.url, content=body, headers=headers) as response,
        ):
            return _failure_of(response.status_code, response.headers.get("Retry-After", ""))
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return Failure(_explain(error, target))


def send_test(target: Notify) -> Failure | None:
    """Send a test message the way that the recorder would. If it opens an alert, resolve that too."""
    event, now = Event(kind="test", summary=f"a test of the target {target.name}; nothing is wrong"), time.time()
    message = Notification(
        status="firing" if target.can_page else "notice",
        key=f"test/{event.id}",
        severity=target.lowest_severity,
        event=event,
        opened_at=now,
        queued_at=now,
    )
    if (failure := post(target, [message])) or not target.can_page:
        return failure
    failure = post(target, [replace(message, status="resolved", ended_by=event)])
    return failure and Failure(f"the test alert is still open, since its resolve failed: {failure.cause}")
