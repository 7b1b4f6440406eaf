"""Encrypts a secret response where there is no MUNGE to do it, by HPKE (RFC 9180) to a key made for one request."""

import contextlib
from collections.abc import Iterable

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from slurm_power.config.schema import Config
from slurm_power.wire.tokens import CredentialError, Signer, bound_to, verify_token

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def seal(secret: bytes, public_key: bytes, signers: Iterable[Signer]) -> dict[str, bytes]:
    """Encrypt it, and sign the result with the first signer that works."""
    sealed = _SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(public_key))
    for signer in signers:
        with contextlib.suppress(CredentialError):  # Slurm leaves the socket of a daemon that has stopped.
            return {"sealed": sealed, "token": signer.sign(bound_to("answer", public_key, sealed))}
    raise CredentialError("no SACK socket on the controller answers, so it cannot prove itself; start slurmctld")


class Recipient:
    def __init__(self) -> None:
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw()

    def unseal(self, sealed: bytes, token: bytes, config: Config, senders: tuple[int, ...]) -> bytes | None:
        """Return None unless one of the uids in `senders` has sealed it for this recipient."""
        signed = verify_token(config, token, bound_to("answer", self.public_key, sealed))
        return _SUITE.decrypt(sealed, self._private_key) if signed and signed[0] in senders else None
