"""Where a host's config comes from: a starter config on the first controller, from which other hosts fetch it."""

import hashlib
import os
import textwrap
from dataclasses import dataclass

import msgspec
import tomlkit

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.setup.site import Site
from slurm_power.slurm import hostlist
from slurm_power.wire import munge
from slurm_power.wire.messages import FetchQuery
from slurm_power.wire.rpc import ask
from slurm_power.wire.tokens import untrusted_sacks

_USUAL_BIN_DIRS = ("/usr/bin", "/usr/local/bin", "/bin")


def starter_config(site: Site) -> str:
    tables = tomlkit.document()
    tables["controller"] = {"hosts": ",".join(site.controllers)}
    if site.shared_folder:
        about = "What a backup controller needs to take over. Every controller must mount it, and let root write there."
        tables["paths"] = tomlkit.table().add(tomlkit.comment(about)).add("shared", str(site.shared_folder))
    # Not slurm.conf's path, which differs on configless nodes. Each host's units and command carry that.
    slurm = {"bin": site.bin_dir} if site.bin_dir and site.bin_dir not in _USUAL_BIN_DIRS else {}
    if site.munge_socket:
        slurm["munge_socket"] = str(site.munge_socket)
    if slurm:
        tables["slurm"] = slurm
    hardware = []
    for gpus in sorted({node.gpus for node in site.nodes.values()}, reverse=True):
        nodes = hostlist.fold(name for name, node in site.nodes.items() if node.gpus == gpus)
        hardware.append({"nodes": nodes, "gpus": gpus, "gpu_max": "700W", "overhead": "2kW"})
    device = {"name": "rpp1", "budget": "190kW", "nodes": hostlist.fold(site.nodes)}
    return f"""\
# slurm-power's config: the same on every host. Check edits with `slurm-power config check`, and copy them to
# the other hosts with `slurm-power config fetch` there.
version = 1

# off: change nothing. observe: decide and record, but change nothing. enforce: act.
mode = "observe"

{tomlkit.dumps(tables)}
# What jobs may ask for with --gpu-power. With no max, no job can go above the limit that its GPUs had.
[caps]
# min = "200W"
# max = "700W"

# dimmerd needs the power tree. The nodes and GPU counts are Slurm's; the watts are examples, which only your
# panel schedule and data sheets can replace.
{textwrap.indent(tomlkit.dumps({"hardware": hardware, "device": [device]}), "# ")}"""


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
        next_step = f"if sackd is in /run/slurm-NAME, set SLURM_SACK_SOCKET to its socket, or else {next_step}"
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
