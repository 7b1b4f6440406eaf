"""`slurm-power reset`, which asks the node's agent to reset a GPU."""

import contextlib
import os
import socket

import click

from slurm_power.agent.hook import DONE, SOCKET_NAME, send_request
from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.text import printable

_MOST_GPUS = 16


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
    names = [path.parent.name for path in folder.glob(f"*/{SOCKET_NAME}")]  # Slurm's name need not be the host's.
    node = node or (names[0] if len(names) == 1 else socket.gethostname().split(".")[0])
    found = None
    with contextlib.suppress(SlurmPowerError):  # A slurmctld that does not answer starts no job either.
        found = config.slurm.client().nodes([node]).get(node)
    if found and not found.states & {"DRAIN", "DOWN", "FAIL"}:  # While NVML is closed, a new job would get no cap.
        drain = f"scontrol update NodeName={node} State=DRAIN Reason=reset"
        raise SlurmPowerError(f"a job could start on {node} during the reset; drain it first: {drain}")
    timeout_s = config.checks.gpu.reset_timeout_s * (_MOST_GPUS if gpu == "all" else 1) + SPARE_S
    try:
        with contextlib.chdir(folder / node):
            answer = send_request("reset", [b"GPU=" + os.fsencode(gpu)], timeout_s)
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
