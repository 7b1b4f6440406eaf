"""Checks the signature of each SNMP v3 reply (RFC 3414 and RFC 7860) before the SNMP library sees it.

gufo-snmp signs requests, but takes a reply whatever its signature, and owns its socket. So it is pointed at a port on
loopback, from which its requests are passed on. pysnmp does check, but takes about twenty times the CPU.
"""

import asyncio
import contextlib
import hashlib
import hmac
import socket
from typing import Any

_SIGNATURE_BYTES = {"md5": 12, "sha1": 12, "sha224": 16, "sha256": 24, "sha384": 32, "sha512": 48}
_MAX_DATAGRAM_BYTES = 8192
_SEQUENCE, _REPORT = 0x30, 0xA8

_Element = tuple[int, int, int]  # its tag, and where its content starts and ends


def _children(message: bytes, element: _Element) -> list[_Element]:
    """The BER elements inside this one."""
    _tag, offset, end = element
    found = []
    while offset < end:
        tag, length = message[offset : offset + 2]
        offset += 2
        if length & 0x80:
            size = length & 0x7F
            length, offset = int.from_bytes(message[offset : offset + size]), offset + size
        if offset + length > end:
            raise ValueError("cut short")
        found.append((tag, offset, offset + length))
        offset += length
    return found


def is_trusted(message: bytes, algorithm: str, master_key: bytes) -> bool:
    """Trust a correctly signed message, and an unsigned Report: that has no value in it, and discovery needs one."""
    try:
        (whole,) = _children(message, (0, 0, len(message)))
        _version, _header, security, data = _children(message, whole)
        (parameters,) = _children(message, security)
        engine, _boots, _time, _user, (_, start, end), _salt = _children(message, parameters)
        if start == end:
            return data[0] == _SEQUENCE and [tag for tag, _, _ in _children(message, data)[2:]] == [_REPORT]
    except ValueError:
        return False
    key = hashlib.new(algorithm, master_key + message[engine[1] : engine[2]] + master_key).digest()
    signature = hmac.digest(key, message[:start] + bytes(end - start) + message[end:], algorithm)
    return hmac.compare_digest(signature[: _SIGNATURE_BYTES[algorithm]], message[start:end])


class SignatureRelay:
    """Forwards the library's requests to the meter, and only the trusted replies back."""

    def __init__(self, family: int, address: Any, algorithm: str, master_key: bytes) -> None:
        self._algorithm = algorithm
        self._master_key = master_key
        self._has_client = False
        self.has_dropped_reply = False
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as cleanup:
            self._meter_socket = cleanup.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            self._library_socket = cleanup.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            self._meter_socket.connect(address)
            self._library_socket.bind(("127.0.0.1", 0))
            for side, relay in (
                (self._library_socket, self._forward_request),
                (self._meter_socket, self._forward_reply),
            ):
                side.setblocking(False)
                loop.add_reader(side, relay)
                cleanup.callback(loop.remove_reader, side)
            self.close = cleanup.pop_all().close
        self.address: tuple[str, int] = self._library_socket.getsockname()

    def _forward_request(self) -> None:
        with contextlib.suppress(OSError):  # A lost datagram ends in the reading's deadline.
            request, sender = self._library_socket.recvfrom(_MAX_DATAGRAM_BYTES)
            if not self._has_client:
                self._library_socket.connect(sender)  # From now on, the port is shut to every other sender.
                self._has_client = True
            self._meter_socket.send(request)

    def _forward_reply(self) -> None:
        with contextlib.suppress(OSError):
            reply = self._meter_socket.recv(_MAX_DATAGRAM_BYTES)
            if is_trusted(reply, self._algorithm, self._master_key):
                self._library_socket.send(reply)
            else:
                self.has_dropped_reply = True
