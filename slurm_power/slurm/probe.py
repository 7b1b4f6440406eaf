"""Whether a host can be reached, and whether its slurmd is alive.

A frozen slurmd's port still accepts connections, so we also end our side and wait for it to end its own. That needs
none of Slurm's protocol, and `scontrol show slurmd` cannot be aimed at another host in every build.
"""

import errno
import socket
from collections.abc import Iterable
from typing import Literal

# `silent`: the host accepts the connection, and nobody serves it. `no route` and `unknown` are our own trouble.
ProbeResult = Literal["answers", "refused", "silent", "unreachable", "no route", "unknown"]
REACHED: frozenset[ProbeResult] = frozenset({"answers", "refused", "silent"})

_FAILURES: dict[int | None, ProbeResult] = {
    errno.ECONNREFUSED: "refused",
    errno.ECONNRESET: "answers",
    **dict.fromkeys((errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ETIMEDOUT), "unreachable"),
    **dict.fromkeys((errno.ENETUNREACH, errno.ENETDOWN), "no route"),
}


def probe(address: str, port: int, timeout_s: float, *, waits: bool = True) -> ProbeResult:
    """With `waits` off it asks only about the host, and any that accepts is `silent`."""
    try:
        connection = socket.create_connection((address, port), timeout_s)
    except TimeoutError:
        return "unreachable"
    except (UnicodeError, socket.gaierror):
        return "unknown"
    except OSError as error:
        return _FAILURES.get(error.errno, "unknown")
    with connection:
        if not waits:
            return "silent"
        try:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
        except OSError as error:
            return "answers" if error.errno in (errno.ECONNRESET, errno.ENOTCONN) else "silent"
    return "answers"


def probe_first(addresses: Iterable[str], port: int, timeout_s: float, *, waits: bool = True) -> ProbeResult:
    """Probe a host's addresses in turn, until one gives a result about the host itself."""
    for address in filter(None, addresses):
        if (result := probe(address, port, timeout_s, waits=waits)) not in ("no route", "unknown"):
            return result
    return "unknown"
