"""Sends one request to a target. httpx's errors and the server's words may repeat a secret, so neither is shown."""

import email.utils
import logging
import os
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass

import httpx
import msgspec
from msgspec.structs import replace

from slurm_power import __version__
from slurm_power.config.notify import Notify
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event
from slurm_power.meters.http import network_cause
from slurm_power.recorder.notify.address import read_address
from slurm_power.recorder.notify.backlog import Message
from slurm_power.recorder.notify.payloads import payload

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


def post(target: Notify, messages: Sequence[Message]) -> Failure | None:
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
    message = Message(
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
