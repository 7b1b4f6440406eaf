"""Reads a meter over SNMP v2c or v3, in one GET."""

import asyncio
import functools
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gufo import snmp
from gufo.snmp.aio import SnmpSession
from gufo.snmp.user import KeyType

from slurm_power.config.meters import SnmpMeter, SnmpPreset
from slurm_power.meters.credentials import read_secret
from slurm_power.meters.reading import MeterError, MeterReading, measured, usable_amps
from slurm_power.meters.snmp_signatures import SignatureRelay
from slurm_power.meters.source import Source

_AUTH_KEYS: dict[str, type[snmp.BaseAuthKey]] = {
    "md5": snmp.Md5Key,
    "sha1": snmp.Sha1Key,
    "sha224": snmp.Sha224Key,
    "sha256": snmp.Sha256Key,
    "sha384": snmp.Sha384Key,
    "sha512": snmp.Sha512Key,
}
_PRIVACY_KEYS: dict[str, type[snmp.BasePrivKey]] = {
    "des": snmp.DesKey,
    "aes128": snmp.Aes128Key,
    "aes192": snmp.Aes192Key,
    "aes256": snmp.Aes256Key,
}
_MIN_PASSWORD_BYTES = 8  # RFC 3414, 11.2
_MAX_DIGITS = 9


@dataclass(frozen=True)
class _Quantity:
    oid: str
    scale: float = 1
    digits_oid: str | None = None  # where the device says how many decimal places the value has


@dataclass(frozen=True)
class _Layout:
    watts: _Quantity | None
    amps: tuple[_Quantity, ...] = ()

    def oids(self) -> list[str]:
        quantities = filter(None, (self.watts, *self.amps))
        return [oid for quantity in quantities for oid in (quantity.oid, quantity.digits_oid) if oid]


def _vendor(oid: str, scale: float = 1, digits_oid: str | None = None) -> _Quantity:
    return _Quantity(f"1.3.6.1.4.1.{oid}", scale, digits_oid and f"1.3.6.1.4.1.{digits_oid}")


def _phases(oid: str, scale: float = 1, digits_oid: str | None = None) -> tuple[_Quantity, ...]:
    return tuple(_vendor(oid.format(n), scale, digits_oid and digits_oid.format(n)) for n in (1, 2, 3))


# Where known PDUs keep the total of their first unit and inlet.
_PRESETS: dict[SnmpPreset, _Layout] = {
    "apc-rpdu2": _Layout(_vendor("318.1.1.26.4.3.1.5.1", 10), _phases("318.1.1.26.6.3.1.5.{}", 0.1)),
    "apc-rpdu": _Layout(_vendor("318.1.1.12.1.16.0")),
    "apc-easy": _Layout(_vendor("318.1.1.30.2.1.1.7.1")),
    "eaton-epdu": _Layout(_vendor("534.6.6.7.3.5.1.4.0.1"), _phases("534.6.6.7.3.3.1.4.0.1.{}", 0.001)),
    "raritan-px": _Layout(
        _vendor("13742.6.5.2.3.1.4.1.1.5", digits_oid="13742.6.3.3.4.1.7.1.1.5"),
        _phases("13742.6.5.2.4.1.4.1.1.{}.1", digits_oid="13742.6.3.3.6.1.7.1.1.{}.1"),
    ),
    "servertech-pro": _Layout(_vendor("1718.4.1.3.3.1.3.1.1"), _phases("1718.4.1.4.3.1.3.1.1.{}", 0.01)),
    "vertiv-geist": _Layout(_vendor("21239.5.2.3.1.1.9.1")),
}


def _layout_of(settings: SnmpMeter) -> _Layout:
    if settings.preset:
        return _PRESETS[settings.preset]
    watts = _Quantity(settings.oid, settings.scale or 1) if settings.oid else None
    return _Layout(watts, tuple(_Quantity(oid, settings.amps_scale or 1) for oid in settings.amps_oids or ()))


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


@functools.lru_cache(maxsize=4096)
def _master_key(auth: str, password: bytes) -> bytes:
    """Cached, since deriving a key hashes a megabyte, and a site's PDUs mostly share their passwords."""
    return _AUTH_KEYS[auth].get_master_key(password)


async def _password(path: Path, key: str) -> bytes:
    if len(password := await read_secret(path, key)) < _MIN_PASSWORD_BYTES:
        raise MeterError(f"{path} holds under {_MIN_PASSWORD_BYTES} characters, too few for SNMP v3; correct it")
    return password


class Snmp(Source):
    def __init__(self, settings: SnmpMeter) -> None:
        super().__init__(settings.timeout_s)
        self._settings = settings
        self._layout = _layout_of(settings)
        self._oids = self._layout.oids()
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
            raise MeterError(
                "it answered with an SNMP error; check the OIDs, and that the login may read them"
            ) from None
        watts = self._required(values, self._layout.watts) if self._layout.watts else None
        if self._settings.preset:  # The same preset serves a vendor's single-phase models.
            return measured(watts, started_s, usable_amps([_scaled(values, phase) for phase in self._layout.amps]))
        return measured(watts, started_s, [self._required(values, phase) for phase in self._layout.amps])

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
        user = await self._user()
        self._relay = SignatureRelay(family, address, settings.auth, user.get_auth_key())
        session = SnmpSession(*self._relay.address, user=user, timeout=settings.timeout_s)
        await session.refresh()
        return session

    async def _user(self) -> snmp.User:
        settings, auth = self._settings, _AUTH_KEYS[self._settings.auth]
        assert settings.password_file
        master_key = _master_key(settings.auth, await _password(settings.password_file, "password_file"))
        privacy_key = None
        if settings.privacy_password_file:
            password = await _password(settings.privacy_password_file, "privacy_password_file")
            privacy = _PRIVACY_KEYS[settings.privacy.removesuffix("c")]
            privacy_key = privacy(_master_key(settings.auth, password), KeyType.Master)
        return snmp.User(
            settings.username or "",
            auth_key=auth(master_key, KeyType.Master),
            priv_key=privacy_key,
            key_expansion=snmp.KeyExpansion.Cisco if settings.privacy.endswith("c") else snmp.KeyExpansion.Blumenthal,
        )
