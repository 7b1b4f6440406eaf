"""Copies the config and the key from the controller. Both ends prove that they are root."""

import hashlib
import os
from dataclasses import dataclass

import msgspec

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.wire import munge
from slurm_power.wire.messages import FetchQuery
from slurm_power.wire.rpc import ask
from slurm_power.wire.signers import untrusted_sacks


@dataclass(frozen=True)
class Fetched:
    config_text: str
    key: bytes


class _Reply(msgspec.Struct):
    config: str
    sealed: bytes  # the config's digest, and then any key
    token: bytes = b""  # none where MUNGE has sealed it


def fetch(host: str, config: Config, *, with_key: bool) -> Fetched:
    from slurm_power.wire.sealed import Recipient  # Its library is slow to import.

    port, recipient, roots = config.controller.query_port, Recipient(), (0, os.geteuid())
    step = "find out what listens there"  # Any user could, while the recorder is down.
    if untrusted_sacks(config):
        step = f"if this cluster's sackd is in /run/slurm-NAME, set SLURM_SACK_SOCKET to its socket, or else {step}"
    unproven = SlurmPowerError(f"the answer from {host} port {port} is not root's; {step}")
    answer = ask("the recorder", [host], port, config, FetchQuery(with_key, recipient.public_key))
    try:
        reply = msgspec.convert(answer, _Reply)
    except msgspec.ValidationError:
        raise unproven from None
    if reply.token:
        secret = recipient.unseal(reply.sealed, reply.token, config, roots) or b""
    else:
        uid, secret = munge.unseal(reply.sealed, config.slurm.munge_socket)
        if uid not in roots:
            raise unproven
    digest = hashlib.sha256(reply.config.encode()).digest()
    if not secret.startswith(digest):
        raise unproven
    return Fetched(reply.config, secret.removeprefix(digest))
