"""Signs and verifies tokens in auth/slurm's format: JSON web tokens with HMAC-SHA256, which name a uid.

They are not encrypted. Whoever can read a key file signs with it. Other users ask Slurm's SACK socket, which libslurm
offers no call for.
"""

import base64
import hashlib
import hmac
import os
import re
import socket
import struct
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from slurm_power.errors import SlurmPowerError

BY_SACK = "sack"
_BY_KEY = "slurm-power"  # Slurm accepts no token of a context that it does not know.
_HEADER = b'{"alg":"HS256","typ":"JWT"}'
_SHAPE = re.compile(rb"[\w-]+\.([\w-]+)\.[\w-]+")
_SACK_VERSION = 40 << 8  # of Slurm 23.11. No release up to 26.05 looks at it.
_SACK_CREATE, _SACK_VERIFY = 64001, 64002
_SACK_TIMEOUT_S = 2.5
_NUMBER = struct.Struct("!I")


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
