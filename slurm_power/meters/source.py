"""The base of every protocol: one deadline for a whole reading, a new connection after a failure, and its message."""

import asyncio
import os
import socket
import ssl
import time
from abc import ABC, abstractmethod
from contextlib import aclosing

import anyio

from slurm_power.meters.reading import MeterError, MeterReading

_WRONG_NAME = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_WRONG_TIME = (9, 10)  # X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED


class BrokenResponseError(ConnectionError):
    """The server hung up early, or does not speak HTTP."""


def explain_network_error(error: OSError, timeout_s: float, timeout_advice: str = "check the network") -> str:
    """The cause and the next step."""
    if isinstance(error, ssl.SSLCertVerificationError):
        step = "set ca_file"
        if error.verify_code in _WRONG_NAME:
            step = "set tls_name to the name in it"
        elif error.verify_code in _WRONG_TIME:
            step = "renew it, or correct this host's clock"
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
            # httpx runs on anyio, which can swallow the single cancellation of an asyncio.timeout.
            with anyio.fail_after(self._timeout_s):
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
