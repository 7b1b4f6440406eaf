"""Runs a thread for each target. It reads the history by itself, so that nothing else ever waits for the target."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from slurm_power.config.notify import Notify
from slurm_power.errors import SlurmPowerError
from slurm_power.history.store import Store
from slurm_power.recorder.notify.backlog import Backlog, Notification, backlog_file, backlog_file_name, kind_mistakes
from slurm_power.recorder.notify.post import post

log = logging.getLogger(__name__)

_BATCH = 1000
_ALERTS_PER_REQUEST = 200
_IDLE_S = 60.0
_RETRY_S = 5.0
_LOG_AGAIN_S = 600.0
# Slack asks for at most one message a second, and PagerDuty throttles each key.
_GAPS_S = {"slack": 1.0, "pagerduty": 0.5, "json": 0.05, "alertmanager": 0.05}


class Sender(threading.Thread):
    """Its position in the history and its backlog are saved together, so `kill -9` loses no message."""

    def __init__(
        self, target: Notify, folder: Path, history: Path, last_sequence: int, log_error: Callable[[Exception], None]
    ) -> None:
        super().__init__(name=f"notify {target.name}", daemon=True)
        self.target = target
        self.wakeup = threading.Event()
        self.stopping = threading.Event()
        self._history = history
        self._log_error = log_error
        self._file = backlog_file(folder, target, last_sequence)
        self.backlog = self._file.load()
        # Lower if the history was moved aside or restored.
        self.backlog.sequence = min(self.backlog.sequence, last_sequence)
        self._file.save(self.backlog)
        self._resent_s = -math.inf
        self._logged_s: dict[str, float] = {}

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                with closing(Store(self._history)) as store:
                    while not self.stopping.is_set():
                        self._cycle(store)
            except Exception as error:
                self._log_error(error)
                self.stopping.wait(_RETRY_S)

    def _cycle(self, store: Store) -> None:
        self.wakeup.clear()
        self._read_new_events(store)
        if not self.backlog.wait_s(time.time()):
            self._send_next()
        self._file.save(self.backlog)
        self.stopping.wait(_GAPS_S[self.target.type])
        due_s = 0 if self.backlog.waiting() else min(self._resend_in_s(), _IDLE_S)
        self.wakeup.wait(max(due_s, self.backlog.wait_s(time.time())))

    def _resend_in_s(self) -> float:
        if self.target.type != "alertmanager" or not self.backlog.open:
            return math.inf
        return self._resent_s + self.target.resend_s - time.monotonic()

    def _read_new_events(self, store: Store) -> None:
        """Read all of them, so that a critical event at the end of a storm is sent first."""
        backlog, dropped, is_behind = self.backlog, self.backlog.dropped, True
        while is_behind:
            rows = store.events(limit=_BATCH, after_sequence=backlog.sequence)
            for sequence, event in sorted(rows, key=lambda row: row[0]):
                backlog.sequence = sequence
                backlog.add_event(event, self.target, time.time())
            backlog.trim(time.time())
            is_behind = len(rows) == _BATCH
        if backlog.dropped > dropped:
            self._log("too many or too old messages are dropped; see `slurm-power notify`, and narrow its kinds")

    def _send_next(self) -> None:
        first = self.backlog.first()
        if first and self._send([first]):
            self.backlog.remove(first)
        if self._resend_in_s() <= 0 and not self.backlog.wait_s(time.time()):
            self._resent_s, alerts = time.monotonic(), list(self.backlog.open.values())
            for start in range(0, len(alerts), _ALERTS_PER_REQUEST):
                if not self._send(alerts[start : start + _ALERTS_PER_REQUEST]):
                    break

    def _send(self, messages: Sequence[Notification]) -> bool:
        """Return whether we are done with them."""
        backlog, failure = self.backlog, post(self.target, messages)
        if not failure and backlog.trouble:
            log.info("notify %s: it takes messages again", self.target.name)
        backlog.trouble = failure.cause if failure else None
        if failure and not failure.is_final:
            self._log(f"will try again: {failure.cause}")
            backlog.back_off(time.time(), failure.retry_after_s)
            return False
        if failure:
            self._log(f"gave up on a message: {failure.cause}")
            backlog.dropped += len(messages)
        backlog.failures = 0
        return True

    def _log(self, text: str) -> None:
        now_s = time.monotonic()
        if now_s - self._logged_s.get(text, -math.inf) >= _LOG_AGAIN_S:
            self._logged_s[text] = now_s
            log.error("notify %s: %s", self.target.name, text)


class Senders:
    """Keeps one Sender running for each target in the config."""

    def __init__(self, folder: Path, history: Path, log_error: Callable[[Exception], None]) -> None:
        self._folder = folder
        self._history = history
        self._log_error = log_error
        self._running: dict[str, Sender] = {}
        self._applied: tuple[Notify, ...] | None = None

    def wake(self) -> None:
        for sender in self._running.values():
            sender.wakeup.set()

    def backlogs(self) -> dict[str, Backlog]:
        """By target. Their threads go on changing them."""
        return {sender.target.name: sender.backlog for sender in self._running.values()}

    def follow(self, targets: tuple[Notify, ...], store: Store) -> None:
        """Start and stop senders to match `targets`. It never waits: a later call cleans up one that is stopping."""
        if targets == self._applied:
            return
        self._applied, wanted = None, {backlog_file_name(target): target for target in targets}
        for name, sender in list(self._running.items()):
            if name not in wanted:
                sender.stopping.set()
                sender.wakeup.set()
            if not sender.is_alive():
                del self._running[name]
        for name, target in wanted.items():
            self._start_or_update(name, target, store)
        # A target that comes back after a month must not be sent that month.
        for path in set(self._folder.glob("*.json")) - {self._folder / name for name in (*wanted, *self._running)}:
            path.unlink()
        is_one_ending = any(sender.stopping.is_set() for sender in self._running.values())
        if wanted.keys() == self._running.keys() and not is_one_ending:
            self._applied = targets
            for target in targets:
                for mistake in kind_mistakes(target):
                    log.warning("notify %s: %s", target.name, mistake)

    def _start_or_update(self, name: str, target: Notify, store: Store) -> None:
        if name in self._running:
            self._running[name].target = target
            self._running[name].wakeup.set()
            return
        try:
            sender = Sender(target, self._folder, self._history, store.last_sequence(), self._log_error)
        except (SlurmPowerError, OSError) as error:
            self._log_error(error)
        else:
            self._running[name] = sender
            sender.start()
