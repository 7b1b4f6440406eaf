"""What every protocol shares: one deadline for a whole reading, and a fresh start after a failure."""

import asyncio
import os
import socket
import time
from abc import ABC, abstractmethod
from contextlib import closing

from slurm_power.meters.reading import MeterError, Reading


def explain_network(error: OSError, timeout_s: float, if_silent: str = "check the network") -> str:
    if isinstance(error, TimeoutError):
        return f"no whole answer in {timeout_s:g} s; {if_silent}"
    if isinstance(error, socket.gaierror):
        return f"its name does not resolve ({error.strerror}); check the name and DNS"
    cause = os.strerror(error.errno) if error.errno else "the connection failed"
    return f"cannot reach it ({cause}); check its address, its port and the network"


class Source(ABC):
    """One meter. It keeps its connection between readings, since a small device is slow to accept a new one."""

    _if_silent = "check the network"

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    @abstractmethod
    async def _read(self, started_s: float) -> Reading:
        """A meter that does not date its value is taken to have measured it at `started_s`, the cautious end."""

    @abstractmethod
    def close(self) -> None:
        """Drop the connection. The next reading makes a new one."""

    async def read(self) -> Reading:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._read(time.monotonic())
        except BaseException as error:
            self.close()  # Half a reply may still be on its way, and would pass for the next one.
            if isinstance(error, OSError):
                raise MeterError(self._explain(error)) from None
            raise

    def read_w(self) -> float:
        """One reading, for a caller that has no event loop."""

        async def once() -> Reading:
            with closing(self):
                return await self.read()

        if (watts := asyncio.run(once()).watts) is None:
            raise MeterError("it gives only currents; read a meter that gives watts")
        return watts

    def _explain(self, error: OSError) -> str:
        return explain_network(error, self._timeout_s, self._if_silent)
