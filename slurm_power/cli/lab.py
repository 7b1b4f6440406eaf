"""`slurm-power lab` and its subcommands. Each imports what it uses, so that `train` and `gpus` start quickly."""

import shlex
import time
from functools import partial
from typing import Any

import click

from slurm_power.cli.options import json_option, nodes_argument, noheader_option, parsable_option
from slurm_power.cli.output import Table, print_json
from slurm_power.lab.gpu_board import read_gpus
from slurm_power.lab.hardware import KINDS, write_log
from slurm_power.lab.layout import GRES_LAYOUTS, MAX_GPUS, MAX_NODES, Lab, LabSpec, typed_command

_MODES = click.Choice(("off", "observe", "enforce"), case_sensitive=False)
_option = partial(click.option, show_default=True)


@click.group()
def lab() -> None:
    """Run a private, real Slurm cluster with emulated GPUs and meters.

    The lab keeps its files in $SLURM_POWER_LAB, or else under your cache folder. Labs in different folders can run
    side by side.
    """


@lab.command()
@_option("--nodes", type=click.IntRange(1, MAX_NODES), default=4, help="Start this many nodes.")
@_option("--gpus", type=click.IntRange(1, MAX_GPUS), default=4, help="Give each node this many GPUs.")
@_option("--mode", type=_MODES, default="enforce", help="Set the mode in the lab's config.")
@click.option(
    "--gres",
    "gres_layouts",
    type=click.Choice(GRES_LAYOUTS),
    multiple=True,
    default=("pci",),
    help="Choose how gres.conf lists a node's GPUs. If you repeat this option, the nodes take the layouts in turn.",
)
@click.option("--no-tree", is_flag=True, help="Leave out the power tree, so that only per-job caps limit the GPUs.")
@click.option("--no-fence", is_flag=True, help="Leave out the emulated BMCs, so that the config has no [[fence]].")
def up(no_tree: bool, no_fence: bool, **choices: Any) -> None:
    """Start a new lab."""
    from slurm_power.lab.cluster import running

    began_s = time.monotonic()
    spec = LabSpec(has_tree=not no_tree, has_fence=not no_fence, has_web=True, **choices)
    with running(Lab(), spec, keep=True) as started:
        click.echo(f"The lab is up in {started.folder} after {time.monotonic() - began_s:.1f} s. To use it:")
        click.echo(f'    eval "$({typed_command()} lab env)"')
        click.echo(f"Its web page is at {started.web_url}")


@lab.command()
def down() -> None:
    """Stop the lab and all its jobs, but keep its logs."""
    from slurm_power.lab import cluster

    click.echo("The lab is down." if cluster.down(Lab()) else "The lab was not up.")


@lab.command()
def env() -> None:
    """Print the export commands that point a shell at the lab, for `eval "$(slurm-power lab env)"`."""
    for name, value in Lab().require_up().environment().items():
        click.echo(f"export {name}={shlex.quote(value)}")


@lab.command()
@_option("--steps", type=click.IntRange(1, 10**7), default=3000, help="Run this many steps, of 0.1 s at full power.")
def train(steps: int) -> None:
    """Run an emulated training job.

    Start it with srun. All its ranks step together, at the speed of their slowest GPU. It saves checkpoints, and
    resumes from the latest one after a restart.
    """
    from slurm_power.lab.train import Rank

    Rank(Lab()).train(steps)


@lab.command()
@noheader_option
@parsable_option
@json_option
def gpus(noheader: bool, parsable: bool, as_json: bool) -> None:
    """Show the GPUs' limits and draw, as the emulated hardware itself has them."""
    found = read_gpus(Lab().require_up())
    columns = ("node", "index", "minor", "limit_w", "draw_w", "state")
    if as_json:
        print_json({"gpus": found})
    else:
        table = Table([column.upper() for column in columns], noheader=noheader, parsable=parsable)
        table.print([gpu[column] for column in columns] for gpu in found)


def _lab_with(nodes: list[str]) -> Lab:
    """Return the lab, after checking every node's name, so that a typo leaves all nodes untouched."""
    current = Lab().require_up().require_own()
    for node in nodes:
        current.node_dir(node)
    return current


@lab.command(epilog="\b\nKinds:\n" + "\n".join(f"  {kind:14} {meaning}" for kind, meaning in KINDS.items()))
@nodes_argument
@click.argument("kind", metavar="KIND", type=click.Choice(list(KINDS), case_sensitive=False))
@click.option("--gpu", "index", type=int, help="Break this GPU. The default is the first busy GPU, or else GPU 0.")
def fault(nodes: list[str], kind: str, index: int | None) -> None:
    """Cause a fault of the given KIND on emulated nodes."""
    from slurm_power.lab.faults import inject

    current = _lab_with(nodes)
    for node in nodes:
        gpu_index = inject(current, node, kind, index)
        where = node if gpu_index is None else f"{node} gpu{gpu_index}"
        click.echo(f"{where}: {KINDS[kind]}.")


@lab.command()
@nodes_argument
def repair(nodes: list[str]) -> None:
    """Repair the emulated hardware of nodes, and boot those that are off."""
    from slurm_power.lab import faults

    current = _lab_with(nodes)
    for node in nodes:
        faults.repair(current, node)
        click.echo(f"{node} is repaired; `slurm-power node {node}` follows its way back into service.")


@lab.command(context_settings={"ignore_unknown_options": True})
@nodes_argument
@click.argument("line")
def log(nodes: list[str], line: str) -> None:
    """Append LINE to a node's emulated kernel log."""
    current = _lab_with(nodes)
    for node in nodes:
        write_log(current, node, line)


@lab.command()
@click.argument("name")
def kill(name: str) -> None:
    """Kill one of the lab's daemons with SIGKILL.

    NAME is dimmerd, watchdog, prioritizer, recorder, web, slurmctld, munged, agent:NODE or slurmd:NODE.
    """
    from slurm_power.lab.cluster import ask_service_manager

    ask_service_manager(Lab(), "kill", name)
    click.echo(f"{name} is dead.")


@lab.command()
@click.argument("name")
def start(name: str) -> None:
    """Start one of the lab's daemons again.

    NAME is as for `slurm-power lab kill`. Starting a daemon of a node that is off boots that node.
    """
    from slurm_power.lab import cluster

    cluster.start(Lab(), name)
    click.echo(f"{name} is running.")
