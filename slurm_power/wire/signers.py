"""Finds what can sign or verify a token on this host. It looks where Slurm does, and never calls slurmctld."""

import contextlib
import hashlib
import math
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.client import USUAL_CONFS, find_conf
from slurm_power.wire.key import load_key
from slurm_power.wire.tokens import BY_SACK, KeyFile, Sack, Signer, from_base64url, unchecked_claims

RUN = Path("/run")
_MIN_SECRET_BYTES = 16


class _WebKey(msgspec.Struct):
    k: str
    use: str = ""
    exp: float = 0


class _WebKeys(msgspec.Struct):
    keys: list[_WebKey]


def _secrets_in_jwks(content: bytes) -> list[bytes]:
    keys = msgspec.json.decode(content, type=_WebKeys, strict=False).keys
    keys.sort(key=lambda key: key.use.lower() != "default")
    return [from_base64url(key.k.encode()) for key in keys if time.time() <= (key.exp or math.inf)]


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
        found = _secrets_in_jwks(path.read_bytes()) if is_set else [path.read_bytes()]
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


def check(config: Config, token: bytes, payload: bytes) -> tuple[int, tuple[Signer, ...]] | None:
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
