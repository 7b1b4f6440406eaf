"""A daemon's Prometheus metrics. Its loop leaves figures here, and a scraper's thread writes them out."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast, get_args

from prometheus_client import Metric as Family
from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from slurm_power import __version__
from slurm_power.config.types import ModeName
from slurm_power.service.daemon import Daemon
from slurm_power.service.metrics import PREFIX, Metric, by, one
from slurm_power.service.metrics_port import MetricsPort

# The loop takes its figures once a second, or less often if that would cost it over a hundredth of its time.
_TAKE_S, _MAX_TAKE_S, _TAKE_FACTOR = 1.0, 10.0, 100
_STALE_S = 60.0
# However often it is scraped, a daemon spends at most a tenth of its time on pages.
_PAGE_LASTS_S, _PAGE_FACTOR = 0.5, 10
_SAMPLES_PER_STEP = 25
_PATIENCE_S = 2.0  # for the loop, in one page


class Exporter:
    """`take` runs on the loop's thread, and gives None on a standby. `more` must be safe to call on any thread."""

    def __init__(
        self, daemon: Daemon, take: Callable[[], Iterable[Metric] | None], more: Sequence[Collector] = ()
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._daemon, self._take = daemon, take
        self._more = [*more, ProcessCollector(registry=None)]
        self._taken: tuple[list[Metric] | None, float] | None = None
        self._turned_s = time.monotonic()
        self._is_resting = threading.Event()
        self._is_resting.set()
        self._lock = threading.Lock()
        self._page = b""
        self._take_s = self._page_s = self._patient_until_s = -math.inf

    def around(self, cycle: Callable[[], float]) -> Callable[[], float]:
        """Start to serve, and return the cycle to run in place of this one."""
        MetricsPort(self._daemon, self.page).start()

        def watched() -> float:
            self._is_resting.clear()
            try:
                return cycle()
            finally:
                self._turned_s = time.monotonic()
                if self._turned_s >= self._take_s and self._daemon.config.metrics.enabled:
                    self._daemon.attempt(self._take_figures)
                self._is_resting.set()

        return watched

    def _take_figures(self) -> float:
        now_s, used_s = time.monotonic(), time.thread_time()
        self._take_s = now_s + _TAKE_S
        figures = self._take()
        self._taken = None if figures is None else list(figures), now_s
        self._take_s = max(self._take_s, now_s + min(_MAX_TAKE_S, _TAKE_FACTOR * (time.thread_time() - used_s)))
        return 0

    def page(self) -> bytes:
        with self._lock:
            if time.monotonic() >= self._page_s:
                self._patient_until_s, used_s = time.monotonic() + _PATIENCE_S, time.thread_time()
                self._page = generate_latest(self)
                self._page_s = time.monotonic() + max(_PAGE_LASTS_S, _PAGE_FACTOR * (time.thread_time() - used_s))
            return self._page

    def collect(self) -> Iterator[Family]:
        for figure in list(self._figures()):
            metric = Family(PREFIX + figure.name.removesuffix("_total"), figure.about, figure.kind)
            metric.samples = cast(list[Sample], self._samples(figure))  # Made as they are written, step by step.
            yield metric
        for collector in self._more:
            self._give_way()
            yield from collector.collect()

    def _samples(self, figure: Metric) -> Iterator[Sample]:
        for row, value in enumerate(figure.values):
            if not row % _SAMPLES_PER_STEP:
                self._give_way()
            if not math.isnan(value):
                yield Sample(PREFIX + figure.name, {key: column[row] for key, column in figure.labels.items()}, value)

    def _give_way(self) -> None:
        """Beside a busy thread, the loop would wait 5 ms for the interpreter after each numpy or socket call."""
        time.sleep(0)  # So that a loop whose rest is over can say so.
        self._is_resting.wait(self._patient_until_s - time.monotonic())

    def _figures(self) -> Iterator[Metric]:
        daemon, now_s = self._daemon, time.monotonic()
        yield by("version", "build_info", "The daemon's release.", {__version__: 1})
        yield by("mode", "mode", "The cluster's mode.", {m: m == daemon.config.mode for m in get_args(ModeName)})
        yield one("loop_age_seconds", "Time since the daemon's loop last came round.", now_s - self._turned_s)
        yield Metric("errors_total", "Failures that the daemon has outlived.", [daemon.errors], kind="counter")
        yield one("config_refused", "1 while the config file's last edit is refused.", daemon.is_config_refused)
        if self._taken:
            figures, taken_s = self._taken
            yield one("standby", "1 if it stands by, and so has no figures of the cluster.", figures is None)
            if figures and now_s - taken_s < _STALE_S:
                yield from figures
