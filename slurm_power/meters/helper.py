"""The helper process that polls a Poller's meters, side by side on one event loop.

Its standard input is a socket to the Poller. It reads one line of JSON, a HelperConfig, and then writes a line for each
batch of results. It ends when the socket closes.
"""

import asyncio
import contextlib
import importlib
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from pydantic import TypeAdapter

from slurm_power.config.meters import Meter
from slurm_power.libraries import how_to_get
from slurm_power.meters.poller import BATCH_EVERY_S, LOGOUT_TIMEOUT_S, HelperConfig
from slurm_power.meters.prometheus import Prometheus
from slurm_power.meters.reading import MeterError, MeterReading
from slurm_power.meters.redfish import Redfish, sessions
from slurm_power.meters.source import Source
from slurm_power.text import printable

PollResult = MeterReading | str  # A string is the cause of a failure.
Publish = Callable[[str, PollResult], None]

_CONNECT_GAP_S = 0.001
_THREADS_PER_METER = 8


def source_for(meter: Meter) -> Source:
    """The libraries for SNMP and Modbus are optional, so they are imported only when a meter needs them."""
    if meter.type == "redfish":
        return Redfish(meter)
    if meter.type == "prometheus":
        return Prometheus(meter)
    try:
        if meter.type == "snmp":
            from slurm_power.meters.snmp import Snmp

            return Snmp(meter)
        from slurm_power.meters.modbus import Modbus

        return Modbus(meter)
    except ImportError:
        importlib.invalidate_caches()  # so that the next try finds it, once it is installed
        raise MeterError(f"the {meter.type} extra is not installed; {how_to_get(meter.type)}") from None


async def _poll(device: str, meter: Meter, period_s: float, connect_lock: asyncio.Lock, publish: Publish) -> None:
    source: Source | None = None
    result: PollResult = "not read yet"
    try:
        while True:
            if isinstance(result, str):
                # New connections start one by one, and more slowly when the loop lags. All at once, 1,000 TLS
                # handshakes on a busy host would miss their deadlines together, and then do so again for ever.
                async with connect_lock:
                    await asyncio.sleep(_CONNECT_GAP_S)
            started_s = time.monotonic()
            try:
                source = source or source_for(meter)
                result = await source.read()
            except MeterError as error:
                result = printable(str(error))
            except (asyncio.CancelledError, GeneratorExit):
                raise
            except BaseException as error:  # A panic in a library's Rust is no Exception.
                # Only the class is shown, since a library's own words may hold a secret.
                result = f"reading it failed with {type(error).__name__}; report this as a bug in slurm-power"
            publish(device, result)
            await asyncio.sleep(started_s + period_s - time.monotonic())
    finally:
        if source:
            await source.aclose()


async def poll_forever(meters: Mapping[str, Meter], period_s: float, publish: Publish) -> None:
    # Threads look up names and read files. They are made on demand, and a few hung ones must not use up the pool.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS_PER_METER * len(meters)))
    connect_lock = asyncio.Lock()
    await asyncio.gather(*(_poll(device, meter, period_s, connect_lock, publish) for device, meter in meters.items()))


async def _send_results(parent: socket.socket, results: dict[str, PollResult]) -> None:
    while True:
        await asyncio.sleep(BATCH_EVERY_S)
        line = msgspec.json.encode(results) + b"\n"
        results.clear()
        await asyncio.get_running_loop().sock_sendall(parent, line)


async def _serve(parent: socket.socket, config: HelperConfig) -> None:
    meters = TypeAdapter(dict[str, Meter]).validate_python(config.meters)
    results: dict[str, PollResult] = {}
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)  # systemd sends it to the whole unit.
    polling = poll_forever(meters, config.period_s, results.__setitem__)
    work = [stopping.wait(), polling, _send_results(parent, results), loop.sock_recv(parent, 1)]
    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(part) for part in work]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    logouts = [asyncio.create_task(session.log_out()) for session in sessions.values()]
    for task in tasks:
        task.cancel()
    if logouts:
        await asyncio.wait(logouts, timeout=LOGOUT_TIMEOUT_S)
    os._exit(0)  # A normal exit would wait for threads that hang in the resolver.


def main() -> None:
    _soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    parent = socket.socket(fileno=0)
    with parent.makefile("rb") as stream:
        line = stream.readline()
    if line.endswith(b"\n"):  # Otherwise the Poller has already closed.
        parent.setblocking(False)
        asyncio.run(_serve(parent, msgspec.json.decode(line, type=HelperConfig)))


if __name__ == "__main__":
    main()
