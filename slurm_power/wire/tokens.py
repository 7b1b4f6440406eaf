"""Signs and verifies tokens in auth/slurm's format: JSON web tokens with HMAC-SHA256, which name a uid.

They are not encrypted. Whoever can read a key file signs with it. Other users ask Slurm's SACK socket, which libslurm
offers no call for.
"""

import base64
import contextlib
import hashlib
import hmac
import math
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.client import USUAL_CONFS, find_conf
from slurm_power.wire.key import load_key

BY_SACK = "sack"
_BY_KEY = "slurm-power"  # Slurm accepts no token of a context that it does not know.
_HEADER = b'{"alg":"HS256","typ":"JWT"}'
_SHAPE = re.compile(rb"[\w-]+\.([\w-]+)\.[\w-]+")
_SACK_VERSION = 40 << 8  # of Slurm 23.11. No release up to 26.05 looks at it.
_SACK_CREATE, _SACK_VERIFY = 64001, 64002
_SACK_TIMEOUT_S = 2.5
_NUMBER = struct.Struct("!I")
RUN = Path("/run")
_MIN_SECRET_BYTES = 16


class CredentialError(SlurmPowerError):
    pass


class Claims(msgspec.Struct, frozen=True):
    uid: int
    context: str
    payload: bytes


def bound_to(purpose: str, *parts: bytes) -> bytes:
    """A token's payload. Slurm expects the hash of one of its own messages there, so it never accepts this token."""
    return f"slurm-power {purpose} ".encode() + hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def from_base64url(text: bytes) -> bytes:
    return base64.urlsafe_b64decode(text + b"==")


def _to_base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def unchecked_claims(token: bytes) -> Claims | None:
    try:
        shape = _SHAPE.fullmatch(token)
        claims = msgspec.json.decode(from_base64url(shape[1]), type=Claims) if shape else None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return claims if claims and claims.context in (BY_SACK, _BY_KEY) else None


@dataclass(frozen=True)
class KeyFile:
    path: Path
    secret: bytes = field(repr=False)

    def sign(self, payload: bytes) -> bytes:
        claims = msgspec.json.encode(Claims(os.geteuid(), _BY_KEY, payload))
        text = _to_base64url(_HEADER) + b"." + _to_base64url(claims)
        return text + b"." + _signature(self.secret, text)

    def has_signed(self, token: bytes) -> bool:
        text, _, signature = token.rpartition(b".")
        return hmac.compare_digest(signature, _signature(self.secret, text))


def _signature(secret: bytes, text: bytes) -> bytes:
    return _to_base64url(hmac.digest(secret, text, "sha256"))


@dataclass(frozen=True)
class Sack:
    """The socket of a sackd, slurmd, slurmctld or slurmdbd. The kernel tells it who is calling."""

    path: Path

    def sign(self, payload: bytes) -> bytes:
        # Only uid 0 may verify it, since the user's own job steps would accept any token that they can verify.
        try:
            reply = self._call(_SACK_CREATE, _NUMBER.pack(0) + _length_prefixed(payload))
        except OSError as error:
            cause = error.strerror or "no answer"
            raise CredentialError(f"{self.path}: {cause}; start this host's sackd, slurmd or slurmctld") from None
        if token := reply[_NUMBER.size :].rstrip(b"\0"):
            return token
        raise CredentialError(f"{self.path} gave no credential; see the log of this host's sackd, slurmd or slurmctld")

    def has_signed(self, token: bytes) -> bool:
        try:
            return self._call(_SACK_VERIFY, _length_prefixed(token + b"\0")) == _NUMBER.pack(0)
        except OSError:
            return False

    def _call(self, request: int, body: bytes) -> bytes:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SACK_TIMEOUT_S)
            connection.connect(os.fspath(self.path))
            connection.sendall(struct.pack("!HII", _SACK_VERSION, 2 * _NUMBER.size + len(body), request) + body)
            with connection.makefile("rb") as stream:
                return stream.read()


def _length_prefixed(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data


Signer = KeyFile | Sack


class _WebKey(msgspec.Struct):
    k: str
    use: str = ""
    exp: float = 0


class _WebKeys(msgspec.Struct):
    keys: list[_WebKey]


def slurm_key_file(config: Config) -> tuple[Path, bool]:
    """The path of auth/slurm's key file, and whether that is a JWKS set of keys."""
    conf = find_conf(config.slurm.conf)
    folder = (USUAL_CONFS[0] if conf.is_relative_to(RUN) else conf).parent  # A configless host's cache has no key.
    jwks = Path(os.environ.get("SLURM_SACK_JWKS") or folder / "slurm.jwks")
    if os.path.exists(jwks):
        return jwks, True
    return Path(os.environ.get("SLURM_SACK_KEY") or folder / "slurm.key"), False


def slurm_keys(config: Config) -> list[KeyFile]:
    """With these the daemons authenticate users while slurmctld is down, and root on a node needs no slurmd yet."""
    path, is_set = slurm_key_file(config)
    try:
        if path.stat().st_mode & stat.S_IRWXO:  # Slurm refuses it too.
            return []
        found = [path.read_bytes()]
        if is_set:
            keys = msgspec.json.decode(found[0], type=_WebKeys, strict=False).keys
            keys.sort(key=lambda key: key.use.lower() != "default")
            found = [from_base64url(key.k.encode()) for key in keys if time.time() <= (key.exp or math.inf)]
    except (OSError, ValueError, msgspec.DecodeError):
        return []
    return [KeyFile(path, secret) for secret in found if len(secret) >= _MIN_SECRET_BYTES]


def _sacks() -> list[Sack]:
    if named := os.environ.get("SLURM_SACK_SOCKET"):
        return [Sack(Path(named))]
    paths = (RUN / folder / "sack.socket" for folder in ("slurm", "slurmctld", "slurmdbd"))
    return [Sack(path) for path in paths if os.path.exists(path)]


def _trusted(config: Config) -> Iterator[Signer]:
    with contextlib.suppress(SlurmPowerError):
        secret = hashlib.sha256(b"tokens " + load_key(config.paths.key).secret).digest()
        yield KeyFile(config.paths.key, secret)
    if not config.slurm.munge_socket:  # A cluster with a munged of its own may share its hosts with another.
        yield from slurm_keys(config)
        yield from _sacks()


def untrusted_sacks(config: Config) -> list[Sack]:
    """A login host may run a sackd for each of several clusters. The daemon refuses the tokens of the others."""
    if config.slurm.munge_socket or os.environ.get("SLURM_SACK_SOCKET"):
        return []
    return [Sack(path) for path in sorted(RUN.glob("slurm-*/sack.socket"))]


def signers(config: Config) -> Iterator[Signer]:
    """Every signer that this user has, in the order in which to try them."""
    yield from _trusted(config)
    yield from untrusted_sacks(config)


def verify_token(config: Config, token: bytes, payload: bytes) -> tuple[int, tuple[Signer, ...]] | None:
    """Verify the token. Return the uid that signed this payload, and the signers which that user can verify in turn."""
    claims = unchecked_claims(token)
    if not claims or claims.payload != payload:
        return None
    for signer in _trusted(config):
        if isinstance(signer, Sack) and claims.context != BY_SACK:
            continue
        if signer.has_signed(token):
            return claims.uid, tuple(_sacks()) if claims.context == BY_SACK else (signer,)
    return None
