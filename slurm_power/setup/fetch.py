"""Where a host's config comes from. The first controller gets a starter config, made from Slurm's nodes. Other hosts
fetch the config and the key from that controller.
"""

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
    token: bytes = b""  # empty if MUNGE sealed the reply


def fetch(host: str, config: Config, *, with_key: bool) -> Fetched:
    """Ask the recorder on `host` for its config. Both ends must prove that they are root."""
    from slurm_power.wire.sealed import Recipient  # Its library is slow to import.

    port, recipient, root_uids = config.controller.query_port, Recipient(), (0, os.geteuid())
    next_step = "find out what listens there"  # Any user could, while the recorder is down.
    if untrusted_sacks(config):
        next_step = (
            f"if this cluster's sackd is in /run/slurm-NAME, set SLURM_SACK_SOCKET to its socket, or else {next_step}"
        )
    not_from_root = SlurmPowerError(f"the answer from {host} port {port} is not root's; {next_step}")
    answer = ask("the recorder", [host], port, config, FetchQuery(with_key, recipient.public_key))
    try:
        reply = msgspec.convert(answer, _Reply)
    except msgspec.ValidationError:
        raise not_from_root from None
    if reply.token:
        secret = recipient.unseal(reply.sealed, reply.token, config, root_uids) or b""
    else:
        uid, secret = munge.unseal(reply.sealed, config.slurm.munge_socket)
        if uid not in root_uids:
            raise not_from_root
    digest = hashlib.sha256(reply.config.encode()).digest()
    if not secret.startswith(digest):
        raise not_from_root
    return Fetched(reply.config, secret.removeprefix(digest))
