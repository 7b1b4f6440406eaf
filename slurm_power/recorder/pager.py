"""The pager's main loop. It runs on a backup controller, and sends a notification when the recorder is gone."""

import logging
import time
from contextlib import closing
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import rule_of
from slurm_power.history.records import Event
from slurm_power.history.store import Store
from slurm_power.recorder.client import ask_liveness
from slurm_power.recorder.notify.senders import Senders
from slurm_power.recorder.status.liveness import silence_limit_s
from slurm_power.service.daemon import Daemon
from slurm_power.service.logs import LEVELS
from slurm_power.text import printable

log = logging.getLogger(__name__)

_PROBES_PER_SILENCE_LIMIT = 9
_READ_JOURNAL = "journalctl -p warning -u 'slurm-power*'"


class Pager:
    """Its events stay in a history of its own, or the recorder would page for them again on its return."""

    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("pager", config_path)
        self._answered_s = self._due_s = time.monotonic()

    def run(self) -> None:
        daemon = self._daemon
        history = daemon.state_dir / "history.sqlite"
        with daemon.running(), closing(Store(history)) as self._store:
            self._senders = Senders(daemon.state_dir / "notify", history, daemon.log_error)
            self._has_paged = any(event.kind == "recorder_lost" for _, event in self._store.events(limit=1))
            daemon.loop(self._cycle)

    def _cycle(self) -> float:
        config, host = self._daemon.config, self._daemon.host
        self._senders.follow(config.notify, self._store)
        if time.monotonic() >= self._due_s:
            limit_s = silence_limit_s(config, "recorder")
            self._due_s = time.monotonic() + limit_s / _PROBES_PER_SILENCE_LIMIT
            try:
                ask_liveness(config)
            except SlurmPowerError as error:
                if not self._has_paged and time.monotonic() - self._answered_s > limit_s:
                    summary = f"nothing else can page, since {error}; meanwhile, on {host}: {_READ_JOURNAL}"
                    self._page(Event(kind="recorder_lost", summary=summary))
            else:
                self._answered_s = time.monotonic()
                if self._has_paged:
                    self._page(Event(kind="recorder_back", summary="the recorder answers again"))
        return max(0, self._due_s - time.monotonic())

    def _page(self, event: Event) -> None:
        log.log(LEVELS[rule_of(event.kind).severity], "%s: %s", event.kind, printable(event.summary))
        self._store.add([event])
        self._has_paged = event.kind == "recorder_lost"
        self._senders.wake()
