"""Reads the files that a connection needs: passwords, communities and tokens, and the trusted certificates."""

import asyncio
import codecs
import functools
import os
import ssl
import stat
import threading
from pathlib import Path

from slurm_power.meters.reading import MeterError

_MAX_SECRET_BYTES = 8192
_CONTEXT_LOCK = threading.Lock()


def read_secret_file(path: Path, key: str) -> bytes:
    """`key` is the config key that names the file. No error repeats what the file holds."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if not stat.S_ISREG(mode):
                raise MeterError(f"{path} is not a plain file; correct {key}")
            content = file.read(_MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise MeterError(f"cannot read {path}: {error.strerror}; correct {key}") from None
    if mode & 0o077:
        raise MeterError(f"{path} has mode {mode & 0o777:o}, so others can use it; run chmod 600 on it")
    secret = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
    if not secret or len(content) > _MAX_SECRET_BYTES or min(secret) < ord(" "):
        raise MeterError(f"{path} does not hold one line of text under 8 kB; put only the secret in it, as UTF-8")
    return secret


async def read_secret(path: Path, key: str) -> bytes:
    """Read it on a thread, so that a hung file system does not stop the other meters."""
    return await asyncio.to_thread(read_secret_file, path, key)


@functools.lru_cache(maxsize=4096)
def _cached_context(ca_pem: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_pem is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(cadata=ca_pem)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Lets a site pin the device's own certificate.
    return context


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Verification is always on. Contexts are shared, since loading the system's CAs takes time and megabytes."""
    try:
        ca_pem = ca_file.read_text("ascii", "ignore") if ca_file else None
        with _CONTEXT_LOCK:
            return _cached_context(ca_pem)
    except (ssl.SSLError, ValueError):
        raise MeterError(f"{ca_file} holds no certificate in PEM; correct ca_file") from None
    except OSError as error:
        raise MeterError(f"cannot read {ca_file}: {error.strerror}; correct ca_file") from None
