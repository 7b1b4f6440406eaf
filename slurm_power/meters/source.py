"""What every protocol needs: its secrets and certificates, one deadline for a reading, and a failure's message."""

import asyncio
import codecs
import functools
import os
import socket
import ssl
import stat
import threading
import time
from abc import ABC, abstractmethod
from contextlib import aclosing
from pathlib import Path

from slurm_power.meters.reading import MeterError, MeterReading

_MAX_SECRET_BYTES = 8192
_CONTEXT_LOCK = threading.Lock()
_WRONG_NAME = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH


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


def new_tls_context(ca_pem: str | None = None) -> ssl.SSLContext:
    """With no `ca_pem`, it trusts the system's CAs as they are now."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_pem is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(cadata=ca_pem)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Lets a site pin the device's own certificate.
    return context


_cached_context = functools.lru_cache(maxsize=4096)(new_tls_context)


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


class BrokenResponseError(ConnectionError):
    """The server hung up early, or does not speak HTTP."""


def explain_network_error(error: OSError, timeout_s: float, timeout_advice: str = "check the network") -> str:
    """The cause and the next step."""
    if isinstance(error, ssl.SSLCertVerificationError):
        is_wrong_name = error.verify_code in _WRONG_NAME
        step = "set tls_name to the name in it" if is_wrong_name else "set ca_file, or check its dates and our clock"
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')}); {step}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}); check that the port in url speaks TLS 1.2 or later"
    if isinstance(error, BrokenResponseError):
        return "its reply is cut short or is not HTTP; check the scheme and the port in url"
    if isinstance(error, TimeoutError):
        return f"no whole answer in {timeout_s:g} s; {timeout_advice}"
    if isinstance(error, socket.gaierror):
        return f"its name does not resolve ({error.strerror}); check the name and DNS"
    cause = os.strerror(error.errno) if error.errno else "the connection failed"
    return f"cannot reach it ({cause}); check its address, its port and the network"


class Source(ABC):
    """One meter. It keeps its connection between readings, since a small device is slow to accept a new one."""

    _timeout_advice = "check the network"

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    @abstractmethod
    async def _read(self, started_s: float) -> MeterReading:
        """A value with no time of its own is dated `started_s`, so that it never seems newer than it is."""

    @abstractmethod
    async def aclose(self) -> None:
        """Drop the connection. The next reading makes a new one."""

    async def read(self) -> MeterReading:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._read(time.monotonic())
        except BaseException as error:
            await self.aclose()  # Half a reply may still be on its way, and would pass for the next one.
            if isinstance(error, OSError):
                raise MeterError(explain_network_error(error, self._timeout_s, self._timeout_advice)) from None
            raise

    def read_w(self) -> float:
        """Take one reading, for a caller that has no event loop."""

        async def read_once() -> MeterReading:
            async with aclosing(self):
                return await self.read()

        if (watts := asyncio.run(read_once()).watts) is None:
            raise MeterError("it gives only currents; read a meter that gives watts")
        return watts
