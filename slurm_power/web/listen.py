"""Where the page listens: a TCP address, or a Unix socket whose permissions say who may look."""

import contextlib
import errno
import grp
import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_power.errors import SlurmPowerError
from slurm_power.text import quoted

_HOST = r"\[[0-9a-f:.]+\]|[a-z0-9_][a-z0-9_.-]*"
_MAX_PORT = 65_535


class Address(NamedTuple):
    host: str  # as a URL has it, so IPv6 in brackets
    port: int


def parse_listen(text: str) -> Address | Path:
    if "/" in text and "://" not in text:
        return Path(text.removeprefix("unix:")).absolute()
    match = re.fullmatch(rf"(?:({_HOST})?:)?([0-9]{{1,5}})", text.strip().lower())
    if not match or int(match[2]) > _MAX_PORT:
        raise ValueError(f"{quoted(text)} is no address; give a port up to {_MAX_PORT}, HOST:PORT, or a socket's path")
    return Address(match[1] or "127.0.0.1", int(match[2]))


def host_name(text: str) -> str:
    """The name in a Host header. The port is dropped, since tunnels and proxies change it."""
    if not (match := re.fullmatch(rf"({_HOST})(:[0-9]{{1,5}})?", text.strip().lower())):
        raise ValueError(f"{quoted(text)} is no host name; give one like power.example.org")
    return match[1].removesuffix(".")


def is_exposed(listener: socket.socket) -> bool:
    """Whether other hosts can connect."""
    return listener.family != socket.AF_UNIX and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


@contextlib.contextmanager
def listening(address: Address | Path, group: str | None = None) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as cleanup:
        try:
            if isinstance(address, Path):
                listener = _bind_path(address, group, cleanup)
            else:
                family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
                found = socket.getaddrinfo(address.host.strip("[]").encode(), address.port, family, socket.SOCK_STREAM)
                listener = socket.create_server(found[0][4], family=family)
        except OSError as error:
            where = address if isinstance(address, Path) else f"{address.host}:{address.port}"
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            raise SlurmPowerError(f"cannot listen on {where}: {cause}; give another place with --listen") from None
        yield cleanup.enter_context(listener)


def _bind_path(path: Path, group: str | None, cleanup: contextlib.ExitStack) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # A killed server has left it.
            path.unlink()
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    cleanup.callback(path.unlink, missing_ok=True)
    # Nobody can connect before it listens, so there is no moment with wider permissions.
    path.chmod(0o600 if group is None else 0o660)
    if group is not None:
        try:
            os.chown(path, -1, grp.getgrnam(group).gr_gid)
        except (KeyError, PermissionError):
            raise SlurmPowerError(f"--socket-group: {quoted(group)} is not a group of this user; see `id`") from None
    listener.listen()
    return listener
