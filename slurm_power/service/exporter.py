"""Serves a daemon's Prometheus metrics.

The daemon's loop leaves a snapshot of its metrics here, and the server's threads write the page from that. So a scrape
takes no lock of the daemon's, and is answered even while the loop hangs.
"""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast, get_args
from wsgiref.types import WSGIEnvironment

from prometheus_client import Metric as Family
from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from waitress import wasyncore

from slurm_power import __version__
from slurm_power.config.types import ModeName
from slurm_power.service.daemon import Daemon
from slurm_power.service.metrics import PREFIX, Metric, gauge, gauge_by
from slurm_power.service.wsgi import Response, http_server

log = logging.getLogger(__name__)

# The loop takes a snapshot once a second, or less often if that would cost it over a hundredth of its time.
_MIN_SNAPSHOT_GAP_S, _MAX_SNAPSHOT_GAP_S, _SNAPSHOT_GAP_FACTOR = 1.0, 10.0, 100
_STALE_S = 60.0
# However often it is scraped, a daemon spends at most a tenth of its time on pages.
_MIN_PAGE_LIFE_S, _PAGE_LIFE_FACTOR = 0.5, 10
_SAMPLES_PER_STEP = 25
_MAX_WAIT_FOR_LOOP_S = 2.0  # for one page, in all
MAX_CONNECTIONS = 100
_CHECK_CONFIG_S = 1.0  # also between tries at a port that is taken
_POLL_GAP_S = 0.005
_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class Exporter:
    def __init__(
        self, daemon: Daemon, snapshot: Callable[[], Iterable[Metric] | None], collectors: Sequence[Collector] = ()
    ) -> None:
        """`snapshot` runs on the loop's thread, and returns None on a standby. `collectors` may run on any thread."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._daemon = daemon
        self._take_snapshot = snapshot
        self._collectors = [*collectors, ProcessCollector(registry=None)]
        self._snapshot: tuple[list[Metric] | None, float] | None = None  # with the time when it was taken
        self._cycle_ended_s = time.monotonic()
        self._loop_is_idle = threading.Event()
        self._loop_is_idle.set()
        self._page_lock = threading.Lock()
        self._page = b""
        self._failed_address: tuple[str, int] | None = None
        self._next_snapshot_s = self._page_expires_s = self._wait_for_loop_until_s = -math.inf

    def wrap_cycle(self, cycle: Callable[[], float]) -> Callable[[], float]:
        """Start to serve, and return the cycle to run in place of this one."""
        self._daemon.repeat_on_thread("metrics", self._serve, _CHECK_CONFIG_S)

        def cycle_with_snapshot() -> float:
            self._loop_is_idle.clear()
            try:
                return cycle()
            finally:
                self._cycle_ended_s = time.monotonic()
                if self._cycle_ended_s >= self._next_snapshot_s and self._daemon.config.metrics.enabled:
                    self._daemon.attempt(self._update_snapshot)
                self._loop_is_idle.set()

        return cycle_with_snapshot

    def _update_snapshot(self) -> None:
        now_s, cpu_s = time.monotonic(), time.thread_time()
        self._next_snapshot_s = now_s + _MIN_SNAPSHOT_GAP_S  # also if it fails
        metrics = self._take_snapshot()
        self._snapshot = None if metrics is None else list(metrics), now_s
        gap_s = min(_MAX_SNAPSHOT_GAP_S, _SNAPSHOT_GAP_FACTOR * (time.thread_time() - cpu_s))
        self._next_snapshot_s = now_s + max(_MIN_SNAPSHOT_GAP_S, gap_s)

    def _address(self) -> tuple[str, int] | None:
        settings = self._daemon.config.metrics
        if not settings.enabled or self._daemon.stopping.is_set():
            return None
        return str(settings.listen), settings.ports[self._daemon.name]

    def _serve(self) -> float:
        """Serve wherever the config says, until it says otherwise. Return the time until the next try."""
        if not (address := self._address()):
            return _CHECK_CONFIG_S
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        try:
            listener = socket.create_server(address, family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            if address != self._failed_address:
                step = f"free it, or change `[metrics] listen` or `{self._daemon.name}_port`. All else goes on"
                log.warning("no metrics on %s port %d: %s; %s", *address, os.strerror(error.errno or 0), step)
            self._failed_address = address
            return _CHECK_CONFIG_S
        self._failed_address = None
        channels: dict[int, Any] = {}
        limits = {"threads": 2, "connection_limit": MAX_CONNECTIONS, "max_request_header_size": 16_384}
        server = http_server(self._respond, listener, map=channels, **limits)
        log.info("metrics on %s port %d", *address)
        try:
            while self._address() == address:
                wasyncore.poll2(_CHECK_CONFIG_S, channels)
                time.sleep(_POLL_GAP_S)  # Under a flood, or with no file descriptor left, this would starve the loop.
        finally:
            server.task_dispatcher.shutdown()
            wasyncore.close_all(channels)
        return 0

    def _respond(self, request: WSGIEnvironment) -> Response:
        """prometheus-client's own application would write the page afresh for every request."""
        if request["REQUEST_METHOD"] != "GET":
            return 405, _HEADERS, b""
        if request["PATH_INFO"] not in ("/", "/metrics"):
            return 404, _HEADERS, b"The metrics are at /metrics\n"
        page = self._daemon.attempt(self.page)
        return (200, _HEADERS, page) if page else (500, _HEADERS, b"")

    def page(self) -> bytes:
        with self._page_lock:
            if time.monotonic() >= self._page_expires_s:
                self._wait_for_loop_until_s, cpu_s = time.monotonic() + _MAX_WAIT_FOR_LOOP_S, time.thread_time()
                self._page = generate_latest(self)
                life_s = max(_MIN_PAGE_LIFE_S, _PAGE_LIFE_FACTOR * (time.thread_time() - cpu_s))
                self._page_expires_s = time.monotonic() + life_s
            return self._page

    def collect(self) -> Iterator[Family]:
        """prometheus-client calls this to write the page."""
        for metric in list(self._metrics()):
            family = Family(PREFIX + metric.name.removesuffix("_total"), metric.about, metric.kind)
            family.samples = cast(list[Sample], self._samples(metric))  # Lazy, so that the writing can pause.
            yield family
        for collector in self._collectors:
            self._wait_for_loop()
            yield from collector.collect()

    def _samples(self, metric: Metric) -> Iterator[Sample]:
        for row, value in enumerate(metric.values):
            if row % _SAMPLES_PER_STEP == 0:
                self._wait_for_loop()
            if not math.isnan(value):
                yield Sample(PREFIX + metric.name, {key: column[row] for key, column in metric.labels.items()}, value)

    def _wait_for_loop(self) -> None:
        """Beside a busy thread, the loop would wait 5 ms for the interpreter after each numpy or socket call."""
        time.sleep(0)  # Lets a loop that has just woken up mark itself as busy.
        self._loop_is_idle.wait(self._wait_for_loop_until_s - time.monotonic())

    def _metrics(self) -> Iterator[Metric]:
        daemon, now_s = self._daemon, time.monotonic()
        yield gauge_by("version", "build_info", "The daemon's release.", {__version__: 1})
        yield gauge_by("mode", "mode", "The cluster's mode.", {m: m == daemon.config.mode for m in get_args(ModeName)})
        yield gauge("loop_age_seconds", "Time since the daemon's loop last came round.", now_s - self._cycle_ended_s)
        yield Metric("errors_total", "Failures that the daemon has outlived.", [daemon.errors], kind="counter")
        yield gauge("config_refused", "1 while the config file's last edit is refused.", daemon.is_config_refused)
        if self._snapshot:
            metrics, taken_s = self._snapshot
            yield gauge("standby", "1 if it stands by, and so has no figures of the cluster.", metrics is None)
            if metrics and now_s - taken_s < _STALE_S:
                yield from metrics
