"""`slurm-power reset`, which asks the node's agent to reset a GPU."""

import contextlib
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slurm_power.agent.hook import DONE, REQUEST_VERSION, SOCKET_NAME
from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.text import printable

if TYPE_CHECKING:
    from slurm_power.config.schema import SlurmAccess

_MOST_GPUS = 16


def _own_node(folder: Path) -> str:
    """Slurm's name for a node need not be its host name."""
    names = [path.parent.name for path in folder.glob(f"*/{SOCKET_NAME}")]
    return names[0] if len(names) == 1 else socket.gethostname().split(".")[0]


def _takes_jobs(access: "SlurmAccess", name: str) -> bool:
    """A slurmctld that does not answer starts no job either."""
    try:
        node = access.client().nodes([name]).get(name)
    except SlurmPowerError:
        return False
    return node is not None and not node.states & {"DRAIN", "DOWN", "FAIL"}


def _ask_agent(folder: Path, gpu: str, timeout_s: float) -> bytes:
    # A socket's path may have only 107 bytes.
    with contextlib.chdir(folder), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(SOCKET_NAME)
        connection.sendall(b"\0".join([REQUEST_VERSION, b"reset", b"GPU=" + os.fsencode(gpu)]))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            return stream.read()


@click.command()
@click.argument("gpu")
@click.option("--node", type=Parsed("name", check_name), help="Which one, if this host runs several nodes.")
@config_option
def reset(gpu: str, node: str | None) -> None:
    """Reset a GPU of this node, which must be drained and empty. Needs root.

    GPU is its number, as a drain reason and nvidia-smi show it, its UUID, or all. The agent lets go of the GPUs, stops
    DCGM, lifts persistence mode and runs [checks.gpu] reset_command. Then it restores those, and the power limits.
    """
    from slurm_power.agent.reset_helper import SPARE_S
    from slurm_power.config.load import load_config

    config = load_config(given_config())
    folder = config.paths.run / "node"
    node = node or _own_node(folder)
    if _takes_jobs(config.slurm, node):  # While NVML is closed, a new job would get neither its cap nor the safe one.
        drain = f"scontrol update NodeName={node} State=DRAIN Reason=reset"
        raise SlurmPowerError(f"a job could start on {node} during the reset; drain it first: {drain}")
    count = _MOST_GPUS if gpu == "all" else 1
    try:
        answer = _ask_agent(folder / node, gpu, count * config.checks.gpu.reset_timeout_s + SPARE_S)
    except PermissionError:
        raise SlurmPowerError("only root may reset a GPU; use sudo") from None
    except TimeoutError:
        raise SlurmPowerError(f"the agent of {node} does not answer; reboot the node") from None
    except OSError:
        step = "run this on the GPU's own node, or start slurm-power-agent there"
        raise SlurmPowerError(f"no agent of {node} runs on this host; {step}") from None
    if answer != DONE:
        silence = f"the agent of {node} gave no answer; see its log, and restart it if it is from an older release"
        raise SlurmPowerError(printable(answer.decode(errors="replace"), 1000) or silence)
    what = "Every GPU" if gpu == "all" else "The GPU"
    click.echo(f"{what} has been reset. `slurm-power node {node}` shows when the node returns.")
