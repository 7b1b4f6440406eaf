"""Serves the agent's Unix socket, on which the hooks and `slurm-power reset` make their requests."""

import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from slurm_power.agent.hook import DONE, REQUEST_VERSION, SOCKET_NAME
from slurm_power.agent.run_notes import parse_variables
from slurm_power.errors import SlurmPowerError

_MAX_REQUEST_BYTES = 2**20

RunHook = Callable[[str, Mapping[str, str]], bool]  # It returns whether the work is done.
ResetGpus = Callable[[Mapping[str, str]], str | None]  # It returns why it failed.


def _answer(connection: socket.socket, run_hook: RunHook, kind: str, environment: Mapping[str, str]) -> None:
    with connection:
        if run_hook(kind, environment):
            with suppress(OSError):  # The hook has given up on us.
                connection.sendall(DONE)


def _answer_reset(connection: socket.socket, reset: ResetGpus, variables: Mapping[str, str]) -> None:
    with connection, suppress(BrokenPipeError):
        failure = reset(variables)
        connection.sendall(failure.encode(errors="replace") if failure else DONE)


class HookServer:
    def __init__(self, run_dir: Path, reset: ResetGpus = lambda _: "this agent resets no GPU") -> None:
        self._reset = reset
        self._path = run_dir / SOCKET_NAME
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        folder = os.open(run_dir, os.O_PATH)
        try:
            self._listener.bind(f"/proc/self/fd/{folder}/{SOCKET_NAME}")  # A path may have only 107 bytes.
        finally:
            os.close(folder)
        self._path.chmod(0o600)  # Before listen(), so that nobody else can ever connect.
        self._listener.listen(128)

    def serve_one(self, run_hook: RunHook) -> None:
        """Wait for a hook. If this fails, the hook gets no confirmation and does the work itself."""
        connection, _ = self._listener.accept()
        with connection, connection.makefile("rb") as stream:
            connection.settimeout(2)
            if not (request := stream.read(_MAX_REQUEST_BYTES)):
                return  # Somebody only checked that we are here.
            version, kind, *variables = [*request.split(b"\0"), b""]
            is_cut = len(request) == _MAX_REQUEST_BYTES  # What is missing may be the account that bounds its cap.
            if is_cut or version != REQUEST_VERSION or kind not in (b"prolog", b"epilog", b"reset"):
                raise SlurmPowerError("a hook sent a request that this agent cannot read; restart the agent")
            environment, duplicate = parse_variables(variables), connection.dup()
        if kind == b"prolog":
            _answer(duplicate, run_hook, "prolog", environment)
        elif kind == b"epilog":  # It may wait for the watchdog, and other hooks must not wait behind it.
            threading.Thread(target=_answer, args=(duplicate, run_hook, "epilog", environment), daemon=True).start()
        else:
            threading.Thread(target=_answer_reset, args=(duplicate, self._reset, environment), daemon=True).start()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
