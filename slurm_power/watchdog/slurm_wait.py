"""Waits for an absent slurmctld on a thread of its own, so that the loop stays free for agents and admins."""

import math
import threading
import time

from slurm_power.service.daemon import Daemon
from slurm_power.slurm.parse import SlurmError

_ANSWERS_IN_S = 2.0  # if it is there
_RETRY_S = 0.5


class SlurmWait:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._has_answered = threading.Event()
        self._has_answered.set()
        self._began_s = -math.inf

    @property
    def is_waiting(self) -> bool:
        return not self._has_answered.is_set()

    def begin(self) -> None:
        if not self.is_waiting:
            self._has_answered.clear()
            self._began_s = time.monotonic()
            threading.Thread(target=self._ask_until_answered, name="slurm-wait", daemon=True).start()

    def is_away(self, gives_up_s: float) -> bool:
        """Whether the wait goes on for longer than an answer takes. It says so in good time for `gives_up_s`."""
        now_s = time.monotonic()
        return not self._has_answered.wait(min(self._began_s + _ANSWERS_IN_S - now_s, (gives_up_s - now_s) / 2))

    def ask(self) -> None:
        """Raise unless Slurm answers."""
        self._daemon.config.slurm.commands().run("sinfo", "--all", "--noheader", "--format=%R")

    def _ask_until_answered(self) -> None:
        try:
            while True:
                try:
                    self.ask()
                    return
                except SlurmError as error:
                    self._daemon.complain(error)
                    time.sleep(_RETRY_S)
        finally:
            self._has_answered.set()
