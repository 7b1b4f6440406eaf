"""Reads a meter over SNMP v2c or v3, in one GET."""

import asyncio
import contextlib
import functools
import hashlib
import hmac
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from gufo import snmp
from gufo.snmp.aio import SnmpSession
from gufo.snmp.user import KeyType

from slurm_power.config.meters import SnmpMeter, SnmpPreset
from slurm_power.meters.reading import MeterError, MeterReading, measured, usable_amps
from slurm_power.meters.source import Source, read_secret

_MIN_PASSWORD_BYTES = 8  # RFC 3414, 11.2
_MAX_DIGITS = 9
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
    """Forwards the library's requests to the meter, and only the replies with a right signature (RFC 3414, 7860) back.

    gufo-snmp signs requests, but takes a reply whatever its signature, and owns its socket. So it is pointed at a port
    on loopback. pysnmp does check, but takes about twenty times the CPU.
    """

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
            relays = {self._library_socket: self._forward_request, self._meter_socket: self._forward_reply}
            for side, relay in relays.items():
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


class _Quantity(NamedTuple):
    oid: str
    scale: float = 1
    digits_oid: str | None = None  # where the device says how many decimal places the value has


def _vendor(oid: str, scale: float = 1, digits_oid: str | None = None) -> _Quantity:
    return _Quantity(f"1.3.6.1.4.1.{oid}", scale, digits_oid and f"1.3.6.1.4.1.{digits_oid}")


def _phases(oid: str, scale: float = 1, digits_oid: str | None = None) -> tuple[_Quantity, ...]:
    return tuple(_vendor(oid.format(n), scale, digits_oid and digits_oid.format(n)) for n in (1, 2, 3))


# Where known PDUs keep the total watts and the phases' amps of their first unit and inlet.
_PRESETS: dict[SnmpPreset, tuple[_Quantity | None, tuple[_Quantity, ...]]] = {
    "apc-rpdu2": (_vendor("318.1.1.26.4.3.1.5.1", 10), _phases("318.1.1.26.6.3.1.5.{}", 0.1)),
    "apc-rpdu": (_vendor("318.1.1.12.1.16.0"), ()),
    "apc-easy": (_vendor("318.1.1.30.2.1.1.7.1"), ()),
    "eaton-epdu": (_vendor("534.6.6.7.3.5.1.4.0.1"), _phases("534.6.6.7.3.3.1.4.0.1.{}", 0.001)),
    "raritan-px": (
        _vendor("13742.6.5.2.3.1.4.1.1.5", digits_oid="13742.6.3.3.4.1.7.1.1.5"),
        _phases("13742.6.5.2.4.1.4.1.1.{}.1", digits_oid="13742.6.3.3.6.1.7.1.1.{}.1"),
    ),
    "servertech-pro": (_vendor("1718.4.1.3.3.1.3.1.1"), _phases("1718.4.1.4.3.1.3.1.1.{}", 0.01)),
    "vertiv-geist": (_vendor("21239.5.2.3.1.1.9.1"), ()),
}


def _number(values: Mapping[str, snmp.ValueType], oid: str) -> float | None:
    value = values.get(oid)
    try:
        return None if value is None else float(value)  # Some PDUs give numbers as text.
    except ValueError:
        return None


def _scaled(values: Mapping[str, snmp.ValueType], quantity: _Quantity) -> float | None:
    value = _number(values, quantity.oid)
    digits = _number(values, quantity.digits_oid) if quantity.digits_oid else 0.0
    if value is None or digits is None or not 0 <= digits <= _MAX_DIGITS:
        return None
    return value * quantity.scale / 10**digits


def _key_class(algorithm: str) -> Any:
    """Such as Sha256Key or Aes128Key. A final `c` changes only how the key is expanded."""
    return getattr(snmp, f"{algorithm.removesuffix('c').capitalize()}Key")


@functools.lru_cache(maxsize=4096)
def _derive_key(auth: str, password: bytes) -> bytes:
    """Cached, since it hashes a megabyte, and a site's PDUs mostly share their passwords."""
    return bytes(_key_class(auth).get_master_key(password))


class Snmp(Source):
    def __init__(self, settings: SnmpMeter) -> None:
        super().__init__(settings.timeout_s)
        self._settings = settings
        self._watts = _Quantity(settings.oid, settings.scale or 1) if settings.oid else None
        self._amps = tuple(_Quantity(oid, settings.amps_scale or 1) for oid in settings.amps_oids or ())
        if settings.preset:
            self._watts, self._amps = _PRESETS[settings.preset]
        quantities = filter(None, (self._watts, *self._amps))
        self._oids = [oid for quantity in quantities for oid in (quantity.oid, quantity.digits_oid) if oid]
        self._session: SnmpSession | None = None
        self._relay: SignatureRelay | None = None

    async def aclose(self) -> None:
        # An agent does not answer a request that it cannot accept, so silence has several causes.
        secret = "the community" if self._settings.community_file else "privacy and its password"
        self._timeout_advice = f"check host, port, {secret}, and that the meter lets this host in"
        if self._relay:
            if self._relay.has_dropped_reply:
                self._timeout_advice = "its replies are not signed with our key, so check what answers at that address"
            self._relay.close()
        self._session = self._relay = None

    async def _read(self, started_s: float) -> MeterReading:
        try:
            self._session = self._session or await self._open()
            values = await self._session.get_many(self._oids)
        except snmp.SnmpAuthError:
            raise MeterError("it refuses the login; check username, auth, privacy and the passwords") from None
        except (snmp.SnmpError, RuntimeError, ValueError):
            raise MeterError("it gives an SNMP error; check the OIDs, and that the login may read them") from None
        watts = self._required(values, self._watts) if self._watts else None
        if self._settings.preset:  # The same preset serves a vendor's single-phase models.
            return measured(watts, started_s, usable_amps([_scaled(values, phase) for phase in self._amps]))
        return measured(watts, started_s, [self._required(values, phase) for phase in self._amps])

    def _required(self, values: Mapping[str, snmp.ValueType], quantity: _Quantity) -> float:
        if (value := _scaled(values, quantity)) is None:
            oid = quantity.oid if _number(values, quantity.oid) is None else quantity.digits_oid
            step = "check preset, or give oid and scale" if self._settings.preset else "check it with snmpwalk -On"
            raise MeterError(f"it has no number at {oid}; {step}")
        return value

    async def _open(self) -> SnmpSession:
        settings = self._settings
        found = await asyncio.get_running_loop().getaddrinfo(settings.host, settings.port, type=socket.SOCK_DGRAM)
        # UDP cannot tell which address is served, and few PDUs serve IPv6.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if settings.community_file:
            community = (await read_secret(settings.community_file, "community_file")).decode(errors="replace")
            return SnmpSession(str(address[0]), settings.port, community, timeout=settings.timeout_s)
        user = snmp.User(
            settings.username or "",
            auth_key=await self._key(settings.auth, "password_file"),
            priv_key=await self._key(settings.privacy, "privacy_password_file"),
            key_expansion=snmp.KeyExpansion.Cisco if settings.privacy.endswith("c") else snmp.KeyExpansion.Blumenthal,
        )
        self._relay = SignatureRelay(family, address, settings.auth, user.get_auth_key())
        session = SnmpSession(*self._relay.address, user=user, timeout=settings.timeout_s)
        await session.refresh()
        return session

    async def _key(self, algorithm: str, setting: str) -> Any:
        """The key from the password in the file that `setting` names, or None if it names none."""
        if not (path := getattr(self._settings, setting)):
            return None
        if len(password := await read_secret(path, setting)) < _MIN_PASSWORD_BYTES:
            raise MeterError(f"{path} holds under {_MIN_PASSWORD_BYTES} characters, too few for SNMP v3; correct it")
        return _key_class(algorithm)(_derive_key(self._settings.auth, password), KeyType.Master)
