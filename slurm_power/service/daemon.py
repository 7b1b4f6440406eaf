"""A daemon's main loop, with its signals, config reloads, systemd's notifications and link to the recorder."""

import logging
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from slurm_power import __version__
from slurm_power.config.load import ConfigError, LiveConfig
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, locked, make_folder
from slurm_power.history.alerts import Severity, rule_of
from slurm_power.history.records import Event, Hello, Record
from slurm_power.history.spool import Spool
from slurm_power.slurm.plugin import find_plugin, plugin_release, release_name
from slurm_power.slurm.records import SlurmError
from slurm_power.text import printable
from slurm_power.wire.key import load_key
from slurm_power.wire.sockets import Waitable, Wakeup, wait
from slurm_power.wire.spooled_sender import SpooledSender
from slurm_power.wire.status import DaemonStatus

LEVELS: dict[Severity, int] = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.CRITICAL}
_SYSLOG_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}
_SYSLOG_INFO = 6


class _JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The journal makes an entry of each line, so each line of a traceback needs the prefix."""
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_INFO)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


def _is_stderr_the_journal() -> bool:
    """Children of a service inherit the variable, even when their output goes elsewhere."""
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def start_logging() -> None:
    handler = logging.StreamHandler()
    if _is_stderr_the_journal():
        handler.setFormatter(_JournalFormatter("%(levelname)s %(message)s"))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


log = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_SLEEP_S = 0.5  # so that an edit to the config is seen soon
_LOG_AGAIN_S = 60.0


def sender_to_recorder(config: Config, folder: Path) -> SpooledSender:
    controller = config.controller
    key = load_key(config.paths.key)
    return SpooledSender(Spool(folder / "spool"), controller.hosts[:1], controller.recorder_port, key)


class Daemon:
    def __init__(self, name: str, config_path: Path, node: str | None = None) -> None:
        folder = f"node/{node}" if node else name
        self.name = name
        self.host = node or socket.gethostname().split(".")[0]
        # Taken out of the environment, so that no child process can notify systemd in our name.
        self._systemd_socket = os.environ.pop("NOTIFY_SOCKET", "")
        self._hello_due_s = self._systemd_ping_due_s = 0.0
        self.live = LiveConfig(config_path)
        self.key = load_key(self.config.paths.key)
        self.state_dir = self.config.paths.state / folder
        self.run_dir = self.config.paths.run / folder
        self.stopping = threading.Event()
        self.explain: Callable[[Exception], Exception] = lambda error: error  # rewords a library's error
        self.errors = 0  # since the start
        self.is_config_refused = self.has_outdated_plugin = False
        self._wakeup = Wakeup()
        self._must_reload = False
        self._error_logged_s: dict[str, float] = {}
        self._to_recorder = sender_to_recorder(self.config, self.state_dir)

    @property
    def config(self) -> Config:
        return self.live.current

    def record(self, record: Record, *, keep: bool = True, should_log: bool = True) -> None:
        """Send it to the recorder. `keep` spools it until it is confirmed, and `should_log` also logs an event."""
        if isinstance(record, Event) and should_log:
            log.log(LEVELS[rule_of(record.kind).severity], "%s: %s", record.kind, printable(record.summary))
        self._to_recorder.post(record, keep=keep)

    def send_status(self, status: DaemonStatus) -> None:
        self._to_recorder.post_status(status)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take the lock that allows one daemon of this name on the host, and handle SIGTERM, SIGINT and SIGHUP."""
        try:
            make_folder(self.state_dir, 0o700)
            lock = make_folder(self.run_dir) / f"{self.name}.lock"
            with ExitStack() as stack:
                try:
                    stack.enter_context(locked(lock, timeout_s=1))
                except LockBusyError:
                    raise SlurmPowerError(f"another {self.name} holds {lock}; stop it first") from None
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                    signal.signal(number, self._on_signal)
                self._to_recorder.start()
                log.info("%s started with %s", self.name, self.live.path)
                yield
                self._notify_systemd("STOPPING=1")
                log.info("%s stopped", self.name)
        except PermissionError as error:
            raise SlurmPowerError(f"cannot use {error.filename}: {error.strerror}; run this as root") from None

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self._must_reload = True
        else:
            self.stopping.set()
        self._wakeup.wake()

    def loop(
        self,
        cycle: Callable[[], float],
        sources: Sequence[Waitable] = (),
        is_healthy: Callable[[], bool] = lambda: True,
        *,
        is_ready: bool = True,
    ) -> None:
        """Call `cycle` until stopped. It returns the longest sleep, which ends early when a source has input.

        systemd restarts a daemon whose loop hangs, or whose `is_healthy` stays false.
        """
        if is_ready:
            self.notify_ready()
        while not self.stopping.is_set():
            self._reload()
            if is_healthy():
                self._send_heartbeats()
            sleep_s = self.attempt(cycle)
            if sleep_s is None:
                self.stopping.wait(_MAX_SLEEP_S)
            else:
                wait([self._wakeup, *sources], min(sleep_s, _MAX_SLEEP_S))
            self._wakeup.clear_wakeup()

    def notify_ready(self) -> None:
        self._notify_systemd("READY=1")

    def _notify_systemd(self, state: str) -> None:
        if address := re.sub("^@", "\0", self._systemd_socket):  # @ marks an abstract socket.
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.sendto(state.encode(), socket.MSG_DONTWAIT, address)

    def _send_heartbeats(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._systemd_ping_due_s:
            self._systemd_ping_due_s = now_s + 1
            self._notify_systemd("WATCHDOG=1")
        if now_s >= self._hello_due_s:
            self._hello_due_s = now_s + self.config.agent.usage_interval_s
            hello = Hello(
                part=self.name,
                host=self.host,
                version=__version__,
                config=self.live.digest,
                has_outdated_plugin=self.has_outdated_plugin,
            )
            self._to_recorder.post(hello, keep=False)

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Call `work`. If it raises, log that and return None."""
        try:
            return work()
        except Exception as error:
            self.log_error(error)
            return None

    def repeat_on_thread(self, name: str, cycle: Callable[[], float], retry_s: float) -> None:
        """Call `cycle` until the daemon stops. It returns the time to sleep, which after a failure is `retry_s`."""

        def repeat() -> None:
            while not self.stopping.is_set():
                sleep_s = self.attempt(cycle)
                self.stopping.wait(retry_s if sleep_s is None else sleep_s)

        threading.Thread(target=repeat, name=name, daemon=True).start()

    def log_error(self, error: Exception) -> None:
        """Log the same failure at most once a minute, and a traceback only for a bug of ours."""
        self.errors += 1
        error = self.explain(error)
        now_s, message = time.monotonic(), printable(str(error))
        self._error_logged_s = {m: s for m, s in self._error_logged_s.copy().items() if now_s - s < _LOG_AGAIN_S}
        if message not in self._error_logged_s:
            self._error_logged_s[message] = now_s
            log.error("%s", message, exc_info=None if isinstance(error, SlurmPowerError | OSError) else error)

    def _reload(self) -> None:
        force, self._must_reload = self._must_reload, False
        try:
            if self.live.refresh(force=force):
                self._hello_due_s, self.is_config_refused = 0, False
                log.info("reloaded %s; mode is %s", self.live.path, self.config.mode)
        except ConfigError as error:
            self.is_config_refused = True
            log.error("keeping the old config: %s", error)


_PLUGIN_EVERY_S = 30.0


def check_plugin(config: Config, host: str, state_dir: Path, record: Callable[[Event], None]) -> bool:
    """Return whether the plugin is outdated. This runs a Slurm command for its version, but never calls slurmctld."""
    slurm = config.slurm.client()
    alert_file = state_dir / "plugin-outdated"  # on disk, since the fix may come with a restart
    try:
        built, release = plugin_release(find_plugin(slurm.conf).read_bytes()), slurm.version()
    except (OSError, SlurmError):
        return alert_file.exists()  # Slurm is in the middle of its upgrade, or the plugin is not installed.
    if built == release and alert_file.exists():
        summary = f"{host}'s SPANK plugin is built for its Slurm, {release_name(release)}, again"
        record(Event(kind="plugin_outdated_ended", node=host, summary=summary))
        alert_file.unlink()
    elif built and built != release and not alert_file.exists():
        summary = (
            f"{host} has Slurm {release_name(release)}, which ignores a SPANK plugin built for {release_name(built)}, "
            "so --gpu-power does not work; on it and on each upgraded login host, run: slurm-power install"
        )
        details = {"slurm": release_name(release), "built_for": release_name(built)}
        record(Event(kind="plugin_outdated", node=host, summary=summary, details=details))
        alert_file.touch()
    return alert_file.exists()


def watch_plugin(daemon: Daemon) -> None:
    """Raise an alert when an upgrade of Slurm has outdated this host's SPANK plugin, and end it after a rebuild."""

    def cycle() -> float:
        config = daemon.config
        is_on = config.mode != "off"
        daemon.has_outdated_plugin = is_on and check_plugin(config, daemon.host, daemon.state_dir, daemon.record)
        return _PLUGIN_EVERY_S

    daemon.repeat_on_thread("plugin", cycle, _PLUGIN_EVERY_S)
