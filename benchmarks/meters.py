"""Polls 1,000 meters of each protocol while the main thread is as busy as a large dimmerd's.

The baselines read the same HTTPS meters inside the busy process: with a thread and a requests session for each, and
with our own event loop on one thread. Each row runs in a fresh process, and another one plays all the meters.
Arguments choose rows by how their names start.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import resource
import socket
import ssl
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests
from pydantic import TypeAdapter

from slurm_power.config.meters import Meter
from slurm_power.meters.helper import PollResult, poll_forever
from slurm_power.meters.poller import Poller
from slurm_power.meters.reading import MeterReading

METERS = 1000
THREADED_METERS = 100  # With 1,000 threads, a run takes over a small machine and may never end.
INTERVAL_S = 3.0
WORK_S = 1.0  # of the main thread's CPU in each cycle
CYCLES = 4
MAX_START_S = 30.0
MAX_AGE_S = 7.0  # dimmerd's default window
WATTS = 6250  # exact as a float32 in kW
SECRET = "benchmark-only"
OID = "1.3.6.1.4.1.318.1.1.26"


class OwnProcess:
    """A baseline: `readings` is filled by threads of the calling process."""

    def __init__(self, meters: dict[str, Any], way: str) -> None:
        self.readings: dict[str, MeterReading] = {}
        if way == "loop":
            loop = poll_forever(meters, INTERVAL_S / 2, self._publish)
            threading.Thread(target=asyncio.run, args=(loop,), daemon=True).start()
        else:
            for device, meter in meters.items():
                threading.Thread(target=self._poll_on_thread, args=(device, meter), daemon=True).start()

    def _publish(self, device: str, result: PollResult) -> None:
        if isinstance(result, MeterReading):
            self.readings[device] = result

    def _poll_on_thread(self, device: str, meter: Any) -> None:
        session = requests.Session()
        session.verify, session.trust_env = str(meter.ca_file), False
        while True:
            started_s = time.monotonic()
            with contextlib.suppress(requests.RequestException):
                reply = session.get(meter.url, timeout=meter.timeout_s).json()
                self._publish(device, MeterReading(reply["PowerWatts"]["Reading"], started_s))
            time.sleep(max(0, started_s + INTERVAL_S / 2 - time.monotonic()))


def work() -> None:
    """Pure Python, with a system call every half millisecond, as when taking agents' reports."""
    until_s = time.thread_time() + WORK_S
    while time.thread_time() < until_s:
        sum(range(30_000))
        os.stat("/")


def measure(table: dict[str, Any], way: str, count: int) -> dict[str, float]:
    meters = TypeAdapter(dict[str, Meter]).validate_python({f"m{n}": table for n in range(count)})
    me = psutil.Process()
    before_mb = me.memory_info().rss / 2**20
    created_s = time.monotonic()
    poller = Poller(meters, INTERVAL_S) if way == "poller" else OwnProcess(meters, way)

    def meters_cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children())) - time.thread_time()

    while (start_s := time.monotonic() - created_s) < MAX_START_S and len(poller.readings) < count:
        time.sleep(0.05)
    time.sleep(INTERVAL_S)
    began_s, began_cpu_s, cycles_s, ages_s = time.monotonic(), meters_cpu_s(), [], []
    for _ in range(CYCLES):
        started_s = time.monotonic()
        work()
        readings, now_s = dict(poller.readings), time.monotonic()
        cycles_s.append(now_s - started_s)
        ages_s += [now_s - reading.taken_s for reading in readings.values() if reading.watts == WATTS]
        time.sleep(max(0, started_s + INTERVAL_S - time.monotonic()))
    return {
        "start_s": start_s,
        "cycle_s": statistics.median(cycles_s),
        "oldest_s": max(ages_s, default=float("inf")),
        "fresh": sum(age_s <= MAX_AGE_S for age_s in ages_s) / count / CYCLES,
        "cores": (meters_cpu_s() - began_cpu_s) / (time.monotonic() - began_s),
        "memory_mb": sum(process.memory_info().rss for process in (me, *me.children())) / 2**20 - before_mb,
    }


class Answering(asyncio.Protocol):
    """As cheap as a server can be, since it shares the machine. Each request arrives in one piece."""

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, request: bytes) -> None:
        if not request.startswith(b"GET "):
            data = struct.pack(">f", WATTS / 1000) * (request[11] // 2)
            self.transport.write(request[:4] + struct.pack(">HBBB", len(data) + 3, request[6], 3, len(data)) + data)
            return
        reply: Any = {"PowerWatts": {"Reading": WATTS}, "Description": "x" * 600}
        if b"/api/v1/query" in request:
            parts = {"value": WATTS, "scraped0": time.time(), "count0": 1}
            result = [{"metric": {"slurm_power_part": k}, "value": [time.time(), str(v)]} for k, v in parts.items()]
            reply = {"data": {"result": result}}
        body = json.dumps(reply).encode()
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


def serve(plain: socket.socket, secure: socket.socket, folder: Path) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    loop = asyncio.new_event_loop()
    for listener, tls in ((plain, None), (secure, context)):
        loop.run_until_complete(loop.create_server(Answering, sock=listener, ssl=tls, backlog=METERS))
    loop.run_forever()


@contextlib.contextmanager
def snmpd(folder: Path) -> Iterator[int]:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    lines = [f"rocommunity {SECRET} 127.0.0.1", f"createUser me SHA-256 {SECRET} AES {SECRET}", "rouser me priv"]
    lines += [f"override .{OID}.{oid} integer {WATTS // 10}" for oid in ("4.3.1.5.1", *(f"6.3.1.5.{n}" for n in "123"))]
    (folder / "agent.conf").write_text("\n".join(["[snmp] serverRecvBuf 4000000", *lines, ""]))
    argv = ["/usr/sbin/snmpd", "-f", "-C", "-c", f"{folder}/agent.conf", "-Lf", os.devnull]
    argv += ["-I", "override,vacm_conf,usmConf", f"udp:127.0.0.1:{port}"]
    with subprocess.Popen(argv, env={"MIBS": "", "SNMP_PERSISTENT_DIR": f"{folder}/state"}) as agent:
        try:
            yield port
        finally:
            agent.kill()


@contextlib.contextmanager
def rows(folder: Path) -> Iterator[dict[str, tuple[dict[str, Any], str]]]:
    (secret := folder / "secret").touch(0o600)
    secret.write_text(SECRET)
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=meter"]
    argv += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*argv, "-out", folder / "cert", "-keyout", folder / "key"], check=True, capture_output=True)
    plain, secure = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    multiprocessing.Process(target=serve, args=(plain, secure, folder), daemon=True).start()
    https = {"url": f"https://127.0.0.1:{secure.getsockname()[1]}/", "ca_file": folder / "cert"}
    modbus = {"type": "modbus", "host": "127.0.0.1", "port": plain.getsockname()[1], "preset": "schneider-iem3000"}
    with plain, secure, snmpd(folder) as port:
        redfish = {"type": "redfish", **https}
        snmp = {"type": "snmp", "host": "127.0.0.1", "port": port, "preset": "apc-rpdu2"}
        v3 = {"username": "me", "auth": "sha256", "password_file": secret, "privacy_password_file": secret}
        yield {
            "baseline: threads": (redfish, "threads"),
            "baseline: loop on a thread": (redfish, "loop"),
            "Redfish, HTTPS": (redfish, "poller"),
            "Prometheus, HTTPS": ({"type": "prometheus", "query": "watts", **https}, "poller"),
            "SNMP v2c": (snmp | {"community_file": secret}, "poller"),
            "SNMP v3": (snmp | v3, "poller"),
            "Modbus TCP": (modbus, "poller"),
        }


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    missed = []
    print(f"{'':28}METERS{'START':>8}{'WORK':>8}{'OLDEST':>10}{'FRESH':>8}{'CORES':>8}{'MEMORY':>10}")
    with tempfile.TemporaryDirectory() as folder, rows(Path(folder)) as cases:
        for name, (table, way) in cases.items():
            if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
                continue
            count = THREADED_METERS if way == "threads" else METERS
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(measure, table, way, count).result()
            print(
                f"{name:28}{count:6}{found['start_s']:6.1f} s{found['cycle_s']:6.2f} s{found['oldest_s']:8.1f} s"
                f"{found['fresh']:8.0%}{found['cores']:8.2f}{found['memory_mb']:7.0f} MB",
                flush=True,
            )
            if way == "poller" and (found["fresh"] < 1 or found["cycle_s"] > INTERVAL_S):
                missed.append(name)
    if missed:
        sys.exit(f"a reading was older than {MAX_AGE_S:g} s, or the cycle was late, with: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
