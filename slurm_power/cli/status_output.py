"""Fetches the overview and prints it: once for `status`, or live for `top`, which restores the terminal at its end."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import click
from rich.console import Console
from rich.text import Text

from slurm_power.cli.status_screen import Frame, TopData, status_screen, top_screen
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.client import ask_events, ask_overview
from slurm_power.recorder.status.model import Overview
from slurm_power.wire.messages import EventsQuery
from slurm_power.wire.rpc import NoResponseError

_MIN_HEIGHT = 24
_MAX_EVENTS, _EVENTS_FOR_S = 50, 86_400
_KEY_POLL_S = 0.1
_SLOW_S = 3.0
_QUIT_KEYS = (b"q", b"Q", b"\x04")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


def fetch(config: Config) -> Overview:
    try:
        return ask_overview(config)
    except NoResponseError:
        host, port = config.controller.hosts[0], config.controller.query_port
        raise SlurmPowerError(
            f"the recorder does not answer at {host} port {port}, so the cluster's state is unknown\n"
            "caps, drains and requeues do not need it, but no notification goes out until it is back\n"
            f"on {host}: systemctl status slurm-power-recorder\n"
            "meanwhile these work: sinfo -R; slurm-power node NAME, curtail, pause --list"
        ) from None


def _console() -> Console:
    """Plain in a pipe or with NO_COLOR, whatever else the environment says."""
    if hasattr(sys.stdout, "reconfigure"):  # A job's name may be in any script.
        sys.stdout.reconfigure(errors="replace")
    is_plain = not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR"))
    return Console(force_terminal=sys.stdout.isatty(), color_system=None if is_plain else "auto", highlight=False)


def _is_ascii(console: Console) -> bool:
    return not console.encoding.startswith("utf")


def show(config: Config, *, is_whole: bool = False) -> None:
    overview, console = fetch(config), _console()
    if not console.is_terminal:
        click.echo("\n".join(line.plain for line in status_screen(overview, Frame(is_whole=is_whole))))
        return
    height = max(_MIN_HEIGHT, console.height) - 2  # for the prompts
    frame = Frame(width=console.width, height=height, is_whole=is_whole, is_ascii=_is_ascii(console))
    console.print(Text("\n").join(status_screen(overview, frame)), soft_wrap=True)


class _Fetcher:
    """Queries on a thread, so that a recorder that hangs delays no key."""

    def __init__(self, config: Config, every_s: float) -> None:
        self.data = TopData(received_s=time.monotonic())
        self.stale_after_s = every_s + _SLOW_S
        threading.Thread(target=self._run, args=(config, every_s), daemon=True).start()

    def _run(self, config: Config, every_s: float) -> None:
        while True:
            try:
                overview = fetch(config)
                # Without a start time, PrivateData could make the recorder search the whole history each time.
                query = EventsQuery(since=overview.time - _EVENTS_FOR_S, limit=_MAX_EVENTS)
                self.data = TopData(overview, ask_events(config, query)["events"], time.monotonic())
            except SlurmPowerError as error:
                self.data = replace(self.data, error=str(error))
            time.sleep(every_s)


@contextmanager
def _single_keys() -> Iterator[list[int]]:
    """Gives the keyboard's descriptor, if there is one."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield [keyboard]
    finally:
        with suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


def _has_quit(keyboard: list[int]) -> bool:
    if not select.select(keyboard, [], [], _KEY_POLL_S)[0]:
        return False
    keys = os.read(keyboard[0], 1024)
    return not keys or any(key in keys for key in _QUIT_KEYS)


def _draw_until_stopped(console: Console, fetcher: _Fetcher, caught: list[int]) -> None:
    """Return at a key or a signal."""
    drawn = None
    with _single_keys() as keyboard, console.screen() as page:
        while not caught and not _has_quit(keyboard):
            data, (width, height), now_s = fetcher.data, console.size, time.monotonic()
            if (state := (data.received_s, data.error, width, height, int(now_s))) != drawn:
                drawn, frame = state, Frame(width=width, height=height, is_ascii=_is_ascii(console))
                page.update(Text("\n", no_wrap=True).join(top_screen(data, frame, now_s, fetcher.stale_after_s)))


def follow(config: Config, every_s: float) -> None:
    console = _console()
    if not console.is_terminal or console.is_dumb_terminal:
        show(config)
        return
    fetcher, caught = _Fetcher(config, every_s), list[int]()
    for number in _SIGNALS:
        signal.signal(number, lambda number, _frame: caught.append(number))
    _draw_until_stopped(console, fetcher, caught)
    while caught == [signal.SIGTSTP]:  # The shell gets its terminal back meanwhile.
        caught.clear()
        os.kill(os.getpid(), signal.SIGSTOP)
        _draw_until_stopped(console, fetcher, caught)
    if caught:
        sys.exit(128 + caught[-1])
