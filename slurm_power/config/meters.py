"""The config's description of a device's meter."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from slurm_power.config.types import AbsolutePath, CaseBlind, Count, Number, Port, PositiveCount, Seconds, Section
from slurm_power.text import printable, quoted

T = TypeVar("T")
_TIMEOUT = "How long one reading may take in all."


def _is_host(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text, re.ASCII) or ipaddress.ip_address(text))
    except ValueError:
        return False


def check_host(text: str) -> str:
    if "@" in text:
        raise ValueError("every user can read this file; write only the host's name or address here")
    if not _is_host(text):
        raise ValueError(f'{quoted(text)} is not a host; write it like "pdu1" or "10.0.0.7", and any port in port')
    return text


def check_url(url: str) -> str:
    if re.match(r"(\w+://)?[^/]*@|\w+://[^/:]+:(?!\d+(/|$)).*@", url):
        raise ValueError("every user can read this file; put the login in username and password_file")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and _is_host(parts.hostname or "") and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ValueError(f"{quoted(url)} is not a URL; write it like https://HOST/PATH or https://HOST:PORT/PATH")


def _secret_file(path: Path) -> Path:
    if not path.is_absolute():  # The message leaves the value out, since it may be the secret itself.
        raise ValueError("this is not a full path; put the secret in a root-only file, and name that file here")
    return path


def _pointer(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f'{quoted(text)} is not a JSON pointer; write it like "/Oem/Acme/Supplies/0/Watts"')
    return text


def _oid(text: str) -> str:
    if not re.fullmatch(r"\.?1\.[0-3](\.[0-9]{1,10}){2,126}", text.strip()):
        raise ValueError(f'{quoted(text)} is not an OID in numbers; write it like "1.3.6.1.4.1.318.1.1.12.1.16.0"')
    return ".".join(str(int(number)) for number in text.strip().removeprefix(".").split("."))


def _three_phases(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise ValueError(f"{printable(repr(value), 60)} is not a list of three; give one each for L1, L2 and L3")
    return value


def _algorithm(value: Any) -> Any:
    name = value.strip().lower().replace("-", "") if isinstance(value, str) else None
    return {"sha": "sha1", "aes": "aes128"}.get(name, name) if name else value


Host = Annotated[str, AfterValidator(check_host)]
Url = Annotated[str, AfterValidator(check_url)]
SecretFile = Annotated[Path, AfterValidator(_secret_file)]
Pointer = Annotated[str, AfterValidator(_pointer)]
Oid = Annotated[str, AfterValidator(_oid)]
RegisterAddress = Annotated[Count, Field(le=65_535)]
Query = Annotated[str, Field(min_length=1, max_length=2000)]
PerPhase = Annotated[tuple[T, T, T], BeforeValidator(_three_phases)]
Algorithm = BeforeValidator(_algorithm)
SnmpPreset = Literal["apc-rpdu2", "apc-rpdu", "apc-easy", "eaton-epdu", "raritan-px", "servertech-pro", "vertiv-geist"]
NumberFormat = Literal["uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]
ByteOrder = Annotated[Literal["high-first", "low-first"], CaseBlind]


class _CheckedTable(Section):
    """A table with rules about which keys go together."""

    def _given(self, *keys: str) -> list[str]:
        return [key for key in keys if key in self.model_fields_set and getattr(self, key) is not None]

    def _needs(self, key: str, *others: str) -> None:
        if self._given(key) and (missing := [other for other in others if not self._given(other)]):
            raise ValueError(f"{key} needs {' and '.join(missing)}; add what is missing")

    def _together(self, one: str, other: str) -> None:
        self._needs(one, other)
        self._needs(other, one)

    def _excludes(self, key: str, *others: str) -> None:
        if self._given(key) and (extra := self._given(*others)):
            raise ValueError(f"{key} does not go with {' and '.join(extra)}; remove one or the other")

    def _one_of(self, *keys: str) -> None:
        if not self._given(*keys):
            raise ValueError(f"it has none of {', '.join(keys)}; add one")


class HttpServer(_CheckedTable):
    """What meters and BMCs behind HTTP have in common."""

    type: str
    url: Url
    username: str | None = Field(None, description="For HTTP basic authentication.")
    password_file: SecretFile | None = Field(None, description="A root-only file that holds the password.")
    ca_file: AbsolutePath | None = Field(
        None, description="The server's certificate, or the CA that signed it, in PEM. Default: the system's CAs."
    )
    tls_name: Host | None = Field(None, description="The name in the certificate, if it is not the host in `url`.")
    timeout_s: Seconds = Field(5, description=_TIMEOUT)

    @model_validator(mode="after")
    def _has_whole_login(self) -> Self:
        self._together("username", "password_file")
        if (tls := self._given("ca_file", "tls_name")) and urlsplit(self.url).scheme != "https":
            raise ValueError(f"{tls[0]} does nothing for {quoted(self.url)}; start url with https://")
        return self


class RedfishMeter(HttpServer):
    """A meter read over Redfish. See [meters](meters.md#redfish)."""

    type: Literal["redfish"] = Field(description="The protocol.")
    url: Url = Field(description="The resource that holds the reading, such as `.../RackPDUs/1/Metrics`.")
    pointer: Pointer | None = Field(None, description="A JSON pointer to the watts, if they are in no standard place.")
    scale: Number = Field(1, description="With `pointer`: watts per unit of its value.")

    @model_validator(mode="after")
    def _scales_only_a_pointer(self) -> Self:
        self._needs("scale", "pointer")
        return self


class PrometheusMeter(HttpServer):
    """A meter that Prometheus scrapes. See [meters](meters.md#prometheus)."""

    type: Literal["prometheus"] = Field(description="The protocol.")
    url: Url = Field(description="The server, such as `https://prometheus:9090`.")
    token_file: SecretFile | None = Field(None, description="A root-only file that holds a bearer token.")
    query: Query | None = Field(None, description="PromQL that gives one series, in watts.")
    series: PositiveCount | None = Field(
        None, description="How many stored series `query` reads. Default: one for each selector in it."
    )
    amps_queries: PerPhase[Query] | None = Field(None, description="Three queries, for the amps of L1, L2 and L3.")
    amps_series: PositiveCount | None = Field(None, description="As `series`, for each of `amps_queries`.")
    max_age_s: Seconds = Field(20, description="An older sample is an error.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self._one_of("query", "amps_queries")
        self._needs("series", "query")
        self._needs("amps_series", "amps_queries")
        self._excludes("token_file", "username")
        return self


class SnmpMeter(_CheckedTable):
    """A meter read over SNMP v2c or v3. It needs the `snmp` extra. See [meters](meters.md#snmp)."""

    type: Literal["snmp"] = Field(description="The protocol.")
    host: Host = Field(description="Its name or address.")
    port: Port = Field(161, description="Its UDP port.")
    preset: Annotated[SnmpPreset, CaseBlind] | None = Field(None, description="A known PDU, in place of the OIDs.")
    oid: Oid | None = Field(None, description="Where the total active power is, in numbers and with its index.")
    scale: Number | None = Field(None, description="With `oid`: watts per unit of its value.")
    amps_oids: PerPhase[Oid] | None = Field(None, description="Three OIDs, for the currents of L1, L2 and L3.")
    amps_scale: Number | None = Field(None, description="With `amps_oids`: amps per unit of their values.")
    community_file: SecretFile | None = Field(None, description="For v2c: a root-only file that holds the community.")
    username: str | None = Field(None, description="For v3: the user.")
    password_file: SecretFile | None = Field(
        None, description="For v3: a root-only file that holds the authentication password."
    )
    auth: Annotated[Literal["md5", "sha1", "sha224", "sha256", "sha384", "sha512"], Algorithm] = Field(
        "sha1", description="For v3: `md5`, `sha1`, `sha224`, `sha256`, `sha384` or `sha512`."
    )
    privacy_password_file: SecretFile | None = Field(
        None, description="For v3: a root-only file that holds the privacy password. Without it, nothing is encrypted."
    )
    privacy: Annotated[Literal["des", "aes128", "aes192", "aes256", "aes192c", "aes256c"], Algorithm] = Field(
        "aes128", description="For v3: `des`, `aes128`, `aes192`, `aes256`, or Cisco's `aes192c` or `aes256c`."
    )
    timeout_s: Seconds = Field(3, description=_TIMEOUT)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self._one_of("preset", "oid", "amps_oids")
        self._excludes("preset", "oid", "scale", "amps_oids", "amps_scale")
        self._together("oid", "scale")
        self._together("amps_oids", "amps_scale")
        self._one_of("community_file", "username")
        self._excludes("community_file", "username", "password_file", "auth", "privacy_password_file", "privacy")
        self._together("username", "password_file")
        self._needs("privacy", "privacy_password_file")
        return self


class ModbusMeter(_CheckedTable):
    """A meter read over Modbus TCP. It needs the `modbus` extra. See [meters](meters.md#modbus-tcp)."""

    type: Literal["modbus"] = Field(description="The protocol.")
    host: Host = Field(description="Its name or address, or its gateway's.")
    port: Port = Field(502, description="Its TCP port.")
    unit: Count = Field(1, le=255, description="Its unit ID.")
    preset: Annotated[Literal["schneider-iem3000"], CaseBlind] | None = Field(
        None, description="A known meter, in place of the keys from `address` to `byte_order`."
    )
    address: RegisterAddress | None = Field(None, description="Where the total active power starts, counted from 0.")
    scale: Number | None = Field(None, description="With `address`: watts per unit of its value.")
    amps_addresses: PerPhase[RegisterAddress] | None = Field(
        None, description="Where the currents of L1, L2 and L3 start."
    )
    amps_scale: Number | None = Field(None, description="With `amps_addresses`: amps per unit of their values.")
    registers: Annotated[Literal["holding", "input"], CaseBlind] = Field(
        "holding", description="`holding` (function 3) or `input` (function 4)."
    )
    format: Annotated[NumberFormat, CaseBlind] | None = Field(
        None, description="`uint16`, `int16`, `uint32`, `int32`, `uint64`, `int64`, `float32` or `float64`."
    )
    amps_format: Annotated[NumberFormat, CaseBlind] | None = Field(
        None, description="That of the currents, if it is not `format`."
    )
    word_order: ByteOrder | None = Field(None, description="`high-first` or `low-first`. Needed above 16 bits.")
    byte_order: ByteOrder = Field("high-first", description="Within each register.")
    timeout_s: Seconds = Field(3, description=_TIMEOUT)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self._one_of("preset", "address", "amps_addresses")
        layout = ("address", "scale", "amps_addresses", "amps_scale", "registers")
        self._excludes("preset", *layout, "format", "amps_format", "word_order", "byte_order")
        self._needs("address", "format", "scale")
        self._needs("scale", "address")
        self._together("amps_addresses", "amps_scale")
        self._needs("amps_format", "amps_addresses")
        if not self.amps_format:
            self._needs("amps_addresses", "format")
        wide = [name for name in (self.format, self.amps_format) if name and not name.endswith("16")]
        if wide and not self.word_order:
            raise ValueError(f'a {wide[0]} spans several registers; add word_order = "high-first" or "low-first"')
        return self


def type_in_lower_case(table: Any) -> Any:
    if isinstance(table, dict) and isinstance(table.get("type"), str):
        return table | {"type": table["type"].strip().lower()}
    return table


Meter = Annotated[
    RedfishMeter | SnmpMeter | ModbusMeter | PrometheusMeter,
    Field(discriminator="type"),
    BeforeValidator(type_in_lower_case),
]
