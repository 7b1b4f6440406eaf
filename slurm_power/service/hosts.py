"""Whether a name in a config file means this host."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence

import psutil


def first_label(name: str) -> str:
    """A host's name without its domain, by which two spellings of it can be compared."""
    return name.split(".")[0].lower()


def names_this_host(name: str) -> bool:
    """Compare names only, without DNS."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    return first_label(name) in ("localhost", first_label(socket.gethostname()))


def _resolves_to_this_host(name: str) -> bool:
    own = {entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries}
    try:
        return any(found[4][0] in own for found in socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return False


def own_index_in(hosts: Sequence[str]) -> int | None:
    """This host's index in the list, found by its name or else by one of its addresses. It may wait for DNS."""
    checks = (names_this_host, _resolves_to_this_host)
    return next((index for is_ours in checks for index, host in enumerate(hosts) if is_ours(host)), None)
