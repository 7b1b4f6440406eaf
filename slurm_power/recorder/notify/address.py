"""A target's URL and credentials, from the config and its root-only files."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from slurm_power.config.notify import Notify
from slurm_power.errors import SlurmPowerError
from slurm_power.meters.credentials import read_secret_file, tls_context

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
