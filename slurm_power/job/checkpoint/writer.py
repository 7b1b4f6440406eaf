"""The thread that finishes a save, and the way of its errors to the program."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from slurm_power.job.checkpoint.draft import Draft
from slurm_power.job.checkpoint.errors import CheckpointError

_unheard: list[CheckpointError] = []


class Writer:
    def __init__(self, draft: Draft, write: Callable[[], Iterable[Path]], run: object) -> None:
        """The thread keeps `run` alive, and with it the claim on the folder."""
        self.draft = draft
        self.done = threading.Event()
        self._error: CheckpointError | None = None
        # No daemon, so that Python waits for it at exit.
        threading.Thread(target=self._run, args=(write, run), name="slurm-power-checkpoint", daemon=False).start()

    def outcome(self) -> CheckpointError | None:
        """Wait for it. The caller must raise the error or show it."""
        self.done.wait()
        if self._error in _unheard:
            _unheard.remove(self._error)
        return self._error

    def _run(self, write: Callable[[], Iterable[Path]], _run: object) -> None:
        try:
            self.draft.finish(write())
        except BaseException as error:  # Not even SystemExit may pass for success.
            self._error = self.draft.abandon(error)
            _unheard.append(self._error)
        finally:
            self.done.set()


def _fail_at_exit() -> None:
    """A program whose last save failed must not end with status 0, and only `_exit` can change that now."""
    if _unheard:
        for error in _unheard:
            print(f"slurm-power: {error}", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


atexit.register(_fail_at_exit)
os.register_at_fork(after_in_child=_unheard.clear)
